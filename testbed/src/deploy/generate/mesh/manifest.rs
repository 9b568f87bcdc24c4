//! Kubernetes resources, and the file that holds them.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Mesh;
use crate::deploy::envoy::document;

/// The label whose value changes whenever a file has other resources than the one before.
const LAYOUT: &str = "tokenclock-layout";

/// What a file of manifests is for.
pub struct Target {
    /// The words after `tokenclock generate`.
    pub command: &'static str,
    pub needs: &'static str,
    /// The kinds that come and go with a set-up or a backend, as kubectl's categories.
    pub categories: &'static str,
}

impl Mesh {
    /// What tells this gateway's pods and resources from another's, in any namespace.
    pub fn labels(&self) -> Value {
        json!({ "tokenclock-gateway": self.settings.name, "tokenclock-namespace": self.settings.namespace })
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

    /// The manifests as one file. `kubectl apply` removes nothing, so its head says how to.
    pub fn to_yaml(&self, target: &Target, resources: Vec<Value>) -> String {
        let (Target { command, needs, categories }, setup) = (target, self.proxy.setup.as_str());
        let layout = format!("{setup}-{}", digest_of_names(&resources));
        let mut labels = self.labels();
        let pairs = labels.as_object().into_iter().flatten();
        let ours: String =
            pairs.map(|(key, it)| format!("{key}={},", it.as_str().unwrap_or_default())).collect();
        let mut yaml = format!(
            "# tokenclock in the {setup} set-up, for {needs}.\n\
             # Written by `tokenclock generate {command} --setup {setup}`.\n\
             # After applying this, remove what an earlier set-up or backend has left:\n\
             #   kubectl delete {categories} -A -l '{ours}{LAYOUT}!={layout}'\n"
        );
        labels[LAYOUT] = json!(layout);
        for mut resource in resources {
            resource["metadata"]["labels"] = labels.clone();
            yaml += "---\n";
            yaml += &document::to_yaml(&resource);
        }
        yaml
    }
}

fn digest_of_names(resources: &[Value]) -> String {
    let names = resources.iter().map(|it| format!("{}{}", it["kind"], it["metadata"]));
    hex::encode(&Sha256::digest(names.collect::<String>())[..4])
}

/// The object without its keys that are `null` or an empty list.
pub fn present(mut object: Value) -> Value {
    if let Some(keys) = object.as_object_mut() {
        keys.retain(|_, value| !value.is_null() && *value != json!([]));
    }
    object
}
