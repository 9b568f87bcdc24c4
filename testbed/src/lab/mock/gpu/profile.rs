//! The size and habits of a simulated server.

use std::time::Duration;

use crate::lab::mock::ms;

/// Whose behaviour on the wire is copied.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Flavor {
    /// Headers at once; refuses connections while loading; 404 for an unknown model
    Vllm,
    /// Headers with the first token; 503 while loading; prefills even for clients that left the queue
    #[value(name = "llama.cpp", alias = "llama")]
    LlamaCpp,
}

/// Change a field with `Profile { slots: 2, ..Profile::vllm() }`.
#[derive(Clone, Debug)]
pub struct Profile {
    pub flavor: Flavor,
    pub model: String,
    /// Requests that run at once. The rest queue, first in, first out.
    pub slots: usize,
    /// One decode step for one request alone.
    pub token_gap: Duration,
    /// A step for `n` requests takes `token_gap` × `n` to this power.
    pub batch_exponent: f64,
    pub prefill_per_1k: Duration,
    /// The most input tokens that one step prefills. Every running stream waits for that step.
    pub prefill_chunk: u32,
    /// Capacity of the prefix cache; 0 turns it off.
    pub cache_tokens: u32,
    pub context_tokens: u32,
    /// How long the model takes to load, at the start and after a restart.
    pub load_time: Duration,
    /// After this long idle the model is unloaded, and the next request waits `load_time`.
    pub unload_after: Option<Duration>,
    /// Whether answers say how long their prefill took.
    pub reports_prefill: bool,
    pub seed: u64,
}

impl Profile {
    pub fn vllm() -> Self {
        Self {
            flavor: Flavor::Vllm,
            model: "mock".into(),
            slots: 16,
            token_gap: ms(20),
            // Four streams were measured at 1.43 times the gap of one.
            batch_exponent: 0.26,
            prefill_per_1k: ms(100),
            prefill_chunk: 8192,
            cache_tokens: 1 << 18,
            context_tokens: 1 << 17,
            load_time: Duration::ZERO,
            unload_after: None,
            reports_prefill: false,
            seed: 0,
        }
    }

    pub fn llama_cpp() -> Self {
        Self {
            flavor: Flavor::LlamaCpp,
            slots: 4,
            // Four streams were measured at 5.2 times the gap of one.
            batch_exponent: 1.19,
            // A long prompt was measured to hold four streams up for 8.5 of their gaps.
            prefill_per_1k: ms(160),
            reports_prefill: true,
            ..Self::vllm()
        }
    }

    pub fn of(flavor: Flavor) -> Self {
        match flavor {
            Flavor::Vllm => Self::vllm(),
            Flavor::LlamaCpp => Self::llama_cpp(),
        }
    }

    pub(super) fn check(&self) -> anyhow::Result<()> {
        const HOUR: Duration = Duration::from_secs(3600);
        anyhow::ensure!(self.slots > 0, "slots must be at least 1");
        anyhow::ensure!(self.prefill_chunk > 0, "the prefill chunk must be at least 1 token");
        anyhow::ensure!(
            (ms(1)..=HOUR).contains(&self.token_gap),
            "the token gap must be from 1ms to 1h"
        );
        anyhow::ensure!(self.prefill_per_1k <= HOUR, "the prefill time must be at most 1h");
        anyhow::ensure!(self.load_time <= HOUR, "the load time must be at most 1h");
        anyhow::ensure!(
            (0.0..=2.0).contains(&self.batch_exponent),
            "the batch exponent must be from 0 to 2"
        );
        Ok(())
    }
}
