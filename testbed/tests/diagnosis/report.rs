//! `tokenclock report` as a user runs it.

use std::process::Stdio;

use serde_json::json;
use tokenclock_core::telemetry::timeline::Timeline;
use tokio::io::AsyncWriteExt;

use crate::support::{Folder, Output, failed, healthy, lines, paced};

/// A call that waited 5 s for backend a, and was then served by b.
fn failover(number: u64) -> [Timeline; 2] {
    let call_id = Some(format!("call-{number}"));
    let first = Timeline {
        call_id: call_id.clone(),
        retry: Some("failover".into()),
        ..failed(number, "first_token_timeout", 5000.0)
    };
    [
        first,
        Timeline {
            call_id,
            attempt: 2,
            backend: Some("b".into()),
            earlier_attempts_ms: Some(5000.0),
            ..healthy(number)
        },
    ]
}

fn some_failovers() -> Folder {
    Folder::new().with(
        "log",
        lines((0..36).map(healthy).chain((36..40).flat_map(failover))) + "not a timeline\n",
    )
}

#[tokio::test]
async fn the_summary_counts_calls_and_calls_a_missing_stage_unobserved() {
    let output = some_failovers().run("report log").await.succeeded();
    output.says("44 attempts of 40 calls").says("Skipped 1 other line");
    output.says("Earliest abnormal wait: Attempts that had to be retried (measured)");
    output.says("100% of them ended in first_token_timeout").says("Next check");
    assert!(!output.stdout.contains("Mostly in"), "the backend that saved the calls is blamed");
    output.says("first token, from arrival 40 200 ms 5.20 s");
    output.says("backend queue unobserved prefill unobserved");
    output.says("100% of calls completed").says("first_token_timeout 4 9.1%");
    output.says("Unobserved: tenant, region, cache, cold-start");
}

#[tokio::test]
async fn every_dimension_is_a_segment_and_a_filter() {
    let other = |number| Timeline {
        backend: Some("b".into()),
        model: Some("n".into()),
        tenant: Some("acme".into()),
        region: Some("eu".into()),
        input_tokens: Some(5000),
        cached_tokens: Some(4096),
        streaming: Some(false),
        cold_start: Some(true),
        ..paced(number, 900.0, 100)
    };
    let folder = Folder::new().with("log", lines((0..7).map(healthy).chain((7..10).map(other))));
    let segments = &folder.json("report log").await["segments"];
    let filters = "backend=b model=n tenant=acme region=eu input-size=4k-16k streaming=no \
                   cache=hit cold-start=yes";
    for only in filters.split(' ') {
        let (dimension, value) = only.split_once('=').unwrap();
        let segment = &segments[dimension][value];
        assert_eq!(
            (&segment["attempts"], &segment["first_token_ms"]["p50"]),
            (&json!(3), &json!(900.0)),
            "{only}"
        );
        assert_eq!(folder.json(&format!("report log --only {only}")).await["all"], *segment);
    }
}

#[tokio::test]
async fn one_call_is_shown_across_its_attempts_in_any_order_of_files() {
    let [first, second] = failover(50);
    let folder = some_failovers().with("late", lines([second])).with("early", lines([first]));
    for id in ["r50", "call-50"] {
        let output = folder.run(&format!("report late log early --request {id}")).await.succeeded();
        output
            .says("r50, 7.20 s")
            .says("attempt 1 on a: first_token_timeout")
            .says("attempt 2 on b: ok");
        output.says("retry failover").says("prefill: unobserved");
    }
    folder.run("report late --request r50").await.says("earlier attempts, not at hand");
    folder.run("report early --request r50").await.says("the next one is not in these files");
}

#[tokio::test]
async fn a_retry_on_a_sibling_is_one_call_on_two_replicas() {
    let [mut first, mut second] = failover(50);
    (first.retry, first.replica) = (Some("sibling".into()), Some("10.0.0.1:80".into()));
    (second.replica, second.replica_choice) = (Some("10.0.0.2:80".into()), Some("prefix".into()));
    let folder = Folder::new().with("log", lines([first, second]));
    let all = &folder.json("report log").await["all"];
    assert_eq!((&all["attempts"], &all["calls"]), (&json!(2), &json!(1)));
    let output = folder.run("report log --request r50").await.succeeded();
    output.says("replica 10.0.0.1:80").says("replica 10.0.0.2:80").says("picked by prefix");
}

#[tokio::test]
async fn observe_mode_is_reported_by_what_happened() {
    let observed = Timeline {
        mode: Some("observe".into()),
        outcome: "stall_timeout".into(),
        observed_outcome: Some("ok".into()),
        ..healthy(1)
    };
    let report = Folder::new().with("log", lines([healthy(0), observed])).json("report log").await;
    assert_eq!(
        (&report["outcomes"], &report["would_have"]),
        (&json!({"ok": 2}), &json!({"stall_timeout": 1}))
    );
}

#[tokio::test]
async fn the_page_has_its_plots_and_needs_nothing_else() {
    let folder = some_failovers();
    folder.run("report log --html page.html").await.succeeded();
    let page = folder.read("page.html");
    assert_eq!(page.matches("</figcaption><svg").count(), 5);
    for words in ["stable under 0.3", "loaded over 0.6", "against input size", "attempt 2 on b: ok"]
    {
        assert!(page.contains(words), "{words}");
    }
    assert!(
        ["<script", "<link", "src=", "href=", "url(", "NaN"]
            .iter()
            .all(|markup| !page.contains(markup))
    );
}

