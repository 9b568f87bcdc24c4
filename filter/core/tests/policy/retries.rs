use tokenclock_core::names::Cause;

use crate::prelude::{test, *};

fn alone() -> Sim {
    Sim::new(json!({ "routing": { "fallback": [] } }))
}

/// The time between a call's first two requests to a backend.
fn pause(call: &Story) -> f64 {
    call.visits[1].1 - call.visits[0].2
}

#[test]
fn every_curable_fault_fails_over_at_once() {
    let overload = json!({ "error": { "type": "overloaded_error", "message": "busy" } });
    for script in [
        Script::silent(),
        Script::fails(),
        Script::loading(),
        Script::error(408, &[], "late"),
        Script::error(429, &[("retry-after", "30")], "slow down"),
        Script::silent().then(Step::Reset(Cause::Refused)),
        Script::opens().then(Step::Reset(Cause::Connection)),
        Script::opens().then(Step::End),
        Script::opens().event(overload),
    ] {
        let mut sim = Sim::new(json!({}));
        let call = sim.play("a", [script.clone()]).call(Ask::chat());
        assert_eq!(
            (call.route(), call.result().0, pause(call)),
            (vec!["a", "b"], "ok", 0.0),
            "{script:?}"
        );
    }
}

#[test]
fn a_failover_queues_for_its_target_rather_than_spill_back() {
    let mut sim = Sim::new(
        json!({ "backends": { "b": { "max_concurrent": 1 } }, "routing": { "signals": [] } }),
    );
    let calls = sim.play("a", [Script::fails()]).traffic(&Ask::chat(), 4, 0);
    assert!(calls.iter().all(|call| call.route() == ["a", "b"] && call.result().0 == "ok"));
}

#[test]
fn a_call_that_does_not_stream_fails_over_until_its_first_byte() {
    let headers = Script::silent().status(200, &[("content-type", "application/json")]);
    let mut sim = Sim::new(json!({}));
    sim.play("a", [headers.wait(50).then(Step::Reset(Cause::Connection))]);
    assert_eq!(sim.call(Ask::chat().with("stream", json!(false))).route(), ["a", "b"]);
}

