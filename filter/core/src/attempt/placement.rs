//! Where an attempt may go, and what changes when it goes there.

use super::{Action, Attempt, Change, Phase, routes};
use crate::config::BackendId;
use crate::guard::{Asker, Guard};
use crate::health::Report;
use crate::names::{Choice, Outcome, Signal, header};
use crate::routing::{self, Candidate, Plan, View};
use crate::shared::ledger::Slot;
use crate::time::{Instant, to_ms};

impl Attempt {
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

    /// The backend that the request reaches if the filter leaves its route alone.
    fn envoy_route(&self, guard: &mut Guard) -> BackendId {
        self.cluster.unwrap_or_else(|| guard.backends.for_cluster("none"))
    }

    pub(super) fn plan(&mut self, guard: &mut Guard, now: Instant) -> Plan {
        let mut views = self.views(guard, now);
        if self.destinations.prefer.is_empty() {
            // Envoy's route has one way to go. Only a loading model is worth waiting for.
            let loading = views.first().is_some_and(|view| view.trouble == Some(Signal::Loading));
            let only = |id| Candidate { id, tier: 1, choice: Choice::EnvoyRoute };
            if !loading {
                let id = self.envoy_route(guard);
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
            plan.candidates.retain(|candidate| untried(candidate.id));
            plan.put_first(id, Choice::Retry);
        } else if let (None, [first, _, ..]) = (self.call.verdict, &mut *plan.candidates) {
            first.tier = u16::MAX;
        }
        plan.candidates.iter_mut().for_each(|candidate| candidate.choice = Choice::Retry);
        Plan { probe: None, ..plan }
    }

    /// Records why the attempt goes to this backend.
    fn explain(&mut self, id: BackendId) {
        let candidate = self.waiting.candidates.iter().find(|candidate| candidate.id == id);
        let choice = candidate.map_or(Choice::Preferred, |candidate| candidate.choice);
        self.notes.choice = Some(choice);
        let Some((first, trouble)) = self.waiting.first.filter(|_| choice != Choice::Retry) else {
            return;
        };
        let spilled = !self.destinations.prefer.contains(&id) || choice == Choice::LeastBad;
        let signal = trouble.or((spilled && choice != Choice::Probe).then_some(Signal::Full));
        self.notes.signal = signal;
        self.rerouted = id != first && signal.is_some() && self.notes.attempt == 1;
    }

    /// Lets the request go where Envoy's route sends it, and notes what enforcing would have done.
    pub(super) fn observe(&mut self, guard: &mut Guard, now: Instant) -> Action {
        self.waiting.candidates = self.plan(guard, now).candidates;
        let id = self.envoy_route(guard);
        let key = guard.backends.get(id).map_or(0, |backend| backend.key);
        let (slot, would_get) = guard.ledger.impose(now, &self.wanted(guard), key);
        self.notes.would_queue = Some(would_get.is_none());
        let would = would_get.and_then(|key| guard.backends.with_key(key));
        let would = would.or(self.waiting.candidates.first().map(|candidate| candidate.id));
        if let Some(would) = would.filter(|_| !self.destinations.prefer.is_empty()) {
            self.explain(would);
            self.notes.would_route_to = Some(would);
        }
        (self.notes.choice, self.rerouted) = (Some(Choice::EnvoyRoute), false);
        self.outcome = self.request.complaint.as_ref().map(|_| Outcome::InvalidHeader);
        self.dispatch(guard, now, id, slot);
        Action::Dispatch(Vec::new())
    }

    pub(super) fn start(&mut self, guard: &mut Guard, now: Instant, slot: Slot) -> Option<Action> {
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
            self.notes.replaced_model = true;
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

    fn dispatch(&mut self, guard: &mut Guard, now: Instant, id: BackendId, slot: Slot) {
        self.waiting.stop(now);
        self.waiting.candidates = Vec::new();
        (self.backend, self.slot, self.phase) = (Some(id), Some(slot), Phase::Sent);
        (self.dispatched, self.asked) = (Some(now), now);
        let backend = guard.backends.get(id);
        self.own_first_token = backend.and_then(|it| it.settings.first_token);
        self.cold = backend.is_some_and(|it| it.health.copy().is_cold(now, it.settings.cold_after));
        self.estimate_input(guard);
        self.report(guard, now, Report::Sent);
    }
}
