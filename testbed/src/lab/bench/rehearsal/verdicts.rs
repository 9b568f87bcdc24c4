//! With the defaults, calls stay on a GPU that keeps up, and leave one that does not.

use std::time::Duration;

use serde_json::{Value, json};
use tokenclock_core::sim::{Ask, Setup, Sim, sent_to};

use super::Gpus;
use crate::lab::bench::pause;
use crate::lab::mock::gpu::{Competitors, Profile, Prompt};

/// Prompts of any size up to `longest` tokens, `burst` at a time.
#[derive(Clone, Copy, Debug)]
struct Workload {
    longest: u32,
    bursts_per_second: f64,
    burst: usize,
}

const SHORT: Workload = Workload { longest: 4000, bursts_per_second: 1.0, burst: 1 };
const LONG: Workload = Workload { longest: 30_000, bursts_per_second: 0.5, burst: 1 };
const BURSTS: Workload = Workload { longest: 2000, bursts_per_second: 0.05, burst: 12 };

/// Three workers, which belong to this many proxies.
fn start(mut config: Value, proxies: u64, seed: u64) -> Sim<Gpus> {
    let gpus = ["a", "b"].map(|name| (name, Profile { seed, ..Profile::vllm() }));
    let mut sim = Sim::with_servers(Setup::TwoHops, Gpus::new(gpus, seed));
    config["routing"]["prefer"] = json!(["a"]);
    config["routing"]["fallback"] = json!(["b"]);
    config["retry"]["max_attempts"] = json!(3);
    for worker in 0..3 {
        sim.start_worker_of(&(worker % proxies).to_string(), &config, seed + worker);
    }
    sim
}

/// The percentage of these calls that go to the fallback.
fn play(sim: &mut Sim<Gpus>, workload: Workload, calls: usize, seed: u64) -> f64 {
    let (mut rng, first) = (fastrand::Rng::with_seed(seed), sim.calls.len());
    for _ in 0..calls / workload.burst {
        let now = Duration::from_secs_f64(sim.ms() / 1e3);
        sim.run_until(now + pause(&mut rng, workload.bursts_per_second));
        for _ in 0..workload.burst {
            let tokens = rng.u32(50..workload.longest);
            sim.servers.expect(Prompt::unique(tokens), rng.u32(30..150));
            sim.send(rng.usize(..sim.workers()), Ask::chat().prompt(tokens as usize));
        }
    }
    sim.settle();
    let calls = &sim.calls[first..];
    assert!(calls.iter().all(|call| call.result().0 == "ok"));
    100.0 * sent_to("b", calls) as f64 / calls.len() as f64
}

fn percent_rerouted(config: &Value, proxies: u64, workload: Workload) -> f64 {
    let seeds =
        (1..=6).map(|seed| play(&mut start(config.clone(), proxies, seed), workload, 240, seed));
    let seeds: Vec<_> = seeds.collect();
    println!("{workload:?} through {proxies}: {seeds:.1?}%");
    seeds.iter().sum::<f64>() / seeds.len() as f64
}

#[test]
fn under_2_percent_leave_a_healthy_gpu() {
    for (proxies, workload) in [(1, SHORT), (1, LONG), (1, BURSTS), (3, SHORT), (3, BURSTS)] {
        let percent = percent_rerouted(&json!({}), proxies, workload);
        assert!(percent < 2.0, "{workload:?} through {proxies}: {percent}");
    }
}

/// Each proxy sees a third of the prompts that keep this GPU busy, so it cannot tell them from load.
#[test]
fn through_three_proxies_most_calls_stay_on_a_gpu_with_very_long_prompts() {
    assert!(percent_rerouted(&json!({}), 3, LONG) < 10.0);
}

#[test]
fn a_written_cv_limit_excuses_no_prompt() {
    assert!(percent_rerouted(&json!({ "routing": { "max_observed_cv": 0.8 } }), 1, SHORT) > 10.0);
}

#[test]
fn calls_leave_a_gpu_that_others_contend_for() {
    let kinds = [Competitors::prefill(3), Competitors::decode(30)];
    for (competitors, seed) in kinds.into_iter().cycle().zip(1..=8) {
        let mut sim = start(json!({}), 1, seed);
        play(&mut sim, SHORT, 60, seed);
        sim.servers.engine("a").set_competitors(competitors);
        let percent = play(&mut sim, SHORT, 60, !seed);
        assert!(percent > 50.0, "{competitors:?}: {percent}");
    }
}

#[test]
fn calls_leave_a_gpu_that_their_own_prompts_overload() {
    let mut sim = start(json!({}), 1, 1);
    play(&mut sim, SHORT, 60, 1);
    let percent = play(&mut sim, Workload { bursts_per_second: 4.0, ..SHORT }, 400, 2);
    assert!(percent > 20.0, "{percent}");
}
