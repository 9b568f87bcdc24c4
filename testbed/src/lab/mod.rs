//! Trying the filter on mock servers: what the tests, the demo and the benchmarks are made of.

pub mod bench;
pub mod client;
pub mod demo;
pub mod harness;
pub mod mock;
