//! What is no LLM call, or no LLM's answer, passes once and unchanged.

use tokenclock_core::wire::Dialect;

use super::assert_nobody_is_blamed;
use crate::support::*;

fn changes() -> Value {
    json!({"max_output_tokens": 64, "backends": {"a": {"model": "small"}}})
}

/// Statuses and bodies that would be retried or cut if they answered an LLM call.
const ANSWERS: [(u16, &str); 5] = [
    (201, ""),
    (200, ""),
    (200, r#"{"error":{"code":429}}"#),
    (500, r#"{"error":"the database is down"}"#),
    (429, "later"),
];

async fn assert_passes_once(rig: &Rig, call: &Call, (status, body): (u16, &'static str)) {
    rig.a.play(Script::new().status(status).header("content-type", "application/json").body(body));
    let earlier = rig.a.counts().requests;

    let reply = rig.call(call).await;

    let context = format!("{:?}, answered {status} {body}: {reply:?}", rig.spec.setup);
    assert_eq!((reply.status, &*reply.text()), (Some(status), body), "{context}");
    assert_eq!(rig.a.counts().requests, earlier + 1, "{context}");
}

async fn assert_is_left_alone(rig: &Rig, call: &Call) {
    for answer in ANSWERS {
        assert_passes_once(rig, call, answer).await;
        let received = rig.a.requests().pop().unwrap();
        assert!(received.body == call.payload(), "the body to {} was changed", received.path);
    }
}

/// The first timeline is that of a chat call that comes now.
async fn assert_none_left_a_trace(rig: &Rig) {
    assert_nobody_is_blamed(rig).await;
    rig.a.play(healthy());
    assert_served_by(&rig.call(&Call::chat().model("last")).await, "a");
    assert_word(&rig.timeline(0).await.model, "last");
}

#[tokio::test]
async fn another_services_call_to_a_path_like_an_llms_is_left_alone() {
    let post = |path, body| Call::new(Dialect::Opaque, path, body);
    let calls = [
        post("/api/generate", json!({"report": "sales", "year": 2026})),
        post("/api/generate", json!({})).raw_body(""),
        post("/api/surveys/42/responses", json!({"answers": [1, 2]})),
        post("/api/surveys/42/responses", json!({"comment": "word ".repeat(20_000)})),
        post("/api/surveys/42/responses", json!({"model": "hatchback", "rating": 4})),
        post("/courses/7/completions", json!({})).raw_body("student=3&passed=true"),
        post("/api/chat", json!({"room": 3, "text": "hello"})),
        post("/v1/threads/7/messages", json!({"to": "you", "body": "hello"})),
    ];
    for setup in Setup::GUARDED {
        let rig = Scenario::new(healthy()).setup(setup).config(changes()).start().await;
        for call in &calls {
            assert_is_left_alone(&rig, call).await;
        }
        assert_none_left_a_trace(&rig).await;
    }
}

#[tokio::test]
async fn nor_is_it_timed() {
    let slow = Script::new().wait(FIRST_TOKEN + ms(500)).json(&json!({"id": 7}));
    let call = Call::new(Dialect::Opaque, "/api/generate", json!({"report": "sales"}));
    for setup in Setup::GUARDED {
        let rig = Scenario::new(slow.clone()).setup(setup).start().await;

        assert_eq!(rig.call(&call).await.json(), json!({"id": 7}), "{setup:?}");

        assert_none_left_a_trace(&rig).await;
    }
}

#[tokio::test]
async fn a_success_that_is_no_llms_answer_passes_once() {
    let generate =
        Call::new(Dialect::Opaque, "/api/generate", json!({"model": "m", "prompt": "a"}));
    for setup in Setup::GUARDED {
        let rig = Scenario::new(healthy()).setup(setup).start().await;
        for call in [&generate, &Call::chat()] {
            for answer in [(201, ""), (202, r#"{"job":7}"#), (204, "")] {
                assert_passes_once(&rig, call, answer).await;
            }
        }
        assert_nobody_is_blamed(&rig).await;
    }
}

#[tokio::test]
async fn paths_can_exclude_what_looks_like_an_llm_call_in_every_way() {
    let paths = json!({"paths": [
        {"match": "/api/generate", "dialect": "none"},
        {"match": "/batch/*", "dialect": "none"},
    ]});
    for setup in Setup::GUARDED {
        let scenario = Scenario::new(healthy()).setup(setup).config(changes());
        let rig = scenario.config(paths.clone()).start().await;
        for path in ["/api/generate", "/api/generate?draft=1", "/batch/v1/chat/completions"] {
            assert_is_left_alone(&rig, &Call::chat().path(path)).await;
        }
        assert_none_left_a_trace(&rig).await;
    }
}
