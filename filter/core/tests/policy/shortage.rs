//! A pool that is short of room gets its replicas back soon, and wastes little on its fallback.

use serde_json::Value;
use tokenclock_core::names::Cause;

use crate::affinity::{system, turn};
use crate::pools::{
    HOSTS, all_play, distinct, most_at_once, refuses, saying, states, steered, tried, warm,
};
use crate::prelude::{test, *};

/// Each replica serves two calls a second.
fn one_slot_each(mut config: Value) -> Sim {
    config["backends"]["a"]["max_concurrent_per_replica"] = json!(1);
    config["deadlines"]["total"] = json!("1m");
    config["deadlines"]["queue"] = json!("1m");
    let mut sim = warm(steered(config));
    distinct(&mut sim, 20, 1000);
    sim
}

fn alone() -> Value {
    json!({ "routing": { "fallback": [], "probe_interval": "1h" } })
}

fn throttles() -> Script {
    Script::error(429, &[("retry-after", "1")], "slow down")
}

fn visits_to(host: &str, calls: &[Story]) -> Vec<f64> {
    let visits = calls.iter().flat_map(|call| &call.visits).filter(|visit| visit.0 == host);
    let mut times: Vec<_> = visits.map(|visit| visit.1).collect();
    times.sort_by(f64::total_cmp);
    times
}

