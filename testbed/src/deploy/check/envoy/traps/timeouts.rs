//! Envoy's own clocks, which cut a healthy call before the filter's deadline and give no reason.

use std::time::Duration;

use tokenclock_core::config::{Config, show_duration};

use crate::deploy::check::envoy::hops::{Route, Site};
use crate::deploy::check::envoy::{Report, Severity};

const DEFAULT_ROUTE_TIMEOUT: Duration = Duration::from_secs(15);
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(300);

pub fn of_routes(site: &Site, report: &mut Report) {
    let total = longest_total(&site.config);
    for route in site.routes.iter().chain(&site.fronts) {
        let (action, retry) = (route.action(), route.retry_policy());
        let limits = action.at("max_stream_duration");
        let timeout = action.at("timeout").duration();
        for (key, limit) in [
            ("timeout", timeout.or(Some(DEFAULT_ROUTE_TIMEOUT))),
            ("max_stream_duration", limits.at("max_stream_duration").duration()),
            ("retry_policy.per_try_timeout", retry.at("per_try_timeout").duration()),
            ("retry_policy.per_try_idle_timeout", retry.at("per_try_idle_timeout").duration()),
        ] {
            if key.ends_with("per_try_idle_timeout") && site.has_relay && !route.hop.is(site.hop) {
                relayed_idleness(key, route.place(), limit.unwrap_or_default(), total, report);
                continue;
            }
            let Some(limit) = too_short(limit, total) else { continue };
            let whose =
                if key == "timeout" && timeout.is_none() { "Envoy's default" } else { "The" };
            report.at("route-timeout", route.place()).error(
                cuts(&format!("{whose} route `{key}`"), limit, total),
                format!("Set `{key}: 0s`. The filter has the deadlines."),
            );
        }
    }
}

pub fn of_listeners(site: &Site, report: &mut Report) {
    let total = longest_total(&site.config);
    for route in site.routes.iter().chain(&site.fronts) {
        if site.has_relay && route.hop.is(site.hop) {
            let (key, place, limit) = idle_limit(*route);
            relayed_idleness(key, place, limit, total, report);
        } else {
            idle_timeout(*route, &site.config, report);
        }
        let key = "common_http_protocol_options.max_stream_duration";
        let overridden = route.action().at("max_stream_duration.max_stream_duration").exists();
        let limit = route.hop.manager.at(key).duration().filter(|_| !overridden);
        if let Some(limit) = too_short(limit, total) {
            let problem = cuts(&format!("`{key}`"), limit, total);
            report.at("route-timeout", route.hop.place()).error(problem, "Remove it.");
        }
    }
}

/// The idle timeout of a route's streams: its key, where that is set, and its value.
pub fn idle_limit(route: Route) -> (&'static str, String, Duration) {
    let on_route = route.action().at("idle_timeout");
    let (key, place, limit) = match on_route.exists() {
        true => ("idle_timeout", route.place(), on_route),
        false => {
            ("stream_idle_timeout", route.hop.place(), route.hop.manager.at("stream_idle_timeout"))
        }
    };
    (key, place, limit.duration().unwrap_or(DEFAULT_IDLE_TIMEOUT))
}

/// The writer gets a relayed answer past the front's router and the inner listener, so to those two
/// the call is idle until it ends.
fn relayed_idleness(
    key: &str,
    place: String,
    limit: Duration,
    total: Duration,
    report: &mut Report,
) {
    if !limit.is_zero() && limit <= total {
        report.at("idle-timeout", place).error(
            format!(
                "`{key}` is {}. Here a relayed stream looks idle however fast its tokens come, so \
                 healthy answers are cut.",
                show_duration(limit)
            ),
            format!("Set `{key}` to 0s, or above the longest `total`, {}s.", total.as_secs()),
        );
    }
}

fn idle_timeout(route: Route, config: &Config, report: &mut Report) {
    let (key, place, limit) = idle_limit(route);
    let total = longest_total(config);
    let Some(limit) = too_short(Some(limit), total) else { return };
    let silences = config.rules.iter().map(|rule| {
        let waits = rule.deadlines;
        waits.first_token.max(waits.stall).max(waits.tool_call_stall).min(waits.total)
    });
    // Only a non-streaming call is silent for the whole of `total`.
    let (severity, call) = match silences.max().is_some_and(|silence| limit < silence) {
        true => (Severity::Error, "silent stream"),
        false => (Severity::Warning, "non-streaming call"),
    };
    report.at("idle-timeout", place).add(
        severity,
        format!("`{key}` is {}, which cuts a {call} before its deadline.", show_duration(limit)),
        format!("Set `{key}` above the longest `total`, {}s.", total.as_secs()),
    );
}

fn longest_total(config: &Config) -> Duration {
    config.rules.iter().map(|rule| rule.deadlines.total).max().unwrap_or_default()
}

/// Zero turns one of Envoy's timeouts off.
fn too_short(limit: Option<Duration>, total: Duration) -> Option<Duration> {
    limit.filter(|limit| !limit.is_zero() && *limit < total)
}

fn cuts(what: &str, limit: Duration, total: Duration) -> String {
    let (limit, total) = (show_duration(limit), show_duration(total));
    format!("{what} is {limit}, which cuts healthy calls that `total` allows {total}.")
}
