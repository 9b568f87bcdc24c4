//! What an attempt notes for its timeline as it goes. An open stream keeps this, a fifth of the size.

use std::collections::BTreeMap;

use crate::config::BackendId;
use crate::guard::Guard;
use crate::headers::{Headers, label};
use crate::names::{Cause, Choice, Limit, Signal, Verdict, header};
use crate::request::{Stamp, tenant_label, trace_id};
use crate::retry::throttle;
use crate::timeline::Timeline;

const MOST_RATE_LIMIT_HEADERS: usize = 16;
const REQUEST_IDS: [&str; 5] =
    ["request-id", "x-amzn-requestid", "apim-request-id", "x-goog-request-id", "x-request-id"];
const PROCESSING_TIMES: [&str; 2] = ["openai-processing-ms", "x-amzn-bedrock-invocation-latency"];

/// The fields mean what those of [`Timeline`] do.
#[derive(Default)]
pub struct Notes {
    request_id: Option<String>,
    call_id: Option<String>,
    trace_id: Option<String>,
    tenant: Option<String>,
    pub attempt: u32,
    pub start_unix_ms: u64,
    pub replaced_model: bool,
    pub choice: Option<Choice>,
    pub signal: Option<Signal>,
    pub would_route_to: Option<BackendId>,
    pub would_queue: Option<bool>,
    pub status: Option<u16>,
    pub cause: Option<Cause>,
    pub retry: Option<Verdict>,
    pub retry_to: Option<BackendId>,
    pub limited: Vec<Limit>,
    backend_request_id: Option<String>,
    backend_processing_ms: Option<f64>,
    pub rate_limit: BTreeMap<String, String>,
}

impl Notes {
    pub fn of_request(
        guard: &Guard,
        headers: &Headers,
        stamp: Option<Stamp>,
        unix_ms: u64,
    ) -> Self {
        Self {
            request_id: headers.label(&["x-request-id"]),
            call_id: stamp.and_then(|_| headers.label(&[header::CALL])),
            trace_id: trace_id(headers),
            tenant: tenant_label(&guard.config, headers),
            attempt: stamp.map_or(1, |stamp| stamp.attempt),
            start_unix_ms: unix_ms,
            ..Self::default()
        }
    }

    pub fn add_response(&mut self, headers: &Headers) {
        let id = headers.label(&REQUEST_IDS);
        self.backend_request_id = id.filter(|id| Some(id) != self.request_id.as_ref());
        self.backend_processing_ms = PROCESSING_TIMES.iter().find_map(|name| headers.decimal(name));
        let limits = headers.0.iter().filter(|(name, _)| throttle::is_rate_limit_header(name));
        for (name, value) in limits.take(MOST_RATE_LIMIT_HEADERS) {
            self.rate_limit.insert(label(name.as_bytes()), label(value));
        }
    }

    pub fn into_timeline(self, guard: &Guard) -> Timeline {
        let name = |id: Option<BackendId>| Some(guard.backends.get(id?)?.settings.name.clone());
        Timeline {
            request_id: self.request_id,
            call_id: self.call_id,
            trace_id: self.trace_id,
            tenant: self.tenant,
            attempt: self.attempt,
            start_unix_ms: Some(self.start_unix_ms),
            choice: self.choice.map(|choice| choice.as_str().into()),
            signal: self.signal.map(|signal| signal.as_str().into()),
            would_route_to: name(self.would_route_to),
            would_queue: self.would_queue,
            status: self.status,
            cause: self.cause.map(|cause| cause.as_str().into()),
            retry: self.retry.map(|verdict| verdict.as_str().into()),
            retry_to: name(self.retry_to),
            limited: self.limited.iter().map(|limit| limit.as_str().into()).collect(),
            backend_request_id: self.backend_request_id,
            backend_processing_ms: self.backend_processing_ms,
            rate_limit: Some(self.rate_limit).filter(|headers| !headers.is_empty()),
            ..Timeline::new()
        }
    }
}
