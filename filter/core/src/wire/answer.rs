//! What the events of a stream add up to.

use super::errors::ErrorKind;
use super::event::{Count, Counts, Event, Quiet};

/// What one chunk brought.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// Events with model output. One event may hold many tokens; exact counts come from usage.
    pub tokens: u32,
    /// The length of that output in UTF-8.
    pub text_bytes: usize,
    /// Some of it is answer text, as opposed to reasoning or a tool call.
    pub visible: bool,
    /// The backend showed that it is working: with a token, or with a step such as a finished
    /// block. Comments, pings and empty deltas show nothing.
    pub progress: bool,
}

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

#[derive(Default)]
pub struct Answer {
    pub in_dialect: bool,
    /// An end marker or an error has come, after which clients read no further.
    pub closed: bool,
    pub error: Option<ErrorKind>,
    pub tool_calls: u32,
    pub sequence: Option<u64>,
    quiet: Option<Quiet>,
    choices: u128,
    finished: u128,
    counts: Counts,
    prefill_ms: Option<f64>,
}

impl Answer {
    pub fn add(&mut self, event: &Event, reading: &mut Reading) {
        self.in_dialect |= event.in_dialect || event.failed;
        self.closed |= event.last || event.failed;
        self.choices |= event.choices;
        self.finished |= event.finished;
        self.tool_calls = self.tool_calls.saturating_add(event.tool_calls);
        self.sequence = event.sequence.or(self.sequence);
        self.prefill_ms = event.prefill_ms.or(self.prefill_ms);
        if event.failed && self.error.is_none() {
            self.error = Some(event.symptoms.kind());
        }
        if let Some(counts) = &event.counts {
            // A server that reports usage all along shows its hidden work there.
            let before = self.counts.get(Count::Output);
            reading.progress |= before.is_some() && counts.get(Count::Output) > before;
            self.counts.update(counts);
        }

        let has_output = event.text_bytes > 0 || event.other_output;
        self.quiet = match (event.quiet, self.quiet) {
            (Some(Quiet::Closed), Some(Quiet::UntilNext)) => self.quiet,
            (Some(Quiet::Closed | Quiet::Over), _) => None,
            (Some(begun), _) => Some(begun),
            // One choice's text says nothing about another's tool call.
            (None, _) if event.visible && self.choices.count_ones() <= 1 => None,
            (None, _) => self.quiet,
        };
        reading.tokens = reading.tokens.saturating_add(has_output.into());
        reading.text_bytes = reading.text_bytes.saturating_add(event.text_bytes);
        reading.visible |= event.visible;
        reading.progress |= has_output || event.progress || event.last || event.finished != 0;
    }

    pub fn ended(&self) -> bool {
        self.closed || (self.finished != 0 && self.finished == self.choices)
    }

    pub fn in_quiet_work(&self) -> bool {
        self.quiet.is_some() && !self.ended()
    }

    pub fn usage(&self) -> Usage {
        let get = |count| self.counts.get(count);
        let sum = |counts: &[Count]| {
            counts.iter().filter_map(|count| get(*count)).reduce(u64::saturating_add)
        };
        Usage {
            input: sum(&[Count::Input, Count::CacheRead, Count::CacheWritten])
                .or(sum(&[Count::TimedInput, Count::TimedCached])),
            output: sum(&[Count::Output, Count::Thoughts]).or(get(Count::TimedOutput)),
            cached: get(Count::Cached).or(get(Count::CacheRead)).or(get(Count::TimedCached)),
            reasoning: get(Count::Reasoning).or(get(Count::Thoughts)),
            prefill_ms: self.prefill_ms,
        }
    }
}
