//! What the Istio and Envoy Gateway generators share: the file's `mesh` section, and each backend
//! as Kubernetes sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::deploy::deployment::{Deployment, section};
use crate::deploy::envoy::{Address, Backend, ProxySettings, Setup, document};

const NO_MODULE: &str = concat!("oci://registry.example/tokenclock:", env!("CARGO_PKG_VERSION"));

/// The `mesh` section.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The name of the gateway and of its Service, and the start of every other name.
    pub name: String,
    pub namespace: String,
    /// Where the proxy downloads the filter: `oci://` or `https://`.
    pub module: String,
    /// The digest of that image or file.
    pub sha256: Option<String>,
    /// The Secret that has a key for each `api_key_env`.
    pub secret: String,
    pub replicas: u16,
    /// Istio's root namespace.
    pub root_namespace: String,
    /// Envoy Gateway's GatewayClass.
    pub gateway_class: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: "tokenclock".into(),
            namespace: "llm".into(),
            module: NO_MODULE.into(),
            sha256: None,
            secret: "tokenclock-keys".into(),
            replicas: 1,
            root_namespace: "istio-system".into(),
            gateway_class: "eg".into(),
        }
    }
}

/// A gateway with the filter, in front of the backends.
#[derive(Debug)]
pub struct Mesh {
    pub settings: Settings,
    pub proxy: ProxySettings,
    /// In the order of their routes. The last also serves what the filter does not route.
    pub upstreams: Vec<Upstream>,
}

#[derive(Debug)]
pub struct Upstream {
    pub backend: Backend,
    pub address: Address,
    /// The name of the resources that describe it.
    pub id: String,
    /// Where its host names a Service of this cluster.
    pub service: Option<Service>,
    pub is_default: bool,
}

#[derive(Debug, PartialEq)]
pub struct Service {
    pub name: String,
    pub namespace: String,
}

impl Mesh {
    pub fn new(deployment: &Deployment, setup: Setup) -> Result<Self> {
        let settings = Settings::read(&deployment.mesh)?;
        let proxy = deployment.settings(setup)?;
        refuse_pools(&proxy)?;
        let mut owners = BTreeMap::new();
        let mut upstreams = Vec::new();
        for (index, backend) in proxy.backends.iter().enumerate() {
            let name = &backend.name;
            let own = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
            let id = format!("{}-{}", settings.name, own.trim_matches('-'));
            ensure!(is_label(&id), "backends.{name}: `{id}` is no Kubernetes name; shorten it");
            if let Some(other) = owners.insert(id.clone(), name) {
                bail!("backends {other} and {name} would both be `{id}` in Kubernetes; rename one");
            }
            let address = backend.address()?;
            let service = Service::named(&address, &settings.namespace);
            let is_default = index == 0;
            upstreams.push(Upstream { backend: backend.clone(), address, id, service, is_default });
        }
        upstreams.rotate_left(1);
        Ok(Self { settings, proxy, upstreams })
    }

    /// What will not work in a cluster as it stands.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.settings.module == NO_MODULE {
            warnings.push(format!(
                "mesh.module is not set. Push the filter's image, and replace {NO_MODULE}"
            ));
        }
        for Upstream { backend, address, .. } in &self.upstreams {
            let host = &address.host;
            if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()) {
                let name = &backend.name;
                warnings.push(format!("backends.{name}.url: {host} is the gateway's own pod"));
            }
        }
        warnings
    }

    /// The filter's configuration. A mesh names its clusters itself, so the filter is told which
    /// one is the backend that unrouted requests reach.
    pub fn config(&self, cluster_of: impl Fn(&Upstream) -> String) -> Value {
        let mut config = self.proxy.filter_config();
        for upstream in self.upstreams.iter().filter(|upstream| upstream.is_default) {
            config["backends"][&upstream.backend.name]["cluster"] = json!(cluster_of(upstream));
        }
        config
    }

    /// The proxy container's `env`, which has the backends' keys; `null` if none has one.
    pub fn keys_from_secret(&self) -> Value {
        let backends = self.proxy.backends.iter();
        let names: BTreeSet<_> = backends.filter_map(|b| b.api_key_env.as_ref()).collect();
        let from_secret = |name| {
            let key = json!({ "name": self.settings.secret, "key": name });
            json!({ "name": name, "valueFrom": { "secretKeyRef": key } })
        };
        if names.is_empty() { Value::Null } else { names.into_iter().map(from_secret).collect() }
    }

    /// A resource in the gateway's namespace. `kind` is such as `apps/v1 Deployment`.
    pub fn resource(&self, kind: &str, name: &str, comment: &str, spec: Value) -> Value {
        let (version, kind) = kind.split_once(' ').unwrap_or_default();
        json!({
            "#": comment,
            "apiVersion": version,
            "kind": kind,
            "metadata": { "name": name, "namespace": self.settings.namespace },
            "spec": present(spec),
        })
    }

    /// The manifests as one file.
    pub fn to_yaml(&self, command: &str, needs: &str, resources: &[Value]) -> String {
        let setup = self.proxy.setup.as_str();
        let mut yaml = format!(
            "# tokenclock in the {setup} set-up, for {needs}.\n\
             # Written by `tokenclock generate {command} --setup {setup}`.\n"
        );
        for resource in resources {
            yaml += "---\n";
            yaml += &document::to_yaml(resource);
        }
        yaml
    }
}

