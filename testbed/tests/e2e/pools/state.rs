//! A call that refers to what one target has made goes to that target (P8, P9).

use reqwest::Method;
use tokenclock_core::wire::Dialect;

use super::*;

fn asking(mut body: Value) -> Call {
    (body["model"], body["stream"]) = (json!("mock"), json!(true));
    Call::new(Dialect::Responses, "/v1/responses", body).header("connection", "close")
}

fn response_of(maker: &str) -> Value {
    let reasoning = json!({"type": "reasoning", "id": format!("rs_{maker}"), "encrypted_content": format!("sealed_{maker}")});
    json!({"id": format!("resp_{maker}"), "object": "response", "status": "completed", "output": [reasoning]})
}

/// A stream of the Responses API, with a pause before and after its token.
fn stream_of(maker: &str, [queued, writing]: [Duration; 2]) -> Script {
    let event = |kind: &str, key: &str, value: Value| {
        format!("event: {kind}\ndata: {}\n\n", json!({"type": kind, key: value}))
    };
    Script::new()
        .raw(event("response.created", "response", json!({"id": format!("resp_{maker}")})))
        .wait(queued)
        .raw(event("response.output_text.delta", "delta", json!("Hello")))
        .wait(writing)
        .raw(event("response.completed", "response", response_of(maker)))
}

/// Makes a mock sign what it answers with its name.
fn make_responses(mock: &Backend) {
    let name = mock.name().to_owned();
    mock.play_with(move |request| match request.json()["stream"].as_bool() {
        Some(true) => stream_of(&name, [ms(0); 2]),
        _ => Script::new().json(&response_of(&name)),
    });
}

fn follow_ups(maker: &str) -> [Call; 2] {
    let reasoning = json!({"type": "reasoning", "encrypted_content": format!("sealed_{maker}")});
    [
        asking(json!({"previous_response_id": format!("resp_{maker}"), "input": "And?"})),
        asking(json!({"input": [reasoning]})),
    ]
}

#[track_caller]
fn assert_made_by(reply: &Reply, maker: &str) {
    let is_its_own = reply.is_complete() && reply.text().contains(&format!("resp_{maker}\""));
    assert!(is_its_own, "expected a response of {maker}: {reply:?}");
}

/// Each request is sent twice, so that round robin cannot be right by chance.
async fn assert_paths_reach(rig: &Rig, maker: &str) {
    let requests = [(Method::GET, ""), (Method::POST, "/cancel"), (Method::DELETE, "")];
    for (method, action) in requests.iter().flat_map(|request| [request; 2]) {
        let path = format!("/v1/responses/resp_{maker}{action}");
        let response = rig.request(method.clone(), &path).send().await.unwrap();
        assert_eq!(response.json::<Value>().await.unwrap(), response_of(maker), "{method} {path}");
    }
}

#[tokio::test]
async fn a_follow_up_waits_for_its_busy_maker_and_is_retried_there() {
    let config = json!({"backends": {"a": {"max_concurrent": 1}}});
    let rig = with_default_verdicts(brief()).config(config).start().await;
    [&rig.a, &rig.b].into_iter().for_each(|mock| make_responses(mock));
    let opening = asking(json!({"input": "Hello"}));
    assert_made_by(&rig.call(&opening).await, "a");

    for follow_up in follow_ups("a") {
        rig.wait_until_idle().await;
        rig.a.play_once(stream_of("a", [ms(0), ms(600)]));
        let other = rig.spawn(&opening);
        wait_for_in_flight(&rig.a, 1).await;
        assert_made_by(&rig.call(&follow_up).await, "a");
        assert_made_by(&other.await.unwrap(), "a");

        rig.a.play_once(Script::error(503));
        let retried = rig.call(&follow_up).await;
        assert_made_by(&retried, "a");
        assert_eq!(retried.attempts(), Some(2));
    }
    assert_eq!((rig.a.counts().peak_in_flight, rig.b.counts().requests), (1, 0));
}

#[tokio::test]
async fn what_the_fallback_has_made_is_continued_fetched_cancelled_and_deleted_there() {
    let opening = asking(json!({"input": "Hello"}));
    for opening in [opening.clone(), opening.non_streaming()] {
        let rig = with_default_verdicts(brief()).start().await;
        [&rig.a, &rig.b].into_iter().for_each(|mock| make_responses(mock));
        rig.a.play_once(Script::error(503));
        assert_made_by(&rig.call(&opening).await, "b");

        for follow_up in follow_ups("b") {
            assert_made_by(&rig.call(&follow_up).await, "b");
        }
        assert_paths_reach(&rig, "b").await;
        assert_eq!(rig.a.counts().requests, 1);
    }
}

#[tokio::test]
async fn so_is_what_one_replica_has_made() {
    for setup in Setup::GUARDED {
        let workers = if setup == Setup::TwoHops { 4 } else { 1 };
        let rig = pool().setup(setup).workers(workers).start().await;
        rig.replicas.iter().for_each(|replica| make_responses(replica));
        for index in 0..80 {
            let opening = asking(json!({"input": format!("Question {index}")}));
            assert_served_by(&rig.call(&opening).await, "a");
        }

        for maker in rig.replicas.iter().map(|replica| replica.name()) {
            // The drop-in set-up has chosen before it sees the body.
            if setup.holds_headers() {
                for follow_up in follow_ups(maker) {
                    assert_made_by(&rig.call(&follow_up).await, maker);
                }
            }
            assert_paths_reach(&rig, maker).await;
        }
    }
}

#[tokio::test]
async fn a_background_call_is_started_once_however_long_it_is_queued() {
    let rig = with_default_verdicts(stream_of("a", [FIRST_TOKEN * 2, ms(0)])).start().await;
    let call = asking(json!({"input": "Hello", "background": true}));

    assert_made_by(&rig.call(&call).await, "a");
    rig.a.play(Script::error(500));
    assert_eq!(rig.call(&call).await.status, Some(500));

    assert_eq!((rig.a.counts().requests, rig.b.counts().requests), (2, 0));
}
