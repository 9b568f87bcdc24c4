//! The fast path. A token's event is nearly always the previous one with other text in it, so the
//! previous one is kept as a form with blanks, and an event that fills it in needs no parsing.

use core::ops::Range;

use wide::u8x16;

use super::event::Event;
use super::json::{unescape, whole_number};

const MAX_BLANKS: usize = 3;
/// Longer events carry log probabilities or whole sentences, and seldom repeat.
const MAX_FORM: usize = 512;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Blank {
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
pub struct Blanks {
    places: [(Blank, usize, usize); MAX_BLANKS],
    len: usize,
}

impl Blanks {
    pub fn add(&mut self, blank: Blank, span: &Range<usize>) {
        if let Some(place) = self.places.get_mut(self.len) {
            *place = (blank, span.start, span.end);
        }
        self.len = self.len.saturating_add(1);
    }

    /// Nothing if there were too many to keep.
    fn places(&self) -> &[(Blank, usize, usize)] {
        self.places.get(..self.len).unwrap_or_default()
    }
}

#[derive(Default)]
pub struct Form {
    /// The event with its framing; empty until there is one.
    bytes: Vec<u8>,
    /// Where `bytes` lay in the chunk that the blanks are counted from.
    offset: usize,
    event: Event,
}

impl Form {
    /// Keeps `event`, whose `bytes` lay at `offset` in their chunk, if others may repeat it.
    pub fn learn(&mut self, bytes: &[u8], offset: usize, event: &Event) {
        let count =
            |wanted| event.blanks.places().iter().filter(|(blank, ..)| *blank == wanted).count();
        // A byte-order mark counts only once, and a final CR may be half of a line end.
        let stands_alone = bytes.first().is_some_and(u8::is_ascii) && bytes.ends_with(b"\n");
        if event.text_bytes > 0
            && count(Blank::Output) == 1
            && stands_alone
            && bytes.len() <= MAX_FORM
        {
            self.bytes.clear();
            self.bytes.extend_from_slice(bytes);
            (self.offset, self.event) = (offset, *event);
        }
    }

    /// If `input` begins with a repeat, gives its length and what it says.
    pub fn fill(&mut self, input: &[u8]) -> Option<(usize, &Event)> {
        if self.bytes.is_empty() {
            return None;
        }
        let (mut rest, mut fixed_from) = (input, 0);
        let (mut text_bytes, mut sequence) = (0, self.event.sequence);
        for &(blank, start, end) in self.event.blanks.places() {
            rest = after(rest, self.bytes.get(fixed_from..start.checked_sub(self.offset)?)?)?;
            fixed_from = end.checked_sub(self.offset)?;
            match blank {
                Blank::Output => (text_bytes, rest) = string(rest).filter(|(len, _)| *len > 0)?,
                Blank::Padding => (_, rest) = string(rest)?,
                Blank::Digits => (_, rest) = whole_number(rest)?,
                Blank::Sequence => {
                    (sequence, rest) = whole_number(rest).map(|(n, rest)| (Some(n), rest))?
                }
            }
        }
        rest = after(rest, self.bytes.get(fixed_from..)?)?;
        (self.event.text_bytes, self.event.sequence) = (text_bytes, sequence);
        Some((input.len() - rest.len(), &self.event))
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
    for len in 0..MAX_FORM {
        rest = match rest {
            [b'"', rest @ ..] => return Some((len, rest)),
            [b'\\', escaped, rest @ ..] => unescape(*escaped).map(|_| rest)?,
            [b' '..=0xFF, rest @ ..] => rest,
            _ => return None,
        };
    }
    None
}
