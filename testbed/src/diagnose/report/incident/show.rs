//! The words for incidents.

use std::collections::BTreeSet;

use super::{Incident, Incidents, Kind, Spread};
use crate::diagnose::report::clock::Clock;
use crate::diagnose::report::clock::symptom::Symptom;
use crate::diagnose::report::clock::zone::{Moment, Zone};
use crate::diagnose::report::format::{self, count, counted, share};
use crate::diagnose::report::render::Block;

const MOST_REPLICAS_NAMED: usize = 3;

impl Kind {
    fn words(self) -> &'static str {
        match self {
            Self::StoppedAnswering => "stopped answering",
            Self::Errors => "began to fail",
            Self::Throttled => "began to throttle calls",
            Self::Loading => "had to load its model",
            Self::RejectedRequests => "had its requests rejected",
            Self::BurstOfCalls => "got a burst of calls",
            Self::FilterQueue => "had calls queue in the filter",
            Self::LateFirstToken => "got slow to a first token",
            Self::SlowTokens => "got slow between tokens",
            Self::PassedOver => "lost its calls to a fallback",
        }
    }

    pub(super) fn next_check(self) -> &'static str {
        match self {
            Self::StoppedAnswering => {
                "Look in that server's log and its node's events, at the time it began, for a \
                 hung or paused process, a GPU fault or a lost network."
            }
            Self::Errors => {
                "Look in that server's log, at the time it began, for a crash, a restart or a \
                 deployment. `--request ID` gives one call's status and cause."
            }
            Self::Throttled => "Check the account's rate limits, and who else shares them.",
            Self::Loading => "Look for a restart or a scale from zero at the time it began.",
            Self::RejectedRequests => {
                "The requests were found at fault, not the server. Look for a change in a client, \
                 in the rules or in the server's limits at the time it began."
            }
            Self::BurstOfCalls => {
                "Find who sent them. Limit them with `max_per_tenant`, send them as `batch`, or \
                 add capacity."
            }
            Self::FilterQueue => {
                "See whether answers got longer and kept their slots, or `max_concurrent` changed."
            }
            Self::LateFirstToken | Self::SlowTokens => {
                "Check that server's running and waiting requests for traffic that this log \
                 lacks, and its GPU for throttling."
            }
            Self::PassedOver => {
                "Envoy's log has a line for each change of the backend's state, with the reason."
            }
        }
    }
}

fn backend(name: Option<&str>) -> String {
    name.map_or("an unnamed backend".into(), |name| format!("backend {}", format::name(name)))
}

/// Such as `replica 10.0.0.2:80 of backend a stopped answering`.
pub(super) fn title(
    kind: Kind,
    name: Option<&str>,
    replicas: &BTreeSet<String>,
    is_part: bool,
) -> String {
    let named: Vec<_> =
        replicas.iter().take(MOST_REPLICAS_NAMED).map(|it| format::name(it)).collect();
    let part = match replicas.len() {
        0 if is_part => "part of ".into(),
        0 => String::new(),
        1 => format!("replica {} of ", named[0]),
        all if all == named.len() => format!("replicas {} of ", named.join(", ")),
        all => format!("replicas {} and {} more of ", named.join(", "), all - named.len()),
    };
    format!("{part}{} {}", backend(name), kind.words())
}

/// The worst `most` in full, after a list of all if there are several.
pub fn blocks(incidents: &Incidents, clock: &Clock, zone: &Zone, most: usize) -> Vec<Block> {
    let (mut blocks, asked) = (vec![Block::heading("What happened")], clock.asked);
    if clock.whole_span().is_none() {
        blocks.push(Block::Text(
            "These timelines have no start times, so there is no telling.".into(),
        ));
        return blocks;
    }
    blocks.extend(incidents.worst_first().into_iter().take(most).map(|it| card(it, zone)));
    if incidents.list.is_empty() {
        let when = asked.map(|asked| format!(" from {}", zone.span(asked.from, asked.until)));
        blocks.push(Block::Text(format!(
            "No incident{}: at no time were failures, slow attempts or fallbacks clearly more \
             common than in the rest of the log.",
            when.unwrap_or_default()
        )));
    } else if incidents.list.len() > 1 {
        let row = |it: &Incident| {
            vec![
                format!("#{} {}", it.number, it.title),
                zone.date_and_time(it.began),
                lasted(it),
                count(it.impact.failed_calls),
            ]
        };
        let header = ["incident", &format!("began, {zone}"), "lasted", "failed"];
        blocks.push(Block::table(&header, incidents.list.iter().map(row)));
    }
    if let Some(at) = asked.and_then(|asked| asked.at).filter(|_| !incidents.list.is_empty()) {
        blocks.push(Block::Text(state_at(at, incidents, zone)));
    }
    if incidents.left_out > 0 {
        let which = if asked.is_some() { "outside this span or smaller" } else { "all smaller" };
        let others = counted(incidents.left_out as u64, "other incident");
        blocks.push(Block::Text(format!("The log has {others}, {which}.")));
    }
    blocks
}

