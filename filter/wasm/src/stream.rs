//! One guarded stream. `intake` has its request side and `relay` its response side.

use core::time::Duration;
use std::collections::VecDeque;

use proxy_wasm::hostcalls;
use proxy_wasm::types::BufferType;
use tokenclock_core::attempt::{Action, Attempt, Ending, Reply};
use tokenclock_core::guard::{Guard, Wake};
use tokenclock_core::names::Cause;
use tokenclock_core::time::Instant;

use crate::errands::Errand;
use crate::holding::Holding;
use crate::host;
use crate::intake::Intake;
use crate::relay::Relay;
use crate::valve::Valve;

/// Clients lose an error event if the reset follows sooner.
const GRACE: Duration = Duration::from_millis(100);

/// What a stream has around it while it handles an event.
pub struct Surroundings {
    pub guard: Guard,
    pub now: Instant,
    pub holding: Holding,
    /// Streams whose body has not shown yet.
    pub watched: Vec<u32>,
    /// Streams that were cut or refused, and when their grace ends.
    pub ending: VecDeque<(Instant, u32)>,
    /// What the current stream wants done after this callback.
    pub errands: &'static [Errand],
}

impl Surroundings {
    pub fn new(guard: Guard, now: Instant) -> Self {
        let holding = Holding::default();
        Self { guard, now, holding, watched: Vec::new(), ending: VecDeque::new(), errands: &[] }
    }

    /// Has [`Stream::after_grace`] called.
    pub fn look_again(&mut self, stream: u32) {
        self.ending.push_back((self.now + GRACE, stream));
    }
}

pub struct Stream {
    pub id: u32,
    pub attempt: Attempt,
    pub request: Valve,
    pub response: Valve,
    pub intake: Intake,
    pub relay: Relay,
    /// Small reads still to come before a burst counts as over.
    pub burst: u8,
}

impl Stream {
    pub fn new(id: u32, attempt: Attempt) -> Self {
        Self {
            id,
            attempt,
            request: Valve::new(BufferType::HttpRequestBody),
            response: Valve::new(BufferType::HttpResponseBody),
            intake: Intake::default(),
            relay: Relay::default(),
            burst: 0,
        }
    }

    /// Called from a tick. Says how many actions it took.
    pub fn wake(&mut self, around: &mut Surroundings, wake: Wake) -> usize {
        let action = self.attempt.wake(&mut around.guard, around.now, wake);
        let action = action.filter(|_| hostcalls::set_effective_context(self.id).is_ok());
        action.map_or(0, |action| {
            self.act_from_outside(around, action);
            1
        })
    }

    /// Carries out an action while none of the stream's own callbacks is running.
    pub fn act_from_outside(&mut self, around: &mut Surroundings, action: Action) {
        match action {
            Action::Dispatch(changes) => {
                self.prepare_request(around, changes);
                self.request.open();
            }
            Action::Commit(changes) => self.commit_from_outside(around, &changes),
            Action::Reply(reply) => self.refuse(around, reply),
            Action::Cut(event) => self.cut_from_outside(around, event),
        }
    }

    /// Called from a tick, which cannot end a stream cleanly.
    pub fn after_grace(&mut self, around: &mut Surroundings) {
        match self.relay {
            Relay::Cut { .. } => _ = hostcalls::reset_http_response(),
            _ => self.check_refusal(around),
        }
    }

    pub fn reply(&mut self, reply: &Reply) {
        self.relay = Relay::Replied(None);
        host::send(reply);
    }

    pub fn close(self, around: &mut Surroundings) {
        let ending = match (!self.attempt.is_over()).then(cause_in_envoy) {
            None | Some(None) => Ending::ClientGone,
            Some(Some(Cause::Proxy)) => Ending::Proxy,
            Some(Some(_)) => Ending::Reset { unseen: self.response.holds_headers() },
        };
        host::set_property(
            "tokenclock",
            &self.attempt.close(&mut around.guard, around.now, ending),
        );
    }
}

/// Why Envoy made the response or ended the stream. `None` if the backend or the client did.
pub fn cause_in_envoy() -> Option<Cause> {
    let details = host::text_property("response\0code_details");
    let has = |part| details.contains(part);
    let by_peer = ["via_upstream", "downstream_remote", "http2.remote_", "client_disconnect"];
    if has("upstream_reset") || has("no_healthy_upstream") {
        let refused = has("remote_connection_failure") && !has("TLS");
        Some(if refused { Cause::Refused } else { Cause::Connection })
    } else {
        (!details.is_empty() && !by_peer.into_iter().any(has)).then_some(Cause::Proxy)
    }
}
