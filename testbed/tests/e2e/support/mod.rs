//! What the scenarios share: `use crate::support::*`.

#![allow(dead_code, unused_imports)]

mod checks;
mod loans;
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
pub use tokenclock_core::telemetry::timeline::Timeline;
pub use tokio::time::sleep;

pub use self::checks::*;
pub use self::rig::Rig;
pub use self::scenario::{FIRST_TOKEN, STALL, Scenario, TOKENS, healthy, two_hops};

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

/// A chat call on a connection of its own, so that calls spread over Envoy's workers.
pub fn chat_on_any_worker() -> Call {
    Call::chat().header("connection", "close")
}

/// A chat call with a long model name and a long tenant name that depend on `index`.
pub fn stranger(index: usize) -> Call {
    let call = Call::chat().model(format!("model-{index:0100}"));
    call.header("x-tenant", format!("tenant-{index:0100}"))
}
