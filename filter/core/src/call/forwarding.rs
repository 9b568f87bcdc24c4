//! What an enforced call changes in the request that its backend gets.

use core::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::SMALL_BODY;
use super::gate::Gate;
use crate::client::Change;
use crate::config::{self, Affinity, Rule};
use crate::fleet::{Backend, Fleet};
use crate::names::{Task, header};
use crate::request::Request;
use crate::store::keys::ReplicaKey;
use crate::time::to_ms;

/// Whether some rule that may yet match goes by what the body says, or would change it.
pub fn needs_body(request: &Request, fleet: &Fleet) -> bool {
    request.possible_rules().any(|rule| {
        rule.matches.model.is_some()
            || rule.max_output_tokens.is_some()
            || backends(request, rule, fleet).any(|backend| backend.model.is_some())
            || goes_by_conversation(request, rule)
    })
}

/// Whether a call that may only be observed still needs its body read, to reach its model.
pub fn routes_by_body(request: &Request, gate: Gate, fleet: &Fleet) -> bool {
    let renames = |rule| backends(request, rule, fleet).any(|backend| backend.model.is_some());
    request.possible_rules().any(|rule| {
        let needs = rule.matches.model.is_some() || renames(rule) || request.leaves_state();
        needs && gate.under(rule).routes(rule)
    })
}

fn goes_by_conversation(request: &Request, rule: &Rule) -> bool {
    let routing = &rule.routing;
    let has_equals = routing.steer_replicas || routing.prefer.len() > 1;
    let needs_key = routing.affinity == Affinity::Prefix && request.conversation_name().is_none();
    let has_state = request.head().endpoint.dialect.keeps_state() && !routing.shared_state;
    (has_equals && needs_key) || (has_state && (has_equals || !routing.fallback.is_empty()))
}

/// The header by which Envoy's session filter sends a request to this replica.
pub fn steer(backend: &Backend, replica: Option<ReplicaKey>) -> Option<Change> {
    let address = backend.pool().replica(replica?)?.address();
    Some(Change::Set(header::REPLICA, BASE64_STANDARD.encode(address)))
}

/// Whether it is better to wait for the body, and safe. An upload should not take up one of a limited
/// number of slots, and what only looks like an LLM call should not be routed like one.
pub fn gains_by_body(request: &Request, fleet: &Fleet, buffer_limit: usize) -> bool {
    let has_slots = |rule: &Rule| {
        rule.admission.max_per_tenant.is_some()
            || backends(request, rule, fleet).any(|backend| {
                backend.max_concurrent.or(backend.max_concurrent_per_replica).is_some()
            })
    };
    let routes = |rule: &Rule| !rule.routing.prefer.is_empty();
    let may_be_misrouted = request.is_llm_call().is_none() && request.possible_rules().any(routes);
    match request.head().length {
        Some(length) if length > buffer_limit as u64 / 2 => false,
        Some(_) => may_be_misrouted || request.possible_rules().any(has_slots),
        None => may_be_misrouted,
    }
}

fn backends<'a>(
    request: &Request,
    rule: &'a Rule,
    fleet: &'a Fleet,
) -> impl Iterator<Item = &'a config::Backend> {
    let ids = rule.routing.backends().chain(request.route());
    ids.filter_map(|id| Some(fleet.backend(id)?.settings()))
}

/// Whether the configuration may ask for a change to the body that this backend gets.
pub fn wants_edits(request: &Request, gate: Gate, backend: Option<&config::Backend>) -> bool {
    let makes_text = request.head().endpoint.task == Task::Generation;
    let caps =
        |rule: &Rule| makes_text && rule.max_output_tokens.is_some() && gate.under(rule).is_open();
    (gate.routes(request.rule()) && backend.is_some_and(|it| it.model.is_some()))
        || request.possible_rules().any(caps)
}

/// The request's path with the backend's model in it, where the path names the model.
pub fn path(request: &Request, backend: &config::Backend) -> Option<String> {
    let head = request.head();
    if head.is_signed {
        return None;
    }
    head.endpoint.path_with_model(head.path.as_ref()?, backend.model.as_deref()?)
}

/// The changes that take a request to its backend, with `path` if that names the backend's model.
pub fn route_changes(
    request: &Request,
    backend: &config::Backend,
    path: Option<String>,
) -> Vec<Change> {
    let named = request
        .destinations()
        .are_routed()
        .then(|| Change::Set(header::BACKEND, backend.name.clone()));
    named.into_iter().chain(path.map(|path| Change::Set(":path", path))).collect()
}

/// `time_left` is what remains of the call's `total`. `is_usual` says that a call which refers to an
/// unknown id would go to the same place.
pub fn other_changes(request: &Request, time_left: Duration, is_usual: bool) -> Vec<Change> {
    let mut changes = Vec::new();
    if request.head().is_signed {
        return changes;
    }
    if request.head().budget.is_some() {
        let left = to_ms(time_left).floor().max(1.0);
        changes.push(Change::Set(header::BUDGET, format!("{left}ms")));
    }
    // A compressed stream could only be timed by its bytes, and a compressed answer hides its id.
    let needs_id = request.leaves_state() && !is_usual;
    if request.head().accepts_compression && (expects_stream(request) || needs_id) {
        changes.push(Change::Set("accept-encoding", "identity".into()));
    }
    changes
}

fn expects_stream(request: &Request) -> bool {
    let head = request.head();
    if !request.is_uploading() {
        return request.streams();
    }
    if request.is_llm_call() != Some(true) {
        return false;
    }
    // A small body is unseen by now only in the drop-in set-up, which would otherwise never ask.
    // Its answer loses little by going uncompressed, unless the client has said that it wants JSON.
    let may_as_well = head.length.is_some_and(|length| length <= SMALL_BODY) && !head.accepts_json;
    head.endpoint.streams.unwrap_or(head.accepts_stream || may_as_well)
}
