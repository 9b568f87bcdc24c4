//! Buffers and circuit breakers.

use indicatif::HumanBytes;

use super::clusters::{http2, place};
use crate::deploy::check::envoy::hops::{DEFAULT_BUFFER, DEFAULT_WINDOW, Hop, Route, Site};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::check::envoy::{Report, Severity};
use crate::deploy::envoy::clusters::MANY;
use crate::deploy::envoy::routes::BODY_LIMIT;

const BUFFER: &str = "buffer-limit";
/// Below this `buffer_limit` the filter never pauses a response.
const PAUSES_FROM: u64 = 256 << 10;
const DEFAULT_STREAMS: u64 = 1024;
const DEFAULT_RETRIES: u64 = 3;

const WINDOW: &str = "http2_protocol_options.initial_stream_window_size";

/// The keys that limit a stream's buffer, for each protocol that the listener speaks.
fn stream_buffers(hop: Hop) -> Vec<(&'static str, u64)> {
    let limits = [
        ("HTTP2", "per_connection_buffer_limit_bytes", hop.buffer_limit()),
        ("HTTP1", WINDOW, hop.manager.at(WINDOW).number().unwrap_or(DEFAULT_WINDOW)),
    ];
    let spoken = limits.into_iter().filter(|(unless, ..)| !hop.manager.at("codec_type").is(unless));
    spoken.map(|(_, key, limit)| (key, limit)).collect()
}

fn route_buffer(route: Route) -> Option<u64> {
    let keys = ["request_body_buffer_limit", "per_request_buffer_limit_bytes"];
    let mut set = route.levels().into_iter().flat_map(|level| keys.map(|key| level.at(key)));
    set.find_map(Node::number)
}

pub fn held_request(site: &Site, report: &mut Report) {
    let Some(held) = site.config.max_request_size.map(|size| size as u64) else { return };
    let room = held + site.config.buffer_limit as u64;
    let below = |key: &str, limit| {
        format!(
            "`{key}` is {}, below the filter's `max_request_size` of {}.",
            size(limit),
            size(held)
        )
    };
    let fix = || format!("Set it to {room}, or lower `max_request_size`.");
    let mut buffers = stream_buffers(site.hop);
    let mut ways_in = site.fronts.iter().flat_map(|front| front.clusters()).peekable();
    if ways_in.peek().is_some() && ways_in.all(|cluster| http2(cluster).is_some()) {
        buffers.retain(|(key, _)| *key == WINDOW);
    }
    buffers.retain(|(_, limit)| *limit < held);

    let mut routes_have_room = true;
    for &route in &site.routes {
        let limit = route_buffer(route);
        routes_have_room &= limit >= Some(held);
        if let Some(limit) = limit.filter(|limit| *limit < held) {
            let problem =
                below("request_body_buffer_limit", limit) + " A larger request can get a 413.";
            report.at(BUFFER, route.place()).error(problem, fix());
        }
    }
    let (severity, harm) = match routes_have_room {
        true => (
            Severity::Warning,
            " On Envoy 1.36, where a route's limit does not reach the filter, a larger request gets a 413.",
        ),
        false => (Severity::Error, " A larger request gets a 413 while it is held."),
    };
    for (key, limit) in buffers {
        report.at(BUFFER, site.hop.place()).add(severity, below(key, limit) + harm, fix());
    }
}

pub fn listener_buffer(site: &Site, report: &mut Report) {
    let (hop, assumed) = (site.hop, site.config.buffer_limit as u64);
    for (key, limit) in stream_buffers(hop) {
        if limit < assumed {
            report.at(BUFFER, hop.place()).error(
                format!(
                    "`{key}` is {}, below the filter's `buffer_limit` of {}. Large prompts get a \
                     413, large events cut healthy streams, and Envoy can crash.",
                    size(limit),
                    size(assumed)
                ),
                format!(
                    "Set it to {assumed}. Or set the filter's `buffer_limit` to {}KiB, which below \
                     256KiB turns error events off.",
                    limit >> 10
                ),
            );
        }
    }
}

