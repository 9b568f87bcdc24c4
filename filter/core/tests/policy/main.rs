//! Deadlines, retries, admission and routing on a simulated clock, where times are exact.

// Clippy's exemption for tests does not reach their helper functions.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod admission;
mod affinity;
#[cfg(not(target_arch = "wasm32"))]
mod captures;
mod continuation;
mod deadlines;
mod decisions;
mod estate;
mod failures;
mod healthy;
mod hedges;
mod overdue;
mod pools;
mod probes;
mod properties;
mod relay;
mod retries;
mod routing;
mod shortage;
mod state;
mod tenants;
mod unread;
mod worlds;

mod prelude {
    #[cfg(not(target_arch = "wasm32"))]
    pub use core::prelude::v1::test;

    pub use serde_json::json;
    pub use tokenclock_core::sim::{Ask, Script, Setup, Sim, Step, Story, sent_to};
    #[cfg(target_arch = "wasm32")]
    pub use wasm_bindgen_test::wasm_bindgen_test as test;
}
