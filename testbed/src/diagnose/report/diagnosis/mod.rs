//! Names the abnormal waits in a log, the earliest first.
//!
//! Each attempt is compared with what is normal for its model, stage by stage. A cause that enough
//! attempts show becomes a finding, and the rest of the log then says how sure it is, and whom it
//! hits. Findings that show how an incident began come before all others.

mod advice;
mod cause;
mod evidence;
mod load;
mod norm;
mod role;

use std::collections::BTreeSet;

use serde::Serialize;
use tokenclock_core::telemetry::timeline::{Timeline, round};

pub use self::cause::{Blame, Cause};
use self::evidence::Evidence;
use self::load::Load;
use self::norm::{Norm, Norms};
pub use self::role::{Link, Role};
use super::attempt::Stage;
use super::format;
use super::incident::Incidents;
use super::log::Log;

/// A finding takes this many attempts, and this share of the log or of one segment.
const FEWEST: usize = 3;
const LEAST_SHARE: f64 = 0.01;
const LEAST_SHARE_OF_SEGMENT: f64 = 0.25;
/// Failures need no comparison to be abnormal, so fewer of them count.
const LEAST_SHARE_OF_FAILURES: f64 = 0.001;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Certainty {
    /// The timelines hold this very wait.
    Measured,
    /// The pattern points to it.
    Inferred,
    /// The time was lost, and the data cannot tell to what.
    Undecidable,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub cause: Cause,
    pub certainty: Certainty,
    /// An estimate, if the log was sampled.
    pub attempts: u64,
    pub share_of_attempts: f64,
    /// The time lost to it, over the time of all attempts.
    pub share_of_time: f64,
    pub evidence: String,
    pub concentrated_in: Vec<Segment>,
    /// When nine in ten of them began, if most of the log lies outside that time.
    pub period: Option<[String; 2]>,
    /// The id of the request that lost most.
    pub example: Option<String>,
    pub next_check: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub incident: Option<Link>,
}

/// A segment, and how often a cause hits in it and outside it.
#[derive(Clone, Debug, Serialize)]
pub struct Segment {
    pub dimension: &'static str,
    pub value: String,
    pub share: f64,
    pub share_elsewhere: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    pub findings: Vec<Finding>,
    /// The questions that this data cannot answer.
    pub cannot_tell: Vec<String>,
}

/// An attempt, with what is known around it.
struct Case<'a> {
    attempt: &'a Timeline,
    norm: Norm,
    ahead: Option<f64>,
    beside: Option<f64>,
    blames: Vec<Blame>,
}

impl Case<'_> {
    fn lost_to(&self, cause: Cause) -> Option<f64> {
        self.blames.iter().find(|blame| blame.cause == cause).map(|blame| blame.lost_ms)
    }
}

pub struct Examiner<'a> {
    log: &'a Log,
    has_baseline: bool,
    norms: Norms<'a>,
    load: Load<'a>,
    pub(super) incidents: Incidents,
}

impl<'a> Examiner<'a> {
    pub fn new(log: &'a Log, baseline: Option<&'a Log>) -> Self {
        let norms = Norms::learn(&log.sample, baseline.map_or(&[], |baseline| &baseline.sample));
        let incidents = Incidents::find(&log.clock);
        Self { log, has_baseline: baseline.is_some(), norms, load: Load::of(log), incidents }
    }

    /// What was abnormal about one attempt, the earliest first.
    pub fn blame(&self, attempt: &'a Timeline) -> Vec<Blame> {
        let mut blames =
            cause::blame(attempt, &self.norms.of(attempt), self.load.wake_up_ms(attempt));
        role::blame_standstill(attempt, &mut blames, &self.incidents);
        blames
    }

    pub fn diagnose(&self) -> Diagnosis {
        let case = |attempt| Case {
            attempt,
            norm: self.norms.of(attempt),
            ahead: self.load.ahead(attempt),
            beside: self.load.beside(attempt),
            blames: self.blame(attempt),
        };
        let cases: Vec<_> = self.log.sample.iter().map(case).collect();
        let causes: BTreeSet<_> =
            cases.iter().flat_map(|case| &case.blames).map(|blame| blame.cause).collect();
        let mut findings: Vec<_> =
            causes.into_iter().filter_map(|cause| self.finding(cause, &cases)).collect();
        let worst_first = self.incidents.worst_first();
        findings.sort_by_key(|finding| {
            let rank = |link: Link| {
                (worst_first.iter().position(|it| it.number == link.number), link.role)
            };
            (finding.incident.is_none(), finding.incident.map(rank), finding.cause)
        });
        Diagnosis { findings, cannot_tell: self.cannot_tell(&cases) }
    }

