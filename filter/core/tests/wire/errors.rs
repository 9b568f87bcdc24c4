//! Backends' errors, and ours.

use serde_json::{Value, json};
use tokenclock_core::wire::ErrorKind::{ContextLength, Loading, Rejected, Server, Throttled};
use tokenclock_core::wire::{Api, StreamReader, classify_error};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::invariants::{STALL, check_stream, summarise};
use crate::oracle::sse_data;
use crate::samples::{JSON, NDJSON, SAMPLES, SSE, Sample};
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
        (400, "The prompt length (9) should not exceed max_num_tokens (8)", ContextLength),
        (400, "Prompt of 9 tokens exceeds the max_model_len of 8", ContextLength),
        (400, "Request prompt exceeds the KV memory budget: input_len=9.", ContextLength),
        (400, "Input length (9 tokens) exceeds the maximum allowed length (8)", ContextLength),
        (400, "Input is too long for requested model.", ContextLength),
        (400, "too many tokens: total number of tokens in the prompt is 9", ContextLength),
        (400, "litellm.ContextWindowExceededError", ContextLength),
        (429, "Too many tokens, please wait before trying again.", Throttled),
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
        (Api::Chat, json!({"error": {"message": "busy", "code": 503}}), Server),
        (Api::Chat, json!({"error": {"message": "busy", "code": "429"}}), Throttled),
        (
            Api::Chat,
            json!({"error": {"type": "invalid_request_error", "code": "rate_limit_exceeded"}}),
            Throttled,
        ),
        (Api::Chat, json!({"error": {"message": "invalid memory access"}}), Server),
        (
            Api::Chat,
            json!({"object": "error", "message": "maximum context length is 8", "code": 400}),
            ContextLength,
        ),
        (Api::Responses, json!({"type": "error", "code": "rate_limit_exceeded"}), Throttled),
        (Api::Responses, failed("server_error"), Server),
        (Api::Responses, failed("context_length_exceeded"), ContextLength),
        (Api::Anthropic, json!({"type": "error", "error": {"type": "overloaded_error"}}), Server),
        (
            Api::Anthropic,
            json!({"type": "error", "error": {"type": "invalid_request_error"}}),
            Rejected,
        ),
        (Api::Gemini, json!({"error": {"status": "RESOURCE_EXHAUSTED"}}), Throttled),
        (Api::Gemini, json!({"promptFeedback": {"blockReason": "SAFETY"}}), Rejected),
        (Api::Ollama, json!({"error": "llm server loading model"}), Loading),
        (Api::Tgi, json!({"error": "bad input", "error_type": "validation"}), Rejected),
        (
            Api::Interactions,
            json!({"event_type": "error", "error": {"code": "too_many_requests"}}),
            Throttled,
        ),
    ];
    for (dialect, data, kind) in cases {
        let mut reader = sse_reader(dialect);
        assert_eq!(reader.read(&event(&data)).tokens, 0);
        assert_eq!((reader.error(), reader.ended()), (Some(kind), true), "{data}");
        assert_eq!(reader.error_event(&STALL), None);
    }
}

/// The event that ends an answer for `reason`, in each dialect that has such a field.
fn endings(reason: &str) -> [(Api, Value); 9] {
    let incomplete = json!({"incomplete_details": {"reason": reason}});
    [
        (Api::Chat, json!({"choices": [{"delta": {}, "finish_reason": reason}]})),
        (
            Api::Chat,
            json!({"choices": [{"finish_reason": "stop", "native_finish_reason": reason}]}),
        ),
        (Api::Completions, json!({"choices": [{"text": "", "finish_reason": reason}]})),
        (Api::Responses, json!({"type": "response.incomplete", "response": incomplete})),
        (Api::Anthropic, json!({"type": "message_delta", "delta": {"stop_reason": reason}})),
        (Api::Gemini, json!({"candidates": [{"finishReason": reason}]})),
        (Api::Ollama, json!({"done": true, "done_reason": reason})),
        (Api::Cohere, json!({"type": "message-end", "delta": {"finish_reason": reason}})),
        (Api::Bedrock, json!({"stopReason": reason})),
    ]
}

