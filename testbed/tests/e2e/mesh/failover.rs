//! Istio's two hops: a caller's sidecar, then the gateway, as separate processes. The sidecar sees
//! the retry mark only as a status.

use anyhow::Result;
use tokenclock::envoy::Envoy;

use super::model::{Kubernetes, Manifests};
use super::{assert_no_trap, assert_own_path_and_key, backends_file, istio, start};
use crate::install::clients;
use crate::support::*;

const MARK: u16 = 510;

struct Mesh {
    a: Backend,
    b: Backend,
    sidecar: Envoy,
    gateways: Vec<Envoy>,
    _kubernetes: Kubernetes,
    _seat: seats::Seat,
}

impl Mesh {
    async fn start(replicas: usize) -> Result<Self> {
        let _seat = seats::one().await;
        let (a, b) = (Backend::start("a", healthy()).await?, Backend::start("b", healthy()).await?);
        let manifests = Manifests::generate("istio", &backends_file(&a, &b)).await?;
        let kubernetes = Kubernetes::new();
        let (mut gateways, mut ports) = (Vec::new(), Vec::new());
        for _ in 0..replicas {
            let gateway = start(&istio::gateway(&manifests, &kubernetes)).await?;
            ports.push(json!(url::Url::parse(gateway.url())?.port()));
            gateways.push(gateway);
        }
        let sidecar = start(&istio::sidecar(&manifests, &ports)).await?;
        Ok(Self { a, b, sidecar, gateways, _kubernetes: kubernetes, _seat })
    }

    async fn call(&self, call: &Call) -> Reply {
        let reply = Client::loopback().unwrap().send(self.sidecar.url(), call).await;
        assert_eq!(reply.header(header::RETRY), None, "{reply:?}");
        assert_ne!(reply.status, Some(MARK), "{reply:?}");
        reply
    }

    fn requests(&self) -> (usize, usize) {
        (self.a.requests().len(), self.b.requests().len())
    }
}

#[tokio::test]
async fn the_sidecar_fails_over_for_the_gateway() -> Result<()> {
    let mesh = Mesh::start(1).await?;
    assert_no_trap(&[&mesh.gateways[0], &mesh.sidecar]).await?;

    // Larger than a sidecar would keep for a retry by default.
    let large = Call::chat().prompt("x".repeat(3 << 20));
    let forged = Call::chat()
        .header(header::CALL, "mine")
        .header(header::START, "1")
        .header(header::ENVOY_ATTEMPT_COUNT, "9");
    let faults = [
        (Script::new().role().hang(), Call::chat()),
        (Script::new().role().wait(ms(100)).reset(), Call::chat()),
        (Script::error(503), forged.header(header::BACKEND, "b")),
        (Script::error(500).wait(ms(1)), large),
    ];
    for (done, (fault, call)) in faults.into_iter().enumerate() {
        mesh.a.play(fault);
        let reply = mesh.call(&call).await;
        assert_served_by(&reply, "b");
        assert_eq!((reply.attempts(), content(&reply)), (Some(2), mesh.b.text(TOKENS)));
        assert_eq!(mesh.requests(), (done + 1, done + 1));
        assert_own_path_and_key(&mesh.b);
        assert_eq!(mesh.b.requests()[done].body.len(), call.payload().len());

        let attempts = &mesh.gateways[0].wait_for_timelines(2 * done + 2).await?[2 * done..];
        assert_eq!(attempts[0].call_id, attempts[1].call_id);
        assert!(attempts[0].call_id.as_ref().is_some_and(|id| !id.contains("mine")));
    }
    Ok(())
}

#[tokio::test]
async fn the_sidecar_retries_nothing_else() -> Result<()> {
    let mesh = Mesh::start(1).await?;
    mesh.a.play(Script::new().role().tokens(3, ms(1)).hang());
    assert_error_event(&mesh.call(&Call::chat()).await, Outcome::StallTimeout);
    mesh.a.play(Script::error(400));
    assert_eq!(mesh.call(&Call::chat()).await.status, Some(400));
    assert_eq!(mesh.requests(), (2, 0));

    // A backend that sends the mark's status does not get thousands of retries.
    mesh.a.play(Script::error(MARK));
    mesh.b.play(Script::error(MARK));
    assert_eq!(mesh.call(&Call::chat().path("/other")).await.status, Some(502));
    assert_eq!(mesh.requests(), (3, 0));
    assert_eq!(mesh.call(&Call::chat()).await.status, Some(502));
    let (a, b) = mesh.requests();
    assert!((4..=6).contains(&(a + b)), "{a} and {b} requests");
    Ok(())
}

#[tokio::test]
async fn the_way_through_the_sidecar_is_each_calls_own() -> Result<()> {
    let mesh = Mesh::start(1).await?;
    clients::assert_websocket_passes(mesh.sidecar.url(), &mesh.a).await?;
    clients::assert_odd_names_pass(mesh.sidecar.url(), &mesh.a).await?;

    let stats = mesh.sidecar.stats().await?;
    let connections = |protocol: &str| {
        let to_gateway = "cluster.outbound|80||tokenclock.llm.svc.cluster.local";
        stats[&format!("{to_gateway}.upstream_cx_{protocol}_total")]
    };
    assert!(connections("http1") > 0 && connections("http2") == 0);
    Ok(())
}

#[tokio::test]
async fn the_attempts_of_a_call_stay_on_one_replica() -> Result<()> {
    const CALLS: usize = 24;
    let mesh = Mesh::start(2).await?;
    mesh.a.play(Script::error(500));
    for _ in 0..CALLS {
        assert_served_by(&mesh.call(&Call::chat()).await, "b");
    }
    assert_eq!(mesh.requests(), (CALLS, CALLS));
    for gateway in &mesh.gateways {
        let attempts = gateway.wait_for_timelines(2).await?;
        assert!(attempts.iter().all(|it| it.limited.is_empty()), "{attempts:?}");
    }
    Ok(())
}
