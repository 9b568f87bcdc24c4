//! A failed attempt is retried only when that is safe, can help and fits.

use std::time::SystemTime;

use crate::support::*;

/// Keeps `a` preferred however often it fails, so that one proxy can try many faults.
fn never_loaded() -> Value {
    json!({"routing": {"signals": []}})
}

#[tokio::test]
async fn every_fault_before_the_first_token_fails_over() {
    let faults = [
        ("an error as the first event", Script::new().error_event(503)),
        ("an error after the opening event", Script::new().role().wait(ms(50)).error_event(503)),
        ("an error and then silence", Script::new().role().error_event(529).hang()),
        ("a 408", Script::error(408)),
        ("a 429", Script::error(429)),
        ("a 500", Script::error(500)),
        ("a 502 with no body", Script::new().status(502).body("")),
        ("a 503 whose body never ends", Script::new().status(503).raw("{").hang()),
        ("a reset before the headers", Script::new().reset()),
        ("a reset after the headers", Script::new().headers().wait(ms(50)).reset()),
        ("a reset after the opening event", Script::new().role().wait(ms(50)).reset()),
        ("an end after the opening event", Script::new().role().wait(ms(50))),
    ];
    for http2 in [false, true] {
        let rig = Scenario::new(healthy()).config(never_loaded()).http2(http2).start().await;
        for (fault, script) in faults.clone() {
            rig.a.play_once(script);
            let reply = rig.chat().await;

            let seen = (&reply.ending, reply.backend(), reply.attempts());
            assert_eq!(seen, (&Ending::Complete, Some("b"), Some(2)), "{fault}: {reply:?}");
            assert_eq!(content(&reply), rig.b.text(TOKENS), "{fault}");
            assert!(!reply.text().contains("error"), "{fault}: {reply:?}");
        }
        rig.a.stop().await;
        assert_served_by(&rig.chat().await, "b");
        rig.wait_until_idle().await;
    }
}

#[tokio::test]
async fn nothing_is_retried_once_output_has_gone_out() {
    let begun = Script::new().role().tokens(3, ms(25)).wait(ms(100));
    let rig = Scenario::new(begun.clone().reset()).start().await;

    let reply = rig.chat().await;
    assert!(matches!(reply.ending, Ending::Reset(_) | Ending::ErrorEvent(_)), "{reply:?}");
    assert_eq!(content(&reply), rig.a.text(3));

    rig.a.play(begun.error_event(503));
    let reply = rig.chat().await;
    assert_eq!(reply.ending, Ending::ErrorEvent(None), "{reply:?}");
    assert_eq!(events(&reply).iter().filter(|event| event["error"].is_object()).count(), 1);

    for timeline in rig.timelines(2).await {
        assert_eq!(timeline.outcome, "upstream_error");
        assert_word(&timeline.retry, Verdict::Committed);
    }
    assert_eq!((rig.a.counts().requests, rig.b.counts().requests), (2, 0));
}

#[tokio::test]
async fn a_short_retry_after_is_waited_out_in_each_of_its_formats() {
    let rig = Scenario::new(healthy()).without_fallback().start().await;
    for (name, value, wait) in [
        ("retry-after", "2", secs(2)),
        ("retry-after", "1.2", ms(1200)),
        ("retry-after-ms", "1100", ms(1100)),
    ] {
        rig.a.play_once(Script::error(429).header(name, value));
        let reply = rig.chat().await;

        assert_served_by(&reply, "a");
        assert_eq!(reply.attempts(), Some(2));
        assert_took(reply.first_token.unwrap(), wait);
    }
    assert_eq!(rig.a.counts().requests, 6);
    let timelines = rig.timelines(2).await;
    assert_word(&timelines[0].retry, Verdict::SameBackend);
    assert_took(span(timelines[1].backoff_ms), secs(2));

    // A date has whole seconds, so this one is from two to three seconds away.
    let date = httpdate::fmt_http_date(SystemTime::now() + secs(3));
    rig.a.play_once(Script::error(429).header("retry-after", date));
    let reply = rig.chat().await;
    assert_served_by(&reply, "a");
    assert!(reply.total > ms(1500), "{reply:?}");
}

#[tokio::test]
async fn a_long_retry_after_reaches_the_client_at_once() {
    let throttled = Script::error(429).header("retry-after", "30");
    let rig = Scenario::new(throttled).without_fallback().start().await;
    let reply = rig.chat().await;

    assert_eq!((reply.status, reply.header("retry-after")), (Some(429), Some("30")), "{reply:?}");
    assert_eq!(reply.json()["error"]["type"], "rate_limit_error");
    assert_ne!(reply.header(header::SHOULD_RETRY), Some("false"));
    assert_took(reply.total, ms(0));
    assert_eq!(rig.a.counts().requests, 1);
}

