//! Files as people keep them, and what the command prints.

use std::fs;

use anyhow::Result;
use tokenclock::envoy::{self, Spec, bootstrap, document};

use super::{ROOT, check};
use crate::install::{assert_refused, finished, printed, tokenclock};
use crate::support::{Scenario, Setup, Value, healthy, json};

#[tokio::test]
async fn every_spelling_of_a_configuration_gives_the_same_settings() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let plain = r#"{"deadlines": {"stall": "1500ms"}, "backends": {"a": {"max_concurrent": 4}}}"#;
    let yaml = "deadlines:\r\n  stall: 1.5 s\r\nbackends:\r\n  a: {max_concurrent: 4.0}\r\n";
    let with_url =
        "{deadlines: {stall: 1s500ms}, backends: {a: {max_concurrent: 4, url: 'http://a'}}}";
    let manifest = format!("apiVersion: x/v1\nkind: WasmPlugin\nspec:\n  pluginConfig: {plain}\n");
    let utf16 =
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(&str, Vec<u8>); 6] = [
        ("plain.json", plain.into()),
        ("mark.json", format!("\u{feff}{plain}\r\n").into()),
        ("wide.json", utf16(plain)),
        ("windows.yml", yaml.into()),
        ("wide", utf16(yaml)),
        ("plugin.yaml", manifest.into()),
    ];
    let mut all = Vec::new();
    for (name, content) in files {
        let settings = printed(check(folder.path(), name, content)?.arg("--json")).await?;
        all.push(serde_json::from_str::<Value>(&settings)?);
        assert_eq!(all.last(), all.first(), "{name}");
    }
    assert_eq!(all[0]["rules"][0]["deadlines"]["stall"], "1s500ms");
    assert_eq!(all[0]["backends"]["a"]["max_concurrent"], 4);

    // A file of backends differs only by what `generate` adds.
    let mut expected = all.swap_remove(0);
    expected["max_request_size"] = "32MiB".into();
    expected["rules"][0]["retry"]["max_attempts"] = 3.into();
    expected["rules"][0]["routing"]["when_observing"] = "preferred".into();
    let settings = printed(check(folder.path(), "backends.yaml", with_url)?.arg("--json")).await?;
    assert_eq!(serde_json::from_str::<Value>(&settings)?, expected);
    Ok(())
}

#[tokio::test]
async fn each_rule_shows_its_own_values_and_those_it_inherits() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let config = "deadlines: {first_token: 5s, stall: 3s}\n\
                  rules: [{name: think, match: {model: r1-*}, deadlines: {first_token: 90s}}]";
    let shown = printed(&mut check(folder.path(), "a.yaml", config)?).await?;
    let rows: Vec<_> =
        shown.lines().map(|row| Vec::from_iter(row.split_whitespace()).join(" ")).collect();
    let rules = rows.iter().position(|row| row == "RULE think default").expect(&shown);
    assert_eq!(
        rows[rules + 1..][..4],
        ["match.model r1-* -", "deadlines.first_token 1m30s 5s", "", "EVERY RULE"]
    );
    let hold = "deadlines.hold follows first_token";
    for row in ["a.yaml is valid.", "deadlines.stall 3s", "deadlines.total 1h", hold] {
        assert!(rows.iter().any(|shown| shown == row), "{row} in {shown}");
    }
    Ok(())
}

#[tokio::test]
async fn a_pool_is_shown_with_what_will_run_in_it() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let pool = "backends: {a: {urls: ['http://a', 'http://b'], max_concurrent_per_replica: 4}}";
    let (drop_in, unsteered) = ("drop-in set-up a replica is chosen", "(needs steer_replicas)");
    for (more, said, unsaid) in [
        (
            "",
            &["routing.steer_replicas true", "header alone", "previous_response_id"][..],
            unsteered,
        ),
        ("routing: {affinity: 'off'}", &["previous_response_id"], "header alone"),
        ("routing: {affinity: 'off', shared_state: true}", &["session filter"], drop_in),
        ("routing: {steer_replicas: false}", &["Envoy picks the replica", unsteered], drop_in),
    ] {
        let shown =
            printed(&mut check(folder.path(), "a.yaml", format!("{pool}\n{more}"))?).await?;
        let words = Vec::from_iter(shown.split_whitespace()).join(" ");
        for text in said.iter().chain(&["a is a pool of 2", "max_concurrent_per_replica 4"]) {
            assert!(words.contains(text), "{text} in {shown}");
        }
        assert!(!words.contains(unsaid), "{shown}");
    }
    Ok(())
}

