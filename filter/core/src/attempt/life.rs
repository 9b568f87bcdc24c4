//! An attempt's whole life. Every change of its state is in this file.
//!
//! ```text
//!            admit               a slot              end
//! Reading ─────────> Waiting ─────────────> Running ─────> Over
//!    │                  │                      ^             ^
//!    ├──────────────────│── pass_through ──────┘             │
//!    └──────────────────┴────────────── end ─────────────────┘
//! ```
//!
//! Its outcome is decided by the first thing that goes wrong, which may be well before its end: the
//! body of an error still has to pass, and an observed stream is never cut.

use core::time::Duration;

use super::Context;
use super::answer::{self, Answer};
use super::deadlines::{Deadline, Deadlines};
use super::fault::Fault;
use super::placement::{self, Placement, Reason};
use super::reporter::Reporter;
use super::running::Running;
use super::waiting::{Turn, Waiting, Waits, model_due};
use crate::config::{BackendId, Rule};
use crate::fleet::{Place, Seat, Upstream};
use crate::headers::Headers;
use crate::names::{Choice, Outcome, ReplicaChoice, Task};
use crate::store::ledger::Slot;
use crate::time::{Instant, to_ms};

enum State {
    /// The request is held until its body says which rule applies.
    Reading { last_bytes: Instant },
    /// For the end of a back-off, for a model, or for a slot.
    Waiting(Box<Waiting>),
    /// A backend has the request.
    Running(Running),
    /// Nothing more is timed or read.
    Over(Over),
}

struct Over {
    at: Instant,
    /// How it ended in the event, whatever was decided before.
    outcome: Outcome,
    /// `None` if it was never dispatched.
    run: Option<Running>,
}

/// What an attempt tells its call.
pub enum Event {
    /// The request may go to its backend.
    Dispatched,
    /// It will reach no backend.
    Refused(Fault),
    /// A deadline has passed while a backend has the request.
    Missed(Fault),
    /// A healthy backend would have sent the first token by now.
    Overdue,
}

/// What would have become of a request that was passed through, had it been admitted.
#[derive(Clone, Copy)]
pub struct Forecast {
    pub would_queue: bool,
    pub would_route_to: Option<BackendId>,
}

pub struct Attempt {
    id: u32,
    /// Its place in its call, from 1.
    number: u32,
    arrived: Instant,
    /// The request's estimate, corrected for the backend.
    input_tokens: u64,
    /// Whole once it has stopped waiting.
    waits: Waits,
    outcome: Option<Outcome>,
    /// How much of the time for which the worker has stood still is accounted for.
    excused: Duration,
    state: State,
}

/// Its life, in order.
impl Attempt {
    /// `id` is unique among the worker's attempts.
    pub fn new(id: u32, number: u32, now: Instant, stood_still: Duration) -> Self {
        Self {
            id,
            number,
            arrived: now,
            input_tokens: 0,
            waits: Waits::default(),
            outcome: None,
            excused: stood_still,
            state: State::Reading { last_bytes: now },
        }
    }

    /// Comes before any event: time for which the proxy has stood still is nobody else's delay.
    pub fn excuse_standstill(&mut self, cx: &Context<'_>) {
        if cx.stood_still == self.excused {
            return;
        }
        let span =
            cx.stood_still.saturating_sub(core::mem::replace(&mut self.excused, cx.stood_still));
        match &mut self.state {
            State::Reading { last_bytes } => *last_bytes = cx.now.min(*last_bytes + span),
            State::Running(run) => run.excuse(cx.now, span),
            State::Waiting(_) | State::Over(_) => {}
        }
    }

    /// The request's facts have changed, as they may in any state.
    pub fn note_facts(&mut self, cx: &Context<'_>) {
        let estimate = cx.request.estimated_input();
        let backend = self.backend().and_then(|id| cx.fleet.backend(id));
        self.input_tokens = backend.map_or(estimate, |backend| backend.input_tokens(estimate));
    }

    /// More of the request's body has come.
    pub fn note_upload(&mut self, cx: &mut Context<'_>) {
        match &mut self.state {
            State::Reading { last_bytes } => *last_bytes = cx.now,
            State::Running(run) => run.note_upload(cx),
            State::Waiting(_) | State::Over(_) => {}
        }
    }

