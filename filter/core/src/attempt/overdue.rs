//! A first token that is later than a healthy backend's, though its deadline has not passed.
//!
//! A backend with a long queue sends no first tokens to judge it by, and a deadline may be minutes.

use core::time::Duration;

use super::{Action, Attempt, Phase};
use crate::guard::Guard;
use crate::health::Report;
use crate::names::{Outcome, Verdict};
use crate::retry::Fault;
use crate::time::{Instant, to_ms};

/// Most first tokens come before the first look, and so cost nothing here.
const LOOK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub struct Overdue {
    /// How long after the request the next look is. `None` when there is nothing more to see.
    look_after: Option<Duration>,
    pub reported: bool,
    /// The wait at which the attempt gave way to another.
    pub gave_way: Option<Duration>,
}

impl Default for Overdue {
    fn default() -> Self {
        Self { look_after: Some(LOOK), reported: false, gave_way: None }
    }
}

impl Attempt {
    pub(super) fn overdue_look(&self) -> Option<Instant> {
        let after = self.overdue.look_after?;
        let silent =
            self.answer.as_ref().is_none_or(|it| it.has_events() && it.last_progress.is_none());
        let waits = silent && self.streams() && self.scanner.is_none() && self.is_warm();
        waits.then(|| self.asked + after)
    }

    pub(super) fn check_overdue(&mut self, guard: &mut Guard, now: Instant) -> Option<Action> {
        let (waited, input_tokens) = (now - self.asked, self.estimated_input());
        self.overdue.look_after = None;
        let backend = guard.backends.get(self.backend?)?;
        let patience = backend.first_token_patience(&self.rule, input_tokens)?;
        if waited <= patience {
            self.overdue.look_after = Some(patience + Duration::from_millis(1));
            return None;
        }
        if !core::mem::replace(&mut self.overdue.reported, true) {
            self.report(guard, now, Report::Overdue { ms: to_ms(waited), input_tokens });
            guard.backends.flush();
        }
        if !self.rule.retry.early_failover || !self.enforces() || self.phase == Phase::Committed {
            return None;
        }
        let least = guard.backends.get(self.backend?)?.health_under(&self.rule)?.least_wait(now);
        if waited >= least && self.foresee(guard, now, Fault::MissedFirstToken) == Verdict::Failover
        {
            self.overdue.gave_way = Some(waited);
            return self.expire(guard, now, Outcome::FirstTokenTimeout);
        }
        self.overdue.look_after = Some(waited + LOOK.max(waited / 8));
        None
    }
}
