//! `tokenclock probe` against the mock, in real time. Margins are wide, since the machine may be
//! busy.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokenclock::mock::gpu::{Competitors, Gpu, Profile};
use tokenclock::mock::{Backend, Script, ms};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Folder, Output, number};

async fn quick_backend() -> Backend {
    Backend::start("a", Script::healthy(4, ms(2))).await.unwrap()
}

fn finding<'a>(result: &'a Value, cause: &str) -> &'a Value {
    let found =
        result["findings"].as_array().unwrap().iter().find(|finding| finding["cause"] == cause);
    found.unwrap_or_else(|| panic!("no {cause} in {result:#}"))
}

#[tokio::test]
async fn by_default_it_sends_forty_requests_one_at_a_time_and_writes_timelines() {
    let (backend, folder) = (quick_backend().await, Folder::new().with("out", "an earlier run\n"));
    let output =
        folder.run(&format!("probe {}/v1 --model m --out out", backend.url())).await.succeeded();
    output.says("completed 40 of 40").says("first token p95").says("mean gap").says("verdict");
    let requests = backend.requests();
    let body = requests[0].json();
    assert_eq!((requests.len(), &*requests[0].path), (40, "/v1/chat/completions"));
    assert_eq!(
        [&body["model"], &body["temperature"], &body["max_tokens"], &body["stream"]],
        [&json!("m"), &json!(0), &json!(120), &json!(true)]
    );
    assert!(requests.windows(2).all(|pair| pair[1].arrived >= pair[0].arrived + ms(6)));
    assert_eq!(
        folder.timelines("out")[0].request_id.as_deref(),
        requests[0].header("x-request-id")
    );
    folder
        .run("report out")
        .await
        .succeeded()
        .says("40 attempts of 40 calls")
        .says("Skipped 0 lines");
}

#[tokio::test]
async fn the_wait_for_the_first_token_is_in_no_requests_gaps() {
    let script = Script::new().role().wait(ms(1500)).tokens(8, ms(300)).finish().done();
    let backend = Backend::start("a", script).await.unwrap();
    let result = Folder::new().json(&format!("probe {} -m m -n 3 -c 3", backend.url())).await;
    assert!(
        number(&result["first_token_p50_ms"]) >= 1500.0 && number(&result["gap_cv"]) < 0.3,
        "{result:#}"
    );
    assert!((250.0..400.0).contains(&number(&result["gap_mean_ms"])), "{result:#}");
    assert_eq!((&result["verdict"], backend.counts().peak_in_flight), (&json!("stable"), 3));
}

#[tokio::test]
async fn prefill_contention_gives_the_verdict_loaded() {
    let gpu = Gpu::start(Profile { token_gap: ms(10), ..Profile::vllm() }).await.unwrap();
    gpu.set_competitors(Competitors { count: 1, input_tokens: 3000, output_tokens: 10 });
    let result =
        Folder::new().json(&format!("probe {} -n 4 -c 4 --max-tokens 40", gpu.url())).await;
    assert_eq!((&result["verdict"], &result["model"]), (&json!("loaded"), &json!("mock")));
    finding(&result, "prefill_contention");
}

#[tokio::test]
async fn more_requests_than_slots_show_as_a_queue() {
    let gpu = Gpu::start(Profile { slots: 1, ..Profile::llama_cpp() }).await.unwrap();
    let result =
        Folder::new().json(&format!("probe {} -n 8 -c 8 --max-tokens 20", gpu.url())).await;
    assert_eq!(finding(&result, "backend_queue")["certainty"], "measured");
}

#[tokio::test]
async fn a_filters_own_waits_are_not_blamed_on_the_backend() {
    let script = Script::new()
        .header("x-tokenclock-attempts", "2")
        .header("server-timing", "earlier_attempts;dur=200.0, queue;dur=600.0");
    let script = script.wait(ms(800)).tokens(3, ms(2)).finish().done();
    let (backend, folder) = (Backend::start("a", script).await.unwrap(), Folder::new());
    let result = folder.json(&format!("probe {} -m m -n 1 -o out", backend.url())).await;
    let t = &folder.timelines("out")[0];
    assert_eq!((t.attempt, t.earlier_attempts_ms, t.queue_ms), (2, Some(200.0), Some(600.0)));
    let first_token_ms = t.first_token_ms.unwrap();
    assert!((number(&result["first_token_p50_ms"]) - first_token_ms - 800.0).abs() < 0.01);
    assert!((t.total_ms.unwrap() - t.stream_ms.unwrap() - first_token_ms - 600.0).abs() < 0.01);
}

#[tokio::test]
async fn a_rate_does_not_wait_for_answers() {
    let backend = Backend::start("a", Script::healthy(3, ms(1000))).await.unwrap();
    Folder::new().json(&format!("probe {} -m m -n 6 --rate 5", backend.url())).await;
    let requests = backend.requests();
    assert!(
        requests[5].arrived - requests[0].arrived > ms(500) && backend.counts().peak_in_flight > 3
    );
}

