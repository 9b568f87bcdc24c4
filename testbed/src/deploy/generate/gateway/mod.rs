//! `tokenclock generate envoy-gateway`: a Gateway for LLM traffic, with the filter on it.

mod backends;
mod held;
mod patch;
mod pods;
mod policies;
mod relay;
mod routes;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::mesh::{Mesh, Plain, Target};
use crate::deploy::envoy::Setup;

const LISTENER: &str = "http";
const PORT: u16 = 80;
const GATEWAY: Target = Target {
    command: "envoy-gateway",
    needs: "Envoy Gateway 1.7 or later",
    // The extension policy is in no category.
    categories: "envoy-gateway,envoyextensionpolicies,gateway-api",
};
const WITH_IMAGE_VOLUMES: Target =
    Target { needs: "Envoy Gateway 1.7 or later, on a Kubernetes with image volumes", ..GATEWAY };

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The backends and budgets, in JSON or YAML
    file: PathBuf,
    /// How the filter is installed [default: relay if the file has a hedge or a continuation, else
    /// drop-in]
    #[arg(long, value_enum)]
    setup: Option<Setup>,
}

pub fn run(args: &Args) -> Result<String> {
    let (deployment, setup) = super::load_for_mesh(&args.file, args.setup, Setup::DropIn)?;
    ensure!(
        setup != Setup::TwoHops,
        "Envoy Gateway has no front hop to retry for the filter; use --setup relay, which brings one"
    );
    let sees_pods = !backends::by_cluster_ip(setup, deployment.backends.len());
    let mut mesh =
        Mesh::new(deployment, setup, |it| sees_pods && backends::plain_service(it).is_some())?;
    ensure!(
        !mesh.settings.mutual_tls,
        "mesh.mutual_tls: only Istio has certificates for callers; remove it"
    );
    ensure!(
        !mesh.is_relay() || mesh.settings.image().is_some(),
        "mesh.module: in Envoy Gateway the relay mounts the module from its image, so it needs an \
         oci:// address. Give one, or choose another --setup"
    );
    mesh.warnings.extend(backends::warnings(&mesh));
    if setup == Setup::DropIn && mesh.proxy.tracing.is_some() {
        let patched = "it takes a patch, which only --setup held and relay have";
        mesh.warnings.push(format!("proxy.tracing sets up no tracer here: {patched}"));
    }
    mesh.warn();
    mesh.name_default_cluster(routes::cluster_name);
    mesh.proxy.module = Some(pods::module_path());

    let plain = Plain::new(&mesh)?;
    let mut resources = Vec::from_iter((!mesh.is_relay()).then(|| policies::extension(&mesh)));
    match setup {
        Setup::Relay => resources.extend(relay::patches(&mesh, &plain).into_policies(&mesh)),
        Setup::Held => resources.extend(held::patches(&mesh, &plain).into_policies(&mesh)),
        _ => {}
    }
    resources.extend([policies::client_limits(&mesh), policies::backend_limits(&mesh)]);
    resources.extend(routes::resources(&mesh)?);
    resources.extend(backends::resources(&mesh)?);
    resources.extend([gateway(&mesh), pods::proxy(&mesh, &plain)]);
    Ok(mesh.to_yaml(if mesh.is_relay() { &WITH_IMAGE_VOLUMES } else { &GATEWAY }, resources))
}

fn own(kind: &str) -> String {
    format!("gateway.envoyproxy.io/v1alpha1 {kind}")
}

fn gateway_ref(mesh: &Mesh) -> Value {
    json!({ "group": "gateway.networking.k8s.io", "kind": "Gateway", "name": mesh.settings.name })
}

/// The drop-in set-up has no patches, so it steers with Envoy Gateway's own keys.
fn steers_unpatched(mesh: &Mesh) -> bool {
    mesh.proxy.setup == Setup::DropIn && mesh.proxy.steers()
}

fn gateway(mesh: &Mesh) -> Value {
    let name = &mesh.settings.name;
    let parameters =
        json!({ "group": "gateway.envoyproxy.io", "kind": "EnvoyProxy", "name": name });
    let spec = json!({
        "gatewayClassName": mesh.settings.gateway_class,
        "infrastructure": { "parametersRef": parameters },
        "listeners": [{ "name": LISTENER, "protocol": "HTTP", "port": PORT }],
    });
    let comment = "Whoever reaches this can spend the backends' keys: add a SecurityPolicy.";
    mesh.resource("gateway.networking.k8s.io/v1 Gateway", name, comment, spec)
}

/// The Gateway API allows five digits for each unit.
fn duration(seconds: u64) -> String {
    const MOST: u64 = 99_999;
    match seconds {
        0..=MOST => format!("{seconds}s"),
        _ => format!("{}h", seconds.div_ceil(3600).min(MOST)),
    }
}
