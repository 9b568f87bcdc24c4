//! `tokenclock report`: reads timelines and says where the time went.
//!
//! `read` finds timelines, `log` keeps a bounded digest of them, and `clock` one along time.
//! `incident`, `diagnosis`, `baseline` and `suggest` draw conclusions from those, and `render` shows
//! them.

pub mod attempt;
pub mod baseline;
mod calls;
mod clock;
pub mod cohort;
mod continued;
pub mod diagnosis;
mod extra;
pub mod format;
mod incident;
pub mod log;
mod meanings;
pub mod read;
pub mod render;
mod request;
pub mod stats;
mod suggest;
pub mod summary;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use serde_json::{Map, Value, json};
use tokenclock_core::telemetry::timeline::Timeline;

use self::attempt::Stage;
use self::baseline::Comparison;
use self::calls::Call;
use self::clock::show::View;
use self::clock::window::{self, Window};
use self::cohort::Dimension;
use self::diagnosis::{Diagnosis, Examiner};
use self::log::Log;
use self::read::{Reader, Tally};
use self::render::{Block, html, terminal};
use self::suggest::Suggestion;

const TERMINAL_ROWS: usize = 8;
const TERMINAL_CALLS: usize = 3;
const TERMINAL_INCIDENTS: usize = 3;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Access logs or probe output, plain or gzipped; `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Also write one self-contained page, with plots
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
    /// Show one call across its attempts, by its request, call or trace id
    #[arg(long, value_name = "ID")]
    request: Option<String>,
    /// Compare with the timelines from before a change; may be repeated
    #[arg(long, value_name = "FILE")]
    baseline: Vec<PathBuf>,
    /// Print a filter configuration that fits the measurements, and on standard error what it would
    /// have cut
    #[arg(long, conflicts_with_all = ["html", "request", "baseline"])]
    suggest: bool,
    /// With --suggest, fit deadlines to each rule of this filter configuration or file of backends,
    /// and print it with them filled in
    #[arg(long, value_name = "FILE", requires = "suggest")]
    config: Option<PathBuf>,
    /// Keep only this segment, such as tenant=acme; may be repeated
    #[arg(long, value_name = "DIMENSION=VALUE", value_parser = segment)]
    only: Vec<(Dimension, String)>,
    #[command(flatten)]
    time: window::Options,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn segment(text: &str) -> Result<(Dimension, String)> {
    let (name, value) = text.split_once('=').context("write it as in tenant=acme")?;
    let known = || anyhow!("the dimensions are {}", Dimension::ALL.map(Dimension::name).join(", "));
    Ok((Dimension::from_str(&name.replace('_', "-"), true).map_err(|_| known())?, value.into()))
}

pub async fn run(args: Args) -> Result<ExitCode> {
    if let Some(out) = &args.html {
        args.protect(out)?;
    }
    let mut attempts = Vec::new();
    let (log, tally) = args.load(&args.files, args.time.window()?, |t| {
        if args.request.as_ref().is_some_and(|id| request::has_id(t, id))
            && attempts.len() < request::MOST_ATTEMPTS
        {
            attempts.push(t.clone());
        }
    })?;
    let mut source = summary::source("", &log, &tally);
    if args.suggest {
        args.suggest(&log, source)?;
        return Ok(ExitCode::SUCCESS);
    }
    let before =
        (!args.baseline.is_empty()).then(|| args.load(&args.baseline, None, |_| ())).transpose()?;
    source.extend(before.iter().flat_map(|(log, tally)| summary::source("Baseline: ", log, tally)));
    let before = before.as_ref().map(|(log, _)| log);
    let calls = Call::join(attempts);
    let examiner = Examiner::new(&log, before);

    if let Some(id) = &args.request {
        ensure!(
            !calls.is_empty(),
            "none of the {} has the id {id:?}",
            format::counted(log.all.attempts, "timeline")
        );
        let body: Vec<_> =
            calls.iter().flat_map(|call| request::describe(call, &examiner)).collect();
        let json = calls.iter().map(|call| json!(call.0)).collect();
        args.write(&source, &json, |_| Ok(body.clone()))?;
        return Ok(ExitCode::SUCCESS);
    }
    let diagnosis = examiner.diagnose();
    let comparison = before.map(|before| Comparison::of(before, &log));
    let (incidents, zone) = (&examiner.incidents, &args.time.zone);
    let view = View::new(&log.clock, incidents, zone);
    let mut json = to_json(&log, &tally, &diagnosis, comparison.as_ref());
    json["asked"] = json!(log.clock.asked);
    json["incidents"] = json!(incidents.list);
    json["incidents_left_out"] = json!(incidents.left_out);
    json["over_time"] = view.json();
    args.write(&source, &json, |page| {
        let (rows, calls) =
            if page { (usize::MAX, usize::MAX) } else { (TERMINAL_ROWS, TERMINAL_CALLS) };
        let compared = comparison
            .as_ref()
            .zip(before)
            .map(|(comparison, before)| comparison.blocks(before, &log, rows));
        let mut blocks = compared.unwrap_or_default();
        let cards = if page { usize::MAX } else { TERMINAL_INCIDENTS };
        blocks.extend(incident::show::blocks(incidents, &log.clock, zone, cards));
        blocks.extend(view.blocks(page)?);
        blocks.extend(summary::diagnosis(&log, &diagnosis));
        if page {
            blocks.extend([Block::heading("Plots"), Block::Plots(render::plots(&log)?)]);
        }
        let rest = [
            summary::stages(&log),
            summary::outcomes(&log),
            log.extra.blocks(log.all.calls),
            summary::segments(&log, rows),
            summary::slowest(&log, calls),
        ];
        Ok(blocks.into_iter().chain(rest.into_iter().flatten()).collect())
    })?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn load(
        &self,
        files: &[PathBuf],
        mut window: Option<Window>,
        mut watch: impl FnMut(&Timeline),
    ) -> Result<(Log, Tally)> {
        let (mut log, mut reader) = (Log::default(), Reader::default());
        if window.is_some() {
            log.clock.narrow();
        }
        let mut matches = 0u64;
        for file in files {
            reader.read(file, |t| {
                if !self.only.iter().all(|(dimension, value)| dimension.of(&t) == value) {
                    return;
                }
                matches += 1;
                if window.as_mut().is_none_or(|window| window.admits(&t)) {
                    watch(&t);
                    log.add(t);
                } else {
                    log.clock.add_outside(&t);
                }
            })?;
            log.end_file();
        }
        let tally = reader.tally;
        if tally.timelines == 0 {
            let names: Vec<_> = files.iter().map(|file| crate::document::name(file)).collect();
            let hint = "Timelines come from `tokenclock probe --out FILE`, and from an access \
                        log with %FILTER_STATE(wasm.tokenclock:PLAIN)% in its format.";
            let why = format::printable(tally.problems.first().map_or(hint, String::as_str));
            bail!("no timeline in {}. {} {why}", names.join(", "), summary::skipped(&tally));
        }
        ensure!(
            matches > 0,
            "--only matches none of the {}",
            format::counted(tally.timelines, "timeline")
        );
        log.clock.asked = window.map(|it| it.finish(log.clock.whole_span())).transpose()?;
        Ok((log, tally))
    }

    /// `report --html *.log` must not overwrite the first log.
    fn protect(&self, out: &Path) -> Result<()> {
        let mut head = Vec::new();
        if out.is_file() {
            let file =
                fs::File::open(out).with_context(|| format!("cannot open {}", out.display()))?;
            file.take(html::DOCTYPE.len() as u64).read_to_end(&mut head)?;
        }
        let is_page = head.is_empty() || head.eq_ignore_ascii_case(html::DOCTYPE.as_bytes());
        ensure!(is_page, "--html would overwrite {}, which is not an HTML page", out.display());
        Ok(())
    }

    /// `body` gives the blocks for the page if passed true, and otherwise those for the terminal.
    fn write(
        &self,
        source: &[Block],
        json: &Value,
        body: impl Fn(bool) -> Result<Vec<Block>>,
    ) -> Result<()> {
        let blocks = |page| anyhow::Ok([source, &body(page)?].concat());
        terminal::print(&if self.json {
            format!("{json:#}\n")
        } else {
            terminal::render(&blocks(false)?)
        })?;
        if let Some(out) = &self.html {
            fs::write(out, html::render(&blocks(true)?))
                .with_context(|| format!("cannot write {}", out.display()))?;
            eprintln!("Wrote {}.", out.display());
        }
        Ok(())
    }

    fn suggest(&self, log: &Log, source: Vec<Block>) -> Result<()> {
        let mut suggestion = Suggestion::fit(log, self.config.as_deref())?;
        // A pipe cannot be read again, so there the sample has to do.
        let reads_again = log.is_sampled() && self.files.iter().all(|file| file.is_file());
        if reads_again {
            self.load(&self.files, self.time.window()?, |t| suggestion.replay(t))?;
        } else {
            log.sample.iter().for_each(|t| suggestion.replay(t));
        }
        let (config, mut text) = suggestion.config()?;
        if self.json {
            let all =
                json!({ "config": config, "healthy": suggestion.healthy, "cut": suggestion.cut });
            text = format!("{all:#}\n");
        }
        terminal::print(&text)?;
        let notes = suggestion.notes(log, log.is_sampled() && !reads_again);
        eprint!("{}", terminal::render(&[source, notes].concat()));
        Ok(())
    }
}

fn to_json(
    log: &Log,
    tally: &Tally,
    diagnosis: &Diagnosis,
    comparison: Option<&Comparison>,
) -> Value {
    let stages = Stage::ALL.map(|stage| (stage.name().to_owned(), json!(log.stage(stage))));
    let segments = Dimension::ALL
        .iter()
        .zip(&log.segments)
        .map(|(by, groups)| (by.name().to_owned(), json!(groups)));
    json!({
        "read": tally,
        "findings": diagnosis.findings,
        "cannot_tell": diagnosis.cannot_tell,
        "all": log.all,
        "stages_ms": Map::from_iter(stages),
        "outcomes": log.outcomes,
        "would_have": log.would_have,
        "extra_attempts": log.extra.by_kind,
        "not_continued": log.extra.not_continued,
        "segments": Map::from_iter(segments),
        "baseline": comparison,
    })
}
