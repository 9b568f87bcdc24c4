//! A client's request, from its arrival to its end.
//!
//! A [`Call`] owns the parts that each know one thing: the request, the history of earlier attempts,
//! the attempt that is alive, and what the client has seen. They do not know each other. The call
//! takes an event from one, and decides what follows for the others.

mod cap;
mod forwarding;
mod gate;
mod history;
mod input;
mod next_attempt;

pub use input::{Ending, Hold, Origin};

use self::gate::Gate;
use self::history::History;
use self::next_attempt::{Payment, Terms};
use crate::attempt::Context;
use crate::attempt::answer::{self, Answer};
use crate::attempt::deadlines::Deadline;
use crate::attempt::fault::Fault;
use crate::attempt::life::{Attempt, Event};
use crate::client::advice::{Advice, Failed};
use crate::client::labels::Labels;
use crate::client::{Action, Client, hold};
use crate::config::{self, Rule};
use crate::guard::{Guard, Wake};
use crate::headers::Headers;
use crate::names::{Cause, Limit, Outcome, Verdict, header};
use crate::policy::retry::Decision;
use crate::request::{Request, head, stamp};
use crate::telemetry::notes::Notes;
use crate::telemetry::record::{AttemptRecord, Parts};
use crate::time::{Instant, to_ms};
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
/// At any step, [`wake`](Self::wake) when [`Guard::poll`] names the call. `now` never goes back.
pub struct Call {
    request: Request,
    history: History,
    attempt: Attempt,
    /// What follows the attempt, once it has failed.
    decision: Option<Decision>,
    client: Client,
    gate: Gate,
    /// The request had no output cap, and has been given one.
    added_cap: bool,
    timer: Option<Instant>,
    notes: Notes,
}

/// The request.
impl Call {
    /// Begins a pass, if the request is an LLM call. `id` is unique among the guard's calls.
    pub fn open(
        guard: &mut Guard,
        id: u32,
        now: Instant,
        unix_ms: impl FnOnce() -> u64,
        headers: &Headers,
    ) -> Option<Self> {
        let head = head::read(&guard.config, headers)?;
        let (stamp, unix_ms) = (stamp::read(&guard.config, headers), unix_ms());
        let number = stamp.map_or(1, |stamp| stamp.attempt);
        // Only an enforced attempt is ever retried, so a retry is enforced too.
        let enforce_draw = if number > 1 { 0.0 } else { guard.draw() };
        let share_draw = guard.draw();
        let request = Request::new(&guard.config, headers, head, unix_ms, share_draw)?;
        let mut call = Self {
            gate: Gate::new(enforce_draw, request.rule()),
            request,
            history: History::load(guard.namespace(), stamp, now, unix_ms),
            attempt: Attempt::new(id, number, now, guard.stood_still()),
            added_cap: false,
            decision: None,
            client: Client::default(),
            timer: None,
            notes: Notes::of_request(&guard.config, headers, stamp),
        };
        if call.history.is_guessed() {
            call.limit(Limit::NoCallRecord);
        }
        if call.request.head().is_compressed {
            call.limit(Limit::RequestCompressed);
        }
        guard.note_traffic(now);
        call.set_timer(guard, now);
        Some(call)
    }

    pub fn enforces(&self) -> bool {
        self.gate.is_open()
    }

    /// Whether some rule that may yet match would act on the request. If not, nothing is held.
    pub fn may_enforce(&self) -> bool {
        self.enforcing_rules().next().is_some()
    }

    /// Whether dispatch should wait for the body. If not, the request flows on as it comes, and no
    /// buffer limit can harm it.
    pub fn needs_body(&self, guard: &Guard) -> bool {
        forwarding::needs_body(&self.request, guard.fleet())
            || forwarding::can_spare_slot(&self.request, guard.fleet(), guard.config.buffer_limit)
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
        if self.attempt.backend() == self.request.route() {
            self.attempt.correct_backend(id);
        }
        self.request.set_route(id);
    }

    /// Reads more of the request's body, before or after dispatch.
    pub fn request_body(&mut self, guard: &mut Guard, now: Instant, chunk: &[u8], end: bool) {
        if !self.request.is_uploading() {
            return;
        }
        self.request.push_body(chunk);
        self.with_attempt(guard, now, Attempt::note_upload);
        if end || self.attempt.placement().is_some() {
            self.read_facts(guard, now);
            if end {
                self.request.end_body();
            }
            if self.attempt.awaits_headers() && !self.request.may_be_llm_call() {
                self.stand_aside(guard, now);
            }
            self.set_timer(guard, now);
        }
    }

