//! A client's request, from its arrival to its end.
//!
//! [`Call`] is what the proxy talks to. It owns the request, the gate of observe mode and one timer.
//! Its `Exchange` owns the rest: the attempts so far, the one that is alive, and what the client
//! has seen.

mod cap;
mod exchange;
mod forwarding;
mod gate;
mod hedge;
mod history;
mod input;
mod next_attempt;
mod sequel;
mod state;

pub use input::{Ending, Hold, Origin};
pub use state::route_by_state;

pub use crate::fleet::Upstream;
pub use crate::request::BODY_START;

use self::exchange::{Env, Exchange};
use self::gate::Gate;
use self::history::History;
use crate::attempt::fault::Fault;
use crate::attempt::life::Attempt;
use crate::client::Action;
use crate::config::Rule;
use crate::guard::{Guard, Wake};
use crate::headers::Headers;
use crate::names::{Kind, Limit};
use crate::relay::{Leg, Relay};
use crate::request::{Request, head, stamp};
use crate::telemetry::notes::Notes;
use crate::telemetry::span::{self, Progress};
use crate::time::Instant;
use crate::wire::Edit;

/// A proxy that can should read a body of this size before [`Call::admit`]. It fits the smallest
/// buffer in common use.
pub const SMALL_BODY: u64 = 28 << 10;

/// One pass of an LLM call through the filter. A retry is a new pass, which takes up its history.
///
/// The proxy uses it in this order, and carries out every [`Action`] that it returns:
///
/// 1. [`open`](Self::open) with the request's headers, then [`set_cluster`](Self::set_cluster) if it
///    [`may_follow_route`](Self::may_follow_route).
/// 2. [`request_body`](Self::request_body) for each piece of the body, before or after the next step.
/// 3. [`admit`](Self::admit): at once, or after the body if it [`needs_body`](Self::needs_body). The
///    request is kept back until [`Action::Dispatch`] or [`Action::Reply`], which may come with a
///    later wake.
/// 4. After dispatch, if it [`may_edit`](Self::may_edit): [`edits`](Self::edits) for the whole body.
/// 5. [`response_headers`](Self::response_headers), then [`response_body`](Self::response_body) for
///    each chunk. The response is kept back until [`Action::Commit`] or [`Action::Reply`].
/// 6. [`close`](Self::close), exactly once, at whichever step the stream ends.
///
/// At any step, [`wake`](Self::wake) when [`Guard::poll`] names the call. Before a wake and before
/// steps 5 and 6, [`set_upstream`](Self::set_upstream) if it [`needs_upstream`](Self::needs_upstream)
/// and Envoy has one. `now` never goes back.
///
/// Where there is a relay, the proxy offers [`hand_over`](Self::hand_over) before step 3. Each
/// attempt is then a pass that begins with [`join`](Self::join), and reads its body before step 3. Its
/// response goes to nobody, and a `Reply` or a `Cut` only says that its stream is to be closed.
pub struct Call {
    request: Request,
    gate: Gate,
    /// Even if it is only observed, its body must be read before it is sent on.
    routes_by_body: bool,
    exchange: Exchange,
    timer: Option<Instant>,
    /// How far it had got when its span was last asked for.
    traced: Progress,
}

impl Call {
    /// Begins a pass, if the request is an LLM call. `id` is unique among the guard's calls.
    pub fn open(
        guard: &mut Guard,
        id: u32,
        now: Instant,
        unix_ms: impl FnOnce() -> u64,
        headers: &Headers,
    ) -> Option<Self> {
        Self::open_if(guard, id, now, unix_ms, headers, || true)
    }

