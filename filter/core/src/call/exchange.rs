//! Between a call's attempts and its client. The attempt, the history and the client do not know
//! each other: the exchange takes an event from one, and decides what follows for the others.

use core::time::Duration;

use super::cap::{self, Cap};
use super::forwarding;
use super::gate::Gate;
use super::hedge;
use super::history::History;
use super::input::{Ending, Hold, Origin};
use super::next_attempt::{self, Payment, Terms};
use super::sequel::{self, Allowance};
use crate::attempt::Context;
use crate::attempt::answer::Answer;
use crate::attempt::deadlines::Deadline;
use crate::attempt::fault::Fault;
use crate::attempt::life::{Attempt, Event};
use crate::attempt::placement::Placement;
use crate::client::advice::Advice;
use crate::client::labels::Labels;
use crate::client::{Action, Change, Client, cors, header_changes, hold, strip_mark};
use crate::config::{self, BackendId, HedgeAfter};
use crate::fleet::Upstream;
use crate::guard::Guard;
use crate::headers::Headers;
use crate::names::{
    CallResult, Cause, Choice, Kind, Limit, Outcome, ReplicaChoice, Verdict, header,
};
use crate::relay::{Dismissal, Leg, Methods, Prospect, Sequel};
use crate::request::Request;
use crate::telemetry::notes::Notes;
use crate::telemetry::record::{AttemptRecord, Parts};
use crate::telemetry::span::{self, Progress};
use crate::telemetry::timeline::json::{self, Put};
use crate::time::Instant;
use crate::wire::Edit;

/// What a call lends its exchange for each event.
pub struct Env<'a> {
    pub guard: &'a mut Guard,
    pub now: Instant,
    pub request: &'a Request,
    pub gate: Gate,
}

pub struct Exchange {
    history: History,
    attempt: Attempt,
    kind: Kind,
    client: Client,
    /// In the relay, it carries out what the client is to get.
    leg: Option<Box<Leg>>,
    hedge_due: Option<Instant>,
    notes: Notes,
}

/// Until the backend has the request.
impl Exchange {
    pub fn new(history: History, attempt: Attempt, mut notes: Notes, leg: Option<Leg>) -> Self {
        if history.is_guessed() {
            notes.add_limit(Limit::NoCallRecord);
        }
        let (kind, leg) = (leg.as_ref().map_or(history.kind(), Leg::kind), leg.map(Box::new));
        Self { history, attempt, kind, client: Client::default(), leg, hedge_due: None, notes }
    }

    pub fn note_upload(&mut self, env: &mut Env<'_>) {
        self.on_attempt(env, Attempt::note_upload);
    }

    pub fn note_facts(&mut self, env: &mut Env<'_>) {
        self.on_attempt(env, |attempt, cx| attempt.note_facts(cx));
    }

    pub fn note_whole_request(&mut self, env: &mut Env<'_>) {
        self.on_attempt(env, Attempt::note_whole_request);
    }

    pub fn locate(&mut self, env: &mut Env<'_>, upstream: Option<Upstream<'_>>) {
        self.on_attempt(env, |attempt, cx| attempt.locate(cx, upstream));
        let backend = self.attempt.backend().and_then(|id| env.guard.fleet().backend(id));
        if backend.is_some_and(|backend| backend.pool().is_ignored()) {
            env.guard.warn_once("steering", |_| {
                format!("routing.steer_replicas is set, but Envoy does not send calls to the replica in {}; it needs the stateful_session filter after this one", header::REPLICA)
            });
        }
    }

    pub fn correct_backend(&mut self, id: BackendId) {
        self.attempt.correct_backend(id);
    }

    /// The path only looked like an LLM's. From here on, nothing is timed, held or recorded.
    pub fn stand_aside(&mut self, env: &mut Env<'_>) {
        self.end(env, Outcome::Ok);
        self.on_attempt(env, Attempt::release);
    }