    /// Sends the request on, refuses it, or makes it wait, going by what has been read of it.
    /// Without `can_wait` the answer is immediate.
    pub fn admit(&mut self, guard: &mut Guard, now: Instant, can_wait: bool) -> Option<Action> {
        if self.attempt.is_reading() || !can_wait {
            self.read_facts(guard, now);
        }
        if !self.request.may_be_llm_call() && self.attempt.placement().is_none() && !self.is_over()
        {
            self.stand_aside(guard, now);
            return Some(Action::Dispatch(Vec::new()));
        }
        let settled = if self.attempt.is_reading() { self.screen(guard, now) } else { None };
        let action =
            settled.or_else(|| self.drive(guard, now, |attempt, cx| attempt.admit(cx, can_wait)));
        self.set_timer(guard, now);
        action
    }

    /// Whether the body may have to change, once the backend is known.
    pub fn may_edit(&self, guard: &Guard) -> bool {
        let head = self.request.head();
        self.wants_edits(guard) && !head.is_signed && !head.is_compressed && !self.is_over()
    }

    /// The changes to a body that has ended.
    pub fn edits(&mut self, guard: &Guard) -> Vec<Edit> {
        if !self.gate.is_open() || !self.may_edit(guard) {
            return Vec::new();
        }
        let (model, cap) = (self.backend_model(guard), self.output_cap());
        let edits = self.request.facts().map_or(Vec::new(), |facts| facts.edits(model, cap));
        if !edits.is_empty() {
            self.notes.set_backend_model(model);
        }
        edits
    }

    /// Notes something that the filter could not do.
    pub fn limit(&mut self, limit: Limit) {
        self.notes.add_limit(limit);
    }

    fn wants_edits(&self, guard: &Guard) -> bool {
        self.backend_model(guard).is_some()
            || self.enforcing_rules().any(|rule| rule.max_output_tokens.is_some())
    }

    /// The rule's cap, unless adding it could get the request refused.
    fn output_cap(&mut self) -> Option<u64> {
        let cap = u64::from(self.request.rule().max_output_tokens?);
        if !self.request.facts()?.adds_cap(cap) {
            return Some(cap);
        }
        self.added_cap = match self.may_retry() {
            true => !self.history.record().bars_added_cap(),
            false => !cap::may_overflow_context(self.attempt.input_tokens(), cap),
        };
        if !self.added_cap {
            self.limit(Limit::CapNotAdded);
        }
        self.added_cap.then_some(cap)
    }

    /// The path only looked like an LLM's. From here on, nothing is timed, held or recorded.
    fn stand_aside(&mut self, guard: &mut Guard, now: Instant) {
        self.end(guard, now, Outcome::Ok);
        self.with_attempt(guard, now, Attempt::release);
        self.set_timer(guard, now);
    }

    fn read_facts(&mut self, guard: &mut Guard, now: Instant) {
        if self.request.is_uploading() {
            self.request.read_facts();
            // What has begun to wait must be seen through, even if its rule only observes.
            if !self.attempt.is_waiting() {
                self.gate = self.gate.under(self.request.rule());
            }
            self.with_attempt(guard, now, |attempt, cx| attempt.note_facts(cx));
        }
    }

    /// Deals with a request that is not to ask for a slot: one that is observed, or refused outright.
    fn screen(&mut self, guard: &mut Guard, now: Instant) -> Option<Action> {
        let complaint = self.request.fix_destinations(&guard.config).err();
        if !self.gate.is_open() {
            if complaint.is_some() {
                self.attempt.decide(Outcome::InvalidHeader);
            }
            let forecast = self.with_attempt(guard, now, Attempt::pass_through);
            self.notes.set_forecast(forecast);
            return Some(Action::Dispatch(Vec::new()));
        }
        if let Some(complaint) = complaint {
            return Some(self.reply(guard, now, &Fault::InvalidHeader(complaint)));
        }
        let max_attempts = self.request.rule().retry.max_attempts;
        if max_attempts > 1 && !self.history.has_front_hop() {
            self.limit(Limit::NoFrontHop);
            guard.warn_once("front hop", |_| {
                format!("retry.max_attempts is above 1, but a request came without {} and {}, which a front hop sets; it cannot be retried", header::CALL, header::ENVOY_ATTEMPT_COUNT)
            });
        }
        self.decision = Some(self.history.verdict_against_retry(max_attempts)?.into());
        self.notes.set_cause(Some(Cause::Connection));
        Some(self.reply(guard, now, &Fault::Upstream(Cause::Connection)))
    }

