//! Between two hops the calls of many clients share an HTTP/2 connection, which none may close.

use super::clusters::{http_options, http2, place};
use crate::deploy::check::envoy::Report;
use crate::deploy::check::envoy::hops::{Route, Site};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::envoy::http2::{EARLY_RESETS, MAX_REQUESTS};

const TRAP: &str = "inner-hop";
const OVERRIDE: &str = "override_stream_error_on_invalid_http_message";

pub fn shared_connection(site: &Site, report: &mut Report) {
    for cluster in site.fronts.iter().copied().flat_map(Route::clusters) {
        let Some(cluster_options) = http2(cluster) else { continue };
        let manager = site.hop.manager;
        let at_listener = manager.at("http2_protocol_options");
        let whole_listener = manager.at("stream_error_on_invalid_http_message");
        for (message, place, options, otherwise) in [
            ("request", site.hop.place(), at_listener, whole_listener),
            ("reply", place(cluster), cluster_options, Node::MISSING),
        ] {
            let deprecated = options.at("stream_error_on_invalid_http_messaging");
            if !options.at(OVERRIDE).or(otherwise).or(deprecated).is_true() {
                report.at(TRAP, place).error(
                    format!(
                        "Calls share an HTTP/2 connection between the hops. One invalid {message} \
                         closes it, and cuts every stream on it."
                    ),
                    format!("Set `{OVERRIDE}: true` in its `http2_protocol_options`."),
                );
            }
        }

        let key = "max_requests_per_connection";
        let limits = http_options(cluster).map(|it| it.at("common_http_protocol_options").at(key));
        let limit = limits.chain([cluster.at(key)]).find_map(Node::number);
        if !limit.is_some_and(|limit| (1..EARLY_RESETS.into()).contains(&limit)) {
            report.at(TRAP, place(cluster)).error(
                "Calls share an HTTP/2 connection between the hops. When many of their clients give \
                 up, Envoy takes that for an attack, closes it, and cuts every stream on it.",
                format!("Set `{key}: {MAX_REQUESTS}` in the cluster's `common_http_protocol_options`."),
            );
        }
    }
}
