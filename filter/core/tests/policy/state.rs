//! A call that refers to what one target has made goes to that target.

use serde_json::Value;
use tokenclock_core::client::Change;
use tokenclock_core::names::Cause;

use crate::pools::{HOSTS, steered, warm};
use crate::prelude::{test, *};

fn asking(keys: Value) -> Ask {
    let ask = Ask::posting(keys).header(":path", "/v1/responses");
    ask.with("model", json!("m")).with("stream", json!(true))
}

fn created(by: &str) -> Script {
    Script::opens()
        .event(json!({ "type": "response.created", "response": { "id": format!("resp_{by}") } }))
}

fn finishing(script: Script, by: &str) -> Script {
    let item = |text: &str| json!({ "type": "reasoning", "id": format!("rs_{by}"), "encrypted_content": format!("{text} {by}") });
    let output = json!([item("again"), { "type": "message", "id": format!("msg_{by}") }]);
    script
        .event(json!({ "type": "response.output_item.done", "item": item("once") }))
        .event(json!({ "type": "response.output_text.delta", "delta": "a" }))
        .wait(400)
        .event(json!({ "type": "response.completed", "response": { "id": format!("resp_{by}"), "output": output } }))
        .then(Step::End)
}

fn makes(by: &str) -> Script {
    finishing(created(by).wait(100), by)
}

/// The ways to refer to an answer of [`makes`].
fn references(by: &str) -> [Ask; 5] {
    let reasoning = |text| json!({ "input": [{ "type": "reasoning", "encrypted_content": format!("{text} {by}") }] });
    let path = format!("/v1/responses/resp_{by}?stream=true");
    [
        asking(json!({ "previous_response_id": format!("resp_{by}"), "input": "and?" })),
        asking(reasoning("once")),
        asking(reasoning("again")),
        asking(json!({ "input": [{ "type": "item_reference", "id": format!("msg_{by}") }] })),
        asking(json!({})).header(":method", "GET").header(":path", &path),
    ]
}

/// `a` has one slot. Both backends have made a response.
fn after_both(config: Value) -> Sim {
    let mut sim = Sim::new(config);
    sim.play("a", [makes("a")]).play("b", [makes("b")]);
    let calls = sim.traffic(&asking(json!({ "input": "hello" })), 2, 0);
    assert_eq!([calls[0].route(), calls[1].route()], [["a"], ["b"]]);
    sim
}

fn one_slot() -> Value {
    json!({ "backends": { "a": { "max_concurrent": 1 } } })
}

#[test]
fn the_maker_serves_whichever_way_the_call_refers_to_it() {
    for maker in ["a", "b"] {
        for ask in references(maker) {
            let mut sim = after_both(one_slot());
            let call = sim.call(ask);
            assert_eq!((call.route(), call.last().choice.as_deref()), (vec![maker], Some("state")));
        }
    }
}

#[test]
fn it_waits_for_a_busy_maker_and_retries_on_one_that_failed() {
    for ask in references("a").into_iter().chain(references("nobody")) {
        let mut sim = after_both(one_slot());
        sim.send(0, asking(json!({ "input": "first" })));
        let call = sim.call(ask.clone());
        assert_eq!((call.route(), call.last().queue_ms), (vec!["a"], Some(500.0)));
        let call = sim.play("a", [Script::error(503, &[], "busy"), makes("a")]).call(ask);
        assert_eq!((call.route(), call.result().0), (vec!["a", "a"], "ok"));
    }
}

#[test]
fn a_conversation_stays_where_it_was_served_even_once_that_is_drained() {
    let mut sim = after_both(one_slot());
    let ask = |conversation| asking(json!({ "conversation": conversation, "input": "hello" }));
    assert_eq!(sim.call(ask(json!("conv_1"))).route(), ["a"]);
    sim.add_worker(json!({ "backends": { "a": { "drain": true } } }));
    assert_eq!(sim.call(ask(json!({ "id": "conv_1" }))).route(), ["a"]);
    assert_eq!(sim.call(ask(json!("conv_2"))).route(), ["b"]);
}

