//! From the response's headers to its end.

use super::answer::Answer;
use super::{Action, Attempt, Change, Hold, Origin, Phase};
use crate::guard::Guard;
use crate::headers::Headers;
use crate::health::{Report, Sample};
use crate::names::{Cause, Limit, Outcome, header};
use crate::retry::{Fault, throttle};
use crate::time::{Instant, to_ms};
use crate::wire::{ErrorKind, RequestFacts, StreamKind, StreamReader, classify_error};

/// An error says what it is within this many bytes.
const ERROR_START: usize = 4096;

impl Attempt {
    pub fn response_headers(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        headers: &Headers,
        origin: Origin,
        hold: Hold,
    ) -> Option<Action> {
        let status = headers.number(":status").unwrap_or(502);
        self.notes.status = Some(status);
        let action = match (self.phase, origin) {
            (Phase::Sent, Origin::Backend) => self.begin_answer(guard, now, headers, status, hold),
            (Phase::Sent, Origin::Proxy(cause)) if cause != Cause::Proxy => {
                self.fail_to_connect(guard, now, cause, status)
            }
            _ => {
                self.fail(guard, now, Outcome::UpstreamError, Fault::Upstream(Cause::Proxy));
                self.end(now, Outcome::UpstreamError);
                Some(Action::Commit(Vec::new()))
            }
        };
        self.set_timer(guard);
        action
    }

    fn begin_answer(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        headers: &Headers,
        status: u16,
        hold: Hold,
    ) -> Option<Action> {
        let (content_type, encoding) =
            (headers.text("content-type"), headers.text("content-encoding"));
        let dialect = self.request.endpoint.dialect;
        let reader = StreamReader::new(dialect, self.streams(), content_type, encoding);
        let mut answer = Box::new(Answer::new(now, status, reader));
        answer.sized = headers.get("content-length").is_some();
        answer.labelled = headers.get(header::BACKEND).or(headers.get(header::ATTEMPTS)).is_some();
        answer.declines_retry = headers.text(header::SHOULD_RETRY) == Some("false");
        self.notes.add_response(headers);
        if !self.notes.rate_limit.is_empty() {
            let unix_ms = self.notes.start_unix_ms + to_ms(now - self.arrived) as u64;
            let asks = matches!(status, 408 | 429 | 500..);
            let exhausted = throttle::exhausted_for(headers, unix_ms);
            answer.retry_after =
                throttle::retry_after(headers, unix_ms).or(exhausted).filter(|_| asks);
            // On a 503 the wait may be for a model, which has a clock of its own.
            if let Some(wait) = answer.retry_after.filter(|_| status != 503).or(exhausted) {
                self.report(guard, now, Report::Throttled(wait));
                guard.backends.flush();
            }
        }
        if status < 400 {
            self.note_loading(guard, now, false);
        }
        let erring = answer.error_body.is_some();
        let holds = match hold {
            Hold::Bytes(most) if self.enforces() => {
                // An answer in one piece has no first token to wait for, only its first byte.
                answer.may_hold = if erring || answer.streams() { most } else { 0 };
                now < self.hold_due(&answer)
            }
            _ => false,
        };
        self.answer = Some(answer);
        self.facts.iter_mut().for_each(RequestFacts::forgo_edits);
        self.phase = Phase::Held;
        match (holds, erring) {
            (true, _) => None,
            // With a front hop, this is the last moment to ask for a retry.
            (false, true) if self.enforces() && self.stamp.is_some() => {
                Some(self.judge_error(guard, now))
            }
            (false, _) => Some(self.commit(guard, now, Vec::new())),
        }
    }

