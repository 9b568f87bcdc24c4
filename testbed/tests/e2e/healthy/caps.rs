//! `max_output_tokens` fails no call that would have been served without it.

use tokenclock::mock::Received;

use super::{assert_nobody_is_blamed, is_limited};
use crate::streams::exchange::call_to;
use crate::streams::samples::SAMPLES;
use crate::support::*;

const CAP: u64 = 4096;

fn capped(setup: Setup) -> Scenario {
    Scenario::new(healthy()).setup(setup).config(json!({"max_output_tokens": CAP}))
}

fn cap_of(request: &Received) -> Option<u64> {
    let places = [
        "/max_completion_tokens",
        "/max_tokens",
        "/max_output_tokens",
        "/generationConfig/maxOutputTokens",
    ];
    let body = request.json();
    places.iter().find_map(|place| body.pointer(place)?.as_u64())
}

fn caps_seen(backend: &Backend) -> Vec<Option<u64>> {
    backend.requests().iter().map(cap_of).collect()
}

/// Like vLLM, refuses a call whose prompt and cap together do not fit in `context` tokens.
fn serve_with_context(backend: &Backend, context: u64, answer: Script) {
    backend.play_with(move |request| {
        let needed = request.body.len() as u64 / 4 + cap_of(request).unwrap_or(0);
        if needed > context { Script::context_length() } else { answer.clone() }
    });
}

fn with_prompt(call: Call, tokens: usize) -> Call {
    call.prompt("the ".repeat(tokens))
}

#[tokio::test]
async fn two_hops_send_a_refused_call_again_without_the_added_cap() {
    let rig = capped(Setup::TwoHops).start().await;
    let paths = ["/v1/chat/completions", "/v1/responses", "/v1/models/m:streamGenerateContent"];
    for (index, path) in paths.into_iter().enumerate() {
        let sample = SAMPLES.iter().find(|sample| sample.path == path).unwrap();
        let answer = Script::new().header("content-type", sample.content_type).raw(sample.body);
        serve_with_context(&rig.a, 8192, answer);
        let call = with_prompt(call_to(path), 5000);

        assert_served_by(&rig.call(&call).await, "a");

        assert_eq!(caps_seen(&rig.a)[2 * index..], [Some(CAP), None], "{path}");
        assert!(rig.a.requests()[2 * index + 1].body == call.payload(), "{path}");
        let timelines = rig.timelines(2 * index + 2).await;
        let served = timelines.iter().rfind(|timeline| timeline.outcome == "ok").unwrap();
        assert_eq!(served.limited, ["cap_not_added"], "{path}");
    }
}

#[tokio::test]
async fn they_do_so_for_any_context_and_however_often_it_happens() {
    let rig = capped(Setup::TwoHops).start().await;
    serve_with_context(&rig.a, 6000, healthy());

    for call in [Call::chat(), Call::chat().non_streaming()] {
        let replies = rig.calls(&with_prompt(call, 2500), 40, 8).await;
        assert_eq!(count_served_by(&replies, "a"), 40);
    }

    assert_nobody_is_blamed(&rig).await;
}

#[tokio::test]
async fn a_call_that_is_too_long_by_itself_gets_the_backends_own_refusal() {
    let rig = capped(Setup::TwoHops).without_fallback().start().await;
    serve_with_context(&rig.a, 8192, healthy());
    let own_cap = with_prompt(Call::chat(), 5000).set("max_tokens", 4000);

    for call in [with_prompt(Call::chat(), 9000), own_cap] {
        let reply = rig.call(&call).await;
        assert_eq!(reply.status, Some(400), "{reply:?}");
        assert!(reply.text().contains("context length"), "{reply:?}");
    }

    assert_eq!(caps_seen(&rig.a), [Some(CAP), None, Some(4000)]);
}

#[tokio::test]
async fn where_nothing_is_retried_a_cap_that_may_not_fit_is_left_out() {
    for setup in Setup::GUARDED {
        let rig = capped(setup).config(json!({"retry": {"max_attempts": 1}})).start().await;
        let calls = [(8192, 100), (8192, 5000), (32_768, 30_000), (131_072, 45_000)];
        for (index, (context, prompt)) in calls.into_iter().enumerate() {
            serve_with_context(&rig.a, context, healthy());

            assert_served_by(&rig.call(&with_prompt(Call::chat(), prompt)).await, "a");

            let says_so = is_limited(&rig.timeline(index).await, "cap_not_added");
            assert_eq!(says_so, prompt as u64 + CAP > context, "{setup:?}, {prompt} tokens");
        }
        assert_eq!(caps_seen(&rig.a), [Some(CAP), None, None, Some(CAP)], "{setup:?}");
    }
}
