//! CPU per token, with 200-byte events every 20 ms.

use std::path::Path;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::time::sleep;

use super::rig;
use crate::lab::bench::figures::{Row, interleave};
use crate::lab::bench::peer::{self, Peer};
use crate::lab::bench::proxy::Proxy;
use crate::lab::harness::Setup;
use crate::lab::mock::{Backend, Script, ms};

pub const STREAMS: u64 = 200;
const TOKENS: usize = 200;

pub async fn backend() -> Result<Backend> {
    let backend = rig::backend(Script::new()).await?;
    let answer = Script::healthy(TOKENS, ms(20));
    // vllm-router checks its backends' health.
    backend.play_with(move |request| {
        if request.method == "GET" { Script::new().json(&json!({})) } else { answer.clone() }
    });
    Ok(backend)
}

/// Microseconds per token over whole calls, so that what a call costs once is included.
pub async fn measure(proxy: &Proxy, streams: u64) -> Result<f64> {
    let (client, call) = (peer::client()?, rig::call(rig::USUAL_PROMPT));
    let calls = (0..streams).map(async |index| {
        // Streams that began together would send their tokens together.
        sleep(ms(index)).await;
        let tokens = rig::complete(&client, proxy, &call).await?.tokens;
        ensure!(tokens == TOKENS as u64, "an answer had {tokens} of its {TOKENS} tokens");
        Ok(())
    });
    let (seconds, _) = proxy.cpu_during(try_join_all(calls)).await?;
    Ok(seconds * 1e6 / (streams as f64 * TOKENS as f64))
}

pub async fn warm_up(proxies: &[Proxy]) -> Result<()> {
    try_join_all(proxies.iter().map(|proxy| measure(proxy, 20))).await.map(drop)
}

/// The same for each proxy and round.
async fn per_token<const N: usize>(
    rounds: usize,
    proxies: &[Proxy; N],
    streams: u64,
) -> Result<[Vec<f64>; N]> {
    warm_up(proxies).await?;
    interleave(rounds, proxies, async |proxy| measure(proxy, streams).await).await
}

pub async fn against_bare(rounds: usize, floor: Option<&Path>) -> Result<Vec<Row>> {
    let backend = backend().await?;
    let spec = |setup| rig::spec(setup, &backend);
    let all: Vec<_> = match floor {
        Some(floor) => {
            per_token(rounds, &rig::with_floors(floor, spec).await?, STREAMS).await?.into()
        }
        None => per_token(rounds, &rig::all(spec).await?, STREAMS).await?.into(),
    };
    let (bare, own, floors) = (&all[0], &all[1..4], &all[4..]);
    let mut rows = vec![
        Row::new("bare Envoy", "µs", bare),
        Row::new("one hop", "µs", &own[0]).versus("bare", bare),
        Row::new("two hops", "µs", &own[1]).versus("bare", bare).at_most(1.6),
        Row::new("relay", "µs", &own[2]).versus("bare", bare).at_most(1.5),
    ];
    for ((name, own), floor) in rig::GUARDED.into_iter().zip(own).zip(floors) {
        rows.push(Row::new(format!("{name}: the floor"), "µs", floor).versus("bare", bare));
        rows.push(Row::new(name, "µs", own).versus("its floor", floor).at_most(1.05));
    }
    Ok(rows)
}

pub async fn against_peers(rounds: usize) -> Result<Vec<Row>> {
    let backend = backend().await?;
    let (url, defaults) = (backend.url(), json!({}));
    let proxies = [
        Proxy::from(Peer::litellm(&[("mock", &url, &defaults)], &defaults).await?),
        Proxy::from(Peer::vllm_router(&url).await?),
        Proxy::envoy(rig::spec(Setup::TwoHops, &backend)).await?,
    ];
    let [litellm, router, two] = per_token(rounds, &proxies, 100).await?;
    Ok(vec![
        Row::new("LiteLLM", "µs", &litellm),
        Row::new("vllm-router", "µs", &router),
        Row::new("two hops", "µs", &two).versus("LiteLLM", &litellm).at_most(1.0 / 15.0),
        Row::new("two hops", "µs", &two).versus("vllm-router", &router),
    ])
}

pub async fn workers(rounds: usize) -> Result<Vec<Row>> {
    let backend = backend().await?;
    let start = |setup, workers| Proxy::envoy(rig::spec(setup, &backend).with_workers(workers));
    let (bare, held) = (Setup::Bare, Setup::Held);
    let proxies = tokio::try_join!(start(bare, 1), start(bare, 2), start(held, 1), start(held, 2))?;
    let [bare_1, bare_2, one_1, one_2] = per_token(rounds, &proxies.into(), STREAMS).await?;
    Ok(vec![
        Row::new("bare Envoy, two workers", "µs", &bare_2).versus("one worker", &bare_1),
        Row::new("one hop, two workers", "µs", &one_2).versus("one worker", &one_1).at_most(1.1),
    ])
}
