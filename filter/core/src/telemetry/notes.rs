//! What a call notes for its timeline alone, as it goes, and how that and its record become the
//! timeline. An open stream keeps only these notes.

use core::time::Duration;
use std::collections::BTreeMap;

use super::record::{AttemptRecord, Output};
use super::timeline::json::{Put, fields};
use super::timeline::{AppliedDeadlines, FORMAT_VERSION, round, split_wait};
use crate::attempt::life::Forecast;
use crate::attempt::throttle;
use crate::config::{BackendId, Config};
use crate::fleet::Fleet;
use crate::gaps::GapStats;
use crate::headers::{Headers, label};
use crate::names::{
    CallResult, Cause, Continuation, Kind, Limit, Mode, NotContinued, Outcome, header,
};
use crate::request::Request;
use crate::request::stamp::Stamp;
use crate::store::keys::key_of;
use crate::time::to_ms;

const MOST_RATE_LIMIT_HEADERS: usize = 16;
const REQUEST_IDS: [&str; 5] =
    ["request-id", "x-amzn-requestid", "apim-request-id", "x-goog-request-id", "x-request-id"];
const PROCESSING_TIMES: [&str; 2] = ["openai-processing-ms", "x-amzn-bedrock-invocation-latency"];

/// The fields mean what those of a [`Timeline`](super::timeline::Timeline) do.
#[derive(Default)]
pub struct Notes {
    request_id: Option<String>,
    call_id: Option<String>,
    trace_id: Option<String>,
    tenant: Option<String>,
    backend_model: Option<String>,
    forecast: Option<Forecast>,
    status: Option<u16>,
    cause: Option<Cause>,
    continuation: Option<Continuation>,
    not_continued: Option<NotContinued>,
    limited: Vec<Limit>,
    backend_request_id: Option<String>,
    backend_processing_ms: Option<f64>,
    rate_limit: BTreeMap<String, String>,
}