    /// Deals with a request that is not to ask for a slot: one that is observed, or that has a
    /// `flaw` for which it is refused outright.
    pub fn screen(&mut self, env: &mut Env<'_>, flaw: Option<Fault>) -> Option<Action> {
        let routes = env.gate.routes(env.request.rule());
        // Even in observe mode an error is better than another model's answer.
        let refuses =
            |flaw: &&Fault| env.gate.is_open() || matches!(flaw, Fault::RequestTooLarge(_));
        if let Some(flaw) = flaw.as_ref().filter(refuses) {
            return Some(self.reply(env, flaw));
        }
        if !env.gate.is_open() {
            flaw.iter().for_each(|flaw| self.attempt.decide(flaw.outcome()));
            let forecast = self.on_attempt(env, |attempt, cx| attempt.pass_through(cx, routes));
            self.notes.set_forecast(forecast);
            let is_routed =
                self.attempt.placement().is_some_and(|it| it.reason.choice != Choice::EnvoyRoute);
            return Some(Action::Dispatch(if is_routed {
                self.route_changes(env)?
            } else {
                Vec::new()
            }));
        }
        let max_attempts = env.request.rule().retry.max_attempts;
        if max_attempts > 1 && !self.history.has_front_hop() {
            self.limit(Limit::NoFrontHop);
            env.guard.warn_once("front hop", |_| {
                format!("retry.max_attempts is above 1, but a request came without {} and {}, which a front hop sets; it cannot be retried", header::CALL, header::ENVOY_ATTEMPT_COUNT)
            });
        }
        if self.is_relayed() || self.history.accept_pass(max_attempts) {
            return None;
        }
        self.notes.set_cause(Some(Cause::Connection));
        Some(self.reply(env, &Fault::Upstream(Cause::Connection)))
    }

    /// Lets the attempt take a step, and follows up on what comes of it.
    pub fn drive(
        &mut self,
        env: &mut Env<'_>,
        step: impl FnOnce(&mut Attempt, &mut Context<'_>) -> Option<Event>,
    ) -> Option<Action> {
        let event = self.on_attempt(env, step);
        if let Some(since) = self.attempt.waits().model_since {
            self.history.note_model_wait(since);
        }
        match event? {
            Event::Dispatched => {
                self.plan_hedge(env);
                self.dispatch(env)
            }
            Event::Refused(fault) => Some(self.reply(env, &fault)),
            Event::Missed(fault) => self.expire(env, fault),
            Event::Overdue => env.gate.pass(|| self.fail_over_early(env)),
        }
    }

    fn route_changes(&mut self, env: &Env<'_>) -> Option<Vec<Change>> {
        let (request, place) = (env.request, self.attempt.placement()?.place());
        let backend = env.guard.fleet().backend(place.backend)?;
        let settings = backend.settings();
        if request.head().is_signed && forwarding::wants_edits(request, env.gate, Some(settings)) {
            self.limit(Limit::RequestSigned);
        }
        let path = forwarding::path(request, settings);
        if path.is_some() {
            self.notes.set_backend_model(settings.model.as_deref());
        }
        let mut changes = forwarding::route_changes(request, settings, path);
        changes.extend(forwarding::steer(backend, place.replica));
        Some(changes)
    }

    fn dispatch(&mut self, env: &Env<'_>) -> Option<Action> {
        let (request, mut changes) = (env.request, self.route_changes(env)?);
        let time_left = self.history.record().arrived + request.total() - env.now;
        let Placement { backend: id, seat, .. } = *self.attempt.placement()?;
        let is_first = request.rule().routing.prefer.first().is_none_or(|first| *first == id);
        let is_usual = is_first && seat.choice == ReplicaChoice::Envoy;
        changes.extend(forwarding::other_changes(request, time_left, is_usual));
        if request.head().has_start && !self.history.has_front_hop() {
            // A generated inner hop retries held resets by the call's age, and counts on the filter
            // to end that. After a reload to one attempt it cannot, so the age must not show.
            changes.push(Change::Remove(header::START));
        }
        Some(Action::Dispatch(changes))
    }

    pub fn edits(&mut self, guard: &Guard, request: &Request, gate: Gate) -> Vec<Edit> {
        let backend = self.backend(guard);
        let model = backend.and_then(|backend| backend.model.as_deref());
        let cap_field = backend.and_then(|backend| backend.cap_field.as_deref());
        let cap =
            gate.pass(|| Some(cap::choose(request, &self.history, self.attempt.input_tokens())));
        let cap = match cap.unwrap_or(Cap::None) {
            Cap::None => None,
            Cap::Lowers(cap) => Some(cap),
            Cap::Added(cap) => {
                self.history.note_added_cap();
                Some(cap)
            }
            Cap::LeftOut => {
                self.limit(Limit::CapNotAdded);
                None
            }
        };
        let edits = match (&mut self.leg, backend) {
            (Some(leg), Some(backend)) if self.kind == Kind::Continuation => {
                let edits = leg.resume(request, backend, cap);
                self.notes.set_continuation(leg.method());
                edits
            }
            _ => request.facts().map(|facts| facts.edits_with(model, cap, cap_field)),
        };
        let edits = edits.unwrap_or_default();
        if !edits.is_empty() {
            self.notes.set_backend_model(model);
        }
        edits
    }
}

/// The response.
impl Exchange {
    pub fn response_headers(
        &mut self,
        env: &mut Env<'_>,
        headers: &Headers,
        origin: Origin,
        hold: Hold,
    ) -> Option<Action> {
        let status = headers.number(":status").unwrap_or(502);
        self.notes.set_status(status);
        if let Some(leg) = &mut self.leg {
            leg.keep_head(headers, &strip_mark(&env.guard.config, headers));
        }
        if self.attempt.is_unlocated() {
            self.locate(env, None);
        }
        match (self.attempt.awaits_headers(), origin) {
            (true, Origin::Backend) => {}
            (true, Origin::Proxy(cause)) => return Some(self.fail_in_proxy(env, cause)),
            (false, _) => return Some(self.fail_in_proxy(env, Cause::Proxy)),
        }
        self.notes.add_response(headers);
        self.history.note_cors(cors::of_response(headers));
        let buffer_limit = Some(env.guard.config.buffer_limit).filter(|_| !self.is_relayed());
        self.on_attempt(env, |attempt, cx| attempt.begin_answer(cx, headers, status, buffer_limit));
        match hold {
            _ if !env.gate.is_open() => self.commit(env, None),
            // The client would take the refusal for one of its own key, and might read part of ours in it.
            _ if self.attempt.answer().is_some_and(|answer| answer.head().refuses_key) => {
                let fault = self.fail_by_status(env)?;
                Some(self.reply(env, &fault))
            }
            Hold::Bytes(room)
                if self.is_relayed() || self.hold_due(env).is_none_or(|due| env.now < due) =>
            {
                self.client.hold(room);
                None
            }
            // With a front hop, this is the last moment to ask for a retry.
            _ if self.has_error_status() && self.history.has_front_hop() => self.release_error(env),
            _ => self.commit(env, None),
        }
    }

