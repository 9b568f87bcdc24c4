//! Files of the last release open whole. `testdata/released/README.md` says how each was made.

use serde_json::{Value, json};
use tokenclock::report::read::Reader;

use crate::support::Folder;

const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../testdata/released");

fn text(name: &str) -> String {
    std::fs::read_to_string(format!("{RELEASED}/{name}")).unwrap()
}

fn value(name: &str) -> Value {
    serde_json::from_str(&text(name)).unwrap()
}

fn folder_with(name: &str) -> Folder {
    Folder::new().with(name, text(name))
}

/// Today's value may have more keys than the released one, and must agree with it on the rest.
#[track_caller]
fn assert_keeps(today: &Value, released: &Value, path: &str) {
    match released {
        Value::Object(members) => {
            for (key, member) in members {
                let Some(kept) = today.get(key) else { panic!("{path}.{key} is gone") };
                assert_keeps(kept, member, &format!("{path}.{key}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(today.as_array().map(Vec::len), Some(items.len()), "{path}");
            for (index, item) in items.iter().enumerate() {
                assert_keeps(&today[index], item, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(today, released, "{path}"),
    }
}

#[tokio::test]
async fn a_configuration_with_every_key_gives_the_same_settings() {
    let settings = folder_with("config.json").json("check config.json").await;
    assert_keeps(&settings, &value("config.effective.json"), "");
}

#[tokio::test]
async fn every_key_of_a_file_of_backends_reaches_what_is_generated() {
    let everywhere = [
        "vllm.llm.svc.cluster.local",
        "llm.example.com",
        "/openai",
        "HOSTED_API_KEY",
        "api-key",
        "x-project",
        "search",
    ];
    let digest = "0123456789abcdef".repeat(4);
    let in_a_mesh =
        ["name: guard", "namespace: inference", "guard:1", &digest, "provider-keys", "replicas: 7"];
    let plain_envoy = [
        "http2_protocol_options",
        "/etc/envoy/hosted-ca.pem",
        "port_value: 10080",
        "port_value: 9911",
        "/etc/envoy/filter.wasm",
        "FAIL_OPEN",
    ];
    let folder = folder_with("backends.yaml");
    for (target, values) in [
        ("envoy", plain_envoy.to_vec()),
        ("istio", [&in_a_mesh[..], &["mesh-root", "FAIL_OPEN"]].concat()),
        ("envoy-gateway", [&in_a_mesh[..], &["gatewayClassName: edge", "failOpen: true"]].concat()),
    ] {
        let output = folder.run(&format!("generate {target} backends.yaml")).await.succeeded();
        for value in everywhere.iter().chain(&values) {
            assert!(output.stdout.contains(value), "no {value} for {target}");
        }
    }
    assert_eq!(folder.json("check backends.yaml").await["backends"]["local"]["max_concurrent"], 24);
}

#[test]
fn every_value_of_every_timeline_is_read() {
    for name in ["timelines.jsonl", "probe.jsonl"] {
        let mut read = Vec::new();
        let path = format!("{RELEASED}/{name}");
        Reader::default().read(path.as_ref(), |timeline| read.push(json!(timeline))).unwrap();
        let written: Value =
            text(name).lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
        assert_keeps(&read.into(), &written, name);
    }
}

#[tokio::test]
async fn report_gives_the_same_figures() {
    for name in ["timelines", "probe"] {
        let file = format!("{name}.jsonl");
        let report = folder_with(&file).json(&format!("report {file}")).await;
        assert_keeps(&report, &value(&format!("{name}.figures.json")), name);
    }
}

#[tokio::test]
async fn a_probe_result_serves_as_a_baseline_and_for_a_suggestion() {
    let folder = folder_with("probe.jsonl").with("timelines.jsonl", text("timelines.jsonl"));
    let compared = folder.json("report timelines.jsonl --baseline probe.jsonl").await;
    assert_eq!(compared["baseline"]["completed_share"], json!([1.0, 9.0 / 19.0]));
    let first_token = &value("probe.figures.json")["all"]["first_token_ms"];
    assert_eq!(compared["baseline"]["timings"][0]["p50_ms"][0], first_token["p50"]);

    let suggested = folder.json("report probe.jsonl --suggest").await;
    assert_eq!(suggested["healthy"], 8);
    let folder = folder.with("suggested.json", suggested["config"].to_string());
    folder.run("check suggested.json").await.succeeded();
}
