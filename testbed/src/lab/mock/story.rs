//! A scripted answer that is the same from every backend, so that one can take it up from another.

use std::time::Duration;

use serde_json::{Value, json};

use super::openai::{self, TokenKind, Writer};
use super::prefill::{self, OnPrefill};
use super::record::Received;
use super::script::Script;

/// How an answer breaks off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Break {
    Stall,
    Reset,
    /// A clean end with no finish reason.
    EarlyEnd,
    /// An overload error in the dialect's form, and then a clean end.
    ErrorEvent,
}

#[derive(Clone, Debug)]
pub(super) struct Story {
    pub tokens: usize,
    pub gap: Duration,
    pub on_prefill: OnPrefill,
    pub breaks: Option<(usize, Break)>,
}

/// What every request's prompt counts as, without a prefill.
pub const INPUT_TOKENS: usize = 10;

pub fn token(index: usize) -> String {
    if index == 0 { "word0".into() } else { format!(" word{index}") }
}

impl Story {
    /// Adds to `script` the steps that answer `request`.
    pub fn tell(&self, mut script: Script, id: &str, request: &Received) -> Script {
        let body = request.json();
        let form = Form::of(&request.path, id, &body);
        // A prompt that has grown is just a prompt, so it is never echoed, ignored or refused.
        let (prefill, on_prefill) = match body["prompt"].as_str() {
            Some(prompt) => (prompt.rfind(&token(0)).map(|at| &prompt[at..]), OnPrefill::Continue),
            None => (prefill::last_reply(&body["messages"]), self.on_prefill),
        };
        if prefill.is_some() && on_prefill == OnPrefill::Refuse {
            return script.status(400).json(&prefill::refusal());
        }
        let given = prefill.map_or(0, |text| text.split_whitespace().count());
        let first = if on_prefill == OnPrefill::Ignore { 0 } else { given };
        let caps = ["/max_completion_tokens", "/max_tokens", "/options/num_predict"];
        let cap = caps.iter().find_map(|at| body.pointer(at)?.as_u64()).unwrap_or(u64::MAX);
        let tokens: Vec<_> = (first..self.tokens).take(cap as usize).map(token).collect();
        let is_capped = first + tokens.len() < self.tokens;
        let end =
            End { is_capped, input: (INPUT_TOKENS + given) as u64, output: tokens.len() as u64 };
        if !form.streams {
            return script
                .wait(self.gap * tokens.len() as u32)
                .json(&form.whole(&tokens.concat(), end));
        }

        if let Dialect::Ollama { .. } = form.dialect {
            script = script.header("content-type", "application/x-ndjson");
        }
        script = script.raw(form.opening(end.input));
        if let (Some(prefill), OnPrefill::Echo) = (prefill, on_prefill) {
            script = script.raw(form.token(prefill));
        }
        let breaks = self.breaks.filter(|(after, _)| *after <= tokens.len());
        let sent = breaks.map_or(tokens.len(), |(after, _)| after);
        for (index, text) in tokens[..sent].iter().enumerate() {
            let gap = if index == 0 { Duration::ZERO } else { self.gap };
            script = script.wait(gap).raw(form.token(text));
        }
        match breaks.map(|(_, how)| how) {
            None => script.raw(form.end(end)),
            Some(Break::Stall) => script.hang(),
            Some(Break::Reset) => script.reset(),
            Some(Break::EarlyEnd) => script,
            Some(Break::ErrorEvent) => script.raw(form.error()),
        }
    }
}

#[derive(Clone, Copy)]
struct End {
    is_capped: bool,
    input: u64,
    output: u64,
}

impl End {
    fn reason(self) -> &'static str {
        if self.is_capped { "length" } else { "stop" }
    }

    fn anthropic_reason(self) -> &'static str {
        if self.is_capped { "max_tokens" } else { "end_turn" }
    }

    fn figures(self) -> Value {
        json!({ "usage": openai::usage(self.input, self.output, 0) })
    }
}

enum Dialect {
    OpenAi { writer: Writer, wants_usage: bool },
    Anthropic,
    Ollama { is_chat: bool },
}

/// Writes one answer in the dialect of its request's path.
struct Form {
    dialect: Dialect,
    streams: bool,
    id: String,
    model: String,
}

