//! A cluster for each backend, and one for the inner hop.

use anyhow::Result;
use serde_json::{Value, json};

use super::backend::Address;
use super::bootstrap::{INNER, extension, typed};
use super::document::extend;
use super::{Backend, ProxySettings, Setup};

/// The smallest stream window that HTTP/2 starts with.
const MIN_WINDOW: u32 = 65_535;
/// A circuit breaker that never trips.
pub const MANY: u32 = 1_000_000;
/// How long a plain HTTP/1.1 connection to a backend is kept idle.
pub const IDLE_TIMEOUT: &str = "4s";
/// The most that Envoy reads from a backend at once.
pub const READ_LIMIT: u32 = 32 << 10;

pub fn all(proxy: &ProxySettings) -> Result<Vec<Value>> {
    let mut clusters = Vec::new();
    if proxy.setup == Setup::TwoHops {
        clusters.push(inner(proxy));
    }
    for backend in &proxy.backends {
        clusters.push(for_backend(proxy, backend)?);
    }
    Ok(clusters)
}

fn for_backend(proxy: &ProxySettings, backend: &Backend) -> Result<Value> {
    let address = backend.address()?;
    let mut cluster = cluster(&backend.name, endpoint(&address));
    if !address.is_ip {
        // A hosted service answers with ever new addresses; a local name lists its replicas.
        let discovery = if address.tls { "LOGICAL_DNS" } else { "STRICT_DNS" };
        extend(&mut cluster, json!({ "type": discovery, "dns_lookup_family": "V4_PREFERRED" }));
    }
    extend(&mut cluster, connection(backend, &address));
    if address.tls {
        cluster["transport_socket"] = tls(proxy, backend, &address);
    }
    Ok(cluster)
}

/// The keys of a backend's cluster that say how much is read at once, and in which protocol.
pub fn connection(backend: &Backend, address: &Address) -> Value {
    let mut cluster = json!({
        "# reads": "Small reads keep a burst from overflowing the listener's buffer while the filter holds it.",
        "per_connection_buffer_limit_bytes": READ_LIMIT,
    });
    if backend.http2 {
        let windows = http2_windows(READ_LIMIT);
        extend(
            &mut cluster,
            protocol(json!({ "explicit_http_config": { "http2_protocol_options": windows } })),
        );
    } else if !address.tls {
        let options = json!({
            "#": "vLLM and llama.cpp close a connection after 5 idle seconds. Do not race them for it.",
            "common_http_protocol_options": { "idle_timeout": IDLE_TIMEOUT },
            "explicit_http_config": { "http_protocol_options": {} },
        });
        extend(&mut cluster, protocol(options));
    }
    cluster
}

fn inner(proxy: &ProxySettings) -> Value {
    let address = json!({ "envoy_internal_address": { "server_listener_name": INNER } });
    let mut cluster = cluster(INNER, json!({ "endpoint": { "address": address } }));
    let options = json!({
        "# resets": "After 250 early resets Envoy takes a connection for an attack and closes it with all its \
                     streams. Clients that give up must not cause that here.",
        "common_http_protocol_options": { "max_requests_per_connection": 200 },
        "# http2": "HTTP/2 needs less memory here than HTTP/1.1.",
        "explicit_http_config": { "http2_protocol_options": shared_http2(proxy.buffer_limit) },
    });
    extend(&mut cluster, protocol(options));
    cluster
}

/// HTTP/2 on a connection that carries the calls of many clients, for either of its ends.
pub fn shared_http2(stream_window: u32) -> Value {
    let mut options = http2_windows(stream_window);
    let isolate = json!({
        "# invalid": "Calls share this connection. Without this, one invalid request or reply closes it \
                      and cuts them all.",
        "override_stream_error_on_invalid_http_message": true,
    });
    extend(&mut options, isolate);
    options
}

fn cluster(name: &str, endpoint: Value) -> Value {
    json!({
        "name": name,
        "load_assignment": { "cluster_name": name, "endpoints": [{ "lb_endpoints": [endpoint] }] },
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

fn protocol(options: Value) -> Value {
    let options = typed("upstreams.http.v3.HttpProtocolOptions", options);
    json!({ "typed_extension_protocol_options": { "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": options } })
}

/// The connection's window is as large as it can be, so that streams whose clients have stopped
/// reading cannot use it up and stall the others.
pub fn http2_windows(stream_window: u32) -> Value {
    json!({ "initial_stream_window_size": stream_window.max(MIN_WINDOW), "initial_connection_window_size": i32::MAX })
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
