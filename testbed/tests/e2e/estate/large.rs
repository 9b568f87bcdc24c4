//! A large prompt is an ordinary call, up to `max_request_size`.

use bytes::Bytes;
use futures_util::stream;
use tokenclock::client::time;

use super::*;

/// Just over what Envoy buffers by default.
const LARGE: usize = 1_100_000;
const HUGE: usize = 20_000_000;

#[derive(Clone, Copy, Debug)]
struct Framing {
    http2: bool,
    declared: bool,
}

const FRAMINGS: [Framing; 4] = [
    Framing { http2: false, declared: true },
    Framing { http2: false, declared: false },
    Framing { http2: true, declared: true },
    Framing { http2: true, declared: false },
];

/// The official Python client writes its keys in this order.
fn model_last(bytes: usize, model: &str) -> Bytes {
    let prompt = "word ".repeat(bytes / 5);
    format!(
        r#"{{"messages":[{{"role":"user","content":"{prompt}"}}],"model":"{model}","stream":true}}"#
    )
    .into()
}

impl Framing {
    fn send(self, rig: &Rig, body: &Bytes) -> tokio::task::JoinHandle<Reply> {
        let client = tokenclock::http::loopback_builder();
        let client = if self.http2 { client.http2_prior_knowledge() } else { client };
        let url = format!("{}/v1/chat/completions", rig.envoy.url());
        let request = client.build().unwrap().post(url).header("x-tenant", "acme");
        let pieces: Vec<_> =
            body.chunks(50_000).map(|it| std::io::Result::Ok(body.slice_ref(it))).collect();
        let request = match self.declared {
            true => request.body(body.clone()),
            false => request.body(reqwest::Body::wrap_stream(stream::iter(pieces))),
        };
        tokio::spawn(async move { time(request, &Call::chat().leave_after(secs(60))).await })
    }
}

/// Takes a slot on `b` until it is aborted.
async fn occupy_b(rig: &Rig) -> tokio::task::JoinHandle<Reply> {
    rig.b.play_once(Script::silent());
    let call = rig.spawn(&of_tenant("acme").model("coder"));
    wait_for_in_flight(&rig.b, 1).await;
    call
}

async fn assert_routed(rig: &Rig, body: &Bytes, framing: Framing) {
    assert_served_by(&framing.send(rig, body).await.unwrap(), "b");
    assert!(last_request(&rig.b).body == body, "{framing:?}: the body was changed");
}

#[tokio::test]
async fn it_is_routed_by_a_model_that_stands_last() {
    for setup in [Setup::Held, Setup::TwoHops] {
        for mode in ["enforce", "observe"] {
            let file = coder_on_b(json!({"mode": mode}));
            let rig = generated(Script::error(404), file).setup(setup).start().await;
            let body = model_last(LARGE, "coder");

            for framing in FRAMINGS {
                let reply = framing.send(&rig, &body).await.unwrap();
                assert!(reply.is_complete(), "{setup:?}, {mode}, {framing:?}: {reply:?}");
                assert!(last_request(&rig.b).body == body, "{framing:?}: the body was changed");
            }
        }
    }
}

/// The call waits for its tenant's one slot, fails on `b`, and is served by `a` as `spare`.
async fn assert_queued_retried_and_renamed(rig: &Rig, bytes: usize) {
    let (body, renamed) = (model_last(bytes, "coder"), model_last(bytes, "spare"));
    for framing in FRAMINGS {
        let ahead = occupy_b(rig).await;
        let call = framing.send(rig, &body);
        wait_for_queued(rig, 1).await;
        ahead.abort();

        let reply = call.await.unwrap();

        assert_served_by(&reply, "a");
        assert_eq!(reply.attempts(), Some(2), "{framing:?}");
        assert!(last_request(&rig.b).body == body, "{framing:?}: b got another body");
        assert!(last_request(&rig.a).body == renamed, "{framing:?}: a got another body");
    }
}