    fn dispatch(&mut self, guard: &Guard, now: Instant) -> Option<Action> {
        let backend = self.backend(guard)?;
        let is_signed = self.request.head().is_signed;
        if is_signed && self.wants_edits(guard) {
            self.limit(Limit::RequestSigned);
        }
        let path = if is_signed { None } else { forwarding::path(&self.request, backend) };
        if path.is_some() {
            self.notes.set_backend_model(backend.model.as_deref());
        }
        let time_left = self.history.record().arrived + self.request.total() - now;
        Some(Action::Dispatch(forwarding::header_changes(&self.request, backend, path, time_left)))
    }
}

/// The response.
impl Call {
    pub fn response_headers(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        headers: &Headers,
        origin: Origin,
        hold: Hold,
    ) -> Option<Action> {
        let status = headers.number(":status").unwrap_or(502);
        self.notes.set_status(status);
        let action = match (self.attempt.awaits_headers(), origin) {
            (true, Origin::Backend) => self.begin_answer(guard, now, headers, status, hold),
            (true, Origin::Proxy(cause)) => Some(self.fail_in_proxy(guard, now, cause)),
            (false, _) => Some(self.fail_in_proxy(guard, now, Cause::Proxy)),
        };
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
        let mut actions = Vec::new();
        match self.with_attempt(guard, now, |attempt, cx| attempt.read(cx, chunk, end)) {
            None => return actions,
            Some(routine) if routine && !self.client.is_held() => return actions,
            Some(_) => {}
        }
        if self.client.is_held() {
            actions.extend(self.follow_held_answer(guard, now, chunk.len(), end));
        }
        if self.client.is_committed() {
            actions.extend(self.follow_committed_answer(guard, now, end));
        }
        self.set_timer(guard, now);
        actions
    }

    /// Whether the stream must be kept ready for an error event.
    pub fn sends_error_events(&self) -> bool {
        self.gate.is_open()
            && self.request.rule().error_events
            && self.attempt.answer().is_some_and(Answer::is_open_to_event)
    }

    /// How many of the bytes read so far belong to an event that is still open.
    pub fn unfinished(&self) -> usize {
        self.attempt.answer().map_or(0, |answer| answer.reader().unfinished())
    }

    fn begin_answer(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        headers: &Headers,
        status: u16,
        hold: Hold,
    ) -> Option<Action> {
        let unix_ms = self.request.start_unix_ms() + to_ms(now - self.attempt.arrived()) as u64;
        let head = answer::read_head(headers, status, unix_ms);
        let answer = Answer::new(now, &self.request, headers, head, guard.config.buffer_limit);
        let hold_due = hold::due(&self.request, self.history.record().arrived, &answer);
        // With a front hop, this is the last moment to ask for a retry of an error that cannot be held.
        let judges_now = answer.has_error_status() && self.history.has_front_hop();
        self.notes.add_response(headers);
        self.request.forgo_edits();
        self.with_attempt(guard, now, |attempt, cx| attempt.begin_answer(cx, answer));
        match hold {
            _ if !self.gate.is_open() => self.commit(guard, now, None),
            Hold::Bytes(room) if hold_due.is_none_or(|due| now < due) => {
                self.client.hold(room, headers);
                None
            }
            _ if judges_now => self.release_error(guard, now),
            _ => self.commit(guard, now, None),
        }
    }

    /// Decides whether a response that has grown by `bytes` stays held.
    fn follow_held_answer(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        bytes: usize,
        end: bool,
    ) -> Option<Action> {
        let must_go = !self.client.keep(bytes) || end;
        let answer = self.attempt.answer()?;
        if answer.has_error_status() {
            return if must_go { self.release_error(guard, now) } else { None };
        }
        let goes = must_go || hold::has_begun(answer) || answer.is_final();
        if let (Some(fault), false) = (answer.fault(), answer.has_first_token()) {
            let fault = self.fail(guard, now, fault);
            // The backend's own error passes unchanged, unless there is something better to say.
            if self.retries() || fault.outcome() != Outcome::UpstreamError {
                return Some(self.reply(guard, now, &fault));
            }
        }
        if goes { self.commit(guard, now, None) } else { None }
    }

