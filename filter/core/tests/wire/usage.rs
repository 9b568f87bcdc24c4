//! Providers differ on which counts include which. Our input and output include all their parts.

use serde_json::{Value, json};
use tokenclock_core::wire::Api;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::{event, sse_reader};

/// The input and the output that the events add up to.
fn counts(dialect: Api, events: &[Value]) -> (u64, u64) {
    let mut reader = sse_reader(dialect);
    events.iter().for_each(|data| _ = reader.read(&event(data)));
    (reader.usage().input.unwrap(), reader.usage().output.unwrap())
}

#[test]
fn reasoning_and_cache_are_added_only_where_the_figures_show_that_they_are_apart() {
    let chat = |cached, total| {
        let usage = json!({
            "prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens": 30, "completion_tokens_details": {"reasoning_tokens": 20},
            "total_tokens": total,
        });
        counts(Api::Chat, &[json!({"choices": [], "usage": usage})])
    };
    assert_eq!(chat(10, 40), (10, 30));
    assert_eq!(chat(10, 60), (10, 50));
    assert_eq!(chat(99, 40), (109, 30));
}

#[test]
fn anthropics_iterations_are_summed() {
    let runs = json!([
        {"type": "compaction", "input_tokens": 900, "cache_read_input_tokens": 90, "output_tokens": 50},
        {"type": "message", "input_tokens": 9, "output_tokens": 5},
    ]);
    let usage = json!({"input_tokens": 9, "output_tokens": 5, "iterations": runs});
    assert_eq!(
        counts(Api::Anthropic, &[json!({"type": "message_delta", "usage": usage})]),
        (999, 55)
    );
}

#[test]
fn geminis_last_report_counts_with_what_its_tools_fed_back() {
    let reports = [
        json!({"promptTokenCount": 1, "candidatesTokenCount": 2, "totalTokenCount": 3}),
        json!({"promptTokenCount": 9, "toolUsePromptTokenCount": 90, "thoughtsTokenCount": 5, "totalTokenCount": 104}),
        json!({"trafficType": "ON_DEMAND"}),
    ];
    assert_eq!(counts(Api::Gemini, &reports.map(|it| json!({"usageMetadata": it}))), (99, 5));
}
