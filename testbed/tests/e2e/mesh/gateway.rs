//! A stand-in for Envoy Gateway's controller: the Envoy configuration that the manifests stand for.
//! It leaves out TLS, and lets a Backend have a loopback address.

use std::cmp::Reverse;

use serde_json::{Value, json};
use tokenclock::envoy::bootstrap::{extension, typed};
use tokenclock::envoy::listeners::strip_headers;
use tokenclock::envoy::routes::set_header;

use super::model::{
    self, Kubernetes, Manifests, Resources, SecurityPolicy, http_filter, items, merge, text,
};
use super::patch_policy;

const FILTER: &str = "envoy.filters.http.wasm/envoyextensionpolicy/llm/tokenclock/wasm/0";
const SESSION: &str = "envoy.filters.http.stateful_session";
const RBAC: &str = "envoy.filters.http.rbac";

pub fn proxy(manifests: &Manifests, kubernetes: &Kubernetes) -> Value {
    let (resources, failures) = resources(manifests, kubernetes);
    if kubernetes.security_policy != Some(SecurityPolicy::Broken) {
        let unused = if kubernetes.names_by_port { "tokenclock" } else { "tokenclock-by-port" };
        let harmful =
            |(policy, why): &&(String, String)| policy != unused || !why.contains("not found");
        assert_eq!(failures.iter().find(harmful), None);
    }
    let mut bootstrap = resources.into_bootstrap();
    let pods = manifests.spec("EnvoyProxy");
    merge(&mut bootstrap, &serde_norway::from_str(text(&pods["bootstrap"]["value"])).unwrap());

    // An image volume has the module under its name in the image.
    let deployment = &pods["provider"]["kubernetes"]["envoyDeployment"];
    let mut json = bootstrap.to_string();
    for mount in items(&deployment["container"]["volumeMounts"]) {
        let volume = items(&deployment["pod"]["volumes"]).find(|it| it["name"] == mount["name"]);
        assert!(volume.unwrap()["image"]["reference"].is_string());
        let path = format!("{}/plugin.wasm", text(&mount["mountPath"]));
        json = json.replace(&path, tokenclock::envoy::module::FILE_NAME);
    }
    serde_json::from_str(&json).unwrap()
}

/// What Envoy Gateway sends, and each patch that failed, by the name of its policy.
fn resources(manifests: &Manifests, kubernetes: &Kubernetes) -> (Resources, Vec<(String, String)>) {
    let (listener, table) = match kubernetes.names_by_port {
        true => ("tcp-80", "http-80"),
        false => ("llm/tokenclock/http", "llm/tokenclock/http"),
    };
    let (mut routes, mut clusters) = (Vec::new(), Vec::new());
    for resource in manifests.all("HTTPRoute") {
        for (index, spec) in items(&resource["spec"]["rules"]).enumerate() {
            let name =
                format!("httproute/llm/{}/rule/{index}", text(&resource["metadata"]["name"]));
            let rule = Rule { manifests, kubernetes, name, spec };
            routes.extend(rule.routes());
            clusters.extend(rule.cluster());
        }
    }
    // More headers go first, and then more exact ones. Any other tie may fall either way.
    routes.reverse();
    routes.sort_by_key(|route| {
        let headers = || items(&route["match"]["headers"]);
        let exact = headers().filter(|it| it["string_match"]["exact"].is_string());
        Reverse((headers().count(), exact.count()))
    });
    let client = manifests.spec("ClientTrafficPolicy");
    let listener = json!({
        "name": listener,
        "address": model::free_port(),
        "per_connection_buffer_limit_bytes": bytes(&client["connection"]["bufferLimit"], 32 << 10),
        "default_filter_chain": model::chain(table, filters(manifests, kubernetes), &manager(manifests)),
    });
    let table = json!({"name": table, "virtual_hosts": [{"name": "*", "domains": ["*"], "routes": routes}]});
    let mut resources = Resources {
        listeners: vec![model::without_nulls(listener)],
        tables: vec![model::without_nulls(table)],
        clusters,
    };
    let failures = patch_policy::apply(manifests, &mut resources);
    (resources, failures)
}

