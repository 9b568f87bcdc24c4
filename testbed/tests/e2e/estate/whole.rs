//! Calls that do not stream have a deadline of their own.

use super::*;

fn within_two_seconds() -> Value {
    json!({"deadlines": {"response": "2s", "response_per_1k_output": "1s"}})
}

#[tokio::test]
async fn a_frozen_backend_is_left_at_the_deadline() {
    let after_headers = Script::new().header("content-type", "application/json").headers().hang();
    for frozen in [Script::silent(), after_headers] {
        let rig = generated(frozen, within_two_seconds()).start().await;

        let reply = rig.call(&Call::chat().non_streaming()).await;

        assert_served_by(&reply, "b");
        assert_took(reply.total, secs(2));
        wait_for_cancelled(&rig.a, 1).await;
        let first = rig.timeline(0).await;
        assert_eq!(first.outcome, Outcome::ResponseTimeout.as_str());
        assert_word(&first.retry, Verdict::Failover);
        assert_eq!(first.deadlines.unwrap().response_ms, Some(2000.0));
    }
}

#[tokio::test]
async fn with_one_hop_the_client_is_told_why() {
    let rig = generated(Script::silent(), within_two_seconds()).setup(Setup::Held).start().await;

    let reply = rig.call(&Call::chat().non_streaming()).await;

    assert_refused(&reply, 504, Outcome::ResponseTimeout);
    assert_took(reply.total, secs(2));
}

#[tokio::test]
async fn a_large_cap_gets_more_time_and_a_stream_has_no_such_deadline() {
    let slow = Script::new().role().wait(secs(3)).tokens(TOKENS, ms(10)).finish();
    let rig = generated(slow, within_two_seconds()).start().await;

    let capped = Call::chat().non_streaming().set("max_tokens", 8000);
    let (whole, stream) = tokio::join!(rig.call(&capped), rig.chat());

    assert_served_by(&whole, "a");
    assert_served_by(&stream, "a");
    let timelines = rig.timelines(2).await;
    let whole = timelines.iter().find(|it| it.streaming == Some(false)).unwrap();
    assert_eq!(whole.output_cap, Some(8000));
    assert_eq!(whole.deadlines.unwrap().response_ms, Some(10_000.0));
}

#[tokio::test]
async fn an_observed_call_is_not_cut_and_its_timeline_says_that_it_would_have_been() {
    let mut file = within_two_seconds();
    file["mode"] = json!("observe");
    let slow = Script::new().role().wait(secs(3)).tokens(TOKENS, ms(10)).finish();
    let rig = generated(slow, file).start().await;

    let reply = rig.call(&Call::chat().non_streaming()).await;

    assert!(reply.is_complete(), "{reply:?}");
    let timeline = rig.timeline(0).await;
    assert_eq!(timeline.outcome, Outcome::ResponseTimeout.as_str());
    assert_word(&timeline.observed_outcome, Outcome::Ok);
}
