//! What `up` prints.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, UNIX_EPOCH};

use tokenclock_core::names::{Choice, Kind, Mode, NotContinued, ReplicaChoice, Verdict};
use tokenclock_core::telemetry::timeline::Timeline;

use crate::deploy::envoy::{Backend, ProxySettings, RunningEnvoy, Setup};

pub fn greeting(
    proxy: &ProxySettings,
    envoy: &RunningEnvoy,
    hosts: &BTreeMap<String, Vec<SocketAddr>>,
) -> String {
    let url = envoy.url();
    let mut text = format!(
        "Listening on {url} ({}). Give OpenAI clients the base URL {url}/v1\n",
        proxy.setup.as_str()
    );
    for backend in &proxy.backends {
        let lists = |list: &&str| {
            proxy.config["routing"][list]
                .as_array()
                .is_some_and(|names| names.contains(&backend.name.as_str().into()))
        };
        let role = ["prefer", "fallback"].into_iter().find(lists).unwrap_or("backend");
        let hosts = hosts.get(&backend.name).map_or(&[][..], Vec::as_slice);
        text += &format!("  {role:<9} {} = {}", backend.name, place(backend, hosts));
        let method = proxy.config["backends"][&backend.name]["continuation"].as_str();
        if let Some(method) = method.filter(|_| proxy.setup == Setup::Relay) {
            text += &format!(", continues by {method}");
        }
        text.push('\n');
    }
    let status_path = proxy.config["status_path"].as_str().unwrap_or_default();
    text += &format!(
        "  status    {url}{status_path}\n  metrics   {}/stats/prometheus\n",
        envoy.admin_url()
    );
    text + "A line follows for each attempt; times of day are UTC. Ctrl-C stops.\n"
}

fn place(backend: &Backend, hosts: &[SocketAddr]) -> String {
    const SHOWN: usize = 8;
    if !backend.is_pool() {
        return backend.url.clone();
    }
    let name = if backend.urls.is_some() { String::new() } else { format!("{}, ", backend.url) };
    let mut shown: Vec<_> = hosts.iter().take(SHOWN).map(SocketAddr::to_string).collect();
    shown.extend((hosts.len() > SHOWN).then(|| "…".into()));
    match hosts.len() {
        0 => format!("{name}a pool with no address yet"),
        count => format!("{name}a pool of {count}: {}", shown.join(", ")),
    }
}

/// One attempt: when it ended, where and how, then the figures that it has.
pub fn attempt(timeline: &Timeline, backends: &[Backend]) -> String {
    let ended_ms = timeline.start_unix_ms.unwrap_or(0) + timeline.total_ms.unwrap_or(0.0) as u64;
    let ended =
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(ended_ms)).to_string();
    let call: String = timeline.request_id.as_deref().unwrap_or("-").chars().take(8).collect();
    let backend = timeline.backend.as_deref().unwrap_or("-");
    let head = format!(
        "{}  {call:<8} #{}  {backend:<8} {:<19}",
        &ended[11..19],
        timeline.attempt,
        timeline.outcome
    );

    let waited = |name, ms: Option<f64>| {
        ms.filter(|&ms| ms >= 10.0).map(|ms| format!("{name} {}", time(ms)))
    };
    let about = if timeline.output_tokens_estimated { "~" } else { "" };
    let in_pool = backends.iter().any(|known| known.name == backend && known.is_pool());
    let facts = [
        kind(timeline),
        replica(timeline, in_pool),
        timeline.cause.as_ref().map(|cause| match timeline.status {
            Some(status) => format!("{status} {cause}"),
            None => cause.clone(),
        }),
        waited("back-off", timeline.backoff_ms),
        waited("model load", timeline.model_load_ms),
        waited("queue", timeline.queue_ms),
        timeline.first_token_ms.map(|ms| format!("first token {}", time(ms))),
        timeline
            .output_tokens
            .filter(|&count| count > 0)
            .map(|count| format!("{about}{count} tokens")),
        timeline.gap_mean_ms.map(|ms| format!("gap {}", time(ms))),
        timeline.gap_cv.map(|cv| format!("CV {cv:.2}")),
        timeline.total_ms.map(|ms| format!("total {}", time(ms))),
        choice(timeline),
        retry(timeline),
        (timeline.mode.as_deref() == Some(Mode::Observe.as_str())).then(|| "observed only".into()),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    // The request id is the client's.
    format!("{head} {}", facts.join(", ")).replace(char::is_control, "?")
}

/// A retry or a poll shows in the line of the attempt before it.
fn kind(timeline: &Timeline) -> Option<String> {
    match (Kind::parse(timeline.kind.as_deref()?)?, &timeline.continuation) {
        (Kind::Continuation, Some(method)) => Some(format!("continuation by {method}")),
        (kind @ (Kind::Continuation | Kind::Hedge), _) => Some(kind.to_string()),
        _ => None,
    }
}

