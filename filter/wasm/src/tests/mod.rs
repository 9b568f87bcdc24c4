//! The real adapter and the real core, on the model of Envoy.

#![allow(clippy::string_slice, reason = "a test may panic")]

mod model;
mod properties;
mod requests;
mod responses;
mod rig;
mod worker;
