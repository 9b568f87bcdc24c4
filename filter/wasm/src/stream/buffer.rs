//! Lets one direction of a stream flow or pause, keeping track of what Envoy has buffered.
//!
//! Envoy keeps two things apart. After a body callback returns Pause, it adds each new chunk to its
//! buffer and shows the filter the whole. But only while the stream is also paused does Continue
//! send that buffer on, and a resume from outside a callback leaves it buffering but not paused.

use crate::host::{Flow, Host, Piece, Side};

/// No Envoy has a smaller buffer limit.
const ALWAYS_FITS: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Each chunk is shown by itself.
    Flowing,
    /// No body callback has paused yet, so there is no buffer.
    HeadersPaused,
    HeadersAndBodyPaused,
    BodyPaused,
    /// Buffering, but not paused.
    Resumed,
}

pub struct BodyBuffer {
    side: Side,
    state: State,
    /// The bytes in Envoy's buffer. All have been read.
    len: usize,
}

impl BodyBuffer {
    pub fn new(side: Side) -> Self {
        Self { side, state: State::Flowing, len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the headers are paused, and so can still be changed.
    pub fn has_headers(&self) -> bool {
        matches!(self.state, State::HeadersPaused | State::HeadersAndBodyPaused)
    }

    /// Whether the buffer can be reached from outside a body callback.
    pub fn is_buffering(&self) -> bool {
        !matches!(self.state, State::Flowing | State::HeadersPaused)
    }

    pub fn read(&self, host: &impl Host, start: usize, len: usize) -> Vec<u8> {
        if len > 0 { host.read_body(self.side, start, len) } else { Vec::new() }
    }

    /// The bytes that are new in this callback.
    pub fn read_new(&mut self, host: &impl Host, piece: Piece) -> Vec<u8> {
        let Piece::Body { size, .. } = piece else { return Vec::new() };
        let seen = core::mem::replace(&mut self.len, size).min(size);
        self.read(host, seen, size - seen)
    }

    /// Drops the bytes that this callback shows, unread.
    pub fn discard_new(&mut self, host: &impl Host, piece: Piece) {
        if let Piece::Body { size, .. } = piece {
            self.len = size;
        }
        self.discard(host);
    }

    pub fn discard(&mut self, host: &impl Host) {
        if self.len > 0 {
            self.replace(host, self.len, &[]);
        }
    }

    /// Replaces the first `len` bytes, and says whether it could.
    pub fn replace(&mut self, host: &impl Host, len: usize, with: &[u8]) -> bool {
        let done = host.replace_body(self.side, len, with);
        if done {
            self.len = self.len.saturating_sub(len) + with.len();
        }
        done
    }

    /// Growing the response buffer past its limit crashes Envoy, and `limit` is only what the
    /// filter was told. Real limits are powers of two, so it grows past none of those either.
    pub fn may_grow_to(&self, size: usize, limit: usize) -> bool {
        let same_power = size.next_power_of_two() == self.len.next_power_of_two();
        !self.is_buffering() || size <= self.len.max(ALWAYS_FITS) || (size <= limit && same_power)
    }

    /// Ends a headers callback.
    pub fn pause_headers(&mut self) -> Flow {
        self.state = State::HeadersPaused;
        Flow::Pause
    }

    /// Ends a body callback, keeping what is buffered.
    pub fn pause(&mut self) -> Flow {
        self.state =
            if self.has_headers() { State::HeadersAndBodyPaused } else { State::BodyPaused };
        Flow::Pause
    }

    /// Ends a body callback, sending on what is buffered. Envoy stops buffering.
    pub fn forward(&mut self, host: &impl Host, piece: Piece) -> Flow {
        if self.state == State::Resumed {
            self.resume(host);
            if piece.is_last() {
                // The resume has ended the stream, and Continue would end it again.
                return Flow::Pause;
            }
        }
        (self.state, self.len) = (State::Flowing, 0);
        Flow::Continue
    }

    /// Sends on what Envoy has buffered, once the current callback has returned.
    pub fn resume(&mut self, host: &impl Host) {
        host.resume(self.side);
        self.state = if self.is_buffering() { State::Resumed } else { State::Flowing };
        self.len = 0;
    }
}
