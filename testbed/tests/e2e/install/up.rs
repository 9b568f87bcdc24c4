//! `tokenclock up`, as a process.

use std::process::Stdio;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use tokenclock::client::{Call, Client};
use tokenclock::mock::{Backend, Script, ms};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader, Lines};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, ChildStderr, ChildStdout};

use super::{assert_refused, clients, finished, pools, printed, relay, tokenclock};
use crate::support::{content, seats};

struct Up {
    process: Child,
    url: String,
    attempts: Lines<BufReader<ChildStdout>>,
    notices: Lines<BufReader<ChildStderr>>,
    temporary: TempDir,
}

impl Up {
    async fn start(args: &[&str]) -> Result<Self> {
        let temporary = tempfile::tempdir()?;
        let mut command = tokenclock(["up", "--listen", "0"]);
        command.args(args).env("TMPDIR", temporary.path());
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let attempts = BufReader::new(process.stdout.take().context("no stdout")?).lines();
        let mut notices = BufReader::new(process.stderr.take().context("no stderr")?).lines();
        let greeting = line_with(&mut notices, "Listening on").await?;
        let url = greeting.split(' ').nth(2).context("no URL")?.to_owned();
        Ok(Self { process, url, attempts, notices, temporary })
    }

    /// Sends the signal, checks that nothing is left behind, and returns whether the exit was clean.
    async fn stop(mut self, signal: Signal) -> Result<bool> {
        kill(Pid::from_raw(self.process.id().context("it has ended")?.try_into()?), signal)?;
        let status = self.process.wait().await?;
        for _ in 0..300 {
            let listening =
                TcpStream::connect(self.url.trim_start_matches("http://")).await.is_ok();
            if !listening && self.temporary.path().read_dir()?.count() == 0 {
                return Ok(status.success());
            }
            tokio::time::sleep(ms(100)).await;
        }
        panic!("Envoy or its folder outlived `up` after {signal}");
    }
}

async fn line_with(
    lines: &mut Lines<BufReader<impl AsyncRead + Unpin>>,
    text: &str,
) -> Result<String> {
    let mut passed = String::new();
    while let Ok(Ok(Some(line))) = tokio::time::timeout(ms(120_000), lines.next_line()).await {
        if line.contains(text) {
            return Ok(line);
        }
        passed += &format!("{line}\n");
    }
    anyhow::bail!("no line has `{text}` in:\n{passed}")
}

#[tokio::test]
async fn a_failover_is_printed_and_logged_and_ctrl_c_ends_everything() -> Result<()> {
    let _seat = seats::one().await;
    let a = Backend::start("a", Script::silent()).await?;
    let b = Backend::start("b", Script::healthy(5, ms(5))).await?;
    let log = tempfile::NamedTempFile::new()?;
    let (preferred, log_path) = (format!("{}/v1", a.url()), log.path().to_string_lossy());
    let args = [
        "--prefer",
        &preferred,
        "--fallback",
        &b.url(),
        "--first-token",
        "1500ms",
        "--log",
        &log_path,
    ];
    let mut up = Up::start(&args).await?;

    let reply = Client::loopback()?.send(&up.url, &Call::chat()).await;

    assert!(reply.is_complete() && reply.backend() == Some("b"), "{reply:?}");
    assert_eq!(a.requests()[0].path, "/v1/chat/completions");
    let first = line_with(&mut up.attempts, "#1  a").await?;
    assert!(first.contains("first_token_timeout") && first.ends_with("retry on b"), "{first}");
    let second = line_with(&mut up.attempts, "#2  b").await?;
    assert!(second.contains(" ok ") && second.contains("5 tokens"), "{second}");
    assert!(up.stop(Signal::SIGINT).await?);
    assert_eq!(std::fs::read_to_string(&log)?.lines().count(), 2);
    Ok(())
}

