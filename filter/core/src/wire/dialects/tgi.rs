//! Hugging Face Text Generation Inference.

use super::{CapRules, Spec, chat};
use crate::wire::errors::{ERROR, Failure};
use crate::wire::event::{ENVELOPE, Event, count};
use crate::wire::operation::Route;
use crate::wire::request::{REQUEST, RequestFields};
use crate::wire::shape::{Json, Shape, Value, leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[Route::new("/generate_stream", Some(true))],
    request: &object(&[(
        "parameters",
        &object(&[("max_new_tokens", &leaf(RequestFields::cap::<0>))]).on(RequestFields::options),
    )])
    .and(&REQUEST)
    .on(RequestFields::body),
    model_in_body: false,
    streams_by_default: true,
    // That of TGI 1 and 2.
    cap: CapRules {
        parent: Some("parameters"),
        default: Some(100),
        ..CapRules::named("max_new_tokens")
    },
    event: &EVENT,
    error_body,
    ..chat::SPEC
};

static EVENT: Shape<Event> = object(&[
    ("token", &TOKEN),
    ("generated_text", &leaf(|event, value| event.last = matches!(value.json, Json::Text { .. }))),
    ("details", &DETAILS),
    ("error", &ERROR),
])
.and(&ENVELOPE);

static TOKEN: Shape<Event> = object(&[
    ("text", &leaf(Event::text)),
    ("special", &leaf(|event, value| event.pending.text_is_hidden = value.is_true())),
])
.on(token);

static DETAILS: Shape<Event> = object(&[
    ("input_length", count!(Input)),
    ("generated_tokens", count!(Output)),
    ("finish_reason", &leaf(Event::fail_if_fault)),
]);

fn token(event: &mut Event, value: &Value<'_>) {
    if value.closes() {
        event.in_dialect = true;
        // Even a token without text has been generated.
        event.digest.stop();
        if event.pending.text_is_hidden {
            (event.text_bytes, event.visible) = (0, false);
        }
    }
}

fn error_body(failure: &Failure<'_>) -> String {
    let kind = match failure.status {
        429 | 503 => "overloaded",
        400 => "validation",
        _ => "generation",
    };
    format!(
        r#"{{"error":{},"error_type":"{kind}","code":"{}"}}"#,
        failure.quoted_message(),
        failure.reason
    )
}
