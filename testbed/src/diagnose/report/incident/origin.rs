//! Where an incident began, and as what.

use std::collections::{BTreeMap, BTreeSet};

use super::episode::{Episode, FEWEST_IF_MILD, Sort, waited_long};
use super::runs::{FEWEST, Rate};
use super::{between, commonest, weight};
use crate::diagnose::report::clock::Id;
use crate::diagnose::report::clock::symptom::{Judged, Symptom};
use crate::diagnose::report::stats::median;

/// Replicas are named if they had trouble this many times as often as their siblings, with at least
/// this [contrast](Rate::contrast), and a little more for each that is named.
const LEAST_RATIO: f64 = 8.0;
const LEAST_CONTRAST: f64 = 6.0;
const FEWEST_ON_REPLICA: usize = 3;
/// The first or last few attempts are strays if this many times the usual number of good attempts
/// lie between them and the rest.
const STRAY: f64 = 7.0;
const MOST_STRAYS: usize = 3;
const MOST_CALMS_MEASURED: usize = 50;

pub struct Origin<'a> {
    pub backend: Option<Id>,
    /// Empty if the trouble was not that of certain replicas, or the log names none.
    pub replicas: BTreeSet<Id>,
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
        let first = first_episode(episodes, all);
        let backend = first.backend;
        let own = episodes.iter().filter(|it| it.backend == backend && it.sort != Sort::Detour);
        let mut troubled: Vec<_> =
            own.flat_map(|it| &it.attempts).copied().filter(|it| it.began >= first.began).collect();
        troubled.sort_by_key(|it| it.began);
        if first.sort == Sort::Detour {
            let (troubled, began, ended) = (first.attempts.clone(), first.began, first.ended);
            return Self {
                backend,
                replicas: BTreeSet::new(),
                symptom: None,
                troubled,
                began,
                ended,
            };
        }
        let replicas = match first.sort {
            // Siblings that take over from a dead replica get slow, which must not hide the dead one.
            Sort::Failures => first_replicas(&first.attempts, all, |it| it.point.fault.is_none()),
            _ => first_replicas(&troubled, all, |it| it.symptom.is_none()),
        };
        if !replicas.is_empty() {
            troubled.retain(|it| it.point.replica.is_some_and(|id| replicas.contains(&id)));
        }
        let opening = troubled.iter().filter(|it| first.sort != Sort::Failures || it.point.failed);
        let symptom = commonest(opening.take(FEWEST_IF_MILD).filter_map(|it| it.symptom));
        let mut origin = Self { backend, replicas, symptom, troubled, began: 0, ended: 0 };
        origin.drop_strays(all);
        origin.began = origin.troubled[0].began;
        origin.ended = origin.troubled.iter().map(|it| it.ended).fold(origin.began, u64::max);
        origin
    }

    /// An attempt that failed or was slow by chance, just before or after, must not move the times.
    fn drop_strays(&mut self, all: &[Judged]) {
        let well_between = |a: &Judged, b: &Judged| {
            let attempts = between(all, a.began, b.began).iter();
            weight(attempts.filter(|it| it.symptom.is_none() && self.holds(it))) as f64
        };
        let is_sign =
            |it: &&Judged| it.symptom == self.symptom || it.point.failed || waited_long(it);
        let first =
            self.troubled.iter().position(|it| it.symptom == self.symptom || waited_long(it));
        let last = self.troubled.iter().rposition(is_sign);
        let (Some(first), Some(last)) = (first, last) else { return };
        let kept = &self.troubled[first..=last];
        let calm_after = |index: usize| well_between(kept[index], kept[index + 1]);
        let some = (0..kept.len() - 1).step_by(kept.len().div_ceil(MOST_CALMS_MEASURED));
        let longest_calm = STRAY * (median(some.map(calm_after)).unwrap_or(0.0) + 1.0);
        let counts = || 1..=MOST_STRAYS.min(kept.len().saturating_sub(FEWEST) / 2);
        let before = counts().rfind(|count| calm_after(count - 1) > longest_calm);
        let after = counts().rfind(|count| calm_after(kept.len() - 1 - count) > longest_calm);
        self.troubled = kept[before.unwrap_or(0)..kept.len() - after.unwrap_or(0)].to_vec();
    }

    pub fn holds(&self, attempt: &Judged) -> bool {
        let on_replica = || attempt.point.replica.is_some_and(|id| self.replicas.contains(&id));
        attempt.backend == self.backend && (self.replicas.is_empty() || on_replica())
    }

    pub fn last_onset(&self) -> u64 {
        self.troubled[self.troubled.len() - 1].began
    }

    /// Whether next to none of the late attempts ever got a token, as when hedges overtook them.
    pub fn left_them_unanswered(&self) -> bool {
        10 * self.troubled.iter().filter(|it| it.point.answered).count() < self.troubled.len()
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

/// The episode with which the incident began. The earliest may owe its head start to chance, and then
/// gives way to one that says more.
fn first_episode<'e, 'a>(episodes: &'e [Episode<'a>], all: &[Judged]) -> &'e Episode<'a> {
    let mut first = &episodes[0];
    if first.sort == Sort::Detour {
        // Trouble late in a detour comes from taking the calls back.
        let halfway = first.began.midpoint(first.ended);
        let mut own = episodes.iter().filter(|it| it.backend == first.backend);
        first = own.find(|it| it.sort != Sort::Detour && it.began <= halfway).unwrap_or(first);
    }
    let failures = episodes.iter().find(|it| it.sort == Sort::Failures);
    let (Sort::Slowness, Some(failures)) = (first.sort, failures) else { return first };
    let lead = &first.attempts[..first.attempts.partition_point(|it| it.began < failures.began)];
    let meanwhile = between(all, first.began, failures.began);
    let was_general =
        2 * lead.len() >= meanwhile.iter().filter(|it| it.backend == first.backend).count();
    let leads = lead.iter().filter(|it| waited_long(it)).count() >= FEWEST
        || (lead.len() >= FEWEST_IF_MILD
            && (was_general || !first_replicas(lead, all, |it| it.symptom.is_none()).is_empty()));
    if leads { first } else { failures }
}

