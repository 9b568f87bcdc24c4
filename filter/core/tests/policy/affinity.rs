//! Calls that could share a prompt cache go to the same place.

use std::collections::BTreeSet;

use serde_json::Value;
use tokenclock_core::sim::Cluster;

use crate::pools::{HOSTS, distinct, pool, saying, steered, tried, warm};
use crate::prelude::{test, *};

pub fn system(tenant: usize) -> String {
    format!("You work for tenant {tenant}. ").repeat(200)
}

/// A conversation's turn, counted from 0.
pub fn turn(system: &str, conversation: usize, turn: usize) -> Ask {
    let mut messages = vec![json!({ "role": "system", "content": system })];
    for earlier in 0..=turn {
        messages.push(
            json!({ "role": "user", "content": format!("Question {earlier} of {conversation}") }),
        );
        messages.push(json!({ "role": "assistant", "content": "An answer." }));
    }
    messages.pop();
    Ask::chat().with("messages", json!(messages))
}

fn host(sim: &mut Sim, ask: Ask) -> String {
    sim.call(ask).route().concat()
}

fn on_worker(sim: &mut Sim, worker: usize, ask: Ask) -> String {
    let call = sim.send(worker, ask);
    sim.settle();
    sim.calls[call].route().concat()
}

#[test]
fn conversations_under_one_system_prompt_spread_and_stay_put_from_the_first_call() {
    let mut sim = pool(steered(json!({})));
    sim.add_worker(steered(json!({})));
    let mut round = |number| -> Vec<_> {
        (0..40)
            .map(|it| on_worker(&mut sim, (it + number) % 2, turn(&system(0), it, number)))
            .collect()
    };
    let first = round(0);
    (1..30).for_each(|number| assert_eq!(round(number), first, "turn {number}"));
    assert!(
        HOSTS.iter().all(|host| first.iter().filter(|it| it == host).count() >= 4),
        "{first:?}"
    );
}

#[test]
fn a_lone_conversation_on_a_new_proxy_keeps_its_replica() {
    let mut sim = pool(steered(json!({})));
    let hosts: BTreeSet<_> =
        (0..10).map(|number| host(&mut sim, turn("Be brief.", 0, number))).collect();
    assert_eq!(hosts.len(), 1);
}

#[test]
fn each_of_many_tenants_keeps_its_system_prompt_on_one_replica() {
    let mut sim = warm(steered(json!({})));
    let mut round = |number| -> Vec<_> {
        (0..50).map(|it| host(&mut sim, turn(&system(it), number, 0))).collect()
    };
    let first = round(0);
    (1..5).for_each(|number| assert_eq!(round(number), first));
}

#[test]
fn proxies_agree_and_a_new_replica_moves_only_its_own_share() {
    let mut sim = pool(steered(json!({})));
    let config =
        json!({ "backends": { "a": {} }, "routing": { "prefer": ["a"], "steer_replicas": true } });
    sim.start_worker_of("another", &config, 1);
    distinct(&mut sim, 40, 100);
    let round = |sim: &mut Sim, worker| -> Vec<_> {
        (0..200).map(|it| on_worker(sim, worker, saying(&format!("key {it}")))).collect()
    };
    let before = round(&mut sim, 0);
    assert_eq!(round(&mut sim, 1), before);

    sim.clusters.get_mut("a").unwrap().hosts.push("a5".into());
    distinct(&mut sim, 40, 100);
    let moved: Vec<_> =
        round(&mut sim, 0).into_iter().zip(before).filter(|(now, then)| now != then).collect();
    assert!(
        (25..=55).contains(&moved.len()) && moved.iter().all(|(now, _)| now == "a5"),
        "{moved:?}"
    );
}

#[test]
fn one_key_takes_no_replica_past_the_load_bound() {
    let mut sim = warm(steered(json!({})));
    let calls = sim.traffic(&saying("the same"), 80, 0);
    let most = HOSTS.map(|host| tried(host, calls)).into_iter().max();
    assert_eq!(most, Some(25));
    assert_eq!(calls[79].last().replica_choice.as_deref(), Some("spill"));
}

