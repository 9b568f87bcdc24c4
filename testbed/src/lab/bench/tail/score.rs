//! The figures of a run, and their tables.

use comfy_table::Table;
use serde::{Deserialize, Serialize};

use super::contenders::Contender;
use super::sdk::{Fate, Seen};
use super::workload::troubles::{BURST, PHASES, Phase, phase_at};
use super::workload::{FALLBACK, PATIENCE};
use crate::diagnose::report::stats::quantile;
use crate::lab::bench::figures::table;
use crate::lab::mock::gpu::Stats;

/// What one contender did with one or more seeds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    pub calls: Vec<Seen>,
    /// Requests that reached any GPU, and those that reached the fallback.
    pub attempts: u64,
    pub to_fallback: u64,
    /// The input and output that the fallback would charge for.
    pub paid_tokens: u64,
    pub input_tokens: u64,
    pub cached_tokens: u64,
    /// What the proxy itself used, and in how long.
    pub cpu_s: f64,
    pub seconds: f64,
    /// The most that a timer of the GPUs' process was late.
    pub lag_s: f64,
}

/// A contender's runs, one for each seed.
pub struct Entry {
    pub contender: Contender,
    pub runs: Vec<Run>,
}

impl Seen {
    /// A call with no token counts as having waited very long, so that failing fast is no gain.
    pub fn wait_s(&self) -> f64 {
        self.first_token_s.unwrap_or(PATIENCE.as_secs_f64())
    }
}

impl Run {
    /// From each GPU's totals at the start and at the end.
    pub fn new(calls: Vec<Seen>, before: &[Stats], after: &[Stats]) -> Self {
        let on = |gpu: usize, of: fn(&Stats) -> u64| of(&after[gpu]) - of(&before[gpu]);
        let on_all = |of| (0..after.len()).map(|gpu| on(gpu, of)).sum();
        Self {
            calls,
            attempts: on_all(|it| it.requests),
            to_fallback: on(FALLBACK, |it| it.requests),
            paid_tokens: on(FALLBACK, |it| it.input_tokens + it.output_tokens),
            input_tokens: on_all(|it| it.input_tokens),
            cached_tokens: on_all(|it| it.cached_tokens),
            ..Self::default()
        }
    }

    pub fn together(runs: &[Self]) -> Self {
        runs.iter().fold(Self::default(), |sum, run| Self {
            calls: [sum.calls, run.calls.clone()].concat(),
            attempts: sum.attempts + run.attempts,
            to_fallback: sum.to_fallback + run.to_fallback,
            paid_tokens: sum.paid_tokens + run.paid_tokens,
            input_tokens: sum.input_tokens + run.input_tokens,
            cached_tokens: sum.cached_tokens + run.cached_tokens,
            cpu_s: sum.cpu_s + run.cpu_s,
            seconds: sum.seconds + run.seconds,
            lag_s: sum.lag_s.max(run.lag_s),
        })
    }

    /// Only the calls that arrived in these phases, and none of the GPUs' totals.
    pub fn during(&self, wanted: impl Fn(Phase) -> bool) -> Self {
        let calls = self.calls.iter().filter(|call| wanted(phase_at(call.at_s)));
        Self { calls: calls.copied().collect(), ..Self::default() }
    }

    pub fn before_burst(&self) -> Self {
        self.during(|phase| phase != BURST)
    }

    pub fn count(&self, fate: Fate) -> f64 {
        self.calls.iter().filter(|call| call.fate == fate).count() as f64
    }

    pub fn failed_or_late(&self) -> f64 {
        self.calls.len() as f64 - self.count(Fate::InBudget)
    }

    pub fn first_token(&self, share: f64) -> f64 {
        quantile(self.calls.iter().map(Seen::wait_s), share).unwrap_or(f64::NAN)
    }

    pub fn per_call(&self, count: f64) -> f64 {
        count / self.calls.len() as f64
    }

    pub fn attempts_per_call(&self) -> f64 {
        self.per_call(self.attempts as f64)
    }

    pub fn percent_to_fallback(&self) -> f64 {
        100.0 * self.per_call(self.to_fallback as f64)
    }

    pub fn percent_cached(&self) -> f64 {
        100.0 * self.cached_tokens as f64 / self.input_tokens as f64
    }
}

impl Entry {
    pub fn total(&self) -> Run {
        Run::together(&self.runs)
    }

    /// The figure over all seeds, and in brackets the lowest and the highest of one seed.
    fn spread(&self, decimals: usize, unit: &str, figure: impl Fn(&Run) -> f64) -> String {
        let whole = format!("{:.decimals$}{unit}", figure(&self.total()));
        let at = |share| quantile(self.runs.iter().map(&figure), share).unwrap_or(f64::NAN);
        match self.runs.len() {
            1 => whole,
            _ => format!("{whole} ({:.decimals$}–{:.decimals$})", at(0.0), at(1.0)),
        }
    }
}

/// What the users saw.
pub fn answers(entries: &[Entry]) -> Table {
    let mut table = table([
        "Contender",
        "Failed or late",
        "… before the burst",
        "Failed",
        "Hung",
        "Silently cut",
        "First token p50",
        "p99",
        "… before the burst",
    ]);
    table.add_rows(entries.iter().map(|entry| {
        let total = entry.total();
        [
            entry.contender.name.clone(),
            entry.spread(0, "", Run::failed_or_late),
            total.before_burst().failed_or_late().to_string(),
            total.count(Fate::Failed).to_string(),
            total.count(Fate::Hung).to_string(),
            total.count(Fate::Truncated).to_string(),
            format!("{:.2} s", total.first_token(0.5)),
            entry.spread(2, " s", |run| run.first_token(0.99)),
            entry.spread(2, " s", |run| run.before_burst().first_token(0.99)),
        ]
    }));
    table
}

/// What those answers cost.
pub fn costs(entries: &[Entry]) -> Table {
    let mut table = table([
        "Contender",
        "Cached",
        "Sent to the fallback",
        "Paid tokens per call",
        "Attempts per call",
        "Proxy's share of a core",
        "GPUs' timers late by",
    ]);
    table.add_rows(entries.iter().map(|entry| {
        let total = entry.total();
        [
            entry.contender.name.clone(),
            entry.spread(1, "%", Run::percent_cached),
            entry.spread(1, "%", Run::percent_to_fallback),
            format!("{:.0}", total.per_call(total.paid_tokens as f64)),
            entry.spread(3, "", Run::attempts_per_call),
            format!("{:.0}%", 100.0 * total.cpu_s / total.seconds),
            format!("{:.0} ms", total.lag_s * 1e3),
        ]
    }));
    table
}

/// Failed or late answers, and the first token at p99, by when the calls arrived.
pub fn phases(entries: &[Entry]) -> Table {
    let mut table = table([]);
    table.set_header(["Failed or late; p99"].into_iter().chain(PHASES.map(|phase| phase.name)));
    table.add_rows(entries.iter().map(|entry| {
        let total = entry.total();
        let cells = PHASES.map(|phase| {
            let part = total.during(|other| other == phase);
            format!("{}; {:.2} s", part.failed_or_late(), part.first_token(0.99))
        });
        [entry.contender.name.clone()].into_iter().chain(cells)
    }));
    table
}
