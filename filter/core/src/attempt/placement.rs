//! Where an attempt may go, and the record of where it went.

use core::time::Duration;
use std::sync::Arc;

use super::Context;
use crate::config::{BackendId, Rule};
use crate::fleet::{Place, Seat};
use crate::names::{Choice, Signal};
use crate::policy::routing::{self, Candidate, Plan, View};
use crate::store::keys::ReplicaKey;
use crate::store::ledger::{CACHED_ON, Claim, ON_REPLICA, Slot, SlotOption};
use crate::time::Instant;

/// Fixed at dispatch, but for the replica: only Envoy can say where the attempt has arrived.
pub struct Placement {
    pub backend: BackendId,
    pub slot: Slot,
    pub seat: Seat,
    /// The host that has it, once Envoy has said.
    pub address: Option<String>,
    /// The rule that chose the backend, and so the one under which this attempt's health counts.
    pub rule: Arc<Rule>,
    pub dispatched: Instant,
    pub reason: Reason,
    /// The backend's own first-token deadline.
    pub own_first_token: Option<Duration>,
    /// The tokens that its replica had to read before its own prompt.
    pub tokens_ahead: u64,
    /// The server had been idle past its `cold_after`.
    pub cold: bool,
}

impl Placement {
    pub fn place(&self) -> Place {
        Place { backend: self.backend, replica: self.seat.replica }
    }
}

/// Why an attempt goes to its backend.
#[derive(Clone, Copy, Debug)]
pub struct Reason {
    pub choice: Choice,
    /// Why the first preferred backend was passed over.
    pub signal: Option<Signal>,
    /// It goes elsewhere than that backend.
    pub moved: bool,
}

/// The backends that a request would take now, best first.
#[derive(Default)]
pub struct Choices {
    pub plan: Plan,
    /// The first preferred backend, and why it should not serve.
    pub home: Option<(BackendId, Option<Signal>)>,
    pub views: Vec<View>,
}

impl Choices {
    pub fn view(&self, id: BackendId) -> Option<&View> {
        self.views.iter().find(|view| view.id == id)
    }

    /// For a call that can wait. Nothing spills to a backend that is being paced, or past one whose
    /// slots are not known yet.
    pub fn limit_overflow(&mut self) {
        let first = self.plan.candidates.first().map(|candidate| candidate.id);
        let is_paced = |id| self.views.iter().any(|view| view.id == id && view.is_paced);
        self.plan.candidates.retain(|it| Some(it.id) == first || !is_paced(it.id));
        let awaits = |it: &&Candidate| self.view(it.id).is_some_and(|view| view.awaits_size);
        if let Some(tier) = self.plan.candidates.iter().filter(awaits).map(|it| it.tier).min() {
            self.plan.candidates.retain(|candidate| candidate.tier <= tier.max(1));
        }
    }

    /// Keeps a call from the fallbacks if it should wait longer for its pool.
    pub fn keep_at_home(&mut self, cx: &Context<'_>, waited: Duration) {
        let best = self.plan.candidates.first().and_then(|candidate| self.view(candidate.id));
        let Some(pool) =
            best.filter(|it| it.preferred && it.names_healthy_replica && it.slots < u32::MAX)
        else {
            return;
        };
        let fallbacks = || self.views.iter().filter(|view| !view.preferred);
        let spilled = fallbacks().map(|view| cx.fleet.in_flight(cx.now, view.key.into())).sum();
        let rule = cx.request.rule();
        let most = (rule.deadlines.queue / 2).min(cx.request.total() / 4);
        let stays = waited < routing::wait_before_spilling(pool, spilled).min(most)
            && cx.fleet.queued(cx.now) < rule.admission.max_queued / 2;
        if stays {
            self.plan.candidates.retain(|it| fallbacks().all(|view| view.id != it.id));
        }
    }
}

pub fn place(
    cx: &Context<'_>,
    backend: BackendId,
    slot: Slot,
    seat: Seat,
    reason: Reason,
) -> Placement {
    let known = cx.fleet.backend(backend);
    let unread = seat.replica.map_or(0, |replica| cx.fleet.unread(cx.now, replica));
    Placement {
        backend,
        slot,
        seat,
        address: None,
        rule: cx.request.rule().clone(),
        dispatched: cx.now,
        reason,
        own_first_token: known.and_then(|it| it.settings().first_token),
        tokens_ahead: unread.saturating_sub(slot.unread()).into(),
        cold: known.is_some_and(|it| it.is_cold(cx.now, seat.replica)),
    }
}

/// The backend that the request reaches if the filter leaves its route alone.
pub fn envoy_route(cx: &mut Context<'_>) -> BackendId {
    cx.request.route().unwrap_or_else(|| cx.fleet.backend_for_cluster("none"))
}

