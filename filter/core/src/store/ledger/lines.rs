//! One worker's waiters. Those that want the same stand in one line, and only its head is shown to
//! other workers or asked whether it has changed its mind. So a waiter costs nothing while it waits.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::slots::{Claim, Entrant};
use crate::names::Class;
use crate::store::keys::{Key, key_of};
use crate::time::Instant;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub count: u32,
    pub bytes: u64,
}

impl Size {
    pub fn plus(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            bytes: self.bytes.saturating_add(other.bytes),
        }
    }
}

/// In the order of a line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Waiter {
    since: Instant,
    attempt: u32,
    bytes: u64,
}

pub struct Line {
    id: u64,
    kind: u64,
    /// That of its first waiter.
    head: Claim,
    waiters: VecDeque<Waiter>,
    bytes: u64,
    /// Its head should look at its choices again.
    is_stale: bool,
}

#[derive(Default)]
pub struct Lines {
    /// By id. None is empty.
    lines: Vec<Line>,
    /// Each waiter with the id of its line, by attempt.
    places: VecDeque<(Waiter, u64)>,
    /// The line that was last marked stale in its turn.
    turn: usize,
}

impl Line {
    pub fn head(&self) -> &Claim {
        &self.head
    }

    pub fn size(&self) -> Size {
        Size { count: self.waiters.len() as u32, bytes: self.bytes }
    }

    fn follow_head(&mut self) {
        if let Some(first) = self.waiters.front() {
            (self.head.attempt, self.head.since) = (first.attempt, first.since);
        }
    }
}

impl Lines {
    pub fn all(&self) -> &[Line] {
        &self.lines
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn add(&mut self, Entrant { claim, kind, bytes }: &Entrant) {
        // `Hash` would give another order of lines on wasm32 than in native tests.
        let sameness = (kind, claim.class, claim.tenant, &claim.wants);
        let id = key_of(&postcard::to_extend(&sameness, Vec::new()).unwrap_or_default());
        let place = self.lines.partition_point(|line| line.id < id);
        if self.lines.get(place).is_none_or(|line| line.id != id) {
            let (head, waiters) = (claim.clone(), VecDeque::new());
            self.lines
                .insert(place, Line { id, kind: *kind, head, waiters, bytes: 0, is_stale: false });
        }
        let Some(line) = self.lines.get_mut(place) else { return };
        let waiter = Waiter { since: claim.since, attempt: claim.attempt, bytes: *bytes };
        line.waiters.insert(line.waiters.partition_point(|other| *other < waiter), waiter);
        line.bytes += bytes;
        line.follow_head();
        self.places.insert(self.place_of(claim.attempt), (waiter, id));
    }

    /// With `has_changed_its_mind`, the next in its line may well do so too.
    pub fn remove(&mut self, attempt: u32, has_changed_its_mind: bool) -> Option<Entrant> {
        let place = self.place_of(attempt);
        let (waiter, id) = self.places.get(place).copied().filter(|it| it.0.attempt == attempt)?;
        self.places.remove(place);
        let place = self.lines.partition_point(|line| line.id < id);
        let line = self.lines.get_mut(place)?;
        line.waiters.remove(line.waiters.partition_point(|other| *other < waiter));
        line.bytes -= waiter.bytes;
        line.is_stale |= has_changed_its_mind;
        line.follow_head();
        let claim = Claim { attempt, since: waiter.since, ..line.head.clone() };
        let entrant = Entrant { claim, kind: line.kind, bytes: waiter.bytes };
        if line.waiters.is_empty() {
            self.lines.remove(place);
        }
        Some(entrant)
    }

    /// The tenant's waiter of this class that came last.
    pub fn newest(&self, tenant: Option<Key>, class: Class) -> Option<u32> {
        let own =
            self.lines.iter().filter(|it| (it.head.tenant_key(), it.head.class) == (tenant, class));
        Some(own.filter_map(|line| line.waiters.back()).max()?.attempt)
    }

    /// Marks this many lines stale, going round.
    pub fn mark_stale(&mut self, count: usize) {
        for _ in 0..count.min(self.lines.len()) {
            self.turn = (self.turn + 1) % self.lines.len();
            self.lines.get_mut(self.turn).into_iter().for_each(|line| line.is_stale = true);
        }
    }

    /// The head of a stale line, which is then no longer stale.
    pub fn take_stale(&mut self) -> Option<u32> {
        let line = self.lines.iter_mut().find(|line| line.is_stale)?;
        line.is_stale = false;
        Some(line.head.attempt)
    }

    fn place_of(&self, attempt: u32) -> usize {
        self.places.partition_point(|(waiter, _)| waiter.attempt < attempt)
    }
}
