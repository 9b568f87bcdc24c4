//! Attempts become spans on the user's own tracer, or on one that is added.

use super::*;
use crate::monitoring::spans::{export_at_once, has_span_tags, new_trace, spans_of};

/// One listener and one model server. With a `collector`, it is traced and has a tag of its own.
fn bootstrap(model: &Backend, collector: Option<&Backend>) -> Value {
    let cluster = |server: &Backend| {
        let socket = json!({ "address": "127.0.0.1", "port_value": server.address().port() });
        let hosts = json!([{ "lb_endpoints": [{ "endpoint": { "address": { "socket_address": socket } } }] }]);
        json!({ "name": server.name(), "load_assignment": { "cluster_name": server.name(), "endpoints": hosts } })
    };
    let mut bootstrap = serde_norway::from_str::<Value>(&sample("gateway.yaml")).unwrap();
    bootstrap["static_resources"]["clusters"] =
        [Some(model), collector].into_iter().flatten().map(cluster).collect();
    bootstrap["static_resources"]["listeners"][0]["address"]["socket_address"]["port_value"] =
        json!(0);
    bootstrap.as_object_mut().unwrap().remove("admin");
    let manager = bootstrap.pointer_mut(MANAGER).unwrap();
    manager["http_filters"] = json!([manager["http_filters"][3]]);
    let route = json!({ "match": { "prefix": "/v1/" }, "route": { "cluster": model.name() } });
    manager["route_config"] =
        json!({ "virtual_hosts": [{ "name": "api", "domains": ["*"], "routes": [route] }] });
    if let Some(collector) = collector {
        let uri = json!({ "uri": format!("{}/v1/traces", collector.url()), "cluster": collector.name(), "timeout": "5s" });
        manager["tracing"] = json!({
            "custom_tags": [{ "tag": "site", "literal": { "value": "lab" } }],
            "provider": { "name": "otel", "typed_config": {
                "@type": "type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig",
                "http_service": { "http_uri": uri },
            } },
        });
    }
    export_at_once(&mut bootstrap);
    bootstrap
}

#[tokio::test]
async fn an_attempt_is_a_span_on_their_tracer_or_on_ours() -> Result<()> {
    let _seat = seats::one().await;
    if !has_span_tags().await? {
        return Ok(());
    }
    let model = Backend::start("model", Script::healthy(3, ms(1))).await?;
    let collector = Backend::start("collector", Script::new().body("")).await?;
    let backends = json!({ "main": { "cluster": "model" } });
    let theirs = json!({ "backends": backends, "log": { "spans": true } });
    let ours = json!({ "backends": backends, "proxy": { "tracing": { "url": collector.url() } } });
    for (file, own, setup, count) in [
        (&theirs, Some(&collector), Setup::Held, 1),
        (&theirs, Some(&collector), Setup::Relay, 3),
        (&ours, None, Setup::TwoHops, 2),
    ] {
        let existing = Existing::new(&bootstrap(&model, own).to_string())?;
        let envoy = existing.start(file, setup, &[]).await?;
        let (trace, parent) = new_trace();
        Client::loopback()?.send(envoy.url(), &Call::chat().header("traceparent", parent)).await;

        let spans = spans_of(&collector, &trace, count).await;
        let having = |name, value| spans.iter().filter(|span| span.get(name) == value).count();
        assert_eq!(having("tokenclock.backend", "main"), 1, "{spans:#?}");
        assert_eq!(having("tokenclock.outcome", "ok"), 1, "{spans:#?}");
        assert_eq!(having("site", "lab"), usize::from(own.is_some()), "{spans:#?}");

        let options = ["--setup", setup.as_str()];
        let once = existing.merge(file, &options).await?.bootstrap;
        let again = Existing::new(&once)?;
        assert_eq!(again.merge(file, &options).await?.bootstrap, once);
        let without = again.merge(&json!({ "backends": backends }), &options).await?.bootstrap;
        assert!(!without.contains("gen_ai.usage"), "{without}");
        assert_eq!(without.contains("OpenTelemetryConfig"), own.is_some());
    }
    Ok(())
}
