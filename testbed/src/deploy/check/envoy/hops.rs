//! The way that an LLM call takes: an optional front route, the filter's listener, a backend route.

use anyhow::{Result, bail};
use tokenclock_core::config::Config;
use tokenclock_core::names::{header, root_id};
use tokenclock_core::wire::Operation;

use super::node::Node;
use super::proxies::{Kind, Proxies, Proxy};
use crate::deploy::envoy::bootstrap::UNKNOWN;

pub const WASM: &str = ".filters.http.wasm.v3.Wasm";
/// Envoy's default for the buffer limits of listeners and clusters.
pub const DEFAULT_BUFFER: u64 = 1 << 20;
/// Envoy's default for an HTTP/2 stream's window.
pub const DEFAULT_WINDOW: u64 = 16 << 20;

/// One HTTP connection manager.
#[derive(Clone, Copy, Debug)]
pub struct Hop<'a> {
    pub proxy: &'a Proxy,
    pub listener: Node<'a>,
    pub manager: Node<'a>,
}

#[derive(Clone, Copy, Debug)]
pub struct Route<'a> {
    pub hop: Hop<'a>,
    pub host: Node<'a>,
    pub index: usize,
    pub node: Node<'a>,
}

/// The filter on one listener, with what leads to it and what follows.
#[derive(Debug)]
pub struct Site<'a> {
    pub hop: Hop<'a>,
    /// The filter's place in [`Hop::filters`].
    pub position: usize,
    pub plugin: Node<'a>,
    pub config: Config,
    /// The routes behind the filter that LLM calls can take.
    pub routes: Vec<Route<'a>>,
    /// The routes of other listeners that lead here.
    pub fronts: Vec<Route<'a>>,
    /// Whether a call passes a writer or a holder. The traps say whether they are set up right.
    pub has_relay: bool,
}

pub fn all(proxies: &Proxies) -> Vec<Hop<'_>> {
    let mut hops = Vec::new();
    for proxy in &proxies.0 {
        for listener in proxy.all(Kind::Listener) {
            let chains =
                listener.list("filter_chains").chain(listener.list("default_filter_chain"));
            let filters = chains.flat_map(|chain| chain.list("filters"));
            let managers = filters.filter_map(|filter| filter.extension(".HttpConnectionManager"));
            hops.extend(managers.map(|manager| Hop { proxy, listener, manager }));
        }
    }
    hops
}

/// The JSON that a wasm filter is configured with; `None` for any other filter.
pub fn plugin_configuration(filter: &serde_json::Value) -> Option<Result<String>> {
    let configuration = Node(filter).extension(WASM)?.at("config.configuration");
    let json = || {
        let (url, fields) = configuration.unpack();
        Ok(match url.rsplit('.').next() {
            _ if !configuration.exists() => String::new(),
            Some("StringValue") => fields.at("value").text().to_owned(),
            Some("Struct") => fields.at("value").0.to_string(),
            _ => bail!(
                "cannot read a `configuration` of type `{url}`; use a StringValue or a Struct"
            ),
        })
    };
    Some(json())
}

/// Whether a wasm plugin is the relay's writer or its holder, which run the filter's module too.
pub fn is_part_of_relay(plugin: Node) -> bool {
    [root_id::WRITER, root_id::HOLDER].contains(&plugin.at("root_id").text())
}

