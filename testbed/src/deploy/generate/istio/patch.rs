//! An EnvoyFilter for the gateway, and the forms of its patches.

use serde_json::{Value, json};

use crate::deploy::envoy::document::extend;
use crate::deploy::generate::mesh::{Mesh, present};

pub const ENVOY_FILTER: &str = "networking.istio.io/v1alpha3 EnvoyFilter";
const MANAGER: &str = "envoy.filters.network.http_connection_manager";

pub fn on_gateway(mesh: &Mesh, name: &str, comment: &str, patches: Vec<Value>) -> Value {
    let spec = json!({ "workloadSelector": { "labels": mesh.labels() }, "configPatches": patches });
    mesh.resource(ENVOY_FILTER, name, comment, spec)
}

/// With no `place`, it goes to all of its kind that Istio has made for the gateway.
pub fn patch(operation: &str, apply_to: &str, place: Value, value: Value) -> Value {
    let mut matched = json!({ "context": "GATEWAY" });
    extend(&mut matched, place);
    let patch = present(json!({ "operation": operation, "value": value }));
    json!({ "applyTo": apply_to, "match": matched, "patch": patch })
}

pub fn before_router(filter: Value) -> Value {
    patch("INSERT_BEFORE", "HTTP_FILTER", at_filter("envoy.filters.http.router"), filter)
}

pub fn in_manager() -> Value {
    json!({ "listener": { "filterChain": { "filter": { "name": MANAGER } } } })
}

pub fn at_filter(name: &str) -> Value {
    let mut place = in_manager();
    place["listener"]["filterChain"]["filter"]["subFilter"] = json!({ "name": name });
    place
}

pub fn at_route(name: &str) -> Value {
    json!({ "routeConfiguration": { "vhost": { "route": { "name": name } } } })
}
