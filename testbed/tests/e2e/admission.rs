//! Slots and the queue: exact limits, quick refusals, and no slot ever lost.

use tokio::task::JoinHandle;

use crate::support::*;

/// A stream that outlasts its test.
fn endless() -> Script {
    Script::healthy(10_000, ms(100))
}

fn batch() -> Call {
    chat_on_any_worker().header(header::CLASS, "batch")
}

fn only_a(script: Script, slots: u32) -> Scenario {
    Scenario::new(script).without_fallback().config(
        json!({"backends": {"a": {"max_concurrent": slots}}, "deadlines": {"queue": "20s"}}),
    )
}

fn spawn_many(rig: &Rig, call: &Call, count: usize) -> Vec<JoinHandle<Reply>> {
    (0..count).map(|_| rig.spawn(call)).collect()
}

async fn wait_for_queued(rig: &Rig, count: u32) {
    rig.wait_for_status(|status| status.queued == count).await;
}

#[tokio::test]
async fn a_full_queue_refuses_at_once_and_a_long_wait_at_its_deadline() {
    let rig = only_a(endless(), 1)
        .config(json!({"deadlines": {"queue": "2s"}, "admission": {"max_queued": 1}}))
        .start()
        .await;
    let _running = rig.spawn(&Call::chat());
    wait_for_in_flight(&rig.a, 1).await;
    let waiting = rig.spawn(&Call::chat());
    wait_for_queued(&rig, 1).await;

    let (refused, expired) = (rig.chat().await, waiting.await.unwrap());

    assert_refused(&refused, 429, Outcome::QueueFull);
    assert_took(refused.total, ms(0));
    assert_refused(&expired, 429, Outcome::QueueTimeout);
    assert_took(expired.total, secs(2));
    for reply in [refused, expired] {
        assert!(reply.header("retry-after").unwrap().parse::<u32>().unwrap() >= 1);
    }
    assert_eq!(rig.a.counts().requests, 1);
    assert_took(span(rig.timeline(1).await.queue_ms), secs(2));
}

#[tokio::test]
async fn the_limit_holds_exactly_across_workers_and_none_starves() {
    // The slot is free when the filter has seen the end, which is after the backend has sent it.
    let rig = only_a(Script::healthy(3, ms(50)), 3).workers(4).start().await;

    let replies = rig.calls(&chat_on_any_worker(), 90, 18).await;

    assert_all_served(&replies);
    assert_eq!(rig.a.counts().peak_in_flight, 3);
    assert!(rig.workers_used().await >= 3);
    let waits = sorted(rig.timelines(90).await.iter().map(|timeline| span(timeline.queue_ms)));
    assert!(waits[89] < waits[45] * 2 + SLACK, "{waits:?}");
    rig.wait_until_idle().await;
}

#[tokio::test]
async fn a_waiter_starts_as_soon_as_another_worker_frees_a_slot() {
    let rig = only_a(Script::healthy(2, ms(50)), 1).workers(4).start().await;

    assert_all_served(&rig.calls(&chat_on_any_worker(), 30, 6).await);

    let served = rig.a.requests();
    let idle = sorted(served.windows(2).map(|pair| pair[1].arrived - pair[0].ended.unwrap().1));
    assert!(idle[idle.len() / 2] < ms(50), "the slot stood idle for {idle:?}");
}

#[tokio::test]
async fn the_first_token_clock_does_not_run_in_the_queue() {
    let rig = only_a(healthy(), 1).start().await;
    rig.a.play_once(Script::healthy(31, ms(100)));

    assert_all_served(&rig.calls(&Call::chat(), 2, 2).await);

    let waiter = rig.timeline(1).await;
    assert!(span(waiter.queue_ms) > FIRST_TOKEN, "{waiter:?}");
    assert_took(span(waiter.first_token_ms), ms(0));
}

