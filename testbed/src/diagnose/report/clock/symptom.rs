//! What was wrong with one attempt, and from when to when.
//!
//! The bars are higher than those of the diagnosis: an incident is something that users notice.

use std::collections::BTreeMap;

use serde::Serialize;

use super::names::Id;
use super::point::{Point, Work};
use crate::diagnose::report::stats::{median, quantile};

/// A time is slow at this multiple of the normal one, if it is also longer by these.
const SLOW: f32 = 3.0;
const LEAST_EXTRA_WAIT_MS: f32 = 250.0;
const LEAST_EXTRA_PER_TOKEN_MS: f32 = 10.0;
/// Normal is the median of a good stretch of attempts: this quantile of all stretches. That holds
/// even if most of the log is an incident, and a few lucky cache hits do not move it.
const GOOD: f64 = 0.05;
const STRETCH: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    /// No token came in time, or the tokens stopped.
    Silent,
    Errors,
    Throttled,
    Loading,
    /// The backend or the filter found fault with the request.
    Rejected,
    /// It waited long for a slot in the filter, or got none.
    Queued,
    LateFirstToken,
    SlowTokens,
}

#[derive(Clone, Copy, Debug)]
pub struct Judged<'a> {
    pub point: &'a Point,
    /// How many attempts it stands for.
    pub weight: f64,
    /// For an attempt that was never sent, the backend that its rule mostly uses.
    pub backend: Option<Id>,
    pub on_fallback: bool,
    pub symptom: Option<Symptom>,
    /// The Unix milliseconds of the symptom, which for a stall are well after the attempt's start.
    /// With no symptom, both are the dispatch.
    pub began: u64,
    pub ended: u64,
    pub normal_wait: Option<f32>,
    pub normal_per_token: Option<f32>,
}

/// Each backend is compared with itself, on inputs of about the same size.
pub struct Normal {
    waits: BTreeMap<Work, BTreeMap<u8, f32>>,
    per_token: BTreeMap<Work, f32>,
}

impl Normal {
    pub fn learn<'a>(points: impl Iterator<Item = &'a Point>) -> Self {
        let mut points: Vec<_> = points.collect();
        points.sort_unstable_by_key(|point| (point.start, point.to_end.to_bits()));
        let mut waits: BTreeMap<Work, BTreeMap<u8, Vec<_>>> = BTreeMap::new();
        let mut per_token: BTreeMap<Work, Vec<_>> = BTreeMap::new();
        for point in points {
            if let (Some(ms), true) = (point.wait, point.answered) {
                waits.entry(point.work).or_default().entry(point.input_size).or_default().push(ms);
            }
            if let Some(ms) = point.per_token {
                per_token.entry(point.work).or_default().push(ms);
            }
        }
        Self {
            waits: waits.into_iter().map(|(work, sizes)| (work, normals(sizes))).collect(),
            per_token: normals(per_token),
        }
    }

    fn wait(&self, point: &Point) -> Option<f32> {
        let (sizes, size) = (self.waits.get(&point.work)?, point.input_size);
        // A rare size takes no longer than a larger one, nor than a smaller one in proportion.
        sizes.range(size..).next().map(|(_, ms)| *ms).or_else(|| {
            let (smaller, ms) = sizes.last_key_value()?;
            Some(ms * f32::from(size - smaller).exp2())
        })
    }

    pub fn judge<'a>(&self, point: &'a Point, weight: f64) -> Judged<'a> {
        let (normal_wait, normal_per_token) =
            (self.wait(point), self.per_token.get(&point.work).copied());
        let is_slow = |ms: Option<f32>, normal: Option<f32>, least_extra: f32| {
            ms.zip(normal)
                .is_some_and(|(ms, normal)| ms >= (SLOW * normal).max(normal + least_extra))
        };
        let with_queue = point.queue + normal_wait.unwrap_or(0.0);
        let symptom = if point.fault.is_some() {
            point.fault
        } else if is_slow(point.wait, normal_wait, LEAST_EXTRA_WAIT_MS) {
            Some(Symptom::LateFirstToken)
        } else if is_slow(point.per_token, normal_per_token, LEAST_EXTRA_PER_TOKEN_MS) {
            Some(Symptom::SlowTokens)
        } else if is_slow(Some(with_queue), normal_wait.or(Some(0.0)), LEAST_EXTRA_WAIT_MS) {
            Some(Symptom::Queued)
        } else {
            None
        };
        let answer = point.to_dispatch + point.wait.unwrap_or(0.0);
        let (began, ended) = match symptom {
            None => (point.to_dispatch, point.to_dispatch),
            Some(Symptom::Silent) => (point.to_last_token, point.to_end),
            Some(Symptom::Queued) => (0.0, point.to_dispatch),
            Some(Symptom::LateFirstToken) => (point.to_dispatch, answer),
            Some(Symptom::SlowTokens) => (answer.min(point.to_end), point.to_end),
            Some(_) => (point.to_end, point.to_end),
        };
        Judged {
            point,
            weight,
            backend: point.backend,
            on_fallback: false,
            symptom,
            began: point.after(began),
            ended: point.after(ended),
            normal_wait,
            normal_per_token,
        }
    }
}

/// Each list of `times` is in the order of the clock.
fn normals<K: Ord>(times: BTreeMap<K, Vec<f32>>) -> BTreeMap<K, f32> {
    let normal = |times: &[f32]| {
        let stretches = times.chunks(STRETCH).filter(|stretch| 2 * stretch.len() > STRETCH);
        quantile(stretches.filter_map(|it| median(it.iter().map(|ms| f64::from(*ms)))), GOOD)
    };
    times.into_iter().filter_map(|(key, times)| Some((key, normal(&times)? as f32))).collect()
}
