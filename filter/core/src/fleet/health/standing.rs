//! A server's standing under one rule: healthy, loaded, or on its way back.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use super::evidence::{ALPHA, Ewma, Served};
use super::failures::Failures;
use super::limits::Limits;
use super::signals::{SampleContext, Timing};
use crate::config::LoadSignal;
use crate::fleet::report::{Arrival, Failure, FirstToken, ProbeCost, Report, SampleSource};
use crate::names::Signal;
use crate::time::Instant;

pub const GOOD_PROBES: u8 = 3;

/// After probes that cost their callers time, the next waits for up to this many probe intervals.
const LONGEST_PROBE_WAIT: u32 = 12;

/// If no stream comes along for this many probe intervals, other calls must do as probes.
const STREAMLESS_INTERVALS: u32 = 2 * LONGEST_PROBE_WAIT;

/// Traffic returns over this many probe intervals, starting at one interval's worth.
const RAMP_INTERVALS: f64 = 6.0;

/// When returning traffic loads the backend again, its share is cut and grows back more slowly.
/// Proxies that each do so settle on a split, where all or nothing would swing them together.
const CUT: f64 = 0.7;
const SLOW_RAMP_INTERVALS: f64 = 30.0;
const SMALLEST_SHARE: f64 = 0.1;

/// A backend that stays slow for this many probe intervals, with only probes on it, is just slower.
const RELEARN_INTERVALS: u32 = 60;

/// The longest that a backend can take itself out of service with one header.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Figures older than this say nothing about now.
const RECENT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum State {
    #[default]
    Healthy,
    Loaded {
        signal: Signal,
        /// The next probe is due one interval after this, which may lie in the future.
        probed: Instant,
        good_probes: u8,
    },
    /// `share` is that at the change of state. `cuts` counts those since a good answer.
    Returning { signal: Signal, share: f64, slowly: bool, cuts: u8 },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    state: State,
    since: Instant,
    /// Until then, a verdict is a relapse rather than news.
    recovering_until: Instant,
    timing: Timing,
    timed: Option<Instant>,
    generation_ms: Ewma,
    failures: Failures,
    paused_until: Instant,
    /// A rate limit may be one client's own, until a second client meets it too.
    paused_only_for: Option<u32>,
    served: Served,
}

impl Health {
    pub fn state(&self) -> State {
        self.state
    }

    /// The share of its traffic that the backend gets.
    pub fn share(&self, now: Instant, probe_interval: Duration) -> f64 {
        match self.state {
            State::Healthy => 1.0,
            State::Loaded { .. } => 0.0,
            State::Returning { share, slowly, .. } => {
                let intervals = (now - self.since).div_duration_f64(probe_interval);
                let ramp = if slowly { SLOW_RAMP_INTERVALS } else { RAMP_INTERVALS };
                (share + intervals / ramp).min(1.0)
            }
        }
    }

    /// What the log tells apart: the state, its signal, and a pause.
    pub fn standing(&self, now: Instant) -> impl PartialEq + use<> {
        let signal = match self.state {
            State::Loaded { signal, .. } => Some(signal),
            _ => None,
        };
        (core::mem::discriminant(&self.state), signal, self.paused_for(now, None).is_zero())
    }

    /// The standing in words, with the figures behind it.
    pub fn describe(&self, now: Instant, limits: Limits<'_>) -> String {
        let state = match self.state {
            _ if !self.paused_for(now, None).is_zero() => "loaded",
            State::Healthy => return "healthy".into(),
            State::Returning { .. } => "returning",
            State::Loaded { .. } => "loaded",
        };
        format!("{state}: {}", self.reason(now, limits))
    }

    /// Why it does not get all its traffic.
    pub fn reason(&self, now: Instant, limits: Limits<'_>) -> String {
        let (timing, paused) = (&self.timing, self.paused_for(now, None));
        let figure = |value: Option<f64>| (value.unwrap_or(0.0) * 100.0).round() / 100.0;
        let signal = match self.state {
            _ if !paused.is_zero() => return format!("throttled for {} ms", paused.as_millis()),
            State::Loaded { signal, .. } => signal,
            State::Healthy | State::Returning { .. } => {
                let share = self.share(now, limits.routing.probe_interval);
                return format!("it gets {}% of its traffic", (share * 100.0).round());
            }
        };
        let evidence = match signal {
            Signal::Cv => format!(
                "{}, over the limit of {}",
                figure(timing.cv()),
                figure(Some(limits.max_cv))
            ),
            Signal::MeanGap => format!(
                "{} ms, against a baseline of {} ms",
                figure(timing.gap_ms()),
                figure(timing.gap_baseline_ms())
            ),
            Signal::FirstToken => format!("at {} times its baseline", figure(timing.slowdown())),
            _ => "in a row".into(),
        };
        format!("{signal} {evidence}")
    }

