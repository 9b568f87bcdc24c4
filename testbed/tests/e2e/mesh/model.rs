//! What the two control planes' stand-ins share.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::Result;
use serde_json::{Value, json};
use tokenclock::document::Document;
use tokenclock::envoy::bootstrap::extension;
use tokenclock::envoy::module;
use tokenclock::mock::Backend;

use crate::install::{printed, tokenclock};

pub const MANAGER: &str = "envoy.filters.network.http_connection_manager";

pub struct Manifests {
    pub yaml: String,
    pub resources: Vec<Value>,
}

impl Manifests {
    /// `args` are the words after `generate`.
    pub async fn generate(args: &str, file: &Value) -> Result<Self> {
        let input = tempfile::NamedTempFile::new()?;
        std::fs::write(&input, file.to_string())?;
        let yaml =
            printed(tokenclock(["generate"]).args(args.split(' ')).arg(input.path())).await?;
        let resources = Document::new(yaml.as_bytes(), Some("yaml"))?.values()?;
        Ok(Self { yaml, resources })
    }

    pub fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.resources.iter().filter(move |resource| resource["kind"] == kind)
    }

    pub fn specs<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.all(kind).map(|resource| &resource["spec"])
    }

    pub fn spec<'a>(&'a self, kind: &'a str) -> &'a Value {
        self.specs(kind).next().unwrap_or(&Value::Null)
    }

    pub fn named<'a>(&'a self, kind: &'a str, name: &Value) -> &'a Value {
        let found = self.all(kind).find(|it| it["metadata"]["name"] == *name);
        &found.expect("the manifests have what they refer to")["spec"]
    }
}

/// What a control plane knows besides our manifests.
pub struct Kubernetes {
    /// The ready pods of each Service, or the addresses of any other name. Nothing is looked up.
    pub hosts: BTreeMap<String, Vec<SocketAddr>>,
    pub cluster_ips: BTreeMap<String, SocketAddr>,
    /// Istio's agent cannot get the module.
    pub download_fails: bool,
    /// Envoy Gateway has the runtime flag XDSNameSchemeV2.
    pub names_by_port: bool,
    pub security_policy: Option<SecurityPolicy>,
    /// For the filters that Envoy discovers apart from their listeners.
    pub folder: tempfile::TempDir,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SecurityPolicy {
    /// It admits the requests that have this header.
    Requires(&'static str),
    /// Envoy Gateway cannot translate it, and so lets nothing through.
    Broken,
}

impl Kubernetes {
    pub fn new() -> Self {
        Self {
            hosts: BTreeMap::new(),
            cluster_ips: BTreeMap::new(),
            download_fails: false,
            names_by_port: false,
            security_policy: None,
            folder: tempfile::tempdir().unwrap(),
        }
    }

    /// A Service in the gateway's namespace. Its cluster IP leads to the first pod.
    pub fn with_service(mut self, name: &str, pods: &[Backend]) -> Self {
        let host = format!("{name}.llm.svc.cluster.local");
        self.cluster_ips.insert(host.clone(), pods[0].address());
        self.hosts.insert(host, pods.iter().map(Backend::address).collect());
        self
    }

    /// A Service whose one pod is not ready. Stop it, and the cluster IP refuses connections.
    pub fn with_unready_service(self, name: &str, pod: &Backend) -> Self {
        let mut with_pod = self.with_service(name, std::slice::from_ref(pod));
        with_pod.hosts.insert(format!("{name}.llm.svc.cluster.local"), Vec::new());
        with_pod
    }

    /// The endpoints of an IP address or a name. Each mock has a port of its own, so a name's
    /// addresses keep theirs.
    pub fn endpoints(&self, host: &str, port: &Value) -> Vec<Value> {
        if let Ok(ip) = host.parse() {
            return vec![endpoint(SocketAddr::new(ip, port.as_u64().unwrap() as u16))];
        }
        let named = |address: &SocketAddr| {
            let mut endpoint = endpoint(*address);
            endpoint["endpoint"]["hostname"] = json!(host);
            endpoint
        };
        self.hosts.get(host).into_iter().flatten().map(named).collect()
    }
}

/// One proxy's resources, as a control plane has them while it applies patches.
#[derive(Clone, Debug, Default)]
pub struct Resources {
    pub listeners: Vec<Value>,
    pub tables: Vec<Value>,
    pub clusters: Vec<Value>,
}

impl Resources {
    /// Each route table goes into the listener that would have discovered it.
    pub fn into_bootstrap(mut self) -> Value {
        for manager in self.listeners.iter_mut().map(manager_of) {
            let Some(rds) = manager.as_object_mut().unwrap().shift_remove("rds") else { continue };
            let table = self.tables.iter().find(|it| it["name"] == rds["route_config_name"]);
            manager["route_config"] = table.unwrap().clone();
            // The default for a discovered table.
            manager["route_config"]["validate_clusters"] = json!(false);
        }
        json!({
            "node": {"id": "proxy", "cluster": "proxy"},
            "static_resources": {"listeners": self.listeners, "clusters": self.clusters},
        })
    }
}

pub fn manager_of(listener: &mut Value) -> &mut Value {
    let chain = match listener.get("default_filter_chain") {
        Some(_) => &mut listener["default_filter_chain"],
        None => &mut listener["filter_chains"][0],
    };
    &mut chain["filters"][0]["typed_config"]
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Protobuf's merge: messages merge, lists append, and the rest is replaced. So are a map's entries.
pub fn merge(target: &mut Value, patch: &Value) {
    const MAPS: [&str; 2] = ["typed_extension_protocol_options", "typed_per_filter_config"];
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            for (key, value) in patch {
                let known = target.entry(key).or_insert(Value::Null);
                match value.as_object().filter(|_| MAPS.contains(&key.as_str())) {
                    Some(map) => map.iter().for_each(|(name, it)| known[name] = it.clone()),
                    None => merge(known, value),
                }
            }
        }
        (Value::Array(target), Value::Array(patch)) => target.extend(patch.iter().cloned()),
        (target, patch) => *target = patch.clone(),
    }
}

/// Protobuf's JSON has no key for what is not set, and a patch can tell.
pub fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(map) => {
            let set = map.into_iter().filter(|(_, it)| !it.is_null() && *it != json!([]));
            set.map(|(key, it)| (key, without_nulls(it))).collect()
        }
        Value::Array(list) => list.into_iter().map(without_nulls).collect(),
        scalar => scalar,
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

pub fn http_filter(name: &str, message: &str, settings: Value) -> Value {
    let message = format!("filters.http.{name}.v3.{message}");
    extension(&format!("envoy.filters.http.{name}"), &message, settings)
}

/// A filter chain whose connection manager discovers the route table of this name.
pub fn chain(table: &str, filters: Vec<Value>, settings: &Value) -> Value {
    let mut manager =
        json!({"stat_prefix": "llm", "http_filters": filters, "rds": {"route_config_name": table}});
    merge(&mut manager, settings);
    let message = "filters.network.http_connection_manager.v3.HttpConnectionManager";
    json!({"filters": [extension(MANAGER, message, manager)]})
}

pub fn free_port() -> Value {
    json!({"socket_address": {"address": "127.0.0.1", "port_value": 0}})
}

pub fn endpoint(address: SocketAddr) -> Value {
    json!({"endpoint": {"address": {"socket_address": {"address": address.ip(), "port_value": address.port()}}}})
}

pub fn cluster(name: &str, endpoints: Vec<Value>, limits: Value) -> Value {
    json!({
        "name": name,
        "lb_policy": "LEAST_REQUEST",
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]},
        "circuit_breakers": {"thresholds": [limits]},
    })
}