fn with_a_fallback_for_failing_b() -> Scenario {
    let mut file = coder_on_b(json!({
        "backends": {"a": {"model": "spare"}},
        "admission": {"tenant_header": "x-tenant", "max_per_tenant": 1},
    }));
    // With no signals, `b` stays the first choice however often it fails.
    file["rules"][0]["routing"] = json!({"prefer": ["b"], "fallback": ["a"], "signals": []});
    generated(healthy(), file).b(Script::error(500))
}

#[tokio::test]
async fn it_is_queued_retried_and_renamed() {
    let rig = with_a_fallback_for_failing_b().start().await;
    assert_queued_retried_and_renamed(&rig, LARGE).await;
}

#[tokio::test]
async fn so_is_one_of_twenty_megabytes() {
    let rig = with_a_fallback_for_failing_b().alone().start().await;
    assert_queued_retried_and_renamed(&rig, HUGE).await;
    rig.stop();

    let rig = generated(healthy(), coder_on_b(json!({}))).setup(Setup::Held).alone().start().await;
    let body = model_last(HUGE, "coder");
    for framing in FRAMINGS {
        assert_routed(&rig, &body, framing).await;
    }
}

#[tokio::test]
async fn past_the_limit_it_is_refused_unless_its_model_came_first() {
    for setup in [Setup::Held, Setup::TwoHops] {
        let file = coder_on_b(json!({"max_request_size": "2MiB"}));
        let rig = generated(healthy(), file).setup(setup).start().await;

        for framing in FRAMINGS {
            let reply = framing.send(&rig, &model_last(3_000_000, "coder")).await.unwrap();
            assert_refused(&reply, 413, Outcome::RequestTooLarge);
        }
        assert_eq!([rig.a.counts().requests, rig.b.counts().requests], [0, 0]);

        let at_the_limit = model_last((2 << 20) - 100, "coder");
        let padding = vec![b' '; (2 << 20) - at_the_limit.len()];
        let at_the_limit = [padding.into(), at_the_limit].concat().into();
        let model_first = Call::chat().model("coder").prompt("word ".repeat(600_000)).payload();
        for framing in FRAMINGS {
            assert_routed(&rig, &at_the_limit, framing).await;
            assert_routed(&rig, &model_first, framing).await;
        }
    }
}

#[tokio::test]
async fn the_bytes_of_all_waiting_calls_have_a_limit() {
    let file = coder_on_b(json!({
        "backends": {"b": {"max_concurrent": 1}},
        "max_request_size": "2MiB",
        "admission": {"max_queued_size": "3MiB"},
    }));
    let rig = generated(healthy(), file).start().await;
    let body = model_last(LARGE, "coder");

    // The second round shows that the first gave its bytes back.
    for pair in FRAMINGS.chunks(2) {
        let ahead = occupy_b(&rig).await;
        let mut waiting: Vec<_> = pair.iter().map(|framing| framing.send(&rig, &body)).collect();
        wait_for_queued(&rig, 2).await;

        for framing in pair {
            assert_refused(&framing.send(&rig, &body).await.unwrap(), 429, Outcome::QueueFull);
        }

        // A client that leaves makes room.
        waiting.remove(0).abort();
        wait_for_queued(&rig, 1).await;
        waiting.push(pair[0].send(&rig, &body));
        waiting.push(rig.spawn(&Call::chat().model("coder")));
        wait_for_queued(&rig, 3).await;
        ahead.abort();
        for call in waiting {
            assert_served_by(&call.await.unwrap(), "b");
        }
        wait_for_in_flight(&rig.b, 0).await;
    }
}

/// Passed on, it could be answered by the wrong model.
#[tokio::test]
async fn observing_too_refuses_a_body_past_the_limit_that_hides_its_model() {
    let file = coder_on_b(json!({"mode": "observe", "max_request_size": "2MiB"}));
    let rig = generated(healthy(), file).start().await;
    let body = model_last(3_000_000, "mock");

    for framing in FRAMINGS {
        let reply = framing.send(&rig, &body).await.unwrap();

        assert_refused(&reply, 413, Outcome::RequestTooLarge);
    }
}
