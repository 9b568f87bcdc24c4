//! What a stream on the inner listener has to do with the relay.

use tokenclock_core::headers::Headers;
use tokenclock_core::names::header;

use crate::relay::{Line, Lines, Ticket};

#[derive(Clone)]
pub enum Link {
    None,
    /// It is a client's request, and may become this line's carrier.
    Offered(Line),
    /// It is this attempt of a relayed call.
    Attempt(Line, u32),
}

impl Link {
    /// `None` for an attempt whose line is gone, or is in another VM.
    pub fn of(headers: &Headers, lines: &Lines) -> Option<Self> {
        let Some(ticket) = headers.get(header::RELAY).and_then(Ticket::read) else {
            return Some(Self::None);
        };
        if let Some(attempt) = ticket.attempt {
            return Some(Self::Attempt(lines.find(ticket)?, attempt));
        }
        // A callout's headers must be text.
        let is_text = || headers.0.iter().all(|(_, value)| str::from_utf8(value).is_ok());
        let line = lines.find(ticket).filter(|line| line.is_ready() && is_text());
        Some(line.map_or(Self::None, Self::Offered))
    }

    pub fn is_attempt(&self) -> bool {
        matches!(self, Self::Attempt(..))
    }
}
