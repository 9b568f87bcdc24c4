//! One guarded stream.
//!
//! [`Stream`] alone talks to the core. It gives the core what the two sides have read, and has them
//! carry out what the core asks for. The sides, `request` and `response`, know Envoy's ways and
//! nothing of the policy or of each other.

mod buffer;
mod cause;
mod destination;
mod header_pause;
mod link;
mod refusal;
mod request;
mod response;
mod step;
mod upload;

pub use header_pause::HeaderPauseSupport;
pub use link::Link;
pub use response::unread_reply;
pub use step::{Followup, Step, Task};

use core::ops::ControlFlow;

use tokenclock_core::call::{Call, Ending, Hold, Origin};
use tokenclock_core::client::{Action, Change, Reply, strip_mark};
use tokenclock_core::guard::{Guard, Wake};
use tokenclock_core::headers::Headers;
use tokenclock_core::names::{Cause, Limit, header};
use tokenclock_core::telemetry::span;
use tokenclock_core::time::Instant;

use self::cause::cause_in_envoy;
use self::destination::{learn_cluster, learn_host};
use self::header_pause::UploadWatch;
use self::refusal::Refusal;
use self::request::{Next, RequestSide};
use self::response::{Framing, MOST_BUFFERED, ResponseSide, most_buffered};
use crate::claim::claim;
use crate::host::{Flow, Host, Piece, Side};
use crate::relay::Line;
use crate::wall_clock::WallClock;

/// What a worker lends a stream for each event.
pub struct Env<H> {
    pub host: H,
    pub guard: Guard,
    pub now: Instant,
    pub wall_clock: WallClock,
    pub header_pause: HeaderPauseSupport,
}

pub struct Stream {
    id: u32,
    link: Link,
    call: Call,
    request: RequestSide,
    response: ResponseSide,
    /// Envoy matched a route by a backend header that the client sent, and will match again.
    misrouted: bool,
}

impl Stream {
    /// `None` if the request is no LLM call, another copy's, or an attempt that is no longer wanted.
    /// [`Self::request_headers`] comes next.
    pub fn open(
        env: &mut Env<impl Host>,
        id: u32,
        link: Link,
        headers: &Headers,
        end: bool,
    ) -> Option<Self> {
        let (guard, host, now) = (&mut env.guard, &env.host, env.now);
        let mut unix_ms = || env.wall_clock.unix_ms(host, now);
        let mut call = match &link {
            Link::Attempt(line, attempt) => {
                line.set_attempt(*attempt, id);
                // The carrier has been paused, and its body read.
                env.header_pause = HeaderPauseSupport::On;
                let ordered = (&line.relay()?, *attempt);
                let call = Call::join(guard, id, now, unix_ms(), headers, ordered)?;
                // No earlier copy has it, or that would have removed its ticket.
                claim(host);
                call
            }
            _ => Call::open_if(guard, id, now, unix_ms, headers, || claim(host))?,
        };
        learn_cluster(&mut call, env);
        let needs_body = || link.is_attempt() || call.needs_body(&env.guard);
        let is_offered = matches!(link, Link::Offered(_));
        Some(Self {
            request: RequestSide::new(headers, end, &env.guard.config, is_offered, needs_body),
            response: ResponseSide::new(),
            misrouted: headers.get(header::BACKEND).is_some(),
            id,
            link,
            call,
        })
    }

    pub fn request_headers(
        &mut self,
        env: &mut Env<impl Host>,
        headers: &Headers,
        end: bool,
    ) -> Step {
        if end {
            self.call.request_body(&mut env.guard, env.now, &[], true);
        } else if (self.link.is_attempt() || self.call.may_enforce())
            && !env.header_pause.is_off(env.now)
        {
            let waits = self.request.waits_for_body();
            let unsure = env.header_pause != HeaderPauseSupport::On;
            if unsure || (waits && self.request.expects_continue()) {
                self.request.set_watch(Some(UploadWatch::begin(env.now, headers)));
                let flow = self.request.pause_headers();
                return Step { flow, followup: Followup::WatchUpload };
            }
            if waits {
                return self.request.pause_headers().into();
            }
        }
        // Without `HeaderPauseSupport`, Envoy keeps a waiter's body itself, at any size. With it, a
        // body that turns out too large ends the wait.
        match self.admit(env, true) {
            Admission::Dispatched => Flow::Continue.into(),
            Admission::Kept(followup) => Step { flow: self.request.pause_headers(), followup },
        }
    }

    /// Whether all of the request has been read and sent on.
    pub fn request_is_sent(&self) -> bool {
        self.request.is_sent()
    }

