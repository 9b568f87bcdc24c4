//! What a call costs in a large pool, against a small one.

use std::cell::Cell;

use anyhow::{Result, bail, ensure};
use futures_util::future::try_join_all;
use serde_json::json;

use super::requests::{columns, instant_backend};
use super::rig::{self, STATUS_PATH, USUAL_PROMPT};
use crate::deploy::envoy;
use crate::lab::bench::figures::{Row, interleave};
use crate::lab::bench::prose;
use crate::lab::bench::proxy::Proxy;
use crate::lab::client::Client;
use crate::lab::harness::Setup;
use crate::lab::mock::Backend;

const FEW: usize = 4;
const MANY: usize = 256;
/// In each round, through each proxy.
const CALLS: usize = 2000;

pub async fn many_against_few(rounds: usize) -> Result<Vec<Row>> {
    let setups =
        [("bare Envoy", Setup::Bare), ("one hop", Setup::Held), ("two hops", Setup::TwoHops)];
    let mut rows = Vec::new();
    for (name, setup) in setups {
        let pools = tokio::try_join!(Pool::start(setup, FEW), Pool::start(setup, MANY))?.into();
        let [results] = interleave(rounds, &[pools], round).await?;
        let [few, many] = columns(&results);
        let large = Row::new(format!("{name}, {MANY} replicas"), "µs", &many).versus("4", &few);
        rows.push(Row::new(format!("{name}, {FEW} replicas"), "µs", &few));
        rows.push(if setup == Setup::Bare { large } else { large.at_most(1.05) });
    }
    Ok(rows)
}

/// Microseconds per call. The proxies take turns call by call, but their clocks run for the whole
/// round, so that what they put off until after a call counts too.
async fn round(pools: &[Pool; 2]) -> Result<[f64; 2]> {
    let [few, many] = pools;
    let before = many.requests();
    let calls = interleave(CALLS, pools, Pool::call);
    let (few_cpu, (many_cpu, _)) = few.proxy.cpu_during(many.proxy.cpu_during(calls)).await?;
    // Hashing leaves one out now and then.
    let used = many.requests().iter().zip(before).filter(|(now, then)| *now > then).count();
    ensure!(used >= MANY * 98 / 100, "a round used only {used} of {MANY} replicas");
    Ok([few_cpu, many_cpu].map(|seconds| seconds * 1e6 / CALLS as f64))
}

/// A proxy whose preferred backend is a steered pool.
struct Pool {
    proxy: Proxy,
    replicas: Vec<Backend>,
    client: Client,
    prompt: String,
    calls: Cell<usize>,
}

impl Pool {
    async fn start(setup: Setup, size: usize) -> Result<Self> {
        let replicas = try_join_all((0..size).map(|_| instant_backend())).await?;
        let mut spec = rig::spec(setup, &replicas[0]);
        spec.backends[0] = envoy::Backend::pool("a", replicas.iter().map(Backend::url));
        spec.config["status_path"] = json!(STATUS_PATH);
        let pool = Self {
            proxy: Proxy::envoy(spec).await?,
            replicas,
            client: Client::loopback()?,
            prompt: prose(&mut fastrand::Rng::with_seed(0), USUAL_PROMPT),
            calls: Cell::new(0),
        };
        for _ in 0..10 {
            interleave(CALLS, &[&pool], async |pool| pool.call().await).await?;
            if setup == Setup::Bare || pool.replicas_found().await? == size {
                return Ok(pool);
            }
        }
        bail!("the filter found only {} of {size} replicas", pool.replicas_found().await?)
    }

    /// No two prompts begin alike, so they spread over the pool.
    async fn call(&self) -> Result<()> {
        let number = self.calls.replace(self.calls.get() + 1);
        let call = rig::call_with(format!("{number} {}", self.prompt));
        rig::complete(&self.client, &self.proxy, &call).await.map(drop)
    }

    async fn replicas_found(&self) -> Result<usize> {
        let status = rig::status(&self.proxy).await?;
        let pool = status.backends.iter().find(|backend| backend.name == "a");
        Ok(pool.map_or(0, |pool| pool.replicas.len()))
    }

    fn requests(&self) -> Vec<usize> {
        self.replicas.iter().map(|replica| replica.counts().requests).collect()
    }
}
