//! When each call next needs a look.

use std::collections::BTreeSet;

use crate::time::Instant;

#[derive(Default)]
pub struct Timers(BTreeSet<(Instant, u32)>);

impl Timers {
    /// Makes sure that the call is woken by `due`. A deadline that has moved later, as each token
    /// does to it, leaves the timer alone: the call is woken early, and sets it again then.
    pub fn wake_by(&mut self, call: u32, timer: &mut Option<Instant>, due: Instant) {
        if timer.is_none_or(|set| due < set) {
            self.cancel(call, timer);
            self.0.insert((due, call));
            *timer = Some(due);
        }
    }

    pub fn cancel(&mut self, call: u32, timer: &mut Option<Instant>) {
        if let Some(set) = timer.take() {
            self.0.remove(&(set, call));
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
