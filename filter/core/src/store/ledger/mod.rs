//! Slots and the queue for them, exact across workers.
//!
//! Each worker owns one row: its slots and its waiters. It rewrites the row from its own memory, so
//! nothing can leak, and the row lapses when the worker's VM dies. To admit, a worker assigns the
//! free slots to all workers' waiters in order, starts those that are its own, and wakes the others.

mod lines;
mod order;
mod slots;
mod table;

pub use slots::{Admitted, Claim, Entrant, Load, ON_REPLICA, QueueLimits, Slot, SlotOption};
pub(crate) use slots::{CACHED_ON, unread_key};
pub(crate) use table::Table;

use core::time::Duration;

use self::lines::{Line, Lines};
use self::order::{Room, Scene};
use self::slots::{Account, Counts};
use self::table::{Front, Row};
use super::keys::Key;
use super::{Namespace, Shared};
use crate::names::Class;
use crate::time::Instant;

/// A row that is not renewed for this long no longer counts.
pub const LEASE: Duration = Duration::from_secs(5);

/// A busy worker writes every second. After a longer break than this, it may have stood still with
/// the whole proxy, so it gives the others [`GRACE`] to renew their rows before it drops any.
const LONG_BREAK: Duration = Duration::from_secs(3);
const GRACE: Duration = Duration::from_secs(2);

pub struct Ledger {
    namespace: Namespace,
    table: Shared<Table>,
    owner: u64,
    bell: Option<u32>,
    taken: Counts,
    lines: Lines,
    /// The table was read or changed since slots were last assigned.
    changed: bool,
    last_used: Instant,
    grace_until: Instant,
}

/// What one try at a change works on. `table` has only the other workers' live rows. Another try may
/// follow, with a new copy of `taken` but with the same `lines`.
struct Draft<'a> {
    table: &'a mut Table,
    owner: u64,
    taken: &'a mut Counts,
    lines: &'a mut Lines,
}

impl Draft<'_> {
    fn scene(&self) -> Scene<'_> {
        let front = |line| Front { owner: self.owner, claim: Line::head(line), size: line.size() };
        Scene::new(self.table, self.taken, self.lines.all().iter().map(front))
    }
}

impl Ledger {
    /// `owner` is unique to this worker's instance of the configuration.
    pub fn new(namespace: &Namespace, owner: u64) -> Self {
        Self {
            namespace: namespace.clone(),
            table: namespace.value("ledger"),
            owner,
            bell: None,
            taken: Counts::default(),
            lines: Lines::default(),
            changed: false,
            last_used: Instant::default(),
            grace_until: Instant::default(),
        }
    }

    /// Other workers ring this when one of its waiters can start. Says whether it is a new one.
    pub(crate) fn set_bell(&mut self, bell: Option<u32>) -> bool {
        core::mem::replace(&mut self.bell, bell) != bell
    }

    /// Whether the others know of its bell.
    pub(crate) fn can_be_rung(&self) -> bool {
        self.bell.is_some() && self.table.copy().queue.bell_of(self.owner) == self.bell
    }

    /// Asks for a slot, or changes the options of a claim that waits already. A claim that is
    /// `new_call` earns retry budget.
    pub fn claim(
        &mut self,
        now: Instant,
        claim: &Claim,
        limits: QueueLimits,
        new_call: bool,
    ) -> Admitted {
        self.enter(
            now,
            &Entrant { claim: claim.clone(), kind: 0, bytes: 0 },
            limits,
            u64::MAX,
            new_call,
        )
    }

    /// As [`Self::claim`], in a queue whose requests may add up to `most_bytes`.
    pub(crate) fn enter(
        &mut self,
        now: Instant,
        entrant: &Entrant,
        limits: QueueLimits,
        most_bytes: u64,
        new_call: bool,
    ) -> Admitted {
        let claim = &entrant.claim;
        self.lines.remove(claim.attempt, true);
        self.transact(now, &mut |draft| {
            if new_call {
                draft.table.budget.earn(now);
            }
            draft.lines.remove(claim.attempt, false);
            let scene = draft.scene();
            if let Some(slot) = scene.slot_for(draft.owner, claim) {
                draft.taken.change(slot, 1);
                return Admitted::Now(slot);
            }
            match scene.room_for(entrant, limits, most_bytes) {
                Room::Free => {}
                Room::Instead(tenant, class) => draft.table.queue.debts.push((tenant, class)),
                Room::None => return Admitted::Full,
            }
            draft.lines.add(entrant);
            Admitted::Queued
        })
    }

