//! `tokenclock probe`: measures a server's first token and token gaps from a client's seat.

mod compare;
mod continuation;
mod explain;
mod prompts;
mod results;
mod run;
mod send;
mod show;
mod target;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::header::{HeaderName, HeaderValue};
use serde_json::{Map, Value};
use tokio::signal::unix::{SignalKind, signal};
use url::Url;

use self::prompts::Prompts;
use self::run::Run;
use self::send::Sender;
use self::target::{Key, Target};
use crate::diagnose::report::render::terminal;

/// What a shell reports for a command that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// An OpenAI-compatible base, such as http://localhost:8000/v1
    #[arg(value_parser = target::base_url)]
    url: Url,
    /// Another way to the same server, such as through a proxy, to compare side by side
    #[arg(value_parser = target::base_url)]
    second_url: Option<Url>,
    /// The model; it may be left out if the server lists only one
    #[arg(short, long)]
    model: Option<String>,
    /// Requests to each URL, in each round
    #[arg(short = 'n', long, value_name = "N", default_value_t = 40, value_parser = count)]
    requests: u32,
    /// Output tokens for each request
    #[arg(long, value_name = "N", default_value_t = 120, value_parser = count)]
    max_tokens: u32,
    /// Requests in flight at once
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = count)]
    concurrency: u32,
    /// Start this many requests a second, however many are in flight
    #[arg(long, value_name = "PER_SECOND", conflicts_with = "concurrency", value_parser = rate)]
    rate: Option<f64>,
    /// Prompts to use in turn: one to a line, or JSON with "prompt" or "messages"
    #[arg(long, value_name = "FILE", conflicts_with = "sweep")]
    prompts: Option<PathBuf>,
    /// Fit the first token's slope over these input sizes, in tokens [without a value:
    /// 128,512,1024,1792]
    #[arg(long, value_name = "SIZES", num_args = 0..=1, value_delimiter = ',', value_parser = size)]
    #[arg(default_missing_value = "128,512,1024,1792")]
    sweep: Vec<u64>,
    /// First time one request alone, waiting for the server to start or load; then measure it warm
    #[arg(long)]
    cold: bool,
    /// Repeat on this interval, such as 1m, and print each round's CV, until Ctrl-C
    #[arg(long, value_name = "INTERVAL", value_parser = duration)]
    every: Option<Duration>,
    /// Stop after this many rounds
    #[arg(long, value_name = "N", requires = "every", value_parser = count)]
    rounds: Option<u32>,
    /// Instead of timing the server, find out how it takes up an answer that has broken
    #[arg(long, conflicts_with_all = ["second_url", "requests", "concurrency", "rate", "sweep", "cold", "every", "out"])]
    continuation: bool,
    /// Write a timeline for each request, for `tokenclock report`
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The environment variable that holds the API key [default: OPENAI_API_KEY]
    #[arg(long, value_name = "NAME")]
    api_key_env: Option<String>,
    /// Add a request header; may be repeated
    #[arg(short = 'H', long, value_name = "NAME: VALUE", value_parser = target::header)]
    header: Vec<(HeaderName, HeaderValue)>,
    /// Fields to set in each request, such as '{"ignore_eos": true}'; null removes one
    #[arg(long, value_name = "JSON", value_parser = fields)]
    extra_body: Option<Map<String, Value>>,
    /// Give up on a request after this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    timeout: Duration,
}

fn count(text: &str) -> Result<u32> {
    text.parse().ok().filter(|count| *count > 0).context("expected a whole number above zero")
}

fn fields(text: &str) -> Result<Map<String, Value>> {
    Ok(serde_json::from_str(text)?)
}

fn rate(text: &str) -> Result<f64> {
    let rate = text.trim_end_matches("/s").parse().ok().filter(|rate| (1e-3..=1e5).contains(rate));
    rate.context("expected a number from 0.001 to 100000")
}

