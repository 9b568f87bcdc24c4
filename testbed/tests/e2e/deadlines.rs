//! Each phase of a call has its own clock.

use crate::support::*;

/// The preferred backend is given up at the first-token deadline, and the fallback answers.
async fn assert_fails_over_at_the_deadline(a: Script) {
    let rig = Scenario::new(a).start().await;
    let reply = rig.chat().await;

    assert_served_by(&reply, "b");
    assert_eq!(reply.attempts(), Some(2));
    assert_took(reply.first_token.unwrap(), FIRST_TOKEN);
    assert_eq!(content(&reply), rig.b.text(TOKENS));
    assert!(!reply.text().contains("chatcmpl-a") && !reply.text().contains("keep-alive"));
    wait_for_cancelled(&rig.a, 1).await;

    let [first, second] = &rig.timelines(2).await[..] else { panic!("more than two attempts") };
    assert_eq!(first.outcome, "first_token_timeout");
    assert_word(&first.retry, Verdict::Failover);
    assert_word(&first.retry_to, "b");
    assert_eq!((second.outcome.as_str(), second.attempt), ("ok", 2));
    assert_word(&second.choice, Choice::Retry);
    assert!(first.call_id.is_some() && first.call_id == second.call_id);
}

#[tokio::test]
async fn a_silent_backend_is_cancelled_and_the_fallback_answers() {
    assert_fails_over_at_the_deadline(Script::silent()).await;
}

#[tokio::test]
async fn a_role_chunk_and_comments_are_not_a_first_token() {
    assert_fails_over_at_the_deadline(Script::new().role().comments_for_ever(ms(100))).await;
}

#[tokio::test]
async fn the_stall_clock_starts_at_the_first_token() {
    let late = Script::new().role().wait(STALL * 2).tokens(10, ms(50)).finish();
    let rig = Scenario::new(late).config(json!({"deadlines": {"first_token": "4s"}})).start().await;
    let reply = rig.chat().await;

    assert_served_by(&reply, "a");
    assert_eq!(content(&reply), rig.a.text(10));
    assert_eq!(rig.b.counts().requests, 0);
}

#[tokio::test]
async fn a_stall_ends_in_an_error_event_and_is_not_retried() {
    let begun = Script::new().role().tokens(3, ms(25));
    let half_an_event = r#"data: {"choices":[{"index":0,"delta":{"content":"ha"#;
    let rig = Scenario::new(healthy()).start().await;
    rig.a.play_once(begun.clone().hang());
    rig.a.play_once(begun.clone().comments_for_ever(ms(100)));
    rig.a.play_once(begun.wait(ms(25)).raw(half_an_event).hang());

    for reply in rig.calls(&Call::chat(), 3, 3).await {
        assert_error_event(&reply, Outcome::StallTimeout);
        assert_eq!(content(&reply), rig.a.text(3));
        assert_took(reply.total, STALL + ms(50));
    }
    wait_for_cancelled(&rig.a, 3).await;
    assert_eq!(rig.b.counts().requests, 0);
    for timeline in rig.timelines(3).await {
        assert_eq!(timeline.outcome, "stall_timeout");
        assert_word(&timeline.retry, Verdict::Committed);
    }
}

#[tokio::test]
async fn reasoning_and_tool_arguments_are_tokens() {
    let opening = Script::new().role().wait(ms(200));
    let rig = Scenario::new(healthy()).start().await;
    rig.a.play_once(opening.clone().reasoning(29, ms(100)).tokens(5, ms(25)).finish());
    rig.a.play_once(opening.tool_call("search").tool_arguments(41, ms(100)).finish());

    for reply in rig.calls(&Call::chat(), 2, 2).await {
        assert_served_by(&reply, "a");
        assert_took(reply.first_token.unwrap(), ms(200));
    }
    let [reasoning, tool] = &rig.timelines(2).await[..] else { panic!("more than two attempts") };
    assert_took(span(reasoning.first_token_ms), ms(200));
    assert_took(span(reasoning.first_text_ms), secs(3));
    assert_took(span(tool.first_token_ms), ms(200));
    assert_eq!((tool.first_text_ms, tool.tool_calls), (None, Some(1)));
}