/// In the default order, and then as `filterOrder` says. Those that are listed as disabled are turned
/// on by the route that a request first matches.
fn filters(manifests: &Manifests, kubernetes: &Kubernetes) -> Vec<Value> {
    let mut filters = Vec::new();
    let late = &manifests.spec("ClientTrafficPolicy")["headers"]["lateResponseHeaders"];
    if !late.is_null() {
        let removals = Vec::from_iter(items(&late["remove"]).map(|name| json!({"remove": name})));
        let mutations = json!({"mutations": {"response_mutations": removals}});
        filters.push(http_filter("header_mutation", "HeaderMutation", mutations));
    }
    let mut rules = manifests.specs("HTTPRoute").flat_map(|it| items(&it["rules"]));
    if let Some(settings) = rules.find_map(session) {
        filters.push(http_filter("stateful_session", "StatefulSession", settings));
        filters.last_mut().unwrap()["disabled"] = json!(true);
    }
    for wasm in items(&manifests.spec("EnvoyExtensionPolicy")["wasm"]) {
        let policy = if wasm["failOpen"] == true { "FAIL_OPEN" } else { "FAIL_CLOSED" };
        let mut filter = model::wasm_filter(text(&wasm["name"]), &wasm["config"], policy);
        filter["typed_config"]["config"]["vm_config"]["vm_id"] = json!(FILTER);
        merge(&mut filter, &json!({"name": FILTER, "disabled": true}));
        filters.push(filter);
    }
    if kubernetes.security_policy.is_some() {
        filters.push(http_filter("rbac", "RBAC", json!({})));
    }
    // The default, unless a ClientTrafficPolicy has `enableEnvoyHeaders`.
    filters.push(http_filter("router", "Router", json!({"suppress_envoy_headers": true})));

    for order in items(&manifests.spec("EnvoyProxy")["filterOrder"]) {
        let place = |filters: &[Value], name: &Value| {
            filters.iter().position(|it| text(&it["name"]).starts_with(text(name)))
        };
        let other = order.get("before").unwrap_or(&order["after"]);
        if let (Some(from), Some(_)) = (place(&filters, &order["name"]), place(&filters, other)) {
            let moved = filters.remove(from);
            let to = place(&filters, other).unwrap() + usize::from(order["before"].is_null());
            filters.insert(to, moved);
        }
    }
    filters
}

fn session(rule: &Value) -> Option<Value> {
    let persistence = rule.get("sessionPersistence")?;
    assert_eq!(persistence["type"], "Header");
    let message = "http.stateful_session.header.v3.HeaderBasedSessionState";
    let header = json!({"name": persistence["sessionName"]});
    Some(json!({"session_state": extension("envoy.http.stateful_session.header", message, header)}))
}

