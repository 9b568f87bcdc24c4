//! Finds out whether Envoy lets the filter hold headers (`allow_on_headers_stop_iteration`).
//!
//! With the option, body callbacks go on while headers are paused. Without it they stop, and a
//! filter that waits for one hangs the stream. So until it is known, a paused request is watched.

use core::time::Duration;

use tokenclock_core::time::Instant;

use crate::host;

/// A body can be empty, or wait for a 100 Continue from the backend. It is waited for this long.
const PATIENCE: Duration = Duration::from_millis(250);

/// A body that shows this soon after the headers are let go was there all along.
const AT_ONCE: Duration = Duration::from_millis(2);

/// That could be chance, so it is believed only for this long.
const HUNCH: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Holding {
    #[default]
    Unknown,
    On,
    Off,
    OffUntil(Instant),
}

impl Holding {
    pub fn is_off(self, now: Instant) -> bool {
        self == Self::Off || matches!(self, Self::OffUntil(until) if now < until)
    }

    /// The first body callback of a request that was let go at `given_up`.
    pub fn note_late_body(&mut self, now: Instant, given_up: Instant) {
        if *self != Self::On && !self.is_off(now) && now - given_up <= AT_ONCE {
            *self = Self::OffUntil(now + HUNCH);
        }
    }
}

/// A request whose headers are paused and whose body has not shown.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    since: Instant,
    size: u64,
}

impl Watch {
    pub fn begin(now: Instant) -> Self {
        Self { since: now, size: received() }
    }

    /// Whether to stop waiting for the body.
    pub fn gives_up(&self, now: Instant, holding: &mut Holding) -> bool {
        if *holding != Holding::On && received() > self.size {
            *holding = Holding::Off;
        }
        holding.is_off(now) || now - self.since >= PATIENCE
    }
}

/// How much of the current request Envoy has.
fn received() -> u64 {
    host::property("request\0total_size").try_into().map_or(0, u64::from_le_bytes)
}