    /// As [`Self::open`]. Once the request is known to be a call, `is_ours` may still decline it.
    pub fn open_if(
        guard: &mut Guard,
        id: u32,
        now: Instant,
        unix_ms: impl FnOnce() -> u64,
        headers: &Headers,
        is_ours: impl FnOnce() -> bool,
    ) -> Option<Self> {
        let head = head::read(&guard.config, headers)?;
        let (stamp, unix_ms) = (stamp::read(&guard.config, headers), unix_ms());
        let number = stamp.map_or(1, |stamp| stamp.attempt);
        // Only an enforced attempt is ever retried, so a retry is enforced too.
        let enforce_draw = if number > 1 { 0.0 } else { guard.draw() };
        let share_draw = guard.draw();
        let request = Request::new(&guard.config, headers, head, unix_ms, share_draw)?;
        if !is_ours() {
            return None;
        }
        let exchange = Exchange::new(
            History::load(guard.namespace(), stamp, now, unix_ms),
            Attempt::new(id, number, now, guard.stood_still()),
            Notes::of_request(&guard.config, headers, stamp),
            None,
        );
        let gate = Gate::new(enforce_draw, request.rule());
        let routes_by_body =
            !gate.is_open() && forwarding::routes_by_body(&request, gate, guard.fleet());
        let mut call = Self::new(request, gate, routes_by_body, exchange);
        if call.request.head().is_compressed {
            call.limit(Limit::RequestCompressed);
        }
        guard.note_traffic(now);
        call.set_timer(guard, now);
        Some(call)
    }

    /// Begins the pass of an attempt that a relay has ordered. `None` if it is no longer wanted.
    pub fn join(
        guard: &mut Guard,
        id: u32,
        now: Instant,
        unix_ms: u64,
        headers: &Headers,
        (relay, number): (&Relay, u32),
    ) -> Option<Self> {
        let (head, share_draw) = (head::read(&guard.config, headers)?, guard.draw());
        let request = Request::new(&guard.config, headers, head, unix_ms, share_draw)?;
        let (leg, past) = Leg::join(relay, number, &request)?;
        let stamp = Some(stamp::of_relay(number));
        let exchange = Exchange::new(
            History::new(stamp, past, leg.history().1),
            Attempt::new(id, number, now, guard.stood_still()),
            Notes::of_request(&guard.config, headers, stamp),
            Some(leg),
        );
        let mut call = Self::new(request, Gate::OPEN, false, exchange);
        guard.note_traffic(now);
        call.set_timer(guard, now);
        Some(call)
    }

    /// With the whole body read, and before [`Self::admit`]: gives the call to a relay, if it streams
    /// and is enforced. This pass is then dropped, not closed. `id` names the relay to [`Guard::poll`].
    pub fn hand_over(&mut self, guard: &mut Guard, id: u32) -> Option<Relay> {
        let (request, attempt) = (&self.request, self.exchange.attempt());
        let is_new = attempt.is_reading() && attempt.number() == 1;
        let is_whole = !request.is_uploading() && !request.head().is_compressed;
        if !(is_new && is_whole && self.gate.is_open() && request.streams()) {
            return None;
        }
        if !request.may_be_llm_call() {
            return None;
        }
        guard.timers().cancel(attempt.id(), &mut self.timer);
        Some(Relay::new(guard, id, request, attempt.arrived()))
    }

    pub fn enforces(&self) -> bool {
        self.gate.is_open()
    }

    /// Whether some rule that may yet match would act on the request. If not, nothing is held.
    pub fn may_enforce(&self) -> bool {
        self.routes_by_body
            || self.request.possible_rules().any(|rule| self.gate.under(rule).is_open())
    }

    /// Whether dispatch should wait for the body. If not, the request flows on as it comes, and no
    /// buffer limit can harm it.
    pub fn needs_body(&self, guard: &Guard) -> bool {
        forwarding::needs_body(&self.request, guard.fleet())
            || forwarding::gains_by_body(&self.request, guard.fleet(), guard.config.buffer_limit)
    }

    /// Whether the backend may be left to Envoy's route, so that [`Self::set_cluster`] is needed.
    pub fn may_follow_route(&self) -> bool {
        let routes =
            |rule: &Rule| self.gate.under(rule).is_open() && !rule.routing.prefer.is_empty();
        !self.request.possible_rules().all(routes)
    }

    /// Names the cluster of the route that Envoy has matched, or has matched again.
    pub fn set_cluster(&mut self, guard: &mut Guard, cluster: &str) {
        let id = guard.fleet_mut().backend_for_cluster(cluster);
        if self.attempt().backend() == self.request.route() {
            self.exchange.correct_backend(id);
        }
        self.request.set_route(id);
    }

    /// Whether a backend has the request, and the call does not know which of its hosts.
    pub fn needs_upstream(&self) -> bool {
        self.attempt().is_unlocated()
    }

