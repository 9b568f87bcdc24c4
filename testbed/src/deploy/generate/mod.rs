//! `tokenclock generate`: ready configuration from one file of backends and budgets.

pub mod envoy;
mod gateway;
mod istio;
mod mesh;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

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

/// The arguments that every mesh takes.
#[derive(clap::Args, Debug)]
pub struct Source {
    /// The backends and budgets, in JSON or YAML
    pub file: PathBuf,
    /// How the filter is installed
    #[arg(long, value_enum, default_value = "two-hops")]
    pub setup: Setup,
}

impl Source {
    /// Reads the file, and warns of what the set-up cannot do.
    pub fn load(&self) -> Result<Deployment> {
        let deployment = Deployment::load(&self.file)?;
        deployment.warn(self.setup);
        Ok(deployment)
    }

    fn refuse_relay(&self, mesh: &str) -> Result<()> {
        ensure!(
            self.setup != Setup::Relay,
            "the relay set-up cannot be generated for {mesh}. Choose another --setup, or run the \
             relay as an Envoy of its own, from `tokenclock generate envoy --setup relay`"
        );
        Ok(())
    }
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
