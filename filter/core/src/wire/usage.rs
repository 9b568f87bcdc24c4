//! The token counts that backends report, brought to one meaning.

use core::num::NonZeroU32;

/// What the backend reported. The parts are included in their wholes, whatever the dialect does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub input: Option<u64>,
    pub output: Option<u64>,
    /// The part of `input` that came from a cache.
    pub cached: Option<u64>,
    /// The part of `output` spent on reasoning.
    pub reasoning: Option<u64>,
    pub prefill_ms: Option<f64>,
}

/// A count that a backend reports. Dialects differ on which counts include which.
#[derive(Clone, Copy)]
pub enum Count {
    Input,
    /// The cached part of `Input`.
    Cached,
    /// Input read from a cache, which `Input` leaves out.
    CacheRead,
    /// Input written to a cache, which `Input` leaves out.
    CacheWritten,
    /// What built-in tools fed back to the model, which `Input` leaves out.
    ToolInput,
    Output,
    /// The reasoning part of `Output`, unless `Total` shows that `Output` leaves it out.
    Reasoning,
    /// Reasoning that `Output` leaves out.
    Thoughts,
    Total,
    /// Sums over each run of a model within one call. They outrank the counts above, which leave
    /// out such runs as a compaction.
    RunsInput,
    RunsCached,
    RunsOutput,
    /// These stand in where the counts above are missing, as llama.cpp's `timings` do.
    FallbackCached,
    FallbackInput,
    FallbackOutput,
}

/// The latest report of each [`Count`], plus one. No real count comes near the most that fits.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts([Option<NonZeroU32>; Count::FallbackOutput as usize + 1]);

impl Counts {
    fn get(&self, count: Count) -> Option<u64> {
        self.0.get(count as usize)?.map(|stored| u64::from(stored.get() - 1))
    }

    pub fn set(&mut self, count: Count, number: u64) {
        if let Some(slot) = self.0.get_mut(count as usize) {
            *slot = Some(NonZeroU32::MIN.saturating_add(number.try_into().unwrap_or(u32::MAX)));
        }
    }

    pub fn add(&mut self, count: Count, number: u64) {
        self.set(count, number.saturating_add(self.get(count).unwrap_or(0)));
    }

    /// Takes over the counts that `newer` has, and says whether any has changed.
    pub fn update(&mut self, newer: &Self) -> bool {
        let mut changed = false;
        for (old, new) in self.0.iter_mut().zip(&newer.0) {
            if new.is_some() && new != old {
                (*old, changed) = (*new, true);
            }
        }
        changed
    }

    pub fn has_output(&self) -> bool {
        self.get(Count::Output) > Some(0) || self.has_reasoning()
    }

    pub fn has_reasoning(&self) -> bool {
        self.get(Count::Thoughts) > Some(0) || self.get(Count::Reasoning) > Some(0)
    }

    pub fn usage(&self, prefill_ms: Option<f64>) -> Usage {
        use Count::*;
        let get = |count| self.get(count);
        let sum = |counts: &[Count]| {
            counts.iter().filter_map(|count| get(*count)).reduce(u64::saturating_add)
        };
        // xAI uses OpenAI's field names, but counts reasoning beside the output.
        let is_reasoning_apart =
            get(Total).is_some() && get(Total) == sum(&[Input, Output, Reasoning]);
        let output = sum(&[Output, if is_reasoning_apart { Reasoning } else { Thoughts }]);
        // Grok on Azure counts its cached input beside the rest, which shows when that is more.
        let is_cache_apart = get(Input).is_some() && get(Cached) > get(Input);
        let cached = if is_cache_apart { Cached } else { CacheRead };
        Usage {
            input: sum(&[RunsInput, RunsCached])
                .or(sum(&[Input, cached, CacheWritten, ToolInput]))
                .or(sum(&[FallbackInput, FallbackCached])),
            output: get(RunsOutput).or(output).or(get(FallbackOutput)),
            cached: get(RunsCached).or(get(Cached)).or(get(CacheRead)).or(get(FallbackCached)),
            reasoning: get(Reasoning).or(get(Thoughts)),
            prefill_ms,
        }
    }
}
