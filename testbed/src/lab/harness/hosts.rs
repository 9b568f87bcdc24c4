//! A pool whose hosts come and go, as a control plane would have them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::deploy::envoy::{bootstrap, files};

/// What a control plane says of a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum HostHealth {
    Healthy,
    Unhealthy,
    Draining,
    Degraded,
}

/// One host of a pool. A bare address is a healthy one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host(pub SocketAddr, pub HostHealth);

impl From<SocketAddr> for Host {
    fn from(address: SocketAddr) -> Self {
        Self(address, HostHealth::Healthy)
    }
}

/// The EDS file with one backend's hosts. Give it to [`Spec::with_hosts`](super::Spec::with_hosts),
/// and change it with [`Envoy::replace_hosts`](super::Envoy::replace_hosts).
#[derive(Clone, Debug)]
pub struct HostsFile {
    backend: String,
    folder: Arc<TempDir>,
}

impl HostsFile {
    pub fn new(backend: &str, hosts: impl IntoIterator<Item: Into<Host>>) -> Result<Self> {
        let folder = tempfile::tempdir_in(std::path::absolute(std::env::temp_dir())?)?;
        let file = Self { backend: backend.into(), folder: Arc::new(folder) };
        file.replace(hosts)?;
        Ok(file)
    }

    pub fn backend(&self) -> &str {
        &self.backend
    }

    /// Every Envoy that has the file reads it a moment later.
    pub fn replace(&self, hosts: impl IntoIterator<Item: Into<Host>>) -> Result<()> {
        let endpoint = |Host(address, health)| {
            let endpoint = json!({ "address": bootstrap::socket(address) });
            json!({ "endpoint": endpoint, "health_status": health })
        };
        let endpoints: Vec<_> = hosts.into_iter().map(|host| endpoint(host.into())).collect();
        let content = json!({ "resources": [{
            "@type": "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
            "cluster_name": self.backend,
            "endpoints": [{ "lb_endpoints": endpoints }],
        }] });
        files::replace(&self.path(), content.to_string().as_bytes())
    }

    /// The keys that make a generated cluster read this file.
    pub(super) fn cluster_keys(&self) -> Value {
        json!({
            "type": "EDS",
            "load_assignment": null,
            "dns_lookup_family": null,
            "eds_cluster_config": { "eds_config": { "path_config_source": { "path": self.path() } } },
            "#": "Otherwise a change of health alone reaches the workers up to a second late.",
            "common_lb_config": { "update_merge_window": "0s" },
        })
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("hosts.json")
    }
}
