//! What a failed attempt leaves for the next one, which may run under another configuration.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Key, Shared, Space};
use crate::names::Verdict;
use crate::time::Instant;

/// A record lives from a marked reply to the retry, which is milliseconds. A full bucket drops its
/// oldest, and that call goes on as one with no record.
const BUCKETS: u64 = 256;
const BUCKET_SIZE: usize = 32;
const LIFETIME: Duration = Duration::from_secs(30);

/// The history of a call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub arrived: Instant,
    /// Attempts that have failed. Polls of a loading backend are not among them.
    pub failed: u32,
    pub tried: Vec<Key>,
    /// Backends that this call must not go to again.
    pub barred: Vec<Key>,
    pub failed_over: bool,
    /// When the call began to wait for a model.
    pub awaits_model_since: Option<Instant>,
    /// What was decided after the last attempt, where to go next, and when.
    pub verdict: Option<Verdict>,
    pub next: Option<Key>,
    pub not_before: Instant,
}

#[derive(Serialize, Deserialize)]
struct Record {
    id: Key,
    written: Instant,
    call: Call,
}

fn bucket(space: &Space, id: Key) -> Shared<Vec<Record>> {
    space.value(&format!("calls/{}", (id ^ (id >> 32)) % BUCKETS))
}

pub fn leave(space: &Space, now: Instant, id: Key, call: &Call) {
    bucket(space, id).update(|records| {
        records.retain(|record| record.id != id && now - record.written < LIFETIME);
        records.truncate(BUCKET_SIZE - 1);
        records.insert(0, Record { id, written: now, call: call.clone() });
    });
}

pub fn take(space: &Space, id: Key) -> Option<Call> {
    bucket(space, id).update(|records| {
        let place = records.iter().position(|record| record.id == id)?;
        Some(records.remove(place).call)
    })
}
