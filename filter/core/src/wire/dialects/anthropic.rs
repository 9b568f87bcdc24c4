//! Anthropic Messages.

use super::{Spec, chat};
use crate::wire::endpoint::Route;
use crate::wire::errors::{ERROR, Failure};
use crate::wire::event::{Event, Quiet, Step, count};
use crate::wire::request::{Found, REQUEST};
use crate::wire::shape::{Shape, Value, leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[
        Route::new("/v1/messages", None),
        // Vertex AI.
        Route::with_model("/anthropic/models/", ":streamRawPredict", None),
        Route::with_model("/anthropic/models/", ":rawPredict", None),
    ],
    request: &object(&[
        ("max_tokens", &leaf(Found::cap::<0>)),
        ("thinking", &object(&[("budget_tokens", &leaf(Found::thinking_budget))])),
    ])
    .and(&REQUEST)
    .on(Found::body),
    cap: Some("max_tokens"),
    event: &EVENT,
    error_body,
    error_event: |body, _, _| format!("event: error\ndata: {body}\n\n"),
    ..chat::SPEC
};

static EVENT: Shape<Event> = object(&[
    ("type", &leaf(event_type)),
    (
        "delta",
        &object(&[("partial_json", &leaf(Event::hidden)), ("stop_reason", &leaf(stop_reason))])
            .and(&TEXT),
    ),
    ("content_block", &object(&[("type", &leaf(block_type))]).and(&TEXT)),
    // The output count of `message_start` is a placeholder.
    ("message", &object(&[("usage", &INPUT_USAGE)])),
    ("usage", &object(&[("output_tokens", count!(Output))]).and(&INPUT_USAGE)),
    ("error", &ERROR),
    // Only a whole response has its content here.
    ("content", &object(&[("type", &leaf(whole_block_type))])),
])
.on(conclude);

static TEXT: Shape<Event> = object(&[("text", &leaf(Event::text)), ("thinking", &leaf(thinking))]);

static INPUT_USAGE: Shape<Event> = object(&[
    ("input_tokens", count!(Input)),
    ("cache_read_input_tokens", count!(CacheRead)),
    ("cache_creation_input_tokens", count!(CacheWritten)),
]);

fn event_type(event: &mut Event, value: &Value<'_>) {
    match value.word() {
        b"message_start" | b"content_block_delta" => {}
        b"content_block_start" => (event.pending.step, event.progress) = (Step::Opens, true),
        b"content_block_stop" => (event.quiet, event.progress) = (Some(Quiet::Closed), true),
        b"message_delta" => event.progress = true,
        b"message_stop" => event.last = true,
        b"error" => event.failed = true,
        _ => return event.foreign_type(value),
    }
    event.in_dialect = true;
}

fn block_type(event: &mut Event, value: &Value<'_>) {
    let (pending, name) = (&mut event.pending, value.word());
    pending.item_is_call = name.ends_with(b"tool_use");
    pending.item_is_output = name == b"redacted_thinking";
    pending.item_quiet = Some(match name {
        b"text" => Quiet::Over,
        // Thinking may be left out of the stream, until a delta shows that it is not.
        b"tool_use" | b"thinking" => Quiet::WhileOpen,
        // Server-side tools, and their results, which the model must read before it goes on.
        _ => Quiet::UntilNext,
    });
}

fn whole_block_type(event: &mut Event, value: &Value<'_>) {
    if value.word().ends_with(b"tool_use") {
        event.add_tool_call();
    }
}

fn thinking(event: &mut Event, value: &Value<'_>) {
    if event.output(value) {
        event.quiet = Some(Quiet::Over);
    }
}

fn stop_reason(event: &mut Event, value: &Value<'_>) {
    if !value.word().is_empty() {
        (event.choices, event.finished) = (1, 1);
    }
}

fn conclude(event: &mut Event, value: &Value<'_>) {
    if value.closes() && event.pending.step == Step::Opens {
        event.open_item();
    }
}

fn error_body(failure: &Failure<'_>) -> String {
    let (message, kind, reason) = (failure.quoted_message(), failure.error_type(), failure.reason);
    format!(
        r#"{{"type":"error","error":{{"type":"{kind}","message":{message},"code":"{reason}"}}}}"#
    )
}
