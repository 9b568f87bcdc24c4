//! A broken answer is finished by another backend, or ends with its first fault.

use std::collections::BTreeSet;

use tokenclock::mock::OnPrefill;
use tokenclock_core::wire::Dialect;

use super::*;

#[tokio::test]
async fn after_each_kind_of_break_the_client_sees_one_answer() {
    for http2 in [false, true] {
        let rig = relay(story()).http2(http2).start().await;
        let call = Call::chat().set("stream_options", json!({ "include_usage": true }));
        let outcomes = ["stall_timeout", "upstream_error", "truncated", "upstream_error"];
        for (index, (how, outcome)) in BREAKS.into_iter().zip(outcomes).enumerate() {
            rig.a.play(story().breaks_after(5, how));
            let reply = rig.call(&call).await;

            assert_whole(&reply);
            let events = events(&reply);
            let ids: BTreeSet<_> = events.iter().map(|event| event["id"].as_str()).collect();
            let roles = events.iter().filter(|it| it["choices"][0]["delta"]["role"].is_string());
            assert_eq!(
                (ids.len(), roles.count(), reply.text().matches("[DONE]").count()),
                (1, 1, 1)
            );
            let usage = (Some(Script::CONTINUABLE_INPUT_TOKENS), Some(LENGTH as u64));
            assert_eq!((reply.usage.input, reply.usage.output), usage);
            let timelines = rig.timelines(2 * index + 2).await.split_off(2 * index);
            let expected = [format!("first {outcome} continued"), "continuation ok".into()];
            assert_eq!(attempts(timelines), expected);
        }
        let sent = rig.b.requests().pop().unwrap();
        assert_eq!(sent.json()["messages"][1]["content"], Script::continuable_text(5));
        assert_eq!((sent.header(header::RELAY), sent.header(header::REPLICA)), (None, None));
        assert!(!rig.envoy.log().contains("word1") && !rig.envoy.access_log().contains("word1"));
        assert_nothing_is_left(&rig).await;
    }
}

#[tokio::test]
async fn each_dialect_is_continued_by_each_method() {
    let messages = json!([{ "role": "user", "content": "Count." }]);
    let chat = json!({ "model": "m", "stream": true, "max_tokens": 99, "messages": messages });
    let prompt = json!({ "model": "m", "stream": true, "max_tokens": 99, "prompt": "Count: " });
    let calls = [
        (
            Call::new(Dialect::Chat, "/v1/chat/completions", chat.clone()),
            "/choices/0/delta/content",
        ),
        (Call::new(Dialect::Completions, "/v1/completions", prompt), "/choices/0/text"),
        (Call::new(Dialect::Anthropic, "/v1/messages", chat.clone()), "/delta/text"),
        (Call::new(Dialect::Ollama, "/api/chat", chat), "/message/content"),
    ];
    let mut rig = relay(story().breaks_after(5, Break::Reset)).start().await;
    for method in ["continue_final_message", "assistant_message", "prefix", "partial", "replay"] {
        rig.reload(json!({ "backends": { "b": { "continuation": method } } })).await.unwrap();
        let echoes = if method == "prefix" { OnPrefill::Echo } else { OnPrefill::Continue };
        rig.b.play(story().on_prefill(echoes));
        for (call, place) in &calls {
            let reply = rig.call(call).await;
            let text = reply.text();
            let lines = text.lines().map(|line| line.trim_start_matches("data: "));
            let events = lines.filter_map(|line| serde_json::from_str::<Value>(line).ok());
            let pieces = events.filter_map(|it| Some(it.pointer(place)?.as_str()?.to_owned()));
            assert!(reply.is_complete(), "{method}: {reply:?}");
            assert_eq!(pieces.collect::<String>(), Script::continuable_text(LENGTH), "{method}");
        }
    }
}

#[tokio::test]
async fn a_prefill_that_is_refused_is_replayed_and_one_that_is_ignored_is_not_said_twice() {
    let refuses = story().on_prefill(OnPrefill::Refuse);
    let rig = relay(story().breaks_after(8, Break::Reset)).b(refuses).start().await;
    assert_whole(&rig.chat().await);
    assert_word(&rig.timeline(2).await.continuation, "replay");

    rig.b.play(story().on_prefill(OnPrefill::Ignore));
    assert_whole(&rig.chat().await);
}

#[tokio::test]
async fn what_cannot_be_continued_ends_cleanly_with_its_first_fault_and_a_reason() {
    let json_mode = Call::chat().set("response_format", json!({ "type": "json_object" }));
    let in_tool_call = Script::new().role().tokens(2, ms(5)).tool_call("f").wait(ms(20)).reset();
    let stalls = story().breaks_after(3, Break::Stall);
    for (a, b, call, fault, reason, count) in [
        (stalls.clone(), story(), json_mode, Outcome::StallTimeout, "structured_output", 1),
        (in_tool_call, story(), Call::chat(), Outcome::UpstreamError, "tool_call", 1),
        (stalls, Script::error(503), Call::chat(), Outcome::StallTimeout, "no_retry", 2),
    ] {
        let rig = relay(a).b(b).config(json!({ "retry": { "max_attempts": 2 } })).start().await;
        let mut response = rig.request(reqwest::Method::POST, "/v1/chat/completions");
        response = response.body(call.payload());
        let body = response.send().await.unwrap().text().await.expect("a clean end");
        let last = body.trim_end().rsplit("data: ").next().unwrap();
        assert_eq!(serde_json::from_str::<Value>(last).unwrap()["error"]["code"], fault.as_str());
        assert_word(&rig.timeline(count - 1).await.not_continued, reason);
        assert_eq!(rig.b.counts().requests, count - 1);
        assert_nothing_is_left(&rig).await;
    }
}

#[tokio::test]
async fn an_answer_to_an_8_mb_prompt_is_continued_under_the_fallbacks_model() {
    let config = json!({ "max_request_size": "32MiB", "backends": { "b": { "model": "other" } } });
    let deadlines = json!({ "deadlines": { "first_token": "20s" } });
    let rig =
        relay(story().breaks_after(5, Break::Reset)).config(config).config(deadlines).start().await;
    let prompt = "word ".repeat(1_600_000);

    assert_whole(&rig.call(&Call::chat().prompt(&prompt)).await);
    let sent = rig.b.requests().pop().unwrap().json();
    assert!(sent["model"] == "other" && sent["messages"][0]["content"] == prompt);
}

#[tokio::test]
async fn when_a_replica_dies_its_siblings_finish_a_hundred_streams_on_one_connection() {
    let long = Script::continuable(LENGTH, ms(300));
    let patient = json!({ "deadlines": { "stall": "5s", "first_token": "10s" } });
    let rig = relay(long).replicas(4).http2(true).config(patient).start().await;
    rig.calls(&Call::chat().set("max_tokens", 1), 20, 4).await;

    let call = |index| rig.spawn(&Call::chat().prompt(format!("question {index}")));
    let streams: Vec<_> = (0..100).map(call).collect();
    rig.wait_for_status(|status| status.backends[0].in_flight == 100).await;
    sleep(ms(400)).await;
    rig.replicas[0].stop().await;

    join_all(streams).await.into_iter().for_each(|reply| assert_whole(&reply.unwrap()));
    let timelines = rig.timelines(121).await;
    assert!(timelines.iter().any(|it| it.kind.as_deref() == Some("continuation")));
    assert_eq!(rig.b.counts().requests, 0);
    assert_nothing_is_left(&rig).await;
}
