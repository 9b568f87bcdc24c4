//! Who has made what: the table by which a call finds the target that has its state.

use serde::{Deserialize, Serialize};

use super::keys::{BackendKey, ReplicaKey};
use super::{Namespace, Shared};
use crate::wire::StateId;

/// A full bucket drops its oldest, and a call that refers to that is one with an unknown id.
const BUCKETS: u64 = 2048;
const BUCKET_SIZE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Maker {
    pub backend: BackendKey,
    pub replica: Option<ReplicaKey>,
}

fn bucket(namespace: &Namespace, id: StateId) -> Shared<Vec<(u64, Maker)>> {
    namespace.value(&format!("makers/{}", id.hash() % BUCKETS))
}

pub fn remember(namespace: &Namespace, id: StateId, maker: Maker) {
    bucket(namespace, id).update(|entries| {
        entries.retain(|(other, _)| *other != id.hash());
        entries.truncate(BUCKET_SIZE - 1);
        entries.insert(0, (id.hash(), maker));
    });
}

pub fn find(namespace: &Namespace, id: StateId) -> Option<Maker> {
    let mut bucket = bucket(namespace, id);
    bucket.refresh();
    bucket.copy().iter().find(|(other, _)| *other == id.hash()).map(|(_, maker)| *maker)
}
