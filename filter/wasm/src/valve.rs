//! Lets one direction of a stream flow or stand, keeping track of what Envoy has buffered.
//!
//! Envoy keeps two things apart. After a body callback returns Pause, it adds each new chunk to its
//! buffer and shows the filter the whole. But only while the stream is also stopped does Continue
//! send that buffer on, and a resume from outside a callback leaves it buffering but not stopped.

use proxy_wasm::hostcalls;
use proxy_wasm::types::{Action, BufferType};

use crate::host;

/// No Envoy has a smaller buffer limit.
const ALWAYS_FITS: usize = 16 << 10;

pub struct Valve {
    body: BufferType,
    buffering: bool,
    stopped: bool,
    /// The bytes in Envoy's buffer. All have been read.
    held: usize,
    /// The headers are paused, and can still be changed.
    holds_headers: bool,
}

impl Valve {
    pub fn new(body: BufferType) -> Self {
        Self { body, buffering: false, stopped: false, held: 0, holds_headers: false }
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn holds_headers(&self) -> bool {
        self.holds_headers
    }

    /// Whether the buffer can be reached from outside a body callback.
    pub fn is_buffering(&self) -> bool {
        self.buffering
    }

    /// Whether Envoy has nothing buffered or paused.
    pub fn is_open(&self) -> bool {
        !self.buffering && !self.stopped
    }

    pub fn read(&self, start: usize, len: usize) -> Vec<u8> {
        let bytes = (len > 0).then(|| hostcalls::get_buffer(self.body, start, len).ok()?);
        bytes.flatten().unwrap_or_default()
    }

    /// In a body callback that shows `size` bytes: those that are new.
    pub fn take_in(&mut self, size: usize) -> Vec<u8> {
        let seen = core::mem::replace(&mut self.held, size).min(size);
        self.read(seen, size - seen)
    }

    /// Replaces the first `len` held bytes, and says whether it could.
    pub fn replace(&mut self, len: usize, with: &[u8]) -> bool {
        let done = host::set_buffer(self.body, len, with);
        if done {
            self.held = self.held.saturating_sub(len) + with.len();
        }
        done
    }

    /// Drops the `size` bytes that Envoy shows, unread.
    pub fn discard(&mut self, size: usize) {
        self.held = size;
        if size > 0 {
            self.replace(size, &[]);
        }
    }

    /// Growing the response buffer past its limit crashes Envoy, and `limit` is only what the
    /// filter was told. Real limits are powers of two, so it grows past none of those either.
    pub fn may_grow_to(&self, size: usize, limit: usize) -> bool {
        let same_power = size.next_power_of_two() == self.held.next_power_of_two();
        !self.buffering || size <= self.held.max(ALWAYS_FITS) || (size <= limit && same_power)
    }

    pub fn hold_headers(&mut self) -> Action {
        (self.holds_headers, self.stopped) = (true, true);
        Action::Pause
    }

    /// Keeps what is held, at the end of a body callback.
    pub fn hold(&mut self) -> Action {
        (self.buffering, self.stopped) = (true, true);
        Action::Pause
    }

    /// Sends on what is held, at the end of a callback, and stops buffering.
    pub fn pass(&mut self, end: bool) -> Action {
        if self.buffering && !self.stopped {
            self.open();
            if end {
                // The resume has ended the stream, and Continue would end it again.
                return Action::Pause;
            }
        }
        *self = Self::new(self.body);
        Action::Continue
    }

    /// Sends on what Envoy has buffered, once the current callback has returned.
    pub fn open(&mut self) {
        _ = match self.body {
            BufferType::HttpRequestBody => hostcalls::resume_http_request(),
            _ => hostcalls::resume_http_response(),
        };
        *self = Self { buffering: self.buffering, ..Self::new(self.body) };
    }
}
