//! `tokenclock report --baseline`.

use serde_json::{Value, json};
use tokenclock_core::telemetry::timeline::Timeline;

use crate::support::{Folder, failed, lines, number, paced};

fn slow(number: u64) -> Timeline {
    paced(number, 2000.0, 100)
}

fn fast(number: u64) -> Timeline {
    paced(number, 200.0, 100)
}

fn folder(before: impl Fn(u64) -> Timeline, after: impl Fn(u64) -> Timeline) -> Folder {
    Folder::new()
        .with("before", lines((0..100).map(before)))
        .with("after", lines((0..100).map(after)))
}

async fn compare(before: impl Fn(u64) -> Timeline, after: impl Fn(u64) -> Timeline) -> Value {
    folder(before, after).json("report after --baseline before").await["baseline"].take()
}

#[tokio::test]
async fn the_same_work_done_faster_is_a_gain() {
    assert_eq!(compare(slow, fast).await["verdict"], "better");
    assert_eq!(compare(fast, slow).await["verdict"], "worse");
    assert_eq!(compare(fast, fast).await["verdict"], "unchanged");
}

#[tokio::test]
async fn shedding_half_the_calls_is_not_a_gain() {
    let shed = |n| if n % 2 == 0 { fast(n) } else { failed(n, "queue_timeout", 50.0) };
    let output = folder(slow, shed).run("report after --baseline before").await.succeeded();
    output.says("Not a gain").says("Calls completed: 100% → 50%");
    output.says("attempts timed out 0% 50%");
    output.says("first token, from arrival 2.00 s → 200 ms");
}

#[tokio::test]
async fn less_traffic_or_shorter_answers_are_not_a_gain() {
    assert_eq!(compare(slow, |n| fast(2 * n)).await["verdict"], "less_work");
    assert_eq!(compare(slow, |n| paced(n, 2000.0, 30)).await["verdict"], "less_work");
}

#[tokio::test]
async fn a_shift_to_easier_requests_is_not_a_gain() {
    let mix = |long_in_ten| {
        move |n| {
            if n % 10 < long_in_ten {
                Timeline { input_tokens: Some(9000), ..slow(n) }
            } else {
                fast(n)
            }
        }
    };
    let comparison = compare(mix(8), mix(2)).await;
    assert_eq!(comparison["verdict"], "unchanged");
    assert_eq!(comparison["timings"][0]["p50_ms"], json!([2000.0, 2000.0]));
}

#[tokio::test]
async fn another_model_is_not_comparable() {
    assert_eq!(
        compare(slow, |n| Timeline { model: Some("tiny".into()), ..fast(n) }).await["verdict"],
        "not_comparable"
    );
}

#[tokio::test]
async fn the_pause_between_two_files_is_not_time_without_work() {
    let folder = folder(fast, fast).with("next-day", lines((86_400..86_500).map(fast)));
    let report = folder.json("report after next-day --baseline before").await;
    let per_minute = &report["baseline"]["completed_per_minute"];
    assert!((number(&per_minute[0]) - number(&per_minute[1])).abs() < 0.01, "{per_minute}");
}