    /// Asks for a slot. Without `can_wait` the answer is immediate, also for one that waits already.
    pub fn admit(&mut self, cx: &mut Context<'_>, can_wait: bool) -> Option<Event> {
        match self.state {
            State::Reading { .. } => {
                self.state = State::Waiting(Box::new(Waiting::new(self.id, self.number == 1)));
            }
            State::Waiting(_) if !can_wait => {}
            _ => return None,
        }
        self.take_turn(cx, |waiting, cx| {
            if !can_wait {
                waiting.hurry();
            }
            waiting.look(cx)
        })
    }

    /// In place of [`Self::admit`]: goes at once, slot or not. It goes where Envoy's route sends it, or
    /// `as_preferred` where it would if all its backends were healthy.
    pub fn pass_through(&mut self, cx: &mut Context<'_>, as_preferred: bool) -> Forecast {
        let choices = placement::choices(cx);
        let preferred = if as_preferred { placement::as_if_healthy(cx, &choices) } else { None };
        let route = preferred.unwrap_or_else(|| placement::envoy_route(cx));
        let claim = placement::claim(cx, self.id, &choices);
        let (mut slot, would_get) = cx.fleet.impose(cx.now, &claim, route);
        let best = would_get.or(choices.plan.candidates.first().map(|candidate| candidate.id));
        let would_route_to = if cx.request.destinations().are_routed() { best } else { None };
        let signal = would_route_to.and_then(|id| placement::reason(cx, &choices, id).signal);
        let choice = if preferred.is_some() { Choice::Preferred } else { Choice::EnvoyRoute };
        let mut seat = Seat::unsteered(ReplicaChoice::Envoy);
        if let Some(maker) = placement::maker(cx, &choices).filter(|_| preferred.is_some()) {
            seat = Seat { replica: Some(maker), choice: ReplicaChoice::State };
            slot = cx.fleet.move_slot(cx.now, slot, seat.replica);
        }
        let reason = Reason { choice, signal, moved: false };
        self.dispatch(cx, placement::place(cx, route, slot, seat, reason), None);
        Forecast { would_queue: would_get.is_none(), would_route_to }
    }

    /// The slot that it has waited for has come.
    pub fn take_slot(&mut self, cx: &mut Context<'_>, slot: Slot) -> Option<Event> {
        self.take_turn(cx, |waiting, cx| waiting.take_slot(cx, slot))
    }

    /// It heads a line of waiters, and looks for all of them whether their choices have changed.
    pub fn look(&mut self, cx: &mut Context<'_>) -> Option<Event> {
        self.take_turn(cx, Waiting::look)
    }

    /// It has lost its place in the queue.
    pub fn give_way(&mut self, cx: &mut Context<'_>) -> Option<Event> {
        self.take_turn(cx, |_, _| Turn::GiveUp(Fault::PushedOut))
    }

