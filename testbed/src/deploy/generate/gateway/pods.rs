//! The EnvoyProxy: the Gateway's pods, and what their Envoy starts with.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{duration, own, steers_unpatched};
use crate::deploy::envoy::document::{self, extend};
use crate::deploy::envoy::{listeners, metrics, steering};
use crate::deploy::generate::mesh::{Mesh, Plain, present};

/// Where the relay's pods have the module's image.
const MODULE_FOLDER: &str = "/etc/tokenclock";
const WASM_FILTER: &str = "envoy.filters.http.wasm";

pub fn module_path() -> PathBuf {
    Path::new(MODULE_FOLDER).join("plugin.wasm")
}

pub fn proxy(mesh: &Mesh, plain: &Plain) -> Value {
    let bootstrap = present(json!({
        "stats_config": metrics::stats_config(),
        "bootstrap_extensions": plain.bootstrap_extensions(),
    }));
    let mut spec = json!({
        "provider": { "type": "Kubernetes", "kubernetes": {
            "#": "What clients call, in the namespace of the proxy's pods.",
            "envoyService": { "type": "ClusterIP", "name": mesh.settings.name },
            "envoyDeployment": deployment(mesh),
        } },
        "# drain": "Open calls get their `total` when the filter's settings change or a pod ends. By \
                    default they get 60 s. The pods' grace period follows this.",
        "shutdown": { "drainTimeout": duration(mesh.drain_seconds()) },
        "# log": "The filter logs each change of a backend's state at this level.",
        "logging": { "level": { "default": "warn", "wasm": "info" } },
    });
    if !mesh.is_relay() {
        extend(&mut spec, around_the_extension(mesh));
    }
    spec["bootstrap"] = json!({ "type": "Merge", "value": document::to_yaml(&bootstrap) });
    mesh.resource(&own("EnvoyProxy"), &mesh.settings.name, "The Gateway's pods.", spec)
}

fn around_the_extension(mesh: &Mesh) -> Value {
    let before =
        |name| json!({ "name": format!("envoy.filters.http.{name}"), "before": WASM_FILTER });
    let mut order = Vec::from(["rbac", "local_ratelimit", "ratelimit", "compressor"].map(before));
    if steers_unpatched(mesh) {
        order.push(json!({
            "#": "It must see the replica that the filter names.",
            "name": steering::SESSION_FILTER,
            "after": WASM_FILTER,
        }));
    }
    let timelines = json!({
        "#": "One line of JSON for each attempt; `tokenclock report` reads them.",
        "format": { "type": "Text", "text": listeners::TIMELINE_FORMAT },
        "sinks": [{ "type": "File", "file": { "path": "/dev/stdout" } }],
    });
    json!({
        "# order": "Otherwise requests take slots before they are authorized, and a compressor hides events.",
        "filterOrder": order,
        "telemetry": { "accessLog": { "settings": [timelines] } },
    })
}

fn deployment(mesh: &Mesh) -> Value {
    let (mut container, mut pod) = (json!({}), Value::Null);
    let keys = mesh.keys_from_secret();
    if !keys.is_empty() {
        container = json!({
            "#": "The Secret goes into the namespace of the proxy's pods, usually envoy-gateway-system.",
            "env": keys,
        });
    }
    if mesh.is_relay() {
        container["volumeMounts"] =
            json!([{ "name": "tokenclock", "mountPath": MODULE_FOLDER, "readOnly": true }]);
        pod = present(json!({
            "#": "The module. Image volumes are on from Kubernetes 1.35, and a feature gate before.",
            "volumes": [{ "name": "tokenclock", "image": { "reference": pinned_image(mesh) } }],
            "imagePullSecrets": mesh.settings.pull_secret.as_ref().map(|name| json!([{ "name": name }])),
        }));
    }
    present(json!({
        "#": "Each replica has its own slots and its own view of each backend's health.",
        "replicas": mesh.settings.replicas,
        "pod": pod,
        "container": (container != json!({})).then_some(container),
    }))
}

fn pinned_image(mesh: &Mesh) -> String {
    let image = mesh.settings.image().unwrap_or_default();
    match &mesh.settings.sha256 {
        Some(digest) => format!("{}@sha256:{digest}", image.split('@').next().unwrap_or(image)),
        None => image.into(),
    }
}
