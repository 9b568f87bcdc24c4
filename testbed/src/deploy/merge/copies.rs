//! The routes that go before a guarded route: copies of it that lead to, or through, the filter.
//!
//! The user's route stays behind them, where no call reaches it. It is what the next run copies.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::backend_routes::{ADDED, CLUSTER_KEYS, is_credential};
use super::notes::Notes;
use super::survey::Route;
use super::{Plan, marks, tree};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::envoy::document::{extend, without_comments};

/// The keys of an action that would cut a call before the filter's deadlines do.
const CLOCKS: [&str; 5] =
    ["timeout", "idle_timeout", "max_stream_duration", "max_grpc_timeout", "hedge_policy"];
/// The ways to rewrite a path other than by its prefix.
const PATTERNS: [&str; 3] = ["regex_rewrite", "path_rewrite_policy", "path_rewrite"];
const PATHS: [&str; 6] = [
    "prefix",
    "path",
    "safe_regex",
    "path_separated_prefix",
    "path_match_policy",
    "connect_matcher",
];

/// `ours` are routes for every path, as in a new Envoy. `filters` run on the copies and nowhere else.
pub fn of(
    plan: &Plan,
    theirs: &Route,
    ours: &[Value],
    filters: &[String],
    notes: &mut Notes,
) -> Result<Vec<Value>> {
    let copy = |ours| copy(plan, theirs, without_comments(ours), filters);
    let mut copies: Vec<_> =
        ours.iter().map(copy).collect::<Result<_>>().with_context(|| theirs.place.clone())?;
    let comment = "tokenclock's copies of the next route that is not marked `tokenclock`. They take \
                   all its calls. Change that one, and generate again.";
    let mut first = json!({ "#": comment });
    extend(&mut first, copies[0].take());
    copies[0] = first;

    let lead = if plan.proxy.setup.has_two_hops() { "to the inner listener" } else { "by backend" };
    notes.change(&theirs.place, format!("guarded: copies before it take its calls {lead}"));
    let clocks =
        CLOCKS.into_iter().filter(|it| *it == "timeout" || theirs.action().at(it).exists());
    clocks.for_each(|key| {
        notes.change(&theirs.place, format!("no `{key}`: the filter has the deadlines"))
    });
    let limit = &copies[copies.len() - 1]["request_body_buffer_limit"];
    if limit != theirs.node.at("request_body_buffer_limit").0 {
        notes
            .change(&theirs.place, format!("a request's body may be buffered up to {limit} bytes"));
    }
    Ok(copies)
}

/// A route on which the filter answers `path`, for the clients that may use the `general` copy.
pub fn for_status(general: &Value, path: &str) -> Value {
    let mut route = json!({ "#": "The filter's `status_path`." });
    extend(&mut route, without_comments(general));
    PATHS.iter().for_each(|key| _ = tree::take(&mut route["match"], key));
    route["match"]["path"] = json!(path);
    for key in PATTERNS.iter().chain(&["prefix_rewrite", "request_mirror_policies"]) {
        tree::take(&mut route["route"], key);
    }
    route
}

fn copy(plan: &Plan, theirs: &Route, mut ours: Value, filters: &[String]) -> Result<Value> {
    let mut copy = tree::respelled(theirs.node);
    ensure!(copy["match"].is_object(), "it needs a `match`");
    let (matcher, action) = (tree::take(&mut ours, "match"), tree::take(&mut ours, "route"));
    for condition in Node(&matcher.unwrap_or_default()).list("headers") {
        tree::list(&mut copy, "match.headers")?.push(condition.0.clone());
    }
    copy["route"] = self::action(plan, theirs, action.unwrap_or_default())?;
    tree::remove_items(&mut copy, ADDED, is_credential);
    if !ours["request_body_buffer_limit"].is_null() {
        // Envoy refuses the older key beside the newer.
        tree::take(&mut copy, "per_request_buffer_limit_bytes");
    }
    for (key, value) in ours.as_object().into_iter().flatten() {
        match value {
            Value::Array(items) => tree::list(&mut copy, key)?.extend(items.iter().cloned()),
            value => copy[key] = value.clone(),
        }
    }
    // An empty `config` turns on a filter that is listed as `disabled`.
    let enabled =
        json!({ "@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "config": {} });
    for name in filters {
        *tree::entry(&mut copy, &format!("typed_per_filter_config.{name}"))? = enabled.clone();
    }
    marks::set_added(&mut copy)?;
    Ok(copy)
}

fn action(plan: &Plan, theirs: &Route, mut ours: Value) -> Result<Value> {
    let mut action = tree::respelled(theirs.action());
    let retries = ["retry_policy", "retry_policy_typed_config"];
    for key in CLUSTER_KEYS.iter().chain(&CLOCKS).chain(&retries) {
        tree::take(&mut action, key);
    }
    if let Some(start) = tree::take(&mut ours, "prefix_rewrite") {
        put_before_path(&mut action, Node(&start).text())?;
    }
    // Set here, these leave the listener's own limits in force on its other routes.
    action["idle_timeout"] = json!(plan.idle_timeout);
    if theirs.in_manager.at("common_http_protocol_options.max_stream_duration").exists() {
        action["max_stream_duration"] = json!({ "max_stream_duration": "0s" });
    }
    extend(&mut action, ours);
    Ok(action)
}

/// Puts the path of a backend's URL, which ends in a slash, before the path that `action` sends.
fn put_before_path(action: &mut Value, start: &str) -> Result<()> {
    if let Some(key) = PATTERNS.iter().find(|key| !action[key].is_null()) {
        bail!(
            "its `{key}` cannot be combined with the path {start} of a backend's `url`. Use \
             `prefix_rewrite`, or --setup two-hops"
        );
    }
    match action["prefix_rewrite"].as_str().filter(|prefix| !prefix.is_empty()) {
        Some(prefix) => {
            action["prefix_rewrite"] = json!(format!("{}{prefix}", start.trim_end_matches('/')))
        }
        None => {
            action["regex_rewrite"] = json!({ "pattern": { "regex": "^/" }, "substitution": start })
        }
    }
    Ok(())
}
