//! Seeded worlds: any set-up, configuration, traffic and trouble. They draw no `usize`, whose
//! size would make a seed mean something else on wasm32.

use fastrand::Rng;
use serde_json::Value;
use tokenclock_core::names::Cause;
use tokenclock_core::sim::Cluster;

use crate::prelude::*;

fn one_in(random: &mut Rng, odds: u8) -> bool {
    random.u8(..odds) == 0
}

fn one_of<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[usize::from(random.u8(..choices.len() as u8))].clone()
}

/// `value` one time in `odds`, and otherwise the key's default.
fn sometimes(random: &mut Rng, odds: u8, value: impl Into<Value>) -> Value {
    if one_in(random, odds) { value.into() } else { Value::Null }
}

/// Mostly faults, each before or after a few tokens.
pub fn any_script(random: &mut Rng) -> Script {
    let begun = Script::opens()
        .wait(random.u64(..1200))
        .token()
        .gaps(random.u8(..6).into(), &[random.u64(..600)]);
    match random.u8(..14) {
        0 => Script::silent(),
        1 => Script::opens(),
        2 => Script::fails(),
        3 => Script::loading(),
        4 => Script::error(429, &[("retry-after", &random.u8(..4).to_string())], ""),
        5 => Script::error(400, &[], "maximum context length is 1"),
        6 => Script::silent().wait(random.u64(..50)).then(Step::Reset(Cause::Refused)),
        7 => Script::opens().wait(random.u64(..50)).then(Step::Reset(Cause::Connection)),
        8 => Script::silent().status(503, &[]),
        9 => begun,
        10 => begun.then(Step::End),
        11 => begun.then(Step::Reset(Cause::Connection)),
        _ => begun.finish(),
    }
}

