//! JSON in camelCase, with lone values for lists, and two listeners that lead to one pool.

use super::*;

#[tokio::test]
async fn both_listeners_are_guarded_and_each_keeps_its_own_settings() -> Result<()> {
    let _seat = seats::one().await;
    let site = Backend::start("site", web_page()).await?;
    let answer = || Script::healthy(3, ms(1));
    let (one, two) =
        (Backend::start("one", answer()).await?, Backend::start("two", answer()).await?);
    let existing =
        Existing::serving("teams.json", &[(27202, &site), (27203, &one), (27204, &two)])?;
    let file =
        json!({ "backends": { "main": { "cluster": "models", "api_key_env": "SPARE_KEY" } } });
    let other_listener = async |envoy: &Envoy| {
        let url = format!("{}/v1/chat/completions", envoy.listener_url("intranet").unwrap());
        exchange(plain_client()?.post(url).body(Call::chat().payload()), &site).await
    };
    let before = other_listener(&existing.start_unchanged().await?).await?;

    for setup in Setup::ALL_GUARDED {
        let envoy = existing.start(&file, setup, &["--filter-file", "filter.yaml"]).await?;
        assert_eq!(other_listener(&envoy).await?, before);
        let send = async |listener| {
            let call =
                Call::chat().header("x-tokenclock-route", "1").header("x-real-ip", "10.0.0.1");
            Client::loopback().unwrap().send(envoy.listener_url(listener).unwrap(), &call).await
        };
        for listener in ["staff", "guests", "guests"] {
            assert_served_by(&send(listener).await, "main");
            let requests = one.requests().into_iter().chain(two.requests());
            let received = requests.max_by_key(|request| request.arrived).unwrap();
            assert_eq!(received.header("host"), Some(&*format!("{listener}.internal")));
            assert_eq!(received.header("authorization"), Some("Bearer spare-key"));
            assert_eq!(received.header("x-real-ip"), None);
        }
        // Their limit is two calls an hour.
        assert_eq!(send("guests").await.status, Some(429));
        assert_eq!(their_log(&envoy, 5).await.len(), 5);
        let timelines = envoy.wait_for_timelines(3).await?;
        assert!(timelines.len() == 3 && timelines.iter().all(|it| it.replica.is_some()));
        envoy.wait_for_metric(&[r#"backend="main""#, r#"site="lab""#]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_backend_may_be_a_cluster_that_envoy_discovers() -> Result<()> {
    let _seat = seats::one().await;
    let one = Backend::start("one", Script::healthy(3, ms(1))).await?;
    let existing = Existing::serving("teams.json", &[(27203, &one)])?;
    let mut bootstrap = tokenclock::document::read(&existing.folder.path().join(existing.name()))?;
    let mut cluster = bootstrap["staticResources"]["clusters"].as_array_mut().unwrap().remove(0);
    cluster["loadAssignment"]["endpoints"][0]["lbEndpoints"].as_array_mut().unwrap().pop();
    cluster["@type"] = json!("type.googleapis.com/envoy.config.cluster.v3.Cluster");
    let clusters = existing.folder.path().join("clusters.json");
    fs::write(&clusters, json!({ "resources": [cluster] }).to_string())?;
    bootstrap["dynamicResources"] =
        json!({ "cdsConfig": { "pathConfigSource": { "path": clusters } } });
    bootstrap["node"] = json!({ "id": "teams", "cluster": "teams" });
    let text = bootstrap
        .to_string()
        .replace("\"virtualHosts\"", "\"validateClusters\":false,\"virtualHosts\"");
    existing.write(&existing.name(), &text)?;

    let file = json!({ "backends": { "main": { "cluster": "models" } } });
    let merged =
        existing.merge(&file, &["--setup", "relay", "--write-module", "filter.wasm"]).await?;

    assert!(merged.notes.contains("cluster models is not in the file"), "{}", merged.notes);
    existing.write("merged.json", &merged.bootstrap)?;
    let envoy = existing.start_file("merged.json").await?;
    assert_served_by(&Client::loopback()?.send(envoy.url(), &Call::chat()).await, "main");
    Ok(())
}
