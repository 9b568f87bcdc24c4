//! The page's plots over clock time. They share one time axis, so that a moment can be followed
//! down through all of them. Plotters escapes the text that it draws.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::plots::{COLORS, Canvas, GRID, INK, Plot, css, font};
use crate::diagnose::report::clock::series::{Counts, Series, Step, round_steps};
use crate::diagnose::report::clock::zone::{Moment, Zone};
use crate::diagnose::report::cohort::OTHERS;
use crate::diagnose::report::format;
use crate::diagnose::report::incident::Incident;

const WIDTH: i32 = 1120;
const LEFT: i32 = 170;
const RIGHT: i32 = WIDTH - 45;
const TOP: i32 = 18;
const HEIGHT: i32 = 96;
const ROW: i32 = 18;
const AXIS: i32 = 26;
const LONGEST_LABEL: usize = 23;
const BAND: RGBColor = RGBColor(253, 236, 228);
const WELL: RGBColor = RGBColor(214, 228, 238);
const TROUBLE: RGBColor = RGBColor(178, 34, 0);

/// A name, and its figure in each step.
type Layer = (String, Vec<Option<f64>>);

pub fn over_time(series: &Series, incidents: &[Incident], zone: &Zone) -> Result<Vec<Plot>> {
    let frame = Frame { series, incidents, zone };
    let each = format::step(series.step_ms);
    let layer = |name: &str, figure: fn(&Step) -> Option<f64>| -> Layer {
        (name.into(), series.steps.iter().map(figure).collect())
    };
    let extra = [
        layer("retries", |step| Some(step.counts.retries as f64)),
        layer("hedges", |step| Some(step.counts.hedges as f64)),
        layer("continuations", |step| Some(step.counts.continuations as f64)),
    ];
    let shares = [
        layer("went to a fallback", |step| step.fallback_share),
        layer("failed", |step| {
            let Counts { calls, failed_calls, .. } = step.counts;
            (calls > 0).then(|| failed_calls as f64 / calls as f64)
        }),
    ];
    let felt = [
        layer("p50", |step| step.first_token_p50_ms),
        layer("p95", |step| step.first_token_p95_ms),
    ];
    let by_backend = frame.by_backend(|step| step.first_token_p95_ms);
    let replicas = series.places.iter().filter(|place| place.replica.is_some()).take(COLORS.len());
    let by_replica: Vec<Layer> = replicas
        .map(|it| (it.label(), it.steps.iter().map(|step| step.first_token_p95_ms).collect()))
        .collect();
    let plots = [
        frame.places()?,
        frame.bars(&format!("Calls in each {each}"), &frame.shares_of(|it| it.calls))?,
        frame.bars(
            &format!("Failed attempts in each {each}"),
            &frame.shares_of(|it| it.failed_attempts),
        )?,
        frame.bars(&format!("Extra attempts in each {each}"), &extra)?,
        frame.lines("Share of calls", &shares, Scale::Share)?,
        frame.lines("First token, from the call's arrival", &felt, Scale::of_times(&felt))?,
        frame.lines(
            "First token p95 of each backend",
            &by_backend,
            Scale::of_times(&by_backend),
        )?,
        frame.lines("First token p95 of replicas", &by_replica, Scale::of_times(&by_replica))?,
    ];
    Ok(plots.into_iter().flatten().collect())
}

#[derive(Clone, Copy)]
enum Scale {
    Count(f64),
    Share,
    /// Logarithmic, between two powers of ten.
    Time(i32, i32),
}

impl Scale {
    fn of_times(layers: &[Layer]) -> Self {
        let powers = || figures(layers).map(|ms| ms.max(1.0).log10());
        let low = powers().reduce(f64::min).unwrap_or(0.0).floor() as i32;
        Self::Time(low, (powers().fold(0.0, f64::max).ceil() as i32).max(low + 1))
    }

    fn y(self, figure: f64) -> i32 {
        let part = match self {
            Self::Count(top) => figure / top,
            Self::Share => figure,
            Self::Time(low, high) => {
                (figure.max(1.0).log10() - f64::from(low)) / f64::from(high - low)
            }
        };
        TOP + HEIGHT - (part * f64::from(HEIGHT)).round() as i32
    }