    /// How long the backend is paused for this client, or, with none, for clients in general.
    pub fn paused_for(&self, now: Instant, client: Option<u32>) -> Duration {
        let applies = self.paused_only_for.is_none_or(|only| match client {
            Some(client) => client == only,
            None => !self.served.other_than(now, only),
        });
        if applies { self.paused_until - now } else { Duration::ZERO }
    }

    pub fn last_served(&self) -> Option<Instant> {
        self.served.last()
    }

    pub fn has_open_failure(&self) -> bool {
        !self.failures.is_clear()
    }

    pub fn is_spotless(&self, now: Instant) -> bool {
        self.state == State::Healthy && self.failures.is_clear() && now >= self.paused_until
    }

    /// The process that had the trouble has gone, and another has taken its place.
    pub fn start_afresh(&mut self, now: Instant) {
        let mut timing = Timing::default();
        timing.adopt_baselines(&self.timing);
        *self = Self { since: now, timing, generation_ms: self.generation_ms, ..Self::default() };
    }

    pub fn adopt_baselines(&mut self, from: &Self) {
        self.timing.adopt_baselines(&from.timing);
    }

    pub fn forget_baselines(&mut self) {
        self.timing.forget_baselines();
    }

    pub fn timing(&self) -> &Timing {
        &self.timing
    }

    pub fn recent_timing(&self, now: Instant) -> Option<&Timing> {
        self.timed.filter(|&timed| now - timed < RECENT).map(|_| &self.timing)
    }

    pub fn generation_ms(&self) -> Option<f64> {
        self.generation_ms.get()
    }

    pub fn expected_first_token_ms(&self, now: Instant, input_tokens: u64) -> Option<f64> {
        let slowdown = self.recent_timing(now).and_then(Timing::slowdown).unwrap_or(1.0);
        Some(self.timing.expected_first_token_ms(input_tokens)? * slowdown.max(1.0))
    }

    /// The least that a request waits before it fails over early. The longer a backend is loaded, the
    /// longer its probes get: it may just have become slower.
    pub fn least_wait(&self, now: Instant) -> Duration {
        match self.state {
            State::Loaded { .. } => (now - self.since) / RELEARN_INTERVALS,
            State::Healthy | State::Returning { .. } => Duration::ZERO,
        }
    }

    pub fn probe_is_due(&self, now: Instant, interval: Duration) -> bool {
        matches!(self.state, State::Loaded { probed, .. } if now - probed >= interval)
    }

    /// Whether its last probe was good, or the next is long overdue.
    pub fn probe_is_pressing(&self, now: Instant, interval: Duration) -> bool {
        let long = interval.saturating_mul(LONGEST_PROBE_WAIT);
        matches!(self.state, State::Loaded { probed, good_probes, .. } if good_probes > 0 || now - probed >= long)
    }

    /// Whether only a stream can show that its trouble has passed, and one can be expected.
    pub fn needs_stream(&self, now: Instant, interval: Duration, fell_silent: bool) -> bool {
        let State::Loaded { signal, probed, good_probes } = self.state else { return false };
        let streamless = now - probed >= interval.saturating_mul(STREAMLESS_INTERVALS)
            || (good_probes > 0 && !self.has_streams(now, interval));
        (signal != Signal::Failures || fell_silent || self.failures.came_mid_stream())
            && !streamless
    }

    fn has_streams(&self, now: Instant, interval: Duration) -> bool {
        now - self.timed.unwrap_or(self.since) < interval.saturating_mul(STREAMLESS_INTERVALS)
    }

    /// Whether only a whole answer can show that its trouble has passed.
    pub fn needs_whole_answer(&self) -> bool {
        self.failures.came_mid_stream()
    }

