use serde_json::Value;

use crate::prelude::{test, *};

/// A proxy that has learned the baselines of `a`.
pub fn warm(config: Value) -> Sim {
    let mut sim = Sim::new(config);
    sim.traffic(&Ask::chat(), 30, 100);
    sim
}

fn one_by_one(sim: &mut Sim, count: usize) -> usize {
    (0..count).filter(|_| sim.call(Ask::chat()).route()[0] == "a").count()
}

fn troubles() -> [(&'static str, Script); 4] {
    [
        ("cv", Script::jittery()),
        ("mean_gap", Script::answers(100, 100)),
        ("first_token", Script::answers(600, 20)),
        ("failures", Script::fails()),
    ]
}

#[test]
fn each_signal_moves_traffic_after_three_streams_and_names_itself() {
    for (signal, script) in troubles() {
        let mut sim = warm(json!({}));
        sim.play("a", [script]);
        assert_eq!(one_by_one(&mut sim, 6), 3, "{signal}");
        let last = sim.calls.last().unwrap().last();
        assert_eq!(
            (last.choice.as_deref(), last.signal.as_deref()),
            (Some("fallback"), Some(signal))
        );
        sim.run(100);
        assert_eq!(sim.memory.metric(&["reroutes_total", signal]), 3);
    }
}

#[test]
fn a_signal_that_is_turned_off_moves_nothing() {
    for (signal, script) in troubles() {
        let others = troubles().map(|(name, _)| name).into_iter().filter(|name| *name != signal);
        let mut sim = warm(json!({ "routing": { "signals": others.collect::<Value>() } }));
        assert_eq!(one_by_one(sim.play("a", [script]), 20), 20, "{signal}");
    }
}

#[test]
fn one_hiccup_that_every_stream_sees_at_once_is_not_load() {
    let mut sim = warm(json!({}));
    let hiccup = Script::opens().wait(100).token().gaps(40, &[20]).gaps(1, &[400]).gaps(60, &[20]);
    sim.play("a", [hiccup.finish()]).traffic(&Ask::chat(), 30, 0);
    assert_eq!(sim.health("a").state, "healthy");
}

#[test]
fn one_long_stream_proves_nothing_however_bad() {
    let mut sim = warm(json!({ "deadlines": { "total": "5m" } }));
    sim.play("a", [Script::opens().token().gaps(1000, &[5, 200]).finish()]).call(Ask::chat());
    assert_eq!(sim.health("a").state, "healthy");
}

#[test]
fn streams_report_while_they_run() {
    let mut sim = warm(json!({}));
    sim.play("a", [Script::opens().token().gaps(400, &[5, 35]).finish()]);
    (0..3).for_each(|_| _ = sim.send(0, Ask::chat()));
    sim.run(800);
    assert_eq!(sim.health("a").signal.as_deref(), Some("cv"));
}

#[test]
fn one_clients_failures_do_not_count_while_others_are_served() {
    for script in [Script::fails(), Script::error(429, &[("retry-after", "50")], "")] {
        let mut sim = warm(json!({ "retry": { "max_attempts": 1 } }));
        sim.play("a", [script]).traffic(&Ask::chat().header("authorization", "one"), 20, 50);
        assert_eq!(sim.health("a").state, "healthy");
        sim.call(Ask::chat().header("authorization", "two"));
        assert_eq!(sim.health("a").state, "loaded");
    }
}

#[test]
fn one_clients_rate_limit_pauses_the_backend_only_for_that_client() {
    let mut sim = Sim::new(json!({}));
    sim.play("a", [Script::error(429, &[("retry-after", "50")], ""), Script::healthy()]);
    let mut route = |key| sim.call(Ask::chat().header("authorization", key)).route().concat();
    assert_eq!(["one", "two", "one"].map(&mut route), ["ab", "a", "b"]);
}

#[test]
fn a_cold_backend_that_misses_even_its_allowance_is_failing() {
    let mut sim = Sim::new(json!({
        "backends": { "a": { "cold_after": "1m" } }, "deadlines": { "model_load": "2s" },
    }));
    assert_eq!(one_by_one(sim.play("a", [Script::silent()]), 5), 3);
}

#[test]
fn prompts_that_miss_the_prefix_cache_are_not_a_slow_first_token() {
    let (mut sim, long) =
        (Sim::new(json!({ "deadlines": { "first_token": "5s" } })), Ask::chat().prompt(4000));
    sim.play("a", [Script::answers(30, 20)]).traffic(&long, 40, 500);
    assert_eq!(sent_to("a", sim.play("a", [Script::answers(600, 20)]).traffic(&long, 40, 500)), 40);
    // One at a time, so that none can have waited for another's prompt.
    assert!(sent_to("a", sim.play("a", [Script::answers(1500, 20)]).traffic(&long, 10, 2000)) < 10);
}

#[test]
fn a_long_prompt_is_not_a_slow_first_token() {
    let mut sim = warm(json!({ "deadlines": { "first_token": "5s" } }));
    let calls =
        sim.play("a", [Script::answers(3000, 20)]).traffic(&Ask::chat().prompt(20_000), 20, 500);
    assert_eq!(sent_to("a", calls), 20);
}

#[test]
fn a_loaded_backend_gets_one_probe_an_interval_from_all_workers_then_returns_gradually() {
    let mut sim = warm(json!({}));
    (0..3).for_each(|_| sim.add_worker(json!({})));
    one_by_one(sim.play("a", [Script::jittery()]), 3);
    assert_eq!(sent_to("a", sim.traffic(&Ask::chat(), 210, 100)), 4);

    let calls = sim.play("a", [Script::healthy()]).traffic(&Ask::chat(), 500, 100);
    let shares: Vec<usize> = calls.chunks(100).map(|calls| sent_to("a", calls)).collect();
    assert!(
        shares[0] == 2 && shares.is_sorted() && shares[2] < 80 && shares[4] == 100,
        "{shares:?}"
    );
    assert_eq!(sim.health("a").state, "healthy");
}

#[test]
fn traffic_does_not_move_to_a_fallback_that_is_known_to_be_worse() {
    let mut sim = warm(json!({}));
    sim.play("a", [Script::jittery()]).play("b", [Script::answers(100, 200)]);
    assert_eq!(one_by_one(&mut sim, 8), 5);
    assert_eq!(one_by_one(&mut sim, 20), 20);
    assert_eq!(sim.calls.last().unwrap().last().choice.as_deref(), Some("least_bad"));
}

#[test]
fn of_loaded_backends_the_slow_one_serves_before_the_failing_one() {
    let mut sim = warm(json!({ "routing": { "probe_interval": "1h" } }));
    one_by_one(sim.play("a", [Script::fails()]).play("b", [Script::jittery()]), 6);
    assert_eq!([sim.health("a").state, sim.health("b").state], ["loaded", "loaded"]);
    assert_eq!(sent_to("b", sim.traffic(&Ask::chat(), 10, 100)), 10);
}

#[test]
fn fallbacks_go_by_their_recent_first_token_and_else_by_the_list() {
    let mut sim = Sim::new(json!({
        "backends": { "a": { "drain": true } },
        "routing": { "fallback": ["b", "c"], "allow_client_directive": true },
    }));
    sim.play("b", [Script::answers(400, 20)]);
    assert_eq!(sim.call(Ask::chat()).route(), ["b"]);
    sim.call(Ask::chat().header("x-tokenclock-routing", r#"{"routing":{"prefer":["c"]}}"#));
    assert_eq!(sim.call(Ask::chat()).route(), ["c"]);
    sim.run(61_000);
    assert_eq!(sim.call(Ask::chat()).route(), ["b"]);
}

#[test]
fn a_callers_cv_limit_applies_to_its_own_call_only() {
    let mut sim = warm(json!({ "routing": { "allow_client_directive": true } }));
    one_by_one(sim.play("a", [Script::opens().wait(100).token().gaps(20, &[13, 27]).finish()]), 30);
    let strict = Ask::chat().header("x-tokenclock-routing", r#"{"max_observed_cv":0.2}"#);
    assert_eq!(sim.call(strict).route(), ["b"]);
    assert_eq!(sim.call(Ask::chat()).route(), ["a"]);
}

#[test]
fn a_baseline_freezes_under_load_and_is_relearned_when_the_backend_stays_slow() {
    let mut sim = warm(json!({}));
    sim.play("a", [Script::answers(100, 60)]).traffic(&Ask::chat(), 280, 1000);
    let health = sim.health("a");
    assert_eq!(
        (health.state.as_str(), health.gap_baseline_ms.map(f64::round)),
        ("loaded", Some(20.0))
    );
    sim.traffic(&Ask::chat(), 100, 1000);
    let health = sim.health("a");
    assert_eq!((health.state.as_str(), health.gap_baseline_ms), ("healthy", Some(60.0)));
}

#[test]
fn a_baseline_follows_a_lasting_change_over_about_an_hour() {
    let mut sim = warm(json!({}));
    sim.run(300_000);
    sim.play("a", [Script::answers(100, 30)]).traffic(&Ask::chat(), 360, 10_000);
    let baseline = sim.health("a").gap_baseline_ms.unwrap();
    assert!((26.0..26.6).contains(&baseline), "{baseline}");
}

#[test]
fn the_first_seconds_on_an_empty_backend_do_not_set_its_baseline() {
    let mut sim = warm(json!({}));
    sim.play("a", [Script::answers(100, 35)]).traffic(&Ask::chat(), 100, 250);
    assert_eq!(
        sent_to("a", sim.play("a", [Script::answers(100, 50)]).traffic(&Ask::chat(), 40, 250)),
        40
    );
}

#[test]
fn health_is_kept_apart_by_rule() {
    let mut sim = warm(json!({ "rules": [{ "name": "big", "match": { "model": "big" } }] }));
    let big = Ask::chat().with("model", json!("big"));
    sim.play("a", [Script::jittery()]).traffic(&big, 3, 600);
    assert_eq!(sim.call(big).route(), ["b"]);
    assert_eq!(sim.call(Ask::chat()).route(), ["a"]);
}

#[test]
fn a_returning_backend_that_fails_every_other_call_is_taken_out_again() {
    let mut sim = warm(json!({}));
    one_by_one(sim.play("a", [Script::fails()]), 3);
    sim.play("a", [Script::healthy()]).traffic(&Ask::chat(), 16, 1000);
    assert_eq!(sim.health("a").state, "returning");
    sim.play("a", (0..20).flat_map(|_| [Script::fails(), Script::healthy()]));
    let mut visits = 0;
    while visits < 3 {
        visits += one_by_one(&mut sim, 1);
    }
    let health = sim.health("a");
    assert_eq!((health.state.as_str(), health.signal.as_deref()), ("loaded", Some("failures")));
}

#[test]
fn rare_failures_do_not_keep_a_busy_backend_from_returning() {
    let mut sim = warm(json!({}));
    one_by_one(sim.play("a", [Script::fails()]), 3);
    let script = |call| if call % 50 == 49 { Script::fails() } else { Script::healthy() };
    sim.play("a", (0..600).map(script)).traffic(&Ask::chat(), 500, 100);
    assert_eq!(sim.health("a").state, "healthy");
}

#[test]
fn the_first_streams_on_an_empty_gpu_do_not_make_its_usual_traffic_load() {
    for (gap_ms, stays) in [(33, true), (37, false)] {
        let mut sim = Sim::new(json!({}));
        one_by_one(sim.play("a", [Script::answers(100, 10)]), 3);
        let served = one_by_one(sim.play("a", [Script::answers(100, gap_ms)]), 50);
        assert_eq!(served == 50, stays, "{gap_ms} ms: {served}");
    }
}

#[test]
fn a_backend_that_was_jittery_and_is_now_evenly_slower_is_relearned() {
    let mut sim = warm(json!({}));
    one_by_one(sim.play("a", [Script::jittery()]), 3);
    sim.play("a", [Script::answers(100, 60)]).traffic(&Ask::chat(), 400, 1000);
    assert_eq!(sim.health("a").state, "healthy");
}

/// Failures are known at once and successes only later, so at volume any three look like a row.
#[test]
fn two_failures_in_a_hundred_are_no_outage_at_any_volume() {
    let stops = Script::opens().wait(100).token().gaps(5, &[20]).wait(60_000).finish();
    for (fault, every_ms) in [(Script::fails(), 2), (Script::fails(), 20), (stops, 5)] {
        let mut sim = warm(json!({}));
        let script = |call| if call % 50 == 49 { fault.clone() } else { Script::answers(250, 30) };
        let calls = sim.play("a", (0..400).map(script)).traffic(&Ask::chat(), 400, every_ms);
        let moved =
            calls.iter().filter(|call| call.timelines[0].signal.as_deref() == Some("failures"));
        assert_eq!(moved.count(), 0, "a call every {every_ms} ms");
    }
}

#[test]
fn an_outage_at_200_calls_a_second_is_seen_within_45_calls() {
    let mut sim = Sim::new(json!({}));
    let script = |call| if call < 1000 { Script::healthy() } else { Script::fails() };
    let calls = sim.play("a", (0..1001).map(script)).traffic(&Ask::chat(), 1200, 5);
    assert!((1003..=1045).contains(&sent_to("a", calls)), "{}", sent_to("a", calls));
}
