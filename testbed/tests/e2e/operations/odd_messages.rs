//! Calls share connections on the inner hop and to an HTTP/2 backend. A message that HTTP/2
//! forbids must fail alone.

use anyhow::Result;
use serde_json::json;
use tokenclock::envoy::{Backend, Envoy, Setup, Spec};
use tokenclock::mock::ms;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::live::Source;
use crate::support::{Call, Scenario, Script, assert_served_by, seats, wait_for_in_flight};

/// HTTP/1.1 lets each of these through, and HTTP/2 may not.
const REQUESTS: [&str; 5] = [
    "GET /v1/models HTTP/1.1\r\nhost: me@a\r\n",
    "GET /v1/models HTTP/1.1\r\nhost: \r\n",
    "GET /v1/models HTTP/1.1\r\nhost: a\r\nte: gzip\r\n",
    "OPTIONS * HTTP/1.1\r\nhost: a\r\n",
    "GET /v1/models HTTP/1.1\r\nhost: a\r\nx-note: \x01\r\n",
];
const REPLIES: [&str; 4] = [
    "HTTP/1.1 204 No Content\r\ncontent-length: 5\r\n\r\n",
    "HTTP/1.1 200 OK\r\nte: gzip\r\ncontent-length: 0\r\n\r\n",
    "HTTP/1.1 101 Switching Protocols\r\n\r\n",
    "HTTP/1.1 200 OK\r\nhost: \r\ncontent-length: 0\r\n\r\n",
];

/// Sends a request without its last empty line, and gives what comes back.
async fn exchange(envoy: &Envoy, request: &str) -> Result<String> {
    let mut connection = TcpStream::connect(envoy.url().trim_start_matches("http://")).await?;
    connection.write_all(format!("{request}connection: close\r\n\r\n").as_bytes()).await?;
    let mut start = [0; 12];
    tokio::time::timeout(ms(30_000), connection.read_exact(&mut start)).await??;
    Ok(String::from_utf8_lossy(&start).into())
}

/// A backend that gives each of `replies` once, and then a plain 404.
async fn answer_with(replies: &'static [&'static str]) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(async move {
        let not_found = "HTTP/1.1 404 Not Found\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
        for reply in replies.iter().chain([&not_found; 16]) {
            let Ok((mut connection, _)) = listener.accept().await else { return };
            _ = connection.read(&mut [0; 4096]).await;
            _ = connection.write_all(reply.as_bytes()).await;
        }
    });
    Ok(url)
}

/// Calls go to `source`, and other requests to the backend at `other`.
async fn two_hops(source: &Source, other: String) -> Result<Envoy> {
    let backends = [Backend::new("other", other), Backend::new("a", source.url()?)];
    let config = json!({ "backends": { "a": {} }, "routing": { "prefer": ["a"] } });
    Envoy::start(Spec::new(Setup::TwoHops, backends, config)).await
}

#[tokio::test]
async fn an_odd_request_cuts_no_other_stream() -> Result<()> {
    let _seat = seats::all().await;
    let source = Source::start().await?;
    let envoy = two_hops(&source, answer_with(&[]).await?).await?;
    let stream = source.stream(envoy.url()).await?;

    for request in REQUESTS {
        assert!(exchange(&envoy, request).await?.starts_with("HTTP/1.1 "), "{request:?}");
    }

    stream.finish().await
}

#[tokio::test]
async fn an_odd_reply_cuts_no_other_stream() -> Result<()> {
    let _seat = seats::all().await;
    let source = Source::start().await?;
    let envoy = two_hops(&source, answer_with(&REPLIES).await?).await?;
    let stream = source.stream(envoy.url()).await?;

    for reply in REPLIES {
        let got = exchange(&envoy, "GET /v1/models HTTP/1.1\r\nhost: a\r\n").await?;
        assert!(got.starts_with("HTTP/1.1 "), "{reply:?}");
    }

    stream.finish().await
}

#[tokio::test]
async fn an_invalid_reply_of_an_http2_backend_cuts_no_other_stream() -> Result<()> {
    let rig = Scenario::new(Script::healthy(40, ms(25))).http2(true).start().await;
    let stream = rig.spawn(&Call::chat());
    wait_for_in_flight(&rig.a, 1).await;

    rig.a.play_once(Script::new().status(204).header("content-length", "5").headers());
    let invalid = rig.call(&Call::chat().path("/other")).await;

    assert_eq!(invalid.status, Some(502), "{invalid:?}");
    assert_eq!(rig.envoy.stats().await?["cluster.a.http2.rx_messaging_error"], 1);
    let reply = stream.await?;
    assert_served_by(&reply, "a");
    assert_eq!(reply.attempts(), Some(1));
    Ok(())
}
