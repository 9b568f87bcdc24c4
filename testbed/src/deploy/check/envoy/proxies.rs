//! The resources of one or more Envoys, from bootstraps, config dumps and xDS files alike.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::node::Node;
use crate::document;

/// Where a config dump keeps each kind of resource: a list, and the path inside its items.
const DUMPED: [(Kind, &str, &str); 9] = [
    (Kind::Listener, "static_listeners", "listener"),
    (Kind::Listener, "dynamic_listeners", "active_state.listener"),
    (Kind::Listener, "dynamic_listeners", "warming_state.listener"),
    (Kind::Cluster, "static_clusters", "cluster"),
    (Kind::Cluster, "dynamic_active_clusters", "cluster"),
    (Kind::Cluster, "dynamic_warming_clusters", "cluster"),
    (Kind::Routes, "static_route_configs", "route_config"),
    (Kind::Routes, "dynamic_route_configs", "route_config"),
    (Kind::Filter, "ecds_filters", "ecds_filter"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Listener,
    Cluster,
    Routes,
    Filter,
}

#[derive(Debug, Default)]
pub struct Proxies(pub(super) Vec<Proxy>);

#[derive(Debug, Default)]
pub struct Proxy {
    /// `null` if the file has none.
    pub bootstrap: Value,
    resources: Vec<(Kind, Value)>,
    /// Places in `resources`. A sidecar has thousands of routes, and as many clusters.
    by_name: HashMap<(Kind, String), usize>,
    /// Whether clusters may come from a management server that the file does not show.
    pub has_unseen_clusters: bool,
}

impl Proxies {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let read = |path: &PathBuf| {
            let folder = path.parent().unwrap_or(path);
            Proxy::new(&document::read(path)?, folder).with_context(|| document::name(path))
        };
        paths.iter().map(read).collect::<Result<_>>().map(Self)
    }

    pub fn from_values(files: &[&Value]) -> Result<Self> {
        files.iter().map(|file| Proxy::new(file, Path::new(""))).collect::<Result<_>>().map(Self)
    }

    /// A bootstrap without the xDS files that it names, and the filter that it may discover.
    pub(crate) fn of_static_resources(bootstrap: &Value, filter: &Value) -> Self {
        let mut proxy = Proxy::of_static_resources(Node(bootstrap));
        proxy.add(Kind::Filter, [Node(filter)]);
        Self(vec![proxy])
    }
}

impl Proxy {
    fn new(file: &Value, folder: &Path) -> Result<Self> {
        if let Some(dump) = find_dump(file, 2) {
            let mut proxy = Self::default();
            proxy.add_dump(dump);
            return Ok(proxy);
        }
        let file = Node(file);
        ensure!(file.exists(), "the file is empty");
        ensure!(
            !file.at("api_version").exists(),
            "this is a Kubernetes manifest; give the config dump of the proxy that it configures"
        );
        ensure!(
            file.at("static_resources").or(file.at("dynamic_resources")).exists(),
            "this is neither an Envoy bootstrap nor a config dump. For the filter's own \
             configuration, leave out --envoy"
        );
        let mut proxy = Self::of_static_resources(file);
        proxy.has_unseen_clusters &= xds_path(file.at("dynamic_resources.cds_config")).is_empty();
        proxy.follow(file.0, folder, &mut Vec::new())?;
        Ok(proxy)
    }

    fn of_static_resources(bootstrap: Node) -> Self {
        let mut proxy = Self { bootstrap: bootstrap.0.clone(), ..Self::default() };
        proxy.add(Kind::Listener, bootstrap.list("static_resources.listeners"));
        proxy.add(Kind::Cluster, bootstrap.list("static_resources.clusters"));
        proxy.has_unseen_clusters = bootstrap.at("dynamic_resources.cds_config").exists();
        proxy
    }

    fn add_dump(&mut self, dump: Node) {
        for section in dump.list("configs") {
            if section.at("bootstrap").exists() {
                self.bootstrap = section.at("bootstrap").0.clone();
            }
            for (kind, list, inside) in DUMPED {
                self.add(kind, section.list(list).map(|item| item.at(inside)));
            }
        }
    }

    /// Adds the resources of the xDS files that `value` names, at any depth.
    fn follow(&mut self, value: &Value, folder: &Path, seen: &mut Vec<String>) -> Result<()> {
        let children: Vec<_> = match value {
            Value::Object(fields) => {
                fields.iter().map(|(key, child)| (key.as_str(), child)).collect()
            }
            Value::Array(items) => items.iter().map(|child| ("", child)).collect(),
            _ => return Ok(()),
        };
        for (key, child) in children {
            let key = key.replace('_', "").to_lowercase();
            let is_source = matches!(&*key, "ldsconfig" | "cdsconfig" | "configsource");
            let path = xds_path(Node(child));
            if !is_source || path.is_empty() {
                self.follow(child, folder, seen)?;
            } else if !seen.iter().any(|known| known == path) {
                seen.push(path.into());
                let file = read_xds_file(Path::new(path), folder)?;
                for resource in Node(&file).list("resources") {
                    let (url, fields) = resource.unpack();
                    kind_of(url).into_iter().for_each(|kind| self.add(kind, [fields]));
                }
                self.follow(&file, folder, seen)?;
            }
        }
        Ok(())
    }

    fn add<'a>(&mut self, kind: Kind, found: impl IntoIterator<Item = Node<'a>>) {
        for node in found.into_iter().filter(|node| node.exists()) {
            let name = node.at("name").text().to_owned();
            self.by_name.entry((kind, name)).or_insert(self.resources.len());
            self.resources.push((kind, node.0.clone()));
        }
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = Node<'_>> {
        self.resources.iter().filter(move |(known, _)| *known == kind).map(|(_, value)| Node(value))
    }

    pub fn named(&self, kind: Kind, name: &str) -> Node<'_> {
        let place = self.by_name.get(&(kind, name.to_owned()));
        place.map_or(Node::MISSING, |&place| Node(&self.resources[place].1))
    }
}

/// egctl puts a dump under its pod's namespace and name.
fn find_dump(value: &Value, depth: u8) -> Option<Node<'_>> {
    if value["configs"].is_array() {
        return Some(Node(value));
    }
    let depth = depth.checked_sub(1)?;
    value.as_object()?.values().find_map(|inner| find_dump(inner, depth))
}

fn xds_path(source: Node<'_>) -> &str {
    source.at("path_config_source.path").or(source.at("path")).text()
}

/// A copy of the configuration, or a container's mount, has the file beside the bootstrap.
fn read_xds_file(path: &Path, folder: &Path) -> Result<Value> {
    let beside = folder.join(path.file_name().unwrap_or_default());
    let found =
        [folder.join(path), path.to_owned(), beside].into_iter().find(|path| path.is_file());
    let found = found.with_context(|| {
        format!(
            "it reads {}, which is not here; check Envoy's /config_dump instead",
            path.display()
        )
    })?;
    document::read(&found)
}

fn kind_of(type_url: &str) -> Option<Kind> {
    Some(match type_url.rsplit('.').next()? {
        "Listener" => Kind::Listener,
        "Cluster" => Kind::Cluster,
        "RouteConfiguration" => Kind::Routes,
        "TypedExtensionConfig" => Kind::Filter,
        _ => return None,
    })
}
