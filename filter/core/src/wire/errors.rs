//! The errors that backends send, and the ones that we send.

use super::event::Event;
use super::shape::{Json, Shape, Value, leaf, object};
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
    "maximum model length",
    "prompt is too long",
    "input is too long",
    "exceeds the maximum number of tokens",
    "`inputs` tokens + `max_new_tokens`",
    "`inputs` must have less than",
];
/// The status that an error's type or code stands for, for errors inside a 200.
const IMPLIED_STATUS: &[(&str, u16)] = &[
    ("rate_limit", 429),
    ("ratelimit", 429),
    ("quota", 429),
    ("resource_exhausted", 429),
    ("invalid", 400),
    ("badrequest", 400),
    ("validation", 400),
    ("content_filter", 400),
    ("policy", 400),
    ("too_large", 413),
    ("authentication", 401),
    ("billing", 402),
    ("permission", 403),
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
    let mut symptoms = Symptoms { status: Some(status), ..Symptoms::default() };
    symptoms.read_message(body);
    symptoms.kind()
}

/// What the fields of an error give away.
#[derive(Clone, Copy, Default)]
pub struct Symptoms {
    pub status: Option<u16>,
    implied_status: Option<u16>,
    loading: bool,
    context_length: bool,
}

impl Symptoms {
    fn read_message(&mut self, text: &[u8]) {
        let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| contains(text, phrase));
        self.loading |= has_any(LOADING) && !has_any(FAILED_TO_LOAD);
        self.context_length |= has_any(CONTEXT_LENGTH);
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
    text.windows(phrase.len().max(1)).any(|window| window.eq_ignore_ascii_case(phrase.as_bytes()))
}

/// The fields that describe an error, inside an `error` object or at an event's top level.
pub static ERROR_FIELDS: Shape<Event> = object(&[
    ("message", &leaf(message)),
    ("code", &leaf(code)),
    (
        "type",
        &leaf(|event, value| {
            event.foreign_type(value);
            code(event, value);
        }),
    ),
    ("status", &leaf(code)),
    ("status_code", &leaf(code)),
    ("error_type", &leaf(code)),
]);

/// The value of an `error` key. As in the official clients, an empty one is no error.
pub static ERROR: Shape<Event> = object(&[]).and(&ERROR_FIELDS).on(|event, value| {
    event.failed |=
        matches!(value.json, Json::Close { empty: false } | Json::Text { len: 1.., .. });
    message(event, value);
});

fn message(event: &mut Event, value: &Value<'_>) {
    event.symptoms.read_message(value.word());
}

fn code(event: &mut Event, value: &Value<'_>) {
    let (symptoms, word) = (&mut event.symptoms, value.word());
    let number = value.count().or_else(|| str::from_utf8(word).ok()?.parse().ok());
    if let Some(status @ 400..600) = number {
        symptoms.status = Some(status as u16);
    }
    if let Some((_, status)) = IMPLIED_STATUS.iter().find(|(part, _)| contains(word, part)) {
        // OpenAI gives some rate limits the type of an invalid request.
        symptoms.implied_status = symptoms.implied_status.max(Some(*status));
    }
    symptoms.read_message(word);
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
