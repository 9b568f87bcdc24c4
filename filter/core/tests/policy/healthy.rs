//! What is slow, quiet or unusual but healthy is served, and counts against no backend.

use tokenclock_core::client::Change;

use crate::prelude::{test, *};

fn with_tools() -> Ask {
    Ask::chat().with("tools", json!([{ "type": "function", "function": { "name": "f" } }]))
}

fn whole_tool_call(script: Script) -> Script {
    let call = json!([{ "index": 0, "id": "c", "function": { "name": "f", "arguments": "{}" } }]);
    script.delta(json!({ "tool_calls": call })).finish()
}

#[test]
fn silence_before_a_tool_call_runs_on_the_tool_call_stall_and_is_no_load() {
    for setup in Setup::ALL {
        let deadlines =
            json!({ "tool_call_stall": "4s", "min_tokens_per_second": 5, "rate_window": "1s" });
        let mut sim = Sim::in_setup(setup, json!({ "deadlines": deadlines }));
        let text = || Script::opens().wait(100).token().gaps(10, &[20]);
        sim.play("a", [whole_tool_call(text().wait(3000))]);
        let calls = sim.traffic(&with_tools(), 10, 700);
        assert!(calls.iter().all(|call| call.result() == ("ok", 3300.0)), "{setup:?}");
        assert_eq!(sim.health("a").gap_cv, Some(0.0));

        assert_eq!(sim.play("a", [text()]).call(with_tools()).result(), ("stall_timeout", 4300.0));
        assert_eq!(sim.call(Ask::chat()).result(), ("stall_timeout", 800.0));
    }
}

#[test]
fn a_trickle_of_text_is_cut_although_the_request_offers_tools() {
    let deadlines = json!({ "min_tokens_per_second": 5, "rate_window": "1s" });
    let mut sim = Sim::new(json!({ "deadlines": deadlines }));
    sim.play("a", [Script::opens().wait(100).token().gaps(9, &[700]).finish()]);
    assert_eq!(sim.call(with_tools()).result(), ("slow_stream", 1500.0));
}

#[test]
fn a_first_token_after_hidden_reasoning_or_with_a_tool_call_is_no_load() {
    let reasons = Ask::chat().with("reasoning_effort", json!("high"));
    let tool_first = whole_tool_call(Script::opens().wait(900));
    for (ask, script) in [(reasons, Script::answers(900, 20)), (with_tools(), tool_first)] {
        let mut sim = Sim::new(json!({ "retry": { "early_failover": true } }));
        sim.traffic(&Ask::chat(), 10, 600);
        let calls = sim.play("a", [script]).traffic(&ask, 20, 300);
        assert!(calls.iter().all(|call| call.route() == ["a"]));
    }
}

#[test]
fn a_paused_upload_is_served_and_gives_up_its_slot_meanwhile() {
    for setup in Setup::ALL {
        let config =
            json!({ "backends": { "a": { "max_concurrent": 1 } }, "routing": { "fallback": [] } });
        let mut sim = Sim::in_setup(setup, config);
        let paused = sim.send(0, Ask::chat().prompt(25_000).pausing_upload(5000));
        // Drop-in cannot wait for the body before it takes the slot.
        let wait = if setup == Setup::DropIn { 1000.0 } else { 0.0 };
        assert_eq!(sim.call(Ask::chat()).result(), ("ok", wait + 500.0));
        sim.run(4200 - wait as u64 + 400);
        assert_eq!(sim.status().backends[0].in_flight, 1);
        sim.settle();
        assert_eq!(sim.calls[paused].result(), ("ok", 5500.0));
        assert_eq!(sim.status().backends[0].in_flight, 0);
    }
}

