//! Incidents: the times at which things changed for the worse, and where each began.
//!
//! `runs` finds stretches of trouble among attempts, `episode` joins them in time, and `group` across
//! backends. For each incident, `origin` says where it began, `demand` whether load came first, and
//! `evidence` and `show` put that into words.

mod demand;
mod episode;
mod evidence;
mod group;
mod origin;
mod runs;
pub mod show;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tokenclock_core::names::Kind as AttemptKind;
use tokenclock_core::telemetry::timeline::Timeline;

use self::demand::Demand;
use self::episode::{Episode, Sort};
use self::evidence::Evidence;
use self::origin::Origin;
use super::clock::series::Counts;
use super::clock::symptom::{Judged, Symptom};
use super::clock::zone::Moment;
use super::clock::{Clock, Id, Names};

/// Only the worst are described.
const MOST: usize = 20;
/// A place is seen to be well once it has served so many attempts that, at the incident's rate, this
/// many would have had trouble.
const EXPECTED_IF_UNWELL: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    StoppedAnswering,
    Errors,
    Throttled,
    Loading,
    RejectedRequests,
    BurstOfCalls,
    FilterQueue,
    LateFirstToken,
    SlowTokens,
    /// The filter sent its calls to a fallback, and its own attempts do not show why.
    PassedOver,
}

#[derive(Clone, Debug, Serialize)]
pub struct Incident {
    /// Its place in the order of time, from 1.
    pub number: usize,
    pub kind: Kind,
    pub title: String,
    /// Where it began. There are no replicas if it hit them alike, or the log names none.
    pub backend: Option<String>,
    pub replicas: BTreeSet<String>,
    /// The first and last sign of trouble in that place.
    pub began: Moment,
    pub ended: Moment,
    /// The end of its effects elsewhere.
    pub settled: Moment,
    /// Whether the log shows that place well before, and well after.
    pub well_before: bool,
    pub well_after: bool,
    pub evidence: String,
    /// Of the calls under the rules that it hit, from `began` to `settled`.
    pub impact: Counts,
    /// The backends that served calls as a fallback.
    pub fallbacks: Vec<Fallback>,
    /// Where trouble followed. For the incident's own backend, this is its other replicas.
    pub spread_to: Vec<Spread>,
    pub next_check: &'static str,
    #[serde(skip)]
    size: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Fallback {
    pub backend: Option<String>,
    pub calls: u64,
    pub until: Moment,
}

#[derive(Clone, Debug, Serialize)]
pub struct Spread {
    pub backend: Option<String>,
    pub symptom: Symptom,
    pub attempts: u64,
    pub began: Moment,
    pub ended: Moment,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Incidents {
    /// In the order of time.
    pub list: Vec<Incident>,
    /// Smaller ones, and those outside the span that was asked about.
    pub left_out: usize,
}

impl Incidents {
    /// They are found in the whole log, and listed if they touch the span that was asked about.
    pub fn find(clock: &Clock) -> Self {
        let attempts = clock.judge_whole();
        let mut groups = group::group(episode::find(&attempts, clock));
        let found = groups.len();
        if let Some(asked) = clock.asked {
            groups.retain(|group| group[0].began < asked.until.0 && end_of(group) >= asked.from.0);
        }
        groups.sort_by_cached_key(|group| std::cmp::Reverse(group::size(group) as u64));
        groups.truncate(MOST);
        let mut list: Vec<_> =
            groups.iter().map(|group| Incident::of(group, &attempts, &clock.names)).collect();
        list.sort_by_key(|incident| incident.began);
        list.iter_mut().zip(1..).for_each(|(incident, number)| incident.number = number);
        Self { left_out: found - list.len(), list }
    }

