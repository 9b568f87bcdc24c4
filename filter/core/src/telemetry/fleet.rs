//! The state of the backends at one moment, for the status path and the gauges.

use super::status::{BackendStatus, HealthStatus, ReplicaStatus, Status};
use super::timeline::round;
use crate::config::{Config, Rule};
use crate::fleet::health::Health;
use crate::fleet::{Backend, Fleet, Replica, Viewpoint};
use crate::names::Signal;
use crate::policy::routing::View;
use crate::sorting::sort_by;
use crate::time::Instant;

/// `for_gauges` leaves the spotless replicas out, since a large pool has many and they need only be counted.
pub fn status(fleet: &Fleet, config: &Config, now: Instant, for_gauges: bool) -> Status {
    let backend = |backend: &Backend| {
        // The last rule is `default`, which is always shown, and first.
        let rules = config.rules.iter().rev().enumerate();
        let used =
            rules.filter(|(place, rule)| *place == 0 || backend.health_under(rule).is_some());
        let rules: Vec<&Rule> = used.map(|(_, rule)| &**rule).collect();
        let whole = |rule: &&Rule| {
            let view = backend.view(&Viewpoint::general(now, rule), &|_| 0);
            health(rule, &view, backend.health_under(rule))
        };
        let (settings, pool) = (backend.settings(), backend.pool());
        let shown = pool.present().filter(|it| !for_gauges || it.is_watched());
        let mut replicas: Vec<_> =
            shown.filter_map(|it| replica(fleet, backend, it, config, now)).collect();
        sort_by(&mut replicas, |one, other| one.address.cmp(&other.address));
        BackendStatus {
            name: settings.name.clone(),
            in_flight: fleet.in_flight(now, backend.key().into()),
            max_concurrent: settings.max_concurrent,
            health: rules.iter().map(whole).collect(),
            max_concurrent_per_replica: settings.max_concurrent_per_replica,
            hosts: pool.hosts().filter(|_| pool.is_pool()),
            replicas,
        }
    };
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        queued: fleet.queued(now),
        backends: fleet.backends().iter().map(backend).collect(),
    }
}

fn replica(
    fleet: &Fleet,
    backend: &Backend,
    replica: &Replica,
    config: &Config,
    now: Instant,
) -> Option<ReplicaStatus> {
    let (server, setting) = (replica.server(), backend.setting());
    // Of equals the last is taken, which is `default`.
    let views =
        config.rules.iter().map(|it| (it, server.view(setting, &Viewpoint::general(now, it))));
    let (rule, view) =
        views.max_by_key(|(rule, view)| (view.rank(), server.health_under(rule).is_some()))?;
    let own = server.health_under(rule);
    let reason = view.trouble.map(|signal| match (server.loading(now, None), own) {
        (Some(loading), _) => {
            format!("loading its model for {} s", (now - loading.since()).as_secs())
        }
        (None, Some(own)) => own.reason(now, server.limits(now, setting, rule)),
        (None, None) => signal.to_string(),
    });
    Some(ReplicaStatus {
        address: replica.address().into(),
        in_flight: fleet.in_flight(now, replica.key().into()),
        health: health(rule, &view, own),
        reason,
    })
}

fn health(rule: &Rule, view: &View, health: Option<&Health>) -> HealthStatus {
    let timing = health.map(Health::timing);
    let (state, share) = match view.trouble {
        None => ("healthy", 1.0),
        Some(Signal::Drained) => ("drained", 0.0),
        Some(Signal::Loading) => ("loading", 0.0),
        Some(signal) if signal != Signal::Throttled && view.share > 0.0 => {
            ("returning", view.share)
        }
        Some(_) => ("loaded", 0.0),
    };
    HealthStatus {
        rule: rule.name.clone(),
        state: state.into(),
        signal: view.trouble.map(|signal| signal.as_str().into()),
        share: round(share),
        gap_cv: timing.and_then(|timing| timing.cv()).map(round),
        gap_mean_ms: timing.and_then(|timing| timing.gap_ms()).map(round),
        gap_baseline_ms: timing.and_then(|timing| timing.gap_baseline_ms()).map(round),
        first_token_ms: timing.and_then(|timing| timing.first_token_ms()).map(round),
        first_token_slowdown: timing.and_then(|timing| timing.slowdown()).map(round),
    }
}