    /// `None` if nothing follows from the chunk, and no deadline has come closer.
    pub fn response_body(
        &mut self,
        env: &mut Env<'_>,
        chunk: &[u8],
        end: bool,
    ) -> Option<Vec<Action>> {
        if self.client.is_held() && self.dismissal().is_some() {
            return None;
        }
        let mut is_routine = self.on_attempt(env, |attempt, cx| attempt.read(cx, chunk, end));
        if let Some(leg) = &mut self.leg {
            leg.take(env.now, self.attempt.answer(), chunk);
            match &mut is_routine {
                Some(is_routine) => *is_routine &= leg.fault().is_none(),
                // It is Envoy's own reply.
                None if end => leg.finish(),
                None => {}
            }
        }
        if is_routine? && !self.client.is_held() {
            return None;
        }
        let mut actions = Vec::new();
        if self.client.is_held() {
            actions.extend(self.follow_held_answer(env, chunk.len(), end));
        }
        if self.client.is_committed() {
            actions.extend(self.follow_committed_answer(env, end));
        }
        Some(actions)
    }

    /// Decides whether a response that has grown by `bytes` stays held.
    fn follow_held_answer(&mut self, env: &mut Env<'_>, bytes: usize, end: bool) -> Option<Action> {
        let must_go = !self.client.keep(bytes) || end || self.fault_in_relay().is_some();
        let answer = self.attempt.answer()?;
        if answer.has_error_status() {
            return if must_go { self.release_error(env) } else { None };
        }
        let goes = must_go || hold::has_begun(env.request, answer) || answer.is_final();
        if let (Some(fault), false) = (answer.fault(), answer.has_first_token()) {
            let fault = self.fail(env, fault);
            // The backend's own error passes unchanged, unless there is something better to say.
            if self.history.retries() || fault.outcome() != Outcome::UpstreamError {
                return Some(self.reply(env, &fault));
            }
        }
        if goes { self.commit(env, None) } else { None }
    }

