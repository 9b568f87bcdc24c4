//! What a failed attempt leaves for the next one, which may run under another configuration.

use core::marker::PhantomData;
use core::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::keys::{BackendKey, CallKey, Key};
use super::{Namespace, Shared};
use crate::names::Verdict;
use crate::time::Instant;

/// A record lives from a marked reply to the retry, which is milliseconds. A full bucket drops its
/// oldest, and that call goes on as one with no record.
const BUCKETS: u64 = 256;
const BUCKET_SIZE: usize = 32;
const LIFETIME: Duration = Duration::from_secs(30);

/// A fact about a call that the layout has no field for. It is stored among the barred backends,
/// under a name that no backend can have, so a release that does not know it passes it over.
#[derive(Clone, Copy, Debug)]
pub enum Mark {
    /// A backend has refused the output cap that the filter added.
    CapRefused,
    /// A failed response had CORS headers, which are on their own shelf.
    HasCors,
}

impl Mark {
    pub fn key(self) -> BackendKey {
        BackendKey::of(match self {
            Self::CapRefused => "cap refused",
            Self::HasCors => "has cors",
        })
    }
}

/// The history of a call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallRecord {
    pub arrived: Instant,
    /// Attempts that have failed. Polls of a loading backend are not among them.
    pub failed: u32,
    /// Backends and replicas.
    pub tried: Vec<Key>,
    /// Those that this call must not go to again, and its marks.
    pub barred: Vec<Key>,
    pub failed_over: bool,
    /// When the call began to wait for a model.
    pub awaits_model_since: Option<Instant>,
    /// What was decided after the last attempt, where to go next, and when. A retry on a sibling is
    /// stored as a failover to its own backend, since release 0.1.0 has no word for it.
    pub verdict: Option<Verdict>,
    pub next: Option<Key>,
    pub not_before: Instant,
}

impl CallRecord {
    pub(crate) fn has_tried(&self, backend: BackendKey) -> bool {
        self.tried.contains(&backend.into())
    }

    pub(crate) fn bars(&self, backend: BackendKey) -> bool {
        self.barred.contains(&backend.into())
    }

    pub(crate) fn has(&self, mark: Mark) -> bool {
        self.bars(mark.key())
    }

    /// The keys of the replicas that its next attempt should keep clear of, among others.
    pub(crate) fn avoids(&self) -> &[Key] {
        match self.verdict {
            Some(Verdict::Failover) => &self.tried,
            _ if self.failed > 0 => &self.barred,
            _ => &[],
        }
    }

    pub(crate) fn goes_next_to(&self, backend: BackendKey) -> bool {
        self.next == Some(backend.into())
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry<T> {
    id: CallKey,
    written: Instant,
    value: T,
}

/// Where calls leave one kind of thing.
pub(crate) struct Shelf<T> {
    name: &'static str,
    holds: PhantomData<T>,
}

pub(crate) const RECORDS: Shelf<CallRecord> = Shelf { name: "calls", holds: PhantomData };
/// The CORS headers of a failed response, by name.
pub(crate) const CORS: Shelf<Vec<(String, String)>> = Shelf { name: "cors", holds: PhantomData };

impl<T: Clone + Serialize + DeserializeOwned> Shelf<T> {
    pub fn leave(&self, namespace: &Namespace, now: Instant, id: CallKey, value: &T) {
        self.bucket(namespace, id).update(|entries| {
            entries.retain(|entry| entry.id != id && now - entry.written < LIFETIME);
            entries.truncate(BUCKET_SIZE - 1);
            entries.insert(0, Entry { id, written: now, value: value.clone() });
        });
    }

    pub fn take(&self, namespace: &Namespace, id: CallKey) -> Option<T> {
        self.bucket(namespace, id).update(|entries| {
            let place = entries.iter().position(|entry| entry.id == id)?;
            Some(entries.remove(place).value)
        })
    }

    fn bucket(&self, namespace: &Namespace, id: CallKey) -> Shared<Vec<Entry<T>>> {
        let id = Key::from(id);
        namespace.value(&format!("{}/{}", self.name, (id ^ (id >> 32)) % BUCKETS))
    }
}
