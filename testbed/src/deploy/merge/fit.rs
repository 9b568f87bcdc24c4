//! The filter's configuration, fitted to the Envoy that it joins.

use serde_json::{Value, json};

use super::choice::Choice;
use super::notes::Notes;
use super::spans;
use super::survey::{Route, Survey};
use crate::deploy::check::envoy::is_pool;
use crate::deploy::check::envoy::node::Node;
use crate::deploy::deployment::{Deployment, Proxy};
use crate::deploy::envoy::document::extend;
use crate::deploy::envoy::{ProxySettings, steering};

const PLACE: &str = "the filter's configuration";

pub fn configuration(
    proxy: &mut ProxySettings,
    file: &Deployment,
    survey: &Survey,
    choice: &Choice,
    notes: &mut Notes,
) {
    let usual = Proxy::default();
    if (proxy.listen, proxy.admin) != (usual.listen, usual.admin) {
        notes.warn("proxy.listen and proxy.admin have no effect with --into");
    }
    let mut fronts = choice.guarded.iter().map(|it| &survey.managers[it.route.manager]);
    if fronts.all(spans::is_traced) && proxy.tracing.take().is_some() {
        notes.warn("proxy.tracing is left out: the spans go to this Envoy's own tracer");
    }
    // Beside a URL, `cluster` has only picked the routes. The calls go to a cluster of ours.
    for backend in proxy.backends.iter().filter(|backend| backend.cluster.is_none()) {
        extend(&mut proxy.config["backends"][&backend.name], json!({ "cluster": null }));
    }
    // On the user's own listener, room for it would be room for every request of every route.
    if !proxy.setup.has_two_hops() && file.config["max_request_size"].is_null() {
        extend(&mut proxy.config, json!({ "max_request_size": null }));
    }
    steer_pools(proxy, survey, choice, notes);
}

/// How one of the user's pools picks a host today.
#[derive(Clone, Copy, PartialEq)]
enum Balancing<'a> {
    AnyHost,
    ByHeader(&'a str),
    /// The filter has nothing like this setting.
    Otherwise(&'static str),
}

/// A pool is steered as any other, unless that would overrule how the user has it pick its hosts.
fn steer_pools(proxy: &mut ProxySettings, survey: &Survey, choice: &Choice, notes: &mut Notes) {
    let mut pools = Vec::new();
    for (id, backend) in proxy.backends.iter().enumerate() {
        let cluster = backend.cluster.as_deref().and_then(|name| survey.cluster(name));
        let Some(cluster) = cluster.map(|it| it.node).filter(|it| is_pool(*it)) else { continue };
        for guarded in &choice.guarded {
            let model = choice.model_for(id, guarded.route);
            pools.push((cluster.at("name").text(), balancing(survey, cluster, model)));
        }
    }
    let written = proxy.config["routing"]["affinity_header"].as_str().map(String::from);
    let first = pools.iter().find_map(|(_, balancing)| match balancing {
        Balancing::ByHeader(name) => Some(name.to_string()),
        _ => None,
    });
    let header = written.clone().or(first);
    let overruled = pools.iter().find_map(|&(cluster, balancing)| match balancing {
        Balancing::ByHeader(name) if !name.eq_ignore_ascii_case(header.as_deref()?) => {
            Some((cluster, "hash_policy"))
        }
        Balancing::Otherwise(key) => Some((cluster, key)),
        _ => None,
    });
    let is_open = proxy.config["routing"]["steer_replicas"] == Value::Null;
    match (overruled, pools.first()) {
        (Some((cluster, key)), _) if proxy.steers() => notes.warn(format!(
            "cluster {cluster}: with routing.steer_replicas the filter picks its hosts, whatever \
             its `{key}` says"
        )),
        (Some((cluster, key)), _) if is_open => notes.warn(format!(
            "cluster {cluster}: Envoy goes on picking its hosts, because of its `{key}`. Write \
             `routing.steer_replicas: true` to have the filter pick them, or `false` to keep this"
        )),
        (None, Some((cluster, _))) if is_open => {
            steering::declare(&mut proxy.config);
            notes.change(PLACE, format!("routing.steer_replicas is on, since {cluster} is a pool"));
        }
        _ => {}
    }
    if let (true, None, Some(header)) = (proxy.steers(), written, header) {
        notes.change(PLACE, format!("routing.affinity_header is {header}, as in `hash_policy`"));
        proxy.config["routing"]["affinity_header"] = json!(header);
    }
}

fn balancing<'a>(survey: &Survey, cluster: Node, route: Option<&Route<'a>>) -> Balancing<'a> {
    let groups = || cluster.list("load_assignment.endpoints");
    let mut weighed = groups().chain(groups().flat_map(|group| group.list("lb_endpoints")));
    let has_sessions =
        route.is_some_and(|it| survey.managers[it.manager].filter(".StatefulSession").is_some());
    let settings = [
        ("stateful_session", has_sessions),
        ("lb_subset_config", cluster.at("lb_subset_config").exists()),
        ("load_balancing_policy", cluster.at("load_balancing_policy").mentions("subset")),
        ("load_balancing_policy", cluster.at("load_balancing_policy").mentions("override_host")),
        ("priority", groups().any(|group| group.at("priority").number() > Some(0))),
        ("load_balancing_weight", weighed.any(|it| it.at("load_balancing_weight").exists())),
    ];
    if let Some((key, _)) = settings.into_iter().find(|(_, is_set)| *is_set) {
        return Balancing::Otherwise(key);
    }
    let policies: Vec<_> = route.iter().flat_map(|it| it.action().list("hash_policy")).collect();
    match policies[..] {
        [] => Balancing::AnyHost,
        [one] if !one.at("header.regex_rewrite").exists() => {
            match one.at("header.header_name").text() {
                name if name.is_empty() || name.starts_with(':') => {
                    Balancing::Otherwise("hash_policy")
                }
                name => Balancing::ByHeader(name),
            }
        }
        _ => Balancing::Otherwise("hash_policy"),
    }
}
