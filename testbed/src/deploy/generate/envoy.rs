//! `tokenclock generate envoy`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use tokenclock_core::config::{Config, show_size};

use crate::deploy::check::envoy::plugin_configuration;
use crate::deploy::deployment::Deployment;
use crate::deploy::envoy::{
    Backend, ProxySettings, Setup, bootstrap, document, files, module, relay,
};
use crate::deploy::merge;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The backends and budgets, in JSON or YAML
    file: PathBuf,
    /// How the filter is installed [default: relay if the file has a hedge or a continuation, else
    /// two-hops]
    #[arg(long, value_enum)]
    setup: Option<Setup>,
    /// Write the filter's settings to this file, which Envoy watches. Run again to change them
    /// without a restart
    #[arg(long, value_name = "FILE.yaml")]
    filter_file: Option<PathBuf>,
    /// Write the filter's module to this file, and have Envoy load it from there
    #[arg(long, value_name = "FILE.wasm")]
    write_module: Option<PathBuf>,
    /// Print this bootstrap with the filter added, in place of a new one, and list the changes on
    /// standard error. JSON or YAML; it may be the output of an earlier run
    #[arg(long, value_name = "EXISTING.yaml")]
    into: Option<PathBuf>,
}

/// Writes the files that were asked for, and returns the bootstrap.
pub fn run(args: &Args) -> Result<String> {
    let deployment = Deployment::load(&args.file)?;
    let setup = args.setup.unwrap_or_else(|| deployment.default_setup());
    deployment.warn(setup);
    let mut proxy = deployment.settings(setup)?;
    let filter_file = args.filter_file.as_ref().map(std::path::absolute).transpose()?;
    if let Some(path) = &filter_file {
        // Envoy picks its parser by the name.
        let is_yaml = path.extension().is_some_and(|extension| extension == "yaml");
        anyhow::ensure!(is_yaml, "the name of --filter-file must end in .yaml");
    }
    // Before the module is written, which may replace the earlier one.
    let earlier = filter_file.as_deref().and_then(Earlier::read);
    let module_file = args.write_module.as_ref().map(std::path::absolute).transpose()?;
    proxy.module = module_file.clone().or(proxy.module);
    // No file is written unless there is a bootstrap to go with it.
    let bootstrap = match (&args.into, &filter_file) {
        (Some(existing), _) => {
            let merged = merge::merge(existing, &deployment, &mut proxy, filter_file.as_deref())?;
            eprint!("{}", merged.notes);
            if merged.is_json {
                format!("{:#}\n", document::without_comments(&merged.bootstrap))
            } else {
                titled_as_merged(&proxy, merged.bootstrap)
            }
        }
        (None, Some(path)) => titled(&proxy, bootstrap::reloadable(&proxy, path)?),
        (None, None) => titled(&proxy, bootstrap::bootstrap(&proxy)?),
    };
    if let Some(path) = &module_file {
        files::replace(path, &module::bytes()?)?;
    }
    let Some(path) = filter_file else { return Ok(bootstrap) };
    if let Some(earlier) = earlier {
        if deployment.config["max_request_size"].is_null() {
            keep_request_size(&mut proxy, &earlier.config);
        }
        for change in changes_to_bootstrap(&proxy, &earlier) {
            eprintln!(
                "warning: {change}, which also changes the bootstrap and so needs a restart. \
                 Restart Envoy with the new one"
            );
        }
        if setup == Setup::Relay && earlier.was_relay && earlier.has_other_module_than(&proxy) {
            eprintln!(
                "warning: the module is new, and a running Envoy keeps the old one for the relay's \
                 writer and holder. Until you restart it with the new bootstrap, calls are served \
                 as in the two-hops set-up, with no hedge or continuation"
            );
        }
    }
    files::replace(&path, titled(&proxy, bootstrap::filter_file(&proxy)).as_bytes())?;
    Ok(bootstrap)
}

/// The filter file that an Envoy may be running with.
struct Earlier {
    config: Config,
    was_relay: bool,
    module: Option<PathBuf>,
    /// The module's content, if it is on this machine.
    code: Option<Vec<u8>>,
}

impl Earlier {
    fn read(filter_file: &Path) -> Option<Self> {
        let file = crate::document::read(filter_file).ok()?;
        let filter = &file["resources"][0];
        let config = Config::parse(plugin_configuration(filter)?.ok()?.as_bytes()).ok()?;
        let module = filter.pointer("/typed_config/config/vm_config/code/local/filename");
        let module = module.and_then(Value::as_str).map(PathBuf::from);
        // The filter's entry is the same with two hops, so only the title tells.
        let text = std::fs::read(filter_file).ok()?;
        let was_relay = text.starts_with(format!("# {}", title_start(Setup::Relay)).as_bytes());
        Some(Self { config, was_relay, code: module.as_deref().and_then(code), module })
    }

    fn has_other_module_than(&self, proxy: &ProxySettings) -> bool {
        match (&self.code, proxy.module.as_deref().and_then(code)) {
            (Some(earlier), Some(now)) => *earlier != now,
            _ => self.module != proxy.module,
        }
    }
}

fn code(path: &Path) -> Option<Vec<u8>> {
    path.is_file().then(|| module::read(path).ok())?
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
fn changes_to_bootstrap(proxy: &ProxySettings, earlier: &Earlier) -> Vec<String> {
    let Earlier { config: earlier, was_relay, .. } = earlier;
    let Some(config) = proxy.parsed_config() else { return Vec::new() };
    let new = proxy.backends.iter().filter(|it| earlier.backend_named(&it.name).is_none());
    let mut changes: Vec<_> = new.map(|it| format!("backend {} is new", it.name)).collect();
    if proxy.setup == Setup::Relay && !was_relay {
        changes.push("the set-up is now the relay".into());
    }
    if relay::outgrows_idle_timeout(proxy, earlier) {
        changes.push("a total above an hour has grown".into());
    }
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

fn title_start(setup: Setup) -> String {
    format!("tokenclock in the {} set-up", setup.as_str())
}

fn titled_as_merged(proxy: &ProxySettings, body: Value) -> String {
    let mut titled = json!({ "# title": format!(
        "With {}, added by `tokenclock generate envoy --into`, for Envoy 1.36 or later.\n\
         Another run on this file writes the parts that are named or marked `tokenclock` anew, and \
         keeps your changes to the rest.",
        title_start(proxy.setup)
    ) });
    document::extend(&mut titled, body);
    document::to_yaml(&titled)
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
    let (start, setup) = (title_start(proxy.setup), proxy.setup.as_str());
    let mut titled = json!({ "# title": format!(
        "{start}: {gives}.\n\
         Written by `tokenclock generate envoy --setup {setup}`, for Envoy 1.36 or later."
    ) });
    document::extend(&mut titled, body);
    document::to_yaml(&titled)
}
