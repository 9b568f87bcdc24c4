//! `tokenclock bench tail`: what users gain while the preferred GPU is in trouble.
//!
//! All contenders run at the same time, each with two GPUs of its own, so that they get the same
//! calls and the same noise from the machine.

mod contenders;
mod plot;
mod score;
mod sdk;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep, sleep_until};

use self::contenders::Contender;
use self::score::Run;
use self::workload::Arrival;
use super::peer;
use super::proxy::Proxy;
use crate::client::Call;
use crate::mock::gpu::Gpu;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Each seed is one run with faults, of about 100 s
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "1,2,3")]
    seeds: Vec<u64>,
    /// Each of these seeds is one run with no fault
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "1", value_name = "SEEDS")]
    calm_seeds: Vec<u64>,
    /// Your own contenders and settings, in the form of testbed/src/bench/tail/contenders.yaml
    #[arg(long, value_name = "FILE")]
    contenders: Option<PathBuf>,
    /// Do not also run the first contender with each load signal off
    #[arg(long)]
    no_ablations: bool,
    /// Plot the first seed's calls
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Keep every call's result, and each Envoy's logs, in this folder
    #[arg(long, value_name = "FOLDER")]
    keep: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    let mut contenders = contenders::load(args.contenders.as_deref())?;
    let ablations = contenders.first().context("there is no contender")?.ablations();
    ensure!(args.plot.is_none() || !args.seeds.is_empty(), "--plot needs a run with faults");
    if !args.no_ablations {
        contenders.extend(ablations);
    }
    for (seeds, troubled) in [(&args.seeds, true), (&args.calm_seeds, false)] {
        let mut races = Vec::new();
        for &seed in seeds {
            let title =
                format!("Seed {seed}, {}", if troubled { "with faults" } else { "no fault" });
            eprintln!(
                "{title}: running {} contenders for {:?}",
                contenders.len(),
                workload::LENGTH
            );
            let lanes = contenders.iter().map(|contender| Lane::start(contender, seed));
            let lanes = try_join_all(lanes).await?;
            let arrivals = workload::arrivals(seed);
            let runs = try_join_all(lanes.iter().map(|lane| lane.run(&arrivals, troubled)));
            let (runs, lag_ms) = tokio::join!(runs, timer_lag_ms());
            let runs = runs?;
            println!("\n{title}, {} calls; timers at most {lag_ms:.0} ms late\n", arrivals.len());
            println!("{}", score::table(&contenders, &runs));
            if let Some(folder) = &args.keep {
                let folder =
                    folder.join(format!("{}-{seed}", if troubled { "faults" } else { "calm" }));
                keep(&folder, &contenders, &lanes, &runs)
                    .with_context(|| format!("cannot write to {}", folder.display()))?;
            }
            races.push(runs);
        }
        if let (Some(path), Some(runs), true) = (&args.plot, races.first(), troubled) {
            plot::write(path, &contenders, runs)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        score::summarise(&contenders, races, troubled);
    }
    Ok(())
}

/// The GPUs run in this process, so whatever holds it up is jitter that the workload did not ask for.
async fn timer_lag_ms() -> f64 {
    let (end, mut worst) = (Instant::now() + workload::LENGTH, Duration::ZERO);
    while Instant::now() < end {
        let due = Instant::now() + Duration::from_millis(20);
        sleep_until(due).await;
        worst = worst.max(due.elapsed());
    }
    worst.as_secs_f64() * 1e3
}

/// One contender in front of its GPUs.
struct Lane {
    proxy: Proxy,
    preferred: Gpu,
    fallback: Gpu,
}

impl Lane {
    async fn start(contender: &Contender, seed: u64) -> Result<Self> {
        let profile = workload::preferred_gpu(seed);
        let loaded = Instant::now() + profile.load_time;
        let preferred = Gpu::start(profile).await?;
        let fallback = Gpu::start(workload::fallback_gpu(seed)).await?;
        let started = contender.start(&preferred.url(), &fallback.url()).await;
        let proxy = started.with_context(|| format!("cannot start {}", contender.name))?;
        sleep_until(loaded + Duration::from_millis(200)).await;
        // LiteLLM takes seconds over its first call, which is no part of the comparison.
        let warm_up = Call::chat().set("max_tokens", 1).leave_after(workload::PATIENCE);
        let reply = peer::client()?.send(proxy.url(), &warm_up).await;
        ensure!(reply.is_complete(), "{} does not serve: {reply:?}", contender.name);
        Ok(Self { proxy, preferred, fallback })
    }

    async fn run(&self, arrivals: &[Arrival], troubled: bool) -> Result<Run> {
        let client = peer::client()?;
        let before = [self.preferred.stats(), self.fallback.stats()];
        let start = Instant::now();
        let calls = arrivals.iter().cloned().map(|arrival| {
            let (client, url) = (client.clone(), self.proxy.url().to_owned());
            tokio::spawn(async move {
                sleep_until(start + arrival.at).await;
                sdk::call(&client, &url, &arrival).await
            })
        });
        let troubles =
            workload::TROUBLES.iter().filter(|_| troubled).map(async |(trouble, when)| {
                sleep_until(start + Duration::from_secs(when.start)).await;
                trouble.befall(&self.preferred, Duration::from_secs(when.end - when.start)).await;
            });
        let all = async { Ok(tokio::join!(try_join_all(calls), join_all(troubles)).0?) };
        let (cpu_s, calls) = self.proxy.cpu_during(all).await?;
        // The GPUs count a cancelled request at the end of their step.
        sleep(Duration::from_millis(500)).await;
        let after = [self.preferred.stats(), self.fallback.stats()];
        Ok(Run {
            calls,
            cpu_s,
            attempts: [0, 1].map(|gpu| after[gpu].requests - before[gpu].requests),
            wasted_ms: after.iter().map(|stats| stats.wasted_ms).sum(),
        })
    }
}

fn keep(
    folder: &std::path::Path,
    contenders: &[Contender],
    lanes: &[Lane],
    runs: &[Run],
) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    for ((contender, lane), run) in contenders.iter().zip(lanes).zip(runs) {
        let name = contender.name.replace(|letter: char| !letter.is_alphanumeric(), "-");
        let file = |extension| folder.join(format!("{name}.{extension}"));
        std::fs::write(file("calls.json"), serde_json::to_string(&run.calls)?)?;
        if let Proxy::Envoy(envoy) = &lane.proxy {
            std::fs::write(file("access.log"), envoy.access_log())?;
            std::fs::write(file("envoy.log"), envoy.log())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_contenders_load_and_yield_five_ablations() {
        assert_eq!(contenders::load(None).unwrap()[0].ablations().len(), 5);
    }

    #[test]
    fn a_seed_fixes_the_calls() {
        let calls = |seed| {
            let arrivals = workload::arrivals(seed);
            arrivals.iter().map(|arrival| (arrival.at, arrival.call.payload())).collect::<Vec<_>>()
        };
        assert!((250..350).contains(&calls(1).len()));
        assert!(calls(1) == calls(1) && calls(1) != calls(2));
    }
}
