//! First tokens that are late for their backend, but within their deadline. The baseline is 100 ms,
//! so they are overdue after 300.

use serde_json::Value;

use crate::prelude::{test, *};
use crate::routing::warm;

fn patient(retry: Value) -> Sim {
    warm(json!({ "deadlines": { "first_token": "20s", "total": "1m" }, "retry": retry }))
}

fn early() -> Sim {
    patient(json!({ "early_failover": true }))
}

#[test]
fn traffic_leaves_a_silent_backend_long_before_the_first_deadline() {
    for script in [Script::silent(), Script::opens().wait(60_000).finish()] {
        let mut sim = patient(json!({}));
        // A fallback that is somewhat slower is still better than no answer.
        sim.play("b", [Script::answers(150, 30)]).play("a", [script]);
        let calls = sim.traffic(&Ask::chat(), 40, 100);
        // 300 ms to be overdue, and a second for that to be no hiccup.
        assert_eq!(sent_to("a", calls), 14);
        assert_eq!(calls[0].visits[0].2 - calls[0].arrived, 20_000.0);
        assert_eq!(calls[39].last().signal.as_deref(), Some("first_token"));
    }
}

#[test]
fn a_late_first_token_counts_once_although_it_was_overdue_first() {
    let mut sim = patient(json!({}));
    // The first call's token comes after the good answer, and would make three bad ones in a row.
    sim.play("a", [1400, 100, 3000, 3000].map(|first_token| Script::answers(first_token, 20)));
    for pause in [600, 600, 1200, 400] {
        sim.send(0, Ask::chat());
        sim.run(pause);
    }
    assert_eq!(sim.health("a").state, "healthy");
}

#[test]
fn an_overdue_call_fails_over_early_and_says_when() {
    let mut sim = early();
    let call = sim.play("a", [Script::silent()]).call(Ask::chat());
    assert_eq!((call.route(), call.verdicts()), (vec!["a", "b"], vec!["failover"]));
    let first = &call.timelines[0];
    assert_eq!((first.outcome.as_str(), first.total_ms), ("first_token_timeout", Some(301.0)));
    assert_eq!(first.deadlines.unwrap().first_token_ms, Some(301.0));
}

#[test]
fn a_first_token_in_time_for_its_size_is_left_alone() {
    let mut sim = early();
    assert_eq!(sim.play("a", [Script::answers(299, 20)]).call(Ask::chat()).route(), ["a"]);
    let long = Ask::chat().prompt(20_000);
    assert_eq!(sim.play("a", [Script::answers(3000, 20)]).call(long).route(), ["a"]);
}

#[test]
fn with_nowhere_better_to_go_an_overdue_call_keeps_its_whole_deadline() {
    for mut config in [
        json!({ "routing": { "fallback": [] } }),
        json!({ "backends": { "b": { "drain": true } } }),
        json!({ "retry": { "max_attempts": 1 } }),
        json!({ "routing": { "signals": ["failures"] } }),
        json!({ "mode": "observe" }),
    ] {
        config["retry"]["early_failover"] = json!(true);
        let mut sim = warm(config.clone());
        let call = sim.play("a", [Script::answers(900, 20)]).call(Ask::chat());
        assert_eq!((call.route(), call.result().0), (vec!["a"], "ok"), "{config}");
    }
}

#[test]
fn an_overdue_call_goes_as_soon_as_the_fallback_has_a_slot() {
    let mut sim = warm(json!({
        "backends": { "b": { "max_concurrent": 1 } },
        "deadlines": { "first_token": "5s" },
        "retry": { "early_failover": true },
    }));
    let calls = sim.play("a", [Script::silent()]).traffic(&Ask::chat(), 2, 0);
    let (freed, left) = (calls[0].ended.unwrap(), calls[1].visits[0].2);
    assert!((freed..freed + 150.0).contains(&left), "{freed} {left}");
}

#[test]
fn a_call_fails_over_early_only_once() {
    let mut sim = warm(
        json!({ "routing": { "prefer": ["a", "b", "c"], "fallback": [] }, "retry": { "early_failover": true } }),
    );
    sim.traffic(&Ask::chat(), 30, 10);
    for backend in ["a", "b", "c"] {
        sim.play(backend, [Script::answers(900, 20)]);
    }
    let call = sim.call(Ask::chat());
    assert_eq!((call.route().len(), call.result().0), (2, "ok"));
}

#[test]
fn a_backend_whose_first_token_stays_slower_gets_its_traffic_back() {
    let mut sim = early();
    sim.play("a", [Script::answers(2000, 20)]).traffic(&Ask::chat(), 400, 1000);
    assert_eq!(sim.health("a").state, "healthy");
    assert_eq!(sim.call(Ask::chat()).route(), ["a"]);
}
