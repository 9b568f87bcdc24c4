//! The file's `mesh` section.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::deploy::deployment::section;

pub const NO_MODULE: &str =
    concat!("oci://registry.example/tokenclock:", env!("CARGO_PKG_VERSION"));

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The name of the gateway and of its Service, and the start of every other name.
    pub name: String,
    pub namespace: String,
    /// Where the proxy downloads the filter: `oci://` or `https://`.
    pub module: String,
    /// The digest of that image's manifest, or of that file.
    pub sha256: Option<String>,
    /// The Secret with the credentials of a private registry.
    pub pull_secret: Option<String>,
    /// The Secret that has a key for each `api_key_env`.
    pub secret: String,
    pub replicas: u16,
    /// Istio's root namespace.
    pub root_namespace: String,
    /// Whether an Istio gateway takes only mutual TLS. With two hops it always does.
    pub mutual_tls: bool,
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
            pull_secret: None,
            secret: "tokenclock-keys".into(),
            replicas: 1,
            root_namespace: "istio-system".into(),
            mutual_tls: false,
            gateway_class: "eg".into(),
        }
    }
}

impl Settings {
    pub fn read(mesh: &Value) -> Result<Self> {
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
        ensure!(
            settings.pull_secret.is_none() || settings.image().is_some(),
            "mesh.pull_secret: it is for a registry, and mesh.module is no oci:// address"
        );
        Ok(settings)
    }

    /// The module's image, if it is one.
    pub fn image(&self) -> Option<&str> {
        self.module.strip_prefix("oci://")
    }
}

pub fn is_label(name: &str) -> bool {
    (1..=63).contains(&name.len())
        && name.trim_matches('-') == name
        && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
}
