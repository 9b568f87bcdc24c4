//! The Gateway's policies: the filter as an extension, and the limits on either side of it.

use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::{backends, duration, gateway_ref, own, steers_unpatched};
use crate::deploy::envoy::bootstrap::FILTER;
use crate::deploy::envoy::{OnFailure, clusters, document, http2, listeners};
use crate::deploy::generate::mesh::{Mesh, present};

/// Otherwise one invalid message closes an HTTP/2 connection, with the other calls on it.
const FAIL_ALONE: &str = "TerminateStream";

fn policy(mesh: &Mesh, kind: &str, comment: &str, settings: Value) -> Value {
    let mut spec = json!({ "targetRefs": [gateway_ref(mesh)] });
    document::extend(&mut spec, settings);
    mesh.resource(&own(kind), &mesh.settings.name, comment, spec)
}

pub fn extension(mesh: &Mesh) -> Value {
    let secret = mesh.settings.pull_secret.as_ref().map(|name| json!({ "name": name }));
    let source = |url: &str| {
        present(json!({ "url": url, "sha256": mesh.settings.sha256, "pullSecretRef": secret }))
    };
    let code = match mesh.settings.image() {
        Some(image) => json!({ "type": "Image", "image": source(image) }),
        None => json!({ "type": "HTTP", "http": source(&mesh.settings.module) }),
    };
    let wasm = json!({
        "name": FILTER,
        "code": code,
        "#": "Envoy Gateway cannot restart a crashed filter. It serves without it, or answers 503.",
        "failOpen": mesh.proxy.on_failure == OnFailure::Open,
        "config": mesh.proxy.config,
    });
    let comment = "The filter. To put it on a Gateway that you already have, change `targetRefs` \
                   here and in the ClientTrafficPolicy.";
    policy(mesh, "EnvoyExtensionPolicy", comment, json!({ "wasm": [wasm] }))
}

pub fn client_limits(mesh: &Mesh) -> Value {
    // Never below the filter's limit, nor below HTTP/2's smallest window.
    let limit = format!("{}Ki", mesh.listener_limit().div_ceil(1 << 10).max(64));
    let idle = humantime::parse_duration(&listeners::idle_timeout(&mesh.proxy));
    let mut settings = json!({
        "connection": { "bufferLimit": limit },
        "http2": {
            "# window": "Over HTTP/2 the stream window is the buffer limit.",
            "initialStreamWindowSize": limit,
            "initialConnectionWindowSize": "1Gi",
            "# invalid": "One invalid request must not cut the other calls on its connection.",
            "onInvalidMessage": FAIL_ALONE,
        },
        "# idle": "The default of 5 minutes would cut a call before its deadline.",
        "timeout": { "http": { "streamIdleTimeout": duration(idle.unwrap_or_default().as_secs()) } },
        "headers": {
            "# strip": "No client may pick a backend, even while the filter is down.",
            "earlyRequestHeaders": { "remove": mesh.reserved_headers() },
            "# underscores": "Otherwise a request with a header such as session_id gets a 400.",
            "withUnderscoresAction": "Allow",
        },
        "# old": "Otherwise HTTP/1.0 gets a 426.",
        "http1": { "http10": {} },
        "# slashes": "A model's name in a path may have an escaped slash, which by default gets a redirect. \
                      Mind this where a policy on the same Gateway authorizes by path.",
        "path": { "escapedSlashesAction": "KeepUnchanged" },
    });
    if steers_unpatched(mesh) {
        let hiding = json!({
            "# replica": "Session persistence writes the replica's address into responses.",
            "lateResponseHeaders": { "remove": [header::REPLICA] },
        });
        document::extend(&mut settings["headers"], hiding);
    }
    let comment = "Required. Envoy Gateway's buffers default to 32 KiB, and the filter's \
                   `buffer_limit` must never be above them.";
    policy(mesh, "ClientTrafficPolicy", comment, settings)
}

pub fn backend_limits(mesh: &Mesh) -> Value {
    let limits = json!({
        "maxConnections": clusters::MANY,
        "maxPendingRequests": clusters::MANY,
        "maxParallelRequests": clusters::MANY,
    });
    let comment = "Envoy's defaults stop at 1,024 streams. The filter has the limits.";
    let mut settings = json!({ "circuitBreaker": limits });
    if mesh.upstreams.iter().any(|upstream| !upstream.address.tls) {
        settings["#"] = json!("vLLM and llama.cpp close a connection after 5 idle seconds.");
        settings["timeout"] =
            json!({ "http": { "connectionIdleTimeout": clusters::IDLE_TIMEOUT } });
    }
    if mesh.upstreams.iter().any(|upstream| upstream.backend.http2) {
        settings["circuitBreaker"]["maxRequestsPerConnection"] = json!(http2::MAX_REQUESTS);
        settings["# shared"] = json!(
            "Calls share an HTTP/2 connection. Neither an invalid reply nor clients that give up may close it."
        );
        settings["http2"] = json!({ "onInvalidMessage": FAIL_ALONE });
    }
    if mesh.proxy.steers() {
        settings["# turns"] =
            json!("The filter finds a pool's replicas by the calls that it leaves unsteered.");
        settings["loadBalancer"] = json!({ "type": "RoundRobin" });
    }
    if backends::behind_cluster_ips(mesh).next().is_some() {
        settings["# pods"] = json!(
            "Otherwise Envoy Gateway itself answers for a Service with no ready pod, which the filter \
             does not take for the backend's failure, so no call moves to another."
        );
        settings["routingType"] = json!("Service");
    }
    policy(mesh, "BackendTrafficPolicy", comment, settings)
}
