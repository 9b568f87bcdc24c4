//! A reply to a request whose body is still on its way.
//!
//! After an early reply Envoy closes an HTTP/1.1 connection with bytes unread. That resets it, and a
//! client that is writing sees the reset in place of the reply. So the rest is read and dropped first.

use core::time::Duration;

use tokenclock_core::client::Reply;
use tokenclock_core::time::Instant;

/// The reply waits no longer than this, or than the upload's first pause.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(400);

pub struct Refusal {
    reply: Reply,
    since: Instant,
    last_bytes: Instant,
}

impl Refusal {
    pub fn new(reply: Reply, now: Instant) -> Self {
        Self { reply, since: now, last_bytes: now }
    }

    pub fn note_bytes(&mut self, now: Instant) {
        self.last_bytes = now;
    }

    pub fn has_waited_enough(&self, now: Instant) -> bool {
        now - self.last_bytes >= PAUSE || now - self.since >= LONGEST_WAIT
    }

    pub fn into_reply(self) -> Reply {
        self.reply
    }
}
