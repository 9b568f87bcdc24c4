//! The logic of tokenclock. It has no proxy, no clock and no I/O: callers pass time and bytes in.

#![forbid(unsafe_code)]

pub mod config;
pub mod gaps;
pub mod names;
pub mod status;
pub mod time;
pub mod timeline;
pub mod wire;
