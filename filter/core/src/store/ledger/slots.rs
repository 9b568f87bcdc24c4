//! What is asked of the ledger, and how slots are counted.

use serde::{Deserialize, Serialize};

use crate::names::Class;
use crate::store::keys::Key;
use crate::time::Instant;

/// The slots in use on a backend or a replica.
pub type Load<'a> = &'a dyn Fn(Key) -> u32;

/// Counting a prompt takes one more write, at its first token. A shorter one is not worth that.
const FEWEST_UNREAD: u64 = 500;
/// No model's context is longer, and a thousand such prompts still add up within a count.
const MOST_UNREAD: u64 = 1 << 21;

/// Under this key, a [`Load`] gives the tokens that a pool or a replica has yet to read.
pub fn unread_key(of: Key) -> Key {
    !of
}

/// An option with this tier is no choice but a condition: the slot must be on this replica. To
/// release 0.1.0 it is one more backend, which only that claim wants.
pub const ON_REPLICA: u16 = u16::MAX - 1;

/// Nor is one with this tier. It names the replica that has the request's prompt cached.
pub const CACHED_ON: u16 = u16::MAX - 2;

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
    /// The tokens of its prompt that its replica has yet to read.
    unread: u32,
}

/// How many may wait, in all and of the claim's class.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueLimits {
    pub all: u32,
    pub class: u32,
}

/// A claim, and what else matters if it has to wait.
#[derive(Clone, Debug, PartialEq)]
pub struct Entrant {
    pub claim: Claim,
    /// Waiters of one kind that want the same will change their minds together.
    pub kind: u64,
    /// The size of its request, which is held while it waits.
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Admitted {
    Now(Slot),
    Queued,
    Full,
}

/// What slots are counted by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Account {
    /// Or a replica, whose slots count for its backend too; or the [`unread_key`] of either.
    Backend(Key),
    Batch(Key),
    Tenant(Key),
}

/// Sorted, and without zeroes: its size is bounded by the slots in use.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Counts(Vec<(Account, u32)>);

impl Counts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, account: Account) -> u32 {
        let entry = self.0.get(self.place_of(account));
        entry.filter(|entry| entry.0 == account).map_or(0, |entry| entry.1)
    }

    pub fn change(&mut self, slot: Slot, by: i32) {
        self.add(Account::Backend(slot.backend), by);
        if slot.class == Class::Batch {
            self.add(Account::Batch(slot.backend), by);
        }
        if let Some(tenant) = slot.tenant {
            self.add(Account::Tenant(tenant), by);
        }
        if let Some(replica) = slot.replica {
            self.add(Account::Backend(replica), by);
            self.add(Account::Backend(unread_key(replica)), by * slot.unread as i32);
            self.add(Account::Backend(unread_key(slot.backend)), by * slot.unread as i32);
        }
    }

    fn add(&mut self, account: Account, by: i32) {
        let place = self.place_of(account);
        match self.0.get_mut(place).filter(|entry| entry.0 == account) {
            Some((_, count)) if count.saturating_add_signed(by) == 0 => _ = self.0.remove(place),
            Some((_, count)) => *count = count.saturating_add_signed(by),
            None if by > 0 => self.0.insert(place, (account, by.unsigned_abs())),
            None => {}
        }
    }

    /// Where its entry is, or would be.
    fn place_of(&self, account: Account) -> usize {
        self.0.partition_point(|entry| entry.0 < account)
    }
}

impl Slot {
    /// The same slot on another replica, for one that is not taken at present.
    pub(crate) fn on(self, replica: Option<Key>) -> Self {
        Self { replica, ..self }
    }

    /// The same with a prompt of this many tokens to be read.
    pub(crate) fn with_unread(self, tokens: u64) -> Self {
        let unread = if tokens < FEWEST_UNREAD { 0 } else { tokens.min(MOST_UNREAD) as u32 };
        Self { unread, ..self }
    }

    pub(crate) fn unread(self) -> u32 {
        self.unread
    }
}

impl Claim {
    pub(super) fn tenant_key(&self) -> Option<Key> {
        self.tenant.map(|(tenant, _)| tenant)
    }

    pub(super) fn slot_on(&self, backend: Key) -> Slot {
        Slot { backend, replica: None, class: self.class, tenant: self.tenant_key(), unread: 0 }
    }

    pub(super) fn meets_cache(&self, taken: impl Fn(Account) -> u32) -> bool {
        let is_free = |it: &SlotOption| taken(Account::Backend(it.backend)) < it.limit;
        self.wants.iter().any(|option| option.tier == CACHED_ON && is_free(option))
    }

    pub(super) fn best_slot(&self, taken: impl Fn(Account) -> u32) -> Option<Slot> {
        if self.tenant.is_some_and(|(tenant, limit)| taken(Account::Tenant(tenant)) >= limit) {
            return None;
        }
        let replica = self.wants.iter().find(|option| option.tier == ON_REPLICA);
        if replica.is_some_and(|replica| taken(Account::Backend(replica.backend)) >= replica.limit)
        {
            return None;
        }
        let backends =
            self.wants.iter().filter(|option| !matches!(option.tier, ON_REPLICA | CACHED_ON));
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