#[tokio::test]
async fn text_from_a_log_stays_text() {
    let text = || Some("</text><b id=x>&\"\x1b[2J\u{202e}".to_owned());
    let marked = |number| Timeline {
        request_id: text(),
        call_id: Some("marked".into()),
        backend: text(),
        model: text(),
        tenant: text(),
        region: text(),
        replica: text(),
        replica_choice: text(),
        cause: text(),
        outcome: text().unwrap(),
        limited: vec![text().unwrap()],
        queue_ms: Some(9000.0),
        ..paced(number, 9000.0, 100)
    };
    let folder = Folder::new().with("log", lines((0..20).map(healthy).chain((20..30).map(marked))));
    for options in ["", "--request marked", "--baseline log"] {
        let output =
            folder.run(&format!("report log --html page.html {options}")).await.succeeded();
        let page = folder.read("page.html");
        assert!(page.contains("&lt;b id=x&gt;&amp;") && !page.contains("<b id"));
        assert!([&page, &output.stdout].iter().all(|shown| !shown.contains(['\x1b', '\u{202e}'])));
    }
}

#[tokio::test]
async fn extreme_and_empty_timelines_give_a_report() {
    let extreme = |number| Timeline {
        start_unix_ms: Some(number * 80_000_000_000_000),
        input_tokens: Some(u64::MAX >> (number * 20)),
        output_tokens: Some(u64::MAX),
        gap_cv: Some(1e12),
        attempt: u32::MAX,
        ..paced(number, 1e11 * number as f64, 0)
    };
    let folder = Folder::new()
        .with("extreme", lines((0..4).map(extreme)))
        .with("empty", r#"{"tokenclock":1,"outcome":"ok"}"#);
    for options in [
        "extreme",
        "empty",
        "extreme --baseline empty",
        "extreme --baseline extreme",
        "extreme --request r0",
    ] {
        folder.run(&format!("report {options} --html page.html")).await.succeeded();
        assert!(!folder.read("page.html").contains("NaN"));
    }
}

/// The filter of release 0.1.0 wrote this log. Never change it: people keep their old logs.
#[tokio::test]
async fn a_log_of_format_1_still_opens() {
    let folder = Folder::new().with("log", include_str!("format-1.jsonl"));
    let report = folder.json("report log").await;
    let outcomes = json!({
        "ok": 16, "first_token_timeout": 1, "queue_timeout": 3, "stall_timeout": 1,
        "upstream_error (server_error)": 1,
    });
    assert_eq!((&report["outcomes"], &report["read"]["damaged"]), (&outcomes, &json!(0)));
    let findings = report["findings"].as_array().unwrap();
    assert!(findings.iter().map(|finding| &finding["cause"]).eq(["filter_queue", "long_prompts"]));
    let output = folder.run("report log --request probe-fcde7ef0-0").await.succeeded();
    output
        .says("tenant acme")
        .says("dispatch to first token: 68 ms; backend queue: 28 ms; prefill: 41 ms");
    output.says("mean 19 ms, CV 0.37").says("input 129, cached 0, output 24");
    let output = folder.run("report log --request probe-b4b2ab12-0").await.succeeded();
    output.says("retry failover, to b").says("Attempt 2: ok, 484 ms");
    folder.run("report log --suggest").await.succeeded().says("0 of 16 that completed");
}

#[tokio::test]
async fn standard_input_is_read() {
    let folder = Folder::new();
    let mut child = folder.command("report -").stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(lines((0..3).map(healthy)).as_bytes()).await.unwrap();
    Output::wait_for(child).await.succeeded().says("3 attempts");
}

#[tokio::test]
async fn bad_input_is_explained_and_no_log_is_overwritten() {
    let folder = some_failovers()
        .with("plain", "GET / 200\n")
        .with("empty", "")
        .with("log.zst", b"\x28\xb5\x2f\xfd....");
    let log = folder.read("log");
    for (arguments, words) in [
        ("missing", "cannot read missing"),
        (".", "it is a folder"),
        ("plain", "Skipped 1 other line. Timelines come from"),
        ("empty", "no timeline in empty"),
        ("log.zst", "zstdcat"),
        ("log --baseline plain", "no timeline in plain"),
        ("log --request nobody", "none of the 44 timelines has the id"),
        ("log --only tenant=nobody", "matches none"),
        ("log --only colour=red", "the dimensions are"),
        ("--html log plain", "would overwrite log"),
    ] {
        folder.run(&format!("report {arguments}")).await.refuses(words);
    }
    assert_eq!(folder.read("log"), log);
}

#[tokio::test]
async fn endings_that_a_setting_or_a_key_cures_are_explained() {
    for (outcome, cause, cure) in [
        ("response_timeout", None, "within `deadlines.response`"),
        ("request_too_large", None, "over `max_request_size`"),
        ("no_backend", None, "`apis` and `classes`"),
        ("upstream_error", Some("key_rejected"), "Renew the key"),
    ] {
        let bad = |n| Timeline {
            cause: cause.map(Into::into),
            streaming: Some(false),
            ..failed(n, outcome, 50.0)
        };
        let folder = Folder::new().with("log", lines((0..5).map(bad).chain((5..50).map(healthy))));
        folder.run("report log").await.succeeded().says("Failed calls").says(cure);
        folder.run("report log --request r0").await.succeeded().says(cure);
    }
}
