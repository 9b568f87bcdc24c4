//! Slots and the queue for them, exact across workers.
//!
//! Each worker owns one row: its slots and its waiters. It rewrites the row from its own memory, so
//! nothing can leak, and the row lapses when the worker's VM dies. To admit, a worker assigns the
//! free slots to all workers' waiters in order, and starts those that are its own. The others find
//! their slots on their next tick.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use super::keys::Key;
use super::{Namespace, Shared};
use crate::names::Class;
use crate::policy::budget::Budget;
use crate::time::Instant;

/// A row that is not renewed for this long no longer counts.
pub const LEASE: Duration = Duration::from_secs(5);

/// A busy worker writes every second. After a longer break than this, it may have stood still with
/// the whole proxy, so it gives the others [`GRACE`] to renew their rows before it drops any.
const LONG_BREAK: Duration = Duration::from_secs(3);
const GRACE: Duration = Duration::from_secs(2);

/// The slots in use on a backend or a replica.
pub type Load<'a> = &'a dyn Fn(Key) -> u32;

/// An option with this tier is no choice but a condition: the slot must be on this replica. To
/// release 0.1.0 it is one more backend, which only that claim wants.
pub const ON_REPLICA: u16 = u16::MAX - 1;

/// A backend on which a request would take a slot.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotOption {
    pub backend: Key,
    /// The lowest tier with room wins, and within it the least busy backend.
    pub tier: u16,
    pub limit: u32,
    /// The slots that the request's class may take.
    pub class_limit: u32,
}

/// A request for a slot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub attempt: u32,
    pub since: Instant,
    pub class: Class,
    /// The tenant and its limit.
    pub tenant: Option<(Key, u32)>,
    /// Empty while the request waits for a model.
    pub wants: Vec<SlotOption>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot {
    pub backend: Key,
    replica: Option<Key>,
    class: Class,
    tenant: Option<Key>,
}

/// How many may wait, in all and of the claim's class.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueLimits {
    pub all: u32,
    pub class: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Admitted {
    Now(Slot),
    Queued,
    Full,
}

/// What slots are counted by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Account {
    /// Or a replica, whose slots count for its backend too.
    Backend(Key),
    Batch(Key),
    Tenant(Key),
}

/// Sorted, and without zeroes: its size is bounded by the slots in use.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Counts(Vec<(Account, u32)>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Row {
    owner: u64,
    renewed: Instant,
    taken: Counts,
    waiting: Vec<Claim>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Table {
    rows: Vec<Row>,
    budget: Budget,
}

pub struct Ledger {
    table: Shared<Table>,
    own: Row,
    /// The table was read or changed since slots were last assigned.
    changed: bool,
    last_used: Instant,
    grace_until: Instant,
}

impl Counts {
    fn get(&self, account: Account) -> u32 {
        let place = self.0.binary_search_by_key(&account, |entry| entry.0);
        place.ok().and_then(|place| self.0.get(place)).map_or(0, |entry| entry.1)
    }

    fn change(&mut self, slot: Slot, by: i32) {
        let batch = (slot.class == Class::Batch).then_some(Account::Batch(slot.backend));
        let (replica, tenant) =
            (slot.replica.map(Account::Backend), slot.tenant.map(Account::Tenant));
        let accounts = [Some(Account::Backend(slot.backend)), replica, batch, tenant];
        for account in accounts.into_iter().flatten() {
            let count = self.get(account).saturating_add_signed(by);
            match self.0.binary_search_by_key(&account, |entry| entry.0) {
                Ok(place) if count == 0 => drop(self.0.remove(place)),
                Ok(place) => self.0.get_mut(place).into_iter().for_each(|entry| entry.1 = count),
                Err(place) if count > 0 => self.0.insert(place, (account, count)),
                Err(_) => {}
            }
        }
    }
}

impl Slot {
    /// The same slot on another replica, for one that is not taken at present.
    pub(crate) fn on(self, replica: Option<Key>) -> Self {
        Self { replica, ..self }
    }
}

impl Claim {
    fn slot_on(&self, backend: Key) -> Slot {
        Slot {
            backend,
            replica: None,
            class: self.class,
            tenant: self.tenant.map(|(tenant, _)| tenant),
        }
    }

