//! When failures amount to an outage.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use super::evidence::{Evidence, Served};
use crate::fleet::report::{Failure, SampleSource};
use crate::recent::RecentCounts;
use crate::time::Instant;

/// An attempt's weight falls to about a third in this time.
const MEMORY: Duration = Duration::from_secs(2);

/// A failure is known at once and a success only later, so under heavy traffic three failures can
/// look like a row by chance. They must also be this share of recent attempts.
const LEAST_SHARE: f64 = 0.1;

/// On a backend whose traffic is returning, two failures are enough at this share.
const RELAPSE_SHARE: f64 = 0.25;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Failures {
    in_a_row: Evidence,
    /// Only a whole answer disproves failures in the middle of one.
    mid_stream: bool,
    /// Those since traffic began to return, in a row or not.
    relapses: Evidence,
    /// Attempts, and their failures.
    recent: RecentCounts<f32>,
}

impl Failures {
    pub fn is_clear(&self) -> bool {
        self.in_a_row.since().is_none()
    }

    pub fn note_attempt(&mut self, now: Instant) {
        self.recent.age(now, MEMORY).add_to_whole();
    }

    pub fn came_mid_stream(&self) -> bool {
        self.mid_stream
    }

    pub fn note_kind(&mut self, failure: Failure) {
        match failure {
            Failure::Error { mid_stream } | Failure::Other { mid_stream } => {
                self.mid_stream |= mid_stream
            }
            // The whole server has stopped, so any tokens will show that it runs again.
            Failure::Silence => self.mid_stream = false,
            Failure::Refused | Failure::Key => {}
        }
    }

    /// Says whether the backend is failing.
    pub fn add(
        &mut self,
        now: Instant,
        by: SampleSource,
        served: &Served,
        returning: bool,
    ) -> bool {
        self.recent.age(now, MEMORY).add_to_part();
        self.in_a_row.add(now, by);
        let relapses = returning && self.relapses.since().is_some();
        if returning {
            self.relapses.add(now, by);
        }
        let reach = |share| self.recent.part() >= self.recent.whole() * share;
        (self.in_a_row.is_enough(now, served) && reach(LEAST_SHARE))
            || (relapses && self.relapses.is_general(now, served) && reach(RELAPSE_SHARE))
    }

    /// A success counts against failures only if it set out after they began.
    pub fn note_success(&mut self, by: SampleSource) {
        if self.in_a_row.since().is_none_or(|since| by.dispatched >= since) {
            self.in_a_row.clear();
            self.mid_stream = false;
        }
    }

    pub fn forget_relapses(&mut self) {
        self.relapses.clear();
    }
}
