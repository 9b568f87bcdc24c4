//! Steering among a backend's replicas.

use std::collections::BTreeSet;

use anyhow::Result;

use super::model::{Kubernetes, Manifests, text};
use super::{assert_no_trap, gateway_for, istio, start};
use crate::install::pools::replicas;
use crate::support::*;

const STATUS: &str = "/status";

fn file(pool: Value) -> Value {
    json!({
        "backends": {"a": pool},
        "routing": {"affinity_header": "x-session", "signals": []},
        "status_path": STATUS,
    })
}

/// Calls until the filter knows every replica. Then each conversation must stay on one, which
/// neither round robin nor least request would give, and no address may show.
async fn assert_steers(url: &str, pods: &[Backend]) -> Result<()> {
    let client = Client::loopback()?;
    let status = tokenclock::http::loopback_builder().build()?;
    for sent in 0.. {
        let known: Value = status.get(format!("{url}{STATUS}")).send().await?.json().await?;
        if known["backends"][0]["replicas"].as_array().map(Vec::len) == Some(pods.len()) {
            break;
        }
        assert!(sent < 300, "{known}");
        assert_served_by(&client.send(url, &Call::chat().prompt(format!("{sent}"))).await, "a");
    }
    let mut used = BTreeSet::new();
    for conversation in 0..24 {
        let call = Call::chat().header("x-session", conversation.to_string());
        let mut authors = BTreeSet::new();
        for _ in 0..3 {
            let reply = client.send(url, &call.clone().header(header::REPLICA, "forged")).await;
            assert_served_by(&reply, "a");
            assert_eq!(reply.header(header::REPLICA), None);
            authors.insert(content(&reply));
        }
        assert_eq!(authors.len(), 1, "conversation {conversation}: {authors:?}");
        used.extend(authors);
    }
    assert!(used.len() > 1, "{used:?}");
    // The filter does not steer this, so the session filter would tell where it went.
    let listed = status.get(format!("{url}/v1/models")).send().await?;
    assert_eq!(listed.headers().get(header::REPLICA), None);
    let mut requests = pods.iter().flat_map(Backend::requests);
    assert!(requests.all(|request| request.header(header::REPLICA).is_none()));
    Ok(())
}

async fn pods() -> [Backend; 3] {
    let pods = replicas().await;
    pods.iter().for_each(|pod| pod.play(Script::healthy(1, ms(0))));
    pods
}

async fn steers_a_service(mesh: &str) -> Result<()> {
    let _seat = seats::one().await;
    let pods = pods().await;
    let kubernetes = Kubernetes::new().with_service("vllm", &pods);
    for setup in ["drop-in", "held", "relay"] {
        let args = format!("{mesh} --setup {setup}");
        let envoy =
            gateway_for(&args, &file(json!({"url": "http://vllm:8000"})), &kubernetes).await?;
        assert_no_trap(&[&envoy]).await?;
        assert_steers(envoy.url(), &pods).await?;
    }
    Ok(())
}

#[tokio::test]
async fn istio_steers_among_a_services_pods() -> Result<()> {
    steers_a_service("istio").await
}

#[tokio::test]
async fn envoy_gateway_steers_among_a_services_pods() -> Result<()> {
    steers_a_service("envoy-gateway").await
}

#[tokio::test]
async fn a_sidecars_retry_goes_to_a_sibling() -> Result<()> {
    let _seat = seats::one().await;
    let pods = pods().await;
    let kubernetes = Kubernetes::new().with_service("vllm", &pods);
    let manifests = Manifests::generate("istio", &file(json!({"url": "http://vllm:8000"}))).await?;
    let gateway = start(&istio::gateway(&manifests, &kubernetes)).await?;
    let port = json!(url::Url::parse(gateway.url())?.port());
    let sidecar = start(&istio::sidecar(&manifests, &[port])).await?;
    assert_no_trap(&[&gateway, &sidecar]).await?;
    assert_steers(sidecar.url(), &pods).await?;

    let (client, call) = (Client::loopback()?, Call::chat().header("x-session", "mine"));
    let first = content(&client.send(sidecar.url(), &call).await);
    pods.iter().find(|pod| pod.text(1) == first).unwrap().play(Script::error(500));
    let reply = client.send(sidecar.url(), &call).await;
    assert_served_by(&reply, "a");
    assert_eq!(reply.attempts(), Some(2));
    Ok(())
}

#[tokio::test]
async fn listed_replicas_are_steered_and_each_gets_its_own_name() -> Result<()> {
    let _seat = seats::one().await;
    let pods = pods().await;
    let mut kubernetes = Kubernetes::new();
    let name = |pod: &Backend| format!("{}.example", pod.name());
    kubernetes.hosts.extend(pods.iter().map(|pod| (name(pod), vec![pod.address()])));
    let urls = Vec::from_iter(pods.iter().map(|pod| format!("http://{}:8000/team", name(pod))));
    for args in ["istio --setup held", "envoy-gateway --setup drop-in"] {
        let envoy = gateway_for(args, &file(json!({"urls": urls})), &kubernetes).await?;
        assert_steers(envoy.url(), &pods).await?;
    }
    for pod in &pods {
        for request in pod.requests() {
            assert_eq!(request.header("host"), Some(&*name(pod)));
            assert!(request.path.starts_with("/team/v1/"), "{}", request.path);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_headless_service_is_steered_in_the_drop_in_set_up_beside_a_fallback() -> Result<()> {
    let _seat = seats::one().await;
    let pods = pods().await;
    let kubernetes = Kubernetes::new().with_service("vllm", &pods);
    let mut file = file(json!({"url": "http://vllm:8000", "resolve": "all"}));
    file["backends"]["b"] =
        json!({"url": "http://hosted.example", "api_key_env": "B_KEY", "api_key_header": "x-key"});
    file["admission"] = json!({"tenant_header": "x-tenant"});
    for mesh in ["istio", "envoy-gateway"] {
        let envoy = gateway_for(&format!("{mesh} --setup drop-in"), &file, &kubernetes).await?;
        assert_no_trap(&[&envoy]).await?;
        assert_steers(envoy.url(), &pods).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_file_can_turn_steering_off() -> Result<()> {
    let file =
        json!({"backends": {"a": {"url": "http://vllm"}}, "routing": {"steer_replicas": false}});
    for args in ["istio", "istio --setup relay", "envoy-gateway", "envoy-gateway --setup held"] {
        let manifests = Manifests::generate(args, &file).await?;
        let steers = |it: &&Value| it.to_string().contains(header::REPLICA);
        assert_eq!(
            manifests.resources.iter().find(steers).map(|it| text(&it["kind"])),
            None,
            "{args}"
        );
    }
    Ok(())
}