#[test]
fn with_affinity_off_calls_go_round() {
    let mut sim = warm(steered(json!({ "routing": { "affinity": "off" } })));
    let calls = sim.traffic(&saying("the same").with("prompt_cache_key", json!("k")), 40, 600);
    assert_eq!(HOSTS.map(|host| tried(host, calls)), [10; 4]);
}

type Naming = fn(Ask, &str) -> Ask;

const NAMINGS: [Naming; 2] = [
    |ask, name| ask.header("x-session", name),
    |ask, name| ask.with("prompt_cache_key", json!(name)),
];

#[test]
fn a_name_outranks_the_prefix() {
    for naming in NAMINGS {
        let mut sim = warm(steered(json!({ "routing": { "affinity_header": "X-Session" } })));
        let one: BTreeSet<_> =
            (0..20).map(|it| host(&mut sim, naming(saying(&it.to_string()), "one"))).collect();
        let many: BTreeSet<_> =
            (0..30).map(|it| host(&mut sim, naming(saying("same"), &it.to_string()))).collect();
        assert_eq!((one.len(), many.len()), (1, 4));
        assert_eq!(
            sim.calls.last().unwrap().last().replica_choice.as_deref(),
            Some("conversation")
        );
    }
}

#[test]
fn named_conversations_stay_put_among_preferred_backends_while_those_are_healthy() {
    for naming in NAMINGS {
        let routing =
            json!({ "prefer": ["a", "b"], "fallback": [], "affinity_header": "x-session" });
        let mut sim = Sim::new(json!({ "routing": routing }));
        let round = |sim: &mut Sim, number: usize| -> Vec<_> {
            let mut calls = [0; 6];
            for it in (0..6).map(|it| (it + number) % 6) {
                calls[it] = sim.send(0, naming(Ask::chat(), &it.to_string()));
            }
            sim.settle();
            calls.iter().map(|call| sim.calls[*call].route().concat()).collect()
        };
        let first = round(&mut sim, 0);
        (1..10).for_each(|number| assert_eq!(round(&mut sim, number), first));
        assert_eq!(first.iter().collect::<BTreeSet<_>>().len(), 2);

        (0..3).for_each(|number| _ = round(sim.play("a", [Script::fails()]), number));
        assert_eq!(round(&mut sim, 0), ["b"; 6]);
    }
}

#[test]
fn every_dialects_prompt_gives_a_key_that_lasts_over_turns() {
    let text = |it: &str| json!([{ "type": "text", "text": it, "cache_control": { "type": "ephemeral" } }]);
    let turns = |question: String| -> [(&str, Value, Value); 4] {
        let user = json!({ "role": "user", "content": question });
        let more = [
            user.clone(),
            json!({ "role": "assistant", "content": "a" }),
            json!({ "role": "user", "content": "b" }),
        ];
        let part = json!({ "role": "user", "parts": [{ "text": question }] });
        let long = question.repeat(40);
        [
            (
                "/v1/messages",
                json!({ "system": text(&system(0)), "messages": [{ "role": "user", "content": text(&question) }] }),
                json!({ "system": system(0), "messages": more }),
            ),
            (
                "/v1/responses",
                json!({ "instructions": system(0), "input": question }),
                json!({ "instructions": system(0), "input": more }),
            ),
            (
                "/v1beta/models/m:generateContent",
                json!({ "contents": [part] }),
                json!({ "contents": [part, { "role": "model", "parts": [{ "text": "a" }] }] }),
            ),
            ("/v1/completions", json!({ "prompt": long }), json!({ "prompt": long + "and more" })),
        ]
    };
    for dialect in 0..4 {
        let mut sim = warm(steered(json!({})));
        sim.clusters.insert("a".into(), Cluster::of(HOSTS));
        let mut seen = BTreeSet::new();
        for conversation in 0..40 {
            let (path, first, second) = turns(format!("Question {conversation}"))[dialect].clone();
            let [first, second] = [first, second].map(|body| {
                let ask = Ask::posting(body).with("model", json!("m")).header(":path", path);
                sim.call(ask).route()[0].to_owned()
            });
            assert_eq!(first, second, "{path}");
            seen.insert(first);
        }
        assert_eq!(seen.len(), 4, "{dialect}");
    }
}
