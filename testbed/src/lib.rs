//! The testbed: everything that runs, measures and explains the filter.

pub mod bench;
pub mod check;
pub mod client;
pub mod demo;
pub mod document;
pub mod envoy;
pub mod generate;
pub mod http;
pub mod mock;
pub mod probe;
pub mod report;
pub mod status;
pub mod up;
