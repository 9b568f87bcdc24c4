//! The Envoy settings that the filter needs on the gateway, and that no Istio resource has a key for.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::patch::{at_route, before_router, in_manager, on_gateway, patch};
use super::{sidecars, traffic};
use crate::deploy::envoy::bootstrap::{self, FILTER};
use crate::deploy::envoy::document::extend;
use crate::deploy::envoy::{Setup, clusters, held_resets, inner_hop, listeners, removal};
use crate::deploy::generate::mesh::{Mesh, Plain};

pub fn settings(mesh: &Mesh, plain: &Plain) -> Value {
    let limit = json!({ "per_connection_buffer_limit_bytes": mesh.listener_limit() });
    let mut patches = vec![
        patch("MERGE", "LISTENER", json!({}), limit),
        patch("MERGE", "NETWORK_FILTER", in_manager(), manager(mesh, plain)),
    ];
    if mesh.proxy.setup == Setup::DropIn {
        patches.extend(around_the_plugin(plain));
    }
    if !mesh.is_relay() {
        patches.extend(routes(mesh, plain));
    }
    patches.extend(backend_clusters(mesh));
    let own_clusters = plain.own_clusters(mesh).into_iter();
    patches.extend(own_clusters.map(|cluster| patch("ADD", "CLUSTER", json!({}), cluster)));
    let comment = "Protocols, buffer limits, reserved headers and the access log on the gateway.";
    on_gateway(mesh, &format!("{}-settings", mesh.settings.name), comment, patches)
}

fn manager(mesh: &Mesh, plain: &Plain) -> Value {
    let mut fields = listeners::stream_limits(&mesh.proxy, mesh.listener_limit());
    extend(&mut fields, listeners::prompt_close());
    extend(&mut fields, listeners::http1_clients());
    extend(&mut fields, listeners::strip_headers(&mesh.reserved_headers()));
    extend(&mut fields, json!({ "tracing": plain.front_tracing() }));
    if !mesh.is_relay() {
        for key in ["local_reply_config", "access_log"] {
            extend(&mut fields, json!({ key: plain.guarded_manager()[key] }));
        }
    }
    if mesh.proxy.setup == Setup::TwoHops {
        extend(&mut fields, inner_hop::listener_end());
        if let Some(mark) = held_resets::marking_mapper(&mut fields) {
            mark["status_code"] = sidecars::mark_status(mesh).clone();
        }
    }
    let message = "filters.network.http_connection_manager.v3.HttpConnectionManager";
    json!({ "typed_config": bootstrap::typed(message, fields) })
}

/// Istio names a WasmPlugin's filter as it likes, so its neighbours go to the ends of the list.
fn around_the_plugin(plain: &Plain) -> Vec<Value> {
    let mut filters = plain.guarded_filters().iter().cloned();
    let before = filters.by_ref().take_while(|filter| filter["name"] != FILTER);
    let mut patches: Vec<_> =
        before.map(|filter| patch("INSERT_FIRST", "HTTP_FILTER", in_manager(), filter)).collect();
    patches.extend(filters.map(before_router));
    patches
}

fn routes(mesh: &Mesh, plain: &Plain) -> Vec<Value> {
    let mut patches = Vec::new();
    let defaults = plain.route_defaults();
    if defaults != json!({}) {
        patches.push(patch("MERGE", "VIRTUAL_HOST", json!({}), defaults));
    }
    for upstream in &mesh.upstreams {
        let place = || at_route(&upstream.backend.name);
        if upstream.backend.urls.is_some() {
            let own_host = json!({ "route": { "auto_host_rewrite": true } });
            patches.push(patch("MERGE", "HTTP_ROUTE", place(), own_host));
        }
        if upstream.is_default {
            patches.push(patch("INSERT_BEFORE", "HTTP_ROUTE", place(), plain.unknown_route()));
        }
    }
    patches
}

fn backend_clusters(mesh: &Mesh) -> Vec<Value> {
    let proxy = &mesh.proxy;
    let (mut patches, mut patched) = (Vec::new(), BTreeSet::new());
    // Backends that are one Service share a cluster, which goes by the one that removes the most.
    let mut upstreams = Vec::from_iter(&mesh.upstreams);
    upstreams.sort_by_key(|it| std::cmp::Reverse(removal::names(proxy, &it.backend).len()));
    for upstream in upstreams {
        let name = traffic::cluster_name(upstream);
        if patched.insert(name.clone()) {
            let reads = clusters::connection(proxy, &upstream.backend, &upstream.address);
            patches.push(patch("MERGE", "CLUSTER", json!({ "cluster": { "name": name } }), reads));
        }
    }
    patches
}
