//! What only a cluster acts on: pulling the module, ending a pod, and changing the set-up.

use std::collections::BTreeSet;

use anyhow::Result;

use super::model::{Kubernetes, Manifests, items, text};
use super::{gateway, istio};
use crate::support::*;

fn file(more: Value) -> Value {
    let mut file = json!({"backends": {"a": {"url": "http://192.0.2.1"}}});
    super::model::merge(&mut file, &more);
    file
}

/// K3.
#[tokio::test]
async fn drain_and_grace_periods_follow_the_longest_total() -> Result<()> {
    for (total, seconds, of_listeners, in_envoy_gateway) in
        [("20s", 60, 60, "60s"), ("10m", 610, 610, "610s"), ("30h", 108_010, 3600, "31h")]
    {
        let rule = json!({"match": {"headers": {"x-long": "yes"}}, "deadlines": {"total": total}});
        let file = file(json!({"deadlines": {"total": "10s"}, "rules": [rule]}));

        let manifests = Manifests::generate("istio", &file).await?;
        let pod = &manifests.spec("Deployment")["template"];
        let proxy: Value =
            serde_json::from_str(text(&pod["metadata"]["annotations"]["proxy.istio.io/config"]))?;
        assert_eq!(proxy["terminationDrainDuration"], format!("{seconds}s"));
        assert_eq!(proxy["drainDuration"], format!("{of_listeners}s"));
        assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], seconds + 5);

        let manifests = Manifests::generate("envoy-gateway", &file).await?;
        assert_eq!(manifests.spec("EnvoyProxy")["shutdown"]["drainTimeout"], in_envoy_gateway);
        let idle = &manifests.spec("ClientTrafficPolicy")["timeout"]["http"]["streamIdleTimeout"];
        assert_eq!(idle, if seconds > 3600 { "31h" } else { "3660s" });
    }
    Ok(())
}

/// K4. `make test-manifests-server` runs the command itself.
#[tokio::test]
async fn the_command_at_a_files_top_removes_just_what_another_file_has_left() -> Result<()> {
    let names = |resources: Vec<&Value>| -> BTreeSet<String> {
        let name =
            |it: &Value| json!([it["kind"], it["metadata"]["namespace"], it["metadata"]["name"]]);
        resources.into_iter().map(|it| name(it).to_string()).collect()
    };
    let (one, two) =
        (file(json!({})), file(json!({"backends": {"b": {"url": "http://b.example"}}})));
    let neighbour = file(json!({"mesh": {"namespace": "other"}}));
    for (earlier, earlier_file, later) in [
        ("istio --setup two-hops", &one, "istio --setup drop-in"),
        ("istio --setup drop-in", &one, "istio --setup drop-in --traffic-extension"),
        ("istio --setup held", &two, "istio --setup held"),
        ("envoy-gateway --setup held", &one, "envoy-gateway --setup relay"),
    ] {
        let beside = Manifests::generate(earlier, &neighbour).await?;
        let earlier = Manifests::generate(earlier, earlier_file).await?;
        let later = Manifests::generate(later, &one).await?;
        let command = later.yaml.lines().find(|line| line.contains("kubectl delete")).unwrap();
        let is_selected = |resource: &&Value| {
            let label = |key: &str| text(&resource["metadata"]["labels"][key]).to_owned();
            command.split('\'').nth(1).unwrap().split(',').all(|term| match term.split_once("!=") {
                Some((key, value)) => label(key) != value,
                None => term.split_once('=').is_some_and(|(key, value)| label(key) == value),
            })
        };
        assert!(earlier.resources.iter().all(|it| is_selected(&it)), "{command}");
        let kept = later.resources.iter().chain(&beside.resources);
        assert_eq!(names(kept.filter(is_selected).collect()), BTreeSet::new());
        let (before, after) =
            (Vec::from_iter(&earlier.resources), Vec::from_iter(&later.resources));
        assert!(!names(before).is_subset(&names(after)), "nothing is left to remove");
    }
    Ok(())
}

