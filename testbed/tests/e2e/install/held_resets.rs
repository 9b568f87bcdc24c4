//! A backend resets while the filter holds its headers, so Envoy answers past the filter.

use anyhow::Result;
use tokenclock_core::wire::Dialect;

use crate::support::*;

fn held_reset() -> Script {
    Script::new().headers().wait(ms(50)).reset()
}

/// In the held set-up, on any platform.
pub async fn assert_reset_is_an_error_in_each_dialect(proxy: &str, a: &Backend) -> Result<()> {
    let body = json!({"model": "m", "stream": true, "messages": [{}], "input": "x", "inputs": "x"});
    for (dialect, path, place_of_reason) in [
        (Dialect::Chat, "/v1/chat/completions", "/error/code"),
        (Dialect::Responses, "/v1/responses", "/error/code"),
        (Dialect::Anthropic, "/v1/messages?beta=true", "/error/code"),
        (Dialect::Gemini, "/v1/models/m:streamGenerateContent?alt=sse", "/error/details/0/reason"),
        (Dialect::Ollama, "/api/chat", "/code"),
        (Dialect::Tgi, "/generate_stream", "/code"),
        (Dialect::Opaque, "/model/m/converse-stream", "/reason"),
        (Dialect::Opaque, "/v2/chat", "/code"),
        (Dialect::Opaque, "/v1beta/interactions", "/error/code"),
    ] {
        let call = Call::new(dialect, path, body.clone());
        let (held, seen) = both_resets(proxy, a, &call).await?;
        assert_eq!(
            held.json().pointer(place_of_reason),
            Some(&json!("upstream_error")),
            "{held:?}"
        );
        assert_alike(&held, &seen);
    }
    Ok(())
}

/// The replies to a reset behind held headers, and to one that the filter sees and answers itself.
async fn both_resets(proxy: &str, a: &Backend, call: &Call) -> Result<(Reply, Reply)> {
    let client = Client::loopback()?;
    a.play_once(held_reset());
    let held = client.send(proxy, call).await;
    a.play_once(Script::new().reset());
    Ok((held, client.send(proxy, call).await))
}

/// They may differ only in the message's words.
#[track_caller]
fn assert_alike(held: &Reply, seen: &Reply) {
    let without_message = |reply: &Reply| {
        let text = reply.text();
        let (before, rest) = text.split_once("upstream_error: ").expect("a message");
        format!("{before}{}", &rest[rest.find('"').unwrap()..])
    };
    assert_eq!(held.status, Some(503), "{held:?}");
    assert_eq!((held.status, without_message(held)), (seen.status, without_message(seen)));
    for name in ["content-type", header::REASON, header::BACKEND, header::RETRY] {
        assert_eq!(held.header(name), seen.header(name), "{name}");
    }
}

#[tokio::test]
async fn with_one_hop_the_client_gets_the_error_of_its_dialect() -> Result<()> {
    let mapped = json!([
        {"match": "/team/*/\"ask\"*", "dialect": "anthropic"},
        {"match": "/team/*/ask*", "dialect": "ollama"},
        {"match": "/team/*/surveys", "dialect": "none"},
        {"match": "/team/*/talk", "dialect": "cohere"},
        {"match": "/own/api/chat", "dialect": "chat"},
    ]);
    let config = json!({"routing": {"signals": []}, "paths": mapped});
    let rig = Scenario::new(healthy()).setup(Setup::Held).config(config).start().await;
    assert_reset_is_an_error_in_each_dialect(rig.envoy.url(), &rig.a).await?;

    for path in ["/team/7/ask?x=1", "/team/7/talk", "/own/api/chat"] {
        let (held, seen) = both_resets(rig.envoy.url(), &rig.a, &Call::chat().path(path)).await?;
        assert_alike(&held, &seen);
    }
    Ok(())
}

#[tokio::test]
async fn with_two_hops_it_is_retried_after_any_number_of_polls() {
    const POLLS: u32 = 17;
    let rig = Scenario::new(healthy()).without_fallback().start().await;
    (0..POLLS).for_each(|_| rig.a.play_once(Script::loading()));
    rig.a.play_once(held_reset());

    let reply = rig.chat().await;

    assert_served_by(&reply, "a");
    assert_eq!(reply.attempts(), Some(POLLS + 2));
}

#[tokio::test]
async fn the_retries_end_even_if_the_filter_no_longer_counts_them() -> Result<()> {
    let mut rig = Scenario::new(held_reset()).without_fallback().start().await;
    rig.reload(json!({"retry": {"max_attempts": 1}})).await?;
    rig.a.play(Script::new().headers().reset());

    let reply = rig.chat().await;

    assert_refused(&reply, 503, Outcome::UpstreamError);
    let most = 17 + 4 * (reply.total.as_secs() as usize + 1);
    assert!(rig.a.counts().requests <= most, "{:?}", rig.a.counts());
    Ok(())
}
