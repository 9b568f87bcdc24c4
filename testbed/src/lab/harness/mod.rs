//! Real Envoy for tests and benchmarks.
//!
//! A [`Spec`] is the generator's settings plus the ones that only an experiment needs. The
//! generator writes the configuration that users get, `adjust` applies the rest to it, and
//! [`Envoy`] runs the result.

pub mod adjust;
mod envoy;
mod hosts;
mod spec;

pub use envoy::Envoy;
pub use hosts::{Host, HostHealth, HostsFile};
pub use spec::{Launch, Pooling, Setup, Spec, Tuning};
