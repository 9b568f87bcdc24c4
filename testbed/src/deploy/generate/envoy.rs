//! `tokenclock generate envoy`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use tokenclock_core::config::{Config, show_size};

use super::Source;
use crate::deploy::check::envoy::plugin_configuration;
use crate::deploy::envoy::{Backend, ProxySettings, Setup, bootstrap, document, files, module};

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
    let deployment = args.source.load()?;
    let mut proxy = deployment.settings(args.source.setup)?;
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
    if let Some(earlier) = earlier_config(&path) {
        if deployment.config["max_request_size"].is_null() {
            keep_request_size(&mut proxy, &earlier);
        }
        for change in changes_to_bootstrap(&proxy, &earlier) {
            eprintln!(
                "warning: {change}, which also changes the bootstrap and so needs a restart. \
                 Restart Envoy with the new one"
            );
        }
    }
    files::replace(&path, titled(&proxy, bootstrap::filter_file(&proxy)).as_bytes())?;
    Ok(titled(&proxy, bootstrap))
}

/// The configuration that an Envoy may be running with.
fn earlier_config(filter_file: &Path) -> Option<Config> {
    let file = crate::document::read(filter_file).ok()?;
    let json = plugin_configuration(&file["resources"][0])?.ok()?;
    Config::parse(json.as_bytes()).ok()
}

/// A filter that holds more than the running Envoy has room for turns large requests into 413s. So
/// a `max_request_size` that the user has not written never grows by a reload.
fn keep_request_size(proxy: &mut ProxySettings, earlier: &Config) {
    let size = proxy.parsed_config().and_then(|config| config.max_request_size);
    if let Some(size) = size.filter(|size| Some(*size) > earlier.max_request_size) {
        let kept = json!({ "max_request_size": earlier.max_request_size.map(show_size) });
        document::extend(&mut proxy.config, kept);
        eprintln!(
            "warning: max_request_size stays as it was, since the running Envoy may have no room for \
             more. Restart Envoy with the new bootstrap, and then write `max_request_size: {}`",
            show_size(size)
        );
    }
}

/// A running Envoy takes up the filter's file by itself, but not the bootstrap that goes with it.
fn changes_to_bootstrap(proxy: &ProxySettings, earlier: &Config) -> Vec<String> {
    let Some(config) = proxy.parsed_config() else { return Vec::new() };
    let new = proxy.backends.iter().filter(|it| earlier.backend_named(&it.name).is_none());
    let mut changes: Vec<_> = new.map(|it| format!("backend {} is new", it.name)).collect();
    if config.steers_replicas() && !earlier.steers_replicas() {
        changes.push("routing.steer_replicas is now on".into());
    }
    if config.max_request_size > earlier.max_request_size {
        changes.push("max_request_size has grown".into());
    }
    let hides_tenant = |it: &Backend| it.api_key_env.is_some() && it.remove_headers.is_none();
    if config.tenant_header != earlier.tenant_header && proxy.backends.iter().any(hides_tenant) {
        changes.push("admission.tenant_header has changed".into());
    }
    changes
}

fn titled(proxy: &ProxySettings, body: Value) -> String {
    let gives = match proxy.setup {
        Setup::DropIn => "deadlines, admission, metrics and routing of new requests",
        Setup::Held => {
            "deadlines, admission, metrics, routing, and HTTP errors until the first token"
        }
        Setup::TwoHops => "deadlines, admission, metrics, routing, and failover inside a request",
        Setup::Relay => {
            "deadlines, admission, metrics, routing, failover, continued answers and hedges"
        }
    };
    let setup = proxy.setup.as_str();
    let mut titled = json!({ "# title": format!(
        "tokenclock in the {setup} set-up: {gives}.\n\
         Written by `tokenclock generate envoy --setup {setup}`, for Envoy 1.36 or later."
    ) });
    document::extend(&mut titled, body);
    document::to_yaml(&titled)
}
