use serde_json::Value;

use crate::prelude::{test, *};

/// Workers in front of `a` alone, whose answers take 500 ms.
fn with_slots(slots: u32, workers: usize, admission: Value) -> Sim {
    let config = json!({
        "backends": { "a": { "max_concurrent": slots } },
        "routing": { "fallback": [] },
        "deadlines": { "queue": "8s" },
        "admission": admission,
    });
    let mut sim = Sim::new(config.clone());
    (1..workers).for_each(|_| sim.add_worker(config.clone()));
    sim
}

fn batch() -> Ask {
    Ask::chat().header("x-tokenclock-class", "batch")
}

fn starts(sim: &Sim) -> Vec<f64> {
    sim.calls.iter().map(|call| call.visits[0].1).collect()
}

#[test]
fn waiters_start_in_order_across_workers_within_one_poll() {
    let mut sim = with_slots(1, 4, json!({}));
    let calls = sim.traffic(&Ask::chat(), 12, 1);
    for pair in calls.windows(2) {
        let idle = pair[1].visits[0].1 - pair[0].visits[0].2;
        assert!((0.0..=5.0).contains(&idle), "{idle}");
    }
}

#[test]
fn a_full_queue_refuses_at_once_and_a_long_wait_at_its_deadline() {
    let mut sim = with_slots(1, 2, json!({ "max_queued": 1 }));
    sim.play("a", [Script::answers(100, 450)]);
    let calls = sim.traffic(&Ask::chat(), 3, 0);
    assert_eq!(calls[1].result(), ("queue_timeout", 8000.0));
    assert_eq!(calls[2].result(), ("queue_full", 0.0));
    assert_eq!(
        (calls[2].header(":status"), calls[2].header("retry-after")),
        (Some("429"), Some("1"))
    );
}

#[test]
fn batch_leaves_headroom_and_waits_behind_interactive() {
    let mut sim = with_slots(2, 1, json!({ "batch_share": 0.5 }));
    for ask in [batch(), batch(), Ask::chat(), Ask::chat(), Ask::chat()] {
        sim.send(0, ask);
    }
    sim.settle();
    assert_eq!(starts(&sim), [0.0, 1000.0, 0.0, 500.0, 500.0]);
}

#[test]
fn batch_cannot_fill_the_queue() {
    let mut sim = with_slots(1, 1, json!({ "max_queued": 10 }));
    (0..20).for_each(|_| _ = sim.send(0, batch()));
    assert_eq!(sim.status().queued, 7);
    assert_eq!(sim.call(Ask::chat()).result(), ("ok", 1000.0));
}

#[test]
fn a_tenant_at_its_limit_does_not_block_those_behind_it() {
    let mut sim = with_slots(3, 1, json!({ "tenant_header": "x-tenant", "max_per_tenant": 2 }));
    for tenant in ["big", "big", "big", "small"] {
        sim.send(0, Ask::chat().header("x-tenant", tenant));
    }
    sim.settle();
    assert_eq!(starts(&sim), [0.0, 0.0, 500.0, 0.0]);
}

#[test]
fn a_tenant_named_by_a_credential_is_recorded_as_a_digest() {
    let mut sim = with_slots(1, 1, json!({ "tenant_header": "Authorization" }));
    let mut tenant =
        |key| sim.call(Ask::chat().header("authorization", key)).last().tenant.clone().unwrap();
    let [first, again, other] = ["Bearer one", "Bearer one", "Bearer two"].map(&mut tenant);
    assert!(first.starts_with("digest-") && first == again && first != other, "{first} {other}");
}

#[test]
fn the_slots_of_a_dead_vm_lapse_and_those_of_a_live_one_do_not() {
    let mut sim = with_slots(2, 2, json!({}));
    sim.play("a", [Script::answers(100, 450)]);
    (0..2).for_each(|worker| _ = sim.send(worker, Ask::chat()));
    sim.kill_worker(0);
    (0..2).for_each(|_| _ = sim.send(1, Ask::chat()));
    sim.settle();
    assert_eq!(sim.calls[2].visits[0].1, 5000.0);
    assert_eq!(sim.calls[3].result(), ("queue_timeout", 8000.0));
}

#[test]
fn a_reload_inherits_the_slots_in_use() {
    let mut sim = with_slots(1, 1, json!({}));
    sim.send(0, Ask::chat());
    sim.add_worker(
        json!({ "backends": { "a": { "max_concurrent": 1 } }, "routing": { "fallback": [] } }),
    );
    assert_eq!(sim.call(Ask::chat()).last().queue_ms, Some(500.0));
}

#[test]
fn a_queue_does_not_drain_into_a_backend_that_has_begun_to_load() {
    let mut sim = with_slots(1, 1, json!({}));
    sim.play("a", [Script::loading()]);
    (0..20).for_each(|_| _ = sim.send(0, Ask::chat()));
    sim.run(200);
    assert_eq!(sim.calls.iter().map(|call| call.visits.len()).sum::<usize>(), 1);
}

#[test]
fn ever_new_tenants_and_models_leave_nothing_behind() {
    let mut sim = with_slots(4, 2, json!({ "tenant_header": "x-tenant", "max_per_tenant": 1 }));
    sim.play("a", [Script::opens().token().finish()]);
    let mut round = |from: usize| {
        for name in (from..from + 300).map(|index| index.to_string()) {
            sim.call(Ask::chat().header("x-tenant", &name).with("model", json!(name)));
            sim.run(10);
        }
        // The latest tenants have a retry budget each, for as long as their calls count.
        assert!(sim.memory.size().1 < 2500);
        sim.run(30_000);
        sim.call(Ask::chat());
        sim.run(1000);
        sim.memory.size()
    };
    let [(keys, bytes, metrics), later] = [0, 300].map(&mut round);
    assert_eq!((later.0, later.2), (keys, metrics));
    assert!(bytes.max(later.1) < 300, "{bytes} and {} bytes", later.1);
}
