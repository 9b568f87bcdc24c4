//! The headers that clients and servers send beside those that a case needs: usual ones, odd ones,
//! and signatures.

use std::net::SocketAddr;

use fastrand::Rng;
use hyper::Version;

use super::super::case::{Case, Kind, Message};
use super::{one_in, pick};

/// Each group is sent together or not at all.
type Groups = &'static [&'static [(&'static str, &'static [u8])]];

const OF_REQUESTS: Groups = &[
    &[("user-agent", b"OpenAI/Python 2.8.1"), ("x-stainless-read-timeout", b"600")],
    &[("user-agent", b"Anthropic/JS 0.70.0"), ("x-stainless-timeout", b"600")],
    &[("x-stainless-read-timeout", b"NOT_GIVEN"), ("x-stainless-retry-count", b"1")],
    &[("x-api-key", b"key-1"), ("anthropic-beta", b"one"), ("anthropic-beta", b"two")],
    &[("origin", b"https://app.example.com"), ("cookie", b"a=1; b=2")],
    &[("cookie", b"c=3"), ("cookie", b"d=4")],
    &[("x-request-id", b"id-given")],
    &[("traceparent", b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01")],
    &[("x-forwarded-for", b"203.0.113.7, 10.0.0.2"), ("x-forwarded-proto", b"https")],
    &[("via", b"1.1 edge"), ("forwarded", b"for=\"[2001:db8::1]\"")],
    &[("idempotency-key", b"k-1"), ("if-none-match", b"W/\"1\""), ("range", b"bytes=0-")],
    &[("x-envoy-retry-on", b"5xx,retriable-4xx"), ("x-envoy-max-retries", b"2")],
    // From a client that passes on all it gets, as another gateway may.
    &[("x-tokenclock-backend", b"b"), ("x-envoy-attempt-count", b"2")],
];

const OF_HTTP1_REQUESTS: Groups = &[
    &[("connection", b"close")],
    &[("connection", b"keep-alive"), ("keep-alive", b"timeout=5")],
    &[("connection", b"x-hop"), ("x-hop", b"1")],
    // Java's client offers this with every request.
    &[("connection", b"Upgrade, HTTP2-Settings"), ("upgrade", b"h2c"), ("http2-settings", b"AAI")],
];

const OF_REPLIES: Groups = &[
    &[("server", b"uvicorn"), ("date", b"Wed, 01 Jan 2020 00:00:00 GMT")],
    &[("cache-control", b"no-cache"), ("x-accel-buffering", b"no")],
    &[("set-cookie", b"a=1; Path=/"), ("set-cookie", b"b=2; HttpOnly")],
    &[("access-control-allow-origin", b"*"), ("vary", b"origin"), ("vary", b"accept-encoding")],
    &[("server-timing", b"db;dur=53"), ("openai-processing-ms", b"53")],
    &[("x-request-id", b"req-given"), ("x-ratelimit-remaining-tokens", b"0")],
    &[("x-should-retry", b"false"), ("etag", b"\"1\"")],
    // From a backend that is behind another proxy with this filter.
    &[("x-tokenclock-backend", b"far"), ("x-tokenclock-attempts", b"2")],
    &[("x-tokenclock-retry", b"reset")],
];

const ODD: Groups = &[
    &[("x-empty", b"")],
    &[("x-title", b"caf\xe9 \xff")],
    &[("x-title", "川\tand  spaces".as_bytes())],
    &[("x_under_score", b"1"), ("x.dot!", b"1")],
    &[("x-twice", b"1"), ("x-twice", b"1"), ("x-twice", b"0")],
];

/// Envoy refuses more than 100 headers or 60 KiB of them. These leave room for the test's own few.
const MOST_HEADERS: usize = 94;
const LONGEST_VALUE: usize = 56 << 10;

pub fn add(case: &mut Case, rng: &mut Rng, backend: SocketAddr) {
    if !one_in(rng, 4) {
        let offers = ["gzip, deflate", "gzip, deflate, br, zstd", "gzip", "identity", "*", ""];
        case.request.add("accept-encoding", pick(rng, &offers));
    }
    add_some(&mut case.request, OF_REQUESTS, rng);
    if case.client_version != Version::HTTP_2 && case.kind != Kind::WebSocket && one_in(rng, 3) {
        add_group(&mut case.request, pick(rng, OF_HTTP1_REQUESTS));
    }
    add_some(&mut case.reply, OF_REPLIES, rng);

    let is_bedrock = case.target.starts_with("/model/");
    if one_in(rng, if is_bedrock { 2 } else { 8 }) {
        // A signature covers the host that will check it.
        case.request.add("host", backend.to_string());
        sign(case, rng);
    } else {
        case.request.add("host", pick(rng, &["llm.example.com", "LLM.internal:8080", "[::1]:80"]));
        case.request.add("authorization", "Bearer key-1");
    }
    add_odd(&mut case.request, rng);
    add_odd(&mut case.reply, rng);
}

fn add_group(message: &mut Message, group: &[(&str, &[u8])]) {
    group.iter().for_each(|(name, value)| message.add(name, value));
}

fn add_some(message: &mut Message, groups: Groups, rng: &mut Rng) {
    groups.iter().filter(|_| one_in(rng, 8)).for_each(|group| add_group(message, group));
}

fn add_odd(message: &mut Message, rng: &mut Rng) {
    add_some(message, ODD, rng);
    match rng.u32(..30) {
        0 => message.add("x-long", "t".repeat(rng.usize(4 << 10..LONGEST_VALUE))),
        1 => {
            (message.headers.len()..MOST_HEADERS).for_each(|n| message.add(&format!("x-{n}"), "1"))
        }
        _ => {}
    }
}

/// Nothing checks the signature's value. It stays valid if all that it covers arrives unchanged.
fn sign(case: &mut Case, rng: &mut Rng) {
    const DATE: &str = "20260101T000000Z";
    const SCOPE: &str = "AKIDEXAMPLE/20260101/us-east-1/bedrock/aws4_request";
    let request = &mut case.request;
    request.add("x-amz-date", DATE);
    let covered =
        ["accept", "accept-encoding", "content-length", "content-type", "host", "x-amz-date"];
    let head = request.head();
    case.signed_headers = covered.into_iter().filter(|name| head.contains_key(*name)).collect();
    let (names, signature) = (&case.signed_headers, "5d67".repeat(16));
    match rng.u32(..8) {
        0 => {
            let joiner = if case.target.contains('?') { '&' } else { '?' };
            case.target += &format!(
                "{joiner}X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential={}&X-Amz-Date={DATE}\
                 &X-Amz-SignedHeaders={}&X-Amz-Signature={signature}",
                SCOPE.replace('/', "%2F"),
                names.join("%3B"),
            );
        }
        // RFC 9421, and the draft before it.
        1 => {
            request
                .add("signature-input", format!("sig=(\"{}\");keyid=\"k\"", names.join("\" \"")));
            request.add("signature", format!("sig=:{signature}:"));
        }
        2 => {
            let parts = format!("headers=\"{}\",signature=\"{signature}\"", names.join(" "));
            request.add("authorization", format!("Signature version=\"1\",keyId=\"k\",{parts}"));
        }
        other => {
            let scheme = if other == 3 { "AWS4-ECDSA-P256-SHA256" } else { "AWS4-HMAC-SHA256" };
            let parts = format!("SignedHeaders={}, Signature={signature}", names.join(";"));
            request.add("authorization", format!("{scheme} Credential={SCOPE}, {parts}"));
        }
    }
}