pub fn backend_reads(site: &Site, report: &mut Report) {
    let limit = site.config.buffer_limit as u64;
    if limit < PAUSES_FROM || !site.config.rules.iter().any(|rule| rule.error_events) {
        return;
    }
    for cluster in site.routes.iter().flat_map(|route| route.clusters()) {
        let buffer = cluster.at("per_connection_buffer_limit_bytes").number();
        let window =
            http2(cluster).map(|options| options.at("initial_stream_window_size").number());
        for (key, read, advised) in [
            ("per_connection_buffer_limit_bytes", buffer.unwrap_or(DEFAULT_BUFFER), 32 << 10),
            (
                "initial_stream_window_size",
                window.map_or(0, |it| it.unwrap_or(DEFAULT_WINDOW)),
                64 << 10,
            ),
        ] {
            if read > limit / 2 {
                report.at(BUFFER, place(cluster)).warning(
                    format!(
                        "With a `{key}` of {}, a burst from the backend can overflow the \
                         listener's buffer and cut a healthy stream.",
                        size(read)
                    ),
                    format!("Set it to {advised} on the cluster, or the filter's `error_events` to false."),
                );
            }
        }
    }
}

pub fn retried_body(site: &Site, report: &mut Report) {
    for front in site.fronts.iter().filter(|_| site.config.has_front_hop()) {
        let limit = route_buffer(*front).unwrap_or(front.hop.buffer_limit());
        let held = site.config.max_request_size.unwrap_or(0) as u64;
        if limit <= DEFAULT_BUFFER || limit < held {
            report.at(BUFFER, front.place()).warning(
                format!("A request over {} silently loses its retries.", size(limit)),
                format!(
                    "Set `request_body_buffer_limit: {}` on the front route.",
                    held.max(BODY_LIMIT.into())
                ),
            );
        }
    }
}

pub fn circuit_breakers(site: &Site, report: &mut Report) {
    let slots = site.config.backends.iter().map(|backend| backend.max_concurrent.map(u64::from));
    let slots = slots.sum::<Option<u64>>().filter(|&slots| slots > 0);
    for cluster in site.routes.iter().flat_map(|route| route.clusters()) {
        let name = cluster.at("name").text();
        let mut backends = site.config.backends.iter();
        let own =
            backends.find(|backend| backend.cluster.as_ref().unwrap_or(&backend.name) == name);
        streams(cluster, own.map_or(slots, |it| it.max_concurrent.map(u64::from)), report);
    }
    for cluster in site.fronts.iter().copied().flat_map(Route::clusters) {
        let queued =
            site.config.rules.iter().map(|rule| u64::from(rule.admission.max_queued)).max();
        streams(cluster, slots.map(|slots| slots + queued.unwrap_or(0)), report);
        let limits = thresholds(cluster);
        let retries = limits.at("max_retries").number().unwrap_or(DEFAULT_RETRIES);
        let problem = match limits.at("retry_budget").exists() {
            true => "Envoy's `retry_budget` stops the failovers that an outage needs.".into(),
            false if retries < DEFAULT_STREAMS => {
                format!(
                    "`max_retries` is {retries}: in an outage only that many calls fail over at a time."
                )
            }
            false => continue,
        };
        if site.config.has_front_hop() {
            report.at("circuit-breaker", place(cluster)).error(
                problem,
                format!("Set `max_retries: {MANY}` in `circuit_breakers.thresholds`, with no `retry_budget`. The filter has its own."),
            );
        }
    }
}

/// `admitted` is the most that the filter lets through, if it has a limit.
fn streams(cluster: Node, admitted: Option<u64>, report: &mut Report) {
    let limit = |key| thresholds(cluster).at(key).number().unwrap_or(DEFAULT_STREAMS);
    let connections = if http2(cluster).is_some() { u64::MAX } else { limit("max_connections") };
    let limit = limit("max_requests").min(connections);
    let (severity, against) = match admitted {
        Some(admitted) if limit < admitted => {
            (Severity::Error, format!("the filter admits {admitted}"))
        }
        None if limit <= DEFAULT_STREAMS => (Severity::Warning, "the filter has no limit".into()),
        _ => return,
    };
    report.at("circuit-breaker", place(cluster)).add(
        severity,
        format!("Envoy allows {limit} streams and {against}. The rest wait or fail in Envoy, and the backend gets the blame."),
        format!(
            "Set `max_connections`, `max_pending_requests` and `max_requests` to {MANY} in \
             `circuit_breakers.thresholds`, and limit streams with `max_concurrent`."
        ),
    );
}

fn thresholds(cluster: Node<'_>) -> Node<'_> {
    let mut listed = cluster.list("circuit_breakers.thresholds");
    listed.find(|limits| !limits.at("priority").is("HIGH")).unwrap_or(Node::MISSING)
}

fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string().replace(".00", "")
}
