//! What the scenarios share: `use crate::support::*`.

#![allow(dead_code, unused_imports)]

mod checks;
mod rig;
mod scenario;
pub mod seats;

pub use std::time::{Duration, Instant};

pub use futures_util::future::join_all;
pub use serde_json::{Value, json};
pub use tokenclock::client::{Call, Client, Ending, Reply};
pub use tokenclock::envoy::Setup;
pub use tokenclock::mock::{Backend, Script, ms};
pub use tokenclock_core::names::{Choice, Outcome, Signal, Verdict, header};
pub use tokenclock_core::timeline::Timeline;
pub use tokio::time::sleep;

pub use self::checks::*;
pub use self::rig::Rig;
pub use self::scenario::{FIRST_TOKEN, STALL, Scenario, TOKENS, healthy};

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The path of a file in `testdata/captures`, named without its extension.
pub fn capture_path(name: &str) -> String {
    format!("{}/../testdata/captures/{name}.jsonl", env!("CARGO_MANIFEST_DIR"))
}

/// Replays a capture with its own timing.
pub fn capture(name: &str) -> Script {
    Script::capture(capture_path(name), 1.0).unwrap()
}