    pub fn request_body(&mut self, env: &mut Env<impl Host>, piece: Piece) -> Step {
        if self.request.is_refused() {
            self.request.drain(&env.host, env.now, piece);
            if piece.is_last() {
                self.send_refusal(env);
            }
            return Flow::Pause.into();
        }
        if self.request.is_undispatched() {
            env.header_pause = HeaderPauseSupport::On;
        }
        let chunk = self.request.read(&env.host, piece, &env.guard.config);
        let upload = self.request.upload();
        self.call.request_body(&mut env.guard, env.now, &chunk, upload.has_ended());
        let could_keep = || env.header_pause == HeaderPauseSupport::On && self.call.enforces();
        if upload.is_too_large() && (self.request.keeps_body() || could_keep()) {
            self.call.limit(Limit::RequestTooLarge);
        }
        match self.request.next() {
            Next::Buffer => return self.request.pause(piece).into(),
            Next::Admit { can_wait } => {
                if let Some(followup) = self.offer_to_relay(env, piece) {
                    return Step { flow: self.request.pause(piece), followup };
                }
                if let Admission::Kept(followup) = self.admit(env, can_wait) {
                    return Step { flow: self.request.pause(piece), followup };
                }
            }
            Next::EditAndForward => _ = self.edit_body(env),
            Next::Forward => {}
        }
        self.request.forward(&env.host, piece).into()
    }

    pub fn response_headers(&mut self, env: &mut Env<impl Host>, end: bool) -> Flow {
        if self.request.refusal().is_some()
            && let Some(reply) = self.request.stop()
        {
            // Envoy has answered first, as with a 413 when one read of the upload is over its limit.
            self.response.rewrite(&env.host, reply, end);
        }
        if self.response.is_answered() {
            // Envoy's session filter names the host in a local reply too.
            env.host.change_header(Side::Response, &Change::Remove(header::REPLICA));
            return Flow::Continue;
        }
        let block = env.host.headers(Side::Response);
        let headers = block.parse();
        env.host.change_headers(Side::Response, &strip_mark(&env.guard.config, &headers));
        self.locate(env);
        let failed = headers.number::<u16>(":status").is_none_or(|status| status >= 400);
        let cause = if failed { cause_in_envoy(&env.host) } else { None };
        let origin = cause.map_or(Origin::Backend, Origin::Proxy);
        let hold = self.possible_hold(env, end);
        let (guard, now) = (&mut env.guard, env.now);
        let first = self.call.response_headers(guard, now, &headers, origin, hold);
        let rest = if end { self.call.response_body(guard, now, &[], true) } else { Vec::new() };
        if self.link.is_attempt() {
            self.response.begin_relayed();
            // Envoy's own reply ends by itself.
            let is_unwanted = origin == Origin::Backend && !end && first.iter().any(ends_attempt);
            return if is_unwanted { self.response.reset(&env.host) } else { Flow::Continue };
        }
        for action in first.into_iter().chain(rest) {
            match action {
                Action::Commit(changes) => self.response.commit(&env.host, &changes),
                Action::Reply(reply) if origin != Origin::Backend => {
                    self.request.stop();
                    self.response.rewrite(&env.host, reply, end);
                }
                Action::Reply(reply) => return self.answer(env, &reply),
                Action::Cut(_) => return self.response.reset(&env.host),
                Action::Dispatch(_) => {}
            }
        }
        self.response.after_headers()
    }

    pub fn response_body(&mut self, env: &mut Env<impl Host>, piece: Piece) -> Step {
        let chunk = match self.response.read(&env.host, piece) {
            ControlFlow::Continue(chunk) => chunk,
            ControlFlow::Break(flow) => return flow.into(),
        };
        let actions = self.call.response_body(&mut env.guard, env.now, &chunk, piece.is_last());
        if self.link.is_attempt() {
            return Step::from(match !piece.is_last() && actions.iter().any(ends_attempt) {
                true => self.response.reset(&env.host),
                false => self.response.drop_piece(&env.host, piece, env.guard.config.buffer_limit),
            });
        }
        for action in actions {
            match action {
                Action::Commit(changes) => self.response.commit(&env.host, &changes),
                Action::Reply(reply) => return self.answer(env, &reply).into(),
                Action::Cut(event) => {
                    return Step::from(if self.put_event(env, Some(piece), event) {
                        self.response.forward(&env.host, piece)
                    } else {
                        self.response.reset(&env.host)
                    });
                }
                Action::Dispatch(_) => {}
            }
        }
        let limit = env.guard.config.buffer_limit;
        self.response.after_piece(&env.host, piece, chunk.len(), self.framing(), limit)
    }

