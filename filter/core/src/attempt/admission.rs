//! From arrival to dispatch: the back-off, the wait for a model, and the queue for a slot.

use core::time::Duration;

use super::{Action, Attempt, Phase};
use crate::config::BackendId;
use crate::guard::{Guard, QUEUE_POLL};
use crate::names::{Choice, Class, Limit, Mode, Outcome, Signal, header};
use crate::request::Destinations;
use crate::routing::Candidate;
use crate::shared::ledger::{Admitted, Claim, Room, Slot, Want};
use crate::time::Instant;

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
    pub claim: Option<Box<Claim>>,
    /// It has made a claim before, and so has been counted and let into the queue.
    counted: bool,
    pub candidates: Vec<Candidate>,
    /// The first preferred backend, and why it should not serve.
    pub first: Option<(BackendId, Option<Signal>)>,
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
            plan.put_first(id, Choice::Probe);
        }
        self.waiting.candidates = plan.candidates;
        let (due, expiry) = if self.waiting.candidates.is_empty() {
            self.waiting.switch(now, Some(Wait::Model));
            self.backend = plan.awaits;
            self.call.awaits_model_since.get_or_insert(now);
            (self.model_due(guard, now), Outcome::ModelLoadTimeout)
        } else {
            self.waiting.switch(now, Some(Wait::Slot));
            let left = self.rule.deadlines.queue.saturating_sub(self.waiting.slot);
            self.backend = self.waiting.candidates.first().map(|candidate| candidate.id);
            (now + left, Outcome::QueueTimeout)
        };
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

    pub(super) fn wanted(&self, guard: &Guard) -> Claim {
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
        if self.waiting.claim.as_deref() == Some(&claim) {
            return Admitted::Queued;
        }
        let counted = core::mem::replace(&mut self.waiting.counted, true);
        let all = if counted { u32::MAX } else { self.rule.admission.max_queued };
        let class =
            if claim.class == Class::Batch { self.rule.admission.batch_part(all) } else { all };
        let new_call = !counted && self.notes.attempt == 1;
        let admitted = guard.ledger.claim(now, &claim, Room { all, class }, new_call);
        self.waiting.claim = (admitted == Admitted::Queued).then(|| Box::new(claim));
        if admitted == Admitted::Queued {
            guard.queue_poll.get_or_insert(now + QUEUE_POLL);
        }
        admitted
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
}
