//! The routes to the backends, and the front hop's route to the filter.

use anyhow::Result;
use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::bootstrap::{INNER, UNKNOWN};
use super::document::extend;
use super::{Backend, DEFAULT_BUFFER_LIMIT, ProxySettings, Setup, relay, steering};

/// What the front hop stamps on a call, as Envoy's format strings.
pub const CALL_HEADERS: [(&str, &str); 2] =
    [(header::CALL, "%UNIQUE_ID%"), (header::START, "%START_TIME(%s%3f)%")];
/// The front hop's retry count.
pub const RETRIES: u32 = 10_000;
/// Envoy's retry conditions on which a backend may already have started on the prompt.
pub const BLIND_RETRIES: [&str; 4] = ["5xx", "gateway-error", "reset", "retriable-4xx"];
/// The default `max_request_size`, and the least that the routes buffer.
pub const BODY_LIMIT: u32 = 32 << 20;

/// The routes' buffer limit: the largest request body that the front hop can send again.
pub fn body_limit(proxy: &ProxySettings) -> u32 {
    let holding = proxy.holding_limit();
    // From an HTTP/1.1 client, one read can be as large as the listener's limit. The first hop of
    // two keeps that small.
    let has_large_reads = holding > proxy.buffer_limit && !proxy.setup.has_two_hops();
    BODY_LIMIT.max(if has_large_reads { 2 * holding } else { holding })
}

/// The virtual host behind the filter.
pub fn to_backends(proxy: &ProxySettings) -> Result<Value> {
    let routes: Vec<_> = by_backend(proxy)?.into_iter().map(|(_, route)| route).collect();
    let mut virtual_host = json!({
        "name": "backends",
        "domains": ["*"],
        "#": "The filter names its choice in a header. Route timeouts are off: it has the deadlines.",
        "routes": routes,
    });
    if proxy.steers() {
        extend(&mut virtual_host, steering::hide_from_backends());
    }
    Ok(virtual_host)
}

/// The routes behind the filter, in their order, each with the backend that it leads to.
pub fn by_backend(proxy: &ProxySettings) -> Result<Vec<(Option<&Backend>, Value)>> {
    let mut routes = Vec::new();
    for backend in &proxy.backends[1..] {
        let named = json!({ "name": header::BACKEND, "string_match": { "exact": backend.name } });
        let route = json!({ "match": { "prefix": "/", "headers": [named] } });
        routes.push((Some(backend), to_backend(proxy, backend, route)?));
    }
    let first = &proxy.backends[0];
    let unknown = json!({
        "#": "After a reload the filter may name a backend that is not here. No other may answer in its \
              name, so the attempt fails, and the filter goes on to the next.",
        "match": { "prefix": "/", "headers": [
            { "name": header::BACKEND, "present_match": true },
            { "name": header::BACKEND, "string_match": { "exact": first.name }, "invert_match": true },
        ] },
        "route": { "cluster": UNKNOWN, "timeout": "0s" },
    });
    routes.push((None, unknown));
    let rest = json!({
        "#": "The first backend also serves what the filter does not route, such as GET /v1/models.",
        "match": { "prefix": "/" },
    });
    routes.push((Some(first), to_backend(proxy, first, rest)?));
    Ok(routes)
}

fn to_backend(proxy: &ProxySettings, backend: &Backend, mut route: Value) -> Result<Value> {
    let mut action = json!({ "cluster": backend.cluster_name(), "timeout": "0s" });
    if backend.cluster.is_none() {
        extend(&mut action, rewrites(backend)?);
    }
    route["route"] = action;
    // Whoever lowers the listener's limit wants no more buffered than that.
    if proxy.holding_limit() >= DEFAULT_BUFFER_LIMIT {
        route["# room"] =
            json!("One large read on top of what the filter holds must not end in a 413 or a 500.");
        route["request_body_buffer_limit"] = json!(body_limit(proxy));
    }

    if !backend.headers_to_remove().is_empty() {
        route["# key"] =
            json!("This backend gets its own key, from Envoy's environment, and not the client's.");
        route["request_headers_to_remove"] = json!(backend.headers_to_remove());
    }
    let headers = backend.header_formats();
    if !headers.is_empty() {
        route["request_headers_to_add"] =
            headers.iter().map(|(name, format)| set_header(name, format)).collect();
    }
    Ok(route)
}

/// The keys of a route's action that give a request the host and the path of a backend's URL.
fn rewrites(backend: &Backend) -> Result<Value> {
    let address = backend.address()?;
    let mut keys = json!({});
    if backend.urls.is_some() {
        keys["# host"] = json!("The Host header is the `hostname` of the replica's endpoint.");
        keys["auto_host_rewrite"] = json!(true);
    } else {
        keys["host_rewrite_literal"] = json!(address.authority);
    }
    if !address.path_prefix.is_empty() {
        keys["prefix_rewrite"] = json!(format!("{}/", address.path_prefix));
    }
    Ok(keys)
}

/// The virtual host of the front hop.
pub fn to_inner(proxy: &ProxySettings) -> Value {
    let general = json!({
        "match": { "prefix": "/" },
        "route": {
            "cluster": INNER,
            "timeout": "0s",
            "#": "The filter decides whether, when and where to retry, and asks for it with this header. \
                  The count is high because each poll of a loading model is one more pass.",
            "retry_policy": {
                "retry_on": "retriable-headers",
                "retriable_headers": [{ "name": header::RETRY, "present_match": true }],
                "num_retries": RETRIES,
                "retry_back_off": { "base_interval": "0.001s", "max_interval": "0.001s" },
            },
        },
        "# body": "A larger request is served, but never retried.",
        "request_body_buffer_limit": body_limit(proxy),
        "# call": "These tie the attempts of a call together.",
        "request_headers_to_add": CALL_HEADERS.map(|(name, format)| set_header(name, format)),
        "response_headers_to_remove": [header::RETRY],
    });
    let mut routes = Vec::new();
    if proxy.setup == Setup::Relay {
        routes.extend(relay::route_with_silence_limit(proxy, &general));
    }
    routes.push(general);
    json!({
        "name": "front",
        "domains": ["*"],
        "include_request_attempt_count": true,
        "routes": routes,
    })
}

pub fn set_header(name: &str, format: &str) -> Value {
    json!({ "header": { "key": name, "value": format }, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD" })
}