    pub fn worst_first(&self) -> Vec<&Incident> {
        let mut incidents: Vec<_> = self.list.iter().collect();
        incidents.sort_by(|a, b| b.size.total_cmp(&a.size));
        incidents
    }
}

impl Incident {
    fn of<'a>(episodes: &[Episode<'a>], all: &'a [Judged<'a>], names: &Names) -> Self {
        let origin = Origin::of(episodes, all);
        let rules: BTreeSet<_> = episodes.iter().flat_map(Episode::rules).collect();
        let demand = Demand::of(&origin, &rules, all);
        let kind = kind(&origin, demand.as_ref());
        let while_it_lasted = between(all, origin.began, origin.last_onset()).iter();
        let on_backend = while_it_lasted.filter(|it| it.backend == origin.backend).collect();
        let evidence = Evidence { kind, origin: &origin, on_backend, demand, names };
        let is_well = |attempts: &[Judged]| {
            let well = attempts.iter().filter(|it| origin.holds(it) && it.symptom.is_none());
            weight(well) as f64 * evidence.share_hit().min(1.0) >= EXPECTED_IF_UNWELL
        };
        let settled = end_of(episodes);
        // The retry of the last attempt that failed starts just after that one's end.
        let during: Vec<_> = (between(all, origin.began, settled + 1000).iter())
            .filter(|it| rules.contains(&it.point.rule))
            .filter(|it| it.began <= settled || it.point.kind != Some(AttemptKind::First))
            .collect();
        let backend = origin.backend.map(|id| names.backends.name(id).to_owned());
        let replicas: BTreeSet<_> =
            origin.replicas.iter().map(|id| names.replicas.name(*id).to_owned()).collect();
        Self {
            number: 0,
            kind,
            title: show::title(kind, backend.as_deref(), &replicas, evidence.is_unnamed_part()),
            backend,
            replicas,
            began: Moment(origin.began),
            ended: Moment(origin.ended),
            settled: Moment(settled),
            well_before: is_well(&all[..all.partition_point(|it| it.began < origin.began)]),
            well_after: is_well(between(all, origin.last_onset() + 1, u64::MAX)),
            evidence: evidence.text(),
            impact: during.iter().copied().collect(),
            fallbacks: fallbacks(&during, names),
            spread_to: spread(episodes, &during, &origin, names),
            next_check: kind.next_check(),
            size: group::size(episodes),
        }
    }

    /// Whether the attempt ran where the incident began, while it lasted there.
    pub fn began_with(&self, t: &Timeline) -> bool {
        let on_replica = || t.replica.as_ref().is_some_and(|it| self.replicas.contains(it));
        let in_place = (t.backend.is_none() || t.backend == self.backend)
            && (self.replicas.is_empty() || on_replica());
        in_place && runs_between(t, self.began, self.ended)
    }

    /// Whether it ran on a backend that the incident reached, before all had settled.
    pub fn reached(&self, t: &Timeline) -> bool {
        let mut backends = (self.spread_to.iter().map(|it| &it.backend))
            .chain(self.fallbacks.iter().map(|it| &it.backend))
            .chain([&self.backend, &None]);
        runs_between(t, self.began, self.settled) && backends.any(|it| *it == t.backend)
    }
}

fn runs_between(t: &Timeline, from: Moment, until: Moment) -> bool {
    let took = t.total_ms.unwrap_or(0.0).ceil() as u64;
    t.start_unix_ms.is_some_and(|start| start <= until.0 && start.saturating_add(took) >= from.0)
}

fn kind(origin: &Origin, demand: Option<&Demand>) -> Kind {
    match origin.symptom {
        Some(Symptom::Errors) => Kind::Errors,
        Some(Symptom::Loading) => Kind::Loading,
        Some(Symptom::Rejected) => Kind::RejectedRequests,
        _ if demand.is_some_and(|demand| demand.is_burst) => Kind::BurstOfCalls,
        Some(Symptom::Silent) => Kind::StoppedAnswering,
        Some(Symptom::LateFirstToken | Symptom::SlowTokens) if origin.was_released_at_once() => {
            Kind::StoppedAnswering
        }
        Some(Symptom::LateFirstToken) if origin.left_them_unanswered() => Kind::StoppedAnswering,
        Some(Symptom::LateFirstToken) => Kind::LateFirstToken,
        Some(Symptom::SlowTokens) => Kind::SlowTokens,
        Some(Symptom::Throttled) => Kind::Throttled,
        Some(Symptom::Queued) => Kind::FilterQueue,
        None => Kind::PassedOver,
    }
}

