//! What an attempt tells Envoy's tracer.
//!
//! Envoy finishes a span before it tells the filter that the stream has closed, which is when the
//! timeline is written. So these values are set earlier, each time the attempt has got further.

use super::timeline::Timeline;
use super::timeline::json::Write;
use crate::names::{Outcome, Task};
use crate::wire::Api;

/// A value is in the filter state `wasm.<PREFIX><its name>`.
pub const PREFIX: &str = "tokenclock.";

/// The `kind` of the stream that holds a relayed call open, and is no attempt.
pub const CARRIER: &str = "carrier";

/// Parts of Envoy's `response.code_details` which say that the backend or the client made the
/// response or ended the stream, and Envoy did not.
pub const BY_PEER: [&str; 4] =
    ["via_upstream", "downstream_remote", "http2.remote_", "client_disconnect"];

/// Names and values. A name that a timeline has too means the same there.
pub type Values = Vec<(&'static str, String)>;

/// How far an attempt has got. While this stays the same, so do its values.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Progress {
    pub is_admitted: bool,
    pub is_dispatched: bool,
    pub is_located: bool,
    pub has_first_token: bool,
    pub outcome: Option<Outcome>,
    pub has_ended: bool,
}

/// `timeline` is what the attempt would leave if it ended now.
pub(crate) fn values(timeline: &Timeline, progress: Progress, operation: &str) -> Values {
    let t = timeline;
    let mut values = vec![("operation", operation.into())];
    let texts = [
        ("kind", &t.kind),
        ("mode", &t.mode),
        ("rule", &t.rule),
        ("model", if t.backend_model.is_some() { &t.backend_model } else { &t.model }),
        ("backend", &t.backend),
        ("choice", &t.choice),
        ("signal", &t.signal),
        ("replica", &t.replica),
        ("cause", &t.cause),
        ("retry", &t.retry),
        ("not_continued", &t.not_continued),
    ];
    values.extend(texts.iter().filter_map(|(name, text)| Some((*name, (*text).clone()?))));
    let mut add = |figures: &[(&'static str, &dyn Write)]| {
        for (name, figure) in figures {
            let mut text = Vec::new();
            figure.write(&mut text);
            if text != b"null" {
                values.push((name, String::from_utf8(text).unwrap_or_default()));
            }
        }
    };
    add(&[("attempt", &t.attempt), ("streaming", &t.streaming), ("output_cap", &t.output_cap)]);
    if progress.is_dispatched || progress.outcome.is_some() {
        add(&[
            ("backoff_ms", &t.backoff_ms),
            ("model_load_ms", &t.model_load_ms),
            ("queue_ms", &t.queue_ms),
            ("first_token_ms", &t.first_token_ms),
            ("first_token_s", &t.first_token_ms.map(|ms| ms.round() / 1e3)),
            ("input_tokens", &t.input_tokens),
            ("input_tokens_estimated", &t.input_tokens_estimated),
        ]);
    }
    if let Some(outcome) = progress.outcome {
        add(&[
            ("stream_ms", &t.stream_ms),
            ("gap_cv", &t.gap_cv),
            ("output_tokens", &t.output_tokens),
            ("output_tokens_estimated", &t.output_tokens.and(Some(t.output_tokens_estimated))),
            ("cached_tokens", &t.cached_tokens),
            ("reasoning_tokens", &t.reasoning_tokens),
        ]);
        let is_failure =
            !matches!(outcome, Outcome::Ok | Outcome::ClientGone | Outcome::Superseded);
        values.push(("outcome", outcome.as_str().into()));
        values.push(("reason", if is_failure { outcome.as_str() } else { "" }.into()));
    }
    values
}

/// OpenTelemetry's word for what a call asks, or ours where it has none.
pub(crate) fn operation(task: Task, dialect: Api) -> &'static str {
    match (task, dialect) {
        (Task::Generation, Api::Completions | Api::Tgi) => "text_completion",
        (Task::Generation, Api::Gemini | Api::Interactions) => "generate_content",
        (Task::Generation, _) => "chat",
        _ => task.as_str(),
    }
}
