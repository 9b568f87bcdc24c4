//! What is read from a request body, and how it is changed.

use serde_json::{Value, json};
use tokenclock_core::wire::Api::{
    Anthropic, Bedrock, Chat, Cohere, Completions, Gemini, Interactions, Ollama, Opaque, Responses,
    Tgi,
};
use tokenclock_core::wire::{Api, Operation, RequestScanner, apply_edits};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::invariants::{check_request, scan};

fn edit(dialect: Api, body: &str, model: Option<&str>, max: Option<u64>) -> String {
    check_request(dialect, body.as_bytes(), 1);
    let edits = scan(dialect, [body.as_bytes()]).edits(model, max);
    String::from_utf8(apply_edits(body.as_bytes(), &edits)).unwrap()
}

#[test]
fn only_top_level_keys_count_however_they_are_spelt() {
    let body = r#"{"messages":[{"model":"x","content":"\"stream\":false"}],"model":"first",
        "mod\u0065l":"org\/last","stream" : true,"metadata":{"stream":false}}"#;
    let facts = scan(Chat, body.as_bytes().chunks(1));
    assert_eq!((facts.model.as_deref(), facts.streams), (Some("org/last"), true));
}

#[test]
fn the_path_outranks_the_body() {
    let endpoint = Operation::recognise("POST", "/v1/models/real:generateContent").unwrap();
    let mut scanner = RequestScanner::new(&endpoint);
    scanner.push(br#"{"model":"other","stream":true}"#);
    let facts = scanner.finish();
    assert_eq!((facts.model.as_deref(), facts.streams), (Some("real"), false));
}

#[test]
fn ollama_streams_unless_told_not_to() {
    let streams = |dialect, body: &str| scan(dialect, [body.as_bytes()]).streams;
    assert!(
        streams(Ollama, "{}") && !streams(Ollama, r#"{"stream":false}"#) && !streams(Chat, "{}")
    );
}

#[test]
fn the_cap_is_lowered_or_added_in_the_dialects_own_field() {
    let cases = [
        (Chat, "{}", r#"{"max_completion_tokens":64}"#),
        (Chat, r#"{"max_tokens": 9 }"#, r#"{"max_tokens": 9 }"#),
        (Chat, r#"{"max_tokens": 1e3 }"#, r#"{"max_tokens": 64 }"#),
        (
            Chat,
            r#"{"n_predict":-1,"max_tokens":null,"max_completion_tokens":9}"#,
            r#"{"n_predict":64,"max_tokens":null,"max_completion_tokens":9}"#,
        ),
        (Chat, r#"{"max_tokens":null}"#, r#"{"max_completion_tokens":64,"max_tokens":null}"#),
        (
            Chat,
            r#"{"max_completion_tokens":null,"max_tokens":99}"#,
            r#"{"max_completion_tokens":null,"max_tokens":64}"#,
        ),
        (Chat, r#"{"max_tokens":"99","min_tokens":70}"#, r#"{"max_tokens":64,"min_tokens":64}"#),
        (Completions, r#"{"max_tokens":99}"#, r#"{"max_tokens":64}"#),
        (Cohere, "{}", r#"{"max_tokens":64}"#),
        (Interactions, "{}", r#"{"generation_config":{"max_output_tokens":64}}"#),
        (Interactions, r#"{"agent":"a"}"#, r#"{"agent":"a"}"#),
        (
            Bedrock,
            r#"{"inferenceConfig":{"maxTokens":99}}"#,
            r#"{"inferenceConfig":{"maxTokens":64}}"#,
        ),
        (Bedrock, r#"{"max_gen_len":99}"#, r#"{"max_gen_len":64}"#),
        (Bedrock, "{}", "{}"),
        (Responses, "\u{feff}{ }\n", "\u{feff}{\"max_output_tokens\":64 }\n"),
        (Gemini, "{}", r#"{"generationConfig":{"maxOutputTokens":64}}"#),
        (
            Gemini,
            r#"{"generation_config":{"topK":1}}"#,
            r#"{"generation_config":{"maxOutputTokens":64,"topK":1}}"#,
        ),
        (
            Gemini,
            r#"{"generation_config":{"max_output_tokens":99}}"#,
            r#"{"generation_config":{"max_output_tokens":64}}"#,
        ),
        (Ollama, r#"{"options":null}"#, r#"{"options":{"num_predict":64}}"#),
        (Ollama, r#"{"options":{"num_predict":0}}"#, r#"{"options":{"num_predict":64}}"#),
        (Tgi, r#"{"parameters":{}}"#, r#"{"parameters":{"max_new_tokens":64}}"#),
        (Opaque, "{}", "{}"),
    ];
    for (dialect, before, after) in cases {
        assert_eq!(edit(dialect, before, None, Some(64)), after, "{dialect}");
    }
}

#[test]
fn a_thinking_budget_stays_below_the_lowered_cap() {
    let body =
        |budget, max| format!(r#"{{"thinking":{{"budget_tokens":{budget}}},"max_tokens":{max}}}"#);
    assert_eq!(edit(Anthropic, &body(8000, 16000), None, Some(4096)), body(2048, 4096));
    assert_eq!(edit(Anthropic, &body(3000, 16000), None, Some(4096)), body(3000, 4096));
    // The smallest budget is 1,024, so no valid request has a cap below 1,025.
    for limit in [1, 1024, 1025] {
        assert_eq!(edit(Anthropic, &body(8000, 16000), None, Some(limit)), body(1024, 1025));
    }
    let converse = |budget, max| {
        let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": budget}});
        json!({"additionalModelRequestFields": thinking, "inferenceConfig": {"maxTokens": max}})
            .to_string()
    };
    assert_eq!(edit(Bedrock, &converse(8000, 16000), None, Some(1024)), converse(1024, 1025));
    assert_eq!(edit(Chat, &body(8000, 16000), None, Some(1024)), body(1024, 1025));
}

#[test]
fn a_limit_lifts_no_default_and_is_never_below_what_the_api_takes() {
    let cases = [
        (Completions, 4096, "{}"),
        (Completions, 8, r#"{"max_tokens":8}"#),
        (Tgi, 4096, "{}"),
        (Responses, 8, r#"{"max_output_tokens":16}"#),
    ];
    for (dialect, limit, after) in cases {
        assert_eq!(edit(dialect, "{}", None, Some(limit)), after, "{dialect}");
    }
}

#[test]
fn adding_a_cap_is_told_from_lowering_one() {
    let cases = [
        (Chat, "{}", true),
        (Chat, r#"{"max_tokens":null}"#, true),
        (Ollama, r#"{"options":{"num_predict":-1}}"#, true),
        (Chat, r#"{"max_tokens":9999}"#, false),
        (Chat, r#"{"max_tokens":9}"#, false),
        (Chat, "not JSON", false),
        (Completions, "{}", false),
        (Bedrock, "{}", false),
    ];
    for (dialect, body, adds) in cases {
        assert_eq!(scan(dialect, [body.as_bytes()]).adds_cap(4096), adds, "{dialect} {body}");
    }
}

#[test]
fn on_a_path_that_other_services_use_too_the_body_decides() {
    let cases = [
        ("/api/surveys/42/responses", r#"{"answers":[1,2],"input":"web"}"#, Some(false)),
        ("/api/surveys/42/responses", "{}", Some(false)),
        ("/api/generate", r#"{"model":"invoice","customer":7}"#, Some(false)),
        ("/api/generate", "name=report", Some(false)),
        ("/api/chat", r#"{"room":1,"messages":[{"content":"hi"}]}"#, Some(false)),
        ("/v1/messages", r#"{"to":"+15550100","text":"hi"}"#, Some(false)),
        ("/crm/interactions", r#"{"agent":"Ada","note":"called"}"#, Some(false)),
        ("/model/churn/invoke", r#"{"features":[1,2]}"#, Some(false)),
        ("/api/generate", "", None),
        ("/api/chat", r#"{"messages":[{"content":"a long"#, None),
        ("/api/chat", r#"{"model":"m","messages":[{"content":"a long"#, Some(true)),
        ("/api/generate", r#"{"model":"m"}"#, Some(true)),
        ("/api/generate", r#"{"model":"m","keep_alive":0}"#, Some(true)),
        ("/responses", r#"{"model":"m","previous_response_id":"r","store":true}"#, Some(true)),
        ("/completions", r#"{"prompt":"a","n_predict":9}"#, Some(true)),
        ("/model/m/converse", r#"{"messages":[]}"#, Some(true)),
        ("/v1/responses", "", Some(true)),
        ("/team/chat/completions", "not JSON", Some(true)),
    ];
    for (path, body, is_llm_call) in cases {
        let mut scanner = RequestScanner::new(Operation::recognise("POST", path).unwrap());
        body.as_bytes().chunks(3).for_each(|piece| scanner.push(piece));
        let facts = scanner.finish();
        assert_eq!(facts.is_llm_call(), is_llm_call, "{path} {body}");
        if is_llm_call != Some(true) {
            assert_eq!(facts.edits(Some("other"), Some(8)), [], "{path} {body}");
        }
    }
}

#[test]
fn tools_are_seen_in_each_dialect() {
    let cases = [
        (Chat, json!({"tools": [{"type": "function"}]}), true),
        (Chat, json!({"functions": [{"name": "f"}]}), true),
        (Chat, json!({"web_search_options": {}}), true),
        (Anthropic, json!({"mcp_servers": [{"name": "s"}]}), true),
        (Gemini, json!({"tools": [{"googleSearch": {}}]}), true),
        (Bedrock, json!({"toolConfig": {"tools": [{"toolSpec": {}}]}}), true),
        (Interactions, json!({"agent": "research"}), true),
        (Chat, json!({"tools": []}), false),
        (Ollama, json!({"tools": null}), false),
        (Chat, json!({"messages": [{"tools": [{"type": "function"}]}]}), false),
    ];
    for (dialect, body, offers) in cases {
        assert_eq!(scan(dialect, [body.to_string().as_bytes()]).offers_tools(), offers, "{body}");
    }
}

#[test]
fn reasoning_that_may_stay_hidden_is_seen_in_each_dialect() {
    let thinking =
        |budget| json!({"generationConfig": {"thinkingConfig": {"thinkingBudget": budget}}});
    let cases = [
        (Chat, json!({"reasoning_effort": "high"}), true),
        (Chat, json!({"model": "openai/gpt-5-mini"}), true),
        (Responses, json!({"reasoning": {"effort": "low"}}), true),
        (Anthropic, json!({"thinking": {"type": "adaptive"}}), true),
        (Gemini, thinking(-1), true),
        (Bedrock, json!({"additionalModelRequestFields": {"thinking": {"type": "enabled"}}}), true),
        (Interactions, json!({"generation_config": {"thinking_level": "high"}}), true),
        (Chat, json!({"model": "llama", "reasoning_effort": null}), false),
        (Chat, json!({"model": "gpt-5.1", "reasoning_effort": "none"}), false),
        (Anthropic, json!({"thinking": {"type": "disabled"}}), false),
        (Gemini, thinking(0), false),
    ];
    for (dialect, body, may) in cases {
        assert_eq!(scan(dialect, [body.to_string().as_bytes()]).may_reason_unseen(), may, "{body}");
    }
}

#[test]
fn the_model_is_replaced_or_added_where_the_body_names_it() {
    let model = Some("b");
    assert_eq!(edit(Chat, r#"{"model": "a"}"#, model, None), r#"{"model": "b"}"#);
    assert_eq!(edit(Anthropic, "{}", model, Some(8)), r#"{"model":"b","max_tokens":8}"#);
    assert_eq!(edit(Gemini, "{}", model, None), "{}");
    assert_eq!(scan(Chat, [&br#"{"model":"b"}"#[..]]).edits(model, None), []);
}

#[test]
fn a_body_that_is_not_a_json_object_is_left_alone() {
    for body in ["", "hello", "[{}]", r#"{"model":"a""#, r#"{"model":"a"}x"#, r#"{"model":"a",}"#] {
        assert_eq!(edit(Chat, body, Some("b"), Some(8)), body);
    }
}

#[test]
fn attachments_are_not_counted_as_text() {
    let (text, data) = ("word ".repeat(800), "QUJD".repeat(50_000));
    let url = format!("data:image/png;base64,{data}");
    let message = |part: Value| json!({"messages": [{"content": [{"text": text}, part]}]});
    let bodies = [
        (Chat, message(json!({"image_url": {"url": url}}))),
        (Chat, message(json!({"input_audio": {"data": data}}))),
        (Chat, message(json!({"file": {"file_data": url}}))),
        (
            Anthropic,
            message(json!({"type": "tool_result", "content": [{"source": {"data": data}}]})),
        ),
        (Bedrock, message(json!({"image": {"source": {"bytes": data}}}))),
        (Responses, json!({"instructions": text, "input": [{"content": [{"image_url": url}]}]})),
        (
            Gemini,
            json!({"contents": [{"parts": [{"text": text}, {"inline_data": {"data": data}}]}]}),
        ),
        (Ollama, json!({"messages": [{"content": text, "images": [data]}]})),
        (Ollama, json!({"prompt": text, "images": [data]})),
    ];
    for (index, (dialect, body)) in bodies.into_iter().enumerate() {
        // 1,000 for the text, 500 for the attachment, and a little for the JSON around them.
        let tokens = scan(dialect, body.to_string().as_bytes().chunks(999)).input_tokens;
        assert!((1500..1530).contains(&tokens), "body {index} has {tokens} tokens");
    }
    let document = message(json!({"source": {"type": "text", "data": text}})).to_string();
    assert!((2000..2030).contains(&scan(Anthropic, [document.as_bytes()]).input_tokens));
}
