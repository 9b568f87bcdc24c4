//! The routes, and the names that Envoy Gateway gives to what it makes of them.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::{backends, own, relay, steers_unpatched};
use crate::deploy::envoy::removal;
use crate::deploy::generate::mesh::{Mesh, Upstream, present};

const HTTP_ROUTE: &str = "gateway.networking.k8s.io/v1 HTTPRoute";
/// The Gateway API's limit for one HTTPRoute.
const MAX_RULES: usize = 16;
/// And for the headers that one rule removes.
const MAX_REMOVED: usize = 16;
/// A rule removes headers only by their whole names, so a `*` stands for those of these that fit it.
const KNOWN_HEADERS: [&str; 6] = [
    "x-forwarded-for",
    "x-forwarded-host",
    "x-envoy-external-address",
    header::BACKEND,
    header::BUDGET,
    header::CLASS,
];

pub fn resources(mesh: &Mesh) -> Result<Vec<Value>> {
    let most = MAX_RULES - usize::from(mesh.is_relay());
    ensure!(mesh.upstreams.len() <= most, "an HTTPRoute holds at most {most} backends");
    if mesh.is_relay() {
        return Ok(relay::routes(mesh));
    }
    let rules = mesh.upstreams.iter().map(|it| rule(mesh, it)).collect::<Result<Vec<_>>>()?;
    let comment = "The filter names its choice in a header. The last rule also serves what it does \
                   not route. Timeouts are off: the filter has the deadlines.";
    let mut resources = vec![http_route(mesh, &mesh.settings.name, comment, rules)];
    resources.extend(mesh.upstreams.iter().filter_map(|upstream| rewrite(mesh, upstream)));
    resources.extend(unknown_backend(mesh));
    Ok(resources)
}

/// The cluster of a backend's rule.
pub fn cluster_name(mesh: &Mesh, upstream: &Upstream) -> String {
    let rule = mesh.upstreams.iter().take_while(|other| other.id != upstream.id).count();
    rule_name(mesh, &mesh.settings.name, rule)
}

/// The Envoy route for one of a rule's `matches`, in the HTTPRoute of this name.
pub fn envoy_route(mesh: &Mesh, name: &str, rule: usize, matched: usize) -> String {
    format!("{}/match/{matched}/*", rule_name(mesh, name, rule))
}

fn rule_name(mesh: &Mesh, name: &str, rule: usize) -> String {
    format!("httproute/{}/{name}/rule/{rule}", mesh.settings.namespace)
}

/// The name of the HTTPRoute for a backend that has no rule. No backend's resources can have it,
/// since theirs have no dot.
pub fn unknown_name(mesh: &Mesh) -> String {
    format!("{}.unknown", mesh.settings.name)
}

pub fn http_route(mesh: &Mesh, name: &str, comment: &str, rules: Vec<Value>) -> Value {
    let spec = json!({ "parentRefs": [{ "name": mesh.settings.name }], "rules": rules });
    mesh.resource(HTTP_ROUTE, name, comment, spec)
}

/// A match for any path, and for `header` unless that is `null`.
pub fn matching(header: Value) -> Value {
    let headers = (!header.is_null()).then_some([header]);
    present(json!({ "path": { "type": "PathPrefix", "value": "/" }, "headers": headers }))
}

pub fn chosen(upstream: &Upstream) -> Value {
    matching(json!({ "name": header::BACKEND, "value": upstream.backend.name }))
}

fn rule(mesh: &Mesh, upstream: &Upstream) -> Result<Value> {
    let mut matches = vec![chosen(upstream)];
    matches.extend(upstream.is_default.then(|| matching(Value::Null)));
    let session = json!({ "type": "Header", "sessionName": header::REPLICA });
    Ok(present(json!({
        "matches": matches,
        "backendRefs": [backends::reference(upstream)],
        "timeouts": { "request": "0s" },
        "sessionPersistence": steers_unpatched(mesh).then_some(session),
        "filters": filters(mesh, upstream)?,
    })))
}

