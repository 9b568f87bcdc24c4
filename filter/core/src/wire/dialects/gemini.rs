//! Google Gemini, on its own API and on Vertex AI.

use super::{CapRules, Spec};
use crate::wire::errors::{ERROR, Failure};
use crate::wire::event::{ENVELOPE, Event, Quiet, count};
use crate::wire::operation::Route;
use crate::wire::request::{REQUEST, RequestFields, THINKING};
use crate::wire::shape::{Json, Shape, Value, ignored, leaf, object};
use crate::wire::usage::Count;

pub static SPEC: Spec = Spec {
    routes: &[
        Route::with_model("/models/", ":streamGenerateContent", Some(true)),
        Route::with_model("/models/", ":generateContent", Some(false)),
        // Tuned models, and Vertex AI's endpoints.
        Route::new(":streamGenerateContent", Some(true)),
        Route::new(":generateContent", Some(false)),
    ],
    // Google's servers take each key in both spellings.
    request: &object(&[("generationConfig", &CONFIG), ("generation_config", &CONFIG)])
        .and(&REQUEST)
        .on(RequestFields::body),
    model_in_body: false,
    keeps_state: false,
    streams_by_default: true,
    cap: CapRules {
        parent: Some("generationConfig"),
        zero_is_unlimited: true,
        ..CapRules::named("maxOutputTokens")
    },
    event: &EVENT,
    error_body,
    // Older clients take the error for an empty chunk, but fail on the comment.
    error_event: |body, failure, _| format!("data: {body}\r\n\r\n: {}\r\n\r\n", failure.reason),
};

static CONFIG: Shape<RequestFields> = object(&[
    ("maxOutputTokens", &leaf(RequestFields::cap::<0>)),
    ("max_output_tokens", &leaf(RequestFields::cap::<0>)),
])
.and(&THINKING)
.on(RequestFields::options);

static EVENT: Shape<Event> = object(&[
    ("candidates", &CANDIDATE),
    ("usageMetadata", &USAGE),
    ("modelVersion", &ignored()),
    ("responseId", &ignored()),
    ("createTime", &ignored()),
    ("promptFeedback", &object(&[("blockReason", &leaf(blocked))]).on(Event::marks_dialect)),
    ("error", &ERROR),
])
.and(&ENVELOPE);

static CANDIDATE: Shape<Event> = object(&[
    ("content", &object(&[("parts", &PART)]).only()),
    ("index", &leaf(Event::choice_index)),
    ("finishReason", &leaf(Event::finish_reason)),
])
.on(Event::choice);

static PART: Shape<Event> = object(&[
    ("text", &leaf(Event::pending_text)),
    ("thought", &leaf(|event, value| event.pending.text_is_hidden = value.is_true())),
    ("functionCall", &object(&[("name", &leaf(Event::tool_name))]).on(work)),
    ("toolCall", &leaf(built_in_tool)),
    ("toolResponse", &leaf(work)),
    ("executableCode", &leaf(work)),
    ("codeExecutionResult", &leaf(work)),
    ("inlineData", &leaf(work)),
])
.on(|event, value| {
    if value.closes() {
        let is_thought = core::mem::take(&mut event.pending.text_is_hidden);
        event.visible |= core::mem::take(&mut event.pending.has_text) && !is_thought;
        // Thoughts are summaries, with the silent reasoning itself between them.
        if is_thought {
            event.quiet = Some(Quiet::WhileOpen);
        }
    }
});

static USAGE: Shape<Event> = object(&[
    ("promptTokenCount", count!(Input)),
    ("cachedContentTokenCount", count!(Cached)),
    ("toolUsePromptTokenCount", count!(ToolInput)),
    ("candidatesTokenCount", count!(Output)),
    ("thoughtsTokenCount", count!(Thoughts)),
    ("totalTokenCount", &leaf(total)),
])
.only()
.on(Event::marks_dialect);

/// Google's JSON leaves out a count that is zero, so a report with a total is a whole one.
fn total(event: &mut Event, value: &Value<'_>) {
    event.count(Count::Total, value);
    event.has_all_counts = value.count().is_some();
}

/// A part that arrives whole, so that nothing is sent while the next is being made.
fn work(event: &mut Event, value: &Value<'_>) {
    if value.json == Json::Open {
        (event.other_output, event.quiet) = (true, Some(Quiet::WhileOpen));
    }
}

fn built_in_tool(event: &mut Event, value: &Value<'_>) {
    work(event, value);
    if value.closes() {
        event.add_tool_call();
    }
}

fn blocked(event: &mut Event, value: &Value<'_>) {
    if !value.word().is_empty() {
        event.failed = true;
        event.hints.set_status(400);
    }
}

/// Clients need `error` to be the first key and `code` a number, so the reason goes in the details.
fn error_body(failure: &Failure<'_>) -> String {
    let (code, message, reason) = (failure.status, failure.quoted_message(), failure.reason);
    let status = match code {
        408 | 504 => "DEADLINE_EXCEEDED",
        429 => "RESOURCE_EXHAUSTED",
        400..500 => "INVALID_ARGUMENT",
        _ => "UNAVAILABLE",
    };
    let detail = format!(
        r#"{{"@type":"type.googleapis.com/google.rpc.ErrorInfo","reason":"{reason}","domain":"tokenclock"}}"#
    );
    format!(
        r#"{{"error":{{"code":{code},"message":{message},"status":"{status}","details":[{detail}]}}}}"#
    )
}
