//! The metrics, and how an attempt's record and the status turn into them.
//!
//! Envoy has no labels, only names from which it extracts them, and can never delete a name. So
//! every label value here comes from the configuration or from a fixed list.

use core::hash::{Hash, Hasher};

use hashbrown::HashMap;

use super::record::AttemptRecord;
use super::status::{HealthStatus, Status};
use crate::names::{self, Mode, Outcome, Signal, Task};
use crate::store::keys::Key;
use crate::time::to_ms;

/// Upper bounds in input tokens, and the value of `input_band`.
const INPUT_BANDS: [(u64, &str); 4] =
    [(1000, "0-1k"), (4000, "1k-4k"), (16_000, "4k-16k"), (64_000, "16k-64k")];

const REPLICA_STATES: [&str; 4] = ["healthy", "loaded", "returning", "loading"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
}

/// The proxy's metrics.
pub trait Sink {
    fn define(&mut self, kind: Kind, name: &str) -> Option<u32>;
    /// Adds to a counter, sets a gauge, or puts a sample in a histogram.
    fn record(&mut self, kind: Kind, id: u32, value: u64);
}

#[derive(Clone, Copy, Debug)]
enum Metric {
    QueueWait,
    FirstToken,
    TimePerToken,
    GapCv,
    LongestGap,
    Duration,
    TokenUsage,
    Calls,
    Attempts,
    Retries,
    ExtraAttempts,
    RepeatedPrompt,
    Reroutes,
    CompletedRequests,
    CompletedTokens,
    InFlight,
    Queued,
    BackendCv,
    BackendGap,
    BackendLoaded,
    Replicas,
    KeyRejected,
}

impl Metric {
    const fn describe(self) -> (Kind, &'static str) {
        use Kind::{Counter, Gauge, Histogram};
        match self {
            Self::QueueWait => (Histogram, "tokenclock_queue_wait_ms"),
            Self::FirstToken => (Histogram, "gen_ai_server_time_to_first_token_ms"),
            Self::TimePerToken => (Histogram, "gen_ai_server_time_per_output_token_ms"),
            Self::GapCv => (Histogram, "tokenclock_gap_cv_percent"),
            Self::LongestGap => (Histogram, "tokenclock_longest_gap_ms"),
            Self::Duration => (Histogram, "gen_ai_server_request_duration_ms"),
            Self::TokenUsage => (Histogram, "gen_ai_client_token_usage"),
            Self::Calls => (Counter, "tokenclock_calls_total"),
            Self::Attempts => (Counter, "tokenclock_attempts_total"),
            Self::Retries => (Counter, "tokenclock_retries_total"),
            Self::ExtraAttempts => (Counter, "tokenclock_extra_attempts_total"),
            Self::RepeatedPrompt => (Counter, "tokenclock_repeated_prompt_tokens_total"),
            Self::Reroutes => (Counter, "tokenclock_reroutes_total"),
            Self::CompletedRequests => (Counter, "tokenclock_completed_requests_total"),
            Self::CompletedTokens => (Counter, "tokenclock_completed_tokens_total"),
            Self::InFlight => (Gauge, "tokenclock_in_flight"),
            Self::Queued => (Gauge, "tokenclock_queued"),
            Self::BackendCv => (Gauge, "tokenclock_backend_cv_percent"),
            Self::BackendGap => (Gauge, "tokenclock_backend_gap_mean_ms"),
            Self::BackendLoaded => (Gauge, "tokenclock_backend_loaded"),
            Self::Replicas => (Gauge, "tokenclock_replicas"),
            Self::KeyRejected => (Gauge, "tokenclock_backend_key_rejected"),
        }
    }
}

/// A metric with its labels.
#[derive(Clone, Copy)]
struct Series<'a> {
    metric: Metric,
    labels: [Option<(&'static str, &'a str)>; 5],
}

impl<'a> Series<'a> {
    fn of(metric: Metric) -> Self {
        Self { metric, labels: [None; 5] }
    }

    fn backend(self, name: &'a str) -> Self {
        self.with("backend", name)
    }

    fn rule(self, name: &'a str) -> Self {
        self.with("rule", name)
    }

    fn with(mut self, label: &'static str, value: &'a str) -> Self {
        if let Some(free) = self.labels.iter_mut().find(|label| label.is_none()) {
            *free = Some((label, value));
        }
        self
    }

    /// In the form from which Istio extracts labels.
    fn name(&self) -> String {
        let labels = self.labels.iter().flatten();
        let parts = labels.flat_map(|&(label, value)| [label, "=.=", value, ";.;"]);
        [self.metric.describe().1].into_iter().chain(parts).collect()
    }

    /// It tells series apart as their names do, for far less work. A metric always has the same labels.
    fn key(&self) -> Key {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write_u8(self.metric as u8);
        self.labels.iter().flatten().for_each(|(_, value)| value.hash(&mut hasher));
        hasher.finish()
    }
}

/// A backend's figure is not trusted to leave room in a 64-bit counter.
fn to_count(tokens: u64) -> f64 {
    tokens.min(u32::MAX.into()) as f64
}

pub(crate) struct Metrics {
    sink: Box<dyn Sink>,
    /// By the [key](Series::key) of each series.
    ids: HashMap<Key, Option<u32>>,
}

impl Metrics {
    pub fn new(sink: Box<dyn Sink>) -> Self {
        Self { sink, ids: HashMap::new() }
    }

