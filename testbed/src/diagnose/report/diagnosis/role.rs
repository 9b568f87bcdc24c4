//! Ties the diagnosis to the incidents, so that an effect is not named as the cause.

use serde::Serialize;
use tokenclock_core::telemetry::timeline::Timeline;

use super::Case;
use super::cause::{Blame, Cause};
use crate::diagnose::report::attempt::Attempt;
use crate::diagnose::report::incident::{Incident, Incidents, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// This is the trouble with which the incident began.
    Origin,
    Effect,
}

/// The incident that most of a finding's attempts belong to.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Link {
    pub number: usize,
    pub role: Role,
}

/// Attempts pile up on a server that stands still, so each of them alone looks queued, cold or
/// stalled. Only the incident shows that they were not.
pub fn blame_standstill(t: &Timeline, blames: &mut Vec<Blame>, incidents: &Incidents) {
    use Cause::*;
    if !incidents.list.iter().any(|it| it.kind == Kind::StoppedAnswering && it.began_with(t)) {
        return;
    }
    let is_wait = |cause| match cause {
        LateFirstToken | BackendQueue | SlowPrefill | SlowWholeCall | Stalls => true,
        ColdStart => t.cold_start != Some(true) && t.model_load_ms.is_none(),
        _ => false,
    };
    let waits = blames.extract_if(.., |blame| is_wait(blame.cause)).map(|blame| blame.lost_ms);
    let unanswered = t.unanswered_ms.filter(|_| t.timed_out());
    if let Some(lost_ms) = waits.reduce(|a, b| a + b).or(unanswered) {
        // Its uneven tokens come from the others that were let go with it.
        blames.retain(|blame| !matches!(blame.cause, PrefillContention | SlowTokens));
        blames.insert(0, Blame { cause: StoppedAnswering, lost_ms });
    }
}

pub fn link(cause: Cause, affected: &[&Case], incidents: &Incidents) -> Option<Link> {
    let count =
        |test: &dyn Fn(&Timeline) -> bool| affected.iter().filter(|it| test(it.attempt)).count();
    if 2 * count(&|t| incidents.list.iter().any(|it| it.reached(t))) <= affected.len() {
        return None;
    }
    let reached = |incident: &Incident| count(&|t| incident.reached(t));
    let incident = incidents.list.iter().max_by_key(|incident| reached(incident))?;
    let is_origin = shows_as(incident.kind, cause)
        && 2 * count(&|t| incident.began_with(t)) > reached(incident);
    Some(Link {
        number: incident.number,
        role: if is_origin { Role::Origin } else { Role::Effect },
    })
}

fn shows_as(kind: Kind, cause: Cause) -> bool {
    use Cause::*;
    let late = matches!(cause, BackendQueue | LateFirstToken | SlowPrefill | SlowWholeCall);
    let slow = matches!(cause, PrefillContention | DecodeContention | SlowTokens | SlowWholeCall);
    match kind {
        Kind::StoppedAnswering => cause == StoppedAnswering,
        Kind::Errors | Kind::Throttled | Kind::RejectedRequests => {
            matches!(cause, Retries | BrokenAnswers | Failures)
        }
        Kind::Loading => cause == ColdStart,
        Kind::BurstOfCalls | Kind::PassedOver => late || slow || cause == FilterQueue,
        Kind::FilterQueue => cause == FilterQueue,
        Kind::LateFirstToken => late || cause == ColdStart,
        Kind::SlowTokens => slow,
    }
}
