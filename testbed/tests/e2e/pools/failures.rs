//! One bad replica costs no call and no fallback (P1, P2).

use super::*;

const CALLS: usize = 150;

fn only_pings() -> Script {
    Script::new().role().comments_for_ever(ms(100))
}

/// Finds the replicas, lets `spoil` loose on `r1`, and returns the attempts of the next calls.
async fn trial(rig: &Rig, spoil: impl AsyncFnOnce(&Backend)) -> Vec<Timeline> {
    let (earlier, bad) = (find_replicas(rig, 4).await, &rig.replicas[1]);
    spoil(bad).await;

    let replies = ask(rig, CALLS).await;

    assert_served_in_the_pool(&replies);
    assert_eq!(rig.b.counts().requests, 0);
    let attempts = attempts(rig, &earlier, &replies).await;
    let tried = count_at(&attempts, bad.address());
    assert!((1..=CALLS / 10).contains(&tried), "{tried} calls tried the bad replica");
    assert!(blamed(rig).await.contains(&bad.address()), "{:?}", replicas(rig).await);
    attempts
}

#[tokio::test]
async fn a_replica_is_killed() {
    let rig = pool().start().await;

    let attempts = trial(&rig, Backend::stop).await;

    assert_eq!(blamed(&rig).await, [rig.replicas[1].address()]);
    for failed in attempts.iter().filter(|attempt| attempt.outcome != "ok") {
        assert_word(&failed.replica, rig.replicas[1].address());
        assert_word(&failed.retry, Verdict::Sibling);
    }
}

#[tokio::test]
async fn a_replica_only_pings() {
    trial(&pool().start().await, async |bad| bad.play(only_pings())).await;
}

#[tokio::test]
async fn a_replica_answers_500() {
    trial(&pool().start().await, async |bad| bad.play(Script::error(500))).await;
}

#[tokio::test]
async fn a_replica_turns_jittery() {
    let rig = with_default_verdicts(Script::healthy(12, ms(30))).replicas(4).start().await;
    let jittery = Script::new().role().uneven_tokens(21, &[ms(5), ms(5), ms(5), ms(150)]).finish();

    trial(&rig, async |bad| bad.play(jittery)).await;
}

#[tokio::test]
async fn a_replica_is_dead_before_the_proxy_has_found_any() {
    let rig = pool().workers(4).start().await;
    rig.replicas[0].stop().await;

    let replies = ask(&rig, CALLS).await;

    assert_served_in_the_pool(&replies);
    let tried = count_at(&attempts(&rig, &[], &replies).await, rig.replicas[0].address());
    assert!((1..=CALLS / 10).contains(&tried), "{tried} calls tried the dead replica");
}

#[tokio::test]
async fn a_sibling_answers_where_there_is_no_fallback() {
    trial(&pool().without_fallback().start().await, async |bad| bad.play(only_pings())).await;
}

#[tokio::test]
async fn a_replica_resets_while_its_200_is_held_over_http2() {
    let rig = pool().http2(true).start().await;

    trial(&rig, async |bad| bad.play(Script::new().role().wait(ms(30)).reset())).await;

    assert_eq!(rig.replicas[0].requests()[0].version, reqwest::Version::HTTP_2);
}

#[tokio::test]
async fn workers_share_what_they_learn_and_a_reload_keeps_it() {
    let mut rig = pool().workers(4).start().await;
    trial(&rig, async |bad| bad.play(Script::error(500))).await;
    assert!(rig.workers_used().await > 1);

    rig.reload(json!({"routing": {"probe_interval": "1h"}})).await.unwrap();

    assert_eq!(replicas(&rig).await.len(), 4);
    assert_eq!(blamed(&rig).await, [rig.replicas[1].address()]);
    let before = rig.replicas[1].counts().requests;
    assert_served_in_the_pool(&ask(&rig, 40).await);
    // A probe may have been due already.
    assert!(rig.replicas[1].counts().requests <= before + 1);
}

#[tokio::test]
async fn one_hop_cannot_retry_but_traffic_leaves_the_bad_replica() {
    for setup in [Setup::DropIn, Setup::Held] {
        let rig = pool().setup(setup).start().await;
        find_replicas(&rig, 4).await;
        rig.replicas[1].play(Script::error(500));

        let replies = ask(&rig, CALLS).await;

        let served = count_served_by(&replies, "a");
        assert!(served >= CALLS - CALLS / 10, "{setup:?}: {served}");
        assert_eq!(rig.b.counts().requests, 0, "{setup:?}");
        assert_eq!(blamed(&rig).await, [rig.replicas[1].address()], "{setup:?}");
    }
}

#[tokio::test]
async fn the_fallback_serves_when_the_whole_pool_dies() {
    let rig = pool().start().await;
    find_replicas(&rig, 4).await;
    join_all(rig.replicas.iter().map(|replica| replica.stop())).await;

    let mut replies = Vec::new();
    for _ in 0..40 {
        replies.push(rig.call(&question()).await);
    }

    assert_eq!(count_served_by(&replies, "b"), 40);
    assert!(replies[20..].iter().filter(|reply| reply.attempts() == Some(1)).count() >= 16);
}

#[tokio::test]
async fn an_envoy_that_does_not_steer_has_the_right_host_blamed_and_is_tried_again() {
    const WARNING: &str = "routing.steer_replicas is set, but Envoy does not";
    for declared in [false, true] {
        let mut rig = pool().config(json!({"routing": {"steer_replicas": false}})).start().await;
        // A reload changes only the filter, so Envoy stays without its session filter.
        rig.reload(json!({"routing": {"steer_replicas": declared}})).await.unwrap();
        rig.replicas[1].play(Script::error(500));

        for _ in 0..CALLS {
            assert_served_by(&rig.call(&question()).await, "a");
        }

        let (reports, bad) = (rig.load_reports(), format!(" {} ", rig.replicas[1].address()));
        assert!(reports.len() == 1 && reports[0].contains(&bad), "{declared}: {reports:?}");
        assert_eq!(rig.health("a").await.state, "healthy", "declared: {declared}");
        assert_eq!(rig.envoy.log().matches(WARNING).count(), usize::from(declared));
    }
}

#[tokio::test]
async fn the_fallback_serves_every_call_that_a_dying_pool_had() {
    let rig = pool().start().await;
    find_replicas(&rig, 4).await;
    let late_error = Script::new().status(500).wait(ms(200)).json(&json!({"error": "broken"}));
    all_play(&rig, &late_error);

    let replies = join_all((0..24).map(async |_| rig.call(&question()).await)).await;

    assert_eq!(count_served_by(&replies, "b"), 24);
}