    fn take_turn(
        &mut self,
        cx: &mut Context<'_>,
        turn: impl FnOnce(&mut Waiting, &mut Context<'_>) -> Turn,
    ) -> Option<Event> {
        let State::Waiting(waiting) = &mut self.state else { return None };
        let turn = turn(waiting, cx);
        self.waits = *waiting.waits();
        match turn {
            Turn::Stay => None,
            Turn::GiveUp(fault) => Some(Event::Refused(fault)),
            Turn::Go(placement, probe) => {
                self.waits = waiting.finish(cx);
                self.dispatch(cx, placement, probe);
                Some(Event::Dispatched)
            }
        }
    }

    fn dispatch(&mut self, cx: &mut Context<'_>, placement: Placement, probe: Option<Place>) {
        let mut reporter = Reporter::new(cx, placement, probe);
        // A server may count tokens badly or not at all, and still answer well.
        if self.outcome.is_some() || cx.request.head().endpoint.task == Task::TokenCount {
            reporter.mute();
        }
        reporter.announce(cx);
        self.state = State::Running(Running::new(reporter));
        self.note_facts(cx);
    }

    /// Envoy has matched the request's route again, to this backend.
    pub fn correct_backend(&mut self, id: BackendId) {
        if let State::Running(run) = &mut self.state {
            run.reporter().correct_backend(id);
        }
    }

    /// The last of the request's body has come.
    pub fn note_whole_request(&mut self, cx: &mut Context<'_>) {
        if let State::Running(run) = &mut self.state {
            run.reporter().announce_prompt(cx);
        }
    }

    /// Envoy has said which host has the request, or that none has.
    pub fn locate(&mut self, cx: &mut Context<'_>, upstream: Option<Upstream<'_>>) {
        if let State::Running(run) = &mut self.state {
            run.reporter().locate(cx, upstream);
        }
    }

    /// The backend has sent its headers. The relay has no `buffer_limit`.
    pub fn begin_answer(
        &mut self,
        cx: &mut Context<'_>,
        headers: &Headers,
        status: u16,
        buffer_limit: Option<usize>,
    ) {
        if let State::Running(run) = &mut self.state {
            let unix_ms = cx.request.start_unix_ms() + to_ms(cx.now - self.arrived) as u64;
            let backend = cx.fleet.backend(run.placement().backend);
            let head = answer::read_head(headers, status, unix_ms, backend.map(|it| it.settings()));
            let answer = Answer::new(cx.now, cx.request, headers, head, buffer_limit);
            run.begin_answer(cx, answer);
        }
    }

    /// Reads more of the answer, if one is open. Says whether the chunk was routine: it has only
    /// moved the running deadlines later.
    pub fn read(&mut self, cx: &mut Context<'_>, chunk: &[u8], end: bool) -> Option<bool> {
        let State::Running(run) = &mut self.state else { return None };
        run.read(cx, chunk, end)
    }

    /// The deadlines that run in its present state.
    pub fn deadlines(&self, cx: &Context<'_>) -> Deadlines {
        let mut table = Deadlines::default();
        match &self.state {
            State::Reading { last_bytes } => {
                table.set(Deadline::Upload, *last_bytes + cx.request.rule().deadlines.upload);
            }
            State::Waiting(waiting) => table.set(Deadline::Look, waiting.next_look()),
            State::Running(run) => run.add_deadlines(cx, self.input_tokens, &mut table),
            State::Over(_) => return table,
        }
        table.set(Deadline::Total, cx.total_due());
        table
    }

    /// One of its deadlines is due.
    pub fn reach(&mut self, cx: &mut Context<'_>, deadline: Deadline) -> Option<Event> {
        let (rule, limit) = (cx.request.rule(), cx.request.total());
        let State::Running(run) = &mut self.state else {
            return match deadline {
                Deadline::Look => self.look(cx),
                Deadline::Upload => {
                    Some(Event::Refused(Fault::UploadTimeout(rule.deadlines.upload)))
                }
                _ => Some(Event::Refused(Fault::TotalTimeout { limit, backend_silent: false })),
            };
        };
        let fault = match deadline {
            Deadline::Total => {
                Fault::TotalTimeout { limit, backend_silent: run.was_silent_throughout(cx) }
            }
            Deadline::Upload => Fault::UploadTimeout(rule.deadlines.upload),
            Deadline::IdleSlot => {
                run.reporter().release_slot(cx, self.id);
                return None;
            }
            Deadline::Locate => {
                run.reporter().look_later(cx.now);
                return None;
            }
            Deadline::FirstToken => Fault::FirstTokenTimeout(self.first_token_limit(rule)),
            Deadline::Response => Fault::ResponseTimeout(run.response_limit(cx)?),
            Deadline::Stall => run.stalled(cx),
            Deadline::Rate => run.check_rate(cx)?,
            Deadline::Overdue => return run.check_overdue(cx).then_some(Event::Overdue),
            Deadline::Look | Deadline::Hold | Deadline::Hedge => return None,
        };
        Some(Event::Missed(fault))
    }

    /// After [`Event::Overdue`]: gives way to another attempt if `has_better` says that one could
    /// follow. If not, it will be overdue again a little later.
    pub fn abandon_if(
        &mut self,
        cx: &mut Context<'_>,
        has_better: impl FnOnce(&Self, &mut Context<'_>) -> bool,
    ) -> Option<Fault> {
        let run = self.run().filter(|run| run.fails_over_early(cx))?;
        let gives_way = run.may_be_abandoned(cx) && has_better(self, cx);
        let State::Running(run) = &mut self.state else { return None };
        if gives_way {
            return Some(run.abandon(cx.now));
        }
        run.keep_watching(cx.now);
        None
    }

    /// Tells the fleet of a fault, which must be the attempt's first. [`Self::decide`] comes next.
    pub fn report_fault(&mut self, cx: &mut Context<'_>, fault: &Fault) {
        if let State::Running(run) = &mut self.state {
            run.report_fault(cx, fault);
        }
    }

    /// Fixes the outcome, unless that has been done. The fleet hears no more of the attempt.
    pub fn decide(&mut self, outcome: Outcome) {
        self.outcome.get_or_insert(outcome);
        if let State::Running(run) = &mut self.state {
            run.reporter().mute();
        }
    }

    /// Ends with an answer that is whole, or that has closed with the backend's own error.
    pub fn complete(&mut self, cx: &mut Context<'_>) {
        let State::Running(run) = &mut self.state else { return };
        if run.answer().is_some_and(|it| it.fault().is_some()) {
            return self.end(cx, Outcome::UpstreamError);
        }
        run.report_success(cx);
        self.end(cx, Outcome::Ok);
    }

    pub fn end(&mut self, cx: &mut Context<'_>, outcome: Outcome) {
        self.decide(outcome);
        let at = cx.now;
        let over = |run| Over { at, outcome, run };
        let before = core::mem::replace(&mut self.state, State::Over(over(None)));
        match before {
            State::Reading { .. } => {}
            State::Waiting(mut waiting) => self.waits = waiting.finish(cx),
            State::Running(run) => self.state = State::Over(over(Some(run))),
            State::Over(_) => self.state = before,
        }
    }

    /// Gives its slot back. That waits for the proxy to close the stream, as the backend works
    /// on until then.
    pub fn release(&mut self, cx: &mut Context<'_>) {
        if let State::Over(Over { run: Some(run), .. }) = &mut self.state {
            run.finish(cx, self.id);
        }
        cx.fleet.publish_news();
    }
}

/// What can be read of it.
impl Attempt {
    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn arrived(&self) -> Instant {
        self.arrived
    }

    pub fn input_tokens(&self) -> u64 {
        self.input_tokens
    }

    pub fn waits(&self) -> &Waits {
        &self.waits
    }

    pub fn is_reading(&self) -> bool {
        matches!(self.state, State::Reading { .. })
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.state, State::Waiting(_))
    }

    /// Whether a backend has the request, and has sent nothing.
    pub fn awaits_headers(&self) -> bool {
        matches!(&self.state, State::Running(run) if run.answer().is_none())
    }

    /// Whether a backend has the request, and Envoy has not said which of its hosts.
    pub fn is_unlocated(&self) -> bool {
        matches!(&self.state, State::Running(run) if !run.is_located())
    }

    /// The outcome, once it is decided.
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome
    }

