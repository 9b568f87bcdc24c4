//! The GPU model, on a simulated clock.

use std::time::Duration;

use tokenclock::mock::gpu::{Competitors, Engine, JobId, Profile, Prompt, Token};
use tokenclock::mock::ms;
use tokenclock_core::gaps::{Gap, GapStats};

struct Simulation {
    engine: Engine,
    now: Duration,
    tokens: Vec<Token>,
}

impl Simulation {
    fn new(profile: Profile) -> Self {
        Self { engine: Engine::new(profile), now: Duration::ZERO, tokens: Vec::new() }
    }

    fn submit(&mut self, input: u32, output: u32) -> JobId {
        self.engine.submit(self.now, Prompt::unique(input), output)
    }

    fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            self.tokens.extend(self.engine.advance(self.now));
            if self.now == end {
                return;
            }
            self.now = self.engine.next_wake(self.now).map_or(end, |wake| wake.min(end));
        }
    }

    fn finish(&mut self, job: JobId) -> Vec<Token> {
        while !self.tokens.iter().any(|token| token.job == job && token.last) {
            assert!(self.now < Duration::from_secs(3600), "job {job} never ends");
            self.run_for(ms(10));
        }
        self.tokens.iter().filter(|token| token.job == job).copied().collect()
    }

    fn times(&mut self, job: JobId) -> Vec<u128> {
        self.finish(job).iter().map(|token| token.at.as_millis()).collect()
    }

    fn cached(&mut self, text: &str) -> u32 {
        let job = self.engine.submit(self.now, Prompt::new(text), 1);
        self.finish(job)[0].cached_tokens
    }
}

/// Steps of 20 ms whatever the batch, and 100 ms per 1,000 input tokens.
fn plain() -> Profile {
    Profile { batch_exponent: 0.0, prefill_chunk: 4096, ..Profile::vllm() }
}

/// The median CV and the median mean gap of twenty requests of 32 tokens, one after another.
fn pattern(profile: Profile, competitors: Competitors) -> (f64, f64) {
    let mut gpu = Simulation::new(Profile { slots: 4, ..profile });
    gpu.engine.set_competitors(competitors);
    let (mut cvs, mut means) = (Vec::new(), Vec::new());
    for _ in 0..20 {
        let job = gpu.submit(35, 32);
        let mut gaps = GapStats::default();
        for pair in gpu.finish(job).windows(2) {
            gaps.add(Gap { micros: (pair[1].at - pair[0].at).as_micros() as u64, tokens: 1 });
        }
        cvs.push(gaps.cv().unwrap());
        means.push(gaps.mean_ms().unwrap());
    }
    let median = |mut values: Vec<f64>| *values.select_nth_unstable_by(10, f64::total_cmp).1;
    (median(cvs), median(means))
}

#[test]
fn the_profiles_contend_as_the_real_servers_do() {
    // The ranges are those of testdata/captures/*-cv-*.
    let measured = [(Profile::vllm(), 1.8..2.7, 1.43), (Profile::llama_cpp(), 1.0..1.5, 5.2)];
    for (profile, prefill_cv, decode_slowdown) in measured {
        let (idle_cv, idle_gap) = pattern(profile.clone(), Competitors::NONE);
        assert!(idle_cv < 0.01 && idle_gap == 20.0);
        let (cv, _) = pattern(profile.clone(), Competitors::prefill(3));
        assert!(prefill_cv.contains(&cv), "{:?}: CV {cv}", profile.flavor);
        let (cv, gap) = pattern(profile, Competitors::decode(3));
        assert!(cv < 0.2 && (gap / idle_gap / decode_slowdown - 1.0).abs() < 0.05, "{cv} {gap}");
    }
}

