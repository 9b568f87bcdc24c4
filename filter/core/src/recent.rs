//! Counts of recent events, in constant space: an event weighs less as it grows older.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::{Instant, to_ms};

/// Recent events, and a part of them: attempts and their failures, or calls and their retries.
/// `T` is the float type in which workers share the counts.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RecentCounts<T> {
    whole: T,
    part: T,
    aged: Instant,
}

pub trait Float: Copy + Into<f64> {
    fn nearest(value: f64) -> Self;
}

impl Float for f32 {
    fn nearest(value: f64) -> Self {
        value as f32
    }
}

impl Float for f64 {
    fn nearest(value: f64) -> Self {
        value
    }
}

impl<T: Float> RecentCounts<T> {
    /// Lets the time until `now` pass. In each `memory`, an event's weight falls to about a third.
    pub fn age(&mut self, now: Instant, memory: Duration) -> &mut Self {
        let kept = (-to_ms(now - self.aged) / to_ms(memory)).exp();
        self.whole = T::nearest(self.whole() * kept);
        self.part = T::nearest(self.part() * kept);
        self.aged = self.aged.max(now);
        self
    }

    pub fn add_to_whole(&mut self) {
        self.whole = T::nearest(self.whole() + 1.0);
    }

    pub fn add_to_part(&mut self) {
        self.part = T::nearest(self.part() + 1.0);
    }

    pub fn whole(&self) -> f64 {
        self.whole.into()
    }

    pub fn part(&self) -> f64 {
        self.part.into()
    }
}
