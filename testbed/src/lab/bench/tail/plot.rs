//! Each call's wait for its first token over one run, with a panel for each contender.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::score::Entry;
use super::sdk::Fate;
use super::workload::LENGTH;
use super::workload::troubles::PHASES;

const GOOD: RGBColor = RGBColor(0x1f, 0x77, 0xb4);
const BAD: RGBColor = RGBColor(0xd6, 0x27, 0x28);
const SHADE: RGBColor = RGBColor(0xee, 0xee, 0xee);
const SHORTEST_S: f64 = 0.03;
const LONGEST_S: f64 = 150.0;

/// Plots the first run of the first contender, and of its peers.
pub fn write(path: &Path, entries: &[Entry]) -> Result<()> {
    let shown = entries.iter().enumerate().filter(|(index, it)| *index == 0 || it.contender.peer);
    let shown: Vec<_> = shown.map(|(_, it)| (&it.contender, &it.runs[0])).collect();
    let page = SVGBackend::new(path, (880, 40 + 180 * shown.len() as u32)).into_drawing_area();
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
        for phase in &PHASES[1..] {
            let (from, to) = (phase.from as f64, phase.until as f64);
            chart.draw_series([Rectangle::new(
                [(from, SHORTEST_S), (to, LONGEST_S)],
                SHADE.filled(),
            )])?;
            chart.draw_series([Text::new(phase.name, (from + 0.4, 120.0), ("sans-serif", 15))])?;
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