    fn follow_committed_answer(&mut self, env: &mut Env<'_>, end: bool) -> Option<Action> {
        if let Some(fault) = self.fault_in_relay() {
            let fault = self.fail(env, fault);
            return self.stop(env, &fault);
        }
        // An error status is judged by as much of its body as there will be.
        if self.has_error_status() && !end {
            return None;
        }
        let fault = self.attempt.answer()?.fault().map(|fault| self.fail(env, fault));
        if fault == Some(Fault::Truncated) {
            let cut = env.gate.pass(|| self.stop(env, &Fault::Truncated));
            self.end(env, Outcome::Truncated);
            return cut;
        }
        if end {
            self.on_attempt(env, Attempt::complete);
            self.leg.iter_mut().for_each(|leg| leg.finish());
        }
        self.let_go(env)
    }

    /// Lets a response with an error status go: unchanged, or marked for the front hop to retry.
    fn release_error(&mut self, env: &mut Env<'_>) -> Option<Action> {
        match self.fail_by_status(env) {
            Some(fault @ Fault::ModelLoadTimeout(_)) => Some(self.reply(env, &fault)),
            _ => self.commit(env, self.advice(env)),
        }
    }
}

/// Time, and the end.
impl Exchange {
    pub fn next_deadline(&mut self, env: &mut Env<'_>) -> Option<(Instant, Deadline)> {
        // What is only observed is never cut, so once its outcome is decided nothing is left to time.
        if !env.gate.is_open() && self.attempt.outcome().is_some() {
            return None;
        }
        // It is only held to learn its model.
        let is_enforced = |rule| env.gate.under(rule).is_open();
        if self.attempt.is_reading() && !env.request.possible_rules().any(is_enforced) {
            return None;
        }
        let mut table = self.on_attempt(env, |attempt, cx| attempt.deadlines(cx));
        if self.client.is_held()
            && self.attempt.ended().is_none()
            && let Some(due) = self.hold_due(env)
        {
            table.set(Deadline::Hold, due);
        }
        if let Some(due) = self.hedge_due.filter(|_| self.may_hedge()) {
            table.set(Deadline::Hedge, due);
        }
        table.earliest()
    }

    pub fn check_deadlines(&mut self, env: &mut Env<'_>) -> Option<Action> {
        let (_, deadline) = self.next_deadline(env).filter(|(due, _)| *due <= env.now)?;
        if self.client.is_held() && self.has_error_status() {
            self.release_error(env)
        } else if deadline == Deadline::Hold {
            self.end_hold(env)
        } else if deadline == Deadline::Hedge {
            self.hedge(env);
            None
        } else {
            self.drive(env, |attempt, cx| attempt.reach(cx, deadline))
        }
    }

    /// A deadline has passed while the backend has the request.
    fn expire(&mut self, env: &mut Env<'_>, fault: Fault) -> Option<Action> {
        if !self.attempt.answer().is_some_and(Answer::is_final) {
            let fault = self.fail(env, fault);
            return env.gate.pass(|| self.stop(env, &fault));
        }
        // The client has all that there is to have. Only the connection is left.
        self.fail_by_status(env);
        self.limit(Limit::LeftOpen);
        let close = env.gate.pass(|| {
            self.on_attempt(env, Attempt::complete);
            Some(self.client.close())
        });
        self.attempt.decide(Outcome::Ok);
        close
    }

    /// Leaves a backend whose first token is overdue, if a healthy one can take the call for free.
    fn fail_over_early(&mut self, env: &mut Env<'_>) -> Option<Action> {
        if self.client.is_committed() {
            return None;
        }
        if self.leg.as_ref().is_some_and(|leg| leg.has_rival() || leg.has_content()) {
            return None;
        }
        let has_front_hop = self.history.has_front_hop();
        let fault = self.on_attempt(env, |attempt, cx| {
            attempt.abandon_if(cx, |attempt, cx| {
                let verdict = next_attempt::preview_retry(cx, attempt, has_front_hop);
                matches!(verdict, Verdict::Failover | Verdict::Sibling)
            })
        })?;
        self.expire(env, fault)
    }

