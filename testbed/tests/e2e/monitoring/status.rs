//! `tokenclock status`.

use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::install::{assert_refused, printed, tokenclock};
use crate::support::{
    Backend, Call, Scenario, Script, Value, healthy, json, ms, secs, wait_for_in_flight,
};

fn squeezed(row: &str) -> String {
    Vec::from_iter(row.split_whitespace()).join(" ")
}

#[tokio::test]
async fn status_shows_slots_and_follows_a_backend_that_fails() -> Result<()> {
    let config =
        json!({"backends": {"a": {"max_concurrent": 4}}, "routing": {"probe_interval": "1m"}});
    let rig = Scenario::new(Script::healthy(3000, ms(20))).config(config).start().await;
    let stream = rig.spawn(&Call::chat());
    wait_for_in_flight(&rig.a, 1).await;
    let address = rig.envoy.url().trim_start_matches("http://");
    let table = printed(&mut tokenclock(["status", address])).await?;
    let rows = Vec::from_iter(table.lines().map(squeezed));
    assert_eq!(rows[0], concat!("tokenclock ", env!("CARGO_PKG_VERSION"), ", 0 queued"));
    assert!(rows[2].starts_with("a 1/4 default healthy 100%"), "{table}");
    assert_eq!(rows[3], "b 0 default healthy 100% - - -");

    let mut command = tokenclock(["status", address, "--watch", "--interval", "50ms"]);
    let mut watch = command.stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut wait_for = async |start: &str| -> Result<()> {
        let next = async {
            while !squeezed(&lines.next_line().await?.context("it ended")?).starts_with(start) {}
            Ok(())
        };
        tokio::time::timeout(secs(30), next).await.context(format!("no row {start}"))?
    };
    wait_for("a 1/4 default healthy").await?;
    stream.abort();
    rig.a.play(Script::error(500));
    rig.calls(&Call::chat(), 4, 1).await;
    wait_for("a 0/4 default loaded: failures 0%").await?;
    rig.stop();
    wait_for("error: no answer from").await?;

    let pid = nix::unistd::Pid::from_raw(watch.id().unwrap().try_into()?);
    nix::sys::signal::kill(pid, nix::sys::signal::SIGINT)?;
    assert!(watch.wait().await?.success());
    Ok(())
}

#[tokio::test]
async fn json_is_the_filters_own_answer_and_a_line_for_each_change() -> Result<()> {
    let status = json!({"version": "9.0.0", "backends": [], "newer": true});
    let server = Backend::start("a", Script::new().json(&status)).await?;
    let once = printed(&mut tokenclock(["status", &server.url(), "--json"])).await?;
    assert_eq!(serde_json::from_str::<Value>(&once)?, status);

    let mut command = tokenclock(["status", &server.url(), "--json", "-w", "--interval", "10ms"]);
    let mut watch = command.stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut next = async || -> Result<Value> {
        let line = tokio::time::timeout(secs(30), lines.next_line()).await??;
        Ok(serde_json::from_str(&line.context("it ended")?)?)
    };
    assert_eq!(next().await?, status);
    server.wait_until(|counts| counts.requests > 5).await?;
    server.stop().await;
    assert!(next().await?["error"].is_string());
    Ok(())
}

#[tokio::test]
async fn status_says_why_it_has_nothing_to_show() -> Result<()> {
    let server = Backend::start("a", healthy()).await?;
    for (script, cause) in [
        (Script::error(404), r#""status_path": "/tokenclock/status""#),
        (Script::new().json(&json!({"object": "list"})), "not with the filter's status"),
        (Script::error(401), "--header"),
    ] {
        server.play(script);
        assert_refused(&mut tokenclock(["status", &server.url(), "-H", "x-key: 1"]), &[cause])
            .await?;
    }
    assert_eq!(server.requests()[0].header("x-key"), Some("1"));
    server.stop().await;
    assert_refused(&mut tokenclock(["status", &server.url(), "--watch"]), &["no answer from"]).await
}