    fn best_slot(&self, taken: impl Fn(Account) -> u32) -> Option<Slot> {
        if self.tenant.is_some_and(|(tenant, limit)| taken(Account::Tenant(tenant)) >= limit) {
            return None;
        }
        let replica = self.wants.iter().find(|option| option.tier == ON_REPLICA);
        if replica.is_some_and(|replica| taken(Account::Backend(replica.backend)) >= replica.limit)
        {
            return None;
        }
        let backends = self.wants.iter().filter(|option| option.tier != ON_REPLICA);
        let with_room = backends.filter_map(|option| {
            let busy = taken(Account::Backend(option.backend));
            let class_fits = self.class == Class::Interactive
                || taken(Account::Batch(option.backend)) < option.class_limit;
            (busy < option.limit && class_fits).then_some((option, busy))
        });
        let (option, _) = with_room.min_by_key(|(option, busy)| (option.tier, *busy))?;
        Some(Slot {
            replica: replica.map(|replica| replica.backend),
            ..self.slot_on(option.backend)
        })
    }
}

impl Row {
    /// Assigns the free slots to all waiters and `newcomer`, and returns this row's share.
    fn assign_slots(&self, others: &[Row], newcomer: Option<&Claim>) -> Vec<(u32, Slot)> {
        let rows = || others.iter().chain([self]);
        let mut line: Vec<(u64, &Claim)> =
            rows().flat_map(|row| row.waiting.iter().map(|claim| (row.owner, claim))).collect();
        line.extend(newcomer.map(|claim| (self.owner, claim)));
        line.sort_unstable_by_key(|(owner, claim)| {
            (claim.class, claim.since, *owner, claim.attempt)
        });
        let (mut assigned, mut share) = (Counts::default(), Vec::new());
        for (owner, claim) in line {
            let taken = |it| rows().fold(assigned.get(it), |sum, row| sum + row.taken.get(it));
            if let Some(slot) = claim.best_slot(taken) {
                assigned.change(slot, 1);
                if owner == self.owner {
                    share.push((claim.attempt, slot));
                }
            }
        }
        share
    }

    fn start(&mut self, attempt: u32, slot: Slot) {
        self.waiting.retain(|claim| claim.attempt != attempt);
        self.taken.change(slot, 1);
    }

    fn is_live(&self, now: Instant, grace_until: Instant) -> bool {
        now - self.renewed < LEASE || now < grace_until
    }

    fn is_empty(&self) -> bool {
        self.taken.0.is_empty() && self.waiting.is_empty()
    }
}

impl Ledger {
    /// `owner` is unique to this worker's instance of the configuration.
    pub fn new(namespace: &Namespace, owner: u64) -> Self {
        Self {
            table: namespace.value("ledger"),
            own: Row { owner, ..Row::default() },
            changed: false,
            last_used: Instant::default(),
            grace_until: Instant::default(),
        }
    }

    fn note_use(&mut self, now: Instant) {
        if now - core::mem::replace(&mut self.last_used, now) > LONG_BREAK {
            self.grace_until = now + GRACE;
        }
    }

    /// Runs `change` on this worker's row, beside a table that holds only the others' live rows.
    fn transact<R>(
        &mut self,
        now: Instant,
        change: &mut dyn FnMut(&mut Row, &mut Table) -> R,
    ) -> R {
        self.note_use(now);
        let (before, grace_until) = (&self.own, self.grace_until);
        let (after, result) = self.table.update(|table| {
            table.rows.retain(|row| row.owner != before.owner && row.is_live(now, grace_until));
            let mut own = Row { renewed: now, ..before.clone() };
            let result = change(&mut own, table);
            if !own.is_empty() {
                table.rows.push(own.clone());
            }
            (own, result)
        });
        (self.own, self.changed) = (after, true);
        result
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
        self.transact(now, &mut |own, table| {
            if new_call {
                table.budget.earn(now);
            }
            own.waiting.retain(|other| other.attempt != claim.attempt);
            let share = own.assign_slots(&table.rows, Some(claim));
            if let Some(&(_, slot)) = share.iter().find(|(attempt, _)| *attempt == claim.attempt) {
                own.start(claim.attempt, slot);
                return Admitted::Now(slot);
            }
            let waiting = || table.rows.iter().chain([&*own]).flat_map(|row| &row.waiting);
            let of_class = waiting().filter(|other| other.class == claim.class).count();
            if waiting().count() >= limits.all as usize || of_class >= limits.class as usize {
                return Admitted::Full;
            }
            own.waiting.push(claim.clone());
            Admitted::Queued
        })
    }

