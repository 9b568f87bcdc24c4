//! What is added to a connection manager of the user's that has guarded routes.
//!
//! Our filters come last before the router, so the user's run first and once for a call. Ours are
//! listed as disabled, and only the copies of the guarded routes turn them on.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::marks::{self, Replaced};
use super::notes::Notes;
use super::survey::Manager;
use super::{Plan, logs, spans, tree};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::check::envoy::{DEFAULT_BUFFER, DEFAULT_WINDOW};
use crate::deploy::envoy::bootstrap::FILTER;
use crate::deploy::envoy::{Setup, listeners, steering};

const LIMIT: &str = "per_connection_buffer_limit_bytes";
const HTTP2: &str = "http2_protocol_options";
const WINDOW: &str = "initial_stream_window_size";
const MAPPERS: &str = "local_reply_config.mappers";
/// The relay's writer puts up to 16 KiB into a stream at once, and more than the limit crashes Envoy.
const LEAST_FOR_WRITER: u64 = 32 << 10;

/// The HTTP filters of the `generated` front manager but its router, under names of ours.
pub fn filters(generated: &Value) -> Vec<Value> {
    let mut filters: Vec<_> = Node(generated).list("http_filters").map(|it| it.0.clone()).collect();
    filters.pop();
    let adapt = |mut filter: Value| {
        let name = Node(&filter).at("name").text().to_owned();
        if let Some(role) = name.strip_prefix("envoy.filters.http.") {
            filter = marks::named(role, filter);
        }
        filter["disabled"] = json!(true);
        filter
    };
    filters.into_iter().map(adapt).collect()
}

/// Adds the parts of the `generated` front manager to the user's, in `bootstrap`.
pub fn join(
    plan: &Plan,
    theirs: &Manager,
    generated: &Value,
    bootstrap: &mut Value,
    notes: &mut Notes,
) -> Result<()> {
    let (place, settings) = (&theirs.place, theirs.part.within(bootstrap));
    let mut replaced = Replaced::default();
    // Whether a lone value has become a list must not depend on the set-ups of earlier runs.
    for list in ["access_log", MAPPERS] {
        if Node(settings).at(list).0.is_object() {
            tree::list(settings, list)?;
        }
    }
    add_filters(settings, filters(generated), place, notes)?;
    strip_reserved_headers(settings, generated, place, notes)?;
    if !plan.proxy.setup.has_two_hops() {
        add_logs(settings, generated, place, notes)?;
        add_local_replies(settings, generated, place, notes)?;
        widen_window(plan, settings, &mut replaced, place, notes)?;
    }
    spans::on_front(plan, (theirs, generated), (settings, &mut replaced), notes)?;
    // Even an empty record tells the next run that the entries with our names are from this one.
    replaced.keep_in(theirs.chain.within(bootstrap))?;
    raise_limit(plan, theirs, bootstrap, notes)
}

/// A filter that was not added by a run of ours cannot be updated, and must not be doubled.
pub fn refuse_other_copies(theirs: &Manager) -> Result<()> {
    for list in ["http_filters", "early_header_mutation_extensions", "access_log"] {
        for entry in theirs.part.node.list(list) {
            let module = entry.extension(".wasm.v3.Wasm").map(|it| it.at("config.vm_config"));
            ensure!(
                !marks::has_our_name(entry) && !module.is_some_and(|it| it.mentions(FILTER)),
                "{}: `{list}` has {}, which --into did not add. Take tokenclock's parts out first",
                theirs.place,
                entry.at("name").text()
            );
        }
    }
    Ok(())
}

fn add_filters(
    settings: &mut Value,
    ours: Vec<Value>,
    place: &str,
    notes: &mut Notes,
) -> Result<()> {
    let listed = tree::list(settings, "http_filters")?;
    let is_router = |filter: &Value| Node(filter).mentions("filters.http.router");
    ensure!(listed.last().is_some_and(is_router), "its `http_filters` must end with the router");
    if !ours.is_empty() {
        let names: Vec<_> = ours.iter().map(|filter| Node(filter).at("name").text()).collect();
        let names = names.join(", ");
        notes.change(place, format!("added before the router, for guarded routes only: {names}"));
    }
    let router = listed.len() - 1;
    listed.splice(router..router, ours);
    Ok(())
}

