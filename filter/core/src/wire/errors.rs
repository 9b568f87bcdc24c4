//! The errors that backends send, and the ones that we send.

use super::event::Event;
use super::shape::{Shape, Value, leaf, object};
use crate::names::Outcome;

/// How far into an error body its cause is looked for.
const SEARCHED_BYTES: usize = 2048;

const LOADING: &[&str] = &[
    "loading model",
    "model is loading",
    "currently loading",
    "still loading",
    "model is not ready",
    "model_not_ready",
    "modelnotready",
];
/// These contain a phrase of [`LOADING`], but waiting does not cure them.
const FAILED_TO_LOAD: &[&str] = &["error loading", "failed loading", "downloading"];
const CONTEXT_LENGTH: &[&str] = &[
    "context length",
    "context_length",
    "context size",
    "context_size",
    "context window",
    "contextwindow",
    "maximum model length",
    "prompt is too long",
    "input is too long",
    "exceeds the maximum number of tokens",
    "`inputs` tokens + `max_new_tokens`",
    "`inputs` must have less than",
    "context limit",
    "prompt too long",
    "prompt exceeds",
    "too many input tokens",
    "too many tokens:",
    "model token limit",
    "range of input length",
    "maximum allowed length",
    "maximum input length",
    "maximum prompt length",
    "maximum sequence length",
    "reduce the length of the",
    // Servers often name the setting that the prompt has run into.
    "max_model_len",
    "max_num_tokens",
    "max_seq_len",
    "max_total_tokens",
    "max_input_len",
    "max_position_embeddings",
    "exceeds the kv",
    "kv cache can hold",
];
/// Parts of the finish reasons that name a fault, such as `network_error`, vLLM's `abort` and
/// DeepSeek's `insufficient_system_resource`. A length limit or a content filter is no fault.
const FAULTS: &[&str] = &[
    "error",
    "abort",
    "fail",
    "timeout",
    "timed_out",
    "malformed",
    "unexpected",
    "insufficient",
    "overloaded",
    "unavailable",
    "rate_limit",
];
/// The status that an error's type or code stands for, for errors inside a 200.
const IMPLIED_STATUS: &[(&str, u16)] = &[
    ("rate_limit", 429),
    ("ratelimit", 429),
    ("quota", 429),
    ("throttl", 429),
    ("too_many_requests", 429),
    ("resource_exhausted", 429),
    ("invalid", 400),
    ("badrequest", 400),
    ("validation", 400),
    ("content_filter", 400),
    ("policy", 400),
    ("toxic", 400),
    ("too_large", 413),
    ("authentication", 401),
    ("billing", 402),
    ("permission", 403),
    ("accessdenied", 403),
    ("not_found", 404),
];

/// What kind of error a backend sent, which decides whether a retry can cure it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The model is still being loaded.
    Loading,
    Throttled,
    /// A fault or an overload on the backend's side.
    Server,
    /// The prompt does not fit this model.
    ContextLength,
    /// The request itself is at fault.
    Rejected,
}

/// Classifies an HTTP error by its status and the start of its body.
pub fn classify_error(status: u16, body: &[u8]) -> ErrorKind {
    let mut hints = ErrorHints { status: Some(status), ..ErrorHints::default() };
    hints.read_message(body);
    hints.kind()
}

/// Whether this is the body of another Envoy's 503, such as a sidecar's, for a server that takes no connection.
pub(crate) fn tells_of_refusal(body: &[u8]) -> bool {
    let failed =
        body.starts_with(b"upstream connect error") && contains(body, "remote connection failure");
    body.starts_with(b"no healthy upstream") || (failed && !contains(body, "TLS"))
}

/// What the fields of an error give away.
#[derive(Clone, Copy, Default)]
pub struct ErrorHints {
    status: Option<u16>,
    implied_status: Option<u16>,
    loading: bool,
    context_length: bool,
}

