//! How much of a request's body has come, and whether Envoy can keep all of it.

use tokenclock_core::call::{BODY_START, SMALL_BODY};
use tokenclock_core::config::Config;

use crate::host::Piece;

/// Left free below Envoy's buffer limit, for what edits add.
const HEADROOM: usize = 4 << 10;

pub struct Upload {
    /// What remains of the declared length, if there is one.
    to_come: Option<i64>,
    ended: bool,
    too_large: bool,
    lacks_start: bool,
}

impl Upload {
    pub fn new(length: Option<u64>, ended: bool, config: &Config) -> Self {
        let most = most_held(config, true) as u64;
        Self {
            to_come: length.and_then(|length| length.try_into().ok()),
            ended,
            too_large: length.is_some_and(|length| length > most),
            lacks_start: false,
        }
    }

    /// A piece has brought `new` bytes, and Envoy now has `buffered`.
    pub fn advance(&mut self, piece: Piece, new: usize, buffered: usize, config: &Config) {
        self.to_come = self.to_come.map(|bytes| bytes - new as i64);
        // Over HTTP/1.1 the end comes in a callback of its own. Waiting for it would make Envoy buffer.
        self.ended = piece.is_last() || self.to_come == Some(0);
        let size_is_known = self.has_declared_length() || piece.is_last();
        self.too_large |= buffered > most_held(config, size_is_known);
        self.lacks_start =
            config.max_request_size.is_some() && !self.ended && buffered < BODY_START;
    }

    pub fn has_declared_length(&self) -> bool {
        self.to_come.is_some()
    }

    pub fn has_little_to_come(&self) -> bool {
        self.to_come.is_some_and(|bytes| bytes <= SMALL_BODY as i64)
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    pub fn is_too_large(&self) -> bool {
        self.too_large
    }

    /// Whether more of it should come before it is routed, however large it is.
    pub fn lacks_start(&self) -> bool {
        self.lacks_start
    }
}

fn most_held(config: &Config, size_is_known: bool) -> usize {
    match config.max_request_size {
        // Envoy's routes allow for one more read.
        Some(most) => most,
        None if size_is_known => config.buffer_limit - HEADROOM,
        // Its next chunk may be of any size.
        None => config.buffer_limit / 4,
    }
}
