//! Finds the episodes in which one backend's attempts failed, were slow, or went elsewhere.

use std::collections::{BTreeMap, BTreeSet};

use tokenclock_core::names::{Choice, Kind};

use super::runs::{self, FEWEST, Mark, Rate, Search};
use crate::diagnose::report::clock::symptom::{Judged, Symptom};
use crate::diagnose::report::clock::{Clock, Id};
use crate::diagnose::report::stats::median;

/// Trouble that returns within this time is the same trouble. A log with no attempt for `PAUSE_MS`
/// is taken to have a hole there. Where attempts are rare, both grow with the time between them.
pub const RETURN_MS: u64 = 30_000;
const PAUSE_MS: u64 = 600_000;
/// A wait is long from this time, and this multiple of the normal one.
const LONG_WAIT_MS: u64 = 2000;
const LONG_WAIT: f32 = 10.0;
/// An episode without failures or long waits is mild. Any busy server has such moments, so it must
/// hit many attempts and last. It must also hit half of them, or a tenth and this multiple of the
/// usual share.
pub const FEWEST_IF_MILD: usize = 10;
const SHORTEST_IF_MILD_MS: u64 = 10_000;
const RISE_IF_MILD: f64 = 15.0;
/// A backend on which this share is slow at other times has a queue that comes and goes. Such a
/// queue moves at the pace of its attempts, so there the two times are at least these many of those.
const OFTEN_SLOW: f64 = 0.01;
const ATTEMPTS_IN_LONG_WAIT: u64 = 4;
const ATTEMPTS_IN_SHORTEST: u64 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sort {
    Failures,
    Slowness,
    /// The backend's calls went to a fallback.
    Detour,
}

pub struct Episode<'a> {
    pub backend: Option<Id>,
    pub sort: Sort,
    /// In the order of time. There is at least one.
    pub attempts: Vec<&'a Judged<'a>>,
    pub began: u64,
    pub ended: u64,
    pub is_mild: bool,
}

impl Episode<'_> {
    pub fn rules(&self) -> BTreeSet<Id> {
        self.attempts.iter().map(|it| it.point.rule).collect()
    }
}

pub fn waited_long(attempt: &Judged) -> bool {
    let least_ms = LONG_WAIT_MS.max((LONG_WAIT * attempt.normal_wait.unwrap_or(0.0)) as u64);
    matches!(attempt.symptom, Some(Symptom::LateFirstToken | Symptom::Queued))
        && attempt.ended - attempt.began >= least_ms
}

