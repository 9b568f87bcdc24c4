//! Counts and percentiles for a set of attempts, and the ways of dividing a log into such sets.

use std::collections::BTreeMap;

use serde::Serialize;
use tokenclock_core::names::{Outcome, Verdict};
use tokenclock_core::telemetry::timeline::Timeline;

use super::attempt::{Attempt, completes_call, ends_call, has_verdict, was_set_aside};
use super::stats::Distribution;

pub const UNOBSERVED: &str = "unobserved";
/// Clients choose models and tenants, so there may be any number of them.
const MOST_GROUPS: usize = 200;
pub(super) const LONGEST_NAME: usize = 300;
pub const OTHERS: &str = "(all others)";

/// An input size's upper bound, and its name.
const INPUT_BANDS: [(u64, &str); 6] = [
    (256, "0-256"),
    (1024, "256-1k"),
    (4096, "1k-4k"),
    (16_384, "4k-16k"),
    (65_536, "16k-64k"),
    (u64::MAX, "64k+"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Dimension {
    Backend,
    Model,
    Tenant,
    Region,
    InputSize,
    Streaming,
    Cache,
    ColdStart,
    Replica,
}

impl Dimension {
    pub const ALL: [Self; 9] = [
        Self::Backend,
        Self::Model,
        Self::Tenant,
        Self::Region,
        Self::InputSize,
        Self::Streaming,
        Self::Cache,
        Self::ColdStart,
        Self::Replica,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Backend => "backend",
            Self::Model => "model",
            Self::Tenant => "tenant",
            Self::Region => "region",
            Self::InputSize => "input-size",
            Self::Streaming => "streaming",
            Self::Cache => "cache",
            Self::ColdStart => "cold-start",
            Self::Replica => "replica",
        }
    }

    pub fn of(self, t: &Timeline) -> &str {
        let yes_or_no = |flag| if flag { "yes" } else { "no" };
        let value = match self {
            Self::Backend => t.backend.as_deref(),
            Self::Model => t.model.as_deref(),
            Self::Tenant => t.tenant.as_deref(),
            Self::Region => t.region.as_deref(),
            Self::InputSize => t
                .input_tokens
                .and_then(|n| INPUT_BANDS.iter().find(|band| n <= band.0))
                .map(|b| b.1),
            Self::Streaming => t.streaming.map(yes_or_no),
            // A chat template's first tokens are nearly always cached, and save nothing.
            Self::Cache => (t.cached_tokens.zip(t.input_tokens)).map(|(cached, input)| {
                if cached > 0 && cached >= input / 2 { "hit" } else { "miss" }
            }),
            Self::ColdStart => t.cold_start.map(yes_or_no),
            Self::Replica => t.replica.as_deref(),
        };
        value.unwrap_or(UNOBSERVED)
    }

    /// Where a value stands among the others, if they have an order of their own.
    pub fn rank(self, value: &str) -> Option<usize> {
        INPUT_BANDS.iter().position(|band| self == Self::InputSize && band.1 == value)
    }
}

/// What a call asked for, as far as that decides how long it takes. Where it was sent is left
/// out, since that is often the change being judged.
pub fn kind_of_work(t: &Timeline) -> String {
    let whole = if t.streaming == Some(false) { ", not streamed" } else { "" };
    [Dimension::Model.of(t), ", input ", Dimension::InputSize.of(t), whole].concat()
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Cohort {
    pub attempts: u64,
    /// Attempts with which their call ended.
    pub calls: u64,
    /// Attempts whose broken answer another took up.
    pub continued: u64,
    /// Attempts that lost to the one beside them. That is no failure.
    pub superseded: u64,
    /// Other attempts that left their call to the one beside them, mostly by failing.
    pub hedged: u64,
    pub completed: u64,
    pub completed_output_tokens: u64,
    pub timeouts: u64,
    /// As the client saw it: with queues and earlier attempts.
    pub first_token_ms: Distribution,
    /// Of completed calls, so that failing fast does not look fast.
    pub duration_ms: Distribution,
    pub gap_mean_ms: Distribution,
    pub gap_cv: Distribution,
}

impl Cohort {
    pub fn add(&mut self, t: &Timeline) {
        self.attempts += 1;
        self.timeouts += u64::from(t.timed_out());
        if completes_call(t) {
            self.completed += 1;
            self.completed_output_tokens =
                self.completed_output_tokens.saturating_add(t.output_tokens.unwrap_or(0));
            self.duration_ms.add(t.call_ms());
        }
        if ends_call(t) {
            self.calls += 1;
        } else if t.ended(Outcome::Superseded) {
            self.superseded += 1;
        } else if was_set_aside(t) {
            self.hedged += 1;
        } else if has_verdict(t, Verdict::Continued) {
            self.continued += 1;
        }
        self.first_token_ms.add(t.call_first_token_ms());
        self.gap_mean_ms.add(t.gap_mean_ms);
        self.gap_cv.add(t.gap_cv);
    }

    pub fn retries(&self) -> u64 {
        self.attempts - self.calls - self.continued - self.superseded - self.hedged
    }
}

/// A map from names in a log. The first names get their own entry, and the rest share one.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Groups<T>(pub BTreeMap<String, T>);

impl<T: Default> Groups<T> {
    pub fn update(&mut self, name: &str, change: impl FnOnce(&mut T)) {
        let name = &name[..name.floor_char_boundary(LONGEST_NAME)];
        match self.0.get_mut(name) {
            Some(group) => change(group),
            None => {
                let name = if self.0.len() < MOST_GROUPS { name } else { OTHERS };
                change(self.0.entry(name.to_owned()).or_default());
            }
        }
    }
}