    pub fn is_unlocated(&self) -> bool {
        self.call.needs_upstream()
    }

    /// Learns where the request has gone, if it has and that is not known yet.
    pub fn locate(&mut self, env: &mut Env<impl Host>) {
        if self.is_unlocated() {
            if self.misrouted {
                learn_cluster(&mut self.call, env);
            }
            learn_host(&mut self.call, env);
        }
    }

    /// Follows `Guard::poll`. It makes no call about the stream; [`Self::act`] does.
    pub fn wake(&mut self, env: &mut Env<impl Host>, wake: Wake) -> Option<Action> {
        self.call.wake(&mut env.guard, env.now, wake)
    }

    /// Carries out an action while none of the stream's own callbacks is running.
    pub fn act(&mut self, env: &mut Env<impl Host>, action: Action) -> Followup {
        match action {
            Action::Dispatch(changes) => {
                self.dispatch(env, changes);
                self.request.resume(&env.host);
                Followup::None
            }
            _ if self.link.is_attempt() => {
                if ends_attempt(&action) {
                    self.cancel(env);
                }
                Followup::None
            }
            Action::Commit(changes) => {
                self.response.commit(&env.host, &changes);
                self.response.resume(&env.host, self.framing())
            }
            Action::Reply(reply) => self.refuse(env, reply),
            Action::Cut(event) => {
                let sent_error_event = self.put_event(env, None, event);
                self.response.cut(&env.host, sent_error_event);
                Followup::LookAgain
            }
        }
    }

    /// Its line, if it is a relayed attempt.
    pub fn line(&self) -> Option<&Line> {
        match &self.link {
            Link::Attempt(line, _) => Some(line),
            _ => None,
        }
    }

    /// Closes a relayed attempt.
    pub fn cancel(&mut self, env: &mut Env<impl Host>) {
        self.request.stop();
        self.response.cancel(&env.host);
    }

    /// For [`Followup::Carry`].
    pub fn into_carrier(self) -> Option<Line> {
        if let Link::Offered(line) = self.link { Some(line) } else { None }
    }

    /// For [`Followup::WatchUpload`]: stops waiting for a body that will not show.
    pub fn watch_upload(&mut self, env: &mut Env<impl Host>) -> Followup {
        let Some(watch) = self.request.watch() else { return Followup::None };
        if env.header_pause != HeaderPauseSupport::On && watch.body_is_hidden(&env.host) {
            env.header_pause = HeaderPauseSupport::Off { since: env.now };
        }
        if !env.header_pause.is_off(env.now) && !watch.has_expired(env.now) {
            return Followup::WatchUpload;
        }
        self.request.set_watch(None);
        match self.admit(env, true) {
            Admission::Dispatched => {
                self.request.resume(&env.host);
                Followup::None
            }
            Admission::Kept(followup) => followup,
        }
    }

    /// For [`Followup::LookAgain`]: ends a stream that was cut or refused.
    pub fn look_again(&mut self, env: &mut Env<impl Host>) -> Followup {
        if self.response.is_cut() {
            env.host.reset();
        } else if let Some(refusal) = self.request.refusal() {
            if !refusal.has_waited_enough(env.now) {
                return Followup::LookAgain;
            }
            self.send_refusal(env);
        }
        Followup::None
    }

    /// For [`Followup::Defer`].
    pub fn run_task(&mut self, env: &Env<impl Host>, task: Task) {
        self.response.run_task(&env.host, task, self.call.unfinished());
    }

    /// After each event, while this stream is Envoy's current context.
    pub fn tag_span(&mut self, env: &mut Env<impl Host>) {
        if env.guard.config.log_spans {
            self.call
                .span(&mut env.guard, env.now)
                .iter()
                .for_each(|(name, value)| tag(env, name, value));
        }
    }

    pub fn close(mut self, env: &mut Env<impl Host>) {
        self.locate(env);
        let cause = if self.call.is_over() { None } else { cause_in_envoy(&env.host) };
        let ending = match cause {
            None => Ending::ClientGone,
            Some(Cause::Proxy) => Ending::Proxy,
            Some(_) => Ending::Reset { unseen: self.response.headers_are_paused() },
        };
        let timeline = self.call.close(&mut env.guard, env.now, ending);
        if !timeline.is_empty() {
            env.host.set_filter_state("tokenclock", &timeline);
        }
    }

