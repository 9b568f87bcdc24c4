//! The three timing signals: CV, mean gap and first token.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use super::baseline::{Baseline, BySize};
use super::evidence::{ALPHA, Evidence, Ewma, Served};
use super::{Sample, Witness};
use crate::config::{LoadSignal, Routing};
use crate::names::Signal;
use crate::time::Instant;

/// Slowdowns smaller than these are noise, however fast the baseline is.
const GAP_NOISE_MS: f64 = 5.0;
const FIRST_TOKEN_NOISE_MS: f64 = 50.0;

/// A GPU reads about this many prompt tokens in the time that it takes to write one.
const PREFILL_TOKENS_PER_GAP: f64 = 100.0;
const FASTEST_GAP_MS: f64 = 10.0;

/// No sample counts for more than this multiple of its limit.
const CLAMP: f64 = 3.0;

/// Bad samples that all come within this time may be one hiccup, seen by every stream at once.
const HICCUP: Duration = Duration::from_secs(1);

/// Good samples in a row that close an episode.
const CALM: u8 = 8;

/// Samples are few while a backend is loaded, so each weighs more.
const ALPHA_WHILE_LOADED: f64 = 0.5;

/// The length of the answer by which backends are compared.
const TYPICAL_TOKENS: f64 = 64.0;

/// A rule's limits for one backend.
#[derive(Clone, Copy, Debug)]
pub struct Limits<'a> {
    pub routing: &'a Routing,
    pub max_cv: f64,
}

/// One sample of one signal.
struct Reading {
    value: f64,
    limit: f64,
    /// The sample alone shows lasting trouble.
    lasting: bool,
    span: Duration,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Meter {
    average: Ewma,
    /// Bad samples with no good one between them, and their mean.
    run: Evidence,
    run_mean: Ewma,
    /// Bad samples since the backend was last calm.
    episode: Evidence,
    good_in_a_row: u8,
}

/// How samples are taken in.
#[derive(Clone, Copy)]
pub struct Hearing<'a> {
    pub now: Instant,
    pub witness: Witness,
    pub served: &'a Served,
    pub limits: Limits<'a>,
    /// The backend has all its traffic. Otherwise baselines stand still.
    pub healthy: bool,
    pub loaded: bool,
}

impl Hearing<'_> {
    fn alpha(&self) -> f64 {
        if self.loaded { ALPHA_WHILE_LOADED } else { ALPHA }
    }
}

impl Meter {
    /// Says whether the signal now shows load: by its average, or sooner by an unbroken run.
    fn add(&mut self, hearing: Hearing<'_>, reading: Reading) -> bool {
        let value = reading.value.min(reading.limit * CLAMP);
        self.average.add(value, hearing.alpha());
        let average_is_over = self.average.get().is_some_and(|average| average > reading.limit);
        if value <= reading.limit {
            self.run.clear();
            self.run_mean = Ewma::default();
            self.good_in_a_row = self.good_in_a_row.saturating_add(1);
            if self.good_in_a_row >= CALM && !average_is_over {
                self.episode.clear();
            }
            return false;
        }
        self.good_in_a_row = 0;
        self.run.add(hearing.now, hearing.witness);
        self.run_mean.add(value, ALPHA);
        self.episode.add(hearing.now, hearing.witness);
        let convinces = |evidence: &Evidence| {
            let outlasts = |since| hearing.now - since >= reading.span.max(HICCUP);
            evidence.convinces(hearing.now, hearing.served)
                && (reading.lasting || evidence.since().is_some_and(outlasts))
        };
        convinces(&self.run) || (average_is_over && convinces(&self.episode))
    }

