//! Plain Envoy's configuration for the same file, from which a mesh's patches take their parts.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Mesh, Upstream};
use crate::deploy::envoy::bootstrap::{self, FRONT, INNER, UNKNOWN};
use crate::deploy::envoy::document::extend;
use crate::deploy::envoy::tracing::COLLECTOR;

const MANAGER: &str = "/filter_chains/0/filters/0/typed_config";
const ROUTES: &str = "/route_config/virtual_hosts/0/routes";

pub struct Plain(Value);

impl Plain {
    pub fn new(mesh: &Mesh) -> Result<Self> {
        bootstrap::bootstrap(&mesh.proxy).map(Self)
    }

    pub fn bootstrap_extensions(&self) -> Value {
        self.0["bootstrap_extensions"].clone()
    }

    /// The connection manager that has the filter, and the routes to the backends.
    pub fn guarded_manager(&self) -> &Value {
        let listener = self.find("listeners", INNER).or(self.find("listeners", FRONT));
        listener.and_then(|it| it.pointer(MANAGER)).unwrap_or(&Value::Null)
    }

    /// The `tracing` of the listener that clients connect to; `null` if the file asks for none.
    pub fn front_tracing(&self) -> &Value {
        let manager = self.find("listeners", FRONT).and_then(|it| it.pointer(MANAGER));
        manager.map_or(&Value::Null, |manager| &manager["tracing"])
    }

    /// The HTTP filters of the [guarded manager](Self::guarded_manager), but for the router.
    pub fn guarded_filters(&self) -> &[Value] {
        let filters = self.guarded_manager()["http_filters"].as_array();
        filters.and_then(|all| all.split_last()).map_or(&[], |(_, others)| others)
    }

    /// What the routes to the backends have in common, as keys of a virtual host.
    pub fn route_defaults(&self) -> Value {
        let host = &self.guarded_manager()["route_config"]["virtual_hosts"][0];
        let last = self.backend_routes().last().unwrap_or(&Value::Null);
        let mut keys = json!({});
        for (from, comment, key) in [
            (last, "# room", "request_body_buffer_limit"),
            (host, "# replica", "request_headers_to_remove"),
        ] {
            extend(&mut keys, json!({ comment: from[comment], key: from[key] }));
        }
        keys
    }

    /// The route for a backend that the filter names and no route does. It goes before the last.
    pub fn unknown_route(&self) -> Value {
        let found = self.backend_routes().find(|route| route["route"]["cluster"] == UNKNOWN);
        found.cloned().unwrap_or_default()
    }

    /// The clusters that lead to no backend: the one with no hosts, the collector's, and the relay's
    /// inner one.
    pub fn own_clusters(&self, mesh: &Mesh) -> Vec<Value> {
        let named = [UNKNOWN, COLLECTOR].into_iter().filter_map(|it| self.find("clusters", it));
        let mut clusters: Vec<_> = named.cloned().collect();
        if let Some(inner) = self.find("clusters", INNER).filter(|_| mesh.is_relay()) {
            let mut inner = inner.clone();
            let options = "/typed_extension_protocol_options\
                           /envoy.extensions.upstreams.http.v3.HttpProtocolOptions\
                           /common_http_protocol_options";
            let idle = json!({
                "# idle": "A pod that ends waits until it has no connections, and these count too.",
                "idle_timeout": "10s",
            });
            inner.pointer_mut(options).into_iter().for_each(|it| extend(it, idle.clone()));
            clusters.push(inner);
        }
        clusters
    }

    /// The relay's second hop. `lead_to` gives the routes that replace one to a backend's plain
    /// cluster.
    pub fn inner_listener(
        &self,
        mesh: &Mesh,
        lead_to: impl Fn(&Upstream, Value) -> Vec<Value>,
    ) -> Value {
        let in_mesh = |route: &Value| {
            let mut upstreams = mesh.upstreams.iter();
            match upstreams.find(|it| route["route"]["cluster"] == it.backend.name) {
                Some(upstream) => lead_to(upstream, route.clone()),
                None => vec![route.clone()],
            }
        };
        let mut listener = self.find("listeners", INNER).cloned().unwrap_or_default();
        let table = &mut manager_of(&mut listener)["route_config"];
        table["virtual_hosts"][0]["routes"] = self.backend_routes().flat_map(in_mesh).collect();
        let lenient = json!({
            "# clusters": "The mesh's clusters come and go. A missing one must not fail the listener.",
            "validate_clusters": false,
        });
        extend(table, lenient);
        listener
    }

    fn backend_routes(&self) -> impl Iterator<Item = &Value> {
        self.guarded_manager().pointer(ROUTES).and_then(Value::as_array).into_iter().flatten()
    }

    fn find(&self, list: &str, name: &str) -> Option<&Value> {
        self.0["static_resources"][list].as_array()?.iter().find(|it| it["name"] == name)
    }
}

/// The connection manager of a listener from [`Plain::inner_listener`].
pub fn manager_of(listener: &mut Value) -> &mut Value {
    &mut listener["filter_chains"][0]["filters"][0]["typed_config"]
}
