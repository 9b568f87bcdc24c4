//! The listener that clients connect to and, with two hops, the internal one behind it.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::bootstrap::{FRONT, INNER, extension, socket};
use super::document::extend;
use super::tracing::{self, Tracing};
use super::{
    OnFailure, ProxySettings, Setup, held_resets, http2, inner_hop, relay, removal, routes,
    steering,
};

/// A reload may raise `total` this far without a change to the listener.
pub const LONG_TOTAL: Duration = Duration::from_secs(3600);
/// The request headers that only the filter and the front hop may set.
pub const RESERVED_HEADERS: [&str; 4] =
    [header::BACKEND, header::CALL, header::START, header::ENVOY_ATTEMPT_COUNT];
pub const TIMELINE_FORMAT: &str = "%FILTER_STATE(wasm.tokenclock:PLAIN)%\n";

pub fn all(proxy: &ProxySettings, filter: Value) -> Result<Vec<Value>> {
    let unguarded_marks = proxy.setup.has_two_hops() && proxy.on_failure == OnFailure::Open;
    let is_relay = proxy.setup == Setup::Relay;
    let ours = is_relay.then(|| relay::holder(proxy)).into_iter().chain([filter]).collect();
    let mut filters = if proxy.steers() { steering::around(ours) } else { ours };
    filters.extend(removal::saves_headers(proxy).then(removal::saving_filter));
    filters.push(router(if unguarded_marks { strip_backend_marks() } else { json!({}) }));
    let limit = proxy.holding_limit();
    let mut to_backends = manager(proxy, limit, filters, routes::to_backends(proxy)?);
    to_backends["access_log"] = access_logs();
    let tracer = proxy.tracing.as_ref().map(Tracing::on_listener).transpose()?;
    if let Some(tracer) = &tracer {
        to_backends["tracing"] = tracer.clone();
        let tags = json!({ "#": "These need Envoy 1.37 or later.", "custom_tags": tracing::custom_tags() });
        extend(&mut to_backends["tracing"], tags);
    }
    extend(&mut to_backends, held_resets::local_replies(proxy));
    if proxy.has_pool() {
        let mappers = &mut to_backends["local_reply_config"]["mappers"];
        let known = mappers.as_array().into_iter().flatten().cloned();
        *mappers = known.chain([steering::hide_in_connect_errors()]).collect();
    }
    if !proxy.setup.has_two_hops() {
        return Ok(vec![front(proxy, limit, to_backends)]);
    }

    extend(&mut to_backends, inner_hop::listener_end());
    let whole_listener = json!({
        "# invalid": "An invalid request must fail alone here, whatever becomes of the HTTP/2 options.",
        "stream_error_on_invalid_http_message": true,
    });
    extend(&mut to_backends, whole_listener);
    let place = json!({
        "#": "The second hop: each attempt passes the filter here. It has no port.",
        "name": INNER,
        "internal_listener": {},
    });
    let writer = is_relay.then(|| relay::writer(proxy));
    let front_filters = writer.into_iter().chain([router(json!({}))]).collect();
    let mut to_inner = manager(proxy, proxy.buffer_limit, front_filters, routes::to_inner(proxy));
    if let Some(tracer) = tracer {
        to_inner["tracing"] = tracer;
    }
    // Only HTTP/2 reaches the second hop, so its window is what makes room for a held request.
    Ok(vec![
        front(proxy, proxy.buffer_limit, to_inner),
        listener(proxy.buffer_limit, place, to_backends),
    ])
}

fn front(proxy: &ProxySettings, limit: u32, mut manager: Value) -> Value {
    extend(&mut manager, prompt_close());
    extend(&mut manager, http1_clients());
    let mut reserved = RESERVED_HEADERS.to_vec();
    reserved.extend(proxy.steers().then_some(header::REPLICA));
    reserved.extend((proxy.setup == Setup::Relay).then_some(header::RELAY));
    extend(&mut manager, strip_headers(&reserved));
    listener(limit, json!({ "name": FRONT, "address": socket(proxy.listen) }), manager)
}

/// What a model server takes from an HTTP/1 client, and Envoy by default refuses.
pub fn http1_clients() -> Value {
    json!({ "http_protocol_options": {
        "# old": "Otherwise HTTP/1.0, which some proxies and load testers speak, gets a 426.",
        "accept_http_10": true,
        "default_host_for_http_10": "localhost",
        "# offer": "Some clients offer an upgrade, such as to TLS, with ordinary requests. Decline any but \
                    `websocket` and serve the request, which would otherwise get a 403.",
        "ignore_http_11_upgrade": [{ "safe_regex": { "regex": "[^Ww].*" } }],
    } })
}