fn pauses(times: &[f64]) -> Vec<f64> {
    times.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[test]
fn a_dead_replica_gets_a_trial_twice_a_second_while_calls_wait_and_none_while_they_do_not() {
    let mut sim = one_slot_each(alone());
    distinct(sim.play("a2", [refuses()]), 30, 600);
    assert_eq!(states(&mut sim)[1], "a2 loaded");
    assert_eq!(tried("a2", distinct(&mut sim, 15, 600)), 0);

    let calls = distinct(&mut sim, 30, 0);
    assert!(calls.iter().all(|call| call.result().0 == "ok"));
    let pauses = pauses(&visits_to("a2", calls));
    assert!(
        pauses.len() >= 5 && pauses.iter().all(|ms| (500.0..=550.0).contains(ms)),
        "{pauses:?}"
    );
}

#[test]
fn a_replica_that_has_restarted_is_healthy_with_its_first_answer_but_one_that_only_failed_is_not() {
    for (trouble, state) in [(refuses(), "a2 healthy"), (Script::fails(), "a2 loaded")] {
        let mut sim = one_slot_each(alone());
        distinct(sim.play("a2", [trouble]), 30, 600);
        assert_eq!(tried("a2", distinct(sim.play("a2", [Script::healthy()]), 4, 0)), 1);
        sim.run(1000);
        assert_eq!(states(&mut sim)[1], state);
    }
}

#[test]
fn a_call_that_cannot_be_retried_is_no_trial() {
    let mut config = alone();
    config["retry"]["max_attempts"] = json!(1);
    let mut sim = one_slot_each(config);
    distinct(sim.play("a2", [refuses()]), 30, 600);
    assert_eq!(tried("a2", distinct(&mut sim, 30, 0)), 0);
}

#[test]
fn a_trial_of_a_silent_replica_gives_way_once_it_is_overdue() {
    let mut config = alone();
    config["deadlines"]["first_token"] = json!("5s");
    let mut sim = one_slot_each(config);
    distinct(sim.play("a2", [Script::opens()]), 60, 600);
    assert_eq!(states(&mut sim)[1], "a2 loaded");
    let calls = distinct(&mut sim, 30, 0);
    assert!(calls.iter().all(|call| call.result().0 == "ok"));
    assert_eq!(most_at_once("a2", calls), 1);
    let trials = calls.iter().flat_map(|call| &call.visits).filter(|visit| visit.0 == "a2");
    let waits: Vec<_> = trials.map(|(_, from, until)| until - from).collect();
    assert!(waits.len() >= 3 && waits.iter().all(|ms| *ms < 1000.0), "{waits:?}");
}

#[test]
fn calls_that_lose_one_replica_after_another_take_no_retry_budget() {
    let retry = json!({ "budget_ratio": 0, "max_attempts": 5 });
    let routing = json!({ "fallback": [], "signals": [] });
    for trouble in [refuses(), Script::silent().then(Step::Reset(Cause::Connection))] {
        let mut sim = warm(steered(json!({ "retry": retry, "routing": routing })));
        HOSTS[..3].iter().for_each(|host| _ = sim.play(host, [trouble.clone()]));
        assert!(distinct(&mut sim, 100, 10).iter().all(|call| call.result().0 == "ok"));
    }
}

#[test]
fn a_call_that_the_fallback_throttles_goes_back_to_the_pool() {
    let mut sim = one_slot_each(json!({ "retry": { "max_attempts": 3 } }));
    all_play(&mut sim, &Script::healthy());
    let home = sim.call(saying("hello")).route()[0].to_owned();
    sim.play(&home, [Script::fails(), Script::healthy()]).play("b", [throttles()]);
    let call = sim.send(0, saying("hello"));
    // These fill the siblings, and wait for the slot that it frees.
    (0..4).for_each(|other| _ = sim.send(0, saying(&format!("other {other}"))));
    sim.settle();
    assert!(sim.calls[call..].iter().all(|call| call.result().0 == "ok"));
    assert!(
        sim.calls[call..].iter().all(|call| visits_to("b", std::slice::from_ref(call)).len() <= 1)
    );
    assert!(tried("b", &sim.calls[call..]) >= 1);
}

#[test]
fn after_its_pause_a_throttled_fallback_takes_the_waiting_calls_one_by_one() {
    let mut sim = one_slot_each(json!({}));
    let scripts = [throttles(), throttles(), throttles(), Script::healthy()];
    let times = visits_to("b", distinct(sim.play("b", scripts), 80, 0));
    let pauses: Vec<_> = pauses(&times).iter().map(|ms| (ms / 50.0).floor() * 50.0).collect();
    // Three in a row are no outage, since it has said when to come back.
    assert_eq!(pauses[..7], [1050.0, 1050.0, 1050.0, 1000.0, 800.0, 650.0, 550.0]);
}

#[test]
fn a_conversation_stays_on_the_replica_that_a_retry_took_it_to() {
    let mut sim = warm(steered(json!({})));
    let home = sim.call(turn(&system(0), 0, 0)).route()[0].to_owned();
    sim.play(&home, [Script::fails(), Script::healthy()]);
    let moved = sim.call(turn(&system(0), 0, 1)).route()[1].to_owned();
    assert_eq!(sim.call(turn(&system(0), 0, 2)).route(), [moved]);
}

#[test]
fn a_waiter_whose_cache_has_the_free_slot_passes_those_up_to_two_seconds_before_it() {
    for (later_ms, passes) in [(1900, true), (2100, false)] {
        let mut sim =
            one_slot_each(json!({ "routing": { "fallback": [] }, "deadlines": { "stall": "1m" } }));
        let home = sim.call(turn(&system(0), 0, 0)).route()[0].to_owned();
        for host in HOSTS {
            let busy_ms = if host == home { 3000 } else { 9000 };
            let long = Script::opens().wait(100).token().wait(busy_ms).finish();
            sim.play(host, [long, Script::healthy()]);
        }
        let others: Vec<_> = (0..5).map(|it| sim.send(0, saying(&format!("other {it}")))).collect();
        sim.run(later_ms);
        let cached = sim.send(0, turn(&system(0), 0, 1));
        sim.settle();
        let start = |call: usize| sim.calls[call].visits[0].1;
        assert_eq!(start(cached) < start(others[4]), passes, "{later_ms} ms later");
    }
}

#[test]
fn the_more_calls_the_fallback_has_the_longer_the_next_waits_for_the_pool() {
    let long = Script::opens().wait(100).token().wait(20_000).finish();
    let spills = |admission: Value| {
        let mut sim =
            one_slot_each(json!({ "deadlines": { "stall": "1m" }, "admission": admission }));
        HOSTS.iter().chain(&["b"]).for_each(|host| _ = sim.play(host, [long.clone()]));
        let start = sim.ms();
        let calls = distinct(&mut sim, 14, 0);
        assert!(calls.iter().all(|call| call.result().0 == "ok"));
        visits_to("b", calls).iter().map(|ms| ms - start).collect::<Vec<_>>()
    };
    // 3 s, times the square of an eighth for each call there. Waiters look every 50 ms.
    let waits = spills(json!({}));
    for (spilled, waited) in waits.iter().enumerate() {
        let least = 3000.0 * (spilled.min(8) as f64 / 8.0).powi(2);
        assert!((least..=least + 100.0).contains(waited), "{waits:?}");
    }
    assert_eq!(waits.len(), 10);
    // That wait takes no more than half of the queue, and costs no call if the queue is full.
    for admission in [json!({ "max_queued": 2 }), json!({ "max_queued_size": "1B" })] {
        assert_eq!(spills(admission)[..9], [0.0; 9]);
    }
}
