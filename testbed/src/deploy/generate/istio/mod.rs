//! `tokenclock generate istio`: a gateway of its own for LLM traffic, with the filter on it.
//!
//! With two hops, the callers' sidecars are the front hop. The relay has both hops in the gateway.

mod filter;
mod patch;
mod pods;
mod proxy;
mod sidecars;
mod traffic;

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::mesh::{Mesh, Plain, Target};
use crate::deploy::envoy::Setup;

/// The port of the gateway's Service.
const PORT: u16 = 80;
const ISTIO: Target =
    Target { command: "istio", needs: "Istio 1.28 or later", categories: "istio-io" };
const WITH_SPANS: Target = Target { needs: "Istio 1.29 or later", ..ISTIO };
const WITH_TRAFFIC_EXTENSION: Target =
    Target { command: "istio --traffic-extension", needs: "Istio 1.30 or later", ..ISTIO };

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The backends and budgets, in JSON or YAML
    file: PathBuf,
    /// How the filter is installed [default: relay if the file has a hedge or a continuation, else
    /// two-hops]
    #[arg(long, value_enum)]
    setup: Option<Setup>,
    /// With --setup drop-in, write a TrafficExtension (Istio 1.30 or later) for the WasmPlugin
    #[arg(long)]
    traffic_extension: bool,
}

pub fn run(args: &Args) -> Result<String> {
    ensure!(
        args.setup == Some(Setup::DropIn) || !args.traffic_extension,
        "a TrafficExtension cannot hold headers; add --setup drop-in"
    );
    let (deployment, setup) = super::load_for_mesh(&args.file, args.setup, Setup::TwoHops)?;
    let mut mesh = Mesh::new(deployment, setup, |upstream| upstream.service.is_some())?;
    mesh.warn();
    mesh.name_default_cluster(|_, upstream| traffic::cluster_name(upstream));
    let in_sidecars = match setup {
        Setup::TwoHops => sidecars::front_hop(&mut mesh)?,
        _ => Vec::from_iter(mesh.settings.mutual_tls.then(|| sidecars::mutual_tls(&mesh))),
    };

    let plain = Plain::new(&mesh)?;
    let mut resources = vec![match setup {
        Setup::DropIn if args.traffic_extension => filter::traffic_extension(&mesh),
        Setup::DropIn => filter::wasm_plugin(&mesh),
        Setup::Held | Setup::TwoHops => filter::held(&mesh, &plain),
        Setup::Relay => filter::relay(&mesh, &plain),
    }];
    resources.push(proxy::settings(&mesh, &plain));
    resources.extend(traffic::resources(&mesh)?);
    resources.extend(in_sidecars);
    resources.extend([pods::deployment(&mesh), pods::service(&mesh)]);
    let target = match mesh.proxy.tracing {
        _ if args.traffic_extension => WITH_TRAFFIC_EXTENSION,
        Some(_) => WITH_SPANS,
        None => ISTIO,
    };
    Ok(mesh.to_yaml(&target, resources))
}
