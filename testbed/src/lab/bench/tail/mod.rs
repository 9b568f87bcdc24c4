//! `tokenclock bench tail`: what users gain while the preferred GPU is in trouble.
//!
//! Contenders that are compared run at the same time, each with two GPUs of its own, so that they get the same
//! calls and the same noise from the machine.

mod contenders;
mod plot;
#[cfg(test)]
mod rehearsal;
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
use crate::lab::client::Call;
use crate::lab::mock::gpu::Gpu;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Each seed is one run with faults, of about 100 s
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "1,2,3,4,5")]
    seeds: Vec<u64>,
    /// Each of these seeds is one run with no fault
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "1,2", value_name = "SEEDS")]
    calm_seeds: Vec<u64>,
    /// Your own contenders and settings, in the form of testbed/src/lab/bench/tail/contenders.yaml
    #[arg(long, value_name = "FILE")]
    contenders: Option<PathBuf>,
    /// Do not also run the contenders marked `ablate` with load signals off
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
    let mut all = contenders::load(args.contenders.as_deref())?.into_iter();
    let first = all.next().context("there is no contender")?;
    ensure!(args.plot.is_none() || !args.seeds.is_empty(), "--plot needs a run with faults");
    let (mut rivals, mut variants): (Vec<_>, Vec<_>) = all.partition(|contender| contender.peer);
    rivals.insert(0, first);
    if !args.no_ablations {
        let ablations: Vec<_> =
            rivals.iter().chain(&variants).flat_map(Contender::ablations).collect();
        variants.extend(ablations);
    }
    for troubled in [true, false] {
        let races = races(&args, &rivals, troubled).await?;
        if let (Some(path), Some(runs), true) = (&args.plot, races.first(), troubled) {
            plot::write(path, &rivals, runs)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        if let Some(totals) = score::summarise(&rivals, races) {
            score::judge(&rivals, &totals, troubled);
        }
    }
    // LiteLLM falls seconds behind when it shares a small machine with all of these.
    if !variants.is_empty() {
        for troubled in [true, false] {
            score::summarise(&variants, races(&args, &variants, troubled).await?);
        }
    }
    Ok(())
}

/// Runs the contenders side by side, once for each seed.
async fn races(args: &Args, contenders: &[Contender], troubled: bool) -> Result<Vec<Vec<Run>>> {
    let mut races = Vec::new();
    for &seed in if troubled { &args.seeds } else { &args.calm_seeds } {
        let title = format!("Seed {seed}, {}", if troubled { "with faults" } else { "no fault" });
        eprintln!("{title}: running {} contenders for {:?}", contenders.len(), workload::LENGTH);
        let lanes = contenders.iter().map(|contender| Lane::start(contender, seed));
        let lanes = try_join_all(lanes).await?;
        let arrivals = workload::arrivals(seed);
        let runs = try_join_all(lanes.iter().map(|lane| lane.run(&arrivals, troubled)));
        let (runs, lag_ms) = tokio::join!(runs, timer_lag_ms());
        let runs = runs?;
        println!("\n{title}, {} calls; timers at most {lag_ms:.0} ms late\n", arrivals.len());
        println!("{}", score::table(contenders, &runs));
        if let Some(folder) = &args.keep {
            let folder =
                folder.join(format!("{}-{seed}", if troubled { "faults" } else { "calm" }));
            keep(&folder, contenders, &lanes, &runs)
                .with_context(|| format!("cannot write to {}", folder.display()))?;
        }
        races.push(runs);
    }
    Ok(races)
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
    fn the_shipped_contenders_load_and_yield_six_ablations() {
        assert_eq!(
            contenders::load(None).unwrap().iter().flat_map(Contender::ablations).count(),
            6
        );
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
