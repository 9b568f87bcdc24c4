//! What an attempt tells Envoy's tracer.
//!
//! Envoy finishes a span before it tells the filter that the stream has closed, which is when the
//! timeline is written. So these values are set earlier, each time the attempt has got further.

use super::record::AttemptRecord;
use super::timeline::json::{Put, Write};
use crate::names::{Outcome, Task};
use crate::time::to_ms;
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

/// The fields of a timeline that a span has from admission, from dispatch, and with the outcome.
const FROM_ADMISSION: [&str; 15] = [
    "attempt",
    "kind",
    "mode",
    "rule",
    "model",
    "backend_model",
    "streaming",
    "output_cap",
    "backend",
    "choice",
    "signal",
    "replica",
    "cause",
    "retry",
    "not_continued",
];
const FROM_DISPATCH: [&str; 6] = [
    "backoff_ms",
    "model_load_ms",
    "queue_ms",
    "first_token_ms",
    "input_tokens",
    "input_tokens_estimated",
];
const WITH_OUTCOME: [&str; 6] = [
    "stream_ms",
    "gap_cv",
    "output_tokens",
    "output_tokens_estimated",
    "cached_tokens",
    "reasoning_tokens",
];

/// `timeline` gives the fields that the attempt would leave if it ended now, as its `record` says.
pub(crate) fn values(
    timeline: impl FnOnce(Put<'_>),
    record: &AttemptRecord,
    progress: Progress,
    operation: &str,
) -> Values {
    let has_outcome = progress.outcome.is_some();
    let is_due = |name| {
        FROM_ADMISSION.contains(&name)
            || ((progress.is_dispatched || has_outcome) && FROM_DISPATCH.contains(&name))
            || (has_outcome && WITH_OUTCOME.contains(&name))
    };
    let mut values = vec![("operation", operation.into())];
    timeline(&mut |key, value| {
        let name = key.name();
        let Some(tag) = is_due(name).then(|| value.to_tag()).flatten() else { return };
        match name {
            "output_tokens_estimated" if record.output_tokens().is_none() => {}
            // A span names the model that the backend was asked for.
            "backend_model" => {
                values.retain(|(name, _)| *name != "model");
                values.push(("model", tag));
            }
            _ => values.push((name, tag)),
        }
    });
    let seconds = record.spans.first_token.map(|span| to_ms(span).round() / 1e3);
    values.extend(seconds.to_tag().map(|tag| ("first_token_s", tag)));
    if let Some(outcome) = progress.outcome {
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
