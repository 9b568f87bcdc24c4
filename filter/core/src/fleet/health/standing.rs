//! A backend's standing under one rule: healthy, loaded, or on its way back.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use super::evidence::{ALPHA, Ewma, Served};
use super::failures::Failures;
use super::signals::{Limits, SampleContext, Timing};
use crate::config::LoadSignal;
use crate::fleet::report::{Arrival, FirstToken, Report, SampleSource};
use crate::names::Signal;
use crate::time::Instant;

const GOOD_PROBES: u8 = 3;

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
        probed: Instant,
        good_probes: u8,
    },
    /// `share` is that at the change of state. `cuts` counts those since a good answer.
    Returning {
        signal: Signal,
        share: f64,
        slowly: bool,
        cuts: u8,
    },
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
        let (timing, paused) = (&self.timing, self.paused_for(now, None));
        let figure = |value: Option<f64>| (value.unwrap_or(0.0) * 100.0).round() / 100.0;
        let signal = match self.state {
            _ if !paused.is_zero() => {
                return format!("loaded: throttled for {} ms", paused.as_millis());
            }
            State::Healthy => return "healthy".into(),
            State::Returning { share, .. } => {
                return format!("returning: it gets {}% of its traffic", (share * 100.0).round());
            }
            State::Loaded { signal, .. } => signal,
        };
        let evidence = match signal {
            Signal::Cv => format!("{}, over the limit of {}", figure(timing.cv()), limits.max_cv),
            Signal::MeanGap => format!(
                "{} ms, against a baseline of {} ms",
                figure(timing.gap_ms()),
                figure(timing.gap_baseline_ms())
            ),
            Signal::FirstToken => format!("at {} times its baseline", figure(timing.slowdown())),
            _ => "in a row".into(),
        };
        format!("loaded: {signal} {evidence}")
    }

    /// How long the backend is paused for this client, or, with none, for clients in general.
    pub fn paused_for(&self, now: Instant, client: Option<u32>) -> Duration {
        let applies = self.paused_only_for.is_none_or(|only| match client {
            Some(client) => client == only,
            None => !self.served.other_than(now, only),
        });
        if applies { self.paused_until - now } else { Duration::ZERO }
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

    /// Takes the one probe of this interval, if nobody has.
    pub fn take_probe(&mut self, now: Instant, interval: Duration) -> bool {
        let due = self.probe_is_due(now, interval);
        if let (State::Loaded { probed, .. }, true) = (&mut self.state, due) {
            *probed = now;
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
                Report::Sent | Report::Completed { .. } | Report::Usage { .. } => true,
                Report::Failed { .. } | Report::Throttled(_) => false,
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
        if matches!(self.state, State::Returning { .. }) && self.share(now, interval) >= 1.0 {
            self.state = State::Healthy;
            self.recovering_until = now + interval.saturating_mul(RAMP_INTERVALS as u32);
        }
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
                (None, is_verdict.then(|| good_start(&self.timing, first_token)))
            }
            Report::Sent => return self.failures.note_attempt(now),
            Report::Usage { .. } => return,
            Report::Failed { .. } | Report::Throttled(_)
                if !limits.routing.uses(LoadSignal::Failures) =>
            {
                return;
            }
            Report::Failed { mid_stream } => {
                if mid_stream {
                    self.failures.note_mid_stream();
                }
                let returning = current && matches!(self.state, State::Returning { .. });
                let failing = self.failures.add(now, by, &served, returning);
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
