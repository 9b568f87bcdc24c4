//! Joins attempts into calls, and keeps the slowest.

use std::collections::VecDeque;

use tokenclock_core::telemetry::timeline::Timeline;

use super::attempt::{Attempt, ends_call, was_set_aside};

const MOST_KEPT: usize = 10;
/// Attempts that wait for the one that ends their call. A retried one that drops out is still
/// counted in that attempt's `earlier_attempts_ms`.
const MOST_OPEN: usize = 4096;

/// The attempts of one call, in order. There is at least one.
#[derive(Clone, Debug)]
pub struct Call(pub Vec<Timeline>);

impl Call {
    /// Sorts attempts into calls, in the order in which those first appear.
    pub fn join(attempts: Vec<Timeline>) -> Vec<Self> {
        let mut calls: Vec<Self> = Vec::new();
        for attempt in attempts {
            // A client may use one request id for many calls, so a number seen before starts
            // another.
            let fits = |call: &&mut Self| {
                call.0.iter().all(|t| same_call(t, &attempt) && t.attempt != attempt.attempt)
            };
            match calls.iter_mut().rev().find(fits) {
                Some(call) => call.0.push(attempt),
                None => calls.push(Self(vec![attempt])),
            }
        }
        calls.iter_mut().for_each(|call| call.0.sort_by_key(|t| t.attempt));
        calls
    }

    /// The attempt with which the call ended, or else the last to start.
    pub fn last(&self) -> &Timeline {
        self.0.iter().rfind(|t| ends_call(t)).unwrap_or(&self.0[self.0.len() - 1])
    }

    pub fn duration_ms(&self) -> f64 {
        self.last().call_ms().unwrap_or(0.0)
    }

    pub fn id(&self) -> &str {
        let last = self.last();
        last.request_id.as_deref().or(last.call_id.as_deref()).unwrap_or("(no id)")
    }
}

fn same_call(a: &Timeline, b: &Timeline) -> bool {
    a.call_id == b.call_id
        && (a.call_id.is_some() || (a.request_id.is_some() && a.request_id == b.request_id))
}

#[derive(Debug, Default)]
pub struct Slowest {
    /// The slowest first.
    pub calls: Vec<Call>,
    open: VecDeque<Timeline>,
}

impl Slowest {
    pub fn add(&mut self, t: &Timeline) {
        if !ends_call(t) {
            // The attempt beside a short answer may be logged after it.
            let lacks_it = |call: &&mut Call| {
                was_set_aside(t)
                    && call.0.iter().all(|it| same_call(it, t) && it.attempt != t.attempt)
            };
            if let Some(Call(attempts)) = self.calls.iter_mut().find(lacks_it) {
                attempts.insert(attempts.partition_point(|it| it.attempt < t.attempt), t.clone());
                return;
            }
            if self.open.len() == MOST_OPEN {
                self.open.pop_front();
            }
            self.open.push_back(t.clone());
            return;
        }
        let Some(duration) = t.call_ms() else { return };
        let place = self.calls.partition_point(|call| call.duration_ms() >= duration);
        if place < MOST_KEPT {
            let belongs = |open: &&Timeline| {
                (open.attempt < t.attempt || was_set_aside(open)) && same_call(open, t)
            };
            let others = self.open.iter().rev().filter(belongs);
            let mut attempts: Vec<_> = [t].into_iter().chain(others).cloned().collect();
            attempts.sort_by_key(|t| t.attempt);
            attempts.dedup_by_key(|t| t.attempt);
            self.calls.insert(place, Call(attempts));
            self.calls.truncate(MOST_KEPT);
        }
    }
}
