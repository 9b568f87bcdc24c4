//! A replica reads prompts one after another, so a pool counts the tokens that each has yet to read.

use serde_json::Value;
use tokenclock_core::sim::Cluster;

use crate::pools::{HOSTS, all_play, distinct, saying, steered, warm};
use crate::prelude::{test, *};
use crate::relay::{attempts, relay};

/// All of one name have the same home. A later turn must have a longer prompt.
fn named(name: &str, tokens: usize) -> Ask {
    Ask::chat().prompt(tokens).with("prompt_cache_key", json!(name))
}

fn two_workers(config: Value) -> Sim {
    let mut sim = warm(config.clone());
    sim.add_worker(config);
    distinct(&mut sim, 40, 100);
    sim
}

/// Half of its `first_token` is the allowance for 10,000 tokens.
fn allowing(per_replica: Value) -> Value {
    steered(json!({
        "backends": { "a": { "max_concurrent_per_replica": per_replica } },
        "routing": { "fallback": [], "signals": [] },
        "deadlines": { "first_token": "5s", "first_token_per_1k_input": "250ms", "queue": "1m", "total": "2m" },
    }))
}

/// Gives each replica this call's prompt, which it takes `ms` to read.
fn fill(sim: &mut Sim, ask: &Ask, ms: u64) {
    all_play(sim, &Script::answers(ms, 20));
    for name in HOSTS {
        sim.send(0, ask.clone().with("prompt_cache_key", json!(name)));
    }
    sim.run(10);
}

/// Makes this call, and gives its replica and the name of another conversation with that home.
fn home_and_neighbour(sim: &mut Sim, ask: Ask) -> (String, String) {
    let home = sim.call(ask).route().concat();
    let mut names = (0..).map(|it| format!("other {it}"));
    let other = names.find(|name| sim.call(named(name, 1)).route() == [&home]).unwrap();
    (home, other)
}

#[test]
fn a_call_leaves_its_home_while_that_reads_a_long_prompt_from_any_worker() {
    for (tokens, streams, after_ms, stays) in [
        (1900, true, 10, true),
        (2100, true, 10, false),
        (2100, true, 510, true),
        (2100, false, 10, true),
    ] {
        let mut sim = two_workers(allowing(json!(8)));
        let (_, other) = home_and_neighbour(&mut sim, named("long", 1));
        all_play(&mut sim, &Script::answers(500, 20));
        let long = sim.send(0, named("long", tokens).with("stream", json!(streams)));
        sim.run(after_ms);
        let short = sim.send(1, named(&other, 2));
        sim.settle();
        let is_beside = sim.calls[short].route() == sim.calls[long].route();
        assert_eq!(is_beside, stays, "{tokens} tokens, {after_ms} ms later, streams: {streams}");
    }
}

#[test]
fn a_conversation_waits_for_its_replica_as_long_as_its_cache_would_save() {
    for (ahead, stays) in [(6000, true), (8000, false)] {
        let mut sim = warm(allowing(json!(8)));
        let (home, other) = home_and_neighbour(&mut sim, named("mine", 5000));
        sim.send(0, named(&other, ahead));
        assert_eq!(sim.call(named("mine", 5100)).route() == [&home], stays, "{ahead} ahead");
    }
}

#[test]
fn with_no_limit_on_unread_tokens_a_call_stays_with_its_key() {
    let no_allowance = json!({ "backends": { "a": { "max_concurrent_per_replica": 8 } } });
    for config in [steered(json!({})), steered(no_allowance), allowing(Value::Null)] {
        let mut sim = warm(config);
        let (home, other) = home_and_neighbour(&mut sim, named("long", 1));
        sim.send(0, named("long", 50_000));
        assert_eq!(sim.call(named(&other, 2)).route(), [&home]);
    }
}

#[test]
fn what_a_replica_has_cached_is_not_counted_as_unread() {
    let mut sim = warm(allowing(json!(8)));
    let (home, other) = home_and_neighbour(&mut sim, named("mine", 30_000));
    sim.send(0, named("mine", 31_000));
    assert_eq!(sim.call(named(&other, 2)).route(), [&home]);
}

#[test]
fn the_first_token_deadline_allows_for_the_tokens_ahead() {
    let mut sim = warm(allowing(Value::Null));
    let (_, other) = home_and_neighbour(&mut sim, named("long", 1));
    all_play(&mut sim, &Script::answers(9000, 20));
    sim.send(0, named("long", 20_000));
    let call = sim.call(named(&other, 2));
    assert_eq!(attempts(call), ["first ok"]);
    let limit = call.timelines[0].deadlines.unwrap().first_token_ms.unwrap();
    assert!((9990.0..10_020.0).contains(&limit), "{limit}");
}

#[test]
fn a_call_waits_in_the_queue_rather_than_spend_half_its_first_token_behind_other_prompts() {
    // A model that reasons unseen has read its prompt long before its first token.
    for (tokens, effort, waits) in
        [(9900, "none", false), (10_100, "none", true), (10_100, "high", false)]
    {
        let mut sim = warm(allowing(json!(8)));
        fill(&mut sim, &Ask::chat().prompt(tokens).with("reasoning_effort", json!(effort)), 3010);
        let call = sim.call(saying("hello"));
        assert_eq!(attempts(call), ["first ok"]);
        let queued = call.timelines[0].queue_ms.unwrap();
        let expected = if waits { 3000.0..=3050.0 } else { 0.0..=0.0 };
        assert!(expected.contains(&queued), "{queued} ms behind {tokens} tokens");
    }
}

#[test]
fn a_prompt_whose_attempt_ends_with_no_token_is_no_longer_counted() {
    let mut sim = warm(allowing(json!(8)));
    fill(&mut sim, &Ask::chat().prompt(50_000).leaving_after(100), 3000);
    sim.settle();
    all_play(&mut sim, &Script::healthy());
    let call = &sim.call(saying("hello")).timelines[0];
    assert_eq!((call.queue_ms, call.replica_choice.as_deref()), (Some(0.0), Some("prefix")));
}

fn relayed_pool(config: Value) -> Sim {
    let mut sim = relay(steered(config));
    sim.clusters.insert("a".into(), Cluster::of(HOSTS));
    distinct(&mut sim, 40, 600);
    sim
}

#[test]
fn auto_does_not_hedge_the_wait_for_the_prompts_ahead() {
    for (first_ms, hedges) in [(900, false), (1200, true)] {
        let mut sim = relayed_pool(json!({ "hedge": { "after": "auto" } }));
        fill(&mut sim, &Ask::chat().prompt(5000), 950);
        // With gaps of 20 ms, 5,000 tokens may take a second.
        all_play(&mut sim, &Script::answers(first_ms, 20));
        assert_eq!(sim.call(saying("hello")).route().len() > 1, hedges, "after {first_ms} ms");
    }
}

#[test]
fn a_hedge_does_not_leave_a_pool_whose_healthy_replicas_are_only_full() {
    let backends = json!({ "a": { "max_concurrent_per_replica": 1 } });
    let mut sim = relayed_pool(json!({ "hedge": { "after": "300ms" }, "backends": backends }));
    all_play(&mut sim, &Script::answers(600, 20));
    let calls = distinct(&mut sim, 4, 0);
    assert!(calls.iter().all(|call| attempts(call) == ["first ok"]));
}
