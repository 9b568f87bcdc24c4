//! What the Istio and Envoy Gateway generators share.

mod manifest;
mod plain;
mod settings;
mod upstream;

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use serde_json::{Value, json};
use tokenclock_core::names::header;

pub use self::manifest::{Target, present};
pub use self::plain::{Plain, manager_of};
use self::settings::NO_MODULE;
pub use self::settings::Settings;
pub use self::upstream::{Service, Upstream, full_host};
use crate::deploy::deployment::Deployment;
use crate::deploy::envoy::{ProxySettings, Setup, listeners, steering};

/// The longer of the two meshes' own drain times, in seconds.
const USUAL_DRAIN: u64 = 60;
/// The seconds for which calls may still come in after a drain has begun.
const LATE_CALLS: u64 = 10;

/// A gateway with the filter, in front of the backends.
#[derive(Debug)]
pub struct Mesh {
    pub settings: Settings,
    pub proxy: ProxySettings,
    /// In the order of their routes. The last also serves what the filter does not route.
    pub upstreams: Vec<Upstream>,
    /// What will not work in a cluster as it stands.
    pub warnings: Vec<String>,
}

impl Mesh {
    /// A backend for which the proxy `sees_pods` is a pool, and is steered unless the file says
    /// otherwise.
    pub fn new(
        mut deployment: Deployment,
        setup: Setup,
        sees_pods: impl Fn(&Upstream) -> bool,
    ) -> Result<Self> {
        let settings = Settings::read(&deployment.mesh)?;
        let upstreams = Upstream::all(&deployment.backends, &settings)?;
        if upstreams.iter().any(sees_pods) {
            steering::declare(&mut deployment.config);
        }
        let mut warnings = deployment.warnings(setup);
        if settings.module == NO_MODULE {
            warnings.push(format!(
                "mesh.module is not set. Push the filter's image, and replace {NO_MODULE}"
            ));
        }
        warnings.extend(upstreams.iter().filter_map(in_own_pod));
        Ok(Self { settings, proxy: deployment.settings(setup)?, upstreams, warnings })
    }

    pub fn warn(&self) {
        self.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    }

    /// A mesh names its clusters itself, so the filter is told which one is the backend that
    /// unrouted requests reach.
    pub fn name_default_cluster(&mut self, cluster_of: impl Fn(&Self, &Upstream) -> String) {
        let mut config = self.proxy.filter_config();
        for upstream in self.upstreams.iter().filter(|upstream| upstream.is_default) {
            config["backends"][&upstream.backend.name]["cluster"] =
                json!(cluster_of(self, upstream));
        }
        self.proxy.config = config;
    }

    pub fn is_relay(&self) -> bool {
        self.proxy.setup == Setup::Relay
    }

    /// The buffer limit of the listener that the mesh makes. In the relay it holds no request.
    pub fn listener_limit(&self) -> u32 {
        if self.is_relay() { self.proxy.buffer_limit } else { self.proxy.holding_limit() }
    }

    /// The request headers that the gateway takes from no caller.
    pub fn reserved_headers(&self) -> Vec<&'static str> {
        let mut names = match self.proxy.setup {
            // The others come from the sidecar, which overwrites the client's.
            Setup::TwoHops => vec![header::BACKEND],
            _ => listeners::RESERVED_HEADERS.to_vec(),
        };
        names.extend(self.proxy.steers().then_some(header::REPLICA));
        names.extend(self.is_relay().then_some(header::RELAY));
        names
    }

    /// How long a pod that ends, or a listener that is replaced, must go on for its open calls.
    pub fn drain_seconds(&self) -> u64 {
        let rules = self.proxy.parsed_config().map(|config| config.rules).unwrap_or_default();
        let totals = rules.iter().map(|rule| rule.deadlines.total.as_secs());
        totals.map(|total| total.saturating_add(LATE_CALLS)).fold(USUAL_DRAIN, u64::max)
    }

    /// For the proxy container's `env`: the backends' keys.
    pub fn keys_from_secret(&self) -> Vec<Value> {
        let backends = self.proxy.backends.iter();
        let names: BTreeSet<_> = backends.filter_map(|b| b.api_key_env.as_ref()).collect();
        let from_secret = |name| {
            let key = json!({ "name": self.settings.secret, "key": name });
            json!({ "name": name, "valueFrom": { "secretKeyRef": key } })
        };
        names.into_iter().map(from_secret).collect()
    }
}

fn in_own_pod(upstream: &Upstream) -> Option<String> {
    let is_local = |host: &&String| {
        *host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    };
    let host = upstream.replicas.iter().map(|address| &address.host).find(is_local)?;
    let key = if upstream.backend.urls.is_some() { "urls" } else { "url" };
    Some(format!("backends.{}.{key}: {host} is the gateway's own pod", upstream.backend.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_kubernetes_would_refuse_is_an_error() {
        let url = json!({ "url": "http://vllm" });
        for (backends, mesh, expected) in [
            (json!({ "a_1": url, "A.1": url }), json!({}), "both be `tokenclock-a-1`"),
            (json!({ "a".repeat(60): url }), json!({}), "shorten it"),
            (json!({ "a": url }), json!({ "namespace": "LLM" }), "mesh.namespace"),
            (json!({ "a": url }), json!({ "module": "ghcr.example/x" }), "oci://"),
            (json!({ "a": url }), json!({ "sha256": "sha256:12" }), "mesh.sha256"),
            (
                json!({ "a": url }),
                json!({ "module": "https://a/b", "pull_secret": "s" }),
                "registry",
            ),
            (json!({ "a": { "urls": ["https://a", "https://b"] } }), json!({}), "one host name"),
            (json!({ "a": url }), json!({ "namspace": "x" }), "unknown field `namspace`"),
        ] {
            let file = Deployment::from_value(json!({ "backends": backends, "mesh": mesh }));
            let error = Mesh::new(file.unwrap(), Setup::Held, |_| true).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
