//! Each backend as Kubernetes sees it.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::settings::{Settings, is_label};
use crate::deploy::envoy::{Address, Backend};

#[derive(Debug)]
pub struct Upstream {
    pub backend: Backend,
    /// The first of `replicas`. All have its scheme and its path.
    pub address: Address,
    /// One for each URL.
    pub replicas: Vec<Address>,
    /// The name of the resources that describe it.
    pub id: String,
    /// Where its `url` names a Service of this cluster.
    pub service: Option<Service>,
    pub is_default: bool,
}

#[derive(Debug, PartialEq)]
pub struct Service {
    pub name: String,
    pub namespace: String,
}

impl Upstream {
    /// In the order of their routes, so the first backend comes last.
    pub fn all(backends: &[Backend], settings: &Settings) -> Result<Vec<Self>> {
        let mut owners = BTreeMap::new();
        let mut upstreams = Vec::new();
        for (index, backend) in backends.iter().enumerate() {
            let upstream = Self::new(backend, settings, index == 0)?;
            let (name, id) = (&backend.name, &upstream.id);
            if let Some(other) = owners.insert(id.clone(), name) {
                bail!("backends {other} and {name} would both be `{id}` in Kubernetes; rename one");
            }
            upstreams.push(upstream);
        }
        upstreams.rotate_left(1);
        Ok(upstreams)
    }

    fn new(backend: &Backend, settings: &Settings, is_default: bool) -> Result<Self> {
        let name = &backend.name;
        let own = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let id = format!("{}-{}", settings.name, own.trim_matches('-'));
        ensure!(is_label(&id), "backends.{name}: `{id}` is no Kubernetes name; shorten it");
        let replicas = backend.addresses()?;
        let address = replicas[0].clone();
        ensure!(
            !address.tls || replicas.iter().all(|replica| replica.host == address.host),
            "backends.{name}.urls: a mesh verifies all replicas of a backend against one host name. \
             Give them one name with `resolve: all`, or make each a backend"
        );
        let service = if backend.urls.is_some() {
            None
        } else {
            Service::named(&address, &settings.namespace)
        };
        Ok(Self { backend: backend.clone(), address, replicas, id, service, is_default })
    }

    /// The headers to set, as Envoy's format strings, and those to remove.
    pub fn headers(&self) -> (BTreeMap<String, String>, Vec<&'static str>) {
        let set: BTreeMap<_, _> = self.backend.header_formats().into_iter().collect();
        // The Gateway API forbids two actions on one header.
        let remove = self.backend.headers_to_remove().iter().copied();
        let remove = remove.filter(|name| !set.contains_key(*name)).collect();
        (set, remove)
    }

    /// What replaces the first slash of each path.
    pub fn path_prefix(&self) -> Option<String> {
        let prefix = &self.address.path_prefix;
        (!prefix.is_empty()).then(|| format!("{prefix}/"))
    }
}

impl Service {
    /// `name.namespace` is left out: it cannot be told from a public name such as `example.com`.
    pub fn named(address: &Address, own_namespace: &str) -> Option<Self> {
        let (name, namespace) = match address.host.split('.').collect::<Vec<_>>()[..] {
            _ if address.is_ip => return None,
            ["localhost"] => return None,
            [name] => (name, own_namespace),
            [name, namespace, "svc"] | [name, namespace, "svc", "cluster", "local"] => {
                (name, namespace)
            }
            _ => return None,
        };
        Some(Self { name: name.into(), namespace: namespace.into() })
    }

    pub fn host(&self) -> String {
        format!("{}.{}.svc.cluster.local", self.name, self.namespace)
    }
}

/// An address's host, in a form that pods of any namespace can look up.
pub fn full_host(address: &Address, own_namespace: &str) -> String {
    Service::named(address, own_namespace).map_or(address.host.clone(), |service| service.host())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unmistakable_hosts_are_services() {
        for (host, expected) in [
            ("vllm", Some("vllm.llm.svc.cluster.local")),
            ("vllm.gpu.svc", Some("vllm.gpu.svc.cluster.local")),
            ("vllm.gpu.svc.cluster.local", Some("vllm.gpu.svc.cluster.local")),
            ("example.com", None),
            ("localhost", None),
            ("[fd00::1]", None),
        ] {
            let address = Backend::new("a", format!("http://{host}:8000")).address().unwrap();
            assert_eq!(Service::named(&address, "llm").map(|s| s.host()).as_deref(), expected);
        }
    }
}
