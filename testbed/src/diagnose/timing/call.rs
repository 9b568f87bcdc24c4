//! What to send, and when to stop reading.

use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};
use tokenclock_core::wire::Dialect;

/// One LLM request. It can be sent any number of times.
#[derive(Clone, Debug)]
pub struct Call {
    pub(super) dialect: Dialect,
    path: String,
    headers: Vec<(String, Vec<u8>)>,
    pub(super) streams: bool,
    pub(super) patience: Option<Duration>,
    pub(super) tokens_wanted: Option<u64>,
    pub(super) keeps_body: bool,
    pub(super) limits_reply: bool,
    json: Value,
    raw: Option<Bytes>,
}

impl Call {
    /// A call in any dialect. It expects a stream unless `json` says `"stream": false`.
    pub fn new(dialect: Dialect, path: impl Into<String>, json: Value) -> Self {
        Self {
            dialect,
            path: path.into(),
            headers: Vec::new(),
            streams: json["stream"] != false,
            patience: None,
            tokens_wanted: None,
            keeps_body: true,
            limits_reply: false,
            json,
            raw: None,
        }
    }

    /// A short streaming chat completion.
    pub fn chat() -> Self {
        let json = json!({"model": "mock", "stream": true});
        Self::new(Dialect::Chat, "/v1/chat/completions", json).prompt("Hello")
    }

    pub fn path(self, path: impl Into<String>) -> Self {
        Self { path: path.into(), ..self }
    }

    pub fn header(mut self, name: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        self.headers.push((name.into(), value.as_ref().to_vec()));
        self
    }

    /// Sets a top-level key of the body.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        if let Some(object) = self.json.as_object_mut() {
            object.insert(key.to_owned(), value.into());
        }
        self
    }

    pub fn model(self, model: impl Into<String>) -> Self {
        self.set("model", model.into())
    }

    /// Makes `text` the only message.
    pub fn prompt(self, text: impl Into<String>) -> Self {
        self.set("messages", json!([{"role": "user", "content": text.into()}]))
    }

    /// Asks for the answer in one piece.
    pub fn non_streaming(self) -> Self {
        Self { streams: false, ..self.set("stream", false) }
    }

    /// Sends these bytes in place of the JSON body.
    pub fn raw_body(self, body: impl Into<Bytes>) -> Self {
        Self { raw: Some(body.into()), ..self }
    }

    /// Hangs up when the call has taken this long.
    pub fn leave_after(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    /// Hangs up once this many tokens have come.
    pub fn leave_after_tokens(self, tokens: u64) -> Self {
        Self { tokens_wanted: Some(tokens), ..self }
    }

    /// Keeps only the last few KiB of the response, for runs of many calls.
    pub fn discard_body(self) -> Self {
        Self { keeps_body: false, ..self }
    }

    /// Hangs up on a reply that is over the probe's limit.
    pub(crate) fn limit_reply(self) -> Self {
        Self { limits_reply: true, ..self }
    }

    /// The request's body.
    pub fn payload(&self) -> Bytes {
        self.raw.clone().unwrap_or_else(|| self.json.to_string().into())
    }

    /// A POST of this call to its path under `base_url`.
    pub(crate) fn post(&self, client: &reqwest::Client, base_url: &str) -> reqwest::RequestBuilder {
        let url = format!("{}{}", base_url.trim_end_matches('/'), self.path);
        let mut request = client.post(url).body(self.payload());
        if !self.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("content-type")) {
            request = request.header("content-type", "application/json");
        }
        for (name, value) in &self.headers {
            request = request.header(name, value.as_slice());
        }
        request
    }

    pub(super) fn model_name(&self) -> Option<String> {
        self.json["model"].as_str().map(str::to_owned)
    }
}
