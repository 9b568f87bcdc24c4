//! Any change to a signed request could get it refused, so none is made.

use tokenclock::mock::Received;

use crate::streams::exchange::{Case, patient, play};
use crate::streams::frames::{CONTENT_TYPE, converse};
use crate::streams::samples::CHAT;
use crate::support::*;

type Header = (&'static str, &'static str);

const AWS: Header = (
    "authorization",
    "AWS4-HMAC-SHA256 Credential=KEY/20260101/us-east-1/bedrock/aws4_request, \
     SignedHeaders=accept-encoding;content-length;host, Signature=5d67",
);

const SIGNATURES: [Header; 8] = [
    AWS,
    ("authorization", "AWS4-ECDSA-P256-SHA256 Credential=KEY, SignedHeaders=host, Signature=30"),
    ("authorization", "TC3-HMAC-SHA256 Credential=KEY, SignedHeaders=host, Signature=5d67"),
    ("authorization", "HMAC-SHA256 Credential=KEY&SignedHeaders=host&Signature=XWc="),
    ("authorization", r#"Signature version="1",keyId="k",headers="host",signature="XWc=""#),
    ("authorization", r#"hmac username="k", headers="accept-encoding", signature="XWc=""#),
    ("signature-input", r#"sig1=("@path" "accept-encoding");keyid="k""#),
    ("content-digest", "sha-256=:XWc=:"),
];

/// The filter would change these in a request that is not signed.
const CHANGEABLE: [Header; 2] = [("accept-encoding", "gzip, deflate"), (header::BUDGET, "50s")];

fn changes() -> Value {
    json!({"max_output_tokens": 64, "backends": {"a": {"model": "small"}, "b": {"model": "small"}}})
}

struct Signed {
    path: String,
    headers: Vec<Header>,
    call: Call,
}

impl Signed {
    fn new(path: &str, call: Call, signature: Option<Header>) -> Self {
        let headers: Vec<_> = CHANGEABLE.into_iter().chain(signature).collect();
        let call = headers.iter().fold(call, |call, (name, value)| call.header(*name, value));
        Self { path: path.into(), headers, call: call.path(path) }
    }

    #[track_caller]
    fn assert_arrived_unchanged(&self, received: &Received) {
        assert_eq!((&received.path, &received.body), (&self.path, &self.call.payload()));
        let length = received.body.len().to_string();
        for (name, value) in self.headers.iter().copied().chain([("content-length", &*length)]) {
            assert_eq!(received.header(name), Some(value), "{name} of {received:?}");
        }
    }
}

/// Each request, and the case that answers it.
fn requests() -> (Vec<Signed>, Vec<Case>) {
    let chat = |path: &str, signature| {
        let signed = Signed::new(path, Call::chat(), signature);
        let case = Case::new(format!("{path} {signature:?}"), CHAT.body).call(signed.call.clone());
        (signed, case)
    };
    let case = Case::at(converse().path, CONTENT_TYPE, converse().body());
    let bedrock = Signed::new(converse().path, case.call.clone(), Some(AWS));
    let case = case.call(bedrock.call.clone());
    let in_url = "/v1/chat/completions?X-Amz-SignedHeaders=accept-encoding&X-Amz-Signature=5d67";
    let in_headers = SIGNATURES.map(|signature| chat(CHAT.path, Some(signature)));
    in_headers.into_iter().chain([chat(in_url, None), (bedrock, case)]).unzip()
}

#[tokio::test]
async fn a_signed_request_is_never_changed_and_its_timeline_says_what_was_left_undone() {
    let (requests, cases) = requests();
    for setup in Setup::GUARDED {
        for (config, wants_changes) in [(json!({}), false), (changes(), true)] {
            let rig = patient(setup).config(config).start().await;
            for exchange in play(&rig, &cases, 16).await {
                exchange.assert_healthy();
                requests[exchange.index].assert_arrived_unchanged(&exchange.received);
                assert_eq!(exchange.is_limited("request_signed"), wants_changes, "{exchange}");
            }
        }
    }
}

#[tokio::test]
async fn a_signed_request_fails_over_unchanged() {
    let rig = Scenario::new(Script::error(503)).config(changes()).start().await;
    let signed = Signed::new(CHAT.path, Call::chat(), Some(AWS));

    assert_served_by(&rig.call(&signed.call).await, "b");

    signed.assert_arrived_unchanged(&rig.b.requests()[0]);
}

#[tokio::test]
async fn a_key_that_only_looks_like_a_signature_does_not_lift_the_cap() {
    let rig = Scenario::new(healthy()).config(changes()).start().await;
    let call = Call::chat().header("authorization", "Bearer sk-hmac-signature");

    assert_served_by(&rig.call(&call).await, "a");

    assert_eq!(rig.a.requests()[0].json()["max_completion_tokens"], 64);
}
