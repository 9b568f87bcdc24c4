//! The view over time: a table and strips for a terminal, plots for the page, and JSON.

use anyhow::Result;
use serde_json::{Value, json};

use super::series::{Place, Series, Size, Step};
use super::symptom::Judged;
use super::zone::{Moment, Zone};
use super::{Clock, MOST_POINTS};
use crate::diagnose::report::format::{self, count, counted};
use crate::diagnose::report::incident::Incidents;
use crate::diagnose::report::render::{self, Block};

const TABLE: Size = Size { steps: 24, places: 8 };
const PLOTS: Size = Size { steps: 90, places: 20 };
/// An incident gets a view of its own if that magnifies it this many times.
const CLOSE_UP: u64 = 4;
const LEAST_MARGIN_MS: u64 = 20_000;
const HEDGES_COLUMN: usize = 5;
const CONTINUED_COLUMN: usize = 6;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub struct View<'a> {
    clock: &'a Clock,
    attempts: Vec<Judged<'a>>,
    span: Option<(u64, u64)>,
    incidents: &'a Incidents,
    zone: &'a Zone,
}

impl<'a> View<'a> {
    pub fn new(clock: &'a Clock, incidents: &'a Incidents, zone: &'a Zone) -> Self {
        Self { clock, attempts: clock.judge_asked(), span: clock.asked_span(), incidents, zone }
    }

    fn series(&self, span: (u64, u64), size: Size) -> Series {
        Series::of(&self.attempts, span, size, &self.clock.names, self.zone)
    }

    /// The attempts whose date is far from the rest.
    fn far_off(&self) -> u64 {
        let (first, last) = self.span.unwrap_or_default();
        let outside = self.attempts.iter().filter(|it| !(first..=last).contains(&it.point.start));
        outside.map(|it| it.weight as u64).sum()
    }

    /// The worst incident's number and the time around it, if the whole view is too coarse for it.
    fn close_up(&self) -> Option<(usize, (u64, u64))> {
        let (incident, (first, last)) = (*self.incidents.worst_first().first()?, self.span?);
        let margin = ((incident.settled.0 - incident.began.0) / 2).max(LEAST_MARGIN_MS);
        let from = incident.began.0.saturating_sub(margin).max(first);
        let until = (incident.settled.0 + margin).min(last);
        let magnifies = from < until && (until - from) * CLOSE_UP <= last - first;
        magnifies.then_some((incident.number, (from, until)))
    }

    pub fn json(&self) -> Value {
        let Some(span) = self.span else { return Value::Null };
        let mut json = json!(self.series(span, PLOTS));
        json["attempts_without_time"] = self.clock.without_time.into();
        json["attempts_far_off"] = self.far_off().into();
        json
    }

    pub fn blocks(&self, page: bool) -> Result<Vec<Block>> {
        let Some(span) = self.span else { return Ok(Vec::new()) };
        let mut blocks = vec![Block::heading("Over time")];
        blocks.extend(self.section(span, page)?);
        for (attempts, why) in [
            (self.far_off(), "dated far from all the others"),
            (self.clock.without_time, "with no start time"),
        ] {
            if attempts > 0 {
                blocks.push(Block::Text(format!(
                    "Left out: {} {why}.",
                    counted(attempts, "attempt")
                )));
            }
        }
        if let Some((number, span)) = self.close_up() {
            blocks.push(Block::Heading(format!("Around incident {number}")));
            blocks.extend(self.section(span, page)?);
        }
        Ok(blocks)
    }

    fn section(&self, span: (u64, u64), page: bool) -> Result<Vec<Block>> {
        let series = self.series(span, TABLE);
        let mut intro = format!("{}.", self.zone.span(series.from, series.until));
        if series.estimated {
            intro += &format!(
                " Above {} attempts, large counts are estimates; --at or --from narrows the span.",
                count(MOST_POINTS as u64)
            );
        }
        let mut blocks = vec![Block::Text(intro)];
        let left_out = if page {
            let fine = self.series(span, PLOTS);
            let plots = render::over_time(&fine, &self.incidents.list, self.zone)?;
            blocks.extend([Block::WidePlots(plots), self.table(&series)]);
            fine.places_left_out
        } else {
            blocks.push(self.table(&series));
            blocks.extend(strips(&series));
            series.places_left_out
        };
        if left_out > 0 {
            blocks.push(Block::Text(format!(
                "Backends and replicas that had less trouble, and are not shown: {}. `--only \
                 backend=NAME` or `--only replica=ADDRESS` shows one.",
                count(left_out as u64)
            )));
        }
        Ok(blocks)
    }

