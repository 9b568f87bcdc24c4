//! What operators look at: the dashboard, the alerts, spans, the runbook and `tokenclock status`.

mod calls;
mod dashboard;
pub mod otlp;
pub mod spans;
mod status;

use std::collections::BTreeSet;

use anyhow::Result;

use crate::support::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn shipped(name: &str) -> Result<Value> {
    tokenclock::document::read(format!("{ROOT}/envoy/monitoring/{name}").as_ref())
}

/// Every string under a key of this name, at any depth.
fn strings<'a>(value: &'a Value, key: &str) -> Vec<&'a str> {
    let children = value.as_object().into_iter().flat_map(|keys| keys.values());
    let children = children.chain(value.as_array().into_iter().flatten());
    value[key].as_str().into_iter().chain(children.flat_map(|child| strings(child, key))).collect()
}

#[test]
fn each_alert_has_a_rule_test_and_an_entry_in_the_runbook() -> Result<()> {
    let (rules, tests, dashboard) =
        (shipped("alerts.yaml")?, shipped("alerts.test.yaml")?, shipped("dashboard.json")?);
    let alerts = BTreeSet::from_iter(strings(&rules, "alert"));
    assert_eq!(alerts, BTreeSet::from_iter(strings(&tests, "alertname")));

    let runbook = std::fs::read_to_string(format!("{ROOT}/docs/runbook.md"))?;
    let links = BTreeSet::from_iter(strings(&rules, "runbook_url"));
    assert_eq!(links.len(), alerts.len());
    for link in links {
        let anchor = |entry: &str| entry.lines().next().unwrap().to_lowercase().replace(' ', "-");
        let entry = runbook
            .split("\n## ")
            .find(|entry| link == format!("docs/runbook.md#{}", anchor(entry)));
        let entry = entry.expect(link);
        assert!(
            ["**Check**", "**Act.**", "**Undo:**"].iter().all(|step| entry.contains(step)),
            "{link}"
        );
    }
    // The runbook puts the names of panels in italics.
    let titles = strings(&dashboard, "title");
    for panel in runbook.replace("**", "").split('*').skip(1).step_by(2) {
        assert!(titles.iter().any(|title| title.starts_with(panel)), "no panel {panel}");
    }
    Ok(())
}

#[tokio::test]
async fn clients_cannot_add_label_values() -> Result<()> {
    let config = json!({
        "admission": {"tenant_header": "x-tenant", "max_per_tenant": 4},
        "rules": [{"name": "small", "match": {"model": "small-*"}}],
    });
    let rig = Scenario::new(Script::healthy(3, ms(1))).config(config).fresh().start().await;
    for index in 0..60 {
        let novel = format!("novel{index}");
        let mut call = Call::chat()
            .model(format!("small-{novel}"))
            .path(format!("/{novel}/v1/chat/completions"));
        for name in ["x-tenant", "x-request-id", "host", header::BACKEND] {
            call = call.header(name, &novel);
        }
        if index % 10 == 0 {
            call = call.header(header::CLASS, &novel);
        }
        rig.call(&call).await;
    }
    rig.timelines(60).await;
    rig.envoy.wait_for_metric(&[r#"rule="small""#]).await?;
    let metrics = rig.envoy.wait_for_metric(&[r#"reason="invalid_header""#]).await?;
    assert_eq!(metrics.lines().find(|line| line.contains("novel")), None);
    Ok(())
}
