//! A stand-in for istiod and its agent: the Envoy configuration that the manifests stand for. It
//! leaves out TLS, and the filters that only Istio's build of Envoy has.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};
use tokenclock::envoy::bootstrap::{extension, type_url, typed};
use tokenclock::envoy::routes::set_header;

use super::envoy_filter;
use super::model::{
    self, Kubernetes, Manifests, Resources, http_filter, items, manager_of, merge, text,
};

const RBAC: &str = "filters.http.rbac.v3.RBAC";
const PLUGIN: &str = "extensions.istio.io/wasmplugin/llm.tokenclock";

pub fn gateway(manifests: &Manifests, kubernetes: &Kubernetes) -> Value {
    let mut resources = gateway_resources(manifests, kubernetes);
    for listener in &mut resources.listeners {
        let filters = manager_of(listener)["http_filters"].as_array_mut().unwrap();
        filters.retain(|filter| !text(&filter["name"]).starts_with("istio."));
        for listed in filters.iter_mut().filter(|it| it.get("config_discovery").is_some()) {
            discover(manifests, kubernetes, listed);
        }
    }
    let mut bootstrap = resources.into_bootstrap();
    let internal = "bootstrap.internal_listener.v3.InternalListener";
    bootstrap["bootstrap_extensions"] = json!([extension(
        "envoy.bootstrap.internal_listener",
        internal,
        json!({"buffer_size_kb": 64})
    )]);
    bootstrap["stats_config"] =
        stats(&manifests.spec("Deployment")["template"]["metadata"]["annotations"]);
    bootstrap
}

/// What istiod sends, with Istio's own filters.
pub fn gateway_resources(manifests: &Manifests, kubernetes: &Kubernetes) -> Resources {
    let routing = manifests.specs("VirtualService").find(|it| it["gateways"][0] != "mesh").unwrap();
    let plugin = plugin(manifests).map(|_| {
        let types = [type_url("filters.http.wasm.v3.Wasm"), type_url(RBAC)];
        json!({"name": PLUGIN, "config_discovery": {"type_urls": types}})
    });
    let mut clusters = Vec::<Value>::new();
    // Istio can be set to give a gateway only the clusters that its VirtualServices name.
    for destination in items(&routing["http"]).map(|http| &http["route"][0]["destination"]) {
        let (host, port) = (&destination["host"], &destination["port"]["number"]);
        let endpoints = match manifests.specs("ServiceEntry").find(|it| it["hosts"][0] == *host) {
            Some(entry) => items(&entry["endpoints"])
                .flat_map(|it| kubernetes.endpoints(text(&it["address"]), &it["ports"]["http"]))
                .collect(),
            None => kubernetes.endpoints(text(host), port),
        };
        if clusters.iter().all(|known| known["name"] != cluster_name(host, port)) {
            clusters.push(cluster(&cluster_name(host, port), endpoints));
        }
    }
    let mut resources = Resources {
        listeners: vec![listener(plugin, &json!({"use_remote_address": true}))],
        tables: vec![table("*:80", routing, &Value::Null)],
        clusters,
    };
    envoy_filter::apply(manifests, "GATEWAY", &mut resources);
    resources
}

