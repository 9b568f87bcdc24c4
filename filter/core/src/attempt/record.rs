//! The end of an attempt: its slot goes back, and it leaves its timeline.

use core::time::Duration;

use super::{Attempt, Ending, Phase};
use crate::config::LogTimelines;
use crate::guard::Guard;
use crate::headers::label;
use crate::metrics::Ended;
use crate::names::{Cause, Outcome};
use crate::retry::Fault;
use crate::time::{Instant, to_ms};
use crate::timeline::{AppliedDeadlines, Timeline, round};

impl Attempt {
    /// Whether the attempt knows how it ended, so that [`Self::close`] need not be told.
    pub fn is_over(&self) -> bool {
        self.phase == Phase::Over
    }

    /// Must be called once for every attempt, however its stream ended. Gives the timeline's JSON.
    pub fn close(mut self, guard: &mut Guard, now: Instant, ending: Ending) -> String {
        if !self.is_over() {
            self.break_off(guard, now, ending);
        }
        guard.timers.cancel(self.id, &mut self.timer);
        self.leave(guard, now);
        guard.backends.flush_if_urgent();
        self.note_unread_stream();

        let replaced_model = self.backend_model(guard).filter(|_| self.notes.replaced_model);
        let mut timeline = core::mem::take(&mut self.notes).into_timeline(guard);
        timeline.backend_model = replaced_model.map(String::from);
        self.describe_request(guard, &mut timeline);
        self.describe_times(now, &mut timeline);
        self.describe_answer(&mut timeline);
        let json = timeline.to_json();
        let wanted = match guard.config.log_timelines {
            LogTimelines::Off => false,
            LogTimelines::Failures => self.outcome != Some(Outcome::Ok),
            LogTimelines::All => true,
        };
        if wanted && guard.random.f64() * 100.0 < guard.config.log_sample_percent {
            // Istio's proxies log nothing below this level unless told to.
            log::warn!("tokenclock timeline {json}");
        }
        guard.count(now, Ended { timeline, mode: self.mode, rerouted: self.rerouted });
        json
    }

    fn break_off(&mut self, guard: &mut Guard, now: Instant, ending: Ending) {
        self.read_facts(guard);
        let unseen = ending == Ending::Reset { unseen: true };
        if unseen && self.enforces() {
            self.phase = Phase::Held;
        }
        self.blame_status(guard, now);
        // Clients close as soon as they have read the end marker.
        if !unseen
            && self.answer.as_ref().is_some_and(|it| it.reader.ended() || it.error_body.is_some())
        {
            return self.complete(guard, now);
        }
        let cause = match ending {
            Ending::ClientGone => return self.end(now, Outcome::ClientGone),
            Ending::Reset { .. } => Cause::Connection,
            Ending::Proxy => Cause::Proxy,
        };
        self.fail(guard, now, Outcome::UpstreamError, Fault::Upstream(cause));
        if unseen && !self.retries() {
            // Envoy has answered past the filter, with the retry mark. The next pass must know.
            self.leave_record(guard, now);
        }
        self.end(now, Outcome::UpstreamError);
    }

    fn describe_request(&self, guard: &Guard, timeline: &mut Timeline) {
        let backend = self.backend.and_then(|id| guard.backends.get(id)).map(|it| &it.settings);
        timeline.backend = backend.map(|backend| backend.name.clone());
        timeline.region =
            backend.and_then(|it| it.region.clone()).or_else(|| guard.config.region.clone());
        timeline.mode = Some(self.mode.as_str().into());
        timeline.rule = Some(self.rule.name.clone());
        timeline.class = Some(self.request.class.as_str().into());
        timeline.dialect = Some(self.request.endpoint.dialect.as_str().into());
        if let Some(facts) = &self.facts {
            timeline.model = facts.model.as_ref().map(|model| label(model.as_bytes()));
            // Half a body may not have come to the flag yet.
            let whole = self.scanner.is_none();
            timeline.streaming = (whole || facts.streams).then_some(facts.streams);
            timeline.input_tokens = whole.then_some(self.input_tokens);
            timeline.input_tokens_estimated = whole;
        }
        let waited = self.call.awaits_model_since.is_some();
        timeline.cold_start = (self.dispatched.is_some() || waited).then_some(self.cold || waited);
        timeline.outcome = self.outcome.unwrap_or(Outcome::Ok).as_str().into();
        let observed = self.ended.filter(|_| !self.enforces());
        timeline.observed_outcome = observed.map(|(_, outcome)| outcome.as_str().into());
    }

    fn describe_times(&self, now: Instant, timeline: &mut Timeline) {
        let end = self.ended.map_or(now, |(end, _)| end);
        let some = |span: Duration| (!span.is_zero()).then(|| to_ms(span));
        let (backoff, model) = (self.waiting.backoff, self.waiting.model);
        let before_dispatch = self.dispatched.unwrap_or(end) - self.arrived;
        timeline.earlier_attempts_ms =
            (timeline.attempt > 1).then(|| to_ms(self.arrived - self.call.arrived));
        (timeline.backoff_ms, timeline.model_load_ms) = (some(backoff), some(model));
        timeline.queue_ms = Some(to_ms(before_dispatch.saturating_sub(backoff + model)));
        timeline.total_ms = Some(to_ms(end - self.arrived));
        timeline.budget_left_ms = Some(to_ms(self.total_due() - end));
        timeline.deadlines = Some(AppliedDeadlines {
            queue_ms: Some(to_ms(self.rule.deadlines.queue)),
            first_token_ms: self.streams().then(|| to_ms(self.first_token_limit())),
            stall_ms: self.streams().then(|| to_ms(self.rule.deadlines.stall)),
            total_ms: Some(to_ms(self.total())),
        });
        let Some(dispatched) = self.dispatched else { return };
        let since_dispatch = |moment: Option<Instant>| moment.map(|it| to_ms(it - dispatched));
        let answer = self.answer.as_ref();
        let first_token = answer.and_then(|answer| answer.first_token);
        timeline.first_token_ms = since_dispatch(first_token);
        timeline.stream_ms = first_token.map(|first| to_ms(end - first));
        timeline.unanswered_ms = since_dispatch(first_token.is_none().then_some(end));
        timeline.headers_ms = since_dispatch(answer.map(|answer| answer.headers_at));
        timeline.first_byte_ms = since_dispatch(answer.and_then(|answer| answer.first_byte));
        timeline.first_text_ms = since_dispatch(answer.and_then(|answer| answer.first_text));
    }

    fn describe_answer(&self, timeline: &mut Timeline) {
        let Some(answer) = self.answer.as_ref().filter(|it| it.error_body.is_none()) else {
            return;
        };
        timeline.gap_mean_ms = answer.gaps.mean_ms().map(round);
        timeline.gap_cv = answer.gaps.cv().map(round);
        timeline.gap_max_ms = answer.gaps.longest().map(to_ms);
        let usage = answer.reader.usage();
        if usage.input.is_some() {
            (timeline.input_tokens, timeline.input_tokens_estimated) = (usage.input, false);
        }
        let counted = answer.has_events().then_some(answer.tokens);
        timeline.output_tokens = usage.output.or(counted);
        timeline.output_tokens_estimated = usage.output.is_none() && counted.is_some();
        (timeline.cached_tokens, timeline.reasoning_tokens) = (usage.cached, usage.reasoning);
        let read = answer.has_events() || usage.output.is_some();
        timeline.tool_calls = read.then(|| answer.reader.tool_calls());
        timeline.split_first_token(usage.prefill_ms);
    }
}
