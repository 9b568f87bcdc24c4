//! The latest waits for a first token that this worker has seen, by backend and size of prompt.

use core::time::Duration;

use crate::config::BackendId;
use crate::sorting::sort_by_key;

const KEPT: usize = 64;

/// With fewer, the slowest in twenty is a guess.
const FEWEST_FOR_TAIL: usize = 20;

/// Prompts up to this size are of one band, and each further band is twice as large.
const SMALLEST_BAND: u64 = 512;

struct Band {
    backend: BackendId,
    size: u32,
    /// In microseconds, the oldest first.
    waits: Vec<u32>,
}

#[derive(Default)]
pub struct FirstTokens(Vec<Band>);

fn size_band(input_tokens: u64) -> u32 {
    (input_tokens / SMALLEST_BAND).checked_ilog2().map_or(0, |log| log + 1)
}

impl FirstTokens {
    pub fn add(&mut self, backend: BackendId, input_tokens: u64, wait: Duration) {
        let (size, micros) =
            (size_band(input_tokens), wait.as_micros().min(u32::MAX.into()) as u32);
        match self.0.iter_mut().find(|it| (it.backend, it.size) == (backend, size)) {
            Some(Band { waits, .. }) => {
                if waits.len() == KEPT {
                    waits.remove(0);
                }
                waits.push(micros);
            }
            None => self.0.push(Band { backend, size, waits: vec![micros] }),
        }
    }

    /// The wait that about 19 in 20 are within.
    pub fn tail(&self, backend: BackendId, input_tokens: u64) -> Option<Duration> {
        let waits = self.sorted(backend, input_tokens).filter(|it| it.len() >= FEWEST_FOR_TAIL)?;
        nth(&waits, (waits.len() * 19 / 20).min(waits.len() - 1))
    }

    pub fn median(&self, backend: BackendId, input_tokens: u64) -> Option<Duration> {
        let waits = self.sorted(backend, input_tokens)?;
        nth(&waits, waits.len() / 2)
    }

    fn sorted(&self, backend: BackendId, input_tokens: u64) -> Option<Vec<u32>> {
        let size = size_band(input_tokens);
        let band = self.0.iter().find(|it| (it.backend, it.size) == (backend, size))?;
        let mut waits = band.waits.clone();
        sort_by_key(&mut waits, |wait| *wait);
        Some(waits)
    }
}

fn nth(waits: &[u32], index: usize) -> Option<Duration> {
    waits.get(index).map(|micros| Duration::from_micros((*micros).into()))
}
