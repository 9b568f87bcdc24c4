//! Cuts a stream's gaps into windows of one size, because CV grows with the window.

use core::time::Duration;

use crate::fleet::report::{Measure, Pauses, Sample};
use crate::gaps::{Gap, GapStats};

const SIZE: usize = 32;

/// Fewer gaps than this say nothing.
const FEWEST: usize = 4;

/// A deviation this small is the proxy's own scheduling, however short the gaps are.
const NOISE_MS: f64 = 5.0;

const LONG_PAUSE_MICROS: u32 = 500_000;

#[derive(Clone, Debug, Default)]
pub struct Window {
    micros: [u32; SIZE],
    tokens: [u16; SIZE],
    len: usize,
    sampled: bool,
}

impl Window {
    /// Gives a sample each time the window fills.
    pub fn add(&mut self, gap: Gap) -> Option<Sample> {
        let tokens = u16::try_from(gap.tokens).unwrap_or(u16::MAX);
        if gap.micros == 0 {
            let joined = self.tokens.get_mut(self.len.checked_sub(1)?)?;
            *joined = joined.saturating_add(tokens);
            return None;
        }
        *self.micros.get_mut(self.len)? = u32::try_from(gap.micros).unwrap_or(u32::MAX);
        *self.tokens.get_mut(self.len)? = tokens;
        self.len += 1;
        if self.len == SIZE { self.sample() } else { None }
    }

    /// The whole of a stream that was too short to fill a window.
    pub fn finish(&mut self) -> Option<Sample> {
        if self.sampled || self.len < FEWEST { None } else { self.sample() }
    }

    fn sample(&mut self) -> Option<Sample> {
        let len = core::mem::take(&mut self.len);
        let gaps = self.micros.get(..len)?;
        self.sampled = true;
        let [whole, early, late] = [0..len, 0..len / 2, len / 2..len].map(|part| {
            let mut stats = GapStats::default();
            for (&micros, &tokens) in gaps.iter().zip(&self.tokens).take(part.end).skip(part.start)
            {
                stats.add(Gap { micros: micros.into(), tokens: tokens.into() });
            }
            stats
        });
        let measure = |of: fn(&GapStats) -> Option<f64>| {
            Some(Measure { whole: of(&whole)?, better_half: of(&early)?.min(of(&late)?) })
        };
        let micros = gaps.iter().map(|gap| u64::from(*gap)).sum();
        let (cv, gap_ms) = (measure(cv_above_noise)?, measure(GapStats::mean_ms)?);
        let halting = gaps.iter().filter(|gap| **gap >= LONG_PAUSE_MICROS).count() > 1;
        let (span, pauses) = (Duration::from_micros(micros), pauses(gaps));
        Some(Sample { cv, gap_ms, span, halting, pauses, ..Sample::default() })
    }
}

/// Pauses may be most of a window, so its usual gap is taken from among the shorter ones.
fn pauses(gaps: &[u32]) -> Pauses {
    let mut sorted = [u32::MAX; SIZE];
    sorted.iter_mut().zip(gaps).for_each(|(place, gap)| *place = *gap);
    let usual = f64::from(*sorted.select_nth_unstable(gaps.len() / 4).1) / 1e3;
    let long =
        gaps.iter().map(|gap| f64::from(*gap) / 1e3).filter(|ms| *ms > 2.0 * usual + NOISE_MS);
    long.fold(Pauses::default(), |sum, ms| Pauses {
        count: sum.count + 1,
        lost_ms: sum.lost_ms + ms - usual,
    })
}

/// The CV, with a mean of at least twice the noise: gaps of 1 and 5 ms are not jitter to a reader.
fn cv_above_noise(stats: &GapStats) -> Option<f64> {
    Some(stats.cv()?.min(stats.deviation_ms()? / (2.0 * NOISE_MS)))
}