#[tokio::test]
async fn a_brief_fault_is_retried_on_the_only_backend() {
    let rig = Scenario::new(healthy()).without_fallback().start().await;
    for fault in [Script::error(500), Script::new().reset(), Script::new().role().reset()] {
        rig.a.play_once(fault);
        let reply = rig.chat().await;

        assert_served_by(&reply, "a");
        assert_eq!(reply.attempts(), Some(2));
    }
    assert_eq!(rig.a.counts().requests, 6);
}

#[tokio::test]
async fn a_missed_first_token_is_never_retried_on_the_same_backend() {
    let rig = Scenario::new(Script::silent()).without_fallback().start().await;
    let reply = rig.chat().await;

    assert_refused(&reply, 504, Outcome::FirstTokenTimeout);
    assert_eq!(rig.a.counts().requests, 1);
    assert_word(&rig.timeline(0).await.retry, Verdict::NoBackend);
}

#[tokio::test]
async fn same_backend_first_spares_the_fallback_a_brief_fault() {
    let rig = Scenario::new(healthy())
        .config(json!({"retry": {"same_backend_first": true}}))
        .start()
        .await;

    rig.a.play_once(Script::error(500));
    assert_served_by(&rig.chat().await, "a");
    assert_eq!(rig.b.counts().requests, 0);

    rig.a.play_once(Script::silent());
    assert_served_by(&rig.chat().await, "b");
}

#[tokio::test]
async fn an_error_that_a_retry_cannot_cure_passes_unchanged() {
    let rig = Scenario::new(healthy()).start().await;
    let errors = [(400, "content_policy_violation"), (401, "invalid_api_key"), (404, "no_model")];
    for (status, code) in errors {
        let body = json!({"error": {"message": "Refused", "code": code}});
        rig.a.play_once(Script::new().status(status).header("x-detail", code).json(&body));
        let reply = rig.chat().await;

        assert_eq!((reply.status, reply.header("x-detail")), (Some(status), Some(code)));
        assert_eq!(reply.text(), body.to_string());
    }
    assert_eq!((rig.a.counts().requests, rig.b.counts().requests), (3, 0));
    for timeline in rig.timelines(3).await {
        assert_word(&timeline.retry, Verdict::NotRetriable);
    }
    assert_eq!(rig.health("a").await.state, "healthy");
}

#[tokio::test]
async fn a_prompt_over_the_context_length_is_retried_only_on_another_model() {
    let mut rig = Scenario::new(Script::context_length()).start().await;

    for real in ["llama-too-long", "vllm-too-long"] {
        rig.a.play_once(capture(real));
    }
    for reply in rig.calls(&Call::chat(), 3, 1).await {
        assert_eq!(reply.status, Some(400), "{reply:?}");
    }
    assert_eq!((rig.a.counts().requests, rig.b.counts().requests), (3, 0));
    for timeline in rig.timelines(3).await {
        assert_word(&timeline.cause, "context_length");
    }

    rig.reload(json!({"backends": {"b": {"model": "roomy"}}})).await.unwrap();
    assert_served_by(&rig.chat().await, "b");
    assert_eq!(rig.b.requests()[0].json()["model"], "roomy");
}

#[tokio::test]
async fn a_retry_that_does_not_fit_is_refused_and_the_client_told_not_to_retry() {
    // With no measurements a first token is expected to take 1 s, and 800 ms are left.
    let rig = Scenario::new(Script::silent())
        .config(json!({"deadlines": {"total": "2.8s"}}))
        .start()
        .await;
    let reply = rig.chat().await;

    assert_refused(&reply, 504, Outcome::FirstTokenTimeout);
    assert_eq!(reply.header(header::SHOULD_RETRY), Some("false"));
    assert_took(reply.total, FIRST_TOKEN);
    assert_eq!(rig.b.counts().requests, 0);
    assert_word(&rig.timeline(0).await.retry, Verdict::DoesNotFit);
}

#[tokio::test]
async fn the_last_attempts_own_error_reaches_the_client() {
    let last = json!({"error": {"message": "The fallback is down too"}});
    let rig = Scenario::new(Script::error(500))
        .b(Script::new().status(502).json(&last))
        .config(json!({"retry": {"max_attempts": 2}}))
        .start()
        .await;
    let reply = rig.chat().await;

    assert_eq!((reply.status, reply.json(), reply.attempts()), (Some(502), last, Some(2)));
    assert_eq!((rig.a.counts().requests, rig.b.counts().requests), (1, 1));
    assert_word(&rig.timeline(1).await.retry, Verdict::MaxAttempts);
}

