//! The limits that one server is held to under one rule.

use core::time::Duration;

use super::siblings::Pace;
use crate::config::{self, Routing};

/// A replica does much worse than its siblings at this multiple of their CV or their mean gap.
const MUCH_WORSE: f64 = 3.0;
const CLEARLY_WORSE: f64 = 1.5;

/// However even and fast its siblings are, this much is no trouble to a reader.
const LOWEST_CV_LIMIT: f64 = 0.5;
const LEAST_GAP_EXCESS_MS: f64 = 25.0;

#[derive(Clone, Copy, Debug)]
pub struct Limits<'a> {
    pub routing: &'a Routing,
    pub max_cv: f64,
    /// The operator has set `max_cv`, so it holds whatever causes the pauses.
    pub cv_is_absolute: bool,
    /// A limit on the mean gap besides the one that follows from the baseline.
    pub max_gap_ms: Option<f64>,
    /// Above this CV, pauses are not put down to other proxies' prompts, which its siblings get too.
    pub most_unseen_cv: f64,
    /// Trouble in its timing is load only once it has lasted this long.
    pub patience: Duration,
}

impl<'a> Limits<'a> {
    pub fn new(backend: &config::Backend, routing: &'a Routing) -> Self {
        Self {
            routing,
            max_cv: backend.max_observed_cv.unwrap_or(routing.max_observed_cv),
            cv_is_absolute: backend.max_observed_cv.is_some() || routing.max_cv_is_written,
            max_gap_ms: None,
            most_unseen_cv: f64::INFINITY,
            patience: Duration::ZERO,
        }
    }

    /// For a server on which a burst of prompts may take this long to pass.
    pub(super) fn allowing(self, burst: Duration) -> Self {
        Self { patience: if self.cv_is_absolute { Duration::ZERO } else { burst }, ..self }
    }

    /// For a replica whose siblings keep this pace.
    pub(super) fn beside(self, siblings: Pace) -> Self {
        let (cv, gap_ms) = (f64::from(siblings.cv), f64::from(siblings.gap_ms));
        let relative_cv = (cv * MUCH_WORSE).max(LOWEST_CV_LIMIT).min(self.max_cv);
        let slowdown = MUCH_WORSE.max(self.routing.max_slowdown);
        Self {
            max_cv: if self.cv_is_absolute { self.max_cv } else { relative_cv },
            max_gap_ms: Some((gap_ms * slowdown).max(gap_ms + LEAST_GAP_EXCESS_MS)),
            most_unseen_cv: cv * CLEARLY_WORSE,
            ..self
        }
    }
}
