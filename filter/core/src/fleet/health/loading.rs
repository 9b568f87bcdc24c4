//! A model that a server says it is loading has one clock and one paced poller.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::Instant;

/// Each poll costs its call one of the front route's retries, so polls thin out as the load goes on.
const FASTEST_POLL: Duration = Duration::from_millis(250);
const SLOWEST_POLL: Duration = Duration::from_secs(5);

/// With no word for this long, the load is taken to be over, and another starts a new clock.
const STALE: Duration = Duration::from_secs(20);

/// What an attempt has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadWord {
    NotLoading,
    /// The server is loading the model that was asked for. It may serve others meanwhile.
    Model,
    /// It takes no connections yet.
    Server,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loading {
    since: Instant,
    confirmed: Instant,
    polled: Instant,
}

impl Loading {
    /// The state after the backend has said that it is loading.
    pub fn confirm(known: Option<Self>, now: Instant) -> Self {
        match known.filter(|loading| loading.is_current(now)) {
            Some(loading) => Self { confirmed: now, ..loading },
            None => Self { since: now, confirmed: now, polled: now },
        }
    }

    pub fn since(&self) -> Instant {
        self.since
    }

    pub fn is_current(&self, now: Instant) -> bool {
        now - self.confirmed < STALE
    }

    /// Whether a request that has nowhere else to go may ask again.
    pub fn poll_is_due(&self, now: Instant) -> bool {
        self.unpolled_for(now) >= ((now - self.since) / 8).clamp(FASTEST_POLL, SLOWEST_POLL)
    }

    pub fn unpolled_for(&self, now: Instant) -> Duration {
        now - self.polled
    }

    /// Takes the turn to ask again, if one is due.
    pub fn take_poll(&mut self, now: Instant, probe_interval: Duration) -> bool {
        let due = self.poll_is_due(now) || self.unpolled_for(now) >= probe_interval;
        if due {
            self.polled = now;
        }
        due
    }
}
