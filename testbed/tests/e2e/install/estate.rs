//! What `generate` does for several models and a provider: its keys, its buffers and its headers.

use std::path::Path;

use anyhow::Result;
use tokenclock::envoy::{Envoy, Launch};

use super::generate::generate;
use super::{assert_refused as assert_command_refused, finished, printed, tokenclock};
use crate::support::*;

const MAX_REQUEST_SIZE: usize = 32 << 20;

async fn start(folder: &Path, file: &Value, options: &[&str]) -> Result<Envoy> {
    let mut file = file.clone();
    file["proxy"] = json!({"listen": "127.0.0.1:0"});
    let mut command = generate(folder, &file, options)?;
    let bootstrap = printed(command.args(["--write-module", "filter.wasm"])).await?;
    let launch = Launch { env: vec![("B_KEY".into(), "key".into())], ..Launch::default() };
    seats::in_turn(Envoy::start_raw(&serde_norway::from_str(&bootstrap)?, &launch)).await
}

/// The settings that `check` shows, and its warnings.
async fn checked(file: &Value, setup: &str) -> Result<(Value, String)> {
    let input = tempfile::NamedTempFile::new()?;
    std::fs::write(&input, file.to_string())?;
    let output =
        finished(tokenclock(["check", "--json", "--setup", setup]).arg(input.path())).await?;
    Ok((serde_json::from_slice(&output.stdout)?, String::from_utf8(output.stderr)?))
}

/// A call with every kind of header that a provider must not see, and one that it may.
pub fn call_with_internal_headers() -> Call {
    let names =
        ["x-tenant", "forwarded", "x-real-ip", "openai-organization", "openai-project", "x-own"];
    let call = Call::chat().header("x-forwarded-for", "10.1.2.3").header(header::BUDGET, "20s");
    names.into_iter().fold(call, |call, name| call.header(name, "secret"))
}

/// The names of the headers that a backend last received, but for HTTP's own.
pub fn last_headers(backend: &Backend) -> Vec<String> {
    let usual = [
        "host",
        "accept",
        "accept-encoding",
        "content-type",
        "content-length",
        "user-agent",
        "transfer-encoding",
        "x-request-id",
    ];
    let request = backend.requests().pop().unwrap();
    let mut names = Vec::from_iter(request.headers.keys().map(|name| name.to_string()));
    names.retain(|name| !usual.contains(&name.as_str()));
    names.sort();
    names
}

