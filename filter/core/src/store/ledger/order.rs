//! Who gets a free slot, and who a place in a full queue.
//!
//! Interactive calls go first. Then tenants take turns, the one with the fewest slots first, and a
//! tenant's calls go in order of arrival, but for a head start.

use core::time::Duration;

use super::lines::Size;
use super::slots::{Account, Claim, Counts, Entrant, QueueLimits, Slot};
use super::table::{Front, Table};
use crate::names::Class;
use crate::store::keys::Key;

/// A call whose prompt is cached where the slot is free passes those that came up to this much sooner.
/// It spares the GPU a prefill, and so shortens the whole queue.
const HEAD_START: Duration = Duration::from_secs(2);

/// All workers' slots and lines, as one of them sees them.
pub(super) struct Scene<'a> {
    table: &'a Table,
    /// The slots that are not in the table.
    own: &'a Counts,
    fronts: Vec<Front<'a>>,
}

/// What becomes of one that finds no slot.
pub(super) enum Room {
    Free,
    /// It takes the place of this tenant's newest waiter of this class.
    Instead(Option<Key>, Class),
    None,
}

impl<'a> Scene<'a> {
    /// `fronts` are those that are not in the table.
    pub fn new(table: &'a Table, own: &'a Counts, fronts: impl Iterator<Item = Front<'a>>) -> Self {
        let mut fronts: Vec<_> =
            table.rows.iter().flat_map(|row| table.fronts(row)).chain(fronts).collect();
        let scene = Self { table, own, fronts: Vec::new() };
        crate::sorting::sort_by_key(&mut fronts, |front| scene.rank(front.owner, front.claim));
        Self { fronts, ..scene }
    }

    /// The heads that can start now, in order. Those behind them have their turn afterwards.
    pub fn starts(&self) -> impl Iterator<Item = (Front<'a>, Slot)> {
        let mut promised = Counts::default();
        self.fronts
            .iter()
            .filter_map(move |front| Some((*front, self.promise(front.claim, &mut promised)?)))
    }

    /// The slot that is left for a newcomer once all the lines before it have had theirs.
    pub fn slot_for(&self, owner: u64, claim: &Claim) -> Option<Slot> {
        let mut promised = Counts::default();
        for front in &self.fronts {
            if self.rank(front.owner, front.claim) > self.rank(owner, claim) {
                break;
            }
            (0..front.size.count)
                .try_for_each(|_| self.promise(front.claim, &mut promised).map(drop));
        }
        self.best_slot(claim, &promised)
    }

    /// The workers that have a waiter to start or to push out.
    pub fn to_wake(&self) -> impl Iterator<Item = u64> {
        let owes = |it: &&Front<'_>| {
            self.table.queue.debts.contains(&(it.claim.tenant_key(), it.claim.class))
        };
        self.starts()
            .map(|(front, _)| front.owner)
            .chain(self.fronts.iter().filter(owes).map(|it| it.owner))
    }

    /// A full queue still has room for a tenant that has less of it than another.
    pub fn room_for(&self, entrant: &Entrant, limits: QueueLimits, most_bytes: u64) -> Room {
        let (tenant, class) = (entrant.claim.tenant_key(), entrant.claim.class);
        let of_class = |class| {
            let unshown = self.table.rows.iter().map(|row| self.table.unshown(row, class));
            unshown.fold(self.size(&|_, other| other == class), Size::plus)
        };
        let all = of_class(Class::Interactive).plus(of_class(Class::Batch));
        let is_too_long = all.count >= limits.all || of_class(class).count >= limits.class;
        let is_too_large = all.bytes > 0 && all.bytes.saturating_add(entrant.bytes) > most_bytes;
        if !is_too_long && !is_too_large {
            return Room::Free;
        }
        // A batch call pushes out no interactive one.
        let share = |tenant| self.size(&|other, its| other == tenant && its >= class);
        let measure = |size: Size| if is_too_large { size.bytes } else { size.count.into() };
        let own = measure(share(tenant).plus(Size { count: 1, bytes: entrant.bytes }));
        let others = self.fronts.iter().filter(|it| it.claim.class >= class && it.size.count > 1);
        let longest = others.max_by_key(|front| measure(front.size)).or(self.fronts.last());
        let Some(other) = longest.map(|front| front.claim.tenant_key()) else { return Room::None };
        let theirs = share(other);
        let makes_room =
            !is_too_large || entrant.bytes <= theirs.bytes / u64::from(theirs.count.max(1));
        if measure(theirs) <= own || !makes_room {
            return Room::None;
        }
        let has_batch =
            self.size(&|tenant, class| (tenant, class) == (other, Class::Batch)).count > 0;
        Room::Instead(other, if has_batch { Class::Batch } else { Class::Interactive })
    }

    /// The waiters of some tenants and classes, less those that are about to be pushed out.
    fn size(&self, counts: &dyn Fn(Option<Key>, Class) -> bool) -> Size {
        let fronts = self.fronts.iter().filter(|it| counts(it.claim.tenant_key(), it.claim.class));
        let size = fronts.fold(Size::default(), |sum, front| sum.plus(front.size));
        let debts = self.table.queue.debts.iter().filter(|(tenant, class)| counts(*tenant, *class));
        Size { count: size.count.saturating_sub(debts.count() as u32), ..size }
    }

    fn taken(&self, account: Account) -> u32 {
        self.table.taken(account) + self.own.get(account)
    }

    fn promise(&self, claim: &Claim, promised: &mut Counts) -> Option<Slot> {
        self.best_slot(claim, promised).inspect(|slot| promised.change(*slot, 1))
    }

    fn best_slot(&self, claim: &Claim, promised: &Counts) -> Option<Slot> {
        claim.best_slot(|account| self.taken(account) + promised.get(account))
    }

    fn rank(&self, owner: u64, claim: &Claim) -> impl Ord + use<> {
        let standing =
            |tenant| (self.taken(Account::Tenant(tenant)), self.table.queue.turn_of(tenant));
        let meets_cache = claim.meets_cache(|account| self.taken(account));
        let since = if meets_cache { claim.since } else { claim.since + HEAD_START };
        (claim.class, claim.tenant_key().map(standing), since, owner, claim.attempt)
    }
}
