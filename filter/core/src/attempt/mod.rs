//! One pass of a call through the filter: a state machine that takes events with `now` and returns
//! actions.
//!
//! `admission` and `placement` take it from arrival to dispatch, `response` from there to the end.
//! `clocks` and `overdue` say what falls due, `failure` what follows from it, `replies` what the client is told,
//! and `notes` and `record` what the operator is.

mod action;
mod admission;
mod answer;
mod clocks;
mod failure;
mod notes;
mod overdue;
mod placement;
mod record;
mod replies;
mod response;

pub use action::{Action, Change, Ending, Hold, Origin, Reply};
pub use replies::{status_reply, strip_mark};

use core::time::Duration;
use std::sync::Arc;

use self::notes::Notes;
use crate::config::{BackendId, Rule};
use crate::guard::{Guard, Wake};
use crate::headers::Headers;
use crate::health::{Report, Witness};
use crate::names::{Limit, Mode, Outcome};
use crate::request::{Destinations, Request, Stamp};
use crate::shared::calls::{self, Call};
use crate::shared::ledger::Slot;
use crate::time::Instant;
use crate::wire::{Edit, RequestFacts, RequestScanner};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The request is held until its body says which rule applies.
    Reading,
    Waiting,
    /// The backend has the request, and has sent no headers.
    Sent,
    /// The response's headers are held: the client has seen nothing.
    Held,
    Committed,
    /// The client has been told, or the response has ended.
    Over,
}

pub struct Attempt {
    id: u32,
    phase: Phase,
    request: Request,
    rule: Arc<Rule>,
    mode: Mode,
    /// From 0 to 1, and fixed for the attempt: whether it is enforced, and whether it is part of a
    /// returning backend's share.
    dice: [f64; 2],
    stamp: Option<Stamp>,
    call: Call,
    arrived: Instant,
    timer: Option<Instant>,

    /// Gone once the body has ended.
    scanner: Option<Box<RequestScanner>>,
    facts: Option<RequestFacts>,
    /// The backend behind the route that Envoy has matched.
    cluster: Option<BackendId>,
    destinations: Destinations,
    waiting: admission::Waiting,

    backend: Option<BackendId>,
    slot: Option<Slot>,
    rerouted: bool,
    dispatched: Option<Instant>,
    /// Dispatch, or the request's last byte if that came later.
    asked: Instant,
    input_tokens: u64,
    /// The backend's own first-token deadline.
    own_first_token: Option<Duration>,
    cold: bool,
    overdue: overdue::Overdue,
    answer: Option<Box<answer::Answer>>,

    /// The first outcome. In observe mode the stream goes on, and may come to a second.
    outcome: Option<Outcome>,
    ended: Option<(Instant, Outcome)>,
    notes: Notes,
}

impl Attempt {
    /// Begins an attempt, if the request is an LLM call. `id` is unique among the guard's attempts.
    pub fn open(
        guard: &mut Guard,
        id: u32,
        now: Instant,
        unix_ms: impl FnOnce() -> u64,
        headers: &Headers,
    ) -> Option<Self> {
        let request = Request::read(&guard.config, headers)?;
        let rule = request.rule(request.endpoint.model.as_deref())?.clone();
        let unix_ms = unix_ms();
        let stamp = guard.config.has_front_hop().then(|| Stamp::read(headers)).flatten();
        let notes = Notes::of_request(guard, headers, stamp, unix_ms);
        let number = notes.attempt;
        // Only an enforced attempt is ever retried, so a retry is enforced too.
        let enforced = if number > 1 { 0.0 } else { guard.random.f64() };
        let mut attempt = Self {
            id,
            phase: Phase::Reading,
            scanner: Some(Box::new(RequestScanner::new(&request.endpoint))),
            request,
            mode: mode_of(&rule, enforced),
            rule,
            dice: [enforced, guard.random.f64()],
            stamp,
            call: Call { arrived: now, ..Call::default() },
            arrived: now,
            timer: None,
            facts: None,
            cluster: None,
            destinations: Destinations::default(),
            waiting: admission::Waiting::default(),
            backend: None,
            slot: None,
            rerouted: false,
            dispatched: None,
            asked: now,
            input_tokens: 0,
            own_first_token: None,
            cold: false,
            overdue: overdue::Overdue::default(),
            answer: None,
            outcome: None,
            ended: None,
            notes,
        };
        if let Some(stamp) = stamp.filter(|_| number > 1) {
            attempt.resume_call(guard, stamp, unix_ms);
        }
        guard.note_traffic(now);
        attempt.set_timer(guard);
        Some(attempt)
    }

    fn resume_call(&mut self, guard: &Guard, stamp: Stamp, unix_ms: u64) {
        self.call = calls::take(&guard.space, stamp.call).unwrap_or_else(|| {
            self.limit(Limit::NoCallRecord);
            let spent_ms = stamp.start_unix_ms.map_or(0, |start| unix_ms.saturating_sub(start));
            let arrived = self.arrived.minus(Duration::from_millis(spent_ms));
            Call { arrived, failed: stamp.attempt - 1, failed_over: true, ..Call::default() }
        });
    }

    /// Whether some rule that may yet match would act on the request. If not, nothing is held.
    pub fn may_enforce(&self) -> bool {
        self.request.possible_rules().any(|rule| mode_of(rule, self.dice[0]) == Mode::Enforce)
    }

