//! Envoy must retry when the filter asks for it, and at no other time.

use std::time::Duration;

use tokenclock_core::config::show_duration;
use tokenclock_core::names::header;

use crate::deploy::check::envoy::hops::{Route, Site};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::check::envoy::{Report, Severity};
use crate::deploy::envoy::routes::{BLIND_RETRIES, RETRIES};

const TRAP: &str = "retry-policy";
/// Fewer passes than this do not last through the polls of a loading model.
const ENOUGH_RETRIES: u64 = 100;
const DEFAULT_BACK_OFF: Duration = Duration::from_millis(25);
const SHORT_BACK_OFF: Duration = Duration::from_millis(5);

pub fn front_hop(site: &Site, report: &mut Report) {
    if !site.config.has_front_hop() {
        if let Some(front) = site.fronts.iter().find(|front| retries_the_mark(site, **front)) {
            report.at(TRAP, front.place()).warning(
                "This route would retry for the filter, but `retry.max_attempts` is 1.",
                "Set `retry.max_attempts: 3` in the filter's configuration.",
            );
        }
        return;
    }
    if site.fronts.is_empty() {
        return report.at(TRAP, site.hop.place()).error(
            "`retry.max_attempts` is above 1, but no front hop was found. Nothing fails over, and \
             the filter trusts headers that clients can forge.",
            "If the front hop is another proxy, give its file too. Otherwise add one \
             (`tokenclock generate envoy --setup two-hops`), or remove `retry.max_attempts`.",
        );
    }
    for &front in &site.fronts {
        if retries_the_mark(site, front) {
            count_and_back_off(site, front, report);
        } else {
            report.at(TRAP, front.place()).error(
                "The front route does not retry on the filter's mark, so nothing fails over.",
                "Give it a `retry_policy` with `retry_on: retriable-headers` and \
                 `retriable_headers: [{name: x-tokenclock-retry, present_match: true}]`, or \
                 retry on the status in `retry.mark_status`.",
            );
        }
        blind_retries(site, front, Severity::Error, report);
    }
    held_resets(site, report);
}

pub fn behind_the_filter(site: &Site, report: &mut Report) {
    for &route in &site.routes {
        blind_retries(site, route, Severity::Warning, report);
    }
}

fn retries_on(route: Route, condition: &str) -> bool {
    route.retry_policy().at("retry_on").text().split(',').any(|listed| listed.trim() == condition)
}

fn retried_statuses(route: Route) -> Vec<u64> {
    let statuses = route.retry_policy().list("retriable_status_codes").filter_map(Node::number);
    statuses.filter(|_| retries_on(route, "retriable-status-codes")).collect()
}

fn retries_the_header(route: Route) -> bool {
    let mut headers = route.retry_policy().list("retriable_headers");
    retries_on(route, "retriable-headers") && headers.any(|it| it.at("name").is(header::RETRY))
}

fn retries_the_mark(site: &Site, route: Route) -> bool {
    let status = site.config.mark_status;
    retries_the_header(route)
        || status.is_some_and(|it| retried_statuses(route).contains(&it.into()))
}

fn count_and_back_off(site: &Site, front: Route, report: &mut Report) {
    let policy = front.retry_policy();
    let attempts = site.config.rules.iter().map(|rule| rule.retry.max_attempts).max().unwrap_or(1);
    let retries = policy.at("num_retries").number().unwrap_or(1);
    if retries < ENOUGH_RETRIES {
        let (severity, use_for) = match retries + 1 < attempts.into() {
            true => (Severity::Error, format!("{attempts} attempts")),
            false => (Severity::Warning, "the polls of a loading model".into()),
        };
        report.at(TRAP, front.place()).add(
            severity,
            format!("`num_retries` is {retries}, too few for {use_for}."),
            format!("Set `num_retries: {RETRIES}`. The filter ends the retries."),
        );
    }
    let back_off = policy.at("retry_back_off.base_interval").duration().unwrap_or(DEFAULT_BACK_OFF);
    if back_off > SHORT_BACK_OFF {
        report.at(TRAP, front.place()).warning(
            format!(
                "Envoy's back-off of {} delays each failover, on top of the filter's own.",
                show_duration(back_off)
            ),
            "Set `retry_back_off: {base_interval: 0.001s}`.",
        );
    }
}

fn blind_retries(site: &Site, route: Route, severity: Severity, report: &mut Report) {
    if route.retry_policy().at("num_retries").number() == Some(0) {
        return;
    }
    let conditions = BLIND_RETRIES.into_iter().filter(|it| retries_on(route, it)).map(String::from);
    let mark = site.config.mark_status.map(u64::from);
    let statuses = retried_statuses(route).into_iter().filter(|status| Some(*status) != mark);
    let blind: Vec<_> = conditions.chain(statuses.map(|status| status.to_string())).collect();
    if !blind.is_empty() {
        let blind = blind.join(", ");
        report.at(TRAP, route.place()).add(
            severity,
            format!("Envoy retries on {blind} by itself, outside the filter's retry budget and its check that a retry fits."),
            format!("Take {blind} out of the `retry_policy`."),
        );
    }
}

fn held_resets(site: &Site, report: &mut Report) {
    let mark = site.config.mark_status.map(u64::from);
    let by_header = mark.is_none() || site.fronts.iter().all(|front| retries_the_header(*front));
    let marks = |mapper: Node| {
        (by_header && mapper.at("headers_to_add").mentions(header::RETRY))
            || (mark.is_some() && mapper.at("status_code").number() == mark)
    };
    if !site.hop.manager.list("local_reply_config.mappers").any(marks) {
        report.at(TRAP, site.hop.place()).warning(
            "A backend that resets after its headers and before its first token is not failed \
             over: Envoy's own reply bypasses the filter.",
            "Copy the `local_reply_config` that `tokenclock generate` writes for two hops.",
        );
    }
}
