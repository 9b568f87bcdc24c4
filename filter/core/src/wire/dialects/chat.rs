//! OpenAI chat completions, with the additions of the servers that imitate it.

use super::{CapRules, Spec};
use crate::wire::errors::{ERROR, Failure};
use crate::wire::event::{ENVELOPE, Event, Quiet, count};
use crate::wire::operation::Route;
use crate::wire::request::{CONTINUABLE, RequestFields};
use crate::wire::shape::{Json, Shape, Value, ignored, leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[
        Route::with_model("/deployments/", "/chat/completions", None),
        Route::new("/chat/completions", None),
    ],
    request: &object(&[
        ("max_completion_tokens", &leaf(RequestFields::cap::<0>)),
        ("max_tokens", &leaf(RequestFields::cap::<1>)),
        // llama.cpp's own name, which overrides the others there.
        ("n_predict", &leaf(RequestFields::cap::<2>)),
    ])
    .and(&CONTINUABLE)
    .on(RequestFields::body),
    model_in_body: true,
    streams_by_default: false,
    keeps_state: false,
    // OpenAI's reasoning models refuse `max_tokens`.
    cap: CapRules::named("max_completion_tokens"),
    event: &EVENT,
    error_body,
    error_event: |body, _, _| format!("data: {body}\n\n"),
};

static EVENT: Shape<Event> = object(&[
    ("id", &ignored()),
    ("model", &ignored()),
    ("choices", &CHOICE),
    ("created", &leaf(Event::varies)),
    ("obfuscation", &leaf(Event::varies)),
    ("p", &leaf(Event::varies)),
    ("object", &leaf(object_type)),
    ("usage", &USAGE),
    ("system_fingerprint", &ignored()),
    ("service_tier", &ignored()),
    ("provider", &ignored()),
    // Azure's verdict on the prompt, which comes before the model has begun.
    ("prompt_filter_results", &ignored()),
    ("prompt_progress", &PROMPT_PROGRESS),
    ("x_groq", &object(&[("usage", &USAGE), ("error", &ERROR)]).only()),
    ("timings", &TIMINGS),
    ("metrics", &METRICS),
    ("error", &ERROR),
])
.and(&ENVELOPE)
.on(conclude);

pub static CHOICE: Shape<Event> = object(&[
    ("index", &leaf(Event::choice_index)),
    ("delta", &DELTA),
    ("text", &leaf(Event::text)),
    ("finish_reason", &leaf(Event::finish_reason)),
    // OpenRouter may report `stop` where the provider behind it has named a fault.
    ("native_finish_reason", &leaf(Event::fail_if_fault)),
    ("error", &ERROR),
    ("message", &object(&[("tool_calls", &TOOL_CALL), ("function_call", &FUNCTION)]).only()),
])
.on(Event::choice);

pub static DELTA: Shape<Event> = object(&[
    ("content", &CONTENT),
    ("role", &ignored().when_present(|event| event.may_open = true)),
    ("reasoning_content", &leaf(Event::hidden)),
    ("reasoning", &leaf(Event::hidden)),
    ("reasoning_details", &REASONING_DETAIL),
    ("refusal", &leaf(Event::text)),
    ("tool_calls", &TOOL_CALL),
    ("function_call", &FUNCTION),
    ("audio", &object(&[("data", &leaf(binary)), ("transcript", &leaf(Event::text))])),
    ("images", &leaf(binary)),
    // Anthropic's thinking through LiteLLM, Groq's built-in tools, and Gemini's thoughts.
    ("thinking_blocks", &leaf(quiet_work)),
    ("executed_tools", &leaf(quiet_work)),
    ("extra_content", &object(&[("google", &object(&[("thought", &leaf(thought))]))])),
])
.on(delta);

/// From OpenRouter, and the gateways that imitate it.
static REASONING_DETAIL: Shape<Event> = object(&[
    ("text", &leaf(repeated)),
    ("summary", &leaf(repeated)),
    ("format", &leaf(reasoning_format)),
    ("type", &ignored()),
    ("index", &ignored()),
    ("id", &ignored()),
]);

