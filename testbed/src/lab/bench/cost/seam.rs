//! How long a client waits where a broken answer is continued.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::time::Instant;

use super::requests::columns;
use super::rig::{self, USUAL_PROMPT};
use crate::diagnose::report::stats::quantile;
use crate::lab::bench::figures::{Row, interleave};
use crate::lab::bench::proxy::Proxy;
use crate::lab::client::{Call, Client};
use crate::lab::harness::Setup;
use crate::lab::mock::{Backend, Script, ms};

const CALLS: usize = 200;
const TOKENS_BEFORE_RESET: usize = 20;
const LONG_PROMPT: usize = 100_000;
const LIMIT_MS: f64 = 5.0;

/// The second backend answers at once, so the time is the filter's, Envoy's and loopback's.
pub async fn delay(rounds: usize) -> Result<Vec<Row>> {
    // The pause lets the tokens reach the client, so that the reset falls in mid-answer.
    let words = (0..TOKENS_BEFORE_RESET).map(|index| format!(" word{index}"));
    let breaks = words.fold(Script::new().role(), Script::text).wait(ms(10)).reset();
    let first = Backend::start("a", breaks).await?;
    let second = rig::backend(Script::new().role().text(" and the rest").finish()).await?;
    let mut spec = rig::spec(Setup::Relay, &second);
    spec.backends[0].url = first.url();
    // Every call must begin on the backend that breaks, and be allowed its continuation.
    spec.config["routing"]["signals"] = json!([]);
    spec.config["retry"]["budget_ratio"] = json!(1);
    spec.config["hedge"]["after"] = json!("1m");
    let (proxy, client) = (Proxy::envoy(spec).await?, Client::loopback()?);

    let one = async |call: &Call| {
        let reply = rig::complete(&client, &proxy, call).await?;
        let ended = Instant::now().into_std();
        ensure!(reply.tokens > TOKENS_BEFORE_RESET as u64, "no answer was continued: {reply:?}");
        let next_token = reply.arrivals.last().context("the answer had no token")?.at;
        let request = first.requests().pop().context("the first backend had no request")?;
        let (_, reset) = request.ended.context("the first backend has not reset")?;
        // Counted back from the reply's end, which can only make it longer.
        anyhow::Ok((ended - (reply.total - next_token) - reset).as_secs_f64() * 1e3)
    };
    let calls = [rig::call(USUAL_PROMPT), rig::call(LONG_PROMPT)];
    one(&calls[0]).await?;
    let results = interleave(rounds, &calls, async |call| {
        let [delays] = interleave(CALLS, &[call], async |call| one(call).await).await?;
        Ok([0.5, 0.99].map(|share| quantile(delays.iter().copied(), share).unwrap_or(f64::NAN)))
    });
    let [[usual, usual_p99], [long, long_p99]] = results.await?.map(|rounds| columns(&rounds));
    Ok(vec![
        Row::new("relay, 4 KB prompt: p50", "ms", &usual).at_most(LIMIT_MS),
        Row::new("relay, 4 KB prompt: p99", "ms", &usual_p99),
        Row::new("relay, 100 KB prompt: p50", "ms", &long).at_most(LIMIT_MS),
        Row::new("relay, 100 KB prompt: p99", "ms", &long_p99),
    ])
}
