//! `tokenclock bench cost`: what the filter adds to Envoy's CPU time, memory and delay.

mod against;
mod replicas;
mod requests;
mod rig;
mod seam;
mod streams;
mod tokens;
mod waiters;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;

use self::against::Comparison;
use super::figures::{Row, table};

#[derive(clap::Args, Debug)]
pub struct Args {
    /// What to measure; everything by default
    measures: Vec<Measure>,
    /// How often each case is measured, in turn with the others
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Compare with this module, and not with bare Envoy: tokens, first-token, prompt, memory and module
    #[arg(long, value_name = "FILE.wasm")]
    against: Option<PathBuf>,
    /// Also measure tokens and first-token with this module, which is floor.wat assembled
    #[arg(long, value_name = "FILE.wasm", conflicts_with = "against")]
    floor: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Measure {
    /// CPU per token at 200 streams
    Tokens,
    /// CPU per token at 100 streams, beside LiteLLM and vllm-router
    Peers,
    /// CPU per token with two workers and with one
    Workers,
    /// First token at p50 from an instant backend, with a 4 KB prompt
    FirstToken,
    /// From a backend's reset in mid-answer to the client's next token, from an instant backend
    Seam,
    /// CPU per request with a large prompt
    Prompt,
    /// CPU per call in a steered pool of 256 replicas, and in one of 4
    Replicas,
    /// Memory per stream, with 5,000 open
    Memory,
    /// Lateness at p99 of 5,000 deadlines
    Lateness,
    /// CPU while open streams are silent and no deadline is due
    Tick,
    /// CPU for 1,000 and 10,000 queued calls on eight workers, and what a change of health holds up
    Waiters,
    /// CPU with no traffic
    Idle,
    /// CPU and memory at ten times the usual event, prompt and stream length
    Linearity,
    /// Size of the module
    Module,
}

impl Measure {
    const COMPARABLE: &[Self] =
        &[Self::Tokens, Self::FirstToken, Self::Prompt, Self::Memory, Self::Module];

    async fn compare(self, comparison: &Comparison) -> Result<Vec<Row>> {
        match self {
            Self::Tokens => comparison.tokens().await,
            Self::FirstToken => comparison.first_token().await,
            Self::Prompt => comparison.prompt().await,
            Self::Memory => comparison.memory().await,
            Self::Module => comparison.size(),
            _ => bail!("--against has only tokens, first-token, prompt, memory and module"),
        }
    }

    async fn run(self, rounds: usize, floor: Option<&Path>) -> Result<Vec<Row>> {
        match self {
            Self::Tokens => tokens::against_bare(rounds, floor).await,
            Self::Peers => tokens::against_peers(rounds).await,
            Self::Workers => tokens::workers(rounds).await,
            Self::FirstToken => requests::first_token(rounds, floor).await,
            Self::Seam => seam::delay(rounds).await,
            Self::Prompt => requests::prompt(rounds).await,
            Self::Replicas => replicas::many_against_few(rounds).await,
            Self::Memory => streams::memory(rounds).await,
            Self::Lateness => streams::lateness(rounds).await,
            Self::Tick => streams::tick(rounds).await,
            Self::Waiters => waiters::many_against_few(rounds).await,
            Self::Idle => streams::idle(rounds).await,
            Self::Linearity => requests::linearity(rounds).await,
            Self::Module => {
                let kilobytes = crate::deploy::envoy::module::bytes()?.len() as f64 / 1e3;
                Ok(vec![Row::new("tokenclock.wasm", "KB", &[kilobytes]).at_most(900.0)])
            }
        }
    }
}

pub async fn run(args: Args) -> Result<()> {
    let rounds = args.rounds.into();
    let comparison = args.against.map(|other| Comparison::new(&other, rounds)).transpose()?;
    let all = if comparison.is_some() { Measure::COMPARABLE } else { Measure::value_variants() };
    let measures = if args.measures.is_empty() { all } else { &args.measures };
    for measure in measures {
        let value = measure.to_possible_value().context("a measure has no name")?;
        println!("\n{}: {}\n", value.get_name(), value.get_help().cloned().unwrap_or_default());
        let rows = match &comparison {
            Some(comparison) => measure.compare(comparison).await?,
            None => measure.run(rounds, args.floor.as_deref()).await?,
        };
        let mut table = table(["Case", "Median (range)", "Ratio within a round", "Target"]);
        println!("{}", table.add_rows(rows.iter().map(Row::cells)));
    }
    Ok(())
}
