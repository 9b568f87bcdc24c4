//! The view over clock time, and asking about one moment or span.

use serde_json::{Value, json};
use tokenclock_core::telemetry::timeline::Timeline;

use crate::support::{Folder, failed, healthy, lines};
use crate::traffic::{Fault, Traffic, address};

const DAY: u64 = 86_400;

fn sum(steps: &Value, count: &str) -> u64 {
    steps.as_array().unwrap().iter().map(|step| step[count].as_u64().unwrap()).sum()
}

/// One call a minute for three days from 2027-01-15 08:00 UTC. On the 16th they fail from 14:05
/// to 14:14.
fn three_days() -> Folder {
    let outage = DAY + 6 * 3600 + 300;
    let call = |at| match (outage..outage + 600).contains(&at) {
        true => failed(at, "upstream_error", 5.0),
        false => healthy(at),
    };
    Folder::new().with("log", lines((0..3 * DAY).step_by(60).map(call)))
}

#[tokio::test]
async fn the_steps_add_up_to_the_log_and_to_each_backend_and_replica() {
    let timelines = Traffic::calm(0).with(300.0..360.0, 2..3, Fault::Frozen).timelines();
    let count =
        |test: &dyn Fn(&Timeline) -> bool| timelines.iter().filter(|t| test(t)).count() as u64;
    let report = Folder::new().with("log", lines(timelines.clone())).json("report log").await;
    let (steps, places) = (&report["over_time"]["steps"], &report["over_time"]["places"]);
    assert_eq!(sum(steps, "calls"), report["all"]["calls"]);
    assert_eq!(sum(steps, "failed_attempts"), count(&|t| t.outcome != "ok"));
    assert_eq!(sum(steps, "retries"), count(&|t| t.attempt == 2));
    assert_eq!(sum(steps, "fallback_calls"), count(&|t| t.replica.is_none()));
    assert_eq!(
        (&steps[0]["from"], &report["over_time"]["step_ms"]),
        (&json!("2027-01-15T08:00:00.000Z"), &json!(10_000))
    );

    assert_eq!(
        (&places[0]["backend"], &places[1]["replica"]),
        (&json!("pool"), &json!(address(2)))
    );
    assert_eq!(sum(&places[1]["steps"], "attempts"), count(&|t| t.replica == Some(address(2))));
    let frozen = &places[1]["steps"][32];
    assert!(
        frozen["attempts"] == frozen["failed_attempts"] && frozen["first_token_p50_ms"].is_null()
    );
    assert!(steps[32]["first_token_p95_ms"].as_f64() > steps[10]["first_token_p95_ms"].as_f64());
}

#[tokio::test]
async fn a_short_incident_in_several_days_gets_a_close_up() {
    let folder = three_days();
    let output = folder.run("report log --html page.html").await.succeeded();
    output.says("Began 2027-01-16 14:05:00 UTC Ended 14:14:00").says("01-16 12:00 #1 360 10 10");
    output.says("AROUND INCIDENT 1").says("14:05 #1 1 1 1");
    let page = folder.read("page.html");
    assert_eq!(page.matches("<figcaption>Failed attempts in each").count(), 2);
    assert!(page.contains("Incident 1: backend a began to fail"));
}

#[tokio::test]
async fn a_moment_can_be_written_in_any_zone() {
    let folder = three_days();
    for at in [
        "2027-01-16T14:10",
        "2027-01-16T15:10:00+01:00",
        "2027-01-16T09:10 --zone -05:00",
        "2027-01-16T14:10Z --zone +09:00",
    ] {
        let report = folder.json(&format!("report log --at {at}")).await;
        assert_eq!(report["asked"]["from"], "2027-01-16T14:05:00.000Z", "{at}");
        assert_eq!([&report["all"]["calls"], &report["all"]["completed"]], [10, 0]);
        // The span itself holds nothing but failures, so it takes the whole log to see a change.
        assert_eq!(report["incidents"][0]["well_before"], true);
    }
    let output = folder.run("report log --at 2027-01-16T19:33 --zone +05:30").await.succeeded();
    output.says("Began 2027-01-16 19:35:00 UTC+05:30").says("incident 1 began 2.0 min later");
    let output = folder.run("report log --at 2027-01-17T14:10").await.succeeded();
    output.says("No incident from 2027-01-17 14:05:00 to 14:15:00 UTC").says("1 other incident");
}

#[tokio::test]
async fn a_time_of_day_takes_its_date_from_the_log() {
    // From 22:00 to 02:00.
    let folder = Folder::new().with("log", lines((14 * 3600..18 * 3600).step_by(60).map(healthy)));
    for (options, calls) in [
        ("--at 23:00", 10),
        ("--at 0:02", 10),
        ("--from 23:50 --until 00:20", 30),
        ("--from 2027-01-15T23:50 --until 00:20", 30),
        ("--from 23:50 --until 2027-01-16T00:20", 30),
        ("--from 2027-01-16", 120),
        ("--until 2027-01-15T22:30", 30),
        ("--zone +03:00 --from 04:15", 45),
    ] {
        assert_eq!(
            folder.json(&format!("report log {options}")).await["all"]["calls"],
            calls,
            "{options}"
        );
    }
}

#[tokio::test]
async fn a_time_that_is_unclear_or_not_in_the_log_is_explained() {
    let folder = three_days().with("undated", r#"{"tokenclock":1,"outcome":"ok"}"#);
    for (options, words) in [
        ("log --at 14:05", "Add the date, as in 2027-01-17T14:05:00"),
        (
            "log --at 2026-01-01T14:05",
            "The log runs from 2027-01-15 08:00:00 to 2027-01-18 07:59:00 UTC",
        ),
        ("log --at 25:00", "write it as in 14:05"),
        ("log --at 14:05+01:00", "write it as in 14:05"),
        ("log --at 14:05 --from 14:00", "cannot be used with"),
        ("log --from 2027-01-17 --until 2027-01-16", "--until must be later"),
        ("log --zone Mars/Olympus", "knows no such zone"),
        ("undated --at 14:05", "no start_unix_ms"),
    ] {
        folder.run(&format!("report {options}")).await.refuses(words);
    }
}

#[tokio::test]
async fn names_in_an_incident_stay_text() {
    let text = || Some("</text><b id=x>&\x1b[2J\u{202e}".to_owned());
    let timelines = Traffic::calm(0).with(300.0..360.0, 2..3, Fault::Refuses).timelines();
    let marked = |t: Timeline| Timeline {
        backend: text(),
        cause: t.cause.as_ref().and(text()),
        replica: if t.replica == Some(address(2)) { text() } else { t.replica.clone() },
        ..t
    };
    let folder = Folder::new().with("log", lines(timelines.into_iter().map(marked)));
    let output = folder.run("report log --html page.html").await.succeeded();
    output.says("Incident 1: replica </text><b id=x>");
    let page = folder.read("page.html");
    assert!(!page.contains("<b id"));
    assert!([&page, &output.stdout].iter().all(|shown| !shown.contains(['\x1b', '\u{202e}'])));
}
