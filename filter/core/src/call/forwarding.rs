//! What an enforced call changes in the request that its backend gets.

use core::time::Duration;

use crate::client::Change;
use crate::config::{self, Rule};
use crate::fleet::Fleet;
use crate::names::header;
use crate::request::Request;
use crate::time::to_ms;

/// Whether some rule that may yet match goes by the model, or would change the body.
pub fn needs_body(request: &Request, fleet: &Fleet) -> bool {
    let replaces_model = |id| fleet.backend(id).is_some_and(|it| it.settings().model.is_some());
    request.possible_rules().any(|rule: &Rule| {
        rule.matches.model.is_some()
            || rule.max_output_tokens.is_some()
            || rule.routing.backends().chain(request.route()).any(replaces_model)
    })
}

/// The request's path with the backend's model in it, where the path names the model.
pub fn path(request: &Request, backend: &config::Backend) -> Option<String> {
    let head = request.head();
    head.endpoint.path_with_model(head.path.as_ref()?, backend.model.as_deref()?)
}

/// `time_left` is what remains of the call's `total`.
pub fn header_changes(
    request: &Request,
    backend: &config::Backend,
    path: Option<String>,
    time_left: Duration,
) -> Vec<Change> {
    let mut changes = Vec::new();
    if request.destinations().are_routed() {
        changes.push(Change::Set(header::BACKEND, backend.name.clone()));
    }
    changes.extend(path.map(|path| Change::Set(":path", path)));
    if request.head().budget.is_some() {
        let left = to_ms(time_left).floor().max(1.0);
        changes.push(Change::Set(header::BUDGET, format!("{left}ms")));
    }
    // A compressed stream could only be timed by its bytes.
    if request.head().accepts_compression && (request.streams() || request.is_uploading()) {
        changes.push(Change::Set("accept-encoding", "identity".into()));
    }
    changes
}
