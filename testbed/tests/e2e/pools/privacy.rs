//! No client can pick a replica or learn an address.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;
use tokenclock::envoy::{Envoy, Launch, Spec, bootstrap};

use super::picker::{PICK, add_picker};
use super::*;

/// A pool with no fallback, so that each kind of failure reaches the client.
struct Proxy {
    envoy: Envoy,
    replicas: Vec<Backend>,
    client: reqwest::Client,
}

impl Proxy {
    /// Without `envoy_hides`, only the filter keeps the replica header from clients.
    async fn start(setup: Setup, envoy_hides: bool) -> Self {
        let replicas = mocks("r", brief()).await;
        let config = json!({
            "backends": {"a": {}},
            "routing": {"prefer": ["a"]},
            "deadlines": {"first_token": "1s", "stall": "500ms"},
            "retry": {"max_attempts": if setup == Setup::TwoHops { 2 } else { 1 }},
        });
        let pool = envoy::Backend::pool("a", replicas.iter().map(Backend::url));
        let mut spec =
            Spec { strip_client_headers: envoy_hides, ..Spec::new(setup, [pool], config) };
        add_picker(&mut spec);
        let mut bootstrap = bootstrap::bootstrap(&spec).unwrap();
        if !envoy_hides {
            let listeners = bootstrap["static_resources"]["listeners"].as_array_mut().unwrap();
            let manager = &mut listeners.last_mut().unwrap()["filter_chains"][0]["filters"][0];
            let filters = manager["typed_config"]["http_filters"].as_array_mut().unwrap();
            let hides = |filter: &Value| filter["name"] == "envoy.filters.http.header_mutation";
            filters.remove(filters.iter().position(hides).unwrap());
        }
        let envoy = seats::in_turn(Envoy::start_raw(&bootstrap, &Launch::default())).await.unwrap();
        let client = tokenclock::http::loopback_builder().timeout(secs(30)).build().unwrap();
        Self { envoy, replicas, client }
    }

    /// LLM calls that stream, do not stream and are refused, and requests that are no LLM call.
    /// Each asks for the first replica.
    fn requests(&self) -> [reqwest::RequestBuilder; 6] {
        let request = |method, path| {
            let first = BASE64_STANDARD.encode(self.replicas[0].address().to_string());
            let url = format!("{}{path}", self.envoy.url());
            self.client.request(method, url).header(header::REPLICA, first)
        };
        let post = |path, call: Call| {
            request(Method::POST, path)
                .header("content-type", "application/json")
                .body(call.payload())
        };
        [
            post("/v1/chat/completions", question()),
            post("/v1/chat/completions", question().non_streaming()),
            post("/v1/chat/completions", question()).header(header::BUDGET, "soon"),
            post("/tokenize", question()),
            request(Method::GET, "/v1/models"),
            request(Method::GET, "/v1/responses/resp_unknown"),
        ]
    }

    /// Returns the status.
    async fn assert_no_address(&self, request: reqwest::RequestBuilder, case: &str) -> u16 {
        let mut response = request.send().await.unwrap();
        let mut seen = format!("{} {:?}\n", response.url().path(), response.headers());
        while let Ok(Some(chunk)) = response.chunk().await {
            seen += &String::from_utf8_lossy(&chunk);
        }
        for secret in
            [header::REPLICA.into(), "127.0.0.1".into(), BASE64_STANDARD.encode("127.0.0.1")]
        {
            assert!(!seen.contains::<&String>(&secret), "{case}: {} {seen}", response.status());
        }
        response.status().as_u16()
    }

    async fn assert_no_client_picks(&self) {
        let served = || self.replicas.iter().map(|it| it.counts().requests).collect::<Vec<_>>();
        for kind in [0, 1, 3, 4, 5] {
            let before = served();
            for _ in 0..24 {
                let request = self.requests().into_iter().nth(kind).unwrap();
                assert_eq!(self.assert_no_address(request, "healthy").await, 200);
            }
            let now = served();
            assert!(now[0] - before[0] < 20, "request {kind}: from {before:?} to {now:?}");
        }
    }

    /// Envoy writes the header only when the filter has not named the host, as beside a picker.
    async fn send_all(&self, kinds: usize, case: &str) -> Vec<u16> {
        let mut statuses = Vec::new();
        for picked in [None, Some(&self.replicas[2])] {
            let send = |request: reqwest::RequestBuilder| {
                let address = picked.map(|replica| replica.address().to_string());
                let request = address.into_iter().fold(request, |it, pick| it.header(PICK, pick));
                self.assert_no_address(request, case)
            };
            for _ in 0..2 {
                statuses.extend(join_all(self.requests().into_iter().take(kinds).map(send)).await);
            }
        }
        statuses
    }
}

async fn check(setup: Setup, envoy_hides: bool) {
    let _seat = seats::one().await;
    let proxy = Proxy::start(setup, envoy_hides).await;
    proxy.assert_no_client_picks().await;

    let begun = || Script::new().role().tokens(2, ms(1));
    let mut statuses = BTreeSet::new();
    proxy.replicas[2].play(Script::error(500));
    statuses.extend(proxy.send_all(6, "one answers 500").await);
    // Only a streaming call has a deadline here, so the other requests would wait for ever.
    for (case, script, kinds) in [
        ("404", Script::error(404), 6),
        ("500", Script::error(500), 6),
        ("no body", Script::new().status(204), 6),
        ("a stall", begun().hang(), 1),
        ("a cut", begun(), 1),
        ("silence", Script::silent(), 1),
        ("a reset while the 200 is held", Script::new().role().wait(ms(30)).reset(), 6),
        ("a reset", Script::new().reset(), 6),
    ] {
        proxy.replicas.iter().for_each(|replica| replica.play(script.clone()));
        statuses.extend(proxy.send_all(kinds, case).await);
    }
    join_all(proxy.replicas.iter().map(Backend::stop)).await;
    statuses.extend(proxy.send_all(6, "refused").await);

    assert!(statuses.is_superset(&[200, 400, 404, 500, 503, 504].into()), "{statuses:?}");
}

#[tokio::test]
async fn on_the_generated_configuration() {
    join_all(Setup::GUARDED.map(|setup| check(setup, true))).await;
}

#[tokio::test]
async fn where_envoy_has_the_session_filter_and_removes_no_header() {
    join_all(Setup::GUARDED.map(|setup| check(setup, false))).await;
}
