//! `make soak`: answers that break or start late, clients that leave, and reloads, for a long time.

use std::collections::BTreeMap;

use super::*;
use crate::soak::{RELOAD_EVERY, rounds};

const CALLS_PER_SECOND: u32 = 30;

/// One request in eight meets a fault, which is within the default retry budget.
fn any_script(rng: &mut fastrand::Rng) -> Script {
    let story = Script::continuable(LENGTH, ms(20));
    match rng.u32(..64) {
        0 => Script::silent(),
        1 => Script::new().role().hang(),
        2 => Script::error(503),
        3 => story.wait(ms(rng.u64(250..400))),
        4..8 => story.breaks_after(rng.usize(..LENGTH), rng.choice(BREAKS).unwrap()),
        _ => story,
    }
}

fn any_call(rng: &mut fastrand::Rng) -> (Call, bool) {
    let call = Call::chat().prompt("word ".repeat(rng.usize(1..2000)));
    let call = if rng.bool() { call.header("connection", "close") } else { call };
    match rng.u32(..20) {
        0 => (call.leave_after(ms(rng.u64(..600))), true),
        1 => (call.leave_after_tokens(rng.u64(1..8)), true),
        _ => (call.leave_after(secs(60)), false),
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes ten minutes: run `make soak`"]
async fn every_answer_that_is_waited_for_is_whole_and_nothing_is_left() {
    let rounds = rounds();
    let mut rig = relay(story())
        .replicas(3)
        .config(json!({
            "backends": { "a": { "max_concurrent_per_replica": 16 }, "b": { "model": "other" } },
            "routing": { "signals": null, "probe_interval": "500ms" },
            "retry": { "max_attempts": 8, "budget_ratio": 0.5 },
            "hedge": { "after": "300ms" },
            "keep_alive": "400ms",
        }))
        .spec(|spec| spec.backends[1] = spec.backends[1].clone().with_http2())
        .workers(4)
        .fresh()
        .start()
        .await;
    for (seed, backend) in rig.replicas.iter().chain([&rig.b]).enumerate() {
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        backend.count_only();
        backend.play_with(move |_| any_script(&mut rng));
    }

    let url = rig.envoy.url().to_owned();
    let traffic = tokio::spawn(async move {
        let clients = [Client::loopback().unwrap(), Client::loopback_http2().unwrap()];
        let (mut rng, mut calls) = (fastrand::Rng::with_seed(9), Vec::new());
        let mut pace = tokio::time::interval(secs(1) / CALLS_PER_SECOND);
        for index in 0..rounds * RELOAD_EVERY.as_secs() as u32 * CALLS_PER_SECOND {
            pace.tick().await;
            let (client, url) = (clients[index as usize % 2].clone(), url.clone());
            let (call, may_leave) = any_call(&mut rng);
            calls.push(tokio::spawn(async move {
                let reply = client.send(url, &call).await;
                if !may_leave || reply.outcome() != Outcome::ClientGone {
                    assert_whole(&reply);
                }
            }));
        }
        join_all(calls).await
    });

    let mut memory = Vec::new();
    let mut pace = tokio::time::interval_at((Instant::now() + RELOAD_EVERY).into(), RELOAD_EVERY);
    for round in 0..rounds {
        pace.tick().await;
        memory.push(rig.memory_mib());
        let change = json!({ "deadlines": { "stall": format!("{}ms", 700 + round) } });
        rig.reload(change).await.unwrap();
    }
    let calls = traffic.await.unwrap();

    assert_nothing_is_left(&rig).await;
    let mut kinds = BTreeMap::<_, usize>::new();
    for timeline in rig.envoy.timelines() {
        *kinds.entry(timeline.kind.unwrap()).or_default() += 1;
    }
    println!("{} calls, whose attempts were {kinds:?}", calls.len());
    assert_eq!(calls.iter().filter(|call| call.is_err()).count(), 0, "answers that were not whole");
    assert!(kinds["hedge"] > 0 && kinds["continuation"] > 0);
    assert_level(&memory);
}
