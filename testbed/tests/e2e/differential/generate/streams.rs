//! Healthy streams: a dialect's sample, with other tokens in it and in other forms that servers use.

use fastrand::Rng;

use super::super::case::{Length, Message};
use super::{bedrock, one_in, pick, size, text};

/// The text of one token in each sample.
const TOKEN: &str = " carve";

#[derive(Clone, Copy)]
pub enum Stream {
    Events(&'static str),
    Lines(&'static str),
    Array(&'static str),
    BedrockConverse,
    BedrockInvoke,
}

macro_rules! sample {
    ($file:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../testdata/dialects/", $file))
    };
}

pub const CHAT: Stream = Stream::Events(sample!("chat.sse"));
pub const COMPLETIONS: Stream = Stream::Events(sample!("completions.sse"));
pub const RESPONSES: Stream = Stream::Events(sample!("responses.sse"));
pub const ANTHROPIC: Stream = Stream::Events(sample!("anthropic.sse"));
pub const GEMINI: Stream = Stream::Events(sample!("gemini.sse"));
pub const GEMINI_ARRAY: Stream = Stream::Array(sample!("gemini.json"));
pub const INTERACTIONS: Stream = Stream::Events(sample!("interactions.sse"));
pub const COHERE: Stream = Stream::Events(sample!("cohere.sse"));
pub const OLLAMA: Stream = Stream::Lines(sample!("ollama.ndjson"));
pub const TGI: Stream = Stream::Events(sample!("tgi.sse"));

impl Stream {
    pub fn reply(self, rng: &mut Rng) -> Message {
        let tokens = tokens(rng);
        let reply = match self {
            Self::Events(sample) => events(sample, &tokens, rng),
            Self::Lines(sample) => {
                let content_type = pick(rng, &["application/x-ndjson", "application/json"]);
                Message::of(content_type, with_tokens(sample, "\n", &tokens).concat())
            }
            Self::Array(sample) => {
                Message::of("application/json", with_tokens(sample, ",\r\n", &tokens).concat())
            }
            Self::BedrockConverse => bedrock::converse(&tokens),
            Self::BedrockInvoke => {
                bedrock::invoke(&with_tokens(sample!("anthropic.sse"), "\n\n", &tokens))
            }
        };
        let length = if one_in(rng, 10) { Length::Declared } else { Length::Undeclared };
        Message { length, ..reply }
    }
}

/// A chat stream that has only a tool call, only reasoning, or nothing at all.
pub fn without_text(rng: &mut Rng) -> Message {
    let call = r#"{"tool_calls":[{"index":0,"id":"c1","function":{"name":"f","arguments":"{}"}}]}"#;
    let endings = [
        (call, "tool_calls"),
        (r#"{"reasoning_content":"Hm"}"#, "length"),
        (r#"{"content":""}"#, "stop"),
        ("{}", "content_filter"),
    ];
    let (delta, reason) = pick(rng, &endings);
    let event = |choice| format!("data: {{\"choices\":[{{\"index\":0,{choice}}}]}}\n\n");
    let output = event(format!(r#""delta":{delta}"#));
    let finish = event(format!(r#""delta":{{}},"finish_reason":"{reason}""#));
    let reply = Message::of("text/event-stream", output + &finish + "data: [DONE]\n\n");
    Message { length: Length::Undeclared, ..reply }
}

/// A few tokens, or a great many, or a few of which one is large, as an image is.
fn tokens(rng: &mut Rng) -> Vec<String> {
    let size = size(rng);
    let is_one_piece = rng.bool();
    let count = rng.usize(1..12) + if is_one_piece { 0 } else { size / 250 };
    let mut tokens: Vec<_> = (0..count).map(|number| format!(" word{number}")).collect();
    tokens[rng.usize(..count)] = text(rng, if is_one_piece { size } else { 20 });
    tokens
}

/// The sample's events, in which the first with [`TOKEN`] gives way to one for each token.
fn with_tokens(sample: &str, separator: &str, tokens: &[String]) -> Vec<String> {
    let mut events: Vec<_> = sample.split_inclusive(separator).map(str::to_owned).collect();
    let place = events.iter().position(|event| event.contains(TOKEN)).unwrap();
    let form = events[place].clone();
    let (before, after) = form.split_once(TOKEN).unwrap();
    events.splice(place..=place, tokens.iter().map(|token| [before, token, after].concat()));
    events
}

fn events(sample: &str, tokens: &[String], rng: &mut Rng) -> Message {
    let mut events = with_tokens(&sample.replace('\r', ""), "\n\n", tokens);
    for _ in 0..pick(rng, &[0, 0, 1, 3]) {
        let filler = pick(rng, &[": keep-alive\n\n", ":\n", "\n", "retry: 3000\n\n"]);
        events.insert(rng.usize(..=events.len()), filler.into());
    }
    let body = match (events.concat(), rng.u32(..12)) {
        (body, 0 | 1) => body.replace('\n', "\r\n"),
        (body, 2) => format!("\u{feff}{body}"),
        (body, 3) => body.trim_end().into(),
        (body, 4) => body.replace("data: [DONE]\n\n", ""),
        (body, _) => body,
    };
    match rng.u32(..16) {
        0 => Message::untyped(body),
        1 => Message::of(pick(rng, &["application/json", "text/plain"]), body),
        2..8 => Message::of("text/event-stream; charset=utf-8", body),
        _ => Message::of("text/event-stream", body),
    }
}
