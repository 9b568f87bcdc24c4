//! Paces the requests, and records each as it ends, so that stopping at any moment loses none.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use tokenclock_core::telemetry::timeline::Timeline;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::results::Results;
use super::send::{Measurement, Sender};
use super::{Args, explain, show};
use crate::diagnose::report::render::terminal;

/// The file of timelines. What it held stays until there is something to put in its place.
struct Output {
    path: PathBuf,
    file: File,
    is_stale: bool,
}

impl Output {
    fn open(path: &Path) -> Result<Self> {
        let file = File::options().append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.into(), file, is_stale: path.is_file() })
    }

    fn write(&mut self, timeline: &Timeline) -> Result<()> {
        let emptied =
            if std::mem::take(&mut self.is_stale) { self.file.set_len(0) } else { Ok(()) };
        let written =
            emptied.and_then(|()| self.file.write_all((timeline.to_json() + "\n").as_bytes()));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

pub struct Run<'a> {
    /// One for each target.
    pub results: Vec<Results>,
    args: &'a Args,
    sender: Arc<Sender>,
    output: Option<Output>,
    progress: ProgressBar,
    /// The number of the next prompt.
    next: usize,
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.progress.finish_and_clear();
    }
}

impl<'a> Run<'a> {
    pub fn new(args: &'a Args, sender: Arc<Sender>) -> Result<Self> {
        let output = args.out.as_deref().map(Output::open).transpose()?;
        let style = ProgressStyle::with_template("{spinner} {bar:30} {pos}/{len} {elapsed} {msg}")?;
        let progress = ProgressBar::new(u64::from(args.requests) * sender.targets.len() as u64)
            .with_style(style);
        progress.enable_steady_tick(Duration::from_millis(250));
        let results = sender.targets.iter().map(|_| Results::default()).collect();
        Ok(Self { results, args, sender, output, progress, next: 0 })
    }

    pub async fn all(&mut self) -> Result<()> {
        if self.args.cold {
            for target in 0..self.results.len() {
                let waiting = || self.progress.set_message("waiting for the server to start");
                let measurement = self.sender.measure_cold(target, 0, waiting).await;
                if explain::may_be_loading(&measurement.reply) {
                    bail!("{} did not start within --timeout", self.sender.targets[target].name);
                }
                self.record(measurement).await?;
            }
            self.progress.set_message("");
            self.next = 1;
        }
        for round in 1.. {
            let start = Instant::now();
            self.round().await?;
            let Some(interval) = self.args.every else { break };
            self.end_round()?;
            if self.args.rounds.is_some_and(|rounds| round >= u64::from(rounds)) {
                break;
            }
            tokio::time::sleep(interval.saturating_sub(start.elapsed())).await;
        }
        Ok(())
    }

    async fn round(&mut self) -> Result<()> {
        self.progress.reset();
        let (start, sides) = (Instant::now(), self.results.len());
        let all = self.args.requests as usize * sides;
        let (mut running, mut sent) = (JoinSet::new(), 0);
        while sent < all || !running.is_empty() {
            // At a fixed rate, arrivals do not wait for answers: a slow server must not thin its
            // own load.
            let due = start
                + self
                    .args
                    .rate
                    .map_or(Duration::ZERO, |rate| Duration::from_secs_f64(sent as f64 / rate));
            let has_room =
                self.args.rate.is_some() || running.len() < self.args.concurrency as usize;
            tokio::select! {
                Some(measurement) = running.join_next() => {
                    self.record(measurement?).await?;
                    self.progress.inc(1);
                }
                () = sleep_until(due), if sent < all && has_room => {
                    let (sender, index) = (Arc::clone(&self.sender), self.next + sent / sides);
                    // Two URLs take turns at going first, since the second finds the prompt cached.
                    let target = (sent + index) % sides;
                    running.spawn(async move { sender.measure(target, index).await });
                    sent += 1;
                }
            }
        }
        self.next += self.args.requests as usize;
        Ok(())
    }

    async fn record(&mut self, measurement: Measurement) -> Result<()> {
        let (target, results) =
            (&self.sender.targets[measurement.target], &mut self.results[measurement.target]);
        if !results.answers && explain::is_hopeless(&measurement.reply) {
            bail!(explain::hopeless(&measurement.reply, target).await);
        }
        let written = self.output.as_mut().map(|output| output.write(&measurement.timeline));
        results.add(measurement, target);
        written.unwrap_or(Ok(()))
    }

    pub fn end_round(&mut self) -> Result<()> {
        for (results, target) in self.results.iter_mut().zip(&self.sender.targets) {
            let Some(line) = results.end_round().map(|round| show::round(&target.name, round))
            else {
                continue;
            };
            if self.args.json {
                self.progress.suspend(|| eprint!("{line}"));
            } else {
                self.progress.suspend(|| terminal::print(&line))?;
            }
        }
        Ok(())
    }
}