#[tokio::test]
async fn a_continuation_and_a_hedge_are_printed_as_what_they_are() -> Result<()> {
    let _seat = seats::one().await;
    let a = Backend::start("a", relay::breaks()).await?;
    let b = Backend::start("b", relay::the_rest()).await?;
    let backends = ["--prefer", &a.url(), "--fallback", &b.url()];
    let options = ["--continuation", "continue_final_message", "--hedge", "700ms"];
    let mut up = Up::start(&[backends, options].concat()).await?;
    line_with(&mut up.notices, &format!("b = {}, continues by continue_final_message", b.url()))
        .await?;

    let reply = Client::loopback()?.send(&up.url, &Call::chat()).await;
    assert!(reply.is_complete() && content(&reply) == relay::WHOLE, "{reply:?}");
    let broken = line_with(&mut up.attempts, "#1  a").await?;
    assert!(broken.contains("upstream_error") && broken.ends_with("continued on b"), "{broken}");
    let rest = line_with(&mut up.attempts, "#2  b").await?;
    assert!(rest.contains(" ok ") && rest.contains("continuation by continue_final"), "{rest}");

    a.play(Script::silent());
    b.play(Script::healthy(5, ms(20)));
    let reply = Client::loopback()?.send(&up.url, &Call::chat()).await;
    assert!(reply.is_complete() && reply.backend() == Some("b"), "{reply:?}");
    let lost = line_with(&mut up.attempts, "#1  a").await?;
    assert!(lost.contains("superseded") && !lost.contains("retry"), "{lost}");
    let hedge = line_with(&mut up.attempts, "#2  b").await?;
    assert!(hedge.contains(" ok ") && hedge.contains(" hedge, "), "{hedge}");
    assert!(up.stop(Signal::SIGINT).await?);
    Ok(())
}

