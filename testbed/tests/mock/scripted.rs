use serde_json::{Value, json};
use tokenclock::mock::{Backend, End, Script, ms};

use crate::{chat, clients, content, events, post, read, timed};

#[tokio::test]
async fn a_healthy_script_streams_events_of_a_realistic_size() {
    let backend = Backend::start("a", Script::healthy(5, ms(10))).await.unwrap();
    let mut request = chat(true);
    request["stream_options"] = json!({ "include_usage": true });
    for client in clients() {
        let send = client.post(backend.url()).json(&request).send();
        let ((body, clean), took) = timed(async { read(send.await.unwrap()).await }).await;
        assert!(clean && body.ends_with("data: [DONE]\n\n") && took >= ms(40));
        assert_eq!(content(&body), "a0 a1 a2 a3 a4 ");
        assert_eq!(events(&body)[7]["usage"]["completion_tokens"], 5);
        assert!((190..220).contains(&body.split_inclusive("\n\n").nth(1).unwrap().len()));
    }
    let seen = backend.wait_for_ended(2).await.unwrap();
    assert_eq!(seen[1].version, reqwest::Version::HTTP_2);
    assert!(seen.iter().all(|seen| seen.json() == request && !seen.cancelled()));
}

#[tokio::test]
async fn the_answer_takes_the_form_that_was_asked_for() {
    let backend = Backend::start("a", Script::healthy(2, ms(1))).await.unwrap();
    let whole: Value = post(&backend.url(), &chat(false)).await.unwrap().json().await.unwrap();
    assert_eq!(whole["choices"][0]["message"]["content"], backend.text(2));

    let completion = clients()[0].post(backend.url() + "/v1/completions").json(&chat(true));
    let (body, _) = read(completion.send().await.unwrap()).await;
    assert_eq!(events(&body)[0]["choices"][0]["text"], "a0 ");
}

#[tokio::test]
async fn a_reset_keeps_the_tokens_before_it() {
    let backend = Backend::start("a", Script::new().tokens(3, ms(0)).reset()).await.unwrap();
    for client in clients() {
        let (body, clean) = read(client.post(backend.url()).send().await.unwrap()).await;
        assert_eq!((content(&body), clean), (backend.text(3), false));
        backend.play_once(Script::new().reset());
        assert!(client.post(backend.url()).send().await.is_err());
    }
    assert!(backend.requests().iter().all(|seen| matches!(seen.ended, Some((End::Reset, _)))));
}

#[tokio::test]
async fn a_peer_that_leaves_is_recorded_before_and_after_the_headers() {
    for client in clients() {
        let backend = Backend::start("a", Script::new().headers().hang()).await.unwrap();
        backend.play_once(Script::silent());
        let waiting = tokio::spawn(client.post(backend.url()).send());
        backend.wait_until(|counts| counts.in_flight == 1).await.unwrap();
        let streaming = client.post(backend.url()).send().await.unwrap();
        waiting.abort();
        drop(streaming);
        let counts = backend.wait_until(|counts| counts.cancelled == 2).await.unwrap();
        assert_eq!((counts.in_flight, counts.peak_in_flight), (0, 2));
    }
}

#[tokio::test]
async fn queued_scripts_go_before_the_default() {
    let backend = Backend::start("a", Script::healthy(1, ms(0))).await.unwrap();
    backend.play_once(Script::error(429).header("retry-after", "2"));
    let throttled = post(&backend.url(), &chat(true)).await.unwrap();
    assert_eq!(throttled.headers()["retry-after"], "2");
    assert_eq!(throttled.json::<Value>().await.unwrap()["error"]["code"], 429);
    assert_eq!(post(&backend.url(), &chat(true)).await.unwrap().status(), 200);
    assert!(!backend.requests()[0].cancelled());
}

#[tokio::test]
async fn a_stopped_backend_cuts_streams_and_comes_back_on_its_port() {
    let backend = Backend::start("a", Script::new().role().comments_for_ever(ms(5))).await.unwrap();
    for client in clients() {
        let open = client.post(backend.url()).send().await.unwrap();
        backend.stop().await;
        assert!(!read(open).await.1);
        assert!(post(&backend.url(), &chat(true)).await.unwrap_err().is_connect());
        backend.restart().await;
    }
    assert_eq!(post(&backend.url(), &chat(true)).await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_capture_is_replayed_with_its_timing() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../testdata/captures/vllm-chat-usage.jsonl");
    let backend = Backend::start("a", Script::capture(path, 10.0).unwrap()).await.unwrap();
    let call = async { read(post(&backend.url(), &chat(true)).await.unwrap()).await };
    let ((body, clean), took) = timed(call).await;
    assert!(clean && took >= ms(191));
    assert!(content(&body).starts_with("Rivers form") && body.ends_with("data: [DONE]\n\n"));
}
