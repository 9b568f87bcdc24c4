//! Keeps retries to a share of recent calls, so that they cannot multiply the load of an outage.

use serde::{Deserialize, Serialize};

use crate::time::{Instant, to_ms};

/// What "recent" means: the weight of a call or a retry halves in about seven seconds.
const MEMORY_MS: f64 = 10_000.0;

/// Recent retries that are allowed however little traffic there is.
const FLOOR: f64 = 5.0;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Budget {
    calls: f64,
    retries: f64,
    at: Instant,
}

impl Budget {
    fn age(&mut self, now: Instant) {
        let kept = (-to_ms(now - self.at) / MEMORY_MS).exp();
        *self =
            Self { calls: self.calls * kept, retries: self.retries * kept, at: now.max(self.at) };
    }

    pub fn earn(&mut self, now: Instant) {
        self.age(now);
        self.calls += 1.0;
    }

    pub fn spend(&mut self, now: Instant, ratio: f64) -> bool {
        self.age(now);
        let allowed = self.retries + 1.0 <= self.calls * ratio + FLOOR;
        self.retries += f64::from(u8::from(allowed));
        allowed
    }
}
