//! Real servers' streams, replayed with their timing to the microsecond.

use serde_json::Value;

use crate::prelude::*;

fn capture(name: String) -> Script {
    let path = format!("{}/../../testdata/captures/{name}.jsonl", env!("CARGO_MANIFEST_DIR"));
    let (mut script, mut at) = (Script::silent(), 0);
    for line in std::fs::read_to_string(path).unwrap().lines() {
        let line: Value = serde_json::from_str(line).unwrap();
        let due = (line["t_ms"].as_f64().unwrap() * 1e3).round() as u64;
        script = script.then(Step::Wait { micros: due - std::mem::replace(&mut at, due) });
        script = match (line["data"].as_str(), line["status"].is_null()) {
            (Some(data), _) => script.then(Step::Body(data.into())),
            (None, false) => script.status(200, &[("content-type", "text/event-stream")]),
            (None, true) => script,
        };
    }
    script.then(Step::End)
}

fn patient() -> Sim {
    let deadlines = json!({ "first_token": "1m", "stall": "1m", "total": "5m" });
    // The default limit, in place of the simulation's stricter one.
    Sim::new(
        json!({ "routing": { "fallback": [], "max_observed_cv": null }, "deadlines": deadlines }),
    )
}

/// The signal after the idle captures, which must show none at any point, and then those of `load`.
fn signal_after(server: &str, load: &str) -> Option<String> {
    let mut sim = patient();
    let mut replay = |load: &str, index| {
        sim.play("a", [capture(format!("{server}-cv-{load}-{index}"))]);
        assert_eq!(sim.call(Ask::chat()).result().0, "ok");
        sim.health("a").signal
    };
    (0..10).for_each(|index| assert_eq!(replay("idle", index), None));
    (0..5).map(|index| replay(load, index)).fold(None, Option::or)
}

#[test]
fn prefill_contention_is_load_on_both_servers() {
    for server in ["llama", "vllm"] {
        assert!(signal_after(server, "busy").is_some(), "{server}");
    }
}

#[test]
fn prefill_contention_shows_in_the_cv_with_no_baseline_one_by_one_or_at_once() {
    for (server, every_ms) in [("llama", 0), ("llama", 15_000), ("vllm", 0), ("vllm", 15_000)] {
        let mut sim = patient();
        sim.play("a", (0..5).map(|index| capture(format!("{server}-cv-busy-{index}"))));
        sim.traffic(&Ask::chat(), 5, every_ms);
        assert_eq!(sim.health("a").signal.as_deref(), Some("cv"), "{server} {every_ms}");
    }
}

#[test]
fn decode_contention_is_load_where_it_slows_the_stream_enough() {
    assert!(signal_after("llama", "decode-only").is_some_and(|signal| signal != "cv"));
    assert_eq!(signal_after("vllm", "decode-only"), None);
}
