//! New calls leave a loaded backend, come back to it, and are not moved by less.

use tokenclock::envoy::{self, Envoy, Spec};
use tokenclock::mock::gpu::{Gpu, Profile};

use crate::support::*;

fn steady(gap: Duration) -> Script {
    Script::healthy(12, gap)
}

fn alternating(long_gap: Duration) -> Script {
    Script::new().role().uneven_tokens(13, &[ms(10), long_gap]).finish()
}

/// Gives the preferred backend its baselines.
async fn warm_up(rig: &Rig) {
    assert_eq!(count_served_by(&rig.calls(&chat_on_any_worker(), 6, 3).await, "a"), 6);
}

/// Calls until one goes straight to the fallback, and checks why it did.
async fn assert_traffic_moves(rig: &Rig, signal: Signal) {
    let replies = rig.call_until("traffic moves", |reply| reply.backend() == Some("b")).await;
    assert_all_served(&replies);
    assert!(replies.len() <= 9, "it took {} calls", replies.len());
    assert!(count_served_by(&rig.calls(&Call::chat(), 10, 5).await, "b") >= 9);

    let moved = rig.envoy.timelines().into_iter().find(|seen| seen.backend.as_deref() == Some("b"));
    let moved = moved.unwrap();
    assert_word(&moved.choice, Choice::Fallback);
    assert_word(&moved.signal, signal);
    assert_eq!(moved.attempt, 1);
}

async fn assert_traffic_stays(rig: &Rig) {
    assert_eq!(count_served_by(&rig.calls(&Call::chat(), 10, 5).await, "a"), 10);
    assert_eq!(rig.load_reports(), [""; 0]);
}

#[tokio::test]
async fn all_workers_leave_a_backend_whose_gaps_turn_jittery() {
    let rig = Scenario::new(steady(ms(25))).b(steady(ms(25))).workers(4).start().await;
    warm_up(&rig).await;

    rig.a.play(alternating(ms(200)));
    let replies = rig.calls(&chat_on_any_worker(), 40, 2).await;

    assert_all_served(&replies);
    assert!(count_served_by(&replies, "a") <= 8, "{} of 40", count_served_by(&replies, "a"));
    assert!(rig.workers_used().await >= 3);
    assert_word(&rig.health("a").await.signal, Signal::Cv);
    assert_eq!(rig.load_reports().len(), 1, "{:?}", rig.load_reports());
}

#[tokio::test]
async fn traffic_leaves_a_backend_that_turns_evenly_slower() {
    let rig = Scenario::new(steady(ms(25))).b(steady(ms(25))).start().await;
    warm_up(&rig).await;

    rig.a.play(steady(ms(125)));

    assert_traffic_moves(&rig, Signal::MeanGap).await;
}

#[tokio::test]
async fn traffic_leaves_a_backend_whose_first_token_turns_slower() {
    let after = |wait| Script::new().wait(wait).tokens(3, ms(25)).finish();
    let rig = Scenario::new(after(ms(200))).b(after(ms(200))).start().await;
    warm_up(&rig).await;

    rig.a.play(after(ms(1000)));

    assert_traffic_moves(&rig, Signal::FirstToken).await;
}

#[tokio::test]
async fn traffic_leaves_a_silent_backend_before_any_deadline_passes() {
    let patient = json!({"deadlines": {"first_token": "25s"}});
    let rig = Scenario::new(steady(ms(25))).config(patient).start().await;
    warm_up(&rig).await;

    rig.a.play(Script::silent());
    let mut waiting = Vec::new();
    while rig.health("a").await.state == "healthy" {
        assert!(waiting.len() < 50, "it still gets traffic");
        waiting.push(rig.spawn(&Call::chat()));
        sleep(ms(200)).await;
    }

    assert_word(&rig.health("a").await.signal, Signal::FirstToken);
    assert_served_by(&rig.chat().await, "b");
    assert!(!waiting[0].is_finished() && rig.a.counts().cancelled == 0);
}

#[tokio::test]
async fn an_overdue_call_fails_over_early_where_that_is_asked_for() {
    let config = json!({"deadlines": {"first_token": "25s"}, "retry": {"early_failover": true}});
    let after = Script::new().wait(ms(500)).tokens(3, ms(25)).finish();
    let rig = Scenario::new(after).config(config).start().await;
    warm_up(&rig).await;

    rig.a.play(Script::silent());
    let reply = rig.chat().await;

    assert_served_by(&reply, "b");
    wait_for_cancelled(&rig.a, 1).await;
    let given_up = rig.timeline(6).await;
    assert_eq!(given_up.outcome, Outcome::FirstTokenTimeout.as_str());
    assert_word(&given_up.retry, Verdict::Failover);
    // Three times its usual first token, which a busy machine stretches.
    let waited = span(given_up.deadlines.unwrap().first_token_ms);
    assert!((ms(1500)..secs(10)).contains(&waited), "{waited:?}");
}

