//! What follows from a fault: for the backend's health, and for the rest of the call.

use super::{Action, Attempt, Phase, Reply};
use crate::guard::Guard;
use crate::health::{Loading, Report};
use crate::names::{Cause, Limit, Outcome, Verdict};
use crate::retry::{self, Case, Decision, Fault, Target};
use crate::shared::calls;
use crate::time::Instant;

impl Attempt {
    /// Nothing more is timed or asked for.
    pub(super) fn end(&mut self, now: Instant, outcome: Outcome) {
        self.outcome.get_or_insert(outcome);
        self.ended.get_or_insert((now, outcome));
        self.waiting.stop(now);
        self.phase = Phase::Over;
    }

    /// Answers a request that no backend has seen.
    pub(super) fn refuse(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        outcome: Outcome,
    ) -> Option<Action> {
        self.leave(guard, now);
        Some(Action::Reply(self.reply(guard, now, outcome)))
    }

    pub(super) fn leave(&mut self, guard: &mut Guard, now: Instant) {
        if self.waiting.claim.take().is_some() || self.slot.is_some() {
            guard.leave(now, self.id, self.slot.take());
        }
    }

    /// Envoy marks some failures for a retry by itself, and a front hop may try more often than it
    /// was asked to. Such a pass ends here.
    pub(super) fn refuse_unwanted_retry(
        &mut self,
        guard: &mut Guard,
        now: Instant,
    ) -> Option<Action> {
        let spent = self.call.failed >= self.rule.retry.max_attempts;
        let verdict = self.call.verdict.or(spent.then_some(Verdict::MaxAttempts));
        self.notes.retry = Some(verdict.filter(|verdict| !verdict.retries())?);
        self.notes.cause = Some(Cause::Connection);
        self.refuse(guard, now, Outcome::UpstreamError)
    }

    /// A deadline has passed.
    pub(super) fn expire(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        outcome: Outcome,
    ) -> Option<Action> {
        if self.dispatched.is_none() {
            return self.refuse(guard, now, outcome);
        }
        if self.answer.as_ref().is_some_and(|it| it.reader.ended() || it.error_body.is_some()) {
            // The client has all that there is to have. Only the connection is left.
            self.blame_status(guard, now);
            self.limit(Limit::LeftOpen);
            if !self.enforces() {
                self.outcome.get_or_insert(Outcome::Ok);
                return None;
            }
            self.complete(guard, now);
            return Some(Action::Cut(None));
        }
        match outcome {
            // A long answer or a short budget is not the backend's fault. Total silence is.
            Outcome::TotalTimeout => {
                let had_all_the_time =
                    self.total() == self.rule.deadlines.total && self.call.failed == 0;
                if had_all_the_time && self.answer.is_none() && self.scanner.is_none() && !self.cold
                {
                    self.report(guard, now, Report::Failed { mid_stream: false });
                }
                let committed = self.phase == Phase::Committed;
                let verdict = if committed { Verdict::Committed } else { Verdict::DoesNotFit };
                (self.outcome, self.notes.retry) = (Some(outcome), Some(verdict));
            }
            Outcome::FirstTokenTimeout => self.fail(guard, now, outcome, Fault::MissedFirstToken),
            _ => self.fail(guard, now, outcome, Fault::Upstream(Cause::Connection)),
        }
        match self.phase {
            Phase::Committed => self.cut(guard, now, outcome),
            _ => self.enforces().then(|| Action::Reply(self.reply(guard, now, outcome))),
        }
    }

    /// Envoy could not get a response from the backend, and has made its own.
    pub(super) fn fail_to_connect(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        cause: Cause,
        status: u16,
    ) -> Option<Action> {
        let backend = self.backend.and_then(|id| guard.backends.get(id));
        let loads =
            cause == Cause::Refused && backend.is_some_and(|it| it.settings.refused_means_loading);
        let cause = if loads { Cause::Loading } else { cause };
        self.fail(guard, now, Outcome::UpstreamError, Fault::Upstream(cause));
        if !self.enforces() {
            self.end(now, Outcome::UpstreamError);
            return Some(Action::Commit(Vec::new()));
        }
        self.notes.status = Some(status);
        Some(Action::Reply(self.reply(guard, now, self.outcome.unwrap_or(Outcome::UpstreamError))))
    }

    /// An error inside a 200 passes unchanged, unless there is something better to say.
    pub(super) fn reply_instead_of_error(&mut self, guard: &Guard, now: Instant) -> Option<Reply> {
        let outcome =
            self.outcome.filter(|&it| self.retries() || it == Outcome::ModelLoadTimeout)?;
        Some(self.reply(guard, now, outcome))
    }

    pub(super) fn retries(&self) -> bool {
        self.enforces() && self.notes.retry.is_some_and(Verdict::retries)
    }

    /// Starts or stops the backend's loading clock.
    pub(super) fn note_loading(&self, guard: &mut Guard, now: Instant, loading: bool) {
        let Some(backend) = self.backend.and_then(|id| guard.backends.get_mut(id)) else { return };
        if loading || backend.health.copy().loading.is_some() {
            backend.write(&mut |health| {
                health.loading = loading.then(|| Loading::confirm(health.loading, now))
            });
        }
    }

