//! What one event says, in terms that all dialects share.

use super::digest::Digest;
use super::errors::{ERROR_FIELDS, ErrorHints};
use super::repeat::{Hole, Holes};
use super::shape::{Json, Shape, Sink, Value, ignored, leaf, object};
use super::state::{self, StateIds};
use super::usage::{Count, Counts};

/// The shape of a field that holds the given [`Count`].
macro_rules! count {
    ($count:ident) => {
        &leaf(|event: &mut Event, value| event.count($crate::wire::usage::Count::$count, value))
    };
}
pub(super) use count;

/// What may stand at the top of an event in any dialect: the fields of an error, the marks of a
/// keep-alive that a gateway has added, and labels that say nothing about progress.
pub static ENVELOPE: Shape<Event> = object(&[
    ("id", &ignored()),
    ("model", &ignored()),
    ("timestamp", &ignored()),
    ("event", &leaf(Event::kind)),
    ("ping", &KEEP_ALIVE),
    ("keepalive", &KEEP_ALIVE),
    ("keep_alive", &KEEP_ALIVE),
    ("heartbeat", &KEEP_ALIVE),
])
.and(&ERROR_FIELDS);

static KEEP_ALIVE: Shape<Event> = ignored().when_present(|event| event.keep_alive = true);

/// A change in whether a healthy backend may now be silent for long.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quiet {
    /// Until the open block or item closes.
    WhileOpen,
    /// Until the next block begins: a server-side tool runs after its call has closed.
    UntilNext,
    /// A block or item closes, which ends `WhileOpen` only.
    Closed,
    /// Text follows, so silence is a stall again.
    Over,
}

/// The kind of event that a dialect's `type` field names.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Step {
    #[default]
    Other,
    Opens,
    TextDelta,
    /// Output that the user does not read, and that flows as steadily as text.
    SteadyDelta,
    /// Output from within work that may fall silent again.
    QuietDelta,
    Closes,
}

/// Values that mean nothing until the object around them closes, since keys come in any order.
#[derive(Clone, Copy, Default)]
pub struct Pending {
    pub step: Step,
    /// What the block or item that the event is about would begin, were it being opened.
    pub item_quiet: Option<Quiet>,
    pub item_is_output: bool,
    pub item_is_call: bool,
    pub choice: u8,
    pub choice_finished: bool,
    pub has_text: bool,
    pub text_is_hidden: bool,
    /// It says more than a stream's opening does.
    pub shows_work: bool,
    pub digest_before_delta: Digest,
    pub repeated_bytes: usize,
}

/// The output in an event, and what it means for the events that follow.
#[derive(Clone, Copy, Default)]
pub struct Token {
    pub text_bytes: usize,
    pub visible: bool,
    pub quiet: Option<Quiet>,
    pub sequence: Option<u64>,
}

/// The handlers of a dialect fill this in while an event is being read.
#[derive(Clone, Copy, Default)]
pub struct Event {
    /// It has a field that only this dialect has.
    pub in_dialect: bool,
    pub keep_alive: bool,
    /// It has no data, and so belongs to no dialect. Only its name can say anything.
    pub is_blank: bool,
    pub text_bytes: usize,
    pub visible: bool,
    /// Output that has no text, such as a tool call without arguments.
    pub other_output: bool,
    /// It is known to show no work, whatever else it holds: an empty delta, say.
    pub filler: bool,
    /// A backend sends such an event before it has done any work, so a stream's first is filler.
    pub may_open: bool,
    pub digest: Digest,
    pub quiet: Option<Quiet>,
    pub tool_calls: u32,
    /// One bit for each choice that the event mentions, and for each that it finishes.
    pub choices: u128,
    pub finished: u128,
    /// The stream's end marker.
    pub last: bool,
    pub failed: bool,
    pub hints: ErrorHints,
    pub counts: Option<Counts>,
    /// A count that `counts` lacks is zero, whatever earlier events have said.
    pub has_all_counts: bool,
    pub prefill_ms: Option<f64>,
    pub sequence: Option<u64>,
    pub made: StateIds,
    pub pending: Pending,
    pub holes: Holes,
}

