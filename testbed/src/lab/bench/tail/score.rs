//! The figures of a run, and the targets.

use comfy_table::Table;

use super::contenders::Contender;
use super::sdk::{Fate, Seen};
use super::workload::PATIENCE;
use crate::diagnose::report::stats::quantile;
use crate::lab::bench::figures::{table as new_table, verdict};

/// What one contender did with one or more seeds.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub calls: Vec<Seen>,
    /// Requests that reached the preferred GPU, and the fallback.
    pub attempts: [u64; 2],
    pub wasted_ms: f64,
    /// What the proxy itself used.
    pub cpu_s: f64,
}

impl Seen {
    /// A call with no token counts as having waited in full, so that failing fast is no gain.
    pub fn wait_s(&self) -> f64 {
        self.first_token_s.unwrap_or(PATIENCE.as_secs_f64())
    }
}

impl Run {
    pub fn add(&mut self, other: Self) {
        self.calls.extend(other.calls);
        self.attempts = [0, 1].map(|gpu| self.attempts[gpu] + other.attempts[gpu]);
        self.wasted_ms += other.wasted_ms;
        self.cpu_s += other.cpu_s;
    }

    fn count(&self, fate: Fate) -> f64 {
        self.calls.iter().filter(|call| call.fate == fate).count() as f64
    }

    pub fn first_token(&self, share: f64) -> f64 {
        quantile(self.calls.iter().map(Seen::wait_s), share).unwrap_or(f64::NAN)
    }

    fn completed(&self) -> f64 {
        self.count(Fate::InBudget) + self.count(Fate::Late)
    }

    pub fn failed_or_late(&self) -> f64 {
        self.calls.len() as f64 - self.count(Fate::InBudget)
    }

    fn per_call(&self, count: u64) -> f64 {
        count as f64 / self.calls.len() as f64
    }

    pub fn attempts_per_call(&self) -> f64 {
        self.per_call(self.attempts.iter().sum())
    }

    pub fn percent_on_fallback(&self) -> f64 {
        100.0 * self.per_call(self.attempts[1])
    }
}

pub fn table(contenders: &[Contender], runs: &[Run]) -> Table {
    let mut table = new_table([
        "Contender",
        "First token p50",
        "p95",
        "p99",
        "Longest gap p99",
        "In budget",
        "Late",
        "Failed",
        "Hung",
        "Silently cut",
        "Attempts",
        "Wasted GPU",
        "On fallback",
        "Proxy CPU",
    ]);
    for (contender, run) in contenders.iter().zip(runs) {
        let gap = quantile(run.calls.iter().filter_map(|call| call.longest_gap_s), 0.99)
            .unwrap_or(f64::NAN);
        let times = [run.first_token(0.5), run.first_token(0.95), run.first_token(0.99), gap];
        let fates = [Fate::InBudget, Fate::Late, Fate::Failed, Fate::Hung, Fate::Truncated];
        let mut row = vec![contender.name.clone()];
        row.extend(times.map(|seconds| format!("{seconds:.2} s")));
        row.extend(fates.map(|fate| run.count(fate).to_string()));
        row.push(format!("{:.2}", run.attempts_per_call()));
        row.push(format!("{:.1} s", run.wasted_ms / 1e3));
        row.push(format!("{:.1}%", run.percent_on_fallback()));
        row.push(format!("{:.1} s", run.cpu_s));
        table.add_row(row);
    }
    table
}

/// Prints all seeds together, and gives each contender's total. With no seed there is none.
pub fn summarise(contenders: &[Contender], races: Vec<Vec<Run>>) -> Option<Vec<Run>> {
    let seeds = races.len();
    let totals = races.into_iter().reduce(|mut totals, runs| {
        totals.iter_mut().zip(runs).for_each(|(total, run)| total.add(run));
        totals
    })?;
    if seeds > 1 {
        let calls = totals[0].calls.len();
        println!("\nAll {seeds} seeds, {calls} calls\n\n{}", table(contenders, &totals));
    }
    Some(totals)
}

/// Prints how the first contender stands against the targets.
pub fn judge(contenders: &[Contender], totals: &[Run], troubled: bool) {
    let ours = &totals[0];
    let peers = contenders.iter().zip(totals).filter(|(contender, _)| contender.peer);
    let peers: Vec<_> = peers.map(|(_, run)| run).collect();
    let mut table = new_table(["Target", &contenders[0].name, "Limit", "Verdict"]);
    for (target, figure, limit, met) in targets(ours, &peers, troubled) {
        let rounded = |value: f64| ((value * 100.0).round() / 100.0).to_string();
        table.add_row([target, &rounded(figure), &rounded(limit), verdict(met)]);
    }
    println!("\n{table}");
}

/// Each target with our figure, its limit and whether it is met. The better peer is chosen anew
/// for each.
fn targets(ours: &Run, peers: &[&Run], troubled: bool) -> Vec<(&'static str, f64, f64, bool)> {
    let at_most = |target, figure: f64, limit: f64| (target, figure, limit, figure <= limit);
    if !troubled {
        let rerouted = ours.percent_on_fallback();
        return vec![
            at_most("Nothing cut", ours.calls.len() as f64 - ours.completed(), 0.0),
            ("Under 1% rerouted", rerouted, 1.0, rerouted < 1.0),
        ];
    }
    let mut targets = vec![
        at_most("No hang", ours.count(Fate::Hung), 0.0),
        at_most("No silent truncation", ours.count(Fate::Truncated), 0.0),
        at_most("At most 1.2 attempts per call", ours.attempts_per_call(), 1.2),
    ];
    let best = |figure: fn(&Run) -> f64, better: fn(f64, f64) -> f64| {
        peers.iter().map(|run| figure(run)).reduce(better)
    };
    let p99: fn(&Run) -> f64 = |run| run.first_token(0.99);
    if let (Some(wait), Some(bad), Some(done)) =
        (best(p99, f64::min), best(Run::failed_or_late, f64::min), best(Run::completed, f64::max))
    {
        targets.extend([
            at_most("First-token p99 a third of the better peer's (s)", p99(ours), wait / 3.0),
            at_most("A fifth as many failed or late answers", ours.failed_or_late(), bad / 5.0),
            ("No fewer answers completed", ours.completed(), done, ours.completed() >= done),
        ]);
    }
    targets
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(groups: &[(usize, Fate, Option<f64>)]) -> Run {
        let calls = groups.iter().flat_map(|&(count, fate, first_token_s)| {
            vec![Seen { at_s: 0.0, fate, first_token_s, longest_gap_s: None }; count]
        });
        Run { calls: calls.collect(), attempts: [100, 0], ..Run::default() }
    }

    #[test]
    fn failing_fast_meets_no_target_against_a_slow_peer_that_answers() {
        let peer = run(&[(90, Fate::InBudget, Some(1.0)), (10, Fate::Late, Some(9.0))]);
        let worse_peer = run(&[(100, Fate::Hung, None)]);
        let met = |ours| {
            let targets = targets(&ours, &[&worse_peer, &peer], true);
            targets[3..].iter().map(|target| target.3).collect::<Vec<_>>()
        };
        assert_eq!(
            met(run(&[(95, Fate::InBudget, Some(0.1)), (5, Fate::Failed, None)])),
            [false; 3]
        );
        assert_eq!(
            met(run(&[(98, Fate::InBudget, Some(1.0)), (2, Fate::Late, Some(3.0))])),
            [true; 3]
        );
    }
}
