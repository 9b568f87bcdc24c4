//! Failures that do not look like one at first sight are seen, and never recorded as `ok`.

use crate::prelude::{test, *};

#[test]
fn an_error_in_a_whole_200_fails_over_however_it_is_split() {
    let body = r#" {"error":{"code":429,"message":"slow down"}}"#;
    for split in 1..body.len() {
        let (start, rest) = body.split_at(split);
        let script = Script::silent()
            .status(200, &[("content-type", "application/json")])
            .then(Step::Body(start.into()))
            .wait(10)
            .then(Step::Body(rest.into()))
            .then(Step::End);
        let mut sim = Sim::new(json!({}));
        let call = sim.play("a", [script]).call(Ask::chat().with("stream", json!(false)));
        assert_eq!(call.route(), ["a", "b"]);
        assert_eq!(call.timelines[0].cause.as_deref(), Some("throttled"));
    }
}

#[test]
fn a_compressed_request_that_accepts_events_has_a_first_token_deadline() {
    let mut ask =
        Ask::chat().header("content-encoding", "zstd").header("accept", "text/event-stream");
    ask.raw_body = Some(b"\x28\xb5\x2f\xfd".into());
    let mut sim = Sim::new(json!({}));
    let call = sim.play("a", [Script::silent()]).call(ask);
    assert_eq!((call.route(), call.result()), (vec!["a", "b"], ("ok", 1500.0)));
    assert_eq!(call.last().limited, ["request_compressed"]);
}

#[test]
fn an_unwritten_hold_lasts_as_long_as_each_attempts_first_token_deadline() {
    for first_token in [json!("32s"), json!(null)] {
        let deadlines =
            json!({ "first_token": first_token, "first_token_per_1k_input": "1s", "total": "1h" });
        let mut sim =
            Sim::new(json!({ "deadlines": deadlines, "routing": { "fallback": ["b", "c"] } }));
        sim.play("a", [Script::opens()])
            .play("b", [Script::opens().delta(json!({ "role": "assistant" }))]);
        let call = sim.call(Ask::chat().prompt(5000));
        assert_eq!((call.route(), call.result().0), (vec!["a", "b", "c"], "ok"));
    }
}

#[test]
fn an_unwritten_hold_lets_keep_alives_through_after_30_s() {
    let ping = |script: Script| script.wait(20_000).then(Step::Body(": ping\n\n".into()));
    let mut sim = Sim::new(json!({ "deadlines": { "first_token": "2m", "total": "1h" } }));
    let call = sim.play("a", [ping(ping(Script::opens())).token().finish()]).call(Ask::chat());
    assert_eq!(call.committed.as_ref().unwrap().0, 30_000.0);
}

#[test]
fn either_sdk_timeout_header_ends_the_hold_in_time() {
    for name in ["x-stainless-read-timeout", "x-stainless-timeout"] {
        let mut sim = Sim::new(json!({ "deadlines": { "first_token": "8s" } }));
        let call = sim.play("a", [Script::answers(6000, 20)]).call(Ask::chat().header(name, "5"));
        assert_eq!(call.committed.as_ref().unwrap().0, 4000.0);
    }
}

#[test]
fn traffic_leaves_a_failing_backend_under_a_rule_by_model_in_every_setup() {
    for setup in Setup::ALL {
        let rules =
            json!([{ "name": "m", "match": { "model": "m" }, "deadlines": { "stall": "1s" } }]);
        let mut sim = Sim::in_setup(setup, json!({ "rules": rules }));
        let calls = sim.play("a", [Script::fails()]).traffic(&Ask::chat(), 30, 100);
        assert_eq!(sent_to("a", calls), 3, "{setup:?}");
    }
}

#[test]
fn a_backend_that_sends_no_headers_is_overdue_in_every_setup() {
    for setup in Setup::ALL {
        let mut sim = Sim::in_setup(setup, json!({ "deadlines": { "first_token": "8s" } }));
        sim.traffic(&Ask::chat(), 10, 600);
        let calls = sim.play("a", [Script::silent()]).traffic(&Ask::chat(), 10, 400);
        assert_eq!(sent_to("a", calls), 4, "{setup:?}");
    }
}

#[test]
fn a_redirect_is_passed_on_but_is_not_ok() {
    for (setup, status) in Setup::ALL.into_iter().zip([301, 307, 308]) {
        let mut sim = Sim::in_setup(setup, json!({}));
        sim.play("a", [Script::silent().status(status, &[("location", "/new")]).then(Step::End)]);
        let call = sim.call(Ask::chat());
        assert_eq!((call.route(), call.header("location")), (vec!["a"], Some("/new")));
        assert_eq!((call.result().0, call.last().status), ("upstream_error", Some(status)));
    }
}
