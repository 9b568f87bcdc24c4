//! An attempt that a backend has: which deadlines run, and what the fleet is told of the answer.

use core::time::Duration;

use super::Context;
use super::answer::Answer;
use super::deadlines::{Deadline, Deadlines};
use super::fault::{Fault, Side};
use super::overdue::{Finding, OverdueWatch};
use super::placement::Placement;
use super::reporter::Reporter;
use crate::fleet::health::{Health, LoadWord};
use crate::fleet::report::{Arrival, Failure, FirstToken, ProbeCost, Report, Sample, SampleSource};
use crate::names::{Cause, ReplicaChoice};
use crate::time::{Instant, from_ms, to_ms};

/// A backend does no work on half a request, so an upload that pauses this long gives up its slot.
const IDLE_SLOT: Duration = Duration::from_secs(1);

/// A failure that comes sooner than this, and is retried, has cost its caller nothing.
const QUICK_FAILURE: Duration = Duration::from_secs(1);

pub struct Running {
    reporter: Reporter,
    /// When the wait for the first token began: at dispatch, or with the request's last bytes.
    asked: Instant,
    /// The proxy stood still during that wait, so its length says nothing about the backend.
    wait_is_unfair: bool,
    overdue: OverdueWatch,
    /// The wait for a first token after which the attempt gave way to another.
    abandoned_after: Option<Duration>,
    answer: Option<Box<Answer>>,
    /// A window of its gaps has been reported.
    judged: bool,
}

impl Running {
    pub fn new(reporter: Reporter) -> Self {
        Self {
            asked: reporter.placement().dispatched,
            reporter,
            wait_is_unfair: false,
            overdue: OverdueWatch::new(),
            abandoned_after: None,
            answer: None,
            judged: false,
        }
    }

    pub fn placement(&self) -> &Placement {
        self.reporter.placement()
    }

    pub fn reporter(&mut self) -> &mut Reporter {
        &mut self.reporter
    }

    pub fn is_located(&self) -> bool {
        self.reporter.is_located()
    }

    pub fn answer(&self) -> Option<&Answer> {
        self.answer.as_deref()
    }

    /// More of the request has gone to the backend, so its wait starts again.
    pub fn note_upload(&mut self, cx: &mut Context<'_>) {
        self.asked = cx.now;
        self.reporter.take_slot_back(cx);
    }

    /// Gives back all that it has taken.
    pub fn finish(&mut self, cx: &mut Context<'_>, attempt: u32) {
        self.reporter.end_probe(cx, self.cost_so_far(ProbeCost::Nothing));
        self.reporter.release_slot(cx, attempt);
    }

    /// The proxy has stood still for this long, so the backend's deadlines move by as much.
    pub fn excuse(&mut self, now: Instant, span: Duration) {
        if let Some(answer) = &mut self.answer {
            answer.excuse(now, span);
        }
        if !self.answer().is_some_and(|answer| answer.has_first_token() && answer.has_events()) {
            (self.asked, self.wait_is_unfair) = (now.min(self.asked + span), true);
        }
    }

    pub fn first_token_limit(
        &self,
        limits: &crate::config::Deadlines,
        input_tokens: u64,
    ) -> Duration {
        let loading = if self.placement().cold { limits.model_load } else { Duration::ZERO };
        let Placement { tokens_ahead, own_first_token, .. } = *self.placement();
        let usual = limits.first_token_for(input_tokens + tokens_ahead, own_first_token);
        self.abandoned_after.unwrap_or(usual.saturating_add(loading))
    }

    pub fn response_limit(&self, cx: &Context<'_>) -> Option<Duration> {
        let loading = if self.placement().cold {
            cx.request.rule().deadlines.model_load
        } else {
            Duration::ZERO
        };
        Some(cx.request.response_limit()?.saturating_add(loading))
    }

    fn stall_limit(&self, cx: &Context<'_>) -> Duration {
        let limits = &cx.request.rule().deadlines;
        let quiet = self.answer().is_some_and(|it| it.streams() && it.may_work_quietly());
        if quiet { limits.tool_call_stall } else { limits.stall }
    }

    pub fn stalled(&self, cx: &Context<'_>) -> Fault {
        let reader_may_be_slow = self.answer().is_some_and(Answer::reader_may_be_slow);
        Fault::StallTimeout { limit: self.stall_limit(cx), reader_may_be_slow }
    }

