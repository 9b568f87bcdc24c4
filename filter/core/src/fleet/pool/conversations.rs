//! The latest conversations in a pool, from which a prompt's affinity key follows.
//!
//! Calls that share a prefix should share a replica, unless so many do that they would swamp it: a
//! system prompt that everyone uses is soon cached everywhere. So the key is the shortest beginning
//! of the prompt that is not that common. Proxies see the same mix, and so agree on it.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::store::Shared;
use crate::store::keys::ReplicaKey;
use crate::time::Instant;

const REMEMBERED: usize = 256;

/// Once the list is full, one conversation more or less changes nothing, so it may be this stale.
const STALE: Duration = Duration::from_millis(500);

/// What a call shows of its conversation.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    /// Hashes of ever longer beginnings of its prompt, or else the one hash of its name.
    pub prefixes: &'a [u64],
    pub is_named: bool,
    pub input_tokens: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Conversation {
    /// The latest turn's prefixes, cut to a size at which a few are confused, to no great harm.
    prefixes: Vec<u16>,
    input_tokens: u32,
    /// Which of them is the key. It stays, however common that prefix becomes.
    depth: u8,
    cache: Option<Cache>,
}

/// Where a conversation's latest turn went.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cache {
    pub replica: ReplicaKey,
    /// Envoy or the load chose that, and not the key.
    pub has_strayed: bool,
}

/// What is known of a call's conversation.
pub struct Known {
    pub key: u64,
    /// An earlier turn has left a cache, of this many tokens.
    pub cached_tokens: Option<u32>,
    pub cache: Option<Cache>,
    depth: u8,
}

pub struct Conversations {
    /// The latest first.
    shared: Shared<Vec<Conversation>>,
    read: Instant,
    /// The latest last.
    pending: Vec<Conversation>,
}

impl Conversations {
    pub fn new(shared: Shared<Vec<Conversation>>) -> Self {
        Self { shared, read: Instant::default(), pending: Vec::new() }
    }

    /// `None` for a call with no text.
    pub fn look_up(&mut self, now: Instant, turn: Turn<'_>, replicas: u32) -> Option<Known> {
        if !self.is_full() || now - self.read >= STALE {
            self.shared.refresh();
            self.read = now;
        }
        let deepest = turn.prefixes.len().checked_sub(1)?;
        // How many other conversations part from this one at each of its prefixes.
        let mut parting = vec![0u32; turn.prefixes.len() + 1];
        let mut own: Option<&Conversation> = None;
        for other in self.pending.iter().rev().chain(self.shared.copy()) {
            let pairs = other.prefixes.iter().zip(turn.prefixes);
            let shared = pairs.take_while(|(other, own)| **other == **own as u16).count();
            if shared < other.prefixes.len() {
                parting.get_mut(shared).into_iter().for_each(|count| *count += 1);
            } else if own.is_none_or(|own| own.prefixes.len() < shared) {
                own = Some(other);
            }
        }
        let others: u32 = parting.iter().sum();
        let mut sharing = others;
        let is_rare = |parted: &u32| {
            sharing -= parted;
            sharing.saturating_mul(replicas.saturating_mul(2)) <= others
        };
        let depth = match own {
            Some(own) => own.depth.into(),
            None => parting.iter().position(is_rare).unwrap_or(deepest).min(deepest),
        };
        // The same request again is more likely a test than a conversation, and should not cling.
        let earlier =
            own.filter(|it| turn.is_named || u64::from(it.input_tokens) < turn.input_tokens);
        Some(Known {
            key: *turn.prefixes.get(depth)?,
            cached_tokens: earlier.map(|earlier| earlier.input_tokens),
            cache: earlier.and_then(|earlier| earlier.cache),
            depth: depth as u8,
        })
    }

    pub fn remember(&mut self, turn: Turn<'_>, known: &Known, cache: Option<Cache>) {
        self.pending.push(Conversation {
            prefixes: turn.prefixes.iter().map(|prefix| *prefix as u16).collect(),
            input_tokens: turn.input_tokens.try_into().unwrap_or(u32::MAX),
            depth: known.depth,
            cache,
        });
        if !self.is_full() || self.pending.len() > REMEMBERED {
            self.write();
        }
    }

    pub fn write(&mut self) {
        if self.pending.is_empty() {
            return;
        }
        let pending = core::mem::take(&mut self.pending);
        self.shared.update(|all| {
            for turn in &pending {
                let first = turn.prefixes.first();
                all.retain(|it| {
                    it.prefixes.first() != first || !turn.prefixes.starts_with(&it.prefixes)
                });
                all.truncate(REMEMBERED - 1);
                all.insert(0, turn.clone());
            }
        });
    }

    fn is_full(&self) -> bool {
        self.shared.copy().len() == REMEMBERED
    }
}
