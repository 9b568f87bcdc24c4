//! Finds each backend's episodes of trouble, and groups those that belong to one incident.

use std::collections::{BTreeMap, BTreeSet};

use tokenclock_core::names::{Choice, Kind};

use super::runs::{self, FEWEST, Mark, Rate, Search};
use crate::diagnose::report::clock::symptom::{Judged, Symptom};
use crate::diagnose::report::clock::{Clock, Id};
use crate::diagnose::report::stats::median;

/// Trouble that returns within this time is the same trouble. A log with no attempt for `PAUSE_MS`
/// is taken to have a hole there. Where attempts are rare, both grow with the time between them.
const RETURN_MS: u64 = 30_000;
const PAUSE_MS: u64 = 600_000;
/// Without failures or waits of this length, an episode is mild. Any busy server has such moments,
/// so they count only if they hit many attempts, last, and are not routine.
const LONG_WAIT_MS: u64 = 2000;
const FEWEST_IF_MILD: usize = 10;
const SHORTEST_IF_MILD_MS: u64 = 10_000;
/// From this many mild episodes of a backend, only those of several times the usual size count.
const ROUTINE: usize = 4;
const UNUSUAL_SIZE: f64 = 4.0;

/// A time in which a backend's attempts failed or were slow, or in which its calls went elsewhere.
pub struct Episode<'a> {
    pub backend: Option<Id>,
    /// Whether `attempts` are those that went to a fallback instead of the backend.
    pub is_detour: bool,
    /// In the order of time. There is at least one.
    pub attempts: Vec<&'a Judged<'a>>,
    pub began: u64,
    pub ended: u64,
    /// The time within it that some run covers.
    covered_ms: u64,
}

impl<'a> Episode<'a> {
    fn is_mild(&self) -> bool {
        let is_grave = |it: &&&Judged| {
            let waited =
                it.symptom != Some(Symptom::SlowTokens) && it.ended - it.began >= LONG_WAIT_MS;
            it.point.failed || waited
        };
        self.is_detour || self.attempts.iter().filter(is_grave).count() < FEWEST
    }

    fn lasts(&self) -> bool {
        self.attempts.len() >= FEWEST_IF_MILD
            && self.covered_ms >= SHORTEST_IF_MILD_MS.max((self.ended - self.began) / 2)
    }

    pub fn rules(&self) -> BTreeSet<Id> {
        self.attempts.iter().map(|it| it.point.rule).collect()
    }
}