impl<'a> Hop<'a> {
    /// The HTTP filters. One that is discovered apart is replaced by what was discovered.
    pub fn filters(self) -> impl Iterator<Item = Node<'a>> {
        self.manager.list("http_filters").map(move |listed| {
            if !listed.at("config_discovery").exists() {
                return listed;
            }
            self.proxy.named(Kind::Filter, listed.at("name").text()).or(listed)
        })
    }

    /// The first wasm plugin with this `root_id`, and its place in [`Hop::filters`].
    pub fn plugin_with_root_id(self, root_id: &str) -> Option<(usize, Node<'a>)> {
        self.plugins().find(|(_, plugin)| plugin.at("root_id").text() == root_id)
    }

    fn plugins(self) -> impl Iterator<Item = (usize, Node<'a>)> {
        let filters = self.filters().enumerate();
        filters.filter_map(|(position, it)| Some((position, it.extension(WASM)?.at("config"))))
    }

    pub fn table(self) -> Node<'a> {
        let discovered = self.manager.at("rds.route_config_name").text();
        self.manager.at("route_config").or(match discovered {
            "" => Node::MISSING,
            name => self.proxy.named(Kind::Routes, name),
        })
    }

    pub fn routes(self) -> impl Iterator<Item = Route<'a>> {
        self.table().list("virtual_hosts").flat_map(move |host| {
            let routes = host.list("routes").enumerate();
            routes.map(move |(index, node)| Route { hop: self, host, index, node })
        })
    }

    pub fn is(self, other: Hop) -> bool {
        std::ptr::eq(self.manager.0, other.manager.0)
    }

    pub fn place(self) -> String {
        match (self.listener.at("name").text(), self.port()) {
            ("", port) => format!("listener on port {}", port.unwrap_or_default()),
            (name, _) => format!("listener {name}"),
        }
    }

    pub fn buffer_limit(self) -> u64 {
        self.listener.at("per_connection_buffer_limit_bytes").number().unwrap_or(DEFAULT_BUFFER)
    }

    /// Whether a client's header of this name is removed before routes are matched.
    pub fn strips(self, name: &str) -> bool {
        let extensions = self.manager.list("early_header_mutation_extensions");
        let mut mutations =
            extensions.flat_map(|it| it.at("typed_config").unpack().1.list("mutations"));
        mutations.any(|mutation| mutation.at("remove").is(name))
    }

    fn port(self) -> Option<u64> {
        self.listener.at("address.socket_address.port_value").number()
    }

    /// Whether a cluster of the same proxy connects to this listener.
    fn is_behind(self, cluster: Node) -> bool {
        let groups = cluster.list("load_assignment.endpoints");
        groups.flat_map(|group| group.list("lb_endpoints")).any(|endpoint| {
            let address = endpoint.at("endpoint.address");
            let internal = address.at("envoy_internal_address.server_listener_name");
            let socket = address.at("socket_address");
            let local = ["127.0.0.1", "::1", "localhost"].contains(&socket.at("address").text());
            (internal.exists() && internal.text() == self.listener.at("name").text())
                || (local && socket.at("port_value").number() == self.port())
        })
    }
}

impl<'a> Route<'a> {
    pub fn place(self) -> String {
        let name = match self.node.at("name").text() {
            "" => (self.index + 1).to_string(),
            name => name.to_owned(),
        };
        format!("route {name} of virtual host {}", self.host.at("name").text())
    }

    pub fn action(self) -> Node<'a> {
        self.node.at("route")
    }

    pub fn retry_policy(self) -> Node<'a> {
        self.action().at("retry_policy").or(self.host.at("retry_policy"))
    }

    /// The route, its virtual host and its table. Each can change headers and filters.
    pub fn levels(self) -> [Node<'a>; 3] {
        [self.node, self.host, self.hop.table()]
    }

    /// The items of a list, at every level.
    pub fn inherited(self, list: &'static str) -> impl Iterator<Item = Node<'a>> {
        self.levels().into_iter().flat_map(move |level| level.list(list))
    }

    pub fn removes(self, list: &'static str, header: &str) -> bool {
        self.inherited(list).any(|name| name.is(header))
    }

    pub fn adds(self, header: &str) -> Option<Node<'a>> {
        self.inherited("request_headers_to_add").find(|added| added.at("header.key").is(header))
    }

    pub fn cluster_names(self) -> impl Iterator<Item = &'a str> {
        let weighted = self.action().list("weighted_clusters.clusters").map(|it| it.at("name"));
        self.action().list("cluster").chain(weighted).map(Node::text)
    }

    pub fn clusters(self) -> impl Iterator<Item = Node<'a>> {
        let clusters =
            self.cluster_names().map(move |name| self.hop.proxy.named(Kind::Cluster, name));
        clusters.filter(|cluster| cluster.exists())
    }

    /// The route's condition on the backend header.
    pub fn backend_matcher(self) -> Option<Node<'a>> {
        self.node.list("match.headers").find(|matcher| matcher.at("name").is(header::BACKEND))
    }

    /// The route's condition on the header that the relay's writer sets.
    pub fn relay_matcher(self) -> Option<Node<'a>> {
        self.node.list("match.headers").find(|matcher| matcher.at("name").is(header::RELAY))
    }

    /// Whether it was written for another longest silence than the writer now names, so that no
    /// call takes it.
    fn is_for_another_silence(self, config: &Config) -> bool {
        let prefix = self.relay_matcher().map_or("", |it| it.at("string_match.prefix").text());
        let named = config.longest_silence().map(|seconds| format!("{seconds}s/"));
        prefix.ends_with("s/") && named.as_deref() != Some(prefix)
    }

    /// Whether the route takes its cluster's name from the backend header.
    pub fn cluster_is_backend(self) -> bool {
        self.action().at("cluster_header").is(header::BACKEND)
    }

    /// The path or prefix that the route matches; empty for a pattern.
    pub fn path(self) -> &'a str {
        let matcher = self.node.at("match");
        matcher.at("prefix").or(matcher.at("path_separated_prefix")).or(matcher.at("path")).text()
    }

    /// Whether a listed filter is on for the requests that first match this route.
    pub fn runs(self, listed: Node) -> bool {
        !self.override_of(listed).or(listed).at("disabled").is_true()
    }

    /// The settings that this route has for a listed filter.
    pub fn settings_for(self, listed: Node) -> Node<'a> {
        match self.override_of(listed).unpack() {
            (url, wrapper) if url.ends_with(".FilterConfig") => wrapper.at("config").unpack().1,
            (_, settings) => settings,
        }
    }

    fn override_of(self, listed: Node) -> Node<'a> {
        let name = listed.at("name").text();
        let mut overrides = self
            .levels()
            .into_iter()
            .filter_map(|level| level.at("typed_per_filter_config").0.get(name));
        overrides.next().map_or(Node::MISSING, Node)
    }

    fn names_a_backend(self, config: &Config) -> bool {
        let mut clusters = config.backends.iter().map(|it| it.cluster.as_ref().unwrap_or(&it.name));
        self.backend_matcher().is_some()
            || self.cluster_is_backend()
            || clusters.any(|cluster| self.cluster_names().any(|name| name == cluster))
    }

    /// LLM paths match under any prefix, so only an exact path can rule a route out.
    fn may_carry_calls(self, config: &Config) -> bool {
        let exact = self.node.at("match.path").text();
        match config.mapped_paths.iter().find(|(path, _)| path.matches(exact.as_bytes())) {
            _ if exact.is_empty() => true,
            Some((_, dialect)) => dialect.is_some(),
            None => Operation::recognise("POST", exact).is_some(),
        }
    }
}

