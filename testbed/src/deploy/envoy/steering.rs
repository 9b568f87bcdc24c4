//! Steering: the filter names a replica in a request header, and Envoy's session filter obeys.
//!
//! That header holds an address, so no client may set it or see it. Envoy itself sees to both, so
//! that they also hold while the filter is down.

use serde_json::{Value, json};
use tokenclock_core::config::{Affinity, Config};
use tokenclock_core::names::header;

use super::bootstrap::extension;
use super::document::extend;

/// The names of the HTTP filters that stand before and after ours.
pub const HIDING_FILTER: &str = "envoy.filters.http.header_mutation";
pub const SESSION_FILTER: &str = "envoy.filters.http.stateful_session";

/// Turns `routing.steer_replicas` on, unless the configuration has that key.
pub fn declare(config: &mut Value) {
    let can_take_keys = |value: &Value| value.is_null() || value.is_object();
    if can_take_keys(config)
        && can_take_keys(&config["routing"])
        && config["routing"]["steer_replicas"].is_null()
    {
        config["routing"]["steer_replicas"] = json!(true);
    }
}

/// What steered rules go without in the drop-in set-up, where a request leaves before its body is read.
pub fn lost_without_the_body(config: &Config) -> Option<String> {
    let steered = || config.rules.iter().map(|rule| &rule.routing).filter(|it| it.steer_replicas);
    let mut lost = Vec::new();
    if steered().any(|routing| routing.affinity == Affinity::Prefix) {
        lost.push("affinity goes by routing.affinity_header alone");
    }
    if steered().any(|routing| !routing.shared_state) {
        lost.push("a call with previous_response_id may miss the replica that made it");
    }
    (!lost.is_empty())
        .then(|| format!("a replica is chosen before the body is read, so {}", lost.join(", and ")))
}

/// Our filters, between the two that steering needs.
pub fn around(ours: Vec<Value>) -> Vec<Value> {
    let mut hiding = json!({
        "#": "The session filter writes the replica's address into responses, after a route's \
              `response_headers_to_remove` has run. This takes it out again.",
    });
    let removal = json!({ "mutations": { "response_mutations": [{ "remove": header::REPLICA }] } });
    let message = "filters.http.header_mutation.v3.HeaderMutation";
    extend(&mut hiding, extension(HIDING_FILTER, message, removal));

    let mut session = json!({
        "#": "Sends a request to the replica that the filter names, so it must come after the filter. \
              If that replica is gone or unhealthy, the load balancer picks another.",
    });
    let state = extension(
        "envoy.http.stateful_session.header",
        "http.stateful_session.header.v3.HeaderBasedSessionState",
        json!({ "name": header::REPLICA }),
    );
    let message = "filters.http.stateful_session.v3.StatefulSession";
    extend(&mut session, extension(SESSION_FILTER, message, json!({ "session_state": state })));
    [hiding].into_iter().chain(ours).chain([session]).collect()
}

/// Keys for the virtual host behind the filter.
pub fn hide_from_backends() -> Value {
    json!({
        "# replica": "Only Envoy needs this header.",
        "request_headers_to_remove": [header::REPLICA],
    })
}

/// A mapper for Envoy's local replies.
pub fn hide_in_connect_errors() -> Value {
    json!({
        "#": "Envoy's own words for a failed connection can hold the replica's address.",
        "filter": { "response_flag_filter": { "flags": ["UF"] } },
        "body": { "inline_string": "upstream connect error" },
    })
}
