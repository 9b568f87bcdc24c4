//! What must hold for any traffic, faults and configuration. Each seed is one such world.

use fastrand::Rng;
use tokenclock_core::relay::End;
use tokenclock_core::sim::Cluster;

use crate::prelude::{test, *};
use crate::worlds::{any_script, relayed};

const SEEDS: u64 = 200;
/// In every other world, `a` is a pool of these. Half of those are steered.
const REPLICAS: [&str; 3] = ["a1", "a2", "a3"];
const BACKENDS: [&str; 3] = ["a", "b", "c"];

struct World {
    seed: u64,
    sim: Sim,
    slots: [usize; 3],
    per_tenant: usize,
    max_attempts: usize,
    total_ms: f64,
}

fn any_ask(random: &mut Rng) -> Ask {
    let ask = Ask::chat().with("stream", json!(random.u8(..8) > 0));
    let ask = ask.header("x-tenant", &random.u8(..3).to_string());
    let ask = ask.header("x-tokenclock-class", if random.bool() { "batch" } else { "interactive" });
    if random.u8(..5) == 0 { ask.leaving_after(random.u64(1..3000)) } else { ask }
}

fn world(seed: u64, setup: Setup) -> World {
    let random = &mut Rng::with_seed(seed);
    let slots = [(); 3].map(|()| random.usize(1..5));
    let (per_tenant, max_attempts, total) =
        (random.usize(1..6), random.usize(2..5), random.u32(1..8));
    let config = json!({
        "backends": {
            "a": { "max_concurrent": slots[0], "refused_means_loading": random.bool() },
            "b": { "max_concurrent": slots[1], "model": "other" },
            "c": { "max_concurrent": slots[2] },
        },
        "routing": { "fallback": BACKENDS[1..random.usize(1..4)], "probe_interval": "1s", "steer_replicas": seed % 4 == 1 },
        "deadlines": { "total": format!("{total}s"), "queue": "2s", "model_load": "3s", "hold": "1500ms" },
        "retry": { "max_attempts": max_attempts, "same_backend_first": random.bool(), "early_failover": random.bool() },
        "admission": { "max_queued": random.u32(..12), "tenant_header": "x-tenant", "max_per_tenant": per_tenant },
    });
    let config = if setup == Setup::Relay { relayed(random, config) } else { config };
    let mut sim = Sim::in_setup(setup, config.clone());
    sim.memory.contention.set(random.u32(3..9));
    let workers = random.usize(1..5);
    (1..workers).for_each(|_| sim.add_worker(config.clone()));
    if seed % 2 == 1 {
        sim.clusters.insert("a".into(), Cluster::of(REPLICAS));
    }
    for backend in BACKENDS.into_iter().chain(REPLICAS) {
        sim.play(backend, (0..80).map(|_| any_script(random)));
    }
    for _ in 0..50 {
        sim.send(random.usize(..workers), any_ask(random));
        sim.run(random.u64(..300));
    }
    sim.settle();
    World { seed, sim, slots, per_tenant, max_attempts, total_ms: f64::from(total) * 1e3 }
}

/// The most of these visits that ran at once.
fn peak<'a>(visits: impl Iterator<Item = &'a (String, f64, f64)> + Clone) -> usize {
    let running_at = |at: f64| visits.clone().filter(|it| it.1 <= at && at < it.2).count();
    visits.clone().map(|visit| running_at(visit.1)).max().unwrap_or(0)
}

fn check_call(world: &World, call: &Story) {
    let context = format_args!("seed {}: {call:?}", world.seed);
    assert!(peak(call.visits.iter()) <= 1, "two attempts at once, {context}");
    let committed = call.committed.as_ref().map_or(f64::INFINITY, |(at, _)| *at);
    assert!(call.visits.iter().all(|it| it.1 <= committed), "a retry after commit, {context}");
    assert!(call.result().1 <= world.total_ms + 1e-6, "past total, {context}");
    let polls = call.verdicts().iter().filter(|verdict| **verdict == "await_model").count();
    assert!(call.visits.len() - polls <= world.max_attempts, "too many attempts, {context}");
    assert!(polls <= 1 + 3000 / 250, "too many polls, {context}");
    let told =
        call.cut_with.is_some() || call.header(":status").is_some_and(|status| status != "200");
    let plain = matches!(call.result().0, "ok" | "client_gone" | "upstream_error");
    assert!(told || plain, "cut silently, {context}");
    for (index, it) in call.timelines.iter().enumerate() {
        let stages = [
            it.backoff_ms,
            it.model_load_ms,
            it.queue_ms,
            it.first_token_ms,
            it.stream_ms,
            it.unanswered_ms,
        ];
        let sum: f64 = stages.into_iter().flatten().sum();
        assert!((sum - it.total_ms.unwrap()).abs() < 1e-6, "stages do not add up, {context}");
        // Without steering, Envoy may choose the same host again.
        let again = call.timelines[index + 1..].iter().any(|next| {
            next.replica == it.replica
                && (world.seed % 4 != 3 || it.backend.as_deref() != Some("a"))
        });
        assert!(!(again && it.outcome == "first_token_timeout"), "a second prefill, {context}");
    }
}

