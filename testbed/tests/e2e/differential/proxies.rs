//! Plain Envoy and each set-up, in front of one backend.

use std::net::SocketAddr;

use hyper::Version;
use tokenclock::envoy::{Envoy, Launch, Spec, bootstrap};
use tokenclock::generate::Deployment;

use crate::support::*;

pub struct Proxies {
    pub plain: Envoy,
    pub guarded: Vec<(Setup, Envoy)>,
}

impl Proxies {
    /// `version` is what the proxies speak to the backend.
    pub async fn start(backend: SocketAddr, version: Version) -> Self {
        let http2 = version == Version::HTTP_2;
        let launch = Launch::default();
        let plain = Envoy::start_raw(&plain_bootstrap(backend, http2), &launch).await.unwrap();
        let guarded = Setup::ALL_GUARDED.map(async |setup| {
            let envoy = seats::in_turn(Envoy::start(generated(backend, http2, setup))).await;
            (setup, envoy.unwrap())
        });
        Self { plain, guarded: join_all(guarded).await }
    }

    pub fn assert_survived(&self) {
        for (setup, envoy) in &self.guarded {
            assert_eq!(envoy.exit_status(), None, "Envoy stopped in {setup:?}");
            let log = envoy.log();
            let trap = log.lines().find(|it| it.contains("Uncaught") || it.contains("panicked"));
            assert_eq!(trap, None, "the filter trapped in {setup:?}");
        }
    }
}

pub fn address(envoy: &Envoy) -> SocketAddr {
    envoy.url().trim_start_matches("http://").parse().unwrap()
}

/// What `tokenclock generate` makes of a file that only says where the backends are.
///
/// With HTTP/1.1 there are two, so that the filter routes. Both are the one server: a call that is
/// sent again shows, and one that health sends to the fallback on a busy machine does not.
fn generated(backend: SocketAddr, http2: bool, setup: Setup) -> Spec {
    let url = format!("http://{backend}");
    let backends = if http2 {
        json!({ "a": { "url": url, "http2": true } })
    } else {
        json!({ "a": { "url": url }, "b": { "url": url } })
    };
    let free_ports = json!({ "listen": "127.0.0.1:0", "admin": "127.0.0.1:0" });
    let deployment = Deployment::from_value(json!({ "backends": backends, "proxy": free_ports }));
    Spec { module: None, ..deployment.unwrap().spec(setup).unwrap() }
}

/// It takes nothing from the generator, whose mistakes it must show.
fn plain_bootstrap(backend: SocketAddr, http2: bool) -> Value {
    let socket = |port| json!({ "socket_address": { "address": "127.0.0.1", "port_value": port } });
    let route = json!({
        "match": { "prefix": "/" },
        "route": { "cluster": "a", "timeout": "0s", "host_rewrite_literal": backend.to_string() },
    });
    let router = "filters.http.router.v3.Router";
    let manager = bootstrap::extension(
        "envoy.filters.network.http_connection_manager",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        json!({
            "stat_prefix": "plain",
            "http_protocol_options": { "accept_http_10": true },
            "upgrade_configs": [{ "upgrade_type": "websocket" }],
            "server_header_transformation": "APPEND_IF_ABSENT",
            "http_filters": [bootstrap::extension("envoy.filters.http.router", router, json!({}))],
            "route_config": { "virtual_hosts": [{ "name": "a", "domains": ["*"], "routes": [route] }] },
        }),
    );
    let protocol = if http2 { "http2_protocol_options" } else { "http_protocol_options" };
    let options = bootstrap::typed(
        "upstreams.http.v3.HttpProtocolOptions",
        json!({ "explicit_http_config": { protocol: {} } }),
    );
    let endpoint = json!({ "endpoint": { "address": socket(backend.port()) } });
    json!({ "static_resources": {
        "listeners": [{
            "name": bootstrap::FRONT,
            "address": socket(0),
            "filter_chains": [{ "filters": [manager] }],
        }],
        "clusters": [{
            "name": "a",
            "load_assignment": { "cluster_name": "a", "endpoints": [{ "lb_endpoints": [endpoint] }] },
            "typed_extension_protocol_options": {
                "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": options,
            },
        }],
    } })
}
