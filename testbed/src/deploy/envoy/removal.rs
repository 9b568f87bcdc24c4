//! The request headers that a backend does not get.
//!
//! A route can remove headers only by their whole names, and the router adds some after that. So
//! they are removed on the backend's cluster, as the last step before a request is sent.

use anyhow::{Context, Result, ensure};
use hyper::header::HeaderName;
use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::bootstrap::{FILTER, extension};
use super::document::extend;
use super::routes::set_header;
use super::{Backend, ProxySettings};

/// What a provider has no need to know, and what names the client's own account there.
const INTERNAL: [&str; 8] = [
    "forwarded",
    "x-forwarded-*",
    "x-real-ip",
    "x-envoy-*",
    "x-tokenclock-*",
    "openai-organization",
    "openai-project",
    "x-goog-user-project",
];
/// What Envoy's local replies need of a request, even after it was sent without them.
const SAVED: [&str; 3] = [header::BACKEND, header::START, header::ENVOY_ATTEMPT_COUNT];

/// Names in lower case. One that ends in `*` stands for all that start so.
pub fn names(proxy: &ProxySettings, backend: &Backend) -> Vec<String> {
    match (&backend.remove_headers, &backend.api_key_env) {
        (Some(written), _) => written.iter().map(|name| name.to_lowercase()).collect(),
        (None, Some(_)) => {
            let tenant = proxy.parsed_config().and_then(|config| config.tenant_header);
            tenant.into_iter().chain(INTERNAL.map(String::from)).collect()
        }
        (None, None) => Vec::new(),
    }
}

pub fn check_name(name: &str) -> Result<()> {
    let start = name.strip_suffix('*').unwrap_or(name);
    HeaderName::try_from(start).ok().filter(|_| !start.contains('*')).with_context(|| {
        format!("`remove_headers`: `{name}` is not a header name, or the start of one and a `*`")
    })?;
    let needed = ["host", "content-length", "transfer-encoding"];
    let lower = name.to_lowercase();
    ensure!(
        !needed.iter().any(|needed| covers(&lower, needed)),
        "`remove_headers`: `{name}` would remove a header that HTTP needs"
    );
    Ok(())
}

/// Whether one of the [`names`] stands for this header.
pub fn covers(name: &str, header: &str) -> bool {
    name.strip_suffix('*').map_or(name == header, |start| header.starts_with(start))
}

/// Keys for the `HttpProtocolOptions` of a backend's cluster, if it has headers to remove.
pub fn on_cluster(proxy: &ProxySettings, backend: &Backend) -> Option<Value> {
    let names = names(proxy, backend);
    if names.is_empty() {
        return None;
    }
    let remove = names.iter().map(|name| match name.strip_suffix('*') {
        Some(start) => json!({ "remove_on_match": { "key_matcher": { "prefix": start } } }),
        None => json!({ "remove": name }),
    });
    let own = backend.header_formats().into_iter();
    let own = own.filter(|(header, _)| names.iter().any(|name| covers(name, header)));
    let set_again = own.map(|(name, format)| json!({ "append": set_header(&name, &format) }));
    let mutations = json!({
        "request_mutations": remove.chain(set_again).collect::<Value>(),
        "#": "These filters replace the router's own, and no backend may ask for a retry.",
        "response_mutations": [{ "remove": header::RETRY }],
    });
    Some(json!({
        "# remove": "This backend does not get these headers, whether a client or Envoy has set them.",
        "http_filters": upstream_filters(mutations),
    }))
}

/// The filters between the router and a backend that make these changes.
pub fn upstream_filters(mutations: Value) -> Value {
    let mutation = "filters.http.header_mutation.v3.HeaderMutation";
    let codec = "filters.http.upstream_codec.v3.UpstreamCodec";
    json!([
        extension(
            "envoy.filters.http.header_mutation",
            mutation,
            json!({ "mutations": mutations })
        ),
        extension("envoy.filters.http.upstream_codec", codec, json!({})),
    ])
}

/// Whether Envoy's local replies must read a request's headers from [`saving_filter`]'s copy.
pub fn saves_headers(proxy: &ProxySettings) -> bool {
    let mut names = proxy.backends.iter().flat_map(|backend| names(proxy, backend));
    proxy.setup.holds_headers() && names.any(|name| SAVED.iter().any(|it| covers(&name, it)))
}

/// The HTTP filter that stands before the router where [`saves_headers`].
pub fn saving_filter() -> Value {
    let rule = |name| {
        let copy = json!({ "metadata_namespace": FILTER, "key": name });
        json!({ "header": name, "on_header_present": copy })
    };
    let mut filter = json!({
        "#": "Some backend does not get these headers, but `local_reply_config` needs them afterwards.",
    });
    let message = "filters.http.header_to_metadata.v3.Config";
    let rules = json!({ "request_rules": SAVED.map(rule) });
    extend(&mut filter, extension("envoy.filters.http.header_to_metadata", message, rules));
    filter
}
