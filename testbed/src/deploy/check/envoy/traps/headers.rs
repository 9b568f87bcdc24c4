//! Headers that the filter trusts, and so no client may set.

use tokenclock_core::names::header;

use crate::deploy::check::envoy::Report;
use crate::deploy::check::envoy::hops::{Route, Site};
use crate::deploy::envoy::routes::CALL_HEADERS;

const TRAP: &str = "headers";

pub fn stamps(site: &Site, report: &mut Report) {
    for &front in site.fronts.iter().filter(|_| site.config.has_front_hop()) {
        for (name, format) in CALL_HEADERS {
            if let Some(problem) = stamp_problem(front, name, format) {
                report.at(TRAP, front.place()).error(
                    problem,
                    format!(
                        "In `request_headers_to_add`, set {name} to {format} with \
                         `append_action: OVERWRITE_IF_EXISTS_OR_ADD`."
                    ),
                );
            }
        }
        if !front.host.at("include_request_attempt_count").is_true() {
            report.at(TRAP, front.place()).error(
                "The front hop does not send x-envoy-attempt-count, so a pass with no record of \
                 its call cannot keep to `max_attempts`.",
                "Set `include_request_attempt_count: true` on its virtual host.",
            );
        }
        if !front.removes("response_headers_to_remove", header::RETRY) {
            report.at(TRAP, front.place()).warning(
                "The retry mark reaches the client when Envoy declines a retry.",
                "Add x-tokenclock-retry to `response_headers_to_remove`.",
            );
        }
    }
}

fn stamp_problem(front: Route, name: &str, format: &str) -> Option<String> {
    let Some(added) = front.adds(name) else {
        return Some(format!("The front route does not set {name}, so a client can."));
    };
    let overwrites = added.at("append_action").is("OVERWRITE_IF_EXISTS_OR_ADD")
        || (added.at("append").exists() && !added.at("append").is_true())
        || front.hop.strips(name)
        || front.removes("request_headers_to_remove", name);
    let value = added.at("header.value").text();
    // Milliseconds have two spellings.
    let is_right = value.replace("%E3f", "%3f").contains(format);
    match (overwrites, is_right) {
        (false, _) => Some(format!("The front route keeps a client's {name} beside its own.")),
        (_, false) if name == header::CALL => {
            Some(format!("{name} is `{value}`, which a client can choose or two calls can share."))
        }
        (_, false) => Some(format!("{name} is `{value}`, not the arrival in Unix milliseconds.")),
        (true, true) => None,
    }
}

/// The filter overwrites the backend header, but only where and while it runs.
pub fn backend_choice(site: &Site, report: &mut Report) {
    let stripped_in_front = |front: &Route| {
        front.hop.strips(header::BACKEND)
            || front.removes("request_headers_to_remove", header::BACKEND)
    };
    let stripped = site.hop.strips(header::BACKEND)
        || (!site.fronts.is_empty() && site.fronts.iter().all(stripped_in_front));
    let fails_open =
        site.plugin.at("fail_open").is_true() || site.plugin.at("failure_policy").is("FAIL_OPEN");
    let fix = "Remove it in the connection manager's `early_header_mutation_extensions`, as \
               `tokenclock generate` does.";
    let chosen = |route: &&Route| route.backend_matcher().is_some() || route.cluster_is_backend();
    for route in site.routes.iter().filter(chosen).filter(|_| !stripped) {
        if !route.runs(site.listed()) {
            report.at(TRAP, route.place()).error(
                "The filter is disabled on this route, so a client that sends \
                 x-tokenclock-backend picks its backend and escapes every limit.",
                fix,
            );
        } else if fails_open {
            report.at(TRAP, site.hop.place()).warning(
                "The filter fails open. While it is down, a client can pick its backend with \
                 x-tokenclock-backend.",
                fix,
            );
        }
    }
}
