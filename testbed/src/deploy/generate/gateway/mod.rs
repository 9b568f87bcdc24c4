//! `tokenclock generate envoy-gateway`: a Gateway for LLM traffic, with the filter as its extension.

mod traffic;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Source;
use super::mesh::{Mesh, present};
use crate::deploy::envoy::bootstrap::FILTER;
use crate::deploy::envoy::{
    OnFailure, Setup, clusters, document, held_resets, http2, listeners, metrics,
};

const LISTENER: &str = "http";
/// Otherwise one invalid message closes an HTTP/2 connection, with the other calls on it.
const FAIL_ALONE: &str = "TerminateStream";

#[derive(clap::Args, Debug)]
#[command(mut_arg("setup", |setup| setup.default_value("drop-in")))]
pub struct Args {
    #[command(flatten)]
    source: Source,
}

pub fn run(args: &Args) -> Result<String> {
    args.source.refuse_relay("Envoy Gateway")?;
    let setup = args.source.setup;
    ensure!(
        setup != Setup::TwoHops,
        "Envoy Gateway has no front hop to retry for the filter; use --setup drop-in or held"
    );
    let mesh = Mesh::new(&args.source.load()?, setup)?;
    for warning in mesh.warnings() {
        eprintln!("warning: {warning}");
    }
    let mut resources = vec![extension(&mesh)];
    resources.extend(setup.holds_headers().then(|| hold_headers(&mesh)));
    resources.extend([client_limits(&mesh), backend_limits(&mesh)]);
    resources.extend(traffic::resources(&mesh)?);
    resources.extend([gateway(&mesh), proxy(&mesh)]);
    Ok(mesh.to_yaml("envoy-gateway", "Envoy Gateway 1.7 or later", &resources))
}

fn own(kind: &str) -> String {
    format!("gateway.envoyproxy.io/v1alpha1 {kind}")
}

fn gateway_ref(mesh: &Mesh) -> Value {
    json!({ "group": "gateway.networking.k8s.io", "kind": "Gateway", "name": mesh.settings.name })
}

fn policy(mesh: &Mesh, kind: &str, comment: &str, settings: Value) -> Value {
    let mut spec = json!({ "targetRefs": [gateway_ref(mesh)] });
    document::extend(&mut spec, settings);
    mesh.resource(&own(kind), &mesh.settings.name, comment, spec)
}

fn extension(mesh: &Mesh) -> Value {
    let source = |url: &str| present(json!({ "url": url, "sha256": mesh.settings.sha256 }));
    let code = match mesh.settings.module.strip_prefix("oci://") {
        Some(image) => json!({ "type": "Image", "image": source(image) }),
        None => json!({ "type": "HTTP", "http": source(&mesh.settings.module) }),
    };
    let wasm = json!({
        "name": FILTER,
        "code": code,
        "#": "Envoy Gateway cannot restart a crashed filter. It serves without it, or answers 503.",
        "failOpen": mesh.proxy.on_failure == OnFailure::Open,
        "config": mesh.config(|_| traffic::default_cluster(mesh)),
    });
    let comment = "The filter. To put it on a Gateway that you already have, change `targetRefs` \
                   here and in the ClientTrafficPolicy.";
    policy(mesh, "EnvoyExtensionPolicy", comment, json!({ "wasm": [wasm] }))
}

fn hold_headers(mesh: &Mesh) -> Value {
    let (namespace, name) = (&mesh.settings.namespace, &mesh.settings.name);
    let patch = |operation: Value| {
        json!({
            "type": "type.googleapis.com/envoy.config.listener.v3.Listener",
            "#": "With the runtime flag XDSNameSchemeV2, the listener's name is tcp-80.",
            "name": format!("{namespace}/{name}/{LISTENER}"),
            "operation": operation,
        })
    };
    let hold = patch(json!({
        "op": "add",
        "jsonPath": format!("..http_filters[?(@.typed_config.config.name == '{FILTER}')].typed_config.config"),
        "path": "allow_on_headers_stop_iteration",
        "value": true,
    }));
    let resets = patch(json!({
        "op": "add",
        "path": "/default_filter_chain/filters/0/typed_config/local_reply_config",
        "value": held_resets::local_reply_config(&mesh.proxy, held_resets::Headers::InRequest),
    }));
    let spec = json!({ "targetRef": gateway_ref(mesh), "type": "JSONPatch", "jsonPatches": [hold, resets] });
    let comment = "Lets the filter hold headers, which the extension policy cannot. It needs \
                   extensionApis.enableEnvoyPatchPolicy in Envoy Gateway's own configuration.";
    mesh.resource(&own("EnvoyPatchPolicy"), name, comment, spec)
}