fn size(text: &str) -> Result<u64> {
    let text = text.trim();
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let size = digits.parse::<u64>().ok().map(|number| number.saturating_mul(unit));
    size.filter(|size| (1..=1 << 21).contains(size))
        .context("expected numbers of tokens up to 2048k, such as 256,1k,4k")
}

fn duration(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(!duration.is_zero(), "it must be above zero");
    Ok(duration)
}

impl Args {
    fn prompts(&self) -> Result<Prompts> {
        if let Some(path) = &self.prompts {
            let out = self.out.as_ref().and_then(|out| out.canonicalize().ok());
            ensure!(
                out.is_none() || out != path.canonicalize().ok(),
                "--out would overwrite the prompts"
            );
            return Prompts::read(path)
                .with_context(|| format!("cannot use the prompts in {}", path.display()));
        }
        let (Some(small), Some(large)) = (self.sweep.iter().min(), self.sweep.iter().max()) else {
            return Ok(Prompts::one(prompts::USUAL));
        };
        ensure!(
            *large >= 2 * small + 100,
            "--sweep needs sizes that are far apart, such as 256,1k,4k"
        );
        ensure!(
            self.requests as usize >= self.sweep.len().max(4),
            "--sweep needs -n of at least 4, and one for each size"
        );
        Ok(Prompts::Sweep(self.sweep.clone()))
    }

    fn targets(&self) -> Result<Vec<Target>> {
        let key = Key::from_env(self.api_key_env.as_deref())?;
        let target = |url: &Url| Target::new(url.clone(), key.clone(), &self.header);
        let mut targets = [&self.url]
            .into_iter()
            .chain(&self.second_url)
            .map(target)
            .collect::<Result<Vec<_>>>()?;
        if let [first, second] = &mut targets[..]
            && first.name == second.name
        {
            first.name += " (first)";
            second.name += " (second)";
        }
        Ok(targets)
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (prompts, targets) = (args.prompts()?, args.targets()?);
    let model = match &args.model {
        Some(model) => model.clone(),
        None => targets[0].only_model().await?,
    };
    let mut body = Map::from_iter([
        ("model".into(), model.as_str().into()),
        ("max_tokens".into(), args.max_tokens.into()),
    ]);
    body.extend(args.extra_body.clone().unwrap_or_default());
    let sender = Arc::new(Sender::new(targets, prompts, args.timeout, body));
    if args.continuation {
        return continuation::run(&sender.targets[0], sender.body(0), args.timeout, args.json)
            .await;
    }

    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut run = Run::new(&args, Arc::clone(&sender))?;
    let ending = tokio::select! {
        result = run.all() => Some(result),
        _ = interrupt.recv() => None,
        _ = terminate.recv() => None,
    };
    if args.every.is_some() {
        run.end_round()?;
    }
    let interrupted = ending.is_none();
    let answered = run.results.iter().all(|results| results.answers);
    let summaries: Vec<_> =
        run.results.iter().zip(&sender.targets).map(|(results, to)| results.summary(to)).collect();
    drop(run);

    if answered || interrupted {
        terminal::print(&match args.json {
            true => format!("{:#}\n", show::json(&summaries, &model, interrupted)),
            false => terminal::render(&show::blocks(&summaries, !args.sweep.is_empty())),
        })?;
    }
    ending.transpose()?;
    if interrupted {
        eprintln!(
            "Stopped. The requests that had ended are kept, and those in flight are left out."
        );
        // A series with no end is meant to be stopped.
        return Ok(
            if args.every.is_some() && args.rounds.is_none() { 0 } else { INTERRUPTED }.into()
        );
    }
    if let Some(failed) = summaries
        .iter()
        .find(|s| s.figures.completed == 0 || s.figures.first_token_p50_ms.is_none())
    {
        match failed.failures.iter().max_by_key(|failure| failure.1) {
            Some((why, _)) => bail!("no request completed: {why}"),
            None => bail!(
                "{} sent no token. A reasoning model may need a higher --max-tokens.",
                failed.name
            ),
        }
    }
    Ok(ExitCode::SUCCESS)
}
