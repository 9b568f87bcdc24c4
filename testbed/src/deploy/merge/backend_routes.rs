//! The routes from the filter to the backends, with what the user's routes say about each server.
//!
//! A route mixes two things: what is done for a client, such as CORS or a rewritten path, and how one
//! cluster is spoken to, such as its Host header and its key. The second kind must follow that cluster,
//! and reach no other backend.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::choice::Guarded;
use super::notes::Notes;
use super::survey::Route;
use super::{Plan, tree};
use crate::deploy::check::envoy::is_pool;
use crate::deploy::check::envoy::node::Node;
use crate::deploy::envoy::Backend;
use crate::deploy::envoy::document::without_comments;
use crate::deploy::envoy::routes::{self, BLIND_RETRIES};

/// The keys of a route's action that are about its cluster.
pub const CLUSTER_KEYS: [&str; 10] = [
    "host_rewrite",
    "host_rewrite_literal",
    "host_rewrite_header",
    "host_rewrite_path_regex",
    "auto_host_rewrite",
    "append_x_forwarded_host",
    "hash_policy",
    "metadata_match",
    "priority",
    "early_data_policy",
];
pub const ADDED: &str = "request_headers_to_add";
pub const REMOVED: &str = "request_headers_to_remove";

/// Whether an entry of `request_headers_to_add` sets a key.
pub fn is_credential(added: Node) -> bool {
    let name = added.at("header.key").text().to_lowercase();
    let endings = ["authorization", "cookie", "-key", "apikey", "-token", "-secret"];
    endings.iter().any(|ending| name.ends_with(ending))
}

/// Each matches every path, as it would on the inner listener.
pub fn for_calls_of(plan: &Plan, guarded: Guarded, notes: &mut Notes) -> Result<Vec<Value>> {
    let mut reordered = plan.proxy.clone();
    reordered.backends[..=guarded.backend].rotate_right(1);
    check_shared_credentials(plan, guarded.route, notes)?;
    let mut all = Vec::new();
    for (backend, route) in routes::by_backend(&reordered)? {
        let mut route = without_comments(&route);
        if let Some(backend) = backend {
            take_over(plan, guarded.route, backend, &mut route, notes)?;
            if let Some(policy) = retry_policy(plan, guarded.route, backend, notes) {
                route["route"]["retry_policy"] = policy;
            }
        }
        if plan.proxy.setup.has_two_hops() && !route["route"]["hash_policy"].is_null() {
            // The same hash would send a retry to the host that has just failed.
            let mut first = route.clone();
            let is_first = json!({
                "name": header::ENVOY_ATTEMPT_COUNT,
                "string_match": { "exact": "1" },
            });
            tree::list(&mut first, "match.headers")?.push(is_first);
            all.push(first);
            tree::take(&mut route["route"], "hash_policy");
        }
        all.push(route);
    }
    Ok(all)
}

/// Adds to a backend's `route` what the user's route to the same servers has.
fn take_over(
    plan: &Plan,
    guarded: &Route,
    backend: &Backend,
    route: &mut Value,
    notes: &mut Notes,
) -> Result<()> {
    let id = plan.proxy.backends.iter().position(|it| it.name == backend.name);
    let model = id.and_then(|id| plan.choice.model_for(id, guarded));
    // A URL says how its server is reached. Only the key that it gets today is still needed.
    let model = model.filter(|model| backend.cluster.is_some() || model.is(guarded));
    let gets_their_key = backend.api_key_env.is_none();
    if !model.is_some_and(|model| model.is(guarded) && gets_their_key) {
        for added in guarded.node.list(ADDED).filter(|added| is_credential(*added)) {
            let (key, name) = (added.at("header.key").text(), &backend.name);
            notes.change(&guarded.place, format!("backend {name} does not get its `{key}` header"));
        }
    }
    let Some(model) = model else { return Ok(()) };

    // The guarded route's other headers are set for every backend, where the call arrives.
    let is_taken = |added: &Node| match is_credential(*added) {
        true => gets_their_key,
        false => !model.is(guarded),
    };
    let added: Vec<_> = model.node.list(ADDED).filter(is_taken).collect();
    for header in added.iter().filter(|_| plan.proxy.setup.has_two_hops()) {
        ensure!(
            crosses_hops(header.at("header.value").text()),
            "{}: its header `{}` is for one backend, so it must be set on the inner listener, which \
             knows only %REQ(..)% and %ENVIRONMENT(..)%. Use those, or --setup held",
            model.place,
            header.at("header.key").text()
        );
    }
    if !added.is_empty() {
        tree::list(route, ADDED)?.splice(0..0, added.iter().map(|added| added.0.clone()));
    }
    if backend.cluster.is_none() {
        return Ok(());
    }
    for key in CLUSTER_KEYS.into_iter().filter(|key| model.action().at(key).exists()) {
        route["route"][key] = model.action().at(key).0.clone();
    }
    if !model.is(guarded) {
        for name in model.node.list(REMOVED) {
            tree::list(route, REMOVED)?.push(name.0.clone());
        }
        let (name, place) = (&backend.name, &model.place);
        let text =
            format!("backend {name} gets the Host and the headers, not the path, of {place}");
        notes.change(&guarded.place, text);
    }
    Ok(())
}

