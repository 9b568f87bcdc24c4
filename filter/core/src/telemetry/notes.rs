//! What a call notes for its timeline alone, as it goes, and how that and its record become the
//! timeline. An open stream keeps only these notes, which are a fifth of a timeline's size.

use core::time::Duration;
use std::collections::BTreeMap;

use super::record::{AttemptRecord, Output};
use super::timeline::{AppliedDeadlines, Timeline, round};
use crate::attempt::life::Forecast;
use crate::attempt::throttle;
use crate::config::{BackendId, Config};
use crate::fleet::Fleet;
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

/// The fields mean what those of [`Timeline`] do.
#[derive(Clone, Default)]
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

    pub fn into_timeline(
        mut self,
        record: &AttemptRecord,
        request: &Request,
        config: &Config,
        fleet: &Fleet,
    ) -> Timeline {
        let output = record.output.as_ref();
        if output.is_some_and(|output| output.timed_by_bytes) {
            self.add_limit(Limit::TimedByBytes);
        }
        let settings = |id: Option<BackendId>| Some(fleet.backend(id?)?.settings());
        let name = |id| settings(id).map(|backend| backend.name.clone());
        let region = settings(record.backend).and_then(|backend| backend.region.as_ref());
        // Half a body may not have come to the flag yet.
        let knows_streaming = !request.is_uploading() || request.streams();
        let mut timeline = Timeline {
            request_id: self.request_id,
            call_id: self.call_id,
            trace_id: self.trace_id,
            attempt: record.attempt,
            kind: Some(record.kind.as_str().into()),
            start_unix_ms: Some(request.start_unix_ms()),
            mode: Some(record.mode.as_str().into()),
            rule: Some(record.rule.name.clone()),
            class: Some(request.head().class.as_str().into()),
            tenant: self.tenant,
            region: region.or(config.region.as_ref()).cloned(),
            dialect: Some(request.head().endpoint.dialect.as_str().into()),
            task: Some(record.task.as_str().into()),
            output_cap: request.output_cap(),
            model: request.model().map(|model| label(model.as_bytes())),
            backend_model: self.backend_model,
            streaming: knows_streaming.then(|| request.streams()),
            backend: name(record.backend),
            choice: record.reason.map(|reason| reason.choice.as_str().into()),
            signal: record.reason.and_then(|reason| Some(reason.signal?.as_str().into())),
            replica: record.replica.as_ref().map(|(address, _)| address.clone()),
            replica_choice: record.replica.as_ref().map(|(_, choice)| choice.as_str().into()),
            would_route_to: name(self.forecast.and_then(|forecast| forecast.would_route_to)),
            would_queue: self.forecast.map(|forecast| forecast.would_queue),
            cold_start: record.cold_start,
            outcome: record.outcome.as_str().into(),
            observed_outcome: (record.mode == Mode::Observe)
                .then(|| record.ended_as.as_str().into()),
            status: self.status,
            cause: self.cause.map(|cause| cause.as_str().into()),
            retry: record.decision.map(|decision| decision.verdict.as_str().into()),
            retry_to: name(record.decision.and_then(|decision| decision.next)),
            not_continued: self.not_continued.map(|reason| reason.as_str().into()),
            continuation: self.continuation.map(|method| method.as_str().into()),
            input_tokens: record.input_tokens(),
            input_tokens_estimated: record.estimated_input.is_some(),
            output_tokens: record.output_tokens(),
            limited: self.limited.iter().map(|limit| limit.as_str().into()).collect(),
            backend_request_id: self.backend_request_id,
            backend_processing_ms: self.backend_processing_ms,
            rate_limit: Some(self.rate_limit).filter(|headers| !headers.is_empty()),
            ..Timeline::new()
        };
        add_times(&mut timeline, record, request);
        output.into_iter().for_each(|output| add_output(&mut timeline, output));
        timeline
    }
}

fn add_times(timeline: &mut Timeline, record: &AttemptRecord, request: &Request) {
    let (spans, limits) = (&record.spans, &record.rule.deadlines);
    let stall = if request.offers_tools() { limits.tool_call_stall } else { limits.stall };
    let if_any = |span: Duration| (!span.is_zero()).then(|| to_ms(span));
    timeline.earlier_attempts_ms = spans.earlier_attempts.map(to_ms);
    timeline.backoff_ms = if_any(spans.backoff);
    timeline.model_load_ms = if_any(spans.model_load);
    timeline.queue_ms = Some(to_ms(spans.queue));
    timeline.first_token_ms = spans.first_token.map(to_ms);
    timeline.stream_ms = spans.stream.map(to_ms);
    timeline.unanswered_ms = spans.unanswered.map(to_ms);
    timeline.total_ms = Some(to_ms(spans.total));
    timeline.headers_ms = spans.headers.map(to_ms);
    timeline.first_byte_ms = spans.first_byte.map(to_ms);
    timeline.first_text_ms = spans.first_text.map(to_ms);
    timeline.budget_left_ms = Some(to_ms(spans.budget_left));
    timeline.deadlines = Some(AppliedDeadlines {
        queue_ms: Some(to_ms(limits.queue)),
        first_token_ms: spans.first_token_limit.map(to_ms),
        response_ms: request.response_limit().filter(|_| !request.streams()).map(to_ms),
        stall_ms: request.streams().then(|| to_ms(stall)),
        total_ms: Some(to_ms(request.total())),
    });
}

fn add_output(timeline: &mut Timeline, output: &Output) {
    let Output { gaps, usage, .. } = output;
    timeline.gap_mean_ms = gaps.mean_ms().map(round);
    timeline.gap_cv = gaps.cv().map(round);
    timeline.gap_max_ms = gaps.longest().map(to_ms);
    timeline.input_tokens_estimated &= usage.input.is_none();
    timeline.output_tokens_estimated = usage.output.is_none() && output.counted_tokens.is_some();
    (timeline.cached_tokens, timeline.reasoning_tokens) = (usage.cached, usage.reasoning);
    timeline.tool_calls = output.tool_calls;
    timeline.split_first_token(usage.prefill_ms);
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
