//! A backend's failures count under the rule that routes, even where the model shows only later.

use crate::support::*;

#[tokio::test]
async fn traffic_leaves_a_failing_backend_under_a_rule_by_model() {
    let rule = json!({"name": "coder", "match": {"model": "coder"}, "deadlines": {"stall": "5s"}});
    let config = json!({"rules": [rule], "routing": {"probe_interval": "1m"}});
    let small = Call::chat().model("coder");
    for setup in Setup::GUARDED {
        for call in [small.clone(), small.clone().prompt("word ".repeat(20_000))] {
            let scenario = Scenario::new(Script::error(500)).setup(setup);
            let rig = scenario.config(config.clone()).start().await;

            let replies = rig.calls(&call, 30, 1).await;

            assert_eq!(count_served_by(&replies[5..], "b"), 25, "{setup:?}");
            assert!(rig.a.counts().requests <= 5, "{setup:?}: {:?}", rig.a.counts());
            assert_word(&rig.timeline(0).await.rule, "coder");
        }
    }
}
