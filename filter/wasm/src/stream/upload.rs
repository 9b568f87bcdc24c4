//! How much of a request's body has come, and whether Envoy can keep all of it.

use tokenclock_core::call::SMALL_BODY;

use crate::host::Piece;

/// Left free below Envoy's buffer limit, for what edits add.
const HEADROOM: usize = 4 << 10;

pub struct Upload {
    /// What remains of the declared length, if there is one.
    to_come: Option<i64>,
    ended: bool,
    too_large: bool,
}

impl Upload {
    pub fn new(length: Option<u64>, ended: bool, buffer_limit: usize) -> Self {
        let most = (buffer_limit - HEADROOM) as u64;
        Self {
            to_come: length.and_then(|length| length.try_into().ok()),
            ended,
            too_large: length.is_some_and(|length| length > most),
        }
    }

    /// A piece has brought `new` bytes, and Envoy now has `buffered`.
    pub fn advance(&mut self, piece: Piece, new: usize, buffered: usize, buffer_limit: usize) {
        self.to_come = self.to_come.map(|bytes| bytes - new as i64);
        // Over HTTP/1.1 the end comes in a callback of its own. Waiting for it would make Envoy buffer.
        self.ended = piece.is_last() || self.to_come == Some(0);
        // A body of unknown length is let go early, since its next chunk may be of any size.
        let size_is_known = self.has_declared_length() || piece.is_last();
        let most = if size_is_known { buffer_limit - HEADROOM } else { buffer_limit / 4 };
        self.too_large |= buffered > most;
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
}
