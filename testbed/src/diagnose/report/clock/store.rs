//! Keeps the points of a log of any length in bounded memory.
//!
//! A uniform sample of a week's log would hold next to nothing of a bad half minute. So points are
//! sorted into classes by how they ended and how long they took, and only the largest class is ever
//! thinned. Rare classes, which is where trouble is, stay whole.

use std::collections::BTreeMap;

use super::point::Point;
use super::symptom::Symptom;

/// Up to this many attempts, all are kept.
pub const MOST_POINTS: usize = 200_000;
/// A start is taken for a wrong clock only if it is at least this far from nearly all others.
const FAR_MS: u64 = 3_600_000;

/// Its fault, and the orders of magnitude of its waits and of its time per token.
type Class = (Option<Symptom>, u32, u32);

#[derive(Debug, Default)]
struct Kept {
    points: Vec<Point>,
    /// Each point stands for two to this power.
    halvings: u32,
}

#[derive(Debug)]
pub struct Store {
    classes: BTreeMap<Class, Kept>,
    len: usize,
    random: fastrand::Rng,
}

impl Default for Store {
    fn default() -> Self {
        Self { classes: BTreeMap::new(), len: 0, random: fastrand::Rng::with_seed(0) }
    }
}

impl Store {
    pub fn add(&mut self, point: Point) {
        let magnitude = |ms: f32| (ms as u64).max(1).ilog2();
        let waits = point.queue + point.wait.unwrap_or(0.0);
        let class = (point.fault, magnitude(waits), magnitude(point.per_token.unwrap_or(0.0)));
        let kept = self.classes.entry(class).or_default();
        if self.random.u64(..).trailing_zeros() >= kept.halvings {
            kept.points.push(point);
            self.len += 1;
        }
        if self.len > MOST_POINTS
            && let Some(largest) = self.classes.values_mut().max_by_key(|kept| kept.points.len())
        {
            self.len -= largest.points.len();
            largest.points.retain(|_| self.random.bool());
            largest.points.shrink_to_fit();
            largest.halvings += 1;
            self.len += largest.points.len();
        }
    }

    /// Each with the number of attempts that it stands for.
    pub fn points(&self) -> impl Iterator<Item = (&Point, f64)> {
        self.classes.values().flat_map(|kept| {
            let weight = f64::from(kept.halvings).exp2();
            kept.points.iter().map(move |point| (point, weight))
        })
    }

    /// The first and last start. One date in 1970 must not squeeze the rest into a single step, so
    /// the outermost hundredth counts only as far as it is near the rest.
    pub fn span(&self) -> Option<(u64, u64)> {
        let mut starts: Vec<_> = self.points().map(|(point, _)| point.start).collect();
        starts.sort_unstable();
        let last = starts.len().checked_sub(1)?;
        let outer = if starts.len() < 5 { 0 } else { starts.len().div_ceil(100) };
        let (low, high) = (starts[outer], starts[last - outer]);
        let reach = (3 * (high - low)).max(FAR_MS);
        starts.retain(|start| (low.saturating_sub(reach)..=high + reach).contains(start));
        Some((*starts.first()?, *starts.last()?))
    }
}
