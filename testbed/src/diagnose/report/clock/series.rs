//! Attempts added up in equal steps of time, for the whole log and for each backend and replica.

use std::collections::BTreeMap;

use serde::Serialize;
use tokenclock_core::names::Kind;
use tokenclock_core::telemetry::timeline::round;

use super::names::{Id, Names};
use super::point::Point;
use super::symptom::Judged;
use super::zone::{Moment, Zone};
use crate::diagnose::report::stats::weighted_quantile;

/// The lengths that a step may have, in seconds. Beyond them it doubles.
const STEPS: [u64; 18] =
    [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400];

/// An attempt counts where it began, and a call with the attempt that ended it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Counts {
    pub calls: u64,
    pub failed_calls: u64,
    pub fallback_calls: u64,
    pub attempts: u64,
    pub failed_attempts: u64,
    /// Those that failed or were slow.
    pub troubled_attempts: u64,
    pub retries: u64,
    pub hedges: u64,
    pub continuations: u64,
}

impl<'a, 'b: 'a> FromIterator<&'a Judged<'b>> for Counts {
    fn from_iter<I: IntoIterator<Item = &'a Judged<'b>>>(attempts: I) -> Self {
        let mut counts = Self::default();
        for it in attempts {
            let (point, one_if) = (it.point, |yes| if yes { it.weight as u64 } else { 0 });
            counts.calls += one_if(point.ends_call);
            counts.failed_calls += one_if(point.fails_call);
            counts.fallback_calls += one_if(point.ends_call && it.on_fallback);
            counts.attempts += one_if(true);
            counts.failed_attempts += one_if(point.failed);
            counts.troubled_attempts += one_if(it.symptom.is_some());
            counts.retries += one_if(point.kind == Some(Kind::Retry));
            counts.hedges += one_if(point.kind == Some(Kind::Hedge));
            counts.continuations += one_if(point.kind == Some(Kind::Continuation));
        }
        counts
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Step {
    pub from: Moment,
    #[serde(flatten)]
    pub counts: Counts,
    pub fallback_share: Option<f64>,
    /// From the call's arrival; for a backend or a replica, from the dispatch.
    pub first_token_p50_ms: Option<f64>,
    pub first_token_p95_ms: Option<f64>,
}

/// A backend as a whole, or one of its replicas.
#[derive(Debug, Serialize)]
pub struct Place {
    /// None for the attempts that the filter sent nowhere.
    pub backend: Option<String>,
    pub replica: Option<String>,
    pub steps: Vec<Step>,
}

#[derive(Debug, Serialize)]
pub struct Series {
    pub from: Moment,
    pub until: Moment,
    pub step_ms: u64,
    /// The log was too long to keep whole, so common counts are estimates.
    pub estimated: bool,
    pub steps: Vec<Step>,
    /// Each backend, followed by its replicas. Those with most trouble come first.
    pub places: Vec<Place>,
    pub places_left_out: usize,
}

/// How much there is room for.
#[derive(Clone, Copy)]
pub struct Size {
    pub steps: u64,
    /// Of backends, and as many again of replicas.
    pub places: usize,
}

type Attempts<'a> = Vec<&'a Judged<'a>>;
/// A backend, perhaps one of its replicas, and the attempts there.
type OnPlace<'a> = (Option<Id>, Option<Id>, Attempts<'a>);

impl Series {
    /// In whole steps that cover the time from `first` to `last`.
    pub fn of(
        attempts: &[Judged],
        (first, last): (u64, u64),
        size: Size,
        names: &Names,
        zone: &Zone,
    ) -> Self {
        let (from, step_ms) = round_steps(first, last, size.steps, zone);
        let count = (last - from) / step_ms + 1;
        let until = from + count * step_ms;
        let within: Attempts =
            attempts.iter().filter(|it| (from..until).contains(&it.point.start)).collect();
        let steps = |attempts: &Attempts, first_token: fn(&Point) -> Option<f32>| {
            let mut steps = vec![Vec::new(); count as usize];
            attempts
                .iter()
                .for_each(|it| steps[((it.point.start - from) / step_ms) as usize].push(*it));
            let starts = (0..).map(|index| Moment(from + index * step_ms));
            steps.iter().zip(starts).map(|(it, from)| Step::of(from, it, first_token)).collect()
        };
        let (chosen, places_left_out) = choose_places(&within, size.places, names);
        let place = |(backend, replica, attempts): OnPlace| Place {
            backend: backend.map(|id| names.backends.name(id).into()),
            replica: replica.map(|id| names.replicas.name(id).into()),
            steps: steps(&attempts, Point::first_token),
        };
        Self {
            from: Moment(from),
            until: Moment(until),
            step_ms,
            estimated: within.iter().any(|it| it.weight > 1.0),
            steps: steps(&within, |point| point.call_first_token),
            places: chosen.into_iter().map(place).collect(),
            places_left_out,
        }
    }