    /// Plans the next probe. `costly` counts those in a row that have cost their callers time.
    pub fn end_probe(
        &mut self,
        now: Instant,
        limits: Limits<'_>,
        by: SampleSource,
        cost: ProbeCost,
        costly: &mut u8,
    ) {
        let State::Loaded { signal, probed, good_probes } = &mut self.state else {
            return *costly = 0;
        };
        let was_slow = *good_probes == 0 && matches!(signal, Signal::MeanGap | Signal::FirstToken);
        let was_slow = was_slow && self.timing.has_baselines();
        if cost == ProbeCost::Time || (cost == ProbeCost::Answer && was_slow) {
            *costly = costly.saturating_add(1);
            let intervals = 2u32.saturating_pow((*costly).into()).min(LONGEST_PROBE_WAIT);
            let interval = limits.routing.probe_interval;
            *probed = now + interval.saturating_mul(intervals - 1);
            // Only a probe can start the learning of new baselines.
            if *signal != Signal::Failures {
                *probed = (*probed)
                    .min(now.max(self.since + interval.saturating_mul(RELEARN_INTERVALS - 1)));
            }
        } else {
            (*costly, *probed) = (0, by.dispatched);
        }
    }

    /// Takes the one probe, if it is due. The next waits for its end, or else for `at_most`.
    pub fn take_probe(&mut self, now: Instant, interval: Duration, at_most: Duration) -> bool {
        let due = self.probe_is_due(now, interval);
        if let (State::Loaded { probed, .. }, true) = (&mut self.state, due) {
            *probed = now + at_most;
        }
        due
    }

    /// Whether the report only confirms that a healthy backend is healthy.
    pub fn is_routine(&self, limits: Limits<'_>, report: Report) -> bool {
        let timing = &self.timing;
        self.state == State::Healthy
            && self.failures.is_clear()
            && self.generation_ms.settled().is_some()
            && match report {
                Report::FirstToken(_, Arrival::Missing) => false,
                Report::FirstToken(first, _) => timing.first_token_is_good(limits, first),
                Report::Gaps { sample, .. } => timing.gaps_are_good(limits, sample),
                Report::Failed(_) | Report::Throttled(_) | Report::Probed(_) => false,
                _ => true,
            }
    }

    /// Takes in a report from one of its replicas, which is judged by itself. Only a healthy one
    /// moves the baselines.
    pub fn learn(
        &mut self,
        now: Instant,
        limits: Limits<'_>,
        by: SampleSource,
        report: Report,
        healthy: bool,
    ) {
        self.finish_return(now, limits.routing.probe_interval);
        let served = self.served;
        let context = SampleContext { now, by, served: &served, limits, healthy, loaded: false };
        match report {
            Report::FirstToken(first, Arrival::InTime | Arrival::Late) => {
                self.timing.add_first_token(context, first, Arrival::InTime);
                self.timed = Some(now);
            }
            Report::Gaps { sample, .. } => {
                self.timing.add_gaps(context, sample);
                self.timed = Some(now);
            }
            Report::Completed { generation_ms, .. } => {
                self.generation_ms.add(generation_ms, ALPHA);
                self.failures.note_success(by);
                self.served.note(now, by.client);
                self.note_answer(now, true);
            }
            _ => {}
        }
    }

