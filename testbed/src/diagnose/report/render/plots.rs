//! The page's SVG plots. Plotters escapes the text that it draws.

use std::collections::BTreeMap;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use tokenclock_core::names::Outcome;
use tokenclock_core::telemetry::timeline::Timeline;

use crate::diagnose::report::attempt::{Attempt, LOADED_CV, STABLE_CV, completes_call};
use crate::diagnose::report::cohort::{Cohort, Dimension, OTHERS};
use crate::diagnose::report::format;
use crate::diagnose::report::log::Log;
use crate::diagnose::report::stats::{Line, median, quantile};

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
pub(super) const COLORS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(110, 110, 110),
];
pub(super) const INK: RGBColor = RGBColor(60, 70, 85);
pub(super) const GRID: RGBColor = RGBColor(232, 236, 240);
const WIDTH: u32 = 540;
const HEIGHT: u32 = 280;
const BINS: usize = 40;
const TIME_BINS: f64 = 80.0;
const MOST_DOTS: usize = 1500;

pub(super) type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

#[derive(Clone)]
pub struct Plot {
    pub title: String,
    /// None if there was nothing to draw.
    pub svg: Option<String>,
    /// Names and their CSS colours.
    pub key: Vec<(String, String)>,
}

struct Axis<'a> {
    title: &'a str,
    range: (f64, f64),
    /// None if the caller draws the ticks.
    label: Option<&'a dyn Fn(&f64) -> String>,
}

pub fn plots(log: &Log) -> Result<Vec<Plot>> {
    let completed = log.sample.iter().filter(|t| completes_call(t));
    Ok(vec![
        distribution(
            "First token",
            log.sample.iter().filter_map(Attempt::call_first_token_ms).collect(),
        )?,
        distribution(
            "Duration of completed calls",
            completed.filter_map(Attempt::call_ms).collect(),
        )?,
        first_token_by_input(log)?,
        cv_over_time(log)?,
        outcomes(log)?,
    ])
}

fn plot(
    title: &str,
    height: u32,
    has_data: bool,
    draw: impl FnOnce(&Canvas) -> Result<()>,
) -> Result<Plot> {
    let mut svg = String::new();
    if has_data {
        let canvas = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        draw(&canvas)?;
        canvas.present()?;
    }
    Ok(Plot { title: title.into(), svg: has_data.then_some(svg), key: Vec::new() })
}

pub(super) fn css(RGBColor(r, g, b): RGBColor) -> String {
    format!("rgb({r},{g},{b})")
}

pub(super) fn font() -> TextStyle<'static> {
    ("sans-serif", 14).into_font().color(&INK)
}

fn chart<'a, 'b>(canvas: &'a Canvas<'b>, x: &Axis, y: &Axis) -> Result<Chart<'a, 'b>> {
    let mut chart = ChartBuilder::on(canvas)
        .margin(8)
        .margin_right(28)
        .x_label_area_size(40)
        .y_label_area_size(66)
        .build_cartesian_2d(x.range.0..x.range.1, y.range.0..y.range.1)?;
    (chart
        .configure_mesh()
        .x_labels(if x.label.is_some() { 7 } else { 0 })
        .y_labels(6)
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(INK))
    .label_style(font())
    .x_desc(x.title)
    .y_desc(y.title)
    .x_label_formatter(x.label.unwrap_or(&f64::to_string))
    .y_label_formatter(y.label.unwrap_or(&f64::to_string))
    .draw()?;
    Ok(chart)
}

