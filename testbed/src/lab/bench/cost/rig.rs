//! What the cost measures share: the backend, the proxies and the calls.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokenclock_core::telemetry::status::Status;

use crate::deploy::envoy;
use crate::lab::bench::prose;
use crate::lab::bench::proxy::Proxy;
use crate::lab::client::{Call, Client, Reply};
use crate::lab::harness::{Setup, Spec};
use crate::lab::mock::{Backend, Script};

pub const STATUS_PATH: &str = "/tokenclock/status";
pub const USUAL_PROMPT: usize = 4000;
/// Bounds every call, so that a broken proxy ends the run.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub async fn backend(script: Script) -> Result<Backend> {
    let backend = Backend::start("a", script).await?;
    backend.count_only();
    Ok(backend)
}

/// Every feature of the set-up is on, with limits that the load never reaches.
pub fn spec(setup: Setup, backend: &Backend) -> Spec {
    let slots = json!({ "max_concurrent": 20_000 });
    let mut config = json!({
        "backends": { "a": slots, "b": slots },
        "routing": { "prefer": ["a"], "fallback": ["b"] },
        "deadlines": {
            "first_token": "10m", "first_token_per_1k_input": "250ms", "stall": "10m",
            "min_tokens_per_second": 3, "total": "20m",
        },
        "retry": { "max_attempts": if setup.has_two_hops() { 3 } else { 1 } },
        "admission": { "tenant_header": "x-tenant", "max_per_tenant": 20_000 },
        "max_output_tokens": 1_000_000,
        "rules": [{ "name": "reasoning", "match": { "model": "r1-*" }, "deadlines": { "stall": "15m" } }],
    });
    if setup == Setup::Relay {
        config["hedge"] = json!({ "after": "auto" });
        for name in ["a", "b"] {
            config["backends"][name]["continuation"] = json!("continue_final_message");
        }
    }
    let backends = ["a", "b"].map(|name| envoy::Backend::new(name, backend.url()));
    let mut spec = Spec::new(setup, backends, config);
    // Envoy's own default. The harness flushes so often that an idle proxy would show it.
    spec.launch.log_flush = Duration::from_secs(10);
    spec
}

/// The same without the rate floor, for streams that stay open in silence.
pub fn quiet_spec(setup: Setup, backend: &Backend) -> Spec {
    let mut spec = spec(setup, backend);
    spec.config["deadlines"]["min_tokens_per_second"] = json!(0);
    spec
}

/// Bare Envoy, one hop, two hops and the relay.
pub const SETUPS: [Setup; 4] = [Setup::Bare, Setup::Held, Setup::TwoHops, Setup::Relay];

/// A proxy for each of the [`SETUPS`].
pub async fn all(spec: impl Fn(Setup) -> Spec) -> Result<[Proxy; 4]> {
    let [bare, one, two, relay] = SETUPS.map(|setup| Proxy::envoy(spec(setup)));
    Ok(tokio::try_join!(bare, one, two, relay)?.into())
}

/// Those, and then each set-up that has a filter with the `floor` module in its place.
pub async fn with_floors(floor: &Path, spec: impl Fn(Setup) -> Spec) -> Result<[Proxy; 7]> {
    ensure!(floor.is_file(), "--floor needs a wasm module, and {} is no file", floor.display());
    let start = |setup| Proxy::envoy(Spec { module: Some(floor.into()), ..spec(setup) });
    let ([bare, one, two, relay], under_one, under_two, under_relay) = tokio::try_join!(
        all(&spec),
        start(Setup::Held),
        start(Setup::TwoHops),
        start(Setup::Relay)
    )?;
    Ok([bare, one, two, relay, under_one, under_two, under_relay])
}

/// The names of the set-ups that have a filter.
pub const GUARDED: [&str; 3] = ["one hop", "two hops", "relay"];

/// A call whose body, escapes included, is just under `bytes` long.
pub fn call(bytes: usize) -> Call {
    call_with(prose(&mut fastrand::Rng::with_seed(0), bytes * 97 / 100))
}

pub fn call_with(prompt: String) -> Call {
    let call = Call::chat().set("max_tokens", 500_000);
    let body = call.clone().prompt(prompt).payload();
    call.raw_body(body).header("x-tenant", "acme").discard_body().leave_after(PATIENCE)
}

pub async fn complete(client: &Client, proxy: &Proxy, call: &Call) -> Result<Reply> {
    let reply = client.send(proxy.url(), call).await;
    ensure!(reply.is_complete(), "a healthy call failed: {reply:?}");
    Ok(reply)
}

/// Of a proxy that has [`STATUS_PATH`] as its `status_path`.
pub async fn status(proxy: &Proxy) -> Result<Status> {
    let client = crate::http::loopback_builder().timeout(PATIENCE).build()?;
    Ok(client.get(format!("{}{STATUS_PATH}", proxy.url())).send().await?.json().await?)
}

/// Streams that stay open until they are dropped, each over a connection of its own.
pub async fn open(
    proxy: &Proxy,
    call: &Call,
    count: usize,
    until: &str,
) -> Result<Vec<reqwest::Response>> {
    let client = crate::http::loopback_builder().read_timeout(PATIENCE).build()?;
    let url = format!("{}/v1/chat/completions", proxy.url());
    let one = async |_| {
        let request =
            client.post(&url).header("content-type", "application/json").header("x-tenant", "acme");
        let mut response = request.body(call.payload()).send().await?.error_for_status()?;
        let mut tail = Vec::new();
        while memchr::memmem::find(&tail, until.as_bytes()).is_none() {
            tail.drain(..tail.len().saturating_sub(until.len()));
            let chunk = response.chunk().await?;
            ensure!(chunk.is_some(), "a healthy stream ended early");
            tail.extend_from_slice(&chunk.unwrap_or_default());
        }
        Ok(response)
    };
    stream::iter(0..count).map(one).buffer_unordered(200).try_collect().await
}