    fn finding(&self, cause: Cause, cases: &[Case]) -> Option<Finding> {
        let (affected, others) = cases.iter().partition(|case| case.lost_to(cause).is_some());
        let evidence = Evidence { affected, others };
        let count = evidence.affected.len();
        let share_of_attempts = count as f64 / cases.len() as f64;
        let all_ms: f64 = cases.iter().filter_map(|case| case.attempt.total_ms).sum();
        let lost_ms: f64 = cases.iter().filter_map(|case| case.lost_to(cause)).sum();
        let share_of_time = (lost_ms / all_ms.max(1.0)).min(1.0);
        let concentrated_in = evidence.concentrations();
        let fails = matches!(
            cause,
            Cause::StoppedAnswering
                | Cause::Retries
                | Cause::Stalls
                | Cause::BrokenAnswers
                | Cause::Failures
        );
        let least_share = if fails { LEAST_SHARE_OF_FAILURES } else { LEAST_SHARE };
        let incident = role::link(cause, &evidence, &self.incidents);
        let origin = incident.filter(|link| link.role == Role::Origin);
        let began = origin.and_then(|link| self.incidents.list.get(link.number - 1));
        let common = share_of_attempts >= least_share
            || began.is_some()
            || concentrated_in.iter().any(|segment| segment.share >= LEAST_SHARE_OF_SEGMENT);
        // A backend starts once, so a single attempt is all that may show it.
        let single_start =
            cause == Cause::ColdStart && share_of_attempts.max(share_of_time) >= LEAST_SHARE;
        if !(single_start || (common && count >= FEWEST.min(cases.len()))) {
            return None;
        }
        let lost = |case: &Case| case.lost_to(cause).unwrap_or(0.0);
        let worst = evidence.affected.iter().max_by(|a, b| lost(a).total_cmp(&lost(b)))?.attempt;
        let (cause, certainty, text) = evidence.weigh(cause, began);
        Some(Finding {
            cause,
            certainty,
            attempts: (count as f64 * self.log.sample_weight()).round() as u64,
            share_of_attempts,
            share_of_time: round(share_of_time),
            evidence: text,
            concentrated_in,
            period: evidence.period().map(|period| period.map(format::date)),
            example: worst.request_id.clone().or_else(|| worst.call_id.clone()),
            next_check: cause.next_check(),
            incident,
        })
    }

    fn cannot_tell(&self, cases: &[Case]) -> Vec<String> {
        let (streams, split) =
            (self.log.stage(Stage::FirstToken).count(), self.log.stage(Stage::Prefill).count());
        let whole =
            cases.iter().filter(|case| case.attempt.streaming == Some(false)).count() as u64;
        let unsplit = format::share(streams.saturating_sub(split), streams);
        let questions = [
            (
                cases.len() < 20,
                format!(
                    "What is normal, from only {}.",
                    format::counted(cases.len() as u64, "attempt")
                ),
            ),
            (
                !self.has_baseline,
                "Whether all requests are slow alike: normal here is this log's own best. \
                 `--baseline` compares with a good period."
                    .into(),
            ),
            (
                split * 2 < streams,
                format!(
                    "Backend queue from prefill: both are unobserved in {unsplit} of the \
                     streams, whose server reports no prefill time."
                ),
            ),
            (
                streams > 0 && cases.iter().all(|case| case.norm.line.is_none()),
                "What a longer prompt costs: input sizes are too much alike, or unobserved. \
                 `probe --sweep` measures it."
                    .into(),
            ),
            (
                whole > 0,
                format!(
                    "First token and gaps in the {} of attempts that were not streamed.",
                    format::share(whole, cases.len() as u64)
                ),
            ),
            (
                cases.iter().any(|case| case.attempt.rule.is_some()),
                "What happens between the filter and its clients, such as a proxy that buffers. \
                 `probe` with two URLs shows it."
                    .into(),
            ),
        ];
        questions.into_iter().filter_map(|(open, question)| open.then_some(question)).collect()
    }
}
