//! How busy each backend was at any moment, as far as the log's own attempts show it.

use std::collections::HashMap;

use tokenclock_core::telemetry::timeline::Timeline;

use crate::diagnose::report::attempt::Attempt;
use crate::diagnose::report::log::Log;

/// A backend that has sent nothing for this long may have unloaded its model.
const IDLE_MS: f64 = 60e3;

/// An attempt's dispatch, first token and end, in Unix milliseconds.
fn moments(t: &Timeline) -> Option<(f64, f64, f64)> {
    let arrival = t.start_unix_ms? as f64;
    let (dispatch, end) = (arrival + t.before_dispatch_ms(), arrival + t.total_ms?);
    Some((dispatch, dispatch + t.first_token_ms.or(t.unanswered_ms)?, end))
}

/// Sorted times.
#[derive(Default)]
struct Backend {
    dispatches: Vec<f64>,
    ends: Vec<f64>,
    first_tokens: Vec<f64>,
    stream_ends: Vec<f64>,
    /// Not moments, but the waits for a first token.
    waits: Vec<f64>,
}

fn until(times: &[f64], moment: f64) -> usize {
    times.partition_point(|time| *time <= moment)
}

pub struct Load<'a> {
    backends: HashMap<Option<&'a str>, Backend>,
    weight: f64,
}

impl<'a> Load<'a> {
    pub fn of(log: &'a Log) -> Self {
        let mut backends: HashMap<_, Backend> = HashMap::new();
        for t in &log.sample {
            let Some((dispatch, first_token, end)) = moments(t) else { continue };
            let backend = backends.entry(t.backend.as_deref()).or_default();
            backend.dispatches.push(dispatch);
            backend.ends.push(end);
            if t.first_token_ms.is_some() || t.output_tokens.unwrap_or(0) > 0 {
                backend.first_tokens.push(first_token);
                backend.stream_ends.push(end);
                backend.waits.push(first_token - dispatch);
            }
        }
        for backend in backends.values_mut() {
            let Backend { dispatches, ends, first_tokens, stream_ends, waits } = backend;
            [dispatches, ends, first_tokens, stream_ends, waits]
                .into_iter()
                .for_each(|times| times.sort_by(f64::total_cmp));
        }
        Self { backends, weight: log.sample_weight() }
    }

    /// The requests that were in flight at its dispatch, and of those the ones that were served
    /// first.
    pub fn ahead(&self, t: &'a Timeline) -> Option<f64> {
        let (backend, (dispatch, first_token, _)) =
            (self.backends.get(&t.backend.as_deref())?, moments(t)?);
        // Start times are whole milliseconds, so a burst has no order but that of its first tokens.
        let earlier = until(&backend.dispatches, dispatch).saturating_sub(1);
        let served = backend.first_tokens.partition_point(|time| *time < first_token);
        let in_flight = earlier.saturating_sub(until(&backend.ends, dispatch));
        Some(
            in_flight.min(served.saturating_sub(until(&backend.stream_ends, dispatch))) as f64
                * self.weight,
        )
    }

    /// The other streams that were running halfway through its own.
    pub fn beside(&self, t: &'a Timeline) -> Option<f64> {
        let (backend, (_, first_token, end)) =
            (self.backends.get(&t.backend.as_deref())?, moments(t)?);
        let halfway = first_token.midpoint(end);
        let running = until(&backend.first_tokens, halfway)
            .saturating_sub(until(&backend.stream_ends, halfway));
        Some(running.saturating_sub(1) as f64 * self.weight)
    }

    /// If the backend was idle at the attempt's dispatch, how long it then took to answer anyone.
    pub fn wake_up_ms(&self, t: &'a Timeline) -> Option<f64> {
        let (backend, (dispatch, ..)) = (self.backends.get(&t.backend.as_deref())?, moments(t)?);
        let begun = until(&backend.first_tokens, dispatch);
        // A sample has pauses that the backend did not have.
        let idle = self.weight <= 1.0 && until(&backend.stream_ends, dispatch - IDLE_MS) == begun;
        let wake_up = backend.first_tokens.get(begun)? - dispatch;
        // A backend that is always this slow was not cold.
        (idle && wake_up >= 3.0 * backend.waits[backend.waits.len() / 4]).then_some(wake_up)
    }
}