/// The sidecar of a caller, where the gateway's pods listen on these ports. The mesh's default is
/// to upgrade to HTTP/2.
pub fn sidecar(manifests: &Manifests, replicas: &[Value]) -> Value {
    let routing =
        manifests.specs("VirtualService").find(|spec| spec["gateways"][0] == "mesh").unwrap();
    let (host, port) = (&routing["hosts"][0], &manifests.spec("Service")["ports"][0]["port"]);
    let rule = manifests.specs("DestinationRule").find(|rule| rule["host"] == *host).unwrap();
    let hashed = &rule["trafficPolicy"]["loadBalancer"]["consistentHash"]["httpHeaderName"];

    let endpoints = replicas.iter().flat_map(|port| Kubernetes::new().endpoints("127.0.0.1", port));
    let mut cluster = cluster(&cluster_name(host, port), endpoints.collect());
    cluster["lb_policy"] = json!(if hashed.is_null() { "LEAST_REQUEST" } else { "RING_HASH" });
    let pool = &rule["trafficPolicy"]["connectionPool"]["http"];
    let protocol = match pool["h2UpgradePolicy"] == "DO_NOT_UPGRADE" {
        true => "http_protocol_options",
        false => "http2_protocol_options",
    };
    let options = json!({
        "common_http_protocol_options": {"max_requests_per_connection": pool["maxRequestsPerConnection"]},
        "explicit_http_config": {protocol: {}},
    });
    let message = "upstreams.http.v3.HttpProtocolOptions";
    cluster["typed_extension_protocol_options"] =
        json!({format!("envoy.extensions.{message}"): typed(message, options)});
    let mut resources = Resources {
        listeners: vec![listener(None, &json!({}))],
        tables: vec![table(&format!("{}:{port}", text(host)), routing, hashed)],
        clusters: vec![cluster],
    };
    envoy_filter::apply(manifests, "SIDECAR_OUTBOUND", &mut resources);
    let filters = manager_of(&mut resources.listeners[0])["http_filters"].as_array_mut().unwrap();
    filters.retain(|filter| !text(&filter["name"]).starts_with("istio."));
    resources.into_bootstrap()
}

/// istiod serves any name that a proxy asks for, whichever listener has it. The agent then swaps a
/// remote module for a file, or the whole filter for RBAC. Envoy reads the result from a file here,
/// and so holds it against the entry's `type_urls` as it would there.
fn discover(manifests: &Manifests, kubernetes: &Kubernetes, listed: &mut Value) {
    let mut added = envoy_filter::extension_configs(manifests).cloned().chain(plugin(manifests));
    let mut filter = added.find(|filter| filter["name"] == listed["name"]).unwrap();
    let plugin = &mut filter["typed_config"]["config"];
    plugin["vm_config"]["code"] = model::downloaded();
    if kubernetes.download_fails {
        let rules =
            if plugin["failure_policy"] == "FAIL_OPEN" { json!({}) } else { json!({"rules": {}}) };
        filter["typed_config"] = typed(RBAC, rules);
    }
    filter["@type"] = json!("type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig");
    let content = json!({"resources": [filter]}).to_string();
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    let path = kubernetes.folder.path().join(format!("{}.json", hasher.finish()));
    std::fs::write(&path, content).unwrap();
    listed["config_discovery"]["config_source"] = json!({"path_config_source": {"path": path}});
}

/// To a plugin's `match`, a gateway's listener is a client.
fn plugin(manifests: &Manifests) -> Option<Value> {
    let spec = manifests.specs("WasmPlugin").chain(manifests.specs("TrafficExtension")).next()?;
    if items(&spec["match"]).any(|it| it["mode"] == "SERVER") {
        return None;
    }
    let plugin = spec.get("wasm").unwrap_or(spec);
    let policy = text(&plugin["failStrategy"]).replace("FAIL_CLOSE", "FAIL_CLOSED");
    let mut filter = model::wasm_filter("llm.tokenclock", &plugin["pluginConfig"], &policy);
    filter["name"] = json!(PLUGIN);
    Some(filter)
}

fn listener(plugin: Option<Value>, settings: &Value) -> Value {
    let mut filters = vec![json!({"name": "istio.metadata_exchange"})];
    filters.extend(plugin);
    filters.extend([
        http_filter("grpc_stats", "FilterConfig", json!({"emit_filter_state": true})),
        json!({"name": "istio.alpn"}),
        http_filter("fault", "HTTPFault", json!({})),
        http_filter("cors", "Cors", json!({})),
        json!({"name": "istio.stats"}),
        http_filter("router", "Router", json!({})),
    ]);
    let mut defaults = json!({
        "stream_idle_timeout": "0s",
        "normalize_path": true,
        "path_with_escaped_slashes_action": "KEEP_UNCHANGED",
        "upgrade_configs": [{"upgrade_type": "websocket"}],
    });
    merge(&mut defaults, settings);
    let chain = model::chain("routes", filters, &defaults);
    json!({"name": "llm", "address": model::free_port(), "filter_chains": [chain]})
}