    /// Whether the proxy can spare itself counting the hosts: this one is known to be the only one.
    pub fn is_only_host(&self, guard: &Guard, address: &str) -> bool {
        let backend = self.attempt().backend().and_then(|id| guard.fleet().backend(id));
        backend.is_some_and(|backend| backend.pool().is_only(address))
    }

    pub fn set_upstream(&mut self, guard: &mut Guard, now: Instant, upstream: Upstream<'_>) {
        self.on_exchange(guard, now, |exchange, env| exchange.locate(env, Some(upstream)));
    }

    /// Reads more of the request's body, before or after dispatch.
    pub fn request_body(&mut self, guard: &mut Guard, now: Instant, chunk: &[u8], end: bool) {
        if !self.request.is_uploading() {
            return;
        }
        self.request.push_body(chunk);
        self.on_exchange(guard, now, Exchange::note_upload);
        if end || self.attempt().placement().is_some() {
            self.read_facts(guard, now);
            if end {
                self.request.end_body();
                self.on_exchange(guard, now, Exchange::note_whole_request);
            }
            if self.attempt().awaits_headers() && !self.request.may_be_llm_call() {
                self.on_exchange(guard, now, Exchange::stand_aside);
            }
            self.set_timer(guard, now);
        }
    }

    /// Sends the request on, refuses it, or makes it wait, going by what has been read of it.
    /// Without `can_wait` the answer is immediate.
    pub fn admit(&mut self, guard: &mut Guard, now: Instant, can_wait: bool) -> Option<Action> {
        let is_first = self.attempt().is_reading();
        if !is_first && !self.attempt().is_waiting() {
            return None;
        }
        if is_first || !can_wait {
            self.read_facts(guard, now);
        }
        let flaw = if is_first { self.fix_destinations(guard, can_wait) } else { None };
        let action = self.on_exchange(guard, now, |exchange, env| {
            if !env.request.may_be_llm_call() {
                exchange.stand_aside(env);
                return Some(Action::Dispatch(Vec::new()));
            }
            let settled = if is_first { exchange.screen(env, flaw) } else { None };
            // A hedge takes a free slot or none.
            let can_wait = can_wait && exchange.kind() != Kind::Hedge;
            settled.or_else(|| exchange.drive(env, |attempt, cx| attempt.admit(cx, can_wait)))
        });
        self.set_timer(guard, now);
        action
    }

    /// Whether the body may have to change, once the backend is known.
    pub fn may_edit(&self, guard: &Guard) -> bool {
        let head = self.request.head();
        let wanted = self.exchange.kind() == Kind::Continuation
            || forwarding::wants_edits(&self.request, self.gate, self.exchange.backend(guard));
        wanted && !head.is_signed && !head.is_compressed && !self.is_over()
    }

    /// The changes to a body that has ended.
    pub fn edits(&mut self, guard: &Guard) -> Vec<Edit> {
        if !self.gate.routes(self.request.rule()) || !self.may_edit(guard) {
            return Vec::new();
        }
        self.exchange.edits(guard, &self.request, self.gate)
    }

    /// Notes something that the filter could not do.
    pub fn limit(&mut self, limit: Limit) {
        self.exchange.limit(limit);
    }

    pub fn response_headers(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        headers: &Headers,
        origin: Origin,
        hold: Hold,
    ) -> Option<Action> {
        self.request.forgo_edits();
        let action =
            self.on_exchange(guard, now, |it, env| it.response_headers(env, headers, origin, hold));
        self.set_timer(guard, now);
        action
    }

    /// Reads the next chunk of the response. This runs for every token, and then asks for nothing.
    pub fn response_body(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        chunk: &[u8],
        end: bool,
    ) -> Vec<Action> {
        let Some(actions) =
            self.on_exchange(guard, now, |it, env| it.response_body(env, chunk, end))
        else {
            return Vec::new();
        };
        self.set_timer(guard, now);
        actions
    }

    /// Whether the stream must be kept ready for an error event.
    pub fn sends_error_events(&self) -> bool {
        self.exchange.sends_error_events(&self.request, self.gate)
    }

