//! Before and after, on the same kinds of work, with the work that got done.

use std::collections::BTreeMap;

use serde::Serialize;
use tokenclock_core::telemetry::timeline::Timeline;

use super::attempt::{Attempt, Stage, completes_call, ends_call};
use super::cohort::{Cohort, UNOBSERVED, kind_of_work};
use super::format::{self, observed_time, percent, share};
use super::log::Log;
use super::render::Block;
use super::stats::weighted_quantile;

/// A smaller change in time or throughput is not called one.
const NOTABLE: f64 = 0.1;
const NOTABLE_MS: f64 = 10.0;
/// The same for the share of calls that complete.
const NOTABLE_SHARE: f64 = 0.01;
/// Fewer calls on either side make a tail a matter of luck.
const FEWEST_CALLS: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Better,
    Worse,
    Mixed,
    Unchanged,
    /// Calls were faster, but fewer were served or their answers were shorter.
    LessWork,
    NotComparable,
}

/// A figure before and after.
type Pair = [Option<f64>; 2];

#[derive(Debug, Serialize)]
pub struct Timing {
    pub name: &'static str,
    pub p50_ms: Pair,
    pub p95_ms: Pair,
    pub p99_ms: Pair,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub verdict: Verdict,
    pub reasons: Vec<String>,
    /// Over the cohorts that both have, each weighted as in the baseline.
    pub timings: Vec<Timing>,
    pub completed_share: Pair,
    pub completed_per_minute: Pair,
    pub output_tokens_per_minute: Pair,
    pub output_tokens_per_call: Pair,
    pub timeout_share: Pair,
    pub retry_share: Pair,
}

type Figure = Box<dyn Fn(&Timeline) -> Option<f64>>;
/// The figures that the verdict rests on come first.
const FELT: usize = 3;

fn figures() -> Vec<(&'static str, Figure)> {
    let felt: [(_, Figure); FELT] = [
        ("first token, from arrival", Box::new(Attempt::call_first_token_ms)),
        ("mean gap", Box::new(|t| t.gap_mean_ms)),
        ("duration, if completed", Box::new(|t| t.call_ms().filter(|_| completes_call(t)))),
    ];
    felt.into_iter()
        .chain(Stage::ALL.map(|stage| (stage.name(), Box::new(move |t: &_| stage.of(t)) as Figure)))
        .collect()
}

fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

/// The attempts of the shared cohorts, on each side, weighted so that both have the same mix.
fn matched(logs: [&Log; 2]) -> [Vec<(&Timeline, f64)>; 2] {
    let mut cohorts: BTreeMap<String, [Vec<&Timeline>; 2]> = BTreeMap::new();
    for (side, log) in logs.into_iter().enumerate() {
        log.sample.iter().for_each(|t| cohorts.entry(kind_of_work(t)).or_default()[side].push(t));
    }
    let calls = |attempts: &[&Timeline]| attempts.iter().filter(|t| ends_call(t)).count() as f64;
    cohorts.retain(|_, sides| sides.iter().all(|attempts| calls(attempts) > 0.0));
    [0, 1].map(|side| {
        let weighted =
            cohorts.values().map(|sides| (&sides[side], calls(&sides[0]) / calls(&sides[side])));
        weighted.flat_map(|(attempts, weight)| attempts.iter().map(move |t| (*t, weight))).collect()
    })
}

