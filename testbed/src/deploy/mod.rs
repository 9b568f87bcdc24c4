//! Putting the filter in front of real servers.

mod blanks;
pub mod check;
pub mod deployment;
pub mod envoy;
pub mod generate;
pub mod status;
pub mod up;
