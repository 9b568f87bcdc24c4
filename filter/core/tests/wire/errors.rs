//! Backends' errors, and ours.

use serde_json::{Value, json};
use tokenclock_core::wire::ErrorKind::{ContextLength, Loading, Rejected, Server, Throttled};
use tokenclock_core::wire::{Dialect, classify_error};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::invariants::{STALL, check_stream, summarise};
use crate::oracle::sse_data;
use crate::samples::{JSON, SAMPLES, Sample};
use crate::{event, sse_reader};

#[test]
fn http_errors_are_classified() {
    let cases = [
        (503, "Model is currently loading", Loading),
        (429, "ModelNotReadyException", Loading),
        (500, "llama runner process has terminated: error loading model", Server),
        (400, "unexpected value: 'loading model'", Rejected),
        (429, "Request too large for the context window of your tier", Throttled),
        (400, "prompt is too long: 210000 tokens > 200000 maximum", ContextLength),
        (400, r#"{"code":"context_length_exceeded"}"#, ContextLength),
        (
            400,
            "The input token count (9) exceeds the maximum number of tokens allowed",
            ContextLength,
        ),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 4096", ContextLength),
        (400, "content_policy_violation", Rejected),
        (401, "", Rejected),
        (408, "", Server),
        (529, "Overloaded", Server),
    ];
    for (status, body, kind) in cases {
        assert_eq!(classify_error(status, body.as_bytes()), kind, "{status} {body}");
    }
}

#[test]
fn errors_inside_a_stream_are_classified_and_end_it() {
    let failed = |code| json!({"type": "response.failed", "response": {"error": {"code": code}}});
    let cases = [
        (Dialect::Chat, json!({"error": {"message": "busy", "code": 503}}), Server),
        (Dialect::Chat, json!({"error": {"message": "busy", "code": "429"}}), Throttled),
        (
            Dialect::Chat,
            json!({"error": {"type": "invalid_request_error", "code": "rate_limit_exceeded"}}),
            Throttled,
        ),
        (Dialect::Chat, json!({"error": {"message": "invalid memory access"}}), Server),
        (
            Dialect::Chat,
            json!({"object": "error", "message": "maximum context length is 8", "code": 400}),
            ContextLength,
        ),
        (Dialect::Responses, json!({"type": "error", "code": "rate_limit_exceeded"}), Throttled),
        (Dialect::Responses, failed("server_error"), Server),
        (Dialect::Responses, failed("context_length_exceeded"), ContextLength),
        (
            Dialect::Anthropic,
            json!({"type": "error", "error": {"type": "overloaded_error"}}),
            Server,
        ),
        (
            Dialect::Anthropic,
            json!({"type": "error", "error": {"type": "invalid_request_error"}}),
            Rejected,
        ),
        (Dialect::Gemini, json!({"error": {"status": "RESOURCE_EXHAUSTED"}}), Throttled),
        (Dialect::Gemini, json!({"promptFeedback": {"blockReason": "SAFETY"}}), Rejected),
        (Dialect::Ollama, json!({"error": "llm server loading model"}), Loading),
        (Dialect::Tgi, json!({"error": "bad input", "error_type": "validation"}), Rejected),
    ];
    for (dialect, data, kind) in cases {
        let mut reader = sse_reader(dialect);
        assert_eq!(reader.read(&event(&data)).tokens, 0);
        assert_eq!((reader.error(), reader.ended()), (Some(kind), true), "{data}");
        assert_eq!(reader.error_event(&STALL), None);
    }
}

#[test]
fn an_event_named_error_is_one_whatever_its_data() {
    for body in ["event: error\ndata: upstream broke\n\n", "error: {\"message\":\"oops\"}\n\n"] {
        let mut reader = sse_reader(Dialect::Chat);
        reader.read(body.as_bytes());
        assert_eq!(reader.error(), Some(Server), "{body}");
    }
}

#[test]
fn our_error_bodies_have_the_reason_where_each_client_looks() {
    for dialect in Dialect::ALL {
        let body: Value = serde_json::from_slice(&dialect.error_body(&STALL)).unwrap();
        let (reason, message) = match dialect {
            Dialect::Gemini => ("/error/details/0/reason", "/error/message"),
            Dialect::Ollama | Dialect::Tgi => ("/code", "/error"),
            _ => ("/error/code", "/error/message"),
        };
        assert_eq!(body.pointer(reason).unwrap(), "stall_timeout", "{dialect}");
        assert_eq!(body.pointer(message).unwrap(), "stall_timeout: no \"output\" for 3s");
    }
}

#[test]
fn our_error_event_can_follow_any_part_of_a_stream() {
    for sample @ Sample { dialect, content_type, .. } in SAMPLES {
        let open = sample.without_end().as_bytes();
        for len in (0..open.len()).step_by(11).chain([open.len()]) {
            check_stream(dialect, content_type, &open[..len], 64);
            let summary = summarise(dialect, content_type, [&open[..len]]).unwrap();
            let sent = [&open[..len - summary.unfinished], &summary.error_event.unwrap()].concat();
            let events: Vec<Value> = match content_type {
                JSON => serde_json::from_slice(&sent).unwrap(),
                _ if dialect == Dialect::Ollama => serde_json::Deserializer::from_slice(&sent)
                    .into_iter()
                    .map(Result::unwrap)
                    .collect(),
                _ => {
                    sse_data(&sent).iter().map(|data| serde_json::from_str(data).unwrap()).collect()
                }
            };
            let last = events.last().unwrap();
            assert!(last["error"].to_string().contains("stall_timeout"), "{dialect}: {last}");
            if dialect == Dialect::Responses {
                assert_eq!(last["sequence_number"], events.len() - 1);
            }
        }
        let whole = summarise(dialect, content_type, [sample.body.as_bytes()]).unwrap();
        assert!(whole.error_event.is_none() || dialect == Dialect::Gemini, "{dialect}");
    }
}
