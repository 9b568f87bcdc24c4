//! The gateway's port, its routes, and how it reaches each backend.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::PORT;
use crate::deploy::envoy::{Address, Setup};
use crate::deploy::generate::mesh::{Mesh, Upstream, full_host, present};

pub const VIRTUAL_SERVICE: &str = "networking.istio.io/v1 VirtualService";
pub const DESTINATION_RULE: &str = "networking.istio.io/v1 DestinationRule";

/// What Istio tells other proxies about the caller. A hosted backend has no need to know.
pub const MESH_HEADERS: [&str; 3] =
    ["x-envoy-peer-metadata", "x-envoy-peer-metadata-id", "x-forwarded-client-cert"];

pub fn resources(mesh: &Mesh) -> Result<Vec<Value>> {
    let mut resources = vec![gateway(mesh), routes(mesh)];
    let mut described = BTreeMap::new();
    for upstream in &mesh.upstreams {
        let Upstream { backend, address, .. } = upstream;
        let speaks = (address.tls, backend.http2, &backend.ca_file);
        if let Some((other, spoken)) = described.insert(host(upstream), (&backend.name, speaks)) {
            ensure!(
                spoken == speaks,
                "backends {other} and {} are one Service, so Istio needs the same scheme, `http2` \
                 and `ca_file` for both",
                backend.name
            );
            continue;
        }
        if upstream.service.is_none() {
            resources.push(service_entry(mesh, upstream));
        }
        if address.tls || backend.http2 {
            resources.push(destination_rule(mesh, upstream));
        }
    }
    Ok(resources)
}

pub fn cluster_name(upstream: &Upstream) -> String {
    format!("outbound|{}||{}", port(upstream), host(upstream))
}

/// A backend outside the cluster gets a name of ours, so that the mesh's other traffic to the same
/// host is left alone.
fn host(upstream: &Upstream) -> String {
    upstream.service.as_ref().map_or(format!("{}.internal", upstream.id), |service| service.host())
}

fn port(upstream: &Upstream) -> u16 {
    if upstream.service.is_some() { upstream.address.port } else { PORT }
}

fn gateway(mesh: &Mesh) -> Value {
    let port = |protocol| json!({ "number": PORT, "name": "llm", "protocol": protocol });
    let mutual = |why| json!({ "port": port("HTTPS"), "hosts": ["*"], "#": why, "tls": { "mode": "ISTIO_MUTUAL" } });
    let server = match mesh.proxy.setup {
        Setup::TwoHops => mutual(
            "The filter trusts the headers that a sidecar stamps, so only sidecars may connect.",
        ),
        _ if mesh.settings.mutual_tls => mutual("Only sidecars may connect."),
        _ => json!({
            "#": "Plain HTTP, whatever a PeerAuthentication says. `mesh.mutual_tls` changes that.",
            "port": port("HTTP"),
            "hosts": ["*"],
        }),
    };
    let spec = json!({ "selector": mesh.labels(), "servers": [server] });
    mesh.resource(
        "networking.istio.io/v1 Gateway",
        &mesh.settings.name,
        "The gateway's port.",
        spec,
    )
}

fn routes(mesh: &Mesh) -> Value {
    let name = &mesh.settings.name;
    let routes: Vec<_> = mesh.upstreams.iter().map(|upstream| route(mesh, upstream)).collect();
    let spec = json!({ "hosts": ["*"], "gateways": [name], "exportTo": ["."], "http": routes });
    let comment = if mesh.is_relay() {
        "This makes Istio give the gateway the backends' clusters. The routes that calls take are in \
         the EnvoyFilter, so a change here has no effect on them."
    } else {
        "The filter names its choice in a header. The last route also serves what it does not route. \
         Leave timeouts off: the filter has the deadlines."
    };
    mesh.resource(VIRTUAL_SERVICE, name, comment, spec)
}

fn route(mesh: &Mesh, upstream: &Upstream) -> Value {
    let name = &upstream.backend.name;
    let chosen = (!upstream.is_default).then(|| json!({ header::BACKEND: { "exact": name } }));
    let (set, mut remove) = upstream.headers();
    if upstream.service.is_none() {
        remove.extend(MESH_HEADERS);
    }
    let request = present(json!({ "set": (!set.is_empty()).then_some(set), "remove": remove }));
    // Listed replicas each get their own name, by a patch.
    let authority = upstream.backend.urls.is_none().then_some(&upstream.address.authority);
    let rewrite = present(json!({ "authority": authority, "uri": upstream.path_prefix() }));
    present(json!({
        "name": name,
        "match": [present(json!({ "uri": { "prefix": "/" }, "headers": chosen }))],
        "route": [{ "destination": { "host": host(upstream), "port": { "number": port(upstream) } } }],
        "rewrite": (rewrite != json!({})).then_some(rewrite),
        "headers": (request != json!({})).then(|| json!({ "request": request })),
        "retries": (mesh.proxy.setup == Setup::TwoHops).then(|| json!({ "attempts": 0 })),
    }))
}

fn service_entry(mesh: &Mesh, upstream: &Upstream) -> Value {
    let endpoint = |address: &Address| {
        let host = full_host(address, &mesh.settings.namespace);
        json!({ "address": host, "ports": { "http": address.port } })
    };
    let is_static = upstream.replicas.iter().all(|address| address.is_ip);
    let spec = json!({
        "hosts": [host(upstream)],
        "exportTo": ["."],
        "location": "MESH_EXTERNAL",
        "resolution": if is_static { "STATIC" } else { "DNS" },
        "ports": [{ "number": PORT, "name": "http", "protocol": "HTTP" }],
        "endpoints": upstream.replicas.iter().map(endpoint).collect::<Value>(),
    });
    let comment = format!("Where backend {} is.", upstream.backend.name);
    mesh.resource("networking.istio.io/v1 ServiceEntry", &upstream.id, &comment, spec)
}

fn destination_rule(mesh: &Mesh, upstream: &Upstream) -> Value {
    let Upstream { address, backend, .. } = upstream;
    let tls = present(json!({
        "mode": "SIMPLE",
        "sni": (!address.is_ip).then_some(&address.host),
        "subjectAltNames": [address.host],
        "#": "A file in the gateway's pod.",
        "caCertificates": backend.ca_file.as_ref().unwrap_or(&mesh.proxy.ca_file),
    }));
    let spec = json!({
        "host": host(upstream),
        "workloadSelector": { "matchLabels": mesh.labels() },
        "trafficPolicy": present(json!({
            "tls": address.tls.then_some(tls),
            "connectionPool": backend.http2.then(|| json!({ "http": { "h2UpgradePolicy": "UPGRADE" } })),
        })),
    });
    let comment = format!("How the gateway speaks to backend {}.", backend.name);
    mesh.resource(DESTINATION_RULE, &upstream.id, &comment, spec)
}
