//! OpenAI chat completions, with the additions of the servers that imitate it.

use super::Spec;
use crate::wire::endpoint::Route;
use crate::wire::errors::{ERROR, ERROR_FIELDS, Failure};
use crate::wire::event::{Event, Quiet, count};
use crate::wire::request::{Found, REQUEST};
use crate::wire::shape::{Json, Shape, Value, leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[
        Route::with_model("/deployments/", "/chat/completions", None),
        Route::new("/chat/completions", None),
    ],
    request: &object(&[
        ("max_completion_tokens", &leaf(Found::cap::<0>)),
        ("max_tokens", &leaf(Found::cap::<1>)),
        // llama.cpp's own name, which overrides the others there.
        ("n_predict", &leaf(Found::cap::<2>)),
    ])
    .and(&REQUEST)
    .on(Found::body),
    model_in_body: true,
    streams_by_default: false,
    // OpenAI's reasoning models refuse `max_tokens`.
    cap: Some("max_completion_tokens"),
    cap_parent: None,
    zero_cap_is_unlimited: false,
    event: &EVENT,
    error_body,
    error_event: |body, _, _| format!("data: {body}\n\n"),
};

static EVENT: Shape<Event> = object(&[
    ("choices", &CHOICE),
    ("created", &leaf(Event::varies)),
    ("obfuscation", &leaf(Event::varies)),
    ("p", &leaf(Event::varies)),
    // Older vLLM servers put an error's fields at the top level.
    ("object", &leaf(|event, value| event.failed |= value.word() == b"error")),
    ("usage", &USAGE),
    ("x_groq", &object(&[("usage", &USAGE)])),
    ("timings", &TIMINGS),
    ("metrics", &METRICS),
    ("error", &ERROR),
])
.and(&ERROR_FIELDS)
.on(conclude);

static CHOICE: Shape<Event> = object(&[
    ("index", &leaf(Event::choice_index)),
    ("delta", &DELTA),
    ("text", &leaf(Event::text)),
    ("finish_reason", &leaf(Event::finish_reason)),
    ("message", &object(&[("tool_calls", &TOOL_CALL), ("function_call", &FUNCTION)])),
])
.on(Event::choice);

static DELTA: Shape<Event> = object(&[
    ("content", &CONTENT),
    ("reasoning_content", &leaf(Event::hidden)),
    ("reasoning", &leaf(Event::hidden)),
    ("reasoning_details", &object(&[("text", &leaf(repeated)), ("summary", &leaf(repeated))])),
    ("refusal", &leaf(Event::text)),
    ("tool_calls", &TOOL_CALL),
    ("function_call", &FUNCTION),
    ("audio", &object(&[("data", &leaf(binary)), ("transcript", &leaf(Event::text))])),
    ("images", &leaf(binary)),
]);

/// A string, or Mistral's array of parts.
static CONTENT: Shape<Event> = object(&[
    ("text", &leaf(Event::text)),
    ("thinking", &object(&[("text", &leaf(Event::hidden))]).on(Event::hidden)),
])
.on(Event::text);

static TOOL_CALL: Shape<Event> = object(&[("function", &FUNCTION), ("custom", &FUNCTION)]);

static FUNCTION: Shape<Event> = object(&[
    ("name", &leaf(Event::tool_name)),
    ("arguments", &leaf(Event::hidden)),
    ("input", &leaf(Event::hidden)),
])
.on(|event, value| {
    if value.closes() && (event.text_bytes > 0 || event.other_output) {
        event.quiet = Some(Quiet::WhileOpen);
    }
});

static USAGE: Shape<Event> = object(&[
    ("prompt_tokens", count!(Input)),
    ("completion_tokens", count!(Output)),
    ("prompt_cache_hit_tokens", count!(Cached)),
    ("prompt_tokens_details", &DETAILS),
    ("completion_tokens_details", &DETAILS),
]);

pub static DETAILS: Shape<Event> =
    object(&[("cached_tokens", count!(Cached)), ("reasoning_tokens", count!(Reasoning))]);

/// From llama.cpp.
static TIMINGS: Shape<Event> = object(&[
    ("cache_n", count!(TimedCached)),
    ("prompt_n", count!(TimedInput)),
    ("predicted_n", count!(TimedOutput)),
    ("prompt_ms", &leaf(Event::prefill_ms)),
]);

/// From vLLM, which counts this time from the end of its queue.
pub static METRICS: Shape<Event> = object(&[("time_to_first_token_ms", &leaf(Event::prefill_ms))]);

/// Reasoning that OpenRouter usually sends under `reasoning` as well.
fn repeated(event: &mut Event, value: &Value<'_>) {
    if let Json::Text { len, .. } = value.json {
        event.pending.repeated_bytes = event.pending.repeated_bytes.saturating_add(len);
    }
}

fn binary(event: &mut Event, value: &Value<'_>) {
    event.other_output |=
        matches!(value.json, Json::Text { len: 1.., .. } | Json::Close { empty: false });
}

fn conclude(event: &mut Event, value: &Value<'_>) {
    if value.closes() && event.text_bytes == 0 {
        event.text_bytes = event.pending.repeated_bytes;
    }
}

fn error_body(failure: &Failure<'_>) -> String {
    let (message, kind, reason) = (failure.quoted_message(), failure.error_type(), failure.reason);
    format!(r#"{{"error":{{"message":{message},"type":"{kind}","param":null,"code":"{reason}"}}}}"#)
}
