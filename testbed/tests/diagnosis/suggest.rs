//! `tokenclock report --suggest`.

use serde_json::json;
use tokenclock_core::config::Config;
use tokenclock_core::telemetry::timeline::Timeline;

use crate::support::{Folder, failed, healthy, lines, paced, whole};

#[tokio::test]
async fn the_output_is_a_configuration_with_an_allowance_for_input() {
    let sized =
        |n| Timeline { input_tokens: Some(n * 100), ..paced(n, 500.0 + n as f64 * 9.0, 100) };
    let folder = Folder::new().with("log", lines((1..=100).map(sized)));
    let output = folder.run("report log --suggest").await.succeeded();
    Config::parse(output.stdout.as_bytes()).unwrap();
    let deadlines = &output.json()["deadlines"];
    assert_eq!(deadlines["first_token_per_1k_input"], "270ms");
    assert_eq!(deadlines["first_token"], "1.5s");
    // No gap was over 30 ms, but one step of a long prompt would hold every stream for 0.74 s.
    assert_eq!(deadlines["stall"], "2.3s");
    output.says("would have cut 0% of the healthy requests (0 of 100");
}

#[tokio::test]
async fn it_says_how_many_healthy_requests_it_would_have_cut() {
    let outliers = [paced(1000, 30e3, 100), Timeline { gap_max_ms: Some(9e3), ..healthy(1001) }];
    let failures = (2000..2050).map(|n| failed(n, "first_token_timeout", 60e3));
    let folder =
        Folder::new().with("log", lines((0..398).map(healthy).chain(outliers).chain(failures)));
    let output = folder.run("report log --suggest").await.succeeded();
    output.says(
        "cut 0.50% of the healthy requests (2 of 400 that completed; first_token: 1; stall: 1)",
    );
    output.says("50 attempts had timed out already").says("No cost of input was measured");
}

#[tokio::test]
async fn each_model_gets_a_rule_whatever_its_name() {
    let reasoning = |n| Timeline { model: Some("org/r1 (β)".into()), ..paced(n, 30e3, 100) };
    let folder =
        Folder::new().with("log", lines((0..50).map(healthy).chain((50..75).map(reasoning))));
    let rules = &folder.json("report log --suggest").await["config"]["rules"];
    let rule = |index: usize| {
        (rules[index]["match"]["model"].as_str(), rules[index]["deadlines"]["first_token"].as_str())
    };
    assert_eq!([rule(0), rule(1)], [(Some("m"), Some("1s")), (Some("org/r1 (β)"), Some("90s"))]);
}

#[tokio::test]
async fn a_cold_start_lengthens_model_load_and_not_the_first_token() {
    let cold = Timeline { cold_start: Some(true), ..paced(0, 20e3, 100) };
    let folder = Folder::new().with("log", lines([cold].into_iter().chain((1..40).map(healthy))));
    let output = folder.run("report log --suggest").await.succeeded();
    let deadlines = &output.json()["deadlines"];
    assert_eq!(
        (&deadlines["first_token"], &deadlines["model_load"]),
        (&json!("1s"), &json!("60s"))
    );
    output.says("cold_after");
}

#[tokio::test]
async fn no_hold_is_written_and_a_hold_of_the_users_is_warned_of() {
    let reasoning = |n| Timeline { model: Some("r1".into()), ..paced(n, 30e3, 100) };
    let folder =
        Folder::new().with("log", lines((0..50).map(healthy).chain((50..75).map(reasoning))));
    let output = folder.run("report log --suggest").await.succeeded();
    assert!(output.stdout.contains("\"90s\"") && !output.stdout.contains("hold"), "{output:?}");
    output.says("sets `hold`, remove it, or make it over 90.0 s");
}

#[tokio::test]
async fn failures_alone_give_no_suggestion() {
    let folder = Folder::new().with("log", lines([failed(0, "upstream_error", 5.0)]));
    folder.run("report log --suggest").await.refuses("no attempt completed");
}

async fn suggested(timelines: impl IntoIterator<Item = Timeline>) -> serde_json::Value {
    let all = Folder::new().with("log", lines(timelines)).json("report log --suggest").await;
    assert_eq!(all["cut"], json!({}), "{all}");
    all["config"]["deadlines"].clone()
}

fn of_task(task: &str, timeline: Timeline) -> Timeline {
    Timeline { task: Some(task.into()), ..timeline }
}

#[tokio::test]
async fn response_leaves_out_the_queue_and_total_has_room_for_a_failover() {
    let queued = |n| Timeline { queue_ms: Some(5e3), total_ms: Some(9e3), ..whole(n, 4e3) };
    let deadlines = suggested((0..40).map(queued)).await;
    assert_eq!(deadlines, json!({"queue": "15s", "response": "12s", "total": "33s"}));
}

#[tokio::test]
async fn response_spares_the_slowest_healthy_call() {
    let deadlines = suggested((0..400).map(|n| whole(n, 2e3)).chain([whole(400, 40e3)])).await;
    assert_eq!(deadlines["response"], "50s");
}

#[tokio::test]
async fn quick_tasks_do_not_shorten_response() {
    for task in ["token_count", "embeddings"] {
        let quick = || (0..900).map(|n| of_task(task, whole(n, 5.0)));
        assert_eq!(suggested(quick().chain([whole(900, 8e3)])).await["response"], "24s");
        assert_eq!(suggested(quick().chain([healthy(900)])).await["response"], json!(null));
    }
}

#[tokio::test]
async fn the_allowance_for_output_needs_caps_and_spares_calls_without_one() {
    let call = |n, output_cap| Timeline {
        output_tokens: Some(n * 50),
        output_cap,
        ..whole(n, 1e3 + n as f64 * 1e3)
    };
    let capped = || (1..=40).map(|n| call(n, Some(n * 50)));
    let limits = |it: serde_json::Value| json!([it["response"], it["response_per_1k_output"]]);
    assert_eq!(limits(suggested(capped()).await), json!(["3s", "60s"]));
    assert_eq!(limits(suggested(capped().chain([call(49, None)])).await), json!(["150s", "60s"]));
    assert_eq!(limits(suggested((1..=39).map(|n| call(n, None))).await), json!(["120s", null]));
}
