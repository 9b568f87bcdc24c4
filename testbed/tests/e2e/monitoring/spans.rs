//! Envoy's tracer, as `generate envoy` sets it up, sends each attempt to a collector.

use anyhow::Result;
use tokenclock::envoy::{Envoy, Launch, binary};
use tokenclock::mock::Break;

use super::otlp::{self, Span};
use crate::install::generate::generate;
use crate::install::{assert_refused, printed};
use crate::support::*;

const CLIENT_SPAN: &str = "00f067aa0ba902b7";

/// Whether the Envoy under test takes a format string as a tag's value. It says so if not.
pub async fn has_span_tags() -> Result<bool> {
    let is_too_old = binary::version(binary::find().await?)?.contains("1.36.");
    if is_too_old {
        eprintln!("skipped: spans need Envoy 1.37 or later");
    }
    Ok(!is_too_old)
}

/// Waits until the collector has this many spans of a trace, and gives them in the order of attempts.
pub async fn spans_of(collector: &Backend, trace: &str, count: usize) -> Vec<Span> {
    let deadline = Instant::now() + secs(30);
    loop {
        let exports = collector.requests();
        assert!(exports.iter().all(|export| export.path == "/v1/traces"));
        let mut spans: Vec<_> = exports.iter().flat_map(|it| otlp::spans(&it.body)).collect();
        spans.retain(|span| span.trace == trace);
        if spans.len() >= count {
            spans.sort_by_key(|span| span.get("tokenclock.attempt").to_owned());
            return spans;
        }
        assert!(Instant::now() < deadline, "expected {count} spans: {spans:#?}");
        sleep(ms(50)).await;
    }
}

/// Has Envoy send each span at once, and not every five seconds.
pub fn export_at_once(bootstrap: &mut Value) {
    let flush = json!({ "tracing.opentelemetry.min_flush_spans": 1 });
    bootstrap["layered_runtime"] = json!({ "layers": [{ "name": "test", "static_layer": flush }] });
}

/// A new trace, and the header with which a client that has a span in it calls.
pub fn new_trace() -> (String, String) {
    let trace = format!("{:032x}", fastrand::u128(1..));
    let parent = format!("00-{trace}-{CLIENT_SPAN}-01");
    (trace, parent)
}

struct Traced {
    envoy: Envoy,
    setup: Setup,
    a: Backend,
    b: Backend,
    collector: Backend,
    _folder: tempfile::TempDir,
}

fn answer() -> Script {
    Script::new().role().tokens(4, ms(10)).finish_reason("stop").usage(900, 4, 600).done()
}

impl Traced {
    async fn start(setup: Setup, mut file: Value) -> Result<Self> {
        let (a, b) = (Backend::start("a", answer()).await?, Backend::start("b", answer()).await?);
        let collector = Backend::start("collector", Script::new().raw("")).await?;
        file["backends"]["a"]["url"] = json!(a.url());
        file["backends"]["b"]["url"] = json!(b.url());
        file["routing"] = json!({ "prefer": ["a"], "fallback": ["b"], "signals": [] });
        file["deadlines"] = json!({ "first_token": "2s", "stall": "1s" });
        file["proxy"] = json!({ "listen": "127.0.0.1:0", "tracing": { "url": collector.url() } });
        let folder = tempfile::tempdir()?;
        let options = ["--setup", setup.as_str(), "--write-module", "filter.wasm"];
        let yaml = printed(&mut generate(folder.path(), &file, &options)?).await?;
        let mut bootstrap = serde_norway::from_str(&yaml)?;
        export_at_once(&mut bootstrap);
        let envoy = Envoy::start_raw(&bootstrap, &Launch::default()).await?;
        Ok(Self { envoy, setup, a, b, collector, _folder: folder })
    }

    /// Sends a call, checks where its spans hang, and gives those of its attempts.
    async fn attempts(&self, call: Call, count: usize) -> Result<Vec<Span>> {
        let (trace, parent) = new_trace();
        Client::loopback()?.send(self.envoy.url(), &call.header("traceparent", parent)).await;
        let others =
            usize::from(self.setup.has_two_hops()) + usize::from(self.setup == Setup::Relay);
        let spans = spans_of(&self.collector, &trace, count + others).await;
        let call = spans.iter().find(|span| span.parent == CLIENT_SPAN).expect("the call's span");
        assert!(
            spans.iter().all(|span| span.id == call.id || span.parent == call.id),
            "{spans:#?}"
        );
        let carriers = spans.iter().filter(|span| span.get("tokenclock.kind") == "carrier");
        assert_eq!(carriers.count(), usize::from(self.setup == Setup::Relay));
        let attempts: Vec<_> =
            spans.into_iter().filter(|span| !span.get("tokenclock.attempt").is_empty()).collect();
        assert_eq!(attempts.len(), count, "{attempts:#?}");
        Ok(attempts)
    }
}

