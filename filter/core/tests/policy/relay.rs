//! The client's stream in the relay: headers, keep-alives, errors and limits.

use serde_json::Value;
use tokenclock_core::relay::End;

use crate::prelude::{test, *};

pub fn relay(config: Value) -> Sim {
    Sim::in_setup(Setup::Relay, config)
}

/// The JSON of each event that the client got.
pub fn events(call: &Story) -> Vec<Value> {
    let body: String = call.relayed.iter().map(|(_, text)| text.as_str()).collect();
    let data = body.lines().filter_map(|line| line.strip_prefix("data: "));
    data.filter(|data| *data != "[DONE]").map(|data| serde_json::from_str(data).unwrap()).collect()
}

pub fn text(call: &Story) -> String {
    events(call).iter().filter_map(|it| it["choices"][0]["delta"]["content"].as_str()).collect()
}

/// The code of the error event with which the stream has ended cleanly.
pub fn error(call: &Story) -> Option<String> {
    assert_eq!(call.relay_end, Some(End::Clean));
    events(call).last()?["error"]["code"].as_str().map(String::from)
}

/// Each attempt's kind, outcome and verdict, in the order in which they began.
pub fn attempts(call: &Story) -> Vec<String> {
    let mut timelines: Vec<_> = call.timelines.iter().collect();
    timelines.sort_by_key(|timeline| timeline.attempt);
    let words =
        timelines.iter().map(|it| [it.kind.clone(), Some(it.outcome.clone()), it.retry.clone()]);
    words.map(|words| words.into_iter().flatten().collect::<Vec<_>>().join(" ")).collect()
}

fn keep_alives(call: &Story) -> Vec<f64> {
    call.relayed.iter().filter(|(_, text)| text == ": keep-alive\n\n").map(|(ms, _)| *ms).collect()
}

fn opening() -> Script {
    Script::opens().delta(json!({ "role": "assistant" }))
}

#[test]
fn a_call_fails_over_after_its_headers_have_gone_and_gets_keep_alives_meanwhile() {
    let deadlines = json!({ "first_token": "70s", "total": "5m" });
    let mut sim = relay(json!({ "deadlines": deadlines }));
    sim.play("a", [opening()]).play("b", [opening().wait(100).token().finish()]);
    let call = sim.call(Ask::chat());
    assert_eq!(attempts(call), ["first first_token_timeout failover", "retry ok"]);
    assert_eq!(call.committed.as_ref().unwrap().0, 30_000.0);
    assert_eq!(keep_alives(call), [45_000.0, 60_000.0]);
    let roles = events(call).into_iter().filter(|it| it["choices"][0]["delta"]["role"].is_string());
    assert_eq!((roles.count(), text(call), error(call)), (1, "a".into(), None));
}

#[test]
fn an_error_after_the_headers_have_gone_becomes_an_event() {
    for (fallback, code) in [
        (Script::silent(), "first_token_timeout"),
        (Script::error(400, &[], "no"), "upstream_error"),
        (Script::error(200, &[("content-type", "text/html")], "hello"), "upstream_error"),
    ] {
        let mut sim = relay(json!({ "deadlines": { "hold": "200ms" } }));
        sim.play("a", [opening()]).play("b", [fallback]);
        let call = sim.call(Ask::chat());
        assert_eq!((call.header(":status"), error(call).as_deref()), (Some("200"), Some(code)));
        assert_eq!(events(call).len(), 1);
    }
}

#[test]
fn keep_alives_fill_only_silence_and_can_be_turned_off() {
    let pauses = Script::opens().token().gaps(3, &[90]).wait(350).token().finish();
    for (keep_alive, expected) in [("100ms", &[370.0, 470.0, 570.0][..]), ("off", &[])] {
        let mut sim = relay(json!({ "keep_alive": keep_alive }));
        let call = sim.play("a", [pauses.clone()]).call(Ask::chat());
        assert_eq!((keep_alives(call), text(call)), (expected.into(), "aaaaa".into()));
    }
}

#[test]
fn a_reset_in_mid_answer_becomes_an_error_event_or_without_those_stays_a_reset() {
    let reset = Step::Reset(tokenclock_core::names::Cause::Connection);
    let breaks = Script::opens().token().then(Step::Body("data: {\"cho".into())).then(reset);
    let mut sim = relay(json!({}));
    let call = sim.play("a", [breaks.clone()]).call(Ask::chat());
    assert_eq!((text(call), error(call).as_deref()), ("a".into(), Some("upstream_error")));
    assert_eq!(call.last().not_continued.as_deref(), Some("no_method"));

    let mut sim = relay(json!({ "error_events": false }));
    let call = sim.play("a", [breaks]).call(Ask::chat());
    assert_eq!((events(call).len(), call.relay_end), (1, Some(End::Reset)));
}

#[test]
fn an_answer_is_cut_at_its_size_limit_and_no_backend_is_blamed() {
    let mut sim = relay(json!({ "max_answer_size": "1KiB" }));
    let call = sim.call(Ask::chat());
    assert_eq!(attempts(call), ["first answer_too_large committed"]);
    assert_eq!(error(call).as_deref(), Some("answer_too_large"));
    let sizes = call.relayed.iter().map(|(_, text)| text.len());
    assert!((900..=1024).contains(&sizes.rev().skip(1).sum::<usize>()));
    sim.traffic(&Ask::chat(), 10, 500);
    assert_eq!(sim.health("a").state, "healthy");
}

#[test]
fn what_is_not_relayed_says_so_if_it_has_lost_by_that() {
    let config = json!({ "hedge": { "after": "1s" } });
    let mut sim = Sim::new(config.clone());
    assert_eq!(sim.call(Ask::chat()).last().limited, ["not_relayed"]);
    let mut sim = relay(config);
    assert!(sim.call(Ask::chat()).last().limited.is_empty());
    let whole = sim.call(Ask::chat().with("stream", json!(false)));
    assert_eq!((whole.relay_end, whole.last().limited.len()), (None, 0));
}
