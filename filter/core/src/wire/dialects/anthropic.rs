//! Anthropic Messages.

use super::{CapRules, Spec, chat};
use crate::wire::errors::{ERROR, Failure};
use crate::wire::event::{ENVELOPE, Event, Quiet, Step, count};
use crate::wire::operation::Route;
use crate::wire::request::{CONTINUABLE, RequestFields};
use crate::wire::shape::{Shape, Value, ignored, leaf, object};
use crate::wire::usage::Count;

pub static SPEC: Spec = Spec {
    routes: &[
        Route::new("/v1/messages", None).ambiguous(),
        // Vertex AI.
        Route::with_model("/anthropic/models/", ":streamRawPredict", None),
        Route::with_model("/anthropic/models/", ":rawPredict", None),
    ],
    request: &object(&[("max_tokens", &leaf(RequestFields::cap::<0>))])
        .and(&CONTINUABLE)
        .on(RequestFields::body),
    cap: CapRules::named("max_tokens"),
    event: &EVENT,
    error_body,
    error_event: |body, _, _| format!("event: error\ndata: {body}\n\n"),
    ..chat::SPEC
};

pub static EVENT: Shape<Event> = object(&[
    ("type", &leaf(event_type)),
    ("delta", &DELTA),
    ("content_block", &BLOCK),
    ("message", &MESSAGE),
    ("usage", &USAGE),
    ("error", &ERROR),
    // Only a whole response has these here.
    ("content", &object(&[("type", &leaf(Event::whole_item_type))])),
    ("stop_reason", &leaf(Event::fail_if_fault)),
])
.and(&ENVELOPE)
.on(conclude);

pub static DELTA: Shape<Event> = object(&[
    ("type", &ignored()),
    ("text", &leaf(Event::text_delta)),
    ("thinking", &leaf(thinking_delta)),
    ("partial_json", &leaf(Event::hidden_delta)),
    ("stop_reason", &leaf(Event::stop_reason)),
]);

static BLOCK: Shape<Event> = object(&[
    ("type", &leaf(block_type)),
    ("text", &leaf(Event::text)),
    ("thinking", &leaf(Event::hidden)),
]);

/// The output count of `message_start` is a placeholder.
pub static MESSAGE: Shape<Event> = object(&[("usage", &INPUT_USAGE)]);

pub static USAGE: Shape<Event> = object(&[
    ("output_tokens", count!(Output)),
    ("output_tokens_details", &object(&[("thinking_tokens", count!(Reasoning))])),
    ("iterations", &ITERATION),
])
.and(&INPUT_USAGE);

static INPUT_USAGE: Shape<Event> = object(&[
    ("input_tokens", count!(Input)),
    ("cache_read_input_tokens", count!(CacheRead)),
    ("cache_creation_input_tokens", count!(CacheWritten)),
]);

/// One run of a model within the call: a turn, a compaction, or an advisor's answer.
static ITERATION: Shape<Event> = object(&[
    ("input_tokens", &leaf(|event, value| event.count_part(Count::RunsInput, value))),
    (
        "cache_creation_input_tokens",
        &leaf(|event, value| event.count_part(Count::RunsInput, value)),
    ),
    ("cache_read_input_tokens", &leaf(|event, value| event.count_part(Count::RunsCached, value))),
    ("output_tokens", &leaf(|event, value| event.count_part(Count::RunsOutput, value))),
]);

fn event_type(event: &mut Event, value: &Value<'_>) {
    event.note(value);
    match value.word() {
        b"content_block_delta" | b"message_delta" => {}
        b"message_start" => event.may_open = true,
        b"content_block_start" => event.pending.step = Step::Opens,
        b"content_block_stop" => event.quiet = Some(Quiet::Closed),
        b"message_stop" => event.last = true,
        b"error" => event.failed = true,
        _ => return event.kind(value),
    }
    event.in_dialect = true;
}

fn block_type(event: &mut Event, value: &Value<'_>) {
    event.note(value);
    let (pending, name) = (&mut event.pending, value.word());
    pending.item_is_call = name.ends_with(b"tool_use");
    pending.item_is_output = name == b"redacted_thinking";
    pending.item_quiet = Some(match name {
        b"text" => Quiet::Over,
        b"tool_use" => Quiet::WhileOpen,
        // Thinking, server-side tools, and their results, which the model must read before it goes on.
        _ => Quiet::UntilNext,
    });
}

/// Thinking is sent as a summary, in bursts, with the silent reasoning itself between them.
fn thinking_delta(event: &mut Event, value: &Value<'_>) {
    event.hidden_delta(value);
    event.quiet = Some(Quiet::UntilNext);
}

pub fn conclude(event: &mut Event, value: &Value<'_>) {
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