/// Envoy Gateway puts exact matches first, and then this one before the one with no header.
fn unknown_backend(mesh: &Mesh) -> [Value; 2] {
    let name = unknown_name(mesh);
    let any = json!({ "type": "RegularExpression", "name": header::BACKEND, "value": ".+" });
    let rule = json!({ "matches": [matching(any)], "filters": [extension_ref(&name)] });
    let comment = "While a change is under way, the filter may name a backend that has no rule yet. \
                   No other may answer in its name.";
    let refusal = json!({ "directResponse": { "statusCode": 503 } });
    [
        http_route(mesh, &name, comment, vec![rule]),
        mesh.resource(&own("HTTPRouteFilter"), &name, "What such a call gets.", refusal),
    ]
}

fn extension_ref(name: &str) -> Value {
    let filter =
        json!({ "group": "gateway.envoyproxy.io", "kind": "HTTPRouteFilter", "name": name });
    json!({ "type": "ExtensionRef", "extensionRef": filter })
}

/// What the Gateway API's own rewrite cannot do for a backend, if there is anything.
fn rewrite(mesh: &Mesh, upstream: &Upstream) -> Option<Value> {
    let path = upstream.path_prefix().map(|prefix| {
        json!({
            "#": "Not ReplacePrefixMatch: Envoy Gateway would drop the slash at its end.",
            "type": "ReplaceRegexMatch",
            "replaceRegexMatch": { "pattern": "^/", "substitution": prefix },
        })
    });
    let has_names = upstream.backend.urls.is_some() && !upstream.address.is_ip;
    let hostname = has_names.then(|| json!({ "type": "Backend" }));
    let rewrite = present(json!({ "hostname": hostname, "path": path }));
    let comment = format!("The URL that backend {} gets.", upstream.backend.name);
    (rewrite != json!({})).then(|| {
        mesh.resource(
            &own("HTTPRouteFilter"),
            &upstream.id,
            &comment,
            json!({ "urlRewrite": rewrite }),
        )
    })
}

/// The client's credentials and the backend's `remove_headers`, but for those that are set.
fn removed_headers(mesh: &Mesh, upstream: &Upstream) -> Result<BTreeSet<String>> {
    let backend = &upstream.backend.name;
    let (set, credentials) = upstream.headers();
    let mut removed: BTreeSet<_> = credentials.into_iter().map(String::from).collect();
    for name in removal::names(&mesh.proxy, &upstream.backend) {
        if !name.ends_with('*') {
            removed.insert(name);
            continue;
        }
        let known = KNOWN_HEADERS.into_iter().filter(|known| removal::covers(&name, known));
        let known: Vec<_> = known.map(String::from).collect();
        ensure!(
            !known.is_empty(),
            "backends.{backend}.remove_headers: Envoy Gateway needs whole names, not `{name}`"
        );
        removed.extend(known);
    }
    removed.retain(|name| !set.contains_key(name));
    removed.extend(steers_unpatched(mesh).then(|| header::REPLICA.into()));
    // Of the defaults, these tell the least.
    for name in [header::CLASS, header::BUDGET] {
        if upstream.backend.remove_headers.is_none() && removed.len() > MAX_REMOVED {
            removed.remove(name);
        }
    }
    ensure!(
        removed.len() <= MAX_REMOVED,
        "backends.{backend}.remove_headers: an HTTPRoute removes at most {MAX_REMOVED} headers, \
         the client's credentials included"
    );
    Ok(removed)
}

fn filters(mesh: &Mesh, upstream: &Upstream) -> Result<Vec<Value>> {
    let mut filters = Vec::new();
    let address = &upstream.address;
    if !address.is_ip && upstream.backend.urls.is_none() {
        filters.push(json!({ "type": "URLRewrite", "urlRewrite": { "hostname": address.host } }));
    }
    filters.extend(rewrite(mesh, upstream).map(|_| extension_ref(&upstream.id)));
    let (set, remove) = (upstream.headers().0, removed_headers(mesh, upstream)?);
    if !set.is_empty() || !remove.is_empty() {
        let set: Vec<_> =
            set.iter().map(|(name, value)| json!({ "name": name, "value": value })).collect();
        filters.push(json!({
            "#": "Do not use credentialInjection here. It is bound to the rule that matched before \
                  the filter chose, and would send that backend's key to this one.",
            "type": "RequestHeaderModifier",
            "requestHeaderModifier": present(json!({ "set": set, "remove": remove })),
        }));
    }
    Ok(filters)
}