    /// Whether the backend had all of the request and all of the call's `total`, and sent nothing.
    pub fn was_silent_throughout(&self, cx: &Context<'_>) -> bool {
        cx.request.total() == cx.request.rule().deadlines.total
            && cx.past.failed == 0
            && !cx.request.is_uploading()
            && !self.placement().cold
            && self.answer.is_none()
    }

    pub fn add_deadlines(&self, cx: &Context<'_>, input_tokens: u64, table: &mut Deadlines) {
        let limits = &cx.request.rule().deadlines;
        if let Some(look) = self.reporter.next_look() {
            table.set(Deadline::Locate, look);
        }
        let has_begun = |it: &Answer| !it.streams() || it.times().last_progress.is_some();
        if cx.request.is_uploading() && !self.answer().is_some_and(has_begun) {
            // It is the client's turn.
            table.set(Deadline::Upload, self.asked + limits.upload);
            if self.reporter.has_slot() {
                table.set(Deadline::IdleSlot, self.asked + IDLE_SLOT);
            }
            return;
        }
        if let Some((deadline, due)) = self.output_deadline(cx, input_tokens) {
            table.set(deadline, due);
        }
        if limits.min_tokens_per_second.is_some()
            && let Some(since) = self.answer().and_then(Answer::rate_window_start)
        {
            table.set(Deadline::Rate, since + limits.rate_window);
        }
        if self.answer().is_none_or(Answer::awaits_progress)
            && cx.request.streams()
            && self.wait_shows_load(cx)
            // The answer may open with a tool call, which can be silent until it is whole.
            && !cx.request.offers_tools()
            && let Some(after) = self.overdue.look_after()
        {
            table.set(Deadline::Overdue, self.asked + after);
        }
    }

    /// The deadline that the next output must beat.
    fn output_deadline(&self, cx: &Context<'_>, input_tokens: u64) -> Option<(Deadline, Instant)> {
        let first_token =
            self.asked + self.first_token_limit(&cx.request.rule().deadlines, input_tokens);
        let response = || Some((Deadline::Response, self.asked + self.response_limit(cx)?));
        let Some(answer) = self.answer() else {
            return if cx.request.streams() {
                Some((Deadline::FirstToken, first_token))
            } else {
                response()
            };
        };
        let (times, limit) = (answer.times(), self.stall_limit(cx));
        let stall = times.last_progress.map(|progress| progress + limit);
        Some(match (times.first_token, stall) {
            _ if answer.has_error_status() => {
                (Deadline::Stall, stall.unwrap_or(times.headers + limit))
            }
            _ if !answer.streams() => return response(),
            (Some(_), Some(stall)) if answer.has_events() => (Deadline::Stall, stall),
            // A stream that is timed by its bytes may only have opened, with no real token yet.
            (Some(_), Some(stall)) => (Deadline::Stall, stall.max(first_token)),
            (_, Some(stall)) if answer.reader().ended() => (Deadline::Stall, stall),
            // The backend has taken a background call, and may keep it in its queue for long.
            (None, _)
                if let (true, Some(taken)) = (cx.request.is_background(), times.last_byte) =>
            {
                (
                    Deadline::FirstToken,
                    first_token.max(taken + cx.request.rule().deadlines.tool_call_stall),
                )
            }
            // A backend that shows it is working, say on a search, has not missed anything yet.
            (_, stall) => (Deadline::FirstToken, stall.unwrap_or_default().max(first_token)),
        })
    }

    /// Judges the rate window that has just ended, and starts the next.
    pub fn check_rate(&mut self, cx: &Context<'_>) -> Option<Fault> {
        let (limits, answer) = (&cx.request.rule().deadlines, self.answer.as_mut()?);
        let (tokens_per_second, window) = (limits.min_tokens_per_second?, limits.rate_window);
        // Rounded down, or a stream exactly at the floor would fail by where the window falls.
        let least = (tokens_per_second * window.as_secs_f64()) as u64;
        let reader_may_be_slow = answer.reader_may_be_slow();
        let fault = Fault::SlowStream { tokens_per_second, window, reader_may_be_slow };
        (!answer.kept_pace(cx.now, least)).then_some(fault)
    }

