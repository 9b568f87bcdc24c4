//! Watches for a first token that is later than a healthy backend's, though its deadline has not passed.
//!
//! A backend with a long queue sends no first tokens to judge it by, and a deadline may be minutes.

use core::time::Duration;

use crate::fleet::report::Arrival;

/// Most first tokens come before the first look, and so cost nothing here.
const LOOK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub struct OverdueWatch {
    /// How long into the wait the next look is. `None` when there is nothing more to see.
    look_after: Option<Duration>,
    was_overdue: bool,
}

/// What a look has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    InTime,
    NewlyOverdue,
    StillOverdue,
}

impl OverdueWatch {
    pub fn new() -> Self {
        Self { look_after: Some(LOOK), was_overdue: false }
    }

    pub fn look_after(&self) -> Option<Duration> {
        self.look_after
    }

    /// `patience` is the longest wait that shows no load, if that is known.
    pub fn look(&mut self, waited: Duration, patience: Option<Duration>) -> Finding {
        self.look_after = None;
        match patience {
            None => Finding::InTime,
            Some(patience) if waited <= patience => {
                self.look_after = Some(patience + Duration::from_millis(1));
                Finding::InTime
            }
            Some(_) if core::mem::replace(&mut self.was_overdue, true) => Finding::StillOverdue,
            Some(_) => Finding::NewlyOverdue,
        }
    }

    /// Asks for another look at an overdue token. They grow rarer as the wait goes on.
    pub fn look_again(&mut self, waited: Duration) {
        self.look_after = Some(waited + LOOK.max(waited / 8));
    }

    /// How a first token that comes now is reported.
    pub fn arrival(&self) -> Arrival {
        if self.was_overdue { Arrival::Late } else { Arrival::InTime }
    }
}
