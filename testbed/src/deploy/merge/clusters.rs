//! Our clusters, and the few settings that a cluster of the user's needs to serve as a backend.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::marks::{self, Replaced};
use super::notes::Notes;
use super::{Plan, tree};
use crate::deploy::check::envoy::node::Node;
use crate::deploy::check::envoy::{DEFAULT_BUFFER, DEFAULT_WINDOW};
use crate::deploy::envoy::clusters::{self, MANY, READ_LIMIT};
use crate::deploy::envoy::document::extend;
use crate::deploy::envoy::{Backend, http2, removal};

const LIMIT: &str = "per_connection_buffer_limit_bytes";
const OPTIONS: &str = "typed_extension_protocol_options";
const HTTP_OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
const HTTP2: &str = "http2_protocol_options";
const WINDOW: &str = "initial_stream_window_size";
const BREAKERS: [&str; 3] = ["max_connections", "max_pending_requests", "max_requests"];

pub fn add(plan: &Plan, bootstrap: &mut Value, notes: &mut Notes) -> Result<()> {
    let mut adjusted = HashSet::new();
    for backend in &plan.proxy.backends {
        let Some(name) = backend.cluster.as_deref() else { continue };
        let place = format!("cluster {name}");
        let removal = removal_for(plan, backend).context(place.clone())?;
        match plan.survey.cluster(name) {
            Some(cluster) if adjusted.insert(name) => {
                adjust(plan, cluster.within(bootstrap), removal, &place, notes).context(place)?
            }
            Some(_) => {}
            None => notes.warn(format!(
                "{place} is not in the file, so it must come by CDS. Check Envoy's /config_dump \
                 with `tokenclock check --envoy`"
            )),
        }
    }

    let mut with_urls = plan.proxy.clone();
    with_urls.backends.retain(|backend| backend.cluster.is_none());
    let listed = tree::list(bootstrap, "static_resources.clusters")?;
    for mut cluster in clusters::all(&with_urls)? {
        let name = Node(&cluster).at("name").text().to_owned();
        if listed.iter().any(|known| known["name"] == name) {
            let is_backend = with_urls.backends.iter().any(|backend| backend.name == name);
            let fix = match is_backend {
                true => {
                    format!("Rename the backend, or write `cluster: {name}` in place of its URL")
                }
                false => "Rename that one".into(),
            };
            bail!("static_resources.clusters: the name `{name}` is taken. {fix}");
        }
        marks::set_added(&mut cluster)?;
        listed.push(cluster);
        notes.change("clusters", format!("added {name}"));
    }
    Ok(())
}

/// The upstream filters that keep headers from a backend. They act on all of a cluster's traffic.
fn removal_for(plan: &Plan, backend: &Backend) -> Result<Option<Value>> {
    let Some(removal) = removal::on_cluster(plan.proxy, backend) else { return Ok(None) };
    let name = backend.cluster_name();
    let other_route = plan.survey.routes.iter().find(|route| {
        let leads_here = route.cluster() == name || route.weighted_clusters().any(|it| it == name);
        leads_here && !plan.choice.guards(route)
    });
    let mut backends = plan.proxy.backends.iter();
    let other_backend = backends.find(|it| it.cluster_name() == name && it.name != backend.name);
    let cluster = plan.survey.cluster(name).map_or(Node::MISSING, |cluster| cluster.node);
    let old_options = [HTTP2, "http_protocol_options", "common_http_protocol_options"];
    let obstacle = if let Some(route) = other_route {
        format!("{} leads there too", route.place)
    } else if let Some(other) = other_backend {
        format!("backend {} uses it too", other.name)
    } else if !cluster.exists() {
        "it is not in the file".into()
    } else if Node(&cluster.at(OPTIONS).0[HTTP_OPTIONS]).at("http_filters").exists() {
        "it has `http_filters` of its own".into()
    } else if let Some(key) = old_options.iter().find(|key| cluster.at(key).exists()) {
        format!("it has `{key}` in the deprecated place")
    } else {
        return Ok(Some(removal));
    };
    bail!(
        "headers are to be kept from backend {}, which is done on its cluster, but {obstacle}. Give \
         the backend a `url` in place of `cluster`, or `remove_headers: []`",
        backend.name
    )
}

