//! Observe mode: a call is timed and judged as if it were enforced, but nothing is done to it.
//!
//! Whatever would change a request or its response has to pass this gate. Attempts, the fleet and
//! the policies do not know that it exists.

use crate::config::{Rule, WhenObserving};
use crate::names::Mode;

#[derive(Clone, Copy, Debug)]
pub struct Gate {
    /// From 0 to 1: decides whether the call is among a rule's `enforce_percent`.
    enforce_draw: Option<f64>,
    mode: Mode,
}

impl Gate {
    /// A call that the relay has taken must be seen through, whatever a reload has changed.
    pub const OPEN: Self = Self { enforce_draw: None, mode: Mode::Enforce };

    pub fn new(enforce_draw: f64, rule: &Rule) -> Self {
        Self { enforce_draw: Some(enforce_draw), mode: Mode::Observe }.under(rule)
    }

    /// The gate as it would be if this rule applied.
    pub fn under(self, rule: &Rule) -> Self {
        let Some(enforce_draw) = self.enforce_draw else { return self };
        let is_in_share = enforce_draw * 100.0 < rule.enforce_percent;
        Self { mode: if is_in_share { rule.mode } else { Mode::Observe }, ..self }
    }

    pub fn mode(self) -> Mode {
        self.mode
    }

    pub fn is_open(self) -> bool {
        self.mode == Mode::Enforce
    }

    /// Whether the call gets its backend and that backend's model from this rule. Even an observed
    /// one may, since it must reach the model that it asks for.
    pub fn routes(self, rule: &Rule) -> bool {
        let routing = &rule.routing;
        self.is_open()
            || (routing.when_observing == WhenObserving::Preferred && !routing.prefer.is_empty())
    }

    /// What an enforced call does or gets. An observed one gets nothing.
    pub fn pass<T>(self, effect: impl FnOnce() -> Option<T>) -> Option<T> {
        if self.is_open() { effect() } else { None }
    }
}
