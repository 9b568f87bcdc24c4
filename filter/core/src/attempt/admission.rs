//! From arrival to dispatch: the back-off, the wait for a model, and the queue for a slot.

use core::time::Duration;

use super::{Action, Attempt, Change, Phase, routes};
use crate::config::BackendId;
use crate::guard::{Asker, Guard, QUEUE_POLL};
use crate::names::{Choice, Class, Limit, Mode, Outcome, Signal, header};
use crate::request::Destinations;
use crate::routing::{self, Candidate, Plan, View};
use crate::shared::ledger::{Admitted, Claim, Room, Slot, Want};
use crate::time::{Instant, to_ms};

/// How often a waiter looks whether health has changed its choices.
const REPLAN: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wait {
    Backoff,
    Model,
    Slot,
}

#[derive(Debug, Default)]
pub struct Waiting {
    /// The proxy cannot keep this request's body.
    impatient: bool,
    on: Option<(Wait, Instant)>,
    pub backoff: Duration,
    pub model: Duration,
    slot: Duration,
    /// When to look again.
    pub next_look: Instant,
    /// What the ledger has on record for this attempt.
    pub claim: Option<Claim>,
    /// It has made a claim before, and so has been counted and let into the queue.
    counted: bool,
    candidates: Vec<Candidate>,
    /// The first preferred backend, and why it should not serve.
    first: Option<(BackendId, Option<Signal>)>,
}

impl Waiting {
    fn switch(&mut self, now: Instant, to: Option<Wait>) {
        match core::mem::replace(&mut self.on, to.map(|wait| (wait, now))) {
            Some((Wait::Backoff, since)) => self.backoff += now - since,
            Some((Wait::Model, since)) => self.model += now - since,
            Some((Wait::Slot, since)) => self.slot += now - since,
            None => {}
        }
    }

    pub fn stop(&mut self, now: Instant) {
        self.switch(now, None);
    }
}

impl Attempt {
    /// Sends the request on, refuses it, or makes it wait, going by what has been read of it.
    /// Without `can_wait` the answer is immediate.
    pub fn admit(&mut self, guard: &mut Guard, now: Instant, can_wait: bool) -> Option<Action> {
        self.waiting.impatient |= !can_wait;
        let action = match self.phase {
            Phase::Reading => self.first_look(guard, now),
            Phase::Waiting if !can_wait => self.look(guard, now),
            _ => None,
        };
        self.set_timer(guard);
        action
    }

    fn first_look(&mut self, guard: &mut Guard, now: Instant) -> Option<Action> {
        self.read_facts(guard);
        self.phase = Phase::Waiting;
        let directive = self.request.directive.take();
        match Destinations::new(&guard.config, &self.rule, directive.as_deref()) {
            Ok(destinations) => self.destinations = destinations,
            Err(complaint) => self.request.complaint = Some(complaint),
        }
        if self.mode == Mode::Observe {
            return Some(self.observe(guard, now));
        }
        if self.request.complaint.is_some() {
            return self.refuse(guard, now, Outcome::InvalidHeader);
        }
        if self.rule.retry.max_attempts > 1 && self.stamp.is_none() {
            self.limit(Limit::NoFrontHop);
            guard.warn_once("front hop", |_| {
                format!("retry.max_attempts is above 1, but a request came without {} and {}, which a front hop sets; it cannot be retried", header::CALL, header::ENVOY_ATTEMPT_COUNT)
            });
        }
        if let Some(reply) = self.refuse_unwanted_retry(guard, now) {
            return Some(reply);
        }
        self.look(guard, now)
    }

    pub(super) fn look(&mut self, guard: &mut Guard, now: Instant) -> Option<Action> {
        if now >= self.total_due() {
            return self.refuse(guard, now, Outcome::TotalTimeout);
        }
        if now < self.call.not_before && !self.waiting.impatient {
            self.waiting.switch(now, Some(Wait::Backoff));
            self.waiting.next_look = self.call.not_before;
            return None;
        }
        let mut plan = self.plan(guard, now);
        let mut takes_turn = |id: &BackendId| {
            guard.backends.get_mut(*id).is_some_and(|backend| backend.take_probe(now, &self.rule))
        };
        let probe = plan.probe.filter(&mut takes_turn);
        // A request that cannot wait for a model may as well ask.
        let probe = probe.or(plan.awaits.filter(|_| self.waiting.impatient));
        if let Some(id) = probe {
            plan.candidates.retain(|candidate| candidate.id != id);
            plan.candidates.insert(0, Candidate { id, tier: 0, choice: Choice::Probe });
        }
        self.waiting.candidates = plan.candidates;
        let (wait, due, expiry) = if self.waiting.candidates.is_empty() {
            self.waiting.switch(now, Some(Wait::Model));
            self.backend = plan.awaits;
            self.call.awaits_model_since.get_or_insert(now);
            (Wait::Model, self.model_due(guard, now), Outcome::ModelLoadTimeout)
        } else {
            self.waiting.switch(now, Some(Wait::Slot));
            let left = self.rule.deadlines.queue.saturating_sub(self.waiting.slot);
            (Wait::Slot, now + left, Outcome::QueueTimeout)
        };
        if wait == Wait::Slot {
            self.backend = self.waiting.candidates.first().map(|candidate| candidate.id);
        }
        if now >= due {
            return self.refuse(guard, now, expiry);
        }
        self.waiting.next_look = due.min(now + REPLAN);
        match self.claim(guard, now) {
            Admitted::Now(slot) => self.start(guard, now, slot),
            Admitted::Queued if !self.waiting.impatient => None,
            Admitted::Queued | Admitted::Full => self.refuse(guard, now, Outcome::QueueFull),
        }
    }

