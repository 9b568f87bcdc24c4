//! Keys with no value, and numbers in quotes.

use serde_json::json;

use crate::support::Folder;

const BACKEND: &str = "backends:\n  a:\n    url: http://a.llm.svc\n";

#[tokio::test]
async fn a_key_with_no_value_is_named_wherever_it_stands() {
    for (rest, key) in [
        ("deadlines:\n  total:\n", "deadlines.total"),
        ("deadlines:\n  # total: 5m\n", "deadlines"),
        ("deadlines: {total: null}\n", "deadlines.total"),
        ("rules:\n- name: r\n  deadlines:\n    stall: ~\n", "rules[0].deadlines.stall"),
        ("rules:\n- name: r\n  match:\n", "rules[0].match"),
        ("routing:\n  prefer:\n  -\n", "routing.prefer[0]"),
        ("    max_concurrent:\n", "backends.a.max_concurrent"),
        ("    api_key_env:\n", "backends.a.api_key_env"),
        ("proxy:\n  listen:\n", "proxy.listen"),
        ("mesh:\n  sha256:\n", "mesh.sha256"),
    ] {
        let folder = Folder::new().with("a.yaml", format!("{BACKEND}{rest}"));
        for command in ["check", "generate envoy", "generate istio", "up --listen 0 --config"] {
            let mut command = folder.command(&format!("{command} a.yaml"));
            let output = crate::support::Output::of(command.env("ENVOY", "/absent")).await;
            output.refuses(&format!("a.yaml: {key}: it has no value"));
        }
    }
}

#[tokio::test]
async fn a_key_with_no_value_is_named_in_every_kind_of_file() {
    let config = json!({"deadlines": {"total": null}});
    let wasm = json!({"name": "tokenclock", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm",
        "config": {"configuration": {
            "@type": "type.googleapis.com/google.protobuf.StringValue",
            "value": config.to_string(),
        }},
    }});
    let resource = |kind, spec| json!({"apiVersion": "x/v1", "kind": kind, "spec": spec});
    for file in [
        config.clone(),
        resource("WasmPlugin", json!({"pluginConfig": config})),
        resource("TrafficExtension", json!({"wasm": {"pluginConfig": config}})),
        resource("EnvoyExtensionPolicy", json!({"wasm": [{"config": config}]})),
        resource("EnvoyFilter", json!({"configPatches": [{"patch": {"value": wasm}}]})),
    ] {
        let folder = Folder::new().with("a.json", file.to_string());
        folder.run("check a.json").await.refuses("deadlines.total: it has no value");
    }
    let plugin = resource("WasmPlugin", json!({"pluginConfig": null}));
    let folder = Folder::new().with("a.json", plugin.to_string());
    folder.run("check a.json").await.refuses("pluginConfig: it has no value");

    let manager = json!({"typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "http_filters": [wasm],
    }});
    let bootstrap =
        json!({"static_resources": {"listeners": [{"filter_chains": [{"filters": [manager]}]}]}});
    let output =
        Folder::new().with("a.json", bootstrap.to_string()).run("check --envoy a.json").await;
    output.says("error[configuration]").says("deadlines.total: it has no value");
}

#[tokio::test]
async fn a_backend_may_be_only_named_and_a_manifest_may_have_nulls_of_its_own() {
    let manifest = "apiVersion: x/v1\nkind: WasmPlugin\nmetadata: {creationTimestamp: null}\n\
                    spec:\n  pluginConfig:\n    backends:\n      a:\n";
    let settings = Folder::new().with("a.yaml", manifest).json("check a.yaml").await;
    assert!(settings["backends"]["a"].is_object());
}

#[tokio::test]
async fn a_number_may_be_in_quotes() {
    let generate = async |replicas: &str| {
        let file = format!("{BACKEND}mesh: {{namespace: '12', replicas: {replicas}}}\n");
        Folder::new().with("a.yaml", file).run("generate istio a.yaml").await
    };
    let plain = generate("7").await.succeeded();
    plain.says("replicas: 7");
    for spelling in ["'7'", "7.0", "\" 7 \""] {
        assert_eq!(generate(spelling).await.succeeded().stdout, plain.stdout);
    }
    for wrong in ["'7.5'", "seven", "'-7'", "'70000'"] {
        generate(wrong).await.refuses("mesh.replicas");
    }
}

#[tokio::test]
async fn so_may_one_of_the_filters_own() {
    let file =
        |slots| Folder::new().with("a.yaml", format!("{BACKEND}    max_concurrent: {slots}\n"));
    let settings = file("\"32\"").json("check a.yaml").await;
    assert_eq!(settings["backends"]["a"]["max_concurrent"], 32);
    for wrong in ["'32.5'", "many", "'-32'", "''"] {
        file(wrong).run("check a.yaml").await.refuses("backends.a.max_concurrent");
    }
}
