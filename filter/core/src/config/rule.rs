//! The settings that apply to one request, and their defaults.

use core::time::Duration;

use serde::Serialize;

use super::effective::{size, span, span_if_any};
use super::{Affinity, BackendId, LoadSignal, Pattern, WhenObserving};
use crate::names::{Class, Mode};

/// Without a written `hold`, a response that is not silent is held this long. Load balancers
/// commonly drop a connection after 60 s of silence.
pub const USUAL_HOLD: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: String,
    pub matches: Match,
    pub mode: Mode,
    pub enforce_percent: f64,
    pub max_output_tokens: Option<u32>,
    pub error_events: bool,
    pub keep_alive: Option<Duration>,
    pub max_answer_size: usize,
    pub routing: Routing,
    pub deadlines: Deadlines,
    pub retry: Retry,
    pub hedge: Hedge,
    pub admission: Admission,
}

/// Hosts and header names are in lower case.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Match {
    pub model: Option<Pattern>,
    pub path: Option<Pattern>,
    pub host: Option<Pattern>,
    pub class: Option<Class>,
    pub headers: Vec<(String, Pattern)>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Routing {
    pub prefer: Vec<BackendId>,
    pub fallback: Vec<BackendId>,
    pub max_observed_cv: f64,
    /// If not, `max_observed_cv` shows the default, which excuses a backend's ordinary prompts.
    #[serde(skip)]
    pub max_cv_is_written: bool,
    pub max_slowdown: f64,
    pub max_first_token_slowdown: f64,
    pub signals: Vec<LoadSignal>,
    #[serde(serialize_with = "span")]
    pub probe_interval: Duration,
    pub allow_client_directive: bool,
    pub steer_replicas: bool,
    pub affinity: Affinity,
    /// In lower case.
    pub affinity_header: Option<String>,
    pub shared_state: bool,
    pub when_observing: WhenObserving,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Deadlines {
    #[serde(serialize_with = "span")]
    pub upload: Duration,
    #[serde(serialize_with = "span")]
    pub queue: Duration,
    #[serde(serialize_with = "span")]
    pub model_load: Duration,
    #[serde(serialize_with = "span")]
    pub first_token: Duration,
    #[serde(serialize_with = "span")]
    pub first_token_per_1k_input: Duration,
    #[serde(serialize_with = "span_if_any")]
    pub response: Option<Duration>,
    #[serde(serialize_with = "span")]
    pub response_per_1k_output: Duration,
    #[serde(serialize_with = "span")]
    pub stall: Duration,
    #[serde(serialize_with = "span")]
    pub tool_call_stall: Duration,
    pub min_tokens_per_second: Option<f64>,
    #[serde(serialize_with = "span")]
    pub rate_window: Duration,
    #[serde(serialize_with = "span")]
    pub hold: Duration,
    /// If not, `hold` shows `first_token`, and stands for each attempt's own first-token deadline.
    #[serde(skip)]
    pub hold_is_written: bool,
    #[serde(serialize_with = "span")]
    pub total: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Retry {
    pub max_attempts: u32,
    #[serde(serialize_with = "span")]
    pub backoff: Duration,
    #[serde(serialize_with = "span")]
    pub max_wait: Duration,
    pub budget_ratio: f64,
    pub same_backend_first: bool,
    pub early_failover: bool,
    pub continuation: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Hedge {
    pub after: HedgeAfter,
    pub budget_ratio: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HedgeAfter {
    Off,
    Auto,
    Fixed(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Admission {
    pub max_queued: u32,
    #[serde(serialize_with = "size")]
    pub max_queued_size: usize,
    pub max_per_tenant: Option<u32>,
    pub batch_share: f64,
}

/// Generous enough that no healthy stream is cut: a reasoning model can be silent for minutes.
impl Default for Rule {
    fn default() -> Self {
        use LoadSignal::{Cv, Failures, FirstToken, MeanGap};
        let seconds = Duration::from_secs;
        Self {
            name: "default".into(),
            matches: Match::default(),
            mode: Mode::Enforce,
            enforce_percent: 100.0,
            max_output_tokens: None,
            error_events: true,
            keep_alive: Some(seconds(15)),
            max_answer_size: 64 << 20,
            routing: Routing {
                prefer: Vec::new(),
                fallback: Vec::new(),
                max_observed_cv: 0.8,
                max_cv_is_written: false,
                max_slowdown: 2.0,
                max_first_token_slowdown: 3.0,
                signals: vec![Cv, MeanGap, FirstToken, Failures],
                probe_interval: seconds(5),
                allow_client_directive: false,
                steer_replicas: false,
                affinity: Affinity::Prefix,
                affinity_header: None,
                shared_state: false,
                when_observing: WhenObserving::EnvoyRoute,
            },
            deadlines: Deadlines {
                upload: seconds(60),
                queue: seconds(10),
                model_load: seconds(120),
                first_token: seconds(300),
                first_token_per_1k_input: Duration::ZERO,
                response: None,
                response_per_1k_output: Duration::ZERO,
                stall: seconds(120),
                tool_call_stall: seconds(300),
                min_tokens_per_second: None,
                rate_window: seconds(5),
                hold: seconds(300),
                hold_is_written: false,
                total: seconds(3600),
            },
            retry: Retry {
                max_attempts: 1,
                backoff: Duration::from_millis(250),
                max_wait: seconds(10),
                budget_ratio: 0.2,
                same_backend_first: false,
                early_failover: false,
                continuation: true,
            },
            hedge: Hedge { after: HedgeAfter::Off, budget_ratio: 0.1 },
            admission: Admission {
                max_queued: 256,
                max_queued_size: 256 << 20,
                max_per_tenant: None,
                batch_share: 0.7,
            },
        }
    }
}

impl Rule {
    /// Whether it matches by a model or a path, and not by one that stands for all.
    pub fn names_its_calls(&self) -> bool {
        let is_some_model = self.matches.model.as_ref().is_some_and(|model| model.0 != "*");
        is_some_model || self.matches.path.as_ref().is_some_and(|path| !path.0.ends_with("/*"))
    }

    pub fn routes_apart_from(&self, other: &Self) -> bool {
        let (own, other) = (&self.routing, &other.routing);
        own.prefer != other.prefer || own.fallback != other.fallback
    }
}

impl Routing {
    /// The preferred backends, then the fallbacks.
    pub fn backends(&self) -> impl Iterator<Item = BackendId> + '_ {
        self.prefer.iter().chain(&self.fallback).copied()
    }

    pub fn uses(&self, signal: LoadSignal) -> bool {
        self.signals.contains(&signal)
    }
}

impl Deadlines {
    /// The first-token deadline for a prompt of this size, on a backend that may have its own.
    pub fn first_token_for(&self, input_tokens: u64, own: Option<Duration>) -> Duration {
        let thousands = input_tokens as f64 / 1e3;
        let allowance = crate::time::to_ms(self.first_token_per_1k_input) * thousands;
        self.first_token
            .max(own.unwrap_or_default())
            .saturating_add(crate::time::from_ms(allowance))
    }

    /// The limit on an attempt that does not stream, and may write this many tokens.
    pub fn response_for(&self, output_cap: u64) -> Option<Duration> {
        let allowance = crate::time::to_ms(self.response_per_1k_output) * output_cap as f64 / 1e3;
        Some(self.response?.saturating_add(crate::time::from_ms(allowance)))
    }
}

impl Admission {
    /// The part of `whole` that batch requests may take. It is never nothing, or they would starve.
    pub fn batch_part(&self, whole: u32) -> u32 {
        // The nudge keeps 0.7 × 10 from being rounded down to 6.
        ((f64::from(whole) * self.batch_share + 1e-9) as u32).max(1).min(whole)
    }
}
