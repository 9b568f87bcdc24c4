//! One try at one backend. Start at `life.rs`, which has its whole life; the other files are the
//! parts that it owns in one state or another.
//!
//! An attempt knows nothing of the client, of retries or of observe mode. It tells the fleet what it
//! sees, and returns events to its call, which decides what follows.

pub(crate) mod answer;
pub(crate) mod deadlines;
pub(crate) mod fault;
pub(crate) mod life;
mod overdue;
pub(crate) mod placement;
mod rate;
mod reporter;
mod running;
pub(crate) mod throttle;
pub(crate) mod waiting;
mod window;

pub use crate::released::attempt::*;

use core::time::Duration;

use crate::fleet::Fleet;
use crate::request::Request;
use crate::store::calls::CallRecord;
use crate::time::Instant;

/// What a call lends its attempt for each event.
pub(crate) struct Context<'a> {
    pub now: Instant,
    /// All the time for which the worker has stood still, since it began.
    pub stood_still: Duration,
    pub request: &'a Request,
    /// The call's history before this attempt.
    pub past: &'a CallRecord,
    pub fleet: &'a mut Fleet,
    pub random: &'a mut fastrand::Rng,
}

impl Context<'_> {
    /// When the call's `total` runs out.
    pub fn total_due(&self) -> Instant {
        self.past.arrived + self.request.total()
    }
}