/// Envoy's attempt count is reserved too, but it may mean something to the user's other routes, and
/// on a guarded one the front hop overwrites it.
fn strip_reserved_headers(
    settings: &mut Value,
    generated: &Value,
    place: &str,
    notes: &mut Notes,
) -> Result<()> {
    const LIST: &str = "early_header_mutation_extensions";
    let mutations = Node(generated).list(LIST).flat_map(|it| it.list("typed_config.mutations"));
    let names = mutations.map(|mutation| mutation.at("remove").text());
    let names: Vec<_> = names.filter(|name| name.contains(FILTER)).collect();
    let extension = listeners::strip_headers(&names)[LIST][0].take();
    tree::list(settings, LIST)?.push(marks::named("reserved_headers", extension));
    notes.change(place, format!("clients cannot send {}", names.join(", ")));
    Ok(())
}

fn add_logs(settings: &mut Value, generated: &Value, place: &str, notes: &mut Notes) -> Result<()> {
    let listed = tree::list(settings, "access_log")?;
    let has_timelines = listed.iter().any(|log| logs::writes_timelines(Node(log)));
    for log in logs::access_logs(generated) {
        if !logs::writes_timelines(Node(&log)) {
            listed.push(logs::only_on_our_routes(log));
            notes.change(place, "added a log of failed connections to backends, on standard error");
        } else if !has_timelines {
            listed.push(log);
            notes.change(place, "added a log of timelines, on standard output");
        }
    }
    Ok(())
}

/// The first mapper that matches is used. Only what the filter itself would have said goes before
/// the user's.
fn add_local_replies(
    settings: &mut Value,
    generated: &Value,
    place: &str,
    notes: &mut Notes,
) -> Result<()> {
    let mut before = 0;
    for mapper in Node(generated).list(MAPPERS) {
        let (listed, ours) = (tree::list(settings, MAPPERS)?, mapper.0.clone());
        if ours == steering::hide_in_connect_errors() {
            listed.push(logs::only_on_our_routes(ours));
        } else {
            listed.insert(before, logs::only_on_our_routes(ours));
            before += 1;
        }
        notes.change(place, "added replies for a backend's reset or refusal, on guarded routes");
    }
    Ok(())
}

fn widen_window(
    plan: &Plan,
    settings: &mut Value,
    replaced: &mut Replaced,
    place: &str,
    notes: &mut Notes,
) -> Result<()> {
    let (options, needed) = (Node(settings).at(HTTP2), plan.proxy.holding_limit());
    let window = options.at(WINDOW).number().unwrap_or(DEFAULT_WINDOW);
    if window < needed.into() && !Node(settings).at("codec_type").is("HTTP1") {
        let mut options = options.0.clone();
        *tree::entry(&mut options, WINDOW)? = json!(needed);
        replaced.set(settings, HTTP2, options);
        notes.change(place, raised(WINDOW, window, needed.into()));
    }
    Ok(())
}

fn raise_limit(
    plan: &Plan,
    theirs: &Manager,
    bootstrap: &mut Value,
    notes: &mut Notes,
) -> Result<()> {
    let needed = match plan.proxy.setup {
        Setup::DropIn | Setup::Held => plan.proxy.holding_limit().into(),
        Setup::TwoHops => 0,
        Setup::Relay => LEAST_FOR_WRITER,
    };
    // Another filter chain of the same listener may have raised it already.
    let listener = theirs.listener.within(bootstrap);
    let limit = Node(listener).at(LIMIT).number().unwrap_or(DEFAULT_BUFFER);
    if limit < needed {
        let mut replaced = Replaced::default();
        replaced.set(listener, LIMIT, json!(needed));
        replaced.keep_in(listener)?;
        notes.change(&theirs.place, raised(LIMIT, limit, needed));
    }
    Ok(())
}

fn raised(key: &str, from: u64, to: u64) -> String {
    format!("raised `{key}` from {from} to {to}, for all routes: the filter needs that room")
}
