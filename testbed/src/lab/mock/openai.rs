//! OpenAI's chat and completions formats, as a server reads and writes them.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::Deserialize;
use serde_json::{Value, json};

pub const DONE: &str = "data: [DONE]\n\n";

/// The parts of a request that shape its answer.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Options {
    pub model: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
}

#[derive(Clone, Debug, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl Options {
    pub fn streams(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn wants_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    pub fn output_cap(&self) -> Option<u32> {
        self.max_completion_tokens.or(self.max_tokens)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenKind {
    Content,
    Reasoning,
    Refusal,
    ToolArguments,
}

pub fn usage(input: u64, output: u64, cached: u64) -> Value {
    json!({
        "prompt_tokens": input,
        "completion_tokens": output,
        "total_tokens": input + output,
        "prompt_tokens_details": { "cached_tokens": cached },
    })
}

pub fn error(status: u16, kind: &str, message: &str) -> Value {
    json!({ "error": { "message": message, "type": kind, "param": null, "code": status } })
}

/// The usual error body for a status.
pub fn status_error(status: u16) -> Value {
    let (kind, message) = match status {
        401 => ("authentication_error", "Incorrect API key provided"),
        404 => ("not_found_error", "The model does not exist"),
        429 => ("rate_limit_error", "Rate limit reached for requests"),
        ..500 => ("invalid_request_error", "The request was rejected"),
        503 | 529 => ("overloaded_error", "The server is overloaded"),
        _ => ("server_error", "The server had an error while processing your request"),
    };
    error(status, kind, message)
}

/// llama.cpp's answer while it loads its model.
pub fn loading_error() -> Value {
    error(503, "unavailable_error", "Loading model")
}

pub fn context_length_error(limit: u32) -> Value {
    let message = format!(
        "This model's maximum context length is {limit} tokens. \
         Please reduce the length of the input prompt."
    );
    error(400, "BadRequestError", &message)
}

pub fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

/// Writes the events of one answer, each about 200 bytes as vLLM's are.
pub struct Writer {
    chat: bool,
    /// The members that every event starts with, without the closing brace.
    opening: String,
}

impl Writer {
    pub fn new(path: &str, id: &str, model: &str, streams: bool) -> Self {
        let path = path.split('?').next().unwrap_or(path);
        let chat = !path.ends_with("/completions") || path.ends_with("/chat/completions");
        let (prefix, object) = match (chat, streams) {
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (false, _) => ("cmpl", "text_completion"),
        };
        let created = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let id = format!("{prefix}-{id}");
        let mut opening =
            json!({ "id": id, "object": object, "created": created, "model": model }).to_string();
        opening.pop();
        Self { chat, opening }
    }

    /// The event that opens a chat stream and carries no token. Completions have none.
    pub fn role(&self) -> String {
        if self.chat {
            self.output(r#""delta":{"role":"assistant","content":""}"#)
        } else {
            String::new()
        }
    }

    pub fn token(&self, kind: TokenKind, text: &str) -> String {
        let text = Value::from(text);
        let output = match kind {
            _ if !self.chat => format!(r#""text":{text}"#),
            TokenKind::Content => format!(r#""delta":{{"content":{text}}}"#),
            TokenKind::Reasoning => format!(r#""delta":{{"reasoning_content":{text}}}"#),
            TokenKind::Refusal => format!(r#""delta":{{"refusal":{text}}}"#),
            TokenKind::ToolArguments => format!(
                r#""delta":{{"tool_calls":[{{"index":0,"function":{{"arguments":{text}}}}}]}}"#
            ),
        };
        self.output(&output)
    }

    pub fn tool_call(&self, name: &str) -> String {
        let function = json!({ "name": name, "arguments": "" });
        let call = json!({ "index": 0, "id": "call_0", "type": "function", "function": function });
        self.output(&format!(r#""delta":{{"tool_calls":[{call}]}}"#))
    }

    pub fn finish(&self, reason: &str) -> String {
        self.finish_with(reason, &Value::Null)
    }

    /// The finish reason, beside the members of `figures`.
    pub fn finish_with(&self, reason: &str, figures: &Value) -> String {
        let output = if self.chat { r#""delta":{}"# } else { r#""text":"""# };
        self.event(&choice(output, &Value::from(reason).to_string()), figures)
    }

    /// An event with no choices and the members of `figures`, such as `usage`.
    pub fn figures(&self, figures: &Value) -> String {
        self.event("", figures)
    }

    /// The body of an answer that does not stream.
    pub fn whole(&self, text: &str, reason: &str, figures: &Value) -> String {
        let mut choice = json!({ "index": 0, "logprobs": null, "finish_reason": reason });
        if self.chat {
            choice["message"] = json!({ "role": "assistant", "content": text });
        } else {
            choice["text"] = text.into();
        }
        self.object(&choice.to_string(), figures)
    }

    fn object(&self, choice: &str, figures: &Value) -> String {
        let members = figures.as_object().into_iter().flatten();
        let members: String = members.map(|(key, value)| format!(r#","{key}":{value}"#)).collect();
        format!(r#"{},"choices":[{choice}]{members}}}"#, self.opening)
    }

    fn event(&self, choice: &str, figures: &Value) -> String {
        format!("data: {}\n\n", self.object(choice, figures))
    }

    fn output(&self, output: &str) -> String {
        self.event(&choice(output, "null"), &Value::Null)
    }
}

fn choice(output: &str, reason: &str) -> String {
    format!(r#"{{"index":0,{output},"logprobs":null,"finish_reason":{reason}}}"#)
}
