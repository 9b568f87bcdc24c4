//! Which rule a request gets, what is changed in it, and what is left alone.

use reqwest::Method;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::support::*;

fn last_body(backend: &Backend) -> Value {
    backend.requests().pop().unwrap().json()
}

#[tokio::test]
async fn max_output_tokens_lowers_a_cap_or_adds_one() {
    for setup in Setup::GUARDED {
        let rig = Scenario::new(healthy())
            .setup(setup)
            .config(json!({"max_output_tokens": 100}))
            .start()
            .await;
        for (key, asked, sent) in [
            ("max_tokens", 50_000, 100),
            ("max_completion_tokens", 101, 100),
            ("max_tokens", 20, 20),
        ] {
            let call = Call::chat().set(key, asked);
            assert_served_by(&rig.call(&call).await, "a");
            assert_eq!(rig.a.requests().pop().unwrap().body, call.set(key, sent).payload());
        }

        assert_served_by(&rig.chat().await, "a");
        let body = last_body(&rig.a);
        assert!(body["max_tokens"] == 100 || body["max_completion_tokens"] == 100, "{body}");
    }
}

#[tokio::test]
async fn each_attempt_asks_its_backend_for_that_backends_model() {
    let rig = Scenario::new(Script::error(500))
        .config(json!({"backends": {"a": {"model": "org/large-70b"}}}))
        .start()
        .await;
    let call = Call::chat().model("asked").prompt(r#"Quote "model":"asked" back"#);

    assert_served_by(&rig.call(&call).await, "b");

    assert_eq!(rig.a.requests()[0].body, call.clone().model("org/large-70b").payload());
    assert_eq!(rig.b.requests()[0].body, call.payload());
    let first = rig.timeline(0).await;
    assert_word(&first.model, "asked");
    assert_word(&first.backend_model, "org/large-70b");
}

#[tokio::test]
async fn the_first_rule_that_matches_applies() {
    let rules = json!([
        {"name": "both", "match": {"model": "r1-*", "class": "batch"}},
        {"name": "model", "match": {"model": "r1-*"}},
        {"name": "path", "match": {"path": "/team/*"}},
        {"name": "host", "match": {"host": "*.llm.test"}},
        {"name": "class", "match": {"class": "batch"}},
        {"name": "header", "match": {"headers": {"X-Plan": "gold*"}}},
    ]);
    let rig = Scenario::new(healthy()).config(json!({"rules": rules})).start().await;
    let long_first =
        json!({"messages": ["word ".repeat(40_000)], "stream": true, "model": "r1-8b"});
    let cases = [
        ("both", Call::chat().model("r1-8b").header(header::CLASS, "batch")),
        ("model", Call::chat().model("r1-8b").path("/team/v1/chat/completions")),
        ("model", Call::chat().raw_body(long_first.to_string())),
        ("path", Call::chat().path("/team/v1/chat/completions?api-version=1")),
        ("host", Call::chat().header("host", "EU.llm.test:8080")),
        ("class", Call::chat().header(header::CLASS, "batch")),
        ("header", Call::chat().header("x-plan", "golden")),
        ("default", Call::chat().model("not-r1-8b").header("x-plan", "silver")),
    ];
    for (index, (rule, call)) in cases.iter().enumerate() {
        assert_served_by(&rig.call(call).await, "a");
        assert_word(&rig.timeline(index).await.rule, rule);
    }
}

#[tokio::test]
async fn a_rule_overrides_the_top_level_key_by_key() {
    let rules = json!([
        {"name": "reasoning", "match": {"model": "r1"}, "deadlines": {"first_token": "10s"}},
        {"name": "small", "match": {"model": "small"}, "routing": {"prefer": ["b"], "fallback": []}},
    ]);
    let slow_then_stalled = Script::new().wait(FIRST_TOKEN + ms(500)).tokens(3, ms(10)).hang();
    let rig = Scenario::new(slow_then_stalled).config(json!({"rules": rules})).start().await;

    assert_served_by(&rig.call(&Call::chat().model("small")).await, "b");
    assert_eq!(rig.a.counts().requests, 0);

    let reply = rig.call(&Call::chat().model("r1")).await;
    assert_error_event(&reply, Outcome::StallTimeout);
    assert_took(reply.total - reply.first_token.unwrap(), STALL);
}

#[tokio::test]
async fn other_traffic_passes_untimed_unqueued_and_unchanged() {
    let slow_events = Script::new().raw("data: one\n\n").wait(secs(2)).raw("data: tw");
    let rig = Scenario::new(slow_events)
        .config(json!({
            "backends": {"a": {"max_concurrent": 1, "model": "other"}},
            "deadlines": {"first_token": "500ms", "stall": "500ms", "queue": "500ms", "total": "1s"},
            "max_output_tokens": 10,
        }))
        .start()
        .await;
    let body = r#"{"model":"embedder","stream":true}"#;
    let send = async |(method, path)| {
        let request = rig.request(method, path).header(header::BUDGET, "nonsense").body(body);
        tokenclock::client::time(request, &Call::chat()).await
    };
    let others = [
        (Method::GET, "/v1/models"),
        (Method::POST, "/v1/embeddings"),
        (Method::POST, "/mcp"),
        (Method::OPTIONS, "/v1/chat/completions"),
    ];

    for reply in join_all(others.map(send)).await {
        assert_eq!(reply.text(), "data: one\n\ndata: tw", "{reply:?}");
        assert_took(reply.first_byte.unwrap(), ms(0));
        assert_eq!(reply.backend(), None);
    }
    assert!(rig.a.requests().iter().all(|request| request.body == body));

    rig.a.play(healthy());
    assert_served_by(&rig.chat().await, "a");
    assert_eq!(rig.timelines(1).await.len(), 1);
}

/// Sends a request that is refused for its headers, with `sent` bytes of the `declared` body, and
/// only then reads. Says whether all could be sent, and gives the status line.
async fn refused_upload(rig: &Rig, declared: usize, sent: usize) -> (bool, String) {
    let head = format!(
        "POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\n{}: nonsense\r\ncontent-length: {declared}\r\n\r\n",
        header::BUDGET,
    );
    let address = rig.envoy.url().trim_start_matches("http://");
    let mut connection = BufReader::new(TcpStream::connect(address).await.unwrap());
    let written = connection.write_all(&[head.into_bytes(), vec![b' '; sent]].concat()).await;
    let mut status = String::new();
    connection.read_line(&mut status).await.unwrap();
    (written.is_ok(), status)
}

#[tokio::test]
async fn a_client_that_reads_only_after_its_upload_gets_its_refusal() {
    for setup in [Setup::Held, Setup::TwoHops] {
        // Without and with a reason to hold the body.
        for config in [json!({}), json!({"max_output_tokens": 100})] {
            let rig = Scenario::new(healthy()).setup(setup).config(config).alone().start().await;
            // In one hop, one large read ends the upload on Envoy 1.36, but the reply is still ours.
            let server = rig.envoy.admin("/server_info").await.unwrap();
            let may_reset = setup == Setup::Held && server.contains("/1.36.");
            for _ in 0..3 {
                let (uploaded, status) = refused_upload(&rig, 20 << 20, 20 << 20).await;
                assert!(uploaded || may_reset, "{setup:?}");
                assert_eq!(status, "HTTP/1.1 400 Bad Request\r\n", "{setup:?}");
            }
            assert!(rig.a.requests().is_empty());
        }
    }
}

#[tokio::test]
async fn a_refusal_does_not_wait_for_an_upload_that_has_stopped() {
    for setup in Setup::GUARDED {
        let rig = Scenario::new(healthy()).setup(setup).start().await;
        let began = Instant::now();
        assert_eq!(refused_upload(&rig, 20 << 20, 100).await.1, "HTTP/1.1 400 Bad Request\r\n");
        assert_took(began.elapsed(), if setup.holds_headers() { ms(400) } else { ms(0) });
    }
}
