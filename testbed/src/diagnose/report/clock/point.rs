//! The little of an attempt that a view over time needs.

use tokenclock_core::names::{Cause, Choice, Kind, Limit, Outcome, Signal, Task};
use tokenclock_core::telemetry::timeline::Timeline;

use super::names::{Id, Names};
use super::symptom::Symptom;
use super::zone::LATEST;
use crate::diagnose::report::attempt::{
    self, Attempt, FEWEST_PACED_TOKENS, completes_call, ends_call,
};

/// Inputs under this many tokens take about the same time.
const SMALLEST_INPUT: u64 = 128;

/// Attempts whose times can be compared with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Work {
    pub backend: Option<Id>,
    pub model: Id,
    pub task: Option<Task>,
    pub streams: bool,
}

/// Times are milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    /// In Unix time.
    pub start: u64,
    pub backend: Option<Id>,
    pub replica: Option<Id>,
    /// Its rule, or its model in a log that has no rules. Calls under one rule share backends.
    pub rule: Id,
    pub tenant: Option<Id>,
    pub work: Work,
    /// The binary logarithm of its uncached input tokens.
    pub input_size: u8,
    pub kind: Option<Kind>,
    pub choice: Option<Choice>,
    pub signal: Option<Signal>,
    /// The cause of its error, or else its outcome.
    pub ending: Id,
    /// What its ending says was wrong.
    pub fault: Option<Symptom>,
    pub failed: bool,
    pub ends_call: bool,
    pub fails_call: bool,
    /// From the start to the dispatch, the last token and the end.
    pub to_dispatch: f32,
    pub to_last_token: f32,
    pub to_end: f32,
    pub queue: f32,
    /// From the dispatch until the backend answered, or until the attempt was given up.
    pub wait: Option<f32>,
    pub answered: bool,
    pub per_token: Option<f32>,
    /// From the call's arrival.
    pub call_first_token: Option<f32>,
}

impl Point {
    pub fn of(t: &Timeline, names: &mut Names) -> Option<Self> {
        let start = t.start_unix_ms?.min(LATEST);
        let backend = t.backend.as_deref().map(|name| names.backends.id(name));
        let streams = t.streaming != Some(false);
        let tokens = t.output_tokens.unwrap_or(0);
        let is_paced = tokens >= FEWEST_PACED_TOKENS && t.tool_calls.unwrap_or(0) == 0;
        let whole_answer = t.unanswered_ms.filter(|_| t.ended(Outcome::Ok));
        // A whole answer takes as long as it has tokens, so a long one is judged by its pace.
        let (wait, per_token) = match (streams, tokens < FEWEST_PACED_TOKENS) {
            (true, _) => (t.first_token_ms.or(t.unanswered_ms), t.gap_mean_ms.filter(|_| is_paced)),
            (false, true) => (whole_answer, None),
            (false, false) => (None, whole_answer.map(|ms| ms / tokens as f64)),
        };
        let to_dispatch = t.before_dispatch_ms();
        let to_end = t.total_ms.unwrap_or(0.0);
        let writing = t.gap_mean_ms.unwrap_or(0.0) * tokens.saturating_sub(1) as f64;
        let to_last_token = to_dispatch + t.first_token_ms.map_or(0.0, |ms| ms + writing);
        let failed =
            ![Outcome::Ok, Outcome::ClientGone, Outcome::Superseded].iter().any(|it| t.ended(*it));
        let client_was_slow = t.limited.iter().any(|limit| limit == Limit::SlowReader.as_str());
        let input = t.uncached_tokens().unwrap_or(0.0) as u64;
        Some(Self {
            start,
            backend,
            replica: t.replica.as_deref().map(|name| names.replicas.id(name)),
            rule: names.rules.id(t.rule.as_deref().or(t.model.as_deref()).unwrap_or("")),
            tenant: t.tenant.as_deref().map(|name| names.tenants.id(name)),
            work: Work {
                backend,
                model: names.models.id(t.served_model().unwrap_or("")),
                task: t.task.as_deref().map_or(Some(Task::Generation), Task::parse),
                streams,
            },
            input_size: input.max(SMALLEST_INPUT).ilog2() as u8,
            kind: Kind::parse(attempt::kind(t)),
            choice: t.choice.as_deref().and_then(Choice::parse),
            signal: t.signal.as_deref().and_then(Signal::parse),
            ending: names.endings.id(t.cause.as_deref().unwrap_or(t.ending())),
            fault: (failed && !client_was_slow).then(|| fault(t)),
            failed,
            ends_call: ends_call(t),
            fails_call: failed && ends_call(t) && !completes_call(t),
            to_dispatch: to_dispatch as f32,
            to_last_token: to_last_token.min(to_end) as f32,
            to_end: to_end as f32,
            queue: t.queue_ms.unwrap_or(0.0) as f32,
            wait: wait.map(|ms| ms as f32),
            answered: t.first_token_ms.is_some() || t.ended(Outcome::Ok),
            per_token: per_token.filter(|_| !client_was_slow).map(|ms| ms as f32),
            call_first_token: t.call_first_token_ms().map(|ms| ms as f32),
        })
    }

    /// From the dispatch.
    pub fn first_token(&self) -> Option<f32> {
        if self.answered && self.work.streams { self.wait } else { None }
    }

    /// The Unix millisecond that is `ms` after its start.
    pub fn after(&self, ms: f32) -> u64 {
        self.start.saturating_add(ms as u64).min(LATEST)
    }
}

fn fault(t: &Timeline) -> Symptom {
    use Outcome::*;
    match (Outcome::parse(t.ending()), t.cause.as_deref().and_then(Cause::parse)) {
        (Some(QueueFull | QueueTimeout), _) => Symptom::Queued,
        (Some(ModelLoadTimeout), _) | (_, Some(Cause::Loading)) => Symptom::Loading,
        (Some(FirstTokenTimeout | ResponseTimeout | StallTimeout), _) => Symptom::Silent,
        (Some(TotalTimeout), _) if t.first_token_ms.is_none() => Symptom::Silent,
        (Some(TotalTimeout | SlowStream), _) => Symptom::SlowTokens,
        (Some(InvalidHeader | UploadTimeout | RequestTooLarge | NoBackend | AnswerTooLarge), _)
        | (_, Some(Cause::ContextLength | Cause::Rejected)) => Symptom::Rejected,
        (_, Some(Cause::Throttled)) => Symptom::Throttled,
        _ => Symptom::Errors,
    }
}