#[test]
fn an_upload_that_has_stopped_gets_a_408_and_no_backend_is_blamed() {
    for (setup, tokens) in Setup::ALL.into_iter().flat_map(|it| [(it, 10), (it, 25_000)]) {
        let mut sim = Sim::in_setup(setup, json!({ "deadlines": { "upload": "3s" } }));
        for call in sim.traffic(&Ask::chat().prompt(tokens).pausing_upload(9000), 5, 100) {
            assert_eq!(call.result(), ("upload_timeout", 3000.0));
            assert_eq!((call.header(":status"), call.timelines.len()), (Some("408"), 1));
        }
        assert_eq!(sim.health("a").state, "healthy");
    }
}

#[test]
fn a_proxy_that_stands_still_cuts_nothing_and_blames_nobody() {
    let mut sim = Sim::new(json!({}));
    sim.traffic(&Ask::chat(), 5, 600);
    sim.play("a", [Script::opens().wait(100).token().gaps(300, &[20]).finish()]);
    for _ in 0..10 {
        sim.send(0, Ask::chat());
        sim.run(30);
    }
    sim.stand_still(4000);
    sim.settle();
    assert!(sim.calls.iter().all(|call| call.last().outcome == "ok" && call.route() == ["a"]));
    let health = sim.health("a");
    assert_eq!((health.gap_cv, health.first_token_ms), (Some(0.0), Some(100.0)));
}

#[test]
fn a_stall_is_still_caught_after_a_standstill() {
    let mut sim = Sim::new(json!({}));
    let call = sim.play("a", [Script::opens().wait(100).token()]).send(0, Ask::chat());
    sim.run(200);
    sim.stand_still(4000);
    sim.settle();
    assert_eq!(sim.calls[call].result(), ("stall_timeout", 4700.0));
}

#[test]
fn slots_outlast_a_standstill_that_is_longer_than_their_lease() {
    let config = json!({
        "backends": { "a": { "max_concurrent": 4 } },
        "routing": { "fallback": [] },
        "deadlines": { "queue": "1m", "total": "1m" },
    });
    let mut sim = Sim::new(config.clone());
    sim.add_worker(config);
    sim.play("a", [Script::opens().wait(100).token().gaps(50, &[200]).finish()]);
    (0..12).for_each(|index| _ = sim.send(index % 2, Ask::chat()));
    sim.run(500);
    sim.stand_still(6000);
    sim.run(3000);
    assert_eq!(sent_to("a", &sim.calls), 4);
}

#[test]
fn silence_after_more_than_the_buffers_hold_may_be_the_clients_and_is_not_blamed() {
    let text = json!({ "content": "word ".repeat(60_000) });
    let mut sim = Sim::new(json!({ "buffer_limit": "256KiB" }));
    for call in sim.play("a", [Script::opens().delta(text)]).traffic(&Ask::chat(), 5, 600) {
        assert_eq!((call.route(), call.result()), (vec!["a"], ("stall_timeout", 500.0)));
        assert_eq!(call.last().limited, ["slow_reader", "no_error_event"]);
    }
    assert_eq!(sim.health("a").state, "healthy");
}

#[test]
fn a_cap_that_the_backend_refuses_is_dropped_once() {
    let too_long = || Script::error(400, &[], "This model's maximum context length is 8192 tokens");
    let mut sim = Sim::new(json!({ "max_output_tokens": 4096 }));
    let call = sim.play("a", [too_long(), Script::healthy()]).call(Ask::chat().prompt(5000));
    assert_eq!((call.route(), call.result().0), (vec!["a", "a"], "ok"));
    assert_eq!(
        (&call.edited_body, &call.last().limited[..]),
        (&None, &["cap_not_added".into()][..])
    );

    let call = sim.play("a", [too_long()]).call(Ask::chat().prompt(9000));
    assert_eq!((call.route(), call.header(":status")), (vec!["a", "a"], Some("400")));
}

