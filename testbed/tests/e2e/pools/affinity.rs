//! Calls that could share a prompt cache go to the same place.

use std::collections::BTreeSet;

use super::*;

/// A conversation's turn, counted from 0. All have one system prompt, and a long first message.
fn turn(conversation: usize, turn: usize) -> Call {
    let says = |role, content: &str| json!({"role": role, "content": content});
    let document = format!("This is document {conversation}. ").repeat(200);
    let mut messages = vec![says("system", "Be brief."), says("user", &document)];
    for _ in 0..turn {
        messages.extend([says("assistant", "An answer."), says("user", "And then?")]);
    }
    question().set("messages", messages).set("stream_options", json!({"include_usage": true}))
}

#[tokio::test]
async fn each_later_turn_meets_its_cache_from_a_new_proxys_first_call() {
    let start = async |_| fast_gpu(([127, 0, 0, 1], 0).into()).await.unwrap();
    let gpus = join_all((0..4).map(start)).await;
    let rig = pool_at(gpus.iter().map(Gpu::url)).workers(2).start().await;

    for number in 0..4 {
        // 25 is no multiple of 4, so round robin would move each conversation on.
        for conversation in 0..25 {
            let reply = rig.call(&turn(conversation, number)).await;

            assert_served_by(&reply, "a");
            let (cached, input) = (reply.usage.cached.unwrap_or(0), reply.usage.input.unwrap());
            let met_cache = cached > input * 8 / 10;
            assert_eq!(met_cache, number > 0, "turn {number} of {conversation}: {cached}/{input}");
        }
    }
    assert!(gpus.iter().filter(|gpu| gpu.stats().requests > 0).count() >= 3);
    rig.stop();
}

#[tokio::test]
async fn one_prompt_stays_on_one_replica_wherever_the_body_can_be_read_first() {
    for (setup, affinity, expected) in [
        (Setup::TwoHops, "prefix", 1),
        (Setup::Held, "prefix", 1),
        (Setup::DropIn, "prefix", 4),
        (Setup::TwoHops, "off", 4),
    ] {
        let config = json!({"routing": {"affinity": affinity}});
        let rig = pool().setup(setup).config(config).start().await;
        find_replicas(&rig, 4).await;

        let replies = rig.calls(&Call::chat(), 20, 1).await;

        let authors: BTreeSet<_> = replies.iter().map(author).collect();
        assert_eq!(authors.len(), expected, "{setup:?}, affinity {affinity}");
    }
}

type Naming = fn(Call, usize) -> Call;

const BY_HEADER: Naming = |call, name| call.header("x-session", name.to_string());
const BY_CACHE_KEY: Naming = |call, name| call.set("prompt_cache_key", name.to_string());

#[tokio::test]
async fn a_conversations_name_outranks_its_prefix() {
    for (setup, named) in
        [(Setup::TwoHops, BY_HEADER), (Setup::TwoHops, BY_CACHE_KEY), (Setup::DropIn, BY_HEADER)]
    {
        let config = json!({"routing": {"affinity_header": "x-session"}});
        let rig = pool().setup(setup).config(config).start().await;
        let earlier = find_replicas(&rig, 4).await;

        let (mut one_name, mut one_prompt) = (Vec::new(), Vec::new());
        for name in 1..=30 {
            one_name.push(rig.call(&named(question(), 0)).await);
            one_prompt.push(rig.call(&named(Call::chat(), name)).await);
        }

        let authors = |replies: &[Reply]| replies.iter().map(author).collect::<BTreeSet<_>>().len();
        assert_eq!(authors(&one_name), 1, "{setup:?}");
        assert!(authors(&one_prompt) >= 3, "{setup:?}");
        for attempt in attempts(&rig, &earlier, &one_name).await {
            assert_word(&attempt.replica_choice, ReplicaChoice::Conversation);
        }
    }
}

/// P10.
#[tokio::test]
async fn named_conversations_stay_put_among_preferred_backends() {
    let routing = json!({"prefer": ["a", "b"], "fallback": null, "affinity_header": "x-session"});
    let rig = with_default_verdicts(brief()).config(json!({"routing": routing})).start().await;

    for named in [BY_HEADER, BY_CACHE_KEY] {
        let conversation = async |name| {
            let turns = rig.calls(&named(Call::chat(), name), 10, 1).await;
            let authors: BTreeSet<_> = turns.iter().map(author).collect();
            assert_eq!(authors.len(), 1, "conversation {name} has moved");
            authors
        };
        let homes: BTreeSet<_> = join_all((0..8).map(conversation)).await.into_iter().collect();
        assert_eq!(homes.len(), 2);
    }
}
