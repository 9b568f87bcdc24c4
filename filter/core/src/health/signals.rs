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

/// In place of `GAP_NOISE_MS` while a baseline has few samples. The first streams meet an empty
/// backend, and on a fast GPU healthy traffic triples their gaps.
const FIRST_GAP_NOISE_MS: f64 = 25.0;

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
#[derive(Default)]
struct Reading {
    value: f64,
    limit: f64,
    /// The sample alone shows lasting trouble.
    lasting: bool,
    span: Duration,
    /// Its stream has counted as evidence already.
    accused: bool,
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
    /// Says whether the signal now shows load.
    fn add(&mut self, hearing: Hearing<'_>, reading: Reading) -> bool {
        let value = reading.value.min(reading.limit * CLAMP);
        self.average.add(value, hearing.alpha());
        if value <= reading.limit {
            self.run.clear();
            self.run_mean = Ewma::default();
            self.good_in_a_row = self.good_in_a_row.saturating_add(1);
            if self.good_in_a_row >= CALM && !self.is_over(reading.limit) {
                self.episode.clear();
            }
            return false;
        }
        self.run_mean.add(value, ALPHA);
        if !reading.accused {
            self.accuse(hearing);
        }
        self.shows_load(hearing, &reading)
    }

    fn accuse(&mut self, hearing: Hearing<'_>) {
        self.good_in_a_row = 0;
        self.run.add(hearing.now, hearing.witness);
        self.episode.add(hearing.now, hearing.witness);
    }

    fn is_over(&self, limit: f64) -> bool {
        self.average.get().is_some_and(|average| average > limit)
    }

    /// By its average, or sooner by an unbroken run.
    fn shows_load(&self, hearing: Hearing<'_>, reading: &Reading) -> bool {
        let convinces = |evidence: &Evidence| {
            let outlasts = |since| hearing.now - since >= reading.span.max(HICCUP);
            evidence.convinces(hearing.now, hearing.served)
                && (reading.lasting || evidence.since().is_some_and(outlasts))
        };
        convinces(&self.run) || (self.is_over(reading.limit) && convinces(&self.episode))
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
    /// No first token has come since their absence showed load, so the figures flatter it.
    unanswered: bool,
    gap_baseline: Baseline,
    first_token_baselines: BySize,
}

impl Timing {
    fn gap_limit(&self, limits: Limits<'_>) -> Option<f64> {
        let normal = self.gap_baseline.ms()?;
        let noise =
            if self.gap_baseline.is_tentative() { FIRST_GAP_NOISE_MS } else { GAP_NOISE_MS };
        Some((normal * limits.routing.max_slowdown).max(normal + noise))
    }

    /// The normal first token for this size, and the latest that shows no load.
    pub fn first_token_bounds(&self, limits: Limits<'_>, tokens: u64) -> Option<(f64, f64)> {
        let normal = self.first_token_baselines.normal_ms(tokens)?.max(1.0);
        // The baseline may be that of prompts which the backend had cached. A miss is not load.
        let gap = self.gap_baseline.ms().unwrap_or(0.0).max(FASTEST_GAP_MS);
        let excused = normal + FIRST_TOKEN_NOISE_MS + tokens as f64 * gap / PREFILL_TOKENS_PER_GAP;
        Some((normal, excused.max(normal * limits.routing.max_first_token_slowdown)))
    }

    /// A first token as a multiple of normal, and the multiple that it may reach.
    fn first_token_against(&self, limits: Limits<'_>, ms: f64, tokens: u64) -> Option<(f64, f64)> {
        let (normal, latest) = self.first_token_bounds(limits, tokens)?;
        let limit = limits.routing.max_first_token_slowdown;
        Some((if ms <= latest { limit.min(ms / normal) } else { ms / normal }, limit))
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

    /// It counts as evidence now. The figures wait for the token.
    pub fn hear_overdue(&mut self, on: Hearing<'_>, ms: f64, tokens: u64) -> Option<Signal> {
        let (value, limit) = self.first_token_against(on.limits, ms, tokens)?;
        self.slowdown.accuse(on);
        self.unanswered =
            self.slowdown.shows_load(on, &Reading { value, limit, ..Reading::default() });
        if self.unanswered {
            self.slowdown.average.set(value.max(self.slowdown().unwrap_or(0.0)));
        }
        self.unanswered.then_some(Signal::FirstToken)
    }

    pub fn hear_first_token(
        &mut self,
        on: Hearing<'_>,
        ms: f64,
        tokens: u64,
        was_overdue: bool,
    ) -> Option<Signal> {
        self.unanswered = false;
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
        // A loaded backend's overdue probes were not taken as evidence.
        let reading =
            Reading { value, limit, accused: was_overdue && !on.loaded, ..Reading::default() };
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
            Reading { value: measure.whole, limit, lasting, span: sample.span, accused: false }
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
        Some(self.first_token_ms.settled().filter(|_| !self.unanswered)? + TYPICAL_TOKENS * gap)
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
