//! Two ways to one server, side by side: does one of them hold tokens back?

use serde::Serialize;
use tokenclock_core::telemetry::timeline::round;

use super::results::{Summary, Verdict};
use crate::diagnose::report::format;

/// A path buffers when its reads bring this many times the tokens of the other's.
const BATCHED: f64 = 2.5;
/// A first token that is later by less than this may be a longer route.
const LEAST_HOLD_MS: f64 = 100.0;

#[derive(Debug, Serialize)]
pub struct Comparison {
    /// The names of those that buffer. It is null if the data cannot tell.
    pub buffers: Option<Vec<String>>,
    /// The second's median less the first's.
    pub added_first_token_ms: Option<f64>,
    pub added_duration_ms: Option<f64>,
    pub explanation: String,
}

fn added(to: &Summary, from: &Summary) -> Option<(f64, f64)> {
    let (to, from) = (&to.figures, &from.figures);
    Some((
        round(to.first_token_p50_ms? - from.first_token_p50_ms?),
        round(to.duration_p50_ms? - from.duration_p50_ms?),
    ))
}

/// How `suspect` holds tokens back, if it does so and `other` does not.
fn holds_back(suspect: &Summary, other: &Summary) -> Option<String> {
    let (theirs, others) = (suspect.tokens_per_arrival?, other.tokens_per_arrival?);
    let (later, longer) = added(suspect, other)?;
    if theirs >= BATCHED * others {
        let delay = format::time(later.max(0.0));
        return Some(format!(
            "its tokens come {theirs:.0} at a time, against {others:.0}, and the first is \
             {delay} later"
        ));
    }
    // A mere delay moves the end as much as the start. A buffer lets go, and catches up.
    let catches_up =
        later >= LEAST_HOLD_MS.max(5.0 * other.figures.gap_mean_ms?) && longer.abs() < later / 4.0;
    catches_up.then(|| {
        format!("its first token is {} later, yet it ends at the same time", format::time(later))
    })
}

impl Comparison {
    pub fn of(first: &Summary, second: &Summary) -> Self {
        let culprit = [(second, first), (first, second)]
            .into_iter()
            .find_map(|(a, b)| Some((a, holds_back(a, b)?)));
        let added = added(second, first);
        let verdicts = [first, second].map(|side| side.figures.verdict);
        let (buffers, explanation) = match (culprit, added) {
            (Some((side, how)), _) => {
                (Some(vec![side.name.clone()]), format!("{} buffers: {how}.", side.name))
            }
            _ if verdicts == [Verdict::Buffered; 2] => (
                Some(vec![first.name.clone(), second.name.clone()]),
                "Both buffer, so it is the server or a hop that they share.".into(),
            ),
            (None, Some((later, _))) if !verdicts.contains(&Verdict::Unknown) => {
                let way = if later < 0.0 { "earlier" } else { "later" };
                let shift = format!(
                    "The first token at {} is {} {way}.",
                    second.name,
                    format::time(later.abs())
                );
                (Some(Vec::new()), format!("Neither buffers more than the other. {shift}"))
            }
            _ => (None, "Too few tokens came to tell whether either buffers.".into()),
        };
        Self {
            buffers,
            added_first_token_ms: added.map(|ms| ms.0),
            added_duration_ms: added.map(|ms| ms.1),
            explanation,
        }
    }
}
