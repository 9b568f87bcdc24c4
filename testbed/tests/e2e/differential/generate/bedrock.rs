//! Bedrock's binary event stream.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::super::case::Message;

const CONTENT_TYPE: &str = "application/vnd.amazon.eventstream";

pub fn converse(tokens: &[String]) -> Message {
    let mut frames = vec![frame("messageStart", r#"{"role":"assistant"}"#)];
    for token in tokens {
        let delta = format!(r#"{{"contentBlockIndex":0,"delta":{{"text":"{token}"}}}}"#);
        frames.push(frame("contentBlockDelta", &delta));
    }
    frames.extend([
        frame("contentBlockStop", r#"{"contentBlockIndex":0}"#),
        frame("messageStop", r#"{"stopReason":"end_turn"}"#),
        frame("metadata", r#"{"usage":{"inputTokens":12,"outputTokens":3}}"#),
    ]);
    Message::of(CONTENT_TYPE, frames.concat())
}

/// Wraps the data of a model's own server-sent events.
pub fn invoke(events: &[String]) -> Message {
    let chunk = |event: &String| {
        let (_, data) = event.split_once("data: ").unwrap();
        frame("chunk", &format!(r#"{{"bytes":"{}"}}"#, BASE64_STANDARD.encode(data.trim_end())))
    };
    Message::of(CONTENT_TYPE, events.iter().map(chunk).collect::<Vec<_>>().concat())
}

fn frame(event_type: &str, payload: &str) -> Vec<u8> {
    const STRING: u8 = 7;
    let fields = [
        (":event-type", event_type),
        (":content-type", "application/json"),
        (":message-type", "event"),
    ];
    let mut headers = Vec::new();
    for (name, value) in fields {
        let lengths = ([name.len() as u8], [STRING, 0, value.len() as u8]);
        headers.extend([&lengths.0, name.as_bytes(), &lengths.1, value.as_bytes()].concat());
    }
    let total = 16 + headers.len() + payload.len();
    let prelude = [total, headers.len()].map(|length| (length as u32).to_be_bytes()).concat();
    with_checksum([&with_checksum(prelude), &headers, payload.as_bytes()].concat())
}

fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}
