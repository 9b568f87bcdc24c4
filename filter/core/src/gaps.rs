//! The gaps between a stream's tokens: their mean and their coefficient of variation (CV).
//!
//! The filter and the testbed both measure with this, so they agree on what a CV is.

use core::time::Duration;

use crate::time::Instant;

/// Tokens this close to an arrival belong to it: one decode step can span two reads.
const SAME_ARRIVAL_MICROS: u64 = 1000;

/// The silence before an arrival, and how many tokens it brought.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Gap {
    pub micros: u64,
    pub tokens: u32,
}

/// Turns token times into gaps. The wait for the first token is not a gap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrivals {
    last: Option<Instant>,
    in_first: bool,
}

impl Arrivals {
    /// Notes `tokens` seen at `now`. Tokens that join the previous arrival give a gap of zero
    /// length, and those of the first arrival give none.
    pub fn note(&mut self, now: Instant, tokens: u32) -> Option<Gap> {
        let Some(last) = self.last else {
            *self = Self { last: Some(now), in_first: true };
            return None;
        };
        let micros = now.as_micros().saturating_sub(last.as_micros());
        if micros <= SAME_ARRIVAL_MICROS {
            return (!self.in_first).then_some(Gap { micros: 0, tokens });
        }
        *self = Self { last: Some(now), in_first: false };
        Some(Gap { micros, tokens })
    }
}

/// Running statistics over gaps, in constant space.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GapStats {
    count: u32,
    tokens: u32,
    sum: f64,
    sum_of_squares: f64,
    longest: u64,
}

impl GapStats {
    pub fn add(&mut self, gap: Gap) {
        self.tokens = self.tokens.saturating_add(gap.tokens);
        if gap.micros > 0 {
            let micros = gap.micros as f64;
            self.count = self.count.saturating_add(1);
            self.sum += micros;
            self.sum_of_squares += micros * micros;
            self.longest = self.longest.max(gap.micros);
        }
    }

    /// The number of gaps.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The mean gap per token, in milliseconds.
    pub fn mean_ms(&self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / f64::from(self.tokens.max(1)) / 1e3)
    }

    /// The population standard deviation of the gaps, in milliseconds. It takes two gaps.
    pub fn deviation_ms(&self) -> Option<f64> {
        let count = f64::from(self.count);
        let mean = self.sum / count;
        (self.count > 1).then(|| (self.sum_of_squares / count - mean * mean).max(0.0).sqrt() / 1e3)
    }

    /// The standard deviation of the gaps between arrivals over their mean.
    pub fn cv(&self) -> Option<f64> {
        Some(self.deviation_ms()? * 1e3 * f64::from(self.count) / self.sum)
    }

    pub fn longest(&self) -> Option<Duration> {
        (self.count > 0).then(|| Duration::from_micros(self.longest))
    }
}
