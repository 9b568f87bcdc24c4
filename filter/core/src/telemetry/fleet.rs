//! The state of the backends at one moment, for the status path and the gauges.

use super::status::{BackendStatus, HealthStatus, Status};
use super::timeline::round;
use crate::config::{Config, Rule};
use crate::fleet::{Backend, Fleet, RequestView};
use crate::names::Signal;
use crate::time::Instant;

pub fn status(fleet: &Fleet, config: &Config, now: Instant) -> Status {
    let backend = |backend: &Backend| {
        // The last rule is `default`, which is always shown, and first.
        let rules = config.rules.iter().rev().enumerate();
        let used =
            rules.filter(|(place, rule)| *place == 0 || backend.health_under(rule).is_some());
        BackendStatus {
            name: backend.settings().name.clone(),
            in_flight: fleet.in_flight(now, backend),
            max_concurrent: backend.settings().max_concurrent,
            health: used.map(|(_, rule)| health(now, backend, rule)).collect(),
            ..BackendStatus::default()
        }
    };
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        queued: fleet.queued(now),
        backends: fleet.backends().iter().map(backend).collect(),
    }
}

fn health(now: Instant, backend: &Backend, rule: &Rule) -> HealthStatus {
    let health = backend.health_under(rule);
    let timing = health.map(|health| health.timing());
    let share = health.map_or(1.0, |health| health.share(now, rule.routing.probe_interval));
    // A request with the highest draw is outside any share short of the whole.
    let unluckiest = RequestView { share_draw: 1.0 - f64::EPSILON, ..RequestView::default() };
    let trouble = backend.view(now, rule, unluckiest).trouble;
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
