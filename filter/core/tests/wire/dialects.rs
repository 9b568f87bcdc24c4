//! What each dialect's events mean.

use serde_json::{Value, json};
use tokenclock_core::wire::{Api, Operation, StreamReader, Usage};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::invariants::summarise;
use crate::play;
use crate::samples::{ANSWER, JSON, SAMPLES, Sample};

#[test]
fn each_sample_has_its_tokens_usage_and_end() {
    for sample @ Sample { dialect, content_type, .. } in SAMPLES {
        let read = |body: &str| summarise(dialect, content_type, [body.as_bytes()]).unwrap();
        assert_eq!(Operation::recognise("POST", sample.path).unwrap().dialect, dialect);
        let whole = read(sample.body);
        assert_eq!(
            (whole.tokens, whole.text_bytes, whole.ended),
            (3, ANSWER.len(), true),
            "{dialect}"
        );
        assert_eq!((whole.usage.input, whole.usage.output), (Some(12), Some(3)), "{dialect}");
        let has_cache = ![Api::Ollama, Api::Tgi].contains(&dialect);
        assert_eq!(whole.usage.cached, has_cache.then_some(8), "{dialect}");

        let (opening, cut) = (read(sample.opening()), read(sample.without_end()));
        assert_eq!((opening.tokens, opening.ended), (0, false), "{dialect}");
        assert_eq!((cut.tokens, cut.ended, cut.usage.output), (3, false, None), "{dialect}");
    }
}

#[test]
fn chat() {
    let delta =
        |delta: Value| json!({"choices": [{"index": 0, "delta": delta, "finish_reason": ""}]});
    let call = |function: Value| delta(json!({"tool_calls": [{"function": function}]}));
    play(
        Api::Chat,
        &[
            (json!({"choices": [], "prompt_filter_results": [{"content": "x"}]}), ""),
            (delta(json!({"role": "assistant", "content": "", "tool_calls": []})), ""),
            (delta(json!({"reasoning_details": [{"text": ""}]})), ""),
            (delta(json!({"reasoning_content": "hm"})), "token"),
            (delta(json!({"audio": {"data": "AAAA"}})), "token"),
            (delta(json!({"content": " "})), "text"),
            (call(json!({"name": "f", "arguments": ""})), "token quiet"),
            (call(json!({"arguments": ""})), "quiet"),
            (call(json!({"arguments": "{}"})), "token quiet"),
            (delta(json!({"content": "so"})), "text"),
            (json!({"choices": [], "usage": {"completion_tokens": 5}, "error": null}), "progress"),
            (json!({"choices": [], "usage": {"completion_tokens": 6}}), "progress"),
            (json!({"choices": [], "usage": {"completion_tokens": 6}}), ""),
            (json!({"choices": [{"finish_reason": "stop"}]}), "progress ended"),
        ],
    );
}

#[test]
fn chat_with_several_choices_ends_with_the_last() {
    let call = json!({"tool_calls": [{"function": {"name": "f"}}]});
    play(
        Api::Chat,
        &[
            (json!({"choices": [{"index": 0, "delta": call}]}), "token quiet"),
            (json!({"choices": [{"index": 1, "delta": {"content": "b"}}]}), "text quiet"),
            (json!({"choices": [{"finish_reason": "stop", "index": 1}]}), "progress quiet"),
            (json!({"choices": [{"index": 0, "finish_reason": "tool_calls"}]}), "progress ended"),
        ],
    );
}

