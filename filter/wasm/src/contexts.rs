//! The SDK's callbacks.

use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::{Action, ContextType};
use tokenclock_core::config::Config;

use crate::errands;
use crate::plugin::{Plugin, SharedPlugin};
use crate::stream::{Stream, Surroundings};

/// One worker's instance of one configuration. A reload makes a new one, and the old one lives
/// until its last stream ends.
pub struct Root {
    id: u32,
    plugin: SharedPlugin,
}

impl Root {
    pub fn new(id: u32) -> Self {
        Self { id, plugin: SharedPlugin::default() }
    }
}

impl Context for Root {
    fn on_done(&mut self) -> bool {
        self.plugin.with(Plugin::finish);
        true
    }
}

impl RootContext for Root {
    fn on_configure(&mut self, _: usize) -> bool {
        let config = Config::parse(&self.get_plugin_configuration().unwrap_or_default());
        let config =
            config.inspect_err(|error| log::error!("tokenclock: configuration rejected: {error}"));
        config.map(|config| self.plugin = Plugin::start(self.id, config)).is_ok()
    }

    fn on_tick(&mut self) {
        self.plugin.with(Plugin::tick);
    }

    fn on_queue_ready(&mut self, queue: u32) {
        errands::run_next(queue);
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(Http {
            id,
            plugin: self.plugin.clone(),
            role: Role::Passing,
            request_has_gone: false,
        }))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        errands::forget_root(self.id);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Not an LLM call.
    Passing,
    /// A request for the status path.
    Answered,
    Guarded,
}

struct Http {
    id: u32,
    plugin: SharedPlugin,
    role: Role,
    request_has_gone: bool,
}

impl Http {
    fn guarded(&self, event: impl FnOnce(&mut Stream, &mut Surroundings) -> Action) -> Action {
        let handle = |plugin: &mut Plugin| plugin.on_stream(self.id, event);
        let action = (self.role == Role::Guarded).then(|| self.plugin.with(handle));
        action.flatten().flatten().unwrap_or(Action::Continue)
    }
}

impl Context for Http {}

impl HttpContext for Http {
    fn on_http_request_headers(&mut self, _: usize, end: bool) -> Action {
        let opened = self.plugin.with(|plugin| plugin.open(self.id, end));
        let (role, action) = opened.unwrap_or((Role::Passing, Action::Continue));
        self.role = role;
        action
    }

    fn on_http_request_body(&mut self, size: usize, end: bool) -> Action {
        if self.request_has_gone {
            return Action::Continue;
        }
        let mut gone = false;
        let action = self.guarded(|stream, around| {
            let action = stream.request_body(around, Some(size), end);
            gone = stream.request_has_gone();
            action
        });
        self.request_has_gone = gone;
        action
    }

    fn on_http_request_trailers(&mut self, _: usize) -> Action {
        self.guarded(|stream, around| stream.request_body(around, None, true))
    }

    fn on_http_response_headers(&mut self, _: usize, end: bool) -> Action {
        if self.role == Role::Passing {
            self.plugin.with(|plugin| plugin.strip_mark());
        }
        self.guarded(|stream, around| stream.response_headers(around, end))
    }

    fn on_http_response_body(&mut self, size: usize, end: bool) -> Action {
        self.guarded(|stream, around| stream.response_body(around, Some(size), end))
    }

    fn on_http_response_trailers(&mut self, _: usize) -> Action {
        self.guarded(|stream, around| stream.response_body(around, None, true))
    }

    /// Envoy calls this on every ending, just before it writes its access logs.
    fn on_log(&mut self) {
        if core::mem::replace(&mut self.role, Role::Passing) == Role::Guarded {
            self.plugin.with(|plugin| plugin.close(self.id));
        }
    }
}

/// Should Envoy ever drop a stream without logging it, its slot still comes back.
impl Drop for Http {
    fn drop(&mut self) {
        self.on_log();
    }
}
