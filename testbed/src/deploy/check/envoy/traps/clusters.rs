//! Reading a cluster.

use crate::deploy::check::envoy::node::Node;

/// The cluster's HTTP options, in their present place and then in their old one.
pub fn http_options(cluster: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    let typed = cluster.at("typed_extension_protocol_options").0.as_object().into_iter().flatten();
    typed.map(|(_, options)| Node(options).unpack().1).chain([cluster])
}

/// The cluster's HTTP/2 options, if it may speak HTTP/2.
pub fn http2(cluster: Node<'_>) -> Option<Node<'_>> {
    let modes = ["explicit_http_config", "auto_config", "use_downstream_protocol_config"];
    let choices = http_options(cluster).flat_map(|options| modes.map(|mode| options.at(mode)));
    choices.chain([cluster]).map(|it| it.at("http2_protocol_options")).find(|it| it.exists())
}

/// Whether it lists several hosts, or gets them from a control plane.
pub fn is_pool(cluster: Node) -> bool {
    let groups = cluster.list("load_assignment.endpoints");
    cluster.at("type").is("EDS") || groups.flat_map(|group| group.list("lb_endpoints")).count() > 1
}

pub fn place(cluster: Node) -> String {
    format!("cluster {}", cluster.at("name").text())
}
