//! Bedrock's binary event stream.

use serde_json::{Value, json};
use tokenclock_core::wire::{Api, ErrorKind, Operation, StreamKind, StreamReader};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::describe;
use crate::frames::{
    CONTENT_TYPE, chunk, converse, decode, event, exception, frame, headers, invoke,
};
use crate::generate::damage;
use crate::invariants::{Summary, check_stream, summarise};
use crate::samples::{ANSWER, JSON};

fn reader() -> StreamReader {
    StreamReader::new(Api::Bedrock, true, Some(CONTENT_TYPE), None)
}

fn read(body: &[u8]) -> Summary {
    check_stream(Api::Bedrock, CONTENT_TYPE, body, 7);
    summarise(Api::Bedrock, CONTENT_TYPE, [body]).unwrap()
}

#[track_caller]
fn play(steps: &[(Vec<u8>, &str)]) {
    let mut reader = reader();
    for (frame, expected) in steps {
        assert_eq!(describe(&mut reader, frame), *expected, "{}", frame.escape_ascii());
    }
}

#[test]
fn both_kinds_of_stream_have_their_tokens_usage_and_end_at_every_cut() {
    for sample in [converse(), invoke()] {
        assert_eq!(Operation::recognise("POST", sample.path).unwrap().dialect, Api::Bedrock);
        let body = sample.body();
        let whole = read(&body);
        assert_eq!((whole.tokens, whole.text_bytes, whole.ended), (3, ANSWER.len(), true));
        let usage = whole.usage;
        assert_eq!((usage.input, usage.cached, usage.output), (Some(12), Some(8), Some(3)));
        assert!(!read(&sample.without_end()).ended);
        for cut in 0..body.len() {
            let pieces = <[_; 2]>::from(body.split_at(cut));
            assert_eq!(summarise(Api::Bedrock, CONTENT_TYPE, pieces).as_ref(), Some(&whole));
        }
        for wrong_label in ["", JSON] {
            assert_eq!(summarise(Api::Bedrock, wrong_label, [&*body]).as_ref(), Some(&whole));
        }
    }
}

#[test]
fn converse_events() {
    let delta = |delta: Value| event("contentBlockDelta", &json!({"delta": delta, "p": "abc"}));
    let start = |start: Value| event("contentBlockStart", &json!({"start": start}));
    let stop = || event("contentBlockStop", &json!({"contentBlockIndex": 0}));
    play(&[
        (event("messageStart", &json!({"role": "assistant"})), ""),
        (delta(json!({"reasoningContent": {"text": "hm"}})), "token quiet"),
        (delta(json!({"reasoningContent": {"signature": "AAAA"}})), "progress quiet"),
        (delta(json!({"text": "a"})), "text"),
        (delta(json!({"text": ""})), ""),
        (event("somethingNew", &json!({"step": 1, "p": "a"})), "progress"),
        (event("somethingNew", &json!({"step": 1, "p": "abc"})), ""),
        (start(json!({"toolUse": {"name": "f", "toolUseId": "1"}})), "token quiet"),
        (delta(json!({"toolUse": {"input": "{}"}})), "token quiet"),
        (stop(), "progress"),
        (start(json!({"toolUse": {"name": "search", "type": "server_tool_use"}})), "token quiet"),
        (stop(), "progress quiet"),
        (event("messageStop", &json!({"stopReason": "tool_use"})), "progress ended"),
        (event("metadata", &json!({"usage": {"outputTokens": 9}})), "progress ended"),
    ]);
}

