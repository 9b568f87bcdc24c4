//! The generator's documents, adjusted for the parts of a [`Spec`] that it does not know of.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Pooling, Setup, Spec};
use crate::deploy::envoy::bootstrap::{self as generator, FILTER, INNER, UNKNOWN};
use crate::deploy::envoy::document::extend;
use crate::deploy::envoy::steering::{HIDING_FILTER, SESSION_FILTER};
use crate::deploy::envoy::{Backend, clusters, http2, routes};

const MANAGER: &str = "/filter_chains/0/filters/0/typed_config";
const VIRTUAL_HOST: &str = "/route_config/virtual_hosts/0";
const BODY_LIMIT: &str = "request_body_buffer_limit";

/// A bootstrap with the filter's settings in it.
pub fn bootstrap(spec: &Spec) -> Result<Value> {
    assemble(spec, filter(spec))
}

/// A bootstrap that reads the filter's settings from a file, and again whenever that is replaced.
/// [`filter_file`] gives the file's content.
pub fn reloadable(spec: &Spec, filter_path: &Path) -> Result<Value> {
    adjusted(spec, generator::reloadable(&spec.settings(), filter_path)?)
}

/// A bootstrap that has `filter` in its list of HTTP filters.
pub fn assemble(spec: &Spec, filter: Value) -> Result<Value> {
    adjusted(spec, generator::assemble(&spec.settings(), filter)?)
}

/// The file that a [`reloadable`] bootstrap watches.
pub fn filter_file(spec: &Spec) -> Value {
    let mut file = generator::filter_file(&spec.settings());
    rename_plugin(spec, &mut file["resources"][0]);
    file
}

/// The entry for a list of HTTP filters.
pub fn filter(spec: &Spec) -> Value {
    let mut filter = generator::filter(&spec.settings());
    rename_plugin(spec, &mut filter);
    filter
}

fn rename_plugin(spec: &Spec, filter: &mut Value) {
    let plugin = &mut filter["typed_config"]["config"];
    plugin["name"] = json!(spec.plugin_name);
    // The relay's writer and holder stay in the bootstrap, and the filter must stay in their VM.
    if spec.setup != Setup::Relay {
        plugin["vm_config"]["vm_id"] = json!(spec.plugin_name);
    }
}

fn adjusted(spec: &Spec, mut bootstrap: Value) -> Result<Value> {
    let listeners = items(&mut bootstrap["static_resources"]["listeners"]);
    let front = at(&mut listeners[0], MANAGER);
    if !spec.strip_client_headers || spec.setup == Setup::Bare {
        extend(front, json!({ "# strip": null, "early_header_mutation_extensions": null }));
    }
    if spec.setup.has_two_hops() {
        front_routes(spec, at(front, VIRTUAL_HOST));
    }

    let last = listeners.len() - 1;
    let guarded = at(&mut listeners[last], MANAGER);
    let filters = items(&mut guarded["http_filters"]);
    if spec.setup == Setup::Bare {
        let ours = [HIDING_FILTER, FILTER, SESSION_FILTER];
        filters.retain(|filter| ours.iter().all(|name| filter["name"] != *name));
    }
    filters.splice(..0, spec.tuning.http_filters.clone());
    access_logs(spec, &mut guarded["access_log"]);
    backend_routes(spec, at(guarded, VIRTUAL_HOST));

    let clusters = items(&mut bootstrap["static_resources"]["clusters"]);
    for file in &spec.tuning.hosts_files {
        let cluster = clusters.iter_mut().find(|cluster| cluster["name"] == file.backend());
        let cluster = cluster.with_context(|| format!("no backend is named {}", file.backend()))?;
        extend(cluster, file.cluster_keys());
    }
    if spec.setup == Setup::Bare {
        clusters.retain(|cluster| cluster["name"] != UNKNOWN);
    }
    for cluster in clusters.iter_mut().filter(|it| it["name"] != INNER && it["name"] != UNKNOWN) {
        backend_reads(spec, cluster);
        extend(cluster, spec.tuning.cluster.clone());
    }
    if spec.setup == Setup::Bare && spec.tuning.pooling != Pooling::First {
        clusters.truncate(1);
        clusters[0]["load_assignment"]["endpoints"] = pool(&spec.backends, spec.tuning.pooling)?;
    }
    if !spec.tuning.hosts_files.is_empty() {
        // Envoy discovers nothing without these names.
        bootstrap["node"] = json!({ "id": FILTER, "cluster": FILTER });
    }
    Ok(bootstrap)
}

/// A spec that keeps the default gets the generator's limit, which follows `max_request_size`.
fn body_limit(spec: &Spec) -> u32 {
    match spec.retry_body_limit {
        routes::BODY_LIMIT => routes::body_limit(&spec.settings()),
        own => own,
    }
}

pub fn front_routes(spec: &Spec, virtual_host: &mut Value) {
    for route in items(&mut virtual_host["routes"]) {
        route[BODY_LIMIT] = json!(body_limit(spec));
    }
}

pub fn backend_routes(spec: &Spec, virtual_host: &mut Value) {
    let routes = items(&mut virtual_host["routes"]);
    if spec.setup == Setup::Bare {
        // Only the filter chooses a backend by header.
        routes.retain(|route| route["match"]["headers"].is_null());
    }
    for route in routes {
        extend(&mut route["route"], spec.tuning.route.clone());
        if spec.setup == Setup::Bare {
            extend(route, json!({ "# room": null, BODY_LIMIT: null }));
        } else if let Some(limit) = route.get_mut(BODY_LIMIT) {
            *limit = json!(body_limit(spec).max(spec.buffer_limit));
        }
    }
}

/// Bare Envoy has no timelines, which are what goes to standard output.
pub fn access_logs(spec: &Spec, logs: &mut Value) {
    if spec.setup == Setup::Bare {
        items(logs).retain(|log| log["name"] != "envoy.access_loggers.stdout");
    }
}

pub fn backend_reads(spec: &Spec, cluster: &mut Value) {
    const HTTP2: &str = "/typed_extension_protocol_options/\
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions/explicit_http_config/http2_protocol_options";
    cluster["per_connection_buffer_limit_bytes"] = json!(spec.backend_buffer_limit);
    if let Some(options) = cluster.pointer_mut(HTTP2) {
        extend(options, http2::windows(spec.backend_buffer_limit));
    }
}

/// All backends as the endpoints of one cluster.
fn pool(backends: &[Backend], pooling: Pooling) -> Result<Value> {
    let hosts = backends.iter().map(Backend::addresses).collect::<Result<Vec<_>>>()?;
    let groups = if pooling == Pooling::ByPriority { hosts } else { vec![hosts.concat()] };
    let groups = groups.iter().enumerate().map(|(priority, group)| {
        let endpoints: Vec<_> = group.iter().map(clusters::endpoint).collect();
        json!({ "priority": priority, "lb_endpoints": endpoints })
    });
    Ok(groups.collect())
}

fn at<'a>(document: &'a mut Value, pointer: &str) -> &'a mut Value {
    document.pointer_mut(pointer).unwrap_or_else(|| panic!("the generator wrote no {pointer}"))
}

fn items(list: &mut Value) -> &mut Vec<Value> {
    list.as_array_mut().expect("the generator writes a list here")
}
