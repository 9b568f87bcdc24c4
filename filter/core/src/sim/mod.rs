//! A proxy with its workers, clients and backends, on a simulated clock.
//!
//! It drives the core as the wasm module does, in the order of events of each [`Setup`]. Times are
//! exact and a run always ends the same, so tests can hold a policy to its figures. It is for tests
//! only: it panics when the core breaks its side of the calling contract.

#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod ask;
mod cluster;
mod memory;
mod proxy;
mod relayed;
mod script;
mod servers;
mod story;

pub use ask::Ask;
pub use cluster::Cluster;
pub use memory::{Memory, Metrics};
pub use proxy::{Setup, Sim};
pub use script::{Script, Step};
pub use servers::{Scripted, Servers};
pub use story::{Story, sent_to};

/// Header names and values.
pub type Pairs = Vec<(String, String)>;

/// JSON with its keys sorted, whichever features serde_json was built with.
fn sorted(mut value: serde_json::Value) -> String {
    value.sort_all_objects();
    value.to_string()
}
