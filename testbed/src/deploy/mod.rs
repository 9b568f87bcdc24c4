//! Putting the filter in front of real servers.

mod additions;
mod blanks;
pub mod check;
pub mod deployment;
pub mod envoy;
pub mod generate;
mod merge;
mod reach;
pub mod status;
pub mod up;
