//! Hashes of a prompt's beginnings, by which calls that could share a cache are told.
//!
//! Only text counts. Clients move cache markers and reorder keys from turn to turn, and servers
//! cache the prompt that they build from the text.

use core::hash::Hasher;
use std::borrow::Cow;

use twox_hash::XxHash64;

/// A mark is set after this many bytes, again whenever that has doubled, and after each message.
const FIRST_MARK: usize = 128;
/// Nothing is hashed after this many marks, or after the message that passes this many bytes.
const MOST_MARKS: usize = 24;
const LONGEST: usize = 128 << 10;

/// Without affinity, this much of each message and its length tell conversations apart well enough.
const MESSAGE_START: usize = 256;

/// One run of text, and the hash of all that came before each mark.
#[derive(Clone, Default)]
struct Chain {
    hasher: XxHash64,
    len: usize,
    message_len: usize,
    /// `None` without affinity, which needs only the latest.
    marks: Option<Vec<u64>>,
    latest: u64,
}

#[derive(Default)]
pub struct PromptReader {
    /// A system prompt outside the messages. It may come after them in the body.
    system: Chain,
    messages: Chain,
    in_reply: bool,
    /// The last mark before the model's first reply.
    opening: Option<u64>,
    mark_before_message: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PromptKeys {
    /// Ever longer beginnings of the prompt. A conversation's next turn has the same, and more.
    pub prefixes: Box<[u64]>,
    /// All that came before the model's first reply, which stays the same from turn to turn.
    pub opening: u64,
}

impl Chain {
    fn is_full(&self) -> bool {
        let has_all = |marks: &Vec<u64>| marks.len() >= MOST_MARKS;
        self.marks.as_ref().is_some_and(has_all) || self.len - self.message_len > LONGEST
    }

    fn push(&mut self, mut text: &[u8]) {
        if self.marks.is_none() {
            let room = MESSAGE_START.saturating_sub(self.message_len);
            self.hasher.write(text.get(..room).unwrap_or(text));
            return self.count(text);
        }
        while !text.is_empty() && !self.is_full() {
            let next_mark = self.len.saturating_add(1).checked_next_power_of_two();
            let room = next_mark.map_or(usize::MAX, |at| at.max(FIRST_MARK) - self.len);
            let (now, later) = text.split_at_checked(room).unwrap_or((text, &[]));
            self.hasher.write(now);
            self.count(now);
            if now.len() == room {
                self.mark();
            }
            text = later;
        }
    }

    fn count(&mut self, text: &[u8]) {
        self.len = self.len.saturating_add(text.len());
        self.message_len = self.message_len.saturating_add(text.len());
    }

    fn mark(&mut self) {
        self.latest = self.hasher.finish();
        self.marks.iter_mut().for_each(|marks| marks.push(self.latest));
    }

    fn end_message(&mut self) {
        if self.message_len > 0 && !self.is_full() {
            self.hasher.write(&(self.message_len as u64).to_le_bytes());
            self.mark();
        }
        self.message_len = 0;
    }

    fn ended(&self) -> Cow<'_, Self> {
        let mut chain = Cow::Borrowed(self);
        if self.message_len > 0 {
            chain.to_mut().end_message();
        }
        chain
    }
}

impl PromptReader {
    /// From now on every byte counts, and [`PromptKeys::prefixes`] is filled.
    pub fn read_all(&mut self) {
        self.system.marks = Some(Vec::new());
        self.messages.marks = Some(Vec::with_capacity(MOST_MARKS));
    }

    pub fn system_text(&mut self, text: &[u8]) {
        self.system.push(text);
    }

    pub fn message_text(&mut self, text: &[u8]) {
        if self.messages.marks.is_some() || self.opening.is_none() {
            self.messages.push(text);
        }
    }

    pub fn role(&mut self, role: &[u8]) {
        self.in_reply = matches!(role, b"assistant" | b"model");
    }

    pub fn in_reply(&self) -> bool {
        self.in_reply
    }

    pub fn end_message(&mut self) {
        if core::mem::take(&mut self.in_reply) {
            self.opening.get_or_insert(self.mark_before_message);
        }
        self.messages.end_message();
        self.mark_before_message = self.messages.latest;
    }

    pub fn keys(&self) -> PromptKeys {
        let (system, messages) = (self.system.ended(), self.messages.ended());
        let after_system = |mark: u64| system.latest.rotate_left(1) ^ mark;
        let later = messages.marks.iter().flatten().copied().map(after_system);
        PromptKeys {
            prefixes: system.marks.iter().flatten().copied().chain(later).collect(),
            opening: after_system(self.opening.unwrap_or(messages.latest)),
        }
    }
}
