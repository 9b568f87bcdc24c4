//! What a scripted backend does with one request.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use super::openai::{self, TokenKind};
use super::prefill::OnPrefill;
use super::record::Received;
use super::server::JSON;
use super::story::{self, Break, Story};

/// A status, headers and a list of steps, played in order.
///
/// The headers go out with the first step that is not a wait. After the last step the response
/// ends cleanly, so a script without [`finish`](Self::finish) is a truncated stream. A script of
/// OpenAI events answers a request that does not stream with one JSON body, after all its waits.
///
/// ```text
/// Script::new().role().wait(ms(800)).tokens(20, ms(25)).finish()  // healthy
/// Script::new().role().tokens(3, ms(25)).hang()                   // stalls
/// Script::error(429).header("retry-after", "2")                   // throttles
/// ```
///
/// Scripts are written by programmers, so an invalid status or header panics.
#[derive(Clone, Debug, Default)]
pub struct Script {
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    pub(super) steps: Arc<Vec<Step>>,
    /// It follows the steps, in a form that depends on the request.
    story: Option<Story>,
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    Wait(Duration),
    /// Waits until this long after the request arrived.
    Until(Duration),
    Headers,
    Raw(Bytes),
    Repeat {
        bytes: Bytes,
        gap: Duration,
    },
    Trailers(HeaderMap),
    Reset,
    Hang,
    Event(Event),
}

/// A step that is written in the request's own format, chat or completions.
#[derive(Clone, Debug)]
pub(super) enum Event {
    Role,
    Tokens { kind: TokenKind, count: usize, gaps: Vec<Duration> },
    Text(String),
    ToolCall(String),
    FinishReason(String),
    Usage(Value),
    Finish,
}

/// Whole scripts.
impl Script {
    /// A 200 event stream with no steps yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// A complete answer whose first token comes at once.
    pub fn healthy(tokens: usize, gap: Duration) -> Self {
        Self::new().role().tokens(tokens, gap).finish()
    }

    /// Accepts the request and sends nothing, not even headers.
    pub fn silent() -> Self {
        Self::new().hang()
    }

    /// An error with the body that is usual for its status.
    pub fn error(status: u16) -> Self {
        Self::new().status(status).json(&openai::status_error(status))
    }

    /// llama.cpp's 503 while it loads its model.
    pub fn loading() -> Self {
        Self::new().status(503).json(&openai::loading_error())
    }

    /// vLLM's 400 for a prompt over the context length.
    pub fn context_length() -> Self {
        Self::new().status(400).json(&openai::context_length_error(2048))
    }

    /// Replays a file of `testdata/captures` with its timing, `speed` times as fast.
    pub fn capture(path: impl AsRef<Path>, speed: f64) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Line {
            t_ms: f64,
            status: Option<u16>,
            #[serde(default)]
            headers: std::collections::BTreeMap<String, String>,
            data: Option<String>,
        }
        let path = path.as_ref();
        let unreadable = || format!("cannot read the capture {}", path.display());
        let text = std::fs::read_to_string(path).with_context(unreadable)?;
        let mut script = Self::new();
        for line in serde_json::Deserializer::from_str(&text).into_iter::<Line>() {
            let line = line.with_context(unreadable)?;
            script =
                script.step(Step::Until(Duration::try_from_secs_f64(line.t_ms / 1e3 / speed)?));
            if let Some(status) = line.status {
                script = script.status(status).headers();
            }
            for (name, value) in line.headers {
                // These describe the recorded connection, and HTTP/2 forbids them.
                if !["connection", "keep-alive", "transfer-encoding"].contains(&name.as_str()) {
                    script = script.header(&name, value);
                }
            }
            if let Some(data) = line.data {
                script = script.raw(data);
            }
        }
        Ok(script)
    }
}

/// An answer that one backend can take up from another: `word0 word1 word2` and so on.
///
/// It is in the dialect of the request's path: chat, completions, Anthropic or Ollama. It keeps to
/// the request's cap, and goes on from a last assistant message or from a prompt that ends with its
/// beginning. Other steps come before it, so `continuable(20, ms(5)).wait(ms(800))` starts late.
impl Script {
    /// The input tokens that such an answer reports, beside those of a prefill.
    pub const CONTINUABLE_INPUT_TOKENS: u64 = story::INPUT_TOKENS as u64;

    pub fn continuable(tokens: usize, gap: Duration) -> Self {
        let story = Story { tokens, gap, on_prefill: OnPrefill::Continue, breaks: None };
        Self { story: Some(story), ..Self::new() }
    }

    /// The text of its first tokens.
    pub fn continuable_text(tokens: usize) -> String {
        (0..tokens).map(story::token).collect()
    }

    /// What it does with a last assistant message. If it ignores that, it begins the text again.
    pub fn on_prefill(mut self, on_prefill: OnPrefill) -> Self {
        self.story().on_prefill = on_prefill;
        self
    }

    /// Breaks off a stream once it has sent this many tokens itself. One with fewer left ends well.
    pub fn breaks_after(mut self, tokens: usize, how: Break) -> Self {
        self.story().breaks = Some((tokens, how));
        self
    }

    fn story(&mut self) -> &mut Story {
        self.story.as_mut().expect("the script began with `continuable`")
    }

    /// The script with plain steps in place of such an answer.
    pub(super) fn for_request(mut self, id: &str, request: &Received) -> Self {
        match self.story.take() {
            Some(story) => story.tell(self, id, request),
            None => self,
        }
    }
}

