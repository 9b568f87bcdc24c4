//! The gateway's pods, and their Service.

use serde_json::{Map, Value, json};

use super::PORT;
use crate::deploy::envoy::{Setup, metrics};
use crate::deploy::generate::mesh::{Mesh, present};

const POD_PORT: u16 = 8080;
/// In seconds. Some releases of Istio refuse a longer `drainDuration`.
const LONGEST_LISTENER_DRAIN: u64 = 3600;
/// The seconds that the proxy gets to exit after its drain, before Kubernetes kills it.
const EXIT: u64 = 5;
const REGISTRY_FOLDER: &str = "/etc/tokenclock/registry";

pub fn deployment(mesh: &Mesh) -> Value {
    let mut pod_labels = mesh.labels();
    pod_labels["sidecar.istio.io/inject"] = json!("true");
    let spec = json!({
        "#": "Each replica has its own slots and its own view of each backend's health.",
        "replicas": mesh.settings.replicas,
        "selector": { "matchLabels": mesh.labels() },
        "template": {
            "metadata": { "labels": pod_labels, "annotations": annotations(mesh) },
            "spec": pod(mesh),
        },
    });
    let comment = "The gateway's pods. Istio's injector fills in the proxy.";
    mesh.resource("apps/v1 Deployment", &mesh.settings.name, comment, spec)
}

fn annotations(mesh: &Mesh) -> Value {
    let buckets: Map<_, _> = metrics::BUCKETS
        .iter()
        .map(|(prefix, bounds)| (prefix.to_string(), json!(bounds)))
        .collect();
    let config = json!({
        "drainDuration": format!("{}s", mesh.drain_seconds().min(LONGEST_LISTENER_DRAIN)),
        "terminationDrainDuration": format!("{}s", mesh.drain_seconds()),
        "proxyMetadata": { "EXIT_ON_ZERO_ACTIVE_CONNECTIONS": "true" },
        "proxyStatsMatcher": { "inclusionSuffixes": ["downstream_cx_active", "membership_total"] },
    });
    json!({
        "inject.istio.io/templates": "gateway",
        "# drain": "Open calls get their `total` when a listener changes or the pod ends. By default they \
                    get 45 s and 5 s. A pod ends sooner once downstream_cx_active is zero.",
        "# pools": "Envoy tells the filter a cluster's size from the gauge membership_total, which Istio \
                    drops by default. The filter would then take a pool for one server.",
        "proxy.istio.io/config": config.to_string(),
        "# tags": "The filter's metric labels and buckets. A proxy reads these only when it starts.",
        "sidecar.istio.io/extraStatTags": metrics::LABELS.join(","),
        "sidecar.istio.io/statsHistogramBuckets": Value::from(buckets).to_string(),
        "# log": "The filter logs each change of a backend's state at this level.",
        "sidecar.istio.io/componentLogLevel": "misc:error,wasm:info",
    })
}

fn pod(mesh: &Mesh) -> Value {
    let (mut env, mut mounts, mut volumes) = (mesh.keys_from_secret(), Vec::new(), Vec::new());
    if let Some(secret) = &mesh.settings.pull_secret
        && mesh.proxy.setup != Setup::DropIn
    {
        env.push(json!({
            "#": "An EnvoyFilter cannot name a pull secret. Istio's agent then looks for Docker's own file.",
            "name": "DOCKER_CONFIG",
            "value": REGISTRY_FOLDER,
        }));
        mounts.push(json!({ "name": "registry", "mountPath": REGISTRY_FOLDER, "readOnly": true }));
        let file = json!({ "key": ".dockerconfigjson", "path": "config.json" });
        volumes.push(
            json!({ "name": "registry", "secret": { "secretName": secret, "items": [file] } }),
        );
    }
    let container =
        json!({ "name": "istio-proxy", "image": "auto", "env": env, "volumeMounts": mounts });
    present(json!({
        "terminationGracePeriodSeconds": mesh.drain_seconds().saturating_add(EXIT),
        "containers": [present(container)],
        "volumes": volumes,
    }))
}

pub fn service(mesh: &Mesh) -> Value {
    let spec = json!({
        "selector": mesh.labels(),
        "ports": [{ "name": "http", "port": PORT, "targetPort": POD_PORT }],
    });
    let comment = "What clients call. Whoever reaches it can spend the backends' keys: add an AuthorizationPolicy.";
    mesh.resource("v1 Service", &mesh.settings.name, comment, spec)
}
