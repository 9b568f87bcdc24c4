//! Our access logs and local replies, kept away from the requests of the user's other routes.

use serde_json::{Value, json};

use super::marks;
use crate::deploy::check::envoy::node::Node;
use crate::deploy::envoy::bootstrap::{FILTER, typed};
use crate::deploy::envoy::document::{extend, without_comments};

/// Where the filter leaves a timeline.
const TIMELINE: &str = "wasm.tokenclock";

/// The logs of a generated manager. An empty line could break whatever reads the user's own log on
/// standard output, so a request without a timeline leaves none.
pub fn access_logs(generated: &Value) -> Vec<Value> {
    let adapt = |log: Node| {
        if !writes_timelines(log) {
            return marks::named("failures", log.0.clone());
        }
        let mut timelines = json!({
            "#": "One line of JSON for each attempt, on standard output; `tokenclock report` reads them.",
            "filter": condition("has_timeline", &format!("'{TIMELINE}' in filter_state")),
        });
        extend(&mut timelines, marks::named("timelines", without_comments(log.0)));
        timelines
    };
    Node(generated).list("access_log").map(adapt).collect()
}

pub fn writes_timelines(log: Node) -> bool {
    log.mentions(TIMELINE)
}

/// Narrows the `filter` of an access log, or of a mapper of local replies.
pub fn only_on_our_routes(mut entry: Value) -> Value {
    let is_ours = format!("'{FILTER}' in xds.route_metadata.filter_metadata");
    let conditions = [entry["filter"].take(), condition("guarded_route", &is_ours)];
    entry["filter"] = json!({ "and_filter": { "filters": conditions } });
    entry
}

fn condition(role: &str, cel: &str) -> Value {
    let settings =
        typed("access_loggers.filters.cel.v3.ExpressionFilter", json!({ "expression": cel }));
    json!({ "extension_filter": marks::named(role, json!({ "name": "", "typed_config": settings })) })
}