/// The response's head, waits and endings.
impl Script {
    pub fn status(mut self, status: u16) -> Self {
        self.status = StatusCode::from_u16(status).expect("a status has three digits");
        self
    }

    /// Sets a response header. `content-type` is `text/event-stream` unless set.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.headers.extend(one_header(name, value.as_ref()));
        self
    }

    /// Sends the headers now, ahead of any body.
    pub fn headers(self) -> Self {
        self.step(Step::Headers)
    }

    pub fn wait(self, duration: Duration) -> Self {
        self.step(Step::Wait(duration))
    }

    /// Sends nothing more, until the peer leaves.
    pub fn hang(self) -> Self {
        self.step(Step::Hang)
    }

    /// Closes an HTTP/1.1 connection, or resets an HTTP/2 stream.
    pub fn reset(self) -> Self {
        self.step(Step::Reset)
    }

    /// Ends the response with a trailer, over HTTP/2.
    pub fn trailer(self, name: &str, value: &str) -> Self {
        self.step(Step::Trailers(one_header(name, value.as_bytes())))
    }

    fn step(mut self, step: Step) -> Self {
        Arc::make_mut(&mut self.steps).push(step);
        self
    }
}

/// OpenAI events. In a run of tokens the first comes at once, and the gap lies between them.
impl Script {
    /// The opening chunk, which has a role and no token.
    pub fn role(self) -> Self {
        self.event(Event::Role)
    }

    /// Content tokens. Those of a backend named `a` read `a0 `, `a1 ` and so on.
    pub fn tokens(self, count: usize, gap: Duration) -> Self {
        self.run(TokenKind::Content, count, &[gap])
    }

    /// Content tokens whose gaps go round `gaps`.
    pub fn uneven_tokens(self, count: usize, gaps: &[Duration]) -> Self {
        self.run(TokenKind::Content, count, gaps)
    }

    pub fn reasoning(self, count: usize, gap: Duration) -> Self {
        self.run(TokenKind::Reasoning, count, &[gap])
    }

    pub fn refusal(self, count: usize, gap: Duration) -> Self {
        self.run(TokenKind::Refusal, count, &[gap])
    }

    /// Opens a tool call, with no arguments yet.
    pub fn tool_call(self, name: &str) -> Self {
        self.event(Event::ToolCall(name.into()))
    }

    pub fn tool_arguments(self, count: usize, gap: Duration) -> Self {
        self.run(TokenKind::ToolArguments, count, &[gap])
    }

    /// One content event with this text, of any size.
    pub fn text(self, text: impl Into<String>) -> Self {
        self.event(Event::Text(text.into()))
    }

    /// The proper end: a finish reason, usage if the request asked for it, and `[DONE]`.
    pub fn finish(self) -> Self {
        self.event(Event::Finish)
    }

    /// The finish reason alone.
    pub fn finish_reason(self, reason: &str) -> Self {
        self.event(Event::FinishReason(reason.into()))
    }

    /// A usage event, whether or not the request asked for one.
    pub fn usage(self, input: u64, output: u64, cached: u64) -> Self {
        self.event(Event::Usage(openai::usage(input, output, cached)))
    }

    /// `[DONE]` alone.
    pub fn done(self) -> Self {
        self.raw(openai::DONE)
    }

    /// An error inside the stream, like the body of [`error`](Self::error).
    pub fn error_event(self, status: u16) -> Self {
        self.raw(openai::event(&openai::status_error(status)))
    }

    fn run(self, kind: TokenKind, count: usize, gaps: &[Duration]) -> Self {
        assert!(!gaps.is_empty(), "a run of tokens needs at least one gap");
        if count == 0 {
            self
        } else {
            self.event(Event::Tokens { kind, count, gaps: gaps.to_vec() })
        }
    }

    fn event(self, event: Event) -> Self {
        self.step(Step::Event(event))
    }
}

/// Bytes, for other dialects and for malformed streams.
impl Script {
    pub fn raw(self, bytes: impl Into<Bytes>) -> Self {
        self.step(Step::Raw(bytes.into()))
    }

    /// Sends `size` bytes at a time. A gap of 1 ms keeps the pieces in separate reads.
    pub fn raw_in_pieces(self, bytes: impl Into<Bytes>, size: usize, gap: Duration) -> Self {
        let bytes = bytes.into();
        bytes.chunks(size).fold(self, |script, piece| script.raw(bytes.slice_ref(piece)).wait(gap))
    }

    /// Sends `bytes` again and again, until the peer leaves.
    pub fn raw_for_ever(self, bytes: impl Into<Bytes>, gap: Duration) -> Self {
        self.step(Step::Repeat { bytes: bytes.into(), gap })
    }

    pub fn comment(self) -> Self {
        self.raw(COMMENT)
    }

    pub fn comments_for_ever(self, gap: Duration) -> Self {
        self.raw_for_ever(COMMENT, gap)
    }

    /// The whole body, with a `content-length`.
    pub fn body(mut self, bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        self.headers.insert(CONTENT_LENGTH, bytes.len().into());
        self.raw(bytes)
    }

    /// The whole body, as `application/json`.
    pub fn json(mut self, body: &Value) -> Self {
        self.headers.insert(CONTENT_TYPE, JSON);
        self.body(body.to_string())
    }
}

pub(super) const COMMENT: &str = ": keep-alive\n\n";

fn one_header(name: &str, value: &[u8]) -> HeaderMap {
    let name = HeaderName::try_from(name).expect("a valid header name");
    HeaderMap::from_iter([(name, HeaderValue::from_bytes(value).expect("a valid header value"))])
}
