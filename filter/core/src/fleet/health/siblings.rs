//! How a pool's healthy replicas are doing, so that one which does much worse stands out.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::store::keys::{ReplicaKey, RuleKey};
use crate::time::Instant;

const MOST: usize = 8;
const RECENT: Duration = Duration::from_secs(60);

/// A replica's averages under one rule.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    pub cv: f32,
    pub gap_ms: f32,
}

/// The replicas that have reported last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Siblings(Vec<(ReplicaKey, RuleKey, Instant, Pace)>);

impl Siblings {
    /// A replica that is not healthy has no `pace` to set.
    pub fn note(&mut self, now: Instant, replica: ReplicaKey, rule: RuleKey, pace: Option<Pace>) {
        self.0.retain(|entry| (entry.0, entry.1) != (replica, rule));
        if let Some(pace) = pace {
            self.0.truncate(MOST - 1);
            self.0.insert(0, (replica, rule, now, pace));
        }
    }

    /// The pace of the middle one among the others; of two, the slower.
    pub fn beside(&self, now: Instant, replica: ReplicaKey, rule: RuleKey) -> Option<Pace> {
        let others = || {
            let counts = move |it: &&(_, _, Instant, _)| {
                it.0 != replica && it.1 == rule && now - it.2 < RECENT
            };
            self.0.iter().filter(counts).map(|entry| entry.3)
        };
        let median = |of: fn(Pace) -> f32| {
            let is_middle = |value: &f32| {
                others().filter(|other| of(*other) <= *value).count() > others().count() / 2
            };
            others().map(of).filter(is_middle).reduce(f32::min)
        };
        Some(Pace { cv: median(|pace| pace.cv)?, gap_ms: median(|pace| pace.gap_ms)? })
    }
}
