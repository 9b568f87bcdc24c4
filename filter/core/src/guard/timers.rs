//! When each attempt next needs a look.

use std::collections::BTreeSet;

use crate::time::Instant;

#[derive(Default)]
pub struct Timers(BTreeSet<(Instant, u32)>);

impl Timers {
    /// Makes sure that the attempt is woken by `due`. A deadline that has moved later, as each token
    /// does to it, leaves the timer alone: the attempt is woken early, and sets it again then.
    pub fn wake_by(&mut self, attempt: u32, timer: &mut Option<Instant>, due: Instant) {
        if timer.is_none_or(|set| due < set) {
            self.cancel(attempt, timer);
            self.0.insert((due, attempt));
            *timer = Some(due);
        }
    }

    pub fn cancel(&mut self, attempt: u32, timer: &mut Option<Instant>) {
        if let Some(set) = timer.take() {
            self.0.remove(&(set, attempt));
        }
    }

    pub fn earliest(&self) -> Option<Instant> {
        self.0.first().map(|(due, _)| *due)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<u32> {
        let &timer = self.0.first().filter(|(due, _)| *due <= now)?;
        self.0.remove(&timer);
        Some(timer.1)
    }
}