/// The episodes of each incident. The first of them is the one that began first.
pub fn find<'a>(attempts: &'a [Judged<'a>], clock: &Clock) -> Vec<Vec<Episode<'a>>> {
    let bar = runs::bar(attempts.len());
    let (mut backends, mut rules) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for it in attempts {
        backends.entry(it.backend).or_default().push(it);
        if it.point.kind == Some(Kind::First) {
            rules.entry(it.point.rule).or_default().push(it);
        }
    }
    let failures = attempts.iter().map(|it| it.point.fault.is_some()).collect();
    let mut episodes = Vec::new();
    for (backend, attempts) in backends {
        episodes.extend(Sequence::new(backend, &attempts).troubles(failures, bar));
    }
    let usual = clock.usual_backends();
    for (rule, calls) in rules {
        episodes.extend(Sequence::new(usual.get(&rule).copied(), &calls).detours(bar));
    }
    without_routine(group(episodes))
}

/// The attempts of one backend, or the calls of one rule, in the order of time.
struct Sequence<'s, 'a> {
    backend: Option<Id>,
    attempts: &'s [&'a Judged<'a>],
    usual_spacing_ms: u64,
}

impl<'s, 'a> Sequence<'s, 'a> {
    fn new(backend: Option<Id>, attempts: &'s [&'a Judged<'a>]) -> Self {
        let spacings = attempts.windows(2).map(|pair| (pair[1].began - pair[0].began) as f64);
        Self { backend, attempts, usual_spacing_ms: median(spacings).unwrap_or(0.0) as u64 }
    }

    fn pause_ms(&self) -> u64 {
        PAUSE_MS.max(30 * self.usual_spacing_ms)
    }

    fn runs(&self, is_hit: fn(&Judged) -> bool, parts: &[Vec<usize>], bar: f64) -> Vec<Vec<usize>> {
        let marks: Vec<_> =
            self.attempts.iter().map(|it| Mark { at: it.began, hit: is_hit(it) }).collect();
        Search { marks: &marks, bar, pause: self.pause_ms() }.runs(parts)
    }

    /// `failures` are those of the whole log.
    fn troubles(&self, failures: Rate, bar: f64) -> Vec<Episode<'a>> {
        let mut replicas: BTreeMap<Id, Vec<usize>> = BTreeMap::new();
        for (index, it) in self.attempts.iter().enumerate() {
            it.point.replica.into_iter().for_each(|id| replicas.entry(id).or_default().push(index));
        }
        let replicas: Vec<_> = replicas.into_values().collect();
        let mut runs = self.runs(|it| it.symptom.is_some(), &replicas, bar);
        // A backend that hardly ever worked has no better time to compare with, but others have.
        let own: Rate = self.attempts.iter().map(|it| it.point.fault.is_some()).collect();
        if runs.is_empty() && own.share() >= 0.8 && own.stands_out(failures.without(own), bar) {
            let failed: Vec<_> =
                (0..own.all).filter(|i| self.attempts[*i].point.fault.is_some()).collect();
            let at = |index: &usize| self.attempts[*index].began;
            let stretches = failed.chunk_by(|a, b| at(b) - at(a) < self.pause_ms());
            runs = stretches.filter(|run| run.len() >= FEWEST).map(Vec::from).collect();
        }
        self.episodes(runs, false)
    }

    fn detours(&self, bar: f64) -> Vec<Episode<'a>> {
        self.episodes(self.runs(|it| it.point.choice == Some(Choice::Fallback), &[], bar), true)
    }

    fn episodes(&self, mut runs: Vec<Vec<usize>>, is_detour: bool) -> Vec<Episode<'a>> {
        runs.retain(|run| !run.is_empty());
        runs.sort_unstable_by_key(|run| run[0]);
        let returns_ms = RETURN_MS.max(10 * self.usual_spacing_ms);
        let mut episodes: Vec<(Episode, BTreeSet<usize>)> = Vec::new();
        for run in runs {
            let began = self.attempts[run[0]].began;
            let ended = run.iter().map(|index| self.attempts[*index].ended).fold(began, u64::max);
            match episodes.last_mut().filter(|(last, _)| began <= last.ended + returns_ms) {
                Some((last, indexes)) => {
                    last.covered_ms += ended.saturating_sub(began.max(last.ended));
                    last.ended = last.ended.max(ended);
                    indexes.extend(run);
                }
                None => {
                    let (backend, attempts, covered_ms) = (self.backend, Vec::new(), ended - began);
                    let episode =
                        Episode { backend, is_detour, attempts, began, ended, covered_ms };
                    episodes.push((episode, run.into_iter().collect()));
                }
            }
        }
        let filled = episodes.into_iter().map(|(episode, indexes)| Episode {
            attempts: indexes.into_iter().map(|index| self.attempts[index]).collect(),
            ..episode
        });
        filled.filter(|episode| !episode.is_mild() || episode.lasts()).collect()
    }
}

/// Trouble spreads between the backends of one rule, as calls move from one to another. Backends
/// that share no rule have separate incidents, even at the same time.
fn group(mut episodes: Vec<Episode>) -> Vec<Vec<Episode>> {
    episodes.sort_by_key(|episode| (episode.began, episode.is_detour));
    let mut groups: Vec<Vec<Episode>> = Vec::new();
    // For each rule, its latest group and when that left the rule alone.
    let mut latest: BTreeMap<Id, (usize, u64)> = BTreeMap::new();
    for episode in episodes {
        let rules = episode.rules();
        let open = (rules.iter().filter_map(|rule| latest.get(rule)))
            .filter(|(_, ended)| episode.began <= ended + RETURN_MS);
        let index = open.map(|(index, _)| *index).min().unwrap_or(groups.len());
        for rule in rules {
            let entry = latest.entry(rule).or_default();
            *entry = (index, entry.1.max(episode.ended));
        }
        match groups.get_mut(index) {
            Some(group) => group.push(episode),
            None => groups.push(vec![episode]),
        }
    }
    groups
}

fn without_routine(mut groups: Vec<Vec<Episode>>) -> Vec<Vec<Episode>> {
    let is_mild = |group: &[Episode]| group.iter().all(Episode::is_mild);
    let mut sizes: BTreeMap<_, Vec<f64>> = BTreeMap::new();
    for group in groups.iter().filter(|group| is_mild(group)) {
        sizes.entry(group[0].backend).or_default().push(size(group));
    }
    sizes.retain(|_, sizes| sizes.len() >= ROUTINE);
    let usual: BTreeMap<_, _> =
        sizes.into_iter().filter_map(|(backend, sizes)| Some((backend, median(sizes)?))).collect();
    groups.retain(|group| {
        let usual = usual.get(&group[0].backend).unwrap_or(&0.0);
        !is_mild(group) || size(group) >= UNUSUAL_SIZE * usual
    });
    groups
}

/// How bad an incident was: its attempts, of which one that failed its call counts tenfold.
pub fn size(group: &[Episode]) -> f64 {
    let attempts = group.iter().flat_map(|episode| &episode.attempts);
    attempts.map(|it| if it.point.fails_call { 10.0 * it.weight } else { it.weight }).sum()
}
