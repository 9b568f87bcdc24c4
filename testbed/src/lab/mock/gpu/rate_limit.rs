//! A hosted provider's limit on requests, as a token bucket.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub(crate) struct RateLimit {
    /// The time in which one more request is earned.
    every: Duration,
    /// How many may come at once.
    burst: u32,
    /// When the bucket will be full again.
    full_at: Duration,
}

impl RateLimit {
    pub const fn new(every: Duration, burst: u32) -> Self {
        Self { every, burst, full_at: Duration::ZERO }
    }

    /// Lets a request in, or gives the whole seconds for its Retry-After.
    pub fn admit(&mut self, now: Duration) -> Result<(), u64> {
        let full_at = self.full_at.max(now) + self.every;
        let wait = full_at.saturating_sub(now + self.every * self.burst);
        if !wait.is_zero() {
            return Err(wait.as_secs_f64().ceil() as u64);
        }
        self.full_at = full_at;
        Ok(())
    }
}

#[test]
fn a_burst_passes_and_then_requests_keep_to_the_rate() {
    let mut limit = RateLimit::new(Duration::from_secs(2), 2);
    let answers = [0, 0, 0, 1, 2, 2, 60, 60, 60].map(|at| limit.admit(Duration::from_secs(at)));
    assert_eq!(answers, [Ok(()), Ok(()), Err(2), Err(1), Ok(()), Err(2), Ok(()), Ok(()), Err(2)]);
}
