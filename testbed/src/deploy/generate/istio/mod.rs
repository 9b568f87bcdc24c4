//! `tokenclock generate istio`: a gateway of its own for LLM traffic, with the filter on it.
//!
//! With two hops, the callers' sidecars are the front hop.

mod filter;
mod sidecars;
mod traffic;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::Source;
use super::mesh::{Mesh, present};
use crate::deploy::envoy::{Setup, metrics};

/// The port of the gateway's Service.
const PORT: u16 = 80;
const POD_PORT: u16 = 8080;

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// With --setup drop-in, write a TrafficExtension (Istio 1.30 or later) for the WasmPlugin
    #[arg(long)]
    traffic_extension: bool,
}

pub fn run(args: &Args) -> Result<String> {
    args.source.refuse_relay("Istio")?;
    let setup = args.source.setup;
    ensure!(
        setup == Setup::DropIn || !args.traffic_extension,
        "a TrafficExtension cannot hold headers; add --setup drop-in"
    );
    let mut mesh = Mesh::new(&args.source.load()?, setup)?;
    for warning in mesh.warnings() {
        eprintln!("warning: {warning}");
    }
    mesh.proxy.config = mesh.config(traffic::cluster_name);
    let front_hop = match setup {
        Setup::TwoHops => sidecars::front_hop(&mut mesh)?,
        _ => Vec::new(),
    };

    let mut resources = vec![match setup {
        Setup::DropIn if args.traffic_extension => filter::traffic_extension(&mesh),
        Setup::DropIn => filter::wasm_plugin(&mesh),
        _ => filter::held(&mesh),
    }];
    resources.push(filter::proxy_settings(&mesh));
    resources.extend(traffic::resources(&mesh)?);
    resources.extend(front_hop);
    resources.extend([deployment(&mesh), service(&mesh)]);
    Ok(match args.traffic_extension {
        true => mesh.to_yaml("istio --traffic-extension", "Istio 1.30 or later", &resources),
        false => mesh.to_yaml("istio", "Istio 1.28 or later", &resources),
    })
}

/// The labels of the gateway's pods. A Gateway selects pods in every namespace.
fn labels(mesh: &Mesh) -> Value {
    json!({ "tokenclock-gateway": mesh.settings.name, "tokenclock-namespace": mesh.settings.namespace })
}

fn deployment(mesh: &Mesh) -> Value {
    let buckets: Map<_, _> = metrics::BUCKETS
        .iter()
        .map(|(prefix, bounds)| (prefix.to_string(), json!(bounds)))
        .collect();
    let annotations = json!({
        "inject.istio.io/templates": "gateway",
        "# tags": "The filter's metric labels and buckets. A proxy reads these only when it starts.",
        "sidecar.istio.io/extraStatTags": metrics::LABELS.join(","),
        "sidecar.istio.io/statsHistogramBuckets": Value::from(buckets).to_string(),
        "# log": "The filter logs each change of a backend's state at this level.",
        "sidecar.istio.io/componentLogLevel": "misc:error,wasm:info",
    });
    let mut pod_labels = labels(mesh);
    pod_labels["sidecar.istio.io/inject"] = json!("true");
    let container =
        json!({ "name": "istio-proxy", "image": "auto", "env": mesh.keys_from_secret() });
    let spec = json!({
        "#": "Each replica has its own slots and its own view of each backend's health.",
        "replicas": mesh.settings.replicas,
        "selector": { "matchLabels": labels(mesh) },
        "template": {
            "metadata": { "labels": pod_labels, "annotations": annotations },
            "spec": { "containers": [present(container)] },
        },
    });
    let comment = "The gateway's pods. Istio's injector fills in the proxy.";
    mesh.resource("apps/v1 Deployment", &mesh.settings.name, comment, spec)
}

fn service(mesh: &Mesh) -> Value {
    let spec = json!({
        "selector": labels(mesh),
        "ports": [{ "name": "http", "port": PORT, "targetPort": POD_PORT }],
    });
    let comment = "What clients call. Whoever reaches it can spend the backends' keys: add an AuthorizationPolicy.";
    mesh.resource("v1 Service", &mesh.settings.name, comment, spec)
}
