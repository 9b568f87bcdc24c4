//! How one worker goes back to a backend that has throttled it.
//!
//! When the pause is over, all the calls that have waited would go at once, and be throttled again.

use core::time::Duration;

use super::report::Report;
use crate::time::Instant;

/// The time between calls starts as the pause, up to this, and shrinks with each call.
const LONGEST: Duration = Duration::from_secs(1);
const SHRINKS_TO: f64 = 0.8;
const NEGLIGIBLE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Pacing {
    next: Instant,
    spacing: Duration,
}

impl Pacing {
    pub fn note(&mut self, now: Instant, report: Report) {
        match report {
            Report::Throttled(pause) => self.spacing = pause.min(LONGEST),
            Report::Sent if self.spacing >= NEGLIGIBLE => {
                self.next = now + self.spacing;
                self.spacing = crate::time::from_ms(crate::time::to_ms(self.spacing) * SHRINKS_TO);
            }
            _ => {}
        }
    }

    pub fn is_too_soon(&self, now: Instant) -> bool {
        now < self.next
    }
}