fn replica(timeline: &Timeline, in_pool: bool) -> Option<String> {
    let address = timeline.replica.as_deref()?;
    match timeline.replica_choice.as_deref() {
        Some(choice) if choice != ReplicaChoice::Envoy.as_str() => {
            Some(format!("at {address} ({choice})"))
        }
        _ => in_pool.then(|| format!("at {address}")),
    }
}

fn choice(timeline: &Timeline) -> Option<String> {
    let choice = Choice::parse(timeline.choice.as_deref()?)?;
    match (choice, &timeline.signal) {
        (Choice::EnvoyRoute | Choice::Preferred | Choice::Retry, _) => None,
        (_, Some(signal)) => Some(format!("{choice} ({signal})")),
        (_, None) => Some(choice.to_string()),
    }
}

fn retry(timeline: &Timeline) -> Option<String> {
    let word = timeline.retry.as_deref();
    let verdict = word.and_then(Verdict::parse);
    let on = timeline.retry_to.as_ref().map_or(String::new(), |backend| format!(" on {backend}"));
    Some(match (verdict, timeline.not_continued.as_deref()) {
        (Some(Verdict::Continued), _) => format!("continued{on}"),
        (Some(Verdict::Hedged), _) => "left to the attempt beside it".into(),
        (Some(Verdict::Sibling), _) => "retry on a sibling".into(),
        (Some(verdict), _) if verdict.retries() => format!("retry{on}"),
        (_, Some(reason)) if reason == NotContinued::NoRetry.as_str() => {
            format!("not continued ({})", word.unwrap_or(reason))
        }
        (_, Some(reason)) => format!("not continued ({reason})"),
        (_, None) => format!("no retry ({})", word?),
    })
}

fn time(ms: f64) -> String {
    if ms < 999.5 { format!("{ms:.0} ms") } else { format!("{:.1} s", ms / 1e3) }
}

/// The part of a line of Envoy's log that the user should see.
pub fn notice(line: &str) -> Option<&str> {
    if line.contains("tokenclock timeline ") {
        return None;
    }
    let from_filter = line.contains("[wasm]").then(|| line.rsplit_once("tokenclock: ")).flatten();
    let is_serious =
        line.starts_with("backend ") || line.contains("[error]") || line.contains("[critical]");
    from_filter.map(|(_, message)| message).or(is_serious.then_some(line))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn line(timeline: serde_json::Value) -> String {
        attempt(&serde_json::from_value(timeline).unwrap(), &[Backend::pool("pool", ["http://x"])])
    }

    #[test]
    fn only_a_pool_shows_its_replica() {
        for (backend, choice, ending) in [
            ("pool", "prefix", " at [::1]:80 (prefix), retry on a sibling"),
            ("pool", "envoy", " at [::1]:80, retry on a sibling"),
            ("a", "envoy", "  retry on a sibling"),
        ] {
            let line = line(json!({
                "backend": backend, "replica": "[::1]:80", "replica_choice": choice,
                "outcome": "upstream_error", "retry": "sibling", "retry_to": backend,
            }));
            assert!(line.ends_with(ending), "{line}");
        }
    }

    #[test]
    fn hedges_and_continuations_do_not_read_as_retries() {
        for (timeline, ending) in [
            (json!({ "retry": "continued", "retry_to": "b" }), " continued on b"),
            (
                json!({ "kind": "continuation", "continuation": "prefix" }),
                " continuation by prefix",
            ),
            (
                json!({ "retry": "committed", "not_continued": "tool_call" }),
                " not continued (tool_call)",
            ),
            (
                json!({ "retry": "max_attempts", "not_continued": "no_retry" }),
                " not continued (max_attempts)",
            ),
            (
                json!({ "kind": "hedge", "retry": "hedged" }),
                " hedge, left to the attempt beside it",
            ),
            (json!({ "kind": "retry", "retry": "committed" }), "  no retry (committed)"),
        ] {
            let line = line(timeline);
            assert!(line.ends_with(ending), "{line}");
        }
    }

    #[test]
    fn a_failover_reads_as_two_lines_of_one_call() {
        let first = line(json!({
            "request_id": "0123\u{1b}56789", "attempt": 1, "start_unix_ms": 3_600_000, "backend": "a",
            "outcome": "first_token_timeout", "queue_ms": 0.2, "total_ms": 5004.0, "retry": "failover", "retry_to": "b",
        }));
        assert_eq!(
            first,
            "01:00:05  0123?567 #1  a        first_token_timeout total 5.0 s, retry on b"
        );
        let second = line(json!({
            "request_id": "r", "attempt": 2, "backend": "b", "outcome": "ok", "choice": "retry", "first_token_ms": 80.4,
            "output_tokens": 12, "gap_mean_ms": 25.0, "gap_cv": 0.081, "total_ms": 360.0,
        }));
        assert!(
            second.ends_with("first token 80 ms, 12 tokens, gap 25 ms, CV 0.08, total 360 ms"),
            "{second}"
        );
    }
}