#[tokio::test]
async fn a_backend_that_was_down_gets_few_probes_and_then_its_traffic_gradually() {
    let rig = Scenario::new(healthy())
        .config(json!({"routing": {"probe_interval": "500ms", "signals": ["failures"]}}))
        .start()
        .await;
    rig.a.stop().await;

    let down = rig.paced_calls(&Call::chat(), 60, ms(50)).await;
    assert_eq!(count_served_by(&down, "b"), 60);
    // Three failures, a probe in each of six intervals, and a few that were already under way.
    let tried = down.iter().filter(|reply| reply.attempts() != Some(1)).count();
    assert!((4..=14).contains(&tried), "{tried} calls tried the backend that was down");

    rig.a.restart().await;
    let up = rig.paced_calls(&Call::chat(), 160, ms(50)).await;
    assert_all_served(&up);
    let each_second: Vec<_> = up.chunks(20).map(|second| count_served_by(second, "a")).collect();
    assert!(each_second[0] <= 5 && each_second[7] == 20, "{each_second:?}");
    assert!(each_second.iter().any(|served| (5..=17).contains(served)), "{each_second:?}");
    assert_eq!(rig.load_reports().len(), 1, "{:?}", rig.load_reports());
}

#[tokio::test]
async fn one_stream_with_one_long_gap_moves_nothing() {
    let rig =
        Scenario::new(steady(ms(50))).config(json!({"deadlines": {"stall": "5s"}})).start().await;
    warm_up(&rig).await;

    rig.a.play_once(Script::new().tokens(6, ms(50)).wait(secs(2)).tokens(6, ms(50)).finish());
    assert_served_by(&rig.chat().await, "a");

    assert_traffic_stays(&rig).await;
}

#[tokio::test]
async fn impatient_clients_cannot_spoil_a_backends_health() {
    let rig = Scenario::new(Script::new().wait(ms(300)).tokens(12, ms(50)).finish()).start().await;
    warm_up(&rig).await;

    for budget in ["1ms", "100ms", "450ms"] {
        for reply in rig.calls(&Call::chat().header(header::BUDGET, budget), 10, 5).await {
            assert_eq!(reply.reason(), Some(Outcome::TotalTimeout), "{reply:?}");
        }
    }
    rig.calls(&Call::chat().leave_after(ms(100)), 10, 5).await;

    assert_traffic_stays(&rig).await;
    assert_eq!(rig.b.counts().requests, 0);
}

#[tokio::test]
async fn traffic_stays_on_a_loaded_backend_when_the_fallback_is_worse() {
    let rig = Scenario::new(alternating(ms(120))).b(alternating(ms(400))).start().await;

    // The fallback has to be tried before it is known to be worse.
    let learning = rig.paced_calls(&Call::chat(), 40, ms(150)).await;
    let settled = rig.calls(&Call::chat(), 20, 10).await;

    assert_all_served(&learning);
    assert_all_served(&settled);
    assert!(count_served_by(&settled, "a") >= 18, "{} of 20", count_served_by(&settled, "a"));
    assert_eq!(rig.health("a").await.state, "loaded");
}

#[tokio::test]
async fn a_backend_whose_rate_limit_is_used_up_is_spared_until_it_resets() {
    let spent = healthy()
        .header("x-ratelimit-remaining-requests", "0")
        .header("x-ratelimit-reset-requests", "3s");
    let rig = Scenario::new(spent).start().await;

    let replies = rig.call_until("traffic moves", |reply| reply.backend() == Some("b")).await;
    assert!(replies.len() <= 4, "it took {} calls", replies.len());
    assert_word(&rig.timeline(replies.len() - 1).await.signal, Signal::Throttled);

    rig.a.play(healthy());
    rig.call_until("traffic returns", |reply| reply.backend() == Some("a")).await;
}

#[tokio::test]
async fn a_drained_backend_finishes_its_streams_and_gets_no_more() {
    let mut rig = Scenario::new(healthy()).start().await;
    rig.a.play_once(Script::healthy(60, ms(50)));
    let running = rig.spawn(&Call::chat());
    wait_for_in_flight(&rig.a, 1).await;

    rig.reload(json!({"backends": {"a": {"drain": true}}})).await.unwrap();
    assert_eq!(count_served_by(&rig.calls(&Call::chat(), 5, 1).await, "b"), 5);
    assert_eq!(rig.health("a").await.state, "drained");
    assert_served_by(&running.await.unwrap(), "a");

    rig.reload(json!({"backends": {"a": {"drain": false}}})).await.unwrap();
    assert_served_by(&rig.chat().await, "a");
}

