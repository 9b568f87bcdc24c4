//! From the backend's headers to the client.

use serde_json::Value;

use super::rig::{
    Chat, DEADLINES, DROP_IN, FINISH, HELD, OPENING, PROMPT, error_event, ms, start, token,
};
use crate::host::Side;
use crate::host::model::{End, Settings};

#[test]
fn the_client_sees_nothing_until_the_first_token_and_then_each_at_once() {
    let mut envoy = start(HELD, DEADLINES);
    let id = envoy.ask(PROMPT);
    envoy.open_stream(id);
    envoy.emit(id, OPENING);
    assert_eq!(envoy.client(id).status(), None);

    let mut sent = OPENING.to_owned();
    for word in ["a", "b", "c"] {
        envoy.send(id, Side::Response, token(word).as_bytes(), false);
        sent += &token(word);
        assert_eq!(envoy.client(id).text(), sent);
    }
    envoy.finish(id);
    assert_eq!((envoy.client(id).text(), envoy.client(id).end), (sent + FINISH, End::Clean));
    assert_eq!(envoy.timeline(id)["outcome"], "ok");
}

#[test]
fn a_token_costs_three_host_calls() {
    let mut envoy = start(HELD, DEADLINES);
    let id = envoy.streaming_call();
    let before = envoy.host_calls();
    (0..10).for_each(|_| envoy.emit(id, &token("b")));
    assert_eq!(envoy.host_calls() - before, 30, "the clock, the read and the resume");
}

#[test]
fn a_missed_first_token_is_a_504_with_the_option_and_an_error_event_without() {
    let missed = |settings| {
        let mut envoy = start(settings, DEADLINES);
        let id = envoy.ask(PROMPT);
        envoy.open_stream(id);
        envoy.emit(id, OPENING);
        envoy.wait(ms(5200));
        envoy.client(id).clone()
    };
    let held = missed(HELD);
    assert_eq!((held.status(), held.end), (Some(504), End::Clean));
    assert_eq!(held.header("x-tokenclock-reason"), Some("first_token_timeout"));

    let drop_in = missed(DROP_IN);
    assert_eq!((drop_in.status(), drop_in.end), (Some(200), End::Reset));
    assert_eq!(error_event(&drop_in.text()[OPENING.len()..]).unwrap(), "first_token_timeout");
}

#[test]
fn an_error_event_takes_the_place_of_an_unfinished_one_and_the_reset_comes_later() {
    for settings in [HELD, DROP_IN] {
        let mut envoy = start(settings, DEADLINES);
        let id = envoy.streaming_call();
        envoy.emit(id, &(token("b") + "data: {\"choi"));
        let whole = token("a") + &token("b");
        assert_eq!(envoy.client(id).text(), whole);

        envoy.wait(ms(3010));
        let text = envoy.client(id).text();
        assert_eq!(error_event(&text[whole.len()..]).unwrap(), "stall_timeout");
        envoy.emit(id, &token("late"));
        assert_eq!(envoy.client(id).end, End::Open);
        envoy.wait(ms(100));
        assert_eq!((envoy.client(id).text(), envoy.client(id).end), (text, End::Reset));
    }
}

#[test]
fn a_stream_that_ends_early_gets_an_error_event_and_a_clean_end() {
    let mut envoy = start(HELD, DEADLINES);
    let id = envoy.streaming_call();
    envoy.send(id, Side::Response, b"data: {\"choi", true);
    let client = envoy.client(id);
    assert_eq!(error_event(&client.text()[token("a").len()..]).unwrap(), "truncated");
    assert_eq!(client.end, End::Clean);
}

#[test]
fn headers_go_out_at_the_hold_deadline_without_half_an_event() {
    let mut envoy = start(HELD, r#"{"deadlines": {"hold": "1s"}}"#);
    let id = envoy.ask(PROMPT);
    envoy.open_stream(id);
    let first = token("a");
    let (start, rest) = first.split_at(20);
    envoy.emit(id, &format!("{OPENING}{start}"));
    envoy.wait(ms(1000));
    assert_eq!((envoy.client(id).status(), envoy.client(id).text()), (Some(200), OPENING.into()));
    envoy.emit(id, rest);
    assert_eq!(envoy.client(id).text(), format!("{OPENING}{first}"));
}

#[test]
fn under_a_small_limit_nothing_is_paused_and_a_stall_is_a_reset() {
    let config = r#"{"buffer_limit": "32KiB", "deadlines": {"stall": "3s"}}"#;
    let mut envoy = start(Settings { buffer_limit: 32 << 10, ..HELD }, config);
    let id = envoy.streaming_call();
    let large = token(&"x".repeat(40_000));
    envoy.emit(id, &large);
    envoy.wait(ms(3200));
    assert_eq!((envoy.client(id).text(), envoy.client(id).end), (token("a") + &large, End::Reset));
    assert_eq!(envoy.timeline(id)["limited"][0], "no_error_event");
}

#[test]
fn a_burst_may_go_on_with_reads_above_the_limit() {
    let mut envoy = start(HELD, DEADLINES);
    let id = envoy.streaming_call();
    let reads = [100_000, 2 << 20, 10, 2 << 20].map(|size| token(&"x".repeat(size)));
    reads.iter().for_each(|read| envoy.emit(id, read));
    envoy.finish(id);
    assert!(envoy.client(id).text() == token("a") + &reads.concat() + FINISH);
}

#[test]
fn envoys_own_503_becomes_the_dialects_error() {
    let mut envoy = start(HELD, DEADLINES);
    let id = envoy.ask(PROMPT);
    envoy.backend_resets(id);
    let body: Value = serde_json::from_slice(&envoy.client(id).body).unwrap();
    assert_eq!(body["error"]["code"], "upstream_error");
    assert_eq!(envoy.client(id).header("content-type"), Some("application/json"));
}

#[test]
fn the_timeline_says_who_ended_a_stream() {
    let mut envoy = start(HELD, DEADLINES);
    let (left, reset) = (envoy.streaming_call(), envoy.streaming_call());
    envoy.client_leaves(left);
    envoy.backend_resets(reset);
    assert_eq!(envoy.timeline(left)["outcome"], "client_gone");
    assert_eq!(envoy.timeline(reset)["outcome"], "upstream_error");
}
