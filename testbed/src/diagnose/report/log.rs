//! Everything that is kept of a log, however long it is.

use tokenclock_core::telemetry::timeline::Timeline;

use super::attempt::{Attempt, Stage};
use super::calls::Slowest;
use super::clock::Clock;
use super::cohort::{Cohort, Dimension, Groups, kind_of_work};
use super::continued::{ContinuedAnswers, Correction};
use super::extra::ExtraAttempts;
use super::stats::Distribution;

/// The size of the sample. It still holds fifty attempts of a fault that hits one in a thousand.
pub const SAMPLE_SIZE: usize = 50_000;

/// Counts and percentiles cover every attempt. What needs the attempts themselves uses `sample`.
#[derive(Debug)]
pub struct Log {
    pub all: Cohort,
    /// In the order of [`Stage::ALL`].
    pub stages: [Distribution; Stage::ALL.len()],
    /// In the order of [`Dimension::ALL`].
    pub segments: [Groups<Cohort>; Dimension::ALL.len()],
    pub kinds_of_work: Groups<Cohort>,
    pub outcomes: Groups<u64>,
    /// In observe mode, the outcomes that enforcing would have brought about.
    pub would_have: Groups<u64>,
    pub(super) extra: ExtraAttempts,
    pub(super) clock: Clock,
    continued: ContinuedAnswers,
    pub slowest: Slowest,
    /// All attempts, or a uniform sample of [`SAMPLE_SIZE`].
    pub sample: Vec<Timeline>,
    /// The first and last Unix millisecond of each file.
    spans: Vec<(u64, u64)>,
    span_is_open: bool,
    random: fastrand::Rng,
}

impl Default for Log {
    fn default() -> Self {
        Self {
            all: Cohort::default(),
            stages: Default::default(),
            segments: Default::default(),
            kinds_of_work: Groups::default(),
            outcomes: Groups::default(),
            would_have: Groups::default(),
            extra: ExtraAttempts::default(),
            clock: Clock::default(),
            continued: ContinuedAnswers::default(),
            slowest: Slowest::default(),
            sample: Vec::new(),
            spans: Vec::new(),
            span_is_open: false,
            // The same files give the same report.
            random: fastrand::Rng::with_seed(0),
        }
    }
}

impl FromIterator<Timeline> for Log {
    fn from_iter<I: IntoIterator<Item = Timeline>>(timelines: I) -> Self {
        let mut log = Self::default();
        timelines.into_iter().for_each(|t| log.add(t));
        log
    }
}

impl Log {
    pub fn add(&mut self, t: Timeline) {
        self.all.add(&t);
        for (stage, times) in Stage::ALL.iter().zip(&mut self.stages) {
            times.add(stage.of(&t));
        }
        for (dimension, groups) in Dimension::ALL.iter().zip(&mut self.segments) {
            groups.update(dimension.of(&t), |cohort| cohort.add(&t));
        }
        self.kinds_of_work.update(&kind_of_work(&t), |cohort| cohort.add(&t));
        match &t.cause {
            Some(cause) => {
                self.outcomes.update(&format!("{} ({cause})", t.ending()), |count| *count += 1)
            }
            None => self.outcomes.update(t.ending(), |count| *count += 1),
        }
        if t.outcome != t.ending() {
            self.would_have.update(&t.outcome, |count| *count += 1);
        }
        self.extra.add(&t);
        self.clock.add(&t);
        self.add_earlier_output(&t);
        self.slowest.add(&t);
        self.extend_span(&t);
        if self.sample.len() < SAMPLE_SIZE {
            self.sample.push(t);
        } else if let Some(kept) =
            self.sample.get_mut(self.random.u64(..self.all.attempts) as usize)
        {
            *kept = t;
        }
    }

    /// A continued call's whole output counts in the cohorts of the attempt that completed it.
    fn add_earlier_output(&mut self, t: &Timeline) {
        let Some(Correction { last, before, now }) = self.continued.add(t) else { return };
        let correct = |cohort: &mut Cohort| {
            let tokens = &mut cohort.completed_output_tokens;
            *tokens = tokens.saturating_sub(before).saturating_add(now);
        };
        correct(&mut self.all);
        for (dimension, groups) in Dimension::ALL.iter().zip(&mut self.segments) {
            groups.update(dimension.of(last), correct);
        }
        self.kinds_of_work.update(&kind_of_work(last), correct);
    }

    fn extend_span(&mut self, t: &Timeline) {
        let Some(start) = t.start_unix_ms else { return };
        let end = start.saturating_add(t.total_ms.unwrap_or(0.0) as u64);
        match self.spans.last_mut() {
            Some(span) if self.span_is_open => *span = (span.0.min(start), span.1.max(end)),
            _ => self.spans.push((start, end)),
        }
        self.span_is_open = true;
    }

    pub fn end_file(&mut self) {
        self.span_is_open = false;
    }

    /// The first and last Unix millisecond.
    pub fn span(&self) -> Option<(u64, u64)> {
        self.spans.iter().copied().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
    }

    /// The time that some file covers. Replicas' logs overlap, and separate runs have pauses
    /// between them.
    pub fn covered_ms(&self) -> Option<f64> {
        let mut spans = self.spans.clone();
        spans.sort_unstable();
        let (covered, _) = spans.into_iter().fold((0, 0), |(covered, reached), (start, end)| {
            (covered + end.saturating_sub(start.max(reached)), end.max(reached))
        });
        (covered > 0).then_some(covered as f64)
    }

    /// How many attempts each one in the sample stands for.
    pub fn sample_weight(&self) -> f64 {
        self.all.attempts as f64 / self.sample.len().max(1) as f64
    }

    pub fn is_sampled(&self) -> bool {
        self.all.attempts > self.sample.len() as u64
    }

    pub fn stage(&self, stage: Stage) -> &Distribution {
        &self.stages[stage as usize]
    }
}
