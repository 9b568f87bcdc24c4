//! `tokenclock generate`: ready configuration from one file of backends and budgets.

pub mod envoy;
mod gateway;
mod istio;
mod mesh;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;

use crate::deploy::deployment::Deployment;
use crate::deploy::envoy::Setup;
use crate::diagnose::report::render::terminal::print;

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(subcommand)]
    target: Target,
}

#[derive(clap::Subcommand, Debug)]
enum Target {
    /// A bootstrap for plain Envoy
    Envoy(envoy::Args),
    /// Manifests for a gateway in an Istio mesh
    Istio(istio::Args),
    /// Manifests for Envoy Gateway
    EnvoyGateway(gateway::Args),
}

/// The file, and the set-up for it: the one that was chosen, else the relay if the file asks for
/// what only that can do, else the mesh's `usual` one.
fn load_for_mesh(file: &Path, chosen: Option<Setup>, usual: Setup) -> Result<(Deployment, Setup)> {
    let deployment = Deployment::load(file)?;
    let needed = (deployment.default_setup() == Setup::Relay).then_some(Setup::Relay);
    Ok((deployment, chosen.or(needed).unwrap_or(usual)))
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let text = match args.target {
        Target::Envoy(args) => envoy::run(&args)?,
        Target::Istio(args) => istio::run(&args)?,
        Target::EnvoyGateway(args) => gateway::run(&args)?,
    };
    print(&text)?;
    Ok(ExitCode::SUCCESS)
}