    fn ticks(self) -> Vec<(f64, String)> {
        match self {
            Self::Count(top) => [0.0, top / 2.0, top].map(|n| (n, format::count(n as u64))).into(),
            Self::Share => [0.0, 0.5, 1.0].map(|share| (share, format::percent(share))).into(),
            Self::Time(low, high) => (low..=high)
                .step_by(1 + (high - low) as usize / 6)
                .map(|power| (10f64.powi(power), format::time(10f64.powi(power))))
                .collect(),
        }
    }
}

fn figures(layers: &[Layer]) -> impl Iterator<Item = f64> {
    layers.iter().flat_map(|(_, figures)| figures).flatten().copied()
}

fn key(layers: &[Layer]) -> Vec<(String, String)> {
    let is_drawn = |figures: &[Option<f64>]| figures.iter().flatten().any(|figure| *figure > 0.0);
    let drawn = layers.iter().zip(COLORS).filter(|((_, figures), _)| is_drawn(figures));
    drawn.map(|((name, _), color)| (name.clone(), css(color))).collect()
}

fn label(canvas: &Canvas, text: String, y: i32) -> Result<()> {
    let style = font().pos(Pos::new(HPos::Right, VPos::Center));
    Ok(canvas.draw(&Text::new(text, (LEFT - 8, y), style))?)
}

struct Frame<'a> {
    series: &'a Series,
    incidents: &'a [Incident],
    zone: &'a Zone,
}