impl Settings {
    fn read(mesh: &Value) -> Result<Self> {
        let settings: Self =
            if mesh.is_null() { Self::default() } else { section("mesh", mesh.clone())? };
        for (key, name) in [
            ("name", &settings.name),
            ("namespace", &settings.namespace),
            ("root_namespace", &settings.root_namespace),
        ] {
            ensure!(
                is_label(name),
                "mesh.{key}: expected up to 63 lower-case letters, digits and dashes, found `{name}`"
            );
        }
        ensure!(
            ["oci://", "https://", "http://"].iter().any(|s| settings.module.starts_with(s)),
            "mesh.module: expected an oci:// or https:// address, found `{}`",
            settings.module
        );
        let is_digest = |text: &str| {
            text.len() == 64 && text.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
        };
        ensure!(
            settings.sha256.as_deref().is_none_or(is_digest),
            "mesh.sha256: expected 64 lower-case hexadecimal digits"
        );
        Ok(settings)
    }
}

impl Upstream {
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
    fn named(address: &Address, own_namespace: &str) -> Option<Self> {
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

/// In a mesh the hosts come from a Service, and the manifests have no session filter.
fn refuse_pools(proxy: &ProxySettings) -> Result<()> {
    for Backend { name, urls, resolve, .. } in &proxy.backends {
        ensure!(
            urls.is_none(),
            "backends.{name}.urls: a mesh takes its replicas from a Service; give that as `url`"
        );
        ensure!(
            resolve.is_none(),
            "backends.{name}.resolve: a mesh finds the replicas of a Service by itself; remove it"
        );
    }
    ensure!(
        !proxy.steers(),
        "routing.steer_replicas: these manifests do not set up steering; remove it. The filter \
         still judges each replica of a Service on its own"
    );
    Ok(())
}

/// The object without its keys that are `null` or an empty list.
pub fn present(mut object: Value) -> Value {
    if let Some(keys) = object.as_object_mut() {
        keys.retain(|_, value| !value.is_null() && *value != json!([]));
    }
    object
}

fn is_label(name: &str) -> bool {
    (1..=63).contains(&name.len())
        && name.trim_matches('-') == name
        && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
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

    #[test]
    fn what_kubernetes_would_refuse_is_an_error() {
        let url = json!({ "url": "http://vllm" });
        for (backends, mesh, expected) in [
            (json!({ "a_1": url, "A.1": url }), json!({}), "both be `tokenclock-a-1`"),
            (json!({ "a".repeat(60): url }), json!({}), "shorten it"),
            (json!({ "a": url }), json!({ "namespace": "LLM" }), "mesh.namespace"),
            (json!({ "a": url }), json!({ "module": "ghcr.example/x" }), "oci://"),
            (json!({ "a": url }), json!({ "sha256": "sha256:12" }), "mesh.sha256"),
            (json!({ "a": url }), json!({ "namspace": "x" }), "unknown field `namspace`"),
        ] {
            let file = Deployment::from_value(json!({ "backends": backends, "mesh": mesh }));
            let error = Mesh::new(&file.unwrap(), Setup::Held).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
