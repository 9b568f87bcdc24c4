//! When a broken answer is continued, where, and what the client gets when it is not.

use serde_json::Value;
use tokenclock_core::names::Cause;
use tokenclock_core::sim::Cluster;

use crate::prelude::{test, *};
use crate::relay::{attempts, error, events, relay, text};

const START: [&str; 3] = ["Seven", " small", " boats"];
const REST: [&str; 2] = [" sailed", " home."];
const WHOLE: &str = "Seven small boats sailed home.";

fn says(words: &[&str]) -> Script {
    let opening = Script::opens().delta(json!({ "role": "assistant" })).wait(80);
    words.iter().fold(opening, |script, word| script.wait(20).delta(json!({ "content": word })))
}

fn resets(words: &[&str]) -> Script {
    says(words).then(Step::Reset(Cause::Connection))
}

fn continuing(mut config: Value) -> Sim {
    for name in ["a", "b"] {
        if config["backends"][name].get("continuation").is_none() {
            config["backends"][name]["continuation"] = json!("continue_final_message");
        }
    }
    relay(config)
}

fn not_continued(call: &Story) -> Option<&str> {
    call.last().not_continued.as_deref()
}

#[test]
fn each_kind_of_break_is_continued_at_once() {
    let overloaded = json!({ "error": { "message": "overloaded", "code": 503 } });
    for (breaks, outcome, ends_ms) in [
        (says(&START), "stall_timeout", 760.0),
        (resets(&START), "upstream_error", 260.0),
        (says(&START).then(Step::End), "truncated", 260.0),
        (says(&START).event(overloaded), "upstream_error", 260.0),
    ] {
        let mut sim = continuing(json!({}));
        sim.play("a", [breaks]).play("b", [says(&REST).finish()]);
        let call = sim.call(Ask::chat().prompt(10));
        assert_eq!(
            attempts(call),
            [format!("first {outcome} continued"), "continuation ok".into()]
        );
        assert_eq!((text(call), error(call), call.result().1), (WHOLE.into(), None, ends_ms));
        let sent: Value = serde_json::from_str(call.edited_body.as_ref().unwrap()).unwrap();
        assert_eq!(sent["messages"][1], json!({ "role": "assistant", "content": START.concat() }));
        assert_eq!(call.last().continuation.as_deref(), Some("continue_final_message"));
    }
}

#[test]
fn a_sibling_comes_first_then_the_same_model_and_never_a_backend_with_no_method() {
    let routing = json!({ "fallback": ["b", "c"], "steer_replicas": true });
    let method = json!({ "continuation": "assistant_message" });
    let other_model = json!({ "continuation": "assistant_message", "model": "other" });
    for (b, c, expected) in [
        (&other_model, &method, "c"),
        (&json!({ "continuation": null }), &other_model, "c"),
        (&json!({ "continuation": "replay", "model": "other" }), &other_model, "c"),
        (&method, &method, "b"),
    ] {
        let mut sim = continuing(json!({ "routing": routing, "backends": { "b": b, "c": c } }));
        sim.play("a", [resets(&START)]).play(expected, [says(&REST).finish()]);
        assert_eq!(sim.call(Ask::chat().prompt(10)).route(), ["a", expected]);
    }

    let mut sim = continuing(json!({ "routing": routing }));
    sim.clusters.insert("a".into(), Cluster::of(["a1", "a2"]));
    sim.traffic(&Ask::chat(), 4, 10);
    sim.play("a1", [resets(&START)]).play("a2", [resets(&START)]);
    let mut route: Vec<_> = sim.call(Ask::chat().prompt(10)).route()[..2].into();
    route.sort_unstable();
    assert_eq!(route, ["a1", "a2"]);
}

#[test]
fn an_answer_can_break_twice_and_then_gets_its_first_fault_when_attempts_run_out() {
    let mut sim = continuing(json!({}));
    sim.play("a", [says(&START), says(&REST[1..]).finish()])
        .play("b", [resets(&REST[..1]), says(&REST[1..]).finish()]);
    assert_eq!(text(sim.call(Ask::chat().prompt(10))), WHOLE);

    let mut sim = continuing(json!({ "retry": { "max_attempts": 2 } }));
    sim.play("a", [says(&START)]).play("b", [Script::fails()]);
    let call = sim.call(Ask::chat().prompt(10));
    assert_eq!(attempts(call)[1], "continuation upstream_error max_attempts");
    assert_eq!((text(call), error(call).as_deref()), (START.concat(), Some("stall_timeout")));
    assert_eq!(not_continued(call), Some("no_retry"));
}

