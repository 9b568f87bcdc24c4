//! Counts a stream's tokens over each `rate_window`, for `min_tokens_per_second`.

use crate::time::Instant;
use crate::wire::Reading;

/// An event can hold many tokens. It counts as one for each this many bytes of text.
const BYTES_PER_TOKEN: usize = 4;

#[derive(Clone, Copy, Default)]
pub enum RateWindow {
    #[default]
    BeforeFirstToken,
    Open {
        since: Instant,
        tokens: u64,
    },
    /// It has ended short, but the model may be writing a tool call. The next event will tell.
    InDoubt {
        since: Instant,
        tokens: u64,
    },
    /// That event was more text.
    Confirmed {
        since: Instant,
        tokens: u64,
    },
}

impl RateWindow {
    /// `None` while there is nothing to judge.
    pub fn start(&self) -> Option<Instant> {
        match *self {
            Self::Open { since, .. } | Self::Confirmed { since, .. } => Some(since),
            Self::BeforeFirstToken | Self::InDoubt { .. } => None,
        }
    }

    pub fn restart(&mut self, now: Instant) {
        *self = Self::Open { since: now, tokens: 0 };
    }

    pub fn add(&mut self, now: Instant, reading: &Reading) {
        let new = (reading.text_bytes / BYTES_PER_TOKEN).max(reading.tokens as usize) as u64;
        *self = match *self {
            Self::BeforeFirstToken => Self::Open { since: now, tokens: new },
            Self::Open { since, tokens } => Self::Open { since, tokens: tokens + new },
            Self::InDoubt { since, tokens } | Self::Confirmed { since, tokens } => {
                Self::Confirmed { since, tokens: tokens + new }
            }
        };
    }

    /// At the window's end: false if it had too few tokens, and no tool call can explain that.
    pub fn judge(&mut self, now: Instant, least: u64, may_call_tool: bool) -> bool {
        match *self {
            Self::Open { since, tokens } if tokens < least && may_call_tool => {
                *self = Self::InDoubt { since, tokens };
            }
            Self::Open { tokens, .. } | Self::Confirmed { tokens, .. } if tokens < least => {
                return false;
            }
            _ => self.restart(now),
        }
        true
    }
}