    /// Counts a request that the filter only observes, room or not. Also gives the backend that
    /// had room for it, if one had.
    pub fn impose(&mut self, now: Instant, claim: &Claim, backend: Key) -> (Slot, Option<Key>) {
        let slot = claim.slot_on(backend);
        let would_get = self.transact(now, &mut |own, table| {
            table.budget.earn(now);
            let share = own.assign_slots(&table.rows, Some(claim));
            own.taken.change(slot, 1);
            share.iter().find(|(attempt, _)| *attempt == claim.attempt).map(|(_, it)| it.backend)
        });
        (slot, would_get)
    }

    /// Takes a slot that was given back for a while, room or not.
    pub fn take_back(&mut self, now: Instant, slot: Slot) {
        self.transact(now, &mut |own, _| own.taken.change(slot, 1));
    }

    /// Moves a slot to the replica that `choose` names, in view of the slots in use without it.
    pub(crate) fn seat(
        &mut self,
        now: Instant,
        slot: Slot,
        choose: &mut dyn FnMut(Load<'_>) -> Option<Key>,
    ) -> Slot {
        self.transact(now, &mut |own, table| {
            own.taken.change(slot, -1);
            let rows = || table.rows.iter().chain([&*own]);
            let replica =
                choose(&|key| rows().map(|row| row.taken.get(Account::Backend(key))).sum());
            let seated = Slot { replica, ..slot };
            own.taken.change(seated, 1);
            seated
        })
    }

    /// Gives a slot to the first of this worker's waiters that can have one.
    pub fn next_start(&mut self, now: Instant) -> Option<(u32, Slot)> {
        if self.own.waiting.is_empty() || !(self.table.refresh() || self.changed) {
            return None;
        }
        // Looking first spares a write, which would make every other worker look again.
        let others = self.live_rows(now).cloned().collect::<Vec<_>>();
        self.changed = false;
        self.own.assign_slots(&others, None).first()?;
        self.transact(now, &mut |own, table| {
            let (attempt, slot) = *own.assign_slots(&table.rows, None).first()?;
            own.start(attempt, slot);
            Some((attempt, slot))
        })
    }

    /// Gives back the attempt's slot, or its place in the queue.
    pub fn leave(&mut self, now: Instant, attempt: u32, slot: Option<Slot>) {
        self.transact(now, &mut |own, _| {
            own.waiting.retain(|claim| claim.attempt != attempt);
            slot.into_iter().for_each(|slot| own.taken.change(slot, -1));
        });
    }

    /// Keeps this worker's row from lapsing, and reads the others.
    pub fn renew(&mut self, now: Instant) {
        if self.own.is_empty() {
            self.note_use(now);
            self.refresh();
        } else {
            self.transact(now, &mut |_, _| ());
        }
    }

    pub fn refresh(&mut self) {
        self.changed |= self.table.refresh();
    }

    /// Pays for one retry, if the budget has room.
    pub fn spend_retry(&mut self, now: Instant, ratio: f64) -> bool {
        self.transact(now, &mut |_, table| table.budget.spend(now, ratio))
    }

    pub fn has_waiters(&self) -> bool {
        !self.own.waiting.is_empty()
    }

    fn live_rows(&self, now: Instant) -> impl Iterator<Item = &Row> {
        let rows = self.table.copy().rows.iter();
        rows.filter(move |row| row.owner != self.own.owner && row.is_live(now, self.grace_until))
    }

    /// Slots in use on a backend or a replica, as last read.
    pub fn in_flight(&self, now: Instant, backend: Key) -> u32 {
        let rows = self.live_rows(now).chain([&self.own]);
        rows.map(|row| row.taken.get(Account::Backend(backend))).sum()
    }

    /// Waiters, as last read.
    pub fn queued(&self, now: Instant) -> u32 {
        self.live_rows(now).chain([&self.own]).map(|row| row.waiting.len() as u32).sum()
    }
}
