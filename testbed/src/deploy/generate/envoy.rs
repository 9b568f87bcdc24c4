//! `tokenclock generate envoy`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use tokenclock_core::config::Config;

use super::Source;
use crate::deploy::check::envoy::plugin_configuration;
use crate::deploy::envoy::{ProxySettings, Setup, bootstrap, document, files, module};

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Write the filter's settings to this file, which Envoy watches. Run again to change them
    /// without a restart
    #[arg(long, value_name = "FILE.yaml")]
    filter_file: Option<PathBuf>,
    /// Write the filter's module to this file, and have Envoy load it from there
    #[arg(long, value_name = "FILE.wasm")]
    write_module: Option<PathBuf>,
}

/// Writes the files that were asked for, and returns the bootstrap.
pub fn run(args: &Args) -> Result<String> {
    let mut proxy = args.source.load()?.settings(args.source.setup)?;
    let filter_file = args.filter_file.as_ref().map(std::path::absolute).transpose()?;
    if let Some(path) = &filter_file {
        // Envoy picks its parser by the name.
        let is_yaml = path.extension().is_some_and(|extension| extension == "yaml");
        anyhow::ensure!(is_yaml, "the name of --filter-file must end in .yaml");
    }
    if let Some(path) = &args.write_module {
        let path = std::path::absolute(path)?;
        files::replace(&path, &module::bytes()?)?;
        proxy.module = Some(path);
    }
    let Some(path) = filter_file else { return Ok(titled(&proxy, bootstrap::bootstrap(&proxy)?)) };
    let bootstrap = bootstrap::reloadable(&proxy, &path)?;
    warn_of_new_steering(&proxy, &path);
    files::replace(&path, titled(&proxy, bootstrap::filter_file(&proxy)).as_bytes())?;
    Ok(titled(&proxy, bootstrap))
}

/// A running Envoy takes up the filter's file by itself, but not the bootstrap that goes with it.
fn warn_of_new_steering(proxy: &ProxySettings, filter_file: &Path) {
    let steered_before = || {
        let file = crate::document::read(filter_file).ok()?;
        let json = plugin_configuration(&file["resources"][0])?.ok()?;
        Some(Config::parse(json.as_bytes()).ok()?.steers_replicas())
    };
    if proxy.steers() && steered_before() == Some(false) {
        eprintln!(
            "warning: routing.steer_replicas is now on, which also changes the bootstrap. \
             Restart Envoy with the new one"
        );
    }
}

fn titled(proxy: &ProxySettings, body: Value) -> String {
    let gives = match proxy.setup {
        Setup::DropIn => "deadlines, admission, metrics and routing of new requests",
        Setup::Held => {
            "deadlines, admission, metrics, routing, and HTTP errors until the first token"
        }
        Setup::TwoHops => "deadlines, admission, metrics, routing, and failover inside a request",
    };
    let setup = proxy.setup.as_str();
    let mut titled = json!({ "# title": format!(
        "tokenclock in the {setup} set-up: {gives}.\n\
         Written by `tokenclock generate envoy --setup {setup}`, for Envoy 1.36 or later."
    ) });
    document::extend(&mut titled, body);
    document::to_yaml(&titled)
}
