//! `tokenclock generate envoy`, and the files that it wrote into `envoy/`.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tokenclock::client::{Call, Client};
use tokenclock::envoy::{Envoy, Launch, Setup, binary, module};
use tokenclock::mock::{Backend, Script, ms};
use tokenclock_core::names::Outcome;
use tokio::process::Command;

use super::{assert_refused, printed, tokenclock};
use crate::support::seats;

const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../envoy");

/// `generate envoy`, run in `folder` on this file.
pub fn generate(folder: &Path, file: &Value, options: &[&str]) -> Result<Command> {
    fs::write(folder.join("backends.json"), file.to_string())?;
    let mut command = tokenclock(["generate", "envoy", "backends.json"]);
    command.args(options).current_dir(folder);
    Ok(command)
}

pub async fn boot(command: &mut Command) -> Result<Envoy> {
    Envoy::start_raw(&serde_norway::from_str(&printed(command).await?)?, &Launch::default()).await
}

#[tokio::test]
async fn the_shipped_files_are_current_and_envoy_accepts_them() -> Result<()> {
    let _seat = seats::one().await;
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("module.wasm"), module::bytes()?)?;
    fs::write(folder.path().join("ca.pem"), rcgen::generate_simple_self_signed([])?.cert.pem())?;
    for setup in Setup::ALL_GUARDED.map(Setup::as_str) {
        let shipped = fs::read_to_string(format!("{SHIPPED}/{setup}.yaml"))?;
        let mut command = tokenclock(["generate", "envoy", "backends.yaml", "--setup", setup]);
        assert!(
            printed(command.current_dir(SHIPPED)).await? == shipped,
            "run `make envoy-files` for {setup}.yaml"
        );

        let local = shipped.replace("/etc/envoy/tokenclock.wasm", "module.wasm");
        fs::write(
            folder.path().join("envoy.yaml"),
            local.replace("/etc/ssl/certs/ca-certificates.crt", "ca.pem"),
        )?;
        // Validation opens no port and looks up no name.
        let mut validate = Command::new(binary::find().await?);
        validate.args(["--mode", "validate", "--config-path", "envoy.yaml"]).current_dir(&folder);
        assert!(printed(&mut validate).await?.contains("OK"));
    }
    Ok(())
}

#[tokio::test]
async fn each_set_up_gives_what_it_promises_for_a_backend_that_stops_after_its_headers()
-> Result<()> {
    let _seat = seats::one().await;
    let a = Backend::start("a", Script::new().role().hang()).await?;
    let b = Backend::start("b", Script::healthy(3, ms(1))).await?;
    let file = json!({
        "backends": { "a": { "url": a.url() }, "b": { "url": b.url() } },
        "deadlines": { "first_token": "1500ms" },
        "retry": { "max_attempts": 2 },
        "proxy": { "listen": "127.0.0.1:0" },
    });
    let folder = tempfile::tempdir()?;
    for (setup, status, reason) in [
        ("drop-in", 200, Some(Outcome::FirstTokenTimeout)),
        ("held", 504, Some(Outcome::FirstTokenTimeout)),
        ("two-hops", 200, None),
    ] {
        let options = ["--setup", setup, "--write-module", "filter.wasm"];
        let envoy = boot(&mut generate(folder.path(), &file, &options)?).await?;
        let reply = Client::loopback()?.send(envoy.url(), &Call::chat()).await;
        assert_eq!((reply.status, reply.reason()), (Some(status), reason), "{setup}: {reply:?}");
        assert_eq!(reply.is_complete(), setup == "two-hops");
        assert_eq!(envoy.wait_for_timelines(1).await?[0].outcome, "first_token_timeout");
    }
    assert_eq!(b.counts().requests, 1);
    Ok(())
}

#[tokio::test]
async fn no_timeout_of_envoys_ends_a_hold_of_hours() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let slow = json!({ "first_token": "2h", "total": "3h" });
    let file = json!({
        "backends": { "a": { "url": "http://127.0.0.1:1" } },
        "rules": [{ "name": "slow", "match": { "class": "batch" }, "deadlines": slow }],
    });
    for setup in ["held", "two-hops", "relay"] {
        let bootstrap = printed(&mut generate(folder.path(), &file, &["--setup", setup])?).await?;
        assert!(bootstrap.contains("stream_idle_timeout: 10860s"), "{bootstrap}");
        fs::write(folder.path().join("envoy.yaml"), bootstrap)?;
        let mut check = tokenclock(["check", "--envoy", "--strict", "envoy.yaml"]);
        assert!(printed(check.current_dir(&folder)).await?.ends_with("No known trap.\n"));
    }
    Ok(())
}

#[tokio::test]
async fn generating_again_reloads_a_proxy_with_a_filter_file() -> Result<()> {
    let _seat = seats::one().await;
    let a = Backend::start("a", Script::healthy(1, ms(1))).await?;
    let folder = tempfile::tempdir()?;
    let with_cap = |cap: Value| {
        let file = json!({ "backends": { "a": { "url": a.url() } }, "max_output_tokens": cap, "proxy": { "listen": "127.0.0.1:0" } });
        generate(
            folder.path(),
            &file,
            &["--filter-file", "filter.yaml", "--write-module", "filter.wasm"],
        )
    };
    let envoy = boot(&mut with_cap(json!(7))?).await?;
    let cap_in_force = async || {
        assert!(
            Client::loopback()?
                .send(envoy.url(), &Call::chat().set("max_tokens", 100))
                .await
                .is_complete()
        );
        anyhow::Ok(a.requests().pop().map(|request| request.json()["max_tokens"].clone()))
    };
    assert_eq!(cap_in_force().await?, Some(json!(7)));

    let running = fs::read(folder.path().join("filter.yaml"))?;
    assert_refused(&mut with_cap(json!("many"))?, &["max_output_tokens"]).await?;
    assert_eq!(fs::read(folder.path().join("filter.yaml"))?, running);

    printed(&mut with_cap(json!(9))?).await?;
    for _ in 0..300 {
        if cap_in_force().await? == Some(json!(9)) {
            return Ok(());
        }
        tokio::time::sleep(ms(100)).await;
    }
    panic!("the new file was never read");
}

#[tokio::test]
async fn a_bad_file_is_refused_with_the_path_of_its_key() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let a = json!({ "a": { "url": "http://127.0.0.1:8000" } });
    for (file, expected) in [
        (json!({}), "backends: expected at least one"),
        (json!({ "backends": { "a": {} } }), "backend a: it needs a `url`"),
        (json!({ "backends": { "a": { "url": 8000 } } }), "backends.a.url"),
        (
            json!({ "backends": { "a": { "url": "http://127.0.0.1", "slots": 1 } } }),
            "backends.a.slots",
        ),
        (json!({ "backends": { "a": { "url": "http://127.0.0.1", "key": "K" } } }), "api_key_env"),
        (json!({ "backends": a, "deadlines": { "stall": 3 } }), "deadlines.stall"),
        (json!({ "backends": a, "proxy": { "on_failure": "ajar" } }), "proxy.on_failure"),
        (
            json!({ "backends": a, "rules": [{ "name": "r", "match": { "model": "m" }, "routing": { "prefer": ["z"] } }] }),
            "rules[0].routing.prefer",
        ),
    ] {
        assert_refused(&mut generate(folder.path(), &file, &[])?, &["backends.json", expected])
            .await?;
    }
    Ok(())
}
