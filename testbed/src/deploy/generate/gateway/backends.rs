//! How the Gateway reaches each backend.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::own;
use crate::deploy::envoy::{Address, Setup};
use crate::deploy::generate::mesh::{Mesh, Service, Upstream, full_host};

pub fn resources(mesh: &Mesh) -> Result<Vec<Value>> {
    let mut resources = Vec::new();
    let mut foreign: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for upstream in &mesh.upstreams {
        match plain_service(upstream) {
            Some(service) if service.namespace == mesh.settings.namespace => {}
            Some(service) => foreign.entry(&service.namespace).or_default().push(&service.name),
            None => resources.push(backend(mesh, upstream)?),
        }
        if upstream.address.tls {
            resources.push(tls(mesh, upstream)?);
        }
    }
    resources.extend(foreign.iter().map(|(namespace, names)| grant(mesh, namespace, names)));
    Ok(resources)
}

/// A Service that a route can name as it is. TLS, HTTP/2 and `resolve` take a Backend.
pub fn plain_service(upstream: &Upstream) -> Option<&Service> {
    let Upstream { address, backend, service, .. } = upstream;
    if address.tls || backend.http2 || backend.resolve.is_some() { None } else { service.as_ref() }
}

/// Whether Services are reached by their cluster IPs, and not by their pods' addresses.
///
/// The route to a Service with no ready pod becomes a fixed 503, for which the filter blames no
/// backend. Patches mend that. Without them only the cluster IP, which then refuses connections,
/// lets calls move to another backend.
pub fn by_cluster_ip(setup: Setup, backends: usize) -> bool {
    setup == Setup::DropIn && backends > 1
}

pub fn behind_cluster_ips(mesh: &Mesh) -> impl Iterator<Item = &Upstream> {
    let applies = by_cluster_ip(mesh.proxy.setup, mesh.upstreams.len());
    mesh.upstreams.iter().filter(move |upstream| applies && plain_service(upstream).is_some())
}

pub fn warnings(mesh: &Mesh) -> Vec<String> {
    let warning = |upstream: &Upstream| {
        format!(
            "backends.{}: the drop-in set-up reaches this Service by its cluster IP, so its pods \
             count as one replica. To steer among them, use --setup held or relay, or a headless \
             Service with `resolve: all`",
            upstream.backend.name
        )
    };
    behind_cluster_ips(mesh).map(warning).collect()
}

/// What a rule's `backendRefs` name.
pub fn reference(upstream: &Upstream) -> Value {
    match plain_service(upstream) {
        Some(Service { name, namespace }) => {
            json!({ "name": name, "namespace": namespace, "port": upstream.address.port })
        }
        None => backend_ref(&upstream.id),
    }
}

pub fn backend_ref(name: &str) -> Value {
    json!({ "group": "gateway.envoyproxy.io", "kind": "Backend", "name": name })
}

pub fn endpoint(mesh: &Mesh, address: &Address) -> Value {
    let host = full_host(address, &mesh.settings.namespace);
    match address.is_ip {
        true => json!({ "ip": { "address": host, "port": address.port } }),
        false => json!({ "fqdn": { "hostname": host, "port": address.port } }),
    }
}

fn backend(mesh: &Mesh, upstream: &Upstream) -> Result<Value> {
    let Upstream { address, backend, replicas, .. } = upstream;
    ensure!(
        replicas.iter().all(|replica| replica.is_ip == address.is_ip),
        "backends.{}.urls: Envoy Gateway takes either names or IP addresses, not both",
        backend.name
    );
    let endpoints: Value = replicas.iter().map(|replica| endpoint(mesh, replica)).collect();
    let protocols = backend.http2.then_some(["gateway.envoyproxy.io/h2c"]);
    let comment = format!(
        "Where backend {} is. It needs extensionApis.enableBackend in Envoy Gateway's own \
         configuration.",
        backend.name
    );
    let spec = json!({ "endpoints": endpoints, "appProtocols": protocols });
    Ok(mesh.resource(&own("Backend"), &upstream.id, &comment, spec))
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
    let spec = json!({ "targetRefs": [backend_ref(id)], "validation": validation });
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
