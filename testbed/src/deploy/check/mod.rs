//! `tokenclock check`: a filter configuration as the filter reads it, or an Envoy around it.

pub mod envoy;
mod input;
mod schema;
mod settings;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::deploy::envoy::Setup;
use crate::diagnose::report::render::terminal::print;
use crate::document;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// JSON or YAML; `-` for standard input. Without --envoy: the filter's configuration, the input
    /// of `generate`, or a manifest with the configuration in it
    #[arg(value_name = "FILE", required_unless_present = "schema")]
    files: Vec<PathBuf>,
    /// Look for known traps in an Envoy bootstrap or config dump. Give a front hop's as a second file
    #[arg(long)]
    envoy: bool,
    /// With --envoy, a part of the filter's name or of its module's
    #[arg(long, value_name = "NAME", default_value = "tokenclock", requires = "envoy")]
    filter: String,
    /// With --envoy, fail on warnings too
    #[arg(long, requires = "envoy")]
    strict: bool,
    /// The set-up to check for. A file of backends is shown as `generate` writes it for that
    /// [default: relay if the file has a hedge or a continuation, else two-hops]
    #[arg(long, value_enum, conflicts_with = "envoy")]
    setup: Option<Setup>,
    /// Print the effective settings as JSON
    #[arg(long, conflicts_with = "envoy")]
    json: bool,
    /// Print the JSON Schema of the filter's configuration and of the input of `generate`
    #[arg(long, exclusive = true)]
    schema: bool,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    if args.schema {
        print(&format!("{:#}\n", schema::schema()))?;
        return Ok(ExitCode::SUCCESS);
    }
    let passed = if args.envoy {
        let report = envoy::check(&envoy::Proxies::read(&args.files)?, &args.filter)?;
        print(&report.to_string())?;
        report.passes(args.strict)
    } else {
        show_settings(&args)?
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Goes on after a bad file, so that one run names them all.
fn show_settings(args: &Args) -> Result<bool> {
    let mut passed = true;
    for (index, file) in args.files.iter().enumerate() {
        let name = document::name(file);
        let input = input::read(file, args.setup).context(name.clone());
        for warning in input.iter().flat_map(|input| &input.warnings) {
            eprintln!("warning: {name}: {warning}");
        }
        match input {
            Ok(input) if args.json => print(&format!("{:#}\n", input.config.effective()))?,
            Ok(input) => {
                let gap = if index == 0 { "" } else { "\n" };
                print(&format!("{gap}{name} is valid.\n{}", settings::render(&input)))?;
            }
            Err(error) => {
                eprintln!("error: {error:#}");
                passed = false;
            }
        }
    }
    Ok(passed)
}
