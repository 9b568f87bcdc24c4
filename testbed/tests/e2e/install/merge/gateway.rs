//! A gateway with CORS, external authorization, a compressor, a web site, and a pool that hashes.

use super::super::relay::{WHOLE, breaks, the_rest};
use super::*;

struct Servers {
    authz: Backend,
    site: Backend,
    replicas: [Backend; 2],
    spare: Backend,
    existing: Existing,
}

impl Servers {
    async fn start() -> Result<Self> {
        let authz = Backend::start("authz", Script::new()).await?;
        authz.play_with(|request| match request.header("x-api-key") {
            Some("good") => Script::new().header("x-tenant", "blue").body(""),
            _ => Script::new().status(403).body("who are you?"),
        });
        let site = Backend::start("site", web_page()).await?;
        let answer = || Script::healthy(3, ms(1));
        let replicas =
            [Backend::start("one", answer()).await?, Backend::start("two", answer()).await?];
        let spare = Backend::start("spare", answer()).await?;
        let existing = Existing::serving("gateway.yaml", &[(27201, &authz), (27202, &site)])?;
        let endpoint = |replica: &Backend| {
            let socket = json!({ "address": "127.0.0.1", "port_value": replica.address().port() });
            json!({ "endpoint": { "address": { "socket_address": socket } } })
        };
        let endpoints = json!({ "resources": [{
            "@type": "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
            "cluster_name": "vllm-main",
            "endpoints": [{ "lb_endpoints": replicas.each_ref().map(endpoint) }],
        }] });
        existing.supply("endpoints.yaml", &endpoints.to_string())?;
        Ok(Self { authz, site, replicas, spare, existing })
    }

    fn file(&self) -> Value {
        json!({
            "backends": {
                "main": { "cluster": "vllm-main" },
                "spare": { "url": format!("{}/team/v1", self.spare.url()), "api_key_env": "SPARE_KEY" },
            },
            "status_path": "/tokenclock/status",
        })
    }

    fn served(&self) -> [usize; 2] {
        self.replicas.each_ref().map(|replica| replica.counts().requests)
    }

    /// The filter learns a pool's hosts from the calls that it leaves to Envoy. Gives their number.
    async fn until_both_are_known(&self, envoy: &Envoy) -> Result<usize> {
        let client = Client::loopback()?;
        for sent in 1..1000 {
            let call = call().header("x-session-id", format!("early-{sent}"));
            assert_served_by(&client.send(envoy.url(), &call).await, "main");
            if !self.served().contains(&0) {
                return Ok(envoy.wait_for_timelines(sent).await?.len());
            }
        }
        panic!("one replica has served every session");
    }

    /// Requests that are not for the filter, and the lines that they leave in the log.
    async fn other_traffic(&self, envoy: &Envoy) -> Result<Vec<Value>> {
        let (client, url) = (plain_client()?, |path| format!("{}{path}", envoy.url()));
        let preflight = client.request(hyper::Method::OPTIONS, url("/v1/chat/completions"));
        let mut seen = Vec::new();
        for request in [
            client.get(url("/")).header("x-api-key", "good").header("accept-encoding", "gzip"),
            // It looks like an LLM call, but is the site's.
            client.post(url("/api/chat")).header("x-api-key", "good").body(Call::chat().payload()),
            client.post(url("/v1/chat/completions")).body(Call::chat().payload()),
            preflight
                .header("origin", self.site.url())
                .header("access-control-request-method", "POST"),
        ] {
            seen.push(exchange(request, &self.site).await?);
        }
        for mut line in their_log(envoy, seen.len()).await {
            ["ts", "ms", "rid"].iter().for_each(|key| line[key] = Value::Null);
            seen.push(line);
        }
        Ok(seen)
    }
}

fn call() -> Call {
    Call::chat().header("x-api-key", "good")
}

#[tokio::test]
async fn other_traffic_is_served_and_logged_as_before_and_calls_are_guarded() -> Result<()> {
    let _seat = seats::one().await;
    let servers = Servers::start().await?;
    let before = servers.other_traffic(&servers.existing.start_unchanged().await?).await?;
    let statuses: Vec<_> = before[..4].iter().map(|seen| seen["status"].clone()).collect();
    assert_eq!(statuses, [200, 200, 403, 200]);

    for setup in Setup::ALL_GUARDED {
        let envoy = servers.existing.start(&servers.file(), setup, &[]).await?;
        let mut expected = before.clone();
        // The refused call and the preflight matched the guarded route, which now leads inside.
        for line in expected[6..].iter_mut().filter(|_| setup.has_two_hops()) {
            assert_eq!(line["cluster"], "vllm-main");
            line["cluster"] = json!("tokenclock_inner");
        }
        assert_eq!(servers.other_traffic(&envoy).await?, expected, "{setup:?}");

        let asked = servers.authz.counts().requests;
        let call = call().header("origin", servers.site.url()).header(header::BACKEND, "spare");
        let reply = Client::loopback()?.send(envoy.url(), &call).await;
        assert_served_by(&reply, "main");
        assert_eq!(reply.header("access-control-allow-origin"), Some(&*servers.site.url()));
        assert_eq!(reply.header(header::REPLICA), None);
        assert_eq!(servers.authz.counts().requests, asked + 1);
        let received =
            servers.replicas.iter().flat_map(Backend::requests).max_by_key(|it| it.arrived);
        assert_eq!(received.unwrap().header("x-tenant"), Some("blue"));
        assert_eq!(their_log(&envoy, 5).await[4]["tenant"], "blue");
        let timelines = envoy.wait_for_timelines(1).await?;
        assert_eq!((timelines.len(), &*timelines[0].outcome), (1, "ok"), "{setup:?}");

        let status = plain_client()?.get(format!("{}/tokenclock/status", envoy.url()));
        assert_eq!(status.try_clone().unwrap().send().await?.status(), 403);
        assert!(status.header("x-api-key", "good").send().await?.text().await?.contains("spare"));
    }
    assert_eq!(servers.spare.counts().requests, 0);
    Ok(())
}