    fn follow_committed_answer(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        end: bool,
    ) -> Option<Action> {
        let answer = self.attempt.answer()?;
        // An error status is judged by as much of its body as there will be.
        if answer.has_error_status() && !end {
            return None;
        }
        let fault = answer.fault().map(|fault| self.fail(guard, now, fault));
        if fault == Some(Fault::Truncated) {
            let cut = self.gate.pass(|| self.stop(guard, now, &Fault::Truncated));
            self.end(guard, now, Outcome::Truncated);
            return cut;
        }
        if end {
            self.with_attempt(guard, now, Attempt::complete);
        }
        None
    }

    /// Lets a response with an error status go: unchanged, or marked for the front hop to retry.
    fn release_error(&mut self, guard: &mut Guard, now: Instant) -> Option<Action> {
        match self.fail_by_status(guard, now) {
            Some(fault @ Fault::ModelLoadTimeout(_)) => Some(self.reply(guard, now, &fault)),
            _ => self.commit(guard, now, self.advice(guard)),
        }
    }
}

/// Time, and the end.
impl Call {
    /// Follows [`Guard::poll`].
    pub fn wake(&mut self, guard: &mut Guard, now: Instant, wake: Wake) -> Option<Action> {
        let action = match wake {
            Wake::Slot(slot) => self.drive(guard, now, |attempt, cx| attempt.take_slot(cx, slot)),
            Wake::Timer => {
                self.timer = None;
                self.check_deadlines(guard, now)
            }
        };
        self.set_timer(guard, now);
        action
    }

    /// Whether the call knows how it ended, so that [`Self::close`] need not be told.
    pub fn is_over(&self) -> bool {
        self.attempt.ended().is_some()
    }

    /// Must be called once for every call, however its stream ended. Gives the timeline's JSON,
    /// which is empty if the request has proved to be no LLM call.
    pub fn close(mut self, guard: &mut Guard, now: Instant, ending: Ending) -> String {
        if !self.is_over() {
            self.break_off(guard, now, ending);
        }
        guard.timers().cancel(self.attempt.id(), &mut self.timer);
        self.with_attempt(guard, now, Attempt::release);
        if !self.request.may_be_llm_call() {
            return String::new();
        }

        let parts = Parts {
            request: &self.request,
            past: self.history.record(),
            attempt: &self.attempt,
            decision: self.decision,
            mode: self.gate.mode(),
        };
        let record = AttemptRecord::of(&parts, now);
        let timeline =
            self.notes.into_timeline(&record, &self.request, &guard.config, guard.fleet());
        let json = timeline.to_json();
        guard.record(now, record, &json);
        json
    }

    fn next_deadline(&mut self, guard: &mut Guard, now: Instant) -> Option<(Instant, Deadline)> {
        // What is only observed is never cut, so once its outcome is decided nothing is left to time.
        if !self.gate.is_open() && self.attempt.outcome().is_some() {
            return None;
        }
        let mut table = self.with_attempt(guard, now, |attempt, cx| attempt.deadlines(cx));
        if self.client.is_held()
            && !self.is_over()
            && let Some(answer) = self.attempt.answer()
            && let Some(due) = hold::due(&self.request, self.history.record().arrived, answer)
        {
            table.set(Deadline::Hold, due);
        }
        table.earliest()
    }

    fn set_timer(&mut self, guard: &mut Guard, now: Instant) {
        match self.next_deadline(guard, now) {
            Some((due, _)) => guard.timers().wake_by(self.attempt.id(), &mut self.timer, due),
            None => guard.timers().cancel(self.attempt.id(), &mut self.timer),
        }
    }

    fn check_deadlines(&mut self, guard: &mut Guard, now: Instant) -> Option<Action> {
        let (_, deadline) = self.next_deadline(guard, now).filter(|(due, _)| *due <= now)?;
        if self.client.is_held() && self.attempt.answer().is_some_and(Answer::has_error_status) {
            self.release_error(guard, now)
        } else if deadline == Deadline::Hold {
            self.commit(guard, now, None)
        } else {
            self.drive(guard, now, |attempt, cx| attempt.reach(cx, deadline))
        }
    }

    /// A deadline has passed while the backend has the request.
    fn expire(&mut self, guard: &mut Guard, now: Instant, fault: Fault) -> Option<Action> {
        if !self.attempt.answer().is_some_and(Answer::is_final) {
            let fault = self.fail(guard, now, fault);
            return self.gate.pass(|| self.stop(guard, now, &fault));
        }
        // The client has all that there is to have. Only the connection is left.
        self.fail_by_status(guard, now);
        self.limit(Limit::LeftOpen);
        let close = self.gate.pass(|| {
            self.with_attempt(guard, now, Attempt::complete);
            Some(self.client.close())
        });
        self.attempt.decide(Outcome::Ok);
        close
    }

