//! Tests on real Envoy. Each reads as a scenario: what the backends do, a configuration, a call,
//! and what the client and the backends saw.
//!
//! They mostly sleep, so run them with many threads: `support` bounds how many are under way.

mod support;

mod admission;
mod check;
mod deadlines;
mod demo;
mod differential;
mod estate;
mod examples;
mod headers;
mod healthy;
mod install;
mod loading;
mod mesh;
mod missed;
mod monitoring;
mod operations;
mod pools;
mod relay;
mod requests;
mod retries;
mod rollout;
mod routing;
mod setups;
mod soak;
mod streams;
mod timelines;
mod undisturbed;
mod volume;
