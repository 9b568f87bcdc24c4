//! One tenant's flood or failures go unnoticed by the others, on several workers.

use super::*;

async fn shared_backend(slots: u32, mut file: Value) -> Rig {
    file["backends"] = json!({"a": {"max_concurrent": slots}});
    file["routing"] = json!({"prefer": ["a"], "signals": []});
    file["admission"]["tenant_header"] = json!("x-tenant");
    generated(healthy(), file).workers(4).start().await
}

fn is_noisy(request: &Received) -> bool {
    request.header("x-tenant") == Some("noisy")
}

#[tokio::test]
async fn a_tenant_that_fills_the_queue_makes_room_for_another() {
    let rig = shared_backend(6, json!({"admission": {"max_per_tenant": 4}})).await;
    rig.a.play_with(|it| if is_noisy(it) { Script::silent() } else { healthy() });
    let flood: Vec<_> = (0..300).map(|_| rig.spawn(&of_tenant("noisy"))).collect();
    let ended = || flood.iter().filter(|call| call.is_finished()).count();
    rig.wait_for_status(|status| status.queued == 256 && ended() == 40).await;

    let replies = rig.calls(&of_tenant("quiet"), 24, 12).await;

    assert_all_served(&replies);
    assert!(rig.workers_used().await > 1);
    assert!((41..=64).contains(&ended()), "{} of the flood were refused", ended());
    for call in flood.into_iter().filter(|call| call.is_finished()) {
        assert_refused(&call.await.unwrap(), 429, Outcome::QueueFull);
    }
}

#[tokio::test]
async fn free_slots_go_to_tenants_in_turn() {
    let rig = shared_backend(1, json!({})).await;
    rig.a.play_once(Script::silent());
    let ahead = rig.spawn(&of_tenant("noisy"));
    wait_for_in_flight(&rig.a, 1).await;
    let mut calls: Vec<_> = (0..20).map(|_| rig.spawn(&of_tenant("noisy"))).collect();
    wait_for_queued(&rig, 20).await;
    calls.extend((0..4).map(|_| rig.spawn(&of_tenant("quiet"))));
    wait_for_queued(&rig, 24).await;

    ahead.abort();

    for call in calls {
        assert_served_by(&call.await.unwrap(), "a");
    }
    let order: Vec<_> = rig.a.requests().iter().skip(1).map(is_noisy).collect();
    assert!(order[..8].chunks(2).all(|pair| pair[0] != pair[1]), "{order:?}");
}

#[tokio::test]
async fn a_tenant_whose_calls_all_fail_leaves_others_their_retries() {
    let rig = shared_backend(50, json!({"retry": {"backoff": "10ms"}})).await;
    rig.a.play(Script::error(500));
    rig.calls(&of_tenant("noisy"), 80, 8).await;
    let timelines = rig.timelines(rig.a.counts().requests).await;
    let exhausted = |it: &&Timeline| it.retry.as_deref() == Some(Verdict::BudgetExhausted.as_str());
    assert!(timelines.iter().filter(exhausted).count() > 20);

    rig.a.play(healthy());
    for _ in 0..4 {
        rig.a.play_once(Script::error(500));
        let reply = rig.call(&of_tenant("quiet")).await;

        assert_served_by(&reply, "a");
        assert_eq!(reply.attempts(), Some(2));
    }
}
