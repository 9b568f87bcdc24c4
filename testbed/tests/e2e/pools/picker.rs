//! Beside an endpoint picker, as in the Gateway API's inference extension.

use tokenclock::envoy::{Spec, bootstrap};

use super::*;

/// The stand-in for a picker picks the address in this request header.
pub const PICK: &str = "x-test-pick";

/// Sets the metadata that a picker sets, and has the clusters obey it.
pub fn add_picker(spec: &mut Spec) {
    let (namespace, key) = ("envoy.lb", "x-gateway-destination-endpoint");
    let rule =
        json!({"header": PICK, "on_header_present": {"metadata_namespace": namespace, "key": key}});
    spec.tuning.http_filters.push(bootstrap::extension(
        "envoy.filters.http.header_to_metadata",
        "filters.http.header_to_metadata.v3.Config",
        json!({"request_rules": [rule]}),
    ));
    let policy = |name: &str, message: &str, config| {
        let name = format!("load_balancing_policies.{name}");
        let extension =
            bootstrap::extension(&format!("envoy.{name}"), &format!("{name}.v3.{message}"), config);
        json!({"policies": [{"typed_extension_config": extension}]})
    };
    let obeys = json!({
        "override_host_sources": [{"metadata": {"key": namespace, "path": [{"key": key}]}}],
        "fallback_policy": policy("round_robin", "RoundRobin", json!({})),
    });
    spec.tuning.cluster =
        json!({"load_balancing_policy": policy("override_host", "OverrideHost", obeys)});
}

#[tokio::test]
async fn first_attempts_are_left_to_the_picker_and_retries_are_steered() {
    let rig = pool().spec(add_picker).start().await;
    let picking =
        |replica: &Backend| chat_on_any_worker().header(PICK, replica.address().to_string());

    let mut earlier = Vec::new();
    for replica in rig.replicas.iter().cycle().take(40) {
        let reply = rig.call(&picking(replica)).await;
        assert_eq!(author(&reply), replica.name(), "call {}", earlier.len());
        earlier.push(reply);
    }

    let bad = &rig.replicas[1];
    bad.play(Script::error(500));
    let replies = rig.calls(&picking(bad), 10, 1).await;

    assert_served_in_the_pool(&replies);
    let attempts = attempts(&rig, &earlier, &replies).await;
    assert_eq!(attempts.len(), 20);
    for attempt in attempts {
        let is_picked = attempt.replica_choice.as_deref() == Some("picker");
        let is_at_bad = attempt.replica == Some(bad.address().to_string());
        assert_eq!([is_picked, is_at_bad], [attempt.attempt == 1; 2], "{attempt:?}");
    }
}

#[tokio::test]
async fn the_fallback_serves_when_the_pick_fails_and_no_sibling_is_known() {
    let rig = pool().workers(2).spec(add_picker).start().await;
    let bad = &rig.replicas[1];
    bad.play(Script::error(500));

    let call = chat_on_any_worker().header(PICK, bad.address().to_string());

    assert_all_served(&rig.calls(&call, 10, 1).await);
}

#[tokio::test]
async fn a_pick_holds_on_each_workers_first_call_and_after_a_reload() {
    let mut rig = pool().workers(2).spec(add_picker).start().await;

    for round in 1..=4 {
        // Each round starts at another replica, so no choice of the filter's own is always right.
        for replica in rig.replicas.iter().cycle().skip(round).take(12) {
            let call = chat_on_any_worker().header(PICK, replica.address().to_string());
            assert_eq!(author(&rig.call(&call).await), replica.name(), "round {round}");
        }
        rig.reload(json!({"max_output_tokens": 1000 + round})).await.unwrap();
    }
}
