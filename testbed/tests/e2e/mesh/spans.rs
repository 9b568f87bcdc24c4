//! `proxy.tracing` in a mesh.

use anyhow::Result;

use super::model::{Kubernetes, Manifests};
use super::{gateway, istio, start};
use crate::install::{finished, tokenclock};
use crate::monitoring::spans::{export_at_once, has_span_tags, new_trace, spans_of};
use crate::support::*;

#[tokio::test]
async fn an_attempt_is_a_span_with_its_figures() -> Result<()> {
    let _seat = seats::one().await;
    if !has_span_tags().await? {
        return Ok(());
    }
    let a = Backend::start("a", healthy()).await?;
    let collector = Backend::start("collector", Script::new().raw("")).await?;
    let file = json!({"backends": {"a": {"url": a.url()}}, "proxy": {"tracing": {"url": collector.url()}}});
    let kubernetes = Kubernetes::new();
    // The relay also has a span for the call, and one for the stream that it keeps open.
    for (args, count) in [
        ("istio --setup drop-in", 1),
        ("istio --setup relay", 3),
        ("envoy-gateway --setup held", 1),
        ("envoy-gateway --setup relay", 3),
    ] {
        let control_plane = if args.starts_with("istio") { istio::gateway } else { gateway::proxy };
        let mut bootstrap = control_plane(&Manifests::generate(args, &file).await?, &kubernetes);
        export_at_once(&mut bootstrap);
        let envoy = start(&bootstrap).await?;
        let (trace, parent) = new_trace();
        let call = Call::chat().header("traceparent", parent);
        assert_served_by(&Client::loopback()?.send(envoy.url(), &call).await, "a");

        let spans = spans_of(&collector, &trace, count).await;
        let attempt = spans.iter().find(|span| span.get("tokenclock.attempt") == "1").unwrap();
        let told = ["tokenclock.backend", "tokenclock.outcome"].map(|name| attempt.get(name));
        assert_eq!(told, ["a", "ok"], "{args}");
        assert_eq!(spans.iter().any(|span| span.id == attempt.parent), count > 1, "{args}");
    }
    Ok(())
}

#[tokio::test]
async fn the_one_set_up_that_cannot_trace_says_so() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let tracing = json!({"tracing": {"url": "http://collector.example:4318"}});
    std::fs::write(
        &file,
        json!({"backends": {"a": {"url": "http://a"}}, "proxy": tracing}).to_string(),
    )?;
    for (setup, warns) in [("drop-in", true), ("held", false)] {
        let mut command = tokenclock(["generate", "envoy-gateway", "--setup", setup]);
        let said = String::from_utf8(finished(command.arg(file.path())).await?.stderr)?;
        assert_eq!(said.contains("proxy.tracing"), warns, "{said}");
    }
    Ok(())
}