    /// The stream has closed before the attempt knew of its end.
    pub fn break_off(&mut self, env: &mut Env<'_>, mut ending: Ending) {
        ending = match (self.dismissal(), ending) {
            (Some(Dismissal::Superseded(waited)), _) => return self.give_way(env, waited),
            (Some(Dismissal::ClientGone), _) => Ending::ClientGone,
            // The client is still there, and only the connection between the hops has gone.
            (None, Ending::ClientGone) if self.is_relayed() => Ending::Proxy,
            (None, ending) => ending,
        };
        let unseen = match self.is_relayed() {
            true => ending != Ending::ClientGone && !self.client.is_committed(),
            false => ending == Ending::Reset { unseen: true },
        };
        if unseen {
            self.client.lose_headers();
        }
        self.fail_by_status(env);
        // Clients close as soon as they have read the end marker.
        if !unseen && self.attempt.answer().is_some_and(Answer::is_final) {
            return self.on_attempt(env, Attempt::complete);
        }
        let cause = match ending {
            Ending::ClientGone => return self.end(env, Outcome::ClientGone),
            Ending::Reset { .. } => Cause::Connection,
            Ending::Proxy => Cause::Proxy,
        };
        let fault = self.fail(env, Fault::Upstream(cause));
        if unseen && self.is_relayed() {
            self.reply(env, &fault);
        } else if unseen && !(env.gate.is_open() && self.history.retries()) {
            // Envoy has answered past the filter, with the retry mark. The next pass must know.
            self.history.save(env.guard.namespace(), env.now);
        }
        self.end(env, Outcome::UpstreamError);
    }

    /// Gives back the slot, records the attempt, and gives its timeline.
    pub fn close(&mut self, env: &mut Env<'_>) -> String {
        self.on_attempt(env, Attempt::release);
        if !self.is_relayed() && self.misses_relay(env) {
            self.limit(Limit::NotRelayed);
        }
        let wants_retry = env.gate.is_open() && self.history.retries();
        let ends_call = match self.leg.take() {
            Some(leg) => leg.close(self.attempt.ended().is_some_and(|(_, how)| how == Outcome::Ok)),
            // A response that is still held has not asked the front hop for the retry.
            None if wants_retry => self.client.is_held(),
            None => !self.history.is_surplus(),
        };
        if !env.request.may_be_llm_call() {
            return String::new();
        }
        let mut record = self.record(env);
        record.result = ends_call.then(|| match wants_retry {
            true => CallResult::ClientGone,
            false => self.notes.result(&record),
        });
        let line = json::line(|put| self.put_timeline(put, env, &record));
        env.guard.record(env.now, record, &line);
        line
    }

    /// How far the attempt has got. Its outcome is known as soon as nothing can change it.
    pub fn progress(&self) -> Progress {
        let (attempt, answer) = (&self.attempt, self.attempt.answer());
        let foreseen = || match self.dismissal() {
            Some(Dismissal::Superseded(_)) => Some(Outcome::Superseded),
            _ if answer.is_some_and(|it| it.is_final() && it.fault().is_none()) => {
                Some(Outcome::Ok)
            }
            Some(Dismissal::ClientGone) => Some(Outcome::ClientGone),
            None => None,
        };
        Progress {
            is_admitted: !attempt.is_reading(),
            is_dispatched: attempt.placement().is_some(),
            is_located: !attempt.is_unlocated(),
            has_first_token: answer.is_some_and(Answer::has_first_token),
            outcome: attempt.outcome().or(attempt.ended().map(|(_, how)| how)).or_else(foreseen),
            has_ended: attempt.ended().is_some(),
        }
    }

    pub fn span(&self, env: &Env<'_>) -> span::Values {
        let (record, endpoint) = (self.record(env), &env.request.head().endpoint);
        let operation = span::operation(endpoint.task, endpoint.dialect);
        span::values(
            |put| self.put_timeline(put, env, &record),
            &record,
            self.progress(),
            operation,
        )
    }

