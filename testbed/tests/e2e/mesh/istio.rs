//! A stand-in for istiod: the Envoy configuration that the manifests stand for, by Istio's
//! documented defaults. It leaves out mutual TLS and Istio's own filters.

use serde_json::{Value, json};
use tokenclock::envoy::bootstrap::typed;
use tokenclock::envoy::routes::set_header;

use super::model::{self, Manifests, items, merge, text};

const MANAGER: &str = "/filter_chains/0/filters/0/typed_config";

pub fn gateway(manifests: &Manifests) -> Value {
    let routing = manifests.specs("VirtualService").find(|spec| spec["gateways"][0] != "mesh");
    let filters = plugin(manifests).into_iter().collect();
    let edge = json!({"use_remote_address": true});
    let mut listener = listener(filters, virtual_host(routing.unwrap(), &Value::Null), &edge);
    let mut clusters = Vec::from_iter(manifests.specs("ServiceEntry").map(|entry| {
        let (port, endpoint) = (&entry["ports"][0], &entry["endpoints"][0]);
        let target = (text(&endpoint["address"]), &endpoint["ports"][text(&port["name"])]);
        cluster(&cluster_name(&entry["hosts"][0], &port["number"]), &[target])
    }));
    for patch in patches(manifests, "GATEWAY") {
        let value = &patch["patch"]["value"];
        match (text(&patch["applyTo"]), text(&patch["patch"]["operation"])) {
            ("LISTENER", "MERGE") => merge(&mut listener, value),
            ("NETWORK_FILTER", "MERGE") => {
                merge(&mut listener["filter_chains"][0]["filters"][0], value)
            }
            ("CLUSTER", "MERGE") => {
                let name = &patch["match"]["cluster"]["name"];
                merge(clusters.iter_mut().find(|it| it["name"] == *name).unwrap(), value);
            }
            ("HTTP_FILTER", "INSERT_BEFORE") => {
                let filters =
                    listener.pointer_mut(MANAGER).unwrap()["http_filters"].as_array_mut().unwrap();
                let before =
                    &patch["match"]["listener"]["filterChain"]["filter"]["subFilter"]["name"];
                let position = filters.iter().position(|filter| filter["name"] == *before).unwrap();
                let filter = match value["config_discovery"].is_null() {
                    true => value.clone(),
                    false => discovered(manifests, &value["name"]),
                };
                filters.insert(position, filter);
            }
            other => panic!("the stand-in does not know the patch {other:?}"),
        }
    }
    let mut bootstrap = model::bootstrap(listener, clusters);
    bootstrap["stats_config"] =
        stats(&manifests.spec("Deployment")["template"]["metadata"]["annotations"]);
    bootstrap
}

/// The sidecar of a caller, where the gateway's pods listen on these ports. The mesh's default is
/// to upgrade to HTTP/2.
pub fn sidecar(manifests: &Manifests, replicas: &[Value]) -> Value {
    let routing =
        manifests.specs("VirtualService").find(|spec| spec["gateways"][0] == "mesh").unwrap();
    let (host, port) = (&routing["hosts"][0], &manifests.spec("Service")["ports"][0]["port"]);
    let rule = manifests.specs("DestinationRule").find(|rule| rule["host"] == *host).unwrap();
    let hashed = &rule["trafficPolicy"]["loadBalancer"]["consistentHash"]["httpHeaderName"];

    let mut virtual_host = virtual_host(routing, hashed);
    virtual_host["name"] = json!(format!("{}:{port}", text(host)));
    for patch in patches(manifests, "SIDECAR_OUTBOUND") {
        assert_eq!(patch["applyTo"], "HTTP_ROUTE");
        assert_eq!(patch["match"]["routeConfiguration"]["vhost"]["name"], virtual_host["name"]);
        merge(&mut virtual_host["routes"][0], &patch["patch"]["value"]);
    }
    let endpoints = Vec::from_iter(replicas.iter().map(|port| ("127.0.0.1", port)));
    let mut cluster = cluster(&cluster_name(host, port), &endpoints);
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
    model::bootstrap(listener(Vec::new(), virtual_host, &json!({})), vec![cluster])
}

fn patches<'a>(manifests: &'a Manifests, context: &'a str) -> impl Iterator<Item = &'a Value> {
    let all = manifests.specs("EnvoyFilter").flat_map(|spec| items(&spec["configPatches"]));
    all.filter(move |patch| patch["match"]["context"] == context)
}

fn discovered(manifests: &Manifests, name: &Value) -> Value {
    let all = manifests.specs("EnvoyFilter").flat_map(|spec| items(&spec["configPatches"]));
    let mut added =
        all.filter(|it| it["applyTo"] == "EXTENSION_CONFIG").map(|it| &it["patch"]["value"]);
    let mut filter = added.find(|filter| filter["name"] == *name).unwrap().clone();
    filter["typed_config"]["config"]["vm_config"]["code"] = model::downloaded();
    filter
}

fn plugin(manifests: &Manifests) -> Option<Value> {
    let extension = manifests.specs("TrafficExtension").map(|spec| &spec["wasm"]);
    let plugin = manifests.specs("WasmPlugin").chain(extension).next()?;
    let policy = text(&plugin["failStrategy"]).replace("FAIL_CLOSE", "FAIL_CLOSED");
    Some(model::wasm_filter("llm.tokenclock", &plugin["pluginConfig"], &policy))
}

fn listener(filters: Vec<Value>, virtual_host: Value, settings: &Value) -> Value {
    let mut defaults = json!({
        "stream_idle_timeout": "0s",
        "normalize_path": true,
        "upgrade_configs": [{"upgrade_type": "websocket"}],
    });
    merge(&mut defaults, settings);
    model::listener(filters, virtual_host, &defaults)
}

fn virtual_host(service: &Value, hashed: &Value) -> Value {
    let routes = Vec::from_iter(items(&service["http"]).map(|http| route(http, hashed)));
    json!({"name": "*:80", "domains": ["*"], "include_request_attempt_count": true, "routes": routes})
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
            json!({"retry_on": "connect-failure,refused-stream,unavailable,cancelled", "num_retries": 2})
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

fn cluster(name: &str, endpoints: &[(&str, &Value)]) -> Value {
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
    let kept = ["wasm", "listener_manager", "server"].map(|prefix| json!({"prefix": prefix}));
    json!({
        "use_all_default_tags": false,
        "stats_tags": Vec::from_iter(tags),
        "histogram_bucket_settings": Vec::from_iter(buckets),
        "stats_matcher": {"inclusion_list": {"patterns": kept}},
    })
}
