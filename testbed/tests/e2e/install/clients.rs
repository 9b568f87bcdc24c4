//! Clients that a model server would serve and Envoy, by default, would not. The checks also run
//! through `up` and the meshes' gateways.

use std::net::Shutdown;
use std::os::fd::OwnedFd;

use anyhow::Result;
use tokenclock::envoy::{self, Envoy, Spec};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::support::*;

const PATIENCE: Duration = secs(30);
const UPGRADE: &str = "connection: Upgrade\r\nupgrade: websocket\r\n";
/// The example of RFC 6455.
const KEY: &str = "sec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==\r\n";
const ACCEPT: &str = "sec-websocket-accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n";

async fn send(proxy: &str, request: &str) -> Result<TcpStream> {
    let mut connection = TcpStream::connect(proxy.trim_start_matches("http://")).await?;
    connection.write_all(request.as_bytes()).await?;
    Ok(connection)
}

async fn read_head(connection: &mut TcpStream) -> Result<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(timeout(PATIENCE, connection.read_u8()).await??);
    }
    Ok(String::from_utf8(head)?)
}

/// All that comes back until the proxy closes the connection.
async fn exchange(proxy: &str, request: &str) -> Result<String> {
    let mut reply = String::new();
    timeout(PATIENCE, send(proxy, request).await?.read_to_string(&mut reply)).await??;
    Ok(reply)
}

/// A chat call with these further header lines.
fn chat(version: &str, headers: &str) -> String {
    let body = String::from_utf8_lossy(&Call::chat().payload()).into_owned();
    format!(
        "POST /v1/chat/completions {version}\r\n{headers}content-type: application/json\r\n\
         content-length: {}\r\n\r\n{body}",
        body.len()
    )
}

#[track_caller]
fn assert_whole_answer(reply: &str) {
    let guarded = reply.contains(&format!("{}: a\r\n", header::BACKEND));
    assert!(reply[8..].starts_with(" 200") && guarded && reply.contains("data: [DONE]"), "{reply}");
}

/// The mock cannot upgrade, so the test answers on its port. `a` must have served nothing yet.
pub async fn assert_websocket_passes(proxy: &str, a: &Backend) -> Result<()> {
    a.stop().await;
    let listener = TcpListener::bind(a.address()).await?;
    let request = format!("GET /v1/responses HTTP/1.1\r\nhost: a\r\n{UPGRADE}{KEY}\r\n");
    let mut client = send(proxy, &request).await?;
    let accepted = timeout(PATIENCE, listener.accept()).await;
    // A child that another test has just forked would keep a dropped listener open.
    _ = std::net::TcpStream::from(OwnedFd::from(listener.into_std()?)).shutdown(Shutdown::Both);
    a.restart().await;
    let Ok(Ok((mut server, _))) = accepted else {
        panic!("the proxy answered by itself: {}", read_head(&mut client).await?);
    };

    let head = read_head(&mut server).await?;
    assert!(head.starts_with("GET /v1/responses HTTP/1.1\r\n"), "{head}");
    assert!(head.contains("upgrade: websocket\r\n") && head.contains(KEY), "{head}");
    let switch = format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}{ACCEPT}\r\n");
    server.write_all(switch.as_bytes()).await?;
    let head = read_head(&mut client).await?;
    assert!(head.starts_with("HTTP/1.1 101") && head.contains(ACCEPT), "{head}");

    // More than any buffer on the way holds.
    let sent = Vec::from_iter((0..=u8::MAX).cycle().take(3 << 20));
    let (mut echoed, (mut from_server, mut to_server)) = (vec![0; sent.len()], client.split());
    let (mut from_client, mut to_client) = server.split();
    let mut from_client = (&mut from_client).take(sent.len() as u64);
    let echo = tokio::io::copy(&mut from_client, &mut to_client);
    let both_ways = async {
        tokio::try_join!(to_server.write_all(&sent), echo, from_server.read_exact(&mut echoed))
    };
    timeout(PATIENCE, both_ways).await??;
    assert!(echoed == sent);
    drop(server);
    assert_eq!(timeout(PATIENCE, client.read(&mut [0])).await?.unwrap_or(0), 0);

    a.play_once(Script::error(401));
    let head = read_head(&mut send(proxy, &request).await?).await?;
    assert!(head.starts_with("HTTP/1.1 401"), "{head}");
    Ok(())
}

pub async fn assert_http_10_is_guarded(proxy: &str, a: &Backend) -> Result<()> {
    a.play_once(healthy());
    let reply = exchange(proxy, &chat("HTTP/1.0", "host: a\r\n")).await?;
    assert_whole_answer(&reply);
    assert!(!reply.contains("chunked") && reply.ends_with("data: [DONE]\n\n"), "{reply}");
    Ok(())
}

