//! The relay as `generate envoy` writes it.

use std::fs;
use std::path::Path;

use anyhow::Result;
use tokenclock::envoy::{self, Envoy, Launch, Spec, bootstrap, document, module};

use super::generate::{boot, generate};
use super::{finished, printed, tokenclock};
use crate::support::*;

/// What [`breaks`] and [`the_rest`] say together.
pub const WHOLE: &str = "One two three four";

pub fn breaks() -> Script {
    Script::new().role().text("One").text(" two").wait(ms(100)).reset()
}

pub fn the_rest() -> Script {
    Script::new().role().text(" three").text(" four").finish()
}

/// The bootstrap and the warnings.
async fn generated(folder: &Path, file: &Value, options: &[&str]) -> Result<(String, String)> {
    let output = finished(&mut generate(folder, file, options)?).await?;
    let warnings = String::from_utf8(output.stderr)?;
    assert!(output.status.success(), "{warnings}");
    Ok((String::from_utf8(output.stdout)?, warnings))
}

#[tokio::test]
async fn a_file_with_a_continuation_gets_a_relay_that_continues_and_has_no_trap() -> Result<()> {
    let _seat = seats::one().await;
    let (a, b) = (Backend::start("a", breaks()).await?, Backend::start("b", the_rest()).await?);
    let file = json!({
        "backends": {
            "a": { "url": a.url() },
            "b": { "url": b.url(), "continuation": "continue_final_message" },
        },
        "proxy": { "listen": "127.0.0.1:0" },
    });
    let folder = tempfile::tempdir()?;
    let options = ["--filter-file", "filter.yaml", "--write-module", "filter.wasm"];
    let envoy = boot(&mut generate(folder.path(), &file, &options)?).await?;

    let call = Call::chat().header(header::RELAY, "from the client");
    let reply = Client::loopback()?.send(envoy.url(), &call).await;

    assert!(reply.is_complete() && content(&reply) == WHOLE, "{reply:?}");
    for request in a.requests().iter().chain(&b.requests()) {
        assert_eq!(request.header(header::RELAY), None);
    }
    for name in ["tokenclock_extra_attempts_total{", "tokenclock_repeated_prompt_tokens_total{"] {
        envoy.wait_for_metric(&[name, r#"kind="continuation""#]).await?;
    }
    fs::write(folder.path().join("dump.json"), envoy.admin("/config_dump").await?)?;
    let mut check = tokenclock(["check", "--envoy", "--strict", "dump.json"]);
    let said = printed(check.current_dir(&folder)).await?;
    assert!(said.ends_with("in the relay set-up.\nNo known trap.\n"), "{said}");
    Ok(())
}

#[tokio::test]
async fn only_a_hedge_or_a_continuation_changes_the_default_and_other_set_ups_warn() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let url = "http://127.0.0.1:1";
    let plain = json!({ "backends": { "a": { "url": url } } });
    let continues = json!({ "backends": { "a": { "url": url, "continuation": "replay" } } });
    let turned_off =
        json!({ "backends": continues["backends"], "retry": { "continuation": false } });
    let rule = json!({ "name": "r", "match": { "model": "m" }, "hedge": { "after": "auto" } });
    let hedges = json!({ "backends": plain["backends"], "rules": [rule] });
    let comments = json!({ "backends": plain["backends"], "keep_alive": "5s" });
    for (file, options, setup, warning) in [
        (&plain, &[][..], "two-hops", ""),
        (&turned_off, &[], "two-hops", ""),
        (&continues, &[], "relay", ""),
        (&hedges, &[], "relay", ""),
        (&plain, &["--setup", "relay"], "relay", ""),
        (&continues, &["--setup", "two-hops"], "two-hops", "continuation has no effect"),
        (&hedges, &["--setup", "held"], "held", "hedge.after has no effect"),
        (&comments, &[], "two-hops", "keep_alive has no effect"),
    ] {
        let (bootstrap, warnings) = generated(folder.path(), file, options).await?;
        assert!(bootstrap.starts_with(&format!("# tokenclock in the {setup} set-up")), "{file}");
        assert!(
            warnings.contains(warning) && warnings.is_empty() == warning.is_empty(),
            "{warnings}"
        );
        let mut check = tokenclock(["check", "backends.json"]);
        let shown = printed(check.args(options).current_dir(&folder)).await?;
        assert!(shown.contains(&format!("runs in the {setup} set-up")), "{shown}");
    }
    Ok(())
}

#[tokio::test]
async fn generating_again_says_what_a_running_relay_cannot_take_up() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let warnings = async |settings: &Value, module: &str| {
        let mut file = settings.clone();
        file["backends"] = json!({ "a": { "url": "http://127.0.0.1:1" } });
        let options = ["--filter-file", "filter.yaml", "--write-module", module];
        anyhow::Ok(generated(folder.path(), &file, &options).await?.1)
    };
    let hedges = json!({ "hedge": { "after": "2s" } });
    assert_eq!(warnings(&json!({}), "1.wasm").await?, "");
    assert!(warnings(&hedges, "1.wasm").await?.contains("the set-up is now the relay"));
    // Envoy knows a VM by its code, and not by the name of the file.
    assert_eq!(warnings(&hedges, "2.wasm").await?, "");
    for next in ["2.wasm", "3.wasm"] {
        fs::write(folder.path().join("2.wasm"), [&module::bytes()?, &b"older"[..]].concat())?;
        assert!(warnings(&hedges, next).await?.contains("the module is new"), "{next}");
    }
    let longer = json!({ "hedge": hedges["hedge"], "deadlines": { "total": "2h" } });
    assert!(warnings(&longer, "3.wasm").await?.contains("a total above an hour"));
    Ok(())
}

