//! Finds out whether Envoy lets the filter pause headers and still see the body. That takes the
//! option `allow_on_headers_stop_iteration`, which the filter cannot read.
//!
//! Without the option, body callbacks stop while headers are paused, and a filter that waits for one
//! hangs the stream. So until it is known, a paused request is watched: if Envoy has received body
//! bytes and shown none, the option is off.

use core::time::Duration;

use tokenclock_core::config::Config;
use tokenclock_core::headers::Headers;
use tokenclock_core::time::Instant;

use crate::host::{Host, Property};

/// A body can be empty, or wait for a 100 Continue from the backend. It is waited for this long.
const PATIENCE: Duration = Duration::from_millis(250);

/// An earlier filter that keeps a body back looks the same, so "off" is tested again this often.
const RETEST: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HeaderPauseSupport {
    Unknown,
    On,
    Off { since: Instant },
}

impl HeaderPauseSupport {
    pub fn is_off(self, now: Instant) -> bool {
        matches!(self, Self::Off { since } if now - since < RETEST)
    }
}

/// A request whose headers are paused and whose body has not shown.
#[derive(Clone, Copy, Debug)]
pub struct UploadWatch {
    since: Instant,
    header_bytes: u64,
}

impl UploadWatch {
    pub fn begin(now: Instant, headers: &Headers) -> Self {
        let bytes = headers.0.iter().map(|(name, value)| (name.len() + value.len()) as u64);
        Self { since: now, header_bytes: bytes.sum() }
    }

    /// Whether Envoy has some of the body, which it has not shown.
    pub fn body_is_hidden(&self, host: &impl Host) -> bool {
        let received = host.property(Property::RequestSize).try_into();
        received.map_or(0, u64::from_le_bytes) > self.header_bytes
    }

    pub fn has_expired(&self, now: Instant) -> bool {
        now - self.since >= PATIENCE
    }
}

/// What the operator is told when the option is off.
pub fn warning(config: &Config) -> String {
    let mut message = "allow_on_headers_stop_iteration is off, so headers cannot be held: a deadline that passes after the backend's 200 ends the stream instead of becoming a 504".to_owned();
    let keys = config.needs_held_headers();
    if !keys.is_empty() {
        message += &format!(
            ", and these settings cannot be honoured in full, since a rule by model matches only after dispatch and a 200 cannot be retried: {}",
            keys.join(", ")
        );
    }
    message
}
