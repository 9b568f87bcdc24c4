//! `tokenclock bench tail`: what users gain while a pool of GPUs is in trouble.
//!
//! Systems run one after another, so that none takes CPU from another. A few runs of one system share
//! the machine, unless it is LiteLLM.

mod contenders;
mod kept;
mod lane;
mod plot;
#[cfg(test)]
mod rehearsal;
mod score;
mod sdk;
mod targets;
mod workload;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;

use self::contenders::Contender;
use self::lane::Lane;
use self::score::{Entry, Run};
use super::trace::Trace;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Each seed is one run with faults for each contender, of about 150 s
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "1,2,3,4,5")]
    seeds: Vec<u64>,
    /// Each of these seeds is one run of the first contender with no fault
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "1,2,3,4,5", value_name = "SEEDS")]
    calm_seeds: Vec<u64>,
    /// Your own contenders and settings, in the form of testbed/src/lab/bench/tail/contenders.yaml
    #[arg(long, value_name = "FILE")]
    contenders: Option<PathBuf>,
    /// Run only this contender; may be given several times
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// Do not also run the contenders marked `ablate` with each feature off
    #[arg(long)]
    no_ablations: bool,
    /// Take the calls from a trace in Mooncake's format
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// How many runs of one system share the machine. LiteLLM always runs alone
    #[arg(long, default_value_t = 5, value_name = "RUNS", value_parser = clap::value_parser!(u8).range(1..))]
    together: u8,
    /// Plot the first seed's calls
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Keep every call's result, and each Envoy's logs, in this folder
    #[arg(long, value_name = "FOLDER")]
    keep: Option<PathBuf>,
    /// Do not repeat the runs that are in that folder already
    #[arg(long, requires = "keep")]
    resume: bool,
}

/// A run that is to be made.
struct Job<'a> {
    contender: &'a Contender,
    seed: u64,
    troubled: bool,
}

pub async fn run(args: Args) -> Result<()> {
    ensure!(args.plot.is_none() || !args.seeds.is_empty(), "--plot needs a run with faults");
    let contenders = chosen(&args)?;
    let trace = args.trace.as_deref().map(Trace::read).transpose()?;
    let ours = &contenders[..usize::from(contenders[0].is_ours())];
    let calm = measure(&args, trace.as_ref(), ours, false).await?;
    let troubled = measure(&args, trace.as_ref(), &contenders, true).await?;
    for (title, entries) in [("With no fault", &calm), ("With faults", &troubled)] {
        if let Some(calls) = entries.first().map(|entry| entry.total().calls.len()) {
            let (answers, costs) = (score::answers(entries), score::costs(entries));
            println!("\n{title}: {calls} calls each. In brackets, the range of the seeds.");
            println!("\n{answers}\n\n{costs}");
        }
    }
    let Some(first) = troubled.first() else { return Ok(()) };
    println!("\n{}", score::phases(&troubled));
    if first.contender.is_ours() {
        println!("\n{}", targets::judge(first, calm.first(), &troubled));
    }
    if let Some(path) = &args.plot {
        plot::write(path, &troubled).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// At least one.
fn chosen(args: &Args) -> Result<Vec<Contender>> {
    let mut all = contenders::load(args.contenders.as_deref())?;
    if !args.no_ablations {
        all.extend(all.iter().flat_map(Contender::ablations).collect::<Vec<_>>());
    }
    let names: Vec<_> = all.iter().map(|contender| contender.name.clone()).collect();
    for name in &args.only {
        ensure!(names.contains(name), "no contender is named {name:?}; there are {names:?}");
    }
    all.retain(|contender| args.only.is_empty() || args.only.contains(&contender.name));
    Ok(all)
}

/// Each contender on each seed. With no seed there is no entry.
async fn measure(
    args: &Args,
    trace: Option<&Trace>,
    contenders: &[Contender],
    troubled: bool,
) -> Result<Vec<Entry>> {
    let seeds = if troubled { &args.seeds } else { &args.calm_seeds };
    let arrivals = |seed| workload::arrivals(seed, troubled, trace);
    let counts = seeds.iter().map(|&seed| Ok(arrivals(seed)?.len())).collect::<Result<Vec<_>>>()?;
    let folder = args.keep.as_ref().filter(|_| args.resume);
    let mut jobs: Vec<(Job, Option<Run>)> = Vec::new();
    for contender in contenders {
        for (&seed, &calls) in seeds.iter().zip(&counts) {
            let job = Job { contender, seed, troubled };
            let run = folder.map_or(Ok(None), |folder| kept::read(folder, &job, calls))?;
            jobs.push((job, run));
        }
    }
    let mut open: Vec<_> = jobs.iter_mut().filter(|(_, run)| run.is_none()).collect();
    let systems = open.chunk_by_mut(|one, next| one.0.contender.can_run_beside(next.0.contender));
    for batch in systems.flat_map(|system| system.chunks_mut(args.together.into())) {
        for (job, _) in batch.iter() {
            let kind = if troubled { "with faults" } else { "with no fault" };
            eprintln!("Running {} on seed {}, {kind}", job.contender.name, job.seed);
        }
        let lanes = try_join_all(batch.iter().map(|(job, _)| Lane::start(job.contender, job.seed)));
        let lanes = lanes.await?;
        let calls = batch.iter().map(|(job, _)| arrivals(job.seed)).collect::<Result<Vec<_>>>()?;
        let runs = lanes.iter().zip(calls).map(|(lane, calls)| lane.run(calls, troubled));
        let runs = try_join_all(runs).await?;
        for (((job, result), run), lane) in batch.iter_mut().zip(runs).zip(&lanes) {
            if let Some(folder) = &args.keep {
                kept::write(folder, job, &run, &lane.proxy)?;
            }
            *result = Some(run);
        }
    }
    let entries = jobs.chunks(seeds.len().max(1)).map(|jobs| Entry {
        contender: jobs[0].0.contender.clone(),
        runs: jobs.iter().filter_map(|(_, run)| run.clone()).collect(),
    });
    Ok(entries.collect())
}
