//! One backend as a worker knows it: its settings, and its copy of the health that workers share.
//!
//! Anyone may read it. Only the fleet writes.

use core::time::Duration;
use std::sync::Arc;

use super::health::{BackendHealth, Health, Limits, Loading, State};
use super::report::{Report, SampleSource};
use crate::config::{self, LoadSignal, Rule};
use crate::names::Signal;
use crate::policy::routing::View;
use crate::store::keys::{BackendKey, RuleKey};
use crate::store::{Namespace, Shared};
use crate::time::{Instant, from_ms};

/// What makes one request see a backend differently from another.
#[derive(Clone, Copy, Default)]
pub struct RequestView {
    /// From 0 to 1: decides whether it is part of a returning backend's share.
    pub share_draw: f64,
    /// The caller's own CV limit.
    pub max_cv: Option<f64>,
    pub client: Option<u32>,
}

/// A report that has not been written to the shared health yet.
struct Pending {
    at: Instant,
    rule: Arc<Rule>,
    by: SampleSource,
    report: Report,
}

pub struct Backend {
    settings: config::Backend,
    key: BackendKey,
    health: Shared<BackendHealth>,
    pending: Vec<Pending>,
}

fn limits<'a>(settings: &config::Backend, rule: &'a Rule) -> Limits<'a> {
    let max_cv = settings.max_observed_cv.unwrap_or(rule.routing.max_observed_cv);
    Limits { routing: &rule.routing, max_cv }
}

impl Backend {
    pub fn settings(&self) -> &config::Backend {
        &self.settings
    }

    pub fn key(&self) -> BackendKey {
        self.key
    }

    pub fn slots(&self) -> u32 {
        self.settings.max_concurrent.unwrap_or(u32::MAX)
    }

    /// `None` until the rule has used this backend.
    pub fn health_under(&self, rule: &Rule) -> Option<&Health> {
        self.health.copy().rule(RuleKey::of(&rule.name))
    }

    /// Whether it has been idle for so long that it may have to load its model first.
    pub fn is_cold(&self, now: Instant) -> bool {
        self.health.copy().is_cold(now, self.settings.cold_after)
    }

    /// When it began to load its model, if it is still at it.
    pub fn loading_since(&self, now: Instant) -> Option<Instant> {
        self.loading(now).map(|loading| loading.since())
    }

    /// An estimate of input tokens, corrected by what this backend has reported.
    pub fn input_tokens(&self, estimate: u64) -> u64 {
        self.health.copy().correct(estimate)
    }

    /// The longest wait for a first token that shows no load, if that is known and matters.
    pub fn first_token_patience(&self, rule: &Rule, input_tokens: u64) -> Option<Duration> {
        if !rule.routing.uses(LoadSignal::FirstToken) {
            return None;
        }
        let timing = self.health_under(rule)?.timing();
        let (_, latest) = timing.first_token_bounds(limits(&self.settings, rule), input_tokens)?;
        Some(from_ms(latest))
    }

    /// The backend as last read.
    pub fn view(&self, now: Instant, rule: &Rule, request: RequestView) -> View {
        let RequestView { share_draw, max_cv, client } = request;
        let (mut view, interval) =
            (View { key: self.key, ..View::default() }, rule.routing.probe_interval);
        if let Some(health) = self.health_under(rule) {
            let timing = health.recent_timing(now);
            let in_share = share_draw < health.share(now, interval);
            view.trouble = match health.state() {
                State::Loaded { signal, .. } | State::Returning { signal, .. } if !in_share => {
                    Some(signal)
                }
                _ => None,
            };
            view.returning = health.share(now, interval) < 1.0;
            view.probe_is_due = health.probe_is_due(now, interval);
            if let Some((limit, cv)) = max_cv.zip(timing.and_then(|timing| timing.settled_cv()))
                && matches!(view.trouble, None | Some(Signal::Cv))
            {
                view.trouble = (cv > limit).then_some(Signal::Cv);
                view.probe_is_due &= cv > limit;
            }
            view.paused_for = health.paused_for(now, client);
            if !view.paused_for.is_zero() && view.trouble != Some(Signal::Failures) {
                view.trouble = Some(Signal::Throttled);
            }
            view.excess = health.timing().excess(limits(&self.settings, rule));
            view.typical_answer_ms = timing.and_then(|timing| timing.typical_answer_ms());
            view.first_token_ms = timing.and_then(|timing| timing.first_token_ms());
        }
        if let Some(loading) = self.loading(now) {
            view.trouble = Some(Signal::Loading);
            view.load_expired = now - loading.since() >= rule.deadlines.model_load;
            view.poll_is_due = loading.poll_is_due(now);
            view.probe_is_due = loading.unpolled_for(now) >= interval;
        }
        if self.settings.drain {
            view.trouble = Some(Signal::Drained);
        }
        view
    }

    fn loading(&self, now: Instant) -> Option<Loading> {
        self.health.copy().loading().filter(|loading| loading.is_current(now))
    }

    pub(super) fn new(namespace: &Namespace, settings: config::Backend) -> Self {
        let health = namespace.value(&format!("health/{}", settings.name));
        Self { key: BackendKey::of(&settings.name), health, settings, pending: Vec::new() }
    }

    pub(super) fn refresh(&mut self) {
        self.health.refresh();
    }

    /// Keeps a report for the next write. Says whether it may change where the next request goes.
    pub(super) fn add_report(
        &mut self,
        at: Instant,
        rule: &Arc<Rule>,
        by: SampleSource,
        report: Report,
    ) -> bool {
        self.pending.push(Pending { at, rule: rule.clone(), by, report });
        let is_routine = |health: &Health| health.is_routine(limits(&self.settings, rule), report);
        self.settings.cold_after.is_some() || !self.health_under(rule).is_some_and(is_routine)
    }

    pub(super) fn publish(&mut self) {
        if !self.pending.is_empty() {
            self.write(&mut |_| ());
        }
    }

    pub(super) fn set_loading(&mut self, now: Instant, is_loading: bool) {
        if is_loading || self.health.copy().loading().is_some() {
            self.write(&mut |health| health.set_loading(now, is_loading));
        }
    }

    pub(super) fn take_probe(&mut self, now: Instant, rule: &Rule) -> bool {
        let (key, mut taken) = (RuleKey::of(&rule.name), false);
        self.write(&mut |health| taken = health.take_probe(now, key, rule.routing.probe_interval));
        taken
    }

    /// Writes the pending reports and one more change, and logs each change of state.
    fn write(&mut self, change: &mut dyn FnMut(&mut BackendHealth)) {
        let (settings, pending) = (&self.settings, core::mem::take(&mut self.pending));
        let news = self.health.update(|all| {
            let (mut news, was_loading) = (Vec::new(), all.loading().is_some());
            for &Pending { at, ref rule, by, report } in &pending {
                all.add_report(at, report);
                let limits = limits(settings, rule);
                let changed = all.with_rule(RuleKey::of(&rule.name), |health| {
                    let before = health.standing(at);
                    health.add_report(at, limits, by, report);
                    (health.standing(at) != before).then(|| health.describe(at, limits))
                });
                news.extend(changed.map(|state| format!("(rule {}) is {state}", rule.name)));
            }
            change(all);
            match (was_loading, all.loading().is_some()) {
                (false, true) => news.push("is loading its model".into()),
                (true, false) => news.push("is no longer loading".into()),
                _ => {}
            }
            news
        });
        for line in news {
            log::warn!("tokenclock: backend {} {line}", settings.name);
        }
    }
}
