//! The request side of a stream: held until the attempt dispatches it, and changed on its way.

use proxy_wasm::types::{Action as Flow, MapType};
use tokenclock_core::attempt::{Action, Change};
use tokenclock_core::headers::Headers;
use tokenclock_core::names::{Limit, header};
use tokenclock_core::wire::apply_edits;

use crate::holding::{Holding, Watch};
use crate::host;
use crate::relay::Relay;
use crate::stream::{Stream, Surroundings};

/// Left free below Envoy's buffer limit, for what edits add.
const HEADROOM: usize = 4 << 10;

/// A body this small fits the smallest buffer in common use. Reading it first means that even a
/// refused request has its model in the timeline, and that an upload takes no slot.
const ALWAYS_HELD: u64 = 28 << 10;

#[derive(Default)]
pub struct Intake {
    watch: Option<Watch>,
    needs_body: bool,
    /// What remains of the declared length.
    to_come: Option<i64>,
    too_large: bool,
    /// All of the body has come.
    ended: bool,
    /// The body waits for a 100 Continue from the backend.
    expects: bool,
    dispatched: bool,
    /// The headers have gone, but the body is kept to be edited.
    keeps_body: bool,
    /// Envoy matched a route by a backend header that the client sent, and will match again.
    pub misrouted: bool,
}

impl Intake {
    /// Whether more of the body is coming, which no backend will read.
    pub fn is_uploading(&self) -> bool {
        !self.ended && !self.expects && !self.dispatched
    }
}

impl Stream {
    pub fn request_headers(
        &mut self,
        around: &mut Surroundings,
        headers: &Headers,
        end: bool,
    ) -> Flow {
        let length = headers.number::<u64>("content-length");
        let most = around.guard.config.buffer_limit - HEADROOM;
        self.intake = Intake {
            to_come: length.and_then(|length| length.try_into().ok()),
            expects: headers.get("expect").is_some(),
            too_large: length.is_some_and(|length| length > most as u64),
            misrouted: headers.get(header::BACKEND).is_some(),
            ended: end,
            ..Intake::default()
        };
        self.learn_cluster(around);
        let small = length.is_some_and(|length| length <= ALWAYS_HELD);
        self.intake.needs_body = small || self.attempt.needs_body(&around.guard);
        if end {
            self.attempt.request_body(&mut around.guard, around.now, &[], true);
        } else if self.attempt.may_enforce() && !around.holding.is_off(around.now) {
            let unknown = around.holding != Holding::On;
            if unknown || (self.intake.needs_body && self.intake.expects) {
                self.intake.watch = Some(Watch::begin(around.now, headers));
                around.watched.push(self.id);
            }
            if unknown || self.intake.needs_body {
                return self.request.hold_headers();
            }
        }
        // Without the option, Envoy keeps a waiter's body itself, at any size. With it, a body that
        // turns out too large ends the wait.
        if self.admit(around, true) { Flow::Continue } else { self.request.hold_headers() }
    }

    pub fn learn_cluster(&mut self, around: &mut Surroundings) {
        if self.attempt.may_follow_route() {
            let cluster = host::text_property("xds\0cluster_name");
            if !cluster.is_empty() {
                self.attempt.set_cluster(&mut around.guard, &cluster);
            }
        }
    }

    /// From a tick. Says whether the request is still watched.
    pub fn check_watch(&mut self, around: &mut Surroundings) -> bool {
        let gives_up = |watch: &mut Watch| watch.gives_up(around.now, &mut around.holding);
        if self.intake.watch.take_if(gives_up).is_some() && self.admit(around, true) {
            self.request.open();
        }
        self.intake.watch.is_some()
    }

    /// `size` is `None` for trailers.
    pub fn request_body(
        &mut self,
        around: &mut Surroundings,
        size: Option<usize>,
        end: bool,
    ) -> Flow {
        if matches!(self.relay, Relay::Replied(_) | Relay::Refusing(_)) {
            return self.drop_upload(around.now, size, end);
        }
        if self.request.holds_headers() {
            (around.holding, self.intake.watch) = (Holding::On, None);
        }
        let chunk = size.map(|size| self.request.take_in(size)).unwrap_or_default();
        // Over HTTP/1.1 the end comes in a callback of its own. Waiting for it would make Envoy buffer.
        self.intake.to_come = self.intake.to_come.map(|bytes| bytes - chunk.len() as i64);
        let whole = end || self.intake.to_come == Some(0);
        self.attempt.request_body(&mut around.guard, around.now, &chunk, whole);
        self.intake.ended = whole;

        // A body of unknown length is let go early, since its next chunk may be of any size.
        let limit = around.guard.config.buffer_limit;
        let most = if self.intake.to_come.is_some() || end { limit - HEADROOM } else { limit / 4 };
        let holding = self.request.holds_headers() || self.intake.keeps_body;
        self.intake.too_large |= self.request.held() > most;
        if self.intake.too_large
            && (holding || around.holding == Holding::On && self.attempt.enforces())
        {
            self.attempt.limit(Limit::RequestTooLarge);
            self.intake.keeps_body = false;
        } else if !whole && (self.intake.keeps_body || holding && self.intake.needs_body) {
            return self.request.hold();
        }
        if self.request.holds_headers() {
            if !self.admit(around, !self.intake.too_large) {
                return if size.is_some() { self.request.hold() } else { Flow::Pause };
            }
        } else if core::mem::take(&mut self.intake.keeps_body) {
            self.edit_body(around);
        }
        self.request.pass(end)
    }

    /// Whether all of the request has been read and sent on.
    pub fn request_has_gone(&self) -> bool {
        self.intake.ended && self.intake.dispatched && self.request.is_open()
    }

    /// Says whether the request may go on.
    fn admit(&mut self, around: &mut Surroundings, can_wait: bool) -> bool {
        match self.attempt.admit(&mut around.guard, around.now, can_wait) {
            Some(Action::Dispatch(changes)) => {
                self.prepare_request(around, changes);
                true
            }
            Some(Action::Reply(reply)) => {
                self.refuse(around, reply);
                false
            }
            _ => false,
        }
    }

    pub fn prepare_request(&mut self, around: &mut Surroundings, mut changes: Vec<Change>) {
        self.intake.dispatched = true;
        if self.attempt.may_edit(&around.guard) {
            if self.intake.too_large {
                self.attempt.limit(Limit::RequestTooLarge);
            } else if !self.intake.ended {
                // The length will not be known before the headers have gone.
                self.intake.keeps_body = true;
                changes.push(Change::Remove("content-length"));
            } else if self.edit_body(around) && self.intake.to_come.is_some() {
                changes.push(Change::Set("content-length", self.request.held().to_string()));
            }
        }
        host::change_headers(MapType::HttpRequestHeaders, &changes);
    }

    /// Says whether the body has changed.
    fn edit_body(&mut self, around: &Surroundings) -> bool {
        let edits = self.attempt.edits(&around.guard);
        let Some(len) = edits.last().map(|edit| edit.range.end) else { return false };
        let start = self.request.read(0, len);
        start.len() == len && self.request.replace(len, &apply_edits(&start, &edits))
    }
}
