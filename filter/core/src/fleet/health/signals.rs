//! The three timing signals: CV, mean gap and first token.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use super::baseline::{Baseline, BySize};
use super::evidence::{ALPHA, Evidence, Ewma, Served};
use super::limits::Limits;
use super::siblings::Pace;
use crate::config::LoadSignal;
use crate::fleet::report::{Arrival, FirstToken, Measure, Sample, SampleSource};
use crate::names::Signal;
use crate::time::{Instant, to_ms};

/// Slowdowns smaller than these are noise, however fast the baseline is.
const GAP_NOISE_MS: f64 = 5.0;
const FIRST_TOKEN_NOISE_MS: f64 = 50.0;

/// A GPU reads about this many prompt tokens in the time that it takes to write one.
const PREFILL_TOKENS_PER_GAP: f64 = 100.0;
const FASTEST_GAP_MS: f64 = 10.0;
const USUAL_GAP_MS: f64 = 20.0;

/// In place of `GAP_NOISE_MS` while a baseline has few samples. The first streams meet an empty
/// backend, and on a fast GPU healthy traffic triples their gaps.
const FIRST_GAP_NOISE_MS: f64 = 25.0;

const USUAL_SLOWDOWN: f64 = 1.5;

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

/// The longest that a healthy GPU takes to read a prompt, given the baseline of its gaps.
pub fn longest_prefill_ms(tokens: u64, gap_ms: Option<f64>) -> f64 {
    tokens as f64 * gap_ms.unwrap_or(USUAL_GAP_MS).max(FASTEST_GAP_MS) / PREFILL_TOKENS_PER_GAP
}

/// One sample of one signal.
#[derive(Default)]
struct Reading {
    value: f64,
    limit: f64,
    /// The sample alone shows lasting trouble.
    lasting: bool,
    span: Duration,
    /// If it is bad, it is new evidence.
    is_evidence: bool,
    /// Its value counts in the average, but it is not bad, whatever that is.
    is_excused: bool,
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

/// What is known about a sample besides its value.
#[derive(Clone, Copy)]
pub struct SampleContext<'a> {
    pub now: Instant,
    pub by: SampleSource,
    pub served: &'a Served,
    pub limits: Limits<'a>,
    /// The backend has all its traffic. Otherwise baselines stand still.
    pub healthy: bool,
    pub loaded: bool,
}

impl SampleContext<'_> {
    fn alpha(&self) -> f64 {
        if self.loaded { ALPHA_WHILE_LOADED } else { ALPHA }
    }
}

impl Meter {
    /// Says whether the signal now shows load.
    fn add(&mut self, context: SampleContext<'_>, reading: Reading) -> bool {
        let value = reading.value.min(reading.limit * CLAMP);
        self.average.add(value, context.alpha());
        if value <= reading.limit || reading.is_excused {
            self.run.clear();
            self.run_mean = Ewma::default();
            self.good_in_a_row = self.good_in_a_row.saturating_add(1);
            if self.good_in_a_row >= CALM && (reading.is_excused || !self.is_over(reading.limit)) {
                self.episode.clear();
            }
            return false;
        }
        self.run_mean.add(value, ALPHA);
        if reading.is_evidence {
            self.add_bad_sample(context);
        }
        self.shows_load(context, &reading)
    }

    fn add_bad_sample(&mut self, context: SampleContext<'_>) {
        self.good_in_a_row = 0;
        self.run.add(context.now, context.by);
        self.episode.add(context.now, context.by);
    }

    fn is_over(&self, limit: f64) -> bool {
        self.average.get().is_some_and(|average| average > limit)
    }