#[tokio::test]
async fn one_tenant_cannot_take_every_slot() {
    let rig = only_a(endless(), 6)
        .config(json!({"admission": {"tenant_header": "x-tenant", "max_per_tenant": 2}}))
        .workers(4)
        .start()
        .await;
    let from = |tenant| chat_on_any_worker().header("x-tenant", tenant);
    let _greedy = spawn_many(&rig, &from("greedy"), 8);
    wait_for_queued(&rig, 6).await;
    wait_for_in_flight(&rig.a, 2).await;

    rig.a.play(healthy());
    let modest = rig.call(&from("modest")).await;

    assert_served_by(&modest, "a");
    assert_took(modest.total, ms(0));
    assert_eq!(rig.a.counts().requests, 3);
    assert_word(&rig.timeline(0).await.tenant, "modest");
}

#[tokio::test]
async fn batch_keeps_to_its_share_and_interactive_goes_first() {
    let rig = only_a(endless(), 4).config(json!({"admission": {"batch_share": 0.5}})).start().await;
    let running = spawn_many(&rig, &batch(), 2);
    wait_for_in_flight(&rig.a, 2).await;
    let _waiting = spawn_many(&rig, &batch(), 3);
    wait_for_queued(&rig, 3).await;
    let _interactive = spawn_many(&rig, &Call::chat().model("interactive"), 3);
    wait_for_in_flight(&rig.a, 4).await;
    wait_for_queued(&rig, 4).await;

    running[0].abort();

    rig.a.wait_until(|counts| counts.requests == 5).await.unwrap();
    for request in &rig.a.requests()[2..] {
        assert_eq!(request.json()["model"], "interactive");
    }
}

#[tokio::test]
async fn a_batch_flood_leaves_the_interactive_first_token_alone() {
    let answer = Script::new().wait(ms(400)).tokens(5, ms(50)).finish();
    let rig = only_a(answer, 10).workers(2).start().await;
    let interactive_p95 = async || {
        let replies = rig.calls(&Call::chat(), 21, 3).await;
        assert_all_served(&replies);
        sorted(replies.iter().map(|reply| reply.first_token.unwrap()))[19]
    };
    let idle = interactive_p95().await;

    let batch = batch();
    let flooded = tokio::select! {
        _ = rig.calls(&batch, usize::MAX, 30) => unreachable!(),
        p95 = async { wait_for_queued(&rig, 23).await; interactive_p95().await } => p95,
    };

    assert!(flooded < idle.mul_f64(1.5), "{flooded:?} in the flood and {idle:?} idle");
    assert!(rig.a.counts().requests > 42 + 30, "batch stood still: {:?}", rig.a.counts());
}

#[tokio::test]
async fn a_full_backend_spills_to_a_fallback_that_has_room() {
    let rig = Scenario::new(endless())
        .config(json!({"backends": {"a": {"max_concurrent": 2}, "b": {"max_concurrent": 1}}}))
        .start()
        .await;
    let running = spawn_many(&rig, &Call::chat(), 2);
    wait_for_in_flight(&rig.a, 2).await;

    assert_served_by(&rig.chat().await, "b");
    assert_word(&rig.timeline(0).await.signal, Signal::Full);

    // With both full, a waiter takes whichever slot comes free.
    rig.b.play(endless());
    let _spilled = rig.spawn(&Call::chat());
    wait_for_in_flight(&rig.b, 1).await;
    rig.a.play(healthy());
    let waiter = rig.spawn(&Call::chat());
    wait_for_queued(&rig, 1).await;
    running[0].abort();
    assert_served_by(&waiter.await.unwrap(), "a");
}

#[tokio::test]
async fn clients_that_leave_in_any_phase_give_everything_back() {
    for setup in Setup::GUARDED {
        let rig = only_a(endless(), 6)
            .config(json!({"deadlines": {"first_token": "20s"}}))
            .setup(setup)
            .workers(4)
            .start()
            .await;
        for script in [Script::silent(), Script::new().role().hang()] {
            rig.a.play_once(script.clone());
            rig.a.play_once(script);
        }
        let running = spawn_many(&rig, &chat_on_any_worker(), 6);
        wait_for_in_flight(&rig.a, 6).await;
        let queued = spawn_many(&rig, &chat_on_any_worker(), 6);
        wait_for_queued(&rig, 6).await;

        queued.iter().for_each(JoinHandle::abort);
        wait_for_queued(&rig, 0).await;
        running.iter().for_each(JoinHandle::abort);

        wait_for_cancelled(&rig.a, 6).await;
        rig.wait_until_idle().await;
        assert_eq!(rig.a.counts().requests, 6, "{setup:?}");
        for timeline in rig.timelines(12).await {
            assert_eq!(timeline.outcome, "client_gone", "{setup:?}");
        }
        let _next = spawn_many(&rig, &chat_on_any_worker(), 6);
        wait_for_in_flight(&rig.a, 6).await;
    }
}

