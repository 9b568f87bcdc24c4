//! A log along clock time.
//!
//! `point` reduces an attempt to a few figures, `store` keeps a bounded number of those, `symptom`
//! says what was wrong with each, and `series` adds them up in steps of time for `show`.

mod names;
pub mod point;
pub mod series;
pub mod show;
mod store;
pub mod symptom;
pub mod window;
pub mod zone;

use std::collections::{BTreeMap, BTreeSet};

use tokenclock_core::names::Choice;
use tokenclock_core::telemetry::timeline::Timeline;

pub use self::names::{Id, Names};
use self::point::Point;
pub use self::store::MOST_POINTS;
use self::store::Store;
use self::symptom::{Judged, Normal};
use self::window::Asked;

#[derive(Debug, Default)]
pub struct Clock {
    pub names: Names,
    /// Attempts that have no `start_unix_ms`.
    pub without_time: u64,
    /// The span that the user asked about, if that is not the whole log.
    pub asked: Option<Asked>,
    whole: Store,
    /// The attempts in that span. They are kept apart, so that a short span of a long log is
    /// counted exactly.
    narrow: Option<Store>,
    /// For each rule, how many attempts each backend got while it was not a stand-in for another.
    preferred: BTreeMap<Id, BTreeMap<Id, u64>>,
}

impl Clock {
    /// From now on, [`Self::add`] is for the attempts in one span of the log.
    pub fn narrow(&mut self) {
        self.narrow = Some(Store::default());
    }

    pub fn add(&mut self, t: &Timeline) {
        match (self.add_to_whole(t), &mut self.narrow) {
            (Some(point), Some(narrow)) => narrow.add(point),
            (Some(_), None) => {}
            (None, _) => self.without_time += 1,
        }
    }

    /// An attempt outside the span. It still shows what is normal, and when an incident began.
    pub fn add_outside(&mut self, t: &Timeline) {
        self.without_time += u64::from(self.add_to_whole(t).is_none());
    }

    fn add_to_whole(&mut self, t: &Timeline) -> Option<Point> {
        let point = Point::of(t, &mut self.names)?;
        let stands_in = matches!(
            point.choice,
            Some(Choice::Fallback | Choice::Retry | Choice::LeastBad | Choice::State)
        );
        if let (Some(backend), false) = (point.backend, stands_in) {
            *self.preferred.entry(point.rule).or_default().entry(backend).or_default() += 1;
        }
        self.whole.add(point);
        Some(point)
    }

    /// The attempts of the whole log, in the order of [`Judged::began`].
    pub fn judge_whole(&self) -> Vec<Judged<'_>> {
        self.judge(&self.whole)
    }

    /// The same for the span that was asked about, which by default is the whole log.
    pub fn judge_asked(&self) -> Vec<Judged<'_>> {
        self.judge(self.narrow.as_ref().unwrap_or(&self.whole))
    }

    fn judge<'a>(&self, store: &'a Store) -> Vec<Judged<'a>> {
        let (normal, usual) =
            (Normal::learn(self.whole.points().map(|(point, _)| point)), self.usual_backends());
        let preferred: BTreeSet<_> = (self.preferred.iter())
            .flat_map(|(rule, backends)| backends.keys().map(|backend| (*rule, *backend)))
            .collect();
        let judge = |(point, weight): (&'a Point, f64)| Judged {
            backend: point.backend.or_else(|| usual.get(&point.rule).copied()),
            on_fallback: match (point.choice, point.backend) {
                (Some(Choice::Retry), Some(backend)) => !preferred.contains(&(point.rule, backend)),
                (choice, _) => choice == Some(Choice::Fallback),
            },
            ..normal.judge(point, weight)
        };
        let mut judged: Vec<_> = store.points().map(judge).collect();
        // The further keys make the result the same for any order of lines.
        judged.sort_unstable_by_key(|it| (it.began, it.ended, it.point.start, it.symptom));
        judged
    }

    /// For each rule, the backend that gets most of its calls when all is well.
    pub fn usual_backends(&self) -> BTreeMap<Id, Id> {
        let busiest = |backends: &BTreeMap<Id, u64>| {
            backends.iter().max_by_key(|(_, attempts)| **attempts).map(|(backend, _)| *backend)
        };
        self.preferred.iter().filter_map(|(rule, it)| Some((*rule, busiest(it)?))).collect()
    }

    /// The first and last start in the whole log, without those of a clock that was far off.
    pub fn whole_span(&self) -> Option<(u64, u64)> {
        self.whole.span()
    }

    /// The same for the span that was asked about.
    pub fn asked_span(&self) -> Option<(u64, u64)> {
        self.narrow.as_ref().unwrap_or(&self.whole).span()
    }
}