fn table(host: &str, service: &Value, hashed: &Value) -> Value {
    let routes = Vec::from_iter(items(&service["http"]).map(|http| route(http, hashed)));
    let host = json!({"name": host, "domains": ["*"], "include_request_attempt_count": true, "routes": routes});
    model::without_nulls(json!({"name": "routes", "virtual_hosts": [host]}))
}

fn route(http: &Value, hashed: &Value) -> Value {
    let entries = |map: &Value| map.as_object().cloned().unwrap_or_default().into_iter();
    let (matcher, destination) = (&http["match"][0], &http["route"][0]["destination"]);
    let exact =
        entries(&matcher["headers"]).map(|(name, it)| json!({"name": name, "string_match": it}));
    let set =
        entries(&http["headers"]["request"]["set"]).map(|(name, it)| set_header(&name, text(&it)));
    json!({
        "name": http["name"],
        "match": {"prefix": matcher["uri"]["prefix"].as_str().unwrap_or("/"), "headers": Vec::from_iter(exact)},
        "route": {
            "cluster": cluster_name(&destination["host"], &destination["port"]["number"]),
            "timeout": "0s",
            "host_rewrite_literal": http["rewrite"]["authority"],
            "prefix_rewrite": http["rewrite"]["uri"],
            "retry_policy": retry_policy(&http["retries"]),
            "hash_policy": hashed.as_str().map(|name| json!([{"header": {"header_name": name}}])),
        },
        "request_headers_to_add": Vec::from_iter(set),
        "request_headers_to_remove": http["headers"]["request"]["remove"],
        "response_headers_to_remove": http["headers"]["response"]["remove"],
    })
}

fn retry_policy(retries: &Value) -> Value {
    match retries["attempts"].as_u64() {
        None => {
            let elsewhere = extension(
                "envoy.retry_host_predicates.previous_hosts",
                "retry.host.previous_hosts.v3.PreviousHostsPredicate",
                json!({}),
            );
            json!({
                "retry_on": "connect-failure,refused-stream,unavailable,cancelled,retriable-status-codes",
                "num_retries": 2,
                "retry_host_predicate": [elsewhere],
                "host_selection_retry_max_attempts": 5,
            })
        }
        Some(0) => Value::Null,
        Some(attempts) => {
            assert_eq!(retries["retryIgnorePreviousHosts"], false);
            let back_off = humantime::parse_duration(text(&retries["backoff"])).unwrap();
            json!({
                "retry_on": "retriable-status-codes",
                "retriable_status_codes": [text(&retries["retryOn"]).parse::<u16>().unwrap()],
                "num_retries": attempts,
                "retry_back_off": {"base_interval": format!("{}s", back_off.as_secs_f64())},
            })
        }
    }
}

fn cluster_name(host: &Value, port: &Value) -> String {
    format!("outbound|{port}||{}", text(host))
}

fn cluster(name: &str, endpoints: Vec<Value>) -> Value {
    let limits = ["max_connections", "max_pending_requests", "max_requests", "max_retries"];
    model::cluster(name, endpoints, limits.map(|limit| (limit, u32::MAX)).into_iter().collect())
}

fn stats(annotations: &Value) -> Value {
    let tags = text(&annotations["sidecar.istio.io/extraStatTags"]).split(',');
    let tags = tags.map(|tag| json!({"tag_name": tag, "regex": format!(r"({tag}=\.=(.*?);\.;)")}));
    let buckets: serde_json::Map<_, _> =
        serde_json::from_str(text(&annotations["sidecar.istio.io/statsHistogramBuckets"])).unwrap();
    let buckets =
        buckets.iter().map(|(prefix, it)| json!({"match": {"prefix": prefix}, "buckets": it}));
    let mut kept =
        Vec::from(["wasm", "listener_manager", "server"].map(|it| json!({"prefix": it})));
    let config: Value = serde_json::from_str(text(&annotations["proxy.istio.io/config"])).unwrap();
    kept.extend(
        items(&config["proxyStatsMatcher"]["inclusionSuffixes"]).map(|it| json!({"suffix": it})),
    );
    json!({
        "use_all_default_tags": false,
        "stats_tags": Vec::from_iter(tags),
        "histogram_bucket_settings": Vec::from_iter(buckets),
        "stats_matcher": {"inclusion_list": {"patterns": kept}},
    })
}
