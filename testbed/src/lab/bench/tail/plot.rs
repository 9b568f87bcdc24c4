//! Each call's wait for its first token over one run, with a panel for each contender.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::contenders::Contender;
use super::score::Run;
use super::sdk::Fate;
use super::workload::{LENGTH, TROUBLES};

const GOOD: RGBColor = RGBColor(0x1f, 0x77, 0xb4);
const BAD: RGBColor = RGBColor(0xd6, 0x27, 0x28);
const SHADE: RGBColor = RGBColor(0xee, 0xee, 0xee);
const SHORTEST_S: f64 = 0.01;
const LONGEST_S: f64 = 150.0;

/// Plots the first contender and its peers.
pub fn write(path: &Path, contenders: &[Contender], runs: &[Run]) -> Result<()> {
    let all = contenders.iter().zip(runs).enumerate();
    let shown = all.filter(|(index, (contender, _))| *index == 0 || contender.peer);
    let shown: Vec<_> = shown.map(|(_, pair)| pair).collect();
    let page = SVGBackend::new(path, (880, 40 + 220 * shown.len() as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    let title = "Wait for the first token. Dot: answered in budget. Cross: late or failed; at 30 s, no token.";
    let panels = page.titled(title, ("sans-serif", 18))?.split_evenly((shown.len(), 1));
    for (panel, (contender, run)) in panels.iter().zip(shown) {
        let mut chart = ChartBuilder::on(panel)
            .caption(&contender.name, ("sans-serif", 18))
            .margin(8)
            .x_label_area_size(22)
            .y_label_area_size(50)
            .build_cartesian_2d(0.0..LENGTH.as_secs_f64(), (SHORTEST_S..LONGEST_S).log_scale())?;
        for (trouble, when) in TROUBLES {
            let (from, to) = (when.start as f64, when.end as f64);
            chart.draw_series([Rectangle::new(
                [(from, SHORTEST_S), (to, LONGEST_S)],
                SHADE.filled(),
            )])?;
            chart.draw_series([Text::new(
                trouble.as_str(),
                (from + 0.4, 120.0),
                ("sans-serif", 15),
            )])?;
        }
        let seconds = |value: &f64| format!("{value} s");
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 14))
            .x_label_formatter(&seconds)
            .y_label_formatter(&seconds)
            .draw()?;
        let points = |in_budget| {
            let calls =
                run.calls.iter().filter(move |call| (call.fate == Fate::InBudget) == in_budget);
            calls.map(|call| (call.at_s, call.wait_s().max(SHORTEST_S)))
        };
        chart.draw_series(points(true).map(|point| Circle::new(point, 2, GOOD.filled())))?;
        chart.draw_series(points(false).map(|point| Cross::new(point, 3, BAD.stroke_width(2))))?;
    }
    Ok(page.present()?)
}
