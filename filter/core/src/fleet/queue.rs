//! When a worker attends to its waiters. Between those times they cost nothing, however many they are.

use core::time::Duration;

use crate::guard::Wake;
use crate::store::ledger::Ledger;
use crate::time::Instant;

/// How often a worker that cannot be woken looks for slots that other workers have given back.
pub const QUEUE_POLL: Duration = Duration::from_millis(5);

/// This often, the heads of this many lines look whether health has changed their choices.
const LOOK: Duration = Duration::from_millis(50);
const LINES_PER_LOOK: usize = 8;

/// The most waiters that look in that time, so that a long queue moves without taking a whole core.
const WAITERS_PER_LOOK: u8 = 32;

/// One that only moves to another line gains nothing by haste, so it counts as this many more.
const SURCHARGE: u8 = 7;

/// Once one has changed its choice, all lines look, but no more often than this.
const LOOK_AT_ALL: Duration = Duration::from_millis(500);

/// After this many waiters the worker takes a break, so that its open streams flow on.
const BURST: u8 = 16;
const BREAK: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Rounds {
    due: Option<Instant>,
    next_look: Instant,
    next_look_at_all: Instant,
    have_looked: u8,
    in_burst: u8,
}

impl Rounds {
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Something may have changed for the waiters.
    pub fn hurry(&mut self, now: Instant, ledger: &Ledger) {
        if self.due.is_none() {
            self.next_look = now + LOOK;
        }
        let is_on_break = self.in_burst == BURST;
        self.due = ledger.has_waiters().then(|| self.due.filter(|_| is_on_break).unwrap_or(now));
    }

    pub fn note_change_of_mind(&mut self, now: Instant, ledger: &mut Ledger, still_waits: bool) {
        if still_waits {
            self.have_looked = self.have_looked.saturating_add(SURCHARGE);
        }
        if now >= self.next_look_at_all {
            self.next_look_at_all = now + LOOK_AT_ALL;
            ledger.mark_stale(usize::MAX);
        }
    }

    /// The next waiter that has something to do.
    pub fn next(&mut self, now: Instant, ledger: &mut Ledger) -> Option<(u32, Wake)> {
        self.due.filter(|due| *due <= now)?;
        self.in_burst %= BURST;
        if now >= self.next_look {
            (self.next_look, self.have_looked) = (now + LOOK, 0);
            ledger.mark_stale(LINES_PER_LOOK);
        }
        let woken = (ledger.next_start(now).map(|(attempt, slot)| (attempt, Wake::Slot(slot))))
            .or_else(|| Some((ledger.next_pushed_out(now)?, Wake::PushedOut)))
            .or_else(|| Some((self.next_to_look(ledger)?, Wake::Look)));
        self.in_burst = if woken.is_some() { self.in_burst + 1 } else { 0 };
        self.due = match woken {
            Some(_) if self.in_burst == BURST => Some(now + BREAK),
            Some(_) => Some(now),
            None if !ledger.has_waiters() => None,
            None if ledger.can_be_rung() => Some(self.next_look),
            None => Some(self.next_look.min(now + QUEUE_POLL)),
        };
        woken
    }

    fn next_to_look(&mut self, ledger: &mut Ledger) -> Option<u32> {
        let waiter = (self.have_looked < WAITERS_PER_LOOK).then(|| ledger.next_stale())??;
        self.have_looked += 1;
        Some(waiter)
    }
}
