//! Real Envoy: getting it, configuring it and running it.
//!
//! A [`Spec`] describes a proxy, [`bootstrap`] turns it into Envoy's configuration, and [`Envoy`]
//! runs that. The tests, `tokenclock up` and the files in `envoy/` all come from this one generator.

mod backend;
pub mod binary;
pub mod bootstrap;
pub mod clusters;
pub mod document;
mod harness;
pub mod listeners;
pub mod metrics;
pub mod module;
mod process;
pub mod routes;
mod spec;

pub use backend::{Address, Backend};
pub use harness::Envoy;
pub use process::Launch;
pub use spec::{OnFailure, Pooling, Setup, Spec, Tuning};
