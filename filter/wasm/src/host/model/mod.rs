//! A model of one Envoy worker, for native tests.
//!
//! It follows Envoy's filter manager (`filter_manager.cc`), its wasm filter (`context.cc`) and the
//! proxy-wasm host, as far as they pause, buffer and resume a stream. It panics where Envoy would
//! crash, lose data or silently ignore a call. It has no flow control and no other filters.
//!
//! [`Proxy`] is the event loop, which a test feeds as the client and the backend. [`ModelHost`] is
//! what the module calls back.

mod calls;
mod lane;
mod proxy;
mod state;

pub use calls::ModelHost;
pub use lane::End;
pub use proxy::{Callback, Module, Proxy};
pub use state::Settings;
