//! The routes, and how the Gateway reaches each backend.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokenclock_core::names::header;

use super::own;
use crate::deploy::envoy::removal;
use crate::deploy::generate::mesh::{Mesh, Service, Upstream, present};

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
    ensure!(mesh.upstreams.len() <= MAX_RULES, "an HTTPRoute holds at most {MAX_RULES} backends");
    let mut resources = vec![routes(mesh)?];
    let mut foreign: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for upstream in &mesh.upstreams {
        match plain_service(upstream) {
            Some(service) if service.namespace == mesh.settings.namespace => {}
            Some(service) => foreign.entry(&service.namespace).or_default().push(&service.name),
            None => resources.push(backend(mesh, upstream)),
        }
        if upstream.address.tls {
            resources.push(tls(mesh, upstream)?);
        }
    }
    resources.extend(foreign.iter().map(|(namespace, names)| grant(mesh, namespace, names)));
    Ok(resources)
}

/// The cluster of the last rule.
pub fn default_cluster(mesh: &Mesh) -> String {
    let settings = &mesh.settings;
    format!("httproute/{}/{}/rule/{}", settings.namespace, settings.name, mesh.upstreams.len() - 1)
}

/// A Service that a route can name as it is. TLS and HTTP/2 are said in a Backend.
fn plain_service(upstream: &Upstream) -> Option<&Service> {
    upstream.service.as_ref().filter(|_| !upstream.address.tls && !upstream.backend.http2)
}

fn backend_ref(upstream: &Upstream) -> Value {
    json!({ "group": "gateway.envoyproxy.io", "kind": "Backend", "name": upstream.id })
}

fn routes(mesh: &Mesh) -> Result<Value> {
    let name = &mesh.settings.name;
    let rules = mesh.upstreams.iter().map(|it| rule(mesh, it)).collect::<Result<Vec<_>>>()?;
    let spec = json!({ "parentRefs": [{ "name": name }], "rules": rules });
    let comment = "The filter names its choice in a header. The last rule also serves what it does \
                   not route. Timeouts are off: the filter has the deadlines.";
    Ok(mesh.resource("gateway.networking.k8s.io/v1 HTTPRoute", name, comment, spec))
}

fn rule(mesh: &Mesh, upstream: &Upstream) -> Result<Value> {
    let chosen = (!upstream.is_default)
        .then(|| json!([{ "name": header::BACKEND, "value": upstream.backend.name }]));
    let target = match plain_service(upstream) {
        Some(Service { name, namespace }) => {
            json!({ "name": name, "namespace": namespace, "port": upstream.address.port })
        }
        None => backend_ref(upstream),
    };
    Ok(present(json!({
        "matches": [present(json!({ "path": { "type": "PathPrefix", "value": "/" }, "headers": chosen }))],
        "backendRefs": [target],
        "timeouts": { "request": "0s" },
        "filters": filters(mesh, upstream)?,
    })))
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
    if upstream.backend.remove_headers.is_none() && removed.len() > MAX_REMOVED {
        // Of the defaults, this one tells the least.
        removed.remove(header::CLASS);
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
    let prefix = |prefix| json!({ "type": "ReplacePrefixMatch", "replacePrefixMatch": prefix });
    let rewrite = present(json!({
        "hostname": (!address.is_ip).then_some(&address.host),
        "path": upstream.path_prefix().map(prefix),
    }));
    if rewrite != json!({}) {
        filters.push(json!({ "type": "URLRewrite", "urlRewrite": rewrite }));
    }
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

fn backend(mesh: &Mesh, upstream: &Upstream) -> Value {
    let Upstream { address, backend, service, .. } = upstream;
    let hostname = service.as_ref().map_or(address.host.clone(), Service::host);
    let endpoint = match address.is_ip {
        true => json!({ "ip": { "address": hostname, "port": address.port } }),
        false => json!({ "fqdn": { "hostname": hostname, "port": address.port } }),
    };
    let protocols = backend.http2.then_some(["gateway.envoyproxy.io/h2c"]);
    let comment = format!(
        "Where backend {} is. It needs extensionApis.enableBackend in Envoy Gateway's own \
         configuration.",
        backend.name
    );
    let spec = json!({ "endpoints": [endpoint], "appProtocols": protocols });
    mesh.resource(&own("Backend"), &upstream.id, &comment, spec)
}

fn tls(mesh: &Mesh, upstream: &Upstream) -> Result<Value> {
    let Upstream { address, backend, id, .. } = upstream;
    let name = &backend.name;
    ensure!(
        !address.is_ip,
        "backends.{name}.url: Envoy Gateway verifies HTTPS only by a host name"
    );
    let validation = match &backend.ca_file {
        None => json!({ "hostname": address.host, "wellKnownCACertificates": "System" }),
        Some(file) => json!({
            "hostname": address.host,
            "#": format!("kubectl create configmap {id}-ca --from-file=ca.crt={}", file.display()),
            "caCertificateRefs": [{ "group": "", "kind": "ConfigMap", "name": format!("{id}-ca") }],
        }),
    };
    let spec = json!({ "targetRefs": [backend_ref(upstream)], "validation": validation });
    let comment = format!("How the certificate of backend {name} is verified.");
    Ok(mesh.resource("gateway.networking.k8s.io/v1 BackendTLSPolicy", id, &comment, spec))
}

fn grant(mesh: &Mesh, namespace: &str, services: &[&String]) -> Value {
    let own_namespace = &mesh.settings.namespace;
    let to: Vec<_> = services
        .iter()
        .map(|name| json!({ "group": "", "kind": "Service", "name": name }))
        .collect();
    let from = json!({ "group": "gateway.networking.k8s.io", "kind": "HTTPRoute", "namespace": own_namespace });
    let mut grant = mesh.resource(
        "gateway.networking.k8s.io/v1beta1 ReferenceGrant",
        &format!("{}-{own_namespace}", mesh.settings.name),
        "Lets the routes reach Services in another namespace.",
        json!({ "from": [from], "to": to }),
    );
    grant["metadata"]["namespace"] = json!(namespace);
    grant
}
