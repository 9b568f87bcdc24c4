//! What a proxy knows about a backend, and whether it counts as loaded.

mod baseline;
mod evidence;
mod failures;
mod loading;
mod signals;
mod standing;
mod window;

pub use loading::Loading;
pub use signals::Limits;
pub use standing::{Health, State};
pub use window::{Sample, Window};

use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::shared::Key;
use crate::time::Instant;

/// Rules come and go with reloads; those heard from least recently make way.
const MOST_RULES: usize = 64;

/// The attempt behind a report.
#[derive(Clone, Copy, Debug, Default)]
pub struct Witness {
    pub stream: u32,
    /// The tenant or credential, so that one client's trouble is not taken for the backend's.
    pub source: u32,
    pub dispatched: Instant,
}

#[derive(Clone, Copy, Debug)]
pub enum Report {
    /// An attempt has gone to the backend.
    Sent,
    FirstToken {
        ms: f64,
        input_tokens: u64,
        was_overdue: bool,
    },
    /// There is no first token yet, and a healthy backend would have sent it.
    Overdue {
        ms: f64,
        input_tokens: u64,
    },
    /// A window of gaps. An attempt's `first` carries its first token too: together they are its
    /// verdict as a probe.
    Gaps {
        sample: Sample,
        first: bool,
        first_token: Option<(f64, u64)>,
    },
    /// `judged` says that a window of gaps has given the verdict as a probe already.
    Completed {
        generation_ms: f64,
        first_token: Option<(f64, u64)>,
        judged: bool,
    },
    Failed {
        mid_stream: bool,
    },
    /// Retry-After, or a rate limit that is used up.
    Throttled(Duration),
    /// Input tokens by the filter's estimate, and by the backend's count.
    Usage {
        estimated: u64,
        reported: u64,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BackendHealth {
    pub last_active: Option<Instant>,
    pub loading: Option<Loading>,
    /// Reported input tokens for each estimated one.
    token_ratio: evidence::Ewma,
    rules: Vec<(Key, Health)>,
}

impl BackendHealth {
    pub fn rule(&self, rule: Key) -> Option<&Health> {
        self.rules.iter().find(|(key, _)| *key == rule).map(|(_, health)| health)
    }

    pub fn with_rule<R>(&mut self, rule: Key, change: impl FnOnce(&mut Health) -> R) -> R {
        let place = self.rules.iter().position(|(key, _)| *key == rule);
        let mut health = place.map(|place| self.rules.remove(place).1).unwrap_or_default();
        let result = change(&mut health);
        self.rules.truncate(MOST_RULES - 1);
        self.rules.insert(0, (rule, health));
        result
    }

    /// An estimate of input tokens, corrected by what this backend has reported.
    pub fn correct(&self, estimate: u64) -> u64 {
        (estimate as f64 * self.token_ratio.get().unwrap_or(1.0)).round() as u64
    }

    pub fn learn_tokens(&mut self, estimated: u64, reported: u64) {
        // In a short prompt the chat template outweighs the text. The clamp keeps a client that
        // sends images, or a backend that miscounts, from moving everyone's allowance far.
        if estimated >= 128 {
            let ratio = (reported as f64 / estimated as f64).clamp(0.5, 4.0);
            self.token_ratio.add(ratio, evidence::ALPHA);
        }
    }

    /// A backend that this proxy has never heard from may have been idle for any time.
    pub fn is_cold(&self, now: Instant, cold_after: Option<Duration>) -> bool {
        cold_after.is_some_and(|idle| self.last_active.is_none_or(|active| now - active > idle))
    }
}
