//! The generator: from [`ProxySettings`] to Envoy's configuration, as a commented [`document`].

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{OnFailure, ProxySettings, clusters, document, listeners, metrics, module, tracing};

/// The name of the HTTP filter, its plugin and its VM.
pub const FILTER: &str = "tokenclock";
/// The name of the listener that clients connect to.
pub const FRONT: &str = "front";
/// The name of the internal listener, and of the cluster that leads to it.
pub const INNER: &str = "tokenclock_inner";
/// The name of the cluster with no hosts, for a backend that Envoy has no route to.
pub const UNKNOWN: &str = "tokenclock_unknown_backend";
/// The message of a wasm HTTP filter.
pub const WASM: &str = "filters.http.wasm.v3.Wasm";

/// A bootstrap with the filter's settings in it.
pub fn bootstrap(proxy: &ProxySettings) -> Result<Value> {
    assemble(proxy, filter(proxy))
}

/// A bootstrap that reads the filter's settings from a file, and again whenever that is replaced.
/// [`filter_file`] gives the file's content.
pub fn reloadable(proxy: &ProxySettings, filter_path: &Path) -> Result<Value> {
    let discovered = json!({
        "name": FILTER,
        "#": "Envoy reads this file again when a new one is moved into its place.",
        "config_discovery": {
            "config_source": { "path_config_source": { "path": filter_path } },
            "type_urls": [type_url(WASM)],
        },
    });
    let mut bootstrap = assemble(proxy, discovered)?;
    document::extend(&mut bootstrap, json!({ "node": { "id": FILTER, "cluster": FILTER } }));
    Ok(bootstrap)
}

/// The file that a [`reloadable`] bootstrap watches.
pub fn filter_file(proxy: &ProxySettings) -> Value {
    let mut resource =
        json!({ "@type": "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig" });
    document::extend(&mut resource, filter(proxy));
    json!({ "resources": [resource] })
}

/// The entry for a list of HTTP filters.
pub fn filter(proxy: &ProxySettings) -> Value {
    let mut plugin = json!({
        "# name": "Health and slots are kept under these two names. Keep them across reloads.",
        "name": FILTER,
    });
    document::extend(&mut plugin, vm(proxy));
    if proxy.setup.holds_headers() {
        let held = json!({
            "# held": "Lets the filter route by the request's body, and hold the response until its first token.",
            "allow_on_headers_stop_iteration": true,
        });
        document::extend(&mut plugin, held);
    }
    let config = proxy.filter_config();
    if !config.is_null() {
        plugin["configuration"] = json!({
            "@type": "type.googleapis.com/google.protobuf.StringValue",
            "value": format!("{config:#}\n"),
        });
    }
    extension(FILTER, WASM, json!({ "config": plugin }))
}

/// The keys of a plugin that say which VM runs it, and what follows a crash of that VM.
pub fn vm(proxy: &ProxySettings) -> Value {
    json!({
        "vm_config": {
            "vm_id": FILTER,
            "runtime": "envoy.wasm.runtime.v8",
            "code": { "local": { "filename": proxy.module.as_deref().unwrap_or(module::FILE_NAME.as_ref()) } },
        },
        "failure_policy": match proxy.on_failure {
            OnFailure::Reload => "FAIL_RELOAD",
            OnFailure::Open => "FAIL_OPEN",
            OnFailure::Closed => "FAIL_CLOSED",
        },
    })
}

/// A bootstrap that has `filter` in its list of HTTP filters.
pub fn assemble(proxy: &ProxySettings, filter: Value) -> Result<Value> {
    check(proxy)?;
    let mut bootstrap = json!({
        "static_resources": {
            "listeners": listeners::all(proxy, filter)?,
            "clusters": clusters::all(proxy)?,
        },
        "# admin": "Metrics are at /stats/prometheus. This port can also stop Envoy: keep it private.",
        "admin": { "address": socket(proxy.admin) },
        "stats_config": metrics::stats_config(),
    });
    if proxy.setup.has_two_hops() {
        let internal = "bootstrap.internal_listener.v3.InternalListener";
        bootstrap["bootstrap_extensions"] =
            json!([extension("envoy.bootstrap.internal_listener", internal, json!({}))]);
    }
    Ok(bootstrap)
}

fn check(proxy: &ProxySettings) -> Result<()> {
    ensure!(!proxy.backends.is_empty(), "a proxy needs at least one backend");
    let mut names = BTreeSet::from([INNER, UNKNOWN, tracing::COLLECTOR]);
    for backend in &proxy.backends {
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

pub fn socket(address: SocketAddr) -> Value {
    json!({ "socket_address": { "address": address.ip(), "port_value": address.port() } })
}