    fn put_timeline(&self, put: Put<'_>, env: &Env<'_>, record: &AttemptRecord) {
        self.notes.put_timeline(put, record, env.request, &env.guard.config, env.guard.fleet());
    }

    fn record(&self, env: &Env<'_>) -> AttemptRecord {
        let parts = Parts {
            request: env.request,
            past: self.history.record(),
            attempt: &self.attempt,
            kind: self.kind,
            decision: self.history.decision(),
            mode: env.gate.mode(),
        };
        AttemptRecord::of(&parts, env.now)
    }
}

/// Faults, and what the client is told.
impl Exchange {
    /// If this is the attempt's first fault, records it and decides on a retry. Gives the fault to
    /// tell the client of, which is another if the wait for a model has run out with it.
    fn fail(&mut self, env: &mut Env<'_>, mut fault: Fault) -> Fault {
        if self.attempt.outcome().is_some() {
            return fault;
        }
        self.notes.set_cause(fault.cause());
        if fault.reader_may_be_slow() {
            self.limit(Limit::SlowReader);
        }
        let allowance = self.leg.as_ref().map(|leg| {
            self.history.catch_up(leg.history());
            sequel::allowance(leg, &fault, self.attempt.answer())
        });
        let terms = self.retry_terms(env.gate, &fault, allowance.as_ref());
        if matches!(allowance, Some(Allowance::Replay)) {
            self.history.note_continuation();
        } else if self.history.may_drop_cap(env.request.rule())
            && terms.fixed.is_none()
            && terms.methods.is_none()
            && cap::may_have_caused(&fault, self.attempt.answer())
        {
            self.history.add_refused_cap();
        } else {
            let next;
            (next, fault) = self.on_attempt(env, |attempt, cx| {
                attempt.report_fault(cx, &fault);
                next_attempt::after(cx, attempt, fault, terms)
            });
            self.history.add_failure(env.now, &next);
        }
        self.attempt.decide(fault.outcome());
        if let Some(allowance) = allowance {
            if self.history.retries() && terms.methods.is_some() {
                self.history.note_continuation();
            }
            let (sequel, not_continued) = allowance.sequel(self.history.retries());
            self.notes.set_not_continued(not_continued);
            self.tell_relay(env, &fault, sequel);
        } else if env.gate.is_open() && self.history.retries() {
            self.history.save(env.guard.namespace(), env.now);
        }
        fault
    }

    fn retry_terms(&self, gate: Gate, fault: &Fault, allowance: Option<&Allowance>) -> Terms {
        let (committed, payment) = match gate.is_open() || fault.outcome() == Outcome::TotalTimeout
        {
            true => (self.client.is_committed(), Payment::FromBudget),
            // Observing commits at once, where enforcing would have held until the first token.
            false => (self.attempt.answer().is_some_and(Answer::has_first_token), Payment::Waived),
        };
        Terms {
            fixed: allowance.map_or(committed.then_some(Verdict::Committed), Allowance::verdict),
            methods: allowance.and_then(Allowance::methods),
            has_front_hop: self.history.has_front_hop(),
            payment,
        }
    }

    /// Fails by an error status, if there is one, going by what its body has said so far.
    fn fail_by_status(&mut self, env: &mut Env<'_>) -> Option<Fault> {
        let fault = self.attempt.answer().filter(|answer| answer.has_error_status())?.fault()?;
        Some(self.fail(env, fault))
    }

    /// Envoy has made the response itself: it could not reach the backend, or has its own reasons.
    fn fail_in_proxy(&mut self, env: &mut Env<'_>, cause: Cause) -> Action {
        let loads = cause == Cause::Refused
            && self.backend(env.guard).is_some_and(|backend| backend.refused_means_loading);
        let fault = self.fail(env, Fault::Upstream(if loads { Cause::Loading } else { cause }));
        if cause != Cause::Proxy && env.gate.is_open() {
            return self.reply(env, &fault);
        }
        self.end(env, Outcome::UpstreamError);
        if let Some(leg) = &mut self.leg {
            leg.commit(env.now, &[], false, Duration::MAX);
        }
        self.client.pass_envoy_reply()
    }

