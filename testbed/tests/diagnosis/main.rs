//! `tokenclock probe` and `tokenclock report`: causes planted in the mock, and both as a user runs
//! them.

mod baseline;
mod incidents;
mod logs;
mod over_time;
mod planted;
mod probe;
mod probe_continuation;
mod probe_errors;
mod relay;
mod report;
mod simulation;
mod suggest;
mod suggest_rules;
mod support;
mod traffic;
