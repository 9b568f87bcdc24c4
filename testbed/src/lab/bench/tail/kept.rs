//! The folder of `--keep`: each run's results, and the logs that explain them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Job;
use super::contenders::Settings;
use super::score::Run;
use crate::lab::bench::proxy::Proxy;

#[derive(Serialize, Deserialize)]
struct Kept {
    settings: Settings,
    run: Run,
}

fn path(folder: &Path, job: &Job, extension: &str) -> PathBuf {
    let name = job.contender.name.replace(|letter: char| !letter.is_alphanumeric(), "-");
    let kind = if job.troubled { "faults" } else { "calm" };
    folder.join(format!("{kind}-{}/{name}.{extension}", job.seed))
}

pub fn write(folder: &Path, job: &Job, run: &Run, proxy: &Proxy) -> Result<()> {
    let kept = Kept { settings: job.contender.proxy.clone(), run: run.clone() };
    let mut files = vec![
        ("run.json", serde_json::to_string(&kept)?),
        ("calls.json", serde_json::to_string(&run.calls)?),
    ];
    if let Proxy::Envoy(envoy) = proxy {
        files.extend([("access.log", envoy.access_log()), ("envoy.log", envoy.log())]);
    }
    files.iter().try_for_each(|(extension, text)| write_file(folder, job, extension, text))
}

pub fn write_file(folder: &Path, job: &Job, extension: &str, text: &str) -> Result<()> {
    let file = path(folder, job, extension);
    let made = file.parent().map_or(Ok(()), std::fs::create_dir_all);
    made.and_then(|()| std::fs::write(&file, text))
        .with_context(|| format!("cannot write {}", file.display()))
}

/// The run that is kept for this job, if there is one. `calls` is how many the workload has.
pub fn read(folder: &Path, job: &Job, calls: usize) -> Result<Option<Run>> {
    let file = path(folder, job, "run.json");
    let read = || {
        let kept: Kept = serde_json::from_slice(&std::fs::read(&file)?)?;
        ensure!(kept.settings == job.contender.proxy, "that run had other settings");
        ensure!(kept.run.calls.len() == calls, "that run had another workload");
        Ok(kept.run)
    };
    let run = file.exists().then(read).transpose();
    run.with_context(|| format!("cannot use {}; remove it to run it again", file.display()))
}
