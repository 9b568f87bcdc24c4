//! The manifests for Istio and Envoy Gateway. No control plane runs here: stand-ins turn the
//! generated manifests into Envoy's configuration, and each proxy is a real Envoy process.

mod envoy_filter;
mod failover;
mod faults;
mod gateway;
mod istio;
mod lifecycle;
mod model;
mod patch_policy;
mod pools;
mod relay;
mod spans;

use anyhow::Result;
use tokenclock::check::envoy::{Proxies, check};
use tokenclock::envoy::{Envoy, Launch};

use self::model::{Kubernetes, Manifests};
use crate::install::{
    assert_refused as assert_command_refused, clients, estate, held_resets, printed, tokenclock,
};
use crate::support::*;

const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../envoy/mesh");
const KEY: &str = "key-of-b";

/// `b` stands for a hosted service, with a path and a key of its own.
fn backends_file(a: &Backend, b: &Backend) -> Value {
    json!({
        "backends": {
            "a": {"url": a.url()},
            "b": {"url": format!("{}/team/v1", b.url()), "api_key_env": "B_KEY"},
        },
        // Health would move traffic between the cases of a test.
        "routing": {"signals": []},
        "admission": {"tenant_header": "x-tenant"},
        "deadlines": {"first_token": "2s", "stall": "1s", "total": "30s"},
        "rules": [{"name": "direct", "match": {"headers": {"x-use": "b"}}, "routing": {"prefer": ["b"], "fallback": []}}],
    })
}

async fn start(bootstrap: &Value) -> Result<Envoy> {
    let launch = Launch { env: vec![("B_KEY".into(), KEY.into())], ..Launch::default() };
    seats::in_turn(Envoy::start_raw(bootstrap, &launch)).await
}

/// One gateway pod, for the words after `generate`.
async fn gateway_for(args: &str, file: &Value, kubernetes: &Kubernetes) -> Result<Envoy> {
    let manifests = Manifests::generate(args, file).await?;
    let control_plane = if args.starts_with("istio") { istio::gateway } else { gateway::proxy };
    start(&control_plane(&manifests, kubernetes)).await
}

async fn assert_no_trap(proxies: &[&Envoy]) -> Result<()> {
    let mut dumps = Vec::<Value>::new();
    for envoy in proxies {
        dumps.push(serde_json::from_str(&envoy.admin("/config_dump").await?)?);
    }
    let report = check(&Proxies::from_values(&Vec::from_iter(&dumps))?, "tokenclock")?;
    assert!(report.passes(true), "{report}");
    Ok(())
}

#[tokio::test]
async fn the_shipped_manifests_are_current() -> Result<()> {
    let mut checked = 0;
    for entry in std::fs::read_dir(SHIPPED)? {
        let shipped = std::fs::read_to_string(entry?.path())?;
        let written_by =
            shipped.lines().find_map(|line| line.strip_prefix("# Written by `tokenclock "));
        let Some(args) = written_by.map(|args| args.trim_end_matches("`.")) else { continue };
        let mut command = tokenclock(args.split(' ').chain(["backends.yaml"]));
        assert!(printed(command.current_dir(SHIPPED)).await? == shipped, "run `make envoy-files`");
        checked += 1;
    }
    assert_eq!(checked, 8);
    Ok(())
}

#[tokio::test]
async fn what_a_mesh_cannot_do_is_refused() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let backends = json!({"a": {"url": "https://192.0.2.1"}, "b": {"url": "http://b"}, "c": {"url": "https://b"}});
    let backends = json!({"backends": backends, "retry": {"mark_status": 529}});
    std::fs::write(&file, backends.to_string())?;
    for (args, cause) in [
        ("istio", "529 is none"),
        ("istio --setup held", "b and c are one Service"),
        ("istio --traffic-extension", "--setup drop-in"),
        ("envoy-gateway --setup two-hops", "no front hop"),
        ("envoy-gateway", "by a host name"),
    ] {
        assert_command_refused(
            tokenclock(["generate"]).args(args.split(' ')).arg(file.path()),
            &[cause],
        )
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn what_envoy_gateway_cannot_take_is_refused() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let one = json!({"a": {"url": "http://a"}});
    let sixteen =
        Value::from_iter((0..16).map(|it| (format!("b{it}"), json!({"url": "http://a"}))));
    for (backends, mesh, cause) in [
        (&one, json!({"module": "https://example.com/filter.wasm"}), "needs an oci:// address"),
        (&one, json!({"mutual_tls": true}), "mesh.mutual_tls"),
        (&json!({"a": {"urls": ["http://a", "http://192.0.2.1"]}}), json!({}), "not both"),
        (&sixteen, json!({}), "at most 15 backends"),
    ] {
        std::fs::write(&file, json!({"backends": backends, "mesh": mesh}).to_string())?;
        let mut command = tokenclock(["generate", "envoy-gateway", "--setup", "relay"]);
        assert_command_refused(command.arg(file.path()), &[cause]).await?;
    }
    Manifests::generate("envoy-gateway --setup held", &json!({"backends": sixteen})).await.map(drop)
}

