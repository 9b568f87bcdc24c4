//! When a second attempt starts beside a late one, who wins, and what that costs.

use serde_json::Value;

use crate::prelude::{test, *};
use crate::relay::{attempts, error, relay, text};

fn hedging(mut config: Value) -> Sim {
    if config["hedge"]["after"].is_null() {
        config["hedge"]["after"] = json!("300ms");
    }
    relay(config)
}

fn hedges(calls: &[Story]) -> usize {
    let timelines = calls.iter().flat_map(|call| &call.timelines);
    timelines.filter(|it| it.kind.as_deref() == Some("hedge")).count()
}

fn first_token_ms(call: &Story) -> f64 {
    call.relayed[0].0 - call.arrived
}

#[test]
fn the_first_token_wins_and_the_loser_is_closed_at_that_moment() {
    for (a_ms, expected, winner, ms) in [
        (299, &["first ok"][..], "a", 299.0),
        (350, &["first ok", "hedge superseded"], "a", 350.0),
        (900, &["first superseded", "hedge ok"], "b", 400.0),
    ] {
        let mut sim = hedging(json!({}));
        let call = sim.play("a", [Script::answers(a_ms, 20)]).call(Ask::chat());
        assert_eq!(attempts(call), expected);
        assert_eq!((call.header("x-tokenclock-backend"), first_token_ms(call)), (Some(winner), ms));
        assert_eq!((text(call).len(), error(call)), (21, None));
        assert!(call.visits.iter().all(|(backend, _, end)| backend == winner || *end == ms));
    }
}

#[test]
fn when_one_of_the_two_fails_the_other_goes_on_alone() {
    let mut sim = hedging(json!({}));
    sim.play("a", [Script::answers(600, 20)]).play("b", [Script::fails()]);
    assert_eq!(attempts(sim.call(Ask::chat())), ["first ok", "hedge upstream_error hedged"]);

    let mut sim = hedging(json!({}));
    sim.play("a", [Script::silent()]).play("b", [Script::answers(900, 20)]);
    assert_eq!(attempts(sim.call(Ask::chat())), ["first first_token_timeout hedged", "hedge ok"]);
}

#[test]
fn when_both_fail_a_retry_follows_where_neither_has_been() {
    let mut sim = hedging(json!({ "routing": { "fallback": ["b", "c"] } }));
    sim.play("a", [Script::silent()]).play("b", [Script::silent()]);
    let call = sim.call(Ask::chat());
    assert_eq!(call.route(), ["a", "b", "c"]);
    assert_eq!(attempts(call)[1..], ["hedge first_token_timeout failover", "retry ok"]);
}

#[test]
fn batch_and_stateful_calls_and_rules_without_it_are_not_hedged() {
    let plain = json!({ "match": { "model": "plain" }, "hedge": { "after": "off" } });
    let responses = Ask::posting(json!({ "model": "m", "stream": true, "input": "hi" }));
    let responses = responses.header(":path", "/v1/responses");
    for (ask, expected) in [
        (responses.clone(), 1),
        (responses.clone().with("previous_response_id", json!("resp_1")), 0),
        (responses.with("background", json!(true)), 0),
        (Ask::chat().header("x-tokenclock-class", "batch"), 0),
        (Ask::chat().with("model", json!("plain")), 0),
    ] {
        let mut sim = hedging(json!({ "rules": [plain], "routing": { "shared_state": true } }));
        sim.play("a", [Script::silent()]).call(ask);
        assert_eq!(hedges(&sim.calls), expected);
    }
}