fn client_limits(mesh: &Mesh) -> Value {
    // Never below the filter's limit, nor below HTTP/2's smallest window.
    let limit = format!("{}Ki", mesh.proxy.holding_limit().div_ceil(1 << 10).max(64));
    let settings = json!({
        "connection": { "bufferLimit": limit },
        "http2": {
            "# window": "Over HTTP/2 the stream window is the buffer limit.",
            "initialStreamWindowSize": limit,
            "initialConnectionWindowSize": "1Gi",
            "# invalid": "One invalid request must not cut the other calls on its connection.",
            "onInvalidMessage": FAIL_ALONE,
        },
        "# idle": "The default of 5 minutes would cut a call before its deadline.",
        "timeout": { "http": { "streamIdleTimeout": listeners::idle_timeout(&mesh.proxy) } },
        "headers": {
            "# strip": "No client may pick a backend, even while the filter is down.",
            "earlyRequestHeaders": { "remove": listeners::RESERVED_HEADERS },
            "# underscores": "Otherwise a request with a header such as session_id gets a 400.",
            "withUnderscoresAction": "Allow",
        },
        "# old": "Otherwise HTTP/1.0 gets a 426.",
        "http1": { "http10": {} },
        "# slashes": "A model's name in a path may have an escaped slash, which by default gets a redirect. \
                      Mind this where a policy on the same Gateway authorizes by path.",
        "path": { "escapedSlashesAction": "KeepUnchanged" },
    });
    let comment = "Required. Envoy Gateway's buffers default to 32 KiB, and the filter's \
                   `buffer_limit` must never be above them.";
    policy(mesh, "ClientTrafficPolicy", comment, settings)
}

fn backend_limits(mesh: &Mesh) -> Value {
    let limits = json!({
        "maxConnections": clusters::MANY,
        "maxPendingRequests": clusters::MANY,
        "maxParallelRequests": clusters::MANY,
    });
    let comment = "Envoy's defaults stop at 1,024 streams. The filter has the limits.";
    let mut settings = json!({ "circuitBreaker": limits });
    if mesh.upstreams.iter().any(|upstream| !upstream.address.tls) {
        settings["#"] = json!("vLLM and llama.cpp close a connection after 5 idle seconds.");
        settings["timeout"] =
            json!({ "http": { "connectionIdleTimeout": clusters::IDLE_TIMEOUT } });
    }
    if mesh.upstreams.iter().any(|upstream| upstream.backend.http2) {
        settings["circuitBreaker"]["maxRequestsPerConnection"] = json!(http2::MAX_REQUESTS);
        settings["# shared"] = json!(
            "Calls share an HTTP/2 connection. Neither an invalid reply nor clients that give up may close it."
        );
        settings["http2"] = json!({ "onInvalidMessage": FAIL_ALONE });
    }
    policy(mesh, "BackendTrafficPolicy", comment, settings)
}

fn gateway(mesh: &Mesh) -> Value {
    let name = &mesh.settings.name;
    let parameters =
        json!({ "group": "gateway.envoyproxy.io", "kind": "EnvoyProxy", "name": name });
    let spec = json!({
        "gatewayClassName": mesh.settings.gateway_class,
        "infrastructure": { "parametersRef": parameters },
        "listeners": [{ "name": LISTENER, "protocol": "HTTP", "port": 80 }],
    });
    let comment = "Whoever reaches this can spend the backends' keys: add a SecurityPolicy.";
    mesh.resource("gateway.networking.k8s.io/v1 Gateway", name, comment, spec)
}

fn proxy(mesh: &Mesh) -> Value {
    let keys = mesh.keys_from_secret();
    let container = json!({
        "#": "The Secret goes into the namespace of the proxy's pods, usually envoy-gateway-system.",
        "env": keys,
    });
    let pods = json!({
        "#": "Each replica has its own slots and its own view of each backend's health.",
        "replicas": mesh.settings.replicas,
        "container": (!keys.is_null()).then_some(container),
    });
    let timelines = json!({
        "#": "One line of JSON for each attempt; `tokenclock report` reads them.",
        "format": { "type": "Text", "text": listeners::TIMELINE_FORMAT },
        "sinks": [{ "type": "File", "file": { "path": "/dev/stdout" } }],
    });
    let order = ["rbac", "local_ratelimit", "ratelimit", "compressor"].map(|other| {
        json!({ "name": format!("envoy.filters.http.{other}"), "before": "envoy.filters.http.wasm" })
    });
    let stats = document::to_yaml(&json!({ "stats_config": metrics::stats_config() }));
    let spec = json!({
        "provider": { "type": "Kubernetes", "kubernetes": {
            "#": "What clients call, in the namespace of the proxy's pods.",
            "envoyService": { "type": "ClusterIP", "name": mesh.settings.name },
            "envoyDeployment": present(pods),
        } },
        "# order": "Otherwise requests take slots before they are authorized, and a compressor hides events.",
        "filterOrder": order,
        "# log": "The filter logs each change of a backend's state at this level.",
        "logging": { "level": { "default": "warn", "wasm": "info" } },
        "telemetry": { "accessLog": { "settings": [timelines] } },
        "bootstrap": { "type": "Merge", "value": stats },
    });
    mesh.resource(&own("EnvoyProxy"), &mesh.settings.name, "The Gateway's pods.", spec)
}
