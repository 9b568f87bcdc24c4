//! The state of the backends, for the status path and the gauges.

use super::Guard;
use super::backends::{Asker, Backend};
use crate::config::Rule;
use crate::metrics::{Metric, Series};
use crate::names::Signal;
use crate::status::{BackendStatus, HealthStatus, Status};
use crate::time::Instant;
use crate::timeline::round;

impl Guard {
    pub fn status(&mut self, now: Instant) -> Status {
        self.write_batch();
        self.backends.refresh_all();
        self.ledger.refresh();
        let backends = self.backends.iter().map(|backend| {
            // The last rule is `default`.
            let rules = self.config.rules.iter().rev().enumerate();
            let used =
                rules.filter(|(place, rule)| *place == 0 || backend.health_under(rule).is_some());
            BackendStatus {
                name: backend.settings.name.clone(),
                in_flight: self.ledger.in_flight(now, backend.key),
                max_concurrent: backend.settings.max_concurrent,
                health: used.map(|(_, rule)| health(now, backend, rule)).collect(),
            }
        });
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            queued: self.ledger.queued(now),
            backends: backends.collect(),
        }
    }

    /// A guard that is `retiring` clears the loaded gauges, or a backend that a reload has removed
    /// would raise its alert for ever. Its successor sets those that still hold.
    pub(super) fn publish_gauges(&mut self, now: Instant, retiring: bool) {
        let status = self.status(now);
        self.metrics.record(Series::of(Metric::Queued), status.queued.into());
        for backend in &status.backends {
            let of = |metric| Series::of(metric).backend(&backend.name);
            self.metrics.record(of(Metric::InFlight), backend.in_flight.into());
            for health in &backend.health {
                let loaded = !retiring && matches!(health.state.as_str(), "loaded" | "loading");
                for (metric, value) in [
                    (Metric::BackendLoaded, Some(f64::from(u8::from(loaded)))),
                    (Metric::BackendCv, health.gap_cv.map(|cv| cv * 100.0)),
                    (Metric::BackendGap, health.gap_mean_ms),
                ] {
                    value
                        .into_iter()
                        .for_each(|it| self.metrics.record(of(metric).rule(&health.rule), it));
                }
            }
        }
    }
}

fn health(now: Instant, backend: &Backend, rule: &Rule) -> HealthStatus {
    let health = backend.health_under(rule);
    let timing = health.map(|health| &health.timing);
    let share = health.map_or(1.0, |health| health.share(now, rule.routing.probe_interval));
    // The highest dice are outside any share short of the whole.
    let trouble =
        backend.view(now, rule, Asker { dice: 1.0 - f64::EPSILON, ..Asker::default() }).trouble;
    let (state, share) = match trouble {
        None => ("healthy", 1.0),
        Some(Signal::Drained) => ("drained", 0.0),
        Some(Signal::Loading) => ("loading", 0.0),
        Some(signal) if signal != Signal::Throttled && share > 0.0 => ("returning", share),
        Some(_) => ("loaded", 0.0),
    };
    HealthStatus {
        rule: rule.name.clone(),
        state: state.into(),
        signal: trouble.map(|signal| signal.as_str().into()),
        share: round(share),
        gap_cv: timing.and_then(|timing| timing.cv()).map(round),
        gap_mean_ms: timing.and_then(|timing| timing.gap_ms()).map(round),
        gap_baseline_ms: timing.and_then(|timing| timing.gap_baseline_ms()).map(round),
        first_token_ms: timing.and_then(|timing| timing.first_token_ms()).map(round),
        first_token_slowdown: timing.and_then(|timing| timing.slowdown()).map(round),
    }
}