pub fn choices(cx: &mut Context<'_>) -> Choices {
    let mut views = cx.fleet.survey(cx.now, cx.request, cx.past.avoids());
    let (to, first) = (cx.request.destinations(), views.first().copied());
    let mut plan = match first {
        _ if to.are_routed() => routing::plan_after(cx.past, &mut views),
        // With one way to go, only a loading model is worth waiting for.
        Some(view) if view.is(Signal::Loading) => routing::plan(&views),
        _ => Plan::envoy_route(envoy_route(cx)),
    };
    if let Some(name) =
        cx.request.conversation_name().filter(|_| to.prefers_several() && cx.past.failed == 0)
    {
        cx.fleet.refresh_slots();
        plan.follow_conversation(name, &views, |view| cx.fleet.in_flight(cx.now, view.key.into()));
    }
    plan.add_spares(&views);
    let home = first.filter(|view| to.prefers(view.id)).map(|view| (view.id, view.trouble));
    Choices { plan, home, views }
}

/// The least busy preferred backend that is in service, or else the first such fallback.
pub fn as_if_healthy(cx: &mut Context<'_>, choices: &Choices) -> Option<BackendId> {
    let to = cx.request.destinations();
    if to.prefers_several() {
        cx.fleet.refresh_slots();
    }
    let in_service =
        to.all().filter_map(|id| choices.view(id)).filter(|it| !it.is(Signal::Drained));
    let load = |view: &View| {
        if view.preferred { cx.fleet.in_flight(cx.now, view.key.into()) } else { u32::MAX }
    };
    in_service.min_by_key(|view| load(view)).map(|view| view.id)
}

/// The replica that the request must go to, if there is one and it can be sent there.
pub fn maker(cx: &Context<'_>, choices: &Choices) -> Option<ReplicaKey> {
    let (maker, view) = (cx.request.destinations().maker()?, choices.views.first()?);
    cx.fleet.backend(view.id)?.pool().replica(maker).filter(|_| view.is_steered).map(|_| maker)
}

/// What an attempt with these choices asks of the ledger.
pub fn claim(cx: &Context<'_>, attempt: u32, choices: &Choices) -> Claim {
    let (admission, head) = (&cx.request.rule().admission, cx.request.head());
    let option = |candidate: &Candidate| {
        let (backend, view) = (cx.fleet.backend(candidate.id)?, choices.view(candidate.id));
        let limit =
            view.map_or(u32::MAX, |it| if candidate.is_spare { it.spare_slots } else { it.slots });
        let (tier, class_limit) = (candidate.tier, admission.batch_part(limit));
        Some(SlotOption { backend: backend.key().into(), tier, limit, class_limit })
    };
    let mut wants: Vec<_> = choices.plan.candidates.iter().filter_map(option).collect();
    if let (Some(maker), Some(only)) = (maker(cx, choices), choices.plan.candidates.first())
        && let Some(limit) =
            cx.fleet.backend(only.id).and_then(|it| it.settings().max_concurrent_per_replica)
    {
        wants.push(SlotOption {
            backend: maker.into(),
            tier: ON_REPLICA,
            limit,
            class_limit: limit,
        });
    }
    let most_slots = admission.max_per_tenant.filter(|_| head.tenant.is_some());
    Claim {
        attempt,
        since: cx.past.arrived,
        class: head.class,
        tenant: head.share.map(|share| (share.into(), most_slots.unwrap_or(u32::MAX))),
        wants,
    }
}

/// Where a call that finds its pool full would meet its cache.
pub fn cache(cx: &mut Context<'_>, choices: &Choices) -> Option<SlotOption> {
    let view = choices.view(choices.plan.candidates.first()?.id).filter(|it| it.is_steered)?;
    if cx.past.failed > 0 || cx.fleet.in_flight(cx.now, view.key.into()) < view.slots {
        return None;
    }
    let (replica, limit) = cx.fleet.cached_on(cx.now, cx.request, view.id)?;
    Some(SlotOption { backend: replica.into(), tier: CACHED_ON, limit, class_limit: limit })
}

pub fn reason(cx: &Context<'_>, choices: &Choices, id: BackendId) -> Reason {
    let candidate = choices.plan.candidates.iter().find(|candidate| candidate.id == id);
    let choice = candidate.map_or(Choice::Preferred, |candidate| candidate.choice);
    let to = cx.request.destinations();
    match choices.home {
        Some(_) if to.is_pinned() && choice != Choice::Retry => {
            Reason { choice: Choice::State, signal: None, moved: false }
        }
        Some((home, trouble)) if choice != Choice::Retry => {
            let spilled = !to.prefers(id) || choice == Choice::LeastBad;
            let signal = trouble.or((spilled && choice != Choice::Probe).then_some(Signal::Full));
            Reason { choice, signal, moved: id != home && signal.is_some() }
        }
        _ => Reason { choice, signal: None, moved: false },
    }
}
