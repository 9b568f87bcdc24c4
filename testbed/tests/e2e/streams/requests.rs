//! Requests reach the backend as they were sent, but for the changes that are configured.

use bytes::Bytes;
use futures_util::stream;
use tokenclock_core::wire::{Api, Dialect};

use super::exchange::{Case, patient, play};
use super::samples::{CHAT, SAMPLES};
use crate::support::*;

fn changes() -> Value {
    json!({"max_output_tokens": 64, "backends": {"a": {"model": "small"}, "b": {"model": "small"}}})
}

fn sending(name: &str, call: Call) -> Case {
    Case::new(name, CHAT.body).call(call)
}

#[tokio::test]
async fn the_model_and_the_cap_go_in_each_dialects_own_place() {
    let cases: Vec<_> = SAMPLES.iter().map(|sample| Case::of(sample, sample.body)).collect();
    let rig = patient(Setup::TwoHops).config(changes()).start().await;
    for exchange in play(&rig, &cases, 16).await {
        exchange.assert_healthy();
        let (sample, received) = (SAMPLES[exchange.index], &exchange.received);
        let cap = match sample.dialect {
            Api::Chat => "/max_completion_tokens",
            Api::Responses => "/max_output_tokens",
            Api::Gemini => "/generationConfig/maxOutputTokens",
            Api::Ollama => "/options/num_predict",
            Api::Tgi => "/parameters/max_new_tokens",
            Api::Interactions => "/generation_config/max_output_tokens",
            _ => "/max_tokens",
        };
        // Without a cap, a text completion stops at 16 tokens. One of 64 would lift that.
        let expected = (sample.dialect != Api::Completions).then_some(json!(64));
        assert_eq!(received.json().pointer(cap), expected.as_ref(), "{received:?}");
        assert_eq!(received.json()["model"], "small", "{received:?}");
        assert_eq!(received.path, sample.path.replace("/m:", "/small:"));
    }
}

#[tokio::test]
async fn a_cap_leaves_thinking_and_token_counts_valid() {
    let rig = patient(Setup::TwoHops).config(changes()).start().await;
    let claude = SAMPLES.iter().find(|sample| sample.dialect == Api::Anthropic).unwrap();
    let case = Case::of(claude, claude.body);
    rig.a.play(case.script);
    let thinking = json!({"type": "enabled", "budget_tokens": 8000});
    assert_served_by(
        &rig.call(&case.call.set("max_tokens", 16_000).set("thinking", thinking)).await,
        "a",
    );

    let path = "/v1/projects/p/locations/l/publishers/anthropic/models/count-tokens:rawPredict";
    let count = Call::chat().path(path).non_streaming();
    rig.a.play(Script::new().json(&json!({"input_tokens": 9})));
    assert_eq!(rig.call(&count).await.status, Some(200));

    let [capped, counted] = &rig.a.requests()[..] else { panic!("{:?}", rig.a.requests()) };
    let capped = capped.json();
    assert_eq!([&capped["max_tokens"], &capped["thinking"]["budget_tokens"]], [1025, 1024]);
    assert_eq!((counted.path.as_str(), &counted.body), (path, &count.payload()));
}

#[tokio::test]
async fn a_cap_that_does_not_fit_the_context_fails_no_call() {
    let long = Call::chat().prompt("word ".repeat(4000));
    for setup in Setup::GUARDED {
        let rig = patient(setup).config(json!({"max_output_tokens": 4096})).start().await;
        rig.a.play_with(|request| match request.json().get("max_completion_tokens") {
            Some(_) => Script::context_length(),
            None => healthy(),
        });
        assert_served_by(&rig.call(&long).await, "a");
    }
}

#[tokio::test]
async fn what_only_looks_like_an_llm_call_passes_once_and_unchanged() {
    let post = |path, body| Call::new(Dialect::Opaque, path, body);
    let created = || Script::new().status(201).header("content-type", "application/json").body("");
    let cases = [
        (post("/api/generate", json!({"report": 7})), created(), 201),
        (post("/api/generate", json!({})).raw_body(""), created(), 201),
        (post("/api/surveys/42/responses", json!({"answers": [1]})), created(), 201),
        (post("/v1/messages", json!({"to": "+15550100"})), Script::error(503), 503),
    ];
    for setup in Setup::GUARDED {
        let rig = patient(setup).config(changes()).start().await;
        for (index, (call, answer, status)) in cases.iter().enumerate() {
            rig.a.play(answer.clone());
            let reply = rig.call(call).await;
            assert_eq!(reply.status, Some(*status), "{setup:?} {call:?}: {reply:?}");
            let requests = rig.a.requests();
            assert_eq!((requests.len(), &requests[index].body), (index + 1, &call.payload()));
        }
    }
}

