//! The user's settings that stay as they are, but no longer do all that they did for guarded calls.

use super::Plan;
use super::backend_routes::REMOVED;
use super::notes::Notes;
use super::survey::{Manager, Route};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::envoy::{Setup, removal};

pub fn warn(plan: &Plan, notes: &mut Notes) {
    let mut last_manager = None;
    for route in plan.choice.guarded.iter().map(|guarded| guarded.route) {
        let manager = &plan.survey.managers[route.manager];
        let mut found = Vec::new();
        if last_manager.replace(route.manager) != Some(route.manager) {
            let of_manager = match plan.proxy.setup.has_two_hops() {
                true => before_the_hop(manager),
                false => beside_the_filter(plan, manager),
            };
            if plan.proxy.backends.len() > 1 && manager.filter(".CredentialInjector").is_some() {
                let text = "what its `credential_injector` adds also goes to the other backends, \
                            unless they have `api_key_env` or `remove_headers`";
                found.push((&manager.place, text.into()));
            }
            found.extend(of_manager.into_iter().map(|text| (&manager.place, text)));
        }
        found.extend(of_route(plan, manager, route).into_iter().map(|text| (&route.place, text)));
        found.into_iter().for_each(|(place, text)| notes.warn(format!("{place}: {text}")));
    }
}

/// To the user's listener, the upstream of a guarded call is now the inner listener.
fn before_the_hop(manager: &Manager) -> Vec<String> {
    let mut found = Vec::new();
    // Envoy's default format has the upstream host.
    let shows_upstream = |log: Node| log.mentions("%UPSTREAM_") || !log.mentions("format");
    if manager.part.node.list("access_log").any(shows_upstream) {
        found.push(
            "for guarded calls, its access log shows the inner listener as the upstream host and \
             cluster. %RESP(x-tokenclock-backend)% gives the backend",
        );
    }
    if manager.filter(".StatefulSession").is_some() {
        found.push(
            "its `stateful_session` filter cannot pick the host of a guarded call. Use \
             routing.affinity_header",
        );
    }
    let router = manager.filter(".router.v3.Router").unwrap_or(Node::MISSING);
    if router.at("upstream_http_filters").or(router.at("upstream_log")).exists() {
        found.push(
            "for guarded calls, its router's `upstream_http_filters` and `upstream_log` see the way \
             to the inner listener, and not each backend. Put such filters on the backend's cluster",
        );
    }
    found.into_iter().map(String::from).collect()
}

fn beside_the_filter(plan: &Plan, manager: &Manager) -> Vec<String> {
    let (settings, mut found) = (manager.part.node, Vec::new());
    if settings.at("local_reply_config.body_format").exists() {
        found.push(
            "`local_reply_config.body_format` also wraps the filter's errors, which clients' SDKs \
             may then not read. With --setup two-hops it does not"
                .into(),
        );
    }
    let formats = settings.at("access_log").0.to_string().to_lowercase();
    for backend in &plan.proxy.backends {
        for name in removal::names(plan.proxy, backend) {
            if formats.contains(&format!("%req({}", name.trim_end_matches('*'))) {
                found.push(format!(
                    "its access log lacks `{name}` for calls to backend {}, which does not get that \
                     header. With --setup two-hops it has it",
                    backend.name
                ));
            }
        }
    }
    found
}

fn of_route(plan: &Plan, manager: &Manager, route: &Route) -> Vec<String> {
    let (setup, mut found) = (plan.proxy.setup, Vec::new());
    let needs_client =
        |policy: Node| policy.at("connection_properties").or(policy.at("filter_state")).exists();
    if setup.has_two_hops() && route.action().list("hash_policy").any(needs_client) {
        found.push(
            "its `hash_policy` now runs on the inner listener, which lacks the client's connection \
             and filter state. Hash on a header"
                .into(),
        );
    }
    let levels = [route.node, route.in_host, route.in_manager.at("route_config")];
    let mut removed = levels.into_iter().flat_map(|level| level.list(REMOVED));
    if let Some(tenant) = plan.config.tenant_header.as_deref()
        && setup.has_two_hops()
        && removed.any(|name| name.is(tenant))
    {
        found.push(format!(
            "`{tenant}` is removed before the filter can read the tenant from it. List it in the \
             backends' `remove_headers` instead"
        ));
    }
    if route.action().at("rate_limits").0.to_string().contains("destination") {
        found.push("the `destination_cluster` of its `rate_limits` may now be another".into());
    }
    // Envoy decides which filters run when it first matches a route.
    let conditions = ["headers", "dynamic_metadata", "filter_state"];
    let has_conditions = conditions.iter().any(|key| route.node.at("match").at(key).exists());
    let rematching = [".lua.", ".ext_proc.", ".wasm.", "clear_route_cache", "clearRouteCache"];
    let mut filters = manager.part.node.list("http_filters");
    if has_conditions
        && setup != Setup::TwoHops
        && let Some(filter) = filters.find(|it| rematching.iter().any(|part| it.mentions(part)))
    {
        let lost = if setup == Setup::Relay { "relayed" } else { "guarded" };
        found.push(format!(
            "a call that first matches an unguarded route, and is sent here by {}, is not {lost}",
            filter.at("name").text()
        ));
    }
    found
}
