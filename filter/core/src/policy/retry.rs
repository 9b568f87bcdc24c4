//! Whether a failed attempt is followed by another, where, and when.
//!
//! A blind retry doubles the load on a server that is struggling already. So a retry must be able
//! to cure the fault, fit the time that is left, and be within the limits.

use core::cmp::Reverse;
use core::time::Duration;

use super::routing::{Rank, View};
use crate::config::{BackendId, Retry};
use crate::names::{Cause, Signal, Verdict};
use crate::sorting::sort_by_key;
use crate::time::from_ms;

/// What a whole answer is taken to need when no backend has been measured.
const UNMEASURED: Duration = Duration::from_secs(1);

/// What another attempt needs if it is not to meet the same fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cure {
    /// No other attempt could do better.
    None,
    /// The fault may pass by itself, so any backend will do.
    AnyBackend,
    /// Another backend, which is expected to meet the first-token deadline.
    FasterBackend,
    /// A backend with another model, whose context may be longer.
    OtherModel,
    /// Another backend, which has a key of its own.
    OtherKey,
    /// Another backend, or the same one once it has loaded its model.
    LoadedModel,
}

/// A backend that the retry could go to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target {
    pub view: View,
    /// It is the backend that has just failed. In a pool, that stands for the replicas that were tried.
    pub same: bool,
    /// It stands for that pool's other replicas.
    pub sibling: bool,
    /// They may well fail too: others have, or the retry cannot be kept from the one that did.
    pub doubtful: bool,
    pub tried: bool,
    /// This call must not go there: it missed the first token, or has too short a context.
    pub barred: bool,
    pub has_slot: bool,
    /// It would continue an answer that another model has begun.
    pub changes_model: bool,
    /// Its first-token deadline, and its expected first token, for this input size.
    pub first_token_limit: Duration,
    pub first_token_ms: Option<f64>,
    pub generation_ms: Option<f64>,
}

/// The failed attempt, in its call.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub cure: Cure,
    pub retry_after: Option<Duration>,
    /// Failed attempts, this one included.
    pub failed: u32,
    pub failed_over: bool,
    pub cause: Option<Cause>,
    /// What remains of `total`.
    pub remaining: Duration,
    /// The backend is loading, and `model_load` has not run out.
    pub may_await_model: bool,
    /// Random, from 0 to 1.
    pub jitter: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decision {
    pub verdict: Verdict,
    pub next: Option<BackendId>,
    pub wait: Duration,
}

impl From<Verdict> for Decision {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, next: None, wait: Duration::ZERO }
    }
}

/// The wait before going back to a backend: between half and all of a span that doubles.
pub fn backoff(base: Duration, failed: u32, jitter: f64) -> Duration {
    let span = base.saturating_mul(1 << failed.saturating_sub(1).min(6));
    from_ms(crate::time::to_ms(span) * (0.5 + jitter / 2.0))
}

/// `pay` draws on the retry budget, and is called only for a retry that needs nothing else.
pub fn decide(
    rule: &Retry,
    case: &Case,
    targets: &[Target],
    pay: impl FnOnce() -> bool,
) -> Decision {
    if case.cure == Cure::None {
        return Verdict::NotRetriable.into();
    }
    let decision = retry_now(rule, case, targets, pay);
    if decision.verdict.retries() || !case.may_await_model || rule.max_attempts == 1 {
        return decision;
    }
    Verdict::AwaitModel.into()
}

