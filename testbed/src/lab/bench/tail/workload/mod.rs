//! The workload: a pool and its fallback, what befalls them, and the calls that arrive meanwhile.
//!
//! It was fixed before any contender was tuned. To meet a target, change the product.

mod conversations;
mod traced;
pub mod troubles;

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use crate::lab::bench::trace::Trace;
use crate::lab::client::Call;
use crate::lab::mock::gpu::{Profile, Prompt, RateLimit, answer_to};
use crate::lab::mock::ms;

pub const REPLICAS: usize = 4;
/// The place of the fallback among the GPUs.
pub const FALLBACK: usize = REPLICAS;
/// For this long, calls arrive.
pub const LENGTH: Duration = ms(118_000);
/// The work that arrives, as a share of what the pool can do with full batches and no needless prefill.
const LOAD: f64 = 0.7;

/// The fallback takes a call a second, which is under a third of the traffic.
pub const FALLBACK_LIMIT: RateLimit = RateLimit::new(ms(1000), 10);

/// A longer silence makes an answer late, as does a longer wait for a prompt that needs no prefill.
pub const LONGEST_SILENCE: Duration = ms(5000);
/// So does a pace under ten tokens a second, which is half the usual one.
const SLOWEST_GAP: Duration = ms(100);
/// A call that is still open this long after it has become late has hung.
pub const PATIENCE: Duration = ms(30_000);

/// The replicas, and then the fallback. All write the same answers.
pub fn gpus(seed: u64) -> Vec<Profile> {
    let replica = replica(seed);
    let fallback = Profile {
        slots: 32,
        token_gap: replica.token_gap * 3 / 2,
        prefill_per_1k: replica.prefill_per_1k * 3 / 2,
        ..replica.clone()
    };
    vec![replica; REPLICAS].into_iter().chain([fallback]).collect()
}

/// It is small, so that the slowest contender has CPU to spare on two cores.
fn replica(seed: u64) -> Profile {
    Profile { slots: 12, token_gap: ms(25), load_time: ms(5000), seed, ..Profile::vllm() }
}

/// The GPU time of a call on a replica whose slots are all in use.
fn gpu_time(uncached_tokens: u32, output_tokens: u32) -> Duration {
    let Profile { slots, token_gap, batch_exponent, prefill_per_1k, .. } = replica(0);
    let per_token = token_gap.mul_f64((slots as f64).powf(batch_exponent - 1.0));
    per_token * output_tokens + prefill_per_1k * uncached_tokens / 1000
}

/// One run's calls, the earliest first. They arrive whatever the answers do.
pub fn arrivals(seed: u64, troubled: bool, trace: Option<&Trace>) -> Result<Vec<Arrival>> {
    let clock = |steady| {
        let at = if troubled { troubles::with_burst(steady) } else { steady };
        (at < LENGTH).then_some(at)
    };
    match trace {
        Some(trace) => traced::arrivals(trace, seed, clock),
        None => Ok(conversations::arrivals(seed, clock)),
    }
}

#[derive(Clone, Debug)]
pub struct Arrival {
    pub at: Duration,
    pub body: Value,
    pub prompt: Prompt,
    pub output_tokens: u32,
    /// The text that the client must get.
    pub answer: String,
    /// Names the conversation.
    pub session: u64,
}

impl Arrival {
    /// `texts` are the system prompt, and then the user's and the assistant's messages in turn.
    fn new(at: Duration, seed: u64, session: u64, texts: &[String], output_tokens: u32) -> Self {
        let roles = ["system"].into_iter().chain(["user", "assistant"].into_iter().cycle());
        let messages =
            roles.zip(texts).map(|(role, text)| json!({ "role": role, "content": text }));
        let body = json!({
            "model": "mock",
            "stream": true,
            "max_tokens": output_tokens,
            "messages": messages.collect::<Value>(),
        });
        let prompt = Prompt::new(&texts.concat());
        let answer = answer_to(seed, &prompt, output_tokens);
        Self { at, body, prompt, output_tokens, answer, session }
    }

    /// Every contender gets the conversation's name, under the headers by which Envoy and LiteLLM
    /// can keep it on one replica.
    pub fn call(&self) -> Call {
        let session = format!("conversation-{:08}", self.session);
        let call = Call::chat().raw_body(self.body.to_string());
        call.header("x-session-id", &session).header("x-litellm-session-id", &session)
    }

    pub fn first_token_budget(&self) -> Duration {
        LONGEST_SILENCE + gpu_time(self.prompt.tokens, 0)
    }

    pub fn budget(&self) -> Duration {
        self.first_token_budget() + SLOWEST_GAP * self.output_tokens
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lab::mock::gpu::Engine;

    /// By a GPU that has seen every earlier prompt.
    fn load(arrivals: &[Arrival]) -> f64 {
        let profile = Profile { cache_tokens: u32::MAX, load_time: Duration::ZERO, ..replica(0) };
        let mut engine = Engine::new(profile);
        let work = (0..).zip(arrivals).map(|(turn, arrival)| {
            let (now, prompt) = (ms(turn * 60_000), &arrival.prompt);
            engine.advance(now);
            let uncached = prompt.tokens - engine.cached_tokens(prompt);
            engine.submit(now, prompt.clone(), 1);
            engine.advance(now);
            gpu_time(uncached, arrival.output_tokens)
        });
        work.sum::<Duration>().div_duration_f64(LENGTH) / REPLICAS as f64
    }

    #[test]
    fn a_seed_fixes_the_calls() {
        let calls = |seed| {
            let arrivals = arrivals(seed, true, None).unwrap();
            arrivals.into_iter().map(|arrival| (arrival.at, arrival.body)).collect::<Vec<_>>()
        };
        assert!(calls(1) == calls(1) && calls(1) != calls(2));
    }

    #[test]
    fn conversations_load_the_pool_to_70_percent() {
        let loads = (1..=5).map(|seed| load(&arrivals(seed, false, None).unwrap()));
        let mean = loads.sum::<f64>() / 5.0;
        assert!((mean - LOAD).abs() < 0.03, "{mean}");
    }

    #[test]
    fn a_trace_is_paced_to_the_same_load_and_a_short_one_is_refused() {
        let line = |call: u64| {
            let ids = [0, 1 + call % 50, 1000 + call];
            json!({ "timestamp": call * 7, "input_length": 1500, "output_length": 300, "hash_ids": ids })
        };
        let trace = |calls| {
            let lines: Vec<_> = (0..calls).map(|call| line(call * 101).to_string()).collect();
            Trace::parse(&lines.join("\n")).unwrap()
        };
        let paced = load(&arrivals(1, false, Some(&trace(1000))).unwrap());
        assert!((paced - LOAD).abs() < 0.03, "{paced}");
        let error = arrivals(1, false, Some(&trace(20))).unwrap_err().to_string();
        assert!(error.starts_with("the trace is too short"), "{error}");
    }
}
