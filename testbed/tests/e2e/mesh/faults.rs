//! What a mesh does by itself when a backend or the module is missing.

use anyhow::Result;

use super::model::{Kubernetes, Manifests};
use super::{gateway, gateway_for, istio, start};
use crate::support::*;

const ONE_PROXY: [&str; 6] = [
    "istio --setup drop-in",
    "istio --setup held",
    "istio --setup relay",
    "envoy-gateway --setup drop-in",
    "envoy-gateway --setup held",
    "envoy-gateway --setup relay",
];

async fn brief(name: &str) -> Result<Backend> {
    Backend::start(name, Script::healthy(1, ms(0))).await
}

/// K2. With one hop the first calls fail, until the backend's health has followed.
#[tokio::test]
async fn a_fallback_answers_for_a_service_with_no_ready_pod() -> Result<()> {
    let _seat = seats::one().await;
    let (a, b) = (brief("a").await?, brief("b").await?);
    a.stop().await;
    let kubernetes = Kubernetes::new().with_unready_service("vllm", &a);
    let file = json!({
        "backends": {"a": {"url": "http://vllm:8000"}, "b": {"url": b.url()}},
        "routing": {"probe_interval": "10m"},
    });
    let client = Client::loopback()?;
    for args in ONE_PROXY {
        let envoy = gateway_for(args, &file, &kubernetes).await?;
        let mut replies = Vec::new();
        for _ in 0..40 {
            replies.push(client.send(envoy.url(), &Call::chat()).await);
        }
        let lost = if args.ends_with("relay") { 0 } else { 3 };
        assert_eq!(
            count_served_by(&replies[lost..], "b"),
            40 - lost,
            "{args}: {:?}",
            replies[lost]
        );
    }
    Ok(())
}

/// K6. Istio sends no host for a pod that is not ready.
#[tokio::test]
async fn a_call_waits_for_the_model_of_a_pod_that_is_not_ready() -> Result<()> {
    let _seat = seats::one().await;
    let pod = brief("a").await?;
    let sidecar = "upstream connect error or disconnect/reset before headers. reset reason: remote \
                   connection failure, transport failure reason: delayed connect error: Connection refused";
    pod.play(Script::new().status(503).header("content-type", "text/plain").body(sidecar));
    let file = json!({
        "backends": {"a": {"url": "http://vllm:8000", "refused_means_loading": true}},
        "deadlines": {"model_load": "3s"},
    });
    let mut reasons = Vec::new();
    for kubernetes in [
        Kubernetes::new().with_unready_service("vllm", &pod),
        Kubernetes::new().with_service("vllm", std::slice::from_ref(&pod)),
    ] {
        let envoy = gateway_for("istio --setup relay", &file, &kubernetes).await?;
        let reply = Client::loopback()?.send(envoy.url(), &Call::chat()).await;
        reasons.push(reply.header(header::REASON).and_then(Outcome::parse));
    }
    assert_eq!(reasons, [Some(Outcome::ModelLoadTimeout); 2]);
    Ok(())
}

/// K5.
#[tokio::test]
async fn on_failure_decides_what_istio_serves_without_the_module() -> Result<()> {
    let _seat = seats::one().await;
    let a = brief("a").await?;
    let kubernetes = Kubernetes { download_fails: true, ..Kubernetes::new() };
    for setup in ["drop-in", "held", "relay"] {
        for (on_failure, status) in [("open", 200), ("reload", 403)] {
            let file =
                json!({"backends": {"a": {"url": a.url()}}, "proxy": {"on_failure": on_failure}});
            let envoy = gateway_for(&format!("istio --setup {setup}"), &file, &kubernetes).await?;
            let reply = Client::loopback()?.send(envoy.url(), &Call::chat()).await;
            assert_eq!(reply.status, Some(status), "{setup}, {on_failure}: {reply:?}");
            assert_eq!(reply.is_complete(), status == 200, "{setup}, {on_failure}: {reply:?}");
        }
    }
    Ok(())
}

/// T12: the filter's new settings have arrived, and the routes have not.
#[tokio::test]
async fn a_backend_with_no_route_is_not_served_by_another() -> Result<()> {
    let _seat = seats::one().await;
    let (a, b) = (brief("a").await?, brief("b").await?);
    let file = json!({
        "backends": {"a": {"url": a.url()}, "old": {"url": b.url()}},
        "rules": [{"match": {"headers": {"x-use": "it"}}, "routing": {"prefer": ["old"], "fallback": []}}],
    });
    let (client, kubernetes) = (Client::loopback()?, Kubernetes::new());
    for args in ONE_PROXY {
        let mut manifests = Manifests::generate(args, &file).await?;
        for resource in &mut manifests.resources {
            let (json, routed) = (resource.to_string(), [r#""exact":"old""#, r#""value":"old""#]);
            let stale =
                routed.iter().fold(json, |json, it| json.replace(it, &it.replace("old", "x")));
            *resource = serde_json::from_str(&stale)?;
        }
        let control_plane = if args.starts_with("istio") { istio::gateway } else { gateway::proxy };
        let envoy = start(&control_plane(&manifests, &kubernetes)).await?;
        let reply = client.send(envoy.url(), &Call::chat().header("x-use", "it")).await;
        assert_eq!(reply.status, Some(503), "{args}: {reply:?}");
        assert_served_by(&client.send(envoy.url(), &Call::chat()).await, "a");
    }
    assert_eq!((a.counts().requests, b.counts().requests), (ONE_PROXY.len(), 0));
    Ok(())
}

/// K7.
#[tokio::test]
async fn headers_are_held_with_envoy_gateways_newer_names() -> Result<()> {
    let _seat = seats::one().await;
    let a = Backend::start("a", Script::new().role().hang()).await?;
    let file = json!({"backends": {"a": {"url": a.url()}}, "deadlines": {"first_token": "300ms"}});
    let kubernetes = Kubernetes { names_by_port: true, ..Kubernetes::new() };
    let envoy = gateway_for("envoy-gateway --setup held", &file, &kubernetes).await?;
    let reply = Client::loopback()?.send(envoy.url(), &Call::chat()).await;
    assert_refused(&reply, 504, Outcome::FirstTokenTimeout);
    Ok(())
}
