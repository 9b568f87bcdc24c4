//! Conversations on eight GPUs with prefix caches: the filter, beside a router that knows the caches.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use tokenclock_core::sim::{Ask, Cluster, Setup, Sim};

use super::{Gpus, Router};
use crate::lab::bench::pause;
use crate::lab::bench::trace::{Line, Trace};
use crate::lab::mock::gpu::{Engine, Profile, Prompt};

const GPUS: usize = 8;

/// A trace has no text, so this says how its blocks become messages. The first is the system prompt.
#[derive(Clone, Copy, Debug)]
enum Layout {
    MessagePerBlock,
    OneUserMessage,
    AllInOne,
}

struct Outcome {
    cached_share: f64,
    /// The time that the busiest GPU has worked, as a multiple of the mean.
    busiest: f64,
}

/// Eight GPUs, and the calls that they get.
struct Replay(Trace);

impl Replay {
    /// With no `router`, the filter chooses among the GPUs.
    fn replay(
        &self,
        layout: Layout,
        cache_tokens: u32,
        proxies: u64,
        router: Option<Router>,
    ) -> Outcome {
        let names: Vec<_> = (0..GPUS).map(|gpu| format!("10.0.0.{gpu}:8000")).collect();
        let profiles = names.iter().map(|name| (name, Profile { cache_tokens, ..Profile::vllm() }));
        let mut sim = Sim::with_servers(Setup::TwoHops, Gpus { router, ..Gpus::new(profiles, 1) });
        if router.is_none() {
            sim.clusters.insert("a".into(), Cluster::of(&names));
        }
        let config =
            json!({ "routing": { "steer_replicas": true }, "retry": { "max_attempts": 3 } });
        (0..proxies).for_each(|proxy| sim.start_worker_of(&proxy.to_string(), &config, proxy));
        let mut rng = fastrand::Rng::with_seed(1);
        for line in &self.0.lines {
            sim.run_until(Duration::from_millis(line.timestamp as u64));
            let blocks = self.0.blocks(line);
            sim.servers.expect(Prompt::new(&blocks.concat()), line.output_length);
            let call = sim.send(
                rng.usize(..sim.workers()),
                Ask::chat().with("messages", layout.messages(&blocks)),
            );
            // No call fails, so none is sent again, and the trace's text need not be kept.
            sim.calls[call].ask = Ask::chat();
        }
        sim.settle();
        assert!(sim.calls.iter().all(|call| call.timelines[0].outcome == "ok"));
        let stats: Vec<_> = sim.servers.engines.values().map(Engine::stats).collect();
        let (cached, input) = stats
            .iter()
            .fold((0, 0), |sum, it| (sum.0 + it.cached_tokens, sum.1 + it.input_tokens));
        let loads = || stats.iter().map(|it| it.input_tokens as f64);
        let busiest = loads().fold(0.0, f64::max) * GPUS as f64 / loads().sum::<f64>();
        Outcome { cached_share: cached as f64 / input as f64, busiest }
    }

    fn assert_targets(&self, layouts: &[Layout], cache_tokens: u32) {
        let best = self.replay(Layout::AllInOne, cache_tokens, 1, Some(knows_the_caches));
        let blind = self.replay(Layout::AllInOne, cache_tokens, 1, Some(least_busy));
        println!(
            "caches of {cache_tokens}: {:.3} cached if they are known, {:.3} by load alone",
            best.cached_share, blind.cached_share
        );
        assert!(blind.cached_share < 0.9 * best.cached_share, "the trace shows nothing");
        let mut misses = Vec::new();
        for (layout, proxies) in layouts.iter().flat_map(|layout| [(*layout, 1), (*layout, 3)]) {
            let Outcome { cached_share, busiest } =
                self.replay(layout, cache_tokens, proxies, None);
            let of_best = cached_share / best.cached_share;
            let line = format!(
                "{layout:?} through {proxies}: {of_best:.3} of the best, busiest {busiest:.2}"
            );
            println!("{line}");
            misses.extend((of_best < 0.9 || busiest > 1.5).then_some(line));
        }
        assert_eq!(misses, [""; 0]);
    }
}

impl Layout {
    fn messages(self, blocks: &[String]) -> Value {
        let message = |role, text: &str| json!({ "role": role, "content": text });
        let roles = ["system"].into_iter().chain(["user", "assistant"].into_iter().cycle());
        match self {
            Self::MessagePerBlock => {
                roles.zip(blocks).map(|(role, text)| message(role, text)).collect()
            }
            Self::OneUserMessage => {
                json!([message("system", &blocks[0]), message("user", &blocks[1..].concat())])
            }
            Self::AllInOne => json!([message("user", &blocks.concat())]),
        }
    }
}

fn load(engine: &Engine) -> usize {
    engine.stats().running + engine.stats().queued
}

fn least_busy(gpus: &Gpus, _: &Prompt) -> String {
    gpus.engines.iter().min_by_key(|(_, engine)| load(engine)).unwrap().0.clone()
}

/// The GPU with most of the prompt, among those within 1.5 times the mean load or 4 more than it.
fn knows_the_caches(gpus: &Gpus, prompt: &Prompt) -> String {
    let mean = gpus.engines.values().map(load).sum::<usize>() as f64 / GPUS as f64;
    let with_room =
        gpus.engines.iter().filter(|(_, it)| load(it) as f64 <= (1.5 * mean).max(mean + 4.0));
    let best =
        with_room.max_by_key(|(_, it)| (it.cached_tokens(prompt), std::cmp::Reverse(load(it))));
    best.unwrap().0.clone()
}

/// Sixty conversations at a time under one system prompt. Each turn adds two blocks.
fn generated() -> Trace {
    let (mut rng, mut at, mut ids) = (fastrand::Rng::with_seed(1), Duration::ZERO, 1..);
    let mut open = vec![vec![0]; 60];
    let turn = |_| {
        at += pause(&mut rng, 5.0);
        let blocks = &mut open[rng.usize(..60)];
        blocks.truncate(if blocks.len() > 12 { 1 } else { usize::MAX });
        blocks.extend(ids.by_ref().take(2));
        let (timestamp, input_length) = (at.as_millis() as f64, blocks.len() * 128);
        Line { timestamp, input_length, output_length: 20, hash_ids: blocks.clone() }
    };
    Trace { lines: (0..1000).map(turn).collect(), block_tokens: 128 }
}

#[test]
fn generated_conversations_meet_their_caches() {
    Replay(generated()).assert_targets(&[Layout::MessagePerBlock], 1 << 18);
}

#[test]
#[ignore = "needs a trace and an optimised build: make test-trace"]
fn a_real_trace_meets_its_caches() {
    let path = PathBuf::from(std::env::var_os("TRACE_FILE").unwrap_or_default());
    if !path.is_file() {
        // Unlike `eprintln!`, this is shown for a test that passes.
        return writeln!(
            std::io::stderr(),
            "skipped: there is no trace at {path:?}; set TRACE_FILE"
        )
        .unwrap();
    }
    let trace = Replay(Trace::read(&path).unwrap());
    for cache_tokens in [1 << 20, 1 << 18, 1 << 22] {
        trace.assert_targets(
            &[Layout::MessagePerBlock, Layout::OneUserMessage, Layout::AllInOne],
            cache_tokens,
        );
    }
}