    /// Says whether the first token is overdue, and tells the fleet the first time.
    pub fn check_overdue(&mut self, cx: &mut Context<'_>) -> bool {
        let (waited, placement) = (cx.now - self.asked, self.placement());
        let backend = cx.fleet.backend(placement.backend);
        let tokens = cx.request.estimated_input();
        let mut patience = backend.and_then(|it| it.first_token_patience(&placement.rule, tokens));
        if let Some(patience) = patience.as_mut().filter(|patience| waited > **patience) {
            let stream = SampleSource::of(cx.request, placement.dispatched).stream;
            *patience +=
                from_ms(cx.fleet.prompts_ahead_ms(cx.now, placement.place(), stream, self.asked));
        }
        let finding = self.overdue.look(waited, patience);
        if finding == Finding::NewlyOverdue {
            self.report(cx, Report::FirstToken(self.wait_of(cx, to_ms(waited)), Arrival::Missing));
            cx.fleet.publish();
        }
        finding != Finding::InTime
    }

    /// An attempt that tests a failing replica needs no `early_failover`: its caller has not asked
    /// for the risk.
    pub fn fails_over_early(&self, cx: &Context<'_>) -> bool {
        let choice = self.placement().seat.choice;
        cx.request.rule().retry.early_failover
            || matches!(choice, ReplicaChoice::Probe | ReplicaChoice::LeastBad)
                && self
                    .health(cx)
                    .is_some_and(|it| it.has_open_failure() || it.timing().is_unanswered())
    }

    /// Whether an overdue attempt has waited long enough to give way to another.
    pub fn may_be_abandoned(&self, cx: &Context<'_>) -> bool {
        let least_wait = self.health(cx).map(|health| health.least_wait(cx.now));
        cx.now - self.asked >= least_wait.unwrap_or_default()
    }

    pub fn abandon(&mut self, now: Instant) -> Fault {
        Fault::FirstTokenTimeout(*self.abandoned_after.insert(now - self.asked))
    }

    pub fn keep_watching(&mut self, now: Instant) {
        self.overdue.look_again(now - self.asked);
    }

    pub fn begin_answer(&mut self, cx: &mut Context<'_>, answer: Answer) {
        let head = *answer.head();
        if answer.streams() && !cx.request.streams() {
            // No first token was expected until now.
            (self.asked, self.wait_is_unfair) = (cx.now, true);
        }
        self.answer = Some(Box::new(answer));
        // On a 503 the wait may be for a model, which has a clock of its own. Its body will tell.
        let asked = if head.status == 503 { None } else { head.retry_after };
        if let Some(wait) = asked.or(head.exhausted_for) {
            self.report(cx, Report::Throttled(wait));
            cx.fleet.publish();
        }
        if head.status < 300 {
            cx.fleet.set_loading(
                cx.now,
                self.placement().place(),
                cx.request,
                LoadWord::NotLoading,
            );
            let conversation = cx.request.facts().and_then(|facts| facts.conversation());
            if let Some(id) = conversation.filter(|_| cx.request.leaves_state()) {
                cx.fleet.note_made(self.placement().place(), id);
            }
        }
    }

    /// Says whether the chunk was routine: it has only moved the running deadlines later.
    pub fn read(&mut self, cx: &mut Context<'_>, chunk: &[u8], end: bool) -> Option<bool> {
        let news = self.answer.as_mut()?.read(cx.now, chunk, end);
        if cx.request.leaves_state() {
            self.note_made(cx);
        }
        if news.first_token {
            self.reporter.note_read(cx);
            if let Some(first) = self.first_token(cx) {
                self.report(cx, Report::FirstToken(first, self.overdue.arrival()));
            }
        }
        if let Some(sample) = news.sample {
            self.report_gaps(cx, sample);
        }
        Some(news.routine)
    }

    /// Tells the fleet of a whole answer.
    pub fn report_success(&mut self, cx: &mut Context<'_>) {
        let Some(answer) = &mut self.answer else { return };
        if answer.head().status != 200 {
            return;
        }
        let generation_ms = to_ms(cx.now - answer.times().first_token.unwrap_or(self.asked));
        let reported = answer.reader().usage().input;
        if let Some(sample) = answer.last_sample() {
            self.report_gaps(cx, sample);
        }
        let (first_token, judged) = (self.first_token(cx), self.judged);
        self.report(cx, Report::Completed { generation_ms, first_token, judged });
        self.reporter.end_probe(cx, self.cost_so_far(ProbeCost::Answer));
        if let Some((reported, facts)) = reported.zip(cx.request.facts()) {
            self.report(cx, Report::Usage { estimated: facts.input_tokens, reported });
        }
    }

