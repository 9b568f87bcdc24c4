//! How the first contender stands against the targets. The best peer is chosen anew for each.

use comfy_table::Table;

use super::contenders::Settings;
use super::score::{Entry, Run};
use super::sdk::Fate;
use crate::lab::bench::figures::{table, verdict};

pub struct Target {
    pub name: &'static str,
    pub figure: f64,
    pub limit: f64,
    pub is_met: bool,
}

fn at_most(name: &'static str, figure: f64, limit: f64) -> Target {
    Target { name, figure, limit, is_met: figure <= limit }
}

fn p99(run: &Run) -> f64 {
    run.first_token(0.99)
}

/// Those that need no other run.
pub fn alone(ours: &Run) -> [Target; 3] {
    let early = ours.before_burst();
    let per_thousand = 1000.0 * early.per_call(early.failed_or_late());
    [
        at_most("Failed or late in 1,000, before the burst", per_thousand, 1.0),
        at_most("Attempts per call", ours.attempts_per_call(), 1.12),
        at_most("Hangs and silent cuts", ours.count(Fate::Hung) + ours.count(Fate::Truncated), 0.0),
    ]
}

pub fn against_calm(ours: &Run, calm: &Run) -> [Target; 2] {
    let sent = calm.percent_to_fallback();
    [
        at_most("First token at p99: twice that when calm (s)", p99(ours), 2.0 * p99(calm)),
        Target {
            name: "Sent to the fallback when calm (%)",
            figure: sent,
            limit: 1.0,
            is_met: sent < 1.0,
        },
    ]
}

/// `router` is the cache-aware one among the peers.
fn against_peers(ours: &Run, peers: &[Run], router: Option<&Run>) -> Vec<Target> {
    let best =
        |by: fn(&Run) -> f64| peers.iter().min_by(|one, other| by(one).total_cmp(&by(other)));
    let Some((surest, quickest)) = best(Run::failed_or_late).zip(best(p99)) else {
        return Vec::new();
    };
    let (bad, sent) = (Run::failed_or_late, Run::percent_to_fallback);
    let mut targets = vec![
        at_most("Failed or late: a fifth of the best peer's", bad(ours), bad(surest) / 5.0),
        at_most("First token at p99: half the best peer's (s)", p99(ours), p99(quickest) / 2.0),
        at_most(
            "Sent to the fallback: no more than by the surest peer (%)",
            sent(ours),
            sent(surest),
        ),
    ];
    targets.extend(router.map(|router| {
        let (figure, limit) = (ours.percent_cached(), 0.95 * router.percent_cached());
        let name = "Cached: at least 95% of the cache-aware router's (%)";
        Target { name, figure, limit, is_met: figure >= limit }
    }));
    targets
}

/// `calm` is the same contender with no trouble.
pub fn judge(ours: &Entry, calm: Option<&Entry>, all: &[Entry]) -> Table {
    let peers = || all.iter().filter(|entry| entry.contender.peer);
    let router = peers().find(|entry| matches!(entry.contender.proxy, Settings::Smg { .. }));
    let (total, totals) = (ours.total(), peers().map(Entry::total).collect::<Vec<_>>());
    let mut targets = against_peers(&total, &totals, router.map(Entry::total).as_ref());
    targets.extend(alone(&total));
    targets.extend(calm.into_iter().flat_map(|calm| against_calm(&total, &calm.total())));
    let mut table = table(["Target", &ours.contender.name, "Limit", "Verdict"]);
    let rounded = |value: f64| ((value * 1000.0).round() / 1000.0).to_string();
    for Target { name, figure, limit, is_met } in targets {
        table.add_row([name, &rounded(figure), &rounded(limit), verdict(is_met)]);
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lab::bench::tail::sdk::Seen;

    fn run(groups: &[(usize, Fate, Option<f64>)], to_fallback: u64) -> Run {
        let calls = groups.iter().flat_map(|&(count, fate, first_token_s)| {
            vec![Seen { at_s: 0.0, fate, first_token_s, longest_gap_s: None }; count]
        });
        Run { calls: calls.collect(), to_fallback, ..Run::default() }
    }

    #[test]
    fn neither_failing_fast_nor_leaving_for_the_fallback_meets_the_targets() {
        let peers = [
            run(&[(100, Fate::Hung, None)], 90),
            run(&[(90, Fate::InBudget, Some(1.0)), (10, Fate::Late, Some(9.0))], 10),
        ];
        let met = |ours| {
            against_peers(&ours, &peers, None).iter().map(|it| it.is_met).collect::<Vec<_>>()
        };
        let fails_fast = [(95, Fate::InBudget, Some(0.1)), (5, Fate::Failed, None)];
        let answers = [(98, Fate::InBudget, Some(1.0)), (2, Fate::Late, Some(3.0))];
        assert_eq!(met(run(&fails_fast, 0)), [false, false, true]);
        assert_eq!(met(run(&answers, 11)), [true, true, false]);
        assert_eq!(met(run(&answers, 10)), [true; 3]);
    }
}
