//! Cohere's chat API, version 2.

use super::{CapRules, Spec, chat};
use crate::wire::errors::{self, ERROR, Failure};
use crate::wire::event::{ENVELOPE, Event, Quiet, count};
use crate::wire::operation::Route;
use crate::wire::request::{REQUEST, RequestFields};
use crate::wire::shape::{Shape, Value, leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[Route::new("/v2/chat", None).ambiguous()],
    request: &object(&[("max_tokens", &leaf(RequestFields::cap::<0>))])
        .and(&REQUEST)
        .on(RequestFields::body),
    cap: CapRules::named("max_tokens"),
    event: &EVENT,
    error_body,
    error_event,
    ..chat::SPEC
};

/// A whole response has at its top what an event has under `delta`.
static EVENT: Shape<Event> =
    object(&[("type", &leaf(event_type)), ("delta", &DELTA)]).and(&DELTA).on(conclude);

static DELTA: Shape<Event> = object(&[
    ("message", &MESSAGE),
    ("finish_reason", &leaf(Event::stop_reason)),
    ("usage", &USAGE),
    ("error", &ERROR),
])
.and(&ENVELOPE);

static MESSAGE: Shape<Event> = object(&[
    ("content", &CONTENT),
    ("tool_plan", &leaf(thinking)),
    ("tool_calls", &chat::TOOL_CALL),
])
.on(errors::message);

static CONTENT: Shape<Event> = object(&[
    ("text", &leaf(Event::text_delta)),
    ("thinking", &leaf(thinking)),
    ("type", &leaf(content_type)),
]);

/// `tokens` is what the model read and wrote. `billed_units` leaves out Cohere's own prompt.
static USAGE: Shape<Event> = object(&[
    (
        "tokens",
        &object(&[
            ("input_tokens", count!(Input)),
            ("output_tokens", count!(Output)),
            ("reasoning_tokens", count!(Reasoning)),
        ]),
    ),
    (
        "billed_units",
        &object(&[
            ("input_tokens", count!(FallbackInput)),
            ("output_tokens", count!(FallbackOutput)),
        ]),
    ),
    ("cached_tokens", count!(Cached)),
]);

fn event_type(event: &mut Event, value: &Value<'_>) {
    event.kind(value);
    match value.word() {
        b"message-start" => event.may_open = true,
        b"content-start" | b"content-delta" | b"tool-plan-delta" | b"message-end" => {}
        b"tool-call-start" | b"tool-call-delta" | b"citation-start" | b"citation-end" => {}
        b"content-end" | b"tool-call-end" => event.quiet = Some(Quiet::Closed),
        _ => return,
    }
    event.in_dialect = true;
}

/// Only the start of a block has this key.
fn content_type(event: &mut Event, value: &Value<'_>) {
    event.note(value);
    event.pending.item_quiet =
        Some(if value.word() == b"text" { Quiet::Over } else { Quiet::UntilNext });
}

/// Reasoning, or the plan that comes before tool calls.
fn thinking(event: &mut Event, value: &Value<'_>) {
    event.hidden_delta(value);
    if value.has_content() {
        event.quiet = Some(Quiet::UntilNext);
    }
}

fn conclude(event: &mut Event, value: &Value<'_>) {
    if value.closes() && event.pending.item_quiet.is_some() {
        (event.quiet, event.filler) = (event.pending.item_quiet, false);
    }
}

fn error_body(failure: &Failure<'_>) -> String {
    format!(r#"{{"message":{},"code":"{}"}}"#, failure.quoted_message(), failure.reason)
}

/// Cohere has no error event: a stream that fails ends with this finish reason.
fn error_event(_: &str, failure: &Failure<'_>, _: u64) -> String {
    let delta = format!(r#"{{"finish_reason":"ERROR","error":{}}}"#, failure.quoted_message());
    format!("event: message-end\ndata: {{\"type\":\"message-end\",\"delta\":{delta}}}\n\n")
}
