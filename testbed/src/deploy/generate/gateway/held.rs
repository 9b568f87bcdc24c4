//! The held set-up: what the extension policy and the routes cannot say.

use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::patch::{
    MANAGER, Patches, VIRTUAL_HOST, before_router, operation, route_named, set_keys,
};
use super::routes;
use crate::deploy::envoy::bootstrap::FILTER;
use crate::deploy::envoy::{held_resets, steering};
use crate::deploy::generate::mesh::{Mesh, Plain};

pub fn patches(mesh: &Mesh, plain: &Plain) -> Patches {
    let plugin = format!(
        "{MANAGER}.http_filters[?(@.typed_config.config.name == '{FILTER}')].typed_config.config"
    );
    let mut patches = Patches::new(mesh, plain);
    patches.listener.extend(set_keys(&plugin, &json!({ "allow_on_headers_stop_iteration": true })));
    patches
        .listener
        .extend(set_keys(MANAGER, &json!({ "local_reply_config": local_replies(mesh) })));
    for filter in plain.guarded_filters() {
        if filter["name"] == steering::HIDING_FILTER {
            patches.listener.push(operation(
                "add",
                MANAGER,
                Some("http_filters/0"),
                filter.clone(),
            ));
        } else if filter["name"] == steering::SESSION_FILTER {
            patches.listener.push(before_router(filter.clone()));
        }
    }
    patches.routes = set_keys(VIRTUAL_HOST, &plain.route_defaults());
    patches.routes.extend(unreachable_backends(mesh, plain));
    patches
}

fn local_replies(mesh: &Mesh) -> Value {
    let mut config = held_resets::local_reply_config(&mesh.proxy, held_resets::Headers::InRequest);
    if let Some(mappers) = config["mappers"].as_array_mut() {
        mappers.extend(mesh.proxy.has_pool().then(steering::hide_in_connect_errors));
    }
    config
}

/// Envoy Gateway makes a fixed 503 of the route to a Service with no ready pod, and the filter blames
/// no backend for that. So such a route is turned off, and its calls come to the route for unknown
/// backends, whose cluster has no hosts.
///
/// A JSONPath that finds nothing is an error. This one always finds that last route, which is a fixed
/// 503 too until it is replaced. The fixed 500 that stands for a broken SecurityPolicy is left alone.
fn unreachable_backends(mesh: &Mesh, plain: &Plain) -> Vec<Value> {
    let fixed = format!(
        "{VIRTUAL_HOST}.routes[?(@.direct_response.status == 503 && @.match.headers[0].name == '{}')]",
        header::BACKEND
    );
    let never = json!({
        "#": "Skip the route of a Service with no ready pod, so that its calls fail as the backend's.",
        "match/runtime_fraction": { "default_value": { "numerator": 0 } },
    });
    let mut unknown = plain.unknown_route();
    unknown["match"]["headers"] = json!([{ "name": header::BACKEND, "present_match": true }]);
    let placeholder = route_named(&routes::envoy_route(mesh, &routes::unknown_name(mesh), 0, 0));
    let mut operations = set_keys(&fixed, &never);
    operations.push(operation("replace", &placeholder, None, unknown));
    operations
}
