//! Amazon Bedrock. Converse has events of its own. InvokeModel passes on those of the model's
//! maker, and only their keys tell which maker that is, so one shape reads them all.

use super::{CapRules, Spec, anthropic, chat};
use crate::wire::errors::{self, Failure};
use crate::wire::event::{Event, Quiet, count};
use crate::wire::frames;
use crate::wire::operation::Route;
use crate::wire::request::{PLAIN_PROMPT, REQUEST, RequestFields, THINKING};
use crate::wire::shape::{Shape, Value, ignored, leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[
        Route::with_model("/model/", "/converse-stream", Some(true)),
        Route::with_model("/model/", "/invoke-with-response-stream", Some(true)),
        Route::with_model("/model/", "/converse", Some(false)).ambiguous(),
        Route::with_model("/model/", "/invoke", Some(false)).ambiguous(),
    ],
    request: &object(&[
        ("inferenceConfig", &CAP),
        ("textGenerationConfig", &CAP),
        ("max_tokens", &leaf(RequestFields::cap::<1>)),
        ("max_tokens_to_sample", &leaf(RequestFields::cap::<1>)),
        ("max_gen_len", &leaf(RequestFields::cap::<1>)),
        ("max_completion_tokens", &leaf(RequestFields::cap::<2>)),
        ("inputText", &PLAIN_PROMPT),
        ("additionalModelRequestFields", &THINKING),
    ])
    .and(&REQUEST)
    .on(RequestFields::body),
    model_in_body: false,
    keeps_state: false,
    streams_by_default: true,
    // Each maker has its own name and default for the cap, so one is lowered but never added.
    cap: CapRules::NEVER_ADDED,
    event: &EVENT,
    error_body,
    // For a gateway that has turned the frames into server-sent events.
    error_event: |body, _, _| format!("event: error\ndata: {body}\n\n"),
};

static CAP: Shape<RequestFields> = object(&[
    ("maxTokens", &leaf(RequestFields::cap::<0>)),
    ("max_new_tokens", &leaf(RequestFields::cap::<0>)),
    ("maxTokenCount", &leaf(RequestFields::cap::<0>)),
]);

static EVENT: Shape<Event> = object(&[
    // Converse.
    ("delta", &DELTA),
    ("p", &ignored()),
    ("start", &START),
    ("stopReason", &leaf(Event::stop_reason)),
    ("usage", &USAGE),
    ("output", &object(&[("message", &object(&[("content", &START)]))])),
    // The text of an exception, or the opening of Claude's answer.
    ("message", &object(&[]).and(&anthropic::MESSAGE).on(errors::message)),
    // Nova wraps each Converse event in its name.
    ("messageStart", &leaf(|event, _| converse_event(event, b"messageStart"))),
    ("contentBlockStart", &EVENT),
    ("contentBlockDelta", &EVENT),
    ("contentBlockStop", &leaf(|event, _| converse_event(event, b"contentBlockStop"))),
    ("messageStop", &EVENT),
    ("metadata", &EVENT),
    // Titan, Llama, the first Claudes, Mistral, Cohere, and the models that imitate OpenAI.
    ("outputText", &leaf(text)),
    ("generation", &leaf(text)),
    ("completion", &leaf(text)),
    ("outputs", &EVENT),
    ("generations", &EVENT),
    ("text", &leaf(text)),
    ("choices", &CHOICE),
    ("completionReason", &leaf(Event::stop_reason)),
    ("stop_reason", &leaf(Event::stop_reason)),
    ("finish_reason", &leaf(Event::stop_reason)),
    ("inputTextTokenCount", count!(Input)),
    ("totalOutputTextTokenCount", count!(Output)),
    // Bedrock adds these to the last event of any model.
    ("amazon-bedrock-invocationMetrics", &METRICS),
    ("amazon-bedrock-guardrailAction", &leaf(guardrail_action)),
])
.and(&anthropic::EVENT)
.on(anthropic::conclude);