    /// How many of the bytes read so far belong to an event that is still open.
    pub fn unfinished(&self) -> usize {
        self.attempt().answer().map_or(0, |answer| answer.reader().unfinished())
    }

    /// Follows [`Guard::poll`].
    pub fn wake(&mut self, guard: &mut Guard, now: Instant, wake: Wake) -> Option<Action> {
        if wake == Wake::Timer {
            self.timer = None;
        }
        let action = self.on_exchange(guard, now, |exchange, env| match wake {
            Wake::Slot(slot) => exchange.drive(env, |attempt, cx| attempt.take_slot(cx, slot)),
            Wake::Look => exchange.drive(env, Attempt::look),
            Wake::PushedOut => exchange.drive(env, Attempt::give_way),
            Wake::Timer => exchange.check_deadlines(env),
        });
        self.set_timer(guard, now);
        action
    }

    /// With `log.spans`, the proxy asks this after each event: the values for the attempt's span,
    /// or none if they are the same as the last time.
    pub fn span(&mut self, guard: &mut Guard, now: Instant) -> span::Values {
        let progress = self.exchange.progress();
        let is_call = self.request.may_be_llm_call() || self.traced.is_admitted;
        if !is_call || !progress.is_admitted || progress == self.traced {
            return Vec::new();
        }
        self.traced = progress;
        self.on_exchange(guard, now, |exchange, env| exchange.span(env))
    }

    /// Whether the call knows how it ended, so that [`Self::close`] need not be told.
    pub fn is_over(&self) -> bool {
        self.attempt().ended().is_some()
    }

    /// Must be called once for every call, however its stream ended. Gives the timeline's JSON,
    /// which is empty if the request has proved to be no LLM call.
    pub fn close(mut self, guard: &mut Guard, now: Instant, ending: Ending) -> String {
        if !self.is_over() {
            self.read_facts(guard, now);
            self.on_exchange(guard, now, |exchange, env| exchange.break_off(env, ending));
        }
        guard.timers().cancel(self.attempt().id(), &mut self.timer);
        self.exchange.close(&mut Env { guard, now, request: &self.request, gate: self.gate })
    }

    fn new(request: Request, gate: Gate, routes_by_body: bool, exchange: Exchange) -> Self {
        Self { request, gate, routes_by_body, exchange, timer: None, traced: Progress::default() }
    }

    fn attempt(&self) -> &Attempt {
        self.exchange.attempt()
    }

    /// Settles where the request may go, and gives the reason if it may go nowhere.
    fn fix_destinations(&mut self, guard: &Guard, can_hold: bool) -> Option<Fault> {
        let (request, config) = (&mut self.request, &guard.config);
        let complaint = request.fix_destinations(config).err().map(Fault::InvalidHeader);
        state::pin(guard, request);
        if let Some(methods) = self.exchange.methods() {
            request.keep_backends(config, |backend| methods.of(backend).is_some());
        }
        if request.destinations().are_none(config) {
            return complaint.or(Some(Fault::NoBackend(request.api(), request.head().class)));
        }
        let routes = request.possible_rules().any(|rule| self.gate.under(rule).routes(rule));
        let limit =
            config.max_request_size.filter(|_| !can_hold && routes && !request.forgo_body(config));
        limit.map(Fault::RequestTooLarge).or(complaint)
    }

    fn read_facts(&mut self, guard: &mut Guard, now: Instant) {
        if self.request.is_uploading() {
            self.request.read_facts();
            // What has begun to wait must be seen through, even if its rule only observes.
            if !self.attempt().is_waiting() {
                self.gate = self.gate.under(self.request.rule());
            }
            self.on_exchange(guard, now, Exchange::note_facts);
        }
    }

    fn set_timer(&mut self, guard: &mut Guard, now: Instant) {
        let id = self.attempt().id();
        match self.on_exchange(guard, now, Exchange::next_deadline) {
            Some((due, _)) => guard.timers().wake_by(id, &mut self.timer, due),
            None => guard.timers().cancel(id, &mut self.timer),
        }
    }

    fn on_exchange<R>(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        event: impl FnOnce(&mut Exchange, &mut Env<'_>) -> R,
    ) -> R {
        event(&mut self.exchange, &mut Env { guard, now, request: &self.request, gate: self.gate })
    }
}