    /// Reads the next chunk of the response. This runs for every token, and then asks for nothing.
    pub fn response_body(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        chunk: &[u8],
        end: bool,
    ) -> Vec<Action> {
        let mut actions = Vec::new();
        let open = matches!(self.phase, Phase::Held | Phase::Committed);
        let Some(answer) = self.answer.as_mut().filter(|_| open) else { return actions };
        if !chunk.is_empty() {
            answer.first_byte.get_or_insert(now);
        }
        let overflows = chunk.len() > answer.may_hold;
        answer.may_hold = answer.may_hold.saturating_sub(chunk.len());
        if let Some(start) = &mut answer.error_body {
            start.extend(chunk.iter().take(ERROR_START - start.len()));
            answer.last_progress = Some(now);
            if self.phase == Phase::Held && (end || overflows) {
                actions.push(self.judge_error(guard, now));
            }
            if end {
                self.blame_status(guard, now);
                self.end(now, Outcome::UpstreamError);
            }
        } else {
            let (had_token, before) = (answer.first_token.is_some(), answer.clocks());
            let sample = answer.read(now, chunk, end);
            let first_token = answer.first_token.is_some() && !had_token;
            let eventful = end || self.phase == Phase::Held || answer.reader.error().is_some();
            let same_clocks = answer.clocks() == before;
            if first_token && let Some((ms, input_tokens)) = self.first_token_sample() {
                let was_overdue = self.overdue.reported;
                self.report(guard, now, Report::FirstToken { ms, input_tokens, was_overdue });
            }
            sample.into_iter().for_each(|sample| self.report_gaps(guard, now, sample));
            if eventful {
                self.follow_answer(guard, now, end, overflows, &mut actions);
            } else if same_clocks {
                // A token only moves its deadlines later.
                return actions;
            }
        }
        self.set_timer(guard);
        actions
    }

    fn follow_answer(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        end: bool,
        overflows: bool,
        actions: &mut Vec<Action>,
    ) {
        let Some(answer) = &self.answer else { return };
        let (error, truncated) = (answer.reader.error().map(cause_of), answer.reader.truncated());
        let (has_token, ended) = (answer.first_token.is_some(), answer.reader.ended());
        if self.phase == Phase::Held {
            if let (Some(cause), false) = (error, has_token) {
                self.fail(guard, now, Outcome::UpstreamError, Fault::Upstream(cause));
                if let Some(reply) = self.reply_instead_of_error(guard, now) {
                    return actions.push(Action::Reply(reply));
                }
            } else if truncated && !has_token {
                self.fail(guard, now, Outcome::Truncated, Fault::Upstream(Cause::Connection));
                return actions.push(Action::Reply(self.reply(guard, now, Outcome::Truncated)));
            }
            if has_token || ended || overflows || end {
                actions.push(self.commit(guard, now, Vec::new()));
            }
        }
        if let Some(cause) = error {
            self.fail(guard, now, Outcome::UpstreamError, Fault::Upstream(cause));
        }
        if truncated {
            self.fail(guard, now, Outcome::Truncated, Fault::Upstream(Cause::Connection));
            actions.extend(self.cut(guard, now, Outcome::Truncated));
            self.end(now, Outcome::Truncated);
        } else if end {
            self.complete(guard, now);
        }
    }

    /// The first token and the input size, if they say something about the backend's load.
    fn first_token_sample(&self) -> Option<(f64, u64)> {
        let answer = self.answer.as_ref().filter(|answer| answer.has_events())?;
        let first_token = answer.first_token.filter(|_| self.is_warm())?;
        Some((to_ms(first_token - self.asked), self.estimated_input()))
    }

    fn report_gaps(&mut self, guard: &mut Guard, now: Instant, sample: Sample) {
        let first =
            self.answer.as_mut().is_some_and(|it| !core::mem::replace(&mut it.judged, true));
        let first_token = self.first_token_sample().filter(|_| first);
        self.report(guard, now, Report::Gaps { sample, first, first_token });
    }