/// Answers that take the core's less usual paths.
fn odd_script(random: &mut Rng) -> Script {
    let error = json!({ "error": { "message": "overloaded", "code": 503 } });
    let call =
        json!({ "tool_calls": [{ "index": 0, "function": { "name": "f", "arguments": "{" } }] });
    let usage = json!({ "choices": [], "usage": { "prompt_tokens": 900, "completion_tokens": 3 } });
    let stop = json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": "stop" }] });
    let text = |text: &str| Step::Body(text.into());
    let used_up = [
        ("content-type", "text/event-stream"),
        ("content-length", "9"),
        ("x-tokenclock-backend", "inner"),
        ("x-ratelimit-remaining-tokens", "0"),
        ("x-ratelimit-reset-tokens", "2s"),
    ];
    let begun = Script::opens().wait(random.u64(..300)).token();
    match random.u8(..14) {
        0 => Script::opens().wait(20).event(error).then(Step::End),
        1 => begun.event(error).wait(random.u64(..900)).then(Step::End),
        2 => begun.delta(call).wait(random.u64(..2500)).finish(),
        3 => begun.gaps(3, &[20]).event(usage).finish(),
        4 => begun.event(stop),
        5 => begun.gaps(12, &[450]).finish(),
        6 => Script::opens().wait(30).then(Step::End),
        7 => Script::silent().status(200, &used_up).wait(90).token().finish(),
        8 => Script::error(503, &[("retry-after", "1")], "busy"),
        9 => Script::error(500, &[("x-should-retry", "false")], "broken"),
        10 => Script::error(404, &[], "no such model"),
        11 => Script::silent().wait(40).then(Step::Reset(Cause::Proxy)),
        12 => {
            Script::silent().status(200, &[]).wait(50).then(text("plain")).wait(700).then(Step::End)
        }
        _ => Script::silent()
            .wait(random.u64(..1500))
            .status(200, &[("content-type", "application/json")])
            .then(text(r#"{"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":9}}"#))
            .then(Step::End),
    }
}

/// What a backend does for a while.
fn any_spell(random: &mut Rng) -> Vec<Script> {
    match random.u8(..12) {
        0 => vec![Script::jittery()],
        1 => vec![Script::answers(100, 70)],
        2 => vec![Script::answers(random.u64(300..1500), 20)],
        3 => vec![Script::opens().wait(100).token().gaps(70, &[5, 5, 50]).finish()],
        4 => vec![any_script(random)],
        5 | 6 => (0..20).map(|_| any_script(random)).collect(),
        7 | 8 => (0..20).map(|_| odd_script(random)).collect(),
        _ => vec![Script::healthy()],
    }
}

fn any_ask(random: &mut Rng) -> Ask {
    let mut ask = Ask::chat()
        .with("stream", json!(!one_in(random, 10)))
        .with("model", json!(one_of(random, &["m", "m", "coder"])))
        .prompt(one_of(random, &[0, 0, 0, 300, 300, 9000]))
        .header("x-tenant", &random.u8(..3).to_string());
    for (odds, name, value) in [
        (4, "x-tokenclock-class", "batch"),
        (60, "x-tokenclock-class", "urgent"),
        (12, "x-tokenclock-budget", "1500ms"),
        (15, "x-tokenclock-routing", r#"{"prefer":["b"],"max_observed_cv":0.3}"#),
        (12, "x-stainless-read-timeout", "0.5"),
        (5, "accept-encoding", "gzip"),
    ] {
        if one_in(random, odds) {
            ask = ask.header(name, value);
        }
    }
    ask.too_large = one_in(random, 25);
    // Every client gives up at some point: nothing else ends an observed call to a silent backend.
    ask.leaves_after_ms = Some(if one_in(random, 12) { random.u64(1..2000) } else { 20_000 });
    ask.upload_pause_ms = one_in(random, 12).then(|| random.u64(1..1500));
    ask
}

fn any_config(random: &mut Rng, setup: Setup) -> Value {
    let slots = |random: &mut Rng| {
        let slots = random.u8(1..6);
        sometimes(random, 2, slots)
    };
    let routes = [
        json!({ "prefer": ["a"], "fallback": ["b"] }),
        json!({ "prefer": ["a"], "fallback": ["b", "c"] }),
        json!({ "prefer": ["a", "b"], "fallback": ["c"] }),
        json!({ "prefer": ["a"], "fallback": [] }),
        json!({ "prefer": [], "fallback": [] }),
    ];
    let mut routing = one_of(random, &routes);
    routing["probe_interval"] = json!(one_of(random, &["100ms", "500ms", "1s"]));
    routing["allow_client_directive"] = json!(random.bool());
    let by_model = json!([{
        "name": "coder",
        "match": { "model": "coder" },
        "mode": sometimes(random, 4, "observe"),
        "deadlines": { "stall": "900ms" },
    }]);
    json!({
        "mode": sometimes(random, 8, "observe"),
        "enforce_percent": sometimes(random, 8, 50),
        "max_output_tokens": sometimes(random, 4, 256),
        "error_events": !one_in(random, 8),
        "backends": {
            "a": {
                "max_concurrent": slots(random),
                "refused_means_loading": random.bool(),
                "cold_after": sometimes(random, 6, "1s"),
            },
            "b": { "max_concurrent": slots(random), "model": sometimes(random, 2, "other") },
            "c": {
                "max_concurrent": slots(random),
                "first_token": sometimes(random, 2, "2s"),
                "drain": one_in(random, 6),
            },
        },
        "routing": routing,
        "deadlines": {
            "upload": "1200ms",
            "queue": "1500ms",
            "model_load": "3s",
            "first_token_per_1k_input": sometimes(random, 3, "100ms"),
            "tool_call_stall": "2s",
            "min_tokens_per_second": sometimes(random, 3, 4),
            "rate_window": "1s",
            "hold": one_of(random, &["700ms", "30s", "30s"]),
            "total": one_of(random, &["3s", "10s", "10s"]),
        },
        "retry": {
            "max_attempts": if setup.has_front_hop() { random.u8(1..5) } else { 1 },
            "same_backend_first": one_in(random, 3),
            "early_failover": random.bool(),
            "budget_ratio": sometimes(random, 3, 0),
            "mark_status": sometimes(random, 4, 510),
        },
        "admission": {
            "max_queued": random.u8(..12),
            "tenant_header": "x-tenant",
            "max_per_tenant": slots(random),
        },
        "rules": sometimes(random, 3, by_model),
    })
}

const HOSTS: [&str; 5] = ["a1", "a2", "a3", "a4", "a5"];

fn pooled(random: &mut Rng, mut config: Value) -> Value {
    config["routing"]["steer_replicas"] = json!(!one_in(random, 4));
    config["routing"]["max_observed_cv"] = sometimes(random, 3, 0.5);
    config["routing"]["affinity"] = sometimes(random, 4, "off");
    config["backends"]["a"]["max_concurrent_per_replica"] = sometimes(random, 2, 2);
    config
}

fn any_cluster(random: &mut Rng) -> Cluster {
    let mut cluster = Cluster::of(HOSTS.into_iter().filter(|_| !one_in(random, 4)));
    cluster.draining.extend(one_in(random, 4).then(|| "a6".into()));
    cluster.ignores_steering = one_in(random, 10);
    cluster.picked = cluster.hosts.first().filter(|_| one_in(random, 10)).cloned();
    cluster
}

/// A call that names its conversation, or makes or refers to one.
fn in_conversation(random: &mut Rng, ask: Ask) -> Ask {
    let name = json!(random.u8(..6).to_string());
    match random.u8(..6) {
        0 => ask.with("prompt_cache_key", name),
        1 => ask.header(":path", "/v1/responses").with("conversation", name),
        _ => ask,
    }
}

/// Backends that take only some calls, on the proxy's key, and limits on size and on whole answers.
fn with_providers(random: &mut Rng, mut config: Value) -> Value {
    config["max_request_size"] = json!("1MiB");
    config["routing"]["when_observing"] = sometimes(random, 2, "preferred");
    config["deadlines"]["response"] = sometimes(random, 2, "800ms");
    config["admission"]["max_queued_size"] = sometimes(random, 2, "64KiB");
    if let Some(by_model) = config["rules"].get_mut(0) {
        by_model["routing"] = json!({ "prefer": ["b"], "fallback": [] });
    }
    for backend in ["a", "b"] {
        config["backends"][backend]["own_key"] = json!(random.bool());
        config["backends"][backend]["classes"] = sometimes(random, 3, json!(["interactive"]));
    }
    config
}

/// Hedges, continuations and the relay's own limits.
pub fn relayed(random: &mut Rng, mut config: Value) -> Value {
    config["hedge"] = json!({ "after": one_of(random, &["off", "auto", "200ms", "600ms"]) });
    config["keep_alive"] = sometimes(random, 2, "300ms");
    config["max_answer_size"] = sometimes(random, 4, "2KiB");
    for backend in ["a", "b", "c"] {
        let methods = [json!("continue_final_message"), json!("replay"), Value::Null];
        config["backends"][backend]["continuation"] = one_of(random, &methods);
    }
    config
}

/// Each has what the one before it has.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Kind {
    Servers,
    /// Backend `a` is a pool whose hosts come and go.
    Pool,
    Providers,
}

/// A calm start and then five spells of trouble, with a reload among them, run to the end.
pub fn run(seed: u64, setup: Setup, kind: Kind) -> Sim {
    let random = &mut Rng::with_seed(seed);
    let (has_pool, has_providers) = (kind >= Kind::Pool, kind >= Kind::Providers);
    let config = any_config(random, setup);
    let config = if has_pool { pooled(random, config) } else { config };
    let config = if has_providers { with_providers(random, config) } else { config };
    let config = if setup == Setup::Relay { relayed(random, config) } else { config };
    let mut sim = Sim::in_setup(setup, config.clone());
    sim.memory.contention.set(random.u32(3..9));
    let mut workers = random.u8(1..4);
    (1..workers).for_each(|_| sim.add_worker(config.clone()));
    for spell in 0..6 {
        if spell > 0 {
            ["a", "b", "c"].into_iter().for_each(|it| _ = sim.play(it, any_spell(random)));
        }
        if has_providers && one_in(random, 4) {
            sim.play("b", [Script::error(401, &[], "no such key")]);
        }
        if has_pool {
            sim.clusters.insert("a".into(), any_cluster(random));
            for host in HOSTS.into_iter().filter(|_| spell > 0) {
                sim.play(
                    host,
                    if random.bool() { any_spell(random) } else { vec![Script::healthy()] },
                );
            }
        }
        if one_in(random, 12) {
            sim.add_worker(any_config(random, setup));
            workers += 1;
        }
        let longest_pause = one_of(random, &[60, 400, 400, 900]);
        for _ in 0..15 {
            let (worker, ask) = (random.u8(..workers).into(), any_ask(random));
            sim.send(worker, if has_pool { in_conversation(random, ask) } else { ask });
            sim.run(random.u64(..longest_pause));
        }
    }
    sim.settle();
    sim
}