    /// When the wait for the backend's model runs out: by its clock, or by the call's if that is
    /// earlier, as when the backend keeps starting over.
    pub(super) fn model_due(&self, guard: &Guard, now: Instant) -> Instant {
        let loading = self.backend.and_then(|id| guard.backends.get(id)?.loading(now));
        let clocks = [loading.map(|loading| loading.since), self.call.awaits_model_since];
        clocks.into_iter().flatten().min().unwrap_or(now) + self.rule.deadlines.model_load
    }

    /// The backends that this call may use, preferred first and fallbacks in their rank.
    pub(super) fn views(&self, guard: &mut Guard, now: Instant) -> Vec<View> {
        let to = &self.destinations;
        let own_route = self.cluster.filter(|_| to.prefer.is_empty());
        let asker =
            Asker { dice: self.dice[1], max_cv: to.max_cv, source: Some(self.request.source) };
        let view = |id| {
            let backend = guard.backends.get_mut(id)?;
            backend.refresh();
            let view = backend.view(now, &self.rule, asker);
            Some(View { id, preferred: !to.fallback.contains(&id), ..view })
        };
        let mut views: Vec<View> = to.all().chain(own_route).filter_map(view).collect();
        routing::rank_fallbacks(&mut views);
        views
    }

    fn plan(&mut self, guard: &mut Guard, now: Instant) -> Plan {
        let mut views = self.views(guard, now);
        if self.destinations.prefer.is_empty() {
            // Envoy's route has one way to go. Only a loading model is worth waiting for.
            let loading = views.first().is_some_and(|view| view.trouble == Some(Signal::Loading));
            let only = |id| Candidate { id, tier: 1, choice: Choice::EnvoyRoute };
            if !loading {
                let id = self.cluster.unwrap_or_else(|| guard.backends.for_cluster("none"));
                return Plan { candidates: vec![only(id)], ..Plan::default() };
            }
            return routing::plan(&views);
        }
        self.waiting.first = views.first().map(|view| (view.id, view.trouble));
        let key = |id| guard.backends.get(id).map(|backend| backend.key);
        let allowed =
            |view: &View| key(view.id).is_some_and(|key| !self.call.barred.contains(&key));
        if views.iter().any(|view| allowed(view) && view.trouble != Some(Signal::Drained)) {
            views.retain(allowed);
        }
        let mut plan = routing::plan(&views);
        if self.call.failed == 0 || plan.awaits.is_some() {
            return plan;
        }
        // A retry goes where its verdict said, and is no test. With no record of the call, the
        // backend that looks best is the one that has just failed.
        let serves =
            |view: &&View| !matches!(view.trouble, Some(Signal::Drained | Signal::Loading));
        let next = views.iter().filter(serves).find(|view| key(view.id) == self.call.next);
        if let Some(View { id, .. }) = next.copied() {
            // It may spill to a backend that the call has not tried, but never back to one that it has.
            let untried = |id| key(id).is_some_and(|key| !self.call.tried.contains(&key));
            plan.candidates.retain(|candidate| candidate.id != id && untried(candidate.id));
            plan.candidates.insert(0, Candidate { id, tier: 0, choice: Choice::Retry });
        } else if let (None, [first, _, ..]) = (self.call.verdict, &mut *plan.candidates) {
            first.tier = u16::MAX;
        }
        plan.candidates.iter_mut().for_each(|candidate| candidate.choice = Choice::Retry);
        Plan { probe: None, ..plan }
    }

    fn wanted(&self, guard: &Guard) -> Claim {
        let admission = &self.rule.admission;
        let want = |candidate: &Candidate| {
            let backend = guard.backends.get(candidate.id)?;
            let limit = backend.settings.max_concurrent.unwrap_or(u32::MAX);
            let class_limit = admission.batch_part(limit);
            Some(Want { backend: backend.key, tier: candidate.tier, limit, class_limit })
        };
        Claim {
            attempt: self.id,
            since: self.call.arrived,
            class: self.request.class,
            tenant: self.request.tenant.zip(admission.max_per_tenant),
            wants: self.waiting.candidates.iter().filter_map(want).collect(),
        }
    }

    fn claim(&mut self, guard: &mut Guard, now: Instant) -> Admitted {
        let claim = self.wanted(guard);
        if self.waiting.claim.as_ref() == Some(&claim) {
            return Admitted::Queued;
        }
        let counted = core::mem::replace(&mut self.waiting.counted, true);
        let all = if counted { u32::MAX } else { self.rule.admission.max_queued };
        let class =
            if claim.class == Class::Batch { self.rule.admission.batch_part(all) } else { all };
        let new_call = !counted && self.timeline.attempt == 1;
        let admitted = guard.ledger.claim(now, &claim, Room { all, class }, new_call);
        self.waiting.claim = (admitted == Admitted::Queued).then_some(claim);
        if admitted == Admitted::Queued {
            guard.queue_poll.get_or_insert(now + QUEUE_POLL);
        }
        admitted
    }