#[test]
fn without_retries_a_cap_is_left_out_only_near_a_usual_context_size() {
    for (cap, prompt, added) in [
        (4096, 10, true),
        (4096, 5000, false),
        (4096, 50_000, true),
        (256, 5000, true),
        (256, 8100, false),
    ] {
        let mut sim = Sim::in_setup(Setup::Held, json!({ "max_output_tokens": cap }));
        let call = sim.call(Ask::chat().prompt(prompt));
        assert_eq!(call.edited_body.is_some(), added, "{cap} {prompt}");
        assert_eq!(call.last().limited.is_empty(), added);
    }
}

#[test]
fn a_signed_request_is_only_routed() {
    let config = json!({ "max_output_tokens": 5, "backends": { "a": { "model": "other" } } });
    let ask = Ask::chat().header("accept-encoding", "gzip").header("x-tokenclock-budget", "5s");
    for (name, value, is_signed) in [
        ("authorization", "AWS4-HMAC-SHA256 Credential=a, SignedHeaders=host, Signature=b", true),
        ("authorization", r#"Signature version="1",keyId="a""#, true),
        ("authorization", "bce-auth-v1/key/2027-01-01T00:00:00Z/1800/host/ab", true),
        ("signature-input", r#"sig1=("@path")"#, true),
        ("content-digest", "sha-256=:YQ==:", true),
        (":path", "/v1/chat/completions?X-Amz-Signature=ab", true),
        ("authorization", "Bearer sk-hmac-signature", false),
        ("authorization", "sk-hmac", false),
    ] {
        let mut sim = Sim::new(config.clone());
        let call = sim.call(ask.clone().header(name, value));
        let only_routed = call.forwarded == [Change::Set("x-tokenclock-backend", "a".into())];
        assert_eq!((only_routed, call.edited_body.is_none()), (is_signed, is_signed), "{value}");
        assert_eq!(call.last().limited == ["request_signed"], is_signed);
    }
}

#[test]
fn only_a_stream_loses_its_compression() {
    let identity = Change::Set("accept-encoding", "identity".into());
    let sdk = Ask::chat().header("accept-encoding", "gzip").header("accept", "application/json");
    for setup in Setup::ALL {
        let mut sim = Sim::in_setup(setup, json!({}));
        for tokens in [10, 25_000] {
            let whole = sdk.clone().with("stream", json!(false)).prompt(tokens);
            assert!(!sim.call(whole).forwarded.contains(&identity), "{setup:?} {tokens}");
            let stream = sdk.clone().header("accept", "text/event-stream").prompt(tokens);
            assert!(sim.call(stream).forwarded.contains(&identity), "{setup:?} {tokens}");
        }
    }
}

#[test]
fn a_reply_in_place_of_a_held_response_keeps_its_cors_headers() {
    let headers = [
        ("content-type", "text/event-stream"),
        ("access-control-allow-origin", "https://app.test"),
        ("vary", "origin"),
        ("vary", "accept"),
    ];
    let mut sim = Sim::in_setup(Setup::Held, json!({}));
    let call = sim.play("a", [Script::silent().status(200, &headers)]).call(Ask::chat());
    assert_eq!(call.header(":status"), Some("504"));
    assert_eq!(call.header("access-control-allow-origin"), Some("https://app.test"));
    assert_eq!(call.header("vary"), Some("origin, accept"));
}

#[test]
fn a_success_that_is_no_200_passes_once() {
    let mut sim = Sim::new(json!({}));
    sim.play(
        "a",
        [Script::silent().status(201, &[("content-type", "application/json")]).then(Step::End)],
    );
    let call = sim.call(Ask::chat());
    assert_eq!((call.route(), call.header(":status")), (vec!["a"], Some("201")));
}

#[test]
fn a_stream_that_was_not_expected_has_its_whole_first_token_deadline() {
    let mut script = Script::silent().wait(3000);
    script.0.extend(Script::answers(900, 20).0);
    let mut sim = Sim::new(json!({}));
    let call = sim.play("a", [script]).call(Ask::chat().with("stream", json!(false)));
    assert_eq!((call.route(), call.result()), (vec!["a"], ("ok", 4300.0)));
}
