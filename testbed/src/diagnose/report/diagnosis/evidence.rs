//! Weighs the attempts that show one cause against those that do not.

use std::collections::BTreeMap;

use tokenclock_core::telemetry::timeline::Timeline;

use super::{Case, Cause, Certainty, Segment};
use crate::diagnose::report::attempt::Attempt;
use crate::diagnose::report::cohort::{Dimension, UNOBSERVED};
use crate::diagnose::report::format::{self, observed_time};
use crate::diagnose::report::incident::{Incident, Kind};
use crate::diagnose::report::stats::{mean, median, quantile};

pub struct Evidence<'a> {
    pub affected: Vec<&'a Case<'a>>,
    pub others: Vec<&'a Case<'a>>,
}

impl Evidence<'_> {
    fn typical(&self, figure: impl Fn(&Case) -> Option<f64>) -> Option<f64> {
        median(self.affected.iter().filter_map(|case| figure(case)))
    }

    fn time(&self, figure: impl Fn(&Case) -> Option<f64>) -> String {
        observed_time(self.typical(figure))
    }

    fn tokens(&self, figure: impl Fn(&Case) -> Option<f64>) -> String {
        self.typical(figure)
            .map_or_else(|| UNOBSERVED.into(), |tokens| format::count(tokens as u64))
    }

    fn mostly(&self, test: impl Fn(&Timeline) -> bool) -> bool {
        self.affected.iter().filter(|case| test(case.attempt)).count() * 2 > self.affected.len()
    }

    /// The mean load of the affected attempts and of the others, if the first is clearly higher.
    fn busier(&self, load: impl Fn(&Case) -> Option<f64>) -> Option<(f64, f64)> {
        let [affected, others] =
            [&self.affected, &self.others].map(|cases| mean(cases.iter().filter_map(|c| load(c))));
        affected
            .zip(others)
            .filter(|(affected, others)| *affected >= 1.5 * others && *affected >= others + 1.0)
    }

    /// The cause as far as the evidence narrows it, how sure that is, and the figures, which are
    /// medians. `began` is the incident that began with these attempts.
    pub fn weigh(&self, cause: Cause, began: Option<&Incident>) -> (Cause, Certainty, String) {
        use Certainty::{Inferred, Measured, Undecidable};
        let measured_if =
            |test: fn(&Timeline) -> bool| if self.mostly(test) { Measured } else { Inferred };
        let wait = self.time(|case| case.attempt.first_token_ms.or(case.attempt.unanswered_ms));
        let normal_wait = self.time(|case| case.norm.expected_first_token_ms(case.attempt));
        let prefill = self.time(|case| case.attempt.prefill_ms);
        let (input, usual_input) =
            (self.tokens(|c| c.attempt.uncached_tokens()), self.tokens(|c| c.norm.input_tokens));
        let output = self.tokens(|case| case.attempt.output_tokens.map(|tokens| tokens as f64));
        let (gap, normal_gap) =
            (self.time(|case| case.attempt.gap_mean_ms), self.time(|case| case.norm.gap_ms));
        let longest_gap = self.time(|case| case.attempt.gap_max_ms);
        let cv = format::cv(self.typical(|case| case.attempt.gap_cv));

        // Attempts pile up on a slow replica, so there a higher load may be the effect.
        let is_local =
            began.is_some_and(|it| !it.replicas.is_empty() && it.kind != Kind::BurstOfCalls);
        let local = "It began on certain replicas, and with no burst of calls.";

        let (certainty, text) = match cause {
            Cause::StoppedAnswering => {
                let lost = self.time(|case| case.lost_to(cause));
                let cut = self.affected.iter().filter(|case| case.attempt.timed_out()).count();
                let cut = format::share(cut as u64, self.len());
                (Inferred, format!("They heard nothing for {lost}, and {cut} of them timed out."))
            }
            Cause::Retries => {
                let took = self.time(|case| case.attempt.total_ms);
                (Measured, format!("They took {took} to fail. {}", self.commonest_failure()))
            }
            Cause::BrokenAnswers => {
                let into = self.time(|case| case.attempt.stream_ms);
                let text =
                    format!("They broke {into} into the answer. {}", self.commonest_failure());
                (Measured, text)
            }
            Cause::ColdStart if self.mostly(|t| t.first_token_ms.is_none()) => (
                Measured,
                "The backend was loading its model, and these calls got no answer.".into(),
            ),
            Cause::ColdStart => {
                let certainty = measured_if(|t| {
                    t.cold_start == Some(true) || t.model_load_ms.unwrap_or(0.0) > 0.0
                });
                let how =
                    if certainty == Measured { "was cold or loading" } else { "had been idle" };
                let wait = self.time(|case| case.attempt.call_first_token_ms());
                (
                    certainty,
                    format!(
                        "The backend {how}. The first token took {wait}, against {normal_wait} \
                         when warm."
                    ),
                )
            }
            Cause::FilterQueue => {
                let refused = self
                    .affected
                    .iter()
                    .filter(|case| case.attempt.ending().starts_with("queue_"))
                    .count();
                let (wait, refused) =
                    (self.time(|c| c.attempt.queue_ms), format::share(refused as u64, self.len()));
                (
                    Measured,
                    format!("They waited {wait} for a slot, and {refused} of them never got one."),
                )
            }
            Cause::BackendQueue => {
                let queue = self.time(|case| case.attempt.backend_queue_ms);
                let text = format!(
                    "The first token took {wait}. The server reports {prefill} of prefill, which \
                     leaves {queue} for its queue and the network."
                );
                (Measured, text)
            }
            Cause::LateFirstToken => {
                let late =
                    format!("They waited {wait} for a first token, where normal is {normal_wait}.");
                if is_local {
                    return (cause, Undecidable, format!("{late} {local}"));
                }
                if let Some((theirs, others)) = self.busier(|case| case.ahead) {
                    let load = format!(
                        "They had {theirs:.1} requests ahead of them, and the other attempts \
                         {others:.1}."
                    );
                    return (
                        Cause::BackendQueue,
                        Inferred,
                        format!("{late} {load} The queue itself is unobserved."),
                    );
                }
                let text = format!(
                    "{late} Their prompts have {input} uncached tokens, and a usual one \
                     {usual_input}. Backend queue and prefill are unobserved, and this log shows \
                     no higher load at those times."
                );
                (Undecidable, text)
            }
            Cause::LongPrompts => {
                // Their whole wait may hold a queue as well.
                let own = self.time(|case| {
                    case.attempt.prefill_ms.or(case.norm.expected_first_token_ms(case.attempt))
                });
                let usual = self.time(|case| case.norm.first_token_ms);
                let slope = self.typical(|case| Some(case.norm.line?.ms_per_1k_input));
                let slope = slope
                    .map(|ms| {
                        format!(" With no queue, each 1,000 tokens add {}.", format::time(ms))
                    })
                    .unwrap_or_default();
                let text = format!(
                    "Prompts of {input} uncached tokens need {own} for a first token, and \
                     one of {usual_input} needs {usual}.{slope}"
                );
                (measured_if(|t| t.prefill_ms.is_some()), text)
            }
            Cause::SlowPrefill => (
                Measured,
                format!(
                    "The server reports {prefill} of prefill for {input} tokens; normal is \
                     {normal_wait}."
                ),
            ),
            Cause::Buffering => {
                let how =
                    match self.mostly(|t| t.stream_ms < t.first_token_ms.map(|wait| wait / 10.0)) {
                        true => format!(
                            "all at once, within {}, after {wait}",
                            self.time(|case| case.attempt.stream_ms)
                        ),
                        false => format!("in batches, up to {longest_gap} apart"),
                    };
                let text = format!(
                    "{output} tokens came {how}. A proxy, or the server itself, holds them back."
                );
                (Inferred, format!("{text} The model's own first token and gaps are unobserved."))
            }
            Cause::PrefillContention => {
                let text = format!(
                    "Tokens came unevenly: CV {cv}, with pauses of {longest_gap} and a mean gap \
                     of {gap}."
                );
                (
                    Inferred,
                    format!("{text} That is how other requests' prefill interrupts a stream."),
                )
            }
            Cause::SlowTokens | Cause::DecodeContention => {
                let slow = format!(
                    "Tokens came steadily (CV {cv}) but {gap} apart, where normal is {normal_gap}."
                );
                if is_local {
                    return (cause, Undecidable, format!("{slow} {local}"));
                }
                if let Some((theirs, others)) = self.busier(|case| case.beside) {
                    let load = format!(
                        "They ran beside {theirs:.1} streams, and the other attempts beside \
                         {others:.1}."
                    );
                    return (Cause::DecodeContention, Inferred, format!("{slow} {load}"));
                }
                let text = "Decode contention looks like this, but this log shows no more \
                            streams at those times.";
                (Undecidable, format!("{slow} {text}"))
            }
            Cause::Stalls => {
                (Measured, format!("They fell silent after {output} tokens, and were cut."))
            }
            Cause::LongOutputs => {
                let (usual, took) = (
                    self.tokens(|case| case.norm.output_tokens),
                    self.time(|c| c.attempt.total_ms),
                );
                (
                    Measured,
                    format!(
                        "They wrote {output} tokens, where {usual} are usual, and took {took}."
                    ),
                )
            }
            Cause::SlowWholeCall => {
                let text = format!(
                    "They took {wait} for {output} tokens, over three times the normal time per \
                     token."
                );
                (
                    Undecidable,
                    format!(
                        "{text} Without a stream, backend queue, prefill and decode are unobserved."
                    ),
                )
            }
            Cause::Failures => (Measured, self.commonest_failure()),
        };
        (cause, certainty, text)
    }

    fn len(&self) -> u64 {
        self.affected.len() as u64
    }

    fn commonest_failure(&self) -> String {
        let mut kinds: BTreeMap<_, u64> = BTreeMap::new();
        for t in self.affected.iter().map(|case| case.attempt) {
            *kinds.entry((t.cause.as_deref().unwrap_or(t.ending()), t.status)).or_default() += 1;
        }
        let Some(((kind, status), count)) = kinds.into_iter().max_by_key(|kind| kind.1) else {
            return String::new();
        };
        let status = status.map(|status| format!(", status {status}")).unwrap_or_default();
        format!(
            "{} of them ended in {}{status}.",
            format::share(count, self.len()),
            format::name(kind)
        )
    }

    /// The Unix milliseconds between which most began, if few of the others did.
    pub fn period(&self) -> Option<[u64; 2]> {
        let start = |case: &&Case| Some(case.attempt.start_unix_ms? as f64);
        let at = |q| quantile(self.affected.iter().filter_map(start), q);
        let period = at(0.05)?..=at(0.95)?;
        let others = self.others.iter().filter_map(start).filter(|at| period.contains(at));
        (others.count() * 2 < self.others.len())
            .then(|| [*period.start() as u64, *period.end() as u64])
    }

    /// The segments that hold most of the affected attempts, and are hit far more often than the
    /// rest.
    pub fn concentrations(&self) -> Vec<Segment> {
        let concentration = |dimension: Dimension| {
            let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
            self.affected
                .iter()
                .for_each(|case| *counts.entry(dimension.of(case.attempt)).or_default() += 1);
            let (value, hit) = counts
                .into_iter()
                .max_by_key(|entry| entry.1)
                .filter(|entry| entry.0 != UNOBSERVED)?;
            let spared =
                self.others.iter().filter(|case| dimension.of(case.attempt) == value).count();
            let hit_elsewhere = self.affected.len() - hit;
            let elsewhere = hit_elsewhere + self.others.len() - spared;
            let (share, share_elsewhere) =
                (hit as f64 / (hit + spared) as f64, hit_elsewhere as f64 / elsewhere as f64);
            // At this segment's rate the rest would have had several, so their lack is not chance.
            let telling = hit >= super::FEWEST && share * elsewhere as f64 >= 5.0;
            (telling && hit >= 2 * hit_elsewhere && share >= 4.0 * share_elsewhere).then(|| {
                Segment { dimension: dimension.name(), value: value.into(), share, share_elsewhere }
            })
        };
        Dimension::ALL.into_iter().filter_map(concentration).collect()
    }
}
