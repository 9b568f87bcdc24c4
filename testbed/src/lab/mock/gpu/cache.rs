//! Prompts as chains of blocks, and the cache of their prefixes.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

const BYTES_PER_TOKEN: usize = 4;
const BLOCK_TOKENS: u32 = 16;

#[derive(Clone, Debug)]
pub struct Prompt {
    pub tokens: u32,
    /// A hash of the whole text.
    pub digest: u64,
    /// For each whole block, a hash of the text up to its end.
    blocks: Vec<u64>,
}

impl Prompt {
    pub fn new(text: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        let chunks = text.as_bytes().chunks_exact(BLOCK_TOKENS as usize * BYTES_PER_TOKEN);
        let rest = chunks.remainder();
        let mut extend = |bytes: &[u8]| {
            bytes.hash(&mut hasher);
            hasher.finish()
        };
        let blocks = chunks.map(&mut extend).collect();
        let tokens = text.len().div_ceil(BYTES_PER_TOKEN).max(1).try_into().unwrap_or(u32::MAX);
        Self { tokens, digest: extend(rest), blocks }
    }

    /// A prompt that shares no prefix with any other.
    pub fn unique(tokens: u32) -> Self {
        Self { tokens: tokens.max(1), digest: 0, blocks: Vec::new() }
    }
}

/// Evicts the least recently stored block first.
#[derive(Debug, Default)]
pub struct PrefixCache {
    capacity: usize,
    clock: u64,
    stored_at: HashMap<u64, u64>,
    by_age: BTreeMap<u64, u64>,
}

impl PrefixCache {
    pub fn new(tokens: u32) -> Self {
        Self { capacity: (tokens / BLOCK_TOKENS) as usize, ..Self::default() }
    }

    /// The tokens that need no prefill. The last one always does, as it yields the first output.
    pub fn cached_tokens(&self, prompt: &Prompt) -> u32 {
        let hits = prompt.blocks.iter().take_while(|block| self.stored_at.contains_key(block));
        (hits.count() as u32 * BLOCK_TOKENS).min(prompt.tokens - 1)
    }

    pub fn store(&mut self, prompt: &Prompt) {
        // Last block first, so that a prompt's tail is evicted before the prefix that it depends on.
        for &block in prompt.blocks.iter().rev() {
            self.clock += 1;
            if let Some(before) = self.stored_at.insert(block, self.clock) {
                self.by_age.remove(&before);
            }
            self.by_age.insert(self.clock, block);
        }
        while self.by_age.len() > self.capacity {
            if let Some((_, oldest)) = self.by_age.pop_first() {
                self.stored_at.remove(&oldest);
            }
        }
    }
}
