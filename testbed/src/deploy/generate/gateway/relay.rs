//! The relay. Envoy Gateway's listener is the front hop, so its policies see each call once.
//!
//! An extension policy gives each filter a VM of its own, so the module comes as a mounted file and
//! patches list it. Envoy Gateway's routes are changed and never replaced: a SecurityPolicy works
//! through their settings.

use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::patch::{
    CLUSTER_TYPE, LISTENER_TYPE, Patches, VIRTUAL_HOST, before_router, patch, route_named, set_keys,
};
use super::routes::{chosen, cluster_name, envoy_route, http_route, matching};
use super::{PORT, backends, own};
use crate::deploy::envoy::bootstrap::{UNKNOWN, extension};
use crate::deploy::envoy::document::extend;
use crate::deploy::envoy::{clusters, relay, removal, routes};
use crate::deploy::generate::mesh::{Mesh, Plain, Upstream};

pub fn routes(mesh: &Mesh) -> Vec<Value> {
    let name = &mesh.settings.name;
    let placeholder = format!("{name}.inner");
    let for_cluster = |it: &Upstream| json!({ "matches": [chosen(it)], "backendRefs": [backends::reference(it)] });
    let mut rules: Vec<_> = mesh.upstreams.iter().map(for_cluster).collect();
    rules.push(json!({
        "matches": front_routes(mesh).iter().map(as_match).collect::<Value>(),
        "backendRefs": [backends::backend_ref(&placeholder)],
    }));
    let comment = "Calls take the last rule, which a patch leads to the inner listener. The others only \
                   make Envoy Gateway give the proxy a cluster for each backend.";
    let why = "A rule needs a backend before a patch can lead it elsewhere. This one does not exist. \
               It needs extensionApis.enableBackend in Envoy Gateway's own configuration.";
    let nowhere = json!({ "endpoints": [{ "fqdn": { "hostname": "inner.tokenclock.invalid", "port": PORT } }] });
    vec![
        http_route(mesh, name, comment, rules),
        mesh.resource(&own("Backend"), &placeholder, why, nowhere),
    ]
}

fn front_routes(mesh: &Mesh) -> Vec<Value> {
    routes::to_inner(&mesh.proxy)["routes"].as_array().cloned().unwrap_or_default()
}

/// A front route matches every call, or those whose relay header has a prefix.
fn as_match(route: &Value) -> Value {
    let prefix = route["match"]["headers"][0]["string_match"]["prefix"].as_str();
    matching(prefix.map_or(Value::Null, |prefix| {
        json!({ "type": "RegularExpression", "name": header::RELAY, "value": format!("{prefix}.*") })
    }))
}

pub fn patches(mesh: &Mesh, plain: &Plain) -> Patches {
    let mut patches = Patches::new(mesh, plain);
    patches.listener.push(before_router(relay::writer(&mesh.proxy)));
    patches.routes = set_keys(VIRTUAL_HOST, &json!({ "include_request_attempt_count": true }));
    for (index, mut route) in front_routes(mesh).into_iter().enumerate() {
        extend(&mut route, json!({ "match": null }));
        route["route"]["upgrade_configs"] = json!([{ "upgrade_type": "websocket" }]);
        let name = envoy_route(mesh, &mesh.settings.name, mesh.upstreams.len(), index);
        patches.routes.extend(set_keys(&route_named(&name), &route));
    }

    let inner = plain.inner_listener(mesh, |upstream, route| in_mesh(mesh, upstream, route));
    patches.add_resource(LISTENER_TYPE, inner);
    patches.others.extend(mesh.upstreams.iter().filter_map(|it| removed_headers(mesh, it)));
    patches
}

/// Envoy Gateway drops the cluster of a Service with no ready pod, and the filter blames no backend
/// for a missing cluster. It does for one with no hosts.
fn in_mesh(mesh: &Mesh, upstream: &Upstream, mut route: Value) -> Vec<Value> {
    let cluster = cluster_name(mesh, upstream);
    if backends::plain_service(upstream).is_none() {
        route["route"]["cluster"] = json!(cluster);
        return vec![route];
    }
    let script = format!(
        "function envoy_on_route(handle)\n  local name = \"{cluster}\"\n  \
         return handle:getCluster(name) and name or \"{UNKNOWN}\"\nend\n"
    );
    let chooser = extension(
        "envoy.router.cluster_specifier_plugin.lua",
        "router.cluster_specifiers.lua.v3.LuaConfig",
        json!({ "source_code": { "inline_string": script }, "default_cluster": UNKNOWN }),
    );
    let while_it_exists = json!({
        "cluster": null,
        "# pods": "A Service with no ready pod has no cluster. Its calls must then fail as the backend's.",
        "inline_cluster_specifier_plugin": { "extension": chooser },
    });
    extend(&mut route["route"], while_it_exists);
    if !upstream.is_default {
        return vec![route];
    }
    // `check --envoy` can tell whose route this is only by a header, since it names no cluster.
    let mut named = route.clone();
    extend(&mut named, json!({ "#": null }));
    named["match"]["headers"] =
        json!([{ "name": header::BACKEND, "string_match": { "exact": upstream.backend.name } }]);
    vec![named, route]
}

/// The two hops add headers of their own, which only the backend's cluster can remove.
fn removed_headers(mesh: &Mesh, upstream: &Upstream) -> Option<Value> {
    const KEY: &str = "typed_extension_protocol_options";
    removal::on_cluster(&mesh.proxy, &upstream.backend)?;
    let keys = clusters::connection(&mesh.proxy, &upstream.backend, &upstream.address);
    let operation = json!({ "op": "add", "path": format!("/{KEY}"), "value": keys[KEY] });
    Some(patch(CLUSTER_TYPE, &cluster_name(mesh, upstream), operation))
}
