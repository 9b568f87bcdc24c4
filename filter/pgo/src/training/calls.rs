//! The calls that are trained: what the client sends, and what the backend answers.

use serde_json::{Value, json};

use super::host::Headers;

/// Each sample says "Rivers carve “valleys”".
const CHAT: &str = include_str!("../../../../testdata/dialects/chat.sse");
const ANTHROPIC: &str = include_str!("../../../../testdata/dialects/anthropic.sse");
const RESPONSES: &str = include_str!("../../../../testdata/dialects/responses.sse");

const CHAT_PATH: &str = "/v1/chat/completions";

/// What the tokens in the middle of a long answer say, as JSON writes it.
const WORDS: [&str; 8] = [" carve", " the", ",", " long", r"\n\n", " é", r#" \"deep\""#, " and"];

/// A prompt is made of this, which has the usual escapes.
const PROSE: &str =
    "Rivers carve “valleys”, and \"ice\" makes them wider: see C:\\maps.\nWhy is that so? ";

const PLAIN_CLIENT: [(&str, &str); 1] = [("accept", "*/*")];
const OFFICIAL_CLIENT: [(&str, &str); 4] = [
    ("accept", "application/json"),
    ("accept-encoding", "gzip, deflate"),
    ("authorization", "Bearer example"),
    ("x-stainless-read-timeout", "600"),
];

pub struct Call {
    pub path: &'static str,
    pub body: String,
    pub streams: bool,
    /// The answer, as Envoy reads it.
    pub chunks: Vec<Vec<u8>>,
}

/// One of each kind.
pub fn all() -> Vec<Call> {
    let user =
        |bytes: usize| json!({ "role": "user", "content": PROSE.repeat(bytes / PROSE.len()) });
    let reply = json!({ "role": "assistant", "content": PROSE });
    let system = json!({ "role": "system", "content": PROSE });
    let turns = json!([system, user(300), reply, user(40_000)]);
    let conversation = json!({ "messages": turns, "max_tokens": 4096 });
    let chat = json!({ "messages": [user(2000)], "max_tokens": 4096 });
    // A chat stream has its usage only if the client asks for that.
    let plain: String = CHAT.split_inclusive("\n\n").filter(|it| !it.contains("usage")).collect();
    vec![
        Call::streamed(CHAT_PATH, chat.clone(), &plain, 40),
        Call::streamed(CHAT_PATH, chat.clone(), &plain, 0).in_one_read(),
        Call::streamed(CHAT_PATH, conversation, CHAT, 12),
        Call::streamed("/v1/messages", chat.clone(), ANTHROPIC, 12),
        Call::streamed("/v1/responses", json!({ "input": [user(500)] }), RESPONSES, 12),
        Call::whole(chat),
    ]
}

impl Call {
    /// The sample's answer, with `words` more tokens. Its first token comes with the events before it.
    fn streamed(path: &'static str, body: Value, sample: &str, words: usize) -> Self {
        let mut events = sample.split_inclusive("\n\n").peekable();
        let opening = std::iter::from_fn(|| events.next_if(|event| !event.contains(" carve")));
        let mut chunks = vec![opening.collect::<String>()];
        let token = events.next().unwrap_or_default();
        chunks.extend(WORDS.iter().cycle().take(words).map(|word| token.replace(" carve", word)));
        chunks.extend(events.map(String::from));
        Self::new(path, body, true, chunks)
    }

    fn whole(body: Value) -> Self {
        let message = json!({ "role": "assistant", "content": PROSE });
        let answer = json!({
            "id": "cmpl-1", "object": "chat.completion", "model": "small",
            "choices": [{ "index": 0, "message": message, "finish_reason": "stop" }],
            "usage": { "prompt_tokens": 500, "completion_tokens": 20, "total_tokens": 520 },
        });
        Self::new(CHAT_PATH, body, false, vec![answer.to_string()])
    }

    fn new(path: &'static str, mut body: Value, streams: bool, chunks: Vec<String>) -> Self {
        (body["model"], body["stream"]) = ("small".into(), streams.into());
        let chunks = chunks.into_iter().map(String::into_bytes).collect();
        Self { path, body: body.to_string(), streams, chunks }
    }

    fn in_one_read(self) -> Self {
        Self { chunks: vec![self.chunks.concat()], ..self }
    }

    /// Every other call comes from an official client, and the rest from a plain one.
    pub fn request_headers(&self, number: u32) -> Headers {
        let mut all = headers(&[
            (":authority", "llm.example.com"),
            (":path", self.path),
            (":method", "POST"),
            (":scheme", "http"),
            ("content-type", "application/json"),
            ("content-length", &self.body.len().to_string()),
            ("x-tenant", "search"),
            ("x-forwarded-proto", "http"),
            ("x-request-id", &format!("{number:036}")),
        ]);
        all.extend(headers(if number.is_multiple_of(2) {
            &OFFICIAL_CLIENT
        } else {
            &PLAIN_CLIENT
        }));
        all
    }

    pub fn response_headers(&self) -> Headers {
        let kind = if self.streams { "text/event-stream" } else { "application/json" };
        headers(&[
            (":status", "200"),
            ("date", "Fri, 15 Jan 2027 08:00:00 GMT"),
            ("content-type", kind),
            ("x-envoy-upstream-service-time", "12"),
        ])
    }
}

pub fn headers(pairs: &[(&str, &str)]) -> Headers {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}