    /// Records the attempt's first fault, and decides on a retry.
    pub(super) fn fail(&mut self, guard: &mut Guard, now: Instant, outcome: Outcome, fault: Fault) {
        if self.outcome.is_some() {
            return;
        }
        let mid_stream = self.answer.as_ref().is_some_and(|answer| answer.first_token.is_some());
        let loading = fault == Fault::Upstream(Cause::Loading);
        match fault {
            Fault::Upstream(
                Cause::Loading | Cause::ContextLength | Cause::Rejected | Cause::Proxy,
            ) => {}
            _ => self.report(guard, now, Report::Failed { mid_stream }),
        }
        if fault != Fault::Upstream(Cause::Proxy) {
            self.note_loading(guard, now, loading);
        }
        guard.backends.flush();
        if let (Outcome::UpstreamError, Fault::Upstream(cause)) = (outcome, fault) {
            self.notes.cause = Some(cause);
        }
        let load_expired = loading && now >= self.model_due(guard, now);
        // Observing commits at once, where enforcing would have held until the first token.
        let committed = if self.enforces() { self.phase == Phase::Committed } else { mid_stream };
        let decision = match committed {
            true => Verdict::Committed.into(),
            false => self.decide(guard, now, fault, loading && !load_expired, true),
        };
        let gives_up = load_expired && !committed && !decision.verdict.retries();
        self.outcome = Some(if gives_up { Outcome::ModelLoadTimeout } else { outcome });
        self.notes.retry = Some(decision.verdict);
        let next = decision.next.and_then(|id| guard.backends.get(id));
        self.notes.retry_to = decision.next;

        let call = &mut self.call;
        (call.verdict, call.next) = (Some(decision.verdict), next.map(|backend| backend.key));
        call.not_before = now + decision.wait;
        call.failed_over |= decision.verdict == Verdict::Failover;
        if decision.verdict == Verdict::AwaitModel {
            call.awaits_model_since.get_or_insert(now);
        } else {
            call.failed += 1;
        }
        if self.retries() {
            self.leave_record(guard, now);
        }
    }

    pub(super) fn leave_record(&self, guard: &Guard, now: Instant) {
        if let Some(stamp) = self.stamp {
            calls::leave(&guard.space, now, stamp.call, &self.call);
        }
    }

    /// What would follow from a fault, without the retry budget. It changes nothing.
    pub(super) fn foresee(&mut self, guard: &mut Guard, now: Instant, fault: Fault) -> Verdict {
        let call = self.call.clone();
        let decision = self.decide(guard, now, fault, false, false);
        self.call = call;
        decision.verdict
    }

    fn decide(
        &mut self,
        guard: &mut Guard,
        now: Instant,
        fault: Fault,
        may_await_model: bool,
        may_pay: bool,
    ) -> Decision {
        let targets = self.targets(guard, now, fault);
        let case = Case {
            fault,
            retry_after: self.answer.as_ref().and_then(|answer| answer.retry_after),
            failed: self.call.failed + 1,
            failed_over: self.call.failed_over,
            remaining: self.total_due() - now,
            may_await_model,
            jitter: guard.random.f64(),
        };
        let mut rule = self.rule.retry;
        if self.stamp.is_none() {
            rule.max_attempts = 1;
        }
        let pay =
            || may_pay && (!self.enforces() || guard.ledger.spend_retry(now, rule.budget_ratio));
        retry::decide(&rule, &case, &targets, pay)
    }

    /// Adds this attempt to the call's history, and describes where the next could go.
    fn targets(&mut self, guard: &mut Guard, now: Instant, fault: Fault) -> Vec<Target> {
        let views = self.views(guard, now);
        guard.ledger.refresh();
        let failed = self.backend.and_then(|id| guard.backends.get(id));
        let asked_for = self.facts.as_ref().and_then(|facts| facts.model.as_deref());
        let failed_model = failed.and_then(|it| it.settings.model.as_deref()).or(asked_for);
        let declined = self.answer.as_ref().is_some_and(|answer| answer.declines_retry);
        let estimate = self.estimated_input();
        let call = &mut self.call;
        let target = |view: crate::routing::View| {
            let backend = guard.backends.get(view.id)?;
            let (key, same) = (backend.key, Some(view.id) == self.backend);
            let bars = match fault {
                Fault::Upstream(Cause::ContextLength) => {
                    backend.settings.model.as_deref().or(asked_for) == failed_model
                }
                // Real servers finish an abandoned prefill, so a second would only wait behind it.
                Fault::MissedFirstToken => same,
                Fault::Upstream(_) => same && declined,
            };
            for (list, belongs) in [(&mut call.tried, same), (&mut call.barred, bars)] {
                if belongs && !list.contains(&key) {
                    list.push(key);
                }
            }
            let health = backend.health_under(&self.rule);
            let slots = backend.settings.max_concurrent.unwrap_or(u32::MAX);
            Some(Target {
                view,
                same,
                tried: call.tried.contains(&key),
                barred: call.barred.contains(&key),
                has_slot: guard.ledger.in_flight(now, key) < slots,
                first_token_limit: self
                    .rule
                    .deadlines
                    .first_token_for(self.input_tokens, backend.settings.first_token),
                first_token_ms: health.and_then(|it| it.expected_first_token_ms(now, estimate)),
                generation_ms: health.and_then(|it| it.generation_ms()),
            })
        };
        views.into_iter().filter_map(target).collect()
    }
}
