//! What came back, and when.

use std::borrow::Cow;
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use reqwest::header::HeaderMap;
use serde_json::Value;
use tokenclock_core::gaps::GapStats;
use tokenclock_core::names::{Outcome, header};
use tokenclock_core::telemetry::timeline::{Timeline, round};
use tokenclock_core::time::to_ms;
use tokenclock_core::wire::{Dialect, Usage};

/// How a call ended, as its client sees it. Reasons are present where the filter gave one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Complete,
    /// A status other than 2xx.
    HttpError(Option<Outcome>),
    /// An error inside a 200, of the kind that SDKs raise on.
    ErrorEvent(Option<Outcome>),
    /// The connection or stream broke after the headers.
    Reset(String),
    /// A clean end before the answer was finished, which SDKs take for success.
    SilentCut,
    /// The call failed before any response.
    NoResponse(String),
    /// The client hung up, as its call said to.
    Left,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Complete => f.write_str("complete"),
            Self::HttpError(None) => f.write_str("HTTP error"),
            Self::HttpError(Some(reason)) => write!(f, "HTTP error {reason}"),
            Self::ErrorEvent(None) => f.write_str("error event"),
            Self::ErrorEvent(Some(reason)) => write!(f, "error event {reason}"),
            Self::Reset(cause) => write!(f, "reset: {cause}"),
            Self::SilentCut => f.write_str("cut short with no error"),
            Self::NoResponse(cause) => write!(f, "no response: {cause}"),
            Self::Left => f.write_str("the client hung up"),
        }
    }
}

/// One read that brought tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    pub at: Duration,
    pub tokens: u32,
}

/// One timed call. Times count from the moment that it was sent.
#[derive(Clone)]
pub struct Reply {
    pub dialect: Dialect,
    pub model: Option<String>,
    pub streaming: bool,
    pub started: SystemTime,
    pub status: Option<u16>,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    pub headers_at: Option<Duration>,
    pub first_byte: Option<Duration>,
    pub first_token: Option<Duration>,
    /// The first visible text, which comes after any reasoning.
    pub first_text: Option<Duration>,
    pub total: Duration,
    pub arrivals: Vec<Arrival>,
    /// Events that held output. `usage` has the server's own count.
    pub tokens: u64,
    pub gaps: GapStats,
    pub usage: Usage,
    pub ending: Ending,
}

impl Reply {
    pub fn is_complete(&self) -> bool {
        self.ending == Ending::Complete
    }

    /// Whether the client hung up because the reply was over the probe's limit.
    pub(crate) fn is_too_large(&self) -> bool {
        matches!(&self.ending, Ending::Reset(why) if why.ends_with(crate::limits::PROBED_REPLY.of))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The backend that the filter says answered.
    pub fn backend(&self) -> Option<&str> {
        self.header(header::BACKEND)
    }

    /// The number of attempts that the filter says it made.
    pub fn attempts(&self) -> Option<u32> {
        self.header(header::ATTEMPTS)?.parse().ok()
    }

    /// The reason that the filter gave for a failure, in a header or an error event.
    pub fn reason(&self) -> Option<Outcome> {
        match self.ending {
            Ending::HttpError(reason) | Ending::ErrorEvent(reason) => reason,
            _ => None,
        }
    }

    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    /// The body as JSON, or null if it is something else.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The ending in the words of a timeline.
    pub fn outcome(&self) -> Outcome {
        match self.ending {
            Ending::Complete => Outcome::Ok,
            Ending::SilentCut => Outcome::Truncated,
            Ending::Left => Outcome::ClientGone,
            _ => self.reason().unwrap_or(Outcome::UpstreamError),
        }
    }

    /// The call in the filter's format. A client sees no queue, so its first token includes that.
    pub fn to_timeline(&self) -> Timeline {
        let ms = |span: Duration| round(to_ms(span));
        let text = |name| self.header(name).map(str::to_owned);
        let since_epoch = self.started.duration_since(UNIX_EPOCH).ok();
        let counted = (self.usage.output.is_none() && self.tokens > 0).then_some(self.tokens);
        let mut timeline = Timeline {
            start_unix_ms: since_epoch.and_then(|span| span.as_millis().try_into().ok()),
            dialect: Some(self.dialect.as_str().to_owned()),
            model: self.model.clone(),
            streaming: Some(self.streaming),
            backend: text(header::BACKEND),
            outcome: self.outcome().to_string(),
            status: self.status,
            cause: matches!(self.ending, Ending::Reset(_) | Ending::NoResponse(_))
                .then(|| "connection".to_owned()),
            first_token_ms: self.first_token.map(ms),
            stream_ms: self.first_token.map(|first| round(ms(self.total) - ms(first))),
            unanswered_ms: self.first_token.is_none().then(|| ms(self.total)),
            total_ms: Some(ms(self.total)),
            headers_ms: self.headers_at.map(ms),
            first_byte_ms: self.first_byte.map(ms),
            first_text_ms: self.first_text.map(ms),
            gap_mean_ms: self.gaps.mean_ms().map(round),
            gap_cv: self.gaps.cv().map(round),
            gap_max_ms: self.gaps.longest().map(ms),
            input_tokens: self.usage.input,
            output_tokens: self.usage.output.or(counted),
            output_tokens_estimated: counted.is_some(),
            cached_tokens: self.usage.cached,
            reasoning_tokens: self.usage.reasoning,
            backend_request_id: text("x-request-id").or_else(|| text("request-id")),
            ..Timeline::new()
        };
        timeline.split_first_token(self.usage.prefill_ms);
        timeline
    }
}

/// Short enough for a failed assertion: only the end of the body.
impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tail = &self.body[self.body.len().saturating_sub(400)..];
        f.debug_struct("Reply")
            .field("ending", &self.ending)
            .field("status", &self.status)
            .field("tokens", &self.tokens)
            .field("first_token", &self.first_token)
            .field("total", &self.total)
            .field("headers", &self.headers)
            .field("body_end", &String::from_utf8_lossy(tail))
            .finish_non_exhaustive()
    }
}