    /// When it ended, and how.
    pub fn ended(&self) -> Option<(Instant, Outcome)> {
        match &self.state {
            State::Over(over) => Some((over.at, over.outcome)),
            _ => None,
        }
    }

    pub fn placement(&self) -> Option<&Placement> {
        self.run().map(Running::placement)
    }

    pub fn answer(&self) -> Option<&Answer> {
        self.run()?.answer()
    }

    /// The backend that has it, or else the one that it waited for.
    pub fn backend(&self) -> Option<BackendId> {
        self.placement().map(|placement| placement.backend).or(self.waits.backend)
    }

    pub fn first_token_limit(&self, rule: &Rule) -> Duration {
        match self.run() {
            Some(run) => run.first_token_limit(&rule.deadlines, self.input_tokens),
            None => rule.deadlines.first_token_for(self.input_tokens, None),
        }
    }

    /// Whether `model_load` has run out for its backend.
    pub fn has_outwaited_model(&self, cx: &Context<'_>) -> bool {
        cx.now >= model_due(cx, self.backend(), None)
    }

    fn run(&self) -> Option<&Running> {
        match &self.state {
            State::Running(run) => Some(run),
            State::Over(over) => over.run.as_ref(),
            State::Reading { .. } | State::Waiting(_) => None,
        }
    }
}
