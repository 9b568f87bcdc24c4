//! Groups the episodes that belong to one incident.

use std::collections::BTreeMap;

use super::episode::{Episode, RETURN_MS};
use crate::diagnose::report::clock::Id;
use crate::diagnose::report::stats::median;

/// From this many mild incidents of a backend, only those of several times the usual size count.
const ROUTINE: usize = 4;
const UNUSUAL_SIZE: f64 = 4.0;

/// The episodes of each incident, in the order in which they began.
///
/// Trouble spreads between the backends of one rule, as calls move from one to another. Backends
/// that share no rule have separate incidents, even at the same time.
pub fn group(mut episodes: Vec<Episode>) -> Vec<Vec<Episode>> {
    episodes.sort_by_key(|episode| (episode.began, episode.sort));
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
    without_routine(groups)
}

fn without_routine(mut groups: Vec<Vec<Episode>>) -> Vec<Vec<Episode>> {
    let is_mild = |group: &[Episode]| group.iter().all(|episode| episode.is_mild);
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