pub fn find<'a>(attempts: &'a [Judged<'a>], clock: &Clock) -> Vec<Episode<'a>> {
    let bar = runs::bar(attempts.len());
    let (mut backends, mut rules) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for it in attempts {
        backends.entry(it.backend).or_default().push(it);
        if it.point.kind == Some(Kind::First) {
            rules.entry(it.point.rule).or_default().push(it);
        }
    }
    let failures = attempts.iter().map(has_failed).collect();
    let mut episodes = Vec::new();
    for (backend, attempts) in backends {
        let sequence = Sequence::new(backend, &attempts, bar);
        episodes.extend(sequence.failures(failures));
        episodes.extend(sequence.slowness());
    }
    let usual = clock.usual_backends();
    for (rule, calls) in rules {
        episodes.extend(Sequence::new(usual.get(&rule).copied(), &calls, bar).detours());
    }
    episodes
}

fn has_failed(attempt: &Judged) -> bool {
    attempt.point.fault.is_some()
}

/// The attempts of one backend, or the calls of one rule, in the order of time.
struct Sequence<'s, 'a> {
    backend: Option<Id>,
    attempts: &'s [&'a Judged<'a>],
    bar: f64,
    usual_spacing_ms: u64,
    usual_attempt_ms: u64,
}

impl<'s, 'a> Sequence<'s, 'a> {
    fn new(backend: Option<Id>, attempts: &'s [&'a Judged<'a>], bar: f64) -> Self {
        let spacings = attempts.windows(2).map(|pair| (pair[1].began - pair[0].began) as f64);
        let well = attempts.iter().filter(|it| it.symptom.is_none());
        Self {
            backend,
            attempts,
            bar,
            usual_spacing_ms: median(spacings).unwrap_or(0.0) as u64,
            usual_attempt_ms: median(well.map(|it| it.point.to_end.into())).unwrap_or(0.0) as u64,
        }
    }

    fn pause_ms(&self) -> u64 {
        PAUSE_MS.max(30 * self.usual_spacing_ms)
    }

    fn replicas(&self) -> Vec<Vec<usize>> {
        let mut replicas: BTreeMap<Id, Vec<usize>> = BTreeMap::new();
        for (index, it) in self.attempts.iter().enumerate() {
            it.point.replica.into_iter().for_each(|id| replicas.entry(id).or_default().push(index));
        }
        replicas.into_values().collect()
    }

    fn runs(&self, is_hit: fn(&Judged) -> bool, parts: &[Vec<usize>]) -> Vec<Vec<usize>> {
        let marks: Vec<_> =
            self.attempts.iter().map(|it| Mark { at: it.began, hit: is_hit(it) }).collect();
        Search { marks: &marks, bar: self.bar, pause: self.pause_ms() }.runs(parts)
    }

    /// `in_log` is the rate of failures on all backends together.
    fn failures(&self, in_log: Rate) -> Vec<Episode<'a>> {
        let mut runs = self.runs(has_failed, &self.replicas());
        // A backend that hardly ever worked has no better time to compare with, but others have.
        let own: Rate = self.attempts.iter().map(|it| has_failed(it)).collect();
        if runs.is_empty() && own.share() >= 0.8 && own.stands_out(in_log.without(own), self.bar) {
            let failed: Vec<_> = (0..own.all).filter(|i| has_failed(self.attempts[*i])).collect();
            let at = |index: &usize| self.attempts[*index].began;
            let stretches = failed.chunk_by(|a, b| at(b) - at(a) < self.pause_ms());
            runs = stretches.filter(|run| run.len() >= FEWEST).map(Vec::from).collect();
        }
        self.join(runs, Sort::Failures)
    }

    fn slowness(&self) -> Vec<Episode<'a>> {
        // One fault makes some attempts slow and others time out, so both count in the search.
        let mut runs = self.runs(|it| it.symptom.is_some(), &self.replicas());
        runs.iter_mut().for_each(|run| run.retain(|index| !has_failed(self.attempts[*index])));
        let is_slow = |it: &Judged| it.symptom.is_some() && !has_failed(it);
        self.notable(self.join(runs, Sort::Slowness), is_slow)
    }

    fn detours(&self) -> Vec<Episode<'a>> {
        let is_detour = |it: &Judged| it.point.choice == Some(Choice::Fallback);
        self.notable(self.join(self.runs(is_detour, &[]), Sort::Detour), is_detour)
    }

    /// Makes one episode of runs that overlap or follow each other closely.
    fn join(&self, mut runs: Vec<Vec<usize>>, sort: Sort) -> Vec<Episode<'a>> {
        runs.retain(|run| !run.is_empty());
        runs.sort_unstable_by_key(|run| run[0]);
        // Slow moments are too common to be joined across a longer calm.
        let returns_ms = if sort == Sort::Slowness { LONG_WAIT_MS } else { RETURN_MS };
        let returns_ms = returns_ms.max(10 * self.usual_spacing_ms);
        let mut joined: Vec<(u64, u64, BTreeSet<usize>)> = Vec::new();
        for run in runs {
            let began = self.attempts[run[0]].began;
            let ended = run.iter().map(|index| self.attempts[*index].ended).fold(began, u64::max);
            match joined.last_mut().filter(|(_, until, _)| began <= until + returns_ms) {
                Some((_, until, indexes)) => {
                    *until = ended.max(*until);
                    indexes.extend(run);
                }
                None => joined.push((began, ended, run.into_iter().collect())),
            }
        }
        let episode = |(began, ended, indexes): (_, _, BTreeSet<usize>)| {
            let attempts = indexes.into_iter().map(|index| self.attempts[index]).collect();
            Episode { backend: self.backend, sort, attempts, began, ended, is_mild: false }
        };
        joined.into_iter().map(episode).collect()
    }

    /// Drops the mild episodes that are no more than a busy moment.
    fn notable(
        &self,
        mut episodes: Vec<Episode<'a>>,
        is_hit: fn(&Judged) -> bool,
    ) -> Vec<Episode<'a>> {
        let whole = weighted_rate(self.attempts, is_hit);
        episodes.retain_mut(|episode| {
            let last = episode.attempts[episode.attempts.len() - 1].began;
            let during = &self.attempts[self.attempts.partition_point(|it| it.began < episode.began)
                ..self.attempts.partition_point(|it| it.began <= last)];
            let usual = whole.without(weighted_rate(during, is_hit)).share();
            let pace_ms = if usual >= OFTEN_SLOW { self.usual_attempt_ms } else { 0 };
            let long_waits = (episode.attempts.iter()).filter(|it| {
                waited_long(it) && it.ended - it.began >= ATTEMPTS_IN_LONG_WAIT * pace_ms
            });
            episode.is_mild = episode.sort == Sort::Detour || long_waits.count() < FEWEST;
            let shortest_ms = SHORTEST_IF_MILD_MS.max(ATTEMPTS_IN_SHORTEST * pace_ms);
            !episode.is_mild
                || (episode.attempts.len() >= FEWEST_IF_MILD
                    && episode.ended - episode.began >= shortest_ms
                    && highest_share(during, is_hit) >= (RISE_IF_MILD * usual).clamp(0.1, 0.5))
        });
        episodes
    }
}

fn weighted_rate(attempts: &[&Judged], is_hit: fn(&Judged) -> bool) -> Rate {
    let hits = attempts.iter().copied().filter(|it| is_hit(it));
    Rate {
        hits: super::weight(hits) as usize,
        all: super::weight(attempts.iter().copied()) as usize,
    }
}

/// The share of hits among all the attempts, or on one replica if it is higher there.
fn highest_share(attempts: &[&Judged], is_hit: fn(&Judged) -> bool) -> f64 {
    let mut replicas: BTreeMap<Option<Id>, Vec<&Judged>> = BTreeMap::new();
    attempts.iter().for_each(|it| replicas.entry(it.point.replica).or_default().push(it));
    let rates = replicas.values().map(|attempts| weighted_rate(attempts, is_hit));
    let telling = rates.filter(|rate| rate.hits >= FEWEST_IF_MILD);
    telling.map(Rate::share).fold(weighted_rate(attempts, is_hit).share(), f64::max)
}
