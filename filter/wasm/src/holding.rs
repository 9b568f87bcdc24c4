//! Finds out whether Envoy lets the filter hold headers (`allow_on_headers_stop_iteration`).
//!
//! With the option, body callbacks go on while headers are paused. Without it they stop, and a
//! filter that waits for one hangs the stream. So until it is known, a paused request is watched:
//! if Envoy has received body bytes and shown none, the option is off.

use core::time::Duration;

use tokenclock_core::headers::Headers;
use tokenclock_core::time::Instant;

use crate::host;

/// A body can be empty, or wait for a 100 Continue from the backend. It is waited for this long.
const PATIENCE: Duration = Duration::from_millis(250);

/// An earlier filter that keeps a body back looks the same, so "off" is tested again this often.
const RETEST: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Holding {
    #[default]
    Unknown,
    On,
    Off {
        since: Instant,
    },
}

impl Holding {
    pub fn is_off(self, now: Instant) -> bool {
        matches!(self, Self::Off { since } if now - since < RETEST)
    }
}

/// A request whose headers are paused and whose body has not shown.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    since: Instant,
    header_bytes: u64,
}

impl Watch {
    pub fn begin(now: Instant, headers: &Headers) -> Self {
        let bytes = headers.0.iter().map(|(name, value)| (name.len() + value.len()) as u64);
        Self { since: now, header_bytes: bytes.sum() }
    }

    /// Whether to stop waiting for the body.
    pub fn gives_up(&self, now: Instant, holding: &mut Holding) -> bool {
        if *holding != Holding::On && received() > self.header_bytes {
            *holding = Holding::Off { since: now };
        }
        holding.is_off(now) || now - self.since >= PATIENCE
    }
}

/// The bytes of the current request that Envoy has: header names and values, and body.
fn received() -> u64 {
    host::property("request\0total_size").try_into().map_or(0, u64::from_le_bytes)
}
