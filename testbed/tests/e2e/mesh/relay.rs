//! The relay, with both hops in the gateway's Envoy.

use anyhow::Result;
use tokenclock::envoy::{Envoy, Launch};

use super::model::{Kubernetes, Manifests, SecurityPolicy, items, manager_of, text};
use super::{assert_no_trap, assert_own_path_and_key, backends_file, gateway_for, istio};
use crate::install::relay::{WHOLE, breaks, the_rest};
use crate::install::{clients, estate};
use crate::support::*;

/// `a` is a Service, and `b` a hosted service that continues.
fn file(a: &Backend, b: &Backend) -> Value {
    let mut file = backends_file(a, b);
    file["backends"]["a"]["url"] = json!("http://vllm:8000");
    file["backends"]["b"]["continuation"] = json!("continue_final_message");
    file["deadlines"] = json!({"first_token": "20s", "stall": "10s", "total": "60s"});
    file["rules"] =
        json!([{"match": {"headers": {"x-hedge": "yes"}}, "hedge": {"after": "300ms"}}]);
    file
}

/// The file asks for a continuation, so no `--setup` is needed.
async fn relays(mesh: &str, names_by_port: bool) -> Result<()> {
    let _seat = seats::one().await;
    let (a, b) = (Backend::start("a", breaks()).await?, Backend::start("b", the_rest()).await?);
    let mut kubernetes = Kubernetes::new().with_service("vllm", std::slice::from_ref(&a));
    kubernetes.names_by_port = names_by_port;
    let envoy = gateway_for(mesh, &file(&a, &b), &kubernetes).await?;
    assert_no_trap(&[&envoy]).await?;
    let client = Client::loopback()?;

    let forged = estate::call_with_internal_headers()
        .header(header::RELAY, "62s/forged")
        .header(header::BACKEND, "b")
        .header("authorization", "Bearer mine");
    for client in [&client, &Client::loopback_http2()?] {
        let reply = client.send(envoy.url(), &forged).await;
        assert!(reply.is_complete() && content(&reply) == WHOLE, "{reply:?}");
        assert_own_path_and_key(&b);
        assert_eq!(estate::last_headers(&b), ["authorization", "x-own"]);
    }

    a.play(Script::silent());
    b.play(healthy());
    let hedged = client.send(envoy.url(), &Call::chat().header("x-hedge", "yes")).await;
    assert_served_by(&hedged, "b");
    wait_for_cancelled(&a, 1).await;

    let timelines = envoy.wait_for_timelines(6).await?.into_iter();
    let mut attempts =
        Vec::from_iter(timelines.map(|it| format!("{} {}", it.kind.unwrap(), it.outcome)));
    attempts.sort();
    attempts.dedup();
    assert_eq!(
        attempts,
        ["continuation ok", "first superseded", "first upstream_error", "hedge ok"]
    );

    // A call that does not stream is retried by the front route, even a large one.
    a.play(Script::error(500).wait(ms(1)));
    b.play(Script::new().json(&json!({"choices": []})));
    let plain = Call::chat().set("stream", false).prompt("x".repeat(3 << 20));
    let reply = client.send(envoy.url(), &plain).await;
    assert_eq!((reply.status, reply.backend()), (Some(200), Some("b")), "{reply:?}");

    let routes = envoy.admin("/config_dump").await?;
    assert!(routes.contains(r#""idle_timeout": "62s""#), "no route ends the calls of a dead VM");
    clients::assert_websocket_passes(envoy.url(), &a).await?;
    a.play(healthy());
    clients::assert_odd_names_pass(envoy.url(), &a).await?;
    clients::assert_an_invalid_request_fails_alone(envoy.url(), &a).await
}

#[tokio::test]
async fn istio_continues_and_hedges() -> Result<()> {
    relays("istio", false).await
}

#[tokio::test]
async fn envoy_gateway_continues_and_hedges() -> Result<()> {
    relays("envoy-gateway", false).await
}

/// K7.
#[tokio::test]
async fn envoy_gateway_continues_and_hedges_with_its_newer_names() -> Result<()> {
    relays("envoy-gateway", true).await
}

#[tokio::test]
async fn no_patch_opens_a_way_past_a_security_policy() -> Result<()> {
    let _seat = seats::one().await;
    let (a, b) = (Backend::start("a", healthy()).await?, Backend::start("b", healthy()).await?);
    let (client, admitted) = (Client::loopback()?, Call::chat().header("x-pass", "1"));
    for args in ["envoy-gateway --setup held", "envoy-gateway --setup relay"] {
        let mut kubernetes = Kubernetes::new().with_service("vllm", std::slice::from_ref(&a));
        kubernetes.security_policy = Some(SecurityPolicy::Requires("x-pass"));
        let envoy = gateway_for(args, &file(&a, &b), &kubernetes).await?;
        assert_eq!(client.send(envoy.url(), &Call::chat()).await.status, Some(403), "{args}");
        assert_served_by(&client.send(envoy.url(), &admitted).await, "a");

        kubernetes.security_policy = Some(SecurityPolicy::Broken);
        let envoy = gateway_for(args, &file(&a, &b), &kubernetes).await?;
        assert_eq!(client.send(envoy.url(), &admitted).await.status, Some(500), "{args}");
    }
    assert_eq!((a.counts().requests, b.counts().requests), (2, 0));
    Ok(())
}

/// Istio's filter reads the protocol of the route's cluster, and the stand-in cannot run it.
#[tokio::test]
async fn istio_names_a_backends_protocol_only_after_the_filter_has_chosen_it() -> Result<()> {
    let file = json!({"backends": {"a": {"url": "http://a"}, "b": {"url": "https://b.example", "http2": true}}});
    for setup in ["held", "two-hops", "relay"] {
        let manifests = Manifests::generate(&format!("istio --setup {setup}"), &file).await?;
        let mut resources = istio::gateway_resources(&manifests, &Kubernetes::new());
        let guarded = manager_of(resources.listeners.last_mut().unwrap());
        let mut names = Vec::from_iter(items(&guarded["http_filters"]).map(|it| text(&it["name"])));
        names.retain(|name| ["tokenclock", "istio.alpn"].contains(name));
        assert_eq!(names, ["tokenclock", "istio.alpn"], "{setup}");
    }
    Ok(())
}

/// K3. When the pod ends, Istio's agent asks Envoy for a graceful drain.
#[tokio::test]
async fn an_answer_is_still_continued_while_istios_gateway_drains() -> Result<()> {
    let _seat = seats::one().await;
    let hangs = Script::new().role().text("One").text(" two").hang();
    let (a, b) = (Backend::start("a", hangs).await?, Backend::start("b", the_rest()).await?);
    let kubernetes = Kubernetes::new().with_service("vllm", std::slice::from_ref(&a));
    let mut file = file(&a, &b);
    file["deadlines"]["stall"] = json!("4s");
    let manifests = Manifests::generate("istio", &file).await?;
    let annotations = &manifests.spec("Deployment")["template"]["metadata"]["annotations"];
    let config: Value = serde_json::from_str(text(&annotations["proxy.istio.io/config"]))?;
    let seconds = text(&config["drainDuration"]).trim_end_matches('s');
    let args = ["--drain-strategy", "immediate", "--drain-time-s", seconds];
    let launch = Launch { args: args.map(Into::into).into(), ..Launch::default() };
    let bootstrap = istio::gateway(&manifests, &kubernetes);
    let envoy = seats::in_turn(Envoy::start_raw(&bootstrap, &launch)).await?;

    let admin = tokenclock::http::loopback_builder().build()?;
    let drain_before_the_stall = async {
        wait_for_in_flight(&a, 1).await;
        let drain = admin.post(format!("{}/drain_listeners?graceful", envoy.admin_url()));
        drain.send().await?.error_for_status()?;
        assert_eq!(b.counts().requests, 0);
        anyhow::Ok(())
    };
    let (client, call) = (Client::loopback()?, Call::chat());
    let (reply, drained) = tokio::join!(client.send(envoy.url(), &call), drain_before_the_stall);
    drained?;
    assert!(reply.is_complete() && content(&reply) == WHOLE, "{reply:?}");
    Ok(())
}
