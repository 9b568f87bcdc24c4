//! Running on an earlier output, and which routes a file of backends picks.

use super::*;

const SAMPLES: [(&str, &str); 3] =
    [("gateway.yaml", "vllm-main"), ("edge.yaml", "gpus"), ("teams.json", "models")];

fn only(cluster: &str) -> Value {
    json!({ "backends": { "main": { "cluster": cluster } } })
}

fn with_spare(cluster: &str) -> Value {
    let mut file = only(cluster);
    file["backends"]["spare"] = json!({ "url": "https://llm.example/team", "api_key_env": "KEY" });
    file["status_path"] = json!("/status");
    file["max_request_size"] = json!("20MiB");
    file
}

#[tokio::test]
async fn a_second_run_changes_nothing() -> Result<()> {
    for (name, cluster) in SAMPLES {
        for setup in ["drop-in", "held", "two-hops", "relay"] {
            let mut file = with_spare(cluster);
            if setup == "drop-in" {
                file.as_object_mut().unwrap().remove("max_request_size");
            }
            let options = ["--setup", setup];
            let first = Existing::new(&sample(name))?.merge(&file, &options).await?;
            assert!(first.notes.contains("  - added spare\n"), "{}", first.notes);
            let second = Existing::new(&first.bootstrap)?.merge(&file, &options).await?;
            assert!(second.bootstrap == first.bootstrap, "{name} in {setup}");
            assert!(second.notes.contains("Nothing changed") && !second.notes.contains("  - "));
        }
    }
    Ok(())
}