#[tokio::test]
async fn a_tool_call_may_be_silent_without_harming_its_backend() {
    let buffered = Script::new().role().tool_call("write").wait(STALL * 2);
    let rig = Scenario::new(buffered.tool_arguments(300, ms(0)).finish())
        .config(json!({"deadlines": {"tool_call_stall": "5s", "min_tokens_per_second": 5, "rate_window": "1s"}}))
        .start()
        .await;

    let replies = rig.calls(&Call::chat(), 12, 6).await;

    assert_eq!(count_served_by(&replies, "a"), 12, "{replies:?}");
    assert_eq!(rig.health("a").await.state, "healthy");
}

#[tokio::test]
async fn a_tool_call_has_a_deadline_too() {
    let rig = Scenario::new(Script::new().role().tool_call("write").hang())
        .config(json!({"deadlines": {"tool_call_stall": "2s"}}))
        .start()
        .await;
    let reply = rig.chat().await;

    assert_error_event(&reply, Outcome::StallTimeout);
    assert_took(reply.total, secs(2));
}

#[tokio::test]
async fn an_even_trickle_below_the_floor_is_a_slow_stream() {
    let rig = Scenario::new(Script::healthy(60, ms(400)))
        .config(json!({"deadlines": {"min_tokens_per_second": 5, "rate_window": "2s"}}))
        .start()
        .await;
    rig.a.play_once(Script::healthy(60, ms(50)));
    assert_served_by(&rig.chat().await, "a");

    let reply = rig.chat().await;

    assert_error_event(&reply, Outcome::SlowStream);
    assert_took(reply.total, secs(2));
    wait_for_cancelled(&rig.a, 1).await;
}

#[tokio::test]
async fn a_long_prompt_gets_longer_for_its_first_token() {
    let slow = Script::new().wait(ms(3500)).role().tokens(5, ms(10)).finish();
    let rig = Scenario::new(slow)
        .config(json!({"deadlines": {"first_token_per_1k_input": "100ms"}}))
        .start()
        .await;
    let long = Call::chat().prompt("word ".repeat(40_000));
    let image = format!("data:image/png;base64,{}", "QUJD".repeat(150_000));
    let parts = json!([{"type": "image_url", "image_url": {"url": image}}]);
    let picture = Call::chat().set("messages", json!([{"role": "user", "content": parts}]));

    let (long, short, picture) = tokio::join!(rig.call(&long), rig.chat(), rig.call(&picture));

    assert_served_by(&long, "a");
    assert_served_by(&short, "b");
    assert_served_by(&picture, "b");
}

#[tokio::test]
async fn total_ends_a_stream_that_is_otherwise_healthy() {
    let rig = Scenario::new(Script::healthy(1000, ms(50)))
        .config(json!({"deadlines": {"total": "3s"}}))
        .start()
        .await;
    let reply = rig.chat().await;

    assert_error_event(&reply, Outcome::TotalTimeout);
    assert_took(reply.total, secs(3));
    wait_for_cancelled(&rig.a, 1).await;
}

#[tokio::test]
async fn total_spans_all_attempts() {
    let rig = Scenario::new(Script::silent())
        .b(Script::healthy(1000, ms(50)))
        .config(json!({"deadlines": {"total": "4s"}}))
        .start()
        .await;
    let reply = rig.chat().await;

    assert_error_event(&reply, Outcome::TotalTimeout);
    assert_eq!(reply.backend(), Some("b"));
    assert_took(reply.total, secs(4));
}

#[tokio::test]
async fn a_non_streaming_call_has_no_first_token_or_stall_clock() {
    let rig = Scenario::new(Script::new().wait(FIRST_TOKEN + ms(500)).tokens(5, ms(10)).finish())
        .config(json!({"deadlines": {"total": "4s"}}))
        .start()
        .await;
    let call = Call::chat().non_streaming();

    let reply = rig.call(&call).await;
    assert_served_by(&reply, "a");
    assert_eq!(reply.json()["choices"][0]["message"]["content"], rig.a.text(5));
    let timeline = rig.timeline(0).await;
    assert_eq!((timeline.streaming, timeline.first_token_ms), (Some(false), None));
    assert_eq!((timeline.output_tokens, timeline.output_tokens_estimated), (Some(5), false));

    rig.a.play(Script::silent());
    let reply = rig.call(&call).await;
    assert_refused(&reply, 504, Outcome::TotalTimeout);
    assert_took(reply.total, secs(4));
    assert_eq!(rig.b.counts().requests, 0);
}

