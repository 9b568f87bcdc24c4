//! The connection managers, routes and clusters that a bootstrap spells out.

use std::collections::HashMap;

use serde_json::Value;

use super::tree::Part;
use crate::deploy::check::envoy::node::Node;

pub struct Survey<'a> {
    pub bootstrap: Node<'a>,
    pub managers: Vec<Manager<'a>>,
    pub routes: Vec<Route<'a>>,
    pub clusters: Vec<Part<'a>>,
    /// Places in `clusters`.
    by_name: HashMap<&'a str, usize>,
}

/// An HTTP connection manager.
#[derive(Clone, Debug)]
pub struct Manager<'a> {
    pub listener: Part<'a>,
    pub chain: Part<'a>,
    pub part: Part<'a>,
    pub hosts: Vec<Part<'a>>,
    /// What messages call it.
    pub place: String,
}

#[derive(Clone, Debug)]
pub struct Route<'a> {
    /// Places in [`Survey::managers`], in that one's [`Manager::hosts`], and in the host.
    pub manager: usize,
    pub host: usize,
    pub index: usize,
    pub node: Node<'a>,
    pub in_host: Node<'a>,
    pub in_manager: Node<'a>,
    pub place: String,
}

impl<'a> Survey<'a> {
    pub fn of(bootstrap: &'a Value) -> Self {
        let root = Part::root(bootstrap);
        let listeners = root.list("static_resources.listeners").into_iter().enumerate();
        let managers: Vec<_> = listeners.flat_map(|(index, it)| managers(it, index)).collect();
        let routes = managers.iter().enumerate().flat_map(|(index, it)| routes(it, index));
        let (routes, clusters) = (routes.collect(), root.list("static_resources.clusters"));
        let by_name = clusters.iter().map(|it| it.node.at("name").text()).zip(0..).collect();
        Self { bootstrap: root.node, managers, routes, clusters, by_name }
    }

    pub fn cluster(&self, name: &str) -> Option<&Part<'a>> {
        self.by_name.get(name).map(|&place| &self.clusters[place])
    }

    pub fn discovers_clusters(&self) -> bool {
        self.bootstrap.at("dynamic_resources.cds_config").exists()
    }

    /// A sentence for each place that has routes which cannot be edited here.
    pub fn hidden_routes(&self) -> Vec<String> {
        let mut hidden = Vec::new();
        if self.bootstrap.at("dynamic_resources.lds_config").exists() {
            hidden.push("dynamic_resources.lds_config discovers listeners (LDS)".into());
        }
        for manager in &self.managers {
            for key in ["rds", "scoped_routes", "route_config.vhds"] {
                if manager.part.node.at(key).exists() {
                    hidden.push(format!("{} discovers its routes (`{key}`)", manager.place));
                }
            }
            for (index, host) in manager.hosts.iter().enumerate() {
                if host.node.at("matcher").exists() {
                    let place = manager.host_place(host.node, index);
                    hidden.push(format!("{place} has its routes in a `matcher`"));
                }
            }
        }
        hidden
    }
}

impl<'a> Manager<'a> {
    pub fn host_place(&self, host: Node, index: usize) -> String {
        format!("{}, virtual host {}", self.place, name_or_number(host, index))
    }

    /// The settings of the first HTTP filter whose type ends with `message`.
    pub fn filter(&self, message: &str) -> Option<Node<'a>> {
        self.part.node.list("http_filters").find_map(|filter| filter.extension(message))
    }
}

impl<'a> Route<'a> {
    pub fn action(&self) -> Node<'a> {
        self.node.at("route")
    }

    /// Empty unless it leads to one cluster.
    pub fn cluster(&self) -> &'a str {
        self.action().at("cluster").text()
    }

    pub fn weighted_clusters(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.action().list("weighted_clusters.clusters").map(|it| it.at("name").text())
    }

    pub fn is(&self, other: &Route) -> bool {
        std::ptr::eq(self.node.0, other.node.0)
    }
}

fn managers(listener: Part<'_>, index: usize) -> Vec<Manager<'_>> {
    let mut chains = listener.list("filter_chains");
    chains.extend(listener.list("default_filter_chain"));
    let name = format!("listener {}", name_or_number(listener.node, index));
    let mut managers = Vec::new();
    for (index, chain) in chains.iter().enumerate() {
        let place = match chains.len() {
            1 => name.clone(),
            _ => format!("{name}, filter chain {}", name_or_number(chain.node, index)),
        };
        let mut filters = chain.list("filters").into_iter();
        let filter = filters.find(|it| it.node.extension(".HttpConnectionManager").is_some());
        if let Some(mut part) = filter.map(|filter| filter.at("typed_config")) {
            if part.node.0["@type"].as_str().is_some_and(|url| url.ends_with(".TypedStruct")) {
                part = part.at("value");
            }
            let (listener, chain) = (listener.clone(), chain.clone());
            let hosts = part.list("route_config.virtual_hosts");
            if part.node.0.is_object() {
                managers.push(Manager { listener, chain, part, hosts, place });
            }
        }
    }
    managers
}

fn routes<'a>(of: &Manager<'a>, manager: usize) -> Vec<Route<'a>> {
    let mut routes = Vec::new();
    for (host, part) in of.hosts.iter().enumerate() {
        let within = of.host_place(part.node, host);
        for (index, node) in part.node.list("routes").enumerate() {
            // A number would change as our routes come and go, so the path is the better name.
            let keys = ["prefix", "path", "path_separated_prefix", "safe_regex.regex"];
            let path = keys.into_iter().map(|key| node.at("match").at(key)).find(|it| it.exists());
            let name = match path.map(Node::text) {
                Some(path) if node.at("name").text().is_empty() => format!("`{path}`"),
                _ => name_or_number(node, index),
            };
            let (in_host, in_manager) = (part.node, of.part.node);
            let place = format!("{within}, route {name}");
            routes.push(Route { manager, host, index, node, in_host, in_manager, place });
        }
    }
    routes
}

fn name_or_number(node: Node, index: usize) -> String {
    match node.at("name").text() {
        "" => (index + 1).to_string(),
        name => name.into(),
    }
}

/// Names for a message, of which a large gateway has too many to show.
pub fn some_of<'a>(names: impl IntoIterator<Item = &'a str>, separator: &str) -> String {
    const SHOWN: usize = 8;
    let names: Vec<_> = names.into_iter().collect();
    match names.len() {
        0 => "none".into(),
        1..=SHOWN => names.join(separator),
        count => format!("{} and {} more", names[..SHOWN].join(separator), count - SHOWN),
    }
}
