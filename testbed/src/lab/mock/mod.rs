//! Backends to test against: one that plays scripts, and a simulated GPU.

mod backend;
mod command;
pub mod gpu;
mod openai;
mod play;
mod prefill;
mod record;
mod script;
mod server;
mod story;

use std::time::Duration;

pub use backend::Backend;
pub use command::{Args, run};
pub use prefill::OnPrefill;
pub use record::{Counts, End, Received};
pub use script::Script;
pub use story::Break;

/// Keeps scripts short: `tokens(20, ms(25))`.
pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}