    /// Brings the average to where a run of bad samples says that it is heading.
    fn catch_up(&mut self) {
        if let (Some(run), Some(average)) = (self.run_mean.settled(), self.average.get()) {
            self.average.set(run.max(average));
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timing {
    cv: Meter,
    gap_ms: Meter,
    /// The first token as a multiple of what is normal for its input size.
    slowdown: Meter,
    first_token_ms: Ewma,
    gap_baseline: Baseline,
    first_token_baselines: BySize,
}

impl Timing {
    fn gap_limit(&self, limits: Limits<'_>) -> Option<f64> {
        let normal = self.gap_baseline.ms()?;
        Some((normal * limits.routing.max_slowdown).max(normal + GAP_NOISE_MS))
    }

    /// A first token as a multiple of normal, and the multiple that it may reach.
    fn first_token_against(&self, limits: Limits<'_>, ms: f64, tokens: u64) -> Option<(f64, f64)> {
        let normal = self.first_token_baselines.normal_ms(tokens)?.max(1.0);
        let limit = limits.routing.max_first_token_slowdown;
        // The baseline may be that of prompts which the backend had cached. A miss is not load.
        let gap = self.gap_baseline.ms().unwrap_or(0.0).max(FASTEST_GAP_MS);
        let prefill = tokens as f64 * gap / PREFILL_TOKENS_PER_GAP;
        let excused = ms <= normal + FIRST_TOKEN_NOISE_MS + prefill;
        Some((if excused { limit.min(ms / normal) } else { ms / normal }, limit))
    }

    pub fn first_token_is_good(&self, limits: Limits<'_>, (ms, tokens): (f64, u64)) -> bool {
        let against = self.first_token_against(limits, ms, tokens);
        !limits.routing.uses(LoadSignal::FirstToken) || against.is_none_or(|(is, may)| is <= may)
    }

    pub fn gaps_are_good(&self, limits: Limits<'_>, sample: Sample) -> bool {
        let uses = |signal| limits.routing.uses(signal);
        let slow = self.gap_limit(limits).is_some_and(|limit| sample.gap_ms.whole > limit);
        let jittery = sample.cv.whole > limits.max_cv;
        !(slow && uses(LoadSignal::MeanGap) || jittery && uses(LoadSignal::Cv))
    }

    pub fn hear_first_token(&mut self, on: Hearing<'_>, ms: f64, tokens: u64) -> Option<Signal> {
        let against = self.first_token_against(on.limits, ms, tokens);
        let clamped = against.map_or(ms, |(is, may)| ms * (may * CLAMP / is).min(1.0));
        self.first_token_ms.add(clamped, on.alpha());
        if let Some(band) = self.first_token_baselines.band_mut(tokens)
            && (on.healthy || against.is_none())
        {
            let over_limit = against.is_some_and(|(is, may)| is > may);
            // A size seen for the first time under load must not take the load for normal.
            if !over_limit || band.ms().is_some() {
                band.learn(on.now, on.witness.stream, ms, tokens, over_limit);
            }
        }
        let (value, limit) = against?;
        let reading = Reading { value, limit, lasting: false, span: Duration::ZERO };
        let loaded =
            self.slowdown.add(on, reading) && on.limits.routing.uses(LoadSignal::FirstToken);
        if loaded {
            self.first_token_ms.set(clamped.max(self.first_token_ms.get().unwrap_or(0.0)));
        }
        loaded.then_some(Signal::FirstToken)
    }

    pub fn hear_gaps(&mut self, on: Hearing<'_>, sample: Sample) -> Option<Signal> {
        let reading = |measure: super::window::Measure, limit: f64| {
            let lasting = measure.better_half > limit || sample.halting;
            Reading { value: measure.whole, limit, lasting, span: sample.span }
        };
        let gap_limit = self.gap_limit(on.limits).unwrap_or(f64::INFINITY);
        let jittery = self.cv.add(on, reading(sample.cv, on.limits.max_cv));
        let slow = self.gap_ms.add(on, reading(sample.gap_ms, gap_limit));
        if on.healthy || self.gap_baseline.ms().is_none() {
            let gap = sample.gap_ms.whole;
            self.gap_baseline.learn(on.now, on.witness.stream, gap, 0, gap > gap_limit);
        }
        let uses = |signal| on.limits.routing.uses(signal);
        (jittery && uses(LoadSignal::Cv))
            .then_some(Signal::Cv)
            .or((slow && uses(LoadSignal::MeanGap)).then_some(Signal::MeanGap))
    }

    fn meters(&mut self) -> [&mut Meter; 3] {
        [&mut self.cv, &mut self.gap_ms, &mut self.slowdown]
    }

    /// After a verdict: the figures show the trouble, and the next verdict needs new evidence.
    pub fn close_case(&mut self) {
        for meter in self.meters() {
            meter.catch_up();
            *meter = Meter { average: meter.average, ..Meter::default() };
        }
    }

    pub fn forget_baselines(&mut self) {
        (self.gap_baseline, self.first_token_baselines) = Default::default();
        self.slowdown = Meter::default();
    }

    /// The largest ratio of a signal to its limit. Above 1, it is over.
    pub fn excess(&self, limits: Limits<'_>) -> f64 {
        let slowdown_limit = limits.routing.max_first_token_slowdown;
        [
            (LoadSignal::Cv, self.cv(), Some(limits.max_cv)),
            (LoadSignal::MeanGap, self.gap_ms(), self.gap_limit(limits)),
            (LoadSignal::FirstToken, self.slowdown(), Some(slowdown_limit)),
        ]
        .into_iter()
        .filter(|(signal, ..)| limits.routing.uses(*signal))
        .filter_map(|(_, value, limit)| Some(value? / limit?))
        .fold(0.0, f64::max)
    }

    /// How long a short answer feels here: the wait for it, and its gaps with their jitter.
    pub fn felt_ms(&self) -> Option<f64> {
        let gap = self.gap_ms.average.settled()? * (1.0 + self.cv()?);
        Some(self.first_token_ms.settled()? + TYPICAL_TOKENS * gap)
    }

    pub fn expected_first_token_ms(&self, tokens: u64) -> Option<f64> {
        self.first_token_baselines.expected_ms(tokens)
    }

    pub fn cv(&self) -> Option<f64> {
        self.cv.average.get()
    }

    pub fn settled_cv(&self) -> Option<f64> {
        self.cv.average.settled()
    }

    pub fn gap_ms(&self) -> Option<f64> {
        self.gap_ms.average.get()
    }

    pub fn gap_baseline_ms(&self) -> Option<f64> {
        self.gap_baseline.ms()
    }

    pub fn first_token_ms(&self) -> Option<f64> {
        self.first_token_ms.get()
    }

    pub fn slowdown(&self) -> Option<f64> {
        self.slowdown.average.get()
    }
}
