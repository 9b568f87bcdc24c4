//! What is read from a request body, and how it is changed.

use serde_json::{Value, json};
use tokenclock_core::wire::Dialect::{
    Anthropic, Chat, Completions, Gemini, Ollama, Opaque, Responses, Tgi,
};
use tokenclock_core::wire::{Dialect, Endpoint, RequestScanner, apply_edits};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::invariants::{check_request, scan};

fn edit(dialect: Dialect, body: &str, model: Option<&str>, max: Option<u64>) -> String {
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
    let endpoint = Endpoint::recognise("POST", "/v1/models/real:generateContent").unwrap();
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
        (Completions, r#"{"n_predict":9}"#, r#"{"max_tokens":64,"n_predict":9}"#),
        (Completions, r#"{"prompt":"a"}"#, r#"{"max_tokens":64,"prompt":"a"}"#),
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
        (Opaque, message(json!({"image": {"source": {"bytes": data}}}))),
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
