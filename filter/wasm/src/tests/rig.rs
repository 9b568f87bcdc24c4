//! The module on the model, and the calls that the scenarios are made of.

use core::time::Duration;
use std::collections::BTreeMap;

use serde_json::Value;

use crate::contexts::{Http, Root};
use crate::host::model::{Callback, ModelHost, Module, Proxy, Settings};
use crate::host::{Flow, Side};
use crate::worker::Jobs;

pub const HELD: Settings =
    Settings { allow_on_headers_stop_iteration: true, buffer_limit: 1 << 20 };
pub const DROP_IN: Settings = Settings { allow_on_headers_stop_iteration: false, ..HELD };

pub const DEADLINES: &str = r#"{"deadlines": {"first_token": "5s", "stall": "3s"}}"#;

pub const PROMPT: &str =
    r#"{"model":"m","stream":true,"messages":[{"role":"user","content":"Hi"}]}"#;
pub const OPENING: &str =
    "data: {\"choices\":[{\"index\":0,\"delta\":{\"role\":\"assistant\"}}]}\n\n";
pub const FINISH: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";

pub fn token(text: &str) -> String {
    format!("data: {{\"choices\":[{{\"index\":0,\"delta\":{{\"content\":\"{text}\"}}}}]}}\n\n")
}

/// A prompt of about this size, with its model at the start.
pub fn prompt_of(size: usize) -> String {
    PROMPT.replace("Hi", &"x".repeat(size))
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The reason in one whole error event, if that is what `text` is.
pub fn error_event(text: &str) -> Option<String> {
    let event: Value =
        serde_json::from_str(text.strip_prefix("data: ")?.strip_suffix("\n\n")?).ok()?;
    Some(event["error"]["code"].as_str()?.to_owned())
}

/// Does what the SDK and `callbacks` do in the module.
pub struct Filter {
    host: ModelHost,
    jobs: Jobs<ModelHost>,
    streams: BTreeMap<u32, Http<ModelHost>>,
    roots: BTreeMap<u32, Root<ModelHost>>,
}

impl Module for Filter {
    fn new(host: ModelHost) -> Self {
        let jobs = Jobs::new(host.clone());
        Self { host, jobs, streams: BTreeMap::new(), roots: BTreeMap::new() }
    }

    fn call(&mut self, id: u32, callback: Callback) -> Flow {
        let stream = self.streams.get_mut(&id);
        match callback {
            Callback::Headers { side: Side::Request, end } => {
                return stream.unwrap().request_headers(end);
            }
            Callback::Headers { side: Side::Response, end } => {
                return stream.unwrap().response_headers(end);
            }
            Callback::Body(Side::Request, piece) => return stream.unwrap().request_body(piece),
            Callback::Body(Side::Response, piece) => return stream.unwrap().response_body(piece),
            Callback::Log => stream.unwrap().close(),
            Callback::Configure => {
                let mut root = Root::new(self.host.clone(), id, self.jobs.clone());
                assert!(root.configure(), "the configuration was rejected");
                self.roots.insert(id, root);
            }
            Callback::Tick => self.roots[&id].tick(),
            Callback::QueueReady(queue) => self.roots[&id].queue_ready(queue),
            Callback::CreateStream { root } => {
                self.streams.insert(id, self.roots[&root].new_stream(id));
            }
            Callback::Delete => {
                self.streams.remove(&id);
                self.roots.remove(&id).inspect(Root::retire);
            }
        }
        Flow::Continue
    }
}

/// The model leaves streams open when a test ends, and Envoy would not.
impl Drop for Filter {
    fn drop(&mut self) {
        core::mem::forget((core::mem::take(&mut self.streams), core::mem::take(&mut self.roots)));
    }
}

pub type Envoy = Proxy<Filter>;

pub fn start(settings: Settings, config: &str) -> Envoy {
    let mut envoy = Envoy::new(settings);
    envoy.configure(config);
    envoy
}

/// A client and a backend that speak the chat dialect.
pub trait Chat {
    /// Sends only the headers of a call.
    fn begin(&mut self, headers: &[(&str, &str)]) -> u32;
    /// Sends a whole call as HTTP/1.1 does, and gives the filter a moment.
    fn ask(&mut self, body: &str) -> u32;
    fn upload(&mut self, id: u32, text: &str, end: bool);
    fn open_stream(&mut self, id: u32);
    /// One read from the backend, and what follows from it at once.
    fn emit(&mut self, id: u32, text: &str);
    fn finish(&mut self, id: u32);
    /// A call whose client has had its first token.
    fn streaming_call(&mut self) -> u32;
    fn timeline(&self, id: u32) -> Value;
}

impl Chat for Envoy {
    fn begin(&mut self, headers: &[(&str, &str)]) -> u32 {
        let line = [(":method", "POST"), (":path", "/v1/chat/completions"), (":authority", "llm")];
        self.request(&[&line, headers].concat(), false)
    }

    fn ask(&mut self, body: &str) -> u32 {
        let id = self.begin(&[("content-length", &body.len().to_string())]);
        for chunk in body.as_bytes().chunks(16 << 10) {
            self.send(id, Side::Request, chunk, false);
        }
        self.upload(id, "", true);
        self.wait(ms(1));
        id
    }

    fn upload(&mut self, id: u32, text: &str, end: bool) {
        self.send(id, Side::Request, text.as_bytes(), end);
    }

    fn open_stream(&mut self, id: u32) {
        self.respond(id, &[(":status", "200"), ("content-type", "text/event-stream")], false);
    }

    fn emit(&mut self, id: u32, text: &str) {
        self.send(id, Side::Response, text.as_bytes(), false);
        self.wait(Duration::ZERO);
    }

    fn finish(&mut self, id: u32) {
        self.send(id, Side::Response, FINISH.as_bytes(), true);
    }

    fn streaming_call(&mut self) -> u32 {
        let id = self.ask(PROMPT);
        self.open_stream(id);
        self.emit(id, &token("a"));
        assert_eq!(self.client(id).text(), token("a"));
        id
    }

    fn timeline(&self, id: u32) -> Value {
        serde_json::from_str(&self.filter_state(id, "tokenclock").expect("no timeline")).unwrap()
    }
}
