//! The simulated GPU over HTTP.

use std::process::Stdio;

use serde_json::{Value, json};
use tokenclock::mock::gpu::{Fault, Gpu, Profile, Stats};
use tokenclock::mock::ms;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{sleep, timeout};

use crate::{chat, clients, content, events, post, read};

fn tokens(count: u32) -> Value {
    let mut request = chat(true);
    request["max_tokens"] = count.into();
    request
}

async fn control(url: &str, what: &str, value: &str) -> (u16, String) {
    let request = clients()[0].post(format!("{url}/mock/{what}")).body(value.to_owned());
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

async fn eventually(holds: impl AsyncFn() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(ms(10)).await;
        }
    };
    timeout(ms(30_000), wait).await.expect("the condition never held");
}

#[tokio::test]
async fn an_answer_is_the_same_streamed_or_whole_and_reports_its_figures() {
    let gpu = Gpu::start(Profile { token_gap: ms(1), ..Profile::llama_cpp() }).await.unwrap();
    let mut request = json!({ "messages": [{ "role": "user", "content": "word ".repeat(128) }] });
    let whole: Value = post(&gpu.url(), &request).await.unwrap().json().await.unwrap();
    request["stream"] = true.into();
    request["stream_options"] = json!({ "include_usage": true });
    let (body, clean) = read(post(&gpu.url(), &request).await.unwrap()).await;
    assert!(clean && body.ends_with("data: [DONE]\n\n"));
    assert_eq!(whole["choices"][0]["message"]["content"], content(&body));
    assert_eq!(whole["timings"]["prompt_ms"], 26.6);
    let usage = events(&body).pop().unwrap()["usage"].take();
    assert_eq!(usage["prompt_tokens"], 160);
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 159);
    assert_eq!(usage["completion_tokens"], content(&body).split_whitespace().count());
}

#[tokio::test]
async fn vllm_sends_headers_before_the_first_token_and_llama_cpp_with_it() {
    let vllm = Gpu::start(Profile::vllm()).await.unwrap();
    vllm.set_fault(Fault::Freeze);
    assert_eq!(post(&vllm.url(), &tokens(1)).await.unwrap().status(), 200);

    let llama = Gpu::start(Profile::llama_cpp()).await.unwrap();
    llama.set_fault(Fault::Freeze);
    let url = llama.url();
    let call = tokio::spawn(async move { post(&url, &tokens(1)).await });
    eventually(async || llama.stats().queued == 1).await;
    sleep(ms(100)).await;
    assert!(!call.is_finished());
    llama.set_fault(Fault::None);
    assert_eq!(call.await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn while_loading_vllm_refuses_connections_and_llama_cpp_answers_503() {
    let load_time = ms(60_000);
    let vllm = Gpu::start(Profile { load_time, ..Profile::vllm() }).await.unwrap();
    assert!(post(&vllm.url(), &tokens(1)).await.unwrap_err().is_connect());
    let llama = Gpu::start(Profile { load_time, ..Profile::llama_cpp() }).await.unwrap();
    let response = post(&llama.url(), &tokens(1)).await.unwrap();
    assert_eq!(response.status(), 503);
    assert!(response.text().await.unwrap().contains("Loading model"));
}

#[tokio::test]
async fn a_restart_cuts_open_streams_and_the_server_comes_back() {
    for profile in [Profile::vllm(), Profile::llama_cpp()] {
        let gpu = Gpu::start(Profile { load_time: ms(100), ..profile }).await.unwrap();
        let url = gpu.url();
        let serves =
            async || post(&url, &chat(true)).await.is_ok_and(|reply| reply.status() == 200);
        eventually(serves).await;
        let open = post(&url, &tokens(10_000)).await.unwrap();
        assert_eq!(control(&url, "restart", "").await.0, 200);
        assert!(!read(open).await.1);
        eventually(serves).await;
    }
}

#[tokio::test]
async fn a_client_that_leaves_frees_its_slot_and_its_work_is_wasted() {
    let gpu = Gpu::start(Profile::vllm()).await.unwrap();
    let mut open = post(&gpu.url(), &tokens(10_000)).await.unwrap();
    open.chunk().await.unwrap();
    drop(open);
    eventually(async || gpu.stats().abandoned == 1).await;
    assert!(gpu.stats().wasted_ms >= 20.0 && gpu.stats().running == 0);
}

#[tokio::test]
async fn faults_are_switched_while_it_runs() {
    let gpu = Gpu::start(Profile::vllm()).await.unwrap();
    let url = gpu.url();
    let under = async |fault| {
        assert_eq!(control(&url, "fault", fault).await.0, 200);
        post(&url, &tokens(5)).await.unwrap()
    };
    for (fault, words, clean, done) in
        [("reset:2", 2, false, false), ("truncate:3", 3, true, false), ("none", 5, true, true)]
    {
        let (body, ended_cleanly) = read(under(fault).await).await;
        let seen =
            (content(&body).split_whitespace().count(), ended_cleanly, body.contains("[DONE]"));
        assert_eq!(seen, (words, clean, done), "{fault}");
    }
    assert_eq!(under("status:429").await.headers()["retry-after"], "1");
    assert_eq!(events(&read(under("error-event").await).await.0)[0]["error"]["code"], 503);
    for fault in ["stall:1", "keep-alive"] {
        assert!(timeout(ms(300), read(under(fault).await)).await.is_err(), "{fault}");
    }
    gpu.set_fault(Fault::Status(500).for_share(0.5));
    let mut failed = 0;
    for _ in 0..40 {
        failed += usize::from(post(&url, &tokens(1)).await.unwrap().status() == 500);
    }
    assert!((10..30).contains(&failed), "{failed}");
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause() {
    let gpu = Gpu::start(Profile { context_tokens: 10, ..Profile::vllm() }).await.unwrap();
    for (request, status, cause) in [
        (json!({ "model": "other", "prompt": "Hi" }), 404, "`other` does not exist"),
        (json!({ "prompt": "long ".repeat(10) }), 400, "maximum context length is 10"),
        (json!({ "prompt": "Hi", "max_tokens": 0 }), 400, "max_tokens"),
        (json!({}), 400, "missing field `messages`"),
    ] {
        let response = post(&gpu.url(), &request).await.unwrap();
        assert_eq!(response.status(), status);
        assert!(response.text().await.unwrap().contains(cause), "{cause}");
    }
    for (what, value, cause) in [
        ("fault", "stal:3", "stall:TOKENS"),
        ("fault", "silent@200%", "`200%` is not a share"),
        ("fault", "status:200", "from 400 to 599"),
        ("competitors", "prefill:many", "`many` is not a whole number"),
    ] {
        let (status, body) = control(&gpu.url(), what, value).await;
        assert!(status == 400 && body.contains(cause), "{body}");
    }
}

#[tokio::test]
async fn the_command_serves_with_the_sizes_it_was_given() {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_tokenclock"));
    command.args("mock --port 0 --slots 2 --competitors decode:5".split(' '));
    let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let greeting = lines.next_line().await.unwrap().unwrap();
    let url = greeting.split(' ').find_map(|word| word.strip_suffix("/v1")).unwrap();
    let response = clients()[0].get(format!("{url}/mock/stats")).send().await.unwrap();
    let stats: Stats = response.json().await.unwrap();
    assert_eq!((stats.running, stats.queued), (2, 3));
}
