//! Percentiles in bounded memory, and a line fit that outliers cannot move.

use hdrhistogram::Histogram;
use serde::{Serialize, Serializer};

/// Up to this many values are kept as they are.
const MOST_EXACT: usize = 1024;
/// The histogram holds whole numbers, and timelines keep three decimals.
const SCALE: f64 = 1e3;

/// Values that are not negative. Percentiles are exact for few, and within 1% for many.
#[derive(Clone, Debug, Default)]
pub struct Distribution {
    exact: Vec<f64>,
    histogram: Option<Histogram<u32>>,
    count: u64,
    sum: f64,
}

impl Distribution {
    pub fn add(&mut self, value: Option<f64>) {
        let Some(value) = value else { return };
        self.count += 1;
        self.sum += value;
        let Some(histogram) = &mut self.histogram else {
            self.exact.push(value);
            if self.exact.len() > MOST_EXACT {
                let mut histogram = Histogram::new(2).expect("two digits is a valid precision");
                std::mem::take(&mut self.exact)
                    .into_iter()
                    .for_each(|value| record(&mut histogram, value));
                self.histogram = Some(histogram);
            }
            return;
        };
        record(histogram, value);
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn sum(&self) -> f64 {
        self.sum
    }

    pub fn quantile(&self, q: f64) -> Option<f64> {
        match &self.histogram {
            Some(histogram) => {
                Some(histogram.median_equivalent(histogram.value_at_quantile(q)) as f64 / SCALE)
            }
            None => quantile(self.exact.iter().copied(), q),
        }
    }
}

fn record(histogram: &mut Histogram<u32>, value: f64) {
    // Only a value near `u64::MAX` is refused, and the reader lets none through.
    let _ = histogram.record((value * SCALE).round() as u64);
}

impl Serialize for Distribution {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let [p50, p95, p99] = [0.5, 0.95, 0.99].map(|q| self.quantile(q));
        serde_json::json!({ "observed": self.count, "p50": p50, "p95": p95, "p99": p99 })
            .serialize(serializer)
    }
}

/// The smallest value that the share `q` of the values do not exceed.
pub fn quantile(values: impl IntoIterator<Item = f64>, q: f64) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    let last = values.len().checked_sub(1)?;
    let rank = ((q * values.len() as f64).ceil() as usize).saturating_sub(1).min(last);
    Some(*values.select_nth_unstable_by(rank, f64::total_cmp).1)
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (count, sum) =
        values.into_iter().fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value));
    (count > 0.0).then(|| sum / count)
}

/// The same as [`quantile`], for pairs of a value and its weight.
pub fn weighted_quantile(mut values: Vec<(f64, f64)>, q: f64) -> Option<f64> {
    values.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    // The factor keeps rounding in the sums from passing over an exact rank.
    let mut left = q * values.iter().map(|(_, weight)| weight).sum::<f64>() * (1.0 - 1e-9);
    values.into_iter().find_map(|(value, weight)| {
        left -= weight;
        (left <= 0.0).then_some(value)
    })
}

/// First-token time as a function of input tokens.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Line {
    pub base_ms: f64,
    pub ms_per_1k_input: f64,
}

impl Line {
    /// The rising line that the share `q` of the (tokens, milliseconds) points lie under. There is
    /// none if the sizes are too much alike to show a slope.
    pub fn fit(points: &[(f64, f64)], q: f64) -> Option<Self> {
        let size = |q| quantile(points.iter().map(|point| point.0), q);
        let (small, large) = (size(0.01)?, size(0.99)?);
        if points.len() < 4 || large < 2.0 * small || large - small < 100.0 {
            return None;
        }
        let through = |ms_per_1k_input: f64| {
            let base_ms =
                quantile(points.iter().map(|(tokens, ms)| ms - ms_per_1k_input * tokens / 1e3), q);
            Self { base_ms: base_ms.unwrap_or(0.0), ms_per_1k_input }
        };
        let loss = |line: Self| -> f64 {
            points
                .iter()
                .map(|(tokens, ms)| ms - line.at(*tokens))
                .map(|over| (q * over).max((q - 1.0) * over))
                .sum()
        };
        // Quantile regression. Its loss is convex in the slope, so a ternary search finds the best.
        let slowest = quantile(points.iter().map(|point| point.1), 1.0)?;
        let (mut low, mut high) = (0.0, 2e3 * slowest / (large - small));
        while high - low > 1e-3 + high * 1e-5 {
            let third = (high - low) / 3.0;
            if loss(through(low + third)) <= loss(through(high - third)) {
                high -= third;
            } else {
                low += third;
            }
        }
        Some(through(low))
    }

    pub fn at(self, tokens: f64) -> f64 {
        self.base_ms + self.ms_per_1k_input * tokens / 1e3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_exact_for_few_values_and_close_for_many() {
        let mut values = Distribution::default();
        (1..=100).for_each(|n| values.add(Some(f64::from(n))));
        assert_eq!(
            [0.5, 0.95, 1.0].map(|q| values.quantile(q)),
            [Some(50.0), Some(95.0), Some(100.0)]
        );
        (101..=100_000).for_each(|n| values.add(Some(f64::from(n))));
        assert!((values.quantile(0.95).unwrap() / 95_000.0 - 1.0).abs() < 0.01);
        assert!(values.exact.is_empty());
    }

    #[test]
    fn a_fit_ignores_requests_that_also_queued() {
        let point = |n: u32| {
            (
                f64::from(n * 100),
                40.0 + f64::from(n * 25) + if n.is_multiple_of(4) { 9000.0 } else { 0.0 },
            )
        };
        let line = Line::fit(&(1..=40).map(point).collect::<Vec<_>>(), 0.5).unwrap();
        assert!(
            (line.ms_per_1k_input - 250.0).abs() < 0.1 && (line.base_ms - 40.0).abs() < 0.5,
            "{line:?}"
        );
    }

    #[test]
    fn one_size_has_no_slope() {
        assert!(
            Line::fit(&[(500.0, 10.0), (510.0, 90.0), (520.0, 200.0), (530.0, 400.0)], 0.5)
                .is_none()
        );
    }
}