#[tokio::test]
async fn another_file_or_set_up_leaves_no_trace_of_the_earlier_one() -> Result<()> {
    for (name, cluster) in SAMPLES {
        let mut current = sample(name);
        for (file, setup, removed) in [
            (with_spare(cluster), "held", ""),
            (only(cluster), "relay", "removed spare"),
            (with_spare(cluster), "two-hops", ""),
            (only(cluster), "drop-in", "removed tokenclock_inner"),
        ] {
            let updated = Existing::new(&current)?.merge(&file, &["--setup", setup]).await?;
            let fresh = Existing::new(&sample(name))?.merge(&file, &["--setup", setup]).await?;
            assert!(updated.bootstrap == fresh.bootstrap, "{name} in {setup}");
            assert!(updated.notes.contains(removed), "{}", updated.notes);
            current = updated.bootstrap;
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_users_edits_of_the_output_are_kept() -> Result<()> {
    let (file, options) = (only("gpus"), ["--setup", "held"]);
    let first = Existing::new(&sample("edge.yaml"))?.merge(&file, &options).await?;
    // Through a tool that drops the comments.
    let mut edited: Value = serde_norway::from_str(&first.bootstrap)?;
    let host = format!("{MANAGER}/route_config/virtual_hosts/1/routes");
    let routes = edited.pointer_mut(&host).and_then(Value::as_array_mut).unwrap();
    let theirs = routes.iter_mut().rfind(|route| route["name"] == "llm").unwrap();
    theirs["match"]["prefix"] = json!("/models/");
    routes.insert(0, json!({ "match": { "path": "/new" }, "direct_response": { "status": 204 } }));
    edited["static_resources"]["listeners"][0]["per_connection_buffer_limit_bytes"] =
        json!(4 << 20);

    let second = Existing::new(&edited.to_string())?.merge(&file, &["--setup", "relay"]).await?;

    let second: Value = serde_json::from_str(&second.bootstrap)?;
    let routes = second.pointer(&host).and_then(Value::as_array).unwrap();
    assert_eq!(routes[0]["match"]["path"], "/new");
    let llm: Vec<_> = routes.iter().filter(|route| route["name"] == "llm").collect();
    assert!(llm.len() == 3 && llm.iter().all(|route| route["match"]["prefix"] == "/models/"));
    assert_eq!(
        second["static_resources"]["listeners"][0]["per_connection_buffer_limit_bytes"],
        4 << 20
    );
    let window = format!("{MANAGER}/http2_protocol_options/initial_stream_window_size");
    assert_eq!(second.pointer(&window), Some(&json!(65536)));
    Ok(())
}

#[tokio::test]
async fn a_url_picks_the_route_by_its_address_or_path_unless_a_cluster_says_which() -> Result<()> {
    let elsewhere = "http://127.0.0.1:1";
    for (name, backends, guarded) in [
        ("edge.yaml", json!({ "a": { "url": "http://127.0.0.1:27204" } }), "route paid"),
        ("edge.yaml", json!({ "a": { "url": elsewhere, "cluster": "gpus" } }), "route llm"),
        (
            "edge.yaml",
            json!({ "a": { "url": elsewhere }, "b": { "cluster": "gpus" } }),
            "route llm",
        ),
        ("gateway.yaml", json!({ "a": { "url": elsewhere } }), "route `/v1/`"),
    ] {
        let merged =
            Existing::new(&sample(name))?.merge(&json!({ "backends": backends }), &[]).await?;
        let mut places = merged.notes.split("\nlistener").filter(|it| it.contains("- guarded:"));
        assert!(places.clone().count() > 0, "{}", merged.notes);
        assert!(places.all(|it| it.lines().next().unwrap().ends_with(&format!("{guarded}:"))));
    }
    Ok(())
}

#[tokio::test]
async fn what_a_setting_of_theirs_no_longer_does_gets_a_warning() -> Result<()> {
    let gateway = sample("gateway.yaml");
    let by_address = "{connection_properties: {source_ip: true}}";
    let by_address = gateway.replace("{header: {header_name: x-session-id}}", by_address);
    let mut hides_tenant = with_spare("vllm-main");
    hides_tenant["admission"] = json!({ "tenant_header": "x-tenant" });
    let with_lds = format!("{gateway}dynamic_resources: {{lds_config: {{ads: {{}}}}}}\n");
    let next_route = "              - match: {prefix: /}\n";
    let removal = format!("                request_headers_to_remove: [x-tenant]\n{next_route}");
    let drops_tenant = gateway.replace(next_route, &removal);
    let by_model = "{prefix: /v1/, headers: [{name: x-model, present_match: true}]}";
    let rematched = gateway
        .replace("{prefix: /v1/}", by_model)
        .replace("  http_service:", "  clear_route_cache: true\n              http_service:");
    let logs_tries = gateway.replace("v3.Router}", "v3.Router, upstream_log: [{name: tries}]}");
    let injects = gateway.replace("cors.v3.Cors}", "credential_injector.v3.CredentialInjector}");
    for (text, file, setup, warning) in [
        (&logs_tries, only("vllm-main"), "two-hops", "`upstream_log` see the way to the inner"),
        (&injects, with_spare("vllm-main"), "held", "also goes to the other backends"),
        (&drops_tenant, hides_tenant.clone(), "relay", "`x-tenant` is removed before the filter"),
        (&rematched, only("vllm-main"), "held", "by envoy.filters.http.ext_authz, is not guarded"),
        (&gateway, only("vllm-main"), "relay", "shows the inner listener as the upstream"),
        (&gateway, hides_tenant, "held", "access log lacks `x-tenant` for calls to backend spare"),
        (&by_address, only("vllm-main"), "held", "Envoy goes on picking its hosts"),
        (&by_address, only("vllm-main"), "relay", "Hash on a header"),
        (
            &with_lds,
            only("vllm-main"),
            "held",
            "(LDS), so calls that come that way are not guarded",
        ),
    ] {
        let notes = Existing::new(text)?.merge(&file, &["--setup", setup]).await?.notes;
        assert!(
            notes.lines().any(|it| it.starts_with("warning: ") && it.contains(warning)),
            "{notes}"
        );
    }
    Ok(())
}