#[test]
fn retry_after_is_read_in_each_of_its_forms() {
    for headers in [
        &[("retry-after", "2")][..],
        &[("retry-after", "2.0")],
        &[("retry-after", "9"), ("retry-after-ms", "2000")],
        &[("retry-after", "Fri, 15 Jan 2027 08:00:02 GMT")],
        &[("retry-after", "Friday, 15-Jan-27 08:00:02 GMT")],
        &[
            ("retry-after", "Sat, 01 Jan 2000 00:00:02 GMT"),
            ("date", "Sat, 01 Jan 2000 00:00:00 GMT"),
        ],
        &[("x-ratelimit-remaining-tokens", "0"), ("x-ratelimit-reset-tokens", "2s")],
        &[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1800000002")],
        &[
            ("anthropic-ratelimit-requests-remaining", "0"),
            ("anthropic-ratelimit-requests-reset", "2027-01-15T08:00:02Z"),
        ],
    ] {
        let mut sim = alone();
        let call =
            sim.play("a", [Script::error(429, headers, ""), Script::healthy()]).call(Ask::chat());
        // A date is a moment, and the error took 10 ms to come.
        assert!([1990.0, 2000.0].contains(&pause(call)), "{headers:?}: {}", pause(call));
    }
}

#[test]
fn a_retry_after_that_makes_no_sense_leaves_the_back_off() {
    for value in ["soon", "-5", "NaN", "inf", "", "Thu, 01 Jan 1970 00:00:00 GMT"] {
        let mut sim = alone();
        sim.play("a", [Script::error(429, &[("retry-after", value)], ""), Script::healthy()]);
        assert!((125.0..=250.0).contains(&pause(sim.call(Ask::chat()))), "{value}");
    }
}

#[test]
fn a_retry_after_that_does_not_fit_reaches_the_client_at_once() {
    let mut sim = alone();
    let call =
        sim.play("a", [Script::error(429, &[("retry-after", "1e300")], "")]).call(Ask::chat());
    assert_eq!((call.result(), call.verdicts()), (("upstream_error", 10.0), vec!["does_not_fit"]));
    assert_eq!((call.header(":status"), call.header("x-should-retry")), (Some("429"), None));
}

#[test]
fn the_back_off_doubles_and_is_jittered() {
    let mut sim = Sim::new(json!({ "routing": { "fallback": [], "signals": [] } }));
    sim.play("a", [Script::fails()]);
    let mut seen = Vec::new();
    for _ in 0..10 {
        sim.run(60_000);
        let call = sim.call(Ask::chat());
        assert_eq!(call.verdicts(), ["same_backend", "same_backend", "max_attempts"]);
        assert_eq!(call.header("x-should-retry"), Some("false"));
        let waits = [1, 2].map(|retry| call.timelines[retry].backoff_ms.unwrap());
        assert!(
            (125.0..=250.0).contains(&waits[0]) && (250.0..=500.0).contains(&waits[1]),
            "{waits:?}"
        );
        assert!(!seen.contains(&waits));
        seen.push(waits);
    }
}

#[test]
fn with_nothing_measured_a_retry_needs_one_second() {
    for (total, verdict) in [("2s", "failover"), ("1999ms", "does_not_fit")] {
        let mut sim = Sim::new(json!({ "deadlines": { "total": total } }));
        assert_eq!(sim.play("a", [Script::silent()]).call(Ask::chat()).verdicts(), [verdict]);
    }
}

#[test]
fn an_unmeasured_target_borrows_the_figures_of_the_backend_that_failed() {
    for (budget, verdict) in [("5100ms", "failover"), ("5099ms", "does_not_fit")] {
        let mut sim = Sim::new(json!({}));
        sim.play("a", [Script::answers(100, 200), Script::silent()]).call(Ask::chat());
        assert_eq!(
            sim.call(Ask::chat().header("x-tokenclock-budget", budget)).verdicts(),
            [verdict]
        );
    }
}

#[test]
fn a_prompt_is_not_sent_where_it_would_miss_too() {
    let mut sim = Sim::new(json!({ "routing": { "allow_client_directive": true } }));
    let to_b = Ask::chat().header("x-tokenclock-routing", r#"{"prefer":["b"]}"#);
    sim.play("b", [Script::answers(100, 20), Script::answers(400, 20)])
        .play("a", [Script::silent()]);
    sim.call(to_b.clone().prompt(500));
    sim.call(to_b.prompt(2000));

    let call = sim.call(Ask::chat().prompt(8000));
    assert_eq!((call.route(), call.verdicts()), (vec!["a"], vec!["no_backend"]));
    assert_eq!(sim.call(Ask::chat().prompt(4000)).route(), ["a", "b"]);
}

#[test]
fn a_context_error_goes_only_to_another_model() {
    let mut sim = Sim::new(json!({
        "backends": { "c": { "model": "long" } }, "routing": { "fallback": ["b", "c"] },
    }));
    sim.play("a", [Script::error(400, &[], "This model's maximum context length is 2048 tokens")]);
    assert_eq!(sim.call(Ask::chat()).route(), ["a", "c"]);
    assert_eq!(sim.call(Ask::chat().with("model", json!("long"))).route(), ["a"]);
}

#[test]
fn a_backend_can_decline_a_retry_on_itself_but_not_demand_one() {
    let mut sim = alone();
    sim.play("a", [Script::error(500, &[("x-should-retry", "false")], "")]);
    assert_eq!(sim.call(Ask::chat()).verdicts(), ["no_backend"]);
    sim.play("a", [Script::error(401, &[("x-should-retry", "true")], "")]);
    assert_eq!(sim.call(Ask::chat()).verdicts(), ["not_retriable"]);
}

#[test]
fn the_budget_bounds_retries_in_an_outage_of_all_backends() {
    let mut sim = Sim::new(json!({}));
    sim.play("a", [Script::fails()]).play("b", [Script::fails()]).traffic(&Ask::chat(), 10, 20);
    let calls = sim.traffic(&Ask::chat(), 500, 20);
    let visits: usize = calls.iter().map(|call| call.visits.len()).sum();
    assert!((550..=610).contains(&visits), "{visits}");
    assert!(sim.memory.metric(&["retries_total", "budget_exhausted"]) > 400);
}

#[test]
fn a_first_failover_needs_no_budget() {
    let mut sim = Sim::new(json!({ "routing": { "signals": [] }, "retry": { "budget_ratio": 0 } }));
    let calls = sim.play("a", [Script::silent()]).traffic(&Ask::chat(), 100, 50);
    assert!(calls.iter().all(|call| call.route() == ["a", "b"] && call.result().0 == "ok"));
}

#[test]
fn a_reset_that_envoy_marks_by_itself_still_keeps_to_the_limits() {
    let mut sim = Sim::new(json!({ "retry": { "max_attempts": 2 } }));
    let resets = Script::opens().wait(50).then(Step::Reset(Cause::Connection));
    let call = sim.play("a", [resets.clone()]).play("b", [resets]).call(Ask::chat());
    assert_eq!((call.route(), call.result()), (vec!["a", "b"], ("upstream_error", 100.0)));
    assert_eq!(
        (call.header(":status"), call.header("x-should-retry")),
        (Some("503"), Some("false"))
    );
}

#[test]
fn a_pass_with_no_record_keeps_to_total_and_max_attempts() {
    let stranger = |attempt: &str, spent_ms: u64| {
        let start = (1_800_000_000_000 - spent_ms).to_string();
        Ask::chat().header("x-envoy-attempt-count", attempt).header("x-tokenclock-start", &start)
    };
    let mut sim = Sim::new(json!({}));
    let call = sim.call(stranger("2", 9700));
    assert_eq!((call.route(), call.result()), (vec!["b"], ("total_timeout", 300.0)));
    assert_eq!(call.last().limited, ["no_call_record"]);
    let call = sim.call(stranger("4", 0));
    assert_eq!((call.route(), call.verdicts()), (vec![], vec!["max_attempts"]));
}