#[tokio::test]
async fn an_odd_buffer_limit_stays_within_envoy_gateways() -> Result<()> {
    let file = json!({"backends": {"a": {"url": "http://192.0.2.1"}}, "buffer_limit": "1500KB"});
    let proxy =
        gateway::proxy(&Manifests::generate("envoy-gateway", &file).await?, &Kubernetes::new());
    let report = check(&Proxies::from_values(&[&proxy])?, "tokenclock")?;
    assert!(report.passes(true), "{report}");
    Ok(())
}

#[tokio::test]
async fn envoy_gateway_keeps_a_connection_to_an_http2_backend_open_for_its_other_calls()
-> Result<()> {
    let file = json!({"backends": {"a": {"url": "http://192.0.2.1", "http2": true}}});
    let manifests = Manifests::generate("envoy-gateway", &file).await?;
    let policy = manifests.spec("BackendTrafficPolicy");
    assert_eq!(policy["http2"]["onInvalidMessage"], "TerminateStream");
    assert_eq!(policy["circuitBreaker"]["maxRequestsPerConnection"], 200);
    Ok(())
}

/// What every set-up of one proxy must do.
async fn one_hop(args: &str) -> Result<()> {
    let _seat = seats::one().await;
    let (a, b) = (Backend::start("a", healthy()).await?, Backend::start("b", healthy()).await?);
    let kubernetes = Kubernetes::new();
    let envoy = gateway_for(args, &backends_file(&a, &b), &kubernetes).await?;
    assert_no_trap(&[&envoy]).await?;
    clients::assert_websocket_passes(envoy.url(), &a).await?;

    // The prompt and the event are both over Envoy Gateway's default buffers.
    a.play(Script::new().role().text("x".repeat(100_000)).finish());
    let forged = Call::chat().prompt("y".repeat(200_000)).header(header::BACKEND, "b");
    let client = Client::loopback()?;
    for client in [&client, &Client::loopback_http2()?] {
        let reply = client.send(envoy.url(), &forged).await;
        assert_served_by(&reply, "a");
        assert_eq!(content(&reply).len(), 100_000);
    }

    let to_b = estate::call_with_internal_headers()
        .header("x-use", "b")
        .header("authorization", "Bearer mine");
    assert_served_by(&client.send(envoy.url(), &to_b).await, "b");
    assert_own_path_and_key(&b);
    let mut passed = vec!["authorization", "x-own", "x-use"];
    if args.starts_with("envoy-gateway") {
        passed.insert(1, "x-forwarded-proto");
    }
    assert_eq!(estate::last_headers(&b), passed);

    a.play(Script::new().role().tokens(2, ms(1)).hang());
    assert_error_event(&client.send(envoy.url(), &Call::chat()).await, Outcome::StallTimeout);
    a.play(Script::new().role().hang());
    let late = client.send(envoy.url(), &Call::chat()).await;
    match args.ends_with("held") {
        true => assert_refused(&late, 504, Outcome::FirstTokenTimeout),
        false => assert_error_event(&late, Outcome::FirstTokenTimeout),
    }

    let outcomes =
        Vec::from_iter(envoy.wait_for_timelines(5).await?.into_iter().map(|it| it.outcome));
    assert_eq!(outcomes, ["ok", "ok", "ok", "stall_timeout", "first_token_timeout"]);
    let counted =
        ["tokenclock_attempts_total{", r#"backend="b""#, r#"rule="direct""#, r#"reason="ok""#];
    envoy.wait_for_metric(&counted).await?;

    clients::assert_http_10_is_guarded(envoy.url(), &a).await?;
    clients::assert_odd_names_pass(envoy.url(), &a).await?;
    clients::assert_an_invalid_request_fails_alone(envoy.url(), &a).await?;
    if args.starts_with("istio") {
        clients::assert_other_http_1_clients_are_guarded(envoy.url(), &a).await?;
    }
    if args.ends_with("held") {
        held_resets::assert_reset_is_an_error_in_each_dialect(envoy.url(), &a).await?;
    }
    Ok(())
}

/// K1.
#[track_caller]
fn assert_own_path_and_key(b: &Backend) {
    let request = b.requests().pop().unwrap();
    assert_eq!(request.path, "/team/v1/chat/completions");
    assert_eq!(request.header("authorization"), Some(&*format!("Bearer {KEY}")));
}

#[tokio::test]
async fn istio_wasm_plugin() -> Result<()> {
    one_hop("istio --setup drop-in").await
}

#[tokio::test]
async fn a_traffic_extension_stands_for_the_same_proxy_as_a_wasm_plugin() -> Result<()> {
    let file = json!({"backends": {"a": {"url": "http://192.0.2.1"}}, "mode": "observe"});
    let plugin = Manifests::generate("istio --setup=drop-in", &file).await?;
    let extension = Manifests::generate("istio --setup=drop-in --traffic-extension", &file).await?;
    assert_eq!(extension.spec("TrafficExtension")["wasm"]["pluginConfig"]["mode"], "observe");
    let kubernetes = Kubernetes::new();
    assert_eq!(istio::gateway(&plugin, &kubernetes), istio::gateway(&extension, &kubernetes));
    Ok(())
}

#[tokio::test]
async fn istio_held() -> Result<()> {
    one_hop("istio --setup held").await
}

#[tokio::test]
async fn envoy_gateway_extension_policy() -> Result<()> {
    one_hop("envoy-gateway").await
}

#[tokio::test]
async fn envoy_gateway_held() -> Result<()> {
    one_hop("envoy-gateway --setup held").await
}
