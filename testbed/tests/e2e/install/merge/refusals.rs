//! What cannot be merged, and a `cluster` where there is no bootstrap to have it.

use super::super::assert_refused;
use super::*;

fn main_is(backend: Value) -> Value {
    json!({ "backends": { "main": backend } })
}

/// The gateway's bootstrap with one text in place of another.
fn gateway_with(old: &str, new: &str) -> String {
    assert!(sample("gateway.yaml").contains(old), "{old}");
    sample("gateway.yaml").replace(old, new)
}

#[tokio::test]
async fn the_error_names_the_place_and_no_file_is_written() -> Result<()> {
    let (gateway, edge) = (sample("gateway.yaml"), sample("edge.yaml"));
    let usual = main_is(json!({ "cluster": "vllm-main" }));
    let url = json!({ "url": "http://127.0.0.1:1/team" });
    let with_url = json!({ "backends": { "main": usual["backends"]["main"], "webapp": url } });
    let with_path = json!({ "backends": { "main": { "cluster": "gpus" }, "b": url } });
    let keyed = json!({ "cluster": "provider", "api_key_env": "KEY" });
    let with_key = json!({ "backends": { "main": { "cluster": "gpus" }, "b": keyed } });

    let mut rds: Value = serde_norway::from_str(&gateway)?;
    let discovered = json!({ "route_config": null, "rds": { "route_config_name": "all" } });
    tokenclock::envoy::document::extend(rds.pointer_mut(MANAGER).unwrap(), discovered);
    let weights = "weighted_clusters: {clusters: [{name: vllm-main, weight: 9}, {name: webapp, weight: 1}]}\n";
    let pattern =
        "regex_rewrite: {pattern: {regex: llm}, substitution: v1}, host_rewrite_literal: gpus";
    let by_hand = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../envoy/held.yaml"))?;
    let limited = "lb_policy: RING_HASH\n    circuit_breakers: {thresholds: [{max_requests: 10}]}";
    let many_routes =
        "              - {match: {prefix: /v2/}, route: {cluster: vllm-main}}\n".repeat(10_000);

    for (text, file, setup, expected) in [
        (String::new(), &usual, "held", &["the file is empty"][..]),
        (r#"{"configs": []}"#.into(), &usual, "held", &["config dump"]),
        ("backends: {}".into(), &usual, "held", &["no Envoy bootstrap"]),
        (rds.to_string(), &usual, "held", &["listener public discovers its routes (`rds`)"]),
        (
            "dynamic_resources: {lds_config: {ads: {}}, cds_config: {ads: {}}}".into(),
            &usual,
            "held",
            &["dynamic_resources.lds_config"],
        ),
        (
            gateway.clone(),
            &main_is(json!({ "cluster": "vllm" })),
            "held",
            &["no `vllm`", "backends.main.cluster", "authz, webapp, vllm-main"],
        ),
        (gateway.clone(), &with_url, "held", &["`webapp` is taken", "`cluster: webapp`"]),
        (
            gateway_with("name: public", "name: tokenclock_inner"),
            &usual,
            "relay",
            &["listeners: the name"],
        ),
        (
            edge.clone(),
            &main_is(url.clone()),
            "held",
            &["backends.main.cluster", "gpus, provider, site"],
        ),
        (
            gateway_with("match: {prefix: /}", "match: {prefix: /v1/chat}"),
            &main_is(url.clone()),
            "held",
            &["several take", "route `/v1/`", "route `/v1/chat`"],
        ),
        (
            gateway_with("cluster: vllm-main\n", weights),
            &usual,
            "relay",
            &["listener public, virtual host api, route `/v1/`", "weighted_clusters"],
        ),
        (
            edge.replace("prefix_rewrite: /v1/, host_rewrite_literal: gpus.internal", pattern),
            &with_path,
            "held",
            &["route llm", "`regex_rewrite`", "--setup two-hops"],
        ),
        (
            edge.replace("Bearer gpu-key", "'%DYNAMIC_METADATA(keys:gpu)%'"),
            &with_path,
            "relay",
            &["route llm", "`authorization`", "--setup held"],
        ),
        (edge.clone(), &with_key, "held", &["cluster provider", "route paid leads there too"]),
        (
            by_hand,
            &main_is(json!({ "cluster": "local" })),
            "held",
            &["listener front", "did not add"],
        ),
        (
            gateway_with("lb_policy: RING_HASH", limited),
            &main_is(json!({ "cluster": "vllm-main", "max_concurrent": 50 })),
            "held",
            &["cluster vllm-main: Envoy allows 10 streams and the filter admits 50"],
        ),
        (
            format!(
                "{gateway}stats_config: {{stats_tags: [{{tag_name: mode, fixed_value: edge}}]}}"
            ),
            &usual,
            "held",
            &["stats_config.stats_tags", "`mode`"],
        ),
        (gateway_with("rid:", "'#id':"), &usual, "held", &["json_format.#id"]),
        (
            gateway_with("  clusters:\n", &format!("{many_routes}  clusters:\n")),
            &usual,
            "held",
            &["10001 guarded routes", "the limit"],
        ),
    ] {
        let existing = Existing::new(&text)?;
        let options = ["--setup", setup, "--filter-file", "f.yaml", "--write-module", "f.wasm"];
        let name = existing.name();
        assert_refused(&mut existing.command(file, &options)?, &[&[&*name], expected].concat())
            .await?;
        assert!(["f.yaml", "f.wasm"].iter().all(|it| !existing.folder.path().join(it).exists()));
    }
    Ok(())
}

#[tokio::test]
async fn a_cluster_in_place_of_a_url_needs_an_existing_envoy() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = main_is(json!({ "cluster": "vllm", "headers": { "x-team": "search" } }));
    let expected = ["backend main", "`cluster: vllm`", "--into"];
    assert_refused(&mut generate(folder.path(), &file, &[])?, &expected).await?;
    for command in ["generate istio", "generate envoy-gateway", "up --listen 0 --config"] {
        let mut command = tokenclock(command.split(' ').chain(["backends.json"]));
        assert_refused(command.current_dir(&folder), &expected).await?;
    }
    let shown = printed(tokenclock(["check", "backends.json"]).current_dir(&folder)).await?;
    assert!(shown.contains("Backend main is the cluster vllm of an existing Envoy"), "{shown}");

    let file = main_is(json!({ "cluster": "vllm", "http2": true }));
    assert_refused(&mut generate(folder.path(), &file, &[])?, &["`http2` needs a `url`"]).await
}
