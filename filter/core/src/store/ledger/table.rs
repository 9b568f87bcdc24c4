//! The ledger as workers share it: a row for each, and what keeps the queue fair.

use serde::{Deserialize, Serialize};

use super::lines::{Line, Lines, Size};
use super::slots::{Account, Claim, Counts};
use crate::names::Class;
use crate::policy::budget::Budget;
use crate::store::keys::Key;
use crate::store::read_if_there;
use crate::time::Instant;

/// A worker shows this many of its lines. The others only count, and yield to those that are shown.
const MOST_SHOWN: usize = 64;
const MOST_TURNS: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Row {
    pub owner: u64,
    pub renewed: Instant,
    pub taken: Counts,
    /// The heads of its lines. Release 0.1.0 puts every waiter here, each a line of one.
    pub waiting: Vec<Claim>,
}

/// What a worker with waiters shows besides its row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Lengths {
    owner: u64,
    /// Wakes the worker.
    bell: Option<u32>,
    shown: Vec<Size>,
    /// Its other waiters: interactive, and batch.
    unshown: [Size; 2],
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Table {
    pub(super) rows: Vec<Row>,
    pub(super) budget: Budget,
    #[serde(skip_serializing_if = "Queue::is_empty", deserialize_with = "read_if_there")]
    pub(super) queue: Queue,
}

/// Release 0.1.0 ignores these last bytes, and drops them when it writes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Queue {
    lengths: Vec<Lengths>,
    /// The tenants whose waiters have got a slot, the latest last.
    turns: Vec<Key>,
    /// Places that were given to others while the queue was full. Each costs this tenant a waiter.
    pub debts: Vec<(Option<Key>, Class)>,
}

/// The head of a line, on any worker.
#[derive(Clone, Copy)]
pub(super) struct Front<'a> {
    pub owner: u64,
    pub claim: &'a Claim,
    pub size: Size,
}

impl Queue {
    fn is_empty(&self) -> bool {
        self.lengths.is_empty() && self.turns.is_empty() && self.debts.is_empty()
    }

    /// Higher for a tenant that has had a slot more lately.
    pub fn turn_of(&self, tenant: Key) -> Option<usize> {
        self.turns.iter().position(|other| *other == tenant)
    }

    pub fn note_turn(&mut self, tenant: Key) {
        self.turns.retain(|other| *other != tenant);
        if self.turns.len() == MOST_TURNS {
            self.turns.remove(0);
        }
        self.turns.push(tenant);
    }

    pub fn bell_of(&self, owner: u64) -> Option<u32> {
        self.lengths_of(owner)?.bell
    }

    fn lengths_of(&self, owner: u64) -> Option<&Lengths> {
        self.lengths.iter().find(|lengths| lengths.owner == owner)
    }
}

impl Table {
    pub(super) fn taken(&self, account: Account) -> u32 {
        self.rows.iter().map(|row| row.taken.get(account)).fold(0, u32::saturating_add)
    }

    pub(super) fn fronts<'a>(&'a self, row: &'a Row) -> impl Iterator<Item = Front<'a>> {
        let sizes = self.queue.lengths_of(row.owner).map_or(&[][..], |lengths| &lengths.shown);
        let size = |place| sizes.get(place).copied().unwrap_or(Size { count: 1, bytes: 0 });
        let lines = row.waiting.iter().enumerate();
        lines.map(move |(place, claim)| Front { owner: row.owner, claim, size: size(place) })
    }

    /// A row's waiters of one class that are in no line shown.
    pub(super) fn unshown(&self, row: &Row, class: Class) -> Size {
        let sizes = self.queue.lengths_of(row.owner).map(|lengths| lengths.unshown);
        sizes.and_then(|sizes| sizes.get(class as usize).copied()).unwrap_or_default()
    }

    pub(super) fn keep_rows(&mut self, keeps: impl Fn(&Row) -> bool) {
        self.rows.retain(keeps);
        self.queue.lengths.retain(|lengths| self.rows.iter().any(|row| row.owner == lengths.owner));
    }

    /// Adds a worker's row, unless it would be empty.
    pub(super) fn add_row(&mut self, mut row: Row, lines: &Lines, bell: Option<u32>) {
        if !lines.is_empty() {
            let mut lengths =
                Lengths { owner: row.owner, bell, shown: Vec::new(), unshown: Default::default() };
            let is_long = |line: &&Line| line.size().count > 1;
            let all = || lines.all().iter();
            for line in all().filter(is_long).chain(all().filter(|line| !is_long(line))) {
                if row.waiting.len() < MOST_SHOWN {
                    row.waiting.push(line.head().clone());
                    lengths.shown.push(line.size());
                } else if let Some(size) = lengths.unshown.get_mut(line.head().class as usize) {
                    *size = size.plus(line.size());
                }
            }
            self.queue.lengths.push(lengths);
        }
        if !row.taken.is_empty() || !row.waiting.is_empty() {
            self.rows.push(row);
        }
        let heads = || self.rows.iter().flat_map(|row| &row.waiting);
        self.queue
            .debts
            .retain(|debt| heads().any(|head| (head.tenant_key(), head.class) == *debt));
        if heads().next().is_none() {
            self.queue.turns.clear();
        }
    }
}
