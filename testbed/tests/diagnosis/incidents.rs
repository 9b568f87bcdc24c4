//! What happened, when and where: incidents planted in seeded traffic, and one that was recorded.

use std::ops::Range;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use tokenclock_core::telemetry::timeline::Timeline;

use crate::support::{Folder, START_UNIX_MS, failed, healthy, lines, paced};
use crate::traffic::{Fault, Traffic, address};

const SEEDS: Range<u64> = 0..5;

async fn report(timelines: Vec<Timeline>) -> Value {
    Folder::new().with("log", lines(timelines)).json("report log").await
}

#[track_caller]
fn incidents<const N: usize>(report: &Value) -> &[Value; N] {
    let all = report["incidents"].as_array().unwrap();
    all[..].try_into().unwrap_or_else(|_| panic!("not {N}: {:#}", report["incidents"]))
}

#[track_caller]
fn assert_origin(incident: &Value, kind: &str, backend: &str, replicas: &[usize]) {
    let mut named: Vec<String> = serde_json::from_value(incident["replicas"].clone()).unwrap();
    named.sort();
    let planted: Vec<_> = replicas.iter().copied().map(address).collect();
    let found = (&incident["kind"], &incident["backend"], named);
    assert_eq!(found, (&json!(kind), &json!(backend), planted), "{incident:#}");
}

/// `seconds` count from the start of the traffic.
#[track_caller]
fn assert_within(incident: &Value, moment: &str, seconds: Range<f64>) {
    let time = humantime::parse_rfc3339(incident[moment].as_str().unwrap()).unwrap();
    let at = time.duration_since(UNIX_EPOCH).unwrap().as_secs_f64() - START_UNIX_MS as f64 / 1e3;
    assert!(seconds.contains(&at), "{moment} at {at}, not in {seconds:?}: {incident:#}");
}

/// The release wrote this log, so it names no replica. One of three froze for about 31 s. Calls
/// with a short deadline failed over, and those with a long one were answered when it thawed.
#[tokio::test]
async fn a_recorded_freeze_is_not_taken_for_a_queue() {
    let folder = Folder::new().with("log.gz", include_bytes!("frozen-replica.jsonl.gz"));
    let report = folder.json("report log.gz").await;
    let [incident] = incidents(&report);
    assert_origin(incident, "stopped_answering", "vllm-main", &[]);
    assert_eq!(incident["fallbacks"][0]["calls"], 161);
    let findings = report["findings"].as_array().unwrap();
    assert_eq!(findings[0]["cause"], "stopped_answering");
    assert_eq!(findings[0]["incident"], json!({ "number": 1, "role": "origin", "share": 1.0 }));
    // The long prompts and the uneven tokens are there before and after it too.
    let linked = findings.iter().filter(|finding| finding.get("incident").is_some());
    assert!(linked.map(|finding| &finding["cause"]).eq(["stopped_answering", "retries"]));

    let output = folder.run("report log.gz --at 21:09").await.succeeded();
    output.says("Incident 1: part of backend vllm-main stopped answering");
    output.says("Began 2026-12-25 21:08:38 UTC Ended 21:09:10").says("one replica in 3");
    output.says("fell back to backend hosted-large").says("incident 1 was under way");
    output.says("Earliest abnormal wait: A backend or replica that stopped answering");
}

#[tokio::test]
async fn calm_traffic_has_no_incident() {
    for seed in SEEDS {
        let calm = Traffic::calm(seed);
        let flaky = Traffic { stray_errors: 0.05, ..calm.clone() };
        let busy = Traffic { calls_per_second: 10.0, ..calm.clone() };
        let sparse = Traffic { calls_per_second: 0.05, stray_errors: 0.1, ..calm.clone() };
        let wide = Traffic { replicas: 300, stray_errors: 0.02, ..calm.clone() };
        for traffic in [calm, flaky, busy, sparse, wide] {
            incidents::<0>(&report(traffic.timelines()).await);
        }
    }
}

#[tokio::test]
async fn one_replica_is_named_however_it_fails() {
    for (fault, kind, cause) in [
        (Fault::Frozen, "stopped_answering", "stopped_answering"),
        (Fault::Refuses, "errors", "retries"),
        (Fault::SlowTokens, "slow_tokens", "slow_tokens"),
    ] {
        for seed in SEEDS {
            let report =
                report(Traffic::calm(seed).with(300.0..360.0, 2..3, fault).timelines()).await;
            let [incident] = incidents(&report);
            assert_origin(incident, kind, "pool", &[2]);
            assert_within(incident, "began", 295.0..305.0);
            assert_within(incident, "ended", 350.0..375.0);
            assert_eq!([&incident["well_before"], &incident["well_after"]], [true, true]);
            assert_eq!(report["findings"][0]["cause"], cause);
        }
    }
}

