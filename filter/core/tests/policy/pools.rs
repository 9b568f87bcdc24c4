//! Backend `a` is a pool of `a1` to `a4`, and `b` is the fallback.

use serde_json::Value;
use tokenclock_core::names::Cause;
use tokenclock_core::sim::Cluster;
use tokenclock_core::telemetry::status::ReplicaStatus;

use crate::prelude::{test, *};

pub const HOSTS: [&str; 4] = ["a1", "a2", "a3", "a4"];

/// Steered, and with the default verdicts.
pub fn steered(mut config: Value) -> Value {
    config["routing"]["steer_replicas"] = json!(true);
    config["routing"]["max_observed_cv"] = Value::Null;
    config
}

pub fn pool(config: Value) -> Sim {
    let mut sim = Sim::new(config);
    sim.clusters.insert("a".into(), Cluster::of(HOSTS));
    sim
}

/// A pool whose replicas and baselines are known.
pub fn warm(config: Value) -> Sim {
    let mut sim = pool(config);
    distinct(&mut sim, 40, 100);
    sim
}

pub fn saying(text: &str) -> Ask {
    Ask::chat().with("messages", json!([{ "role": "user", "content": text }]))
}

/// Calls with nothing in common, on the workers in turn.
pub fn distinct(sim: &mut Sim, count: usize, every_ms: u64) -> &[Story] {
    let first = sim.calls.len();
    for index in first..first + count {
        sim.send(index % sim.workers(), saying(&format!("question {index}")));
        sim.run(every_ms);
    }
    sim.settle();
    &sim.calls[first..]
}

pub fn tried(host: &str, calls: &[Story]) -> usize {
    calls.iter().filter(|call| call.route().contains(&host)).count()
}

fn replicas(sim: &mut Sim) -> Vec<ReplicaStatus> {
    sim.status().backends.remove(0).replicas
}

pub fn states(sim: &mut Sim) -> Vec<String> {
    replicas(sim).into_iter().map(|it| format!("{} {}", it.address, it.health.state)).collect()
}

pub fn refuses() -> Script {
    Script::silent().then(Step::Reset(Cause::Refused))
}