#[tokio::test]
async fn a_call_with_several_attempts_is_authorized_and_logged_once() -> Result<()> {
    let _seat = seats::one().await;
    for setup in [Setup::TwoHops, Setup::Relay] {
        let servers = Servers::start().await?;
        servers.replicas.iter().for_each(|replica| replica.play(Script::error(500)));
        let mut file = servers.file();
        file["retry"] = json!({ "max_attempts": 5 });
        let envoy = servers.existing.start(&file, setup, &[]).await?;

        let reply = Client::loopback()?.send(envoy.url(), &call()).await;

        assert_served_by(&reply, "spare");
        let attempts = reply.attempts().unwrap() as usize;
        assert_eq!(servers.served().iter().sum::<usize>(), attempts - 1, "Envoy retried by itself");
        assert_eq!(envoy.wait_for_timelines(attempts).await?.len(), attempts);
        assert_eq!((servers.authz.counts().requests, their_log(&envoy, 1).await.len()), (1, 1));
        let received = &servers.spare.requests()[0];
        assert_eq!(received.path, "/team/v1/chat/completions");
        assert_eq!(received.header("authorization"), Some("Bearer spare-key"));
        assert_eq!(received.header("x-api-key"), None);
    }
    Ok(())
}

#[tokio::test]
async fn the_relay_continues_an_answer_behind_their_compressor() -> Result<()> {
    let _seat = seats::one().await;
    let servers = Servers::start().await?;
    servers.replicas.iter().for_each(|replica| replica.play(breaks()));
    servers.spare.play(the_rest());
    let mut file = servers.file();
    file["backends"]["spare"]["continuation"] = json!("continue_final_message");
    let envoy =
        servers.existing.start(&file, Setup::Relay, &["--filter-file", "filter.yaml"]).await?;

    let reply =
        Client::loopback()?.send(envoy.url(), &call().header("accept-encoding", "gzip")).await;

    assert!(reply.is_complete() && content(&reply) == WHOLE, "{reply:?}");
    assert_eq!((servers.authz.counts().requests, their_log(&envoy, 1).await.len()), (1, 1));
    Ok(())
}

#[tokio::test]
async fn a_session_stays_on_its_replica_with_or_without_steering() -> Result<()> {
    let _seat = seats::one().await;
    for (setup, steers) in [(Setup::Held, true), (Setup::Relay, true), (Setup::Relay, false)] {
        let servers = Servers::start().await?;
        let mut file = servers.file();
        if !steers {
            file["routing"] = json!({ "steer_replicas": false });
        }
        let always = ["--setup", setup.as_str(), "--write-module", "filter.wasm"];
        servers
            .existing
            .write("merged.yaml", &servers.existing.merge(&file, &always).await?.bootstrap)?;
        let envoy = servers.existing.start_file("merged.yaml").await?;
        let early = servers.until_both_are_known(&envoy).await?;
        let (client, before) = (Client::loopback()?, servers.served());
        for turn in 0..20 {
            let call = call().header("x-session-id", "mine").prompt(turn.to_string());
            assert_served_by(&client.send(envoy.url(), &call).await, "main");
        }
        let after = servers.served();
        assert!(after[0] == before[0] || after[1] == before[1], "{setup:?}: {before:?} {after:?}");
        let last = envoy.wait_for_timelines(early + 20).await?.pop().unwrap();
        assert_eq!(last.replica_choice.as_deref() == Some("conversation"), steers, "{last:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_replica_that_refuses_or_fails_costs_no_call_and_no_fallback() -> Result<()> {
    let _seat = seats::one().await;
    for (setup, refuses) in [(Setup::Held, true), (Setup::Relay, true), (Setup::Relay, false)] {
        let servers = Servers::start().await?;
        let envoy = servers.existing.start(&servers.file(), setup, &[]).await?;
        let early = servers.until_both_are_known(&envoy).await?;
        if refuses {
            servers.replicas[0].stop().await;
        } else {
            servers.replicas[0].play(Script::error(500));
        }
        let client = Client::loopback()?;
        for session in 0..30 {
            let call = call().header("x-session-id", session.to_string());
            assert_served_by(&client.send(envoy.url(), &call).await, "main");
        }
        // Without a front hop it is Envoy that retries, unseen by the filter.
        if !setup.has_two_hops() {
            continue;
        }
        let dead = servers.replicas[0].address().to_string();
        let timelines = envoy.wait_for_timelines(early + 30).await?;
        let on_dead: Vec<_> =
            timelines[early..].iter().filter(|it| it.replica.as_ref() == Some(&dead)).collect();
        assert!(!on_dead.is_empty() && on_dead.iter().all(|it| it.outcome != "ok"), "{on_dead:?}");
    }
    Ok(())
}
