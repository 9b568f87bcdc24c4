//! The `tokenclock` command.

use std::process::ExitCode;

use clap::Parser;
use tokenclock::{bench, check, demo, generate, mock, probe, report, status, up};

/// Per-phase deadlines, budgeted failover and load-aware routing for LLM streams in Envoy.
#[derive(Debug, Parser)]
#[command(name = "tokenclock", version)]
#[allow(clippy::large_enum_variant, reason = "there is one value, made once")]
enum Command {
    /// Show, on real Envoy, what clients get with and without the filter when a backend fails
    Demo(demo::Args),
    /// Run Envoy with the filter in front of your servers
    Up(up::Args),
    /// Measure a server's first token and token gaps
    Probe(probe::Args),
    /// Diagnose timelines from access logs and probe runs
    Report(report::Args),
    /// Check a filter configuration, or an Envoy configuration for known traps
    Check(check::Args),
    /// Write configuration for Envoy, Istio or Envoy Gateway
    Generate(generate::Args),
    /// Show each backend's health and slots in a running proxy
    Status(status::Args),
    /// Serve a simulated GPU behind the OpenAI API
    Mock(mock::Args),
    /// Measure what the filter costs and what it gains
    Bench(bench::Args),
}

#[tokio::main]
async fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Demo(args) => demo::run(args).await,
        Command::Up(args) => up::run(args).await,
        Command::Probe(args) => probe::run(args).await,
        Command::Report(args) => report::run(args).await,
        Command::Check(args) => check::run(args).await,
        Command::Generate(args) => generate::run(args).await,
        Command::Status(args) => status::run(args).await,
        Command::Mock(args) => mock::run(args).await,
        Command::Bench(args) => bench::run(args).await,
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