    fn record(&mut self, series: Series<'_>, value: f64) {
        let (kind, _) = series.metric.describe();
        let define = || self.sink.define(kind, &series.name());
        let id = *self.ids.entry(series.key()).or_insert_with(define);
        let value = value.round() as u64;
        if let Some(id) = id.filter(|_| kind != Kind::Counter || value > 0) {
            self.sink.record(kind, id, value);
        }
    }

    pub fn count(&mut self, attempt: &AttemptRecord, backend: Option<&str>) {
        let AttemptRecord { mode, outcome, ref spans, ref output, .. } = *attempt;
        let of =
            |metric| Series::of(metric).backend(backend.unwrap_or("none")).rule(&attempt.rule.name);
        let mut record = |series, value: Option<f64>| value.map(|it| self.record(series, it));

        if let Some(result) = attempt.result {
            let fallbacks = &attempt.rule.routing.fallback;
            let tier = match attempt.backend.filter(|_| attempt.reason.is_some()) {
                None => "none",
                Some(id) if fallbacks.contains(&id) => "fallback",
                Some(_) => "preferred",
            };
            let calls = of(Metric::Calls).with("result", result.as_str()).with("tier", tier);
            record(calls.with("mode", mode.as_str()), Some(1.0));
        }
        let attempts = of(Metric::Attempts).with("reason", outcome.as_str());
        record(attempts.with("mode", mode.as_str()), Some(1.0));
        if let (Some(decision), Mode::Enforce) = (attempt.decision, mode) {
            record(of(Metric::Retries).with("verdict", decision.verdict.as_str()), Some(1.0));
        }
        let reroute = attempt.reason.filter(|reason| reason.moved && attempt.attempt == 1);
        if let Some(signal) = reroute.and_then(|reason| reason.signal) {
            record(of(Metric::Reroutes).with("signal", signal.as_str()), Some(1.0));
        }
        let input_tokens = attempt.input_tokens();
        if attempt.kind != names::Kind::First {
            let (kind, is_poll) = (attempt.kind.as_str(), attempt.kind == names::Kind::Poll);
            record(of(Metric::ExtraAttempts).with("kind", kind), Some(1.0));
            let sent = input_tokens.filter(|_| attempt.reason.is_some() && !is_poll);
            record(of(Metric::RepeatedPrompt).with("kind", kind), sent.map(to_count));
        }
        let band = INPUT_BANDS.iter().find(|(most, _)| input_tokens.unwrap_or(0) <= *most);
        let band = band.map_or("over-64k", |(_, name)| name);
        record(of(Metric::QueueWait), Some(to_ms(spans.queue)));
        record(of(Metric::FirstToken).with("input_band", band), spans.first_token.map(to_ms));
        if let Some(gaps) = output.as_ref().map(|output| &output.gaps) {
            record(of(Metric::TimePerToken), gaps.mean_ms());
            record(of(Metric::GapCv), gaps.cv().map(|cv| cv * 100.0));
            record(of(Metric::LongestGap), gaps.longest().map(to_ms));
        }
        record(of(Metric::Duration), Some(to_ms(spans.total)));

        if attempt.real_outcome() == Outcome::Ok {
            record(of(Metric::CompletedRequests), Some(1.0));
            if attempt.task == Task::TokenCount {
                return;
            }
            for (kind, tokens) in [
                ("input", input_tokens),
                ("output", attempt.output_tokens()),
                ("cached", output.as_ref().and_then(|output| output.usage.cached)),
            ] {
                let tokens = tokens.map(to_count);
                record(of(Metric::CompletedTokens).with("token_type", kind), tokens);
                if kind != "cached" {
                    record(of(Metric::TokenUsage).with("token_type", kind), tokens);
                }
            }
        }
    }

    /// A worker that is `retiring` clears the loaded gauges, or a backend that a reload has removed
    /// would raise its alert for ever. Its successor sets those that still hold. `replicas` has each
    /// backend's number of them, and those that the status does not list are healthy.
    pub fn set_gauges(&mut self, status: &Status, replicas: &[usize], retiring: bool) {
        self.record(Series::of(Metric::Queued), status.queued.into());
        for (backend, replicas) in status.backends.iter().zip(replicas) {
            let of = |metric| Series::of(metric).backend(&backend.name);
            self.record(of(Metric::InFlight), backend.in_flight.into());
            let is_key =
                |it: &HealthStatus| it.signal.as_deref() == Some(Signal::KeyRejected.as_str());
            let refuses_key = !retiring && backend.health.iter().any(is_key);
            self.record(of(Metric::KeyRejected), u8::from(refuses_key).into());
            for state in REPLICA_STATES.into_iter().filter(|_| backend.hosts.is_some()) {
                let listed = backend.replicas.iter().filter(|it| it.health.state == state).count();
                let unlisted = replicas.saturating_sub(backend.replicas.len());
                let count = match state {
                    _ if retiring => 0,
                    "healthy" => listed + unlisted,
                    _ => listed,
                };
                self.record(of(Metric::Replicas).with("state", state), count as f64);
            }
            for health in &backend.health {
                let loaded = !retiring && matches!(health.state.as_str(), "loaded" | "loading");
                for (metric, value) in [
                    (Metric::BackendLoaded, Some(f64::from(u8::from(loaded)))),
                    (Metric::BackendCv, health.gap_cv.map(|cv| cv * 100.0)),
                    (Metric::BackendGap, health.gap_mean_ms),
                ] {
                    if let Some(value) = value {
                        self.record(of(metric).rule(&health.rule), value);
                    }
                }
            }
        }
    }
}
