//! An edge proxy with TLS, short timeouts, a rewritten path, and a key for each of two clusters.

use tokenclock::client::time;

use super::*;

struct Servers {
    site: Backend,
    gpus: Backend,
    provider: Backend,
    existing: Existing,
    /// Trusts the listener's certificate.
    secure: reqwest::Client,
}

impl Servers {
    async fn start() -> Result<Self> {
        let site = Backend::start("site", web_page()).await?;
        let gpus = Backend::start("gpus", Script::healthy(3, ms(1))).await?;
        let provider = Backend::start("provider", web_page()).await?;
        let ports = [(27202, &site), (27203, &gpus), (27204, &provider)];
        let existing = Existing::serving("edge.yaml", &ports)?;
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
        existing.supply("cert.pem", &identity.cert.pem())?;
        existing.supply("key.pem", &identity.signing_key.serialize_pem())?;
        let trusted = reqwest::Certificate::from_der(identity.cert.der())?;
        let secure = tokenclock::http::builder().no_proxy().tls_certs_only([trusted]).build()?;
        Ok(Self { site, gpus, provider, existing, secure })
    }

    async fn call_over_tls(&self, envoy: &Envoy) -> Reply {
        let url = format!("{}/llm/chat/completions", envoy.url().replace("http:", "https:"));
        let request = self.secure.post(url).header("content-type", "application/json");
        let request = request.header("x-forwarded-client-cert", "Hash=1");
        time(request.body(Call::chat().payload()), &Call::chat()).await
    }

    async fn other_traffic(&self, envoy: &Envoy) -> Result<Vec<Value>> {
        let (client, url) = (plain_client()?, |path| format!("{}{path}", envoy.url()));
        self.site.play_with(|request| match &*request.path {
            "/slow" => Script::silent(),
            _ => web_page(),
        });
        let paid = client.post(url("/paid/chat/completions")).body(Call::chat().payload());
        let mut seen = vec![exchange(paid, &self.provider).await?];
        for request in [
            self.secure.get(url("/").replace("http:", "https:")),
            client.get(url("/slow")),
            client.get(url("/healthz")),
            client.get(url("/llm/guide")).header("host", "docs.example"),
        ] {
            seen.push(exchange(request, &self.site).await?);
        }
        seen.extend(their_log(envoy, seen.len()).await);
        Ok(seen)
    }
}

fn file() -> Value {
    json!({ "backends": { "main": { "cluster": "gpus" }, "spare": { "cluster": "provider" } } })
}

#[tokio::test]
async fn other_routes_keep_their_timeouts_and_a_call_keeps_all_but_its_own() -> Result<()> {
    let _seat = seats::one().await;
    let servers = Servers::start().await?;
    let unchanged = servers.existing.start_unchanged().await?;
    let before = servers.other_traffic(&unchanged).await?;
    let statuses: Vec<_> = before[..5].iter().map(|seen| seen["status"].clone()).collect();
    assert_eq!(statuses, [200, 200, 504, 200, 301]);
    let reply_before = servers.call_over_tls(&unchanged).await;
    let received_before = servers.gpus.requests().pop().unwrap();
    drop(unchanged);

    // Silent for longer than the listener's `stream_idle_timeout`.
    servers.gpus.play(Script::new().role().text("One").wait(ms(3300)).text(" two").finish());
    for setup in Setup::ALL_GUARDED {
        let envoy = servers.existing.start(&file(), setup, &[]).await?;
        assert_eq!(servers.other_traffic(&envoy).await?, before, "{setup:?}");

        let reply = servers.call_over_tls(&envoy).await;
        assert_served_by(&reply, "main");
        let mut received = servers.gpus.requests().pop().unwrap();
        assert_eq!(received.path, received_before.path);
        assert_eq!(received.header("host"), Some("gpus.internal"));
        assert_eq!(received.header("x-api-version"), Some("1.10"));
        received.headers.remove("accept-encoding");
        for (now, then) in
            [(&received.headers, &received_before.headers), (&reply.headers, &reply_before.headers)]
        {
            let ours = ["x-tokenclock-", "server-timing", header::ENVOY_ATTEMPT_COUNT];
            let mut theirs = steady(now);
            theirs.retain(|line| !ours.iter().any(|start| line.starts_with(start)));
            assert_eq!(theirs, steady(then), "{setup:?}");
        }
        assert_eq!(reply.header("x-envoy-upstream-service-time"), None);
        let logged = json!({ "code": 200, "path": "/v1/chat/completions", "route": "llm" });
        assert_eq!(their_log(&envoy, 6).await[5..], [logged], "{setup:?}");
    }
    Ok(())
}

#[tokio::test]
async fn each_key_reaches_only_its_own_cluster() -> Result<()> {
    let _seat = seats::one().await;
    let servers = Servers::start().await?;
    let new = Backend::start("new", Script::healthy(3, ms(1))).await?;
    servers.provider.play(Script::healthy(3, ms(1)));
    let mut file = file();
    file["backends"]["new"] = json!({ "url": format!("{}/team", new.url()) });
    let rule = |name| json!({ "name": name, "match": { "model": name }, "routing": { "prefer": [name], "fallback": [] } });
    file["rules"] = json!([rule("spare"), rule("new")]);
    for setup in [Setup::Held, Setup::Relay] {
        let envoy = servers.existing.start(&file, setup, &[]).await?;
        for (backend, server, path, host, keys) in [
            ("main", &servers.gpus, "", "gpus.internal", [Some("Bearer gpu-key"), None]),
            ("spare", &servers.provider, "", "provider.example", [None, Some("paid-key")]),
            ("new", &new, "/team", &*new.address().to_string(), [None, None]),
        ] {
            let call = Call::chat().path("/llm/chat/completions").model(backend);
            assert_served_by(&Client::loopback()?.send(envoy.url(), &call).await, backend);
            let received = server.requests().pop().unwrap();
            assert_eq!(received.path, format!("{path}/v1/chat/completions"));
            // HTTP/2, which the provider speaks, has no Host header.
            assert!(received.header("host").is_none_or(|got| got == host), "{received:?}");
            assert_eq!(["authorization", "x-api-key"].map(|name| received.header(name)), keys);
            assert_eq!(received.header("x-api-version"), Some("1.10"));
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_large_prompt_and_a_reset_are_handled_on_their_small_listener() -> Result<()> {
    let _seat = seats::one().await;
    let servers = Servers::start().await?;
    servers.provider.play(Script::healthy(3, ms(1)));
    let call = Call::chat().path("/llm/chat/completions").prompt("word ".repeat(100_000));
    for setup in [Setup::Held, Setup::TwoHops, Setup::Relay] {
        let envoy = servers.existing.start(&file(), setup, &[]).await?;
        servers.gpus.play_once(Script::new().role().wait(ms(100)).reset());
        let reply = Client::loopback()?.send(envoy.url(), &call).await;
        match setup {
            Setup::Held => assert_refused(&reply, 503, Outcome::UpstreamError),
            _ => assert_served_by(&reply, "spare"),
        }
    }
    Ok(())
}
