//! Sends one request, and turns its reply into a timeline.

use std::time::Duration;

use serde_json::{Map, Value, json};
use tokenclock_core::names::Outcome;
use tokenclock_core::telemetry::timeline::{Timeline, round};
use tokenclock_core::time::to_ms;
use tokenclock_core::wire::{Dialect, ErrorKind};
use tokio::time::Instant;

use super::explain;
use super::prompts::Prompts;
use super::target::Target;
use crate::diagnose::timing::{self, Call, Ending, Reply};

const LOADING_POLL: Duration = Duration::from_millis(250);

pub struct Sender {
    pub targets: Vec<Target>,
    pub prompts: Prompts,
    pub timeout: Duration,
    body: Map<String, Value>,
    /// Sets this run's request ids apart from other runs'.
    run: u32,
}

pub struct Measurement {
    /// An index into [`Sender::targets`].
    pub target: usize,
    pub reply: Reply,
    pub timeline: Timeline,
}

impl Sender {
    /// `changes` overrides fields of the request, and its nulls remove them.
    pub fn new(
        targets: Vec<Target>,
        prompts: Prompts,
        timeout: Duration,
        changes: Map<String, Value>,
    ) -> Self {
        let usual = [
            ("temperature", json!(0)),
            ("stream", json!(true)),
            ("stream_options", json!({ "include_usage": true })),
        ];
        let mut body: Map<_, _> =
            usual.into_iter().map(|(key, value)| (key.to_owned(), value)).chain(changes).collect();
        body.retain(|_, value| !value.is_null());
        Self { targets, prompts, timeout, body, run: fastrand::u32(..) }
    }

    /// The body of request number `index`.
    pub fn body(&self, index: usize) -> Value {
        let mut body = self.body.clone();
        body.insert("messages".into(), self.prompts.get(index).0);
        Value::Object(body)
    }

    /// Sends request number `index` to one target.
    pub async fn measure(&self, target: usize, index: usize) -> Measurement {
        let (messages, size) = self.prompts.get(index);
        let call = Call::new(Dialect::Chat, "", Value::Object(self.body.clone()))
            .set("messages", messages);
        let call = call.leave_after(self.timeout).discard_body().limit_reply();
        // A filter on the way logs the same id, so the two sides of a call can be laid together.
        let id = format!("probe-{:08x}-{}", self.run, index * self.targets.len() + target);
        let request =
            || self.targets[target].post().header("x-request-id", &id).body(call.payload());
        let mut reply = timing::time(request(), &call).await;
        if explain::met_closed_connection(&reply) {
            reply = timing::time(request(), &call).await;
        }

        let mut timeline = Timeline { request_id: Some(id), ..reply.to_timeline() };
        separate_filter_waits(&mut timeline, &reply);
        if timeline.backend.is_none() || self.targets.len() > 1 {
            timeline.backend = Some(self.targets[target].name.clone());
        }
        if timeline.input_tokens.is_none() && size.is_some() {
            (timeline.input_tokens, timeline.input_tokens_estimated) = (size, true);
        }
        if reply.ending == Ending::Left {
            timeline.outcome = Outcome::TotalTimeout.to_string();
        } else if reply.is_complete() && !explain::is_stream(&reply) {
            timeline.outcome = Outcome::UpstreamError.to_string();
        }
        let kind = explain::error_kind(&reply).filter(|_| reply.reason().is_none());
        timeline.cause = timeline.cause.or(kind.map(|kind| cause(kind).into()));
        Measurement { target, reply, timeline }
    }

    /// Like [`Self::measure`], but waits for a server that is starting, and counts that as model
    /// load.
    pub async fn measure_cold(
        &self,
        target: usize,
        index: usize,
        on_wait: impl Fn(),
    ) -> Measurement {
        let (start, mut waited, mut first_start) = (Instant::now(), Duration::ZERO, None);
        loop {
            let mut measurement = self.measure(target, index).await;
            let t = &mut measurement.timeline;
            first_start = first_start.or(t.start_unix_ms);
            if !explain::may_be_loading(&measurement.reply) || start.elapsed() >= self.timeout {
                let load_ms = round(to_ms(waited));
                t.cold_start = Some(true);
                t.start_unix_ms = first_start;
                // A server that loads while it holds the request hides the load in its first token.
                t.model_load_ms = (load_ms > 0.0).then_some(load_ms);
                t.total_ms = t.total_ms.map(|ms| round(ms + load_ms));
                return measurement;
            }
            on_wait();
            tokio::time::sleep(LOADING_POLL).await;
            waited = start.elapsed();
        }
    }
}

/// A filter on the way says how much of the wait was its own, which would otherwise be blamed on
/// the backend.
fn separate_filter_waits(t: &mut Timeline, reply: &Reply) {
    let Some(attempts) = reply.attempts() else { return };
    let lines = reply.headers.get_all("server-timing").iter().filter_map(|line| line.to_str().ok());
    let metrics: Vec<_> = lines.flat_map(|line| line.split(',')).map(str::trim).collect();
    let Some(wait) = t.first_token_ms.as_mut().or(t.unanswered_ms.as_mut()) else { return };
    let mut take = |name: &str| {
        // The filter's metrics come after any of the backend's.
        let mut values = metrics.iter().rev().filter_map(|metric| metric.strip_prefix(name));
        let ms = values.find_map(|rest| rest.strip_prefix(";dur=")?.parse::<f64>().ok())?;
        let ms = ms.max(0.0).min(*wait);
        *wait = round(*wait - ms);
        Some(ms)
    };
    (t.attempt, t.earlier_attempts_ms, t.queue_ms) =
        (attempts, take("earlier_attempts"), take("queue"));
    let earlier = t.earlier_attempts_ms.unwrap_or(0.0);
    t.total_ms = t.total_ms.map(|ms| round(ms - earlier));
    t.start_unix_ms = t.start_unix_ms.map(|ms| ms + earlier as u64);
    let before_dispatch = earlier + t.queue_ms.unwrap_or(0.0);
    for moment in [&mut t.headers_ms, &mut t.first_byte_ms, &mut t.first_text_ms] {
        *moment = moment.map(|ms| round((ms - before_dispatch).max(0.0)));
    }
    t.split_first_token(reply.usage.prefill_ms);
}

/// The filter's word for a kind of error.
fn cause(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Loading => "loading",
        ErrorKind::Throttled => "throttled",
        ErrorKind::Server => "server_error",
        ErrorKind::ContextLength => "context_length",
        ErrorKind::Rejected => "rejected",
    }
}