#[tokio::test]
async fn a_generated_pool_has_no_trap_and_drop_in_says_what_it_lacks() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for setup in Setup::ALL_GUARDED.map(Setup::as_str) {
        let mut generate =
            tokenclock(["generate", "envoy", "examples/pool.yaml", "--setup", setup]);
        let output = finished(generate.current_dir(ROOT)).await?;
        let mut command = check(folder.path(), "envoy.yaml", output.stdout)?;
        let said = printed(command.args(["--envoy", "--strict"])).await?;
        for text in [said, String::from_utf8(output.stderr)?] {
            assert_eq!(text.contains("before the body is read"), setup == "drop-in", "{text}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_bad_file_is_refused_with_its_name_and_the_cause() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (name, content, cause) in [
        ("a.yaml", "deadlines: {stal: 3s}", "did you mean `stall`"),
        ("a.yaml", "deadlines: {stall: 3}", "deadlines.stall"),
        ("a.yaml", "backends: {a: {url: 'http://a', max_concurent: 1}}", "`max_concurrent`"),
        ("a.json", r#"{"mode": "observe", "mode": "enforce"}"#, "twice"),
        ("a.json", "{\n\"mode\": \"observe\",\n}", "line 3"),
        ("a.yaml", "static_resources: {}", "--envoy"),
        ("a.yaml", "apiVersion: v1\nkind: Service", "no WasmPlugin"),
    ] {
        assert_refused(&mut check(folder.path(), name, content)?, &[name, cause]).await?;
    }
    assert_refused(&mut tokenclock(["check", "absent.yaml"]), &["absent.yaml", "No such file"])
        .await?;
    for (content, cause) in [
        ("", "is empty"),
        ("mode: observe", "leave out --envoy"),
        ("static_resources: {}", "no HTTP listener"),
    ] {
        assert_refused(check(folder.path(), "a.yaml", content)?.arg("--envoy"), &[cause]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_empty_file_is_valid_with_a_warning() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let output = finished(&mut check(folder.path(), "a.json", "\n")?).await?;
    assert!(output.status.success() && output.stderr.starts_with(b"warning: a.json is empty"));
    Ok(())
}

#[tokio::test]
async fn every_command_warns_of_a_hold_that_ends_before_the_first_token_is_due() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let short = json!({"first_token": "32s", "hold": "30s"});
    for (deadlines, warns) in [(short, true), (json!({"first_token": "32s"}), false)] {
        let file =
            json!({"backends": {"a": {"url": "http://127.0.0.1:1"}}, "deadlines": deadlines});
        fs::write(folder.path().join("a.json"), file.to_string())?;
        for args in [
            "check a.json",
            "check a.json --json",
            "generate envoy a.json",
            "generate istio a.json",
            "generate envoy-gateway a.json --setup held",
            "up --listen 0 --config a.json",
        ] {
            // `up` warns before it looks for Envoy.
            let mut command = tokenclock(args.split(' '));
            let output = finished(command.current_dir(&folder).env("ENVOY", "/absent")).await?;
            let said = String::from_utf8(output.stderr)?;
            let warned = said.lines().any(|it| it.starts_with("warning: ") && it.contains("hold"));
            assert_eq!(warned, warns, "{args}: {said}");
            assert!(output.status.success() || args.starts_with("up"), "{args}: {said}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn no_shipped_file_gets_a_warning() -> Result<()> {
    let mut command = tokenclock(["check", "envoy/backends.yaml"]);
    for folder in ["examples", "envoy/mesh"] {
        for entry in fs::read_dir(format!("{ROOT}/{folder}"))? {
            let path = entry?.path();
            command.args(path.extension().is_some_and(|it| it == "yaml").then_some(path));
        }
    }
    let output = finished(command.current_dir(ROOT)).await?;
    assert_eq!(String::from_utf8(output.stderr)?, "");
    assert_eq!(String::from_utf8(output.stdout)?.matches(" is valid.").count(), 18);
    Ok(())
}

#[tokio::test]
async fn the_shipped_schema_is_current() -> Result<()> {
    let shipped = fs::read_to_string(format!("{ROOT}/envoy/tokenclock.schema.json"))?;
    let schema = printed(&mut tokenclock(["check", "--schema"])).await?;
    assert!(schema == shipped, "run `make envoy-files`");
    assert_eq!(serde_json::from_str::<Value>(&schema)?["additionalProperties"], false);
    Ok(())
}

#[tokio::test]
async fn the_shipped_bootstraps_have_no_trap() -> Result<()> {
    for setup in Setup::ALL_GUARDED.map(Setup::as_str) {
        let file = format!("{ROOT}/envoy/{setup}.yaml");
        let said = printed(&mut tokenclock(["check", "--envoy", "--strict", &file])).await?;
        assert!(
            said.contains(&format!("{setup} set-up")) && said.ends_with("No known trap.\n"),
            "{said}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn the_last_releases_two_hops_have_a_trap_in_the_inner_hop() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let released = format!("{ROOT}/testdata/released/upgrade/two-hops");
    let bootstrap = fs::read_to_string(format!("{released}.envoy.yaml"))?
        .replace("/tmp/upgrade/filter.yaml", &format!("{released}.filter.yaml"));
    let output = finished(check(folder.path(), "envoy.yaml", bootstrap)?.arg("--envoy")).await?;
    let said = String::from_utf8(output.stdout)?;
    for place in ["listener tokenclock_inner", "cluster tokenclock_inner"] {
        let fix = "fix: Set `override_stream_error_on_invalid_http_message: true`";
        assert!(said.contains(&format!("at: {place}\n  {fix}")), "{said}");
    }
    assert_eq!(said.matches("error[inner-hop]").count(), 2, "{said}");
    assert_eq!(output.status.code(), Some(1));
    Ok(())
}

#[tokio::test]
async fn a_filter_in_its_own_file_is_found_beside_a_copied_bootstrap() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let spec = Spec::new(Setup::Held, [envoy::Backend::new("a", "http://a")], json!({"mod": 1}));
    let bootstrap =
        document::to_yaml(&bootstrap::reloadable(&spec, "/absent/filter.yaml".as_ref())?);
    let mut command = check(folder.path(), "envoy.yaml", bootstrap)?;
    assert_refused(command.arg("--envoy"), &["/absent/filter.yaml", "/config_dump"]).await?;

    fs::write(
        folder.path().join("filter.yaml"),
        document::to_yaml(&bootstrap::filter_file(&spec)),
    )?;
    let said = String::from_utf8(finished(&mut command).await?.stdout)?;
    assert!(said.contains("error[configuration]") && said.contains("`mode`"), "{said}");
    Ok(())
}

#[tokio::test]
async fn a_running_envoy_is_checked_by_its_config_dump() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let rig = Scenario::new(healthy())
        .never_relayed()
        .spec(|spec| spec.tuning.route = json!({"timeout": null}))
        .start()
        .await;
    let dump = rig.envoy.admin("/config_dump").await?;
    let output = finished(check(folder.path(), "dump.json", dump)?.arg("--envoy")).await?;
    let expected = "\
The filter is on the listener tokenclock_inner, in the two-hops set-up.

error[route-timeout]: Envoy's default route `timeout` is 15s, which cuts healthy calls that `total` allows 30s.
   at: route 1 of virtual host backends
   at: route 3 of virtual host backends
  fix: Set `timeout: 0s`. The filter has the deadlines.

1 error, 0 warnings.
";
    assert_eq!(String::from_utf8(output.stdout)?, expected);
    assert_eq!(output.status.code(), Some(1));
    Ok(())
}
