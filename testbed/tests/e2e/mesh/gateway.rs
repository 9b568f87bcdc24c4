//! A stand-in for Envoy Gateway's controller: the Envoy configuration that the manifests stand for.

use serde_json::{Value, json};
use tokenclock::envoy::bootstrap::extension;
use tokenclock::envoy::listeners::strip_headers;
use tokenclock::envoy::routes::set_header;

use super::model::{self, Manifests, items, merge, text};

const FILTER: &str = "envoy.filters.http.wasm/envoyextensionpolicy/llm/tokenclock/wasm/0";

pub fn proxy(manifests: &Manifests) -> Value {
    let rules = || items(&manifests.spec("HTTPRoute")["rules"]).enumerate();
    let routes = Vec::from_iter(rules().map(|(index, rule)| route(index, rule)));
    let virtual_host = json!({"name": "llm", "domains": ["*"], "routes": routes});
    let mut listener = model::listener(vec![filter(manifests)], virtual_host, &manager(manifests));
    // Envoy Gateway's default, unless a ClientTrafficPolicy has `enableEnvoyHeaders`.
    let router = "/filter_chains/0/filters/0/typed_config/http_filters/1/typed_config";
    listener.pointer_mut(router).unwrap()["suppress_envoy_headers"] = json!(true);
    listener["per_connection_buffer_limit_bytes"] =
        bytes(&manifests.spec("ClientTrafficPolicy")["connection"]["bufferLimit"], 32 << 10);
    for operation in patches(manifests).filter(|it| it["jsonPath"].is_null()) {
        // Envoy Gateway puts a listener's only plain chain into `default_filter_chain`.
        let path = text(&operation["path"]).replace("/default_filter_chain/", "/filter_chains/0/");
        let (parent, key) = path.rsplit_once('/').unwrap();
        listener.pointer_mut(parent).unwrap()[key] = operation["value"].clone();
    }
    let clusters = rules().map(|(index, rule)| cluster(manifests, index, rule)).collect();
    let mut bootstrap = model::bootstrap(listener, clusters);
    let extra = text(&manifests.spec("EnvoyProxy")["bootstrap"]["value"]);
    merge(&mut bootstrap, &serde_norway::from_str(extra).unwrap());
    bootstrap
}

fn patches(manifests: &Manifests) -> impl Iterator<Item = &Value> {
    items(&manifests.spec("EnvoyPatchPolicy")["jsonPatches"]).map(|patch| &patch["operation"])
}

/// It is listed as disabled, and each route turns it on.
fn filter(manifests: &Manifests) -> Value {
    let wasm = &manifests.spec("EnvoyExtensionPolicy")["wasm"][0];
    let policy = if wasm["failOpen"] == true { "FAIL_OPEN" } else { "FAIL_CLOSED" };
    let mut filter = model::wasm_filter(text(&wasm["name"]), &wasm["config"], policy);
    merge(&mut filter, &json!({"name": FILTER, "disabled": true}));
    for operation in patches(manifests).filter(|it| !it["jsonPath"].is_null()) {
        assert!(text(&operation["jsonPath"]).contains(&format!("'{}'", text(&wasm["name"]))));
        filter["typed_config"]["config"][text(&operation["path"])] = operation["value"].clone();
    }
    filter
}

fn manager(manifests: &Manifests) -> Value {
    let client = manifests.spec("ClientTrafficPolicy");
    let log = &manifests.spec("EnvoyProxy")["telemetry"]["accessLog"]["settings"][0];
    let file = json!({
        "path": log["sinks"][0]["file"]["path"],
        "log_format": {"text_format_source": {"inline_string": log["format"]["text"]}},
    });
    let allows_underscores = client["headers"]["withUnderscoresAction"] == "Allow";
    let keeps_slashes = client["path"]["escapedSlashesAction"] == "KeepUnchanged";
    let mut manager = json!({
        "use_remote_address": true,
        "normalize_path": true,
        "merge_slashes": true,
        "path_with_escaped_slashes_action": if keeps_slashes { "KEEP_UNCHANGED" } else { "UNESCAPE_AND_REDIRECT" },
        "common_http_protocol_options": {
            "headers_with_underscores_action": if allows_underscores { "ALLOW" } else { "REJECT_REQUEST" },
        },
        "http_protocol_options": {"accept_http_10": client["http1"]["http10"].is_object()},
        "stream_idle_timeout": client["timeout"]["http"]["streamIdleTimeout"],
        "http2_protocol_options": {
            "initial_stream_window_size": bytes(&client["http2"]["initialStreamWindowSize"], 64 << 10),
            "initial_connection_window_size": bytes(&client["http2"]["initialConnectionWindowSize"], 1 << 20),
            "override_stream_error_on_invalid_http_message": client["http2"]["onInvalidMessage"] == "TerminateStream",
        },
        "access_log": [extension("envoy.access_loggers.file", "access_loggers.file.v3.FileAccessLog", file)],
    });
    let removed = items(&client["headers"]["earlyRequestHeaders"]["remove"]).map(text);
    merge(&mut manager, &strip_headers(&Vec::from_iter(removed)));
    manager
}

fn route(index: usize, rule: &Value) -> Value {
    let filter = |key| items(&rule["filters"]).find_map(|it| it.get(key)).unwrap_or(&Value::Null);
    let (rewrite, headers) = (filter("urlRewrite"), filter("requestHeaderModifier"));
    let matcher = &rule["matches"][0];
    let exact = items(&matcher["headers"])
        .map(|it| json!({"name": it["name"], "string_match": {"exact": it["value"]}}));
    let set = items(&headers["set"]).map(|it| set_header(text(&it["name"]), text(&it["value"])));
    let enabled =
        json!({"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "config": {}});
    json!({
        "match": {"prefix": matcher["path"]["value"], "headers": Vec::from_iter(exact)},
        "route": {
            "cluster": cluster_name(index),
            "timeout": rule["timeouts"]["request"],
            "host_rewrite_literal": rewrite["hostname"],
            "prefix_rewrite": rewrite["path"]["replacePrefixMatch"],
            "upgrade_configs": [{"upgrade_type": "websocket"}],
        },
        "request_headers_to_add": Vec::from_iter(set),
        "request_headers_to_remove": headers["remove"],
        "typed_per_filter_config": {FILTER: enabled},
    })
}

fn cluster(manifests: &Manifests, index: usize, rule: &Value) -> Value {
    let ip = &manifests.named("Backend", &rule["backendRefs"][0]["name"])["endpoints"][0]["ip"];
    let breaker = &manifests.spec("BackendTrafficPolicy")["circuitBreaker"];
    let limits = json!({
        "max_connections": breaker["maxConnections"],
        "max_pending_requests": breaker["maxPendingRequests"],
        "max_requests": breaker["maxParallelRequests"],
    });
    let mut cluster =
        model::cluster(&cluster_name(index), &[(text(&ip["address"]), &ip["port"])], limits);
    cluster["per_connection_buffer_limit_bytes"] = json!(32 << 10);
    cluster
}

fn cluster_name(rule: usize) -> String {
    format!("httproute/llm/tokenclock/rule/{rule}")
}

/// A Kubernetes quantity, or Envoy Gateway's default.
fn bytes(quantity: &Value, default: u64) -> Value {
    let scaled =
        |(unit, shift)| Some(quantity.as_str()?.strip_suffix(unit)?.parse::<u64>().ok()? << shift);
    json!([("Ki", 10), ("Mi", 20), ("Gi", 30)].into_iter().find_map(scaled).unwrap_or(default))
}