/// From llama.cpp, while it reads the prompt. Its clock goes on even if the work does not.
static PROMPT_PROGRESS: Shape<Event> = object(&[("time_ms", &ignored())])
    .on(|event, value| event.pending.shows_work |= value.closes());

/// A string, or Mistral's array of parts.
static CONTENT: Shape<Event> = object(&[
    ("type", &ignored()),
    ("text", &leaf(Event::text)),
    ("thinking", &object(&[("text", &leaf(Event::hidden))]).only().on(Event::hidden)),
])
.on(Event::text);

pub static TOOL_CALL: Shape<Event> =
    object(&[("function", &FUNCTION), ("custom", &FUNCTION)]).only();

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
    ("total_tokens", count!(Total)),
    // DeepSeek's name, and Together's.
    ("prompt_cache_hit_tokens", count!(Cached)),
    ("cached_tokens", count!(Cached)),
    ("prompt_tokens_details", &DETAILS),
    ("completion_tokens_details", &DETAILS),
])
.only();

pub static DETAILS: Shape<Event> =
    object(&[("cached_tokens", count!(Cached)), ("reasoning_tokens", count!(Reasoning))]).only();

/// From llama.cpp.
static TIMINGS: Shape<Event> = object(&[
    ("cache_n", count!(FallbackCached)),
    ("prompt_n", count!(FallbackInput)),
    ("predicted_n", count!(FallbackOutput)),
    ("prompt_ms", &leaf(Event::prefill_ms)),
])
.only();

/// From vLLM, which counts this time from the end of its queue.
pub static METRICS: Shape<Event> = object(&[("time_to_first_token_ms", &leaf(Event::prefill_ms))]);

fn object_type(event: &mut Event, value: &Value<'_>) {
    match value.word() {
        b"chat.completion.chunk" | b"text_completion" => {}
        // Older vLLM servers put an error's fields at the top level.
        b"error" => event.failed = true,
        _ => event.kind(value),
    }
}

/// What we do not know in a delta, such as a citation, comes from the model even beside a `role`.
fn delta(event: &mut Event, value: &Value<'_>) {
    if value.closes() {
        event.pending.shows_work |= !event.digest.repeats(event.pending.digest_before_delta);
    } else {
        event.pending.digest_before_delta = event.digest;
    }
}

fn quiet_work(event: &mut Event, value: &Value<'_>) {
    if value.has_content() {
        event.pending.item_quiet = Some(Quiet::WhileOpen);
    }
}

/// Only the providers that hide or summarise their reasoning have a format of their own.
fn reasoning_format(event: &mut Event, value: &Value<'_>) {
    if value.word() != b"unknown" {
        quiet_work(event, value);
    }
}

/// The event's `content` is then a summary of hidden thoughts.
fn thought(event: &mut Event, value: &Value<'_>) {
    if value.is_true() {
        event.quiet = Some(Quiet::WhileOpen);
    }
}

/// Reasoning that OpenRouter usually sends under `reasoning` as well.
fn repeated(event: &mut Event, value: &Value<'_>) {
    if let Json::Text { len, .. } = value.json {
        event.pending.repeated_bytes = event.pending.repeated_bytes.saturating_add(len);
    }
}

fn binary(event: &mut Event, value: &Value<'_>) {
    event.other_output |= value.has_content();
}

fn conclude(event: &mut Event, value: &Value<'_>) {
    if !value.closes() {
        return;
    }
    if event.text_bytes == 0 {
        event.text_bytes = event.pending.repeated_bytes;
    }
    if !event.visible {
        event.quiet = event.quiet.or(event.pending.item_quiet);
    }
    event.may_open &= !event.pending.shows_work;
}

fn error_body(failure: &Failure<'_>) -> String {
    let (message, kind, reason) = (failure.quoted_message(), failure.error_type(), failure.reason);
    format!(r#"{{"error":{{"message":{message},"type":"{kind}","param":null,"code":"{reason}"}}}}"#)
}
