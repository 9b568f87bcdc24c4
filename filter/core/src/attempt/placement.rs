//! Where an attempt may go, and the record of where it went.

use core::time::Duration;
use std::sync::Arc;

use super::Context;
use crate::config::{BackendId, Rule};
use crate::names::{Choice, Signal};
use crate::policy::routing::{self, Candidate, Plan};
use crate::store::ledger::{Claim, Slot, SlotOption};
use crate::time::Instant;

/// Fixed at dispatch.
pub struct Placement {
    pub backend: BackendId,
    pub slot: Slot,
    /// The rule that chose the backend, and so the one under which this attempt's health counts.
    pub rule: Arc<Rule>,
    pub dispatched: Instant,
    pub reason: Reason,
    /// The backend's own first-token deadline.
    pub own_first_token: Option<Duration>,
    /// The backend had been idle past its `cold_after`.
    pub cold: bool,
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
pub struct Choices {
    pub plan: Plan,
    /// The first preferred backend, and why it should not serve.
    pub home: Option<(BackendId, Option<Signal>)>,
}

pub fn place(cx: &Context<'_>, backend: BackendId, slot: Slot, reason: Reason) -> Placement {
    let known = cx.fleet.backend(backend);
    Placement {
        backend,
        slot,
        rule: cx.request.rule().clone(),
        dispatched: cx.now,
        reason,
        own_first_token: known.and_then(|it| it.settings().first_token),
        cold: known.is_some_and(|it| it.is_cold(cx.now)),
    }
}

/// The backend that the request reaches if the filter leaves its route alone.
pub fn envoy_route(cx: &mut Context<'_>) -> BackendId {
    cx.request.route().unwrap_or_else(|| cx.fleet.backend_for_cluster("none"))
}

pub fn choices(cx: &mut Context<'_>) -> Choices {
    let views = cx.fleet.survey(cx.now, cx.request);
    if cx.request.destinations().are_routed() {
        let home = views.first().map(|view| (view.id, view.trouble));
        return Choices { plan: routing::plan_after(cx.past, views), home };
    }
    // With one way to go, only a loading model is worth waiting for.
    let loading = views.first().is_some_and(|view| view.is(Signal::Loading));
    let plan = if loading { routing::plan(&views) } else { Plan::envoy_route(envoy_route(cx)) };
    Choices { plan, home: None }
}

/// What an attempt with these candidates asks of the ledger.
pub fn claim(cx: &Context<'_>, attempt: u32, candidates: &[Candidate]) -> Claim {
    let (admission, head) = (&cx.request.rule().admission, cx.request.head());
    let option = |candidate: &Candidate| {
        let backend = cx.fleet.backend(candidate.id)?;
        let (limit, tier) = (backend.slots(), candidate.tier);
        let class_limit = admission.batch_part(limit);
        Some(SlotOption { backend: backend.key().into(), tier, limit, class_limit })
    };
    Claim {
        attempt,
        since: cx.past.arrived,
        class: head.class,
        tenant: head.tenant.map(Into::into).zip(admission.max_per_tenant),
        wants: candidates.iter().filter_map(option).collect(),
    }
}

pub fn reason(cx: &Context<'_>, choices: &Choices, id: BackendId) -> Reason {
    let candidate = choices.plan.candidates.iter().find(|candidate| candidate.id == id);
    let choice = candidate.map_or(Choice::Preferred, |candidate| candidate.choice);
    match choices.home {
        Some((home, trouble)) if choice != Choice::Retry => {
            let spilled = !cx.request.destinations().prefers(id) || choice == Choice::LeastBad;
            let signal = trouble.or((spilled && choice != Choice::Probe).then_some(Signal::Full));
            Reason { choice, signal, moved: id != home && signal.is_some() }
        }
        _ => Reason { choice, signal: None, moved: false },
    }
}
