//! Envoy's OpenTelemetry tracer, and the tags that put an attempt's figures on its span.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenclock_core::names::Outcome;
use tokenclock_core::telemetry::span::{BY_PEER, PREFIX};

use super::Backend;

/// The name of the cluster that leads to the collector.
pub const COLLECTOR: &str = "tokenclock_collector";
const TRACES_PATH: &str = "/v1/traces";

/// OpenTelemetry's names for the filter's values.
const STANDARD: [(&str, &str); 9] = [
    ("gen_ai.operation.name", "operation"),
    ("gen_ai.request.model", "model"),
    ("gen_ai.request.stream", "streaming"),
    ("gen_ai.request.max_tokens", "output_cap"),
    ("gen_ai.response.time_to_first_chunk", "first_token_s"),
    ("gen_ai.usage.input_tokens", "input_tokens"),
    ("gen_ai.usage.output_tokens", "output_tokens"),
    ("gen_ai.usage.cache_read.input_tokens", "cached_tokens"),
    ("gen_ai.usage.reasoning.output_tokens", "reasoning_tokens"),
];

/// The values that keep their own names.
const OWN: [&str; 19] = [
    "tokenclock.attempt",
    "tokenclock.kind",
    "tokenclock.mode",
    "tokenclock.rule",
    "tokenclock.backend",
    "tokenclock.choice",
    "tokenclock.signal",
    "tokenclock.replica",
    "tokenclock.cause",
    "tokenclock.retry",
    "tokenclock.not_continued",
    "tokenclock.backoff_ms",
    "tokenclock.model_load_ms",
    "tokenclock.queue_ms",
    "tokenclock.first_token_ms",
    "tokenclock.stream_ms",
    "tokenclock.gap_cv",
    "tokenclock.input_tokens_estimated",
    "tokenclock.output_tokens_estimated",
];

/// `proxy.tracing` in the file of backends.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Tracing {
    /// A collector that takes OTLP over HTTP, with or without `/v1/traces`.
    pub url: String,
    pub service_name: String,
    /// The share of calls that is traced, among those whose client has not decided.
    pub sample_percent: f64,
}

impl Default for Tracing {
    fn default() -> Self {
        Self { url: String::new(), service_name: "tokenclock".into(), sample_percent: 100.0 }
    }
}

impl Tracing {
    /// The collector, in the form from which clusters are made.
    pub fn collector(&self) -> Backend {
        let url = self.url.trim_end_matches('/');
        Backend::new(COLLECTOR, url.strip_suffix(TRACES_PATH).unwrap_or(url))
    }

    pub fn check(&self) -> Result<()> {
        let address = self.collector().address();
        address.map_err(|error| anyhow::anyhow!("proxy.tracing: {}", error.root_cause()))?;
        let is_share = (0.0..=100.0).contains(&self.sample_percent);
        is_share.then_some(()).context("proxy.tracing.sample_percent: expected 0 to 100")
    }

    /// A connection manager's `tracing`, without the [tags](custom_tags).
    pub fn on_listener(&self) -> Result<Value> {
        let address = self.collector().address()?;
        let scheme = if address.tls { "https" } else { "http" };
        let uri = format!("{scheme}://{}{}{TRACES_PATH}", address.authority, address.path_prefix);
        let tracer = json!({
            "@type": "type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig",
            "service_name": self.service_name,
            "http_service": { "http_uri": { "uri": uri, "cluster": COLLECTOR, "timeout": "5s" } },
        });
        Ok(json!({
            "random_sampling": { "value": self.sample_percent },
            "provider": { "name": "envoy.tracers.opentelemetry", "typed_config": tracer },
        }))
    }
}

/// Each attribute of an attempt's span, with its value as a format string of Envoy's.
pub fn tags() -> Vec<(&'static str, String)> {
    let state = |key: &str| format!("%FILTER_STATE(wasm.{key}:PLAIN)%");
    let mut tags: Vec<_> =
        STANDARD.iter().map(|(tag, name)| (*tag, state(&format!("{PREFIX}{name}")))).collect();
    tags.extend(OWN.map(|tag| (tag, state(tag))));
    tags.push(("tokenclock.outcome", ending("outcome", Outcome::ClientGone.as_str())));
    tags.extend(["tokenclock.reason", "error.type"].map(|tag| (tag, ending("reason", ""))));
    tags
}

/// The [`tags`] as a connection manager's `custom_tags`. They need Envoy 1.37 or later.
pub fn custom_tags() -> Value {
    tags().into_iter().map(|(tag, value)| json!({ "tag": tag, "value": value })).collect()
}

/// A value that says how an attempt ended. When a backend resets a stream or a client leaves, the
/// filter hears of it only after the span has gone, so Envoy must tell the two apart itself.
fn ending(name: &str, if_client_left: &str) -> String {
    let (key, attempt) = (format!("'wasm.{PREFIX}{name}'"), format!("'wasm.{PREFIX}attempt'"));
    let by_client = BY_PEER.map(|part| format!("response.code_details.contains('{part}')"));
    format!(
        "%CEL({key} in filter_state ? filter_state[{key}] : \
         !({attempt} in filter_state) ? '' : {} ? '{if_client_left}' : '{}')%",
        by_client.join(" || "),
        Outcome::UpstreamError,
    )
}