/// A histogram on a logarithmic axis, since the tail is what matters.
fn distribution(title: &str, times: Vec<f64>) -> Result<Plot> {
    let logs: Vec<_> = times.iter().map(|ms| ms.max(0.1).log10()).collect();
    let at = |q| quantile(logs.iter().copied(), q).unwrap_or(0.0);
    let (low, high) = (at(0.0) - 0.1, at(1.0) + 0.1);
    let width = (high - low) / BINS as f64;
    let mut shares = [0.0; BINS];
    logs.iter().for_each(|log| {
        shares[(((log - low) / width) as usize).min(BINS - 1)] += 1.0 / logs.len() as f64
    });
    let top = shares.into_iter().fold(0.0, f64::max) * 1.15;
    plot(title, HEIGHT, !logs.is_empty(), |canvas| {
        let x = Axis { title: "logarithmic scale", range: (low, high), label: None };
        let y = Axis {
            title: "share of calls",
            range: (0.0, top),
            label: Some(&|share| format::percent(*share)),
        };
        let mut chart = chart(canvas, &x, &y)?;
        chart.draw_series(shares.iter().enumerate().filter(|bin| *bin.1 > 0.0).map(
            |(index, share)| {
                let left = low + index as f64 * width;
                // A rare bin still gets a visible bar.
                Rectangle::new(
                    [(left, 0.0), (left + width * 0.9, share.max(top / 150.0))],
                    COLORS[0].filled(),
                )
            },
        ))?;
        for ms in round_times(low, high) {
            let (x, y) = chart.backend_coord(&(ms.log10(), 0.0));
            canvas.draw(&PathElement::new([(x, y), (x, y + 5)], INK))?;
            let centred = font().pos(Pos::new(HPos::Center, VPos::Top));
            canvas.draw(&Text::new(format::time(ms), (x, y + 9), centred))?;
        }
        for (name, q, height) in [("p50", 0.5, top), ("p95", 0.95, top * 0.93)] {
            chart.draw_series(LineSeries::new([(at(q), 0.0), (at(q), height)], INK))?;
            chart.draw_series([Text::new(name, (at(q) + width * 0.3, height), font())])?;
        }
        Ok(())
    })
}

/// Round times between two powers of ten, at most eight.
fn round_times(low: f64, high: f64) -> Vec<f64> {
    let ticks = |steps: &[f64]| -> Vec<f64> {
        let powers = (low.floor() as i32..=high as i32).map(|power| 10f64.powi(power));
        let times = powers.flat_map(|power| steps.iter().map(move |step| step * power));
        times.filter(|ms| (low..=high).contains(&ms.log10())).collect()
    };
    let choices: [&[f64]; 3] = [&[1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0], &[1.0, 2.0, 5.0], &[1.0]];
    choices.into_iter().map(ticks).find(|ticks| ticks.len() <= 8).unwrap_or_default()
}

/// The figures of the busiest backends, and those of the rest together.
fn by_backend(
    log: &Log,
    point: impl Fn(&Timeline) -> Option<(f64, f64)>,
) -> Vec<(&str, Vec<(f64, f64)>)> {
    let mut backends: Vec<(&String, &Cohort)> =
        log.segments[Dimension::Backend as usize].0.iter().collect();
    backends.sort_by_key(|(_, cohort)| std::cmp::Reverse(cohort.attempts));
    let names =
        backends.iter().map(|(name, _)| name.as_str()).take(COLORS.len() - 1).chain([OTHERS]);
    let mut series: Vec<_> = names.map(|name| (name, Vec::new())).collect();
    for t in &log.sample {
        let index = series
            .iter()
            .position(|(name, _)| *name == Dimension::Backend.of(t))
            .unwrap_or(series.len() - 1);
        series[index].1.extend(point(t));
    }
    series
}

fn key(series: &[(&str, Vec<(f64, f64)>)]) -> Vec<(String, String)> {
    let drawn = series.iter().zip(COLORS).filter(|((_, points), _)| !points.is_empty());
    drawn.map(|((name, _), color)| (format::name(name), css(color))).collect()
}

fn first_token_by_input(log: &Log) -> Result<Plot> {
    let series = by_backend(log, |t| t.uncached_tokens().zip(t.first_token_ms));
    let points: Vec<_> = series.iter().flat_map(|(_, points)| points).copied().collect();
    let line = Line::fit(&points, 0.5);
    let slope =
        line.map(|line| format!(": {} per 1,000 tokens", format::time(line.ms_per_1k_input)));
    let title = format!("First token against input size{}", slope.unwrap_or_default());
    let step = points.len().div_ceil(MOST_DOTS).max(1);
    let drawn = || series.iter().flat_map(|(_, points)| points.iter().step_by(step));
    let (right, top) = drawn()
        .fold((10.0f64, 1.0f64), |(x, y), point| (x.max(point.0 * 1.05), y.max(point.1 * 1.08)));
    let plot = plot(&title, HEIGHT, !points.is_empty(), |canvas| {
        let x = Axis {
            title: "uncached input tokens",
            range: (0.0, right),
            label: Some(&|n| format::count(*n as u64)),
        };
        let y = Axis {
            title: "from dispatch",
            range: (0.0, top),
            label: Some(&|ms| format::time(*ms)),
        };
        let mut chart = chart(canvas, &x, &y)?;
        for ((_, points), color) in series.iter().zip(COLORS) {
            chart.draw_series(
                points.iter().step_by(step).map(|at| Circle::new(*at, 2, color.mix(0.55).filled())),
            )?;
        }
        let along = line.into_iter().flat_map(|line| {
            (0..=50).map(|n| right * f64::from(n) / 50.0).map(move |x| (x, line.at(x)))
        });
        chart
            .draw_series(LineSeries::new(along.filter(|(_, ms)| (0.0..=top).contains(ms)), INK))?;
        Ok(())
    })?;
    Ok(Plot { key: key(&series), ..plot })
}