/// Each attempt's kind, backend, outcome, reason and verdict.
fn told(attempts: &[Span]) -> Vec<String> {
    let names = ["kind", "backend", "outcome", "reason", "retry"];
    let words = |span: &Span| names.map(|name| span.get(&format!("tokenclock.{name}"))).join(" ");
    attempts.iter().map(|it| words(it).split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[tokio::test]
async fn in_each_set_up_an_attempt_is_a_span_with_its_figures_however_it_ends() -> Result<()> {
    let _seat = seats::one().await;
    if !has_span_tags().await? {
        return Ok(());
    }
    for setup in Setup::ALL_GUARDED {
        let proxy = Traced::start(setup, json!({})).await?;
        let call = Call::chat().model("a \"model\"").set("max_tokens", json!(64));
        let healthy = proxy.attempts(call, 1).await?;
        assert_eq!(told(&healthy), ["first a ok"], "{setup:?}");
        let (span, timeline) = (&healthy[0], &proxy.envoy.wait_for_timelines(1).await?[0]);
        for (attribute, value) in [
            ("gen_ai.operation.name", "chat"),
            ("gen_ai.request.model", "a \"model\""),
            ("gen_ai.request.stream", "true"),
            ("gen_ai.request.max_tokens", "64"),
            ("gen_ai.usage.input_tokens", "900"),
            ("gen_ai.usage.output_tokens", "4"),
            ("gen_ai.usage.cache_read.input_tokens", "600"),
            ("tokenclock.input_tokens_estimated", "false"),
            ("tokenclock.replica", &proxy.a.address().to_string()),
        ] {
            assert_eq!(span.get(attribute), value, "{attribute} in {setup:?}");
        }
        assert!(!span.attributes.contains_key("error.type"), "{span:#?}");
        let figure = |attribute| span.get(attribute).parse::<f64>().ok();
        assert_eq!(figure("tokenclock.queue_ms"), timeline.queue_ms);
        assert_eq!(figure("tokenclock.first_token_ms"), timeline.first_token_ms);
        let seconds = timeline.first_token_ms.map(|ms| ms.round() / 1e3);
        assert_eq!(figure("gen_ai.response.time_to_first_chunk"), seconds);
        let sent_on = proxy.a.requests()[0].header("traceparent").map(str::to_owned);
        assert_eq!(sent_on, Some(format!("00-{}-{}-01", span.trace, span.id)));

        let begun = || Script::new().role().tokens(2, ms(10));
        for (script, call, expected) in [
            (begun().hang(), Call::chat(), "first a stall_timeout stall_timeout committed"),
            (begun().wait(ms(200)).reset(), Call::chat(), "first a upstream_error upstream_error"),
            (
                Script::healthy(999, ms(20)),
                Call::chat().leave_after(ms(700)),
                "first a client_gone",
            ),
        ] {
            proxy.a.play(script);
            let broken = proxy.attempts(call, 1).await?;
            assert_eq!(told(&broken), [expected], "{setup:?}");
            assert_eq!(broken[0].get("error.type"), broken[0].get("tokenclock.reason"));
            assert_ne!(broken[0].get("tokenclock.first_token_ms"), "");
        }
        if setup.has_two_hops() {
            proxy.a.play(Script::silent());
            let expected =
                ["first a first_token_timeout first_token_timeout failover", "retry b ok"];
            assert_eq!(told(&proxy.attempts(Call::chat(), 2).await?), expected, "{setup:?}");
        }

        proxy.a.play(Script::new().raw("{}"));
        let (trace, parent) = new_trace();
        let other = tokenclock::http::loopback_builder().build()?;
        other
            .get(format!("{}/health", proxy.envoy.url()))
            .header("traceparent", parent)
            .send()
            .await?;
        let spans = spans_of(&proxy.collector, &trace, 1 + usize::from(setup.has_two_hops())).await;
        let is_ours = |name: &String| {
            ["tokenclock.", "gen_ai.", "error."].iter().any(|it| name.starts_with(it))
        };
        assert!(!spans.iter().any(|span| span.attributes.keys().any(is_ours)), "{spans:#?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_hedge_and_a_continuation_are_spans_of_one_call() -> Result<()> {
    let _seat = seats::one().await;
    if !has_span_tags().await? {
        return Ok(());
    }
    let continues = json!({ "continuation": "continue_final_message" });
    let file =
        json!({ "backends": { "a": continues, "b": continues }, "hedge": { "after": "300ms" } });
    let proxy = Traced::start(Setup::Relay, file).await?;
    let story = || Script::continuable(12, ms(5));
    proxy.a.play(story());
    proxy.a.play_once(Script::silent());
    proxy.b.play(story().breaks_after(4, Break::Stall));

    let attempts = proxy.attempts(Call::chat(), 3).await?;

    let stalled = "hedge b stall_timeout stall_timeout continued";
    assert_eq!(told(&attempts), ["first a superseded", stalled, "continuation a ok"]);
    assert_eq!(attempts[1].get("gen_ai.usage.output_tokens"), "4");
    Ok(())
}

#[tokio::test]
async fn a_bad_collector_is_named() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (tracing, expected) in [
        (json!({}), "proxy.tracing: it needs a `url`"),
        (json!({ "url": "collector:4318" }), "proxy.tracing: `collector:4318` is not an http"),
        (json!({ "url": "http://c", "sample_percent": 101 }), "sample_percent: expected 0 to 100"),
        (json!({ "uri": "http://c" }), "unknown field `uri`"),
    ] {
        let file =
            json!({ "backends": { "a": { "url": "http://a" } }, "proxy": { "tracing": tracing } });
        assert_refused(&mut generate(folder.path(), &file, &[])?, &[expected]).await?;
    }
    Ok(())
}
