//! Which of the user's routes carry the LLM calls, and so are guarded.
//!
//! The filter sends a guarded route's calls wherever the file of backends says. So a route that leads
//! only to a fallback is left alone: its clients asked for that server, not for the preferred one.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::notes::Notes;
use super::survey::{Route, Survey, some_of};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::envoy::{Backend, ProxySettings};

/// The call by which a route is known if no cluster tells.
const USUAL_CALL: &str = "/v1/chat/completions";

pub struct Choice<'a> {
    /// In the bootstrap's order.
    pub guarded: Vec<Guarded<'a>>,
    /// For each backend, the user's routes that lead to its servers.
    leading: Vec<Vec<&'a Route<'a>>>,
}

#[derive(Clone, Copy)]
pub struct Guarded<'a> {
    pub route: &'a Route<'a>,
    /// The backend that serves what the filter does not route.
    pub backend: usize,
}

impl<'a> Choice<'a> {
    pub fn new(survey: &'a Survey<'a>, proxy: &ProxySettings, notes: &mut Notes) -> Result<Self> {
        let clusters = proxy.backends.iter().map(|backend| their_clusters(survey, proxy, backend));
        let clusters = clusters.collect::<Result<Vec<_>>>()?;
        let leads_to = |names: &BTreeSet<&str>| {
            survey.routes.iter().filter(|route| names.contains(route.cluster())).collect()
        };
        let mut choice =
            Self { guarded: Vec::new(), leading: clusters.iter().map(leads_to).collect() };

        let preferred = proxy.config["routing"]["prefer"].as_array();
        let is_preferred = |id: &usize| {
            preferred.is_none_or(|names| names.iter().any(|it| *it == proxy.backends[*id].name))
        };
        let mut chosen: Vec<_> = (0..clusters.len()).filter(is_preferred).collect();
        chosen.iter().try_for_each(|&id| refuse_weights(survey, &clusters[id]))?;
        if chosen.iter().all(|&id| choice.leading[id].is_empty()) {
            // New servers are preferred, and those that the user has today become a fallback.
            chosen = Vec::from_iter(choice.leading.iter().position(|routes| !routes.is_empty()));
        }
        for route in &survey.routes {
            let leads_there = |id: &usize| clusters[*id].contains(route.cluster());
            if let Some(backend) = chosen.iter().copied().find(leads_there) {
                choice.guarded.push(Guarded { route, backend });
            } else if let Some(id) = (0..clusters.len()).find(leads_there) {
                let name = &proxy.backends[id].name;
                let text =
                    format!("not guarded, since routing.prefer does not list backend {name}");
                notes.change(&route.place, text);
            }
        }
        if choice.guarded.is_empty() {
            choice.guarded.push(Guarded { route: by_path(survey, proxy)?, backend: 0 });
        }
        for hidden in survey.hidden_routes() {
            notes.warn(format!("{hidden}, so calls that come that way are not guarded"));
        }
        Ok(choice)
    }

    /// The user's route that shows how a backend is spoken to, for calls that come by `guarded`.
    pub fn model_for(&self, backend: usize, guarded: &Route) -> Option<&'a Route<'a>> {
        let distance = |route: &&Route| {
            (route.manager != guarded.manager, route.host != guarded.host, !route.is(guarded))
        };
        self.leading[backend].iter().copied().min_by_key(distance)
    }

    pub fn guards(&self, route: &Route) -> bool {
        self.guarded.iter().any(|guarded| guarded.route.is(route))
    }
}

/// The user's clusters that stand for a backend: the one that it names, or those that list its URL.
fn their_clusters<'a>(
    survey: &Survey<'a>,
    proxy: &'a ProxySettings,
    backend: &Backend,
) -> Result<BTreeSet<&'a str>> {
    let names = survey.clusters.iter().map(|cluster| cluster.node.at("name").text());
    if let Some(name) = proxy.config["backends"][&backend.name]["cluster"].as_str() {
        ensure!(
            !name.is_empty() && (survey.cluster(name).is_some() || survey.discovers_clusters()),
            "static_resources.clusters has no `{name}`, which backends.{}.cluster names. It has: {}",
            backend.name,
            some_of(names, ", ")
        );
        return Ok([name].into());
    }
    let addresses = backend.addresses()?;
    let lists_it = |cluster: &Node| {
        let groups = cluster.list("load_assignment.endpoints");
        groups.flat_map(|group| group.list("lb_endpoints")).any(|endpoint| {
            let socket = endpoint.at("endpoint.address.socket_address");
            let (host, port) = (socket.at("address"), socket.at("port_value").number());
            addresses.iter().any(|it| host.is(&it.host) && port == Some(it.port.into()))
        })
    };
    let clusters = survey.clusters.iter().map(|cluster| cluster.node).filter(lists_it);
    Ok(clusters.map(|cluster| cluster.at("name").text()).collect())
}

fn refuse_weights(survey: &Survey, clusters: &BTreeSet<&str>) -> Result<()> {
    for route in &survey.routes {
        if let Some(name) = route.weighted_clusters().find(|name| clusters.contains(name)) {
            bail!(
                "{}: it has `{name}` among its `weighted_clusters`, and the filter would overrule \
                 the weights. Give the route one `cluster`, and make the others backends",
                route.place
            );
        }
    }
    Ok(())
}

/// The one route that is for LLM calls by its path. One for all paths may be a web site's.
fn by_path<'a>(survey: &'a Survey<'a>, proxy: &ProxySettings) -> Result<&'a Route<'a>> {
    let is_for_calls = |route: &&Route| {
        let matcher = route.node.at("match");
        let prefix = matcher.at("prefix").or(matcher.at("path_separated_prefix")).text();
        let takes_it = prefix.len() > 1 && USUAL_CALL.starts_with(prefix);
        !route.cluster().is_empty() && (takes_it || matcher.at("path").text() == USUAL_CALL)
    };
    let routes: Vec<_> = survey.routes.iter().filter(is_for_calls).collect();
    let fix = format!(
        "Set backends.{}.cluster to the cluster that LLM calls go to today",
        proxy.backends[0].name
    );
    let hidden = survey.hidden_routes();
    match routes[..] {
        [] if !hidden.is_empty() => bail!(
            "no route in the file leads to a backend, and {}. --into edits only the `routes` of a \
             `route_config` in static_resources. Move the LLM route there, or add the filter by hand",
            some_of(hidden.iter().map(String::as_str), "; ")
        ),
        [] if survey.managers.is_empty() => bail!("static_resources has no HTTP listener"),
        [] => {
            let used: BTreeSet<_> = survey.routes.iter().map(Route::cluster).collect();
            let used = some_of(used.into_iter().filter(|name| !name.is_empty()), ", ");
            bail!("no route leads to a backend. {fix}, or add a route. The routes lead to: {used}")
        }
        [route] => Ok(route),
        _ => bail!(
            "no route leads to a backend, and several take {USUAL_CALL}: {}. {fix}",
            some_of(routes.iter().map(|route| route.place.as_str()), "; ")
        ),
    }
}
