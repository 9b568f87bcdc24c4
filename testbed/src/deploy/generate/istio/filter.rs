//! The filter on the gateway, in each set-up.

use serde_json::{Value, json};

use super::patch::{at_filter, before_router, on_gateway, patch};
use super::traffic;
use crate::deploy::envoy::bootstrap::{WASM, type_url};
use crate::deploy::envoy::document::extend;
use crate::deploy::envoy::{OnFailure, relay, routes};
use crate::deploy::generate::mesh::{Mesh, Plain, Upstream, manager_of, present};

const DROP_IN: &str = "The filter. In the default phase it runs after authorization. To put it on \
                       a proxy that you already have, change the selector.";
const ALPN: &str = "istio.alpn";

pub fn wasm_plugin(mesh: &Mesh) -> Value {
    let mut spec = placement(mesh);
    extend(&mut spec, module(mesh));
    mesh.resource("extensions.istio.io/v1alpha1 WasmPlugin", &mesh.settings.name, DROP_IN, spec)
}

pub fn traffic_extension(mesh: &Mesh) -> Value {
    let mut spec = placement(mesh);
    spec["wasm"] = module(mesh);
    let kind = "extensions.istio.io/v1alpha1 TrafficExtension";
    mesh.resource(kind, &mesh.settings.name, DROP_IN, spec)
}

fn placement(mesh: &Mesh) -> Value {
    json!({
        "selector": { "matchLabels": mesh.labels() },
        "# mode": "A gateway counts as a client. In a sidecar, this keeps the filter off the requests \
                   that come in.",
        "match": [{ "mode": "CLIENT" }],
    })
}

fn module(mesh: &Mesh) -> Value {
    present(json!({
        "url": mesh.settings.module,
        "sha256": mesh.settings.sha256,
        "imagePullSecret": mesh.settings.pull_secret,
        "#": "Unless this is FAIL_OPEN, a failed download also refuses every request.",
        "failStrategy": match mesh.proxy.on_failure {
            OnFailure::Reload => "FAIL_RELOAD",
            OnFailure::Open => "FAIL_OPEN",
            OnFailure::Closed => "FAIL_CLOSE",
        },
        "pluginConfig": mesh.proxy.config,
    }))
}

/// The filters whose order matters are all in this one resource, since Istio orders several by age.
pub fn held(mesh: &Mesh, plain: &Plain) -> Value {
    let mut patches = Vec::new();
    for filter in plain.guarded_filters() {
        let listed = discovered(mesh, filter.clone(), &mut patches);
        patches.push(before_router(listed));
    }
    let speaks_http2 = |upstream: &Upstream| upstream.backend.http2;
    if mesh.upstreams.iter().any(speaks_http2) && !mesh.upstreams.iter().all(speaks_http2) {
        patches.push(patch("REMOVE", "HTTP_FILTER", at_filter(ALPN), Value::Null));
        patches.push(before_router(alpn_filter()));
    }
    let comment = "The filter. Only an EnvoyFilter can set allow_on_headers_stop_iteration.";
    on_gateway(mesh, &mesh.settings.name, comment, patches)
}

/// Istio's listener is the front hop, so its policies see each call once. Istio patches no listener
/// that a patch has added, so the inner one is complete as it stands here.
pub fn relay(mesh: &Mesh, plain: &Plain) -> Value {
    let mut patches = Vec::new();
    let writer = discovered(mesh, relay::writer(&mesh.proxy), &mut patches);
    let mut inner = plain.inner_listener(mesh, |upstream, route| vec![in_mesh(upstream, route)]);
    if let Some(filters) = manager_of(&mut inner)["http_filters"].as_array_mut() {
        for filter in filters.iter_mut() {
            *filter = discovered(mesh, filter.take(), &mut patches);
        }
        filters.insert(filters.len() - 1, alpn_filter());
    }
    patches.extend([
        before_router(writer),
        patch("REPLACE", "VIRTUAL_HOST", json!({}), routes::to_inner(&mesh.proxy)),
        patch("ADD", "LISTENER", json!({}), inner),
    ]);
    let comment = "The relay: the module in its three places, the inner listener with the routes to \
                   the backends, and the way from the gateway's port to that listener.";
    on_gateway(mesh, &mesh.settings.name, comment, patches)
}

fn in_mesh(upstream: &Upstream, mut route: Value) -> Value {
    route["route"]["cluster"] = json!(traffic::cluster_name(upstream));
    if upstream.service.is_none() {
        let removed = upstream.backend.headers_to_remove().iter().chain(&traffic::MESH_HEADERS);
        route["request_headers_to_remove"] = removed.copied().collect();
    }
    route
}

/// The entry that lists a filter. Istio's agent downloads a module only for a filter that is
/// discovered apart from its listener, so a wasm filter's settings go into one more of `patches`.
fn discovered(mesh: &Mesh, mut filter: Value, patches: &mut Vec<Value>) -> Value {
    if filter["typed_config"]["@type"] != type_url(WASM) {
        return filter;
    }
    let source = json!({ "uri": mesh.settings.module, "cluster": "_", "timeout": "30s" });
    filter["typed_config"]["config"]["vm_config"]["code"] = json!({
        "#": "Istio's agent downloads this, and hands Envoy a file. It ignores `cluster`.",
        "remote": present(json!({ "http_uri": source, "sha256": mesh.settings.sha256 })),
    });
    let listed = json!({
        "name": filter["name"],
        "config_discovery": {
            "config_source": { "ads": {}, "initial_fetch_timeout": "0s" },
            "#": "If the download fails, the agent sends an RBAC filter instead: one that lets \
                  everything pass with FAIL_OPEN, and nothing otherwise.",
            "type_urls": [type_url(WASM), type_url("filters.http.rbac.v3.RBAC")],
        },
    });
    patches.push(
        json!({ "applyTo": "EXTENSION_CONFIG", "patch": { "operation": "ADD", "value": filter } }),
    );
    listed
}

fn alpn_filter() -> Value {
    let offer = |protocol, name| json!({ "upstream_protocol": protocol, "alpn_override": [format!("istio-{name}"), "istio", name] });
    json!({
        "#": "Istio's own filter, which names the protocol in the TLS handshake with a backend. It \
              goes by the route, so it must come after the filter has chosen one.",
        "name": ALPN,
        "typed_config": {
            "@type": "type.googleapis.com/istio.envoy.config.filter.http.alpn.v2alpha1.FilterConfig",
            "alpn_override": [offer("HTTP10", "http/1.0"), offer("HTTP11", "http/1.1"), offer("HTTP2", "h2")],
        },
    })
}
