//! Gemini's Interactions API. An answer is a row of steps: thoughts, tool calls, their results, text.

use super::{CapRules, Spec, anthropic, chat};
use crate::wire::errors::{ERROR, Failure};
use crate::wire::event::{ENVELOPE, Event, Quiet, Step, count};
use crate::wire::operation::Route;
use crate::wire::request::{REQUEST, RequestFields, THINKING};
use crate::wire::shape::{Shape, Value, leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[Route::new("/interactions", None).ambiguous()],
    request: &object(&[
        ("generation_config", &CONFIG),
        ("agent", &leaf(RequestFields::agent)),
        ("previous_interaction_id", &leaf(RequestFields::earlier_response)),
        ("background", &leaf(RequestFields::background)),
    ])
    .and(&REQUEST)
    .on(RequestFields::body),
    cap: CapRules { parent: Some("generation_config"), ..CapRules::named("max_output_tokens") },
    keeps_state: true,
    event: &EVENT,
    error_body,
    error_event,
    ..chat::SPEC
};

static CONFIG: Shape<RequestFields> =
    object(&[("max_output_tokens", &leaf(RequestFields::cap::<0>))])
        .and(&THINKING)
        .on(RequestFields::options);

static EVENT: Shape<Event> = object(&[
    ("event_type", &leaf(event_type)),
    ("delta", &DELTA),
    ("event_id", &leaf(Event::varies)),
    ("step", &STEP),
    // The API's first revision called a step `content`.
    ("content", &STEP),
    ("interaction", &INTERACTION),
    // Only a whole response has its steps here.
    ("steps", &WHOLE_STEP),
    ("outputs", &WHOLE_STEP),
])
.and(&INTERACTION)
.on(anthropic::conclude);

static INTERACTION: Shape<Event> = object(&[
    ("id", &leaf(Event::response_id)),
    ("status", &leaf(status)),
    ("usage", &USAGE),
    ("error", &ERROR),
])
.and(&ENVELOPE);

static STEP: Shape<Event> = object(&[("type", &leaf(step_type))]);

static WHOLE_STEP: Shape<Event> = object(&[("type", &leaf(Event::whole_item_type))]);

static DELTA: Shape<Event> = object(&[
    ("text", &leaf(Event::text_delta)),
    // A summary of hidden thoughts.
    ("content", &object(&[("text", &leaf(Event::hidden_delta))])),
    ("arguments", &leaf(Event::hidden_delta)),
    // An image or a sound.
    ("data", &leaf(|event, value| event.other_output |= value.has_content())),
]);

static USAGE: Shape<Event> = object(&[
    ("total_input_tokens", count!(Input)),
    ("total_cached_tokens", count!(Cached)),
    ("total_tool_use_tokens", count!(ToolInput)),
    ("total_output_tokens", count!(Output)),
    ("total_thought_tokens", count!(Thoughts)),
]);

fn event_type(event: &mut Event, value: &Value<'_>) {
    event.kind(value);
    match value.word() {
        b"interaction.created" | b"interaction.start" => event.filler = true,
        b"interaction.status_update" => event.may_open = true,
        b"step.start" | b"content.start" => event.pending.step = Step::Opens,
        b"step.delta" | b"content.delta" => {}
        b"step.stop" | b"content.stop" => event.quiet = Some(Quiet::Closed),
        b"interaction.completed" | b"interaction.complete" | b"interaction.cancelled" => {
            event.last = true
        }
        b"error" => event.failed = true,
        _ => return,
    }
    event.in_dialect = true;
}

fn status(event: &mut Event, value: &Value<'_>) {
    event.note(value);
    event.fail_if_fault(value);
}

fn step_type(event: &mut Event, value: &Value<'_>) {
    event.note(value);
    event.pending.item_is_call = value.word().ends_with(b"_call");
    event.pending.item_quiet = Some(match value.word() {
        b"model_output" | b"text" => Quiet::Over,
        b"function_call" => Quiet::WhileOpen,
        // Thoughts, built-in tools, and their results, which the model must read before it goes on.
        _ => Quiet::UntilNext,
    });
}

fn error_body(failure: &Failure<'_>) -> String {
    let (message, reason) = (failure.quoted_message(), failure.reason);
    format!(r#"{{"error":{{"code":"{reason}","message":{message}}}}}"#)
}

fn error_event(body: &str, _: &Failure<'_>, _: u64) -> String {
    let members = body.strip_prefix('{').unwrap_or(body);
    format!("event: error\ndata: {{\"event_type\":\"error\",{members}\n\n")
}