    /// Leaves a backend whose first token is overdue, if a healthy one can take the call for free.
    fn fail_over_early(&mut self, guard: &mut Guard, now: Instant) -> Option<Action> {
        if !self.request.rule().retry.early_failover || self.client.is_committed() {
            return None;
        }
        let has_front_hop = self.history.has_front_hop();
        let fault = self.with_attempt(guard, now, |attempt, cx| {
            attempt.abandon_if(cx, |attempt, cx| {
                next_attempt::preview_retry(cx, attempt, has_front_hop) == Verdict::Failover
            })
        })?;
        self.expire(guard, now, fault)
    }

    /// The stream has closed before the call knew of its end.
    fn break_off(&mut self, guard: &mut Guard, now: Instant, ending: Ending) {
        self.read_facts(guard, now);
        let unseen = ending == Ending::Reset { unseen: true };
        if unseen {
            self.client.lose_headers();
        }
        self.fail_by_status(guard, now);
        // Clients close as soon as they have read the end marker.
        if !unseen && self.attempt.answer().is_some_and(Answer::is_final) {
            return self.with_attempt(guard, now, Attempt::complete);
        }
        let cause = match ending {
            Ending::ClientGone => return self.end(guard, now, Outcome::ClientGone),
            Ending::Reset { .. } => Cause::Connection,
            Ending::Proxy => Cause::Proxy,
        };
        self.fail(guard, now, Fault::Upstream(cause));
        if unseen && !self.retries() {
            // Envoy has answered past the filter, with the retry mark. The next pass must know.
            self.history.save(guard.namespace(), now);
        }
        self.end(guard, now, Outcome::UpstreamError);
    }

    fn end(&mut self, guard: &mut Guard, now: Instant, outcome: Outcome) {
        self.with_attempt(guard, now, |attempt, cx| attempt.end(cx, outcome));
    }
}

/// Faults, and what follows from them.
impl Call {
    /// If this is the attempt's first fault, records it and decides on a retry. Gives the fault to
    /// tell the client of, which is another if the wait for a model has run out with it.
    fn fail(&mut self, guard: &mut Guard, now: Instant, fault: Fault) -> Fault {
        if self.attempt.outcome().is_some() {
            return fault;
        }
        let (committed, payment) = match self.gate.is_open() {
            true => (self.client.is_committed(), Payment::FromBudget),
            // Observing commits at once, where enforcing would have held until the first token.
            false => (self.attempt.answer().is_some_and(Answer::has_first_token), Payment::Waived),
        };
        // Nothing follows `total` in either mode, so its verdict goes by what really happened.
        let committed =
            committed || (fault.outcome() == Outcome::TotalTimeout && self.client.is_committed());
        let terms = Terms { committed, has_front_hop: self.history.has_front_hop(), payment };
        self.notes.set_cause(fault.cause());
        if fault.reader_may_be_slow() {
            self.limit(Limit::SlowReader);
        }
        if self.added_cap
            && self.may_retry()
            && !committed
            && cap::may_have_caused(&fault, self.attempt.answer())
        {
            self.retry_without_cap(guard, now, &fault);
            return fault;
        }
        let (next, fault) = self.with_attempt(guard, now, |attempt, cx| {
            attempt.report_fault(cx, &fault);
            next_attempt::after(cx, attempt, fault, terms)
        });
        self.attempt.decide(fault.outcome());
        self.history.add_failure(now, &next);
        self.decision = Some(next.decision);
        if self.retries() {
            self.history.save(guard.namespace(), now);
        }
        fault
    }

    fn retry_without_cap(&mut self, guard: &Guard, now: Instant, fault: &Fault) {
        self.attempt.decide(fault.outcome());
        self.decision = Some(Verdict::SameBackend.into());
        self.history.add_refused_cap();
        self.history.save(guard.namespace(), now);
    }

    /// Fails by an error status, if there is one, going by what its body has said so far.
    fn fail_by_status(&mut self, guard: &mut Guard, now: Instant) -> Option<Fault> {
        let fault = self.attempt.answer().filter(|answer| answer.has_error_status())?.fault()?;
        Some(self.fail(guard, now, fault))
    }