#[tokio::test]
async fn odd_requests_are_left_for_the_backend_to_judge() {
    let latin1 = b"caf\xe9 \xff";
    let with_body = |name, body: Vec<u8>| sending(name, Call::chat().raw_body(body));
    let odd_headers = ["x-note", "x-tenant", "user-agent", "traceparent", "content-type"];
    let odd_headers =
        odd_headers.iter().fold(Call::chat().model("small").set("max_tokens", 1), |call, name| {
            call.header(*name, latin1)
        });
    let odd_answer = |script: Script| {
        let names = ["x-note", "retry-after", "x-ratelimit-remaining-tokens", "request-id"];
        names.iter().fold(script, |script, name| script.header(name, latin1))
    };
    let deep = format!(
        r#"{{"model":"small","max_tokens":1,"messages":{}{}}}"#,
        "[".repeat(10_000),
        "]".repeat(10_000)
    );
    let cases = [
        sending("headers that are not UTF-8", odd_headers).then(odd_answer),
        with_body("empty", Vec::new()),
        with_body("not JSON", latin1.into()),
        with_body("cut short", br#"{"model":"big","stream":true,"messages":[{"#.into()),
        with_body("deep", deep.into()),
        with_body("deep and open", r#"{"content":"#.repeat(10_000).into()),
    ];
    for setup in Setup::GUARDED {
        let tenants = json!({"admission": {"tenant_header": "x-tenant", "max_per_tenant": 100}});
        let rig = patient(setup).config(changes()).config(tenants).start().await;
        for exchange in play(&rig, &cases, 8).await {
            exchange.assert_healthy();
            assert!(exchange.received.body == cases[exchange.index].call.payload(), "{exchange}");
            if exchange.index == 0 {
                assert_eq!(exchange.received.headers["x-note"].as_bytes(), latin1);
                assert_eq!(exchange.reply.headers["x-note"].as_bytes(), latin1);
            }
        }
        let overflowing = Call::chat().header(header::BUDGET, "18446744073709551615s 1000000000ns");
        assert_refused(&rig.call(&overflowing).await, 400, Outcome::InvalidHeader);
    }
}

#[tokio::test]
async fn a_request_too_large_to_hold_is_served_unchanged() {
    let prompt = |bytes: usize| Call::chat().prompt("word ".repeat(bytes / 5));
    let cases = [
        sending("fits", prompt(1_000_000)),
        sending("just over", prompt(1 << 20)),
        sending("3 MB", prompt(3_000_000)),
    ];
    for setup in Setup::GUARDED {
        let rig = patient(setup).config(changes()).alone().start().await;
        for exchange in play(&rig, &cases, 2).await {
            exchange.assert_healthy();
            let (received, is_too_large) = (&exchange.received, exchange.index > 0);
            assert_eq!(exchange.is_limited("request_too_large"), is_too_large, "{exchange}");
            assert_eq!(
                received.body == cases[exchange.index].call.payload(),
                is_too_large,
                "{exchange}"
            );
            assert!(exchange.timeline.first_token_ms.is_some(), "{exchange}");
        }

        // With no length in its headers, the filter learns only on the way that it cannot hold it.
        // In one hop, Envoy 1.36 may refuse it first: its routes cannot lift a filter's limit.
        let server = rig.envoy.admin("/server_info").await.unwrap();
        if setup != Setup::TwoHops && server.contains("/1.36.") {
            continue;
        }
        rig.a.play(healthy());
        let (call, seen) = (&cases[2].call, rig.a.counts().requests);
        let pieces: Vec<_> = call
            .payload()
            .chunks(100_000)
            .map(Bytes::copy_from_slice)
            .map(std::io::Result::Ok)
            .collect();
        let request = rig
            .request(reqwest::Method::POST, CHAT.path)
            .body(reqwest::Body::wrap_stream(stream::iter(pieces)));
        assert_served_by(&tokenclock::client::time(request, call).await, "a");
        assert!(rig.a.requests()[seen].body == call.payload(), "{setup:?}");
    }
}