#[tokio::test]
async fn preferred_backends_share_the_load() {
    let rig = Scenario::new(Script::healthy(20, ms(50)))
        .b(Script::healthy(20, ms(50)))
        .without_fallback()
        .config(json!({"routing": {"prefer": ["a", "b"]}}))
        .start()
        .await;

    let replies = rig.calls(&Call::chat(), 10, 10).await;

    assert_eq!((count_served_by(&replies, "a"), count_served_by(&replies, "b")), (5, 5));
}

async fn assert_busy_captures_show_load(server: &str) {
    let rig = Scenario::new(healthy())
        .without_fallback()
        .config(json!({"deadlines": {"first_token": "20s", "stall": "10s"}}))
        .start()
        .await;
    let replay = async |load: &str| {
        (0..5).for_each(|n| rig.a.play_once(capture(&format!("{server}-cv-{load}-{n}"))));
        assert_all_served(&rig.calls(&Call::chat(), 5, 5).await);
    };

    // These give the baselines. `undisturbed` checks that they show no load.
    replay("idle").await;
    replay("busy").await;

    rig.envoy.wait_for_log("backend a (rule default) is loaded").await.unwrap();
}

#[tokio::test]
async fn captures_of_a_busy_llama_cpp_show_load() {
    assert_busy_captures_show_load("llama").await;
}

#[tokio::test]
async fn captures_of_a_busy_vllm_show_load() {
    assert_busy_captures_show_load("vllm").await;
}

#[tokio::test]
async fn a_fleet_settles_on_a_split_when_the_preferred_backend_is_overloaded() {
    let _seat = seats::one().await;
    // Its gap doubles at four streams, which is about 13 calls a second. The fleet sends 24.
    let small = Profile { batch_exponent: 0.5, slots: 64, token_gap: ms(20), ..Profile::vllm() };
    let large = Profile { batch_exponent: 0.0, ..small.clone() };
    let (a, b) = (Gpu::start(small).await.unwrap(), Gpu::start(large).await.unwrap());
    let spec = Spec::new(
        Setup::Held,
        [envoy::Backend::new("a", a.url()), envoy::Backend::new("b", b.url())],
        json!({
            "backends": {"a": {}, "b": {}},
            "routing": {"prefer": ["a"], "fallback": ["b"], "probe_interval": "500ms"},
        }),
    );
    let fleet = join_all((0..3).map(|_| seats::in_turn(Envoy::start(spec.clone())))).await;
    let fleet: Vec<_> = fleet.into_iter().map(Result::unwrap).collect();
    let (client, call) = (Client::loopback().unwrap(), Call::chat().set("max_tokens", 8));
    let send = async |index: usize| client.send(fleet[index % 3].url(), &call).await;
    for index in 0..12 {
        assert_served_by(&send(index).await, "a");
    }

    let paced = async |index: usize| {
        sleep(secs(1) * index as u32 / 24).await;
        send(index).await
    };
    let replies = join_all((0..24 * 24).map(paced)).await;

    assert_all_served(&replies);
    let on_a: Vec<_> = replies.chunks(48).map(|window| count_served_by(window, "a")).collect();
    let is_split = |served: &usize| (5..=43).contains(served);
    assert!(on_a[6..].iter().all(is_split), "of each 48 calls, the preferred got {on_a:?}");
}

#[tokio::test]
async fn one_tenant_whose_requests_fail_does_not_move_the_others() {
    let rig = Scenario::new(healthy())
        .config(json!({"admission": {"tenant_header": "x-tenant"}}))
        .start()
        .await;
    rig.a.play_with(|request| match request.header("x-tenant") {
        Some("poison") => Script::error(500),
        _ => steady(ms(50)),
    });
    let from = |tenant| Call::chat().header("x-tenant", tenant);
    assert_served_by(&rig.call(&from("usual")).await, "a");

    rig.calls(&from("poison"), 10, 2).await;

    assert_traffic_stays(&rig).await;
}

#[tokio::test]
async fn the_fallback_with_the_better_first_token_is_chosen() {
    let after = |wait| Script::new().wait(wait).tokens(3, ms(25)).finish();
    let rig = Scenario::new(after(ms(900)))
        .b(after(ms(200)))
        .config(json!({
            "backends": {"away": {"drain": true}, "a": {"max_concurrent": 4}},
            "routing": {"prefer": ["away"], "fallback": ["a", "b"]},
        }))
        .start()
        .await;

    // With no figures the listed order holds, and what spills over gives both some.
    let first = rig.calls(&Call::chat(), 8, 8).await;
    assert_eq!((count_served_by(&first, "a"), count_served_by(&first, "b")), (4, 4));

    assert_eq!(count_served_by(&rig.calls(&Call::chat(), 3, 1).await, "b"), 3);
}
