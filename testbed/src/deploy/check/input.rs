//! Finds the filter's configuration in the files that people keep it in.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tokenclock_core::config::Config;
use tokenclock_core::names::root_id;

use super::envoy::plugin_configuration;
use crate::deploy::blanks;
use crate::deploy::deployment::{Deployment, config_warnings, default_setup};
use crate::deploy::envoy::{Backend, ProxySettings, Setup};
use crate::document::{self, Document};
use crate::limits;

pub struct Input {
    pub config: Config,
    /// What `generate` makes of a file of backends.
    pub proxy: Option<ProxySettings>,
    pub warnings: Vec<String>,
}

pub fn read(path: &Path, setup: Option<Setup>) -> Result<Input> {
    let as_it_is = |config| {
        let warnings = config_warnings(&config, setup.unwrap_or_else(|| default_setup(&config)));
        Input { warnings, config, proxy: None }
    };
    let document = Document::read_within(path, &limits::CONFIGURATION)?;
    let values = document.values_within(&limits::CONFIGURATION)?;
    if values.is_empty() {
        // Valid, but also what a failed export leaves.
        eprintln!("warning: {} is empty, so these are the defaults", document::name(path));
    }
    if values.iter().any(|value| value["apiVersion"].is_string()) {
        return Ok(as_it_is(in_manifests(&values)?));
    }
    let value = document::only(values)?;
    let is_envoy = ["static_resources", "staticResources", "dynamic_resources", "configs"];
    ensure!(
        is_envoy.iter().all(|key| value[key].is_null()),
        "this is Envoy's configuration; check it with --envoy"
    );
    blanks::refuse(&value)?;
    if is_file_of_backends(&value) {
        let deployment = Deployment::from_value(value)?;
        let setup = setup.unwrap_or_else(|| deployment.default_setup());
        let (proxy, warnings) = (deployment.settings(setup)?, deployment.warnings(setup));
        return Ok(Input { config: parse(&proxy.config)?, proxy: Some(proxy), warnings });
    }
    Ok(as_it_is(parse(&value)?))
}

/// `cluster` is one of the filter's own keys too, so it does not tell by itself.
fn is_file_of_backends(file: &Value) -> bool {
    let any_has = |key: &str| {
        let mut backends = file["backends"].as_object().into_iter().flatten();
        backends.any(|(_, backend)| !backend[key].is_null())
    };
    let has_envoys_keys = !file["proxy"].is_null() || Backend::KEYS.iter().any(|key| any_has(key));
    any_has("url") || any_has("urls") || (any_has("cluster") && has_envoys_keys)
}

fn parse(value: &Value) -> Result<Config> {
    Ok(Config::parse(value.to_string().as_bytes())?)
}

fn in_manifests(resources: &[Value]) -> Result<Config> {
    // `kubectl get -o yaml` wraps several resources in a list.
    let resources = resources.iter().flat_map(|resource| match resource["items"].as_array() {
        Some(items) => items.as_slice(),
        None => std::slice::from_ref(resource),
    });
    let mut plugins: Vec<_> = resources.flat_map(plugins).collect();
    if plugins.len() > 1 {
        plugins.retain(|(_, plugin, _)| plugin.to_string().contains("tokenclock"));
    }
    match &plugins[..] {
        [(resource, _, json)] => {
            let kind = resource["kind"].as_str().unwrap_or_default();
            let name = resource["metadata"]["name"].as_str().unwrap_or_default();
            let json = json.as_ref().map_err(|error| anyhow::anyhow!("{error}"))?;
            let config =
                blanks::refuse_in_json(json).and_then(|()| Ok(Config::parse(json.as_bytes())?));
            config.with_context(|| format!("{kind} {name}"))
        }
        [] => bail!(
            "no WasmPlugin, TrafficExtension, EnvoyFilter or EnvoyExtensionPolicy here has the filter"
        ),
        several => bail!("{} resources here have the filter; check one at a time", several.len()),
    }
}

/// Each wasm plugin of a resource: the resource, the plugin, and the JSON that the plugin gets.
fn plugins<'a>(resource: &'a Value) -> Vec<(&'a Value, &'a Value, Result<String>)> {
    let spec = &resource["spec"];
    let list = |key| spec[key].as_array().into_iter().flatten();
    let inline = |plugin, parent: &Value, key: &str| {
        let json = match parent.get(key) {
            Some(Value::Null) => Err(anyhow::anyhow!("{key}: {}", blanks::NO_VALUE)),
            config => Ok(config.map(Value::to_string).unwrap_or_default()),
        };
        (resource, plugin, json)
    };
    let configured = |filter: &'a Value| {
        let role = &filter["typed_config"]["config"]["root_id"];
        if *role == root_id::WRITER || *role == root_id::HOLDER {
            return None;
        }
        Some((resource, filter, plugin_configuration(filter)?))
    };
    match resource["kind"].as_str().unwrap_or_default() {
        "WasmPlugin" => vec![inline(resource, spec, "pluginConfig")],
        "TrafficExtension" if spec["wasm"].is_object() => {
            vec![inline(resource, &spec["wasm"], "pluginConfig")]
        }
        "EnvoyExtensionPolicy" => list("wasm").map(|wasm| inline(wasm, wasm, "config")).collect(),
        "EnvoyFilter" => list("configPatches")
            .map(|patch| &patch["patch"]["value"])
            .filter_map(configured)
            .collect(),
        // The relay's filter is on a listener that a patch adds.
        "EnvoyPatchPolicy" => list("jsonPatches")
            .map(|patch| &patch["operation"]["value"]["filter_chains"][0]["filters"][0])
            .filter_map(|manager| manager["typed_config"]["http_filters"].as_array())
            .flatten()
            .filter_map(configured)
            .collect(),
        _ => Vec::new(),
    }
}