#[test]
fn a_finish_reason_is_an_error_only_if_it_names_a_fault() {
    let faults = "network_error error ERROR abort TIMEOUT insufficient_system_resource \
                  MALFORMED_FUNCTION_CALL";
    let others = "stop length tool_calls content_filter refusal pause_turn SAFETY MAX_TOKENS load \
                  model_context_window_exceeded guardrail_intervened a_new_word";
    for (reasons, error) in [(faults, Some(Server)), (others, None)] {
        for (dialect, data) in reasons.split_whitespace().flat_map(endings) {
            let mut reader = sse_reader(dialect);
            reader.read(&event(&data));
            assert_eq!((reader.error(), reader.ended()), (error, true), "{data}");
        }
    }
}

#[test]
fn an_error_in_a_whole_response_is_known_when_its_json_closes() {
    let readable = Api::ALL.iter().filter(|dialect| **dialect != Api::Opaque);
    for (dialect, asked_for_stream) in readable.flat_map(|it| [(*it, false), (*it, true)]) {
        let mut reader = StreamReader::new(dialect, asked_for_stream, Some(JSON), None);
        reader.read(b"\n \n{\"error\":{\"code\":429}");
        assert_eq!(reader.error(), None);
        reader.read(b"}\n");
        assert_eq!(reader.error(), Some(Throttled), "{dialect}");
    }
}

#[test]
fn an_event_named_error_is_one_whatever_its_data() {
    for body in ["event: error\ndata: upstream broke\n\n", "error: {\"message\":\"oops\"}\n\n"] {
        let mut reader = sse_reader(Api::Chat);
        reader.read(body.as_bytes());
        assert_eq!(reader.error(), Some(Server), "{body}");
    }
}

#[test]
fn our_error_bodies_have_the_reason_where_each_client_looks() {
    for dialect in Api::ALL {
        let body: Value = serde_json::from_slice(&dialect.error_body(&STALL)).unwrap();
        let (reason, message) = match dialect {
            Api::Gemini => ("/error/details/0/reason", "/error/message"),
            Api::Ollama | Api::Tgi => ("/code", "/error"),
            Api::Bedrock => ("/reason", "/message"),
            Api::Cohere => ("/code", "/message"),
            _ => ("/error/code", "/error/message"),
        };
        assert_eq!(body.pointer(reason).unwrap(), "stall_timeout", "{dialect}");
        assert_eq!(body.pointer(message).unwrap(), "stall_timeout: no \"output\" for 3s");
    }
}

#[test]
fn our_error_event_is_one_in_a_framing_that_the_dialect_does_not_use() {
    for dialect in Api::ALL {
        check_stream(*dialect, SSE, b": hello\n\n", 2);
        check_stream(*dialect, NDJSON, b"{}\n", 2);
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
                _ if dialect == Api::Ollama => serde_json::Deserializer::from_slice(&sent)
                    .into_iter()
                    .map(Result::unwrap)
                    .collect(),
                _ => {
                    sse_data(&sent).iter().map(|data| serde_json::from_str(data).unwrap()).collect()
                }
            };
            let last = events.last().unwrap();
            let error =
                if dialect == Api::Cohere { &last["delta"]["error"] } else { &last["error"] };
            assert!(error.to_string().contains("stall_timeout"), "{dialect}: {last}");
            if dialect == Api::Responses {
                assert_eq!(last["sequence_number"], events.len() - 1);
            }
        }
        let whole = summarise(dialect, content_type, [sample.body.as_bytes()]).unwrap();
        assert!(whole.error_event.is_none() || dialect == Api::Gemini, "{dialect}");
    }
}
