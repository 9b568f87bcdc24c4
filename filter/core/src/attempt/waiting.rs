//! From admission to dispatch: the back-off, the wait for a model, and the queue for a slot.

use core::time::Duration;

use super::Context;
use super::fault::Fault;
use super::placement::{self, Choices, Placement};
use crate::config::BackendId;
use crate::fleet::Place;
use crate::fleet::report::{ProbeCost, Report, SampleSource};
use crate::names::{Choice, Signal};
use crate::policy::routing::{Candidate, View};
use crate::store::keys::{Key, RuleKey};
use crate::store::ledger::{Admitted, Entrant, Slot};
use crate::time::Instant;

/// How an attempt spent its time before dispatch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits {
    pub backoff: Duration,
    pub model: Duration,
    pub slot: Duration,
    /// When it first had to wait for a model.
    pub model_since: Option<Instant>,
    /// The backend that it waited for last.
    pub backend: Option<BackendId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wait {
    Backoff,
    Model,
    Slot,
}

/// What a look has come to.
pub enum Turn {
    Stay,
    /// With the server that it is a probe of.
    Go(Placement, Option<Place>),
    GiveUp(Fault),
}

pub struct Waiting {
    attempt: u32,
    /// It is its call's first attempt, which earns retry budget.
    is_new_call: bool,
    /// Not if the proxy cannot keep the request's body.
    can_wait: bool,
    on: Option<(Wait, Instant)>,
    waits: Waits,
    next_look: Instant,
    choices: Choices,
    /// It has taken the turn to test this server.
    probe: Option<Place>,
    /// What the ledger has on record for this attempt.
    claim: Option<Entrant>,
    /// It has made a claim before, and so has been counted and let into the queue.
    has_claimed: bool,
    /// It has passed over a backend in order to wait, which it does not if the queue is full.
    waits_by_choice: bool,
    found_queue_full: bool,
}

/// When the wait for a backend's model runs out: by its clock, or by the call's if that is earlier,
/// as when the backend keeps starting over.
pub fn model_due(
    cx: &Context<'_>,
    backend: Option<BackendId>,
    own_since: Option<Instant>,
) -> Instant {
    let loading_since =
        backend.and_then(|id| cx.fleet.backend(id)?.loading_since(cx.now, cx.request.model_key()));
    let starts = [loading_since, cx.past.awaits_model_since, own_since];
    starts.into_iter().flatten().min().unwrap_or(cx.now) + cx.request.rule().deadlines.model_load
}

impl Waiting {
    pub fn new(attempt: u32, is_new_call: bool) -> Self {
        Self {
            attempt,
            is_new_call,
            can_wait: true,
            on: None,
            waits: Waits::default(),
            next_look: Instant::default(),
            choices: Choices::default(),
            probe: None,
            claim: None,
            has_claimed: false,
            waits_by_choice: false,
            found_queue_full: false,
        }
    }

    /// From now on, a look ends the wait one way or the other.
    pub fn hurry(&mut self) {
        self.can_wait = false;
    }

    pub fn next_look(&self) -> Instant {
        self.next_look
    }

    /// The waits until the last look.
    pub fn waits(&self) -> &Waits {
        &self.waits
    }

    pub fn look(&mut self, cx: &mut Context<'_>) -> Turn {
        let (now, rule) = (cx.now, cx.request.rule());
        if let Some(fault) = out_of_time(cx) {
            return Turn::GiveUp(fault);
        }
        if now < cx.past.not_before && self.can_wait {
            self.switch(now, Some(Wait::Backoff));
            self.next_look = cx.past.not_before;
            return Turn::Stay;
        }
        self.give_probe_back(cx);
        self.choices = self.latest_choices(cx);
        let tested = self
            .choices
            .plan
            .probe
            .or_else(|| self.spare_fallback(cx))
            .and_then(|id| self.choices.view(id));
        self.probe = tested.and_then(|view| cx.fleet.take_probe(now, cx.request, view));
        let plan = &mut self.choices.plan;
        match (self.probe, plan.awaits) {
            (Some(tested), _) => plan.put_first(tested.backend, Choice::Probe),
            // Send it anyway: it cannot wait for the load, and the model may be up by now.
            (_, Some(id)) if !self.can_wait => plan.put_first(id, Choice::Probe),
            _ => {}
        }
        let (due, expiry) = match (plan.candidates.first().copied(), plan.awaits) {
            (Some(best), _) => {
                self.switch(now, Some(Wait::Slot));
                self.waits.backend = Some(best.id);
                let limit = rule.deadlines.queue;
                (now + limit.saturating_sub(self.waits.slot), Fault::QueueTimeout(limit))
            }
            (None, loading) => {
                self.switch(now, Some(Wait::Model));
                self.waits.backend = loading;
                self.waits.model_since.get_or_insert(now);
                let due = model_due(cx, loading, self.waits.model_since);
                (due, Fault::ModelLoadTimeout(rule.deadlines.model_load))
            }
        };
        if now >= due {
            return Turn::GiveUp(expiry);
        }
        self.next_look = due;
        match self.claim(cx) {
            Admitted::Now(mut slot) => self.go(cx, &mut slot, true).unwrap_or(Turn::Stay),
            Admitted::Queued if self.can_wait => Turn::Stay,
            Admitted::Full if self.waits_by_choice => {
                (self.found_queue_full, self.has_claimed, self.is_new_call) = (true, false, false);
                self.look(cx)
            }
            Admitted::Queued | Admitted::Full => Turn::GiveUp(Fault::QueueFull),
        }
    }

