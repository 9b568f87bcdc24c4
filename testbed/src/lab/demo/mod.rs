//! `tokenclock demo`: the same faults behind plain Envoy and behind the filter, side by side.

mod acts;
mod show;
mod stage;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

use self::acts::Act;
use self::stage::Stage;

#[derive(clap::Args, Debug)]
pub struct Args {}

pub async fn run(_args: Args) -> Result<ExitCode> {
    match tell_story().await {
        Ok(true) => Ok(ExitCode::SUCCESS),
        Ok(false) => Ok(ExitCode::FAILURE),
        Err(error) if is_broken_pipe(&error) => Ok(ExitCode::SUCCESS),
        Err(error) => Err(error),
    }
}

/// Returns whether every outcome was right.
async fn tell_story() -> Result<bool> {
    let mut out = std::io::stdout();
    let stage = Stage::start().await?;
    write!(out, "{}", show::prologue())?;
    let mut wrong = Vec::new();
    for (index, act) in Act::ALL.into_iter().enumerate() {
        write!(out, "{}", show::heading(index + 1, Act::ALL.len(), act))?;
        let scene = act.play(&stage).await?;
        write!(out, "{}", show::scene(&scene))?;
        if !scene.unmet.is_empty() {
            wrong.push(act.title());
        }
    }
    write!(out, "{}", show::epilogue(&wrong))?;
    Ok(wrong.is_empty())
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    kind == Some(std::io::ErrorKind::BrokenPipe)
}
