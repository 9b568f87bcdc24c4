//! Tests on real Envoy. Each reads as a scenario: what the backends do, a configuration, a call,
//! and what the client and the backends saw.
//!
//! They mostly sleep, so run them with many threads: `support` bounds how many are under way.

mod support;

mod deadlines;
mod install;
mod operations;
