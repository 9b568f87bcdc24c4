//! The logic of tokenclock. It has no proxy, no clock and no I/O: callers pass time and bytes in.
//!
//! A [`guard::Guard`] holds what a worker's attempts share, and an [`attempt::Attempt`] follows one
//! request through it.

#![forbid(unsafe_code)]

pub mod attempt;
pub mod config;
pub mod gaps;
pub mod guard;
pub mod headers;
mod health;
pub mod metrics;
pub mod names;
mod request;
mod retry;
mod routing;
pub mod shared;
#[cfg(feature = "sim")]
pub mod sim;
pub mod status;
pub mod time;
pub mod timeline;
pub mod wire;
