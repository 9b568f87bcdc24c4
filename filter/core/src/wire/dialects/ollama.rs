//! Ollama's own chat and generate APIs.

use super::{CapRules, Spec, chat};
use crate::wire::errors::{ERROR, Failure};
use crate::wire::event::{ENVELOPE, Event, Quiet, count};
use crate::wire::operation::Route;
use crate::wire::request::{CONTINUABLE, RequestFields, SAMPLING};
use crate::wire::shape::{Shape, Value, ignored, leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[
        Route::new("/api/chat", None).ambiguous(),
        Route::new("/api/generate", None).ambiguous(),
    ],
    request: &object(&[
        (
            "options",
            &object(&[("num_predict", &leaf(RequestFields::cap::<0>))])
                .and(&SAMPLING)
                .on(RequestFields::options),
        ),
        // A call that only loads or unloads a model has this in place of a prompt.
        ("keep_alive", &ignored().when_present(RequestFields::prompt)),
    ])
    .and(&CONTINUABLE)
    .on(RequestFields::body),
    streams_by_default: true,
    cap: CapRules {
        parent: Some("options"),
        zero_is_unlimited: true,
        ..CapRules::named("num_predict")
    },
    event: &EVENT,
    error_body,
    ..chat::SPEC
};

static EVENT: Shape<Event> = object(&[
    ("created_at", &leaf(Event::varies)),
    ("message", &MESSAGE),
    ("response", &leaf(Event::text)),
    ("thinking", &leaf(Event::hidden)),
    ("done", &leaf(|event, value| (event.in_dialect, event.last) = (true, value.is_true()))),
    ("done_reason", &leaf(Event::fail_if_fault)),
    ("prompt_eval_count", count!(Input)),
    ("eval_count", count!(Output)),
    (
        "prompt_eval_duration",
        &leaf(|event, value| event.prefill_ms = value.number().map(|nanos| nanos / 1e6)),
    ),
    ("error", &ERROR),
])
.and(&ENVELOPE);

static MESSAGE: Shape<Event> = object(&[
    ("role", &ignored()),
    ("content", &leaf(Event::text)),
    ("thinking", &leaf(Event::hidden)),
    ("tool_calls", &leaf(tool_call)),
]);

/// Each call arrives whole, so nothing is sent while the next is being made.
fn tool_call(event: &mut Event, value: &Value<'_>) {
    if value.closes() {
        event.add_tool_call();
        event.quiet = Some(Quiet::WhileOpen);
    }
}

/// Clients fail with a type error unless `error` is a string.
fn error_body(failure: &Failure<'_>) -> String {
    format!(r#"{{"error":{},"code":"{}"}}"#, failure.quoted_message(), failure.reason)
}