impl Comparison {
    pub fn of(before: &Log, after: &Log) -> Self {
        let logs = [before, after];
        let matched = matched(logs);
        let timing = |(name, figure): (_, Figure)| {
            let values = |side: &Vec<(&Timeline, f64)>| {
                side.iter().filter_map(|(t, w)| Some((figure(t)?, *w))).collect()
            };
            let [p50_ms, p95_ms, p99_ms] = [0.5, 0.95, 0.99]
                .map(|q| matched.each_ref().map(|side| weighted_quantile(values(side), q)));
            Timing { name, p50_ms, p95_ms, p99_ms }
        };
        let per_minute = |count: fn(&Cohort) -> u64| {
            logs.map(|log| Some(count(&log.all) as f64 * 60e3 / log.covered_ms()?))
        };
        let mut comparison = Self {
            verdict: Verdict::NotComparable,
            reasons: Vec::new(),
            timings: figures().into_iter().map(timing).collect(),
            completed_share: logs.map(|log| ratio(log.all.completed, log.all.calls)),
            completed_per_minute: per_minute(|all| all.completed),
            output_tokens_per_minute: per_minute(|all| all.completed_output_tokens),
            output_tokens_per_call: logs
                .map(|log| ratio(log.all.completed_output_tokens, log.all.completed)),
            timeout_share: logs.map(|log| ratio(log.all.timeouts, log.all.attempts)),
            retry_share: logs.map(|log| ratio(log.all.retries(), log.all.attempts)),
        };
        if matched[0].is_empty() {
            comparison.reasons.push("The two have no model and input size in common.".into());
            return comparison;
        }
        comparison.judge();
        for ((log, matched), side) in
            logs.into_iter().zip(&matched).zip(["the baseline's", "the new"])
        {
            let unmatched = 1.0 - matched.len() as f64 / log.sample.len() as f64;
            if unmatched > NOTABLE_SHARE {
                comparison.reasons.push(format!(
                    "{} of {side} attempts are in cohorts that the other side lacks.",
                    percent(unmatched)
                ));
            }
        }
        if logs.iter().any(|log| log.all.calls < FEWEST_CALLS) {
            comparison
                .reasons
                .push(format!("With under {FEWEST_CALLS} calls on one side, this may be chance."));
        }
        comparison
    }

    fn judge(&mut self) {
        let (mut gain, mut loss, mut less_work) = (false, false, false);
        for timing in &self.timings[..FELT] {
            for (percentile, pair) in [("p50", timing.p50_ms), ("p95", timing.p95_ms)] {
                // A gap is paid once for every token.
                let least = if timing.name == "mean gap" { NOTABLE_MS / 10.0 } else { NOTABLE_MS };
                if let [Some(before), Some(after)] = pair
                    && (after - before).abs() > least.max(before * NOTABLE)
                {
                    (gain, loss) = (gain || after < before, loss || after > before);
                    self.reasons.push(format!(
                        "{percentile} of {}: {}.",
                        timing.name,
                        arrow(pair, observed_time)
                    ));
                }
            }
        }
        let mut fails_more = false;
        if let [Some(before), Some(after)] = self.completed_share
            && (after - before).abs() > NOTABLE_SHARE
        {
            (gain, fails_more) = (gain || after > before, after < before);
            self.reasons
                .push(format!("Calls completed: {}.", arrow(self.completed_share, observed_share)));
        }
        let work = [
            ("Completed calls per minute", self.completed_per_minute),
            ("Output tokens per call", self.output_tokens_per_call),
        ];
        for (name, pair) in work {
            if matches!(pair, [Some(before), Some(after)] if after < before * (1.0 - NOTABLE)) {
                less_work = true;
                self.reasons.push(format!("{name}: {}.", arrow(pair, amount)));
            }
        }
        self.verdict = match (gain, loss) {
            (true, false) if less_work || fails_more => Verdict::LessWork,
            (true, false) => Verdict::Better,
            (true, true) => Verdict::Mixed,
            (false, false) if !fails_more => Verdict::Unchanged,
            (false, _) => Verdict::Worse,
        };
    }