fn by_backend<'a>(
    attempts: impl Iterator<Item = &'a Judged<'a>>,
    names: &Names,
) -> impl Iterator<Item = (Option<String>, Vec<&'a Judged<'a>>)> {
    let mut backends: BTreeMap<Option<Id>, Vec<_>> = BTreeMap::new();
    attempts.for_each(|it| backends.entry(it.backend).or_default().push(it));
    backends
        .into_iter()
        .map(|(id, attempts)| (id.map(|id| names.backends.name(id).into()), attempts))
}

fn fallbacks<'a>(during: &[&'a Judged<'a>], names: &Names) -> Vec<Fallback> {
    let calls = during.iter().copied().filter(|it| it.on_fallback && it.point.ends_call);
    let fallback = |(backend, calls): (_, Vec<&Judged>)| Fallback {
        backend,
        until: Moment(calls.iter().map(|it| it.point.start).max().unwrap_or(0)),
        calls: weight(calls),
    };
    by_backend(calls, names).map(fallback).collect()
}

fn spread<'a>(
    episodes: &[Episode<'a>],
    during: &[&'a Judged<'a>],
    origin: &Origin,
    names: &Names,
) -> Vec<Spread> {
    let episodes = || episodes.iter().filter(|it| it.sort != Sort::Detour);
    // A fallback that is used only in incidents has no good time against which an episode could show.
    let unsearched: BTreeSet<_> =
        by_backend(during.iter().copied().filter(|it| it.on_fallback), names)
            .filter(|(_, all)| 10 * all.iter().filter(|it| it.point.failed).count() >= all.len())
            .map(|(_, all)| all[0].backend)
            .filter(|backend| episodes().all(|it| it.backend != *backend))
            .collect();
    let on_fallbacks =
        during.iter().filter(|it| it.point.failed && unsearched.contains(&it.backend));
    let troubled = episodes().flat_map(|it| &it.attempts).chain(on_fallbacks);
    let elsewhere = troubled.copied().filter(|it| !origin.holds(it) && it.began >= origin.began);
    let spread = |(backend, attempts): (_, Vec<&Judged>)| {
        Some(Spread {
            backend,
            symptom: commonest(attempts.iter().filter_map(|it| it.symptom))?,
            began: Moment(attempts.iter().map(|it| it.began).min()?),
            ended: Moment(attempts.iter().map(|it| it.ended).max()?),
            attempts: weight(attempts),
        })
    };
    let places =
        by_backend(elsewhere, names).filter(|(_, attempts)| attempts.len() >= runs::FEWEST);
    let mut spread: Vec<_> = places.filter_map(spread).collect();
    spread.sort_by_key(|spread| spread.began);
    spread
}

fn end_of(episodes: &[Episode]) -> u64 {
    episodes.iter().map(|episode| episode.ended).max().unwrap_or(0)
}

/// The part of `attempts`, which are in the order of time, that began from `first` to `last`.
fn between<'s, 'a>(attempts: &'s [Judged<'a>], first: u64, last: u64) -> &'s [Judged<'a>] {
    let rest = &attempts[attempts.partition_point(|it| it.began < first)..];
    &rest[..rest.partition_point(|it| it.began <= last)]
}

/// How many attempts these stand for.
fn weight<'a, 'b: 'a>(attempts: impl IntoIterator<Item = &'a Judged<'b>>) -> u64 {
    attempts.into_iter().map(|it| it.weight as u64).sum()
}

/// Among equals, the first in their own order.
fn commonest<T: Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut counts: BTreeMap<T, usize> = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_default() += 1);
    counts.into_iter().rev().max_by_key(|(_, count)| *count).map(|(value, _)| value)
}
