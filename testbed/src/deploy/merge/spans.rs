//! The tags of an attempt's span, on the user's own tracer or else on that of `proxy.tracing`.
//!
//! Envoy 1.36 refuses these tags, so they are added only when the file of backends asks for spans.

use anyhow::Result;
use serde_json::Value;

use super::marks::Replaced;
use super::notes::Notes;
use super::survey::Manager;
use super::{Plan, tree};
use crate::deploy::envoy::tracing;

const TRACING: &str = "tracing";
const TAGS: &str = "custom_tags";

pub fn is_traced(manager: &Manager) -> bool {
    manager.part.node.at(TRACING).exists()
}

/// `settings` are those of the user's manager, `theirs`, and `generated` those of a new Envoy's front.
pub fn on_front(
    plan: &Plan,
    (theirs, generated): (&Manager, &Value),
    (settings, replaced): (&mut Value, &mut Replaced),
    notes: &mut Notes,
) -> Result<()> {
    let place = &theirs.place;
    match (plan.config.log_spans, is_traced(theirs)) {
        (false, false) => {}
        (false, true) => notes.change(
            place,
            "left its tracer alone. With `log.spans: true`, each attempt's figures go on a span",
        ),
        (true, true) if plan.proxy.setup.has_two_hops() => {}
        (true, true) => {
            replaced.set(settings, TRACING, with_tags(theirs.part.node.at(TRACING).0.clone())?);
            notes.change(place, "added tags to its spans, which are empty on other routes");
        }
        (true, false) if plan.proxy.tracing.is_some() => {
            replaced.set(settings, TRACING, generated[TRACING].clone());
            notes.change(place, "added the tracer of proxy.tracing, for all routes");
        }
        (true, false) => notes.warn(format!(
            "{place}: log.spans is on, but it has no `{TRACING}`. Add one, or write proxy.tracing"
        )),
    }
    Ok(())
}

/// Gives the inner listener the tracer of the first of the `fronts` that has one.
pub fn on_inner(plan: &Plan, fronts: &[&Manager], manager: &mut Value) -> Result<()> {
    if let Some(front) = fronts.iter().find(|it| plan.config.log_spans && is_traced(it)) {
        let mut tracer = front.part.node.at(TRACING).0.clone();
        // Theirs are about the client's request, and stay on its span.
        tree::take(&mut tracer, TAGS);
        manager[TRACING] = with_tags(tracer)?;
    }
    Ok(())
}

/// A tag that the user has under one of our names stays theirs.
fn with_tags(mut tracer: Value) -> Result<Value> {
    let tags = tree::list(&mut tracer, TAGS)?;
    for ours in tracing::custom_tags().as_array().into_iter().flatten() {
        if tags.iter().all(|tag| tag["tag"] != ours["tag"]) {
            tags.push(ours.clone());
        }
    }
    Ok(tracer)
}