fn retry_now(
    rule: &Retry,
    case: &Case,
    targets: &[Target],
    pay: impl FnOnce() -> bool,
) -> Decision {
    if case.failed >= rule.max_attempts {
        return Verdict::MaxAttempts.into();
    }
    let with_rank = |target| Some((rank(rule, case, target)?, target));
    let mut ranked: Vec<_> = targets.iter().filter_map(with_rank).collect();
    let last_served =
        |target: &Target| target.view.last_served.filter(|_| target.view.rank() == Rank::Dead);
    sort_by_key(&mut ranked, |(rank, target)| (*rank, Reverse(last_served(target))));
    if ranked.is_empty() {
        return Verdict::NoBackend.into();
    }
    let failed = targets.iter().find(|target| target.same).copied().unwrap_or_default();
    let mut fitting = ranked.into_iter().filter_map(|(_, target)| {
        let paused_for = target.view.paused_for;
        let asked = if target.same { case.retry_after.unwrap_or(paused_for) } else { paused_for };
        let backoff = backoff(rule.backoff, case.failed, case.jitter);
        let wait = if target.same || target.tried { asked.max(backoff) } else { asked };
        let first_token = target.first_token_ms.or(failed.first_token_ms);
        let answer = match (first_token, target.generation_ms.or(failed.generation_ms)) {
            (None, None) => UNMEASURED,
            (first, rest) => from_ms(first.unwrap_or(0.0) + rest.unwrap_or(0.0)),
        };
        let fits = asked <= rule.max_wait && wait.saturating_add(answer) <= case.remaining;
        fits.then_some((target, wait))
    });
    let Some((target, wait)) = fitting.next() else { return Verdict::DoesNotFit.into() };
    // Without this exemption, an outage of one backend would use up the budget at once.
    // A pool's replicas tend to fail together, so having tried a sibling does not forfeit it.
    let has_left_backend = targets.iter().any(|other| other.tried && !other.same);
    let is_first = !case.failed_over || (!target.sibling && !has_left_backend);
    // A sibling with no free slot gets the call only once it has one.
    let has_room = target.view.trouble.is_none() && (target.has_slot || target.sibling);
    let exempt = match case.cause {
        _ if target.same => false,
        // No work was done, so the retry adds no load.
        Some(Cause::Refused | Cause::Throttled | Cause::KeyRejected) => true,
        // In a rolling restart, a call may lose one replica after another.
        Some(Cause::Connection) if target.sibling => has_room,
        _ => is_first && has_room,
    };
    if !exempt && !pay() {
        return Verdict::BudgetExhausted.into();
    }
    let verdict = match (target.same, target.sibling) {
        (true, _) => Verdict::SameBackend,
        (_, true) => Verdict::Sibling,
        _ => Verdict::Failover,
    };
    Decision { verdict, next: Some(target.view.id), wait }
}

/// Where a hedge goes: to a healthy target that has room and is expected in time, a sibling first.
///
/// When the healthy siblings are all full, the pool is slow because it is busy, and the fallbacks are
/// needed for the calls that have no slot at all. Only a probe, which is in real doubt, may go there.
pub fn hedge_target(targets: &[Target], is_probe: bool) -> Option<&Target> {
    let stays = !is_probe && targets.iter().any(|it| it.sibling && it.view.trouble.is_none());
    let is_fit = |target: &&Target| {
        let is_ready = target.view.trouble.is_none() && target.view.paused_for.is_zero();
        is_ready && target.has_slot && !target.barred && !target.tried && !would_miss(target)
    };
    targets
        .iter()
        .filter(is_fit)
        .filter(|it| it.sibling || !stays)
        .min_by_key(|target| !target.sibling)
}

fn would_miss(target: &Target) -> bool {
    target.first_token_ms.is_some_and(|ms| from_ms(ms) > target.first_token_limit)
}

/// Lower goes first. `None` for a backend that cannot cure the fault.
fn rank(rule: &Retry, case: &Case, target: &Target) -> Option<u8> {
    let view = &target.view;
    let loading = case.cure == Cure::LoadedModel;
    if target.barred
        || (would_miss(target) && case.cure == Cure::FasterBackend)
        || (loading && target.same)
        || matches!(view.trouble, Some(Signal::Drained | Signal::Loading | Signal::KeyRejected))
    {
        return None;
    }
    let failing = view.rank() == Rank::Dead;
    // The last attempt is not spent on a doubtful sibling while a healthy backend could serve it.
    let is_last = case.failed + 1 >= rule.max_attempts;
    let is_good_sibling = target.sibling && view.trouble.is_none() && !(target.doubtful && is_last);
    Some(match (target.same, target.tried) {
        // Waiting for the model is better than a backend that is known to fail.
        _ if failing && case.may_await_model => return None,
        _ if failing => 6 + u8::from(target.same),
        // If the pool stays full, the retry spills from there as any call does.
        _ if is_good_sibling && (target.has_slot || !is_last) => 0,
        (true, _) if rule.same_backend_first && case.failed == 1 => 0,
        (false, false) if view.trouble.is_none() && !target.changes_model => {
            1 + u8::from(target.sibling || !target.has_slot)
        }
        (false, false) if view.trouble.is_none() || view.is_slow() => 3,
        (true, _) => 4,
        (false, _) => 5,
    })
}
