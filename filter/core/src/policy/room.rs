//! How much a replica can take on, and how much it has.
//!
//! A count of calls hides their sizes. A GPU reads prompts one after another, so a call that is sent
//! behind 50,000 unread tokens waits for seconds, however many slots are free.

use crate::config::{Backend, Rule};
use crate::store::keys::{Key, ReplicaKey};
use crate::store::ledger::{Load, unread_key};

/// This many unread tokens weigh as much as one call.
const TOKENS_PER_CALL: u32 = 1000;

/// The limits of each replica in a pool, for the calls of one rule.
#[derive(Clone, Copy)]
pub struct Room {
    pub slots: u32,
    /// With more unread tokens, the replica's free slots are closed.
    most_unread: u32,
}

impl Room {
    /// A call that would spend half its `first_token` behind other prompts does better in the queue,
    /// from which it can still go anywhere. Only a replica with `slots` is known to be one server.
    pub fn of(backend: &Backend, rule: &Rule) -> Self {
        let limits = &rule.deadlines;
        let thousands = limits.first_token.div_duration_f64(limits.first_token_per_1k_input) / 2.0;
        match backend.max_concurrent_per_replica {
            Some(slots) => Self { slots, most_unread: (thousands * 1e3) as u32 },
            None => Self { slots: u32::MAX, most_unread: u32::MAX },
        }
    }

    /// Whether the operator has said how long prompts may take. If not, no cache is given up for them.
    pub fn limits_unread(&self) -> bool {
        self.most_unread < u32::MAX
    }

    /// The slots of a replica that no new call can have.
    pub fn taken(&self, load: Load<'_>, replica: ReplicaKey) -> u32 {
        let is_closed = self.limits_unread() && unread(load, replica) > self.most_unread;
        load(replica.into()).max(if is_closed { self.slots } else { 0 })
    }

    /// The most slots that can be closed in a pool. It spares a look at each replica.
    pub fn most_closed(&self, load: Load<'_>, pool: Key) -> u32 {
        (load(unread_key(pool)) / self.most_unread.max(1)).saturating_mul(self.slots)
    }
}

/// The uncached prompt tokens of the streams that a replica has, and has sent no first token for.
pub fn unread(load: Load<'_>, replica: ReplicaKey) -> u32 {
    load(unread_key(replica.into()))
}

/// Those tokens, as a number of calls.
pub fn unread_calls(load: Load<'_>, replica: ReplicaKey) -> u32 {
    unread(load, replica) / TOKENS_PER_CALL
}
