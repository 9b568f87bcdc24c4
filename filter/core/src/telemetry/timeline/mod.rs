//! The record that each attempt leaves: the one format of the access log, the probe and the report.
//!
//! It never holds prompt or answer text, or credentials. What was not observed is `null`.
//! Fields are only ever added, and readers ignore those they do not know.

pub(crate) mod json;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The value of [`Timeline::tokenclock`].
pub const FORMAT_VERSION: u32 = 1;

/// One attempt. Times are milliseconds.
///
/// The stages `backoff_ms`, `model_load_ms`, `queue_ms`, `first_token_ms` and `stream_ms` do not
/// overlap and add up to `total_ms`; an attempt that got no token has `unanswered_ms` in place of
/// the last two. Words are strings, so that a reader accepts those of a later release; the known
/// ones are in [`crate::names`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timeline {
    /// The format version. It comes first, so that a timeline can be found inside any log line.
    pub tokenclock: u32,
    /// The client's `x-request-id`, shared by all attempts of a call.
    pub request_id: Option<String>,
    /// The front hop's id for the call. Unlike `request_id`, no client can choose it.
    pub call_id: Option<String>,
    pub trace_id: Option<String>,
    /// Counts from 1.
    pub attempt: u32,
    /// Why it was made. In a timeline without this, any but the first attempt is a retry or a poll.
    pub kind: Option<String>,
    /// When this attempt arrived, in Unix milliseconds.
    pub start_unix_ms: Option<u64>,
    pub mode: Option<String>,
    pub rule: Option<String>,
    pub class: Option<String>,
    pub tenant: Option<String>,
    pub region: Option<String>,
    pub dialect: Option<String>,
    /// What the call asks of the model. A timeline without it is of a `generation`.
    pub task: Option<String>,
    /// The model that the client asked for.
    pub model: Option<String>,
    /// The model that the backend was asked for, where its configuration replaced the client's.
    pub backend_model: Option<String>,
    pub streaming: Option<bool>,

    pub backend: Option<String>,
    /// Why this backend was chosen.
    pub choice: Option<String>,
    /// Why the first preferred backend was passed over.
    pub signal: Option<String>,
    /// The address of the backend's host that had the attempt, and why that one.
    pub replica: Option<String>,
    pub replica_choice: Option<String>,
    /// In observe mode, the backend that enforcing would have chosen.
    pub would_route_to: Option<String>,
    /// In observe mode, whether enforcing would have made the request wait for a slot.
    pub would_queue: Option<bool>,
    /// The backend had been idle past its `cold_after`, or the call waited for its model to load.
    pub cold_start: Option<bool>,

    /// In observe mode, what would have happened.
    pub outcome: String,
    /// In observe mode, what did happen.
    pub observed_outcome: Option<String>,
    /// The backend's HTTP status, or that of the filter's own reply.
    pub status: Option<u16>,
    /// The kind of an `upstream_error`.
    pub cause: Option<String>,
    /// Why a failed attempt was or was not retried.
    pub retry: Option<String>,
    /// The backend that the retry is meant for.
    pub retry_to: Option<String>,
    /// In the relay, why an answer that broke was not continued.
    pub not_continued: Option<String>,
    /// For a continuation, its method.
    pub continuation: Option<String>,

    /// From the call's first arrival to this attempt's.
    pub earlier_attempts_ms: Option<f64>,
    pub backoff_ms: Option<f64>,
    pub model_load_ms: Option<f64>,
    /// From arrival to dispatch, without the two waits above.
    pub queue_ms: Option<f64>,
    /// From dispatch to the first token.
    pub first_token_ms: Option<f64>,
    /// From the first token to the end.
    pub stream_ms: Option<f64>,
    /// From dispatch to the end, for an attempt with no token, such as a non-streaming one.
    pub unanswered_ms: Option<f64>,
    /// From this attempt's arrival to its end.
    pub total_ms: Option<f64>,
    /// The two parts of `first_token_ms`, where the server reports its prefill time.
    pub backend_queue_ms: Option<f64>,
    pub prefill_ms: Option<f64>,
    /// Moments, each counted from dispatch.
    pub headers_ms: Option<f64>,
    pub first_byte_ms: Option<f64>,
    pub first_text_ms: Option<f64>,

    /// The mean gap per token, and the CV of the gaps, over the whole stream.
    pub gap_mean_ms: Option<f64>,
    pub gap_cv: Option<f64>,
    pub gap_max_ms: Option<f64>,

    pub input_tokens: Option<u64>,
    /// The backend reported no usage, so `input_tokens` comes from the size of the request.
    pub input_tokens_estimated: bool,
    pub output_tokens: Option<u64>,
    /// The backend reported no usage, so `output_tokens` counts events.
    pub output_tokens_estimated: bool,
    /// The most output tokens that the request and its rule allow.
    pub output_cap: Option<u64>,
    /// The part of `input_tokens` that the backend had cached.
    pub cached_tokens: Option<u64>,
    /// The part of `output_tokens` spent on reasoning.
    pub reasoning_tokens: Option<u64>,
    pub tool_calls: Option<u32>,

    pub deadlines: Option<AppliedDeadlines>,
    /// What remained of `total` at the end.
    pub budget_left_ms: Option<f64>,
    /// What the filter could not do for this attempt, such as `request_too_large`.
    pub limited: Vec<String>,

    pub backend_request_id: Option<String>,
    /// The processing time that the backend put in its headers.
    pub backend_processing_ms: Option<f64>,
    /// The backend's rate-limit and Retry-After headers.
    pub rate_limit: Option<BTreeMap<String, String>>,
}

/// The deadlines of one attempt, after rules, allowances and the caller's budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AppliedDeadlines {
    pub queue_ms: Option<f64>,
    pub first_token_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_ms: Option<f64>,
    pub stall_ms: Option<f64>,
    pub total_ms: Option<f64>,
}

impl Timeline {
    /// An empty timeline of the current format.
    pub fn new() -> Self {
        Self { tokenclock: FORMAT_VERSION, attempt: 1, ..Self::default() }
    }

    /// Splits the wait for the first token by the prefill time that the server reported.
    pub fn split_first_token(&mut self, reported_prefill_ms: Option<f64>) {
        if let Some((queue, prefill)) = split_wait(self.first_token_ms, reported_prefill_ms) {
            (self.backend_queue_ms, self.prefill_ms) = (Some(queue), Some(prefill));
        }
    }

    /// One line of JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

/// The two parts of a wait for a first token: in the backend's queue, and in its prefill.
pub(super) fn split_wait(ms: Option<f64>, reported_prefill_ms: Option<f64>) -> Option<(f64, f64)> {
    let prefill = round(reported_prefill_ms?.max(0.0)).min(ms?);
    Some((round(ms? - prefill), prefill))
}

/// Rounds a figure to the three decimals that timelines keep.
pub fn round(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}
