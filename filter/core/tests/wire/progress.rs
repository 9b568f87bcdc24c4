//! Which events show that a backend is working, and which work stays out of sight.

use serde_json::{Value, json};
use tokenclock_core::wire::Api;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::samples::{SAMPLES, SSE};
use crate::{describe, event, play, sse_reader};

fn delta(delta: Value) -> Value {
    json!({"choices": [{"index": 0, "delta": delta}]})
}

#[test]
fn an_unknown_event_is_progress_in_every_dialect_until_it_repeats() {
    for sample in SAMPLES.iter().filter(|sample| sample.content_type == SSE) {
        let mut reader = sse_reader(sample.dialect);
        reader.read(sample.without_end().as_bytes());
        let steps = [
            (r#"data: {"type":"new","step":1,"id":"a","timestamp":1}"#, "progress"),
            (r#"data: {"type":"new","step":1,"id":"b","timestamp":2}"#, ""),
            (r#"data: {"type":"new","step":2}"#, "progress"),
            (r#"data: {"type":"ping","step":3}"#, ""),
            (r#"data: {"type":"new","step":2}"#, ""),
            (r#"data: {"type":"newer","step":2}"#, "progress"),
            ("event: searching\ndata: {}", "progress"),
            ("event: searching\ndata: {}", ""),
            ("data: 40 of 100", "progress"),
            ("data: 50 of 100", "progress"),
        ];
        for (event, expected) in steps {
            let words = describe(&mut reader, format!("{event}\n\n").as_bytes());
            assert_eq!(words, expected, "{}: {event}", sample.dialect);
        }
    }
}

#[test]
fn a_long_event_that_repeats_stops_being_progress() {
    let sources = |last| json!({"choices": [], "citations": ["a".repeat(3000), last]});
    play(
        Api::Chat,
        &[
            (delta(json!({"content": "a"})), "text"),
            (sources("b".to_owned()), "progress"),
            // Straight after a token, a long event is not hashed, so it takes one more to compare.
            (sources("b".to_owned()), "progress"),
            (sources("b".to_owned()), ""),
            (sources("c".to_owned()), "progress"),
        ],
    );
}

#[test]
fn reading_the_prompt_is_progress_while_the_count_rises() {
    let read = |processed, time_ms| {
        let mut event = delta(json!({"role": "assistant", "content": null}));
        event["prompt_progress"] =
            json!({"total": 900, "processed": processed, "time_ms": time_ms});
        event
    };
    play(Api::Chat, &[(read(100, 1), "progress"), (read(200, 2), "progress"), (read(200, 3), "")]);
}

#[test]
fn a_role_opens_a_stream_without_progress_unless_the_model_adds_to_it() {
    let mut opening = delta(json!({"role": "assistant", "content": "", "annotations": []}));
    opening["prompt_token_ids"] = json!([1, 2]);
    play(Api::Chat, &[(opening, "")]);
    let citing = delta(json!({"role": "assistant", "annotations": [{"type": "url_citation"}]}));
    play(Api::Chat, &[(citing, "progress")]);
}

#[test]
fn usage_and_other_news_after_the_finish_reason_are_progress() {
    play(
        Api::Chat,
        &[
            (
                json!({"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}),
                "text ended",
            ),
            (json!({"choices": [], "usage": {"completion_tokens": 1}}), "progress ended"),
            (json!({"choices": [], "moderation": {"flagged": false}}), "progress ended"),
            (delta(json!({"content": ""})), "ended"),
        ],
    );
}

#[test]
fn work_that_gateways_relay_in_chat_is_quiet() {
    let encrypted =
        json!({"type": "reasoning.encrypted", "data": "AA", "format": "openai-responses-v1"});
    let text = || (delta(json!({"content": "a"})), "text");
    play(
        Api::Chat,
        &[
            (delta(json!({"reasoning_details": [encrypted]})), "progress quiet"),
            text(),
            (
                delta(json!({"reasoning_content": "hm", "thinking_blocks": [{"thinking": "hm"}]})),
                "token quiet",
            ),
            text(),
            (delta(json!({"executed_tools": [{"type": "search"}]})), "progress quiet"),
            text(),
            (delta(json!({"reasoning_details": [{"text": "hm", "format": "unknown"}]})), "token"),
        ],
    );
}

#[test]
fn only_work_before_the_first_token_is_worked_unseen() {
    let text = || delta(json!({"content": "a"}));
    let reasoned =
        || json!({"choices": [], "usage": {"completion_tokens_details": {"reasoning_tokens": 9}}});
    let item = |kind| json!({"type": "response.output_item.added", "item": {"type": kind}});
    let output = || json!({"type": "response.output_text.delta", "delta": "a"});
    let gemini = |thoughts| {
        let candidate = json!({"content": {"parts": [{"text": "a"}]}});
        json!({"candidates": [candidate], "usageMetadata": {"thoughtsTokenCount": thoughts}})
    };
    let thinking = json!({"type": "content_block_start", "content_block": {"type": "thinking"}});
    let cases = [
        (Api::Chat, vec![text()], false),
        (Api::Chat, vec![text(), reasoned()], true),
        (Api::Chat, vec![delta(json!({"reasoning": "hm"})), text(), reasoned()], false),
        (Api::Responses, vec![item("reasoning"), item("message"), output()], true),
        (Api::Responses, vec![item("message"), output(), item("web_search_call")], false),
        (Api::Anthropic, vec![thinking], true),
        (Api::Gemini, vec![gemini(9)], true),
        (Api::Gemini, vec![gemini(0)], false),
    ];
    for (dialect, events, worked_unseen) in cases {
        let mut reader = sse_reader(dialect);
        events.iter().for_each(|data| _ = reader.read(&event(data)));
        assert_eq!(reader.worked_unseen(), worked_unseen, "{events:?}");
    }
}