    fn commit(&mut self, env: &mut Env<'_>, advice: Option<Advice>) -> Option<Action> {
        let changes = self.header_changes(env, advice)?;
        if let Some(leg) = &mut self.leg {
            let has_events = self.attempt.answer().is_some_and(Answer::has_events);
            leg.commit(env.now, &changes, has_events, hedge::waited(&self.attempt, env.now));
            if self.kind != Kind::Continuation {
                self.on_attempt(env, |attempt, cx| hedge::learn(cx, attempt));
            }
        }
        let commit = self.client.commit(changes);
        self.let_go(env).or(Some(commit))
    }

    fn header_changes(&self, env: &Env<'_>, advice: Option<Advice>) -> Option<Vec<Change>> {
        let may_add_event = self.sends_error_events(env.request, env.gate);
        Some(header_changes(self.attempt.answer()?, &self.labels(env), advice, may_add_event))
    }

    /// Ends the attempt, and tells the client in the one way that is left.
    fn stop(&mut self, env: &mut Env<'_>, fault: &Fault) -> Option<Action> {
        if !self.client.is_committed() {
            return Some(self.reply(env, fault));
        }
        self.end(env, fault.outcome());
        if self.is_relayed() {
            return Some(self.client.close());
        }
        let backend = self.backend(env.guard).map(|backend| backend.name.as_str());
        let takes_event = self.sends_error_events(env.request, env.gate);
        let cut =
            self.client.cut(fault, backend, if takes_event { self.attempt.answer() } else { None });
        // A client that is behind with its reading gets the reset before it has come to the event.
        if cut == Action::Cut(None) || fault.reader_may_be_slow() {
            self.limit(Limit::NoErrorEvent);
        }
        Some(cut)
    }

    fn reply(&mut self, env: &mut Env<'_>, fault: &Fault) -> Action {
        if let (Some(leg), None) = (&self.leg, self.attempt.outcome()) {
            // It has reached no backend.
            self.history.catch_up(leg.history());
            self.tell_relay(
                env,
                fault,
                if leg.has_rival() { Sequel::Rival } else { Sequel::Nothing },
            );
        }
        self.end(env, fault.outcome());
        let (dialect, labels) = (env.request.head().endpoint.dialect, self.labels(env));
        let cors = self.history.cors().clone();
        let (reply, status) = self.client.reply(dialect, fault, &labels, self.advice(env), cors);
        self.notes.set_status(status);
        if let (Some(leg), Action::Reply(reply)) = (&mut self.leg, &reply) {
            leg.reply(reply);
        }
        reply
    }

    fn advice(&self, env: &Env<'_>) -> Option<Advice> {
        let verdict = self.history.decision().map(|decision| decision.verdict);
        env.gate.pass(|| {
            Advice::after(env.request, &self.attempt, verdict, env.guard.config.mark_status)
        })
    }

