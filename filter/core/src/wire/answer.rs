//! What the events of a stream add up to.

use core::mem;

use super::digest::Digest;
use super::errors::ErrorKind;
use super::event::{Event, Quiet, Token};
use super::state::StateId;
use super::usage::{Counts, Usage};

/// What one chunk brought.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// Events with model output. One event may hold many tokens; exact counts come from usage.
    pub tokens: u32,
    /// The length of that output in UTF-8.
    pub text_bytes: usize,
    /// Some of it is answer text, as opposed to reasoning or a tool call.
    pub visible: bool,
    /// The backend showed that it is working. Every event does, known or not, except filler:
    /// a ping, a comment, the stream's opening, an empty delta, a repeat of the event before.
    pub progress: bool,
}

/// An answer may hold any number of items. The latest are enough to know it by.
const MOST_MADE: usize = 16;

#[derive(Default)]
pub struct Answer {
    in_dialect: bool,
    closed: bool,
    has_opening: bool,
    has_output: bool,
    began_with_text: bool,
    worked_unseen: bool,
    error: Option<ErrorKind>,
    tool_calls: u32,
    sequence: Option<u64>,
    quiet: Option<Quiet>,
    /// That of the latest event that was not filler, unless it was a token.
    latest: Digest,
    /// One bit for each choice that has begun, and for each that has finished.
    choices: u128,
    finished: u128,
    counts: Counts,
    prefill_ms: Option<f64>,
    /// What the backend has made, and how many of those have been given out.
    made: Vec<StateId>,
    made_given: usize,
}

impl Answer {
    pub fn add(&mut self, event: &Event, reading: &mut Reading) {
        let ends_something = (event.last && !self.closed) || event.finished & !self.finished != 0;
        // A server that reports usage all along shows its hidden work there.
        let has_new_usage = match &event.counts {
            Some(counts) if event.has_all_counts => {
                mem::replace(&mut self.counts, *counts) != *counts
            }
            Some(counts) => self.counts.update(counts),
            None => false,
        };
        self.in_dialect |= event.in_dialect || event.failed;
        self.closed |= event.last || event.failed;
        self.choices |= event.choices;
        self.finished |= event.finished;
        self.tool_calls = self.tool_calls.saturating_add(event.tool_calls);
        self.prefill_ms = event.prefill_ms.or(self.prefill_ms);
        event.made.all().for_each(|id| self.add_made(id));
        if event.failed && self.error.is_none() {
            self.error = Some(event.hints.kind());
        }

        let is_opening = event.may_open && !mem::replace(&mut self.has_opening, true);
        let had_output = self.has_output;
        if let Some(token) = event.token() {
            self.has_output = true;
            self.began_with_text |= !had_output && token.visible;
            self.add_token(&token, reading);
        } else {
            self.sequence = event.sequence.or(self.sequence);
            self.change_quiet(event.quiet);
            let is_news = self.is_news(event) && !is_opening;
            reading.progress |=
                is_news || ends_something || (has_new_usage && self.counts.has_output());
        }
        if !had_output {
            self.worked_unseen |= self.quiet.is_some() || self.counts.has_reasoning();
        }
    }

    /// Adds the part of an event that is its output. This is all that the fast path runs.
    #[inline]
    pub fn add_token(&mut self, token: &Token, reading: &mut Reading) {
        self.sequence = token.sequence.or(self.sequence);
        self.latest = Digest::default();
        if token.quiet.is_some() {
            self.change_quiet(token.quiet);
        } else if self.quiet.is_some() && token.visible && self.choices.count_ones() <= 1 {
            // With several choices, one's text says nothing about another's tool call.
            self.quiet = None;
        }
        reading.tokens = reading.tokens.saturating_add(1);
        reading.text_bytes = reading.text_bytes.saturating_add(token.text_bytes);
        reading.visible |= token.visible;
        reading.progress = true;
    }

    fn add_made(&mut self, id: StateId) {
        if self.made.contains(&id) {
            return;
        }
        if self.made.len() == MOST_MADE {
            self.made.remove(0);
            self.made_given = self.made_given.saturating_sub(1);
        }
        self.made.push(id);
    }

    pub fn take_made(&mut self) -> &[StateId] {
        let given = mem::replace(&mut self.made_given, self.made.len());
        self.made.get(given..).unwrap_or_default()
    }

    fn change_quiet(&mut self, change: Option<Quiet>) {
        self.quiet = match (change, self.quiet) {
            (None, _) | (Some(Quiet::Closed), Some(Quiet::UntilNext)) => self.quiet,
            (Some(Quiet::Closed | Quiet::Over), _) => None,
            (begun, _) => begun,
        };
    }

    /// Whether an event without output says something that the one before it did not.
    fn is_news(&mut self, event: &Event) -> bool {
        if event.keep_alive || event.filler || event.digest.is_empty() {
            return false;
        }
        !event.digest.repeats(mem::replace(&mut self.latest, event.digest))
    }

    /// Notes that the framing itself has ended the stream.
    pub fn close(&mut self) {
        self.closed = true;
    }

    /// Whether an end marker or an error has come, after which clients read no further.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Whether any event has been one that only this dialect has.
    pub fn in_dialect(&self) -> bool {
        self.in_dialect
    }

    pub fn ended(&self) -> bool {
        self.closed || (self.finished != 0 && self.finished == self.choices)
    }

    pub fn in_quiet_work(&self) -> bool {
        self.quiet.is_some() && !self.ended()
    }

    pub fn worked_unseen(&self) -> bool {
        self.worked_unseen || (self.began_with_text && self.counts.has_reasoning())
    }

    pub fn error(&self) -> Option<ErrorKind> {
        self.error
    }

    pub fn tool_calls(&self) -> u32 {
        self.tool_calls
    }

    pub fn next_sequence(&self) -> u64 {
        self.sequence.map_or(0, |last| last.saturating_add(1))
    }

    pub fn usage(&self) -> Usage {
        self.counts.usage(self.prefill_ms)
    }
}
