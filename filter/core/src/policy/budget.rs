//! Keeps retries to a share of recent calls, so that they cannot multiply the load of an outage.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::recent::RecentCounts;
use crate::time::Instant;

/// What "recent" means: the weight of a call or a retry halves in about seven seconds.
const MEMORY: Duration = Duration::from_secs(10);

/// Recent retries that are allowed however little traffic there is.
const FLOOR: f64 = 5.0;

/// Recent calls, and their retries.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Budget(RecentCounts<f64>);

impl Budget {
    pub fn earn(&mut self, now: Instant) {
        self.0.age(now, MEMORY).add_to_whole();
    }

    /// Whether it has had a call or a retry lately.
    pub fn is_in_use(mut self, now: Instant) -> bool {
        let counts = self.0.age(now, MEMORY);
        counts.whole() + counts.part() > 0.1
    }

    /// Each of the `tenants` that share it has the floor.
    pub fn spend(&mut self, now: Instant, ratio: f64, tenants: u32) -> bool {
        self.spend_above(now, ratio, FLOOR * f64::from(tenants))
    }

    pub fn spend_above(&mut self, now: Instant, ratio: f64, floor: f64) -> bool {
        let counts = self.0.age(now, MEMORY);
        let allowed = counts.part() + 1.0 <= counts.whole() * ratio + floor;
        if allowed {
            counts.add_to_part();
        }
        allowed
    }
}
