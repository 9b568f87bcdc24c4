//! One short answer in each dialect and framing, from `testdata/dialects`. Bedrock's are binary, and
//! are made in `frames`.

use tokenclock_core::wire::Api;

/// What every sample says, in three tokens. Each reports 12 input and 3 output tokens.
pub const ANSWER: &str = "Rivers carve “valleys”";
pub const SSE: &str = "text/event-stream";
pub const NDJSON: &str = "application/x-ndjson";
pub const JSON: &str = "application/json";

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub dialect: Api,
    pub path: &'static str,
    pub content_type: &'static str,
    pub body: &'static str,
    /// What ends an event.
    event_end: &'static str,
}

macro_rules! sample {
    ($dialect:ident, $path:literal, $content_type:ident, $file:literal, $event_end:literal) => {
        Sample {
            dialect: Api::$dialect,
            path: $path,
            content_type: $content_type,
            body: include_str!(concat!("../../../../testdata/dialects/", $file)),
            event_end: $event_end,
        }
    };
}

pub const CHAT: Sample = sample!(Chat, "/v1/chat/completions", SSE, "chat.sse", "\n\n");

pub const SAMPLES: [Sample; 10] = [
    CHAT,
    sample!(Completions, "/v1/completions", SSE, "completions.sse", "\n\n"),
    sample!(Responses, "/v1/responses", SSE, "responses.sse", "\n\n"),
    sample!(Anthropic, "/v1/messages", SSE, "anthropic.sse", "\n\n"),
    sample!(Gemini, "/v1/models/m:streamGenerateContent?alt=sse", SSE, "gemini.sse", "\r\n\r\n"),
    sample!(Gemini, "/v1/models/m:streamGenerateContent", JSON, "gemini.json", "\n}"),
    sample!(Ollama, "/api/chat", NDJSON, "ollama.ndjson", "\n"),
    sample!(Tgi, "/generate_stream", SSE, "tgi.sse", "\n\n"),
    sample!(Cohere, "/v2/chat", SSE, "cohere.sse", "\n\n"),
    sample!(Interactions, "/v1beta/interactions", SSE, "interactions.sse", "\n\n"),
];

impl Sample {
    /// The whole events before the first token.
    pub fn opening(&self) -> &'static str {
        let (before, _) = self.body.split_once("Rivers").expect("the first token");
        self.body.split_at(before.rfind(self.event_end).map_or(0, |at| at + self.event_end.len())).0
    }

    /// The events up to and including the last token.
    pub fn without_end(&self) -> &'static str {
        let (before, after) = self.body.split_once("valleys").expect("the last token");
        let rest = after.find(self.event_end).expect("its end") + self.event_end.len();
        self.body.split_at(before.len() + "valleys".len() + rest).0
    }
}