    fn labels<'a>(&self, env: &'a Env<'_>) -> Labels<'a> {
        let backend = self.backend(env.guard).map(|backend| backend.name.as_str());
        Labels::new(&self.attempt, backend, self.history.record().arrived, env.now)
    }
}

/// What only the relay can do.
impl Exchange {
    pub fn is_relayed(&self) -> bool {
        self.leg.is_some()
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// For a continuation: the methods that it may use.
    pub fn methods(&self) -> Option<Methods> {
        let Prospect::Continue(methods) = self.leg.as_ref()?.prospect()? else { return None };
        Some(methods)
    }

    fn plan_hedge(&mut self, env: &mut Env<'_>) {
        if self.is_relayed() && hedge::is_wanted(env.request) {
            if self.kind == Kind::First {
                env.guard.fleet_mut().earn_hedge(env.now);
            }
            self.hedge_due = self.on_attempt(env, |attempt, cx| hedge::due(cx, attempt));
        }
    }

    /// A backend that shows work, such as a search, is not late.
    fn may_hedge(&self) -> bool {
        self.attempt.outcome().is_none()
            && self.attempt.answer().is_none_or(Answer::awaits_progress)
            && self.leg.as_ref().is_some_and(|leg| leg.may_hedge())
    }

    fn hedge(&mut self, env: &mut Env<'_>) {
        let started = self.on_attempt(env, |attempt, cx| hedge::start(cx, attempt));
        self.hedge_due = started.as_ref().err().copied();
        if let (Ok(past), Some(leg)) = (started, &self.leg) {
            self.history.note_late(next_attempt::replica_of(&self.attempt));
            leg.save(self.history.record(), self.history.cors());
            leg.start_hedge(past);
        }
    }

    /// Another attempt has won, after `winner_waited`.
    fn give_way(&mut self, env: &mut Env<'_>, winner_waited: Duration) {
        self.on_attempt(env, |attempt, cx| {
            if let Some(fault) = hedge::loser_fault(cx, attempt, winner_waited) {
                attempt.report_fault(cx, &fault);
            }
        });
        self.end(env, Outcome::Superseded);
    }

    /// The relay lets only the headers go while it can, so that another attempt may still take over.
    fn end_hold(&mut self, env: &mut Env<'_>) -> Option<Action> {
        if !self.is_relayed() || !self.attempt.answer()?.awaits_progress() {
            return self.commit(env, None);
        }
        let changes = self.header_changes(env, None)?;
        self.leg.as_mut()?.open(env.now, &changes);
        None
    }

    fn tell_relay(&mut self, env: &Env<'_>, fault: &Fault, sequel: Sequel) {
        let backend = self.backend(env.guard).map(|backend| backend.name.as_str());
        if let Some(leg) = &mut self.leg {
            leg.save(self.history.record(), self.history.cors());
            leg.fail(env.now, fault, backend, self.attempt.answer(), sequel);
        }
    }

    /// Ends an attempt that has failed, if the relay wants no more of its response.
    fn let_go(&mut self, env: &mut Env<'_>) -> Option<Action> {
        let is_open = self.attempt.ended().is_none() && self.leg.as_ref()?.is_dropped();
        self.end(env, self.attempt.outcome().filter(|_| is_open)?);
        Some(self.client.close())
    }

    fn dismissal(&self) -> Option<Dismissal> {
        self.leg.as_ref()?.dismissal()
    }

    fn fault_in_relay(&self) -> Option<Fault> {
        self.leg.as_ref()?.fault().filter(|_| self.attempt.ended().is_none()).cloned()
    }

    /// Whether the configuration asks for something that this call has gone without.
    fn misses_relay(&self, env: &Env<'_>) -> bool {
        let rule = env.request.rule();
        let continues = || self.backend(env.guard).is_some_and(|it| it.continuation.is_some());
        (rule.hedge.after != HedgeAfter::Off || (rule.retry.continuation && continues()))
            && env.gate.is_open()
            && env.request.streams()
    }
}

/// Its parts.
impl Exchange {
    pub fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    pub fn backend<'a>(&self, guard: &'a Guard) -> Option<&'a config::Backend> {
        Some(guard.fleet().backend(self.attempt.backend()?)?.settings())
    }

    pub fn sends_error_events(&self, request: &Request, gate: Gate) -> bool {
        gate.is_open()
            && request.rule().error_events
            && self.attempt.answer().is_some_and(Answer::is_open_to_event)
    }

    pub fn limit(&mut self, limit: Limit) {
        self.notes.add_limit(limit);
    }

    fn has_error_status(&self) -> bool {
        self.attempt.answer().is_some_and(Answer::has_error_status)
    }

    fn hold_due(&self, env: &Env<'_>) -> Option<Instant> {
        let answer = self.attempt.answer()?;
        let has_nothing_to_give = |leg: &Leg| {
            leg.dismissal().is_some()
                || (leg.is_open() && (leg.has_content() || answer.times().last_progress.is_none()))
        };
        if !answer.has_error_status() && self.leg.as_deref().is_some_and(has_nothing_to_give) {
            return None;
        }
        hold::due(env.request, self.history.record().arrived, answer, self.is_relayed())
    }

    fn end(&mut self, env: &mut Env<'_>, outcome: Outcome) {
        self.on_attempt(env, |attempt, cx| attempt.end(cx, outcome));
    }

    fn on_attempt<R>(
        &mut self,
        env: &mut Env<'_>,
        event: impl FnOnce(&mut Attempt, &mut Context<'_>) -> R,
    ) -> R {
        let cx = &mut env.guard.lend(env.now, env.request, self.history.record());
        self.attempt.excuse_standstill(cx);
        event(&mut self.attempt, cx)
    }
}
