//! The proxy-wasm module. It carries the core's events and actions to and from Envoy, and is the
//! only code that knows Envoy's ways.
//!
//! A callback goes from `callbacks` through `contexts` and `worker` to a `stream` or the `relay`,
//! and each of those imports only the ones after it. All calls back into Envoy go through `host`, so that everything
//! but `callbacks` also runs natively, against a model of Envoy.

#![cfg(any(target_arch = "wasm32", test))]
#![deny(unsafe_code)]

mod bell;
#[cfg(target_arch = "wasm32")]
mod callbacks;
mod claim;
mod contexts;
mod deferred;
mod host;
mod relay;
mod stream;
#[cfg(test)]
mod tests;
mod wall_clock;
mod worker;
