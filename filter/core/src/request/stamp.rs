//! What a front hop stamps on each attempt of a call.

use crate::config::Config;
use crate::headers::Headers;
use crate::names::header;
use crate::store::keys::CallKey;

#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub call: CallKey,
    /// Counts from 1.
    pub attempt: u32,
    pub start_unix_ms: Option<u64>,
}

/// Without a front hop, which overwrites these headers, any client could have sent them.
pub fn read(config: &Config, headers: &Headers) -> Option<Stamp> {
    if !config.has_front_hop() {
        return None;
    }
    Some(Stamp {
        call: CallKey::of(headers.get(header::CALL)?),
        attempt: headers.number(header::ENVOY_ATTEMPT_COUNT).filter(|&count| count > 0)?,
        start_unix_ms: headers.number(header::START),
    })
}

/// The relay counts attempts itself, and keeps their history under no key.
pub fn of_relay(attempt: u32) -> Stamp {
    Stamp { call: CallKey::default(), attempt, start_unix_ms: None }
}
