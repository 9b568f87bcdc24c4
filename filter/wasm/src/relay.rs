//! The response side of a stream: held until the commit point, then kept ready for an error event.
//!
//! The ABI cannot add data to a flowing stream. So after each chunk the filter sends on what Envoy
//! has buffered and pauses again, on an empty buffer that a tick can write to. An unfinished event
//! stays in that buffer, so that an error never lands inside one.

use proxy_wasm::hostcalls;
use proxy_wasm::types::{Action as Flow, MapType};
use tokenclock_core::attempt::{Action, Change, Hold, Origin, Reply, strip_mark};
use tokenclock_core::names::Limit;

use crate::errands::Errand;
use crate::holding::Holding;
use crate::host::{self, HeaderBlock};
use crate::refusal::Refusal;
use crate::stream::{Stream, Surroundings, cause_in_envoy};

/// While a body is paused, one read above the buffer limit cuts it. Below this limit that happens
/// to ordinary streams, so bodies are never paused.
const SMALLEST_SAFE_LIMIT: usize = 256 << 10;

/// The most that is kept back.
const MOST_HELD: usize = 64 << 10;

/// After a read above `MOST_HELD` the next may be huge, so the stream is not paused again until
/// this many in a row were small. Time would not do: a blocked client makes a long gap, then a burst.
const CALM_READS: u8 = 16;
const SMALL_READ: usize = 8 << 10;

pub enum Relay {
    /// The attempt has not committed.
    Holding,
    /// With the unfinished event, for the moment that it is out of Envoy's buffer.
    Flowing(Vec<u8>),
    /// The filter will answer when the upload has ended.
    Refusing(Box<Refusal>),
    /// The filter has answered. With the body, if it takes the place of one of Envoy's.
    Replied(Option<Vec<u8>>),
    /// The stream waits for its reset.
    Cut { told: bool },
}

impl Default for Relay {
    fn default() -> Self {
        Self::Flowing(Vec::new())
    }
}

fn most_held(around: &Surroundings) -> usize {
    if around.guard.config.buffer_limit < SMALLEST_SAFE_LIMIT { 0 } else { MOST_HELD }
}

fn change(changes: &[Change]) {
    host::change_headers(MapType::HttpResponseHeaders, changes);
}

impl Stream {
    pub fn response_headers(&mut self, around: &mut Surroundings, end: bool) -> Flow {
        if let Some(reply) = self.take_refusal() {
            // Envoy has answered first, as with a 413 when one read of the upload is over its limit.
            self.rewrite(reply, end);
        }
        if matches!(self.relay, Relay::Replied(_)) {
            return Flow::Continue;
        }
        let block = HeaderBlock::fetch(MapType::HttpResponseHeaders);
        let headers = block.headers();
        change(&strip_mark(&around.guard.config, &headers));
        if self.intake.misrouted {
            self.learn_cluster(around);
        }
        let failed = headers.number::<u16>(":status").is_none_or(|status| status >= 400);
        let origin = failed.then(cause_in_envoy).flatten().map_or(Origin::Backend, Origin::Proxy);
        let hold = if end || around.holding == Holding::On {
            Hold::Bytes(most_held(around))
        } else {
            self.note_headers_not_held(around);
            Hold::Never
        };
        let (guard, now) = (&mut around.guard, around.now);
        let first = self.attempt.response_headers(guard, now, &headers, origin, hold);
        let rest = if end { self.attempt.response_body(guard, now, &[], true) } else { Vec::new() };
        self.relay = Relay::Holding;
        for action in first.into_iter().chain(rest) {
            match action {
                Action::Commit(changes) => self.commit(&changes),
                Action::Reply(reply) if origin != Origin::Backend => self.rewrite(reply, end),
                Action::Reply(reply) => {
                    self.reply(&reply);
                    return Flow::Pause;
                }
                Action::Cut(_) => return self.reset(),
                Action::Dispatch(_) => {}
            }
        }
        if matches!(self.relay, Relay::Holding) {
            self.response.hold_headers()
        } else {
            Flow::Continue
        }
    }

    fn note_headers_not_held(&mut self, around: &mut Surroundings) {
        if !self.attempt.enforces() {
            return;
        }
        self.attempt.limit(Limit::HeadersNotHeld);
        if matches!(around.holding, Holding::Off { .. }) {
            around.guard.warn_once("holding", |config| {
                let mut message = "allow_on_headers_stop_iteration is off, so headers cannot be held: a deadline that passes after the backend's 200 ends the stream instead of becoming a 504".to_owned();
                let keys = config.needs_held_headers();
                if !keys.is_empty() {
                    message += &format!(", and these settings cannot be honoured in full, since a rule by model matches only after dispatch and a 200 cannot be retried: {}", keys.join(", "));
                }
                message
            });
        }
    }

    /// Turns a local reply of Envoy's into the filter's: one local reply cannot replace another.
    fn rewrite(&mut self, reply: Reply, end: bool) {
        let mut changes = vec![Change::Set(":status", reply.status.to_string())];
        changes.extend(reply.headers.into_iter().map(|(name, value)| Change::Set(name, value)));
        if !end {
            changes.push(Change::Set("content-type", "application/json".into()));
            changes.push(Change::Set("content-length", reply.body.len().to_string()));
        }
        change(&changes);
        self.relay = Relay::Replied(Some(reply.body));
    }

