//! Real Envoy: getting it, configuring it and running it.
//!
//! [`ProxySettings`] describe a proxy, [`bootstrap`] turns them into Envoy's configuration, and
//! [`RunningEnvoy`] runs that. The tests, `tokenclock up` and the files in `envoy/` all come from
//! this one generator.

mod backend;
mod backlog;
pub mod binary;
pub mod bootstrap;
pub mod clusters;
pub mod document;
pub mod files;
pub mod held_resets;
pub mod http2;
pub mod inner_hop;
pub mod listeners;
pub mod metrics;
pub mod module;
pub mod process;
pub mod relay;
pub mod removal;
pub mod routes;
mod running;
mod settings;
pub mod steering;
pub mod tracing;

pub use backend::{Address, Backend, Resolve};
pub use running::{PATIENCE, RunningEnvoy, last_lines};
pub use settings::{DEFAULT_BUFFER_LIMIT, OnFailure, ProxySettings, Setup};
