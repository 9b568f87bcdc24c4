//! The filter on the gateway, and the Envoy settings that it needs there.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::{labels, sidecars, traffic};
use crate::deploy::envoy::bootstrap::{self, FILTER};
use crate::deploy::envoy::document::extend;
use crate::deploy::envoy::{
    OnFailure, Setup, clusters, held_resets, inner_hop, listeners, removal,
};
use crate::deploy::generate::mesh::{Mesh, present};

pub const ENVOY_FILTER: &str = "networking.istio.io/v1alpha3 EnvoyFilter";
const MANAGER: &str = "envoy.filters.network.http_connection_manager";
const DROP_IN: &str = "The filter. In the default phase it runs after authorization. To put it on \
                       a proxy that you already have, change the selector.";

pub fn wasm_plugin(mesh: &Mesh) -> Value {
    let mut spec = json!({ "selector": { "matchLabels": labels(mesh) } });
    extend(&mut spec, module(mesh));
    mesh.resource("extensions.istio.io/v1alpha1 WasmPlugin", &mesh.settings.name, DROP_IN, spec)
}

pub fn traffic_extension(mesh: &Mesh) -> Value {
    let spec = json!({ "selector": { "matchLabels": labels(mesh) }, "wasm": module(mesh) });
    let kind = "extensions.istio.io/v1alpha1 TrafficExtension";
    mesh.resource(kind, &mesh.settings.name, DROP_IN, spec)
}

fn module(mesh: &Mesh) -> Value {
    present(json!({
        "url": mesh.settings.module,
        "sha256": mesh.settings.sha256,
        "#": "Unless this is FAIL_OPEN, a failed download also refuses every request.",
        "failStrategy": match mesh.proxy.on_failure {
            OnFailure::Reload => "FAIL_RELOAD",
            OnFailure::Open => "FAIL_OPEN",
            OnFailure::Closed => "FAIL_CLOSE",
        },
        "pluginConfig": mesh.proxy.config,
    }))
}

pub fn held(mesh: &Mesh) -> Value {
    let mut filter = bootstrap::filter(&mesh.proxy);
    let source = json!({ "uri": mesh.settings.module, "cluster": "_", "timeout": "30s" });
    filter["typed_config"]["config"]["vm_config"]["code"] = json!({
        "#": "Istio's agent downloads this, and hands Envoy a file. It ignores `cluster`.",
        "remote": present(json!({ "http_uri": source, "sha256": mesh.settings.sha256 })),
    });
    let router = json!({ "name": MANAGER, "subFilter": { "name": "envoy.filters.http.router" } });
    let discovered = json!({
        "name": FILTER,
        "config_discovery": {
            "config_source": { "ads": {}, "initial_fetch_timeout": "0s" },
            "type_urls": [filter["typed_config"]["@type"]],
        },
    });
    let before_router = |filter: Value| {
        json!({
            "applyTo": "HTTP_FILTER",
            "match": { "context": "GATEWAY", "listener": { "filterChain": { "filter": router } } },
            "patch": { "operation": "INSERT_BEFORE", "value": filter },
        })
    };
    let mut patches = vec![
        json!({ "applyTo": "EXTENSION_CONFIG", "patch": { "operation": "ADD", "value": filter } }),
        before_router(discovered),
    ];
    patches.extend(
        removal::saves_headers(&mesh.proxy).then(removal::saving_filter).map(before_router),
    );
    let comment = "The filter. Only an EnvoyFilter can set allow_on_headers_stop_iteration.";
    on_gateway(mesh, &mesh.settings.name, comment, patches.into())
}

pub fn proxy_settings(mesh: &Mesh) -> Value {
    let proxy = &mesh.proxy;
    let limit = json!({ "per_connection_buffer_limit_bytes": proxy.holding_limit() });
    let in_manager = json!({ "listener": { "filterChain": { "filter": { "name": MANAGER } } } });
    let mut patches = vec![
        merge("LISTENER", json!({}), limit),
        merge("NETWORK_FILTER", in_manager, manager(mesh)),
    ];
    let mut patched = BTreeSet::new();
    // Backends that are one Service share a cluster, which goes by the one that removes the most.
    let mut upstreams = Vec::from_iter(&mesh.upstreams);
    upstreams.sort_by_key(|it| std::cmp::Reverse(removal::names(proxy, &it.backend).len()));
    for upstream in upstreams {
        let name = traffic::cluster_name(upstream);
        if patched.insert(name.clone()) {
            let reads = clusters::connection(proxy, &upstream.backend, &upstream.address);
            patches.push(merge("CLUSTER", json!({ "cluster": { "name": name } }), reads));
        }
    }
    let comment = "Protocols, buffer limits, reserved headers and the access log on the gateway.";
    on_gateway(mesh, &format!("{}-settings", mesh.settings.name), comment, patches.into())
}

fn manager(mesh: &Mesh) -> Value {
    let proxy = &mesh.proxy;
    let mut fields = listeners::stream_limits(proxy, proxy.holding_limit());
    extend(&mut fields, listeners::prompt_close());
    extend(&mut fields, listeners::http1_clients());
    extend(&mut fields, held_resets::local_replies(proxy));
    if proxy.setup == Setup::TwoHops {
        // The other reserved headers come from the sidecar, which overwrites the client's.
        extend(&mut fields, listeners::strip_headers(&[header::BACKEND]));
        extend(&mut fields, inner_hop::listener_end());
        if let Some(mark) = held_resets::marking_mapper(&mut fields) {
            mark["status_code"] = sidecars::mark_status(mesh).clone();
        }
    } else {
        extend(&mut fields, listeners::strip_headers(&listeners::RESERVED_HEADERS));
    }
    fields["access_log"] = listeners::access_logs();
    let message = "filters.network.http_connection_manager.v3.HttpConnectionManager";
    json!({ "typed_config": bootstrap::typed(message, fields) })
}

fn merge(apply_to: &str, place: Value, value: Value) -> Value {
    let mut matched = json!({ "context": "GATEWAY" });
    extend(&mut matched, place);
    json!({ "applyTo": apply_to, "match": matched, "patch": { "operation": "MERGE", "value": value } })
}

fn on_gateway(mesh: &Mesh, name: &str, comment: &str, patches: Value) -> Value {
    let spec = json!({ "workloadSelector": { "labels": labels(mesh) }, "configPatches": patches });
    mesh.resource(ENVOY_FILTER, name, comment, spec)
}