    /// The answer is whole, or has ended with the backend's own error.
    pub(super) fn complete(&mut self, guard: &mut Guard, now: Instant) {
        let Some(answer) = &mut self.answer else { return };
        if answer.reader.error().is_some() || answer.error_body.is_some() {
            return self.end(now, Outcome::UpstreamError);
        }
        let generation_ms = to_ms(now - answer.first_token.unwrap_or(self.asked));
        let reported = answer.reader.usage().input;
        if let Some(sample) = answer.window.finish() {
            self.report_gaps(guard, now, sample);
        }
        let judged = self.answer.as_ref().is_some_and(|answer| answer.judged);
        let first_token = self.first_token_sample();
        self.report(guard, now, Report::Completed { generation_ms, first_token, judged });
        if let Some((reported, facts)) = reported.zip(self.facts.as_ref()) {
            self.report(guard, now, Report::Usage { estimated: facts.input_tokens, reported });
        }
        self.end(now, Outcome::Ok);
    }

    /// Counts an error status against the backend, by what its body has said so far.
    pub(super) fn blame_status(&mut self, guard: &mut Guard, now: Instant) {
        let Some(answer) = self.answer.as_ref().filter(|_| self.outcome.is_none()) else { return };
        let Some(body) = &answer.error_body else { return };
        let cause = cause_of(classify_error(answer.status, body));
        let asked = answer.retry_after.filter(|_| answer.status == 503 && cause != Cause::Loading);
        asked.into_iter().for_each(|wait| self.report(guard, now, Report::Throttled(wait)));
        self.fail(guard, now, Outcome::UpstreamError, Fault::Upstream(cause));
    }

    /// Lets a held error go: unchanged, or marked for the front hop to retry.
    pub(super) fn judge_error(&mut self, guard: &mut Guard, now: Instant) -> Action {
        self.blame_status(guard, now);
        if self.outcome == Some(Outcome::ModelLoadTimeout) {
            return Action::Reply(self.reply(guard, now, Outcome::ModelLoadTimeout));
        }
        let mut changes: Vec<_> =
            self.advice().map(|(name, it)| Change::Set(name, it)).into_iter().collect();
        if let Some(status) = guard.config.mark_status.filter(|_| self.retries()) {
            changes.push(Change::Set(":status", status.to_string()));
        }
        self.commit(guard, now, changes)
    }

    pub(super) fn commit(
        &mut self,
        guard: &Guard,
        now: Instant,
        mut changes: Vec<Change>,
    ) -> Action {
        self.phase = Phase::Committed;
        // To replace a header, Envoy builds an index of them all, and keeps it while the stream lasts.
        let labelled = self.answer.as_ref().is_none_or(|answer| answer.labelled);
        for (name, value) in self.labels(guard, now) {
            let adds = !labelled || name == "server-timing";
            changes.push(if adds { Change::Add(name, value) } else { Change::Set(name, value) });
        }
        // An error event would not fit a declared length.
        if self.sends_error_events() && self.answer.as_ref().is_some_and(|answer| answer.sized) {
            changes.push(Change::Remove("content-length"));
        }
        Action::Commit(changes)
    }

    /// Whether the stream must be kept ready for an error event.
    pub fn sends_error_events(&self) -> bool {
        let open = self.answer.as_ref().is_some_and(|it| it.has_events() && !it.reader.ended());
        open && self.rule.error_events && self.enforces()
    }

    /// How many of the bytes read so far belong to an event that is still open.
    pub fn unfinished(&self) -> usize {
        self.answer.as_ref().map_or(0, |answer| answer.reader.unfinished())
    }

    pub(super) fn note_unread_stream(&mut self) {
        if self
            .answer
            .as_ref()
            .is_some_and(|it| it.streams() && it.reader.kind() == StreamKind::Bytes)
        {
            self.limit(Limit::TimedByBytes);
        }
    }
}

fn cause_of(kind: ErrorKind) -> Cause {
    match kind {
        ErrorKind::Loading => Cause::Loading,
        ErrorKind::Throttled => Cause::Throttled,
        ErrorKind::Server => Cause::ServerError,
        ErrorKind::ContextLength => Cause::ContextLength,
        ErrorKind::Rejected => Cause::Rejected,
    }
}
