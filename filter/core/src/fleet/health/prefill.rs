//! The prompts that this proxy has sent to a server, and the waits that they explain.
//!
//! While a GPU reads a long prompt, its other streams pause and later prompts wait. That is how a
//! healthy one works. Load is a pause that no prompt of ours explains, or a queue that keeps growing.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::fleet::report::{FirstToken, Sample};
use crate::time::{Instant, from_ms, to_ms};

const MOST_PROMPTS: usize = 32;
const MEMORY: Duration = Duration::from_secs(60);

/// With more prompts than this before their first token, the server is not keeping up.
const LONGEST_QUEUE: usize = 16;

/// A prompt that is read faster than this holds nobody up.
const SHORTEST_MS: f32 = 5.0;

/// A prompt that comes this soon after another may be read in the same step.
const SAME_STEP: Duration = Duration::from_millis(50);

/// Other proxies send such prompts too, unseen. So this many pauses in a window are ordinary, if
/// they are about as long as our own prompts take: we may not have seen the longest yet.
const UNSEEN_PROMPTS: u8 = 6;
const UNSEEN_LENGTH: f64 = 2.0;

/// Unseen prompts that each take longer than this pile up now and then. Such a burst passes in a
/// multiple of the time by which our own longest is over it.
const PILES_UP_MS: f64 = 1000.0;
const BURST_LENGTH: f64 = 10.0;
const LONGEST_BURST: Duration = Duration::from_secs(120);

const LONGEST_FADES_OVER: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Prompt {
    stream: u32,
    sent: Instant,
    /// Its first token, or until then the latest that it should come.
    read_by: Instant,
    /// The longest that the GPU can have spent on it.
    work_ms: f32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prefill {
    prompts: Vec<Prompt>,
    /// The longest that one has taken, and when.
    longest: (f32, Instant),
}

impl Prefill {
    pub fn begin(&mut self, now: Instant, stream: u32, work_ms: f64) {
        self.prompts.retain(|prompt| now - prompt.read_by < MEMORY);
        if self.prompts.len() == MOST_PROMPTS {
            self.prompts.remove(0);
        }
        let turn = self.prompts.iter().map(|prompt| prompt.read_by).fold(now, Instant::max);
        let read_by = turn + from_ms(work_ms);
        self.prompts.push(Prompt { stream, sent: now, read_by, work_ms: work_ms as f32 });
    }

    /// The stream has had its first token, or has ended.
    pub fn end(&mut self, now: Instant, stream: u32) {
        let Some(prompt) = self.prompts.iter_mut().find(|it| it.stream == stream) else { return };
        prompt.read_by = prompt.read_by.min(now);
        prompt.work_ms = prompt.work_ms.min(to_ms(now - prompt.sent) as f32);
        let work_ms = prompt.work_ms;
        if f64::from(work_ms) > self.longest_ms(now) {
            self.longest = (work_ms, now);
        }
        self.prompts.retain(|prompt| prompt.work_ms >= SHORTEST_MS);
    }

    /// How much of a wait for a first token went to the prompts before it.
    pub fn ahead_ms(&self, stream: u32, asked: Instant, until: Instant) -> f64 {
        let is_ahead = |it: &&Prompt| it.stream != stream && it.sent <= asked + SAME_STEP;
        self.spent_ms(asked, until, self.prompts.iter().filter(is_ahead))
    }

    pub fn explain_wait(&self, stream: u32, first: FirstToken) -> FirstToken {
        let excused_ms = self.ahead_ms(stream, first.asked, first.asked + from_ms(first.ms));
        FirstToken { excused_ms, ..first }
    }

    /// For a window of gaps that has ended `now`.
    pub fn explain_gaps(&self, now: Instant, stream: u32, sample: Sample) -> Sample {
        let others = self.prompts.iter().filter(|prompt| prompt.stream != stream);
        let excused_ms = self.spent_ms(now.minus(sample.span), now, others);
        let unseen =
            Some(sample.pauses.count).filter(|count| *count <= UNSEEN_PROMPTS).unwrap_or(0);
        let unseen_ms = f64::from(unseen) * UNSEEN_LENGTH * self.longest_ms(now);
        Sample { excused_ms, unseen_ms, ..sample }
    }

    /// How long prompts that this proxy has not seen may hold the server up.
    pub fn longest_burst(&self, now: Instant) -> Duration {
        from_ms((self.longest_ms(now) - PILES_UP_MS).max(0.0) * BURST_LENGTH).min(LONGEST_BURST)
    }

    fn spent_ms<'a>(
        &self,
        from: Instant,
        until: Instant,
        prompts: impl Iterator<Item = &'a Prompt>,
    ) -> f64 {
        if self.prompts.iter().filter(|prompt| prompt.read_by > until).count() > LONGEST_QUEUE {
            return 0.0;
        }
        let spent = |prompt: &Prompt| {
            to_ms(prompt.read_by.min(until) - prompt.sent.max(from)).min(prompt.work_ms.into())
        };
        prompts.map(spent).sum::<f64>().min(to_ms(until - from))
    }

    fn longest_ms(&self, now: Instant) -> f64 {
        let (ms, at) = self.longest;
        f64::from(ms) * (1.0 - (now - at).div_duration_f64(LONGEST_FADES_OVER)).max(0.0)
    }
}
