//! OpenAI Responses.

use memchr::memmem;

use super::{CapRules, Spec, chat};
use crate::wire::errors::{ERROR, Failure};
use crate::wire::event::{ENVELOPE, Event, Quiet, Step, count};
use crate::wire::operation::Route;
use crate::wire::repeat::Hole;
use crate::wire::request::{REQUEST, RequestFields};
use crate::wire::shape::{Shape, Value, leaf, object};
use crate::wire::state;

pub static SPEC: Spec = Spec {
    routes: &[Route::new("/responses", None).ambiguous()],
    request: &object(&[
        ("max_output_tokens", &leaf(RequestFields::cap::<0>)),
        ("previous_response_id", &leaf(RequestFields::earlier_response)),
        (
            "conversation",
            &object(&[("id", &leaf(RequestFields::conversation))]).on(RequestFields::conversation),
        ),
        ("background", &leaf(RequestFields::background)),
        (
            "prompt",
            &object(&[("id", &leaf(RequestFields::reference))]).when_present(RequestFields::prompt),
        ),
    ])
    .and(&REQUEST)
    .on(RequestFields::body),
    cap: CapRules { least: 16, ..CapRules::named("max_output_tokens") },
    keeps_state: true,
    event: &EVENT,
    error_event,
    ..chat::SPEC
};

static EVENT: Shape<Event> = object(&[
    ("type", &leaf(event_type)),
    ("delta", &leaf(Event::hidden_delta)),
    ("sequence_number", &leaf(sequence_number)),
    ("obfuscation", &leaf(Event::varies)),
    ("item", &object(&[("type", &leaf(item_type)), ("encrypted_content", &leaf(encrypted))])),
    ("response", &NESTED_RESPONSE),
    // Only a whole response has its output here.
    ("output", &object(&[("type", &leaf(Event::whole_item_type))]).and(&OUTPUT)),
])
.and(&RESPONSE)
.on(conclude);

static RESPONSE: Shape<Event> = object(&[
    ("id", &leaf(Event::response_id)),
    ("usage", &USAGE),
    ("error", &ERROR),
    ("incomplete_details", &object(&[("reason", &leaf(Event::fail_if_fault))])),
    ("metrics", &chat::METRICS),
])
.and(&ENVELOPE);

/// Most of it echoes the request, in every event that has it.
static NESTED_RESPONSE: Shape<Event> =
    object(&[("status", &leaf(Event::fail_if_fault)), ("output", &OUTPUT)]).and(&RESPONSE).only();

/// The items of a whole response. OpenAI encrypts an item anew for each event that has it.
static OUTPUT: Shape<Event> = object(&[
    ("id", &leaf(|event: &mut Event, value| state::note(&mut event.made.item, value))),
    ("encrypted_content", &leaf(encrypted)),
])
.only();

static USAGE: Shape<Event> = object(&[
    ("input_tokens", count!(Input)),
    ("output_tokens", count!(Output)),
    ("total_tokens", count!(Total)),
    ("input_tokens_details", &chat::DETAILS),
    ("output_tokens_details", &chat::DETAILS),
]);

fn event_type(event: &mut Event, value: &Value<'_>) {
    event.kind(value);
    event.failed |= value.word() == b"error";
    let Some(name) = value.word().strip_prefix(b"response.") else { return };
    event.in_dialect = true;
    match name {
        b"created" => event.filler = true,
        // After `queued`, `in_progress` is news. Without it, it comes before any work is done.
        b"queued" | b"in_progress" => event.may_open = true,
        b"completed" | b"incomplete" | b"done" | b"cancelled" => event.last = true,
        b"failed" | b"error" => event.failed = true,
        b"output_item.added" => event.pending.step = Step::Opens,
        b"output_item.done" => event.pending.step = Step::Closes,
        b"output_text.delta" | b"refusal.delta" | b"audio.transcript.delta" => {
            event.pending.step = Step::TextDelta
        }
        b"audio.delta" | b"reasoning_text.delta" => event.pending.step = Step::SteadyDelta,
        // Tool arguments, and the summaries that punctuate hidden reasoning.
        _ if name.ends_with(b".delta") => event.pending.step = Step::QuietDelta,
        // The status of a built-in tool, such as `web_search_call.searching`.
        _ if memmem::find(name, b"_call.").is_some() => event.quiet = Some(Quiet::UntilNext),
        _ => {}
    }
}

fn item_type(event: &mut Event, value: &Value<'_>) {
    event.note(value);
    event.pending.item_is_call = value.word().ends_with(b"_call");
    event.pending.item_quiet = Some(match value.word() {
        b"message" => Quiet::Over,
        b"function_call" => Quiet::WhileOpen,
        // Reasoning, and built-in tools, whose results the model must read before it goes on.
        _ => Quiet::UntilNext,
    });
}

fn encrypted(event: &mut Event, value: &Value<'_>) {
    state::note(&mut event.made.encrypted, value);
}

fn sequence_number(event: &mut Event, value: &Value<'_>) {
    if let Some(sequence) = value.count() {
        event.sequence = Some(sequence);
        event.holes.add(Hole::Sequence, &value.span);
    }
}

fn conclude(event: &mut Event, value: &Value<'_>) {
    if !value.closes() {
        return;
    }
    match event.pending.step {
        Step::TextDelta => event.visible = event.text_bytes > 0,
        Step::SteadyDelta => event.quiet = Some(Quiet::Over),
        Step::QuietDelta => event.quiet = Some(Quiet::WhileOpen),
        Step::Opens => {
            event.text_bytes = 0;
            event.open_item();
        }
        Step::Closes => {
            let work_goes_on = event.pending.item_quiet == Some(Quiet::UntilNext);
            event.quiet = Some(if work_goes_on { Quiet::UntilNext } else { Quiet::Closed });
            event.text_bytes = 0;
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
