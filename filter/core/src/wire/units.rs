//! Cuts a stream into whole events, so that the relay can pass, hold or drop each.

use core::ops::Range;

use super::event::Event;
use super::reader::{StreamKind, StreamReader};

/// What a piece of a stream is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unit {
    /// The last `Output` again, but for its counters and its text. `text` is where that lies in the
    /// event: a JSON string without its quotes, and with no `\u` escape.
    Repeat { text: Range<usize> },
    /// An event with model output.
    Output,
    /// Any other event: an opening, a finish, usage, the end marker.
    Event,
    /// An event that reports a fault.
    Error,
    /// A comment, a blank line or a ping.
    Filler,
    /// Bytes that are in no known framing.
    Unread,
}

impl Unit {
    pub(super) fn of(event: &Event) -> Self {
        if event.failed {
            Self::Error
        } else if event.token().is_some() {
            Self::Output
        } else if event.keep_alive && !event.last {
            Self::Filler
        } else {
            Self::Event
        }
    }
}

/// The units that ended in the last chunk, each with the number of that chunk's bytes after it.
#[derive(Default)]
pub struct UnitEnds(Option<Vec<(usize, Unit)>>);

impl UnitEnds {
    pub fn begin(&mut self) {
        self.0.get_or_insert_default();
    }

    #[inline]
    pub fn clear(&mut self) {
        if let Some(ends) = &mut self.0 {
            ends.clear();
        }
    }

    #[inline]
    pub fn add(&mut self, bytes_after: usize, unit: Unit) {
        if let Some(ends) = &mut self.0 {
            ends.push((bytes_after, unit));
        }
    }
}

/// Keeps the start of an event until its end has come.
#[derive(Default)]
pub struct Splitter {
    unfinished: Vec<u8>,
}

impl Splitter {
    /// Gives each unit that `chunk` completes. `reader` has been told to
    /// [`note_units`](StreamReader::note_units), and has just read that chunk.
    pub fn split(
        &mut self,
        reader: &StreamReader,
        chunk: &[u8],
        take: &mut dyn FnMut(&[u8], &Unit),
    ) {
        let mut rest = chunk;
        let unread = (reader.kind() != StreamKind::Events).then_some((0, Unit::Unread));
        for (bytes_after, unit) in reader.units().0.iter().flatten().chain(&unread) {
            let end;
            (end, rest) = rest.split_at(rest.len().saturating_sub(*bytes_after));
            if !self.unfinished.is_empty() {
                self.unfinished.extend_from_slice(end);
                take(&core::mem::take(&mut self.unfinished), unit);
            } else if !end.is_empty() {
                take(end, unit);
            }
        }
        self.unfinished.extend_from_slice(rest);
    }

    /// The bytes of an event that is still open.
    pub fn unfinished(&self) -> &[u8] {
        &self.unfinished
    }
}
