//! Each backend that the filter can choose needs a route that leads to it.

use std::collections::BTreeSet;

use tokenclock_core::config::Backend;

use crate::deploy::check::envoy::Report;
use crate::deploy::check::envoy::hops::{Route, Site};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::check::envoy::proxies::Kind;

const TRAP: &str = "backend-route";

pub fn backends(site: &Site, report: &mut Report) {
    if !site.hop.table().exists() {
        return report.at(TRAP, site.hop.place()).warning(
            "The routes are not in the file, so they and their clusters were not checked.",
            "Check Envoy's /config_dump.",
        );
    }
    if !site.routes.iter().any(|route| route.runs(site.listed())) {
        return report.at(TRAP, site.hop.place()).error(
            "No route takes LLM calls through the filter.",
            "Add one, or enable the filter in the route's `typed_per_filter_config`.",
        );
    }
    let routed: BTreeSet<_> =
        site.config.rules.iter().flat_map(|it| it.routing.backends()).collect();
    for (id, backend) in site.config.backends.iter().enumerate() {
        if routed.contains(&id) {
            routed_backend(site, &backend.name, report);
        } else if routed.is_empty() {
            unrouted_backend(site, backend, report);
        }
    }
    if site
        .routes
        .iter()
        .all(|route| route.backend_matcher().is_some() || route.cluster_is_backend())
    {
        report.at(TRAP, site.hop.place()).warning(
            "Every route needs x-tokenclock-backend. What the filter does not route gets a 404: \
             GET /v1/models, and every call in observe mode.",
            "Add a last route to the preferred backend, with no condition on that header.",
        );
    }
    for route in &site.routes {
        route.cluster_names().for_each(|name| known_cluster(*route, name, report));
    }
}

fn routed_backend(site: &Site, name: &str, report: &mut Report) {
    let own = |route: &&Route| route.backend_matcher().is_some_and(|it| may_match(it, name));
    if let Some(route) = site.routes.iter().find(own) {
        let mut earlier =
            site.hop.routes().filter(|it| std::ptr::eq(it.host.0, route.host.0)).take(route.index);
        if let Some(first) = earlier.find(|it| shadows(*it, *route) && !leads_alike(*it, *route)) {
            report.at(TRAP, route.place()).error(
                format!("Calls for backend {name} are taken by the earlier {}.", first.place()),
                "List the routes that match x-tokenclock-backend first.",
            );
        }
    } else if let Some(route) = site.routes.iter().find(|route| route.cluster_is_backend()) {
        known_cluster(*route, name, report);
    } else if !site.routes.iter().any(|route| is_default_for(site, *route, name)) {
        report.at(TRAP, site.hop.place()).error(
            format!("Backend {name} has no route. Its calls go to another backend, or get a 404."),
            format!(
                "Before the last route, add one with `match: {{prefix: /, headers: [{{name: \
                 x-tokenclock-backend, string_match: {{exact: {name}}}}}]}}`."
            ),
        );
    }
}

/// A backend needs no route of its own if its cluster is where everything else goes.
fn is_default_for(site: &Site, route: Route, name: &str) -> bool {
    let backend = site.config.backends.iter().find(|backend| backend.name == name);
    let cluster = backend.and_then(|backend| backend.cluster.as_deref()).unwrap_or(name);
    route.backend_matcher().is_none() && route.cluster_names().any(|known| known == cluster)
}

fn unrouted_backend(site: &Site, backend: &Backend, report: &mut Report) {
    let cluster = backend.cluster.as_ref().unwrap_or(&backend.name);
    let used: BTreeSet<_> = site.routes.iter().flat_map(|route| route.cluster_names()).collect();
    if !used.is_empty() && !used.contains(cluster.as_str()) {
        let name = &backend.name;
        report.at(TRAP, site.hop.place()).warning(
            format!("No route leads to the cluster {cluster}, so the settings of backend {name} apply to nothing."),
            format!("Set `backends.{name}.cluster` to one of: {}.", Vec::from_iter(used.into_iter().take(8)).join(", ")),
        );
    }
}

fn known_cluster(route: Route, name: &str, report: &mut Report) {
    let proxy = route.hop.proxy;
    if !proxy.has_unseen_clusters && !proxy.named(Kind::Cluster, name).exists() {
        report
            .at(TRAP, route.place())
            .error(format!("There is no cluster {name}."), "Add the cluster, or correct the name.");
    }
}

/// Anything but an exact match gets the benefit of the doubt.
fn may_match(matcher: Node, name: &str) -> bool {
    let exact = matcher.at("string_match.exact").or(matcher.at("exact_match"));
    let is_equal = exact.text() == name
        || (matcher.at("string_match.ignore_case").is_true() && exact.is(name));
    !exact.exists() || is_equal != matcher.at("invert_match").is_true()
}

/// Whether `earlier` matches by a prefix alone, which covers the path of `later`.
fn shadows(earlier: Route, later: Route) -> bool {
    let matcher = earlier.node.at("match");
    let conditions =
        ["headers", "query_parameters", "runtime_fraction", "dynamic_metadata", "grpc"];
    let prefix = matcher.at("prefix");
    prefix.exists()
        && (prefix.text() == "/" || later.path().starts_with(prefix.text()))
        && conditions.iter().all(|condition| matcher.list(condition).next().is_none())
}

fn leads_alike(one: Route, other: Route) -> bool {
    one.cluster_names().eq(other.cluster_names())
}
