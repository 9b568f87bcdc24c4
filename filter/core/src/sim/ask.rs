//! What a simulated client asks, and how it behaves.

use serde_json::{Value, json};

use super::Pairs;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ask {
    pub headers: Pairs,
    pub body: Value,
    pub leaves_after_ms: Option<u64>,
    /// The second half of the body comes this long after the first.
    pub upload_pause_ms: Option<u64>,
    /// The proxy cannot keep the body, so the request cannot wait.
    pub too_large: bool,
    /// Sent in place of `body`.
    pub raw_body: Option<Vec<u8>>,
}

impl Ask {
    pub fn chat() -> Self {
        Self::posting(json!({ "model": "m", "stream": true, "messages": [] }))
    }

    /// A chat call with this body.
    pub fn posting(body: Value) -> Self {
        let ask = Self {
            headers: Vec::new(),
            body,
            leaves_after_ms: None,
            upload_pause_ms: None,
            too_large: false,
            raw_body: None,
        };
        ask.header(":method", "POST").header(":path", "/v1/chat/completions")
    }

    /// Sets a header, in place of any of that name.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.retain(|(other, _)| other != name);
        self.headers.push((name.into(), value.into()));
        self
    }

    pub fn with(mut self, key: &str, value: Value) -> Self {
        self.body[key] = value;
        self
    }

    /// A prompt that is estimated at about this many tokens.
    pub fn prompt(self, tokens: usize) -> Self {
        self.with("messages", json!([{ "role": "user", "content": "word".repeat(tokens) }]))
    }

    pub fn leaving_after(self, ms: u64) -> Self {
        Self { leaves_after_ms: Some(ms), ..self }
    }

    pub fn pausing_upload(self, ms: u64) -> Self {
        Self { upload_pause_ms: Some(ms), ..self }
    }

    pub(super) fn bytes(&self) -> Vec<u8> {
        self.raw_body.clone().unwrap_or_else(|| super::sorted(self.body.clone()).into_bytes())
    }
}
