//! `tokenclock mock`.

use std::net::{IpAddr, Ipv4Addr};
use std::process::ExitCode;
use std::time::Duration;

use humantime::{format_duration, parse_duration};
use tokio::signal::unix::{SignalKind, signal};

use super::gpu::{Competitors, Faults, Flavor, Gpu, Profile};
use super::prefill::OnPrefill;

#[derive(clap::Args, Debug)]
#[command(after_help = "While it runs:
  curl -d stall:3 localhost:8000/mock/fault
  curl -d prefill:3 localhost:8000/mock/competitors
  curl -X POST localhost:8000/mock/restart
  curl localhost:8000/mock/stats")]
pub struct Args {
    /// The port to listen on; 0 picks a free one
    #[arg(short, long, default_value_t = 8000)]
    port: u16,
    /// The address to listen on. Whoever can reach it can switch faults
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    host: IpAddr,
    /// The server to imitate
    #[arg(long, default_value = "vllm")]
    profile: Flavor,
    /// The model's name
    #[arg(long, default_value = "mock")]
    model: String,
    /// Seeds answers, competitors and the choice of requests that a fault strikes
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// none, freeze, silent, keep-alive, error-event, status:CODE, stall:TOKENS, reset:TOKENS or
    /// truncate:TOKENS. Add @20% to strike a share of the requests
    #[arg(long, default_value = "none")]
    fault: Faults,
    /// Other users of the GPU: none, prefill:COUNT, decode:COUNT or COUNT:INPUT_TOKENS:OUTPUT_TOKENS
    #[arg(long, default_value = "none")]
    competitors: Competitors,
    /// What it does with a last assistant message. It continues or echoes only under vLLM's two flags
    #[arg(long, value_enum, default_value_t, value_name = "ACTION")]
    on_prefill: OnPrefill,
    #[command(flatten)]
    sizes: Sizes,
}

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Sizes (the profile's by default)")]
struct Sizes {
    /// Requests that run at once
    #[arg(long)]
    slots: Option<usize>,
    /// The gap between tokens for one request alone, such as 20ms
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    token_gap: Option<Duration>,
    /// With N requests running, the gap is N to this power times as long
    #[arg(long, value_name = "POWER")]
    batch_exponent: Option<f64>,
    /// Prefill time per 1,000 input tokens
    #[arg(long = "prefill-per-1k", value_parser = parse_duration, value_name = "TIME")]
    prefill_per_1k: Option<Duration>,
    /// The most input tokens that one step prefills
    #[arg(long, value_name = "TOKENS")]
    prefill_chunk: Option<u32>,
    /// Capacity of the prefix cache; 0 turns it off
    #[arg(long, value_name = "TOKENS")]
    cache: Option<u32>,
    /// The context length
    #[arg(long, value_name = "TOKENS")]
    context: Option<u32>,
    /// How long the model takes to load
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    load_time: Option<Duration>,
    /// Unload the model after this long idle, so that the next request waits for the load
    #[arg(long, value_parser = parse_duration, value_name = "TIME", requires = "load_time")]
    unload_after: Option<Duration>,
    /// Report prefill time in the usage chunk, as vLLM can
    #[arg(long)]
    report_prefill: bool,
}

impl Args {
    fn profile(&self) -> Profile {
        let (base, sizes) = (Profile::of(self.profile), &self.sizes);
        Profile {
            flavor: self.profile,
            model: self.model.clone(),
            slots: sizes.slots.unwrap_or(base.slots),
            token_gap: sizes.token_gap.unwrap_or(base.token_gap),
            batch_exponent: sizes.batch_exponent.unwrap_or(base.batch_exponent),
            prefill_per_1k: sizes.prefill_per_1k.unwrap_or(base.prefill_per_1k),
            prefill_chunk: sizes.prefill_chunk.unwrap_or(base.prefill_chunk),
            cache_tokens: sizes.cache.unwrap_or(base.cache_tokens),
            context_tokens: sizes.context.unwrap_or(base.context_tokens),
            load_time: sizes.load_time.unwrap_or(base.load_time),
            unload_after: sizes.unload_after,
            reports_prefill: sizes.report_prefill || base.reports_prefill,
            seed: self.seed,
        }
    }
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let profile = args.profile();
    let gpu = Gpu::start_on((args.host, args.port).into(), profile.clone()).await?;
    gpu.set_fault(args.fault);
    gpu.set_competitors(args.competitors);
    gpu.set_on_prefill(args.on_prefill);
    println!(
        "Serving the model `{}` at {}/v1 with {} slots and a token every {}. Ctrl-C stops it.",
        profile.model,
        gpu.url(),
        profile.slots,
        format_duration(profile.token_gap),
    );
    if !profile.load_time.is_zero() {
        println!("The model takes {} to load.", format_duration(profile.load_time));
    }
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    let stats = gpu.stats();
    println!(
        "\n{} requests: {} completed in {:.1} s of GPU time, and {} abandoned, which wasted {:.1} s.",
        stats.requests,
        stats.completed,
        stats.useful_ms / 1e3,
        stats.abandoned,
        stats.wasted_ms / 1e3,
    );
    Ok(ExitCode::SUCCESS)
}