fn check_relayed_call(world: &World, call: &Story) {
    let context = format_args!("seed {}: {call:?}", world.seed);
    let count = |kind| call.timelines.iter().filter(|it| it.kind.as_deref() == Some(kind)).count();
    assert!(count("hedge") <= 1 && peak(call.visits.iter()) <= 1 + count("hedge"), "{context}");
    assert!(call.result().1 <= world.total_ms + 1e-6, "past total, {context}");
    let is_counted = |it: &&_| !matches!(*it, &Some("await_model"));
    let verdicts: Vec<_> = call.timelines.iter().map(|it| it.retry.as_deref()).collect();
    // A replay after a misfit is free, and a continuation may poll for a model too.
    let most = world.max_attempts + count("hedge") + count("continuation").saturating_sub(1);
    assert!(verdicts.iter().filter(is_counted).count() <= most, "too many attempts, {context}");
    let body: String = call.relayed.iter().map(|(_, text)| text.as_str()).collect();
    let ends = body.matches("[DONE]").count() + body.matches(r#"{"error":"#).count();
    match (call.relay_end, call.header(":status")) {
        (None, _) => assert!(call.ask.leaves_after_ms.is_some(), "it never ended, {context}"),
        (Some(End::Clean), Some("200")) => assert_eq!(ends, 1, "cut silently, {context}"),
        (Some(_), status) => assert!(status.is_some_and(|it| it != "200"), "reset, {context}"),
    }
}

#[test]
fn no_traffic_and_no_fault_breaks_a_promise() {
    check_worlds(Setup::TwoHops, SEEDS, 10);
}

#[test]
fn nor_in_the_relay() {
    check_worlds(Setup::Relay, SEEDS / 2, 11);
}

fn check_worlds(setup: Setup, seeds: u64, kinds_of_outcome: usize) {
    let mut outcomes = std::collections::BTreeSet::new();
    for mut world in (0..seeds).map(|seed| world(seed, setup)) {
        let (seed, calls) = (world.seed, &world.sim.calls);
        for call in calls {
            match setup == Setup::Relay && call.ask.body["stream"] == true {
                true => check_relayed_call(&world, call),
                false => check_call(&world, call),
            }
        }
        outcomes.extend(calls.iter().flat_map(|call| &call.timelines).map(|it| it.outcome.clone()));
        for (backend, slots) in BACKENDS.iter().zip(world.slots) {
            let visits =
                calls.iter().flat_map(|call| &call.visits).filter(|it| it.0.starts_with(backend));
            assert!(peak(visits) <= slots, "seed {seed}: {backend} was over its limit");
        }
        for tenant in ["0", "1", "2"] {
            let own = calls.iter().filter(|call| call.last().tenant.as_deref() == Some(tenant));
            assert!(peak(own.flat_map(|call| &call.visits)) <= world.per_tenant, "seed {seed}");
        }
        let status = world.sim.status();
        let in_flight: u32 = status.backends.iter().map(|backend| backend.in_flight).sum();
        assert!(status.backends[0].replicas.iter().all(|it| it.in_flight == 0), "seed {seed}");
        assert_eq!((in_flight, status.queued), (0, 0), "seed {seed}: a slot is still held");
        world.sim.run(200);
        let counted = |label| world.sim.memory.metric(&["tokenclock_calls_total", label]) as usize;
        let whole = world.sim.calls.iter().filter(|call| call.result().0 == "ok");
        assert_eq!((counted(""), counted("result=.=ok")), (50, whole.count()), "seed {seed}");
    }
    assert_eq!(outcomes.len(), kinds_of_outcome, "the worlds are too tame: {outcomes:?}");
}