fn troubles() -> [(&'static str, Script); 6] {
    [
        ("killed", refuses()),
        ("silent", Script::opens()),
        ("500", Script::fails()),
        ("jittery", Script::opens().wait(100).token().gaps(20, &[5, 5, 5, 65]).finish()),
        ("more uneven than its siblings", Script::jittery()),
        ("slow", Script::answers(100, 80)),
    ]
}

fn assert_served_in_the_pool(calls: &[Story], case: &str) {
    assert!(calls.iter().all(|call| call.result().0 == "ok"), "{case}");
    assert_eq!(tried("b", calls), 0, "{case}");
}

pub fn all_play(sim: &mut Sim, script: &Script) {
    HOSTS.iter().for_each(|host| _ = sim.play(host, [script.clone()]));
}

#[test]
fn one_bad_replica_of_four_costs_no_call_and_is_tried_by_at_most_a_tenth() {
    for (name, script) in troubles() {
        for (is_warm, workers, every_ms) in
            [(true, 1, 700), (true, 3, 50), (false, 1, 700), (false, 2, 50)]
        {
            let case = format!("{name}, warm {is_warm}, {workers} workers, every {every_ms} ms");
            let mut sim = if is_warm { warm(steered(json!({}))) } else { pool(steered(json!({}))) };
            (1..workers).for_each(|_| sim.add_worker(steered(json!({}))));
            let calls = distinct(sim.play("a2", [script.clone()]), 150, every_ms);
            assert_served_in_the_pool(calls, &case);
            assert!(tried("a2", calls) <= 15, "{case}: {}", tried("a2", calls));
            assert_eq!(
                states(&mut sim),
                ["a1 healthy", "a2 loaded", "a3 healthy", "a4 healthy"],
                "{case}"
            );
            assert_eq!(sim.health("a").state, "healthy", "{case}");
        }
    }
}

#[test]
fn so_it_is_when_all_calls_are_the_same_and_their_home_is_the_bad_one() {
    for (name, script) in troubles() {
        let mut sim = warm(steered(json!({})));
        let home = sim.call(saying("hello")).route()[0].to_owned();
        let calls = sim.play(&home, [script]).traffic(&saying("hello"), 150, 600);
        assert_served_in_the_pool(calls, name);
        assert!(tried(&home, calls) <= 15, "{name}: {}", tried(&home, calls));
    }
}

#[test]
fn a_sibling_answers_where_there_is_no_fallback_and_the_timeline_says_so() {
    let mut sim = warm(steered(json!({ "routing": { "fallback": [] } })));
    let home = sim.call(saying("hello")).route()[0].to_owned();
    let call = sim.play(&home, [Script::opens()]).call(saying("hello"));
    let [first, second] = &call.timelines[..] else { panic!("{call:?}") };
    assert_eq!(
        (first.replica.as_ref(), first.replica_choice.as_deref()),
        (Some(&home), Some("prefix"))
    );
    assert_eq!((first.retry.as_deref(), first.retry_to.as_deref()), (Some("sibling"), Some("a")));
    assert_ne!(second.replica, first.replica);
    assert_eq!(call.result(), ("ok", 1500.0));
}

#[test]
fn siblings_take_no_retry_budget() {
    let mut sim =
        warm(steered(json!({ "retry": { "budget_ratio": 0 }, "routing": { "signals": [] } })));
    assert_served_in_the_pool(distinct(sim.play("a1", [Script::fails()]), 200, 10), "");
}

#[test]
fn when_the_whole_pool_dies_the_last_attempt_is_kept_for_the_fallback() {
    for is_steered in [true, false] {
        let mut sim = warm(if is_steered { steered(json!({})) } else { json!({}) });
        all_play(&mut sim, &refuses());
        let calls = distinct(&mut sim, 40, 100);
        assert!(calls.iter().all(|call| call.result().0 == "ok"), "{is_steered}");
        assert!(calls[10..].iter().all(|call| call.route() == ["b"]), "{is_steered}");
        assert_eq!(sim.health("a").signal.as_deref(), Some("failures"));

        all_play(&mut sim, &Script::healthy());
        distinct(&mut sim, 600, 100);
        assert_eq!(states(&mut sim), HOSTS.map(|host| format!("{host} healthy")), "{is_steered}");
    }
}

#[test]
fn the_fallback_serves_every_call_that_a_dying_pool_had() {
    let mut sim = warm(steered(json!({})));
    all_play(&mut sim, &Script::opens().wait(200).then(Step::End));
    assert!(distinct(&mut sim, 100, 0).iter().all(|call| call.result().0 == "ok"));
}

#[test]
fn without_steering_the_right_host_is_blamed_and_the_cluster_is_tried_again() {
    for declared in [false, true] {
        for (name, script) in &troubles()[..3] {
            let mut sim = pool(json!({ "routing": { "steer_replicas": declared } }));
            sim.clusters.get_mut("a").unwrap().ignores_steering = true;
            let calls = distinct(sim.play("a2", [script.clone()]), 150, 1600);
            assert_served_in_the_pool(calls, name);
            let loaded = states(&mut sim).into_iter().filter(|state| !state.ends_with("healthy"));
            assert!(loaded.into_iter().all(|state| state == "a2 loaded"), "{name} {declared}");
            assert_eq!(sim.health("a").state, "healthy", "{name} {declared}");
        }
    }
}

#[test]
fn traffic_leaves_a_bad_replica_in_every_setup() {
    for setup in Setup::ALL {
        let mut sim = Sim::in_setup(setup, steered(json!({})));
        sim.clusters.insert("a".into(), Cluster::of(HOSTS));
        let calls = distinct(sim.play("a3", [Script::fails()]), 150, 100);
        assert!(
            tried("a3", calls) <= 6 && tried("b", calls) == 0,
            "{setup:?}: {}",
            tried("a3", calls)
        );
    }
}

#[test]
fn an_observed_call_names_no_replica_but_its_host_is_judged() {
    let mut sim = pool(steered(json!({ "mode": "observe" })));
    let calls = distinct(sim.play("a2", [Script::fails()]), 40, 100);
    assert!(calls.iter().all(|call| call.forwarded.is_empty()));
    assert_eq!(tried("a2", calls), 10);
    assert_eq!(states(&mut sim)[1], "a2 loaded");
}

#[test]
fn a_replica_that_recovers_gets_its_share_back() {
    let mut sim = warm(steered(json!({})));
    distinct(sim.play("a2", [Script::fails()]), 50, 100);
    distinct(sim.play("a2", [Script::healthy()]), 450, 100);
    assert!(tried("a2", distinct(&mut sim, 200, 100)) >= 35);
}

#[test]
fn a_new_replica_is_judged_by_the_pools_baselines() {
    let mut sim = warm(steered(json!({})));
    sim.clusters.get_mut("a").unwrap().hosts.push("a5".into());
    let calls = distinct(sim.play("a5", [Script::answers(700, 20)]), 100, 400);
    assert!((3..=8).contains(&tried("a5", calls)), "{}", tried("a5", calls));
    let reason = replicas(&mut sim).remove(4).reason.unwrap();
    assert!(reason.starts_with("first_token at 6.8"), "{reason}");
}

#[test]
fn a_pool_that_stays_slower_as_a_whole_is_relearned() {
    let mut sim = warm(steered(json!({})));
    all_play(&mut sim, &Script::answers(100, 70));
    assert!(tried("b", distinct(&mut sim, 100, 1000)) > 50);
    distinct(&mut sim, 600, 1000);
    assert_eq!(tried("b", distinct(&mut sim, 50, 1000)), 0);
}

#[test]
fn a_loading_replica_is_passed_over_and_a_loading_pool_is_waited_for() {
    let mut sim = warm(steered(json!({ "routing": { "fallback": [] } })));
    let calls = distinct(sim.play("a1", [Script::loading()]), 100, 100);
    assert_served_in_the_pool(calls, "one loads");
    assert!(tried("a1", calls) <= 4, "{}", tried("a1", calls));
    assert_eq!(states(&mut sim)[0], "a1 loading");

    all_play(&mut sim, &Script::loading());
    let first = sim.calls.len();
    (0..10).for_each(|index| _ = sim.send(0, saying(&index.to_string())));
    sim.run(3000);
    assert_eq!(sim.health("a").state, "loading");
    sim.play("a3", [Script::healthy()]).settle();
    assert_served_in_the_pool(&sim.calls[first..], "all load");
}

#[test]
fn a_replicas_retry_after_pauses_it_alone() {
    let mut sim = warm(steered(json!({})));
    sim.play("a1", [Script::error(429, &[("retry-after", "30")], "")]);
    let calls = distinct(&mut sim, 100, 100);
    assert_served_in_the_pool(calls, "");
    assert_eq!(tried("a1", calls), 1);
}

pub fn most_at_once(host: &str, calls: &[Story]) -> usize {
    let visits = || calls.iter().flat_map(|call| &call.visits).filter(|visit| visit.0 == host);
    visits()
        .map(|one| visits().filter(|it| it.1 <= one.1 && one.1 < it.2).count())
        .max()
        .unwrap_or(0)
}

#[test]
fn slots_follow_the_pools_size_from_the_first_burst_and_hold_on_each_replica() {
    let config = steered(json!({ "backends": { "a": { "max_concurrent_per_replica": 2 } } }));
    let mut sim = pool(config.clone());
    assert_eq!(tried("b", distinct(&mut sim, 8, 0)), 0);
    sim.add_worker(config);
    let calls = sim.traffic(&saying("the same"), 10, 0);
    assert_eq!((HOSTS.map(|host| most_at_once(host, calls)), tried("b", calls)), ([2; 4], 2));

    distinct(sim.play("a1", [Script::fails()]), 40, 100);
    assert_eq!(tried("b", distinct(&mut sim, 10, 0)), 4);
    sim.clusters.get_mut("a").unwrap().hosts.extend(["a5".into(), "a6".into()]);
    distinct(&mut sim, 12, 100);
    assert_eq!(tried("b", distinct(&mut sim, 10, 0)), 0);
}

#[test]
fn waiters_get_the_slots_of_any_replica_and_a_slow_one_takes_the_overflow() {
    let config = json!({ "backends": { "a": { "max_concurrent_per_replica": 1 } }, "routing": { "fallback": [] } });
    let mut sim = warm(steered(config));
    let calls = distinct(&mut sim, 30, 0);
    assert_served_in_the_pool(calls, "");
    assert_eq!(HOSTS.map(|host| most_at_once(host, calls)), [1; 4]);

    distinct(sim.play("a1", [Script::answers(100, 80)]), 20, 2000);
    assert_eq!(states(&mut sim)[0], "a1 loaded");
    assert_eq!(tried("a1", distinct(&mut sim, 4, 0)), 1);
}

#[test]
fn in_a_rolling_restart_no_call_fails_and_each_new_replica_takes_its_share() {
    let mut sim = warm(steered(json!({})));
    sim.add_worker(steered(json!({})));
    for (old, new) in HOSTS.into_iter().zip(["n1", "n2", "n3", "n4"]) {
        sim.play(new, [Script::loading()]).clusters.get_mut("a").unwrap().hosts.push(new.into());
        distinct(&mut sim, 20, 50);
        let cluster = sim.play(new, [Script::healthy()]).clusters.get_mut("a").unwrap();
        cluster.hosts.retain(|host| host != old);
        cluster.draining = vec![old.into()];
        distinct(&mut sim, 100, 50);
        sim.clusters.get_mut("a").unwrap().draining.clear();
    }
    assert_served_in_the_pool(&sim.calls, "");
    let calls = distinct(&mut sim, 400, 50);
    let shares = ["n1", "n2", "n3", "n4"].map(|host| tried(host, calls));
    assert!(shares.iter().all(|share| (70..=130).contains(share)), "{shares:?}");
    assert_eq!(states(&mut sim), ["n1 healthy", "n2 healthy", "n3 healthy", "n4 healthy"]);
}

#[test]
fn a_draining_host_leaves_few_calls_unsteered_and_one_that_turns_ready_is_found() {
    let mut sim = warm(steered(json!({})));
    sim.clusters.get_mut("a").unwrap().draining.push("a5".into());
    let is_unsteered = |call: &&Story| call.last().replica_choice.as_deref() == Some("discovery");
    assert!(distinct(&mut sim, 200, 50).iter().filter(is_unsteered).count() <= 10 + 200 / 8);

    sim.clusters.insert("a".into(), Cluster::of(["a1", "a2", "a3", "a4", "a5"]));
    distinct(&mut sim, 40, 50);
    assert_eq!(distinct(&mut sim, 50, 50).iter().filter(is_unsteered).count(), 0);
    assert_eq!(replicas(&mut sim).len(), 5);
}

#[test]
fn a_thousand_addresses_come_and_go_in_level_memory_with_no_slot_lost() {
    for is_steered in [true, false] {
        let config = json!({ "backends": { "a": { "max_concurrent_per_replica": 4 } } });
        let mut sim = pool(if is_steered { steered(config) } else { config });
        let mut sizes = Vec::new();
        for address in 0..1000 {
            sim.clusters
                .insert("a".into(), Cluster::of((address..address + 4).map(|it| format!("h{it}"))));
            for call in 0..3 {
                sim.send(0, saying(&format!("{address} {call}")));
                sim.run(100);
            }
            sizes.extend([299, 999].contains(&address).then(|| sim.memory.size()));
        }
        sim.settle();
        assert_served_in_the_pool(&sim.calls, "");
        let [(keys, bytes, metrics), (last_keys, last_bytes, last_metrics)] = sizes[..] else {
            panic!()
        };
        assert_eq!((keys, metrics), (last_keys, last_metrics));
        assert!(last_bytes < bytes + bytes / 10, "{bytes} {last_bytes}");
        let status = sim.status().backends.remove(0);
        assert!(status.in_flight == 0 && status.replicas.iter().all(|it| it.in_flight == 0));
        assert!(status.replicas.len() <= 8);
    }
}

#[test]
fn a_reload_keeps_the_replicas_and_their_health() {
    let mut sim = warm(steered(json!({})));
    distinct(sim.play("a2", [Script::fails()]), 40, 100);
    sim.add_worker(steered(json!({ "routing": { "probe_interval": "1h" } })));
    for index in 0..30 {
        let call = sim.call(saying(&format!("after {index}")));
        assert!(call.route() != ["a2"] && call.last().replica_choice.as_deref() == Some("prefix"));
    }
}

#[test]
fn beside_an_endpoint_picker_only_retries_are_steered() {
    let mut sim = warm(steered(json!({})));
    sim.clusters.get_mut("a").unwrap().picked = Some("a1".into());
    sim.call(saying("the first shows the picker"));
    sim.call(saying("at the latest the second"));
    let call = sim.play("a1", [Script::opens()]).call(saying("hello"));
    assert_eq!(
        (call.route()[0], call.timelines[0].replica_choice.as_deref()),
        ("a1", Some("picker"))
    );
    assert_eq!((call.verdicts(), call.result().0), (vec!["sibling"], "ok"));
}

#[test]
fn beside_a_picker_the_fallback_serves_while_no_sibling_is_known() {
    let mut sim = pool(steered(json!({})));
    sim.clusters.get_mut("a").unwrap().picked = Some("a1".into());
    let calls = distinct(sim.play("a1", [Script::fails()]), 10, 600);
    assert!(calls.iter().all(|call| call.route() == ["a1", "b"]));
}

#[test]
fn a_pool_with_no_host_fails_over_and_blames_no_replica() {
    let mut sim = warm(steered(json!({})));
    sim.clusters.insert("a".into(), Cluster::default());
    let calls = distinct(&mut sim, 10, 100);
    assert!(calls.iter().all(|call| call.result().0 == "ok"));
    assert_eq!(calls[9].route(), ["b"]);
    assert_eq!(states(&mut sim), HOSTS.map(|host| format!("{host} healthy")));

    sim.clusters.insert("a".into(), Cluster::of(["n1", "n2"]));
    distinct(&mut sim, 500, 100);
    assert_eq!(tried("b", distinct(&mut sim, 20, 100)), 0);
}

#[test]
fn gauges_count_replicas_by_state_and_no_metric_has_an_address() {
    let mut sim = warm(steered(json!({})));
    distinct(sim.play("a2", [Script::fails()]), 40, 100);
    let count = |state| sim.memory.metric(&["tokenclock_replicas", state]);
    assert_eq!((count("healthy"), count("loaded")), (3, 1));
    assert!(sim.memory.all_metrics().keys().all(|name| !name.contains("a2")));
}
