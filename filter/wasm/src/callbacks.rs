//! The SDK's callbacks. Nothing is decided here.

use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::{Action, ContextType};

use crate::contexts::{Http, Root};
use crate::host::envoy::Envoy;
use crate::host::{Flow, Piece};
use crate::worker::Jobs;

/// It is smaller and faster than the default, and a call makes about a hundred allocations.
#[global_allocator]
static ALLOCATOR: talc::wasm::WasmDynamicTalc = talc::wasm::new_wasm_dynamic_allocator();

thread_local! {
    static JOBS: Jobs<Envoy> = Jobs::new(Envoy);
}

#[allow(unsafe_code, reason = "the macro exports the module's entry point")]
mod entry {
    proxy_wasm::main! {{
        proxy_wasm::set_log_level(proxy_wasm::types::LogLevel::Info);
        proxy_wasm::set_root_context(super::new_root);
    }}
}

fn new_root(id: u32) -> Box<dyn RootContext> {
    Box::new(SdkRoot(Root::new(Envoy, id, JOBS.with(Jobs::clone))))
}

struct SdkRoot(Root<Envoy>);

impl Context for SdkRoot {
    fn on_http_call_response(&mut self, token: u32, _: usize, _: usize, _: usize) {
        self.0.end_callout(token);
    }

    fn on_done(&mut self) -> bool {
        self.0.retire();
        true
    }
}

impl RootContext for SdkRoot {
    fn on_configure(&mut self, _: usize) -> bool {
        self.0.configure()
    }

    fn on_tick(&mut self) {
        self.0.tick();
    }

    fn on_queue_ready(&mut self, queue: u32) {
        self.0.queue_ready(queue);
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(SdkHttp(self.0.new_stream(id))))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}

struct SdkHttp(Http<Envoy>);

impl Context for SdkHttp {
    fn on_http_call_response(&mut self, token: u32, _: usize, _: usize, _: usize) {
        self.0.end_callout(token);
    }
}

impl HttpContext for SdkHttp {
    fn on_http_request_headers(&mut self, _: usize, end: bool) -> Action {
        action(self.0.request_headers(end))
    }

    fn on_http_request_body(&mut self, size: usize, end: bool) -> Action {
        action(self.0.request_body(Piece::Body { size, end }))
    }

    fn on_http_request_trailers(&mut self, _: usize) -> Action {
        action(self.0.request_body(Piece::Trailers))
    }

    fn on_http_response_headers(&mut self, _: usize, end: bool) -> Action {
        action(self.0.response_headers(end))
    }

    fn on_http_response_body(&mut self, size: usize, end: bool) -> Action {
        action(self.0.response_body(Piece::Body { size, end }))
    }

    fn on_http_response_trailers(&mut self, _: usize) -> Action {
        action(self.0.response_body(Piece::Trailers))
    }

    /// Envoy calls this on every ending, just before it writes its access logs.
    fn on_log(&mut self) {
        self.0.close();
    }
}

fn action(flow: Flow) -> Action {
    match flow {
        Flow::Continue => Action::Continue,
        Flow::Pause => Action::Pause,
    }
}