/// Whether a format string gives the same on the inner listener as on the user's.
fn crosses_hops(format: &str) -> bool {
    let mut commands = format.split('%').skip(1).step_by(2);
    let known = ["REQ(", "REQUEST_HEADER(", "ENVIRONMENT("];
    commands.all(|it| it.is_empty() || known.iter().any(|start| it.starts_with(start)))
}

/// A key that a virtual host or a route table sets cannot be kept to one backend.
fn check_shared_credentials(plan: &Plan, guarded: &Route, notes: &mut Notes) -> Result<()> {
    let levels = [guarded.in_host, guarded.in_manager.at("route_config")];
    let mut added = levels.into_iter().flat_map(|level| level.list(ADDED));
    let Some(added) = added.find(|added| is_credential(*added)) else { return Ok(()) };
    let problem = format!(
        "{}: its virtual host or route table sets `{}` for every backend. Set it on the route",
        guarded.place,
        added.at("header.key").text()
    );
    // With two hops, the inner route has the last word.
    let replaces_a_key = !plan.proxy.setup.has_two_hops()
        && plan.proxy.backends.iter().any(|backend| backend.api_key_env.is_some());
    ensure!(!replaces_a_key, "{problem}, or it goes to backends that have `api_key_env`");
    if plan.proxy.backends.len() > 1 {
        notes.warn(problem);
    }
    Ok(())
}

/// The user's retries, without their clocks, and without those that the filter now makes itself.
fn retry_policy(
    plan: &Plan,
    guarded: &Route,
    backend: &Backend,
    notes: &mut Notes,
) -> Option<Value> {
    let theirs = guarded.action().at("retry_policy").or(guarded.in_host.at("retry_policy"));
    let mut policy = theirs.exists().then(|| tree::respelled(theirs))?;
    for key in ["per_try_timeout", "per_try_idle_timeout"] {
        if tree::take(&mut policy, key).is_some() {
            notes.change(&guarded.place, format!("no `{key}`: the filter has the deadlines"));
        }
    }
    // Only Envoy can keep a retry off the failed host of a pool that the filter does not steer.
    let cluster = backend.cluster.as_deref().and_then(|name| plan.survey.cluster(name));
    let has_replicas = backend.is_pool() || cluster.is_some_and(|it| is_pool(it.node));
    if !plan.config.has_front_hop() || (has_replicas && !plan.config.steers_replicas()) {
        return Some(policy);
    }
    // In a steered pool any retry of Envoy's would hide a replica's failure from the filter.
    let is_the_filters =
        |on: &&str| has_replicas || BLIND_RETRIES.contains(on) || *on == "retriable-status-codes";
    let conditions = theirs.at("retry_on").text().split(',').map(str::trim);
    let (dropped, kept): (Vec<_>, Vec<_>) =
        conditions.filter(|on| !on.is_empty()).partition(is_the_filters);
    if !dropped.is_empty() {
        let (name, dropped) = (&backend.name, dropped.join(", "));
        notes.change(
            &guarded.place,
            format!("backend {name}: the filter's retries replace Envoy's on {dropped}"),
        );
    }
    tree::take(&mut policy, "retriable_status_codes");
    policy["retry_on"] = json!(kept.join(","));
    (!kept.is_empty()).then_some(policy)
}
