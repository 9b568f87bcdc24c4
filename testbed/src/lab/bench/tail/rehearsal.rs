//! The workload on a simulated clock, over many seeds.

use std::time::Duration;

use serde_json::Value;
use tokenclock_core::sim::{Ask, Setup, Sim};

use super::score::Run;
use super::sdk::{Fate, Seen};
use super::workload::{self, Arrival, Trouble};
use crate::lab::bench::rehearsal::{Gpus, Work};
use crate::lab::mock::gpu::{Competitors, Prompt};

/// Clients do not retry here, and gaps are not recorded.
fn run(config: &Value, seed: u64, troubled: bool) -> Run {
    let profiles = [("a", workload::preferred_gpu(seed)), ("b", workload::fallback_gpu(seed))];
    let mut sim = Sim::with_servers(Setup::TwoHops, Gpus::new(profiles, seed));
    sim.start_worker(config, seed);
    let (arrivals, mut trouble) = (workload::arrivals(seed), None);
    for second in 1..=workload::LENGTH.as_secs() + 1 {
        let end = Duration::from_secs(second);
        while let Some(next) = arrivals.get(sim.calls.len()).filter(|it| it.at < end) {
            let body = next.call.payload();
            sim.run_until(next.at);
            sim.servers.expect(Prompt::unique(body.len() as u32 / 4), next.output_tokens as u32);
            sim.send(0, Ask::posting(serde_json::from_slice(&body).unwrap()));
        }
        sim.run_until(end);
        if troubled {
            follow_troubles(&mut sim.servers, second, &mut trouble);
        }
    }
    sim.settle();
    let Gpus { engines, work, .. } = &sim.servers;
    Run {
        calls: arrivals.iter().zip(work).map(seen).collect(),
        attempts: ["a", "b"].map(|gpu| engines[gpu].stats().requests),
        wasted_ms: engines.values().map(|engine| engine.stats().wasted_ms).sum(),
        cpu_s: 0.0,
    }
}

fn seen((arrival, work): (&Arrival, &Work)) -> Seen {
    Seen {
        at_s: arrival.at.as_secs_f64(),
        fate: match work.finished {
            Some(end) if end - arrival.at <= arrival.budget => Fate::InBudget,
            Some(_) => Fate::Late,
            None => Fate::Failed,
        },
        first_token_s: work.first_token.map(|first| (first - arrival.at).as_secs_f64()),
        longest_gap_s: None,
    }
}

fn follow_troubles(gpus: &mut Gpus, second: u64, before: &mut Option<Trouble>) {
    let current = workload::TROUBLES.into_iter().find(|(_, when)| when.contains(&second));
    let stalls = current.as_ref().filter(|(trouble, _)| *trouble == Trouble::Stalls);
    gpus.stalls = stalls.map(|(_, when)| {
        ("a".into(), workload::STALLS_AFTER[usize::from(2 * second >= when.start + when.end)])
    });
    let trouble = current.map(|(trouble, _)| trouble);
    if std::mem::replace(before, trouble) == trouble {
        return;
    }
    gpus.engine("a").set_competitors(trouble.map_or(Competitors::NONE, Trouble::competitors));
    gpus.down.clear();
    if trouble == Some(Trouble::Restart) {
        gpus.restart("a");
        gpus.down.insert("a".into());
    }
    gpus.advance();
}

/// A shipped contender over twenty seeds that the published runs do not use.
fn rehearse(name: &str, troubled: bool) -> Run {
    let contenders = super::contenders::load(None).unwrap();
    let config = contenders.iter().find(|it| it.name == name).unwrap().filter_config().unwrap();
    let mut total = Run::default();
    (101..121).for_each(|seed| total.add(run(config, seed, troubled)));
    total
}

#[test]
fn with_no_fault_the_default_limits_cut_nothing_and_reroute_under_1_percent() {
    let run = rehearse("everyday", false);
    assert_eq!(run.failed_or_late(), 0.0);
    assert!(run.percent_on_fallback() < 1.0, "{}", run.percent_on_fallback());
}

#[test]
fn early_failover_keeps_the_tail_far_below_the_first_token_deadline() {
    let run = rehearse("everyday, early failover", true);
    assert!(run.first_token(0.99) < 1.0, "{}", run.first_token(0.99));
    assert!(run.attempts_per_call() <= 1.2, "{}", run.attempts_per_call());
}
