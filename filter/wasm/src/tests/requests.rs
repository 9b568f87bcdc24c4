//! From a request's arrival to its backend.

use serde_json::{Value, json};

use super::rig::{Chat, DROP_IN, HELD, PROMPT, ms, prompt_of, start, token};
use crate::host::Side;
use crate::host::model::End;

const RENAMES: &str = r#"{"backends": {"a": {"model": "larger"}}}"#;
const ONE_SLOT: &str = r#"{"backends": {"a": {"max_concurrent": 1}}}"#;
const NO_QUEUE: &str =
    r#"{"backends": {"a": {"max_concurrent": 1}}, "admission": {"max_queued": 0}}"#;

fn renamed(prompt: &str) -> String {
    prompt.replace(r#""model":"m""#, r#""model":"larger""#)
}

#[test]
fn what_is_no_llm_call_flows_as_it_comes() {
    let mut envoy = start(HELD, RENAMES);
    let id = envoy.request(&[(":method", "POST"), (":path", "/upload")], false);
    envoy.upload(id, PROMPT, false);
    assert_eq!(envoy.backend(id).text(), PROMPT);
    envoy.open_stream(id);
    let calls = envoy.host_calls();
    envoy.emit(id, "data: unfinished");
    assert_eq!(envoy.client(id).text(), "data: unfinished");
    envoy.send(id, Side::Response, b"", true);
    assert_eq!((envoy.host_calls(), envoy.filter_state(id, "tokenclock")), (calls, None));
}

#[test]
fn a_client_cannot_choose_the_backend() {
    let mut envoy = start(HELD, "");
    let id = envoy.begin(&[("x-tokenclock-backend", "b")]);
    envoy.upload(id, PROMPT, true);
    assert_eq!(envoy.backend(id).text(), PROMPT);
    assert_eq!(envoy.backend(id).header("x-tokenclock-backend"), None);
}

#[test]
fn the_status_path_is_answered_without_a_backend() {
    let mut envoy = start(HELD, r#"{"status_path": "/status"}"#);
    let id = envoy.request(&[(":method", "GET"), (":path", "/status")], true);
    let status: Value = serde_json::from_slice(&envoy.client(id).body).unwrap();
    assert_eq!(status["queued"], 0);
    assert!(envoy.backend(id).headers.is_none());
}

#[test]
fn an_edited_body_gets_its_new_length() {
    let mut envoy = start(HELD, RENAMES);
    let prompt = prompt_of(100_000);
    let id = envoy.ask(&prompt);
    let backend = envoy.backend(id);
    assert_eq!((backend.text(), backend.end), (renamed(&prompt), End::Clean));
    assert_eq!(backend.header("content-length"), Some(&*backend.body.len().to_string()));
}

#[test]
fn without_the_option_the_headers_go_first_and_the_body_is_still_edited() {
    let mut envoy = start(DROP_IN, RENAMES);
    for _ in 0..2 {
        let id = envoy.ask(PROMPT);
        let backend = envoy.backend(id);
        assert_eq!((backend.text(), backend.end), (renamed(PROMPT), End::Clean));
        assert_eq!(backend.header("content-length"), None);
    }
}

#[test]
fn only_the_first_request_waits_to_find_the_option_off() {
    let mut envoy = start(DROP_IN, "");
    let first = envoy.begin(&[]);
    envoy.upload(first, PROMPT, true);
    assert!(envoy.backend(first).headers.is_none());
    envoy.wait(ms(1));
    assert_eq!(envoy.backend(first).text(), PROMPT);

    let second = envoy.begin(&[]);
    assert!(envoy.backend(second).headers.is_some());
}

#[test]
fn a_body_that_waits_for_100_continue_is_not_waited_for() {
    let mut envoy = start(HELD, RENAMES);
    envoy.ask(PROMPT);
    let length = PROMPT.len().to_string();
    let id = envoy.begin(&[("expect", "100-continue"), ("content-length", &length)]);
    envoy.wait(ms(260));
    assert!(envoy.backend(id).headers.is_some());
    envoy.upload(id, PROMPT, true);
    assert_eq!(envoy.backend(id).text(), renamed(PROMPT));
}

#[test]
fn a_body_above_the_buffer_limit_is_served_unedited() {
    for settings in [HELD, DROP_IN] {
        let mut envoy = start(settings, RENAMES);
        let prompt = prompt_of(2 << 20);
        let id = envoy.ask(&prompt);
        assert!(envoy.backend(id).text() == prompt);
        envoy.open_stream(id);
        envoy.emit(id, &token("a"));
        envoy.finish(id);
        let limited = &envoy.timeline(id)["limited"];
        assert!(limited.as_array().unwrap().contains(&json!("request_too_large")), "{limited}");
    }
}

#[test]
fn a_waiter_goes_on_with_its_trailers_when_a_slot_comes_free() {
    for settings in [HELD, DROP_IN] {
        let mut envoy = start(settings, ONE_SLOT);
        let first = envoy.streaming_call();
        let second = envoy.begin(&[]);
        envoy.upload(second, PROMPT, false);
        envoy.send_trailers(second, Side::Request);
        envoy.wait(ms(500));
        assert!(envoy.backend(second).headers.is_none());

        envoy.client_leaves(first);
        envoy.wait(ms(2));
        let backend = envoy.backend(second);
        assert_eq!((backend.text(), backend.end), (PROMPT.into(), End::Trailers));
    }
}

#[test]
fn a_refusal_waits_for_the_end_of_the_upload() {
    let mut envoy = start(HELD, NO_QUEUE);
    envoy.streaming_call();
    let id = envoy.begin(&[]);
    // In all, three times Envoy's buffer limit.
    for _ in 0..12 {
        envoy.upload(id, &"x".repeat(256 << 10), false);
        envoy.wait(ms(100));
        assert_eq!(envoy.client(id).status(), None);
    }
    envoy.upload(id, "", true);
    assert_eq!(envoy.client(id).header("x-tokenclock-reason"), Some("queue_full"));
    assert!(envoy.backend(id).headers.is_none());
}

#[test]
fn a_refusal_does_not_wait_for_an_upload_that_has_stopped() {
    let mut envoy = start(HELD, NO_QUEUE);
    envoy.streaming_call();
    let id = envoy.begin(&[]);
    envoy.upload(id, "{", false);
    envoy.wait(ms(500));
    assert_eq!(envoy.client(id).header("x-tokenclock-reason"), Some("queue_full"));
}

#[test]
fn a_waiting_refusal_replaces_envoys_own_413() {
    let mut envoy = start(HELD, NO_QUEUE);
    envoy.streaming_call();
    let id = envoy.begin(&[]);
    envoy.upload(id, "{", false);
    envoy.upload(id, &"x".repeat(2 << 20), false);
    assert_ne!(envoy.client(id).status(), Some(413));
    let body: Value = serde_json::from_slice(&envoy.client(id).body).unwrap();
    assert_eq!(body["error"]["code"], "queue_full");
}

#[test]
fn a_slot_that_comes_in_the_middle_of_an_upload_does_not_split_the_edit() {
    let mut envoy = start(HELD, r#"{"backends": {"a": {"max_concurrent": 1, "model": "larger"}}}"#);
    let first = envoy.streaming_call();
    let id = envoy.begin(&[("expect", "100-continue")]);
    // The client stops waiting for its 100 Continue, while the request waits for a slot.
    envoy.wait(ms(1000));
    let (start, rest) = PROMPT.split_at(30);
    envoy.upload(id, start, false);
    envoy.finish(first);
    envoy.wait(ms(10));
    envoy.upload(id, rest, true);
    assert_eq!(envoy.backend(id).text(), renamed(PROMPT));
}
