//! The figures of an attempt that has ended. Its timeline and its metrics are both made from this.

use core::time::Duration;
use std::sync::Arc;

use crate::attempt::answer::Answer;
use crate::attempt::life::Attempt;
use crate::attempt::placement::Reason;
use crate::config::{BackendId, Rule};
use crate::gaps::GapStats;
use crate::names::{CallResult, Kind, Mode, Outcome, ReplicaChoice, Task};
use crate::policy::retry::Decision;
use crate::request::Request;
use crate::store::calls::CallRecord;
use crate::time::Instant;

/// A field means what that of the same name in a [`Timeline`](super::timeline::Timeline) does.
pub struct AttemptRecord {
    pub attempt: u32,
    pub kind: Kind,
    pub mode: Mode,
    pub task: Task,
    pub rule: Arc<Rule>,
    pub backend: Option<BackendId>,
    /// `None` if it was never dispatched.
    pub reason: Option<Reason>,
    /// The address of its host, and why that one.
    pub replica: Option<(String, ReplicaChoice)>,
    pub cold_start: Option<bool>,
    pub outcome: Outcome,
    /// How it ended in the event. In observe mode that may differ from `outcome`.
    pub ended_as: Outcome,
    pub decision: Option<Decision>,
    /// What the client got, if this is the call's last attempt.
    pub result: Option<CallResult>,
    pub spans: Spans,
    /// The estimate, if the whole body was read.
    pub estimated_input: Option<u64>,
    /// `None` if there was no answer, or it had an error status.
    pub output: Option<Output>,
}

pub struct Spans {
    pub earlier_attempts: Option<Duration>,
    pub backoff: Duration,
    pub model_load: Duration,
    pub queue: Duration,
    pub first_token: Option<Duration>,
    pub stream: Option<Duration>,
    pub unanswered: Option<Duration>,
    pub total: Duration,
    pub headers: Option<Duration>,
    pub first_byte: Option<Duration>,
    pub first_text: Option<Duration>,
    pub budget_left: Duration,
    /// The first-token deadline that applied, if the call streams.
    pub first_token_limit: Option<Duration>,
}

pub struct Output {
    pub gaps: GapStats,
    pub usage: crate::wire::Usage,
    /// The tokens that were counted, if the stream's events could be read.
    pub counted_tokens: Option<u64>,
    pub tool_calls: Option<u32>,
    pub timed_by_bytes: bool,
}

/// The parts of a call, as it closes.
pub struct Parts<'a> {
    pub request: &'a Request,
    pub past: &'a CallRecord,
    pub attempt: &'a Attempt,
    pub kind: Kind,
    pub decision: Option<Decision>,
    pub mode: Mode,
}

impl AttemptRecord {
    pub fn of(parts: &Parts<'_>, now: Instant) -> Self {
        let &Parts { request, past, attempt, kind, decision, mode } = parts;
        let (end, ended_as) = attempt.ended().unwrap_or((now, Outcome::Ok));
        let waited_for_model = past.awaits_model_since.is_some();
        Self {
            attempt: attempt.number(),
            kind,
            mode,
            task: request.head().endpoint.task,
            rule: request.rule().clone(),
            backend: attempt.backend(),
            reason: attempt.placement().map(|placement| placement.reason),
            replica: attempt.placement().and_then(|it| Some((it.address.clone()?, it.seat.choice))),
            cold_start: waited_for_model.then_some(true).or(attempt.placement().map(|it| it.cold)),
            outcome: attempt.outcome().unwrap_or(ended_as),
            ended_as,
            decision,
            result: None,
            spans: spans(parts, end),
            estimated_input: (!request.is_uploading()).then(|| attempt.input_tokens()),
            output: attempt.answer().filter(|answer| !answer.has_error_status()).map(output),
        }
    }

    /// What became of it, and not what enforcing would have made of it.
    pub fn real_outcome(&self) -> Outcome {
        if self.mode == Mode::Observe { self.ended_as } else { self.outcome }
    }

    /// By the backend's count, or else by the estimate.
    pub fn input_tokens(&self) -> Option<u64> {
        self.output.as_ref().and_then(|output| output.usage.input).or(self.estimated_input)
    }

    /// By the backend's count, or else by the filter's.
    pub fn output_tokens(&self) -> Option<u64> {
        self.output.as_ref().and_then(|output| output.usage.output.or(output.counted_tokens))
    }
}

fn spans(&Parts { request, past, attempt, .. }: &Parts<'_>, end: Instant) -> Spans {
    let (arrived, waits) = (attempt.arrived(), attempt.waits());
    let dispatched = attempt.placement().map(|placement| placement.dispatched);
    let since_dispatch = |moment: Option<Instant>| Some(moment? - dispatched?);
    let times = attempt.answer().map(Answer::times);
    let first_token = times.and_then(|times| times.first_token);
    Spans {
        earlier_attempts: (attempt.number() > 1).then(|| arrived - past.arrived),
        backoff: waits.backoff,
        model_load: waits.model,
        queue: (dispatched.unwrap_or(end) - arrived).saturating_sub(waits.backoff + waits.model),
        first_token: since_dispatch(first_token),
        stream: first_token.map(|first| end - first),
        unanswered: since_dispatch(first_token.is_none().then_some(end)),
        total: end - arrived,
        headers: since_dispatch(times.map(|times| times.headers)),
        first_byte: since_dispatch(times.and_then(|times| times.first_byte)),
        first_text: since_dispatch(times.and_then(|times| times.first_text)),
        budget_left: past.arrived + request.total() - end,
        first_token_limit: request.streams().then(|| attempt.first_token_limit(request.rule())),
    }
}

fn output(answer: &Answer) -> Output {
    let (reader, has_events) = (answer.reader(), answer.has_events());
    let usage = reader.usage();
    Output {
        gaps: *answer.gaps(),
        counted_tokens: has_events.then(|| answer.tokens()),
        tool_calls: (has_events || usage.output.is_some()).then(|| reader.tool_calls()),
        usage,
        timed_by_bytes: answer.streams() && !has_events,
    }
}
