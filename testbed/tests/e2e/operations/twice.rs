//! Two copies of the filter on one listener, as two WasmPlugins that select one workload give.

use tokenclock::envoy::{Spec, bootstrap};

use crate::support::*;

const WARNING: &str = "the filter is on this listener twice";

/// Lists a copy with this plugin name, VM and configuration before the scenario's own.
fn first_copy(name: &'static str, vm: &'static str, config: Value) -> impl FnOnce(&mut Spec) {
    move |spec| {
        let mut filter = bootstrap::filter(&Spec { config, ..spec.clone() });
        filter["name"] = json!("first");
        filter["typed_config"]["config"]["name"] = json!(name);
        filter["typed_config"]["config"]["vm_config"]["vm_id"] = json!(vm);
        spec.tuning.http_filters.push(filter);
    }
}

/// The scenario's own copy would send calls to `a`.
fn b_with_one_slot() -> Value {
    json!({ "backends": { "b": { "max_concurrent": 1 } }, "routing": { "prefer": ["b"] } })
}

async fn assert_only_the_first_copy_acts(mut rig: Rig) {
    assert_eq!(count_served_by(&rig.calls(&Call::chat(), 4, 2).await, "b"), 4);
    // No call could meet these deadlines.
    let deadlines = json!({ "first_token": "1ms", "stall": "1ms" });
    rig.reload(json!({ "deadlines": deadlines })).await.unwrap();
    let reply = rig.chat().await;
    assert_served_by(&reply, "b");
    assert_eq!(reply.headers.get_all(header::BACKEND).iter().count(), 1);
    assert_eq!((rig.a.counts().requests, rig.b.counts().requests), (0, 5));

    let timelines = rig.timelines(5).await;
    assert!(timelines.iter().all(|timeline| timeline.outcome == "ok"), "{timelines:?}");
    rig.envoy.wait_for_log(WARNING).await.unwrap();
    assert_eq!(rig.envoy.log().matches(WARNING).count(), 1);
    rig.stop();
}

/// The first copy lets the call go from a tick here, which is when Envoy could crash.
#[tokio::test]
async fn a_second_copy_in_the_same_vm_stands_aside_and_warns() {
    let scenario = Scenario::new(healthy()).setup(Setup::DropIn).fresh();
    let copy = first_copy("first", bootstrap::FILTER, b_with_one_slot());
    assert_only_the_first_copy_acts(scenario.spec(copy).start().await).await;
}

#[tokio::test]
async fn a_second_copy_in_another_vm_stands_aside_and_warns() {
    let scenario = Scenario::new(healthy()).setup(Setup::Held).fresh();
    let copy = first_copy("first", "first", b_with_one_slot());
    assert_only_the_first_copy_acts(scenario.spec(copy).start().await).await;
}

#[tokio::test]
async fn two_equal_copies_take_one_slot_and_fail_over_once() {
    let scenario = Scenario::new(Script::error(500)).fresh();
    let scenario = scenario.config(json!({ "backends": { "b": { "max_concurrent": 1 } } }));
    let copy = |spec: &mut Spec| {
        first_copy(bootstrap::FILTER, bootstrap::FILTER, spec.config.clone())(spec);
    };
    let rig = scenario.spec(copy).start().await;

    assert_served_by(&rig.chat().await, "b");
    assert_eq!((rig.a.counts().requests, rig.b.counts().requests), (1, 1));
    rig.envoy.wait_for_log(WARNING).await.unwrap();
    rig.wait_until_idle().await;
    rig.stop();
}

#[tokio::test]
async fn the_second_copy_guards_a_path_that_the_first_does_not_know() {
    let own_path = json!({ "paths": [{ "match": "/ask", "dialect": "chat" }] });
    let scenario = Scenario::new(Script::error(500)).config(own_path).fresh();
    let rig = scenario.spec(first_copy("first", bootstrap::FILTER, json!({}))).start().await;

    assert_served_by(&rig.call(&Call::chat().path("/ask")).await, "b");
    assert!(!rig.envoy.log().contains(WARNING));
    rig.stop();
}
