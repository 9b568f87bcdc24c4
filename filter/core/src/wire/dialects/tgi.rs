//! Hugging Face Text Generation Inference.

use super::{Spec, chat};
use crate::wire::endpoint::Route;
use crate::wire::errors::{ERROR, ERROR_FIELDS, Failure};
use crate::wire::event::{Event, count};
use crate::wire::request::{Found, REQUEST};
use crate::wire::shape::{Json, Shape, Value, leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[Route::new("/generate_stream", Some(true))],
    request: &object(&[(
        "parameters",
        &object(&[("max_new_tokens", &leaf(Found::cap::<0>))]).on(Found::options),
    )])
    .and(&REQUEST)
    .on(Found::body),
    model_in_body: false,
    streams_by_default: true,
    cap: Some("max_new_tokens"),
    cap_parent: Some("parameters"),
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
.and(&ERROR_FIELDS);

static TOKEN: Shape<Event> = object(&[
    ("text", &leaf(Event::text)),
    ("special", &leaf(|event, value| event.pending.text_is_hidden = value.is_true())),
])
.on(token);

static DETAILS: Shape<Event> =
    object(&[("input_length", count!(Input)), ("generated_tokens", count!(Output))]);

fn token(event: &mut Event, value: &Value<'_>) {
    if value.closes() {
        (event.in_dialect, event.progress) = (true, true);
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
