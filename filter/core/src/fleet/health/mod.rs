//! What a proxy knows about a backend, and whether it counts as loaded.

mod baseline;
mod evidence;
mod failures;
mod loading;
mod signals;
mod standing;

pub use loading::Loading;
pub use signals::Limits;
pub use standing::{Health, State};

use core::time::Duration;

use serde::{Deserialize, Serialize};

use super::report::{Arrival, Report};
use crate::store::keys::RuleKey;
use crate::time::Instant;

/// Rules come and go with reloads; those used least recently make way.
const MOST_RULES: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BackendHealth {
    last_active: Option<Instant>,
    loading: Option<Loading>,
    /// Reported input tokens for each estimated one.
    token_ratio: evidence::Ewma,
    rules: Vec<(RuleKey, Health)>,
}

impl BackendHealth {
    /// The last word of a model load, however old.
    pub fn loading(&self) -> Option<Loading> {
        self.loading
    }

    pub fn set_loading(&mut self, now: Instant, is_loading: bool) {
        self.loading = is_loading.then(|| Loading::confirm(self.loading, now));
    }

    /// Takes the turn to test the backend under this rule, if one is due.
    pub fn take_probe(&mut self, now: Instant, rule: RuleKey, interval: Duration) -> bool {
        match self.loading.as_mut().filter(|loading| loading.is_current(now)) {
            Some(loading) => loading.take_poll(now, interval),
            None => self.with_rule(rule, |health| health.take_probe(now, interval)),
        }
    }

    /// Takes in the part of a report that holds under every rule.
    pub fn add_report(&mut self, at: Instant, report: Report) {
        match report {
            Report::Sent
            | Report::FirstToken(_, Arrival::Missing)
            | Report::Failed { .. }
            | Report::Throttled(_) => {}
            Report::Usage { estimated, reported } => self.learn_tokens(estimated, reported),
            Report::FirstToken(..) | Report::Gaps { .. } | Report::Completed { .. } => {
                self.last_active = self.last_active.max(Some(at));
            }
        }
    }

    pub fn rule(&self, rule: RuleKey) -> Option<&Health> {
        self.rules.iter().find(|(key, _)| *key == rule).map(|(_, health)| health)
    }

    pub fn with_rule<R>(&mut self, rule: RuleKey, change: impl FnOnce(&mut Health) -> R) -> R {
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

    fn learn_tokens(&mut self, estimated: u64, reported: u64) {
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
