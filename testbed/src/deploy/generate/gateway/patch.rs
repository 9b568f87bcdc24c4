//! EnvoyPatchPolicies: JSON patches to what Envoy Gateway has made, and resources to add to it.

use serde_json::{Value, json};

use super::{LISTENER, PORT, gateway_ref, own};
use crate::deploy::envoy::document::extend;
use crate::deploy::generate::mesh::{Mesh, Plain, present};

/// JSONPaths, in the Gateway's listener and in its route table.
pub const MANAGER: &str = "$.default_filter_chain.filters\
                           [?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config";
pub const VIRTUAL_HOST: &str = "$.virtual_hosts[?(@.domains[0] == '*')]";

pub const CLUSTER_TYPE: &str = "cluster.v3.Cluster";
pub const LISTENER_TYPE: &str = "listener.v3.Listener";
const TABLE_TYPE: &str = "route.v3.RouteConfiguration";

pub struct Patches {
    /// Operations on the Gateway's listener.
    pub listener: Vec<Value>,
    /// Operations on its route table.
    pub routes: Vec<Value>,
    /// Whole patches, for resources that have only one name.
    pub others: Vec<Value>,
}

impl Patches {
    /// What every patched set-up has: our own clusters, and the tracer if the file asks for one.
    pub fn new(mesh: &Mesh, plain: &Plain) -> Self {
        let tracing = present(json!({ "tracing": plain.front_tracing() }));
        let mut patches =
            Self { listener: set_keys(MANAGER, &tracing), routes: Vec::new(), others: Vec::new() };
        for cluster in plain.own_clusters(mesh) {
            patches.add_resource(CLUSTER_TYPE, cluster);
        }
        patches
    }

    /// A patch must name its resource, and the listener and the table have other names with the
    /// runtime flag XDSNameSchemeV2. So each scheme gets a policy, whose status shows if it applied.
    pub fn into_policies(self, mesh: &Mesh) -> Vec<Value> {
        let (namespace, name) = (&mesh.settings.namespace, &mesh.settings.name);
        let policy = |suffix: &str, comment: &str, patches: Vec<Value>| {
            let spec = json!({ "targetRef": gateway_ref(mesh), "type": "JSONPatch", "jsonPatches": patches });
            mesh.resource(&own("EnvoyPatchPolicy"), &format!("{name}{suffix}"), comment, spec)
        };
        let for_names = |listener: &str, table: &str| {
            let on_listener =
                self.listener.iter().map(|it| patch(LISTENER_TYPE, listener, it.clone()));
            let on_table = self.routes.iter().map(|it| patch(TABLE_TYPE, table, it.clone()));
            on_listener.chain(on_table).collect()
        };
        let by_gateway = format!("{namespace}/{name}/{LISTENER}");
        vec![
            policy(
                "",
                "What the filter needs on the Gateway's listener and routes. Patch policies need \
                 extensionApis.enableEnvoyPatchPolicy in Envoy Gateway's own configuration.",
                for_names(&by_gateway, &by_gateway),
            ),
            policy(
                "-by-port",
                "The same, for an Envoy Gateway with the runtime flag XDSNameSchemeV2. One of the \
                 two policies reports ResourceNotFound, which does no harm.",
                for_names(&format!("tcp-{PORT}"), &format!("http-{PORT}")),
            ),
            policy("-additions", "What those two lead to.", self.others.clone()),
        ]
    }

    pub fn add_resource(&mut self, kind: &str, resource: Value) {
        let name = resource["name"].as_str().unwrap_or_default().to_owned();
        self.others.push(patch(kind, &name, json!({ "op": "add", "path": "", "value": resource })));
    }
}

pub fn patch(kind: &str, name: &str, operation: Value) -> Value {
    json!({ "type": format!("type.googleapis.com/envoy.config.{kind}"), "name": name, "operation": operation })
}

/// An operation on each place that `json_path` finds, or on `path` below it.
pub fn operation(op: &str, json_path: &str, path: Option<&str>, value: Value) -> Value {
    present(json!({ "op": op, "jsonPath": json_path, "path": path, "value": value }))
}

/// Operations that set these keys, each with the comment that stands before it.
pub fn set_keys(json_path: &str, keys: &Value) -> Vec<Value> {
    let (mut operations, mut next) = (Vec::new(), json!({}));
    for (key, value) in keys.as_object().into_iter().flatten() {
        if key.starts_with('#') {
            next["#"] = value.clone();
        } else {
            extend(&mut next, operation("add", json_path, Some(key), value.clone()));
            operations.push(std::mem::replace(&mut next, json!({})));
        }
    }
    operations
}

/// Adding at a list's item puts the value before it.
pub fn before_router(filter: Value) -> Value {
    let router = format!("{MANAGER}.http_filters[?(@.name == 'envoy.filters.http.router')]");
    operation("add", &router, None, filter)
}

pub fn route_named(name: &str) -> String {
    format!("{VIRTUAL_HOST}.routes[?(@.name == '{name}')]")
}
