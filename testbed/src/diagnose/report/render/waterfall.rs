//! A call's attempts as bars on one time axis.

use crate::diagnose::report::attempt::{Attempt, Stage, number_and_kind};
use crate::diagnose::report::calls::Call;
use crate::diagnose::report::format;

#[derive(Clone)]
pub struct Waterfall {
    pub title: String,
    pub rows: Vec<Row>,
}

#[derive(Clone)]
pub struct Row {
    pub label: String,
    pub spans: Vec<Span>,
}

/// Its start counts from the call's arrival.
#[derive(Clone)]
pub struct Span {
    pub stage: Stage,
    pub start_ms: f64,
    pub ms: f64,
}

impl Waterfall {
    pub fn of(call: &Call) -> Self {
        let mut rows = Vec::new();
        let mut now = 0.0;
        if let Some(ms) = call.0[0].earlier_attempts_ms.filter(|_| call.0[0].attempt > 1) {
            let spans = vec![Span { stage: Stage::EarlierAttempts, start_ms: 0.0, ms }];
            rows.push(Row { label: "earlier attempts, not at hand".into(), spans });
        }
        for t in &call.0 {
            now = t.earlier_attempts_ms.unwrap_or(now);
            let mut spans = Vec::new();
            for (stage, ms) in Stage::split(t).filter(|(_, ms)| *ms > 0.0) {
                spans.push(Span { stage, start_ms: now, ms });
                now += ms;
            }
            let backend = t.backend.as_deref().map(|name| format!(" on {}", format::name(name)));
            let label = format!(
                "attempt {}{}: {}",
                number_and_kind(t),
                backend.unwrap_or_default(),
                format::name(t.ending())
            );
            rows.push(Row { label, spans });
        }
        let duration = format::observed_time(call.last().call_ms());
        Self { title: format!("{}, {duration}", format::name(call.id())), rows }
    }

    /// The length of an axis that holds them all.
    pub fn axis_ms(waterfalls: &[Self]) -> f64 {
        Self::spans(waterfalls)
            .map(|span| span.start_ms + span.ms)
            .fold(f64::MIN_POSITIVE, f64::max)
    }

    /// The stages that appear, in order.
    pub fn stages(waterfalls: &[Self]) -> impl Iterator<Item = Stage> {
        Stage::ALL
            .into_iter()
            .filter(|stage| Self::spans(waterfalls).any(|span| span.stage == *stage))
    }

    fn spans(waterfalls: &[Self]) -> impl Iterator<Item = &Span> {
        waterfalls.iter().flat_map(|waterfall| &waterfall.rows).flat_map(|row| &row.spans)
    }
}