    /// Counts a request that the filter only observes, room or not. Also gives the backend that
    /// had room for it, if one had.
    pub fn impose(&mut self, now: Instant, claim: &Claim, backend: Key) -> (Slot, Option<Key>) {
        let slot = claim.slot_on(backend);
        let would_get = self.transact(now, &mut |draft| {
            draft.table.budget.earn(now);
            let would_get = draft.scene().slot_for(draft.owner, claim);
            draft.taken.change(slot, 1);
            would_get
        });
        (slot, would_get.map(|slot| slot.backend))
    }

    /// Takes a slot that was given back for a while, room or not.
    pub fn take_back(&mut self, now: Instant, slot: Slot) {
        self.transact(now, &mut |draft| draft.taken.change(slot, 1));
    }

    /// Exchanges a slot for the one that `choose` gives, in view of the slots in use without it.
    pub(crate) fn exchange(
        &mut self,
        now: Instant,
        slot: Slot,
        choose: &mut dyn FnMut(Load<'_>) -> Slot,
    ) -> Slot {
        self.transact(now, &mut |draft| {
            draft.taken.change(slot, -1);
            let load = |key| {
                let account = Account::Backend(key);
                draft.table.taken(account).saturating_add(draft.taken.get(account))
            };
            let chosen = choose(&load);
            draft.taken.change(chosen, 1);
            chosen
        })
    }

    /// Gives a slot to the first of this worker's waiters that can have one.
    pub fn next_start(&mut self, now: Instant) -> Option<(u32, Slot)> {
        if self.lines.is_empty() || !(self.table.refresh() || self.changed) {
            return None;
        }
        self.changed = false;
        // Looking first spares a write, which would make every other worker look again.
        if !self.could_start(now) {
            return None;
        }
        let mut started: Option<Entrant> = None;
        self.transact(now, &mut |draft| {
            started.take().iter().for_each(|entrant| draft.lines.add(entrant));
            let own = draft.scene().starts().find(|(front, _)| front.owner == draft.owner);
            let (attempt, tenant, slot) =
                own.map(|(it, slot)| (it.claim.attempt, it.claim.tenant_key(), slot))?;
            started = draft.lines.remove(attempt, false);
            draft.taken.change(slot, 1);
            tenant.into_iter().for_each(|tenant| draft.table.queue.note_turn(tenant));
            Some((attempt, slot))
        })
    }

    /// Takes out one of this worker's waiters whose place has been given to another tenant.
    pub(crate) fn next_pushed_out(&mut self, now: Instant) -> Option<u32> {
        let debtor = |lines: &Lines, table: &Table| {
            let mut debts = table.queue.debts.iter().enumerate();
            debts.find_map(|(place, (tenant, class))| Some((place, lines.newest(*tenant, *class)?)))
        };
        debtor(&self.lines, self.table.copy())?;
        let mut pushed_out: Option<Entrant> = None;
        self.transact(now, &mut |draft| {
            pushed_out.take().iter().for_each(|entrant| draft.lines.add(entrant));
            let (place, attempt) = debtor(draft.lines, draft.table)?;
            draft.table.queue.debts.remove(place);
            pushed_out = draft.lines.remove(attempt, false);
            Some(attempt)
        })
    }

    /// Has the heads of this many of its lines look at their choices again, in turn.
    pub(crate) fn mark_stale(&mut self, lines: usize) {
        self.lines.mark_stale(lines);
    }

    /// A waiter that should look at its choices again.
    pub(crate) fn next_stale(&mut self) -> Option<u32> {
        self.lines.take_stale()
    }

    /// Gives back the attempt's slot, or its place in the queue.
    pub fn leave(&mut self, now: Instant, attempt: u32, slot: Option<Slot>) {
        self.lines.remove(attempt, false);
        self.transact(now, &mut |draft| {
            slot.into_iter().for_each(|slot| draft.taken.change(slot, -1))
        });
    }

    /// Keeps this worker's row from lapsing, and reads the others.
    pub fn renew(&mut self, now: Instant) {
        if self.taken.is_empty() && self.lines.is_empty() {
            self.note_use(now);
            self.refresh();
        } else {
            self.transact(now, &mut |_| ());
        }
    }

    pub fn refresh(&mut self) {
        self.changed |= self.table.refresh();
    }

    /// Pays for one retry, if the budget has room.
    pub fn spend_retry(&mut self, now: Instant, ratio: f64) -> bool {
        self.spend_retry_among(now, ratio, 1)
    }

    /// The same, where this many tenants each have the retries that any traffic is allowed.
    pub(crate) fn spend_retry_among(&mut self, now: Instant, ratio: f64, tenants: u32) -> bool {
        self.transact(now, &mut |draft| draft.table.budget.spend(now, ratio, tenants))
    }

    pub fn has_waiters(&self) -> bool {
        !self.lines.is_empty()
    }

    /// Slots in use on a backend or a replica, as last read.
    pub fn in_flight(&self, now: Instant, backend: Key) -> u32 {
        let others = self.live_rows(now).map(|row| row.taken.get(Account::Backend(backend)));
        others.fold(self.taken.get(Account::Backend(backend)), u32::saturating_add)
    }

    /// Waiters, as last read.
    pub fn queued(&self, now: Instant) -> u32 {
        let table = self.table.copy();
        let sizes = |row| {
            let unshown = Class::ALL.iter().map(move |class| table.unshown(row, *class));
            table.fronts(row).map(|front| front.size).chain(unshown)
        };
        let own = self.lines.all().iter().map(Line::size);
        self.live_rows(now).flat_map(sizes).chain(own).map(|size| size.count).sum()
    }

    fn live_rows(&self, now: Instant) -> impl Iterator<Item = &Row> {
        let rows = self.table.copy().rows.iter();
        rows.filter(move |row| row.owner != self.owner && is_live(row, now, self.grace_until))
    }

    fn could_start(&mut self, now: Instant) -> bool {
        let (owner, grace_until) = (self.owner, self.grace_until);
        let mut table = self.table.copy().clone();
        table.keep_rows(|row| row.owner != owner && is_live(row, now, grace_until));
        let draft =
            Draft { table: &mut table, owner, taken: &mut self.taken, lines: &mut self.lines };
        draft.scene().starts().any(|(front, _)| front.owner == owner)
    }

    fn note_use(&mut self, now: Instant) {
        if now - core::mem::replace(&mut self.last_used, now) > LONG_BREAK {
            self.grace_until = now + GRACE;
        }
    }

    fn transact<R>(&mut self, now: Instant, change: &mut dyn FnMut(&mut Draft<'_>) -> R) -> R {
        self.note_use(now);
        let (owner, bell, grace_until) = (self.owner, self.bell, self.grace_until);
        let (before, lines) = (&self.taken, &mut self.lines);
        let (after, result) = self.table.update(|table| {
            table.keep_rows(|row| row.owner != owner && is_live(row, now, grace_until));
            let mut taken = before.clone();
            let result = change(&mut Draft { table, owner, taken: &mut taken, lines });
            table.add_row(
                Row { owner, renewed: now, taken: taken.clone(), waiting: Vec::new() },
                lines,
                bell,
            );
            (taken, result)
        });
        (self.taken, self.changed) = (after, true);
        self.wake_others();
        result
    }

    fn wake_others(&self) {
        let (table, none) = (self.table.copy(), Counts::default());
        if table.rows.iter().all(|row| row.owner == self.owner || row.waiting.is_empty()) {
            return;
        }
        let mut woken = vec![self.owner];
        for owner in Scene::new(table, &none, core::iter::empty()).to_wake() {
            if !woken.contains(&owner) {
                woken.push(owner);
                table.queue.bell_of(owner).into_iter().for_each(|bell| self.namespace.ring(bell));
            }
        }
    }
}

fn is_live(row: &Row, now: Instant, grace_until: Instant) -> bool {
    now - row.renewed < LEASE || now < grace_until
}