    fn commit(&mut self, changes: &[Change]) {
        change(changes);
        self.relay = Relay::default();
    }

    /// `size` is `None` for trailers.
    pub fn response_body(
        &mut self,
        around: &mut Surroundings,
        size: Option<usize>,
        end: bool,
    ) -> Flow {
        let chunk = size.map(|size| self.response.take_in(size)).unwrap_or_default();
        match &mut self.relay {
            Relay::Replied(body) => {
                body.take().map(|body| self.response.replace(self.response.held(), &body));
                return Flow::Continue;
            }
            &mut Relay::Cut { told } => return self.discard(told, end),
            Relay::Flowing(carried) if !carried.is_empty() => self.run_errand(Errand::Restore),
            Relay::Holding | Relay::Flowing(_) | Relay::Refusing(_) => {}
        }
        for action in self.attempt.response_body(&mut around.guard, around.now, &chunk, end) {
            match action {
                Action::Commit(changes) => self.commit(&changes),
                Action::Reply(reply) => {
                    self.reply(&reply);
                    return Flow::Pause;
                }
                Action::Cut(event) => {
                    let reachable = size.is_some() || self.response.is_buffering();
                    return match self.put_event(around, event, reachable) {
                        true => self.response.pass(end),
                        false => self.reset(),
                    };
                }
                Action::Dispatch(_) => {}
            }
        }
        if matches!(self.relay, Relay::Holding) {
            return self.response.hold();
        }
        let (held, unfinished, most) =
            (self.response.held(), self.attempt.unfinished(), most_held(around));
        let stays_ready = self.attempt.sends_error_events() && most > 0 && !end;
        self.burst = match chunk.len() {
            len if len > most || (self.burst > 0 && len > SMALL_READ) => CALM_READS,
            _ => self.burst.saturating_sub(1),
        };
        if !stays_ready || self.burst > 0 || unfinished > most.min(held) {
            return self.response.pass(end);
        }
        if unfinished == 0 && self.response.is_buffering() {
            self.response.open();
        } else if unfinished == 0 {
            // A first chunk reaches Envoy's buffer only when this callback has returned.
            around.errands = &[Errand::Flush];
        } else if unfinished < held || self.response.holds_headers() {
            around.errands = &[Errand::Flush, Errand::Restore];
        }
        self.response.hold()
    }

    /// Envoy sends on all of its buffer or nothing. The unfinished event is taken out meanwhile, and
    /// goes back at once: put in front of the next read, it could take the buffer over its limit.
    pub fn run_errand(&mut self, errand: Errand) {
        let Relay::Flowing(carried) = &mut self.relay else { return };
        let (valve, unfinished) = (&mut self.response, self.attempt.unfinished());
        match errand {
            Errand::Restore if carried.is_empty() => {}
            Errand::Restore => _ = valve.replace(0, &core::mem::take(carried)),
            Errand::Flush if valve.held() <= unfinished && !valve.holds_headers() => {}
            Errand::Flush => {
                let held = valve.held();
                if (1..=held).contains(&unfinished) {
                    let mut whole = valve.read(0, held);
                    let rest = whole.split_off(whole.len().saturating_sub(unfinished));
                    if valve.replace(held, &whole) {
                        *carried = rest;
                    }
                }
                valve.open();
            }
        }
    }

    pub fn commit_from_outside(&mut self, around: &mut Surroundings, changes: &[Change]) {
        self.commit(changes);
        if self.attempt.sends_error_events() {
            self.run_errand(Errand::Flush);
            around.errands = &[Errand::Restore];
        } else {
            self.response.open();
        }
    }

    pub fn cut_from_outside(&mut self, around: &mut Surroundings, event: Option<Vec<u8>>) {
        self.run_errand(Errand::Restore);
        let told = self.put_event(around, event, self.response.is_buffering());
        if self.response.held() > 0 || self.response.holds_headers() {
            self.response.open();
        }
        self.relay = Relay::Cut { told };
        around.look_again(self.id);
    }

    /// Puts the event in place of the unfinished one, and says whether it could.
    fn put_event(
        &mut self,
        around: &Surroundings,
        event: Option<Vec<u8>>,
        reachable: bool,
    ) -> bool {
        let Some(event) = event else { return false };
        let (valve, limit) = (&mut self.response, around.guard.config.buffer_limit);
        let whole = valve.held().checked_sub(self.attempt.unfinished()).filter(|_| reachable);
        let done = whole.is_some_and(|whole| {
            valve.may_grow_to(whole + event.len(), limit)
                && valve.replace(valve.held(), &[valve.read(0, whole), event].concat())
        });
        if !done {
            self.attempt.limit(Limit::NoErrorEvent);
        }
        done
    }

    /// Nothing may follow an error event, and nothing may make a cut stream look whole.
    fn discard(&mut self, told: bool, end: bool) -> Flow {
        self.response.discard(self.response.held());
        match (end, told) {
            (false, _) => self.response.hold(),
            (true, true) => self.response.pass(true),
            (true, false) => self.reset(),
        }
    }

    fn reset(&mut self) -> Flow {
        self.relay = Relay::Cut { told: false };
        _ = hostcalls::reset_http_response();
        Flow::Pause
    }
}
