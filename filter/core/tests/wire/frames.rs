//! Writes and reads Bedrock's frames, sharing no code with the reader, and has a sample answer in
//! each of its two kinds of stream.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

pub const CONTENT_TYPE: &str = "application/vnd.amazon.eventstream";
const TOKENS: [&str; 3] = ["Rivers", " carve", " “valleys”"];

/// A frame with these headers, already encoded.
pub fn frame(headers: &[u8], payload: &[u8]) -> Vec<u8> {
    let lengths = [16 + headers.len() + payload.len(), headers.len()];
    let mut frame: Vec<_> = lengths.iter().flat_map(|len| (*len as u32).to_be_bytes()).collect();
    frame.extend(crc32fast::hash(&frame).to_be_bytes());
    frame.extend([headers, payload].concat());
    frame.extend(crc32fast::hash(&frame).to_be_bytes());
    frame
}

/// The headers of an `event` or an `exception` of the type `name`.
pub fn headers(kind: &str, name: &str) -> Vec<u8> {
    let key = format!(":{kind}-type");
    let pairs = [(&*key, name), (":content-type", "application/json"), (":message-type", kind)];
    let encode = |(key, value): (&str, &str)| {
        let value_len = (value.len() as u16).to_be_bytes();
        [&[key.len() as u8], key.as_bytes(), &[7], &value_len, value.as_bytes()].concat()
    };
    pairs.map(encode).concat()
}

/// An event of ConverseStream.
pub fn event(name: &str, data: &Value) -> Vec<u8> {
    frame(&headers("event", name), data.to_string().as_bytes())
}

/// An event of InvokeModelWithResponseStream, which wraps the model's own.
pub fn chunk(data: impl AsRef<[u8]>) -> Vec<u8> {
    event("chunk", &json!({"bytes": STANDARD.encode(data), "p": "abcd"}))
}

pub fn exception(name: &str, message: &str) -> Vec<u8> {
    frame(&headers("exception", name), json!({"message": message}).to_string().as_bytes())
}

/// The type and the payload of each frame. It checks every checksum.
pub fn decode(mut body: &[u8]) -> Vec<(String, Value)> {
    let number = |bytes: &[u8]| u32::from_be_bytes(bytes[..4].try_into().unwrap()) as usize;
    let mut events = Vec::new();
    while !body.is_empty() {
        let (whole, rest) = body.split_at(number(body));
        let (headers, payload) = whole[12..whole.len() - 4].split_at(number(&whole[4..]));
        assert_eq!(frame(headers, payload), whole);
        // Bedrock puts the type first.
        let value = &headers[usize::from(headers[0]) + 3..];
        let name = String::from_utf8_lossy(&value[1..=usize::from(value[0])]).into_owned();
        events.push((name, serde_json::from_slice(payload).unwrap()));
        body = rest;
    }
    events
}

/// The answer of the other samples, with the same usage.
pub struct FramedSample {
    pub path: &'static str,
    pub opening: Vec<u8>,
    pub tokens: Vec<u8>,
    pub end: Vec<u8>,
}

impl FramedSample {
    pub fn without_end(&self) -> Vec<u8> {
        [&*self.opening, &self.tokens].concat()
    }

    pub fn body(&self) -> Vec<u8> {
        [&*self.opening, &self.tokens, &self.end].concat()
    }
}

pub fn converse() -> FramedSample {
    let token = |text| {
        event(
            "contentBlockDelta",
            &json!({"contentBlockIndex": 0, "delta": {"text": text}, "p": "ab"}),
        )
    };
    let usage = json!({
        "inputTokens": 3, "cacheReadInputTokens": 8, "cacheWriteInputTokens": 1,
        "outputTokens": 3, "totalTokens": 15,
    });
    let end = [
        event("contentBlockStop", &json!({"contentBlockIndex": 0})),
        event("messageStop", &json!({"stopReason": "end_turn"})),
        event("metadata", &json!({"usage": usage, "metrics": {"latencyMs": 9}})),
    ];
    FramedSample {
        path: "/model/m/converse-stream",
        opening: event("messageStart", &json!({"role": "assistant"})),
        tokens: TOKENS.map(token).concat(),
        end: end.concat(),
    }
}

/// Claude's events, through InvokeModelWithResponseStream.
pub fn invoke() -> FramedSample {
    let chunks = |events: &[Value]| events.iter().flat_map(|it| chunk(it.to_string())).collect();
    let token = |text| json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}});
    let usage = json!({"input_tokens": 4, "cache_read_input_tokens": 8, "output_tokens": 1});
    let metrics =
        json!({"inputTokenCount": 4, "cacheReadInputTokenCount": 8, "outputTokenCount": 3});
    FramedSample {
        path: "/model/m/invoke-with-response-stream",
        opening: chunks(&[
            json!({"type": "message_start", "message": {"role": "assistant", "content": [], "usage": usage}}),
            json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
        ]),
        tokens: chunks(&TOKENS.map(token)),
        end: chunks(&[
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 3}}),
            json!({"type": "message_stop", "amazon-bedrock-invocationMetrics": metrics}),
        ]),
    }
}
