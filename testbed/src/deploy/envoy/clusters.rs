//! A cluster for each backend, and one for the inner hop.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::{Value, json};

use super::backend::Address;
use super::bootstrap::{INNER, UNKNOWN, extension, typed};
use super::document::extend;
use super::{Backend, ProxySettings, http2, inner_hop, removal};

/// A circuit breaker that never trips.
pub const MANY: u32 = 1_000_000;
/// How long a plain HTTP/1.1 connection to a backend is kept idle.
pub const IDLE_TIMEOUT: &str = "4s";
/// The most that Envoy reads from a backend at once.
pub const READ_LIMIT: u32 = 32 << 10;

pub fn all(proxy: &ProxySettings) -> Result<Vec<Value>> {
    let mut clusters = Vec::new();
    if proxy.setup.has_two_hops() {
        clusters.push(inner(proxy));
    }
    for backend in &proxy.backends {
        clusters.push(for_backend(proxy, backend)?);
    }
    if let Some(tracing) = &proxy.tracing {
        clusters.push(for_backend(proxy, &tracing.collector())?);
    }
    let nowhere = json!({ "cluster_name": UNKNOWN });
    clusters.push(
        json!({ "#": "It has no hosts, on purpose.", "name": UNKNOWN, "load_assignment": nowhere }),
    );
    Ok(clusters)
}

fn for_backend(proxy: &ProxySettings, backend: &Backend) -> Result<Value> {
    let addresses = backend.addresses()?;
    let first = &addresses[0];
    let endpoint = if backend.urls.is_some() { listed_replica } else { endpoint };
    let mut cluster = cluster(&backend.name, addresses.iter().map(endpoint).collect());
    if addresses.iter().any(|address| !address.is_ip) {
        // A hosted service answers with ever new addresses; a local name lists its replicas.
        let is_hosted = first.tls && !backend.is_pool();
        let discovery = if is_hosted { "LOGICAL_DNS" } else { "STRICT_DNS" };
        extend(&mut cluster, json!({ "type": discovery, "dns_lookup_family": "V4_PREFERRED" }));
    }
    extend(&mut cluster, connection(proxy, backend, first));
    if first.tls {
        extend(&mut cluster, tls_by_host(proxy, backend, &addresses));
    }
    Ok(cluster)
}

/// The first host's TLS settings are the cluster's own. Each other host has a match.
fn tls_by_host(proxy: &ProxySettings, backend: &Backend, addresses: &[Address]) -> Value {
    let mut keys = json!({ "transport_socket": tls(proxy, backend, &addresses[0]) });
    let mut hosts = HashSet::from([&addresses[0].host]);
    let own_socket = |address: &Address| {
        let socket = tls(proxy, backend, address);
        json!({ "name": address.host, "match": { "host": address.host }, "transport_socket": socket })
    };
    let others = addresses.iter().filter(|address| hosts.insert(&address.host));
    let matches: Vec<_> = others.map(own_socket).collect();
    if !matches.is_empty() {
        keys["# hosts"] = json!("Each replica must show a certificate for its own host.");
        keys["transport_socket_matches"] = json!(matches);
    }
    keys
}

/// The keys of a backend's cluster that say how much is read at once, in which protocol, and which
/// headers are not sent.
pub fn connection(proxy: &ProxySettings, backend: &Backend, address: &Address) -> Value {
    let mut cluster = json!({
        "# reads": "Small reads keep a burst from overflowing the listener's buffer while the filter holds it.",
        "per_connection_buffer_limit_bytes": READ_LIMIT,
    });
    let http1 = json!({ "http_protocol_options": {} });
    let removal = removal::on_cluster(proxy, backend);
    let mut options = if backend.http2 {
        http2::cluster_options(READ_LIMIT)
    } else if !address.tls {
        json!({
            "#": "vLLM and llama.cpp close a connection after 5 idle seconds. Do not race them for it.",
            "common_http_protocol_options": { "idle_timeout": IDLE_TIMEOUT },
            "explicit_http_config": http1,
        })
    } else if removal.is_some() {
        json!({ "explicit_http_config": http1 })
    } else {
        return cluster;
    };
    extend(&mut options, removal.unwrap_or_default());
    extend(&mut cluster, protocol(options));
    cluster
}

fn inner(proxy: &ProxySettings) -> Value {
    let address = json!({ "envoy_internal_address": { "server_listener_name": INNER } });
    let mut cluster = cluster(INNER, vec![json!({ "endpoint": { "address": address } })]);
    extend(&mut cluster, protocol(inner_hop::cluster_end(proxy.buffer_limit)));
    cluster
}

fn cluster(name: &str, endpoints: Vec<Value>) -> Value {
    json!({
        "name": name,
        "load_assignment": { "cluster_name": name, "endpoints": [{ "lb_endpoints": endpoints }] },
        "#": "Envoy's defaults stop at 1,024 streams and 3 retries. The filter has the limits.",
        "circuit_breakers": { "thresholds": [{
            "max_connections": MANY,
            "max_pending_requests": MANY,
            "max_requests": MANY,
            "max_retries": MANY,
        }] },
    })
}

pub fn endpoint(address: &Address) -> Value {
    let socket = json!({ "address": address.host, "port_value": address.port });
    json!({ "endpoint": { "address": { "socket_address": socket } } })
}

/// An endpoint with its own Host header and, over TLS, the key to its own settings.
fn listed_replica(address: &Address) -> Value {
    let mut replica = endpoint(address);
    replica["endpoint"]["hostname"] = json!(address.authority);
    if address.tls {
        let matched = json!({ "envoy.transport_socket_match": { "host": address.host } });
        replica["metadata"] = json!({ "filter_metadata": matched });
    }
    replica
}

fn protocol(options: Value) -> Value {
    let options = typed("upstreams.http.v3.HttpProtocolOptions", options);
    json!({ "typed_extension_protocol_options": { "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": options } })
}

fn tls(proxy: &ProxySettings, backend: &Backend, address: &Address) -> Value {
    let kind = if address.is_ip { "IP_ADDRESS" } else { "DNS" };
    let mut context = json!({ "common_tls_context": {
        "alpn_protocols": [if backend.http2 { "h2" } else { "http/1.1" }],
        "# versions": "As a client, Envoy stops at TLS 1.2 unless told otherwise.",
        "tls_params": { "tls_maximum_protocol_version": "TLSv1_3" },
        "# verify": "Without this Envoy accepts any certificate.",
        "validation_context": {
            "trusted_ca": { "filename": backend.ca_file.as_ref().unwrap_or(&proxy.ca_file) },
            "match_typed_subject_alt_names": [{ "san_type": kind, "matcher": { "exact": address.host } }],
        },
    } });
    if !address.is_ip {
        context["sni"] = json!(address.host);
    }
    extension("envoy.transport_sockets.tls", "transport_sockets.tls.v3.UpstreamTlsContext", context)
}
