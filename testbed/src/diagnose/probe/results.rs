//! What the probe has measured of one server, and the verdict on it.

use std::collections::BTreeMap;

use serde::Serialize;
use tokenclock_core::names::Outcome;
use tokenclock_core::telemetry::timeline::{Timeline, round};

use super::explain;
use super::send::Measurement;
use super::target::Target;
use crate::diagnose::report::attempt::{Attempt, LOADED_CV, STABLE_CV};
use crate::diagnose::report::cohort::{Cohort, Groups};
use crate::diagnose::report::diagnosis::{Examiner, Finding};
use crate::diagnose::report::format;
use crate::diagnose::report::log::Log;
use crate::diagnose::report::stats::{Distribution, Line, median};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Stable,
    Borderline,
    Loaded,
    /// The gaps are those of a buffer, not of the model.
    Buffered,
    /// No stream had two gaps.
    Unknown,
}

impl Verdict {
    pub fn of(cv: Option<f64>) -> Self {
        match cv {
            None => Self::Unknown,
            Some(..STABLE_CV) => Self::Stable,
            Some(..=LOADED_CV) => Self::Borderline,
            Some(_) => Self::Loaded,
        }
    }
}

#[derive(Default)]
pub struct Results {
    /// Without the cold request.
    log: Log,
    cold: Option<Timeline>,
    tokens_per_arrival: Distribution,
    buffered: u64,
    loaded: u64,
    failures: Groups<u64>,
    answered_as: Option<String>,
    round: Cohort,
    round_start: Option<u64>,
    rounds: Vec<Round>,
    /// Whether any request got a token.
    pub answers: bool,
}

/// The figures of some requests. Gaps are medians over the requests.
#[derive(Clone, Debug, Serialize)]
pub struct Figures {
    pub requests: u64,
    pub completed: u64,
    pub first_token_p50_ms: Option<f64>,
    pub first_token_p95_ms: Option<f64>,
    pub gap_mean_ms: Option<f64>,
    pub gap_cv: Option<f64>,
    pub gap_cv_p95: Option<f64>,
    pub duration_p50_ms: Option<f64>,
    pub duration_p95_ms: Option<f64>,
    pub verdict: Verdict,
}

impl Figures {
    fn of(cohort: &Cohort) -> Self {
        Self {
            requests: cohort.attempts,
            completed: cohort.completed,
            first_token_p50_ms: cohort.first_token_ms.quantile(0.5),
            first_token_p95_ms: cohort.first_token_ms.quantile(0.95),
            gap_mean_ms: cohort.gap_mean_ms.quantile(0.5),
            gap_cv: cohort.gap_cv.quantile(0.5),
            gap_cv_p95: cohort.gap_cv.quantile(0.95),
            duration_p50_ms: cohort.duration_ms.quantile(0.5),
            duration_p95_ms: cohort.duration_ms.quantile(0.95),
            verdict: Verdict::of(cohort.gap_cv.quantile(0.5)),
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Round {
    pub start: String,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Debug, Serialize)]
pub struct Cold {
    /// From the first try, so with the wait for the model.
    pub first_token_ms: Option<f64>,
    pub model_load_ms: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub name: String,
    pub url: String,
    #[serde(flatten)]
    pub figures: Figures,
    /// Requests whose own CV is over the limit.
    pub loaded_requests: u64,
    pub input_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
    /// Events that came in one read. It is 1 when nothing holds them back.
    pub tokens_per_arrival: Option<f64>,
    /// The model that the answers name, if it is not the one that was asked for.
    pub answered_as: Option<String>,
    pub cold: Option<Cold>,
    pub first_token_fit: Option<Line>,
    pub rounds: Vec<Round>,
    pub failures: BTreeMap<String, u64>,
    pub findings: Vec<Finding>,
}

impl Results {
    pub fn add(&mut self, Measurement { reply, timeline, .. }: Measurement, target: &Target) {
        self.answers |= reply.first_token.is_some();
        if !timeline.ended(Outcome::Ok) {
            self.failures.update(&explain::failure(&reply, target), |count| *count += 1);
        }
        if timeline.cold_start == Some(true) {
            self.cold = Some(timeline);
            return;
        }
        if reply.first_token.is_some() {
            self.tokens_per_arrival
                .add(Some(round(reply.tokens as f64 / f64::from(reply.gaps.count() + 1))));
            let text = reply.text();
            let named = text.rsplit_once("\"model\":").and_then(|(_, rest)| rest.split('"').nth(1));
            // Providers add a date to the name.
            let differs =
                |named: &&str| reply.model.as_ref().is_some_and(|asked| !named.starts_with(asked));
            self.answered_as = named.filter(differs).map(format::name);
        }
        self.buffered += u64::from(timeline.was_buffered());
        self.loaded += u64::from(timeline.gap_cv > Some(LOADED_CV));
        self.round.add(&timeline);
        self.round_start = [self.round_start, timeline.start_unix_ms].into_iter().flatten().min();
        self.log.add(timeline);
    }

    /// Closes a round of `--every`, unless it is empty.
    pub fn end_round(&mut self) -> Option<&Round> {
        let start = format::date(self.round_start.take()?);
        self.rounds.push(Round { start, figures: Figures::of(&std::mem::take(&mut self.round)) });
        self.rounds.last()
    }

    pub fn summary(&self, target: &Target) -> Summary {
        let sample = &self.log.sample;
        let mut figures = Figures::of(&self.log.all);
        if self.buffered * 2 > self.tokens_per_arrival.count() {
            figures.verdict = Verdict::Buffered;
        }
        // Under concurrency a queue would pass for slope, so the server's prefill time comes first.
        let point = |t: &Timeline| t.uncached_tokens().zip(t.prefill_ms.or(t.first_token_ms));
        let points: Vec<_> = sample.iter().filter_map(point).collect();
        let with_cold: Log = self.cold.iter().chain(sample).cloned().collect();
        Summary {
            name: target.name.clone(),
            url: target.shown_url(),
            figures,
            loaded_requests: self.loaded,
            input_tokens: median(sample.iter().filter_map(|t| Some(t.input_tokens? as f64))),
            output_tokens: median(sample.iter().filter_map(|t| Some(t.output_tokens? as f64))),
            tokens_per_arrival: self.tokens_per_arrival.quantile(0.5),
            answered_as: self.answered_as.clone(),
            cold: (self.cold.as_ref()).map(|t| Cold {
                first_token_ms: t.call_first_token_ms().map(round),
                model_load_ms: t.model_load_ms,
            }),
            first_token_fit: Line::fit(&points, 0.5).map(|l| Line {
                base_ms: round(l.base_ms),
                ms_per_1k_input: round(l.ms_per_1k_input),
            }),
            rounds: self.rounds.clone(),
            failures: self.failures.0.clone(),
            findings: Examiner::new(&with_cold, None).diagnose().findings,
        }
    }
}