impl Form {
    fn of(path: &str, id: &str, body: &Value) -> Self {
        let path = path.split('?').next().unwrap_or(path);
        let model = body["model"].as_str().unwrap_or("mock");
        let is_ollama = path.ends_with("/api/chat") || path.ends_with("/api/generate");
        let streams = body["stream"].as_bool().unwrap_or(is_ollama);
        let dialect = if is_ollama {
            Dialect::Ollama { is_chat: path.ends_with("/chat") }
        } else if path.ends_with("/messages") {
            Dialect::Anthropic
        } else {
            let wants_usage = body["stream_options"]["include_usage"] == true;
            Dialect::OpenAi { writer: Writer::new(path, id, model, streams), wants_usage }
        };
        Self { dialect, streams, id: id.into(), model: model.into() }
    }

    fn opening(&self, input: u64) -> String {
        match &self.dialect {
            Dialect::OpenAi { writer, .. } => writer.role(),
            Dialect::Anthropic => {
                let message = self.message(json!([]), None, input, 1);
                let block = json!({ "type": "text", "text": "" });
                named("message_start", json!({ "message": message }))
                    + &named("content_block_start", json!({ "index": 0, "content_block": block }))
            }
            Dialect::Ollama { .. } => String::new(),
        }
    }

    fn token(&self, text: &str) -> String {
        match &self.dialect {
            Dialect::OpenAi { writer, .. } => writer.token(TokenKind::Content, text),
            Dialect::Anthropic => {
                let delta = json!({ "type": "text_delta", "text": text });
                named("content_block_delta", json!({ "index": 0, "delta": delta }))
            }
            Dialect::Ollama { is_chat } => format!("{}\n", self.line(*is_chat, text, None)),
        }
    }

    fn end(&self, end: End) -> String {
        match &self.dialect {
            Dialect::OpenAi { writer, wants_usage } => {
                let usage =
                    if *wants_usage { writer.figures(&end.figures()) } else { String::new() };
                writer.finish(end.reason()) + &usage + openai::DONE
            }
            Dialect::Anthropic => {
                let delta = json!({ "stop_reason": end.anthropic_reason(), "stop_sequence": null });
                let usage = json!({ "input_tokens": end.input, "output_tokens": end.output });
                named("content_block_stop", json!({ "index": 0 }))
                    + &named("message_delta", json!({ "delta": delta, "usage": usage }))
                    + &named("message_stop", json!({}))
            }
            Dialect::Ollama { is_chat } => format!("{}\n", self.line(*is_chat, "", Some(end))),
        }
    }

    fn error(&self) -> String {
        match self.dialect {
            Dialect::OpenAi { .. } => openai::event(&openai::status_error(503)),
            Dialect::Anthropic => {
                let error = json!({ "type": "overloaded_error", "message": "Overloaded" });
                named("error", json!({ "error": error }))
            }
            Dialect::Ollama { .. } => {
                format!("{}\n", json!({ "error": "The server is overloaded" }))
            }
        }
    }

    fn whole(&self, text: &str, end: End) -> Value {
        match &self.dialect {
            Dialect::OpenAi { writer, .. } => {
                serde_json::from_str(&writer.whole(text, end.reason(), &end.figures()))
                    .unwrap_or_default()
            }
            Dialect::Anthropic => {
                let content = json!([{ "type": "text", "text": text }]);
                self.message(content, Some(end.anthropic_reason()), end.input, end.output)
            }
            Dialect::Ollama { is_chat } => self.line(*is_chat, text, Some(end)),
        }
    }

    fn message(&self, content: Value, reason: Option<&str>, input: u64, output: u64) -> Value {
        json!({
            "id": format!("msg_{}", self.id),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": null,
            "usage": { "input_tokens": input, "output_tokens": output },
        })
    }

    fn line(&self, is_chat: bool, text: &str, end: Option<End>) -> Value {
        let now = humantime::format_rfc3339_micros(std::time::SystemTime::now()).to_string();
        let mut line = json!({ "model": self.model, "created_at": now });
        if is_chat {
            line["message"] = json!({ "role": "assistant", "content": text });
        } else {
            line["response"] = text.into();
        }
        line["done"] = end.is_some().into();
        if let Some(end) = end {
            line["done_reason"] = end.reason().into();
            line["prompt_eval_count"] = end.input.into();
            line["eval_count"] = end.output.into();
        }
        line
    }
}

/// One of Anthropic's events.
fn named(name: &str, mut data: Value) -> String {
    data["type"] = name.into();
    format!("event: {name}\ndata: {data}\n\n")
}