#[tokio::test]
async fn siblings_that_take_over_and_queue_are_a_knock_on_effect() {
    for seed in SEEDS {
        let traffic =
            Traffic { replicas: 2, slots: 8, calls_per_second: 8.5, ..Traffic::calm(seed) };
        let report = report(traffic.with(300.0..400.0, 0..1, Fault::Frozen).timelines()).await;
        let [incident] = incidents(&report);
        assert_origin(incident, "stopped_answering", "pool", &[0]);
        assert_eq!(incident["spread_to"][0]["symptom"], "late_first_token", "{incident:#}");
        assert_eq!(report["findings"][0]["cause"], "stopped_answering");
    }
}

#[tokio::test]
async fn a_whole_backend_is_named_and_not_the_fallback_that_it_swamps() {
    for seed in SEEDS {
        let traffic = Traffic { fallback_slots: 5, stray_errors: 0.02, ..Traffic::calm(seed) };
        let report = report(traffic.with(300.0..420.0, 0..4, Fault::Refuses).timelines()).await;
        let [incident] = incidents(&report);
        assert_origin(incident, "errors", "pool", &[]);
        assert_within(incident, "began", 297.0..302.0);
        assert_within(incident, "ended", 412.0..428.0);
        assert_eq!(
            [&incident["spread_to"][0]["backend"], &incident["fallbacks"][0]["backend"]],
            ["hosted"; 2]
        );
        assert_eq!(report["findings"][0]["cause"], "retries");
    }
}

#[tokio::test]
async fn a_burst_is_blamed_on_its_sender_and_on_no_replica() {
    for seed in SEEDS {
        let traffic = Traffic { burst: Some((300.0..330.0, 5.0)), ..Traffic::calm(seed) };
        let report = report(traffic.timelines()).await;
        let [incident] = incidents(&report);
        assert_origin(incident, "burst_of_calls", "pool", &[]);
        assert_within(incident, "began", 297.0..305.0);
        assert!(incident["evidence"].as_str().unwrap().contains("Tenant bulk"), "{incident:#}");
        assert_eq!(report["findings"][0]["cause"], "backend_queue");
    }
}

#[tokio::test]
async fn calls_that_leave_a_backend_with_no_failure_are_an_incident() {
    let report =
        report(Traffic::calm(0).with(300.0..360.0, 0..4, Fault::Drained).timelines()).await;
    let [incident] = incidents(&report);
    assert_origin(incident, "passed_over", "pool", &[]);
    assert_within(incident, "began", 300.0..302.0);
    assert!(incident["evidence"].as_str().unwrap().contains("signal drained"), "{incident:#}");
}

#[tokio::test]
async fn incidents_at_two_times_or_in_unrelated_backends_stay_apart() {
    for seed in SEEDS {
        let twice = Traffic::calm(seed).with(100.0..160.0, 1..2, Fault::Frozen);
        let twice = twice.with(400.0..440.0, 0..4, Fault::Refuses);
        let other = Traffic { pool: "other", ..Traffic::calm(seed + 100) };
        let other = other.with(120.0..180.0, 3..4, Fault::Refuses);
        let report = report([twice.timelines(), other.timelines()].concat()).await;
        let [first, second, third] = incidents(&report);
        assert_origin(first, "stopped_answering", "pool", &[1]);
        assert_origin(second, "errors", "other", &[3]);
        assert_origin(third, "errors", "pool", &[]);
        assert_within(third, "began", 397.0..402.0);
    }
}

#[tokio::test]
async fn the_order_of_lines_changes_nothing() {
    let mut timelines = Traffic::calm(1).with(300.0..360.0, 2..3, Fault::Frozen).timelines();
    let in_order = report(timelines.clone()).await;
    fastrand::Rng::with_seed(1).shuffle(&mut timelines);
    let shuffled = report(timelines).await;
    incidents::<1>(&shuffled);
    assert_eq!(shuffled["incidents"], in_order["incidents"]);
    assert_eq!(shuffled["over_time"], in_order["over_time"]);
}

#[tokio::test]
async fn a_wild_date_neither_moves_the_incident_nor_flattens_the_view() {
    let mut timelines = Traffic::calm(1).with(300.0..360.0, 2..3, Fault::Frozen).timelines();
    let tame = report(timelines.clone()).await;
    timelines.extend([0, 200_000_000_000_000].map(|start| Timeline {
        start_unix_ms: Some(start),
        backend: Some("pool".into()),
        replica: Some(address(2)),
        ..failed(start % 7, "first_token_timeout", 5000.0)
    }));
    let wild = report(timelines).await;
    assert_eq!(wild["incidents"], tame["incidents"]);
    assert_eq!(wild["over_time"]["steps"], tame["over_time"]["steps"]);
    assert_eq!(wild["over_time"]["attempts_far_off"], 2);
}