impl ErrorHints {
    fn read_message(&mut self, text: &[u8]) {
        let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| contains(text, phrase));
        self.loading |= has_any(LOADING) && !has_any(FAILED_TO_LOAD);
        self.context_length |= has_any(CONTEXT_LENGTH);
    }

    /// Reads an error's type or code, such as `rate_limit_error`.
    pub fn read_code(&mut self, code: &[u8]) {
        if let Some((_, status)) = IMPLIED_STATUS.iter().find(|(part, _)| contains(code, part)) {
            // OpenAI gives some rate limits the type of an invalid request.
            self.implied_status = self.implied_status.max(Some(*status));
        }
        self.read_message(code);
    }

    /// Says whether `reason` names a fault, and reads it as that fault's code if so.
    pub fn read_finish_reason(&mut self, reason: &[u8]) -> bool {
        let is_fault = reason != b"stop" && FAULTS.iter().any(|part| contains(reason, part));
        if is_fault {
            self.read_code(reason);
            // Cohere's word for a full context.
            self.context_length |= reason == b"ERROR_LIMIT";
        }
        is_fault
    }

    pub fn set_status(&mut self, status: u16) {
        self.status = Some(status);
    }

    pub fn kind(&self) -> ErrorKind {
        // The status comes first, since a 400 may quote the prompt, and a 429 may speak of tokens.
        match self.status.or(self.implied_status) {
            None | Some(429 | 503) if self.loading => ErrorKind::Loading,
            None | Some(400 | 413 | 422 | 500) if self.context_length => ErrorKind::ContextLength,
            Some(429) => ErrorKind::Throttled,
            None | Some(408 | 500..) => ErrorKind::Server,
            Some(_) => ErrorKind::Rejected,
        }
    }
}

fn contains(text: &[u8], phrase: &str) -> bool {
    let text = text.get(..SEARCHED_BYTES).unwrap_or(text);
    // Every status and finish reason is searched, so a look at one byte spares most comparisons.
    let first = phrase.bytes().next().unwrap_or(0) | 0x20;
    text.windows(phrase.len().max(1)).any(|window| {
        window.first().is_some_and(|byte| byte | 0x20 == first)
            && window.eq_ignore_ascii_case(phrase.as_bytes())
    })
}

/// The fields that describe an error, inside an `error` object or at an event's top level.
pub static ERROR_FIELDS: Shape<Event> = object(&[
    ("message", &leaf(message)),
    ("code", &leaf(code)),
    (
        "type",
        &leaf(|event, value| {
            event.kind(value);
            code(event, value);
        }),
    ),
    ("status", &leaf(code)),
    ("status_code", &leaf(code)),
    ("error_type", &leaf(code)),
]);

/// The value of an `error` key. As in the official clients, an empty one is no error.
pub static ERROR: Shape<Event> = object(&[]).and(&ERROR_FIELDS).on(|event, value| {
    event.failed |= value.has_content();
    message(event, value);
});

pub fn message(event: &mut Event, value: &Value<'_>) {
    event.hints.read_message(value.word());
    event.note(value);
}

fn code(event: &mut Event, value: &Value<'_>) {
    let number = value.count().or_else(|| str::from_utf8(value.word()).ok()?.parse().ok());
    if let Some(status @ 400..600) = number {
        event.hints.set_status(status as u16);
    }
    event.hints.read_code(value.word());
    event.note(value);
}

/// An error of the filter's own.
#[derive(Clone, Copy, Debug)]
pub struct Failure<'a> {
    /// The HTTP status that it has, or would have had before the commit point.
    pub status: u16,
    pub reason: Outcome,
    pub message: &'a str,
}

impl Failure<'_> {
    /// The message as a JSON string. It names the reason, since some clients show nothing else.
    pub(super) fn quoted_message(&self) -> String {
        let (reason, message) = (self.reason.as_str(), self.message);
        let prefix = if message.contains(reason) { String::new() } else { format!("{reason}: ") };
        serde_json::to_string(&(prefix + message)).unwrap_or_default()
    }

    /// The error type that OpenAI's and Anthropic's clients expect with the status.
    pub(super) fn error_type(&self) -> &'static str {
        match self.status {
            408 | 504 => "timeout_error",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            400..500 => "invalid_request_error",
            _ => "api_error",
        }
    }
}
