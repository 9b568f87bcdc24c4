//! One module serves all three set-ups, and hangs in none.

use futures_util::{StreamExt, stream};
use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

const PATH: &str = "/v1/chat/completions";

/// Needs the body both to choose the backend and to edit it, which tempts the filter to wait.
fn wants_the_body() -> Value {
    json!({
        "max_output_tokens": 100,
        "rules": [{"name": "small", "match": {"model": "small"}, "routing": {"prefer": ["b"], "fallback": []}}],
    })
}

/// A request's headers, the pieces that follow them, and the body that the backend should get.
type Shape<'a> = (&'a str, &'a [&'a [u8]], &'a [u8]);

/// Writes each piece after a pause, or after `100 Continue` if the head asked for that.
async fn send_by_hand(rig: &Rig, head: &str, pieces: &[&[u8]]) -> String {
    let exchange = async {
        let address = rig.envoy.url().trim_start_matches("http://");
        let mut socket = TcpStream::connect(address).await?;
        let head = format!("POST {PATH} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{head}\r\n");
        socket.write_all(head.as_bytes()).await?;
        if head.contains("expect:") {
            let mut interim = [0; 25];
            socket.read_exact(&mut interim).await?;
            assert!(interim.starts_with(b"HTTP/1.1 100"));
        }
        for piece in pieces {
            sleep(ms(100)).await;
            socket.write_all(piece).await?;
        }
        let mut response = String::new();
        socket.read_to_string(&mut response).await.map(|_| response)
    };
    tokio::time::timeout(secs(10), exchange).await.expect("the request hangs").unwrap()
}