impl Frame<'_> {
    fn x(&self, moment: u64) -> i32 {
        let (from, until) = (self.series.from.0, self.series.until.0);
        let part = (moment.clamp(from, until) - from) as f64 / (until - from) as f64;
        LEFT + (part * f64::from(RIGHT - LEFT)).round() as i32
    }

    fn edges(&self, step: &Step) -> (i32, i32) {
        (self.x(step.from.0), self.x(step.from.0 + self.series.step_ms) - 1)
    }

    /// As many backends as there are colours, less one.
    fn by_backend(&self, figure: impl Fn(&Step) -> Option<f64>) -> Vec<Layer> {
        let backends = self.series.places.iter().filter(|place| place.replica.is_none());
        let layers =
            backends.map(|place| (place.label(), place.steps.iter().map(&figure).collect()));
        layers.take(COLORS.len() - 1).collect()
    }

    /// The same for a count, with a last layer for what the other backends had.
    fn shares_of(&self, count: fn(&Counts) -> u64) -> Vec<Layer> {
        let mut layers = self.by_backend(|step| Some(count(&step.counts) as f64));
        let rest = self.series.steps.iter().enumerate().map(|(index, step)| {
            let named: f64 = layers.iter().filter_map(|(_, figures)| figures[index]).sum();
            Some(count(&step.counts) as f64 - named)
        });
        layers.push((OTHERS.into(), rest.collect()));
        layers
    }

    /// Draws the incidents and the time axis, and then the content.
    fn svg(&self, height: i32, content: impl FnOnce(&Canvas) -> Result<()>) -> Result<String> {
        let (mut svg, bottom) = (String::new(), TOP + height);
        let Series { from, until, .. } = *self.series;
        let size = (WIDTH as u32, (bottom + AXIS) as u32);
        let canvas = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        for incident in self.incidents.iter().filter(|it| it.began < until && it.ended >= from) {
            let (left, right) = (self.x(incident.began.0), self.x(incident.ended.0));
            canvas
                .draw(&Rectangle::new([(left, 0), (right.max(left + 2), bottom)], BAND.filled()))?;
            canvas.draw(&PathElement::new([(left, 0), (left, bottom)], TROUBLE))?;
            canvas.draw(&Text::new(format!("#{}", incident.number), (left + 4, 2), font()))?;
        }
        let (first, tick_ms) = round_steps(from.0, until.0, 10, self.zone);
        let pattern = self.series.time_pattern(self.zone);
        for tick in (first..=until.0).step_by(tick_ms as usize).filter(|tick| *tick >= from.0) {
            let (x, centred) = (self.x(tick), font().pos(Pos::new(HPos::Center, VPos::Top)));
            canvas.draw(&PathElement::new([(x, bottom), (x, bottom + 5)], INK))?;
            canvas.draw(&Text::new(
                self.zone.format(Moment(tick), pattern),
                (x, bottom + 9),
                centred,
            ))?;
        }
        content(&canvas)?;
        canvas.draw(&PathElement::new([(LEFT, bottom), (RIGHT, bottom)], INK))?;
        canvas.present()?;
        drop(canvas);
        Ok(svg)
    }

    /// None if all its figures are zero.
    fn plot(
        &self,
        title: &str,
        layers: &[Layer],
        scale: Scale,
        content: impl FnOnce(&Canvas) -> Result<()>,
    ) -> Result<Option<Plot>> {
        let key = key(layers);
        if key.is_empty() {
            return Ok(None);
        }
        let svg = self.svg(HEIGHT, |canvas| {
            for (figure, text) in scale.ticks() {
                let y = scale.y(figure);
                canvas.draw(&PathElement::new([(LEFT, y), (RIGHT, y)], GRID))?;
                label(canvas, text, y)?;
            }
            content(canvas)
        })?;
        Ok(Some(Plot { title: title.into(), svg: Some(svg), key }))
    }

    fn bars(&self, title: &str, layers: &[Layer]) -> Result<Option<Plot>> {
        let stack =
            |index: usize| layers.iter().map(move |(_, figures)| figures[index].unwrap_or(0.0));
        let tallest =
            (0..self.series.steps.len()).map(|index| stack(index).sum()).fold(2.0, f64::max);
        let unit = 10f64.powf((tallest / 2.0).log10().floor());
        let scale = Scale::Count(2.0 * unit * (tallest / 2.0 / unit).ceil());
        self.plot(title, layers, scale, |canvas| {
            for (index, step) in self.series.steps.iter().enumerate() {
                let ((left, right), mut below) = (self.edges(step), 0.0);
                for (count, color) in stack(index).zip(COLORS).filter(|(count, _)| *count > 0.0) {
                    let bottom = scale.y(below);
                    below += count;
                    let corners = [(left, scale.y(below).min(bottom - 1)), (right, bottom)];
                    canvas.draw(&Rectangle::new(corners, color.filled()))?;
                }
            }
            Ok(())
        })
    }

    fn lines(&self, title: &str, layers: &[Layer], scale: Scale) -> Result<Option<Plot>> {
        self.plot(title, layers, scale, |canvas| {
            for ((_, figures), color) in layers.iter().zip(COLORS) {
                if figures.iter().flatten().all(|figure| *figure == 0.0) {
                    continue;
                }
                let point = |(step, figure): (&Step, &Option<f64>)| {
                    Some((self.x(step.from.0 + self.series.step_ms / 2), scale.y((*figure)?)))
                };
                let points: Vec<_> = self.series.steps.iter().zip(figures).map(point).collect();
                for unbroken in points.split(Option::is_none).filter(|it| !it.is_empty()) {
                    let line: Vec<_> = unbroken.iter().flatten().copied().collect();
                    if let [alone] = line[..] {
                        canvas.draw(&Circle::new(alone, 2, color.filled()))?;
                    }
                    canvas.draw(&PathElement::new(line, color.stroke_width(2)))?;
                }
            }
            Ok(())
        })
    }

    /// A row for each backend and replica, coloured by the share of its attempts with trouble.
    fn places(&self) -> Result<Option<Plot>> {
        let color = |share: f64| {
            // One attempt in a hundred must still be seen.
            let part = if share > 0.0 { 0.12 + 0.88 * share } else { 0.0 };
            let mix = |a: u8, b: u8| (f64::from(a) + part * (f64::from(b) - f64::from(a))) as u8;
            RGBColor(mix(WELL.0, TROUBLE.0), mix(WELL.1, TROUBLE.1), mix(WELL.2, TROUBLE.2))
        };
        let svg = self.svg(ROW * self.series.places.len() as i32, |canvas| {
            for (place, top) in self.series.places.iter().zip((TOP..).step_by(ROW as usize)) {
                let name: String =
                    format::printable(place.label().trim()).chars().take(LONGEST_LABEL).collect();
                let indent = if place.replica.is_some() { 12 } else { 0 };
                canvas.draw(&Text::new(name, (indent, top + 3), font()))?;
                for step in place.steps.iter().filter(|step| step.counts.attempts > 0) {
                    let share = step.counts.troubled_attempts as f64 / step.counts.attempts as f64;
                    let (left, right) = self.edges(step);
                    let corners = [(left, top), (right, top + ROW - 2)];
                    canvas.draw(&Rectangle::new(corners, color(share).filled()))?;
                }
            }
            Ok(())
        })?;
        let key = [("none", 0.0), ("a quarter", 0.25), ("all", 1.0)];
        Ok(Some(Plot {
            title: "Attempts that failed or were slow, on each backend and replica".into(),
            svg: Some(svg),
            key: key.map(|(name, share)| (name.into(), css(color(share)))).into(),
        }))
    }
}