#[tokio::test]
async fn headers_are_held_no_longer_than_the_bound_and_then_nothing_is_retried() {
    let rig = Scenario::new(Script::new().role().comments_for_ever(ms(100)))
        .never_relayed()
        .config(json!({"deadlines": {"hold": "500ms"}}))
        .start()
        .await;
    let reply = rig.chat().await;

    assert_took(reply.headers_at.unwrap(), ms(500));
    assert_error_event(&reply, Outcome::FirstTokenTimeout);
    assert_took(reply.total, FIRST_TOKEN);
    assert_eq!(rig.b.counts().requests, 0);
    assert_word(&rig.timeline(0).await.retry, Verdict::Committed);
}

#[tokio::test]
async fn a_preamble_too_large_to_hold_is_let_through() {
    let comment = format!(": {}\n\n", "x".repeat(1000));
    let preamble = comment.repeat(2000);
    let script =
        Script::new().role().raw(preamble.clone()).wait(ms(100)).tokens(5, ms(10)).finish();
    let rig = Scenario::new(script).start().await;
    let reply = rig.chat().await;

    assert_served_by(&reply, "a");
    assert!(reply.text().contains(&preamble));
}

#[tokio::test]
async fn without_error_events_a_stall_resets_the_stream() {
    let rig = Scenario::new(Script::new().role().tokens(3, ms(25)).hang())
        .config(json!({"error_events": false}))
        .start()
        .await;
    let reply = rig.chat().await;

    assert!(matches!(reply.ending, Ending::Reset(_)), "{reply:?}");
    assert_eq!(content(&reply), rig.a.text(3));
    assert_eq!(rig.timeline(0).await.outcome, "stall_timeout");
}

#[tokio::test]
async fn a_client_with_a_read_timeout_hears_something_before_it() {
    let slow = Script::new().role().wait(secs(4)).tokens(5, ms(10)).finish();
    let rig = Scenario::new(slow).config(json!({"deadlines": {"first_token": "9s"}})).start().await;

    let reply = rig.call(&Call::chat().header("x-stainless-read-timeout", "2.5")).await;

    assert_served_by(&reply, "a");
    assert_took(reply.headers_at.unwrap(), secs(2));
}

#[tokio::test]
async fn the_usage_that_a_backend_reports_corrects_the_allowance() {
    let dense = Script::new().tokens(2, ms(10)).finish_reason("stop").usage(30_000, 2, 0).done();
    let rig = Scenario::new(dense)
        .config(json!({"deadlines": {"first_token_per_1k_input": "100ms"}}))
        .start()
        .await;

    assert_all_served(&rig.calls(&Call::chat().prompt("word ".repeat(8000)), 30, 1).await);

    let timelines = rig.timelines(30).await;
    let allowance =
        |index: usize| span(timelines[index].deadlines.unwrap().first_token_ms) - FIRST_TOKEN;
    assert!((ms(900)..ms(1100)).contains(&allowance(0)), "{:?}", allowance(0));
    assert!((ms(2400)..ms(3100)).contains(&allowance(29)), "{:?}", allowance(29));
}

#[tokio::test]
async fn a_pause_of_envoy_itself_is_not_taken_for_a_stall() {
    let rig = Scenario::new(Script::healthy(30, ms(200))).start().await;
    let pause = async {
        wait_for_in_flight(&rig.a, 100).await;
        sleep(ms(500)).await;
        rig.pause_envoy(STALL * 3).await;
    };
    let call = Call::chat();

    let (replies, ()) = tokio::join!(rig.calls(&call, 100, 100), pause);

    assert_all_served(&replies);
    assert_eq!(rig.load_reports(), [""; 0]);
}