#[tokio::test]
async fn the_fallback_gets_the_whole_of_a_5_mib_prompt() {
    let rig = Scenario::new(Script::error(500))
        .config(json!({"deadlines": {"first_token": "20s"}}))
        .start()
        .await;
    let call = Call::chat().prompt("word ".repeat(1 << 20));

    assert_served_by(&rig.call(&call).await, "b");
    assert!(rig.b.requests()[0].body == call.payload());
}

#[tokio::test]
async fn an_outage_of_both_backends_is_not_made_worse_by_retries() {
    let rig = Scenario::new(Script::error(503))
        .b(Script::error(503))
        .config(json!({"deadlines": {"first_token": "20s"}}))
        .start()
        .await;
    let attempts = || rig.a.counts().requests + rig.b.counts().requests;
    rig.calls(&Call::chat(), 10, 5).await;
    let before = attempts();

    let replies = rig.calls(&Call::chat(), 500, 10).await;

    assert!(replies.iter().all(|reply| reply.status == Some(503)), "{replies:?}");
    assert!((500..650).contains(&(attempts() - before)), "{} attempts", attempts() - before);
}

#[tokio::test]
async fn an_outage_of_one_backend_loses_no_call_and_is_soon_avoided() {
    let rig = Scenario::new(Script::silent()).workers(2).start().await;

    let replies = rig.paced_calls(&Call::chat(), 120, ms(50)).await;

    assert_eq!(count_served_by(&replies, "b"), 120);
    // The first 40 set out before any deadline had passed.
    let detours = replies[60..].iter().filter(|reply| reply.attempts() != Some(1)).count();
    assert!(detours <= 2, "{detours} of the last 60 calls still tried the silent backend");
}

#[tokio::test]
async fn a_front_hop_that_matches_only_a_status_can_fail_over() {
    let rig = Scenario::new(Script::error(500))
        .config(json!({"retry": {"mark_status": 599}}))
        .start()
        .await;
    let mut bootstrap = tokenclock::envoy::bootstrap::bootstrap(&rig.spec).unwrap();
    let front = "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config";
    let policy = format!("{front}/route_config/virtual_hosts/0/routes/0/route/retry_policy");
    *bootstrap.pointer_mut(&policy).unwrap() = json!({
        "retry_on": "retriable-status-codes", "retriable_status_codes": [599], "num_retries": 5,
    });
    let envoy = tokenclock::envoy::Envoy::start_raw(&bootstrap, &rig.spec.launch);
    let envoy = seats::in_turn(envoy).await.unwrap();

    assert_served_by(&rig.client.send(envoy.url(), &Call::chat()).await, "b");

    // The status is the filter's to give: a backend's own must not start a retry.
    rig.a.play(Script::error(599));
    rig.b.play(Script::error(599));
    let before = rig.a.counts().requests + rig.b.counts().requests;
    let reply = rig.client.send(envoy.url(), &Call::chat()).await;
    assert!(matches!(reply.status, Some(500..599)), "{reply:?}");
    assert!(rig.a.counts().requests + rig.b.counts().requests - before <= 3);
}

#[tokio::test]
async fn a_call_that_does_not_stream_fails_over_too() {
    let rig = Scenario::new(healthy()).config(never_loaded()).start().await;
    let broken_off = Script::new().header("content-type", "application/json").headers();
    for fault in [Script::error(503), Script::new().reset(), broken_off.wait(ms(50)).reset()] {
        rig.a.play_once(fault);
        let reply = rig.call(&Call::chat().non_streaming()).await;

        assert_served_by(&reply, "b");
        assert_eq!(reply.json()["choices"][0]["message"]["content"], rig.b.text(TOKENS));
    }
}

#[tokio::test]
async fn a_backend_that_says_not_to_retry_is_obeyed() {
    let final_error = Script::error(500).header(header::SHOULD_RETRY, "false");
    let rig = Scenario::new(final_error).without_fallback().start().await;
    let reply = rig.chat().await;

    assert_eq!((reply.status, reply.header(header::SHOULD_RETRY)), (Some(500), Some("false")));
    assert_eq!(rig.a.counts().requests, 1);
}

#[tokio::test]
async fn a_reply_marked_for_a_front_hop_that_is_not_there_is_a_valid_error() {
    let rig = Scenario::new(Script::silent())
        .setup(Setup::Held)
        .config(json!({"retry": {"max_attempts": 3}}))
        .start()
        .await;
    let reply = rig.chat().await;

    assert_eq!(reply.status, Some(504), "{reply:?}");
    assert_eq!(reply.json()["error"]["code"], "first_token_timeout");
    rig.wait_until_idle().await;
}