    /// Whether dispatch must wait for the body, to match a rule by model or to change it. If not,
    /// the request flows on as it comes, and no buffer limit can harm it.
    pub fn needs_body(&self, guard: &Guard) -> bool {
        let replaces_model =
            |id| guard.backends.get(id).is_some_and(|it| it.settings.model.is_some());
        self.request.possible_rules().any(|rule| {
            rule.matches.model.is_some()
                || rule.max_output_tokens.is_some()
                || rule.routing.backends().chain(self.cluster).any(replaces_model)
        })
    }

    /// Whether the backend may be left to Envoy's route, so that [`Self::set_cluster`] is needed.
    pub fn may_follow_route(&self) -> bool {
        self.request.possible_rules().any(|rule| !routes(rule, mode_of(rule, self.dice[0])))
    }

    /// Names the cluster of the route that Envoy has matched.
    pub fn set_cluster(&mut self, guard: &mut Guard, cluster: &str) {
        let id = guard.backends.for_cluster(cluster);
        if self.backend.is_some() && self.backend == self.cluster {
            self.backend = Some(id);
        }
        self.cluster = Some(id);
    }

    pub fn enforces(&self) -> bool {
        self.mode == Mode::Enforce
    }

    /// Reads more of the request's body, before or after dispatch.
    pub fn request_body(&mut self, guard: &mut Guard, now: Instant, chunk: &[u8], end: bool) {
        let Some(scanner) = &mut self.scanner else { return };
        scanner.push(chunk);
        if end || self.dispatched.is_some() {
            self.read_facts(guard);
            self.asked = now;
            self.set_timer(guard);
        }
        if end {
            self.scanner = None;
        }
    }

    /// Takes in what the body has said so far. In the drop-in set-up that is after dispatch.
    fn read_facts(&mut self, guard: &Guard) {
        let Some(scanner) = &self.scanner else { return };
        let facts = scanner.finish();
        if let Some(rule) = self.request.rule(facts.model.as_deref()) {
            self.rule = rule.clone();
            // What has begun to wait must be seen through.
            if self.phase != Phase::Waiting {
                self.mode = mode_of(rule, self.dice[0]);
            }
        }
        self.facts = Some(facts);
        self.estimate_input(guard);
    }

    fn estimate_input(&mut self, guard: &Guard) {
        let estimate = self.estimated_input();
        let backend = self.backend.and_then(|id| guard.backends.get(id));
        self.input_tokens = backend.map_or(estimate, |it| it.health.copy().correct(estimate));
    }

    /// The input tokens before any backend's correction.
    fn estimated_input(&self) -> u64 {
        self.facts.as_ref().map_or(0, |facts| facts.input_tokens)
    }

    /// Whether no model load is part of the wait for the first token.
    fn is_warm(&self) -> bool {
        !self.cold && self.call.awaits_model_since.is_none()
    }

    fn streams(&self) -> bool {
        self.facts.as_ref().is_some_and(|facts| facts.streams)
    }

    fn backend_model<'a>(&self, guard: &'a Guard) -> Option<&'a str> {
        guard.backends.get(self.backend?)?.settings.model.as_deref().filter(|_| self.enforces())
    }

    /// Whether the body may have to change, once the backend is known.
    pub fn may_edit(&self, guard: &Guard) -> bool {
        let caps = |rule: &Rule| {
            rule.max_output_tokens.is_some() && mode_of(rule, self.dice[0]) == Mode::Enforce
        };
        self.backend_model(guard).is_some() || self.request.possible_rules().any(caps)
    }

    /// The changes to a body that has ended.
    pub fn edits(&mut self, guard: &Guard) -> Vec<Edit> {
        let Some(facts) = self.facts.as_ref().filter(|_| self.enforces()) else {
            return Vec::new();
        };
        let cap = self.rule.max_output_tokens.map(u64::from);
        let edits = facts.edits(self.backend_model(guard), cap);
        self.notes.replaced_model |= !edits.is_empty();
        edits
    }

    /// Notes something that the filter could not do.
    pub fn limit(&mut self, limit: Limit) {
        if !self.notes.limited.contains(&limit) {
            self.notes.limited.push(limit);
        }
    }

    /// Follows [`Guard::poll`].
    pub fn wake(&mut self, guard: &mut Guard, now: Instant, wake: Wake) -> Option<Action> {
        let action = match wake {
            Wake::Slot(slot) => self.take_slot(guard, now, slot),
            Wake::Timer => {
                self.timer = None;
                self.check_clocks(guard, now)
            }
        };
        self.set_timer(guard);
        action
    }

    /// Tells the backend's health. An observed attempt is silent from where it would have been cut.
    fn report(&self, guard: &mut Guard, now: Instant, report: Report) {
        if let (Some(backend), Some(dispatched), None) =
            (self.backend, self.dispatched, self.outcome)
        {
            let stream = (self.dice[1] * f64::from(u32::MAX)) as u32;
            let witness = Witness { stream, source: self.request.source, dispatched };
            guard.report(now, backend, &self.rule, witness, report);
        }
    }
}

fn mode_of(rule: &Rule, dice: f64) -> Mode {
    if dice * 100.0 < rule.enforce_percent { rule.mode } else { Mode::Observe }
}

fn routes(rule: &Rule, mode: Mode) -> bool {
    mode == Mode::Enforce && !rule.routing.prefer.is_empty()
}
