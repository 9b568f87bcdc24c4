//! When each deadline falls due.

use core::time::Duration;

use super::answer::Answer;
use super::{Action, Attempt, Phase};
use crate::guard::Guard;
use crate::names::Outcome;
use crate::time::Instant;

/// How long an error's body is waited for, to tell what kind of error it is.
const ERROR_BODY: Duration = Duration::from_secs(1);

/// The part of a client's read timeout for which its response may be held.
const OF_READ_TIMEOUT: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Clock {
    Total,
    /// A waiter's next look at its choices and its own deadlines.
    Look,
    FirstToken,
    Overdue,
    Stall,
    Rate,
    Hold,
}

impl Attempt {
    pub(super) fn total(&self) -> Duration {
        self.rule.deadlines.total.min(self.request.budget.unwrap_or(Duration::MAX))
    }

    pub(super) fn total_due(&self) -> Instant {
        self.call.arrived + self.total()
    }

    pub(super) fn first_token_limit(&self) -> Duration {
        if let Some(waited) = self.overdue.gave_way {
            return waited;
        }
        let deadlines = &self.rule.deadlines;
        let loading = if self.cold { deadlines.model_load } else { Duration::ZERO };
        deadlines.first_token_for(self.input_tokens, self.own_first_token).saturating_add(loading)
    }

    pub(super) fn stall_limit(&self) -> Duration {
        let deadlines = &self.rule.deadlines;
        let quiet = self.answer.as_ref().is_some_and(|answer| answer.reader.in_quiet_work());
        if quiet { deadlines.tool_call_stall } else { deadlines.stall }
    }

    /// The clock that the next output must beat.
    fn output_clock(&self) -> Option<(Instant, Clock)> {
        let first_token = || self.asked + self.first_token_limit();
        let Some(answer) = &self.answer else {
            return self.streams().then(|| (first_token(), Clock::FirstToken));
        };
        let stall = answer.last_progress.map(|progress| progress + self.stall_limit());
        match (answer.first_token, stall) {
            _ if answer.error_body.is_some() => {
                Some((stall.unwrap_or(answer.headers_at + self.stall_limit()), Clock::Stall))
            }
            _ if !answer.streams() => None,
            (Some(_), Some(stall)) if answer.has_events() => Some((stall, Clock::Stall)),
            // Its first bytes may only open the stream, with the real first token still to come.
            (Some(_), Some(stall)) => Some((stall.max(first_token()), Clock::Stall)),
            (_, Some(stall)) if answer.reader.ended() => Some((stall, Clock::Stall)),
            // A backend that shows it is working, say on a search, has not missed anything yet.
            (_, stall) => Some((stall.unwrap_or_default().max(first_token()), Clock::FirstToken)),
        }
    }

    fn rate_clock(&self, answer: &Answer) -> Option<(Instant, Clock)> {
        self.rule.deadlines.min_tokens_per_second?;
        let runs = answer.has_events() && !answer.reader.in_quiet_work() && !answer.reader.ended();
        let (since, _) = answer.rate.filter(|_| runs)?;
        Some((since + self.rule.deadlines.rate_window, Clock::Rate))
    }

    pub(super) fn hold_due(&self, answer: &Answer) -> Instant {
        if answer.error_body.is_some() {
            return answer.headers_at + ERROR_BODY;
        }
        let patience = self.request.read_timeout.map(|timeout| timeout.mul_f64(OF_READ_TIMEOUT));
        self.call.arrived + self.rule.deadlines.hold.min(patience.unwrap_or(Duration::MAX))
    }

    fn earliest(&self) -> Option<(Instant, Clock)> {
        let answer = self.answer.as_deref();
        let others = match self.phase {
            Phase::Over => return None,
            // What is only observed is never cut, so after a first outcome nothing is left to time.
            _ if !self.enforces() && self.outcome.is_some() => return None,
            Phase::Reading => [None, None],
            Phase::Waiting => [Some((self.waiting.next_look, Clock::Look)), None],
            Phase::Sent => [self.output_clock(), None],
            Phase::Held => [self.output_clock(), answer.map(|it| (self.hold_due(it), Clock::Hold))],
            Phase::Committed => [self.output_clock(), answer.and_then(|it| self.rate_clock(it))],
        };
        let sooner = |best: (Instant, Clock), other: (Instant, Clock)| {
            if other.0 < best.0 { other } else { best }
        };
        let overdue = self.dispatched.and_then(|_| self.overdue_look());
        let others = others.into_iter().chain([overdue.map(|due| (due, Clock::Overdue))]);
        Some(others.flatten().fold((self.total_due(), Clock::Total), sooner))
    }

    pub(super) fn set_timer(&mut self, guard: &mut Guard) {
        match self.earliest() {
            Some((due, _)) => guard.timers.wake_by(self.id, &mut self.timer, due),
            None => guard.timers.cancel(self.id, &mut self.timer),
        }
    }

    pub(super) fn check_clocks(&mut self, guard: &mut Guard, now: Instant) -> Option<Action> {
        let (_, clock) = self.earliest().filter(|(due, _)| *due <= now)?;
        let erring = self.answer.as_ref().is_some_and(|answer| answer.error_body.is_some());
        match clock {
            Clock::Look => self.look(guard, now),
            _ if erring && self.phase == Phase::Held => Some(self.judge_error(guard, now)),
            Clock::Hold => Some(self.commit(guard, now, Vec::new())),
            Clock::Total => self.expire(guard, now, Outcome::TotalTimeout),
            Clock::FirstToken => self.expire(guard, now, Outcome::FirstTokenTimeout),
            Clock::Overdue => self.check_overdue(guard, now),
            Clock::Stall => self.expire(guard, now, Outcome::StallTimeout),
            Clock::Rate if self.kept_pace(now) => None,
            Clock::Rate => self.expire(guard, now, Outcome::SlowStream),
        }
    }

    /// Judges the rate window that has just ended, and starts the next.
    fn kept_pace(&mut self, now: Instant) -> bool {
        let deadlines = &self.rule.deadlines;
        let ended = self.answer.as_mut().and_then(|answer| answer.rate.replace((now, 0)));
        // Rounded down, or a stream exactly at the floor would fail by where the window falls.
        let floor = deadlines.min_tokens_per_second.unwrap_or(0.0);
        let least = (floor * deadlines.rate_window.as_secs_f64()) as u64;
        ended.is_none_or(|(_, tokens)| tokens >= least)
    }
}
