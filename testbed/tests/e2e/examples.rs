//! The configurations and clients in examples/, on real Envoy.

use std::process::Output;

use anyhow::Result;
use tokenclock::check::envoy::{Proxies, check};
use tokenclock::envoy::Envoy;
use tokenclock::generate::Deployment;
use tokio::process::Command;

use crate::install::finished;
use crate::support::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

#[tokio::test]
async fn every_configuration_loads_and_serves() -> Result<()> {
    let _seat = seats::one().await;
    let readme = std::fs::read_to_string(format!("{ROOT}/examples/README.md"))?;
    let mut loaded = 0;
    for entry in std::fs::read_dir(format!("{ROOT}/examples"))? {
        let (path, backend) = (entry?.path(), Backend::start("a", healthy()).await?);
        if path.extension().is_none_or(|extension| extension != "yaml") {
            continue;
        }
        let mut file = tokenclock::document::read(&path)?;
        if file["backends"].is_null() {
            file["backends"] = json!({"a": {}});
        }
        let sibling = Backend::start("a", healthy()).await?;
        for settings in file["backends"].as_object_mut().unwrap().values_mut() {
            match settings.get_mut("urls") {
                Some(urls) => *urls = json!([backend.url(), sibling.url()]),
                None => settings["url"] = json!(backend.url()),
            }
        }
        file["proxy"] = json!({"listen": "127.0.0.1:0", "admin": "127.0.0.1:0"});

        // Each runs in the weakest set-up that the README says it needs.
        let name = path.file_name().unwrap().to_string_lossy();
        let row = readme.lines().find(|row| row.starts_with(&format!("| [{name}]"))).expect(&name);
        let setup = match row.rsplit('|').nth(1) {
            Some(" Any ") => Setup::DropIn,
            Some(" Relay ") => Setup::Relay,
            _ => Setup::TwoHops,
        };
        let deployment = Deployment::from_value(file)?;
        assert_eq!(deployment.warnings(setup), [""; 0], "{name}");
        let spec = tokenclock::envoy::Spec { module: None, ..deployment.spec(setup)? };
        let envoy = seats::in_turn(Envoy::start(spec)).await?;

        let reply = Client::loopback()?.send(envoy.url(), &Call::chat()).await;
        assert_served_by(&reply, &deployment.backends[0].name);
        let dump = serde_json::from_str(&envoy.admin("/config_dump").await?)?;
        let report = check(&Proxies::from_values(&[&dump])?, "tokenclock")?;
        assert!(report.passes(true), "{name}: {report}");
        loaded += 1;
    }
    assert_eq!(loaded, 8);
    Ok(())
}

#[tokio::test]
async fn the_python_client_passes_its_budget_and_handles_each_reason() -> Result<()> {
    exercise("python3", "chat.py").await
}

#[tokio::test]
#[ignore = "needs Node's tools: make test-examples"]
async fn the_typescript_client_passes_its_budget_and_handles_each_reason() -> Result<()> {
    exercise(&format!("{ROOT}/testbed/tools/node_modules/.bin/tsx"), "chat.mts").await
}

async fn exercise(program: &str, client: &str) -> Result<()> {
    let rule = |name: &str, settings: Value| {
        let mut rule = json!({"name": name, "match": {"model": name}});
        tokenclock::envoy::document::extend(&mut rule, settings);
        rule
    };
    let config = json!({
        "backends": {"a": {"max_concurrent": 1}},
        "deadlines": {"queue": "200ms", "model_load": "300ms", "total": "10m"},
        "rules": [
            rule("slow", json!({"deadlines": {"min_tokens_per_second": 20, "rate_window": "1s"}})),
            rule("unqueued", json!({"admission": {"max_queued": 0}})),
        ],
    });
    let rig = Scenario::new(healthy()).without_fallback().config(config).start().await;
    let run = async |model: &str, budget: &str| {
        let mut command = Command::new(program);
        command.arg(format!("{ROOT}/examples/clients/{client}")).args([
            rig.envoy.url(),
            model,
            "Hi",
            budget,
        ]);
        finished(command.env("no_proxy", "*").kill_on_drop(true)).await.unwrap()
    };

    assert_answered(&run("m", "8").await, &rig);
    let budget = humantime::parse_duration(rig.a.requests()[0].header(header::BUDGET).unwrap())?;
    assert!(secs(5) < budget && budget <= secs(8), "{budget:?}");

    // Only the relay can tell the client why.
    let after_reset = if two_hops() == Setup::Relay { "upstream_error" } else { "truncated" };
    let begun = || Script::new().role().tokens(2, ms(1));
    for (model, budget, script, reason, partial) in [
        ("m", "20", Script::silent(), "first_token_timeout", ""),
        ("m", "20", begun().hang(), "stall_timeout", "a0 a1 "),
        ("slow", "20", begun().tokens(50, ms(200)), "slow_stream", "a0 a1 "),
        ("m", "2", begun().tokens(900, ms(20)), "total_timeout", "a0 a1 "),
        ("m", "20", begun(), "truncated", "a0 a1 "),
        ("m", "20", begun().wait(ms(200)).reset(), after_reset, "a0 a1 "),
        ("m", "20", begun().error_event(500), "upstream_error", "a0 a1 "),
        ("m", "20", Script::error(400), "upstream_error", ""),
    ] {
        let before = rig.a.requests().len();
        rig.a.play(script);
        assert_failed(&run(model, budget).await, reason, partial);
        assert_eq!(rig.a.requests().len(), before + 1, "{reason} is not worth a second call");
        rig.wait_until_idle().await;
    }

    rig.a.play(Script::healthy(6000, ms(100)));
    let holder = rig.spawn(&Call::chat());
    wait_for_in_flight(&rig.a, 1).await;
    rig.a.play(healthy());
    assert_failed(&run("m", "1.9").await, "queue_timeout", "");
    assert_failed(&run("unqueued", "1.9").await, "queue_full", "");
    // With time to spare, it waits out a refusal and asks again.
    let free_the_slot = async {
        let refused = |it: &Timeline| it.outcome == "queue_full";
        while rig.envoy.timelines().iter().filter(|it| refused(it)).count() < 2 {
            sleep(ms(20)).await;
        }
        holder.abort();
    };
    assert_answered(
        &tokio::join!(run("unqueued", "30"), tokio::time::timeout(secs(30), free_the_slot)).0,
        &rig,
    );

    rig.a.play(Script::loading());
    assert_failed(&run("m", "1.9").await, "model_load_timeout", "");
    Ok(())
}

#[track_caller]
fn assert_answered(output: &Output, rig: &Rig) {
    assert!(output.status.success(), "{output:?}");
    assert_eq!(String::from_utf8_lossy(&output.stdout), rig.a.text(TOKENS) + "\n");
}

#[track_caller]
fn assert_failed(output: &Output, reason: &str, partial: &str) {
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(output.stderr.starts_with(format!("\n{reason}: ").as_bytes()), "{reason}: {output:?}");
    assert!(output.stdout.starts_with(partial.as_bytes()), "{output:?}");
}

#[test]
fn both_clients_have_advice_for_every_reason() -> Result<()> {
    for client in ["chat.py", "chat.mts"] {
        let source =
            std::fs::read_to_string(format!("{ROOT}/examples/clients/{client}"))?.replace('"', "");
        for reason in Outcome::ALL
            .iter()
            .filter(|it| !matches!(it, Outcome::Ok | Outcome::ClientGone | Outcome::Superseded))
        {
            assert!(source.contains(&format!("  {reason}: ")), "{client} lacks {reason}");
        }
    }
    Ok(())
}
