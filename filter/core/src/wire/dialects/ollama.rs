//! Ollama's own chat and generate APIs.

use super::{Spec, chat};
use crate::wire::endpoint::Route;
use crate::wire::errors::{ERROR, ERROR_FIELDS, Failure};
use crate::wire::event::{Event, Quiet, count};
use crate::wire::request::{Found, REQUEST};
use crate::wire::shape::{Shape, Value, leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[Route::new("/api/chat", None), Route::new("/api/generate", None)],
    request: &object(&[(
        "options",
        &object(&[("num_predict", &leaf(Found::cap::<0>))]).on(Found::options),
    )])
    .and(&REQUEST)
    .on(Found::body),
    streams_by_default: true,
    cap: Some("num_predict"),
    cap_parent: Some("options"),
    zero_cap_is_unlimited: true,
    event: &EVENT,
    error_body,
    ..chat::SPEC
};

static EVENT: Shape<Event> = object(&[
    ("created_at", &leaf(Event::varies)),
    ("message", &MESSAGE),
    ("response", &leaf(Event::text)),
    ("thinking", &leaf(Event::hidden)),
    ("done", &leaf(|event, value| (event.in_dialect, event.last) = (true, value.is_true()))),
    ("prompt_eval_count", count!(Input)),
    ("eval_count", count!(Output)),
    (
        "prompt_eval_duration",
        &leaf(|event, value| event.prefill_ms = value.number().map(|nanos| nanos / 1e6)),
    ),
    ("error", &ERROR),
])
.and(&ERROR_FIELDS);

static MESSAGE: Shape<Event> = object(&[
    ("content", &leaf(Event::text)),
    ("thinking", &leaf(Event::hidden)),
    ("tool_calls", &leaf(tool_call)),
]);

/// Each call arrives whole, so nothing is sent while the next is being made.
fn tool_call(event: &mut Event, value: &Value<'_>) {
    if value.closes() {
        event.add_tool_call();
        event.quiet = Some(Quiet::WhileOpen);
    }
}

/// Clients fail with a type error unless `error` is a string.
fn error_body(failure: &Failure<'_>) -> String {
    format!(r#"{{"error":{},"code":"{}"}}"#, failure.quoted_message(), failure.reason)
}