    /// A slot has come. It often comes free because its backend has just failed, so the waiter takes
    /// it only if it would still choose that backend.
    pub fn take_slot(&mut self, cx: &mut Context<'_>, mut slot: Slot) -> Turn {
        self.claim = None;
        let id = cx.fleet.backend_with_key(slot.backend);
        let is_there = |candidate: &Candidate| Some(candidate.id) == id;
        let mut asked_for = self.choices.plan.candidates.iter();
        let still_chosen = asked_for.any(|it| is_there(it) && it.choice == Choice::Probe) || {
            let latest = self.latest_choices(cx);
            self.choices.home = latest.home;
            latest.plan.candidates.iter().any(is_there)
        };
        if still_chosen
            && out_of_time(cx).is_none()
            && let Some(turn) = self.go(cx, &mut slot, false)
        {
            return turn;
        }
        cx.fleet.release(cx.now, self.attempt, Some(slot));
        self.look(cx)
    }

    /// Leaves the queue, and gives the waits in full.
    pub fn finish(&mut self, cx: &mut Context<'_>) -> Waits {
        if self.claim.take().is_some() {
            cx.fleet.release(cx.now, self.attempt, None);
        }
        self.give_probe_back(cx);
        self.switch(cx.now, None);
        self.waits
    }

    fn latest_choices(&mut self, cx: &mut Context<'_>) -> Choices {
        let mut choices = placement::choices(cx);
        self.waits_by_choice = false;
        if self.can_wait && !self.found_queue_full && cx.request.rule().admission.max_queued > 0 {
            let since = self.on.filter(|(wait, _)| *wait == Wait::Slot).map_or(cx.now, |it| it.1);
            let all = choices.plan.candidates.len();
            choices.limit_overflow();
            choices.keep_at_home(cx, self.waits.slot + (cx.now - since));
            self.waits_by_choice = choices.plan.candidates.len() < all;
        }
        choices
    }

    /// `None` if no replica has room after all, unless it `must` go.
    fn go(&mut self, cx: &mut Context<'_>, slot: &mut Slot, must: bool) -> Option<Turn> {
        let backend = cx.fleet.backend_with_key(slot.backend).unwrap_or_default();
        if self.probe.is_some_and(|tested| tested.backend != backend) {
            self.give_probe_back(cx);
        }
        // A call that has lost time already is not used to test a replica.
        if self.probe.is_none() && cx.past.failed == 0 && !cx.request.destinations().is_pinned() {
            self.probe = cx.fleet.take_replica_probe(cx.now, cx.request, backend);
        }
        let to = self.probe.unwrap_or(Place { backend, replica: None });
        let seat = cx.fleet.seat(cx.now, cx.request, cx.past.avoids(), to, slot, must)?;
        let reason = placement::reason(cx, &self.choices, backend);
        Some(Turn::Go(placement::place(cx, backend, *slot, seat, reason), self.probe.take()))
    }

    fn give_probe_back(&mut self, cx: &mut Context<'_>) {
        if let Some(tested) = self.probe.take() {
            let (by, report) =
                (SampleSource::of(cx.request, cx.now), Report::Probed(ProbeCost::Nothing));
            cx.fleet.report(cx.now, tested, cx.request.rule(), by, report);
        }
    }

    fn claim(&mut self, cx: &mut Context<'_>) -> Admitted {
        let (request, awaits) = (cx.request, self.choices.plan.awaits);
        let model = awaits.map_or(0, |id| Key::from(request.model_key()) ^ id as u64);
        let mut claim = placement::claim(cx, self.attempt, &self.choices);
        claim.wants.extend(placement::cache(cx, &self.choices));
        let entrant = Entrant {
            claim,
            kind: Key::from(RuleKey::of(&request.rule().name)) ^ model,
            bytes: request.size(),
        };
        if self.claim.as_ref() == Some(&entrant) {
            return Admitted::Queued;
        }
        let admitted = match core::mem::replace(&mut self.has_claimed, true) {
            false => cx.fleet.claim(cx.now, request, &entrant, self.is_new_call),
            true => cx.fleet.claim_again(cx.now, &entrant),
        };
        self.claim = (admitted == Admitted::Queued).then_some(entrant);
        admitted
    }

    /// A fallback that was taken out is tested by a call that would otherwise wait. Nothing else
    /// would bring it back while the preferred backends are full, but healthy.
    fn spare_fallback(&self, cx: &mut Context<'_>) -> Option<BackendId> {
        let is_due = |it: &&View| {
            !it.preferred && it.probe_is_due && it.paused_for.is_zero() && !it.is(Signal::Drained)
        };
        let due = self.choices.views.iter().find(is_due).filter(|_| cx.past.failed == 0)?;
        cx.fleet.refresh_slots();
        let is_full = |view: &View| cx.fleet.in_flight(cx.now, view.key.into()) >= view.slots;
        let mut chosen =
            self.choices.plan.candidates.iter().filter_map(|it| self.choices.view(it.id));
        chosen.all(is_full).then_some(due.id)
    }

    fn switch(&mut self, now: Instant, to: Option<Wait>) {
        match core::mem::replace(&mut self.on, to.map(|wait| (wait, now))) {
            Some((Wait::Backoff, since)) => self.waits.backoff += now - since,
            Some((Wait::Model, since)) => self.waits.model += now - since,
            Some((Wait::Slot, since)) => self.waits.slot += now - since,
            None => {}
        }
    }
}

fn out_of_time(cx: &Context<'_>) -> Option<Fault> {
    let limit = cx.request.total();
    (cx.now >= cx.total_due()).then_some(Fault::TotalTimeout { limit, backend_silent: false })
}
