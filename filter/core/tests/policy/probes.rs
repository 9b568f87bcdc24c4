//! Probes cost their callers little, and verdicts rest on calls that can show the trouble.

use crate::pools::saying;
use crate::prelude::{test, *};
use crate::routing::warm;

fn whole() -> Script {
    let headers = [("content-type", "application/json")];
    Script::silent()
        .wait(50)
        .status(200, &headers)
        .then(Step::Body(r#"{"choices":[]}"#.into()))
        .then(Step::End)
}

fn not_streaming() -> Ask {
    Ask::chat().with("stream", json!(false))
}

fn probe_times(calls: &[Story]) -> Vec<f64> {
    let probes = calls.iter().filter(|call| call.timelines[0].choice.as_deref() == Some("probe"));
    probes.map(|call| call.arrived).collect()
}

#[test]
fn a_quiet_user_does_not_pay_for_every_probe_of_a_silent_backend() {
    let mut sim = Sim::new(json!({}));
    let calls = sim.play("a", [Script::silent()]).traffic(&Ask::chat(), 30, 5500);
    assert_eq!(sent_to("a", calls), 7);
}

#[test]
fn the_interval_doubles_up_to_twelve_times_and_a_good_probe_restores_it() {
    let mut sim = Sim::new(json!({}));
    let times = probe_times(sim.play("a", [Script::silent()]).traffic(&Ask::chat(), 1000, 250));
    let waits: Vec<_> = times.windows(2).map(|pair| (pair[1] - pair[0]) / 1e3 - 1.0).collect();
    assert_eq!(waits, [10.0, 20.0, 40.0, 60.0, 60.0]);

    let times = probe_times(sim.play("a", [Script::healthy()]).traffic(&Ask::chat(), 400, 250));
    assert_eq!([times[1] - times[0], times[2] - times[1]], [5000.0; 2]);
}

#[test]
fn a_failure_that_is_retried_at_once_costs_nothing_but_one_that_is_not_retried_does() {
    for (setup, probes) in [(Setup::TwoHops, 19), (Setup::Held, 4)] {
        let mut sim = Sim::in_setup(setup, json!({}));
        let calls = sim.play("a", [Script::fails()]).traffic(&Ask::chat(), 1000, 100);
        assert_eq!(probe_times(calls).len(), probes, "{setup:?}");
    }
}

#[test]
fn one_probe_runs_at_a_time() {
    let mut sim = warm(
        json!({ "routing": { "probe_interval": "100ms" }, "deadlines": { "first_token": "8s" } }),
    );
    let times = probe_times(sim.play("a", [Script::silent()]).traffic(&Ask::chat(), 300, 100));
    assert!(
        times.len() >= 3 && times.windows(2).all(|pair| pair[1] - pair[0] >= 8000.0),
        "{times:?}"
    );
}

#[test]
fn a_probe_whose_client_leaves_does_not_hold_up_the_next() {
    let mut sim = warm(json!({ "deadlines": { "first_token": "5m", "total": "1h" } }));
    sim.play("a", [Script::fails()]).traffic(&Ask::chat(), 3, 100);
    let calls =
        sim.play("a", [Script::healthy()]).traffic(&Ask::chat().leaving_after(20), 110, 100);
    assert_eq!(probe_times(calls).len(), 2);
}

#[test]
fn of_two_dead_backends_the_one_that_has_answered_since_serves() {
    let stalls = Script::opens().wait(100).token().gaps(3, &[20]);
    for script in [Script::silent(), Script::fails(), stalls] {
        let mut sim = warm(json!({}));
        sim.play("a", [script.clone()]).play("b", [script]).traffic(&Ask::chat(), 40, 250);
        let calls = sim.play("b", [Script::healthy()]).traffic(&Ask::chat(), 400, 250);
        let served = calls.iter().filter(|call| call.result().0 == "ok");
        let recovered = served.map(|call| call.ended.unwrap()).reduce(f64::min).unwrap();
        let mut later = calls.iter().filter(|call| call.arrived > recovered + 100.0).peekable();
        assert!(later.peek().is_some());
        assert!(
            later.all(|call| call.route()[0] == "b"
                || call.timelines[0].choice.as_deref() == Some("probe"))
        );
    }
}

#[test]
fn calls_that_do_not_stream_prove_nothing_about_gaps() {
    let mut sim = warm(json!({}));
    sim.play("a", [Script::jittery()]).traffic(&Ask::chat(), 3, 600);
    let calls = sim.play("a", [whole()]).play("b", [whole()]).traffic(&not_streaming(), 20, 5100);
    assert_eq!(sent_to("a", calls), 0);
    assert_eq!(sim.health("a").state, "loaded");

    // With nowhere else to go they are served there, and still prove nothing.
    let mut sim = warm(json!({ "routing": { "fallback": [] } }));
    sim.play("a", [Script::jittery()]).traffic(&Ask::chat(), 3, 600);
    sim.play("a", [whole()]).traffic(&not_streaming(), 10, 5100);
    assert_eq!(sim.health("a").state, "loaded");
}

#[test]
fn once_no_streams_come_any_more_other_calls_bring_the_traffic_back() {
    let mut sim = warm(json!({}));
    sim.play("a", [Script::jittery()]).traffic(&Ask::chat(), 3, 600);
    sim.play("a", [whole()]).play("b", [whole()]).traffic(&not_streaming(), 180, 1000);
    assert_eq!(sim.health("a").state, "healthy");
}

#[test]
fn one_broken_conversation_is_no_outage_with_one_key_or_none() {
    for key in [None, Some("Bearer shared")] {
        let keyed = |ask: Ask| key.map_or(ask.clone(), |key| ask.header("authorization", key));
        let mut sim = Sim::new(json!({}));
        sim.traffic(&keyed(saying("good")), 5, 600);
        for turn in 0..3 {
            let more = json!([{ "role": "user", "content": "broken" }, { "role": "assistant", "content": "x".repeat(turn) }]);
            sim.play("a", [Script::fails()]).call(keyed(Ask::chat().with("messages", more)));
        }
        assert_eq!(
            sent_to(
                "a",
                sim.play("a", [Script::healthy()]).traffic(&keyed(saying("good")), 10, 100)
            ),
            10
        );

        let calls = sim.play("a", [Script::fails()]).traffic(&keyed(saying("alone")), 20, 100);
        assert_eq!(sent_to("a", calls), 7);
    }
}
