//! What open streams cost while nothing flows.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};

use super::rig::{self, USUAL_PROMPT};
use crate::diagnose::report::stats::quantile;
use crate::lab::bench::figures::{Row, interleave};
use crate::lab::bench::proxy::Proxy;
use crate::lab::client::{Call, Client};
use crate::lab::harness::{Setup, Spec};
use crate::lab::mock::{Backend, Script, ms};

const STREAMS: usize = 5000;
/// The filter sets its alarm in whole milliseconds.
const TICK_MS: f64 = 1.0;
const LAST_WORD: &str = "the end";

async fn silent_after_tokens() -> Result<Backend> {
    rig::backend(Script::new().role().tokens(3, ms(5)).text(LAST_WORD).hang()).await
}

/// Envoy keeps the memory that it has freed, so each measurement starts a new one.
pub async fn kib_per_stream(spec: impl FnOnce(&Backend) -> Spec) -> Result<f64> {
    let call = rig::call(USUAL_PROMPT);
    let backend = silent_after_tokens().await?;
    let proxy = Proxy::envoy(spec(&backend)).await?;
    let _warm = rig::open(&proxy, &call, 20, LAST_WORD).await?;
    let before = proxy.resident_kib()?;
    let _open = rig::open(&proxy, &call, STREAMS, LAST_WORD).await?;
    Ok((proxy.resident_kib()? - before) / STREAMS as f64)
}

pub async fn memory(rounds: usize) -> Result<Vec<Row>> {
    let results = interleave(rounds, &rig::SETUPS, async |&setup| {
        kib_per_stream(|backend| rig::quiet_spec(setup, backend)).await
    });
    let [bare, one, two, relay] = results.await?;
    Ok(vec![
        Row::new("bare Envoy", "KiB", &bare),
        Row::new("one hop", "KiB", &one).versus("bare", &bare).at_most(1.1),
        Row::new("two hops", "KiB", &two).versus("bare", &bare),
        Row::new("relay", "KiB", &relay).versus("two hops", &two).at_most(1.35),
    ])
}

pub async fn lateness(rounds: usize) -> Result<Vec<Row>> {
    // All streams are open before the first deadline passes.
    const DEADLINE: Duration = ms(3000);
    const ARRIVALS: Duration = ms(2500);
    let backend = rig::backend(Script::silent()).await?;
    let start = |setup| {
        let mut spec = rig::spec(setup, &backend);
        let limit = json!(format!("{}s", DEADLINE.as_secs()));
        spec.backends =
            spec.backends.into_iter().map(crate::deploy::envoy::Backend::with_http2).collect();
        match setup {
            Setup::Bare => spec.tuning.route = json!({ "timeout": limit }),
            _ => spec.config["deadlines"] = json!({ "first_token": limit }),
        }
        Proxy::envoy(spec)
    };
    let proxies: [_; 2] = tokio::try_join!(start(Setup::Bare), start(Setup::Held))?.into();
    // Over HTTP/2, so that the time to connect does not pass for lateness.
    let clients = (0..50).map(|_| Client::loopback_http2()).collect::<Result<Vec<_>>>()?;
    let measure = async |proxy: &Proxy| {
        let began = Instant::now();
        let calls =
            clients.iter().cloned().cycle().zip(0..STREAMS as u32).map(|(client, index)| {
                let url = proxy.url().to_owned();
                tokio::spawn(async move {
                    sleep_until(began + ARRIVALS * index / STREAMS as u32).await;
                    let reply = client.send(url, &Call::chat().leave_after(rig::PATIENCE)).await;
                    ensure!(reply.status == Some(504), "a silent call did not time out: {reply:?}");
                    Ok(reply.total.saturating_sub(DEADLINE).as_secs_f64() * 1e3)
                })
            });
        let late = try_join_all(calls).await?.into_iter().collect::<Result<Vec<_>>>()?;
        quantile(late, 0.99).context("no call was made")
    };
    interleave(1, &proxies, measure).await?;
    let [bare, one] = interleave(rounds, &proxies, measure).await?;
    let allowed: Vec<_> = bare.iter().map(|late| 2.0 * late + TICK_MS).collect();
    Ok(vec![
        Row::new("Envoy's route timeout", "ms", &bare),
        Row::new("one hop", "ms", &one).versus("twice that plus a tick", &allowed).at_most(1.0),
    ])
}

pub async fn tick(rounds: usize) -> Result<Vec<Row>> {
    let backend = silent_after_tokens().await?;
    let start = async |streams| {
        let proxy = Proxy::envoy(rig::quiet_spec(Setup::Held, &backend)).await?;
        let open = rig::open(&proxy, &Call::chat(), streams, LAST_WORD).await?;
        anyhow::Ok((proxy, open))
    };
    let cases = [start(STREAMS / 100).await?, start(STREAMS).await?];
    let [few, many] =
        interleave(rounds, &cases, async |(proxy, _)| percent_of_a_core(proxy).await).await?;
    ensure!(backend.counts().cancelled == 0, "a stream was cut before its deadline");
    Ok(vec![
        Row::new("50 streams", "% of a core", &few),
        Row::new("5,000 streams", "% of a core", &many).versus("50 streams", &few).at_most(1.5),
    ])
}

pub async fn idle(rounds: usize) -> Result<Vec<Row>> {
    let backend = rig::backend(Script::healthy(40, ms(1))).await?;
    let proxies = rig::all(|setup| rig::spec(setup, &backend)).await?;
    for proxy in &proxies {
        rig::complete(&Client::loopback()?, proxy, &Call::chat()).await?;
    }
    let [bare, one, two, relay] = interleave(rounds, &proxies, percent_of_a_core).await?;
    Ok(vec![
        Row::new("bare Envoy", "% of a core", &bare),
        Row::new("one hop", "% of a core", &one).at_most(0.5),
        Row::new("two hops", "% of a core", &two).at_most(0.5),
        Row::new("relay", "% of a core", &relay).at_most(0.5),
    ])
}

async fn percent_of_a_core(proxy: &Proxy) -> Result<f64> {
    let began = Instant::now();
    let wait = async {
        sleep(ms(2000)).await;
        Ok(())
    };
    Ok(100.0 * proxy.cpu_during(wait).await?.0 / began.elapsed().as_secs_f64())
}
