//! What normal looks like for each model. No figure is normal for all hardware, so it is learned.

use std::collections::HashMap;

use tokenclock_core::names::Outcome;
use tokenclock_core::telemetry::timeline::Timeline;

use crate::diagnose::report::attempt::{Attempt, FEWEST_PACED_TOKENS};
use crate::diagnose::report::stats::{Line, quantile};

/// A shorter wait is never called abnormal.
const LEAST_WAIT_MS: f64 = 100.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Norm {
    /// The time to the first token with no queue, by uncached input size.
    pub line: Option<Line>,
    /// The same, for a usual input.
    pub first_token_ms: Option<f64>,
    pub input_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
    pub gap_ms: Option<f64>,
    /// For calls that are not streamed.
    pub whole_ms_per_token: Option<f64>,
}

impl Norm {
    /// `pace` is the quantile of times, and `size` that of sizes, which counts as normal.
    fn learn(attempts: &[&Timeline], pace: f64, size: f64) -> Self {
        let work_ms = |t: &Timeline| t.prefill_ms.or(t.first_token_ms);
        let timed = || attempts.iter().filter(|t| t.cold_start != Some(true) && !t.was_buffered());
        let completed = || attempts.iter().filter(|t| t.ended(Outcome::Ok));
        let long_enough =
            |t: &&&Timeline| t.output_tokens.is_none_or(|tokens| tokens >= FEWEST_PACED_TOKENS);
        let points: Vec<_> = timed().filter_map(|t| t.uncached_tokens().zip(work_ms(t))).collect();
        let line = Line::fit(&points, pace);
        let input_tokens = quantile(points.iter().map(|point| point.0), size);
        let fastest = quantile(timed().filter_map(|t| work_ms(t)), pace);
        let per_token = |t: &&Timeline| Some(t.unanswered_ms? / t.output_tokens? as f64);
        Self {
            line,
            first_token_ms: fastest
                .map(|ms| line.zip(input_tokens).map_or(ms, |(line, n)| line.at(n).max(ms))),
            input_tokens,
            output_tokens: quantile(
                completed().filter_map(|t| Some(t.output_tokens? as f64)),
                size,
            ),
            gap_ms: quantile(timed().filter(long_enough).filter_map(|t| t.gap_mean_ms), pace),
            whole_ms_per_token: quantile(
                completed().filter(long_enough).filter_map(per_token),
                pace,
            ),
        }
    }

    /// The first-token time that the attempt's input explains.
    pub fn expected_first_token_ms(&self, t: &Timeline) -> Option<f64> {
        let usual = self.first_token_ms?;
        Some(
            self.line
                .zip(t.uncached_tokens())
                .map_or(usual, |(line, tokens)| line.at(tokens).max(usual)),
        )
    }

    /// The extra wait that is abnormal: it triples the first token, which is the filter's own bar.
    pub fn abnormal_ms(&self) -> f64 {
        (2.0 * self.first_token_ms.unwrap_or(0.0)).max(LEAST_WAIT_MS)
    }
}

pub struct Norms<'a>(HashMap<Option<&'a str>, Norm>);

impl<'a> Norms<'a> {
    /// Normal is a typical attempt of the baseline. For a model that the baseline lacks, it is the
    /// best that the log itself shows.
    pub fn learn(sample: &'a [Timeline], baseline: &'a [Timeline]) -> Self {
        let mut norms = HashMap::new();
        for (attempts, pace, size) in [(sample, 0.02, 0.25), (baseline, 0.5, 0.5)] {
            let mut models: HashMap<_, Vec<_>> = HashMap::new();
            attempts.iter().for_each(|t| models.entry(t.served_model()).or_default().push(t));
            for (model, attempts) in models {
                let learned = Norm::learn(&attempts, pace, size);
                let own = norms.get(&model).copied();
                if own.is_none()
                    || learned.output_tokens.is_some()
                    || learned.first_token_ms.is_some()
                {
                    // A baseline of one input size has no slope, but the log may.
                    let line = learned.line.or(own.and_then(|own: Norm| own.line));
                    norms.insert(model, Norm { line, ..learned });
                }
            }
        }
        Self(norms)
    }

    pub fn of(&self, t: &'a Timeline) -> Norm {
        self.0.get(&t.served_model()).copied().unwrap_or_default()
    }
}
