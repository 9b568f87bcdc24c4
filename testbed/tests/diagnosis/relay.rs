//! `tokenclock report` on the relay's timelines, in which the attempts of a call can overlap.

use serde_json::json;
use tokenclock_core::telemetry::timeline::Timeline;

use crate::support::{Folder, failed, healthy, lines, paced};

fn attempt(number: u32, kind: &str, after_ms: f64, rest: Timeline) -> Timeline {
    Timeline {
        call_id: rest.request_id.as_ref().map(|id| format!("call-{id}")),
        attempt: number,
        kind: Some(kind.into()),
        earlier_attempts_ms: (number > 1).then_some(after_ms),
        ..rest
    }
}

fn broken(number: u64, verdict: &str) -> Timeline {
    let (outcome, cause) = ("upstream_error".into(), Some("connection".into()));
    let retry = Some(verdict.into());
    attempt(1, "first", 0.0, Timeline { outcome, cause, retry, ..paced(number, 200.0, 50) })
}

fn continued(number: u64) -> [Timeline; 2] {
    let rest = Timeline {
        continuation: Some("prefix".into()),
        input_tokens: Some(150),
        cached_tokens: Some(30),
        ..paced(number, 200.0, 50)
    };
    [broken(number, "continued"), attempt(2, "continuation", 1200.0, rest)]
}

fn won_by_the_hedge(number: u64) -> [Timeline; 2] {
    [
        attempt(1, "first", 0.0, failed(number, "superseded", 700.0)),
        attempt(2, "hedge", 500.0, healthy(number)),
    ]
}

/// The loser is logged last.
fn won_by_the_first(number: u64) -> [Timeline; 2] {
    [
        attempt(1, "first", 0.0, paced(number, 9000.0, 1)),
        attempt(2, "hedge", 500.0, failed(number, "superseded", 8500.0)),
    ]
}

fn with_a_failed_hedge(number: u64) -> [Timeline; 2] {
    let refused =
        Timeline { retry: Some("hedged".into()), ..failed(number, "upstream_error", 5.0) };
    [attempt(2, "hedge", 500.0, refused), attempt(1, "first", 0.0, paced(number, 8000.0, 1))]
}

fn served_calls() -> Folder {
    let relayed = (30..36).map(continued).chain((36..38).map(won_by_the_hedge));
    let relayed = relayed.chain([won_by_the_first(38), with_a_failed_hedge(39)]).flatten();
    Folder::new().with("log", lines((0..30).map(healthy).chain(relayed)))
}

#[tokio::test]
async fn continued_and_hedged_calls_are_served_and_are_no_retries() {
    let output = served_calls().run("report log").await.succeeded();
    output.says("50 attempts of 40 calls").says("100% of calls completed").says("0% were retried");
    output.says("first token, from arrival 40 ").says("superseded: the attempt ran beside");
    output.says("continuation 6 15% 100% 900 20% hedge 4 10% 50% 400 0%");
    output.says("Answers that broke and were continued (measured)");
    for absent in ["Failed calls", "had to be retried"] {
        assert!(!output.stdout.contains(absent), "{}", output.stdout);
    }

    let json = served_calls().json("report log").await;
    let counts = ["continued", "superseded", "hedged"].map(|key| json["all"][key].clone());
    assert_eq!(counts, [6, 3, 1]);
    assert_eq!(json["extra_attempts"]["continuation"]["repeated_prompt_tokens"], 900);
}

#[tokio::test]
async fn a_call_lasts_as_long_as_the_attempt_that_served_it_in_whatever_order_they_end() {
    let output = served_calls().run("report log").await.succeeded();
    let slowest = output.stdout.split("SLOWEST CALLS").nth(1).unwrap();
    let expected = [
        "r38, 9.02 s",
        "attempt 1 on a: ok",
        "attempt 2 (hedge) on a: superseded",
        "r39, 8.02 s",
        "attempt 1 on a: ok",
        "attempt 2 (hedge) on a: upstream_error",
    ];
    expected.iter().fold(slowest, |rest, text| rest.split_once(text).expect(slowest).1);

    let output = served_calls().run("report log --request r39").await.succeeded();
    output.says("r39, 8.02 s").says("hedged: the call was left to the attempt");
    assert!(!output.stdout.contains("not in these files"), "{}", output.stdout);
    let output = served_calls().run("report log --request r30").await.succeeded();
    output.says("Attempt 2 (continuation): ok").says("continuing by prefix");
}

#[tokio::test]
async fn an_answer_that_was_not_continued_is_a_failed_call_with_its_reason() {
    let lost = |number| Timeline {
        not_continued: Some("tool_call".into()),
        ..broken(number, "committed")
    };
    let folder = Folder::new().with("log", lines((0..15).map(healthy).chain((15..20).map(lost))));
    let output = folder.run("report log").await.succeeded();
    output.says("75% of calls completed").says("Failed calls");
    output.says("reason answers tool_call 5").says("tool_call: the answer had begun a tool call");
    assert_eq!(folder.json("report log").await["not_continued"], json!({ "tool_call": 5 }));
}

#[tokio::test]
async fn without_a_kind_an_extra_attempt_is_a_retry_or_a_poll() {
    let second = |number, model_load_ms| Timeline { attempt: 2, model_load_ms, ..healthy(number) };
    let folder = Folder::new().with("log", lines([second(1, None), second(2, Some(250.0))]));
    let extra = &folder.json("report log").await["extra_attempts"];
    assert_eq!(["retry", "poll"].map(|kind| extra[kind]["attempts"].clone()), [1, 1]);
    assert_eq!(
        ["retry", "poll"].map(|kind| extra[kind]["repeated_prompt_tokens"].clone()),
        [100, 0]
    );
}

#[tokio::test]
async fn a_client_that_leaves_during_a_hedge_is_one_call() {
    let first = attempt(1, "first", 0.0, failed(1, "client_gone", 900.0));
    let hedge = attempt(2, "hedge", 500.0, failed(1, "client_gone", 400.0));
    let folder = Folder::new().with("log", lines([first, hedge]));
    folder.run("report log").await.succeeded().says("2 attempts of 1 call,");
}

#[tokio::test]
async fn a_continued_call_has_the_output_of_all_its_attempts_and_a_replay_counts_once() {
    let [first, second] = continued(1);
    let [broke, rest] = continued(2);
    let replay = Timeline { continuation: Some("replay".into()), output_tokens: Some(80), ..rest };
    let never_completed = broken(3, "continued");
    let log = lines([second, broke, never_completed, first, replay]);
    let report = Folder::new().with("log", log).json("report log").await;
    assert_eq!(report["all"]["completed_output_tokens"], 50 + 50 + 80);
    assert_eq!(report["segments"]["backend"]["a"]["completed_output_tokens"], 180);
}

#[tokio::test]
async fn an_answer_that_broke_with_nothing_left_to_write_is_completed() {
    let whole = |number| Timeline {
        not_continued: Some("nothing_left".into()),
        ..broken(number, "committed")
    };
    let folder = Folder::new().with("log", lines((0..15).map(healthy).chain((15..20).map(whole))));
    let output = folder.run("report log").await.succeeded();
    output.says("100% of calls completed, with 1,750 output tokens").says("0 of 5 calls failed");
    assert!(!output.stdout.contains("Failed calls"), "{}", output.stdout);
}
