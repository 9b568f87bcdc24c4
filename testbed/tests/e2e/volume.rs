//! Many calls: the filter stays up, gives everything back and stops growing.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};

use crate::support::*;

/// With the gauges, which come up to a second after the first call.
async fn metric_names(rig: &Rig) -> BTreeSet<String> {
    rig.envoy.wait_for_metric(&["tokenclock_backend_loaded{"]).await.unwrap();
    // The worker answers this after it has set the rest of them.
    rig.status().await;
    let stats = rig.envoy.admin("/stats?filter=wasmcustom").await.unwrap();
    stats.lines().filter_map(|line| Some(line.split_once(": ")?.0.into())).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn two_thousand_deadlines_that_fall_due_at_once_all_fire() {
    let rig = Scenario::new(healthy())
        .setup(Setup::Held)
        .without_fallback()
        .config(json!({"deadlines": {"first_token": "5s", "stall": "5s"}}))
        .http2(true)
        .alone()
        .start()
        .await;
    rig.a.count_only();
    rig.a.play_with(|request| match request.number % 2 {
        0 => Script::silent(),
        _ => Script::new().tokens(1, ms(0)).hang(),
    });
    // One connection carries only so many streams.
    let clients: Vec<_> = (0..20).map(|_| Client::loopback_http2().unwrap()).collect();
    let call = Call::chat().leave_after(secs(60));
    let calls = (0..2000).map(|index| clients[index % 20].send(rig.envoy.url(), &call));
    let pause_envoy = async {
        rig.a.wait_until(|counts| counts.requests == 2000).await.unwrap();
        sleep(ms(200)).await;
        rig.pause_envoy(secs(5)).await;
    };

    let (replies, ()) = tokio::join!(join_all(calls), pause_envoy);

    let count = |reason| replies.iter().filter(|reply| reply.reason() == Some(reason)).count();
    assert_eq!((count(Outcome::FirstTokenTimeout), count(Outcome::StallTimeout)), (1000, 1000));
    wait_for_cancelled(&rig.a, 2000).await;
    rig.a.play(healthy());
    assert_served_by(&rig.chat().await, "a");
    rig.wait_until_idle().await;
}

/// A third of the `count` calls are aborted.
async fn assert_memory_and_metrics_level_off(count: usize) {
    let rig = Scenario::new(healthy())
        .without_fallback()
        .config(json!({
            "backends": {"a": {"max_concurrent": 48}},
            "deadlines": {"first_token": "20s", "stall": "20s"},
            "admission": {"tenant_header": "x-tenant", "max_per_tenant": 8},
            "routing": {"signals": []},
        }))
        .http2(true)
        .fresh()
        .alone()
        .start()
        .await;
    rig.a.count_only();
    let (whole, begun) = (Script::healthy(1, ms(0)), Script::new().tokens(1, ms(0)).hang());
    rig.a.play_with(move |request| {
        if request.header("x-leaves").is_some() { &begun } else { &whole }.clone()
    });
    // Envoy closes a connection on which a client has reset a thousand streams.
    let clients: Vec<_> = (0..32).map(|_| Client::loopback_http2().unwrap()).collect();
    let send = async |index: usize| {
        let (call, ending) = match index % 3 {
            0 => (stranger(index).header("x-leaves", "1").leave_after_tokens(1), Ending::Left),
            _ => (stranger(index), Ending::Complete),
        };
        let reply = clients[index % 32].send(rig.envoy.url(), &call.leave_after(secs(60))).await;
        assert_eq!(reply.ending, ending, "{reply:?}");
    };
    let level_after = async |calls: std::ops::Range<usize>| {
        stream::iter(calls).for_each_concurrent(64, send).await;
        rig.wait_until_idle().await;
        (rig.memory_mib(), metric_names(&rig).await)
    };

    let early = level_after(0..count / 3).await;
    let late = level_after(count / 3..count).await;

    assert!(late.0 < early.0 + 2.0, "memory has grown from {} to {} MiB", early.0, late.0);
    assert!(!early.1.is_empty());
    assert_eq!(late.1, early.1);
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_and_metrics_level_off_under_ever_new_names() {
    assert_memory_and_metrics_level_off(6000).await;
}

/// This many show a leak of 64 bytes a call.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes over a minute: run `make soak`"]
async fn memory_and_metrics_stay_level_over_50_000_calls() {
    assert_memory_and_metrics_level_off(50_000).await;
}