impl<'a> Site<'a> {
    pub fn new(
        hop: Hop<'a>,
        position: usize,
        plugin: Node<'a>,
        config: Config,
        hops: &[Hop<'a>],
    ) -> Self {
        let mut site = Self {
            hop,
            position,
            plugin,
            config,
            routes: Vec::new(),
            fronts: Vec::new(),
            has_relay: false,
        };
        site.routes = site.routes_of_calls();
        let others = hops.iter().filter(|other| !other.is(hop));
        let routes = others.flat_map(|other| other.routes());
        let taken = routes.filter(|route| !route.is_for_another_silence(&site.config));
        site.fronts = taken.filter(|route| site.is_front(*route)).collect();
        let mut passed = site.fronts.iter().map(|front| front.hop).chain([hop]);
        site.has_relay = passed.any(|hop| hop.plugins().any(|(_, it)| is_part_of_relay(it)));
        site
    }

    /// The filter's entry in the list, before discovery.
    pub fn listed(&self) -> Node<'a> {
        self.hop.manager.list("http_filters").nth(self.position).unwrap_or(Node::MISSING)
    }

    pub fn holds_headers(&self) -> bool {
        self.plugin.at("allow_on_headers_stop_iteration").is_true()
    }

    /// On a shared gateway most routes are other people's. Where some name a backend, those are
    /// taken, with the routes for the same paths that serve whatever the filter does not route.
    fn routes_of_calls(&self) -> Vec<Route<'a>> {
        let forwards = |route: &Route| {
            route.action().exists()
                && route.may_carry_calls(&self.config)
                && !route.action().at("cluster").is(UNKNOWN)
        };
        let mut forwarding: Vec<_> = self.hop.routes().filter(forwards).collect();
        // A call first matches a route that does not ask for the backend header. Where the filter
        // is on for only some of those, the rest are not its business.
        let is_entry =
            |route: &Route| route.backend_matcher().is_none() && !route.cluster_is_backend();
        if forwarding.iter().any(|route| is_entry(route) && route.runs(self.listed())) {
            forwarding.retain(|route| !is_entry(route) || route.runs(self.listed()));
        }
        let named: Vec<_> =
            forwarding.iter().filter(|it| it.names_a_backend(&self.config)).collect();
        let of_calls = |route: &&Route| match named.is_empty() {
            true => route.runs(self.listed()),
            false => named
                .iter()
                .any(|it| std::ptr::eq(it.host.0, route.host.0) && it.path() == route.path()),
        };
        forwarding.iter().filter(of_calls).copied().collect()
    }

    /// Another proxy's clusters do not say where they lead, so its routes are known by their use
    /// of our headers or of the mark.
    fn is_front(&self, route: Route) -> bool {
        let mut statuses = route.retry_policy().list("retriable_status_codes");
        let mark = self.config.mark_status.map(u64::from);
        let same_proxy = std::ptr::eq(route.hop.proxy, self.hop.proxy);
        match same_proxy {
            true => route.clusters().any(|cluster| self.hop.is_behind(cluster)),
            false => {
                route.adds(header::CALL).is_some()
                    || route.retry_policy().mentions(header::RETRY)
                    || statuses.any(|status| mark.is_some() && status.number() == mark)
            }
        }
    }
}
