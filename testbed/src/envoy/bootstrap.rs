//! The generator: from a [`Spec`] to Envoy's configuration, as a commented [`document`].

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{OnFailure, Setup, Spec, clusters, document, listeners, metrics, module};

/// The name of the HTTP filter, its plugin and its VM.
pub const FILTER: &str = "tokenclock";
/// The name of the listener that clients connect to.
pub const FRONT: &str = "front";
/// The name of the internal listener, and of the cluster that leads to it.
pub const INNER: &str = "tokenclock_inner";

/// A bootstrap with the filter's settings in it.
pub fn bootstrap(spec: &Spec) -> Result<Value> {
    assemble(spec, filter(spec))
}

/// A bootstrap that reads the filter's settings from a file, and again whenever that is replaced.
/// [`filter_file`] gives the file's content.
pub fn reloadable(spec: &Spec, filter_path: &Path) -> Result<Value> {
    let discovered = json!({
        "name": FILTER,
        "#": "Envoy reads this file again when a new one is moved into its place.",
        "config_discovery": {
            "config_source": { "path_config_source": { "path": filter_path } },
            "type_urls": [type_url("filters.http.wasm.v3.Wasm")],
        },
    });
    let mut bootstrap = assemble(spec, discovered)?;
    document::extend(&mut bootstrap, json!({ "node": { "id": FILTER, "cluster": FILTER } }));
    Ok(bootstrap)
}

/// The file that a [`reloadable`] bootstrap watches.
pub fn filter_file(spec: &Spec) -> Value {
    let mut resource =
        json!({ "@type": "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig" });
    document::extend(&mut resource, filter(spec));
    json!({ "resources": [resource] })
}

/// The entry for a list of HTTP filters.
pub fn filter(spec: &Spec) -> Value {
    let mut plugin = json!({
        "# name": "Health and slots are kept under these two names. Keep them across reloads.",
        "name": spec.plugin_name,
        "vm_config": {
            "vm_id": spec.plugin_name,
            "runtime": "envoy.wasm.runtime.v8",
            "code": { "local": { "filename": spec.module.as_deref().unwrap_or(module::FILE_NAME.as_ref()) } },
        },
        "failure_policy": match spec.on_failure {
            OnFailure::Reload => "FAIL_RELOAD",
            OnFailure::Open => "FAIL_OPEN",
            OnFailure::Closed => "FAIL_CLOSED",
        },
    });
    if spec.setup.holds_headers() {
        let held = json!({
            "# held": "Lets the filter route by the request's body, and hold the response until its first token.",
            "allow_on_headers_stop_iteration": true,
        });
        document::extend(&mut plugin, held);
    }
    let config = spec.filter_config();
    if !config.is_null() {
        plugin["configuration"] = json!({
            "@type": "type.googleapis.com/google.protobuf.StringValue",
            "value": format!("{config:#}\n"),
        });
    }
    extension(FILTER, "filters.http.wasm.v3.Wasm", json!({ "config": plugin }))
}

fn assemble(spec: &Spec, filter: Value) -> Result<Value> {
    check(spec)?;
    let mut bootstrap = json!({
        "static_resources": {
            "listeners": listeners::all(spec, filter)?,
            "clusters": clusters::all(spec)?,
        },
        "# admin": "Metrics are at /stats/prometheus. This port can also stop Envoy: keep it private.",
        "admin": { "address": socket(spec.admin) },
        "stats_config": metrics::stats_config(),
    });
    if spec.setup == Setup::TwoHops {
        let internal = "bootstrap.internal_listener.v3.InternalListener";
        bootstrap["bootstrap_extensions"] =
            json!([extension("envoy.bootstrap.internal_listener", internal, json!({}))]);
    }
    Ok(bootstrap)
}

fn check(spec: &Spec) -> Result<()> {
    ensure!(!spec.backends.is_empty(), "a proxy needs at least one backend");
    let mut names = BTreeSet::from([INNER]);
    for backend in &spec.backends {
        ensure!(names.insert(&backend.name), "the backend name `{}` is taken", backend.name);
    }
    Ok(())
}

/// The type URL of a message under `envoy.extensions`.
pub fn type_url(message: &str) -> String {
    format!("type.googleapis.com/envoy.extensions.{message}")
}

/// A message under `envoy.extensions`, with its type.
pub fn typed(message: &str, fields: Value) -> Value {
    let mut typed = json!({ "@type": type_url(message) });
    document::extend(&mut typed, fields);
    typed
}

/// A named extension, such as a filter or an access log.
pub fn extension(name: &str, message: &str, fields: Value) -> Value {
    json!({ "name": name, "typed_config": typed(message, fields) })
}

pub(super) fn socket(address: SocketAddr) -> Value {
    json!({ "socket_address": { "address": address.ip(), "port_value": address.port() } })
}