/// K8.
#[tokio::test]
async fn each_set_up_can_pull_a_pinned_image_from_a_private_registry() -> Result<()> {
    let digest = "0123456789abcdef".repeat(4);
    let mesh = json!({"module": "oci://registry.example/filter:1", "sha256": digest, "pull_secret": "login"});
    let file = file(json!({"mesh": mesh}));
    let pod = "/provider/kubernetes/envoyDeployment/pod";
    for (args, kind, place) in [
        ("istio --setup drop-in", "WasmPlugin", "/imagePullSecret"),
        ("istio --setup drop-in --traffic-extension", "TrafficExtension", "/wasm/imagePullSecret"),
        ("istio --setup held", "Deployment", "/template/spec/volumes/0/secret/secretName"),
        ("istio --setup relay", "Deployment", "/template/spec/volumes/0/secret/secretName"),
        ("envoy-gateway", "EnvoyExtensionPolicy", "/wasm/0/code/image/pullSecretRef/name"),
        ("envoy-gateway --setup relay", "EnvoyProxy", &format!("{pod}/imagePullSecrets/0/name")),
    ] {
        let manifests = Manifests::generate(args, &file).await?;
        assert_eq!(manifests.spec(kind).pointer(place), Some(&json!("login")), "{args}");
        assert!(manifests.yaml.contains(&digest), "{args}");
        if kind == "EnvoyProxy" {
            let image = manifests.spec(kind).pointer(&format!("{pod}/volumes/0/image/reference"));
            assert_eq!(image, Some(&json!(format!("registry.example/filter:1@sha256:{digest}"))));
        }
    }
    Ok(())
}

/// K8.
#[tokio::test]
async fn both_ends_agree_on_mutual_tls() -> Result<()> {
    for (setup, asked, expected) in [
        ("relay", false, Value::Null),
        ("relay", true, json!("ISTIO_MUTUAL")),
        ("drop-in", true, json!("ISTIO_MUTUAL")),
        ("two-hops", false, json!("ISTIO_MUTUAL")),
    ] {
        let file = file(json!({"mesh": {"mutual_tls": asked}}));
        let manifests = Manifests::generate(&format!("istio --setup {setup}"), &file).await?;
        assert_eq!(manifests.spec("Gateway")["servers"][0]["tls"]["mode"], expected, "{setup}");
        assert_eq!(manifests.spec("DestinationRule")["trafficPolicy"]["tls"]["mode"], expected);
    }
    Ok(())
}

/// K8.
#[tokio::test]
async fn a_plugin_that_is_moved_to_a_sidecar_leaves_incoming_requests_alone() -> Result<()> {
    for (option, kind) in [("", "WasmPlugin"), (" --traffic-extension", "TrafficExtension")] {
        let args = format!("istio --setup drop-in{option}");
        let manifests = Manifests::generate(&args, &file(json!({}))).await?;
        assert_eq!(manifests.spec(kind)["match"], json!([{"mode": "CLIENT"}]));
    }
    Ok(())
}

/// K8: twice the listener's 33 MiB, as with plain Envoy.
#[tokio::test]
async fn routes_have_room_for_a_held_request_and_one_more_read() -> Result<()> {
    let (file, kubernetes) = (file(json!({})), Kubernetes::new());
    for bootstrap in [
        istio::gateway(&Manifests::generate("istio --setup held", &file).await?, &kubernetes),
        gateway::proxy(
            &Manifests::generate("envoy-gateway --setup held", &file).await?,
            &kubernetes,
        ),
    ] {
        let mut listener = bootstrap["static_resources"]["listeners"][0].clone();
        let hosts = &super::model::manager_of(&mut listener)["route_config"]["virtual_hosts"];
        let limits = Vec::from_iter(items(hosts).map(|host| &host["request_body_buffer_limit"]));
        assert_eq!(limits, [&json!(66 << 20)]);
    }
    Ok(())
}