static START: Shape<Event> = object(&[
    (
        "toolUse",
        &object(&[("name", &leaf(Event::tool_name)), ("type", &leaf(tool_type))]).on(tool_use),
    ),
    // The model must read a server-side tool's result before it goes on.
    ("toolResult", &leaf(|event, _| event.quiet = Some(Quiet::UntilNext))),
]);

static DELTA: Shape<Event> = object(&[
    ("toolUse", &object(&[("input", &leaf(Event::hidden_delta))])),
    ("reasoningContent", &REASONING),
])
.and(&anthropic::DELTA)
.on(Event::marks_dialect);

static REASONING: Shape<Event> = object(&[
    ("text", &leaf(Event::hidden_delta)),
    ("redactedContent", &leaf(|event, value| event.other_output |= value.has_content())),
])
.on(|event, _| event.quiet = Some(Quiet::UntilNext));

static CHOICE: Shape<Event> =
    object(&[("message", &chat::DELTA), ("stop_reason", &leaf(Event::finish_reason))])
        .and(&chat::CHOICE)
        .on(Event::choice);

static USAGE: Shape<Event> = object(&[
    ("inputTokens", count!(Input)),
    ("outputTokens", count!(Output)),
    ("cacheReadInputTokens", count!(CacheRead)),
    ("cacheWriteInputTokens", count!(CacheWritten)),
    ("prompt_tokens", count!(Input)),
    ("completion_tokens", count!(Output)),
])
.and(&anthropic::USAGE);

static METRICS: Shape<Event> = object(&[
    ("inputTokenCount", count!(Input)),
    ("outputTokenCount", count!(Output)),
    ("cacheReadInputTokenCount", count!(CacheRead)),
    ("cacheWriteInputTokenCount", count!(CacheWritten)),
])
.on(|event, value| event.last |= value.closes());

/// Applies the name of a Converse event, which is in its frame's headers.
pub fn converse_event(event: &mut Event, name: &[u8]) {
    event.digest.add(name);
    match name {
        b"messageStart" => event.filler = true,
        b"contentBlockStart" | b"contentBlockDelta" | b"messageStop" => {}
        b"contentBlockStop" => event.quiet = Some(Quiet::Closed),
        b"metadata" => event.last = true,
        _ => return,
    }
    event.in_dialect = true;
}

fn text(event: &mut Event, value: &Value<'_>) {
    event.in_dialect = true;
    event.text_delta(value);
}

fn tool_use(event: &mut Event, value: &Value<'_>) {
    if value.closes() {
        event.quiet.get_or_insert(Quiet::WhileOpen);
    }
}

fn tool_type(event: &mut Event, value: &Value<'_>) {
    if value.word() == b"server_tool_use" {
        event.quiet = Some(Quiet::UntilNext);
    }
}

/// A guardrail's own message may take the place of the whole answer, its end included.
fn guardrail_action(event: &mut Event, value: &Value<'_>) {
    if value.word() == b"INTERVENED" {
        event.stop_reason(value);
    }
}

/// AWS's clients take the class of the error from `__type`.
fn error_body(failure: &Failure<'_>) -> String {
    let kind = match failure.status {
        408 | 504 => "ModelTimeoutException",
        429 => "ThrottlingException",
        503 => "ServiceUnavailableException",
        400..500 => "ValidationException",
        _ => "InternalServerException",
    };
    let (message, reason) = (failure.quoted_message(), failure.reason);
    format!(r#"{{"__type":"{kind}","message":{message},"reason":"{reason}"}}"#)
}

/// Both kinds of stream have this exception, which stands for a fault in mid-answer.
pub fn error_frame(failure: &Failure<'_>) -> Vec<u8> {
    let (message, status) = (failure.quoted_message(), failure.status);
    let payload = format!(r#"{{"message":{message},"originalStatusCode":{status}}}"#);
    frames::exception("modelStreamErrorException", &payload)
}
