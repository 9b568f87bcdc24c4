//! A call's history: when it arrived, and what its attempts have tried. Only this file writes it.
//!
//! Each retry is a new pass through the filter, so the history travels through shared data, or
//! in the relay from one leg to the next.

use core::time::Duration;

use super::next_attempt::Next;
use crate::client::cors::{self, CorsHeaders};
use crate::config::Rule;
use crate::names::{Kind, Verdict};
use crate::policy::retry::Decision;
use crate::request::stamp::Stamp;
use crate::store::Namespace;
use crate::store::calls::{self, CallRecord, Mark};
use crate::store::keys::Key;
use crate::time::Instant;

pub struct History {
    /// `None` without a front hop, and so without retries.
    stamp: Option<Stamp>,
    record: CallRecord,
    /// Those of the latest response that had any.
    cors: CorsHeaders,
    is_guessed: bool,
    /// An earlier pass was the call's last, and this one should not have come.
    is_surplus: bool,
    /// This pass gave the request an output cap where it had none.
    added_cap: bool,
    /// What follows this pass, once it has failed.
    decision: Option<Decision>,
}

impl History {
    pub fn new(stamp: Option<Stamp>, record: CallRecord, cors: CorsHeaders) -> Self {
        Self {
            stamp,
            record,
            cors,
            is_guessed: false,
            is_surplus: false,
            added_cap: false,
            decision: None,
        }
    }

    pub fn load(namespace: &Namespace, stamp: Option<Stamp>, now: Instant, unix_ms: u64) -> Self {
        let record = CallRecord { arrived: now, ..CallRecord::default() };
        let first = Self::new(stamp, record, CorsHeaders::new());
        let Some(retry) = stamp.filter(|stamp| stamp.attempt > 1) else { return first };
        let found = calls::RECORDS.take(namespace, retry.call);
        let is_guessed = found.is_none();
        let record = found.unwrap_or_else(|| {
            let spent_ms = retry.start_unix_ms.map_or(0, |start| unix_ms.saturating_sub(start));
            let arrived = now.minus(Duration::from_millis(spent_ms));
            let failed = retry.attempt - 1;
            CallRecord { arrived, failed, failed_over: true, ..CallRecord::default() }
        });
        let stored = record.has(Mark::HasCors).then(|| calls::CORS.take(namespace, retry.call));
        let cors = cors::from_stored(stored.flatten().unwrap_or_default());
        Self { record, cors, is_guessed, ..first }
    }

    pub fn record(&self) -> &CallRecord {
        &self.record
    }

    /// Why this pass is made, where a front hop makes them. It must be asked before the pass fails.
    pub fn kind(&self) -> Kind {
        match self.record.verdict {
            _ if self.stamp.is_none_or(|stamp| stamp.attempt == 1) => Kind::First,
            Some(Verdict::AwaitModel) => Kind::Poll,
            _ => Kind::Retry,
        }
    }

    /// Takes in what an attempt beside this one has added.
    pub fn catch_up(&mut self, (record, cors): (CallRecord, CorsHeaders)) {
        let awaits_model_since = record.awaits_model_since.or(self.record.awaits_model_since);
        self.record = CallRecord { awaits_model_since, ..record };
        if self.cors.is_empty() {
            self.cors = cors;
        }
    }

    /// A replica has been hedged against, so a later attempt should keep clear of it.
    pub fn note_late(&mut self, replica: Option<Key>) {
        self.record.tried.extend(replica);
    }

    pub fn has_front_hop(&self) -> bool {
        self.stamp.is_some()
    }

    /// Whether earlier attempts left no record, so that only the front hop's stamp tells of them.
    pub fn is_guessed(&self) -> bool {
        self.is_guessed
    }

    pub fn decision(&self) -> Option<Decision> {
        self.decision
    }

    /// Whether this pass has failed, and another is to follow.
    pub fn retries(&self) -> bool {
        self.decision.is_some_and(|decision| decision.verdict.retries())
    }

    pub fn is_surplus(&self) -> bool {
        self.is_surplus
    }

    pub fn may_retry(&self, rule: &Rule) -> bool {
        self.has_front_hop() && rule.retry.max_attempts > 1
    }

    /// Whether the call could be sent again without a cap that this pass has added.
    pub fn may_drop_cap(&self, rule: &Rule) -> bool {
        self.added_cap && self.may_retry(rule)
    }

    /// False if this pass should not have come. Envoy marks some failures for a retry by itself,
    /// and a front hop may try more often than it was asked to.
    pub fn accept_pass(&mut self, max_attempts: u32) -> bool {
        let spent = (self.record.failed >= max_attempts).then_some(Verdict::MaxAttempts);
        let against = self.record.verdict.or(spent).filter(|verdict| !verdict.retries());
        self.decision = against.map(Decision::from);
        self.is_surplus = against.is_some() && self.record.verdict.is_some();
        against.is_none()
    }

    pub fn cors(&self) -> &CorsHeaders {
        &self.cors
    }

    pub fn note_cors(&mut self, cors: CorsHeaders) {
        if !cors.is_empty() {
            self.cors = cors;
            self.mark(Mark::HasCors);
        }
    }

    fn mark(&mut self, mark: Mark) {
        if !self.record.has(mark) {
            self.record.barred.push(mark.key().into());
        }
    }

    pub fn note_added_cap(&mut self) {
        self.added_cap = true;
    }

    pub fn note_model_wait(&mut self, since: Instant) {
        self.record.awaits_model_since.get_or_insert(since);
    }

    pub fn add_failure(&mut self, now: Instant, next: &Next) {
        let (record, decision) = (&mut self.record, next.decision);
        self.decision = Some(decision);
        for (known, new) in [(&mut record.tried, &next.tried), (&mut record.barred, &next.barred)] {
            for key in new {
                if !known.contains(key) {
                    known.push(*key);
                }
            }
        }
        let moves = matches!(decision.verdict, Verdict::Failover | Verdict::Sibling);
        record.verdict = Some(if moves { Verdict::Failover } else { decision.verdict });
        (record.next, record.not_before) = (next.key, now + decision.wait);
        record.failed_over |= moves;
        if decision.verdict == Verdict::AwaitModel {
            self.note_model_wait(now);
        } else {
            record.failed += 1;
        }
    }

    /// The call is sent again without the cap that the filter added. That was the filter's fault,
    /// so it is not one of the call's failures.
    pub fn add_refused_cap(&mut self) {
        self.mark(Mark::CapRefused);
        self.record.verdict = Some(Verdict::SameBackend);
        self.decision = Some(Verdict::SameBackend.into());
    }

    /// The attempt that follows continues the answer. With no failure added, it goes where this one went.
    pub fn note_continuation(&mut self) {
        let next = self.decision.get_or_insert(Verdict::Continued.into());
        next.verdict = Verdict::Continued;
    }

    /// Leaves the history for the call's next pass.
    pub fn save(&self, namespace: &Namespace, now: Instant) {
        if let Some(stamp) = self.stamp {
            calls::RECORDS.leave(namespace, now, stamp.call, &self.record);
            if !self.cors.is_empty() {
                calls::CORS.leave(namespace, now, stamp.call, &cors::to_stored(&self.cors));
            }
        }
    }
}
