//! Tenants share the queue and the retry budget, and a long queue costs little.

use serde_json::Value;

use crate::prelude::{test, *};

/// Workers in front of `a` alone, whose answers take 500 ms.
fn shared(slots: u32, workers: usize, mut admission: Value) -> Sim {
    admission["tenant_header"] = json!("x-tenant");
    let config = json!({
        "backends": { "a": { "max_concurrent": slots } },
        "routing": { "fallback": [] },
        "deadlines": { "queue": "60s", "total": "90s" },
        "admission": admission,
    });
    let mut sim = Sim::new(config.clone());
    (1..workers).for_each(|_| sim.add_worker(config.clone()));
    sim
}

fn from(tenant: &str) -> Ask {
    Ask::chat().header("x-tenant", tenant)
}

fn flood(sim: &mut Sim, ask: &Ask, count: usize) {
    (0..count).for_each(|index| _ = sim.send(index % sim.workers(), ask.clone()));
}

#[test]
fn a_tenant_that_has_filled_the_queue_makes_way_for_another() {
    for workers in [1, 4] {
        let mut sim = shared(6, workers, json!({ "max_per_tenant": 4, "max_queued": 100 }));
        flood(&mut sim, &from("greedy"), 300);
        flood(&mut sim, &from("quiet"), 10);
        sim.settle();
        let quiet = &sim.calls[300..];
        assert!(quiet.iter().all(|call| call.result().0 == "ok" && call.result().1 <= 2600.0));
        let served = sim.calls[..300].iter().filter(|call| call.result().0 == "ok").count();
        assert_eq!(served, 4 + 100 - 8);
        let refused = sim.calls.iter().filter(|call| call.result().0 == "queue_full").count();
        assert_eq!(refused, 300 - served);
    }
}

#[test]
fn tenants_take_turns_at_the_slots() {
    let mut sim = shared(1, 2, json!({}));
    flood(&mut sim, &from("greedy"), 40);
    sim.run(10);
    assert!(sim.call(from("quiet")).result().1 <= 1500.0);
}

#[test]
fn a_tenant_whose_calls_all_fail_leaves_the_others_their_retries() {
    let mut sim = shared(1000, 1, json!({}));
    sim.play("a", [Script::fails()]);
    flood(&mut sim, &from("broken"), 100);
    sim.run(1000);
    assert!(sim.calls.iter().any(|call| call.verdicts().contains(&"budget_exhausted")));
    sim.settle();
    sim.play("a", [Script::fails(), Script::healthy()]);
    let call = sim.call(from("quiet"));
    assert_eq!((call.visits.len(), call.result().0), (2, "ok"));
}

#[test]
fn waiting_bodies_have_a_bound_in_bytes() {
    let mut sim = shared(1, 2, json!({ "max_queued_size": "1MiB" }));
    flood(&mut sim, &from("a").prompt(100_000), 5);
    sim.settle();
    let outcomes: Vec<_> = sim.calls.iter().map(|call| call.result().0).collect();
    assert_eq!(outcomes, ["ok", "ok", "ok", "queue_full", "queue_full"]);
    assert_eq!(sim.calls[4].header(":status"), Some("429"));
}

#[test]
fn waiting_costs_the_same_for_few_and_for_many() {
    let cost = |waiters| {
        let mut sim = shared(1, 4, json!({ "max_queued": 5000 }));
        sim.play("a", [Script::opens().token().gaps(100, &[400])]);
        flood(&mut sim, &from("a"), waiters);
        sim.run(1000);
        let writes = sim.memory.writes.get();
        sim.run(10_000);
        (sim.memory.writes.get() - writes, sim.memory.size().1)
    };
    let [(few_writes, few_bytes), (writes, bytes)] = [40, 4000].map(cost);
    assert_eq!(writes, few_writes);
    assert!(bytes < few_bytes * 2, "{bytes} against {few_bytes} bytes");
}
