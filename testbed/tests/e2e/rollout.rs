//! Turning the filter on without risk, and changing it while it runs.

use crate::support::*;

/// Pauses for longer than `stall`, and then finishes.
fn hesitant() -> Script {
    Script::new().role().tokens(2, ms(10)).wait(STALL + secs(1)).tokens(2, ms(10)).finish()
}

#[tokio::test]
async fn observe_mode_records_what_would_have_happened_and_does_none_of_it() {
    let rig = Scenario::new(healthy())
        .config(
            json!({"mode": "observe", "max_output_tokens": 1, "backends": {"a": {"model": "x"}}}),
        )
        .start()
        .await;
    let meet = async |index, script, outcome: Outcome, observed: Outcome| {
        rig.a.play_once(script);
        let reply = rig.chat().await;
        let timeline = rig.timeline(index).await;
        assert_eq!(timeline.outcome, outcome.as_str());
        assert_word(&timeline.observed_outcome, observed);
        assert_word(&timeline.mode, "observe");
        reply
    };

    let late = Script::new().role().wait(FIRST_TOKEN + secs(1)).tokens(2, ms(10)).finish();
    let reply = meet(0, late, Outcome::FirstTokenTimeout, Outcome::Ok).await;
    assert!(reply.is_complete(), "{reply:?}");
    assert_took(reply.first_byte.unwrap(), ms(0));

    assert!(meet(1, hesitant(), Outcome::StallTimeout, Outcome::Ok).await.is_complete());

    let cut = Script::new().tokens(2, ms(10));
    assert_eq!(
        meet(2, cut, Outcome::Truncated, Outcome::Truncated).await.ending,
        Ending::SilentCut
    );

    let failure = Outcome::UpstreamError;
    assert_eq!(meet(3, Script::error(500), failure, failure).await.status, Some(500));

    assert!(rig.a.requests().iter().all(|request| request.body == Call::chat().payload()));
    assert_eq!((rig.a.counts().cancelled, rig.b.counts().requests), (0, 0));
    assert!(rig.call(&Call::chat().header(header::CLASS, "nonsense")).await.is_complete());
}

#[tokio::test]
async fn observe_mode_says_where_it_would_queue_and_reroute() {
    let mut rig = Scenario::new(Script::healthy(10, ms(100)))
        .without_fallback()
        .config(json!({"mode": "observe", "backends": {"a": {"max_concurrent": 1}}}))
        .start()
        .await;

    assert_all_served(&rig.calls(&Call::chat(), 3, 3).await);
    assert_eq!(rig.a.counts().peak_in_flight, 3);
    let timelines = rig.timelines(3).await;
    assert_eq!(timelines.iter().filter(|timeline| timeline.would_queue == Some(true)).count(), 2);

    rig.reload(json!({"routing": {"fallback": ["b"]}})).await.unwrap();
    rig.a.play(Script::error(500));
    rig.calls(&Call::chat(), 5, 1).await;
    let last = rig.timeline(7).await;
    assert_word(&last.backend, "a");
    assert_word(&last.would_route_to, "b");
    assert_eq!(rig.b.counts().requests, 0);
}

#[tokio::test]
async fn the_mode_is_set_by_rule_and_switched_by_reload() {
    let rule = |mode| json!([{"name": "trial", "match": {"model": "trial"}, "mode": mode}]);
    let mut rig = Scenario::new(hesitant())
        .config(json!({"mode": "observe", "rules": rule("enforce")}))
        .start()
        .await;
    let trial = Call::chat().model("trial");

    let (usual, ruled) = tokio::join!(rig.chat(), rig.call(&trial));
    assert!(usual.is_complete(), "{usual:?}");
    assert_error_event(&ruled, Outcome::StallTimeout);

    rig.reload(json!({"mode": "enforce", "rules": rule("observe")})).await.unwrap();

    let (usual, ruled) = tokio::join!(rig.chat(), rig.call(&trial));
    assert_error_event(&usual, Outcome::StallTimeout);
    assert!(ruled.is_complete(), "{ruled:?}");
}

#[tokio::test]
async fn enforce_percent_applies_to_that_share_of_calls_through_all_their_attempts() {
    let mut rig = Scenario::new(Script::error(500))
        .config(json!({"routing": {"signals": []}, "enforce_percent": 100}))
        .start()
        .await;
    // The middle range is five standard deviations to each side.
    for (percent, count, expected) in [(0, 20, 0..=0), (30, 200, 28..=92), (100, 20, 20..=20)] {
        rig.reload(json!({"enforce_percent": percent})).await.unwrap();
        let replies = rig.calls(&Call::chat(), count, 10).await;

        let enforced = count_served_by(&replies, "b");
        assert!(expected.contains(&enforced), "{enforced} of {count} at {percent}%");
        let observed = replies.iter().filter(|reply| reply.status == Some(500)).count();
        assert_eq!(enforced + observed, count);
    }
    for retry in rig.envoy.timelines().iter().filter(|timeline| timeline.attempt > 1) {
        assert_word(&retry.mode, "enforce");
    }
}

#[tokio::test]
async fn calls_under_way_keep_their_deadlines_and_their_failover_across_a_reload() {
    let mut rig = Scenario::new(healthy())
        .config(json!({"deadlines": {"first_token": "4s", "stall": "4s"}}))
        .start()
        .await;
    rig.a.play_once(Script::new().tokens(3, ms(10)).hang());
    let stalled = rig.spawn(&Call::chat());
    wait_for_in_flight(&rig.a, 1).await;
    rig.a.play_once(Script::silent());
    let unanswered = rig.spawn(&Call::chat());
    wait_for_in_flight(&rig.a, 2).await;

    rig.reload(json!({"deadlines": {"first_token": "20s", "stall": "20s"}})).await.unwrap();

    let (stalled, unanswered) = (stalled.await.unwrap(), unanswered.await.unwrap());
    assert_error_event(&stalled, Outcome::StallTimeout);
    assert_took(stalled.total, secs(4));
    assert_served_by(&unanswered, "b");
    assert_took(unanswered.total, secs(4));
}

#[tokio::test]
async fn envoy_does_not_start_with_a_bad_configuration() {
    let scenario = Scenario::new(healthy()).config(json!({"deadlines": {"stall": 3}})).fresh();

    let error = scenario.try_start().await.err().expect("Envoy started").to_string();

    assert!(error.contains("configuration rejected: deadlines.stall: "), "{error}");
}

#[tokio::test]
async fn a_bad_update_is_refused_by_its_path_and_the_running_one_goes_on() {
    let mut rig = Scenario::new(Script::error(500)).workers(2).start().await;
    let bad_rule = json!({"name": "r", "match": {"model": "m"}, "deadlines": {"total": "soon"}});
    for (change, path, hint) in [
        (json!({"deadlines": {"first_tokn": "1s"}}), "deadlines", "`first_token`"),
        (json!({"routing": {"fallback": ["c"]}}), "routing.fallback", "`c`"),
        (json!({"backends": {"a": {"max_concurrent": -1}}}), "backends.a.max_concurrent", "-1"),
        (json!({"rules": [bad_rule]}), "rules[0].deadlines.total", "soon"),
    ] {
        let error = rig.reload(change).await.unwrap_err().to_string();

        assert!(error.contains(&format!("configuration rejected: {path}")), "{error}");
        assert!(error.contains(hint), "{error}");
        assert_served_by(&rig.call(&chat_on_any_worker()).await, "b");
    }
    rig.reload(json!({"region": "good"})).await.unwrap();
    assert_served_by(&rig.chat().await, "b");
}
