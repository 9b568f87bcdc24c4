//! The fast path. A token's event is nearly always the previous one with other text in it. So the
//! previous one is kept as a template, with holes where the text and the counters were, and an
//! event that matches the template needs no parsing.

use core::ops::Range;

use wide::u8x16;

use super::event::{Event, Token};
use super::json::{unescape, whole_number};

const MAX_HOLES: usize = 3;
/// Longer events carry log probabilities or whole sentences, and seldom repeat.
const MAX_TEMPLATE: usize = 512;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Hole {
    /// The string that holds the event's output.
    Output,
    /// Any string.
    #[default]
    Padding,
    /// Any whole number.
    Digits,
    /// The event's sequence number.
    Sequence,
}

/// The places of an event that may differ in the next one, in order.
#[derive(Clone, Copy, Default)]
pub struct Holes {
    places: [(Hole, usize, usize); MAX_HOLES],
    len: usize,
}

impl Holes {
    pub fn add(&mut self, hole: Hole, span: &Range<usize>) {
        if let Some(place) = self.places.get_mut(self.len) {
            *place = (hole, span.start, span.end);
        }
        self.len = self.len.saturating_add(1);
    }

    /// Nothing if there were too many to keep.
    fn places(&self) -> &[(Hole, usize, usize)] {
        self.places.get(..self.len).unwrap_or_default()
    }
}

#[derive(Default)]
pub struct EventTemplate {
    /// The event with its framing; empty while there is none.
    bytes: Vec<u8>,
    /// Where `bytes` lay in the chunk that the holes are counted from.
    offset: usize,
    holes: Holes,
    /// All that a repeat adds to the answer. The rest was added when the event first came.
    token: Token,
}

impl EventTemplate {
    /// Keeps `event`, whose `bytes` lay at `offset` in their chunk, if others may repeat it.
    pub fn learn(&mut self, bytes: &[u8], offset: usize, event: &Event) {
        let outputs = event.holes.places().iter().filter(|(hole, ..)| *hole == Hole::Output);
        // A byte-order mark counts only once, and a final CR may be half of a line end.
        let stands_alone =
            bytes.first().is_some_and(u8::is_ascii_graphic) && bytes.ends_with(b"\n");
        if event.text_bytes > 0
            && event.tool_calls == 0
            && outputs.count() == 1
            && stands_alone
            && bytes.len() <= MAX_TEMPLATE
            && let Some(token) = event.token()
        {
            self.bytes.clear();
            self.bytes.extend_from_slice(bytes);
            (self.offset, self.holes, self.token) = (offset, event.holes, token);
        }
    }

    pub fn forget(&mut self) {
        self.bytes.clear();
    }

    /// If `input` begins with a repeat, gives its length, its token, and where the token's text
    /// lies, between its quotes.
    pub fn fill(&mut self, input: &[u8]) -> Option<(usize, &Token, Range<usize>)> {
        if self.bytes.is_empty() {
            return None;
        }
        let (mut rest, mut fixed_from, mut text) = (input, 0, 0..0);
        let (mut text_bytes, mut sequence) = (0, self.token.sequence);
        for &(hole, start, end) in self.holes.places() {
            rest = after(rest, self.bytes.get(fixed_from..start.checked_sub(self.offset)?)?)?;
            fixed_from = end.checked_sub(self.offset)?;
            match hole {
                Hole::Output => {
                    text.start = input.len() - rest.len() + 1;
                    (text_bytes, rest) = string(rest).filter(|(len, _)| *len > 0)?;
                    text.end = input.len() - rest.len() - 1;
                }
                Hole::Padding => (_, rest) = string(rest)?,
                Hole::Digits => (_, rest) = whole_number(rest)?,
                Hole::Sequence => {
                    (sequence, rest) = whole_number(rest).map(|(n, rest)| (Some(n), rest))?
                }
            }
        }
        rest = after(rest, self.bytes.get(fixed_from..)?)?;
        (self.token.text_bytes, self.token.sequence) = (text_bytes, sequence);
        Some((input.len() - rest.len(), &self.token, text))
    }
}

/// `strip_prefix`, sixteen bytes at a time: on wasm32, memcmp goes byte by byte.
fn after<'a>(input: &'a [u8], prefix: &[u8]) -> Option<&'a [u8]> {
    let (start, rest) = input.split_at_checked(prefix.len())?;
    let Some((last, prefix_last)) = start.last_chunk().zip(prefix.last_chunk()) else {
        return (start == prefix).then_some(rest);
    };
    let mut differences = u8x16::from_array(*last) ^ u8x16::from_array(*prefix_last);
    for (a, b) in start.as_chunks().0.iter().zip(prefix.as_chunks().0) {
        differences |= u8x16::from_array(*a) ^ u8x16::from_array(*b);
    }
    (differences == u8x16::ZERO).then_some(rest)
}

/// The decoded length of the plain string at the start of `input`, and what follows it.
fn string(input: &[u8]) -> Option<(usize, &[u8])> {
    let mut rest = input.strip_prefix(b"\"")?;
    for len in 0..MAX_TEMPLATE {
        rest = match rest {
            [b'"', rest @ ..] => return Some((len, rest)),
            [b'\\', escaped, rest @ ..] => unescape(*escaped).map(|_| rest)?,
            [b' '..=0xFF, rest @ ..] => rest,
            _ => return None,
        };
    }
    None
}