#[tokio::test]
async fn two_replicas_are_found_among_hundreds() {
    let wide =
        Traffic { replicas: 400, calls_per_second: 100.0, span: 0.0..200.0, ..Traffic::calm(3) };
    let report = report(wide.with(60.0..160.0, 311..313, Fault::Refuses).timelines()).await;
    let [incident] = incidents(&report);
    assert_origin(incident, "errors", "pool", &[311, 312]);
    let places = report["over_time"]["places"].as_array().unwrap();
    assert!(
        [311, 312].map(address).iter().all(|it| places[1..3].iter().any(|p| p["replica"] == *it))
    );
    assert_eq!((places.len(), &report["over_time"]["places_left_out"]), (22, &json!(380)));
}

#[tokio::test]
async fn among_few_calls_a_run_of_failures_is_an_incident_and_a_stray_one_is_not() {
    let log = |fails: fn(u64) -> bool| {
        let call = |n| if fails(n) { failed(n, "upstream_error", 5.0) } else { healthy(n) };
        Folder::new().with("log", lines((0..20).map(call)))
    };
    for fails in [|n| n == 7, |n| n % 4 == 0, |_| true] as [fn(u64) -> bool; 3] {
        log(fails).run("report log").await.succeeded().says("No incident");
    }
    let output = log(|n| n >= 13).run("report log").await.succeeded();
    output.says("backend a began to fail Began 2027-01-15 08:00:13 UTC Ended Not in this log");
    output.says("7 of 7 calls failed");
    log(|n| n < 7).run("report log").await.succeeded().says("08:00:00 UTC, or earlier");
}

#[tokio::test]
async fn a_freeze_with_no_deadline_shows_in_answers_that_all_come_at_once() {
    let call = |n: u64| match n {
        100..130 => paced(n, 200.0 + 1e3 * (130 - n) as f64, 100),
        _ => healthy(n),
    };
    let report = report((0..200).map(call).collect()).await;
    let [incident] = incidents(&report);
    assert_origin(incident, "stopped_answering", "a", &[]);
    assert_within(incident, "ended", 130.0..131.0);
}

#[tokio::test]
async fn a_freeze_that_hedges_hide_from_clients_is_found() {
    let on = |replica, t| Timeline { replica: Some(address(replica)), ..t };
    let call = |n: u64| match (n as usize % 3, n) {
        (1, 100..160) => {
            let hedge = Timeline { attempt: 2, kind: Some("hedge".into()), ..healthy(n) };
            vec![on(1, failed(n, "superseded", 900.0)), on(0, hedge)]
        }
        (replica, _) => vec![on(replica, healthy(n))],
    };
    let report = report((0..300).flat_map(call).collect()).await;
    let [incident] = incidents(&report);
    assert_origin(incident, "stopped_answering", "a", &[1]);
    assert_eq!([&incident["impact"]["hedges"], &incident["impact"]["failed_calls"]], [20, 0]);
}

#[tokio::test]
async fn a_queue_in_the_filter_counts_against_the_backend_that_it_waits_for() {
    let call = |n: u64| match n {
        100..130 => {
            Timeline { backend: None, queue_ms: Some(2000.0), ..failed(n, "queue_timeout", 2000.0) }
        }
        _ => healthy(n),
    };
    let report = report((0..200).map(call).collect()).await;
    assert_origin(&incidents::<1>(&report)[0], "filter_queue", "a", &[]);
    assert_eq!(report["findings"][0]["cause"], "filter_queue");
}

#[tokio::test]
async fn a_bad_moment_is_found_in_a_log_too_long_to_keep() {
    let call = |n: u64| {
        let (start, outcome) =
            (START_UNIX_MS + n * 1000, if n / 10 == 17_000 { "truncated" } else { "ok" });
        format!(r#"{{"tokenclock":1,"start_unix_ms":{start},"backend":"a","outcome":"{outcome}"}}"#)
            + "\n"
    };
    let folder = Folder::new().with("log", (0..260_000).map(call).collect::<String>());
    let report = folder.json("report log").await;
    let [incident] = incidents(&report);
    assert_within(incident, "began", 170_000.0..170_001.0);
    assert_eq!(incident["impact"]["failed_calls"], 10);
    let steps = report["over_time"]["steps"].as_array().unwrap();
    let calls: u64 = steps.iter().map(|step| step["calls"].as_u64().unwrap()).sum();
    assert!(report["over_time"]["estimated"] == true && calls.abs_diff(260_000) < 2600, "{calls}");
}