#[test]
fn responses() {
    let item = |step, kind| json!({"type": format!("response.output_item.{step}"), "item": {"type": kind}});
    let delta = |kind, text| json!({"delta": text, "type": format!("response.{kind}.delta")});
    play(
        Api::Responses,
        &[
            (json!({"type": "response.in_progress", "response": {"error": null}}), ""),
            (item("added", "reasoning"), "progress quiet"),
            (delta("reasoning_summary_text", "hm"), "token quiet"),
            (delta("reasoning_text", "hm"), "token"),
            (item("added", "web_search_call"), "token quiet"),
            (json!({"type": "response.web_search_call.searching"}), "progress quiet"),
            (item("done", "web_search_call"), "progress quiet"),
            (item("added", "message"), "progress"),
            (delta("output_text", ""), ""),
            (delta("output_text", "a"), "text"),
            (json!({"type": "response.incomplete"}), "progress ended"),
        ],
    );
}

#[test]
fn anthropic() {
    let start = |kind| json!({"type": "content_block_start", "content_block": {"type": kind}});
    let delta = |key: &str, text| json!({"type": "content_block_delta", "delta": {key: text}});
    let stop = || json!({"type": "content_block_stop"});
    play(
        Api::Anthropic,
        &[
            (json!({"type": "message_start", "message": {"stop_reason": null}}), ""),
            (start("thinking"), "progress quiet"),
            (delta("thinking", "hm"), "token quiet"),
            (json!({"type": "ping"}), "quiet"),
            (delta("signature", "AAAA"), "progress quiet"),
            (start("redacted_thinking"), "token quiet"),
            (start("server_tool_use"), "token quiet"),
            (stop(), "progress quiet"),
            (start("text"), "progress"),
            (delta("text", "a"), "text"),
            (start("tool_use"), "token quiet"),
            (delta("partial_json", ""), "quiet"),
            (delta("partial_json", "{}"), "token quiet"),
            (stop(), "progress"),
            (json!({"type": "message_stop"}), "progress ended"),
        ],
    );
}

#[test]
fn gemini() {
    let part = |part: Value| json!({"candidates": [{"content": {"parts": [part]}}]});
    play(
        Api::Gemini,
        &[
            (json!({"usageMetadata": {"promptTokenCount": 3}}), ""),
            (part(json!({"text": "hm", "thought": true})), "token quiet"),
            (part(json!({"text": "a"})), "text"),
            (part(json!({"text": "", "thoughtSignature": "AAAA"})), "progress"),
            (part(json!({"functionCall": {"name": "f"}})), "token quiet"),
            (json!({"candidates": [{"finishReason": "STOP"}]}), "progress ended"),
        ],
    );
}

#[test]
fn ollama_and_tgi() {
    let message = |message: Value| json!({"message": message, "done": false});
    play(
        Api::Ollama,
        &[
            (message(json!({"role": "assistant", "content": ""})), ""),
            (message(json!({"thinking": "hm"})), "token"),
            (message(json!({"tool_calls": [{"function": {"name": "f"}}]})), "token quiet"),
            (json!({"response": "", "done": true}), "progress ended"),
        ],
    );
    let token = |special, all: Value| json!({"token": {"text": "a", "special": special}, "generated_text": all});
    play(
        Api::Tgi,
        &[(token(true, Value::Null), "progress"), (token(false, json!("a")), "text ended")],
    );
}

#[test]
fn cohere() {
    let message = |kind, message: Value| json!({"type": kind, "delta": {"message": message}});
    let content = |kind, content: Value| message(kind, json!({"content": content}));
    let call = |kind, function: Value| message(kind, json!({"tool_calls": {"function": function}}));
    play(
        Api::Cohere,
        &[
            (message("message-start", json!({"role": "assistant", "tool_plan": ""})), ""),
            (
                content("content-start", json!({"type": "thinking", "thinking": ""})),
                "progress quiet",
            ),
            (content("content-delta", json!({"thinking": "hm"})), "token quiet"),
            (content("content-start", json!({"type": "text", "text": ""})), "progress"),
            (content("content-delta", json!({"text": ""})), ""),
            (content("content-delta", json!({"text": "a"})), "text"),
            (message("citation-start", json!({"citations": {"start": 1}})), "progress"),
            (message("tool-plan-delta", json!({"tool_plan": "so"})), "token quiet"),
            (call("tool-call-start", json!({"name": "f", "arguments": ""})), "token quiet"),
            (call("tool-call-delta", json!({"arguments": "{}"})), "token quiet"),
            (json!({"type": "tool-call-end"}), "progress"),
            (
                json!({"type": "message-end", "delta": {"finish_reason": "TOOL_CALL"}}),
                "progress ended",
            ),
        ],
    );
}