    /// The shortest `strftime` pattern that tells its steps apart.
    pub fn time_pattern(&self, zone: &Zone) -> &'static str {
        let one_day = zone.at(self.from).date() == zone.at(Moment(self.until.0 - 1)).date();
        match self.step_ms {
            ..60_000 => "%T",
            86_400_000.. => "%F",
            _ if one_day => "%H:%M",
            _ => "%m-%d %H:%M",
        }
    }
}

impl Step {
    fn of(from: Moment, attempts: &[&Judged], first_token: fn(&Point) -> Option<f32>) -> Self {
        let counts: Counts = attempts.iter().copied().collect();
        let times: Vec<_> = (attempts.iter())
            .filter_map(|it| Some((first_token(it.point)?.into(), it.weight)))
            .collect();
        Self {
            from,
            fallback_share: (counts.calls > 0)
                .then(|| round(counts.fallback_calls as f64 / counts.calls as f64)),
            first_token_p50_ms: weighted_quantile(times.clone(), 0.5).map(round),
            first_token_p95_ms: weighted_quantile(times, 0.95).map(round),
            counts,
        }
    }
}

/// The start and length of at most `most` steps that cover the span, and begin at round times.
pub fn round_steps(first: u64, last: u64, most: u64, zone: &Zone) -> (u64, u64) {
    let offset_ms = i64::from(zone.at(Moment(first)).offset().seconds()) * 1000;
    let longest = STEPS[STEPS.len() - 1];
    let lengths = STEPS.into_iter().chain((1..32).map(|doublings| longest << doublings));
    let start = |step_ms: u64| {
        first.saturating_sub((first as i64 + offset_ms).rem_euclid(step_ms as i64) as u64)
    };
    let mut choices = lengths.map(|seconds| (start(seconds * 1000), seconds * 1000));
    choices.find(|(from, step_ms)| (last - from) / step_ms < most).unwrap_or((first, last + 1))
}

/// The backends and replicas with most trouble, or else most attempts, and the number of the rest.
fn choose_places<'a>(
    attempts: &Attempts<'a>,
    most: usize,
    names: &Names,
) -> (Vec<OnPlace<'a>>, usize) {
    let mut places: BTreeMap<_, Attempts> = BTreeMap::new();
    for it in attempts {
        places.entry((it.point.backend, None)).or_default().push(it);
        if it.point.replica.is_some() {
            places.entry((it.point.backend, it.point.replica)).or_default().push(it);
        }
    }
    let mut places: Vec<_> = places.into_iter().map(|(at, it)| (at.0, at.1, it)).collect();
    let count = places.len();
    places.sort_by_cached_key(|(backend, replica, attempts)| {
        let counts: Counts = attempts.iter().copied().collect();
        let name =
            (backend.map(|id| names.backends.name(id)), replica.map(|id| names.replicas.name(id)));
        (std::cmp::Reverse((counts.troubled_attempts, counts.attempts)), name)
    });
    let (mut backends, mut replicas): (Vec<_>, Vec<_>) =
        places.into_iter().partition(|(_, replica, _)| replica.is_none());
    backends.truncate(most);
    replicas.retain(|replica| backends.iter().any(|backend| backend.0 == replica.0));
    replicas.truncate(most);
    let mut chosen = Vec::new();
    for backend in backends {
        let id = backend.0;
        chosen.push(backend);
        chosen.extend(replicas.extract_if(.., |replica| replica.0 == id));
    }
    let left_out = count - chosen.len();
    (chosen, left_out)
}
