//! The filter's own entry, and its neighbours.

use super::relay::COMPRESSOR;
use crate::deploy::check::envoy::Report;
use crate::deploy::check::envoy::hops::Site;
use crate::deploy::check::envoy::node::Node;

const HIDES_EVENTS: &str = "compresses the response before the filter reads it, so streams are timed by bytes and get no error event";
const REFUSES_LATE: &str =
    "refuses requests after they have taken a slot, and its refusals count as the backend's";
const HOLDS_REQUEST: &str = "holds the request back while the first-token clock runs";

/// Filters that belong before ours, by a part of their type, and what they do after it.
const BELONG_BEFORE: [(&str, &str); 9] = [
    (COMPRESSOR, HIDES_EVENTS),
    (".http.jwt_authn.", REFUSES_LATE),
    (".http.ext_authz.", REFUSES_LATE),
    (".http.rbac.", REFUSES_LATE),
    (".http.basic_auth.", REFUSES_LATE),
    (".http.api_key_auth.", REFUSES_LATE),
    (".http.ratelimit.", REFUSES_LATE),
    (".http.local_ratelimit.", REFUSES_LATE),
    (".http.buffer.", HOLDS_REQUEST),
];

pub fn settings(site: &Site, report: &mut Report) {
    for warning in site.config.warnings() {
        report.at("configuration", site.hop.place()).warning(
            format!("The filter warns: {warning}."),
            "Change that in the filter's configuration.",
        );
    }
}

pub fn hold_option(site: &Site, report: &mut Report) {
    let needs = site.config.needs_held_headers();
    if !site.holds_headers() && !needs.is_empty() {
        report.at("hold-option", site.hop.place()).error(
            format!("The filter may not hold headers, which it needs for {}.", needs.join(", ")),
            "Set `allow_on_headers_stop_iteration: true` beside its `vm_config`. In Istio that \
             takes an EnvoyFilter, in Envoy Gateway an EnvoyPatchPolicy.",
        );
    }
}

pub fn order(site: &Site, report: &mut Report) {
    for (position, filter) in site.hop.filters().enumerate() {
        let (name, (url, _)) = (filter.at("name").text(), filter.at("typed_config").unpack());
        let at = report.at("filter-order", site.hop.place());
        if position < site.position && url.contains(".http.router.") {
            at.error("The filter is listed after the router.", "List the router last.");
        } else if site.has_relay && url.contains(COMPRESSOR) {
            // It belongs on the front listener, as `relay::compressors` says.
        } else if position > site.position
            && site.routes.iter().any(|route| route.runs(filter))
            && let Some((_, harm)) = BELONG_BEFORE.iter().find(|(part, _)| url.contains(part))
        {
            at.warning(
                format!("{name} is listed after the filter. It {harm}."),
                format!("List {name} before the filter."),
            );
        }
    }
}

pub fn only_once(site: &Site, is_ours: impl Fn(Node) -> bool, report: &mut Report) {
    let listed = site.hop.manager.list("http_filters").zip(site.hop.filters());
    let beside = listed.filter(|(listed, filter)| {
        is_ours(*filter) && site.routes.iter().any(|route| route.runs(*listed))
    });
    let in_front = site.fronts.iter().any(|front| front.hop.filters().any(&is_ours));
    if beside.count() > 1 || in_front {
        report.at("filter-order", site.hop.place()).error(
            "A call passes the filter twice, so it takes two slots and is judged twice.",
            "Keep it once, on the listener whose routes lead to the backends.",
        );
    }
}