    /// Envoy has made the response itself: it could not reach the backend, or has its own reasons.
    fn fail_in_proxy(&mut self, guard: &mut Guard, now: Instant, cause: Cause) -> Action {
        let loads = cause == Cause::Refused
            && self.backend(guard).is_some_and(|backend| backend.refused_means_loading);
        let fault =
            self.fail(guard, now, Fault::Upstream(if loads { Cause::Loading } else { cause }));
        if cause != Cause::Proxy && self.gate.is_open() {
            return self.reply(guard, now, &fault);
        }
        self.end(guard, now, Outcome::UpstreamError);
        self.client.pass_envoy_reply()
    }

    fn may_retry(&self) -> bool {
        self.history.has_front_hop() && self.request.rule().retry.max_attempts > 1
    }

    /// Whether another pass will follow this one.
    fn retries(&self) -> bool {
        self.gate.is_open() && self.decision.is_some_and(|decision| decision.verdict.retries())
    }

    fn advice(&self, guard: &Guard) -> Option<Advice> {
        let failed = Failed {
            outcome: self.attempt.outcome()?,
            verdict: self.decision.map(|decision| decision.verdict),
            attempts: self.attempt.number(),
            has_retry_after: self
                .attempt
                .answer()
                .is_some_and(|it| it.head().retry_after.is_some()),
        };
        self.gate.pass(|| Advice::after(failed, guard.config.mark_status))
    }

    fn commit(&mut self, guard: &Guard, now: Instant, advice: Option<Advice>) -> Option<Action> {
        let (labels, may_add_event) = (self.labels(guard, now), self.sends_error_events());
        Some(self.client.commit(self.attempt.answer()?, &labels, advice, may_add_event))
    }

    /// Ends the attempt, and tells the client in the one way that is left.
    fn stop(&mut self, guard: &mut Guard, now: Instant, fault: &Fault) -> Option<Action> {
        if !self.client.is_committed() {
            return Some(self.reply(guard, now, fault));
        }
        self.end(guard, now, fault.outcome());
        let backend = self.backend(guard).map(|backend| backend.name.as_str());
        let open_to_event = if self.sends_error_events() { self.attempt.answer() } else { None };
        let cut = self.client.cut(fault, backend, open_to_event);
        // A client that is behind with its reading gets the reset before it has come to the event.
        if cut == Action::Cut(None) || fault.reader_may_be_slow() {
            self.limit(Limit::NoErrorEvent);
        }
        Some(cut)
    }

    fn reply(&mut self, guard: &mut Guard, now: Instant, fault: &Fault) -> Action {
        self.end(guard, now, fault.outcome());
        let (dialect, labels) = (self.request.head().endpoint.dialect, self.labels(guard, now));
        let (reply, status) = self.client.reply(dialect, fault, &labels, self.advice(guard));
        self.notes.set_status(status);
        reply
    }
}

/// Its parts.
impl Call {
    fn with_attempt<R>(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        work: impl FnOnce(&mut Attempt, &mut Context<'_>) -> R,
    ) -> R {
        let cx = &mut guard.lend(now, &self.request, self.history.record());
        self.attempt.excuse_standstill(cx);
        work(&mut self.attempt, cx)
    }

    /// Lets the attempt take a step, and follows up on what comes of it.
    fn drive(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        step: impl FnOnce(&mut Attempt, &mut Context<'_>) -> Option<Event>,
    ) -> Option<Action> {
        let event = self.with_attempt(guard, now, step);
        if let Some(since) = self.attempt.waits().model_since {
            self.history.note_model_wait(since);
        }
        match event? {
            Event::Dispatched => self.dispatch(guard, now),
            Event::Refused(fault) => Some(self.reply(guard, now, &fault)),
            Event::Missed(fault) => self.expire(guard, now, fault),
            Event::Overdue => self.gate.pass(|| self.fail_over_early(guard, now)),
        }
    }

    /// The rules that may yet match, and under which this call would be enforced.
    fn enforcing_rules(&self) -> impl Iterator<Item = &Rule> {
        self.request.possible_rules().filter(|rule| self.gate.under(rule).is_open())
    }

    fn backend<'a>(&self, guard: &'a Guard) -> Option<&'a config::Backend> {
        Some(guard.fleet().backend(self.attempt.backend()?)?.settings())
    }

    /// The model that takes the place of the client's.
    fn backend_model<'a>(&self, guard: &'a Guard) -> Option<&'a str> {
        self.gate.pass(|| self.backend(guard)?.model.as_deref())
    }

    fn labels<'a>(&self, guard: &'a Guard, now: Instant) -> Labels<'a> {
        let backend = self.backend(guard).map(|backend| backend.name.as_str());
        Labels::new(&self.attempt, backend, self.history.record().arrived, now)
    }
}