fn lasted(incident: &Incident) -> String {
    format::time((incident.ended.0 - incident.began.0) as f64)
}

fn state_at(at: Moment, incidents: &Incidents, zone: &Zone) -> String {
    let state = |it: &Incident| {
        let apart = |ms: u64| format::time(ms as f64);
        let state = match at {
            _ if at < it.began => format!("began {} later", apart(it.began.0 - at.0)),
            _ if at <= it.ended => "was under way".into(),
            _ if at <= it.settled => "had ended, but its effects had not".into(),
            _ => format!("had been over for {}", apart(at.0 - it.settled.0)),
        };
        format!("incident {} {state}", it.number)
    };
    let states: Vec<_> = incidents.list.iter().map(state).collect();
    format!("At {} {zone}: {}.", zone.date_and_time(at), states.join("; "))
}

fn card(incident: &Incident, zone: &Zone) -> Block {
    let time = |moment| zone.time_after(incident.began, moment);
    let mut began = format!("{} {zone}", zone.date_and_time(incident.began));
    if !incident.well_before {
        began += ", or earlier: the log does not show it well before that.";
    }
    let ended = if incident.well_after {
        format!("{}, after {}", time(incident.ended), lasted(incident))
    } else {
        format!("Not in this log. Its last sign is at {}.", time(incident.ended))
    };
    let mut facts =
        vec![("Began", began), ("Ended", ended), ("Evidence", incident.evidence.clone())];
    facts.extend(incident.spread_to.iter().map(|it| {
        let span = format!("from {} to {}", time(it.began), time(it.ended));
        ("Knock-on", format!("{}, {span}.", spread(it, incident)))
    }));
    facts.extend(incident.fallbacks.iter().map(|it| {
        let (calls, to) = (counted(it.calls, "call"), backend(it.backend.as_deref()));
        ("Knock-on", format!("{calls} fell back to {to}, until {}.", time(it.until)))
    }));
    facts.extend([
        ("Clients", clients(incident, &time(incident.settled))),
        ("Next check", incident.next_check.into()),
    ]);
    Block::Card(format!("Incident {}: {}", incident.number, incident.title), facts)
}

fn spread(spread: &Spread, incident: &Incident) -> String {
    let what = match spread.symptom {
        Symptom::Silent => "timed out",
        Symptom::Errors => "failed",
        Symptom::Throttled => "were throttled",
        Symptom::Loading => "met a loading model",
        Symptom::Rejected => "were rejected",
        Symptom::Queued => "queued in the filter",
        Symptom::LateFirstToken => "had a late first token",
        Symptom::SlowTokens => "had slow tokens",
    };
    let others = if spread.backend == incident.backend { "other replicas of " } else { "" };
    let (attempts, place) =
        (counted(spread.attempts, "attempt"), backend(spread.backend.as_deref()));
    format!("{attempts} on {others}{place} {what}")
}

fn clients(incident: &Incident, until: &str) -> String {
    let impact = &incident.impact;
    let failed = format!(
        "Until {until}, {} of {} failed ({}).",
        count(impact.failed_calls),
        counted(impact.calls, "call"),
        share(impact.failed_calls, impact.calls)
    );
    let extra = [
        (impact.retries, "Retries"),
        (impact.hedges, "Hedges"),
        (impact.continuations, "Continuations"),
    ];
    let extra = extra.into_iter().filter(|(attempts, _)| *attempts > 0);
    extra.fold(failed, |text, (attempts, kind)| format!("{text} {kind}: {}.", count(attempts)))
}