    fn table(&self, series: &Series) -> Block {
        let pattern = series.time_pattern(self.zone);
        let some = |number: u64| if number == 0 { "-".into() } else { count(number) };
        let time = |ms: Option<f64>| ms.map_or("-".into(), format::time);
        let row = |step: &Step| {
            let (counts, last) = (&step.counts, Moment(step.from.0 + series.step_ms - 1));
            let during =
                self.incidents.list.iter().filter(|it| it.began <= last && it.ended >= step.from);
            let marks: Vec<_> = during.map(|incident| format!(" #{}", incident.number)).collect();
            let fallback = step.fallback_share.filter(|share| *share > 0.0);
            vec![
                self.zone.format(step.from, pattern) + &marks[..marks.len().min(2)].concat(),
                count(counts.calls),
                some(counts.failed_calls),
                some(counts.failed_attempts),
                some(counts.retries),
                some(counts.hedges),
                some(counts.continuations),
                fallback.map_or("-".into(), format::percent),
                time(step.first_token_p50_ms),
                time(step.first_token_p95_ms),
            ]
        };
        // One row is enough to show that a long pause began.
        let pauses = series.steps.chunk_by(|a, b| a.counts.attempts + b.counts.attempts == 0);
        let header = [
            &format!("each {}", format::step(series.step_ms)),
            "calls",
            "failed",
            "failed attempts",
            "retries",
            "hedges",
            "continued",
            "fallback",
            "first p50",
            "first p95",
        ];
        let header = header.map(String::from).into();
        let mut rows: Vec<_> =
            [header].into_iter().chain(pauses.map(|steps| row(&steps[0]))).collect();
        // Only the relay makes hedges and continuations, so most logs need no columns for them.
        for column in [CONTINUED_COLUMN, HEDGES_COLUMN] {
            if rows[1..].iter().all(|row| row[column] == "-") {
                rows.iter_mut().for_each(|row| _ = row.remove(column));
            }
        }
        Block::Table(rows)
    }
}

/// For each backend and replica, one character for each row of the table.
fn strips(series: &Series) -> [Block; 2] {
    let steps = || series.places.iter().flat_map(|place| &place.steps);
    let slowest = steps().filter_map(|step| step.first_token_p95_ms).fold(0.0, f64::max);
    let row = |place: &Place| {
        let busiest = place.steps.iter().map(|step| step.counts.attempts).max().unwrap_or(0);
        let strip = |height: &dyn Fn(&Step) -> f64| -> String {
            let bar = |step: &Step| match (height(step) * BARS.len() as f64).ceil() as usize {
                _ if step.counts.attempts == 0 => ' ',
                0 => '·',
                eighths => BARS[eighths.min(BARS.len()) - 1],
            };
            format!("|{}|", place.steps.iter().map(bar).collect::<String>())
        };
        vec![
            place.label(),
            strip(&|step| step.counts.attempts as f64 / busiest as f64),
            strip(&|step| step.counts.troubled_attempts as f64 / step.counts.attempts as f64),
            strip(&|step| step.first_token_p95_ms.unwrap_or(0.0) / slowest),
        ]
    };
    let header = ["", "attempts", "failed or slow", "first p95"];
    let scale = format!(
        "A character is a step. A full bar is the row's most attempts, all of its attempts, and {}.",
        format::time(slowest)
    );
    [Block::table(&header, series.places.iter().map(row)), Block::Text(scale)]
}

impl Place {
    /// A replica is indented under its backend.
    pub fn label(&self) -> String {
        match (&self.backend, &self.replica) {
            (_, Some(replica)) => format!("  {}", format::name(replica)),
            (Some(backend), None) => format::name(backend),
            (None, None) => "(no backend)".into(),
        }
    }
}
