//! The proxy-wasm module. It carries the core's events and actions to and from Envoy, and is the
//! only code that knows Envoy's ways.

#![cfg(target_arch = "wasm32")]
#![deny(unsafe_code)]

mod contexts;
mod errands;
mod holding;
mod host;
mod intake;
mod plugin;
mod refusal;
mod relay;
mod stream;
mod valve;

#[allow(unsafe_code, reason = "the macro exports the module's entry point")]
mod entry {
    proxy_wasm::main! {{
        proxy_wasm::set_log_level(proxy_wasm::types::LogLevel::Info);
        proxy_wasm::set_root_context(|id| Box::new(super::contexts::Root::new(id)));
    }}
}