#[tokio::test]
async fn its_temporary_files_do_not_grow_and_no_timeline_is_lost() -> Result<()> {
    const CALLS: usize = 200;
    let _seat = seats::one().await;
    let a = Backend::start("a", Script::healthy(1, ms(1))).await?;
    let config = tempfile::NamedTempFile::new()?;
    std::fs::write(&config, "log: { timelines: all }")?;
    let config = config.path().to_string_lossy();
    let mut up = Up::start(&["--prefer", &a.url(), "--json", "--config", &config]).await?;
    let folder = up.temporary.path().read_dir()?.next().context("no folder")??.path();
    let size = || folder.read_dir()?.map(|file| Ok(file?.metadata()?.len())).sum::<Result<u64>>();
    let at_first = size()?;

    // Nothing reads `up` meanwhile, and these timelines are more than a pipe holds.
    let client = Client::loopback()?;
    for _ in 0..CALLS {
        assert!(client.send(&up.url, &Call::chat()).await.is_complete());
    }

    for _ in 0..CALLS {
        line_with(&mut up.attempts, r#""outcome":"ok""#).await?;
    }
    assert_eq!(size()?, at_first);
    assert!(up.stop(Signal::SIGTERM).await?);
    Ok(())
}

#[tokio::test]
async fn a_websocket_and_http_10_pass() -> Result<()> {
    let _seat = seats::one().await;
    let a = Backend::start("a", Script::silent()).await?;
    let up = Up::start(&["--prefer", &a.url()]).await?;
    clients::assert_websocket_passes(&up.url, &a).await?;
    clients::assert_http_10_is_guarded(&up.url, &a).await?;
    assert!(up.stop(Signal::SIGTERM).await?);
    Ok(())
}

#[tokio::test]
async fn envoy_ends_even_when_its_owner_is_killed() -> Result<()> {
    let _seat = seats::one().await;
    let a = Backend::start("a", Script::silent()).await?;
    assert!(!Up::start(&["--prefer", &a.url()]).await?.stop(Signal::SIGKILL).await?);
    Ok(())
}

#[tokio::test]
async fn saving_the_file_reloads_it_and_a_mistake_stops_nothing() -> Result<()> {
    let _seat = seats::one().await;
    let a = Backend::start("a", Script::healthy(1, ms(1))).await?;
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("config.yaml");
    let save = |text: &str| {
        std::fs::write(file.with_extension("new"), text)?;
        std::fs::rename(file.with_extension("new"), &file)
    };
    save("backends: { gpu: { model: first } }")?;
    let mut up = Up::start(&["--prefer", &a.url(), "--config", &file.to_string_lossy()]).await?;

    for (text, notice, model) in [
        ("backends: { gpu: { modle: second } }", "backends.gpu.modle", "first"),
        ("backends: { gpu: { model: second, http2: true } }", "needs a restart", "first"),
        (
            "{ backends: { gpu: {} }, routing: { steer_replicas: true } }",
            "needs a restart",
            "first",
        ),
        ("backends: { gpu: { model: second } }", "Reloaded", "second"),
    ] {
        save(text)?;
        line_with(&mut up.notices, notice).await?;
        assert!(Client::loopback()?.send(&up.url, &Call::chat()).await.is_complete());
        assert_eq!(a.requests().pop().context("no request")?.json()["model"], model);
    }
    assert!(up.stop(Signal::SIGTERM).await?);
    Ok(())
}

#[tokio::test]
async fn a_pool_shows_its_replicas_in_the_greeting_the_lines_and_the_status() -> Result<()> {
    let _seat = seats::one().await;
    let [good, bad] = pools::replicas().await;
    bad.play(Script::error(500));
    let file = tempfile::NamedTempFile::new()?;
    let backends = format!("backends: {{ a: {{ urls: ['{}', '{}'] }} }}", good.url(), bad.url());
    std::fs::write(&file, backends + "\nrouting: { probe_interval: 1m }")?;
    let mut up = Up::start(&["--config", &file.path().to_string_lossy()]).await?;
    let (good, bad) = (good.address().to_string(), bad.address().to_string());
    line_with(&mut up.notices, &format!("a = a pool of 2: {good}, {bad}")).await?;

    for index in 0..40 {
        let call = Call::chat().prompt(format!("Question {index}"));
        let reply = Client::loopback()?.send(&up.url, &call).await;
        assert!(reply.is_complete(), "{reply:?}");
    }

    let failed = line_with(&mut up.attempts, &format!("at {bad}")).await?;
    assert!(failed.ends_with("retry on a sibling"), "{failed}");
    let table = printed(&mut tokenclock(["status", &up.url])).await?;
    let json = printed(&mut tokenclock(["status", &up.url, "--json"])).await?;
    let json: serde_json::Value = serde_json::from_str(&json)?;
    let replicas = json["backends"][0]["replicas"].as_array().context("no replicas")?;
    for (address, state) in [(good, "healthy"), (bad, "loaded")] {
        let replica = replicas.iter().find(|it| it["address"] == address).context("not listed")?;
        let reason = replica["reason"].as_str().unwrap_or_default();
        assert_eq!((&replica["state"], reason.is_empty()), (&state.into(), state == "healthy"));
        let row = table.lines().find(|row| row.contains(&address)).context("no row")?;
        assert!(row.contains(state) && row.ends_with(reason), "{table}");
    }
    assert!(up.stop(Signal::SIGTERM).await?);
    Ok(())
}

#[tokio::test]
async fn a_status_path_that_would_show_replicas_to_the_network_gets_a_warning() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let pool = "backends: { a: { urls: ['http://127.0.0.1:1'] } }";
    for (text, listen, warns) in [
        (pool, "0.0.0.0:0", true),
        (pool, "0", false),
        (&format!("{pool}\nstatus_path: /secret"), "0.0.0.0:0", false),
        ("backends: { a: { url: 'http://127.0.0.1:1' } }", "0.0.0.0:0", false),
    ] {
        std::fs::write(&file, text)?;
        // `up` warns before it looks for Envoy.
        let mut command = tokenclock(["up", "--listen", listen, "--config"]);
        let said = finished(command.arg(file.path()).env("ENVOY", "/absent")).await?.stderr;
        assert_eq!(String::from_utf8(said)?.contains("replicas' addresses"), warns, "{text}");
    }
    Ok(())
}

#[tokio::test]
async fn mistakes_are_refused_before_envoy_starts() -> Result<()> {
    let taken = TcpListener::bind("127.0.0.1:0").await?;
    let address = taken.local_addr()?.to_string();
    let url = format!("http://{address}");
    let keyed = tempfile::NamedTempFile::new()?;
    std::fs::write(&keyed, "backends: { a: { api_key_env: TOKENCLOCK_TEST_UNSET } }")?;
    for (args, expected) in [
        (vec![], "--prefer"),
        (vec!["--prefer", &address], "is not an http or https URL"),
        (vec!["--prefer", &url, "--listen", &address], "choose another address with --listen"),
        (vec!["--prefer", &url, "--stall", "3"], "deadlines.stall"),
        (vec!["--prefer", &url, "--hedge", "soon"], "hedge.after"),
        (vec!["--prefer", &url, "--config", "absent.json"], "absent.json"),
        (vec!["--prefer", &url, "--config", &keyed.path().to_string_lossy()], "is not set"),
    ] {
        assert_refused(tokenclock(["up"]).args(args).env("ENVOY", "/absent"), &[expected]).await?;
    }
    Ok(())
}
