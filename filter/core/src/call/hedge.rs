//! When a second attempt starts beside one whose first token is late, and where.
//!
//! A server finishes a prefill that was cancelled, so each hedge costs a whole one. That is why they
//! have a budget, and go only where there is room.

use core::time::Duration;

use super::next_attempt;
use crate::attempt::Context;
use crate::attempt::fault::Fault;
use crate::attempt::life::Attempt;
use crate::config::HedgeAfter;
use crate::names::{Choice, Class, ReplicaChoice, Verdict};
use crate::request::Request;
use crate::store::calls::CallRecord;
use crate::time::Instant;

/// A probe is hedged after this, if no backend of its call has a usual first token.
const UNMEASURED: Duration = Duration::from_millis(250);

/// The least time between two looks for a target.
const LOOK: Duration = Duration::from_millis(50);

/// Two attempts of a call that has state could both change it.
pub fn is_wanted(request: &Request) -> bool {
    request.rule().hedge.after != HedgeAfter::Off
        && request.head().class != Class::Batch
        && request.refers_to().next().is_none()
        && !request.is_background()
}

/// When an attempt that has just been dispatched is to be hedged, if ever.
pub fn due(cx: &Context<'_>, attempt: &Attempt) -> Option<Instant> {
    let placement = attempt.placement().filter(|_| is_wanted(cx.request))?;
    let (waits, tokens) = (cx.fleet.first_tokens(), cx.request.estimated_input());
    let after = match cx.request.rule().hedge.after {
        HedgeAfter::Fixed(after) => Some(after),
        _ if placement.cold || cx.request.may_reason_unseen() => None,
        _ => {
            let backend = cx.fleet.backend(placement.backend)?;
            let tail = waits.tail(placement.backend, tokens);
            let prefill = backend.longest_prefill(&placement.rule, tokens + placement.tokens_ahead);
            tail.or_else(|| backend.first_token_patience(&placement.rule, tokens))
                .map(|usual| usual.max(prefill))
        }
    };
    // A target that has recovered gets this head start, and so wins.
    let early = is_probe(attempt).then(|| {
        let usual = cx.request.destinations().all().filter_map(|id| waits.median(id, tokens));
        usual.min().unwrap_or(UNMEASURED)
    });
    Some(placement.dispatched + after.into_iter().chain(early).min()?)
}

fn is_probe(attempt: &Attempt) -> bool {
    attempt.placement().is_some_and(|it| {
        it.reason.choice == Choice::Probe || it.seat.choice == ReplicaChoice::Probe
    })
}

/// The history from which a hedge starts now; or when to ask again. Probes are rare, and their
/// callers have not asked for the risk, so their hedges are free.
pub fn start(cx: &mut Context<'_>, late: &Attempt) -> Result<CallRecord, Instant> {
    let next = next_attempt::beside(cx, late, is_probe(late))
        .filter(|_| is_probe(late) || cx.fleet.spend_hedge(cx.now, cx.request));
    let Some(next) = next else { return Err(cx.now + LOOK.max(waited(late, cx.now) / 4)) };
    let mut past = cx.past.clone();
    past.tried.extend(next.tried);
    past.barred.extend(next.barred);
    (past.verdict, past.next, past.not_before) = (Some(Verdict::Failover), next.key, cx.now);
    past.failed += 1;
    Ok(past)
}

/// Notes how long a first token has taken, for the hedges to come.
pub fn learn(cx: &mut Context<'_>, attempt: &Attempt) {
    let Some(placement) = attempt.placement().filter(|it| !it.cold) else { return };
    if is_wanted(cx.request) && attempt.answer().is_some_and(|it| it.has_first_token()) {
        let (tokens, wait) = (cx.request.estimated_input(), waited(attempt, cx.now));
        cx.fleet.first_tokens_mut().add(placement.backend, tokens, wait);
    }
}

/// What a loser has against it, if it has waited twice as long as the winner, and as is usual.
pub fn loser_fault(cx: &Context<'_>, loser: &Attempt, winner_waited: Duration) -> Option<Fault> {
    let placement = loser.placement().filter(|it| !it.cold)?;
    let usual = cx.fleet.first_tokens().median(placement.backend, cx.request.estimated_input());
    let waited = waited(loser, cx.now);
    let is_overdue = waited >= winner_waited.max(usual.unwrap_or_default()) * 2;
    (is_overdue && !cx.request.may_reason_unseen()).then_some(Fault::FirstTokenTimeout(waited))
}

pub fn waited(attempt: &Attempt, now: Instant) -> Duration {
    attempt.placement().map(|placement| now - placement.dispatched).unwrap_or_default()
}