#[test]
fn a_tool_call_of_claude_is_quiet_work() {
    let start = json!({"type": "content_block_start", "content_block": {"type": "tool_use"}});
    play(&[
        (chunk(start.to_string()), "token quiet"),
        (chunk(r#"{"type":"ping"}"#), "quiet"),
        (chunk(r#"{"type":"content_block_stop"}"#), "progress"),
    ]);
}

#[test]
fn each_makers_events_are_read_through_invoke() {
    let tokens = [
        json!({"contentBlockDelta": {"delta": {"text": "abc"}}}),
        json!({"outputText": "abc", "completionReason": null}),
        json!({"generation": "abc", "stop_reason": null}),
        json!({"completion": "abc"}),
        json!({"outputs": [{"text": "abc", "stop_reason": null}]}),
        json!({"event_type": "text-generation", "text": "abc", "is_finished": false}),
        json!({"choices": [{"delta": {"content": "abc"}}]}),
        json!({"choices": [{"message": {"content": "abc"}, "stop_reason": null}]}),
    ];
    let metrics = json!({"inputTokenCount": 12, "outputTokenCount": 3});
    let end = chunk(json!({"amazon-bedrock-invocationMetrics": metrics}).to_string());
    for token in tokens {
        let tokens = chunk(token.to_string()).repeat(4);
        assert!(!read(&tokens).ended, "{token}");
        let Summary { tokens, text_bytes, visible, ended, usage, .. } =
            read(&[&*tokens, &end].concat());
        assert_eq!((tokens, text_bytes, visible, ended), (4, 12, true, true), "{token}");
        assert_eq!((usage.input, usage.output), (Some(12), Some(3)), "{token}");
    }
}

#[test]
fn a_long_chunk_with_escaped_slashes_is_one_token() {
    let text = "???".repeat(2000);
    let (_, payload) = decode(&chunk(json!({"generation": text}).to_string())).remove(0);
    let escaped = format!("{payload:#}").replace('/', "\\/");
    assert!(escaped.contains("\\/"));
    let summary = read(&frame(&headers("event", "chunk"), escaped.as_bytes()));
    assert_eq!((summary.tokens, summary.text_bytes), (1, text.len()));
}

#[test]
fn headers_of_every_type_are_passed_over() {
    let mut all = Vec::new();
    for (kind, len) in [(0, 0), (1, 0), (2, 1), (3, 2), (4, 4), (5, 8), (6, 2), (8, 8), (9, 16)] {
        all.extend([1, b'x', kind]);
        all.extend(vec![0; len]);
    }
    all.extend(headers("exception", "throttlingException"));
    assert_eq!(read(&frame(&all, b"")).error, Some(ErrorKind::Throttled));
}

#[test]
fn exceptions_are_classified_and_end_the_stream() {
    let cases = [
        ("throttlingException", "Too many tokens, please wait", ErrorKind::Throttled),
        ("internalServerException", "", ErrorKind::Server),
        ("modelStreamErrorException", "invalid sequence", ErrorKind::Server),
        ("modelTimeoutException", "", ErrorKind::Server),
        ("serviceUnavailableException", "", ErrorKind::Server),
        ("validationException", "Malformed input", ErrorKind::Rejected),
        ("validationException", "Input is too long for requested model.", ErrorKind::ContextLength),
    ];
    for (name, message, kind) in cases {
        let Summary { tokens, error, ended, error_event, .. } = read(&exception(name, message));
        assert_eq!((tokens, error, ended, error_event), (0, Some(kind), true, None), "{name}");
    }
}

#[test]
fn our_error_frame_can_follow_any_part_of_a_stream() {
    for open in [converse().without_end(), invoke().without_end()] {
        for len in (0..open.len()).step_by(7).chain([open.len()]) {
            let summary = read(&open[..len]);
            let sent = [&open[..len - summary.unfinished], &summary.error_event.unwrap()].concat();
            let (name, payload) = decode(&sent).pop().unwrap();
            assert_eq!(name, "modelStreamErrorException");
            assert_eq!(payload["message"], "stall_timeout: no \"output\" for 3s");
        }
    }
}

#[test]
fn bytes_that_are_not_frames_are_timed_as_bytes() {
    let mut wrong_checksum = converse().body();
    wrong_checksum[9] ^= 1;
    for body in [wrong_checksum, (0..=255).collect(), vec![0; 64]] {
        let mut reader = reader();
        assert_eq!((reader.read(&body).tokens, reader.kind()), (1, StreamKind::Bytes));
    }
}

#[test]
fn a_damaged_stream_reads_the_same_at_any_split() {
    for seed in 0..300 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut body = if rng.bool() { converse() } else { invoke() }.body();
        damage(&mut body, rng);
        check_stream(Api::Bedrock, CONTENT_TYPE, &body, rng.usize(2..300));
    }
}
