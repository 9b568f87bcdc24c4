//! What a simulated backend does with one request.

use serde_json::{Value, json};

use super::Pairs;
use crate::names::Cause;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Step {
    Wait { micros: u64 },
    Headers(Pairs),
    Body(String),
    End,
    Reset(Cause),
}

/// A script that runs out leaves its connection open and silent.
#[derive(Clone, Debug, Default)]
pub struct Script(pub Vec<Step>);

impl Script {
    pub fn silent() -> Self {
        Self::default()
    }

    pub fn opens() -> Self {
        Self::silent().status(200, &[("content-type", "text/event-stream")])
    }

    /// A first token after `first_ms`, and then twenty more `gap_ms` apart.
    pub fn answers(first_ms: u64, gap_ms: u64) -> Self {
        Self::opens().wait(first_ms).token().gaps(20, &[gap_ms]).finish()
    }

    pub fn healthy() -> Self {
        Self::answers(100, 20)
    }

    pub fn jittery() -> Self {
        Self::opens().wait(100).token().gaps(20, &[5, 35]).finish()
    }

    pub fn error(status: u16, headers: &[(&str, &str)], message: &str) -> Self {
        let body = json!({ "error": { "message": message } }).to_string();
        Self::silent().wait(10).status(status, headers).then(Step::Body(body)).then(Step::End)
    }

    pub fn fails() -> Self {
        Self::error(500, &[], "broken")
    }

    pub fn loading() -> Self {
        Self::error(503, &[], "Loading model")
    }

    pub fn then(mut self, step: Step) -> Self {
        self.0.push(step);
        self
    }

    pub fn wait(self, ms: u64) -> Self {
        self.then(Step::Wait { micros: ms * 1000 })
    }

    pub fn status(self, status: u16, headers: &[(&str, &str)]) -> Self {
        let pairs = headers.iter().map(|&(name, value)| (name.into(), value.into()));
        self.then(Step::Headers(pairs.chain([(":status".into(), status.to_string())]).collect()))
    }

    pub fn event(self, data: Value) -> Self {
        self.then(Step::Body(format!("data: {}\n\n", super::sorted(data))))
    }

    pub fn delta(self, delta: Value) -> Self {
        self.event(json!({ "choices": [{ "index": 0, "delta": delta, "finish_reason": null }] }))
    }

    pub fn token(self) -> Self {
        self.delta(json!({ "content": "a" }))
    }

    /// Tokens after gaps that go round `cycle`.
    pub fn gaps(self, count: usize, cycle: &[u64]) -> Self {
        cycle.iter().cycle().take(count).fold(self, |script, &gap| script.wait(gap).token())
    }

    pub fn finish(self) -> Self {
        self.event(json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": "stop" }] }))
            .then(Step::Body("data: [DONE]\n\n".into()))
            .then(Step::End)
    }
}
