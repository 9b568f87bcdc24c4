//! Backends to test against: one that plays scripts, and a simulated GPU.

mod backend;
mod openai;
mod play;
mod record;
mod script;
mod server;

use std::time::Duration;

pub use backend::Backend;
pub use record::{Counts, End, Received};
pub use script::Script;

/// Keeps scripts short: `tokens(20, ms(25))`.
pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

#[derive(clap::Args, Debug)]
pub struct Args {}

pub async fn run(_args: Args) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("`tokenclock mock` is not built yet")
}