/// Bedrock's paths name a model by its ARN, and Codex sends `session_id`.
pub async fn assert_odd_names_pass(proxy: &str, a: &Backend) -> Result<()> {
    let path = "/model/arn%3Aaws%3Abedrock%2Fprofile/count-tokens";
    a.play_once(Script::new().json(&json!({})));
    let call = Call::chat().non_streaming().path(path).header("session_id", "7");
    let reply = Client::loopback()?.send(proxy, &call).await;
    assert_eq!(reply.status, Some(200), "{reply:?}");
    let request = a.requests().pop().unwrap();
    assert_eq!((&*request.path, request.header("session_id")), (path, Some("7")));
    Ok(())
}

/// What only a listener that we write in full can do.
pub async fn assert_other_http_1_clients_are_guarded(proxy: &str, a: &Backend) -> Result<()> {
    let offer = |to: &str| format!("host: a\r\nconnection: Upgrade, close\r\nupgrade: {to}\r\n");
    for request in [
        chat("HTTP/1.0", ""),
        chat("HTTP/1.1", &offer("TLS/1.2")),
        chat("HTTP/1.1", &offer("h2c")),
        chat("HTTP/1.1", &offer("SPDY/3.1, HTTP/2.0")),
    ] {
        a.play_once(healthy());
        assert_whole_answer(&exchange(proxy, &request).await?);
    }
    Ok(())
}

/// A load balancer in front sends all its clients' requests over one HTTP/2 connection.
pub async fn assert_an_invalid_request_fails_alone(proxy: &str, a: &Backend) -> Result<()> {
    let behind = envoy::Backend::new("proxy", proxy).with_http2();
    let mut balancer = Spec::new(Setup::Bare, [behind], Value::Null);
    balancer.tuning.route = json!({"host_rewrite_literal": null});
    let balancer = Envoy::start(balancer).await?;

    a.play_once(Script::healthy(40, ms(25)));
    let before = a.counts().requests;
    let invalid = async {
        a.wait_until(|counts| counts.requests > before).await?;
        read_head(&mut send(balancer.url(), "GET /v1/models HTTP/1.1\r\nhost: me@a\r\n\r\n").await?)
            .await
    };
    let (client, call) = (Client::loopback()?, Call::chat());
    let (reply, refusal) = tokio::join!(client.send(balancer.url(), &call), invalid);
    assert!(refusal?.starts_with("HTTP/1.1 50"));
    assert_served_by(&reply, "a");
    Ok(())
}

#[tokio::test]
async fn every_set_up_serves_them() -> Result<()> {
    for setup in Setup::GUARDED {
        let rig = Scenario::new(healthy()).setup(setup).start().await;
        let (proxy, a) = (rig.envoy.url(), &rig.a);
        assert_websocket_passes(proxy, a).await?;
        assert_http_10_is_guarded(proxy, a).await?;
        assert_other_http_1_clients_are_guarded(proxy, a).await?;
        assert_odd_names_pass(proxy, a).await?;
        assert_an_invalid_request_fails_alone(proxy, a).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_websocket_outlasts_every_deadline() -> Result<()> {
    let _seat = seats::one().await;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let a = envoy::Backend::new("a", format!("http://{}", listener.local_addr()?));
    let short = json!({"first_token": "100ms", "stall": "100ms", "total": "200ms"});
    let config = json!({"deadlines": short, "retry": {"max_attempts": 3}});
    let envoy = Envoy::start(Spec::new(Setup::TwoHops, [a], config)).await?;

    let request = format!("GET /v1/responses HTTP/1.1\r\nhost: a\r\n{UPGRADE}{KEY}\r\n");
    let mut client = send(envoy.url(), &request).await?;
    let (mut server, _) = timeout(PATIENCE, listener.accept()).await??;
    read_head(&mut server).await?;
    server.write_all(format!("HTTP/1.1 101 OK\r\n{UPGRADE}{ACCEPT}\r\n").as_bytes()).await?;
    read_head(&mut client).await?;
    sleep(ms(600)).await;

    server.write_u8(7).await?;
    assert_eq!(timeout(PATIENCE, client.read_u8()).await??, 7);
    assert_eq!(envoy.timelines().len(), 0);
    Ok(())
}

#[tokio::test]
async fn two_hops_take_as_many_headers_as_one() -> Result<()> {
    let rig = Scenario::new(healthy()).start().await;
    // Envoy takes 100 headers and 60 KiB. The method and the path count as two.
    let many: String = (0..94).map(|index| format!("x-{index}: 1\r\n")).collect();
    let large = format!("cookie: {}\r\n", "x".repeat((60 << 10) - 160));
    for headers in [many, large] {
        let request = chat("HTTP/1.0", &format!("host: a\r\n{headers}"));
        // The mock, too, has a limit on headers. Whatever it answers, it was asked.
        let reply = exchange(rig.envoy.url(), &request).await?;
        assert!(reply.contains("x-envoy-upstream-service-time"), "{reply}");
    }

    let many = (0..96).fold(healthy(), |script, index| script.header(&format!("x-{index}"), "1"));
    rig.a.play(many.header("server", "llama.cpp"));
    let reply = exchange(rig.envoy.url(), &chat("HTTP/1.0", "")).await?;
    assert_whole_answer(&reply);
    assert!(reply.contains("x-95: 1\r\n") && reply.contains("server: llama.cpp\r\n"), "{reply}");
    Ok(())
}