#[tokio::test]
async fn a_provider_gets_no_internal_header() -> Result<()> {
    let _seat = seats::one().await;
    let a = Backend::start("a", healthy()).await?;
    let b = Backend::start("b", healthy()).await?;
    let c = Backend::start("c", healthy()).await?;
    let to = |name| json!({"match": {"headers": {"accept": name}}, "routing": {"prefer": [name], "fallback": ["a"]}});
    let file = json!({
        "backends": {
            "a": {"url": a.url()},
            "b": {"url": format!("{}/team/v1", b.url()), "api_key_env": "B_KEY", "headers": {"openai-project": "ours"}},
            "c": {"url": c.url(), "remove_headers": ["X-*"], "http2": true},
        },
        "admission": {"tenant_header": "x-tenant"},
        "rules": [to("b"), to("c")],
    });
    let (folder, client) = (tempfile::tempdir()?, Client::loopback()?);
    for setup in Setup::GUARDED {
        let envoy = start(folder.path(), &file, &["--setup", setup.as_str()]).await?;
        let call = |to| call_with_internal_headers().header("accept", to);
        for name in ["a", "b", "c"] {
            assert_served_by(&client.send(envoy.url(), &call(name)).await, name);
        }
        assert!(last_headers(&a).contains(&"x-tenant".into()));
        assert_eq!(last_headers(&b), ["authorization", "openai-project", "x-own"], "{setup:?}");
        assert_eq!(b.requests().pop().unwrap().header("openai-project"), Some("ours"));
        assert_eq!(last_headers(&c), ["forwarded", "openai-organization", "openai-project"]);

        // Envoy's reply to a reset behind held headers needs some of those that were removed.
        if setup.holds_headers() {
            b.play_once(Script::new().headers().wait(ms(50)).reset());
            let reply = client.send(envoy.url(), &call("b")).await;
            let expected = if setup == Setup::Held { (503, "b") } else { (200, "a") };
            assert_eq!(reply.status.zip(reply.backend()), Some(expected), "{reply:?}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_bad_name_to_remove_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for name in ["*", "x y", "x-*-id", "Host", "content-*"] {
        let file =
            json!({"backends": {"a": {"url": "http://127.0.0.1:1", "remove_headers": [name]}}});
        assert_command_refused(
            &mut generate(folder.path(), &file, &[])?,
            &["remove_headers", name],
        )
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_backend_that_envoy_has_no_route_for_is_not_served_by_another() -> Result<()> {
    let _seat = seats::one().await;
    let (a, b) = (Backend::start("a", healthy()).await?, Backend::start("b", healthy()).await?);
    let mut file = json!({"backends": {"a": {"url": a.url()}, "b": {"url": b.url()}}});
    let (folder, options) = (tempfile::tempdir()?, ["--filter-file", "filter.yaml"]);
    let envoy = start(folder.path(), &file, &options).await?;

    file["backends"]["new"] = json!({"url": a.url()});
    file["routing"] = json!({"prefer": ["new"], "fallback": ["b"]});
    let mut again = generate(folder.path(), &file, &options)?;
    let said =
        String::from_utf8(finished(again.args(["--write-module", "filter.wasm"])).await?.stderr)?;
    assert!(said.contains("backend new is new") && said.contains("needs a restart"), "{said}");
    let reloads = "extension_config_discovery.http_filter.tokenclock.update_success";
    let reloaded = async {
        while envoy.stats().await.unwrap()[reloads] < 2 {
            sleep(ms(50)).await;
        }
    };
    tokio::time::timeout(secs(60), reloaded).await?;

    let reply = Client::loopback()?.send(envoy.url(), &Call::chat()).await;
    assert_served_by(&reply, "b");
    assert_eq!((reply.attempts(), a.counts().requests), (Some(2), 0));
    Ok(())
}

#[tokio::test]
async fn the_largest_request_is_routed_by_a_model_at_its_end() -> Result<()> {
    let _seat = seats::one().await;
    let (a, b) = (Backend::start("a", healthy()).await?, Backend::start("b", healthy()).await?);
    let file = json!({
        "backends": {"a": {"url": a.url()}, "b": {"url": b.url(), "model": "renamed"}},
        "rules": [{"match": {"model": "coder"}, "routing": {"prefer": ["b"]}}],
    });
    let (start_of_body, end) =
        (r#"{"stream":true,"messages":[{"role":"user","content":""#, r#""}],"model":"coder"}"#);
    let prompt = "x".repeat(MAX_REQUEST_SIZE - start_of_body.len() - end.len());
    let body = bytes::Bytes::from([start_of_body, &prompt, end].concat());
    let folder = tempfile::tempdir()?;
    for setup in ["held", "two-hops"] {
        let envoy = start(folder.path(), &file, &["--setup", setup]).await?;
        for (http2, chunked) in [(false, false), (false, true), (true, false), (true, true)] {
            let client = tokenclock::http::loopback_builder().timeout(secs(120));
            let client = if http2 { client.http2_prior_knowledge() } else { client }.build()?;
            let stream = futures_util::stream::iter([Ok::<_, std::io::Error>(body.clone())]);
            let request = client.post(format!("{}/v1/chat/completions", envoy.url()));
            let request = request.header("content-type", "application/json").body(match chunked {
                true => reqwest::Body::wrap_stream(stream),
                false => body.clone().into(),
            });
            let reply = tokenclock::client::time(request, &Call::chat()).await;
            assert!(reply.is_complete(), "{setup}, HTTP/2 {http2}, chunked {chunked}: {reply:?}");
            let received = b.requests().pop().unwrap().body;
            assert!(received.len() > prompt.len() && received.ends_with(br#""model":"renamed"}"#));
        }
    }
    assert_eq!((a.counts().requests, b.counts().requests), (0, 8));
    Ok(())
}

#[tokio::test]
async fn a_reload_holds_no_more_than_the_running_envoy_was_made_for() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut file = json!({"backends": {"a": {"url": "http://127.0.0.1:1"}}});
    let run = async |file: &Value, setup| {
        let mut command = generate(folder.path(), file, &["--filter-file", "filter.yaml"])?;
        let said = String::from_utf8(finished(command.args(["--setup", setup])).await?.stderr)?;
        let filter = std::fs::read_to_string(folder.path().join("filter.yaml"))?;
        anyhow::Ok((filter.contains("max_request_size"), said))
    };
    // Like the release's, this file has no `max_request_size`.
    assert_eq!(run(&file, "drop-in").await?, (false, String::new()));
    let (written, said) = run(&file, "held").await?;
    assert!(!written && said.contains("then write `max_request_size: 32MiB`"), "{said}");
    file["max_request_size"] = json!("32MiB");
    let (written, said) = run(&file, "held").await?;
    assert!(written && said.contains("max_request_size has grown"), "{said}");
    assert_eq!(run(&file, "held").await?, (true, String::new()));
    Ok(())
}

#[tokio::test]
async fn check_names_each_limit_below_max_request_size() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file =
        json!({"backends": {"a": {"url": "http://127.0.0.1:1"}}, "max_request_size": "63MiB"});
    for (setup, key, mebibytes) in [
        ("held", "per_connection_buffer_limit_bytes", 64),
        ("held", "request_body_buffer_limit", 128),
        ("two-hops", "initial_stream_window_size", 64),
    ] {
        let bootstrap = printed(&mut generate(folder.path(), &file, &["--setup", setup])?).await?;
        let lowered = bootstrap
            .replace(&format!("{key}: {}", mebibytes << 20), &format!("{key}: {}", 2 << 20));
        std::fs::write(folder.path().join("envoy.yaml"), lowered)?;
        let mut check = tokenclock(["check", "--envoy", "envoy.yaml"]);
        let report = String::from_utf8(finished(check.current_dir(&folder)).await?.stdout)?;
        let expected = format!("{key}` is 2 MiB, below the filter's `max_request_size` of 63 MiB");
        assert!(report.contains(&expected), "{report}");
        assert_eq!(report.matches("[buffer-limit]").count(), 1, "{report}");
    }
    Ok(())
}

#[tokio::test]
async fn check_shows_what_generate_adds_to_a_file_of_backends() -> Result<()> {
    let url = "http://127.0.0.1:1";
    let to_b = |model| json!({"match": {"model": model}, "routing": {"prefer": ["b"]}});
    let mut file = json!({
        "backends": {"a": {"url": url, "model": "chat"}, "b": {"url": url, "api_key_env": "B_KEY"}},
        "rules": [to_b("coder")],
    });
    let added = |shown: &Value| {
        let rule = &shown["rules"][1];
        json!([
            rule["retry"]["max_attempts"],
            rule["routing"]["when_observing"],
            shown["backends"]["b"]["own_key"],
            shown["max_request_size"],
            shown["models"],
        ])
    };
    let (shown, said) = checked(&file, "two-hops").await?;
    assert_eq!(
        (added(&shown), &*said),
        (json!([3, "preferred", true, "32MiB", ["chat", "coder"]]), "")
    );
    let (shown, said) = checked(&file, "drop-in").await?;
    assert_eq!(added(&shown), json!([1, "preferred", true, null, []]));
    assert!(said.contains("rules[0].routing needs held headers"), "{said}");

    file["rules"] = json!([to_b("code*"), to_b("coder")]);
    let (_, said) = checked(&file, "held").await?;
    assert!(said.contains("leaves out `code*`") && said.contains("rule-2 never applies"), "{said}");
    // A list without a's model would hide it.
    file["backends"]["a"] = json!({"url": url});
    let (shown, said) = checked(&file, "held").await?;
    assert!(shown["models"] == json!([]) && said.contains("no model of backend a"), "{said}");

    file["backends"]["b"]["own_key"] = json!(false);
    let own = json!({"routing": {"when_observing": "envoy_route"}, "max_request_size": "2MiB", "models": ["m"], "rules": [to_b("m")]});
    tokenclock::envoy::document::extend(&mut file, own);
    let (shown, said) = checked(&file, "held").await?;
    assert_eq!((added(&shown), &*said), (json!([1, "envoy_route", false, "2MiB", ["m"]]), ""));
    Ok(())
}
