//! Puts the listeners of a new Envoy into the user's: the front one is spread over the managers that
//! have guarded routes, and the inner one, if the set-up has one, is added beside them.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::backend_routes::{self, REMOVED};
use super::choice::Guarded;
use super::inner::{self, MANAGER, Tables};
use super::marks::{self, Replaced};
use super::notes::Notes;
use super::{Plan, copies, manager, tree};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::envoy::bootstrap::{INNER, INTERNAL_LISTENERS, extension};
use crate::deploy::envoy::listeners;

const ATTEMPT_COUNT: &str = "include_request_attempt_count";

/// `filter` is the filter's entry for a list of HTTP filters.
pub fn add(plan: &Plan, filter: Value, bootstrap: &mut Value, notes: &mut Notes) -> Result<()> {
    let mut generated = listeners::all(plan.proxy, filter)?.into_iter();
    let (front, inner) = (generated.next().unwrap_or_default(), generated.next());
    let front = front.pointer(MANAGER).expect("a generated listener has a manager");

    let guarded = &plan.choice.guarded;
    let to_backends = guarded.iter().map(|it| backend_routes::for_calls_of(plan, *it, notes));
    let to_backends = to_backends.collect::<Result<Vec<_>>>()?;
    let tables = Tables::new(&to_backends);
    let filters = manager::filters(front);
    let filters: Vec<_> = filters.iter().map(|it| Node(it).at("name").text().to_owned()).collect();
    let mut copied = Vec::new();
    for (guarded, table) in guarded.iter().zip(to_backends) {
        let ours = on_the_front(plan, front, table, &tables)?;
        copied.push((*guarded, copies::of(plan, guarded.route, &ours, &filters, notes)?));
    }
    let in_one_host = |a: &(Guarded, _), b: &(Guarded, _)| {
        (a.0.route.manager, a.0.route.host) == (b.0.route.manager, b.0.route.host)
    };
    for of_one_host in copied.chunk_by(in_one_host) {
        add_routes(plan, of_one_host, bootstrap, notes)?;
    }

    let mut fronts: Vec<_> = guarded.iter().map(|it| it.route.manager).collect();
    fronts.dedup();
    let fronts: Vec<_> = fronts.into_iter().map(|index| &plan.survey.managers[index]).collect();
    for theirs in &fronts {
        manager::join(plan, theirs, front, bootstrap, notes).context(theirs.place.clone())?;
    }
    match inner {
        Some(inner) => add_inner(inner::listener(plan, inner, tables, &fronts)?, bootstrap, notes),
        None => Ok(()),
    }
}

/// The routes that a new Envoy's `front` manager would have for the calls of one guarded route.
fn on_the_front(
    plan: &Plan,
    front: &Value,
    mut to_backends: Vec<Value>,
    tables: &Tables,
) -> Result<Vec<Value>> {
    if plan.proxy.setup.has_two_hops() {
        let routes = Node(&front["route_config"]["virtual_hosts"][0]).list("routes");
        let mut routes: Vec<_> = routes.map(|route| route.0.clone()).collect();
        routes.iter_mut().try_for_each(|route| tables.select(&to_backends, route))?;
        return Ok(routes);
    }
    for route in to_backends.iter_mut().filter(|_| plan.config.steers_replicas()) {
        tree::list(route, REMOVED)?.push(header::REPLICA.into());
    }
    Ok(to_backends)
}

/// Puts the copies of one virtual host's guarded routes into it.
fn add_routes(
    plan: &Plan,
    copied: &[(Guarded, Vec<Value>)],
    bootstrap: &mut Value,
    notes: &mut Notes,
) -> Result<()> {
    let (Guarded { route: first, .. }, of_first) = &copied[0];
    let manager = &plan.survey.managers[first.manager];
    let place = manager.host_place(first.in_host, first.host);
    let host = manager.hosts[first.host].within(bootstrap);
    let routes = tree::list(host, "routes")?;
    for (guarded, copies) in copied.iter().rev() {
        routes.splice(guarded.route.index..guarded.route.index, copies.iter().cloned());
    }
    if let (Some(path), Some(general)) = (&plan.config.status_path, of_first.last()) {
        routes.insert(0, copies::for_status(general, path));
        notes.change(&place, format!("added a route for the status path, {path}"));
    }
    if plan.proxy.setup.has_two_hops() && !first.in_host.at(ATTEMPT_COUNT).is_true() {
        let mut replaced = Replaced::default();
        replaced.set(host, ATTEMPT_COUNT, json!(true));
        replaced.keep_in(host).context(place.clone())?;
        let text = format!("set `{ATTEMPT_COUNT}`, so all its routes send x-envoy-attempt-count");
        notes.change(&place, text);
    }
    Ok(())
}

fn add_inner(inner: Value, bootstrap: &mut Value, notes: &mut Notes) -> Result<()> {
    let listed = tree::list(bootstrap, "static_resources.listeners")?;
    ensure!(
        listed.iter().all(|listener| listener["name"] != INNER),
        "static_resources.listeners: the name `{INNER}` is taken. Rename that one"
    );
    listed.push(inner);
    let text = "added: it has no port, runs the filter, and logs timelines on standard output";
    notes.change(&format!("listener {INNER}"), text);

    let extensions = tree::list(bootstrap, "bootstrap_extensions")?;
    if extensions.iter().all(|it| Node(it).extension(INTERNAL_LISTENERS).is_none()) {
        let internal = extension("", INTERNAL_LISTENERS, json!({}));
        extensions.push(marks::named("internal_listeners", internal));
        notes.change("bootstrap_extensions", "added the one for internal listeners");
    }
    Ok(())
}
