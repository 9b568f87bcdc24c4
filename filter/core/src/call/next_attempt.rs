//! Asks the retry policy what is to follow a failed attempt, with snapshots of the call and the fleet.

use core::time::Duration;

use crate::attempt::Context;
use crate::attempt::fault::Fault;
use crate::attempt::life::Attempt;
use crate::config::{BackendId, Retry};
use crate::names::{Cause, Continuation, Verdict};
use crate::policy::retry::{self, Case, Cure, Decision, Target};
use crate::policy::routing::View;
use crate::relay::Methods;
use crate::store::keys::Key;

/// What is to follow, and what the call must remember.
pub struct Next {
    pub decision: Decision,
    /// The key of the backend that the decision names.
    pub key: Option<Key>,
    /// The backend and the replica that have failed, and those that the call must not go to again.
    pub tried: Vec<Key>,
    pub barred: Vec<Key>,
}

impl From<Verdict> for Next {
    fn from(verdict: Verdict) -> Self {
        Self { decision: verdict.into(), key: None, tried: Vec::new(), barred: Vec::new() }
    }
}

/// How a retry that is not exempt from the retry budget gets paid for.
#[derive(Clone, Copy)]
pub enum Payment {
    FromBudget,
    /// The retry will not really happen.
    Waived,
    /// Only an exempt retry will do.
    Refused,
}

/// What the call allows.
#[derive(Clone, Copy)]
pub struct Terms {
    /// The verdict, where the call leaves no choice: `Committed`, or `Hedged`.
    pub fixed: Option<Verdict>,
    /// The next attempt must continue the answer, by one of these.
    pub methods: Option<Methods>,
    pub has_front_hop: bool,
    pub payment: Payment,
}

/// Also gives the fault to tell the client of, which is another if the wait for a model has run out
/// with this one.
pub fn after(cx: &mut Context<'_>, failed: &Attempt, fault: Fault, terms: Terms) -> (Next, Fault) {
    match terms.fixed {
        None => {}
        Some(Verdict::Hedged) => {
            let targets = targets(cx, failed, fault.cure(), None);
            return (remember(failed, &targets, Verdict::Hedged.into()), fault);
        }
        Some(verdict) => return (verdict.into(), fault),
    }
    if matches!(fault, Fault::TotalTimeout { .. }) {
        return (Verdict::DoesNotFit.into(), fault);
    }
    // The backend goes on with a background call that it has taken, whatever becomes of the stream.
    if cx.request.is_background()
        && !matches!(fault.cause(), Some(Cause::Refused | Cause::Loading | Cause::KeyRejected))
    {
        return (Verdict::NotRetriable.into(), fault);
    }
    let is_loading = fault.cure() == Cure::LoadedModel;
    let may_await_model = is_loading && !failed.has_outwaited_model(cx);
    let next = decide(cx, failed, &fault, may_await_model, terms);
    if is_loading && !may_await_model && !next.decision.verdict.retries() {
        return (next, Fault::ModelLoadTimeout(cx.request.rule().deadlines.model_load));
    }
    (next, fault)
}

/// The verdict if the attempt missed its first token now, without drawing on the retry budget.
pub fn preview_retry(cx: &mut Context<'_>, attempt: &Attempt, has_front_hop: bool) -> Verdict {
    if cx.request.is_background() || cx.past.failed_over {
        return Verdict::NotRetriable;
    }
    let terms = Terms { fixed: None, methods: None, has_front_hop, payment: Payment::Refused };
    let missed = Fault::FirstTokenTimeout(Duration::ZERO);
    decide(cx, attempt, &missed, false, terms).decision.verdict
}

/// Where a hedge beside this attempt could go now.
pub fn beside(cx: &mut Context<'_>, late: &Attempt, is_probe: bool) -> Option<Next> {
    let targets = targets(cx, late, Cure::FasterBackend, None);
    let next = Some(retry::hedge_target(&targets, is_probe)?.view.id);
    Some(remember(late, &targets, Decision { next, ..Verdict::Failover.into() }))
}

fn decide(
    cx: &mut Context<'_>,
    failed: &Attempt,
    fault: &Fault,
    may_await_model: bool,
    terms: Terms,
) -> Next {
    let (cure, cause) = (fault.cure(), fault.cause());
    let written = cx.request.rule().retry;
    let settings = if terms.has_front_hop { written } else { Retry { max_attempts: 1, ..written } };
    let targets = targets(cx, failed, cure, terms.methods);
    let case = Case {
        cure,
        retry_after: failed.answer().and_then(|answer| answer.head().retry_after),
        failed: cx.past.failed + 1,
        failed_over: cx.past.failed_over,
        cause,
        remaining: cx.total_due() - cx.now,
        may_await_model,
        jitter: cx.random.f64(),
    };
    let pay = || match terms.payment {
        Payment::FromBudget => cx.fleet.spend_retry(cx.now, cx.request),
        Payment::Waived => true,
        Payment::Refused => false,
    };
    remember(failed, &targets, retry::decide(&settings, &case, &targets, pay))
}

