//! Where an incident began, and as what.

use std::collections::{BTreeMap, BTreeSet};

use super::episode::Episode;
use super::runs::{FEWEST, Rate};
use super::{between, commonest};
use crate::diagnose::report::clock::Id;
use crate::diagnose::report::clock::symptom::{Judged, Symptom};

/// Replicas are named if they had trouble this many times as often as their siblings, with at least
/// this [contrast](Rate::contrast), and a little more for each that is named.
const LEAST_RATIO: f64 = 8.0;
const LEAST_CONTRAST: f64 = 6.0;
const FEWEST_ON_REPLICA: usize = 3;

pub struct Origin<'a> {
    pub backend: Option<Id>,
    /// Empty if the trouble was not that of certain replicas, or the log names none.
    pub replicas: Vec<Id>,
    /// The first to show. None if the backend only lost its calls to a fallback.
    pub symptom: Option<Symptom>,
    /// The attempts that show the trouble, in the order of time. There is at least one.
    pub troubled: Vec<&'a Judged<'a>>,
    pub began: u64,
    pub ended: u64,
}

impl<'a> Origin<'a> {
    /// `all` are the attempts of the log.
    pub fn of(episodes: &[Episode<'a>], all: &'a [Judged<'a>]) -> Self {
        let backend = episodes[0].backend;
        let own = episodes.iter().filter(|it| it.backend == backend && !it.is_detour);
        let mut troubled: Vec<_> = own.flat_map(|it| &it.attempts).copied().collect();
        // A backend that takes its calls back may be slow then, but that is not how it began.
        let is_detour = episodes[0].is_detour
            && troubled
                .first()
                .is_none_or(|first| first.began > episodes[0].began.midpoint(episodes[0].ended));
        if is_detour {
            let Episode { began, ended, .. } = episodes[0];
            let troubled = episodes[0].attempts.clone();
            return Self { backend, replicas: Vec::new(), symptom: None, troubled, began, ended };
        }
        let symptom = commonest(troubled.iter().take(FEWEST).filter_map(|it| it.symptom));
        // Siblings that take over from a dead replica get slow, which must not hide the dead one.
        let failed: Vec<_> = troubled.iter().copied().filter(|it| it.point.failed).collect();
        let began_by_failing =
            2 * troubled.iter().take(FEWEST).filter(|it| it.point.failed).count() > FEWEST;
        let replicas = first_replicas(if began_by_failing { &failed } else { &troubled }, all);
        if !replicas.is_empty() {
            let named: BTreeSet<_> = replicas.iter().copied().collect();
            troubled.retain(|it| it.point.replica.is_some_and(|id| named.contains(&id)));
        }
        let symptom =
            commonest(troubled.iter().take(FEWEST).filter_map(|it| it.symptom)).or(symptom);
        let first = troubled[0].began;
        let began = if episodes[0].is_detour { episodes[0].began } else { first };
        let ended = troubled.iter().map(|it| it.ended).fold(first, u64::max);
        Self { backend, replicas, symptom, troubled, began, ended }
    }

    pub fn holds(&self, attempt: &Judged) -> bool {
        let on_replica = || attempt.point.replica.is_some_and(|id| self.replicas.contains(&id));
        attempt.backend == self.backend && (self.replicas.is_empty() || on_replica())
    }

    pub fn last_onset(&self) -> u64 {
        self.troubled[self.troubled.len() - 1].began
    }

    /// Whether attempts that began far apart were all answered at one moment. A queue lets them go
    /// one by one, so this is a server that stood still and then went on.
    pub fn was_released_at_once(&self) -> bool {
        let moment_ms = (self.ended - self.began) / 10;
        let held = |it: &&&Judged| {
            self.ended - it.ended <= moment_ms && it.ended - it.began > 2 * moment_ms
        };
        2 * self.troubled.iter().filter(held).count() > self.troubled.len()
    }
}

/// The replicas that had the trouble while their siblings were well. Later the trouble may have
/// reached them all, so ever longer beginnings are tried, and the clearest counts.
fn first_replicas(troubled: &[&Judged], all: &[Judged]) -> Vec<Id> {
    let longer =
        |count: &usize| (*count < troubled.len()).then(|| (count * 3 / 2).min(troubled.len()));
    let counts = std::iter::successors(Some(FEWEST_ON_REPLICA.min(troubled.len())), longer);
    let verdicts = counts.filter_map(|count| outliers(&troubled[..count], all));
    verdicts.max_by(|a, b| a.0.total_cmp(&b.0)).map_or_else(Vec::new, |(_, replicas)| replicas)
}

/// The replicas that stand out while `troubled` began, the earliest first, and how clearly.
fn outliers(troubled: &[&Judged], all: &[Judged]) -> Option<(f64, Vec<Id>)> {
    let (first, last) = (troubled.first()?, troubled.last()?);
    let mut rates: BTreeMap<Id, Rate> = BTreeMap::new();
    let healthy = between(all, first.began, last.began)
        .iter()
        .filter(|it| it.backend == first.backend && it.symptom.is_none());
    for it in healthy.chain(troubled.iter().copied()) {
        if let Some(replica) = it.point.replica {
            rates.entry(replica).or_default().add(it.symptom.is_some());
        }
    }
    let sum = |rates: &BTreeMap<Id, Rate>| Rate {
        hits: rates.values().map(|rate| rate.hits).sum(),
        all: rates.values().map(|rate| rate.all).sum(),
    };
    let pool = sum(&rates);
    rates.retain(|_, rate| rate.hits >= FEWEST_ON_REPLICA);
    let worst = rates.values().map(|rate| rate.share()).reduce(f64::max)?;
    rates.retain(|_, rate| rate.share() >= worst / 3.0);
    let (named, siblings) = (sum(&rates), pool.without(sum(&rates)));
    let clarity = named.contrast(siblings) - 2.0 * rates.len() as f64;
    let stands_out = 2 * named.hits > troubled.len()
        && named.share() >= LEAST_RATIO * siblings.share()
        && clarity >= LEAST_CONTRAST;
    let in_order = troubled.iter().filter_map(|it| it.point.replica);
    stands_out.then(|| (clarity, in_order.filter(|id| rates.remove(id).is_some()).collect()))
}