fn adjust(
    plan: &Plan,
    cluster: &mut Value,
    removal: Option<Value>,
    place: &str,
    notes: &mut Notes,
) -> Result<()> {
    let mut replaced = Replaced::default();
    // One read must fit into the listener's buffer beside what the filter holds there.
    let largest_read = u64::from((plan.proxy.buffer_limit / 2).max(2 * READ_LIMIT));
    let why = "so that a burst cannot overflow the listener's buffer";
    if Node(cluster).at(LIMIT).number().unwrap_or(DEFAULT_BUFFER) > largest_read {
        replaced.set(cluster, LIMIT, json!(READ_LIMIT));
        notes.change(place, format!("lowered `{LIMIT}` to {READ_LIMIT}, {why}"));
    }

    let mut options =
        json!({ OPTIONS: Node(cluster).at(OPTIONS).0, HTTP2: Node(cluster).at(HTTP2).0 });
    if narrow_windows(&mut options, largest_read) {
        notes.change(place, format!("lowered `{WINDOW}`, {why}"));
    }
    if let Some(removal) = removal {
        add_removal(&mut options[OPTIONS], removal)?;
        notes.change(place, "added the `http_filters` that remove headers");
    }
    for key in [OPTIONS, HTTP2] {
        if options[key] != *Node(cluster).at(key).0 {
            replaced.set(cluster, key, options[key].take());
        }
    }

    if let Some(breakers) = raised_breakers(Node(cluster).at("circuit_breakers"))? {
        replaced.set(cluster, "circuit_breakers", breakers);
        notes.change(place, "raised Envoy's default of 1,024 streams: the filter has the limits");
    }
    if replaced.is_empty() { Ok(()) } else { replaced.keep_in(cluster) }
}

/// Lowers each HTTP/2 window in `options` that is above `largest`, and says whether there was one.
fn narrow_windows(options: &mut Value, largest: u64) -> bool {
    let mut narrowed = false;
    if let Some(http2) = tree::find(options, HTTP2).filter(|it| it.is_object())
        && Node(http2).at(WINDOW).number().unwrap_or(DEFAULT_WINDOW) > largest
    {
        let key = tree::key(http2, WINDOW);
        http2[key] = http2::windows(READ_LIMIT)[WINDOW].take();
        narrowed = true;
    }
    for inner in options.as_object_mut().into_iter().flat_map(|it| it.values_mut()) {
        narrowed |= narrow_windows(inner, largest);
    }
    narrowed
}

fn add_removal(options: &mut Value, removal: Value) -> Result<()> {
    ensure!(options.is_null() || options.is_object(), "`{OPTIONS}` must be an object");
    if options[HTTP_OPTIONS].is_null() {
        let http1 = json!({ "explicit_http_config": { "http_protocol_options": {} } });
        options[HTTP_OPTIONS] = clusters::protocol(http1)[OPTIONS][HTTP_OPTIONS].take();
    }
    extend(&mut options[HTTP_OPTIONS], removal);
    Ok(())
}

/// `None` if the user has chosen limits. Only Envoy's defaults are raised.
fn raised_breakers(theirs: Node) -> Result<Option<Value>> {
    let mut breakers = theirs.0.clone();
    let thresholds = tree::list(&mut breakers, "thresholds")?;
    let usual = thresholds.iter().position(|it| !Node(it).at("priority").is("HIGH"));
    let usual = usual.unwrap_or_else(|| {
        thresholds.push(json!({}));
        thresholds.len() - 1
    });
    if BREAKERS.iter().any(|key| Node(&thresholds[usual]).at(key).exists()) {
        return Ok(None);
    }
    for key in BREAKERS {
        *tree::entry(&mut thresholds[usual], key)? = json!(MANY);
    }
    Ok(Some(breakers))
}
