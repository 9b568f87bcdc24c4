//! Sends what refers to a response, a conversation or encrypted reasoning to the target that made it.

use super::forwarding;
use crate::client::Change;
use crate::guard::Guard;
use crate::headers::Headers;
use crate::names::{Mode, header};
use crate::request::Request;
use crate::store::makers;
use crate::time::Instant;
use crate::wire::StateId;

/// Ties a call to its maker, if it refers to anything.
pub fn pin(guard: &Guard, request: &mut Request) {
    if request.rule().routing.shared_state || request.refers_to().next().is_none() {
        return;
    }
    let maker = request.refers_to().find_map(|id| makers::find(guard.namespace(), id));
    request.pin(&guard.config, maker);
}

/// The changes for a request that is no LLM call, such as the GET of a stored response. One whose
/// path has no known id is left to Envoy's route.
pub fn route_by_state(guard: &mut Guard, now: Instant, headers: &Headers) -> Vec<Change> {
    let maker = StateId::in_path(headers.path()).and_then(|id| makers::find(guard.namespace(), id));
    let found = maker.and_then(|it| Some((guard.fleet().backend_with_key(it.backend.into())?, it)));
    let Some((id, maker)) = found else { return Vec::new() };
    guard.fleet_mut().refresh(now);
    let Some(backend) = guard.fleet().backend(id) else { return Vec::new() };
    let enforced = guard.config.rules.iter().filter(|rule| rule.mode == Mode::Enforce);
    let mut routings = enforced.map(|rule| &rule.routing);
    let mut changes = Vec::new();
    if routings.clone().any(|routing| routing.backends().any(|own| own == id)) {
        changes.push(Change::Set(header::BACKEND, backend.settings().name.clone()));
    }
    if routings.any(|routing| routing.steer_replicas) {
        changes.extend(forwarding::steer(backend, maker.replica));
    }
    changes
}