#[test]
fn a_refused_prefill_is_replayed_once_and_that_uses_up_no_attempt() {
    let refusal = Script::error(400, &[], "no prefill");
    let config = json!({ "retry": { "max_attempts": 2 } });
    let greedy = Ask::chat().prompt(10).with("temperature", json!(0));
    let all = [&START[..], &REST].concat();

    let mut sim = continuing(config.clone());
    sim.play("a", [says(&START)]).play("b", [refusal.clone(), says(&all).finish()]);
    let call = sim.call(greedy.clone());
    assert_eq!((text(call), call.route()), (WHOLE.into(), vec!["a", "b", "b"]));
    assert_eq!(call.last().continuation.as_deref(), Some("replay"));

    let differs = says(&["Seven", " large", " boats", " sank."]).finish();
    for (ask, replay, reason, sent) in [
        (greedy.clone(), differs, "diverged", 3),
        (greedy, refusal.clone(), "refused", 3),
        (Ask::chat().prompt(10).with("temperature", json!(0.7)), says(&all).finish(), "refused", 2),
    ] {
        let mut sim = continuing(config.clone());
        sim.play("a", [says(&START)]).play("b", [refusal.clone(), replay]);
        let call = sim.call(ask);
        assert_eq!((text(call), error(call).as_deref()), (START.concat(), Some("stall_timeout")));
        assert_eq!((not_continued(call), call.visits.len()), (Some(reason), sent));
    }
}

#[test]
fn what_is_unsafe_gets_the_error_and_a_reason_and_no_second_request() {
    let ask = || Ask::chat().prompt(10);
    let tool_call = json!({ "tool_calls": [{ "index": 0, "function": { "name": "f" } }] });
    let schema = json!({ "type": "json_object" });
    for (config, ask, script, reason) in [
        (json!({ "retry": { "continuation": false } }), ask(), says(&START), "off"),
        (json!({ "retry": { "max_attempts": 1 } }), ask(), says(&START), "no_retry"),
        (json!({}), ask().header("x-tokenclock-budget", "200ms"), says(&START), "no_retry"),
        (json!({}), ask().with("response_format", schema), says(&START), "structured_output"),
        (json!({}), ask().with("n", json!(2)), says(&START), "several_choices"),
        (json!({}), ask().with("stop", json!(["boats!"])), says(&START), "stop_sequence"),
        (json!({}), ask(), says(&START).delta(tool_call), "tool_call"),
        (json!({}), ask(), says(&START).delta(json!({ "reasoning": "hm" })), "reasoning"),
    ] {
        let mut sim = continuing(config);
        let call = sim.play("a", [script.then(Step::End)]).call(ask);
        assert_eq!((not_continued(call), call.route()), (Some(reason), vec!["a"]));
        assert_eq!((text(call), error(call).as_deref()), (START.concat(), Some("truncated")));
    }
}

#[test]
fn an_answer_that_has_used_up_its_cap_ends_with_length() {
    let mut sim = continuing(json!({}));
    let call =
        sim.play("a", [resets(&START)]).call(Ask::chat().prompt(10).with("max_tokens", json!(3)));
    assert_eq!((call.route(), not_continued(call)), (vec!["a"], Some("nothing_left")));
    assert_eq!(events(call).last().unwrap()["choices"][0]["finish_reason"], "length");
    assert_eq!((text(call), error(call)), (START.concat(), None));
}

#[test]
fn continuations_on_one_failing_server_stay_within_the_retry_budget() {
    let mut sim = continuing(json!({ "routing": { "fallback": [] } }));
    let calls = sim.play("a", [resets(&[WHOLE])]).traffic(&Ask::chat().prompt(10), 100, 10);
    let extra = calls.iter().map(|call| call.visits.len() - 1).sum::<usize>();
    assert!((15..=26).contains(&extra), "{extra} continuations");
}
