//! Backends to test against: one that plays scripts, and a simulated GPU.

mod backend;
mod command;
pub mod gpu;
mod openai;
mod play;
mod record;
mod script;
mod server;

use std::time::Duration;

pub use backend::Backend;
pub use command::{Args, run};
pub use record::{Counts, End, Received};
pub use script::Script;

/// Keeps scripts short: `tokens(20, ms(25))`.
pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}