pub fn prompt_close() -> Value {
    json!({
        "# close": "Otherwise an HTTP/1.1 client learns of a reset only a second later.",
        "delayed_close_timeout": "0s",
    })
}

fn listener(limit: u32, mut listener: Value, manager: Value) -> Value {
    let mut named = json!({ "stat_prefix": listener["name"] });
    extend(&mut named, manager);
    let message = "filters.network.http_connection_manager.v3.HttpConnectionManager";
    let chain = json!({
        "# limit": "The filter holds requests and events below this limit. Its `buffer_limit` must not be above it.",
        "per_connection_buffer_limit_bytes": limit,
        "filter_chains": [{ "filters": [extension("envoy.filters.network.http_connection_manager", message, named)] }],
    });
    extend(&mut listener, chain);
    listener
}

fn router(settings: Value) -> Value {
    extension("envoy.filters.http.router", "filters.http.router.v3.Router", settings)
}

/// A route's `response_headers_to_remove` would take the filter's own marks too.
fn strip_backend_marks() -> Value {
    let mutations = json!({ "response_mutations": [{ "remove": header::RETRY }] });
    json!({
        "#": "No backend may ask for a retry, even while the filter is down.",
        "upstream_http_filters": removal::upstream_filters(mutations),
    })
}

fn manager(proxy: &ProxySettings, window: u32, filters: Vec<Value>, virtual_host: Value) -> Value {
    let mut manager =
        json!({ "http_filters": filters, "route_config": { "virtual_hosts": [virtual_host] } });
    extend(&mut manager, stream_limits(proxy, window));
    let passing = json!({
        "# websocket": "A WebSocket passes to the first backend. The filter does not guard it.",
        "upgrade_configs": [{ "upgrade_type": "websocket" }],
        "# server": "Keep the backend's `server` header.",
        "server_header_transformation": "APPEND_IF_ABSENT",
    });
    extend(&mut manager, passing);
    manager
}

pub fn idle_timeout(proxy: &ProxySettings) -> String {
    format!("{}s", longest_call(proxy).as_secs().saturating_add(60))
}

/// The longest that a call may take, also after a reload.
pub(super) fn longest_call(proxy: &ProxySettings) -> Duration {
    let rules = proxy.parsed_config().map(|config| config.rules).unwrap_or_default();
    rules.iter().map(|rule| rule.deadlines.total).fold(LONG_TOTAL, Duration::max)
}

pub fn stream_limits(proxy: &ProxySettings, window: u32) -> Value {
    json!({
        "# idle": "Longer than any `total`. Envoy's default of 5 minutes would cut a call before its deadline.",
        "stream_idle_timeout": idle_timeout(proxy),
        "# window": "Over HTTP/2 the stream window is the buffer limit. Where the filter runs, it must also fit `max_request_size`.",
        "http2_protocol_options": http2::options(window),
    })
}

pub fn strip_headers(names: &[&str]) -> Value {
    let mutations: Vec<_> = names.iter().map(|name| json!({ "remove": name })).collect();
    json!({
        "# strip": "No client may pick a backend or pose as the front hop, even while the filter is down. \
                    Envoy removes x-envoy-retry-on and its kin by itself.",
        "early_header_mutation_extensions": [extension(
            "envoy.http.early_header_mutation.header_mutation",
            "http.early_header_mutation.header_mutation.v3.HeaderMutation",
            json!({ "mutations": mutations }),
        )],
    })
}

pub fn access_logs() -> Value {
    let line = |format: &str| {
        let source = json!({ "inline_string": format });
        json!({ "log_format": { "omit_empty_values": true, "text_format_source": source } })
    };
    let mut failures = json!({
        "#": "Why Envoy could not reach a backend, on standard error.",
        "filter": { "response_flag_filter": { "flags": ["UF", "UH", "UO", "UC", "UR", "UPE"] } },
    });
    let why = "backend %UPSTREAM_CLUSTER% failed: %RESPONSE_CODE_DETAILS%\n";
    extend(
        &mut failures,
        extension(
            "envoy.access_loggers.stderr",
            "access_loggers.stream.v3.StderrAccessLog",
            line(why),
        ),
    );
    let mut timelines = json!({
        "#": "One line of JSON for each attempt, on standard output; `tokenclock report` reads them. \
              Other requests leave an empty line.",
    });
    let timeline = line(TIMELINE_FORMAT);
    extend(
        &mut timelines,
        extension(
            "envoy.access_loggers.stdout",
            "access_loggers.stream.v3.StdoutAccessLog",
            timeline,
        ),
    );
    json!([timelines, failures])
}