#[test]
fn a_hedge_waits_for_no_slot_and_goes_to_no_troubled_backend() {
    let backends = json!({ "a": { "max_concurrent": 1 }, "b": { "max_concurrent": 1 } });
    let mut sim = hedging(json!({ "backends": backends }));
    sim.play("a", [Script::answers(900, 20)]).play("b", [Script::answers(100, 100)]);
    assert_eq!(hedges(sim.traffic(&Ask::chat(), 3, 1)), 0);

    let mut sim = hedging(json!({ "routing": { "probe_interval": "1m" } }));
    sim.play("a", [Script::answers(400, 20)])
        .play("b", [Script::error(429, &[("retry-after", "60")], "no")]);
    assert_eq!(hedges(sim.traffic(&Ask::chat(), 5, 1000)), 1);
}

#[test]
fn hedges_stay_within_their_budget() {
    for (ratio, expected) in [(0.1, 28..=36), (0.0, 0..=0)] {
        let config = json!({ "hedge": { "budget_ratio": ratio }, "routing": { "signals": [] } });
        let mut sim = hedging(config);
        let count =
            hedges(sim.play("a", [Script::answers(350, 20)]).traffic(&Ask::chat(), 300, 20));
        assert!(expected.contains(&count), "{count} hedges at {ratio}");
    }
}

#[test]
fn auto_hedges_about_one_call_in_twenty_and_rescues_a_stuck_one() {
    let mut sim = hedging(json!({ "hedge": { "after": "auto" } }));
    let mut random = fastrand::Rng::with_seed(1);
    sim.play("a", (0..1000).map(|_| Script::answers(random.u64(100..200), 20)));
    let count = hedges(sim.traffic(&Ask::chat(), 1000, 50));
    assert!((25..=75).contains(&count), "{count} hedges");
    let call = sim.play("a", [Script::opens()]).call(Ask::chat());
    assert!((280.0..=300.0).contains(&first_token_ms(call)), "{}", first_token_ms(call));

    // A prompt of another size has its own measure.
    sim.play("a", [Script::answers(100, 20)]).traffic(&Ask::chat(), 30, 500);
    sim.play("a", [Script::answers(250, 20)]);
    assert_eq!(sim.call(Ask::chat().prompt(20_000)).route(), ["a"]);
}

#[test]
fn auto_does_not_hedge_a_miss_of_the_prompt_cache() {
    let mut sim = hedging(json!({ "hedge": { "after": "auto" } }));
    let long = Ask::chat().prompt(3000);
    sim.traffic(&long, 30, 500);
    // With gaps of 20 ms, 3,000 tokens may take 600 ms.
    assert_eq!(sim.play("a", [Script::answers(550, 20)]).call(long.clone()).route(), ["a"]);
    assert_eq!(sim.play("a", [Script::answers(900, 20)]).call(long).route(), ["a", "b"]);
}

#[test]
fn a_stuck_backend_is_left_its_probes_cost_little_and_it_returns() {
    let mut sim = hedging(json!({ "routing": { "probe_interval": "1s" } }));
    sim.traffic(&Ask::chat(), 20, 200);
    let calls = sim.play("a", [Script::opens()]).traffic(&Ask::chat(), 150, 200);
    assert!(sent_to("a", calls) < 20, "{} calls went there", sent_to("a", calls));
    let is_probe =
        |call: &&Story| call.timelines.iter().any(|it| it.choice.as_deref() == Some("probe"));
    let waits: Vec<_> = calls.iter().filter(is_probe).map(first_token_ms).collect();
    assert!(waits.len() >= 3 && waits.iter().all(|ms| *ms == 200.0), "{waits:?}");
    assert!(calls.iter().all(|call| first_token_ms(call) <= 400.0));

    sim.play("a", [Script::healthy()]).traffic(&Ask::chat(), 600, 200);
    assert_eq!(sim.health("a").state, "healthy");
}

#[test]
fn a_client_that_leaves_closes_both() {
    let mut sim = hedging(json!({}));
    sim.play("a", [Script::silent()]).play("b", [Script::silent()]);
    assert_eq!(
        attempts(sim.call(Ask::chat().leaving_after(500))),
        ["first client_gone", "hedge client_gone"]
    );
    assert!(sim.status().backends.iter().all(|backend| backend.in_flight == 0));
}