    /// By its average, or sooner by an unbroken run.
    fn shows_load(&self, context: SampleContext<'_>, reading: &Reading) -> bool {
        let is_enough = |evidence: &Evidence| {
            let lasted = evidence.since().map_or(Duration::ZERO, |since| context.now - since);
            evidence.is_enough(context.now, context.served)
                && (reading.lasting || lasted >= reading.span.max(HICCUP))
                && lasted + reading.span >= context.limits.patience
        };
        is_enough(&self.run) || (self.is_over(reading.limit) && is_enough(&self.episode))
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

/// A window's mean gap, less its share of the time that went to other calls' prompts.
fn own_gap_ms(sample: Sample) -> f64 {
    sample.gap_ms.whole * (1.0 - sample.excused_ms / to_ms(sample.span).max(1.0))
}

impl Timing {
    fn gap_limit(&self, limits: Limits<'_>) -> Option<f64> {
        let Some(normal) = self.gap_baseline.ms() else { return limits.max_gap_ms };
        let noise =
            if self.gap_baseline.is_tentative() { FIRST_GAP_NOISE_MS } else { GAP_NOISE_MS };
        let own = (normal * limits.routing.max_slowdown).max(normal + noise);
        Some(own.min(limits.max_gap_ms.unwrap_or(own)))
    }

    /// Whether the mean gap is not much longer than usual.
    pub fn keeps_pace(&self) -> bool {
        let is_usual = |(gap, normal): (f64, f64)| gap <= normal * USUAL_SLOWDOWN;
        self.gap_ms().zip(self.gap_baseline.ms()).is_none_or(is_usual)
    }

    /// Whether ordinary prompts explain a window's pauses. Those that the proxy has not seen are only
    /// taken for ordinary while the server keeps its pace, and does not stand out among its siblings.
    fn excuses_cv(&self, limits: Limits<'_>, sample: Sample) -> bool {
        let stands_out = self.settled_cv().is_some_and(|cv| cv > limits.most_unseen_cv);
        let unseen_ms = if self.keeps_pace() && !stands_out { sample.unseen_ms } else { 0.0 };
        let allowed_ms = sample.excused_ms + unseen_ms;
        !limits.cv_is_absolute && sample.pauses.count > 0 && sample.pauses.lost_ms <= allowed_ms
    }

    /// The normal first token for this size, and the latest that shows no load.
    pub fn first_token_bounds(&self, limits: Limits<'_>, tokens: u64) -> Option<(f64, f64)> {
        let normal = self.first_token_baselines.normal_ms(tokens)?.max(1.0);
        // The baseline may be that of prompts which the backend had cached. A miss is not load.
        let miss = longest_prefill_ms(tokens, Some(self.gap_baseline.ms().unwrap_or(0.0)));
        let excused = normal + FIRST_TOKEN_NOISE_MS + miss;
        Some((normal, excused.max(normal * limits.routing.max_first_token_slowdown)))
    }

    /// A first token as a multiple of normal, and the multiple that it may reach.
    fn first_token_against(&self, limits: Limits<'_>, first: FirstToken) -> Option<(f64, f64)> {
        let (normal, latest) = self.first_token_bounds(limits, first.input_tokens)?;
        let (multiple, limit) = (first.ms / normal, limits.routing.max_first_token_slowdown);
        Some((
            if first.ms - first.excused_ms <= latest { limit.min(multiple) } else { multiple },
            limit,
        ))
    }

    pub fn first_token_is_good(&self, limits: Limits<'_>, first: FirstToken) -> bool {
        let against = self.first_token_against(limits, first);
        !limits.routing.uses(LoadSignal::FirstToken) || against.is_none_or(|(is, may)| is <= may)
    }

    pub fn gaps_are_good(&self, limits: Limits<'_>, sample: Sample) -> bool {
        let uses = |signal| limits.routing.uses(signal);
        let slow = self.gap_limit(limits).is_some_and(|limit| own_gap_ms(sample) > limit);
        let jittery = sample.cv.whole > limits.max_cv && !self.excuses_cv(limits, sample);
        !(slow && uses(LoadSignal::MeanGap) || jittery && uses(LoadSignal::Cv))
    }

    /// Gives the signal, if first tokens now show load.
    pub fn add_first_token(
        &mut self,
        context: SampleContext<'_>,
        first: FirstToken,
        arrival: Arrival,
    ) -> Option<Signal> {
        let is_evidence = arrival.is_evidence(context.loaded);
        match arrival {
            Arrival::Missing if is_evidence => self.add_missing_token(context, first),
            Arrival::Missing => None,
            Arrival::InTime | Arrival::Late => self.add_arrived_token(context, first, is_evidence),
        }
    }

    /// Only the evidence changes. The averages and baselines wait for the token.
    fn add_missing_token(
        &mut self,
        context: SampleContext<'_>,
        wait: FirstToken,
    ) -> Option<Signal> {
        let (value, limit) = self.first_token_against(context.limits, wait)?;
        self.slowdown.add_bad_sample(context);
        self.unanswered =
            self.slowdown.shows_load(context, &Reading { value, limit, ..Reading::default() });
        if self.unanswered {
            self.slowdown.average.set(value.max(self.slowdown().unwrap_or(0.0)));
        }
        self.unanswered.then_some(Signal::FirstToken)
    }

    fn add_arrived_token(
        &mut self,
        context: SampleContext<'_>,
        first: FirstToken,
        is_evidence: bool,
    ) -> Option<Signal> {
        let FirstToken { ms, input_tokens: tokens, .. } = first;
        self.unanswered = false;
        let against = self.first_token_against(context.limits, first);
        let clamped = against.map_or(ms, |(is, may)| ms * (may * CLAMP / is).min(1.0));
        self.first_token_ms.add(clamped, context.alpha());
        if let Some(band) = self.first_token_baselines.band_mut(tokens)
            && (context.healthy || against.is_none())
        {
            let over_limit = against.is_some_and(|(is, may)| is > may);
            // A size seen for the first time under load must not take the load for normal.
            if !over_limit || band.ms().is_some() {
                band.learn(context.now, context.by.stream, ms, tokens, over_limit);
            }
        }
        let (value, limit) = against?;
        let reading = Reading { value, limit, is_evidence, ..Reading::default() };
        let loaded = self.slowdown.add(context, reading)
            && context.limits.routing.uses(LoadSignal::FirstToken);
        if loaded {
            self.first_token_ms.set(clamped.max(self.first_token_ms.get().unwrap_or(0.0)));
        }
        loaded.then_some(Signal::FirstToken)
    }

    pub fn add_gaps(&mut self, context: SampleContext<'_>, sample: Sample) -> Option<Signal> {
        let reading = |measure: Measure, limit: f64, is_excused| {
            let lasting = measure.better_half > limit || sample.halting;
            let (value, span) = (measure.whole, sample.span);
            Reading { value, limit, lasting, span, is_evidence: true, is_excused }
        };
        let gap_limit = self.gap_limit(context.limits).unwrap_or(f64::INFINITY);
        let (limits, over_limit) = (context.limits, own_gap_ms(sample) > gap_limit);
        let is_excused = self.excuses_cv(limits, sample);
        let jittery = self.cv.add(context, reading(sample.cv, limits.max_cv, is_excused));
        let is_excused = sample.excused_ms > 0.0 && !over_limit;
        let slow = self.gap_ms.add(context, reading(sample.gap_ms, gap_limit, is_excused));
        if context.healthy || self.gap_baseline.ms().is_none() {
            let gap = sample.gap_ms.whole;
            self.gap_baseline.learn(context.now, context.by.stream, gap, 0, over_limit);
        }
        let uses = |signal| context.limits.routing.uses(signal);
        (jittery && uses(LoadSignal::Cv))
            .then_some(Signal::Cv)
            .or((slow && uses(LoadSignal::MeanGap)).then_some(Signal::MeanGap))
    }

    fn meters(&mut self) -> [&mut Meter; 3] {
        [&mut self.cv, &mut self.gap_ms, &mut self.slowdown]
    }

    /// After a verdict: the figures show the trouble, and the next verdict needs new evidence.
    pub fn reset_evidence(&mut self) {
        for meter in self.meters() {
            meter.catch_up();
            *meter = Meter { average: meter.average, ..Meter::default() };
        }
    }

    pub fn adopt_baselines(&mut self, from: &Self) {
        self.gap_baseline.clone_from(&from.gap_baseline);
        self.first_token_baselines.clone_from(&from.first_token_baselines);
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

    /// How long a short answer takes here: its first token, and its gaps lengthened by their CV.
    pub fn typical_answer_ms(&self) -> Option<f64> {
        let gap = self.gap_ms.average.settled()? * (1.0 + self.cv()?);
        Some(self.first_token_ms.settled().filter(|_| !self.unanswered)? + TYPICAL_TOKENS * gap)
    }

    pub fn expected_first_token_ms(&self, tokens: u64) -> Option<f64> {
        self.first_token_baselines.expected_ms(tokens)
    }

    pub fn has_baselines(&self) -> bool {
        self.gap_baseline.ms().is_some() || self.first_token_baselines.is_known()
    }

    pub fn is_unanswered(&self) -> bool {
        self.unanswered
    }

    pub(super) fn pace(&self) -> Option<Pace> {
        Some(Pace { cv: self.cv()? as f32, gap_ms: self.gap_ms()? as f32 })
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
