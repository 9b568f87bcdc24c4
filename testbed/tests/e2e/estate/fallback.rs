//! A hosted fallback gets only what it takes, and is left out while its key fails.

use super::*;

async fn wait_for_key_gauge(rig: &Rig, value: u8) {
    let parts = ["tokenclock_backend_key_rejected{", r#"backend="b""#, &format!("}} {value}")];
    rig.envoy.wait_for_metric(&parts).await.unwrap();
}

fn overflowing_to_hosted_b() -> Value {
    json!({
        "backends": {"a": {"max_concurrent": 2}, "b": {"api_key_env": KEY_VARIABLE}},
        "routing": {"probe_interval": "300ms"},
    })
}

#[tokio::test]
async fn calls_wait_for_a_full_backend_until_the_fallbacks_key_works_again() {
    for status in [401, 402] {
        let scenario = generated(healthy(), overflowing_to_hosted_b()).b(Script::error(status));
        let rig = scenario.start().await;

        let replies = rig.calls(&Call::chat(), 60, 12).await;

        assert_all_served(&replies);
        assert_eq!(count_served_by(&replies, "a"), 60);
        let (health, seen) = (rig.health("b").await, rig.b.counts().requests);
        assert!(health.state != "healthy" && seen < 30, "{health:?} after {seen} calls");
        assert_word(&health.signal, Signal::KeyRejected);
        let timelines = rig.timelines(60 + seen).await;
        for timeline in timelines.iter().filter(|it| it.status == Some(status)) {
            assert_word(&timeline.cause, "key_rejected");
        }
        assert_eq!(last_request(&rig.b).header("authorization"), Some(&*format!("Bearer {KEY}")));
        wait_for_key_gauge(&rig, 1).await;

        rig.b.play(healthy());
        let deadline = Instant::now() + secs(30);
        while rig.health("b").await.state != "healthy" {
            assert!(Instant::now() < deadline, "{:?}", rig.health("b").await);
            assert_all_served(&rig.calls(&Call::chat(), 6, 6).await);
        }
        wait_for_key_gauge(&rig, 0).await;
        assert!(count_served_by(&rig.calls(&Call::chat(), 12, 12).await, "b") > 0);
    }
}

#[tokio::test]
async fn a_client_is_not_told_that_its_key_is_wrong_when_the_proxys_is() {
    let file =
        json!({"backends": {"b": {"api_key_env": KEY_VARIABLE}}, "routing": {"prefer": ["b"]}});
    for setup in [Setup::Held, Setup::TwoHops] {
        let rig =
            generated(healthy(), file.clone()).b(Script::error(401)).setup(setup).start().await;

        for reply in rig.calls(&Call::chat(), 2, 1).await {
            assert_refused(&reply, 502, Outcome::UpstreamError);
        }
    }
}

#[tokio::test]
async fn a_clients_own_wrong_key_is_no_fault_of_the_backend() {
    let rig = generated(Script::error(401), json!({})).start().await;

    let replies = rig.calls(&Call::chat(), 6, 1).await;

    assert!(replies.iter().all(|reply| reply.status == Some(401)), "{replies:?}");
    assert_eq!(rig.health("a").await.state, "healthy");
    assert_eq!(rig.b.counts().requests, 0);
}

/// Another dialect's call and a batch call.
fn calls_that_b_does_not_take() -> [Call; 2] {
    let message = json!({"model": "mock", "max_tokens": 9, "messages": []});
    [post("/v1/messages", &message), Call::chat().header(header::CLASS, "batch")]
}

fn interactive_chat_only() -> Value {
    json!({"apis": ["chat"], "classes": ["interactive"]})
}

#[tokio::test]
async fn a_failover_skips_a_backend_that_lacks_the_api_or_the_class() {
    let file = json!({"backends": {"b": interactive_chat_only()}});
    let rig = generated(Script::error(500), file).start().await;

    // The later ones find `a` failing already.
    for call in calls_that_b_does_not_take().iter().cycle().take(4) {
        let reply = rig.call(call).await;
        assert_eq!(reply.status, Some(500), "{reply:?}");
    }

    assert_eq!(rig.b.counts().requests, 0);
    assert_served_by(&rig.chat().await, "b");
}

#[tokio::test]
async fn so_does_overflow() {
    let file = json!({"backends": {"a": {"max_concurrent": 1}, "b": interactive_chat_only()}});
    let rig = generated(healthy(), file).start().await;
    rig.a.play_once(Script::silent());
    let ahead = rig.spawn(&Call::chat());
    wait_for_in_flight(&rig.a, 1).await;

    let waiting = calls_that_b_does_not_take().map(|call| rig.spawn(&call));
    wait_for_queued(&rig, 2).await;
    assert_served_by(&rig.chat().await, "b");
    ahead.abort();

    for call in waiting {
        assert_eq!(call.await.unwrap().backend(), Some("a"));
    }
    assert_eq!(rig.b.counts().requests, 1);
}

#[tokio::test]
async fn a_call_that_no_backend_takes_is_refused() {
    let file = json!({"backends": {"a": interactive_chat_only(), "b": interactive_chat_only()}});
    let rig = generated(healthy(), file).start().await;

    for call in calls_that_b_does_not_take() {
        let reply = rig.call(&call).await;
        assert_eq!((reply.status, reply.reason()), (Some(503), Some(Outcome::NoBackend)));
    }

    assert_eq!([rig.a.counts().requests, rig.b.counts().requests], [0, 0]);
}

#[tokio::test]
async fn each_backend_gets_the_cap_under_its_own_name() {
    let file = json!({"max_output_tokens": 100, "backends": {"b": {"cap_field": "max_tokens"}}});
    let rig = generated(Script::error(500), file).start().await;
    let caps = |backend| {
        let body = last_request(backend).json();
        json!([body["max_completion_tokens"], body["max_tokens"]])
    };

    assert_served_by(&rig.chat().await, "b");
    assert_eq!([caps(&rig.a), caps(&rig.b)], [json!([100, null]), json!([null, 100])]);

    for (key, asked, given) in [("max_tokens", 900, 100), ("max_completion_tokens", 50, 50)] {
        assert_served_by(&rig.call(&Call::chat().set(key, asked)).await, "b");
        assert_eq!(caps(&rig.b)[1], given);
    }
}
