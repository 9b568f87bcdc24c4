//! Refusing a request whose body is still on its way.
//!
//! After an early reply Envoy closes an HTTP/1.1 connection with bytes unread. That resets it, and a
//! client that is writing sees the reset in place of the reply. So the rest is read and dropped first.

use core::time::Duration;

use proxy_wasm::types::Action as Flow;
use tokenclock_core::attempt::Reply;
use tokenclock_core::time::Instant;

use crate::holding::Holding;
use crate::relay::Relay;
use crate::stream::{Stream, Surroundings};

/// The reply waits no longer than this, or than the upload's first pause.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(400);

pub struct Refusal {
    reply: Reply,
    since: Instant,
    last_bytes: Instant,
}

impl Stream {
    pub fn refuse(&mut self, around: &mut Surroundings, reply: Reply) {
        if around.holding != Holding::On || !self.intake.is_uploading() {
            return self.reply(&reply);
        }
        let refusal = Refusal { reply, since: around.now, last_bytes: around.now };
        self.relay = Relay::Refusing(Box::new(refusal));
        self.request.discard(self.request.held());
        around.look_again(self.id);
    }

    /// In a body callback that shows `size` bytes.
    pub fn drop_upload(&mut self, now: Instant, size: Option<usize>, end: bool) -> Flow {
        let Relay::Refusing(refusal) = &mut self.relay else { return Flow::Pause };
        refusal.last_bytes = now;
        self.request.discard(size.unwrap_or(0));
        if end {
            self.send_refusal();
        }
        self.request.hold()
    }

    /// From a tick.
    pub fn check_refusal(&mut self, around: &mut Surroundings) {
        let Relay::Refusing(refusal) = &mut self.relay else { return };
        if around.now - refusal.last_bytes < PAUSE && around.now - refusal.since < LONGEST_WAIT {
            around.look_again(self.id);
        } else {
            self.send_refusal();
        }
    }

    fn send_refusal(&mut self) {
        if let Some(reply) = self.take_refusal() {
            self.reply(&reply);
        }
    }

    /// The reply that waits, if one does.
    pub fn take_refusal(&mut self) -> Option<Reply> {
        match core::mem::take(&mut self.relay) {
            Relay::Refusing(refusal) => Some(refusal.reply),
            other => {
                self.relay = other;
                None
            }
        }
    }
}
