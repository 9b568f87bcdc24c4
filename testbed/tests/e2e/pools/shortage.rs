//! A pool that is short of room, behind two workers.

use super::*;

fn with_slots(slots: u32, deadlines: Value) -> Scenario {
    let backends = json!({"a": {"max_concurrent_per_replica": slots}});
    pool().workers(2).config(json!({"backends": backends, "deadlines": deadlines}))
}

fn patient() -> Value {
    json!({"queue": "1m", "first_token": "1m", "stall": "1m", "total": "2m"})
}

fn in_flight(rig: &Rig) -> Vec<usize> {
    rig.replicas.iter().map(|replica| replica.counts().in_flight).collect()
}

async fn wait_for_in_flight_sum(rig: &Rig, count: usize) {
    let deadline = Instant::now() + secs(20);
    while in_flight(rig).iter().sum::<usize>() != count {
        assert!(Instant::now() < deadline, "the replicas have {:?}", in_flight(rig));
        sleep(ms(10)).await;
    }
}

/// About 20,000 tokens.
fn document(number: usize) -> Call {
    question().prompt(format!("Document {number}. {}", "word".repeat(20_000)))
}

#[tokio::test]
async fn calls_keep_clear_of_a_replica_until_it_has_read_its_long_prompt() {
    let mut deadlines = patient();
    deadlines["first_token_per_1k_input"] = json!("250ms");
    let rig = with_slots(8, deadlines).start().await;
    find_replicas(&rig, 4).await;
    all_play(&rig, &Script::new().headers().hang());
    let reading = rig.spawn(&document(0));
    wait_for_in_flight_sum(&rig, 1).await;
    let reader = format!("r{}", in_flight(&rig).iter().position(|count| *count == 1).unwrap());
    all_play(&rig, &brief());

    assert!(ask(&rig, 60).await.iter().all(|reply| author(reply) != reader));

    reading.abort();
    rig.wait_until_idle().await;
    assert!(ask(&rig, 60).await.iter().any(|reply| author(reply) == reader));
}

#[tokio::test]
async fn a_call_waits_in_the_queue_while_every_replica_has_too_much_to_read() {
    let mut deadlines = patient();
    deadlines["first_token_per_1k_input"] = json!("3s");
    let rig = with_slots(8, deadlines).without_fallback().start().await;
    find_replicas(&rig, 4).await;
    all_play(&rig, &Script::new().headers().hang());
    let reading = Vec::from_iter((0..4).map(|number| rig.spawn(&document(number))));
    wait_for_in_flight_sum(&rig, 4).await;
    assert_eq!(in_flight(&rig), [1; 4]);
    all_play(&rig, &brief());

    let waiter = rig.spawn(&question());
    rig.wait_for_status(|status| status.queued == 1).await;
    reading[0].abort();

    assert_served_by(&waiter.await.unwrap(), "a");
    reading.iter().for_each(|call| call.abort());
}

#[tokio::test]
async fn a_restarted_replica_takes_the_waiting_calls_with_no_probe() {
    let config = json!({"routing": {"probe_interval": "1h"}});
    let rig = with_slots(1, patient()).config(config).without_fallback().start().await;
    find_replicas(&rig, 4).await;
    rig.replicas[0].stop().await;
    while blamed(&rig).await.is_empty() {
        assert_served_in_the_pool(&rig.calls(&question(), 1, 1).await);
    }
    all_play(&rig, &Script::new().tokens(1, ms(0)).hang());
    let open = Vec::from_iter((0..3).map(|_| rig.spawn(&question())));
    wait_for_in_flight_sum(&rig, 3).await;

    rig.replicas[0].play(brief());
    rig.replicas[0].restart().await;

    assert!(ask(&rig, 8).await.iter().all(|reply| author(reply) == "r0"));
    assert_eq!(blamed(&rig).await, []);
    open.iter().for_each(|call| call.abort());
}

#[tokio::test]
async fn a_call_waits_three_seconds_for_its_pool_once_the_fallback_has_eight() {
    let rig = with_slots(1, patient()).start().await;
    find_replicas(&rig, 4).await;
    let endless = Script::new().tokens(1, ms(0)).hang();
    all_play(&rig, &endless);
    rig.b.play(endless);
    let open = Vec::from_iter((0..12).map(|_| rig.spawn(&question())));
    wait_for_in_flight(&rig.b, 8).await;
    rig.b.play(brief());

    let reply = rig.call(&question()).await;

    assert_served_by(&reply, "b");
    assert_took(reply.total, secs(3));
    open.iter().for_each(|call| call.abort());
}
