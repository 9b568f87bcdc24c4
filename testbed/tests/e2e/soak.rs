//! `make soak`: mixed faults, disconnects and reloads on four workers, for a long time.

use std::collections::BTreeMap;

use crate::support::*;

const CALLS_PER_SECOND: u32 = 40;
pub const RELOAD_EVERY: Duration = secs(10);
const SLOTS: usize = 16;
const WHOLE: usize = 12;

/// How many reloads fit in `SOAK_TIME`.
pub fn rounds() -> u32 {
    let length = std::env::var("SOAK_TIME").unwrap_or("10m".into());
    let length = humantime::parse_duration(&length).expect("SOAK_TIME is a time such as 10m");
    let rounds = length.div_duration_f64(RELOAD_EVERY) as u32;
    assert!(rounds >= 6, "SOAK_TIME must be at least 1m");
    rounds
}

/// Seven requests in ten get a whole answer.
fn any_script(rng: &mut fastrand::Rng) -> Script {
    let begun = Script::new().role().tokens(3, ms(20));
    match rng.u32(..40) {
        0 => Script::silent(),
        1 => Script::new().role().comments_for_ever(ms(200)),
        2 => Script::new().reset(),
        3 => Script::new().role().reset(),
        4 => Script::new().role().error_event(503),
        5 => Script::error(rng.choice([400, 408, 500, 503]).unwrap()),
        6 => Script::error(429).header("retry-after-ms", "200"),
        7 => Script::loading(),
        8 => begun.hang(),
        9 => begun.raw("data: {\"choi").hang(),
        10 => begun.reset(),
        11 => begun,
        12 => Script::new().uneven_tokens(WHOLE, &[ms(5), ms(150)]).finish(),
        13 => Script::new()
            .raw(format!(": {}\n\n", "x".repeat(200_000)))
            .tokens(WHOLE, ms(20))
            .finish(),
        _ => Script::healthy(WHOLE, ms(20)),
    }
}

fn any_call(rng: &mut fastrand::Rng) -> Call {
    let call = stranger(rng.usize(..)).leave_after(secs(30));
    let call = if rng.bool() { call.header("connection", "close") } else { call };
    match rng.u32(..20) {
        0..3 => call.leave_after(ms(rng.u64(..400))),
        3 => call.leave_after_tokens(2),
        4 => call.header(header::BUDGET, format!("{}ms", rng.u32(1..1500))),
        5..8 => call.header(header::CLASS, "batch"),
        8 => call.header("x-plan", "trial").prompt("word ".repeat(rng.usize(..100_000))),
        9 => call.non_streaming(),
        _ => call,
    }
}

/// Every fifth is invalid.
fn nth_change(n: u32) -> Value {
    let stall = if n % 5 == 4 { "soon".into() } else { format!("{}ms", 700 + n) };
    json!({
        "deadlines": {"stall": stall},
        "backends": {"a": {"drain": n % 7 == 3}},
        "max_output_tokens": 1000 + n,
        "retry": {"same_backend_first": n.is_multiple_of(2), "early_failover": n.is_multiple_of(3)},
    })
}

/// Whatever the fault, a client gets the whole answer or knows that it did not, within `total`.
fn check(rig: &Rig, reply: &Reply) -> Outcome {
    assert!(reply.total < secs(15), "it outlasted its deadlines: {reply:?}");
    assert!(!matches!(reply.ending, Ending::SilentCut | Ending::NoResponse(_)), "{reply:?}");
    if reply.is_complete() && reply.streaming {
        let backend = if reply.backend() == Some("a") { &rig.a } else { &rig.b };
        assert_eq!(content(reply), backend.text(WHOLE));
    }
    reply.outcome()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes ten minutes: run `make soak`"]
async fn mixed_faults_leave_no_trap_no_slot_held_and_level_memory() {
    let rounds = rounds();
    let mut rig = Scenario::new(healthy())
        .config(json!({
            "backends": {"a": {"max_concurrent": SLOTS}, "b": {"max_concurrent": SLOTS, "model": "other"}},
            "routing": {"probe_interval": "500ms"},
            "deadlines": {"queue": "1s", "model_load": "2s", "first_token": "1s", "total": "4s"},
            "admission": {"max_queued": 16, "tenant_header": "x-tenant", "max_per_tenant": 4},
            "rules": [{"name": "trial", "match": {"headers": {"x-plan": "trial"}}, "error_events": false}],
        }))
        .spec(|spec| spec.backends[1] = spec.backends[1].clone().with_http2())
        .workers(4)
        .fresh()
        .alone()
        .start()
        .await;
    for (seed, backend) in [(1, &rig.a), (2, &rig.b)] {
        let mut rng = fastrand::Rng::with_seed(seed);
        backend.count_only();
        backend.play_with(move |request| match request.json()["stream"].as_bool() {
            Some(true) => any_script(&mut rng),
            _ => healthy(),
        });
    }

    let (sender, mut replies) = tokio::sync::mpsc::unbounded_channel();
    let url = rig.envoy.url().to_owned();
    let traffic = tokio::spawn(async move {
        let clients = [Client::loopback().unwrap(), Client::loopback_http2().unwrap()];
        let mut rng = fastrand::Rng::with_seed(3);
        let mut pace = tokio::time::interval(secs(1) / CALLS_PER_SECOND);
        for index in 0..rounds * RELOAD_EVERY.as_secs() as u32 * CALLS_PER_SECOND {
            pace.tick().await;
            let (client, call) = (clients[index as usize % 2].clone(), any_call(&mut rng));
            let (url, sender) = (url.clone(), sender.clone());
            tokio::spawn(async move { sender.send(client.send(url, &call).await) });
        }
    });

    let (mut outcomes, mut memory) = (BTreeMap::<_, usize>::new(), Vec::new());
    let mut pace = tokio::time::interval_at((Instant::now() + RELOAD_EVERY).into(), RELOAD_EVERY);
    for round in 0..rounds {
        pace.tick().await;
        while let Ok(reply) = replies.try_recv() {
            *outcomes.entry(check(&rig, &reply).as_str()).or_default() += 1;
        }
        memory.push(rig.memory_mib());
        println!("{:>4} s  {:.0} MiB  {outcomes:?}", (round + 1) * 10, rig.memory_mib());
        assert_eq!(rig.reload(nth_change(round)).await.is_err(), round % 5 == 4);
    }
    traffic.await.unwrap();
    while let Some(reply) = replies.recv().await {
        check(&rig, &reply);
    }

    rig.wait_until_idle().await;
    wait_for_in_flight(&rig.a, 0).await;
    wait_for_in_flight(&rig.b, 0).await;
    assert_every_slot_can_be_taken(&mut rig).await;
    assert_level(&memory);
}

/// The status path could be wrong in the same way as the slots, so use them all.
async fn assert_every_slot_can_be_taken(rig: &mut Rig) {
    for name in ["a", "b"] {
        let change = json!({
            "backends": {"a": {"drain": false}},
            "routing": {"prefer": [name], "fallback": null},
            "deadlines": {"queue": "20s", "model_load": "20s", "total": "1m"},
        });
        rig.reload(change).await.unwrap();
        let backend = if name == "a" { &rig.a } else { &rig.b };
        backend.play(healthy());
        rig.call_until("a call is served", Reply::is_complete).await;
        backend.play(Script::healthy(1000, ms(50)));
        let streams: Vec<_> = (0..SLOTS).map(|index| rig.spawn(&stranger(index))).collect();
        wait_for_in_flight(backend, SLOTS).await;
        streams.iter().for_each(tokio::task::JoinHandle::abort);
    }
}
