//! Only a stream is asked to come uncompressed, so that its events can be read.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use tokenclock_core::wire::Dialect;

use crate::streams::exchange::{Case, patient, play};
use crate::streams::samples::{CHAT, JSON, SSE};
use crate::support::*;

const CODINGS: &str = "gzip, deflate, br";
const SMALL: usize = 10;
const LARGE: usize = 100_000;

pub fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// A call that does not stream, with a prompt of `bytes`, and its compressed answer.
fn whole(path: &str, accept: &str, bytes: usize) -> Case {
    let body = json!({"model": "m", "prompt": "word ".repeat(bytes / 5), "stream": false});
    let call = Call::new(Dialect::Opaque, path, body);
    let case = Case::at(path, JSON, gzip(br#"{"choices":[]}"#));
    Case { name: format!("{bytes} bytes to {path}, accepting {accept}"), ..case }
        .call(call.header("accept", accept).header("accept-encoding", CODINGS))
        .then(|script| script.header("content-encoding", "gzip"))
}

async fn assert_compression_is_kept(setup: Setup, cases: &[Case]) {
    let rig = patient(setup).start().await;
    for exchange in play(&rig, cases, 8).await {
        exchange.assert_healthy();
        assert_eq!(exchange.received.header("accept-encoding"), Some(CODINGS), "{exchange}");
        assert_eq!(exchange.reply.header("content-encoding"), Some("gzip"), "{exchange}");
    }
}

#[tokio::test]
async fn a_call_that_does_not_stream_keeps_its_compression_at_any_size() {
    let paths = [
        CHAT.path,
        "/v1/messages",
        "/v1/responses",
        "/api/chat",
        "/v1/models/m:generateContent",
        "/model/m/converse",
    ];
    let mut cases: Vec<_> = paths.map(|path| whole(path, JSON, SMALL)).into();
    cases.extend(paths.map(|path| whole(path, "*/*", LARGE)));
    cases.push(whole(CHAT.path, JSON, 1_200_000));
    for setup in Setup::GUARDED {
        assert_compression_is_kept(setup, &cases).await;
    }
}

/// curl, `fetch` and Python's `requests` accept anything. Only the body then says that the call does
/// not stream, and the drop-in set-up sends the headers on before it has seen that.
#[tokio::test]
async fn so_does_a_small_one_from_a_client_that_accepts_anything() {
    for setup in [Setup::Held, Setup::TwoHops] {
        assert_compression_is_kept(setup, &[whole(CHAT.path, "*/*", SMALL)]).await;
    }
}

#[tokio::test]
async fn a_stream_is_asked_to_come_uncompressed() {
    let streaming = |accept: &str, bytes: usize| {
        let call = Call::chat().prompt("word ".repeat(bytes / 5)).header("accept", accept);
        Case::new(format!("{bytes} bytes, accepting {accept}"), CHAT.body)
            .call(call.header("accept-encoding", CODINGS))
    };
    for setup in Setup::GUARDED {
        let mut cases = vec![streaming(SSE, SMALL), streaming(SSE, LARGE)];
        // The official SDKs accept JSON even for a stream, which then only the body shows.
        if setup.holds_headers() {
            cases.push(streaming(JSON, SMALL));
        }
        let rig = patient(setup).start().await;
        for exchange in play(&rig, &cases, 8).await {
            exchange.assert_healthy();
            assert_eq!(exchange.received.header("accept-encoding"), Some("identity"), "{exchange}");
        }
    }
}