/// Each worker finds out by itself whether it may hold headers, so each shape of body meets a new one.
async fn assert_every_shape_of_body_is_served(setup: Setup) {
    let body = Call::chat().set("max_tokens", 9).payload();
    let (start, end) = body.split_at(20);
    let chunk = |data: &[u8]| [format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat();
    let (sized, chunked) =
        (format!("content-length: {}\r\n", body.len()), "transfer-encoding: chunked\r\n");
    let shapes: [Shape; 6] = [
        ("content-length: 0\r\n", &[], b""),
        (chunked, &[&chunk(b"")], b""),
        (chunked, &[&chunk(start), &chunk(end), &chunk(b"")], &body),
        (chunked, &[&chunk(&body), b"0\r\nx-checksum: 1\r\n\r\n"], &body),
        (&sized, &[start, end], &body),
        (&format!("{sized}expect: 100-continue\r\n"), &[&body], &body),
    ];
    let mut rig = Scenario::new(healthy()).setup(setup).config(wants_the_body()).start().await;
    for (index, (head, pieces, expected)) in shapes.into_iter().enumerate() {
        rig.reload(json!({"region": format!("new-{index}")})).await.unwrap();
        for _ in ["while it finds out", "once it knows"] {
            let response = send_by_hand(&rig, head, pieces).await;
            assert!(response.contains("[DONE]"), "{head}: {response}");
            assert_eq!(rig.a.requests().pop().unwrap().body, expected, "{head}");
        }
    }
}

#[tokio::test]
async fn drop_in_serves_every_shape_of_body() {
    assert_every_shape_of_body_is_served(Setup::DropIn).await;
}

#[tokio::test]
async fn held_serves_every_shape_of_body() {
    assert_every_shape_of_body_is_served(Setup::Held).await;
}

#[tokio::test]
async fn two_hops_serve_every_shape_of_body() {
    assert_every_shape_of_body_is_served(Setup::TwoHops).await;
}

#[tokio::test]
async fn a_slow_upload_is_routed_by_its_model_and_is_not_the_backends_delay() {
    let rig = Scenario::new(healthy()).setup(Setup::Held).config(wants_the_body()).start().await;
    let call = Call::chat().model("small");
    let body = call.payload();
    let pieces = stream::iter([body.slice(..5), body.slice(5..)]).then(async |piece| {
        sleep(FIRST_TOKEN.mul_f64(0.7)).await;
        anyhow::Ok(piece)
    });
    assert_served_by(&rig.call(&call).await, "b");

    let request = rig.request(Method::POST, PATH).body(reqwest::Body::wrap_stream(pieces));

    assert_served_by(&tokenclock::client::time(request, &call).await, "b");
}

#[tokio::test]
async fn drop_in_keeps_every_deadline_but_cannot_take_back_a_200() {
    let rig = Scenario::new(healthy())
        .setup(Setup::DropIn)
        .config(json!({"routing": {"signals": []}}))
        .start()
        .await;
    let meet = async |script| {
        rig.a.play_once(script);
        rig.chat().await
    };
    assert_served_by(&rig.chat().await, "a");

    assert_refused(&meet(Script::silent()).await, 504, Outcome::FirstTokenTimeout);

    let reply = meet(Script::new().role().comments_for_ever(ms(100))).await;
    assert_error_event(&reply, Outcome::FirstTokenTimeout);
    assert_took(reply.total, FIRST_TOKEN);

    // An error event needs a body to go into.
    let reply = meet(Script::new().headers().hang()).await;
    assert!(matches!(reply.ending, Ending::Reset(_) | Ending::ErrorEvent(_)), "{reply:?}");
    assert_took(reply.total, FIRST_TOKEN);

    assert_error_event(&meet(Script::new().tokens(3, ms(10)).hang()).await, Outcome::StallTimeout);
    wait_for_cancelled(&rig.a, 4).await;
}

#[tokio::test]
async fn held_turns_every_miss_before_the_first_token_into_an_http_error() {
    let rig = Scenario::new(healthy()).setup(Setup::Held).start().await;
    rig.a.play_once(Script::silent());
    rig.a.play_once(Script::new().headers().hang());
    rig.a.play_once(Script::new().role().comments_for_ever(ms(100)));

    for reply in rig.calls(&Call::chat(), 3, 3).await {
        assert_refused(&reply, 504, Outcome::FirstTokenTimeout);
        assert_eq!(reply.header("content-type"), Some("application/json"));
        assert_took(reply.total, FIRST_TOKEN);
    }
    wait_for_cancelled(&rig.a, 3).await;
    assert_eq!(rig.b.counts().requests, 0);
}

#[tokio::test]
async fn one_hop_moves_new_calls_off_a_failing_backend() {
    for setup in [Setup::DropIn, Setup::Held] {
        let rig = Scenario::new(Script::error(500)).setup(setup).start().await;

        let replies = rig.call_until("traffic moves", Reply::is_complete).await;

        let (moved, failed) = replies.split_last().unwrap();
        assert_served_by(moved, "b");
        assert_eq!(failed.len(), 3, "{setup:?}");
        assert!(failed.iter().all(|reply| reply.json()["error"]["type"] == "server_error"));
    }
}

#[tokio::test]
async fn drop_in_warns_once_that_it_cannot_route_by_model() {
    let rig = Scenario::new(healthy()).setup(Setup::DropIn).config(wants_the_body()).start().await;

    assert_eq!(count_served_by(&rig.calls(&Call::chat().model("small"), 4, 1).await, "a"), 4);

    let option = "allow_on_headers_stop_iteration";
    rig.envoy.wait_for_log(option).await.unwrap();
    let log = rig.envoy.log();
    let warnings = log.lines().filter(|line| line.contains(option) && line.contains("model"));
    assert_eq!(warnings.count(), 1);
}

#[tokio::test]
async fn no_configuration_at_all_serves_and_reports_by_cluster() {
    for setup in Setup::GUARDED {
        let rig = Scenario::new(healthy())
            .setup(setup)
            .spec(|spec| spec.config = Value::Null)
            .start()
            .await;

        assert_served_by(&rig.chat().await, "a");

        let timeline = rig.timeline(0).await;
        assert_word(&timeline.backend, "a");
        assert_word(&timeline.choice, Choice::EnvoyRoute);
        assert!(span(timeline.deadlines.unwrap().first_token_ms) >= secs(90));
    }
}

#[tokio::test]
async fn slots_apply_to_envoys_own_route_too() {
    let rig = Scenario::new(Script::healthy(4, ms(50)))
        .setup(Setup::DropIn)
        .config(json!({"routing": null, "backends": {"a": null, "gpu": {"cluster": "a", "max_concurrent": 2}}}))
        .start()
        .await;

    assert_eq!(count_served_by(&rig.calls(&Call::chat(), 8, 8).await, "gpu"), 8);
    assert_eq!(rig.a.counts().peak_in_flight, 2);
}