    pub fn add_report(
        &mut self,
        now: Instant,
        limits: Limits<'_>,
        by: SampleSource,
        report: Report,
    ) {
        let interval = limits.routing.probe_interval;
        self.finish_return(now, interval);
        // What was sent before the last change of state says nothing about its effect.
        let current = by.dispatched >= self.since;
        let served = self.served;
        let context = SampleContext {
            now,
            by,
            served: &served,
            limits,
            healthy: self.state == State::Healthy,
            loaded: matches!(self.state, State::Loaded { .. }),
        };
        let good_start = |timing: &Timing, first_token: Option<FirstToken>| {
            first_token.is_none_or(|first| timing.first_token_is_good(limits, first))
        };
        let (verdict, good) = match report {
            Report::FirstToken(..) | Report::Gaps { .. } if !current && !context.loaded => {
                return;
            }
            Report::FirstToken(first, arrival) => {
                let missing = arrival == Arrival::Missing;
                if !missing {
                    self.timed = Some(now);
                }
                let bad = missing || !self.timing.first_token_is_good(limits, first);
                (self.timing.add_first_token(context, first, arrival), bad.then_some(false))
            }
            Report::Gaps { sample, first, first_token } => {
                self.timed = Some(now);
                let good = self.timing.gaps_are_good(limits, sample)
                    && good_start(&self.timing, first_token);
                if !self.failures.came_mid_stream() {
                    self.failures.note_success(by);
                }
                let is_verdict = first && !self.failures.came_mid_stream();
                (self.timing.add_gaps(context, sample), (is_verdict || !good).then_some(good))
            }
            Report::Completed { generation_ms, first_token, judged } => {
                self.generation_ms.add(generation_ms, ALPHA);
                let is_verdict = !judged || self.failures.came_mid_stream();
                self.failures.note_success(by);
                let shows_signal = match self.state {
                    State::Loaded { signal: Signal::Cv | Signal::MeanGap, .. } => judged,
                    State::Loaded { signal: Signal::FirstToken, .. } => first_token.is_some(),
                    _ => true,
                };
                let counts = shows_signal || !self.has_streams(now, interval);
                (None, (is_verdict && counts).then(|| good_start(&self.timing, first_token)))
            }
            Report::Sent => return self.failures.note_attempt(now),
            Report::Usage { .. } | Report::Prompt { .. } | Report::Probed(_) => return,
            Report::Failed(_) | Report::Throttled(_)
                if !limits.routing.uses(LoadSignal::Failures) =>
            {
                return;
            }
            Report::Failed(failure) => {
                self.failures.note_kind(failure);
                let returning = current && matches!(self.state, State::Returning { .. });
                let failing =
                    self.failures.add(now, by, &served, returning) || failure == Failure::Key;
                (failing.then_some(Signal::Failures), Some(false))
            }
            Report::Throttled(wait) => {
                let alone = now >= self.paused_until || self.paused_only_for == Some(by.client);
                self.paused_only_for = alone.then_some(by.client);
                self.paused_until = now + wait.min(LONGEST_PAUSE);
                return;
            }
        };
        if good == Some(true) {
            self.served.note(now, by.client);
        }
        match verdict {
            Some(signal) => self.mark_loaded(now, interval, signal),
            None if current => good.into_iter().for_each(|good| self.note_answer(now, good)),
            None => {}
        }
        // The verdict keeps its first signal, which may have passed while another holds it.
        let jittery = self.timing.cv().is_some_and(|cv| cv > limits.max_cv);
        if let State::Loaded { signal, .. } = self.state
            && (matches!(signal, Signal::MeanGap | Signal::FirstToken)
                || signal == Signal::Cv && !jittery)
            && now - self.since >= interval.saturating_mul(RELEARN_INTERVALS)
        {
            self.timing.forget_baselines();
            self.since = now;
        }
    }

    fn finish_return(&mut self, now: Instant, interval: Duration) {
        if matches!(self.state, State::Returning { .. }) && self.share(now, interval) >= 1.0 {
            self.state = State::Healthy;
            self.recovering_until = now + interval.saturating_mul(RAMP_INTERVALS as u32);
        }
    }

    fn note_answer(&mut self, now: Instant, good: bool) {
        match &mut self.state {
            State::Loaded { signal, good_probes, .. } => {
                *good_probes = if good { *good_probes + 1 } else { 0 };
                if *good_probes >= GOOD_PROBES {
                    let (signal, share) = (*signal, 1.0 / RAMP_INTERVALS);
                    self.enter(now, State::Returning { signal, share, slowly: false, cuts: 0 });
                }
            }
            State::Returning { cuts, .. } if good => *cuts = 0,
            _ => {}
        }
    }

    fn mark_loaded(&mut self, now: Instant, interval: Duration, signal: Signal) {
        let loaded = State::Loaded { signal, probed: now, good_probes: 0 };
        let cuts = match &mut self.state {
            State::Loaded { signal: known, good_probes, .. } => {
                *good_probes = 0;
                // Keep the first timing signal: the log gets one line per change, not per sample.
                if signal == Signal::Failures || *known == Signal::Failures {
                    *known = signal;
                }
                return;
            }
            _ if signal == Signal::Failures => return self.enter(now, loaded),
            State::Healthy if now >= self.recovering_until => return self.enter(now, loaded),
            State::Healthy => 1,
            State::Returning { cuts, .. } => cuts.saturating_add(1),
        };
        let share = self.share(now, interval) * CUT.powi((i32::from(cuts)).pow(2));
        let cut = State::Returning { signal, share, slowly: true, cuts };
        self.enter(now, if share < SMALLEST_SHARE { loaded } else { cut });
    }

    fn enter(&mut self, now: Instant, state: State) {
        (self.state, self.since) = (state, now);
        self.failures.forget_relapses();
        self.timing.reset_evidence();
    }
}
