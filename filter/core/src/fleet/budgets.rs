//! Budgets that all workers share: each tenant's part of the retry budget, so that one whose calls
//! all fail uses up only its own, and the proxy's budget for hedges.

use crate::policy::budget::Budget;
use crate::store::keys::TenantKey;
use crate::store::{Namespace, Shared};
use crate::time::Instant;

/// The tenant that has been quiet for longest is forgotten, and starts afresh.
const MOST_TENANTS: usize = 64;

/// Anyone may make up tenants, so only this many add to the retries that any traffic is allowed.
const MOST_COUNTED: usize = 8;

/// Recent hedges that are allowed however little traffic there is.
const HEDGE_FLOOR: f64 = 3.0;

/// The latest first.
type Budgets = Vec<(TenantKey, Budget)>;

pub struct TenantBudgets {
    shared: Shared<Budgets>,
    /// The calls since the last write.
    pending: Vec<(TenantKey, u32)>,
}

impl TenantBudgets {
    pub fn new(namespace: &Namespace, name: &str) -> Self {
        Self { shared: namespace.value(name), pending: Vec::new() }
    }

    pub fn earn(&mut self, tenant: TenantKey) {
        let has_room = self.pending.len() < MOST_TENANTS;
        match self.pending.iter_mut().find(|(other, _)| *other == tenant) {
            Some((_, calls)) => *calls += 1,
            None if has_room => self.pending.push((tenant, 1)),
            None => {}
        }
    }

    /// Pays for a retry, if the tenant has room for one. Gives the number of tenants that count.
    pub fn spend(&mut self, now: Instant, tenant: TenantKey, ratio: f64) -> Option<u32> {
        let mut tenants = None;
        self.change(now, &mut |all| {
            let paid = with_budget(all, tenant, |budget| budget.spend(now, ratio, 1));
            let active =
                all.iter().filter(|(other, budget)| *other == tenant || budget.is_in_use(now));
            tenants = paid.then(|| active.take(MOST_COUNTED).count() as u32);
        });
        tenants
    }

    pub fn write(&mut self, now: Instant) {
        if !self.pending.is_empty() {
            self.change(now, &mut |_| ());
        }
    }

    fn change(&mut self, now: Instant, change: &mut dyn FnMut(&mut Budgets)) {
        let pending = core::mem::take(&mut self.pending);
        self.shared.update(|all| {
            for &(tenant, calls) in &pending {
                with_budget(all, tenant, |budget| (0..calls).for_each(|_| budget.earn(now)));
            }
            all.retain(|(_, budget)| budget.is_in_use(now));
            change(all);
        });
    }
}

/// All calls have it together, as if they were one tenant's.
pub struct HedgeBudget(TenantBudgets);

impl HedgeBudget {
    pub fn new(namespace: &Namespace) -> Self {
        Self(TenantBudgets::new(namespace, "hedges"))
    }

    pub fn earn(&mut self) {
        self.0.earn(TenantKey::default());
    }

    pub fn spend(&mut self, now: Instant, ratio: f64) -> bool {
        let (floor, mut paid) = (if ratio > 0.0 { HEDGE_FLOOR } else { 0.0 }, false);
        self.0.change(now, &mut |all| {
            paid = with_budget(all, TenantKey::default(), |it| it.spend_above(now, ratio, floor));
        });
        paid
    }

    pub fn write(&mut self, now: Instant) {
        self.0.write(now);
    }
}

fn with_budget<R>(
    all: &mut Budgets,
    tenant: TenantKey,
    change: impl FnOnce(&mut Budget) -> R,
) -> R {
    let place = all.iter().position(|(other, _)| *other == tenant);
    let mut budget = place.map(|place| all.remove(place).1).unwrap_or_default();
    let result = change(&mut budget);
    all.truncate(MOST_TENANTS - 1);
    all.insert(0, (tenant, budget));
    result
}
