//! Ties the diagnosis to the incidents, so that an effect is not named as the cause.

use serde::Serialize;
use tokenclock_core::telemetry::timeline::{Timeline, round};

use super::FEWEST;
use super::cause::{Blame, Cause};
use super::evidence::Evidence;
use crate::diagnose::report::attempt::Attempt;
use crate::diagnose::report::incident::{Incident, Incidents, Kind};

/// A cause belongs to an incident if it is this many times as common there as elsewhere.
const LEAST_RISE: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// This is the trouble with which the incident began.
    Origin,
    Effect,
}

/// The incident that a finding belongs to.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Link {
    pub number: usize,
    pub role: Role,
    /// The share of the finding's attempts that were part of the incident.
    pub share: f64,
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

/// None for a cause that was about as common at other times.
pub fn link(cause: Cause, evidence: &Evidence, incidents: &Incidents) -> Option<Link> {
    let (affected, others) = (&evidence.affected, &evidence.others);
    // How many of the affected attempts pass the test, if the cause is concentrated in those that do.
    let concentrated = |test: &dyn Fn(&Timeline) -> bool| {
        let [hit, spared] =
            [affected, others].map(|it| it.iter().filter(|it| test(it.attempt)).count());
        let (hit_elsewhere, spared_elsewhere) = (affected.len() - hit, others.len() - spared);
        let share = |hit: usize, spared: usize| hit as f64 / (hit + spared).max(1) as f64;
        let rises = share(hit, spared) >= LEAST_RISE * share(hit_elsewhere, spared_elsewhere);
        if rises { hit } else { 0 }
    };
    let link = |incident: &Incident, role, hit: usize| Link {
        number: incident.number,
        role,
        share: round(hit as f64 / affected.len() as f64),
    };
    let began_so =
        |it: &&Incident| shows_as(it.kind, cause) && concentrated(&|t| it.began_with(t)) >= FEWEST;
    if let Some(incident) = incidents.worst_first().into_iter().find(began_so) {
        return Some(link(incident, Role::Origin, concentrated(&|t| incident.began_with(t))));
    }
    if 2 * concentrated(&|t| incidents.list.iter().any(|it| it.reached(t))) <= affected.len() {
        return None;
    }
    let reached = |it: &&Incident| affected.iter().filter(|case| it.reached(case.attempt)).count();
    let incident = incidents.list.iter().max_by_key(reached)?;
    Some(link(incident, Role::Effect, reached(&incident)))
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
