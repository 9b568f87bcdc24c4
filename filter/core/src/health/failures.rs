//! When failures amount to an outage.

use serde::{Deserialize, Serialize};

use super::Witness;
use super::evidence::{Evidence, Served};
use crate::time::{Instant, to_ms};

/// An attempt's weight falls to about a third in this time.
const MEMORY_MS: f64 = 2000.0;

/// A failure is known at once and a success only later, so at volume any three look like a row. They
/// must also be this share of recent attempts.
const LEAST_SHARE: f32 = 0.1;

/// On a backend whose traffic is returning, two failures are enough at this share.
const RELAPSE_SHARE: f32 = 0.25;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Failures {
    in_a_row: Evidence,
    /// Only a whole answer disproves failures in the middle of one.
    pub mid_stream: bool,
    /// Those since traffic began to return, in a row or not.
    relapses: Evidence,
    recent_attempts: f32,
    recent_failures: f32,
    aged: Instant,
}

impl Failures {
    pub fn is_clear(&self) -> bool {
        self.in_a_row.since().is_none()
    }

    pub fn note_attempt(&mut self, now: Instant) {
        self.age(now);
        self.recent_attempts += 1.0;
    }

    /// Says whether the backend is failing.
    pub fn add(
        &mut self,
        now: Instant,
        witness: Witness,
        served: &Served,
        returning: bool,
    ) -> bool {
        self.age(now);
        self.recent_failures += 1.0;
        self.in_a_row.add(now, witness);
        let relapses = returning && self.relapses.since().is_some();
        if returning {
            self.relapses.add(now, witness);
        }
        let reach = |share| self.recent_failures >= self.recent_attempts * share;
        (self.in_a_row.convinces(now, served) && reach(LEAST_SHARE))
            || (relapses && self.relapses.is_general(now, served) && reach(RELAPSE_SHARE))
    }

    /// A success counts against failures only if it set out after they began.
    pub fn note_success(&mut self, witness: Witness) {
        if self.in_a_row.since().is_none_or(|since| witness.dispatched >= since) {
            self.in_a_row.clear();
            self.mid_stream = false;
        }
    }

    pub fn forget_relapses(&mut self) {
        self.relapses.clear();
    }

    fn age(&mut self, now: Instant) {
        let kept = (-to_ms(now - self.aged) / MEMORY_MS).exp() as f32;
        self.recent_attempts *= kept;
        self.recent_failures *= kept;
        self.aged = self.aged.max(now);
    }
}