    /// `most` is the number of cohorts to list.
    pub fn blocks(&self, before: &Log, after: &Log, most: usize) -> Vec<Block> {
        let verdict = match self.verdict {
            Verdict::Better => "Better, with no less work done.",
            Verdict::Worse => "Worse.",
            Verdict::Mixed => "Mixed: some figures are better and some worse.",
            Verdict::Unchanged => "No notable change in time or in the share of calls completed.",
            Verdict::LessWork => "Not a gain: it is faster, but less work was done.",
            Verdict::NotComparable => "Not comparable.",
        };
        let row = |name: &str, pair: Pair, show: fn(Option<f64>) -> String| {
            vec![name.into(), show(pair[0]), show(pair[1])]
        };
        let work = [
            row("calls", [before, after].map(|log| Some(log.all.calls as f64)), amount),
            row("calls completed", self.completed_share, observed_share),
            row("completed calls per minute", self.completed_per_minute, amount),
            row("their output tokens per minute", self.output_tokens_per_minute, amount),
            row("output tokens per call", self.output_tokens_per_call, amount),
            row("attempts timed out", self.timeout_share, observed_share),
            row("attempts retried", self.retry_share, observed_share),
        ];
        let timings = self.timings.iter().map(|timing| {
            let cells = [timing.p50_ms, timing.p95_ms, timing.p99_ms]
                .map(|pair| arrow(pair, observed_time));
            [timing.name.into()].into_iter().chain(cells).collect()
        });
        vec![
            Block::heading("Against the baseline"),
            Block::Text(verdict.into()),
            Block::List(self.reasons.clone()),
            Block::heading("Work done"),
            Block::table(&["", "before", "after"], work),
            Block::heading("Shared cohorts, weighted as in the baseline"),
            match self.verdict {
                Verdict::NotComparable => Block::Text("There are none.".into()),
                _ => Block::table(&["", "p50", "p95", "p99"], timings),
            },
            Block::heading("Each cohort"),
            cohorts([before, after], most),
        ]
    }
}

fn cohorts(logs: [&Log; 2], most: usize) -> Block {
    let mut cohorts: BTreeMap<&str, [Option<&Cohort>; 2]> = BTreeMap::new();
    for (side, log) in logs.into_iter().enumerate() {
        log.kinds_of_work
            .0
            .iter()
            .for_each(|(name, cohort)| cohorts.entry(name).or_default()[side] = Some(cohort));
    }
    let mut cohorts: Vec<_> = cohorts.into_iter().collect();
    cohorts.sort_by_key(|(_, sides)| {
        std::cmp::Reverse(sides.iter().flatten().map(|side| side.calls).sum::<u64>())
    });
    let rows = cohorts.iter().take(most).map(|(name, sides)| {
        let both = |show: fn(&Cohort) -> String| {
            sides.map(|side| side.map_or_else(|| "-".into(), show)).join(" → ")
        };
        vec![
            format::name(name),
            both(|cohort| format::count(cohort.calls)),
            both(|cohort| share(cohort.completed, cohort.calls)),
            both(|cohort| share(cohort.timeouts, cohort.attempts)),
            both(|cohort| share(cohort.retries(), cohort.attempts)),
            both(|cohort| observed_time(cohort.first_token_ms.quantile(0.95))),
            both(|cohort| observed_time(cohort.duration_ms.quantile(0.95))),
        ]
    });
    let more =
        (cohorts.len() > most).then(|| vec![format!("({} more in --html)", cohorts.len() - most)]);
    Block::table(
        &["", "calls", "completed", "timed out", "retried", "first p95", "total p95"],
        rows.chain(more),
    )
}

fn arrow(pair: Pair, show: fn(Option<f64>) -> String) -> String {
    if pair == [None, None] { UNOBSERVED.into() } else { pair.map(show).join(" → ") }
}

fn observed_share(share: Option<f64>) -> String {
    share.map_or_else(|| UNOBSERVED.into(), percent)
}

fn amount(amount: Option<f64>) -> String {
    match amount {
        None => UNOBSERVED.into(),
        Some(amount) if amount < 100.0 && amount.fract() != 0.0 => format!("{amount:.1}"),
        Some(amount) => format::count(amount.round() as u64),
    }
}
