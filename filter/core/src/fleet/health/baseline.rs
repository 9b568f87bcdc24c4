//! What is normal for a backend. It moves slowly, so that creeping load cannot become the norm.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::{Instant, to_ms};

/// A baseline starts as the median of this many streams, so a first, cold one does not set it.
const SEEDS: usize = 3;

/// For this long, and at least this many samples, it is their mean: the first seconds of traffic
/// meet an empty backend, and are faster than normal. After that it drifts.
const YOUTH: Duration = Duration::from_secs(300);
const YOUTH_SAMPLES: u32 = 30;
const DRIFT_MS: f64 = 3_600_000.0;

/// The most time that one sample can stand for.
const LONGEST_STEP_MS: f64 = 60_000.0;

/// Upper bounds of the input sizes that have a first-token baseline each.
const BANDS: [u64; 5] = [256, 1024, 4096, 16_384, 65_536];

/// A time, and the input size at which it was seen.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Point {
    ms: f32,
    tokens: f32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Baseline {
    seeds: Vec<(u32, Point)>,
    point: Option<Point>,
    samples: u32,
    born: Instant,
    at: Instant,
}

impl Baseline {
    pub fn ms(&self) -> Option<f64> {
        self.point.map(|point| point.ms.into())
    }

    pub fn is_tentative(&self) -> bool {
        self.samples < YOUTH_SAMPLES
    }

    /// A sample that is over its limit still moves the baseline, but only at the slow pace.
    pub fn learn(&mut self, now: Instant, stream: u32, ms: f64, tokens: u64, over_limit: bool) {
        let sample = Point { ms: ms as f32, tokens: tokens as f32 };
        let step_ms = to_ms(now - core::mem::replace(&mut self.at, now)).min(LONGEST_STEP_MS);
        let Some(point) = &mut self.point else {
            if self.seeds.iter().all(|(other, _)| *other != stream) {
                let place = self.seeds.partition_point(|(_, seed)| seed.ms < sample.ms);
                self.seeds.insert(place, (stream, sample));
            }
            if self.seeds.len() == SEEDS {
                self.point = core::mem::take(&mut self.seeds).get(SEEDS / 2).map(|seed| seed.1);
                (self.samples, self.born) = (SEEDS as u32, now);
            }
            return;
        };
        let mut weight = (step_ms / DRIFT_MS) as f32;
        if (self.samples < YOUTH_SAMPLES || now - self.born < YOUTH) && !over_limit {
            self.samples = self.samples.saturating_add(1);
            weight = weight.max(1.0 / self.samples as f32);
        }
        point.ms += (sample.ms.min(point.ms * 4.0 + 1.0) - point.ms) * weight;
        point.tokens += (sample.tokens - point.tokens) * weight;
    }

    /// The best figure so far, even before there is a baseline.
    fn provisional(&self) -> Option<Point> {
        self.point.or(self.seeds.first().map(|seed| seed.1))
    }
}

/// First-token baselines by input size.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BySize([Baseline; BANDS.len() + 1]);

impl BySize {
    pub fn is_known(&self) -> bool {
        self.0.iter().any(|band| band.point.is_some())
    }

    pub fn band_mut(&mut self, tokens: u64) -> Option<&mut Baseline> {
        self.0.get_mut(BANDS.partition_point(|&bound| bound < tokens))
    }

    /// The most that is normal for this size: past what was measured, time may grow in proportion.
    pub fn normal_ms(&self, tokens: u64) -> Option<f64> {
        let points = self.0.iter().filter_map(|band| band.point);
        let own = self.0.get(BANDS.partition_point(|&bound| bound < tokens))?.point;
        let scaled = |it: Point| it.ms * (tokens as f32 / it.tokens.max(1.0)).max(1.0);
        let ms = match around(points, tokens as f32) {
            (_, Some(below), Some(above)) => between(below, above, tokens as f32),
            (_, Some(below), None) => scaled(below),
            (_, None, above) => above?.ms,
        };
        Some(ms.max(own.map_or(0.0, |own| own.ms)).into())
    }

    /// What measurements suggest for this size: past them, the slope of the last two.
    pub fn expected_ms(&self, tokens: u64) -> Option<f64> {
        let points = self.0.iter().filter_map(Baseline::provisional);
        let ms = match around(points, tokens as f32) {
            (_, Some(below), Some(above)) => between(below, above, tokens as f32),
            // Two sizes that are close together give no slope worth extending.
            (Some(earlier), Some(below), None) if below.tokens > 2.0 * earlier.tokens => {
                between(earlier, below, tokens as f32).max(below.ms)
            }
            (_, below, above) => below.or(above)?.ms,
        };
        Some(ms.into())
    }
}

/// The two points at or below a size, and the one above it.
fn around(
    points: impl Iterator<Item = Point>,
    tokens: f32,
) -> (Option<Point>, Option<Point>, Option<Point>) {
    let (mut earlier, mut below) = (None, None);
    for point in points {
        if point.tokens > tokens {
            return (earlier, below, Some(point));
        }
        (earlier, below) = (below, Some(point));
    }
    (earlier, below, None)
}

fn between(from: Point, to: Point, tokens: f32) -> f32 {
    from.ms + (to.ms - from.ms) * (tokens - from.tokens) / (to.tokens - from.tokens).max(1.0)
}
