//! Whether more calls arrived as an incident began.

use std::collections::{BTreeMap, BTreeSet};

use tokenclock_core::names::Kind;

use super::origin::Origin;
use crate::diagnose::report::clock::Id;
use crate::diagnose::report::clock::symptom::{Judged, Symptom};

/// The calls that fill a server arrive a little before the first one that has to wait.
const LEAD_MS: u64 = 2000;
const BEFORE_MS: u64 = 300_000;
const SHORTEST_BEFORE_MS: u64 = 5000;
/// A burst is this many times the rate before, and this many standard deviations above it.
const BURST: f64 = 1.8;
const DEVIATIONS: f64 = 4.0;

/// Calls a second.
pub struct Demand {
    pub before: f64,
    pub during: f64,
    pub is_burst: bool,
    /// The tenant that sent most of the extra calls, if the log has several.
    pub tenant: Option<Id>,
}

impl Demand {
    /// Of the calls under `rules`. None if the log has too little from before.
    pub fn of(origin: &Origin, rules: &BTreeSet<Id>, all: &[Judged]) -> Option<Self> {
        let from = origin.began.saturating_sub(LEAD_MS);
        let until = match origin.symptom {
            // Clients send failed calls again, so what comes after the first failure is an effect.
            Some(Symptom::Silent) => origin.troubled[0].ended,
            _ => origin.troubled[origin.troubled.len() / 2].began.max(origin.began + LEAD_MS),
        };
        let calls: Vec<_> = (all.iter())
            .filter(|it| (from.saturating_sub(BEFORE_MS)..=until).contains(&it.point.start))
            .filter(|it| it.point.kind == Some(Kind::First) && rules.contains(&it.point.rule))
            .collect();
        let earliest = calls.iter().map(|it| it.point.start).min()?;
        if earliest + SHORTEST_BEFORE_MS > from {
            return None;
        }
        let seconds = [from - earliest, until - from].map(|ms| ms.max(1) as f64 / 1e3);
        let mut tenants: BTreeMap<Option<Id>, [f64; 2]> = BTreeMap::new();
        for it in calls {
            let side = usize::from(it.point.start >= from);
            tenants.entry(it.point.tenant).or_default()[side] += it.weight / seconds[side];
        }
        let [before, during] = [0, 1].map(|side| tenants.values().map(|it| it[side]).sum::<f64>());
        let deviation = (before / seconds[0] + during / seconds[1]).sqrt();
        let sent_most = |rates: &[f64; 2]| rates[1] - rates[0] >= 0.7 * (during - before);
        let tenant = tenants.iter().find(|(_, rates)| tenants.len() > 1 && sent_most(rates));
        Some(Self {
            before,
            during,
            is_burst: during >= BURST * before && during - before >= DEVIATIONS * deviation,
            tenant: tenant.and_then(|(tenant, _)| *tenant),
        })
    }
}