    /// Tells the fleet what a fault says about the backend. A retry may be about to look.
    pub fn report_fault(&mut self, cx: &mut Context<'_>, fault: &Fault) {
        let is_loading = fault.cause() == Some(Cause::Loading);
        if let Some(head) = self.answer().map(Answer::head)
            && let (503, Some(wait), false) = (head.status, head.retry_after, is_loading)
        {
            self.report(cx, Report::Throttled(wait));
        }
        if fault.side() == Side::Backend {
            let mid_stream = self.answer().is_some_and(Answer::has_first_token);
            let failure = match fault {
                Fault::FirstTokenTimeout(_) => Failure::Silence,
                Fault::Upstream(Cause::Refused) => Failure::Refused,
                Fault::Upstream(Cause::KeyRejected) => Failure::Key,
                Fault::Upstream(Cause::ServerError) => Failure::Error { mid_stream },
                _ => Failure::Other { mid_stream },
            };
            // A backend that says when to come back is paused for that long, and no longer.
            let has_asked = self.answer().is_some_and(|it| it.head().retry_after.is_some());
            if !(has_asked && fault.cause() == Some(Cause::Throttled)) {
                self.report(cx, Report::Failed(failure));
            }
            let is_free = fault.cause().is_some()
                && !mid_stream
                && cx.now - self.asked < QUICK_FAILURE
                && self.placement().rule.retry.max_attempts > 1;
            self.reporter.end_probe(cx, if is_free { ProbeCost::Nothing } else { ProbeCost::Time });
        }
        if !matches!(
            fault,
            Fault::Upstream(Cause::Proxy) | Fault::TotalTimeout { .. } | Fault::UploadTimeout(_)
        ) {
            let word = match (is_loading, self.answer()) {
                (false, _) => LoadWord::NotLoading,
                (true, Some(_)) => LoadWord::Model,
                (true, None) => LoadWord::Server,
            };
            cx.fleet.set_loading(cx.now, self.placement().place(), cx.request, word);
        }
        cx.fleet.publish();
    }

    fn report(&self, cx: &mut Context<'_>, report: Report) {
        self.reporter.report(cx, report);
    }

    fn report_gaps(&mut self, cx: &mut Context<'_>, sample: Sample) {
        let first = !core::mem::replace(&mut self.judged, true);
        let first_token = if first { self.first_token(cx) } else { None };
        self.report(cx, Report::Gaps { sample, first, first_token });
        if self.reporter.is_probing() && !self.health(cx).is_some_and(Health::needs_whole_answer) {
            self.reporter.end_probe(cx, self.cost_so_far(ProbeCost::Answer));
        }
    }

    fn cost_so_far(&self, otherwise: ProbeCost) -> ProbeCost {
        let has_waited = self.overdue.arrival() == Arrival::Late
            && !self.answer().is_some_and(Answer::has_first_token);
        if has_waited { ProbeCost::Time } else { otherwise }
    }

    fn note_made(&mut self, cx: &Context<'_>) {
        let place = self.placement().place();
        if let Some(answer) = self.answer.as_mut() {
            answer.take_made().iter().for_each(|id| cx.fleet.note_made(place, *id));
        }
    }

    fn health<'a>(&self, cx: &'a Context<'_>) -> Option<&'a Health> {
        let Placement { backend, seat, ref rule, .. } = *self.placement();
        cx.fleet.backend(backend)?.server(seat.replica)?.health_under(rule)
    }

    /// The wait for the first token, if it has come and says something about the backend's load.
    fn first_token(&self, cx: &Context<'_>) -> Option<FirstToken> {
        let answer = self.answer()?;
        let ms = to_ms(answer.times().first_token? - self.asked);
        let is_fair =
            answer.has_events() && !answer.reader().worked_unseen() && self.wait_shows_load(cx);
        is_fair.then(|| self.wait_of(cx, ms))
    }

    fn wait_of(&self, cx: &Context<'_>, ms: f64) -> FirstToken {
        FirstToken {
            ms,
            input_tokens: cx.request.estimated_input(),
            asked: self.asked,
            excused_ms: 0.0,
        }
    }

    /// Whether the wait for the first token holds nothing but the backend's queue and prefill.
    fn wait_shows_load(&self, cx: &Context<'_>) -> bool {
        let loads_model = self.placement().cold || cx.past.awaits_model_since.is_some();
        !loads_model && !self.wait_is_unfair && !cx.request.may_start_late()
    }
}
