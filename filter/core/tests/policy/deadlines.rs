use tokenclock_core::client::Change;

use crate::prelude::{test, *};

fn alone(deadlines: serde_json::Value) -> Sim {
    Sim::new(json!({ "routing": { "fallback": [] }, "deadlines": deadlines }))
}

fn tool_call() -> serde_json::Value {
    json!({ "tool_calls": [{ "index": 0, "id": "1", "function": { "name": "f", "arguments": "{" } }] })
}

#[test]
fn headers_a_role_and_comments_are_not_a_first_token() {
    let mut sim = alone(json!({}));
    let opening = Script::opens().delta(json!({ "role": "assistant", "content": "" }));
    let pings = (0..50).fold(opening, |it, _| it.wait(100).then(Step::Body(": ping\n\n".into())));
    let call = sim.play("a", [pings]).call(Ask::chat());
    assert_eq!(call.result(), ("first_token_timeout", 1000.0));
    assert_eq!(call.header(":status"), Some("504"));
    assert_eq!(call.header("x-tokenclock-reason"), Some("first_token_timeout"));
}

#[test]
fn output_that_comes_exactly_at_its_deadlines_is_in_time() {
    let script = Script::opens().wait(1000).token().gaps(3, &[500]).finish();
    assert_eq!(alone(json!({})).play("a", [script]).call(Ask::chat()).result(), ("ok", 2500.0));
}

#[test]
fn the_stall_clock_runs_from_the_last_token() {
    let mut sim = alone(json!({}));
    let call = sim.play("a", [Script::opens().wait(800).token().gaps(2, &[400])]).call(Ask::chat());
    assert_eq!(call.result(), ("stall_timeout", 2100.0));
    assert_eq!(call.committed.as_ref().unwrap().0, 800.0);
    assert!(call.cut_with.as_ref().unwrap().contains("backend a sent no output for 500ms"));
    assert_eq!(call.verdicts(), ["committed"]);
}

#[test]
fn an_open_tool_call_has_its_own_stall_and_no_rate_floor() {
    let mut sim =
        alone(json!({ "tool_call_stall": "4s", "min_tokens_per_second": 5, "rate_window": "1s" }));
    let call = sim.play("a", [Script::opens().wait(100).delta(tool_call())]).call(Ask::chat());
    assert_eq!(call.result(), ("stall_timeout", 4100.0));
}

#[test]
fn the_rate_floor_cuts_a_trickle_but_not_a_stream_exactly_on_it() {
    let mut sim = alone(json!({ "min_tokens_per_second": 5, "rate_window": "2s" }));
    assert_eq!(
        sim.play("a", [Script::answers(100, 400)]).call(Ask::chat()).result(),
        ("slow_stream", 2100.0)
    );
    assert_eq!(
        sim.play("a", [Script::answers(100, 200)]).call(Ask::chat()).result(),
        ("ok", 4100.0)
    );
}

#[test]
fn events_that_each_hold_a_sentence_are_not_a_trickle() {
    let mut sim = alone(json!({ "min_tokens_per_second": 5, "rate_window": "2s" }));
    let sentence = json!({ "content": "A whole sentence comes in each of these events." });
    let script = (0..12).fold(Script::opens(), |it, _| it.wait(400).delta(sentence.clone()));
    assert_eq!(sim.play("a", [script.finish()]).call(Ask::chat()).result().0, "ok");
}

#[test]
fn the_first_token_allowance_grows_with_the_prompt_and_learns_from_usage() {
    let mut sim = alone(json!({ "first_token_per_1k_input": "100ms" }));
    let allowed = |sim: &mut Sim| {
        let call = sim.call(Ask::chat().prompt(20_000));
        (call.last().deadlines.unwrap().first_token_ms.unwrap() / 100.0).round() * 100.0
    };
    let usage =
        json!({ "choices": [], "usage": { "prompt_tokens": 40_000, "completion_tokens": 1 } });
    sim.play("a", [Script::opens().token().event(usage).finish()]);
    assert_eq!([allowed(&mut sim), allowed(&mut sim)], [3000.0, 5000.0]);
}

#[test]
fn a_backends_own_first_token_only_lengthens_the_rules() {
    let backends = json!({ "a": { "first_token": "10ms" }, "b": { "first_token": "3s" } });
    let mut sim = Sim::new(json!({ "backends": backends }));
    let call = sim.play("a", [Script::silent()]).play("b", [Script::silent()]).call(Ask::chat());
    assert_eq!(call.result(), ("first_token_timeout", 4000.0));
}

