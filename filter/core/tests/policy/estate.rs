//! Several models and providers behind one proxy.

use serde_json::Value;

use crate::prelude::{test, *};

/// `coder` is served by `c`, with `b` as its fallback under another name.
fn with_coder(mut config: Value) -> Sim {
    config["backends"]["b"]["model"] = json!("hosted");
    config["rules"] =
        json!([{ "name": "code", "match": { "model": "coder" }, "routing": { "prefer": ["c"] } }]);
    Sim::new(config)
}

fn coder() -> Ask {
    Ask::chat().with("model", json!("coder"))
}

fn whole() -> Ask {
    Ask::chat().with("stream", json!(false))
}

fn answers_whole(after_ms: u64) -> Script {
    Script::silent()
        .wait(after_ms)
        .status(200, &[("content-type", "application/json")])
        .then(Step::Body(r#"{"choices":[]}"#.into()))
        .then(Step::End)
}

fn too_large(mut ask: Ask) -> Ask {
    ask.too_large = true;
    ask
}

#[test]
fn an_observed_call_reaches_its_own_model_however_that_fares() {
    for mut config in [json!({ "mode": "observe" }), json!({ "enforce_percent": 0 })] {
        config["routing"]["when_observing"] = json!("preferred");
        let mut sim = with_coder(config);
        sim.play("c", [Script::fails()]);
        assert!(sim.traffic(&coder(), 20, 100).iter().all(|call| call.route() == ["c"]));
        assert_eq!(sim.call(Ask::chat()).route(), ["a"]);
    }
}

#[test]
fn an_observed_call_keeps_envoys_route_unless_asked() {
    assert_eq!(with_coder(json!({ "mode": "observe" })).call(coder()).route(), ["a"]);
}

#[test]
fn a_large_prompt_is_routed_by_a_model_at_its_end_and_renamed() {
    let mut sim = with_coder(json!({ "max_request_size": "4MiB" }));
    sim.play("c", [Script::fails()]);
    let call = sim.call(coder().prompt(300_000));
    assert_eq!(call.route(), ["c", "b"]);
    assert!(call.edited_body.as_ref().unwrap().ends_with(r#""model":"hosted","stream":true}"#));
}

#[test]
fn a_body_past_the_limit_is_refused_only_if_its_routing_needs_it() {
    let mut sim = with_coder(json!({ "max_request_size": "1MiB" }));
    let call = sim.call(too_large(coder().prompt(300_000)));
    assert_eq!((call.result().0, call.header(":status")), ("request_too_large", Some("413")));
    assert!(call.visits.is_empty());

    let mut early = too_large(coder());
    let text = "word".repeat(300_000);
    early.raw_body = Some(format!(r#"{{"model":"coder","stream":true,"prompt":"{text}"}}"#).into());
    assert_eq!(sim.call(early).route(), ["c"]);

    let mut one_model = Sim::new(json!({ "max_request_size": "1MiB" }));
    assert_eq!(one_model.call(too_large(Ask::chat().prompt(300_000))).result().0, "ok");
}

#[test]
fn a_call_that_does_not_stream_fails_over_at_its_own_deadline() {
    let deadlines = json!({ "response": "2s", "response_per_1k_output": "1s" });
    for (cap, limit) in [(Value::Null, 2000.0), (json!(1500), 3500.0)] {
        let mut sim = Sim::new(json!({ "deadlines": deadlines }));
        sim.play("a", [Script::silent()]).play("b", [answers_whole(300)]);
        let call = sim.call(whole().with("max_tokens", cap));
        assert_eq!(call.timelines[0].outcome, "response_timeout");
        assert_eq!((call.route(), call.result()), (vec!["a", "b"], ("ok", limit + 300.0)));
    }
}

#[test]
fn the_response_deadline_leaves_streams_alone_and_is_off_by_default() {
    let mut sim = Sim::new(json!({ "deadlines": { "response": "2s" } }));
    sim.play("a", [Script::answers(100, 400)]);
    assert_eq!(sim.call(Ask::chat()).result(), ("ok", 8100.0));

    let mut sim = Sim::new(json!({}));
    sim.play("a", [answers_whole(9000)]);
    assert_eq!(sim.call(whole()).result(), ("ok", 9000.0));
}

#[test]
fn a_fallback_whose_key_fails_is_taken_out_until_it_works() {
    let backends = json!({ "a": { "max_concurrent": 1 }, "b": { "own_key": true } });
    let mut sim = Sim::new(json!({ "backends": backends, "deadlines": { "queue": "8s" } }));
    sim.play("b", [Script::error(401, &[], "Incorrect API key")]);
    let calls = sim.traffic(&Ask::chat(), 12, 100);
    assert!(calls.iter().all(|call| call.result().0 == "ok"));
    let on_b =
        calls.iter().flat_map(|it| &it.timelines).filter(|it| it.backend.as_deref() == Some("b"));
    assert_eq!(
        on_b.map(|it| it.choice.as_deref().unwrap()).collect::<Vec<_>>(),
        ["fallback", "probe"]
    );
    assert_eq!(calls[1].timelines[0].cause.as_deref(), Some("key_rejected"));
    assert_eq!(sim.health("b").state, "loaded");
    assert_eq!(sim.memory.metric(&["tokenclock_backend_key_rejected"]), 1);

    sim.play("b", [Script::healthy()]);
    sim.traffic(&Ask::chat(), 300, 300);
    assert_eq!(sim.health("b").state, "healthy");
}

#[test]
fn a_clients_own_bad_key_is_its_own_affair() {
    let mut sim = Sim::new(json!({}));
    sim.play("a", [Script::error(401, &[], "Incorrect API key")]);
    let calls = sim.traffic(&Ask::chat(), 12, 100);
    assert!(calls.iter().all(|it| it.route() == ["a"] && it.header(":status") == Some("401")));
    assert_eq!(sim.health("a").state, "healthy");
}

#[test]
fn calls_that_ask_for_no_answer_are_routed_and_renamed_like_chat() {
    for (path, task) in [
        ("/v1/embeddings", "embeddings"),
        ("/v1/rerank", "rerank"),
        ("/v1/messages/count_tokens", "token_count"),
        ("/v1/responses/compact", "compaction"),
    ] {
        let mut sim = with_coder(json!({ "max_output_tokens": 100 }));
        sim.play("c", [Script::fails()]).play("b", [answers_whole(10)]);
        let ask = Ask::posting(json!({ "model": "coder", "input": "a" })).header(":path", path);
        let call = sim.call(ask);
        assert_eq!((call.route(), call.last().task.as_deref()), (vec!["c", "b"], Some(task)));
        assert_eq!(call.edited_body.as_deref(), Some(r#"{"input":"a","model":"hosted"}"#));
    }
}

#[test]
fn a_backend_gets_only_the_apis_and_classes_that_it_takes() {
    let mut sim = Sim::new(json!({
        "backends": { "b": { "apis": ["chat"], "classes": ["interactive"] } },
        "routing": { "fallback": ["b", "c"] },
    }));
    sim.play("a", [Script::fails()]);
    let asks = [
        (Ask::chat(), "b"),
        (Ask::chat().header("x-tokenclock-class", "batch"), "c"),
        (Ask::chat().header(":path", "/v1/messages"), "c"),
    ];
    for (ask, fallback) in asks {
        assert_eq!(sim.call(ask).route().into_iter().find(|it| *it != "a"), Some(fallback));
    }
}

#[test]
fn a_call_that_no_backend_takes_is_told_so() {
    let only_chat = json!({ "apis": ["chat"] });
    let mut sim = Sim::new(json!({ "backends": { "a": only_chat, "b": only_chat } }));
    let call = sim.call(Ask::chat().header(":path", "/v1/messages"));
    assert_eq!((call.result(), call.header(":status")), (("no_backend", 0.0), Some("503")));
}

#[test]
fn one_models_load_does_not_hold_up_the_servers_other_models() {
    let mut sim = Sim::new(json!({ "routing": { "fallback": [] } }));
    sim.play("a", [Script::loading()]);
    let waiter = sim.send(0, coder());
    sim.run(50);
    sim.play("a", [Script::healthy()]);
    assert_eq!(sim.call(Ask::chat()).result(), ("ok", 500.0));
    sim.settle();
    assert_eq!(sim.calls[waiter].result().0, "ok");
}

#[test]
fn a_cap_is_added_under_the_name_that_the_backend_knows() {
    let backends = json!({ "a": { "cap_field": "max_tokens" } });
    let mut sim = Sim::new(json!({ "backends": backends, "max_output_tokens": 64 }));
    sim.play("a", [Script::healthy(), Script::fails()]);
    for field in ["max_tokens", "max_completion_tokens"] {
        let body = sim.call(Ask::chat()).edited_body.as_ref().unwrap();
        let expected = Ask::chat().with(field, json!(64)).body;
        assert_eq!(serde_json::from_str::<Value>(body).unwrap(), expected);
    }
}
