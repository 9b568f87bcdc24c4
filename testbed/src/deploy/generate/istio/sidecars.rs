//! The front hop: what each caller's sidecar does with a request for the gateway.

use anyhow::{Result, ensure};
use hyper::StatusCode;
use serde_json::{Map, Value, json};
use tokenclock_core::names::header;

use super::PORT;
use super::patch::ENVOY_FILTER;
use super::traffic::{DESTINATION_RULE, VIRTUAL_SERVICE};
use crate::deploy::deployment::whole_number;
use crate::deploy::envoy::{document, http2, routes};
use crate::deploy::generate::mesh::{Mesh, Service};

/// Obsolete, so no backend sends it; a 5xx, so it is still a fair answer if no retry follows.
const MARK_STATUS: StatusCode = StatusCode::NOT_EXTENDED;

pub fn mark_status(mesh: &Mesh) -> &Value {
    &mesh.proxy.config["retry"]["mark_status"]
}

/// Also gives the filter its `mark_status`, since a VirtualService cannot retry on a header.
pub fn front_hop(mesh: &mut Mesh) -> Result<Vec<Value>> {
    let mark = whole_number(mark_status(mesh)).map_or(MARK_STATUS.as_u16(), |status| status as u16);
    ensure!(
        StatusCode::from_u16(mark).is_ok_and(|status| status.canonical_reason().is_some()),
        "retry.mark_status: Istio retries only registered status codes, and {mark} is none; use {}",
        MARK_STATUS.as_u16()
    );
    mesh.proxy.config["retry"]["mark_status"] = json!(mark);

    let (name, host) = name_and_host(mesh);
    Ok(vec![
        route(mesh, &name, &host),
        affinity(mesh, &name, &host),
        body_limit(mesh, &name, &host),
    ])
}

/// Istio does not use mutual TLS to a gateway by itself. [`front_hop`] includes this.
pub fn mutual_tls(mesh: &Mesh) -> Value {
    let (name, host) = name_and_host(mesh);
    destination_rule(mesh, &name, &host, json!({}))
}

fn name_and_host(mesh: &Mesh) -> (String, String) {
    let (name, namespace) = (mesh.settings.name.clone(), mesh.settings.namespace.clone());
    (format!("{name}-front"), Service { name, namespace }.host())
}

fn route(mesh: &Mesh, name: &str, host: &str) -> Value {
    let stamps: Map<_, _> = routes::CALL_HEADERS
        .iter()
        .map(|(name, format)| (name.to_string(), json!(format)))
        .collect();
    let route = json!({
        "name": name,
        "route": [{ "destination": { "host": host, "port": { "number": PORT } } }],
        "# retries": "The filter decides whether, when and where to retry, and asks for it with this \
                      status. The count is high because each poll of a loading model is one more pass.",
        "retries": {
            "attempts": routes::RETRIES,
            "retryOn": mark_status(mesh).to_string(),
            "backoff": "1ms",
            "retryIgnorePreviousHosts": false,
        },
        "# call": "These tie the attempts of a call together, and overwrite what a client sent.",
        "headers": { "request": { "set": stamps }, "response": { "remove": [header::RETRY] } },
    });
    let spec = json!({ "hosts": [host], "gateways": ["mesh"], "http": [route] });
    mesh.resource(VIRTUAL_SERVICE, name, "The front hop, in each caller's sidecar.", spec)
}

fn affinity(mesh: &Mesh, name: &str, host: &str) -> Value {
    let policy = json!({
        "#": "Only the replica that saw an attempt fail knows which backend not to try again.",
        "loadBalancer": { "consistentHash": { "httpHeaderName": "x-request-id" } },
        "connectionPool": { "http": {
            "# http1": "Each call has a connection to itself, whatever the mesh's default is, so that none \
                        can cut another.",
            "h2UpgradePolicy": "DO_NOT_UPGRADE",
            "# resets": "If you do choose HTTP/2, this keeps clients that give up from closing a shared one.",
            "maxRequestsPerConnection": http2::MAX_REQUESTS,
        } },
    });
    destination_rule(mesh, name, host, policy)
}

fn destination_rule(mesh: &Mesh, name: &str, host: &str, more: Value) -> Value {
    let mut policy = json!({ "tls": { "mode": "ISTIO_MUTUAL", "sni": host } });
    document::extend(&mut policy, more);
    let spec = json!({ "host": host, "trafficPolicy": policy });
    mesh.resource(DESTINATION_RULE, name, "How sidecars reach the gateway.", spec)
}

fn body_limit(mesh: &Mesh, name: &str, host: &str) -> Value {
    let settings = &mesh.settings;
    let virtual_host = json!({ "name": format!("{host}:{PORT}") });
    let patch = json!({
        "applyTo": "HTTP_ROUTE",
        "match": { "context": "SIDECAR_OUTBOUND", "routeConfiguration": { "vhost": virtual_host } },
        "patch": {
            "operation": "MERGE",
            "value": { "request_body_buffer_limit": routes::body_limit(&mesh.proxy) },
        },
    });
    let comment = "Without this a sidecar cannot retry a request over 1 MiB. It is in the root \
                   namespace so that it reaches every sidecar, and changes only the route above.";
    let name = format!("{name}-{}", settings.namespace);
    let mut filter =
        mesh.resource(ENVOY_FILTER, &name, comment, json!({ "configPatches": [patch] }));
    filter["metadata"]["namespace"] = json!(settings.root_namespace);
    filter
}