    /// Lets the request go where Envoy's route sends it, and notes what enforcing would have done.
    fn observe(&mut self, guard: &mut Guard, now: Instant) -> Action {
        self.waiting.candidates = self.plan(guard, now).candidates;
        let id = self.cluster.unwrap_or_else(|| guard.backends.for_cluster("none"));
        let key = guard.backends.get(id).map_or(0, |backend| backend.key);
        let (slot, would_get) = guard.ledger.impose(now, &self.wanted(guard), key);
        self.timeline.would_queue = Some(would_get.is_none());
        let would = would_get.and_then(|key| guard.backends.with_key(key));
        let would = would.or(self.waiting.candidates.first().map(|candidate| candidate.id));
        if let Some(would) = would.filter(|_| !self.destinations.prefer.is_empty()) {
            self.explain(would);
            self.timeline.would_route_to =
                guard.backends.get(would).map(|it| it.settings.name.clone());
        }
        (self.timeline.choice, self.rerouted) = (Some(Choice::EnvoyRoute.to_string()), false);
        self.outcome = self.request.complaint.as_ref().map(|_| Outcome::InvalidHeader);
        self.dispatch(guard, now, id, slot);
        Action::Dispatch(Vec::new())
    }

    /// Records why the attempt goes to this backend.
    fn explain(&mut self, id: BackendId) {
        let candidate = self.waiting.candidates.iter().find(|candidate| candidate.id == id);
        let choice = candidate.map_or(Choice::Preferred, |candidate| candidate.choice);
        self.timeline.choice = Some(choice.to_string());
        let Some((first, trouble)) = self.waiting.first.filter(|_| choice != Choice::Retry) else {
            return;
        };
        let spilled = !self.destinations.prefer.contains(&id) || choice == Choice::LeastBad;
        let signal = trouble.or((spilled && choice != Choice::Probe).then_some(Signal::Full));
        self.timeline.signal = signal.map(|signal| signal.to_string());
        self.rerouted = id != first && signal.is_some() && self.timeline.attempt == 1;
    }

    /// A slot has come for a waiter. It often comes free because its backend has just failed, so
    /// the waiter takes it only if it would still choose that backend.
    pub(super) fn take_slot(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        slot: Slot,
    ) -> Option<Action> {
        let id = guard.backends.with_key(slot.backend);
        let probes = self
            .waiting
            .candidates
            .iter()
            .any(|it| Some(it.id) == id && it.choice == Choice::Probe);
        if probes || self.plan(guard, now).candidates.iter().any(|it| Some(it.id) == id) {
            return self.start(guard, now, slot);
        }
        (self.waiting.claim, self.slot) = (None, Some(slot));
        self.leave(guard, now);
        self.look(guard, now)
    }

    fn start(&mut self, guard: &mut Guard, now: Instant, slot: Slot) -> Option<Action> {
        (self.waiting.claim, self.slot) = (None, Some(slot));
        if now >= self.total_due() {
            return self.refuse(guard, now, Outcome::TotalTimeout);
        }
        let id = guard.backends.with_key(slot.backend).unwrap_or_default();
        self.explain(id);
        self.dispatch(guard, now, id, slot);

        let mut changes = Vec::new();
        let backend = guard.backends.get(id).filter(|_| routes(&self.rule, self.mode));
        changes.extend(backend.map(|it| Change::Set(header::BACKEND, it.settings.name.clone())));
        if let Some((path, model)) = self.request.path.as_ref().zip(self.backend_model(guard))
            && let Some(path) = self.request.endpoint.path_with_model(path, model)
        {
            self.timeline.backend_model = Some(model.into());
            changes.push(Change::Set(":path", path));
        }
        if self.request.budget.is_some() {
            let left = to_ms(self.total_due() - now).floor().max(1.0);
            changes.push(Change::Set(header::BUDGET, format!("{left}ms")));
        }
        // A compressed stream could only be timed by its bytes.
        if self.request.accepts_compression && (self.streams() || self.scanner.is_some()) {
            changes.push(Change::Set("accept-encoding", "identity".into()));
        }
        Some(Action::Dispatch(changes))
    }

    fn dispatch(&mut self, guard: &Guard, now: Instant, id: BackendId, slot: Slot) {
        self.waiting.stop(now);
        self.waiting.candidates = Vec::new();
        (self.backend, self.slot, self.phase) = (Some(id), Some(slot), Phase::Sent);
        (self.dispatched, self.asked) = (Some(now), now);
        let backend = guard.backends.get(id);
        self.own_first_token = backend.and_then(|it| it.settings.first_token);
        self.cold = backend.is_some_and(|it| it.health.copy().is_cold(now, it.settings.cold_after));
        self.estimate_input(guard);
    }
}
