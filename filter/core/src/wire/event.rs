//! What one event says, in terms that all dialects share.

use core::num::NonZeroU32;

use super::errors::Symptoms;
use super::repeat::{Blank, Blanks};
use super::shape::{Json, Value};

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
    Output,
    /// The reasoning part of `Output`.
    Reasoning,
    /// Reasoning that `Output` leaves out.
    Thoughts,
    /// llama.cpp's `timings`, which come even when no usage was asked for.
    TimedCached,
    TimedInput,
    TimedOutput,
}

/// The shape of a field that holds the given [`Count`].
macro_rules! count {
    ($count:ident) => {
        &leaf(|event: &mut Event, value| event.count($crate::wire::event::Count::$count, value))
    };
}
pub(super) use count;

/// The latest report of each [`Count`], plus one. No real count comes near the most that fits.
#[derive(Clone, Copy, Default)]
pub struct Counts([Option<NonZeroU32>; Count::TimedOutput as usize + 1]);

impl Counts {
    pub fn get(&self, count: Count) -> Option<u64> {
        self.0.get(count as usize)?.map(|stored| u64::from(stored.get() - 1))
    }

    fn set(&mut self, count: Count, number: u64) {
        if let Some(slot) = self.0.get_mut(count as usize) {
            *slot = Some(NonZeroU32::MIN.saturating_add(number.try_into().unwrap_or(u32::MAX)));
        }
    }

    pub fn update(&mut self, newer: &Self) {
        for (old, new) in self.0.iter_mut().zip(newer.0) {
            *old = new.or(*old);
        }
    }
}

/// A change in whether a healthy backend may now be silent for long.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quiet {
    /// Until the open block or item closes.
    WhileOpen,
    /// Until the next block begins: a server-side tool runs after its call has closed.
    UntilNext,
    Closed,
    Over,
}

/// The kind of event that a dialect's `type` field names.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Step {
    #[default]
    Other,
    Opens,
    TextDelta,
    ReasoningDelta,
    /// Output from within work that may fall silent again.
    QuietDelta,
}

/// Values that mean nothing until the object around them closes, since keys come in any order.
#[derive(Clone, Copy, Default)]
pub struct Pending {
    pub step: Step,
    /// What the block or item that the event is about would begin, were it being opened.
    pub item_quiet: Option<Quiet>,
    pub item_is_output: bool,
    pub item_is_call: bool,
    pub choice: u64,
    pub choice_finished: bool,
    pub has_text: bool,
    pub text_is_hidden: bool,
    pub repeated_bytes: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Event {
    /// It has a field that only this dialect has.
    pub in_dialect: bool,
    pub keep_alive: bool,
    pub text_bytes: usize,
    pub visible: bool,
    /// Output that has no text, such as a tool call without arguments.
    pub other_output: bool,
    pub progress: bool,
    pub quiet: Option<Quiet>,
    pub tool_calls: u32,
    /// One bit for each choice that the event mentions, and for each that it finishes.
    pub choices: u128,
    pub finished: u128,
    /// The stream's end marker.
    pub last: bool,
    pub failed: bool,
    pub symptoms: Symptoms,
    pub counts: Option<Counts>,
    pub prefill_ms: Option<f64>,
    pub sequence: Option<u64>,
    pub pending: Pending,
    pub blanks: Blanks,
}

impl Event {
    /// Counts a string as output, and says whether it had any.
    pub fn output(&mut self, value: &Value<'_>) -> bool {
        let Json::Text { len: len @ 1.., .. } = value.json else { return false };
        self.text_bytes = self.text_bytes.saturating_add(len);
        self.blanks.add(Blank::Output, &value.span);
        true
    }

    /// Text that the user reads.
    pub fn text(&mut self, value: &Value<'_>) {
        self.visible |= self.output(value);
    }

    /// Output that the user does not read, such as reasoning.
    pub fn hidden(&mut self, value: &Value<'_>) {
        self.output(value);
    }

    /// Output that a sibling key may turn out to hide.
    pub fn pending_text(&mut self, value: &Value<'_>) {
        self.pending.has_text |= self.output(value);
    }

    /// The name of a tool, which each call has once.
    pub fn tool_name(&mut self, value: &Value<'_>) {
        if !value.word().is_empty() {
            self.add_tool_call();
        }
    }

    pub fn add_tool_call(&mut self) {
        self.other_output = true;
        self.tool_calls = self.tool_calls.saturating_add(1);
    }

    pub fn count(&mut self, count: Count, value: &Value<'_>) {
        if let Some(number) = value.count() {
            self.counts.get_or_insert_default().set(count, number);
        }
    }

    pub fn prefill_ms(&mut self, value: &Value<'_>) {
        self.prefill_ms = value.number().or(self.prefill_ms);
    }

    /// A field that means nothing here, but differs from event to event.
    pub fn varies(&mut self, value: &Value<'_>) {
        match value.json {
            Json::Text { .. } => self.blanks.add(Blank::Padding, &value.span),
            Json::Number(_) => self.blanks.add(Blank::Digits, &value.span),
            _ => {}
        }
    }

    pub fn marks_dialect(&mut self, _: &Value<'_>) {
        self.in_dialect = true;
    }

    pub fn choice_index(&mut self, value: &Value<'_>) {
        self.pending.choice = value.count().unwrap_or(0);
    }

    pub fn finish_reason(&mut self, value: &Value<'_>) {
        self.pending.choice_finished |= !value.word().is_empty();
    }

    /// One of several answers that a stream interleaves.
    pub fn choice(&mut self, value: &Value<'_>) {
        self.in_dialect = true;
        if value.closes() {
            let bit = 1 << core::mem::take(&mut self.pending.choice).min(127);
            self.choices |= bit;
            if core::mem::take(&mut self.pending.choice_finished) {
                self.finished |= bit;
            }
        }
    }

    /// The `type` of an event in a dialect that has no such field of its own.
    pub fn foreign_type(&mut self, value: &Value<'_>) {
        self.keep_alive |= is_keep_alive(value.word());
    }

    /// Applies what the `type` of a block or item said, now that the event proves to open it.
    pub fn open_item(&mut self) {
        self.quiet = self.pending.item_quiet;
        self.other_output |= self.pending.item_is_output;
        if self.pending.item_is_call {
            self.add_tool_call();
        }
    }
}

pub fn is_keep_alive(word: &[u8]) -> bool {
    ["ping", "keepalive", "keep-alive", "keep_alive", "heartbeat"]
        .iter()
        .any(|known| word.eq_ignore_ascii_case(known.as_bytes()))
}
