//! `max_concurrent_per_replica`.

use super::*;

fn with_slots(slots: usize) -> Scenario {
    pool().workers(4).config(json!({"backends": {"a": {"max_concurrent_per_replica": slots}}}))
}

#[tokio::test]
async fn the_fallback_gets_a_call_only_when_every_replica_is_full() {
    let rig = with_slots(5).start().await;
    find_replicas(&rig, 4).await;
    rig.wait_until_idle().await;
    all_play(&rig, &Script::healthy(1000, ms(100)));

    // These calls are all the same, so all would go to one replica.
    let _streams: Vec<_> = (0..20).map(|_| rig.spawn(&chat_on_any_worker())).collect();

    join_all(rig.replicas.iter().map(|replica| wait_for_in_flight(replica, 5))).await;
    assert_eq!(rig.b.counts().requests, 0);
    assert_served_by(&rig.chat().await, "b");
}

#[tokio::test]
async fn waiters_get_the_slots_of_any_replica() {
    let rig = with_slots(1).without_fallback().start().await;
    find_replicas(&rig, 4).await;
    rig.wait_until_idle().await;
    let answer = Script::new().role().tokens(1, ms(0)).wait(ms(200)).finish();
    for replica in &rig.replicas {
        // Calls that look for replicas may meet on one, so the count starts again here.
        replica.renew(answer.clone()).await.unwrap();
    }

    assert_served_in_the_pool(&rig.calls(&chat_on_any_worker(), 24, 24).await);

    for counts in rig.replicas.iter().map(|replica| replica.counts()) {
        assert!(counts.peak_in_flight == 1 && counts.requests >= 2, "{counts:?}");
    }
}