#[test]
fn interactions() {
    let start = |kind| json!({"event_type": "step.start", "step": {"type": kind}});
    let delta = |delta: Value| json!({"delta": delta, "event_type": "step.delta"});
    let stop = || json!({"event_type": "step.stop"});
    let status = || json!({"event_type": "interaction.status_update", "status": "in_progress"});
    play(
        Api::Interactions,
        &[
            (json!({"event_type": "interaction.created"}), ""),
            (status(), ""),
            (status(), ""),
            (start("thought"), "progress quiet"),
            (delta(json!({"type": "thought_summary", "content": {"text": "hm"}})), "token quiet"),
            (start("google_search_call"), "token quiet"),
            (stop(), "progress quiet"),
            (start("model_output"), "progress"),
            (delta(json!({"type": "text", "text": "a"})), "text"),
            (start("function_call"), "token quiet"),
            (delta(json!({"type": "arguments_delta", "arguments": "{}"})), "token quiet"),
            (stop(), "progress"),
            (json!({"event_type": "interaction.completed"}), "progress ended"),
        ],
    );
}

#[test]
fn a_whole_response_gives_usage_and_tool_calls_but_no_tokens() {
    let call = json!([{"function": {"name": "f", "arguments": "{}"}}]);
    let (usage, part) =
        (json!({"input_tokens": 12, "output_tokens": 3}), json!({"functionCall": {"name": "f"}}));
    let bodies = [
        (
            Api::Chat,
            json!({"choices": [{"message": {"tool_calls": call}}], "usage": {"prompt_tokens": 12, "completion_tokens": 3}}),
        ),
        (
            Api::Responses,
            json!({"output": [{"type": "function_call"}], "error": null, "usage": usage}),
        ),
        (
            Api::Anthropic,
            json!({"type": "message", "content": [{"type": "tool_use"}], "usage": usage}),
        ),
        (
            Api::Gemini,
            json!({"candidates": [{"content": {"parts": [part]}}], "usageMetadata": {"promptTokenCount": 12, "candidatesTokenCount": 3}}),
        ),
        (
            Api::Ollama,
            json!({"message": {"tool_calls": call}, "done": true, "prompt_eval_count": 12, "eval_count": 3}),
        ),
        (
            Api::Bedrock,
            json!({"output": {"message": {"content": [{"toolUse": {"name": "f"}}]}}, "usage": {"inputTokens": 12, "outputTokens": 3}}),
        ),
        (Api::Bedrock, json!({"content": [{"type": "tool_use"}], "usage": usage})),
        (Api::Cohere, json!({"message": {"tool_calls": call}, "usage": {"tokens": usage}})),
        (
            Api::Interactions,
            json!({"steps": [{"type": "function_call"}], "usage": {"total_input_tokens": 12, "total_output_tokens": 3}}),
        ),
    ];
    for (dialect, body) in bodies {
        let mut reader = StreamReader::new(dialect, false, Some(JSON), None);
        let tokens: u32 =
            format!("{body:#}").as_bytes().chunks(5).map(|piece| reader.read(piece).tokens).sum();
        assert_eq!(tokens + reader.finish().tokens, 0);
        assert_eq!(
            reader.usage(),
            Usage { input: Some(12), output: Some(3), ..Usage::default() },
            "{dialect}"
        );
        assert_eq!(
            (reader.tool_calls(), reader.ended(), reader.error()),
            (1, true, None),
            "{dialect}"
        );
    }
}
