//! Buffers and circuit breakers.

use indicatif::HumanBytes;

use super::clusters::{http2, place};
use crate::deploy::check::envoy::hops::{DEFAULT_BUFFER, Route, Site};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::check::envoy::{Report, Severity};
use crate::deploy::envoy::clusters::MANY;

const BUFFER: &str = "buffer-limit";
const DEFAULT_WINDOW: u64 = 16 << 20;
/// Below this `buffer_limit` the filter never pauses a response.
const PAUSES_FROM: u64 = 256 << 10;
const DEFAULT_STREAMS: u64 = 1024;
const DEFAULT_RETRIES: u64 = 3;

pub fn listener_buffer(site: &Site, report: &mut Report) {
    let (hop, assumed) = (site.hop, site.config.buffer_limit as u64);
    let window = "http2_protocol_options.initial_stream_window_size";
    let limits = [
        ("HTTP2", "per_connection_buffer_limit_bytes", hop.buffer_limit()),
        ("HTTP1", window, hop.manager.at(window).number().unwrap_or(DEFAULT_WINDOW)),
    ];
    for (unless_codec, key, limit) in limits {
        if limit < assumed && !hop.manager.at("codec_type").is(unless_codec) {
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
        let keys = ["request_body_buffer_limit", "per_request_buffer_limit_bytes"];
        let set = front.levels().into_iter().flat_map(|level| keys.map(|key| level.at(key)));
        let limit = set.filter_map(Node::number).next().unwrap_or(front.hop.buffer_limit());
        if limit <= DEFAULT_BUFFER {
            report.at(BUFFER, front.place()).warning(
                format!("A request over {} silently loses its retries.", size(limit)),
                "Set `request_body_buffer_limit: 33554432` on the front route.",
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