impl Sink for Event {
    /// Providers keep adding fields and events, so what we do not know may well be progress.
    #[inline(always)]
    fn unnamed(&mut self, bytes: &[u8]) {
        self.digest.add(bytes);
    }
}

impl Event {
    pub fn token(&self) -> Option<Token> {
        let Self { text_bytes, visible, quiet, sequence, .. } = *self;
        (text_bytes > 0 || self.other_output).then_some(Token {
            text_bytes,
            visible,
            quiet,
            sequence,
        })
    }

    /// A word that makes this event differ from one without it.
    pub fn note(&mut self, value: &Value<'_>) {
        self.digest.add(value.word());
    }

    /// Counts a string as output, and says whether it had any.
    pub fn output(&mut self, value: &Value<'_>) -> bool {
        let Json::Text { len: len @ 1.., .. } = value.json else { return false };
        self.text_bytes = self.text_bytes.saturating_add(len);
        self.holes.add(Hole::Output, &value.span);
        self.digest.stop();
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

    /// Text that is all that its event has to say, so that an empty one makes the event filler.
    pub fn text_delta(&mut self, value: &Value<'_>) {
        self.text(value);
        self.filler |= value.is_empty_text();
    }

    /// The same for output that the user does not read.
    pub fn hidden_delta(&mut self, value: &Value<'_>) {
        self.hidden(value);
        self.filler |= value.is_empty_text();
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

    /// The `type` of an item in a whole response, where no event opens it.
    pub fn whole_item_type(&mut self, value: &Value<'_>) {
        if value.word().ends_with(b"_call") || value.word().ends_with(b"tool_use") {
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

    /// One of several numbers that add up to the count.
    pub fn count_part(&mut self, count: Count, value: &Value<'_>) {
        if let Some(number) = value.count() {
            self.counts.get_or_insert_default().add(count, number);
        }
    }

    pub fn prefill_ms(&mut self, value: &Value<'_>) {
        self.prefill_ms = value.number().or(self.prefill_ms);
    }

    /// A field that means nothing here, but differs from event to event.
    pub fn varies(&mut self, value: &Value<'_>) {
        match value.json {
            Json::Text { .. } => self.holes.add(Hole::Padding, &value.span),
            Json::Number(_) => self.holes.add(Hole::Digits, &value.span),
            _ => {}
        }
    }

    /// The id under which the backend keeps this answer.
    pub fn response_id(&mut self, value: &Value<'_>) {
        state::note(&mut self.made.response, value);
    }

    pub fn marks_dialect(&mut self, _: &Value<'_>) {
        self.in_dialect = true;
    }

    pub fn choice_index(&mut self, value: &Value<'_>) {
        self.pending.choice = value.count().unwrap_or(0).min(127) as u8;
    }

    /// The finish reason of one choice.
    pub fn finish_reason(&mut self, value: &Value<'_>) {
        self.pending.choice_finished |= !value.word().is_empty();
        self.fail_if_fault(value);
    }

    /// The finish reason in a dialect that has one answer to a stream.
    pub fn stop_reason(&mut self, value: &Value<'_>) {
        if !value.word().is_empty() {
            (self.in_dialect, self.choices, self.finished) = (true, 1, 1);
        }
        self.fail_if_fault(value);
    }

    /// A finish reason or a final status, which may name a fault.
    pub fn fail_if_fault(&mut self, value: &Value<'_>) {
        if let reason @ [_, ..] = value.word() {
            self.failed |= self.hints.read_finish_reason(reason);
        }
    }

    /// One of several answers that a stream interleaves.
    pub fn choice(&mut self, value: &Value<'_>) {
        self.in_dialect = true;
        if value.closes() {
            let bit = 1 << core::mem::take(&mut self.pending.choice);
            self.choices |= bit;
            if core::mem::take(&mut self.pending.choice_finished) {
                self.finished |= bit;
            }
        }
    }

    /// A field that names the kind of event, such as `type`.
    pub fn kind(&mut self, value: &Value<'_>) {
        let name = value.word().rsplit(|byte| *byte == b'.').next().unwrap_or_default();
        self.keep_alive |= is_keep_alive(name);
        self.note(value);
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
