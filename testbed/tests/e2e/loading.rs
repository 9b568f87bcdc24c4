//! A backend that is loading its model, or has gone cold.

use crate::support::*;

async fn only_a_loading_backend(model_load: &str) -> Rig {
    Scenario::new(Script::loading())
        .without_fallback()
        .config(json!({"deadlines": {"model_load": model_load}, "routing": {"probe_interval": "500ms"}}))
        .start()
        .await
}

#[tokio::test]
async fn a_model_that_loads_in_time_is_waited_for_with_one_poller() {
    let rig = only_a_loading_backend("8s").await;
    rig.a.play_for(secs(3), Script::loading(), healthy());

    let replies = rig.paced_calls(&Call::chat(), 20, ms(100)).await;

    assert_eq!(count_served_by(&replies, "a"), 20, "{replies:?}");
    assert!(replies[0].first_token.unwrap() >= secs(3));
    let polls = rig.a.counts().requests - 20;
    assert!(polls < 20, "{polls} requests met the loading backend");
    let timelines = rig.timelines(20 + polls).await;
    assert_word(&timelines[0].cause, "loading");
    assert_word(&timelines[0].retry, Verdict::AwaitModel);
    let waited = |timeline: &Timeline| timeline.model_load_ms.is_some_and(|wait| wait > 500.0);
    assert!(timelines.iter().any(|timeline| waited(timeline) && timeline.cold_start == Some(true)));
}

#[tokio::test]
async fn a_load_that_takes_too_long_fails_fast_until_a_probe_succeeds() {
    let rig = only_a_loading_backend("2s").await;

    let reply = rig.chat().await;
    assert_refused(&reply, 503, Outcome::ModelLoadTimeout);
    assert_took(reply.total, secs(2));

    let reply = rig.chat().await;
    assert_refused(&reply, 503, Outcome::ModelLoadTimeout);
    assert_took(reply.total, ms(0));

    rig.a.play(healthy());
    rig.call_until("a call is served", Reply::is_complete).await;
    assert_all_served(&rig.calls(&Call::chat(), 5, 5).await);
}

#[tokio::test]
async fn a_loading_backend_is_routed_around_when_another_can_serve() {
    let rig = Scenario::new(Script::loading()).start().await;

    let replies = rig.calls(&Call::chat(), 5, 1).await;

    assert_eq!(count_served_by(&replies, "b"), 5, "{replies:?}");
    assert_took(replies[0].total, ms(0));
    assert!(rig.a.counts().requests <= 2, "{:?}", rig.a.counts());
    assert_eq!(rig.health("a").await.state, "loading");

    rig.a.play(healthy());
    rig.call_until("traffic returns", |reply| reply.backend() == Some("a")).await;
}

#[tokio::test]
async fn a_refused_connection_means_loading_only_where_the_backend_says_so() {
    let mut rig = only_a_loading_backend("10s").await;
    rig.a.play(healthy());
    rig.a.stop().await;

    let reply = rig.chat().await;
    assert_eq!(reply.status, Some(503), "{reply:?}");
    assert!(reply.total < secs(4), "{reply:?}");
    assert_word(&rig.timeline(0).await.cause, "refused");

    rig.reload(json!({"backends": {"a": {"refused_means_loading": true}}})).await.unwrap();
    let restart = async {
        sleep(secs(4)).await;
        rig.a.restart().await;
    };
    let (reply, ()) = tokio::join!(rig.chat(), restart);
    assert_served_by(&reply, "a");
}

#[tokio::test]
async fn a_backend_that_has_gone_cold_gets_longer_for_its_first_token() {
    let rig = Scenario::new(healthy())
        .config(json!({"backends": {"a": {"cold_after": "2s"}}, "deadlines": {"model_load": "5s"}}))
        .start()
        .await;
    assert_served_by(&rig.chat().await, "a");
    rig.a.play(Script::new().wait(FIRST_TOKEN + secs(1)).tokens(5, ms(10)).finish());

    sleep(ms(2500)).await;
    let (cold, warm) = (rig.chat().await, rig.chat().await);

    assert_served_by(&cold, "a");
    assert_served_by(&warm, "b");
    let timelines = rig.timelines(4).await;
    assert_eq!(timelines[1].cold_start, Some(true));
    assert_eq!(timelines[1].deadlines.unwrap().first_token_ms, Some(7000.0));
    assert_ne!(timelines[2].cold_start, Some(true));
}