#[test]
fn a_call_that_does_not_stream_has_only_total() {
    let mut sim = alone(json!({}));
    let call = sim.play("a", [Script::silent()]).call(Ask::chat().with("stream", json!(false)));
    assert_eq!(call.result(), ("total_timeout", 10_000.0));
    assert_eq!(call.header("x-should-retry"), Some("false"));
}

#[test]
fn a_budget_only_shortens_total_and_goes_upstream_less_the_time_spent() {
    let mut sim = Sim::new(json!({}));
    sim.play("a", [Script::silent()]).play("b", [Script::opens().token().gaps(100, &[400])]);
    let call = sim.call(Ask::chat().header("x-tokenclock-budget", "3s"));
    assert_eq!(call.result(), ("total_timeout", 3000.0));
    assert!(call.forwarded.contains(&Change::Set("x-tokenclock-budget", "2000ms".into())));
    let call = sim.call(Ask::chat().header("x-tokenclock-budget", "1h"));
    assert_eq!(call.result(), ("total_timeout", 10_000.0));
}

#[test]
fn holding_ends_at_its_bound_or_before_the_clients_read_timeout() {
    let mut sim = alone(json!({ "first_token": "8s", "hold": "3s" }));
    sim.play("a", [Script::opens()]);
    for (ask, released) in
        [(Ask::chat(), 3000.0), (Ask::chat().header("x-stainless-read-timeout", "2"), 1600.0)]
    {
        let call = sim.call(ask);
        assert_eq!(call.committed.as_ref().unwrap().0 - call.arrived, released);
        assert_eq!(call.result(), ("first_token_timeout", 8000.0));
    }
}

#[test]
fn a_cold_backend_gets_the_model_load_allowance_once() {
    let mut sim = Sim::new(json!({
        "backends": { "a": { "cold_after": "1m" } }, "deadlines": { "model_load": "5s" },
    }));
    sim.play("a", [Script::answers(3000, 20)]);
    assert_eq!(sim.call(Ask::chat()).route(), ["a"]);
    assert_eq!(sim.call(Ask::chat()).route(), ["a", "b"]);
    sim.run(61_000);
    assert_eq!(sim.call(Ask::chat()).route(), ["a"]);
    assert_eq!(sim.health("a").first_token_ms, None);
}

#[test]
fn all_who_wait_for_a_model_share_one_clock_and_one_poller() {
    let mut sim = alone(json!({ "model_load": "2s" }));
    sim.play("a", [Script::loading()]);
    let calls = sim.traffic(&Ask::chat(), 10, 100);
    let ends: Vec<_> = calls.iter().map(|it| (it.result().0, it.ended)).collect();
    assert_eq!(ends[1..], [("model_load_timeout", Some(2010.0)); 9]);
    // The first has the poll that is due just then, and awaits its answer.
    assert_eq!(
        (ends[0], calls[0].visits.last().unwrap().1),
        (("model_load_timeout", Some(2020.0)), 2010.0)
    );
    let polls: usize = calls.iter().map(|call| call.visits.len()).sum();
    assert!((6..=9).contains(&polls), "{polls} polls in 2 s");
}

#[test]
fn a_whole_answer_on_a_connection_left_open_is_a_success() {
    let mut script = Script::answers(100, 20);
    script.0.pop();
    let mut sim = alone(json!({}));
    let call = sim.play("a", [script]).call(Ask::chat());
    assert_eq!(call.result(), ("ok", 1000.0));
    assert_eq!(
        (call.cut_with.as_deref(), &call.last().limited),
        (Some(""), &vec!["left_open".into()])
    );
}

#[test]
fn observing_records_the_first_deadline_and_lets_the_stream_finish() {
    let mut sim = Sim::new(json!({ "mode": "observe" }));
    let call = sim.play("a", [Script::answers(3000, 600)]).call(Ask::chat());
    assert_eq!(call.result(), ("first_token_timeout", 15_000.0));
    assert_eq!(call.last().observed_outcome.as_deref(), Some("ok"));
    assert_eq!(
        (call.route(), call.verdicts(), &call.cut_with),
        (vec!["a"], vec!["failover"], &None)
    );
}

#[test]
fn a_stream_writes_to_shared_data_by_the_window_and_the_second_not_by_the_token() {
    let mut sim = alone(json!({ "total": "1m" }));
    sim.play("a", [Script::opens().token().gaps(3200, &[5]).finish()]).call(Ask::chat());
    assert!(sim.memory.writes.get() < 100 + 16 + 10, "{}", sim.memory.writes.get());
}
