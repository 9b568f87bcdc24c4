//! OpenAI Responses.

use super::{Spec, chat};
use crate::wire::endpoint::Route;
use crate::wire::errors::{ERROR, ERROR_FIELDS, Failure};
use crate::wire::event::{Event, Quiet, Step, count};
use crate::wire::repeat::Blank;
use crate::wire::request::{Found, REQUEST};
use crate::wire::shape::{Shape, Value, leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[Route::new("/responses", None)],
    request: &object(&[("max_output_tokens", &leaf(Found::cap::<0>))])
        .and(&REQUEST)
        .on(Found::body),
    cap: Some("max_output_tokens"),
    event: &EVENT,
    error_event,
    ..chat::SPEC
};

static EVENT: Shape<Event> = object(&[
    ("type", &leaf(event_type)),
    ("delta", &leaf(Event::hidden)),
    ("sequence_number", &leaf(sequence_number)),
    ("obfuscation", &leaf(Event::varies)),
    ("item", &object(&[("type", &leaf(item_type))])),
    ("response", &RESPONSE),
    // Only a whole response has its output here.
    ("output", &object(&[("type", &leaf(whole_item_type))])),
])
.and(&RESPONSE)
.on(conclude);

static RESPONSE: Shape<Event> =
    object(&[("usage", &USAGE), ("error", &ERROR), ("metrics", &chat::METRICS)]).and(&ERROR_FIELDS);

static USAGE: Shape<Event> = object(&[
    ("input_tokens", count!(Input)),
    ("output_tokens", count!(Output)),
    ("input_tokens_details", &chat::DETAILS),
    ("output_tokens_details", &chat::DETAILS),
]);

fn event_type(event: &mut Event, value: &Value<'_>) {
    event.foreign_type(value);
    event.failed |= value.word() == b"error";
    let Some(name) = value.word().strip_prefix(b"response.") else { return };
    event.in_dialect = true;
    match name {
        b"created" | b"queued" | b"in_progress" => return,
        b"completed" | b"incomplete" | b"done" | b"cancelled" => event.last = true,
        b"failed" => event.failed = true,
        b"output_item.added" => event.pending.step = Step::Opens,
        b"output_item.done" => event.quiet = Some(Quiet::Closed),
        b"output_text.delta" | b"refusal.delta" | b"audio.transcript.delta" => {
            event.pending.step = Step::TextDelta
        }
        b"reasoning_text.delta" | b"reasoning.delta" | b"audio.delta" => {
            event.pending.step = Step::ReasoningDelta
        }
        // Tool arguments, and the summaries that punctuate hidden reasoning.
        _ if name.ends_with(b".delta") => event.pending.step = Step::QuietDelta,
        _ => {}
    }
    event.progress = !name.ends_with(b".delta");
}

fn item_type(event: &mut Event, value: &Value<'_>) {
    event.pending.item_is_call = value.word().ends_with(b"_call");
    event.pending.item_quiet =
        Some(if value.word() == b"message" { Quiet::Over } else { Quiet::WhileOpen });
}

fn whole_item_type(event: &mut Event, value: &Value<'_>) {
    if value.word().ends_with(b"_call") {
        event.add_tool_call();
    }
}

fn sequence_number(event: &mut Event, value: &Value<'_>) {
    if let Some(sequence) = value.count() {
        event.sequence = Some(sequence);
        event.blanks.add(Blank::Sequence, &value.span);
    }
}

fn conclude(event: &mut Event, value: &Value<'_>) {
    if !value.closes() {
        return;
    }
    match event.pending.step {
        Step::TextDelta => event.visible = event.text_bytes > 0,
        Step::ReasoningDelta => event.quiet = Some(Quiet::Over),
        Step::QuietDelta => event.quiet = Some(Quiet::WhileOpen),
        Step::Opens => {
            event.text_bytes = 0;
            event.open_item();
        }
        Step::Other => event.text_bytes = 0,
    }
}

/// The documented event has flat fields, but the official clients raise only on a nested `error`.
fn error_event(body: &str, failure: &Failure<'_>, sequence: u64) -> String {
    let (message, reason) = (failure.quoted_message(), failure.reason);
    let nested = body.strip_prefix('{').unwrap_or(body);
    let flat = format!(r#""type":"error","code":"{reason}","message":{message},"param":null"#);
    format!("event: error\ndata: {{{flat},\"sequence_number\":{sequence},{nested}\n\n")
}