#[test]
fn the_seed_decides_everything() {
    let run = |seed| pattern(Profile { seed, ..Profile::vllm() }, Competitors::prefill(3));
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn a_prefill_grows_with_its_input_and_delays_other_streams_chunk_by_chunk() {
    let mut gpu = Simulation::new(Profile { prefill_chunk: 2000, ..plain() });
    let short = gpu.submit(100, 5);
    gpu.run_for(ms(40));
    let long = gpu.submit(3000, 1);
    assert_eq!(gpu.times(short), [30, 50, 270, 390, 410]);
    assert_eq!(gpu.times(long), [390]);
}

#[test]
fn requests_beyond_the_slots_wait_their_turn() {
    let mut gpu = Simulation::new(Profile { slots: 1, ..plain() });
    let jobs = [(); 3].map(|()| gpu.submit(100, 2));
    assert_eq!(jobs.map(|job| gpu.times(job)), [[30, 50], [80, 100], [130, 150]]);
    let last = gpu.finish(jobs[2])[0];
    assert_eq!((last.queue_time, last.prefill_time), (ms(100), ms(30)));
}

#[test]
fn a_shared_prefix_is_prefilled_once_until_it_is_evicted_or_lost() {
    let mut gpu = Simulation::new(Profile { cache_tokens: 2000, ..plain() });
    let prefix = "p".repeat(6400);
    assert_eq!(gpu.cached(&format!("{prefix}one")), 0);
    assert_eq!(gpu.cached(&format!("{prefix}two")), 1600);
    assert_eq!(gpu.tokens[1].prefill_time.as_millis(), 20);
    assert_eq!(gpu.cached(&format!("x{prefix}")), 0);
    assert_eq!(gpu.cached(&prefix), 400, "eviction takes a prompt's tail first");
    gpu.engine.restart(gpu.now);
    assert_eq!(gpu.cached(&prefix), 0);
}

#[test]
fn a_cancelled_prefill_runs_on_and_is_wasted_but_decoding_stops() {
    for (input, cancel_at, wasted_ms) in [(8000, 10, 840.0), (100, 60, 70.0)] {
        let mut gpu = Simulation::new(plain());
        let job = gpu.submit(input, 1000);
        gpu.run_for(ms(cancel_at));
        gpu.engine.cancel(job);
        gpu.run_for(ms(5000));
        let stats = gpu.engine.stats();
        assert_eq!((stats.abandoned, stats.running, stats.useful_ms), (1, 0, 0.0));
        assert!((stats.wasted_ms - wasted_ms).abs() < 0.01, "{stats:?}");
    }
}

#[test]
fn only_llama_cpp_prefills_for_a_client_that_left_the_queue() {
    for (profile, wasted_ms) in [(Profile::vllm(), 0.0), (Profile::llama_cpp(), 180.0)] {
        let mut gpu = Simulation::new(Profile { slots: 1, ..profile });
        let [_, queued] = [(); 2].map(|()| gpu.submit(1000, 10));
        gpu.run_for(ms(10));
        gpu.engine.cancel(queued);
        gpu.run_for(ms(5000));
        let stats = gpu.engine.stats();
        assert_eq!((stats.completed, stats.abandoned, stats.wasted_ms), (1, 1, wasted_ms));
    }
}

#[test]
fn an_idle_model_is_unloaded_and_the_next_request_waits_for_it() {
    let mut gpu =
        Simulation::new(Profile { load_time: ms(500), unload_after: Some(ms(1000)), ..plain() });
    for (idle, first_token) in [(0, 530), (900, 30), (1100, 530)] {
        gpu.run_for(ms(idle));
        let (sent, job) = (gpu.now, gpu.submit(100, 1));
        assert_eq!(gpu.finish(job)[0].at - sent, ms(first_token));
    }
}

#[test]
fn a_frozen_gpu_goes_on_where_it_stopped() {
    let mut gpu = Simulation::new(plain());
    let job = gpu.submit(100, 3);
    gpu.run_for(ms(10));
    gpu.engine.set_frozen(true);
    gpu.run_for(ms(990));
    gpu.engine.set_frozen(false);
    assert_eq!(gpu.times(job), [30, 1020, 1040]);
}
