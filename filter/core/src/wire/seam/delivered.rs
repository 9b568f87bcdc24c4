//! What the client has been given of an answer, by all of its attempts.

use super::parts::{Kind, Parts};
use crate::names::NotContinued;
use crate::wire::json::unescape;

const LONGEST_TEXT: usize = 1 << 20;
/// No real id or model has a name this long.
const LONGEST_NAME: usize = 1024;

/// The state of an Anthropic answer's latest content block.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Block {
    #[default]
    None,
    Open,
    Closed,
}

#[derive(Default)]
pub struct Delivered {
    /// Freed once there is an obstacle.
    text: Vec<u8>,
    obstacle: Option<NotContinued>,
    /// Some of the stream could not be followed, so not even its end can be written.
    is_lost: bool,
    /// The backend's own count as far as it has given one, and one for each event since.
    tokens: u64,
    /// The count at the last event that had more than white space.
    tokens_of_words: u64,
    input_tokens: Option<u64>,
    /// The first id, time and model, as JSON.
    names: [Option<Box<str>>; 3],
    is_lines: Option<bool>,
    has_opening: bool,
    block: Block,
    is_finished: bool,
    has_end_marker: bool,
}

impl Delivered {
    /// Adds a token that is written as in JSON, with no `\u` escape. This runs for nearly every token.
    #[inline]
    pub fn add_repeat(&mut self, written: &[u8]) {
        if self.obstacle.is_some() {
            return;
        }
        let start = self.text.len();
        let mut bytes = written.iter().copied();
        while let Some(byte) = bytes.next() {
            self.text.push(match byte {
                b'\\' => bytes.next().and_then(unescape).unwrap_or(byte),
                _ => byte,
            });
        }
        self.tokens = self.tokens.saturating_add(1);
        self.note_text_from(start);
    }

    /// Adds an event. `parts` says what the client has got of it.
    pub fn add(&mut self, event: &[u8], parts: &Parts) {
        match parts.kind {
            Kind::Blank => return,
            Kind::Unreadable => return self.lose_track(),
            Kind::Plain => {}
            Kind::MessageStart => self.has_opening = true,
            Kind::BlockStart => {
                let is_first = core::mem::replace(&mut self.block, Block::Open) == Block::None;
                if !is_first || parts.index.as_ref().is_some_and(|index| index.value > 0) {
                    self.refuse(parts.obstacle.unwrap_or(NotContinued::OtherOutput));
                }
            }
            Kind::BlockStop => self.close_block(),
            Kind::End => self.has_end_marker = true,
        }
        if let Some(obstacle) = parts.obstacle {
            self.refuse(obstacle);
            self.is_lost |= obstacle == NotContinued::SeveralChoices;
        }
        for (name, place) in self.names.iter_mut().zip(&parts.names) {
            if let (None, Some(place)) = (&name, place) {
                let written = event.get(place.clone()).filter(|it| it.len() <= LONGEST_NAME);
                *name = written.and_then(|it| str::from_utf8(it).ok()).map(Into::into);
            }
        }
        self.is_lines.get_or_insert(parts.is_line);
        self.has_opening |= parts.role.is_some();
        self.is_finished |= parts.finishes;
        self.input_tokens = self.input_tokens.or(parts.counts.whole_input());
        let reported = parts.counts.output.as_ref().map_or(0, |count| count.value);
        self.tokens = self.tokens.saturating_add(u64::from(!parts.text.is_empty())).max(reported);
        if self.obstacle.is_none() {
            let start = self.text.len();
            self.text.extend_from_slice(parts.text.as_bytes());
            self.note_text_from(start);
        }
    }

    #[inline]
    fn note_text_from(&mut self, start: usize) {
        if !self.text.get(start..).unwrap_or_default().trim_ascii_end().is_empty() {
            self.tokens_of_words = self.tokens;
        }
        if self.text.len() > LONGEST_TEXT {
            self.refuse(NotContinued::TooLong);
        }
    }

    /// Counts tokens whose text goes out in a later token's event.
    pub fn add_tokens(&mut self, tokens: u64) {
        self.tokens = self.tokens.saturating_add(tokens);
    }

    pub fn close_block(&mut self) {
        self.block = Block::Closed;
    }

    pub fn lose_track(&mut self) {
        self.is_lost = true;
        self.refuse(NotContinued::OtherOutput);
    }

    #[cold]
    fn refuse(&mut self, why: NotContinued) {
        self.obstacle.get_or_insert(why);
        self.text = Vec::new();
    }

    pub fn text(&self) -> Result<&str, NotContinued> {
        match self.obstacle {
            Some(obstacle) => Err(obstacle),
            None => str::from_utf8(&self.text).map_err(|_| NotContinued::OtherOutput),
        }
    }

    /// The text without a check that its characters are whole.
    pub fn bytes(&self) -> &[u8] {
        &self.text
    }

    pub fn text_len(&self) -> usize {
        self.text.len()
    }

    pub fn has_words(&self) -> bool {
        self.tokens_of_words > 0
    }

    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    pub fn tokens_of_words(&self) -> u64 {
        self.tokens_of_words
    }

    pub fn input_tokens(&self) -> Option<u64> {
        self.input_tokens
    }

    pub fn names(&self) -> &[Option<Box<str>>; 3] {
        &self.names
    }

    /// Whether the stream is lines of JSON. Nothing before its first event.
    pub fn is_lines(&self) -> Option<bool> {
        self.is_lines
    }

    pub fn has_opening(&self) -> bool {
        self.has_opening
    }

    pub fn block(&self) -> Block {
        self.block
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished || self.has_end_marker
    }

    pub fn has_end_marker(&self) -> bool {
        self.has_end_marker
    }
}
