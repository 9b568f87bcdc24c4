//! What the two control planes' stand-ins share.

use anyhow::Result;
use serde_json::{Value, json};
use tokenclock::document::Document;
use tokenclock::envoy::bootstrap::extension;
use tokenclock::envoy::module;

use crate::install::{printed, tokenclock};

pub struct Manifests(Vec<Value>);

impl Manifests {
    pub async fn generate(args: &[&str], file: &Value) -> Result<Self> {
        let input = tempfile::NamedTempFile::new()?;
        std::fs::write(&input, file.to_string())?;
        let yaml = printed(tokenclock(["generate"]).args(args).arg(input.path())).await?;
        Ok(Self(Document::new(yaml.as_bytes(), Some("yaml"))?.values()?))
    }

    pub fn specs<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter(move |resource| resource["kind"] == kind).map(|it| &it["spec"])
    }

    pub fn spec<'a>(&'a self, kind: &'a str) -> &'a Value {
        self.specs(kind).next().unwrap_or(&Value::Null)
    }

    pub fn named(&self, kind: &str, name: &Value) -> &Value {
        let found = self.0.iter().find(|it| it["kind"] == kind && it["metadata"]["name"] == *name);
        &found.expect("the manifests have what they refer to")["spec"]
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Protobuf's merge: messages merge, lists append, and the rest is replaced.
pub fn merge(target: &mut Value, patch: &Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => patch
            .iter()
            .for_each(|(key, value)| merge(target.entry(key).or_insert(Value::Null), value)),
        (Value::Array(target), Value::Array(patch)) => target.extend(patch.iter().cloned()),
        (target, patch) => *target = patch.clone(),
    }
}

/// What the control plane hands Envoy once it has downloaded the module.
pub fn downloaded() -> Value {
    json!({"local": {"filename": module::FILE_NAME}})
}

/// Both control planes pass the configuration as a JSON string, with its keys sorted.
pub fn wasm_filter(name: &str, config: &Value, failure_policy: &str) -> Value {
    let mut config = config.clone();
    config.sort_all_objects();
    let plugin = json!({
        "name": name,
        "vm_config": {"runtime": "envoy.wasm.runtime.v8", "code": downloaded()},
        "configuration": {"@type": "type.googleapis.com/google.protobuf.StringValue", "value": config.to_string()},
        "failure_policy": failure_policy,
    });
    extension(name, "filters.http.wasm.v3.Wasm", json!({"config": plugin}))
}

pub fn listener(filters: Vec<Value>, virtual_host: Value, settings: &Value) -> Value {
    let router = extension("envoy.filters.http.router", "filters.http.router.v3.Router", json!({}));
    let mut manager = json!({
        "stat_prefix": "llm",
        "http_filters": Vec::from_iter(filters.into_iter().chain([router])),
        "route_config": {"virtual_hosts": [virtual_host]},
    });
    merge(&mut manager, settings);
    let message = "filters.network.http_connection_manager.v3.HttpConnectionManager";
    json!({
        "name": "llm",
        "address": {"socket_address": {"address": "127.0.0.1", "port_value": 0}},
        "filter_chains": [{"filters": [extension("envoy.filters.network.http_connection_manager", message, manager)]}],
    })
}

pub fn cluster(name: &str, endpoints: &[(&str, &Value)], limits: Value) -> Value {
    let endpoint = |(address, port): &(&str, &Value)| json!({"endpoint": {"address": {"socket_address": {"address": address, "port_value": port}}}});
    let endpoints = Vec::from_iter(endpoints.iter().map(endpoint));
    json!({
        "name": name,
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]},
        "circuit_breakers": {"thresholds": [limits]},
    })
}

pub fn bootstrap(listener: Value, clusters: Vec<Value>) -> Value {
    json!({"static_resources": {"listeners": [listener], "clusters": clusters}})
}
