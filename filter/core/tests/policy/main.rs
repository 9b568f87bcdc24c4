//! Deadlines, retries, admission and routing on a simulated clock, where times are exact.

// Clippy's exemption for tests does not reach their helper functions.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod admission;
#[cfg(not(target_arch = "wasm32"))]
mod captures;
mod deadlines;
mod memory;
mod overdue;
mod properties;
mod retries;
mod routing;
mod script;
mod sim;

mod prelude {
    #[cfg(not(target_arch = "wasm32"))]
    pub use core::prelude::v1::test;

    pub use serde_json::json;
    #[cfg(target_arch = "wasm32")]
    pub use wasm_bindgen_test::wasm_bindgen_test as test;

    pub use crate::script::{Ask, Script};
    pub use crate::sim::Sim;
}
