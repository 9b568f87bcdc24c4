//! One run: a contender in front of five GPUs of its own.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, sleep_until};

use super::contenders::Contender;
use super::score::Run;
use super::sdk;
use super::workload::troubles::{self, Change};
use super::workload::{self, Arrival, FALLBACK};
use crate::lab::bench::peer;
use crate::lab::bench::proxy::Proxy;
use crate::lab::client::Call;
use crate::lab::mock::gpu::Gpu;
use crate::lab::mock::ms;

pub struct Lane {
    pub proxy: Proxy,
    gpus: Vec<Gpu>,
    seed: u64,
}

impl Lane {
    pub async fn start(contender: &Contender, seed: u64) -> Result<Self> {
        let profiles = workload::gpus(seed);
        let load_time = profiles[0].load_time;
        let gpus = try_join_all(profiles.into_iter().map(Gpu::start)).await?;
        // LiteLLM continues an answer only by this mark.
        gpus.iter().for_each(Gpu::accept_prefix_mark);
        gpus[FALLBACK].set_rate_limit(workload::FALLBACK_LIMIT);
        sleep(load_time + ms(200)).await;
        let urls: Vec<_> = gpus.iter().map(Gpu::url).collect();
        let started = contender.start(&urls[..FALLBACK], &urls[FALLBACK]).await;
        let proxy = started.with_context(|| format!("cannot start {}", contender.name))?;
        // LiteLLM takes seconds over its first call, which is no part of the comparison.
        let warm_up = Call::chat().set("max_tokens", 1).leave_after(workload::PATIENCE);
        let reply = peer::client()?.send(proxy.url(), &warm_up).await;
        ensure!(reply.is_complete(), "{} does not serve: {reply:?}", contender.name);
        Ok(Self { proxy, gpus, seed })
    }

    pub async fn run(&self, arrivals: Vec<Arrival>, troubled: bool) -> Result<Run> {
        let client = peer::client()?;
        let stats = || self.gpus.iter().map(Gpu::stats).collect::<Vec<_>>();
        let (before, start) = (stats(), Instant::now());
        let calls = arrivals.into_iter().map(|arrival| {
            let (client, url) = (client.clone(), self.proxy.url().to_owned());
            tokio::spawn(async move {
                sleep_until(start + arrival.at).await;
                sdk::call(&client, &url, &arrival).await
            })
        });
        let troubles = async {
            for (at, gpu, change) in troubles::changes(self.seed).into_iter().filter(|_| troubled) {
                sleep_until(start + at).await;
                match change {
                    Change::Competitors(others) => self.gpus[gpu].set_competitors(others),
                    Change::Fault(faults) => self.gpus[gpu].set_fault(faults),
                    Change::Restart => self.gpus[gpu].restart().await,
                }
            }
        };
        let all = async {
            let (calls, (), lag) = tokio::join!(try_join_all(calls), troubles, timer_lag());
            Ok((calls?, lag))
        };
        let (cpu_s, (calls, lag)) = self.proxy.cpu_during(all).await?;
        let (seconds, lag_s) = (start.elapsed().as_secs_f64(), lag.as_secs_f64());
        // The GPUs count a cancelled request at the end of their step.
        sleep(ms(500)).await;
        Ok(Run { cpu_s, seconds, lag_s, ..Run::new(calls, &before, &stats()) })
    }
}

/// The GPUs run in this process, so whatever holds it up is jitter that the workload did not ask for.
async fn timer_lag() -> Duration {
    let (end, mut worst) = (Instant::now() + workload::LENGTH, Duration::ZERO);
    while Instant::now() < end {
        let due = Instant::now() + ms(20);
        sleep_until(due).await;
        worst = worst.max(due.elapsed());
    }
    worst
}