#[test]
fn a_whole_answer_is_asked_for_uncompressed_where_its_id_must_be_read() {
    let whole = |by: &str| {
        let body = json!({ "id": format!("resp_{by}"), "object": "response", "output": [] });
        let script =
            Script::silent().wait(100).status(200, &[("content-type", "application/json")]);
        script.then(Step::Body(body.to_string())).then(Step::End)
    };
    let mut sim = Sim::new(one_slot());
    sim.play("a", [whole("a")]).play("b", [whole("b")]);
    let ask = asking(json!({ "input": "hello" })).with("stream", json!(false));
    let identity = Change::Set("accept-encoding", "identity".into());
    let calls = sim.traffic(&ask.header("accept-encoding", "gzip"), 2, 0);
    assert_eq!([0, 1].map(|call| calls[call].forwarded.contains(&identity)), [false, true]);
    assert_eq!(sim.call(references("b")[0].clone()).route(), ["b"]);
}

#[test]
fn shared_state_lifts_this() {
    let mut config = one_slot();
    config["routing"] = json!({ "shared_state": true });
    let mut sim = after_both(config);
    sim.send(0, asking(json!({ "input": "first" })));
    assert_eq!(sim.call(references("a")[0].clone()).route(), ["b"]);
}

#[test]
fn encrypted_content_in_other_dialects_ties_a_call_to_nothing() {
    let content = json!([{ "type": "web_search_result", "encrypted_content": "x" }]);
    let ask = Ask::chat().with("messages", json!([{ "role": "user", "content": content }]));
    assert_eq!(Sim::new(json!({})).play("a", [Script::fails()]).call(ask).route(), ["a", "b"]);
}

#[test]
fn in_a_pool_it_goes_to_the_replica_and_waits_for_that_ones_slot() {
    let mut sim =
        warm(steered(json!({ "backends": { "a": { "max_concurrent_per_replica": 1 } } })));
    HOSTS.iter().for_each(|host| _ = sim.play(host, [makes(host)]));
    sim.traffic(&asking(json!({ "input": "hello" })), 4, 0);
    for host in HOSTS {
        let calls = sim.traffic(&references(host)[0], 3, 0);
        assert!(calls.iter().all(|call| call.route() == [host]));
        assert_eq!(calls[2].last().queue_ms, Some(1000.0));
        assert_eq!(calls[2].last().replica_choice.as_deref(), Some("state"));
    }
    let call = sim.play("a2", [Script::fails(), makes("a2")]).call(references("a2")[1].clone());
    assert_eq!((call.route(), call.result().0), (vec!["a2", "a2"], "ok"));
}

#[test]
fn the_table_has_a_fixed_size() {
    let mut sim = Sim::new(json!({}));
    let ids = |call: usize| {
        (0..16).fold(created("a"), |script, it| {
        script.event(json!({ "type": "response.in_progress", "response": { "id": format!("{call} {it}") } }))
    })
    };
    for call in 0..8000 {
        sim.play("a", [finishing(ids(call), "a")]).call(asking(json!({ "input": "x" })));
        sim.calls.clear();
    }
    let (keys, bytes, _) = sim.memory.size();
    assert!(keys < 2060 && bytes < 1_400_000, "{keys} {bytes}");
}

#[test]
fn a_background_call_may_queue_past_the_first_token_deadline_and_is_started_once() {
    let ask = asking(json!({ "input": "hello", "background": true }));
    let mut sim = Sim::new(json!({ "retry": { "early_failover": true } }));
    sim.play("b", [makes("b")]);
    let call = sim.play("a", [finishing(created("a").wait(7000), "a")]).call(ask.clone());
    assert_eq!((call.route(), call.result().0), (vec!["a"], "ok"));
    assert_eq!(call.committed.as_ref().unwrap().0, 0.0);

    let reset = Script::opens().then(Step::Reset(Cause::Connection));
    for script in [Script::silent(), Script::fails(), reset] {
        let mut sim = Sim::new(json!({}));
        let call = sim.play("a", [script]).call(ask.clone());
        assert_eq!((call.route(), call.verdicts()[0]), (vec!["a"], "not_retriable"));
    }
    assert_eq!(
        sim.play("a", [Script::silent()]).call(ask.clone()).header("x-should-retry"),
        Some("false")
    );
    let refused = Script::silent().then(Step::Reset(Cause::Refused));
    assert_eq!(sim.play("a", [refused]).call(ask).route(), ["a", "b"]);
}