/// The route's timeout is shortened here, so that it shows without a crash of the filter.
#[tokio::test]
async fn the_route_for_crashes_ends_a_silent_call_but_lets_a_slow_reader_finish() -> Result<()> {
    const IDLE: Duration = secs(2);
    let _seat = seats::one().await;
    let word = " word".repeat(1000);
    let long = (0..100).fold(Script::new().role(), |script, _| script.text(&word)).finish();
    let a = Backend::start("a", long).await?;
    let config = json!({ "retry": { "max_attempts": 2 } });
    let spec = Spec::new(Setup::Relay, [envoy::Backend::new("a", a.url())], config);
    let mut settings = document::without_comments(&bootstrap::bootstrap(&spec)?);
    let routes = "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config\
                  /route_config/virtual_hosts/0/routes";
    let routes = settings.pointer_mut(routes).and_then(Value::as_array_mut).unwrap();
    routes[0]["route"]["idle_timeout"] = json!(format!("{}s", IDLE.as_secs()));
    let mut impatient = routes[0].clone();
    impatient["match"]["prefix"] = json!("/control");
    impatient["route"]["flush_timeout"] = routes[0]["route"]["idle_timeout"].clone();
    routes.insert(0, impatient);
    let envoy = Envoy::start_raw(&settings, &Launch::default()).await?;

    let read_late = async |prefix: &str| {
        let client = tokenclock::http::loopback_builder().http2_prior_knowledge();
        let client = client.http2_initial_stream_window_size(65_535).build()?;
        let request = client.post(format!("{}{prefix}/v1/chat/completions", envoy.url()));
        let request = request.header("content-type", "application/json");
        let response = request.body(Call::chat().payload()).send().await?;
        sleep(2 * IDLE).await;
        anyhow::Ok(response.text().await?)
    };
    let (answer, control) = tokio::join!(read_late(""), read_late("/control"));
    assert!(answer?.ends_with("data: [DONE]\n\n"));
    assert!(control.is_err(), "the reader is not slow enough for a timeout to cut it");

    a.play(Script::new().role().text("One").hang());
    let reply = Client::loopback()?.send(envoy.url(), &Call::chat().leave_after(secs(20))).await;
    assert!(matches!(reply.ending, Ending::Reset(_)) && reply.tokens == 1, "{reply:?}");
    assert_took(reply.total, IDLE);
    wait_for_cancelled(&a, 1).await;
    Ok(())
}