fn cv_over_time(log: &Log) -> Result<Plot> {
    let (first, last) = log.clock.asked_span().unwrap_or_default();
    let span_ms = ((last + 1 - first) as f64).max(1e3);
    let width = span_ms / TIME_BINS;
    let mut series = by_backend(log, |t| {
        let start = t.start_unix_ms.filter(|start| (first..=last).contains(start))?;
        Some(((start - first) as f64, t.gap_cv?))
    });
    for (_, points) in &mut series {
        let mut bins: BTreeMap<u64, Vec<f64>> = BTreeMap::new();
        points.drain(..).for_each(|(at, cv)| bins.entry((at / width) as u64).or_default().push(cv));
        points.extend(
            bins.into_iter()
                .filter_map(|(bin, cvs)| Some(((bin as f64 + 0.5) * width, median(cvs)?))),
        );
    }
    let highest =
        series.iter().flat_map(|(_, points)| points).map(|point| point.1).reduce(f64::max);
    // The axis counts in a unit that suits the span, so that its ticks are round.
    let (unit_ms, unit) = [(3600e3, "hours"), (60e3, "minutes")]
        .into_iter()
        .find(|unit| span_ms > 3.0 * unit.0)
        .unwrap_or((1e3, "seconds"));
    let plot = plot("Median CV of token gaps over time", HEIGHT, highest.is_some(), |canvas| {
        let (right, top) = (span_ms / unit_ms, (highest.unwrap_or(0.0) * 1.1).max(0.8));
        let title = format!("{unit} since {}", format::date(first));
        let x = Axis {
            title: &title,
            range: (0.0, right),
            label: Some(&|at| format!("{}", (at * 100.0).round() / 100.0)),
        };
        let y = Axis { title: "CV", range: (0.0, top), label: Some(&|cv| format!("{cv:.1}")) };
        let mut chart = chart(canvas, &x, &y)?;
        for ((_, points), color) in series.iter().zip(COLORS) {
            let points = || points.iter().map(|(at, cv)| (at / unit_ms, *cv));
            chart.draw_series(LineSeries::new(points(), color))?;
            chart.draw_series(points().map(|at| Circle::new(at, 2, color.filled())))?;
        }
        for (cv, words) in [(STABLE_CV, "stable under"), (LOADED_CV, "loaded over")] {
            chart.draw_series(DashedLineSeries::new([(0.0, cv), (right, cv)], 5, 4, INK.into()))?;
            chart.draw_series([Text::new(
                format!("{words} {cv}"),
                (right * 0.79, cv + top * 0.06),
                font(),
            )])?;
        }
        Ok(())
    })?;
    Ok(Plot { key: key(&series), ..plot })
}

fn outcomes(log: &Log) -> Result<Plot> {
    const ROW: i32 = 27;
    const LEFT: i32 = 210;
    const LONGEST_BAR: f64 = 200.0;
    let mut outcomes: Vec<_> = log.outcomes.0.iter().collect();
    outcomes.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let height = HEIGHT.min(ROW as u32 * outcomes.len() as u32 + 9);
    plot("Outcomes of attempts", height, true, |canvas| {
        for (top, (name, count)) in (8..height as i32 - ROW).step_by(ROW as usize).zip(outcomes) {
            let right =
                LEFT + (LONGEST_BAR * *count as f64 / log.all.attempts as f64).ceil() as i32;
            let color = match Outcome::parse(name) {
                Some(Outcome::Ok) => COLORS[2],
                Some(Outcome::Superseded) => COLORS[0],
                _ => COLORS[5],
            };
            let figures =
                format!("{} ({})", format::count(*count), format::share(*count, log.all.attempts));
            let name: String = format::printable(name).chars().take(34).collect();
            canvas.draw(&Text::new(name, (0, top + 4), font()))?;
            canvas.draw(&Rectangle::new([(LEFT, top), (right, top + 18)], color.filled()))?;
            canvas.draw(&Text::new(figures, (right + 6, top + 4), font()))?;
        }
        Ok(())
    })
}
