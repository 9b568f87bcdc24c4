//! `tokenclock probe --continuation` against servers that treat a prefill in each way.

use serde_json::{Value, json};
use tokenclock::mock::gpu::{Gpu, Profile};
use tokenclock::mock::{Backend, OnPrefill, Script, ms};

use crate::support::{Folder, Output};

fn arguments(url: &str) -> String {
    format!("probe {url} --model mock --continuation --max-tokens 40")
}

async fn probe(url: &str) -> Output {
    Folder::new().run(&arguments(url)).await
}

async fn found(url: &str) -> Value {
    Folder::new().json(&arguments(url)).await
}

async fn gpu(on_prefill: OnPrefill) -> Gpu {
    let gpu = Gpu::start(Profile { token_gap: ms(1), ..Profile::vllm() }).await.unwrap();
    gpu.set_on_prefill(on_prefill);
    gpu
}

#[tokio::test]
async fn it_prints_the_line_for_a_server_that_continues_or_echoes() {
    for on_prefill in [OnPrefill::Continue, OnPrefill::Echo] {
        let output = probe(&gpu(on_prefill).await.url()).await.succeeded();
        output.says("continue_final_message 8 of 8").says("continuation: continue_final_message");
    }
}

#[tokio::test]
async fn a_server_that_ignores_or_refuses_a_prefill_can_only_replay() {
    for (on_prefill, problem) in [
        (OnPrefill::Ignore, "It wrote other text."),
        (
            OnPrefill::Refuse,
            "It refused the request (400). It said: The conversation must end with a user message.",
        ),
    ] {
        let result = found(&gpu(on_prefill).await.url()).await;
        assert_eq!(result["continuation"], "replay");
        let failed = json!({ "method": "partial", "cuts": 3, "reproduced": 0, "problem": problem });
        assert_eq!(result["methods"][3], failed);
    }
}

#[tokio::test]
async fn beginning_the_same_answer_again_is_not_taken_for_a_continuation() {
    let backend = Backend::start("a", Script::new()).await.unwrap();
    backend.play_with(|request| {
        let is_marked = request.json()["messages"][1]["prefix"] == true;
        let on_prefill = if is_marked { OnPrefill::Echo } else { OnPrefill::Ignore };
        Script::continuable(30, ms(0)).on_prefill(on_prefill)
    });
    let result = found(&backend.url()).await;
    assert_eq!(result["continuation"], "prefix");
    assert_eq!(result["methods"][0]["problem"], "It began the answer again.");
}

#[tokio::test]
async fn it_fails_when_no_method_reproduces_the_answer() {
    let backend = Backend::start("a", Script::new()).await.unwrap();
    backend.play_with(|request| {
        Script::new().role().text(format!("{} ", request.number)).tokens(30, ms(0)).finish()
    });
    let output = probe(&backend.url()).await;
    assert_eq!(output.code, Some(1));
    output.says("no method reproduces the answer").says("replay 0 of 3");
}

#[tokio::test]
async fn it_says_why_an_answer_cannot_be_used() {
    for (script, why) in [
        (Script::healthy(5, ms(0)), "the answer came in 5 pieces"),
        (Script::new().reasoning(30, ms(0)).finish(), "would not continue this answer (reasoning)"),
        (Script::error(401), "wants an API key"),
    ] {
        let backend = Backend::start("a", script).await.unwrap();
        probe(&backend.url()).await.refuses(why);
    }
}
