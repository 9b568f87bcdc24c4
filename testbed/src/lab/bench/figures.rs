//! Rounds of a measure, and how they are shown.

use anyhow::Result;
use comfy_table::Table;

use crate::diagnose::report::stats::{median, quantile};

/// A table that can be pasted into Markdown.
pub fn table<const N: usize>(header: [&str; N]) -> Table {
    let mut table = Table::new();
    table.load_preset(comfy_table::presets::ASCII_MARKDOWN).set_header(header);
    table
}

pub const fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}

/// Measures every case once per round, starting each round one case later, so that a drift of the
/// machine favours none. Returns each case's results in the order of the rounds.
pub async fn interleave<C, T, const N: usize>(
    rounds: usize,
    cases: &[C; N],
    measure: impl AsyncFn(&C) -> Result<T>,
) -> Result<[Vec<T>; N]> {
    let mut results = [const { Vec::new() }; N];
    for round in 0..rounds {
        for index in (round..round + N).map(|turn| turn % N) {
            results[index].push(measure(&cases[index]).await?);
        }
    }
    Ok(results)
}

/// One figure over all rounds, perhaps compared with another and held to a limit.
pub struct Row {
    label: String,
    unit: &'static str,
    values: Vec<f64>,
    /// What it is compared with, and the ratio within each round.
    versus: Option<(&'static str, Vec<f64>)>,
    limit: Option<f64>,
}

impl Row {
    pub fn new(label: impl Into<String>, unit: &'static str, values: &[f64]) -> Self {
        Self { label: label.into(), unit, values: values.to_vec(), versus: None, limit: None }
    }

    pub fn versus(self, name: &'static str, base: &[f64]) -> Self {
        let ratios = self.values.iter().zip(base).map(|(value, base)| value / base).collect();
        Self { versus: Some((name, ratios)), ..self }
    }

    /// Limits the median ratio, or the median figure if there is no ratio.
    pub fn at_most(self, limit: f64) -> Self {
        Self { limit: Some(limit), ..self }
    }

    pub fn cells(&self) -> [String; 4] {
        let (judged, unit, ratio) = match &self.versus {
            Some((name, ratios)) => (ratios, "×", format!("{} {name}", spread(ratios, "×"))),
            None => (&self.values, self.unit, String::new()),
        };
        let target = self.limit.map(|limit| {
            let met = median(judged.iter().copied()).is_some_and(|median| median <= limit);
            format!("≤ {} {unit}: {}", digits(limit), verdict(met))
        });
        [self.label.clone(), spread(&self.values, self.unit), ratio, target.unwrap_or_default()]
    }
}

fn spread(values: &[f64], unit: &str) -> String {
    let at = |share| quantile(values.iter().copied(), share).map_or("-".into(), digits);
    let range =
        if values.len() > 1 { format!(" ({}–{})", at(0.0), at(1.0)) } else { String::new() };
    format!("{} {unit}{range}", at(0.5))
}

/// Three significant digits.
fn digits(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_judged_by_the_median_of_its_ratios_within_rounds() {
        let row = |limit| {
            Row::new("x", "µs", &[12.0, 22.0, 90.0])
                .versus("bare", &[10.0, 20.0, 30.0])
                .at_most(limit)
        };
        assert_eq!(
            row(1.15).cells(),
            ["x", "22.0 µs (12.0–90.0)", "1.20 × (1.10–3.00) bare", "≤ 1.15 ×: MISSED"]
        );
        assert_eq!(row(1.2).cells()[3], "≤ 1.20 ×: met");
    }

    #[tokio::test]
    async fn no_case_always_goes_first() {
        let turn = std::cell::Cell::new(0);
        let turns = interleave(3, &["a", "b"], async |_| Ok(turn.replace(turn.get() + 1))).await;
        assert_eq!(turns.unwrap(), [[0, 3, 4], [1, 2, 5]]);
    }
}
