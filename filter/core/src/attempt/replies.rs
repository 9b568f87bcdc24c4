//! What the client is told.

use super::{Action, Attempt, Change, Reply};
use crate::config::{Config, show_duration};
use crate::guard::Guard;
use crate::headers::Headers;
use crate::names::{Cause, Limit, Outcome, Verdict, header};
use crate::time::{Instant, to_ms};
use crate::wire::Failure;

/// The changes that keep a backend, LLM or not, from asking the front hop for a retry.
pub fn strip_mark(config: &Config, headers: &Headers) -> Vec<Change> {
    let mark = headers.get(header::RETRY).map(|_| Change::Remove(header::RETRY));
    let status = config.mark_status.filter(|&mark| headers.number(":status") == Some(mark));
    mark.into_iter().chain(status.map(|_| Change::Set(":status", "502".into()))).collect()
}

/// The answer to a request for the status path, if it is one.
pub fn status_reply(guard: &mut Guard, now: Instant, headers: &Headers) -> Option<Reply> {
    let path = guard.config.status_path.as_ref()?;
    if headers.path() != path.as_bytes() || headers.text(":method") != Some("GET") {
        return None;
    }
    let body = serde_json::to_vec(&guard.status(now)).ok()?;
    Some(Reply { status: 200, headers: vec![("cache-control", "no-store".into())], body })
}

impl Attempt {
    /// Ends the attempt with an error in the client's own dialect.
    pub(super) fn reply(&mut self, guard: &Guard, now: Instant, outcome: Outcome) -> Reply {
        self.end(now, outcome);
        let (status, message) = self.explanation(guard, outcome);
        self.notes.status = Some(status);
        let mut headers = self.labels(guard, now);
        headers.push((header::REASON, outcome.to_string()));
        headers.extend(self.advice());
        if status == 429 {
            headers.push(("retry-after", "1".into()));
        }
        let failure = Failure { status, reason: outcome, message: &message };
        let body = self.request.endpoint.dialect.error_body(&failure);
        let status = guard.config.mark_status.filter(|_| self.retries()).unwrap_or(status);
        Reply { status, headers, body }
    }

    /// Ends a committed attempt with an error event, unless it is only observed.
    pub(super) fn cut(&mut self, guard: &Guard, now: Instant, outcome: Outcome) -> Option<Action> {
        if !self.enforces() {
            return None;
        }
        self.end(now, outcome);
        let (status, message) = self.explanation(guard, outcome);
        let failure = Failure { status, reason: outcome, message: &message };
        let answer = self.answer.as_ref().filter(|_| self.sends_error_events());
        let event = answer.and_then(|answer| answer.reader.error_event(&failure));
        if event.is_none() {
            self.limit(Limit::NoErrorEvent);
        }
        Some(Action::Cut(event))
    }

    /// The retry mark, or the header that tells a client not to retry by itself.
    pub(super) fn advice(&self) -> Option<(&'static str, String)> {
        let outcome = self.outcome.filter(|_| self.enforces())?;
        if self.retries() {
            return Some((header::RETRY, outcome.to_string()));
        }
        let told_when = self.answer.as_ref().is_some_and(|answer| answer.retry_after.is_some());
        let futile = match (outcome, self.notes.retry) {
            (Outcome::TotalTimeout | Outcome::ModelLoadTimeout, _) => true,
            _ if told_when => false,
            (_, Some(Verdict::DoesNotFit | Verdict::BudgetExhausted | Verdict::NoBackend)) => true,
            // Where the filter cannot retry, the client's own retry is the only one there is.
            (_, Some(Verdict::MaxAttempts)) => self.notes.attempt > 1,
            _ => false,
        };
        futile.then(|| (header::SHOULD_RETRY, "false".into()))
    }

    /// The headers that every response carries.
    pub(super) fn labels(&self, guard: &Guard, now: Instant) -> Vec<(&'static str, String)> {
        let first_token = self.answer.as_ref().and_then(|answer| answer.first_token);
        let stages = [
            (
                "earlier_attempts",
                (self.notes.attempt > 1).then(|| self.arrived - self.call.arrived),
            ),
            ("queue", Some(self.dispatched.unwrap_or(now) - self.arrived)),
            ("first_token", first_token.zip(self.dispatched).map(|(token, sent)| token - sent)),
        ];
        // `format!` would double what this costs, on the way to every first token.
        let (mut timing, mut digits) = (String::with_capacity(64), itoa::Buffer::new());
        for (name, span) in stages.into_iter().filter_map(|(name, span)| Some((name, span?))) {
            let tenths = (to_ms(span) * 10.0) as u64;
            timing.extend([if timing.is_empty() { "" } else { ", " }, name, ";dur="]);
            timing.extend([digits.format(tenths / 10), "."]);
            timing += digits.format(tenths % 10);
        }
        let attempts = digits.format(u64::from(self.notes.attempt)).into();
        let backend = self.backend_name(guard).map(|name| (header::BACKEND, name.into()));
        let rest = [(header::ATTEMPTS, attempts), ("server-timing", timing)];
        backend.into_iter().chain(rest).collect()
    }

    pub(super) fn backend_name<'a>(&self, guard: &'a Guard) -> Option<&'a str> {
        Some(&guard.backends.get(self.backend?)?.settings.name)
    }

    fn explanation(&self, guard: &Guard, outcome: Outcome) -> (u16, String) {
        let backend =
            self.backend_name(guard).map_or("the backend".into(), |name| format!("backend {name}"));
        let deadlines = &self.rule.deadlines;
        let show = |span: core::time::Duration| {
            show_duration(core::time::Duration::from_millis(span.as_millis() as u64))
        };
        match outcome {
            Outcome::InvalidHeader => (400, self.request.complaint.clone().unwrap_or_default()),
            Outcome::QueueFull => {
                (429, format!("no slot is free for {backend}, and the request cannot wait for one"))
            }
            Outcome::QueueTimeout => {
                (429, format!("no slot came free for {backend} within {}", show(deadlines.queue)))
            }
            Outcome::ModelLoadTimeout => (
                503,
                format!(
                    "{backend} is still loading its model after {}",
                    show(deadlines.model_load)
                ),
            ),
            Outcome::FirstTokenTimeout => (
                504,
                format!("{backend} sent no first token within {}", show(self.first_token_limit())),
            ),
            Outcome::StallTimeout => {
                (504, format!("{backend} sent no output for {}", show(self.stall_limit())))
            }
            Outcome::SlowStream => {
                let floor = deadlines.min_tokens_per_second.unwrap_or(0.0);
                let window = show(deadlines.rate_window);
                (504, format!("{backend} sent fewer than {floor} tokens a second over {window}"))
            }
            Outcome::TotalTimeout => {
                (504, format!("the call did not finish within {}", show(self.total())))
            }
            Outcome::Truncated => {
                (502, format!("{backend} ended the stream before the answer was complete"))
            }
            Outcome::UpstreamError | Outcome::Ok | Outcome::ClientGone => {
                let cause = self.notes.cause.unwrap_or(Cause::Connection);
                (503, format!("{backend} did not answer ({cause})"))
            }
        }
    }
}