/// The replicas that had the trouble while their siblings were well. Later the trouble may have
/// reached them all, so ever longer beginnings are tried, and the clearest counts.
fn first_replicas(
    troubled: &[&Judged],
    all: &[Judged],
    is_well: fn(&Judged) -> bool,
) -> BTreeSet<Id> {
    let longer =
        |count: &usize| (*count < troubled.len()).then(|| (count * 3 / 2).min(troubled.len()));
    let counts = std::iter::successors(Some(FEWEST_ON_REPLICA.min(troubled.len())), longer);
    let verdicts = counts.filter_map(|count| outliers(&troubled[..count], all, is_well));
    verdicts.max_by(|a, b| a.0.total_cmp(&b.0)).map_or_else(BTreeSet::new, |(_, replicas)| replicas)
}

/// The replicas that stand out while `troubled` began, and how clearly.
fn outliers(
    troubled: &[&Judged],
    all: &[Judged],
    is_well: fn(&Judged) -> bool,
) -> Option<(f64, BTreeSet<Id>)> {
    let (first, last) = (troubled.first()?, troubled.last()?);
    let mut rates: BTreeMap<Id, Rate> = BTreeMap::new();
    let healthy = between(all, first.began, last.began)
        .iter()
        .filter(|it| it.backend == first.backend && is_well(it));
    for it in healthy.chain(troubled.iter().copied()) {
        if let Some(replica) = it.point.replica {
            rates.entry(replica).or_default().add(!is_well(it));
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
    stands_out.then(|| (clarity, rates.into_keys().collect()))
}