    /// `None` if the request is to be admitted here.
    fn offer_to_relay(&mut self, env: &mut Env<impl Host>, piece: Piece) -> Option<Followup> {
        let Link::Offered(line) = &self.link else { return None };
        match piece {
            _ if self.request.upload().is_too_large() => None,
            // Trailers may follow a body that has its declared length, and a callout would lose them.
            Piece::Body { end: false, .. } => {
                self.request.waits_for_body().then_some(Followup::None)
            }
            Piece::Body { end: true, .. } => {
                let relay = self.call.hand_over(&mut env.guard, line.id())?;
                if env.guard.config.log_spans {
                    tag(env, "kind", span::CARRIER);
                }
                line.carry(&env.host, self.id, relay, self.request.buffered());
                Some(Followup::Carry)
            }
            Piece::Trailers => None,
        }
    }

    fn admit(&mut self, env: &mut Env<impl Host>, can_wait: bool) -> Admission {
        match self.call.admit(&mut env.guard, env.now, can_wait) {
            Some(Action::Dispatch(changes)) => {
                self.dispatch(env, changes);
                Admission::Dispatched
            }
            Some(Action::Reply(_)) if self.link.is_attempt() => {
                self.cancel(env);
                Admission::Kept(Followup::None)
            }
            Some(Action::Reply(reply)) => Admission::Kept(self.refuse(env, reply)),
            _ => Admission::Kept(Followup::None),
        }
    }

    /// Makes the request ready for its backend. The caller sends it on.
    fn dispatch(&mut self, env: &Env<impl Host>, mut changes: Vec<Change>) {
        self.request.dispatch();
        if self.call.may_edit(&env.guard) {
            if self.request.upload().is_too_large() {
                self.call.limit(Limit::RequestTooLarge);
            } else if !self.request.upload().has_ended() {
                // The length will not be known before the headers have gone.
                self.request.dispatch_and_collect();
                changes.push(Change::Remove("content-length"));
            } else if self.edit_body(env) && self.request.upload().has_declared_length() {
                changes.push(Change::Set("content-length", self.request.buffered().to_string()));
            }
        }
        env.host.change_headers(Side::Request, &changes);
    }

    /// Says whether the body has changed.
    fn edit_body(&mut self, env: &Env<impl Host>) -> bool {
        self.request.edit(&env.host, &self.call.edits(&env.guard))
    }

    /// Answers the client, after the rest of its upload if that can be read.
    fn refuse(&mut self, env: &Env<impl Host>, reply: Reply) -> Followup {
        if env.header_pause == HeaderPauseSupport::On && self.request.is_uploading() {
            self.request.start_draining(&env.host, Refusal::new(reply, env.now));
            Followup::LookAgain
        } else {
            self.answer(env, &reply);
            Followup::None
        }
    }

    fn send_refusal(&mut self, env: &Env<impl Host>) {
        if let Some(reply) = self.request.stop() {
            self.response.answer(&env.host, &reply);
        }
    }

    fn answer(&mut self, env: &Env<impl Host>, reply: &Reply) -> Flow {
        self.request.stop();
        self.response.answer(&env.host, reply);
        Flow::Pause
    }

    /// How long the response that has just begun can be kept from the client.
    fn possible_hold(&mut self, env: &mut Env<impl Host>, end: bool) -> Hold {
        if self.link.is_attempt() {
            return Hold::Bytes(MOST_BUFFERED);
        }
        if end || env.header_pause == HeaderPauseSupport::On {
            return Hold::Bytes(most_buffered(env.guard.config.buffer_limit));
        }
        if self.call.enforces() {
            self.call.limit(Limit::HeadersNotHeld);
            if env.header_pause != HeaderPauseSupport::Unknown {
                env.guard.warn_once("holding", header_pause::warning);
            }
        }
        Hold::Never
    }

    fn framing(&self) -> Framing {
        Framing {
            sends_error_events: self.call.sends_error_events(),
            unfinished: self.call.unfinished(),
        }
    }

    /// Says whether there is an error event, and it is now in Envoy's buffer.
    fn put_event(
        &mut self,
        env: &Env<impl Host>,
        piece: Option<Piece>,
        event: Option<Vec<u8>>,
    ) -> bool {
        let Some(event) = event else { return false };
        let (unfinished, limit) = (self.call.unfinished(), env.guard.config.buffer_limit);
        let done = self.response.put_event(&env.host, piece, event, unfinished, limit);
        if !done {
            self.call.limit(Limit::NoErrorEvent);
        }
        done
    }
}

fn tag(env: &Env<impl Host>, name: &str, value: &str) {
    env.host.set_filter_state(&[span::PREFIX, name].concat(), value);
}

/// The relay has told the client what there was to tell.
fn ends_attempt(action: &Action) -> bool {
    matches!(action, Action::Reply(_) | Action::Cut(_))
}

enum Admission {
    Dispatched,
    /// The request waits, or has been refused.
    Kept(Followup),
}
