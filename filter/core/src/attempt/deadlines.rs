//! The deadlines that are running. The earliest is the call's next wake-up.
//!
//! The table is not kept: it is filled from the state whenever it is needed, so no entry can be
//! left behind by a change of state.

use crate::time::Instant;

/// Of two that fall due together, the one that comes first here counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Deadline {
    /// `total`, from the call's first arrival.
    Total,
    /// The end of a waiter's back-off, `queue` or `model_load`.
    Look,
    /// `upload`, from the last bytes of a request that is not whole yet.
    Upload,
    /// A short pause in such an upload, after which its slot goes to others.
    IdleSlot,
    /// `first_token`, from dispatch, or from the request's last byte if that came later.
    FirstToken,
    /// `response`, from the same moment, for an answer in one piece.
    Response,
    /// `stall` or `tool_call_stall`, from the last progress.
    Stall,
    /// The end of a `rate_window`. The first starts at the first token.
    Rate,
    /// `hold`, from the call's first arrival: the client must get the headers that are kept back.
    Hold,
    /// `hedge.after`, from dispatch, or the next look for a target.
    Hedge,
    /// The next look at whether a healthy backend would have sent the first token by now.
    Overdue,
    /// The next look at which host has the request.
    Locate,
}

/// Only the earliest entry is ever asked for, so no other is kept.
#[derive(Default)]
pub struct Deadlines(Option<(Instant, Deadline)>);

impl Deadlines {
    pub fn set(&mut self, deadline: Deadline, due: Instant) {
        if self.0.is_none_or(|earliest| (due, deadline) < earliest) {
            self.0 = Some((due, deadline));
        }
    }

    pub fn earliest(&self) -> Option<(Instant, Deadline)> {
        self.0
    }
}
