//! The wall clock, worked out from the monotonic one so that a call need not ask Envoy for both.

use core::time::Duration;

use tokenclock_core::time::Instant;

use crate::host::Host;

/// If the wall clock is set, timelines follow within this time.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// When it was last read, and what it said.
#[derive(Default)]
pub struct WallClock(Option<(Instant, Duration)>);

impl WallClock {
    pub fn unix_ms(&mut self, host: &impl Host, now: Instant) -> u64 {
        self.0.take_if(|(read_at, _)| now - *read_at >= TRUSTED_FOR);
        let (read_at, said) = *self.0.get_or_insert_with(|| (now, host.since_epoch()));
        said.saturating_add(now - read_at).as_millis() as u64
    }
}