impl Notes {
    pub fn of_request(config: &Config, headers: &Headers, stamp: Option<Stamp>) -> Self {
        Self {
            request_id: headers.label(&["x-request-id"]),
            call_id: stamp.and_then(|_| headers.label(&[header::CALL])),
            trace_id: trace_id(headers),
            tenant: tenant_label(config, headers),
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

    pub fn add_limit(&mut self, limit: Limit) {
        if !self.limited.contains(&limit) {
            self.limited.push(limit);
        }
    }

    pub fn set_backend_model(&mut self, model: Option<&str>) {
        self.backend_model = model.map(String::from);
    }

    pub fn set_forecast(&mut self, forecast: Forecast) {
        self.forecast = Some(forecast);
    }

    pub fn set_status(&mut self, status: u16) {
        self.status = Some(status);
    }

    pub fn set_cause(&mut self, cause: Option<Cause>) {
        self.cause = cause;
    }

    pub fn set_continuation(&mut self, method: Option<Continuation>) {
        self.continuation = method;
    }

    pub fn set_not_continued(&mut self, reason: Option<NotContinued>) {
        self.not_continued = reason;
    }

    /// What the client got, if this attempt is the call's last.
    pub fn result(&self, record: &AttemptRecord) -> CallResult {
        let is_refusal = matches!(self.cause, Some(Cause::Rejected | Cause::ContextLength));
        match record.real_outcome() {
            Outcome::Ok => CallResult::Ok,
            Outcome::ClientGone => CallResult::ClientGone,
            _ if self.not_continued == Some(NotContinued::NothingLeft) => CallResult::Ok,
            _ if record.kind == Kind::Continuation || record.spans.first_token.is_some() => {
                CallResult::Cut
            }
            Outcome::QueueFull | Outcome::QueueTimeout => CallResult::Refused,
            Outcome::InvalidHeader | Outcome::UploadTimeout | Outcome::RequestTooLarge => {
                CallResult::Rejected
            }
            Outcome::UpstreamError if is_refusal => CallResult::Rejected,
            _ => CallResult::Failed,
        }
    }

    /// Gives the fields of the attempt's timeline, in the order in which that struct has them.
    pub fn put_timeline(
        &self,
        put: Put<'_>,
        record: &AttemptRecord,
        request: &Request,
        config: &Config,
        fleet: &Fleet,
    ) {
        let settings = |id: Option<BackendId>| Some(fleet.backend(id?)?.settings());
        let name = |id| settings(id).map(|backend| backend.name.as_str());
        let region = settings(record.backend).and_then(|backend| backend.region.as_deref());
        let model = request.model().map(|model| label(model.as_bytes()));
        // Half a body may not have come to the flag yet.
        let knows_streaming = !request.is_uploading() || request.streams();
        fields!(put {
            tokenclock: u64::from(FORMAT_VERSION),
            request_id: self.request_id.as_deref(),
            call_id: self.call_id.as_deref(),
            trace_id: self.trace_id.as_deref(),
            attempt: u64::from(record.attempt),
            kind: record.kind.as_str(),
            start_unix_ms: request.start_unix_ms(),
            mode: record.mode.as_str(),
            rule: record.rule.name.as_str(),
            class: request.head().class.as_str(),
            tenant: self.tenant.as_deref(),
            region: region.or(config.region.as_deref()),
            dialect: request.head().endpoint.dialect.as_str(),
            task: record.task.as_str(),
            model: model.as_deref(),
            backend_model: self.backend_model.as_deref(),
            streaming: knows_streaming.then(|| request.streams()),
            backend: name(record.backend),
            choice: record.reason.map(|reason| reason.choice.as_str()),
            signal: record.reason.and_then(|reason| Some(reason.signal?.as_str())),
            replica: record.replica.as_ref().map(|(address, _)| address.as_str()),
            replica_choice: record.replica.as_ref().map(|(_, choice)| choice.as_str()),
            would_route_to: name(self.forecast.and_then(|forecast| forecast.would_route_to)),
            would_queue: self.forecast.map(|forecast| forecast.would_queue),
            cold_start: record.cold_start,
            outcome: record.outcome.as_str(),
            observed_outcome: (record.mode == Mode::Observe).then(|| record.ended_as.as_str()),
            status: self.status.map(u64::from),
            cause: self.cause.map(Cause::as_str),
            retry: record.decision.map(|decision| decision.verdict.as_str()),
            retry_to: name(record.decision.and_then(|decision| decision.next)),
            not_continued: self.not_continued.map(NotContinued::as_str),
            continuation: self.continuation.map(Continuation::as_str),
        });
        put_times(put, record);
        put_output(put, record, request);
        let by_bytes = record.output.as_ref().is_some_and(|output| output.timed_by_bytes);
        let limited = self.limited.iter().copied().chain(by_bytes.then_some(Limit::TimedByBytes));
        fields!(put {
            deadlines: applied_deadlines(record, request),
            budget_left_ms: record.spans.budget_left,
            limited: limited.map(Limit::as_str).collect::<Vec<_>>(),
            backend_request_id: self.backend_request_id.as_deref(),
            backend_processing_ms: self.backend_processing_ms,
            rate_limit: (!self.rate_limit.is_empty()).then_some(&self.rate_limit),
        });
    }
}

fn put_times(put: Put<'_>, record: &AttemptRecord) {
    let spans = &record.spans;
    let if_any = |span: Duration| (!span.is_zero()).then_some(span);
    let reported_prefill = record.output.as_ref().and_then(|output| output.usage.prefill_ms);
    let (backend_queue, prefill) =
        split_wait(spans.first_token.map(to_ms), reported_prefill).unzip();
    fields!(put {
        earlier_attempts_ms: spans.earlier_attempts,
        backoff_ms: if_any(spans.backoff),
        model_load_ms: if_any(spans.model_load),
        queue_ms: spans.queue,
        first_token_ms: spans.first_token,
        stream_ms: spans.stream,
        unanswered_ms: spans.unanswered,
        total_ms: spans.total,
        backend_queue_ms: backend_queue,
        prefill_ms: prefill,
        headers_ms: spans.headers,
        first_byte_ms: spans.first_byte,
        first_text_ms: spans.first_text,
    });
}

fn put_output(put: Put<'_>, record: &AttemptRecord, request: &Request) {
    let output = record.output.as_ref();
    let (gaps, usage) = (output.map(|it| &it.gaps), output.map(|it| &it.usage));
    let is_counted = |it: &Output| it.usage.output.is_none() && it.counted_tokens.is_some();
    fields!(put {
        gap_mean_ms: gaps.and_then(GapStats::mean_ms).map(round),
        gap_cv: gaps.and_then(GapStats::cv).map(round),
        gap_max_ms: gaps.and_then(GapStats::longest),
        input_tokens: record.input_tokens(),
        input_tokens_estimated: record.estimated_input.is_some()
            && usage.is_none_or(|usage| usage.input.is_none()),
        output_tokens: record.output_tokens(),
        output_tokens_estimated: output.is_some_and(is_counted),
        output_cap: request.output_cap(),
        cached_tokens: usage.and_then(|usage| usage.cached),
        reasoning_tokens: usage.and_then(|usage| usage.reasoning),
        tool_calls: output.and_then(|output| output.tool_calls).map(u64::from),
    });
}

fn applied_deadlines(record: &AttemptRecord, request: &Request) -> AppliedDeadlines {
    let limits = &record.rule.deadlines;
    let stall = if request.offers_tools() { limits.tool_call_stall } else { limits.stall };
    AppliedDeadlines {
        queue_ms: Some(to_ms(limits.queue)),
        first_token_ms: record.spans.first_token_limit.map(to_ms),
        response_ms: if request.streams() { None } else { request.response_limit().map(to_ms) },
        stall_ms: request.streams().then(|| to_ms(stall)),
        total_ms: Some(to_ms(request.total())),
    }
}

/// Where the tenant header may be a credential, a digest stands for it.
fn tenant_label(config: &Config, headers: &Headers) -> Option<String> {
    let value = headers.get(config.tenant_header.as_ref()?)?;
    Some(match config.tenant_is_secret {
        true => format!("digest-{:08x}", key_of(value) >> 32),
        false => label(value),
    })
}

/// The id of the trace that a request belongs to, from W3C or B3 headers.
fn trace_id(headers: &Headers) -> Option<String> {
    let id = (headers.text("traceparent").and_then(|value| value.split('-').nth(1)))
        .or_else(|| headers.text("x-b3-traceid"))
        .or_else(|| headers.text("b3")?.split('-').next())?;
    let valid = matches!(id.len(), 16 | 32) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    valid.then(|| id.into())
}
