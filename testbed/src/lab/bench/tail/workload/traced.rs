//! Calls from a trace, sped up or slowed down to the workload's load.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::troubles::STEADY_LENGTH;
use super::{Arrival, LOAD, REPLICAS, gpu_time};
use crate::lab::bench::trace::{Line, Trace};

/// A run's prompts are kept in memory, and cached ones take next to no GPU time.
const MOST_TOKENS: usize = 20_000_000;

/// The seed picks where in the trace the run begins. `clock` is as for the conversations.
pub fn arrivals(
    trace: &Trace,
    seed: u64,
    clock: impl Fn(Duration) -> Option<Duration>,
) -> Result<Vec<Arrival>> {
    let too_short = "the trace is too short: it cannot keep the GPUs busy for one run";
    let backwards = enough(trace, trace.lines.iter().rev());
    ensure!(backwards.is_some(), too_short);
    let latest_start = trace.lines.len() - backwards.unwrap_or_default();
    let rest = &trace.lines[fastrand::Rng::with_seed(seed).usize(..=latest_start)..];
    let lines = &rest[..enough(trace, rest.iter()).unwrap_or(rest.len())];
    let tokens: usize = lines.iter().map(|line| line.input_length).sum();
    ensure!(
        tokens <= MOST_TOKENS,
        "one run of the trace would have prompts of {tokens} tokens, over the limit of {MOST_TOKENS}"
    );
    let since_first = |line: &Line| line.timestamp - lines[0].timestamp;
    let span = lines.last().map_or(0.0, since_first).max(1.0);
    let arrival = |line: &Line| {
        let at = clock(STEADY_LENGTH.mul_f64(since_first(line) / span))?;
        // The first block is the system prompt, so the second tells conversations apart.
        let session = *line.hash_ids.iter().take(2).next_back()?;
        let mut texts = trace.blocks(line);
        // An odd number of messages would end with the assistant's, or have no user's.
        if !texts.len().is_multiple_of(2) {
            texts.push(String::new());
        }
        Some(Arrival::new(at, seed, session, &texts, line.output_length))
    };
    Ok(lines.iter().map_while(arrival).collect())
}

/// How many of these lines bring the work of one run.
fn enough<'a>(trace: &Trace, mut lines: impl Iterator<Item = &'a Line>) -> Option<usize> {
    let wanted = STEADY_LENGTH.mul_f64(LOAD * REPLICAS as f64);
    let (mut seen, mut work) = (HashSet::new(), Duration::ZERO);
    let last = lines.position(|line| {
        let cached = line.hash_ids.iter().filter(|id| !seen.insert(**id)).count();
        let uncached = line.input_length.saturating_sub(cached * trace.block_tokens);
        work += gpu_time(uncached as u32, line.output_length);
        work >= wanted
    });
    Some(last? + 1)
}
