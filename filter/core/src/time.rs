//! Points on a monotonic clock that the caller reads. Nothing here can overflow.

use core::ops::{Add, Sub};
use core::time::Duration;

use serde::{Deserialize, Serialize};

/// Microseconds since an origin that all workers of one proxy share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Instant(u64);

impl Instant {
    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    pub const fn from_millis(millis: u64) -> Self {
        Self(millis.saturating_mul(1000))
    }

    pub const fn as_micros(self) -> u64 {
        self.0
    }

    /// The instant `span` earlier, or the origin.
    pub fn minus(self, span: Duration) -> Self {
        Self(self.0.saturating_sub((Self(0) + span).0))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        // On wasm32, `saturating_mul` is a call that multiplies 128 bits.
        let is_huge = span.as_secs() > u64::MAX / 1_000_000;
        let micros = if is_huge { u64::MAX } else { span.as_secs() * 1_000_000 };
        Self(self.0.saturating_add(micros).saturating_add(span.subsec_micros().into()))
    }
}

/// The time since `earlier`, or zero if that is later.
impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

/// The earlier of two moments, each of which may never come.
pub fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}

/// A span in milliseconds, exact to the microsecond.
pub fn to_ms(span: Duration) -> f64 {
    (span.as_secs() as f64 * 1e6 + f64::from(span.subsec_micros())) / 1e3
}

/// A span from milliseconds. Negative values and NaN give zero.
pub fn from_ms(ms: f64) -> Duration {
    Duration::from_micros((ms * 1e3) as u64)
}