fn manager(manifests: &Manifests) -> Value {
    let client = manifests.spec("ClientTrafficPolicy");
    let log = &manifests.spec("EnvoyProxy")["telemetry"]["accessLog"]["settings"][0];
    let line = log["format"]["text"].as_str().unwrap_or("the default line\n");
    let file = json!({
        "path": log["sinks"][0]["file"]["path"].as_str().unwrap_or("/dev/stdout"),
        "log_format": {"text_format_source": {"inline_string": line}},
    });
    let allows_underscores = client["headers"]["withUnderscoresAction"] == "Allow";
    let keeps_slashes = client["path"]["escapedSlashesAction"] == "KeepUnchanged";
    let mut manager = json!({
        "use_remote_address": true,
        "normalize_path": true,
        "merge_slashes": true,
        "server_header_transformation": "PASS_THROUGH",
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

/// One rule of an HTTPRoute. Its cluster has its name, and each of its matches is a route.
struct Rule<'a> {
    manifests: &'a Manifests,
    kubernetes: &'a Kubernetes,
    name: String,
    spec: &'a Value,
}

impl Rule<'_> {
    fn routes(&self) -> Vec<Value> {
        let header = |it: &Value| {
            let matcher = match it["type"] == "RegularExpression" {
                true => json!({"safe_regex": {"regex": it["value"]}}),
                false => json!({"exact": it["value"]}),
            };
            json!({"name": it["name"], "string_match": matcher})
        };
        let modifier = self.filter("requestHeaderModifier");
        let set = |it: &Value| set_header(text(&it["name"]), text(&it["value"]));
        let route = |(index, matcher): (usize, &Value)| {
            let headers = Vec::from_iter(items(&matcher["headers"]).map(header));
            let mut route = json!({
                "name": format!("{}/match/{index}/*", self.name),
                "match": {"prefix": matcher["path"]["value"], "headers": headers},
                "request_headers_to_add": Vec::from_iter(items(&modifier["set"]).map(set)),
                "request_headers_to_remove": modifier["remove"],
                "typed_per_filter_config": self.filter_settings(),
            });
            match self.fixed_status() {
                Some(status) => route["direct_response"] = json!({"status": status}),
                None => route["route"] = self.action(),
            }
            route
        };
        items(&self.spec["matches"]).enumerate().map(route).collect()
    }

    fn fixed_status(&self) -> Option<Value> {
        if self.kubernetes.security_policy == Some(SecurityPolicy::Broken) {
            return Some(json!(500));
        }
        let written = self.extension().get("directResponse").map(|it| it["statusCode"].clone());
        written.or_else(|| self.endpoints().is_none().then(|| json!(503)))
    }

    fn action(&self) -> Value {
        let (rewrite, extended) = (self.filter("urlRewrite"), &self.extension()["urlRewrite"]);
        let regex = extended["path"].get("replaceRegexMatch").map(
            |it| json!({"pattern": {"regex": it["pattern"]}, "substitution": it["substitution"]}),
        );
        let timeout = &self.spec["timeouts"]["request"];
        json!({
            "cluster": self.name,
            "timeout": timeout,
            "idle_timeout": (timeout == "0s").then_some("0s"),
            "host_rewrite_literal": rewrite["hostname"],
            "auto_host_rewrite": (extended["hostname"]["type"] == "Backend").then_some(true),
            "prefix_rewrite": rewrite["path"]["replacePrefixMatch"].as_str().map(|it| it.trim_end_matches('/')),
            "regex_rewrite": regex,
            "upgrade_configs": [{"upgrade_type": "websocket"}],
        })
    }

    fn filter_settings(&self) -> Value {
        let mut settings = json!({});
        if self.manifests.all("EnvoyExtensionPolicy").next().is_some() {
            settings[FILTER] = json!({"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "config": {}});
        }
        if let Some(session) = session(self.spec) {
            let message = "filters.http.stateful_session.v3.StatefulSessionPerRoute";
            settings[SESSION] = typed(message, json!({"stateful_session": session}));
        }
        if let Some(SecurityPolicy::Requires(name)) = self.kubernetes.security_policy {
            let policy = json!({
                "permissions": [{"any": true}],
                "principals": [{"header": {"name": name, "present_match": true}}],
            });
            let rules = json!({"rbac": {"rules": {"policies": {"required": policy}}}});
            settings[RBAC] = typed("filters.http.rbac.v3.RBACPerRoute", rules);
        }
        settings
    }

    fn filter(&self, key: &str) -> &Value {
        items(&self.spec["filters"]).find_map(|it| it.get(key)).unwrap_or(&Value::Null)
    }

    fn extension(&self) -> &Value {
        let name = self.filter("extensionRef").get("name");
        name.map_or(&Value::Null, |name| self.manifests.named("HTTPRouteFilter", name))
    }

    /// `None` for a Service with no ready pod. A Backend's name may lead to no address.
    fn endpoints(&self) -> Option<Vec<Value>> {
        let target = self.spec["backendRefs"].get(0)?;
        if target["kind"] == "Backend" {
            let listed = items(&self.manifests.named("Backend", &target["name"])["endpoints"]);
            let look_up = |it: &Value| match it.get("ip") {
                Some(ip) => self.kubernetes.endpoints(text(&ip["address"]), &ip["port"]),
                None => {
                    self.kubernetes.endpoints(text(&it["fqdn"]["hostname"]), &it["fqdn"]["port"])
                }
            };
            return Some(listed.flat_map(look_up).collect());
        }
        let host =
            format!("{}.{}.svc.cluster.local", text(&target["name"]), text(&target["namespace"]));
        if self.manifests.spec("BackendTrafficPolicy")["routingType"] == "Service" {
            return Some(vec![model::endpoint(self.kubernetes.cluster_ips[&host])]);
        }
        Some(self.kubernetes.endpoints(&host, &target["port"])).filter(|pods| !pods.is_empty())
    }

    fn cluster(&self) -> Option<Value> {
        let policy = self.manifests.spec("BackendTrafficPolicy");
        let breaker = &policy["circuitBreaker"];
        let limits = json!({
            "max_connections": breaker["maxConnections"],
            "max_pending_requests": breaker["maxPendingRequests"],
            "max_requests": breaker["maxParallelRequests"],
        });
        let mut cluster = model::cluster(&self.name, self.endpoints()?, limits);
        cluster["per_connection_buffer_limit_bytes"] = json!(32 << 10);
        if policy["loadBalancer"]["type"] == "RoundRobin" {
            cluster["lb_policy"] = json!("ROUND_ROBIN");
        }
        Some(cluster)
    }
}

/// A Kubernetes quantity, or Envoy Gateway's default.
fn bytes(quantity: &Value, default: u64) -> Value {
    let scaled =
        |(unit, shift)| Some(quantity.as_str()?.strip_suffix(unit)?.parse::<u64>().ok()? << shift);
    json!([("Ki", 10), ("Mi", 20), ("Gi", 30)].into_iter().find_map(scaled).unwrap_or(default))
}
