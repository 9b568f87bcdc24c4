//! The logic of tokenclock. It has no proxy, no clock and no I/O: callers pass time and bytes in.
//!
//! A [`guard::Guard`] holds what the calls of one worker share, and a [`call::Call`] follows one
//! request through it. `Call` documents the order in which a proxy must use them, and
//! docs/architecture.md says what each folder is for.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod attempt;
pub mod call;
pub mod client;
pub mod config;
mod fleet;
pub mod gaps;
pub mod guard;
pub mod headers;
pub mod names;
mod policy;
mod recent;
pub mod relay;
mod released;
mod request;
#[cfg(feature = "sim")]
pub mod sim;
mod sorting;
pub mod store;
pub mod telemetry;
pub mod time;
pub mod wire;

pub use released::{metrics, shared, status, timeline};