#[tokio::test]
async fn a_slot_comes_back_after_every_kind_of_ending() {
    let rig = only_a(healthy(), 1).config(json!({"retry": {"max_attempts": 1}})).start().await;
    let begun = Script::new().role().tokens(2, ms(10)).wait(ms(50));
    let endings = [
        Script::error(400),
        Script::error(500),
        Script::new().reset(),
        Script::new().role().reset(),
        Script::silent(),
        begun.clone().reset(),
        begun.clone().hang(),
        begun,
    ];
    for ending in endings {
        rig.a.play_once(ending);
        assert!(!rig.chat().await.is_complete());

        let next = rig.chat().await;
        assert_served_by(&next, "a");
        assert_took(next.total, ms(0));
    }
}

#[tokio::test]
async fn slots_and_waiters_carry_over_a_reload() {
    let mut rig = only_a(endless(), 2).workers(2).start().await;
    let running = spawn_many(&rig, &chat_on_any_worker(), 2);
    wait_for_in_flight(&rig.a, 2).await;
    rig.a.play(healthy());
    let mut waiting = spawn_many(&rig, &chat_on_any_worker(), 2);
    wait_for_queued(&rig, 2).await;

    rig.reload(json!({"deadlines": {"stall": "3s"}})).await.unwrap();
    waiting.extend(spawn_many(&rig, &chat_on_any_worker(), 2));
    wait_for_queued(&rig, 4).await;
    assert_eq!(rig.a.counts().requests, 2);

    running.iter().for_each(JoinHandle::abort);
    for waiter in waiting {
        assert_served_by(&waiter.await.unwrap(), "a");
    }
    rig.wait_until_idle().await;
}

#[tokio::test]
async fn a_request_too_large_to_hold_keeps_to_the_limit_too() {
    let call = Call::chat().raw_body(Call::chat().prompt("word ".repeat(1 << 20)).payload());
    for setup in Setup::GUARDED {
        let rig = only_a(healthy(), 1)
            .setup(setup)
            .config(json!({"deadlines": {"first_token": "20s", "stall": "20s"}}))
            .start()
            .await;
        rig.a.play_once(endless());
        let running = rig.spawn(&Call::chat());
        wait_for_in_flight(&rig.a, 1).await;

        // Where headers may be held, Envoy goes on reading a paused request, so it cannot wait.
        let reply = if setup.holds_headers() {
            assert_refused(&rig.call(&call).await, 429, Outcome::QueueFull);
            running.abort();
            rig.wait_until_idle().await;
            rig.call(&call).await
        } else {
            let waiting = rig.spawn(&call);
            wait_for_queued(&rig, 1).await;
            running.abort();
            waiting.await.unwrap()
        };

        assert_served_by(&reply, "a");
        assert!(rig.a.requests()[1].body == call.payload());
    }
}

#[tokio::test]
async fn a_failover_waits_for_a_slot_like_any_other_attempt() {
    let rig = Scenario::new(Script::error(500))
        .b(Script::healthy(5, ms(50)))
        .config(json!({"backends": {"b": {"max_concurrent": 1}}, "routing": {"signals": []}}))
        .start()
        .await;

    assert_eq!(count_served_by(&rig.calls(&Call::chat(), 4, 4).await, "b"), 4);
    assert_eq!(rig.b.counts().peak_in_flight, 1);
}

#[tokio::test]
async fn a_raised_limit_serves_new_calls_although_older_ones_wait() {
    let mut rig = only_a(endless(), 1).start().await;
    let _calls = spawn_many(&rig, &Call::chat(), 3);
    wait_for_queued(&rig, 2).await;

    rig.reload(json!({"backends": {"a": {"max_concurrent": 4}}})).await.unwrap();
    rig.a.play(healthy());
    let newcomer = rig.chat().await;

    assert_served_by(&newcomer, "a");
    assert_took(newcomer.total, ms(0));
}