pub fn replica_of(attempt: &Attempt) -> Option<Key> {
    attempt.placement()?.seat.replica.map(Key::from)
}

fn remember(failed: &Attempt, targets: &[Target], decision: Decision) -> Next {
    let replica = replica_of(failed);
    let keys = |holds: &dyn Fn(&Target) -> bool| {
        targets.iter().filter(|it| holds(it)).map(|it| Key::from(it.view.key)).collect::<Vec<_>>()
    };
    let key = keys(&|it| Some(it.view.id) == decision.next).first().copied();
    let has_sibling = targets.iter().any(|target| target.sibling && !target.barred);
    let (mut tried, mut barred) =
        (keys(&|it| it.same), keys(&|it| it.barred && !(it.same && has_sibling)));
    tried.extend(replica);
    barred.extend(replica.filter(|_| targets.iter().any(|target| target.same && target.barred)));
    Next { decision, key, tried, barred }
}

/// A pool that has failed is two targets: its other replicas, and those that the call has tried.
fn targets(
    cx: &mut Context<'_>,
    failed: &Attempt,
    cure: Cure,
    methods: Option<Methods>,
) -> Vec<Target> {
    let replica = replica_of(failed);
    let tried: Vec<Key> = cx.past.tried.iter().copied().chain(replica).collect();
    cx.fleet.refresh_slots();
    let mut targets = Vec::new();
    for mut view in cx.fleet.survey(cx.now, cx.request, &tried) {
        let same = Some(view.id) == failed.backend();
        if same && replica.is_some() && view.has_siblings {
            let others_failed = cx.past.has_tried(view.key)
                && (!view.names_healthy_replica
                    || replica.is_some_and(|it| !cx.past.tried.contains(&it)));
            let doubtful = view.has_open_failure || others_failed;
            let sibling = target(cx, failed, cure, methods, view, false);
            targets.extend(sibling.map(|it| Target {
                sibling: true,
                doubtful,
                tried: false,
                ..it
            }));
            view = cx.fleet.view(cx.now, cx.request, view.id, &cx.past.barred).unwrap_or(view);
        }
        targets.extend(target(cx, failed, cure, methods, view, same));
    }
    targets
}

fn target(
    cx: &Context<'_>,
    failed: &Attempt,
    cure: Cure,
    methods: Option<Methods>,
    view: View,
    same: bool,
) -> Option<Target> {
    let has_slot = cx.fleet.in_flight(cx.now, view.key.into()) < view.slots && !view.is_paced;
    let (backend, rule) = (cx.fleet.backend(view.id)?, cx.request.rule());
    let model_on = |id: Option<BackendId>| {
        id.and_then(|id| cx.fleet.backend(id)?.settings().model.as_deref()).or(cx.request.model())
    };
    let is_same_model = model_on(Some(view.id)) == model_on(failed.backend());
    let cannot_continue = methods.is_some_and(|methods| {
        methods.of(backend.settings()).is_none_or(|it| it == Continuation::Replay && !is_same_model)
    });
    let would_fail_again = match cure {
        Cure::OtherModel => is_same_model,
        // Real servers finish an abandoned prefill, so a second would only wait behind it.
        Cure::FasterBackend => same,
        Cure::OtherKey => Some(view.id) == failed.backend(),
        _ => {
            Some(view.id) == failed.backend()
                && failed.answer().is_some_and(|answer| answer.head().declines_retry)
        }
    };
    let (health, estimate) = (backend.health_under(rule), cx.request.estimated_input());
    let own_first_token = backend.settings().first_token;
    Some(Target {
        view,
        same,
        sibling: false,
        doubtful: false,
        tried: same || !view.is_new_to(cx.past),
        barred: would_fail_again || cannot_continue || cx.past.bars(view.key),
        has_slot,
        changes_model: methods.is_some() && !is_same_model,
        first_token_limit: rule.deadlines.first_token_for(failed.input_tokens(), own_first_token),
        first_token_ms: health.and_then(|it| it.expected_first_token_ms(cx.now, estimate)),
        generation_ms: health.and_then(|it| it.generation_ms()),
    })
}
