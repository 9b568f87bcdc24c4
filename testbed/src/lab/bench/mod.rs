//! `tokenclock bench`. A missed target is reported, and is not an error.

mod cost;
mod figures;
mod peer;
mod proxy;
#[cfg(test)]
mod rehearsal;
mod tail;
mod trace;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(clap::Subcommand, Debug)]
enum Benchmark {
    /// CPU, memory and delay, against bare Envoy, LiteLLM and vllm-router
    Cost(cost::Args),
    /// Tail latency and failures under faults, against Envoy, LiteLLM and smg
    Tail(tail::Args),
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if cfg!(debug_assertions) {
        eprintln!("warning: this build is not optimised, and may not keep up; use `make build`");
    }
    let load = std::fs::read_to_string("/proc/loadavg").context("the benchmarks need Linux")?;
    let (load, cores) =
        (load.split(' ').next().unwrap_or("?"), std::thread::available_parallelism()?);
    println!(
        "{cores} cores, load average {load}. Other work on this machine distorts the figures."
    );
    match args.benchmark {
        Benchmark::Cost(args) => cost::run(args).await?,
        Benchmark::Tail(args) => tail::run(args).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The time until the next of some calls that arrive at random.
fn pause(rng: &mut fastrand::Rng, calls_per_second: f64) -> Duration {
    Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / calls_per_second)
}

/// About `bytes` of text. Like real prompts, it has characters that JSON escapes and some that are
/// not ASCII.
fn prose(rng: &mut fastrand::Rng, bytes: usize) -> String {
    const SENTENCE: &str = "the request waits in a queue, until one of its replicas has room for \
        another stream and then every token is timed as it arrives. \"Why?\" asked someone at café \
        tables while reading through logs from yesterday.\n";
    let words: Vec<_> = SENTENCE.split(' ').collect();
    let mut text = String::with_capacity(bytes + 16);
    while text.len() < bytes {
        text += words[rng.usize(..words.len())];
        text.push(' ');
    }
    text
}
