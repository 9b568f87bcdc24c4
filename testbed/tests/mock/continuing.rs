//! How both mocks take up an answer that has begun.

use serde_json::{Value, json};
use tokenclock::mock::gpu::{Gpu, Profile};
use tokenclock::mock::{Backend, Break, OnPrefill, Script, ms};

use crate::{chat, clients, content, events, post, read};

async fn gpu() -> Gpu {
    Gpu::start(Profile { token_gap: ms(1), ..Profile::vllm() }).await.unwrap()
}

fn prefilled(text: &str, flags: Value) -> Value {
    let mut request = chat(true);
    request["stream_options"] = json!({ "include_usage": true });
    if !text.is_empty() {
        let reply = json!({ "role": "assistant", "content": text });
        request["messages"].as_array_mut().unwrap().push(reply);
    }
    request.as_object_mut().unwrap().extend(flags.as_object().unwrap().clone());
    request
}

fn flags() -> Value {
    json!({ "continue_final_message": true, "add_generation_prompt": false })
}

/// The text, the input tokens and the output tokens.
async fn answer(url: &str, request: &Value) -> (String, u64, u64) {
    let (body, _) = read(post(url, request).await.unwrap()).await;
    let usage = events(&body).pop().unwrap()["usage"].take();
    let count = |key: &str| usage[key].as_u64().unwrap();
    (content(&body), count("prompt_tokens"), count("completion_tokens"))
}

async fn send(url: &str, path: &str, request: &Value) -> reqwest::Response {
    clients()[0].post(format!("{url}{path}")).json(request).send().await.unwrap()
}

fn after_words(text: &str, words: usize) -> (&str, &str) {
    text.split_at(text.match_indices(' ').nth(words).unwrap().0)
}

#[tokio::test]
async fn the_gpu_goes_on_from_a_prefill_only_with_both_of_vllms_flags() {
    let gpu = gpu().await;
    let (whole, input, output) = answer(&gpu.url(), &prefilled("", json!({}))).await;
    let (begun, rest) = after_words(&whole, 7);
    let continued = answer(&gpu.url(), &prefilled(begun, flags())).await;
    assert_eq!(continued, (rest.into(), input + 7, output - 7));
    assert_eq!(answer(&gpu.url(), &prefilled(&whole, flags())).await.0, "");

    assert_ne!(answer(&gpu.url(), &prefilled(begun, json!({}))).await.0, rest);
    let one_flag = prefilled(begun, json!({ "continue_final_message": true }));
    assert_eq!(post(&gpu.url(), &one_flag).await.unwrap().status(), 400);

    gpu.set_on_prefill(OnPrefill::Echo);
    assert_eq!(answer(&gpu.url(), &prefilled(begun, flags())).await.0, whole);
    let control = clients()[0].post(format!("{}/mock/on-prefill", gpu.url())).body("refuse");
    assert_eq!(control.send().await.unwrap().status(), 200);
    assert_eq!(post(&gpu.url(), &prefilled(begun, flags())).await.unwrap().status(), 400);
}

#[tokio::test]
async fn the_gpu_goes_on_from_a_prompt_that_has_grown() {
    let gpu = gpu().await;
    let complete = async |prompt: &str, tokens: u32| {
        let request = json!({ "prompt": prompt, "max_tokens": tokens });
        let whole: Value =
            send(&gpu.url(), "/v1/completions", &request).await.json().await.unwrap();
        whole["choices"][0]["text"].as_str().unwrap().to_owned()
    };
    let whole = complete("Tell of the river", 20).await;
    let (begun, rest) = after_words(&whole, 7);
    assert_eq!(complete(&format!("Tell of the river{begun}"), 13).await, rest);
}

#[tokio::test]
async fn a_continuable_script_treats_a_prefill_as_it_is_told_to() {
    let script = Script::continuable(4, ms(0));
    let backend = Backend::start("a", script.clone()).await.unwrap();
    let (request, whole) = (prefilled("word0 word1", json!({})), Script::continuable_text(4));
    assert_eq!(answer(&backend.url(), &request).await, (" word2 word3".into(), 12, 2));
    backend.play(script.clone().on_prefill(OnPrefill::Echo));
    assert_eq!(answer(&backend.url(), &request).await, (whole.clone(), 12, 2));
    backend.play(script.clone().on_prefill(OnPrefill::Ignore));
    assert_eq!(answer(&backend.url(), &request).await, (whole, 12, 4));
    backend.play(script.on_prefill(OnPrefill::Refuse));
    assert_eq!(post(&backend.url(), &request).await.unwrap().status(), 400);
}

#[tokio::test]
async fn a_continuable_script_speaks_and_breaks_in_the_dialect_of_the_path() {
    let script = Script::continuable(4, ms(0));
    let backend = Backend::start("a", script.clone()).await.unwrap();
    for (path, end) in [
        ("/v1/chat/completions", "[DONE]"),
        ("/v1/completions", "[DONE]"),
        ("/v1/messages", "event: message_stop"),
        ("/api/chat", r#""done":true"#),
    ] {
        let played = async |script: Script| {
            backend.play(script);
            let (body, is_clean) = read(send(&backend.url(), path, &chat(true)).await).await;
            (
                body.matches("word").count(),
                body.contains(end),
                body.contains("overloaded"),
                is_clean,
            )
        };
        let broken = |how| script.clone().breaks_after(2, how);
        assert_eq!(played(script.clone()).await, (4, true, false, true), "{path}");
        assert_eq!(played(broken(Break::EarlyEnd)).await, (2, false, false, true), "{path}");
        assert_eq!(played(broken(Break::ErrorEvent)).await, (2, false, true, true), "{path}");
        assert_eq!(played(broken(Break::Reset)).await, (2, false, false, false), "{path}");
    }
}