#[tokio::test]
async fn prompts_headers_and_fields_reach_the_server() {
    let (backend, folder) =
        (quick_backend().await, Folder::new().with("prompts", "\u{feff}one\r\n\r\ntwo\r\n"));
    let options =
        r#"--prompts prompts -H x-tenant:acme --extra-body {"temperature":null,"ignore_eos":true}"#;
    let mut command = folder
        .command(&format!("probe {} -m m -n 3 --api-key-env MY_KEY {options}", backend.url()));
    Output::of(command.env("MY_KEY", "secret\n")).await.succeeded();
    let requests = backend.requests();
    let prompts: Vec<_> =
        requests.iter().map(|request| request.json()["messages"][0]["content"].take()).collect();
    assert_eq!(prompts, ["one", "two", "one"]);
    assert_eq!(
        (requests[0].header("authorization"), requests[0].header("x-tenant")),
        (Some("Bearer secret"), Some("acme"))
    );
    assert_eq!(
        (requests[0].json().get("temperature"), &requests[0].json()["ignore_eos"]),
        (None, &json!(true))
    );
}

#[tokio::test]
async fn a_sweep_finds_the_prefill_slope_despite_the_prefix_cache() {
    let gpu = Gpu::start(Profile { prefill_per_1k: ms(250), ..Profile::vllm() }).await.unwrap();
    let result = Folder::new()
        .json(&format!("probe {} -n 9 --max-tokens 2 --sweep 128,1k,4k", gpu.url()))
        .await;
    assert!(
        (200.0..310.0).contains(&number(&result["first_token_fit"]["ms_per_1k_input"])),
        "{result:#}"
    );
    assert_eq!(gpu.stats().cached_tokens, 0);
    finding(&result, "long_prompts");
}

#[tokio::test]
async fn a_cold_start_is_timed_apart_whether_the_server_refuses_or_says_503() {
    let cold = async |profile| {
        let gpu = Gpu::start(Profile { load_time: ms(4000), ..profile }).await.unwrap();
        let result = Folder::new()
            .json(&format!("probe {} -m mock -n 3 --max-tokens 4 --cold", gpu.url()))
            .await;
        assert!(number(&result["cold"]["model_load_ms"]) > 1500.0, "{result:#}");
        assert!(
            number(&result["first_token_p95_ms"]) < 1500.0 && result["completed"] == 3,
            "{result:#}"
        );
        assert_eq!(finding(&result, "cold_start")["certainty"], "measured");
    };
    tokio::join!(cold(Profile::vllm()), cold(Profile::llama_cpp()));
}

#[tokio::test]
async fn rounds_give_a_series_of_cvs() {
    let uneven =
        Script::new().uneven_tokens(12, &[ms(20), ms(20), ms(20), ms(500)]).finish().done();
    let backend = Backend::start("a", uneven).await.unwrap();
    backend.play_once(Script::healthy(6, ms(300)));
    let result = Folder::new()
        .json(&format!("probe {} -m m -n 1 --every 3s --rounds 2", backend.url()))
        .await;
    let verdicts: Vec<_> =
        result["rounds"].as_array().unwrap().iter().map(|round| &round["verdict"]).collect();
    assert_eq!(verdicts, ["stable", "loaded"]);
    let requests = backend.requests();
    assert!(requests[1].arrived - requests[0].arrived > ms(2400));
}

/// A proxy to `gpu` that keeps what it reads until it has `limit` bytes or the answer's end.
async fn proxy(gpu: &Gpu, limit: usize) -> String {
    let (listener, upstream) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), gpu.address());
    let address = listener.local_addr().unwrap().to_string();
    let relay = move |client: TcpStream| async move {
        client.set_nodelay(true)?;
        let ((mut from_client, mut to_client), (mut from_gpu, mut to_gpu)) =
            (client.into_split(), TcpStream::connect(upstream).await?.into_split());
        tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_gpu).await });
        let mut held = Vec::new();
        while from_gpu.read_buf(&mut held).await? > 0 {
            if held.len() >= limit || held.ends_with(b"0\r\n\r\n") {
                to_client.write_all(&std::mem::take(&mut held)).await?;
            }
        }
        std::io::Result::Ok(())
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client));
        }
    });
    address
}

#[tokio::test]
async fn a_proxy_that_buffers_is_named_and_one_that_streams_is_not() {
    let compare = async |limit| {
        let (gpu, folder) = (
            Gpu::start(Profile { token_gap: ms(30), ..Profile::vllm() }).await.unwrap(),
            Folder::new(),
        );
        let proxy = proxy(&gpu, limit).await;
        let result = folder
            .json(&format!("probe {} {proxy} -n 3 -c 6 --max-tokens 100 -o out", gpu.url()))
            .await;
        let expected = if limit == 1 { json!([]) } else { json!([proxy]) };
        assert_eq!(result["comparison"]["buffers"], expected, "{result:#}");
        assert_eq!(folder.json("report out").await["segments"]["backend"][&proxy]["completed"], 3);
    };
    tokio::join!(compare(1), compare(4096), compare(usize::MAX));
}

#[tokio::test]
async fn ctrl_c_keeps_what_was_measured() {
    let (backend, folder) = (Backend::start("a", Script::silent()).await.unwrap(), Folder::new());
    (0..3).for_each(|_| backend.play_once(Script::healthy(4, ms(5))));
    let child =
        folder.command(&format!("probe {} -m m --json -o out", backend.url())).spawn().unwrap();
    backend.wait_until(|counts| counts.requests == 4).await.unwrap();
    kill(Pid::from_raw(child.id().unwrap() as i32), Signal::SIGINT).unwrap();
    let output =
        tokio::time::timeout(Duration::from_secs(30), Output::wait_for(child)).await.unwrap();
    assert_eq!((output.code, folder.timelines("out").len()), (Some(130), 3));
    assert_eq!(
        (&output.json()["completed"], &output.json()["interrupted"]),
        (&json!(3), &json!(true))
    );
}
