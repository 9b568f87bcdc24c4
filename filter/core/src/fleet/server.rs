//! One server, a backend or a replica, as a worker knows it: its copy of the health that workers
//! share, and the reports that it has yet to write.

use core::time::Duration;
use std::sync::Arc;

use super::health::{Entry, GOOD_PROBES, Health, Limits, Loading, ServerHealth, State, Witness};
use super::report::{Report, SampleSource};
use crate::config::{self, Rule};
use crate::names::Signal;
use crate::policy::routing::{Rank, View};
use crate::store::Shared;
use crate::store::keys::{Key, ModelKey, ReplicaKey, RuleKey};
use crate::time::Instant;

/// A replica that has just failed a trial gets no other for this long.
const TRIAL_REST: Duration = Duration::from_millis(500);

/// What makes one request see a server differently from another.
#[derive(Clone, Copy)]
pub struct Viewpoint<'a> {
    pub now: Instant,
    pub rule: &'a Rule,
    /// From 0 to 1: decides whether it is part of a returning server's share.
    pub share_draw: f64,
    /// The caller's own CV limit.
    pub max_cv: Option<f64>,
    pub client: Option<u32>,
    /// `None` stands for any.
    pub model: Option<ModelKey>,
    /// What becomes of it says something about the server.
    pub may_probe: bool,
    /// Its answer will have gaps to measure, as far as is known.
    pub shows_gaps: bool,
    /// Replicas that it should not go to again.
    pub avoids: &'a [Key],
    /// It refers to what its backend has made, and perhaps to what one replica has.
    pub is_pinned: bool,
    pub maker: Option<ReplicaKey>,
}

impl<'a> Viewpoint<'a> {
    /// That of no request in particular. It is outside any share short of the whole.
    pub fn general(now: Instant, rule: &'a Rule) -> Self {
        Self {
            now,
            rule,
            share_draw: 1.0 - f64::EPSILON,
            max_cv: None,
            client: None,
            model: None,
            may_probe: true,
            shows_gaps: true,
            avoids: &[],
            is_pinned: false,
            maker: None,
        }
    }
}

/// A report that has not been written to the shared health yet.
#[derive(Clone)]
pub struct Pending {
    pub at: Instant,
    pub rule: Arc<Rule>,
    pub by: SampleSource,
    pub report: Report,
    /// Set on what a replica passes on to its pool.
    pub witness: Option<Witness>,
}

/// What a server's health is judged beside.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub backend: &'a config::Backend,
    /// For a replica, its pool's health.
    pub pool: Option<&'a ServerHealth>,
}

impl Setting<'_> {
    /// The model that the backend is asked for, when a client asks for this one.
    pub fn model(&self, asked: ModelKey) -> ModelKey {
        if self.backend.model.is_some() { ModelKey::default() } else { asked }
    }
}

/// What a write has brought about.
#[derive(Default)]
pub struct Written {
    /// Some standing has changed.
    pub is_news: bool,
    /// A replica's reports, for its pool.
    pub for_pool: Vec<Pending>,
    /// The rules under which a replica has been slow for so long that it doubts its baselines.
    pub outgrown: Vec<RuleKey>,
}

pub struct Server {
    /// Its name in the log.
    title: String,
    replica: Option<ReplicaKey>,
    shared: Shared<ServerHealth>,
    pending: Vec<Pending>,
}

impl Server {
    pub fn new(title: String, replica: Option<ReplicaKey>, shared: Shared<ServerHealth>) -> Self {
        Self { title, replica, shared, pending: Vec::new() }
    }

    /// `None` for a replica that nothing has been written of.
    pub fn health(&self) -> Option<&ServerHealth> {
        Some(self.shared.copy()).filter(|health| health.replica() == self.replica)
    }

    /// `None` until the rule has used this server.
    pub fn health_under(&self, rule: &Rule) -> Option<&Health> {
        self.health()?.rule(RuleKey::of(&rule.name))
    }

    pub fn loading(&self, now: Instant, model: Option<ModelKey>) -> Option<Loading> {
        self.health()?.loads(model).find(|loading| loading.is_current(now))
    }

    pub fn limits<'a>(&self, now: Instant, setting: Setting<'_>, rule: &'a Rule) -> Limits<'a> {
        limits(now, setting, self.replica, rule)
    }

    /// The server as last read.
    pub fn view(&self, setting: Setting<'_>, from: &Viewpoint<'_>) -> View {
        let Viewpoint { now, rule, .. } = *from;
        let (mut view, interval) = (View::default(), rule.routing.probe_interval);
        if let Some(health) = self.health_under(rule) {
            let timing = health.recent_timing(now);
            view.share = health.share(now, interval);
            view.trouble = match health.state() {
                State::Loaded { signal, .. } | State::Returning { signal, .. } => Some(signal),
                State::Healthy => None,
            }
            .filter(|_| from.share_draw >= view.share);
            let fell_silent = self.health().is_some_and(ServerHealth::fell_silent);
            view.probe_is_due = from.may_probe
                && health.probe_is_due(now, interval)
                && (from.shows_gaps || !health.needs_stream(now, interval, fell_silent));
            view.probe_is_pressing = health.probe_is_pressing(now, interval);
            if let Some((limit, cv)) = from.max_cv.zip(timing.and_then(|it| it.settled_cv()))
                && matches!(view.trouble, None | Some(Signal::Cv))
            {
                view.trouble = (cv > limit).then_some(Signal::Cv);
                view.probe_is_due &= cv > limit;
            }
            view.paused_for = health.paused_for(now, from.client);
            if !view.paused_for.is_zero() && view.trouble != Some(Signal::Failures) {
                view.trouble = Some(Signal::Throttled);
            }
            if view.is(Signal::Failures) && self.health().is_some_and(ServerHealth::refuses_key) {
                view.trouble = Some(Signal::KeyRejected);
            }
            view.is_silent = view.share == 0.0 && health.timing().is_unanswered();
            view.has_open_failure = health.has_open_failure();
            view.last_served = health.last_served();
            view.excess = health.timing().excess(Limits::new(setting.backend, &rule.routing));
            view.typical_answer_ms = timing.and_then(|timing| timing.typical_answer_ms());
            view.first_token_ms = timing.and_then(|timing| timing.first_token_ms());
        }
        if let Some(loading) = self.loading(now, from.model.map(|model| setting.model(model))) {
            view.trouble = Some(Signal::Loading);
            view.load_expired = now - loading.since() >= rule.deadlines.model_load;
            view.poll_is_due = loading.poll_is_due(now);
            view.probe_is_due = loading.unpolled_for(now) >= interval;
        }
        if view.trouble.is_some() {
            view.trial_slots = self.trial_slots(&view, from);
        }
        view
    }

    /// A pool that is short of room cannot wait for probes to bring a replica back.
    fn trial_slots(&self, view: &View, from: &Viewpoint<'_>) -> u32 {
        let has_rested = self.health().is_some_and(|it| from.now - it.heard() >= TRIAL_REST);
        let can_afford_failure =
            from.may_probe && from.avoids.is_empty() && from.rule.retry.max_attempts > 1;
        let is_only_uneven = || {
            view.is(Signal::Cv)
                && self.health_under(from.rule).is_some_and(|it| it.timing().keeps_pace())
        };
        match view.rank() {
            _ if !view.paused_for.is_zero() => 0,
            rank if rank == Rank::Loading || view.has_open_failure || view.is_silent => {
                (has_rested && can_afford_failure).into()
            }
            _ if view.share > 0.0 || view.is_mending() || is_only_uneven() => u32::MAX,
            _ => GOOD_PROBES.into(),
        }
    }

    pub fn refresh(&mut self) {
        self.shared.refresh();
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Keeps a report for the next write. Says whether it may change where the next request goes.
    pub fn add_report(&mut self, setting: Setting<'_>, pending: Pending) -> bool {
        let Pending { at, ref rule, report, .. } = pending;
        let is_routine =
            |health: &Health| health.is_routine(self.limits(at, setting, rule), report);
        let is_news = setting.backend.cold_after.is_some()
            || !self.health_under(rule).is_some_and(is_routine);
        self.pending.push(pending);
        is_news
    }

    pub fn add_from_replica(&mut self, reports: Vec<Pending>) {
        self.pending.extend(reports);
    }

    /// Writes the pending reports and one more change, and logs each change of state.
    pub fn write(
        &mut self,
        setting: Setting<'_>,
        change: &mut dyn FnMut(&mut ServerHealth),
    ) -> Written {
        let (replica, pending) = (self.replica, core::mem::take(&mut self.pending));
        let (written, lines) = self.shared.update(|health| {
            replica.into_iter().for_each(|replica| health.belong_to(replica));
            let (mut written, mut lines) = (Written::default(), Vec::new());
            let was_loading = health.loads(None).next().is_some();
            for pending in &pending {
                let news = apply(health, setting, replica, pending, &mut written);
                lines.extend(news.map(|state| format!("(rule {}) is {state}", pending.rule.name)));
            }
            change(health);
            match (was_loading, health.loads(None).next().is_some()) {
                (false, true) => lines.push("is loading its model".into()),
                (true, false) => lines.push("is no longer loading".into()),
                _ => {}
            }
            (written, lines)
        });
        for line in &lines {
            log::warn!("tokenclock: {} {line}", self.title);
        }
        Written { is_news: !lines.is_empty(), ..written }
    }
}

fn limits<'a>(
    now: Instant,
    setting: Setting<'_>,
    replica: Option<ReplicaKey>,
    rule: &'a Rule,
) -> Limits<'a> {
    let own = Limits::new(setting.backend, &rule.routing);
    match setting.pool.zip(replica) {
        Some((pool, replica)) => pool.limits_for(now, replica, RuleKey::of(&rule.name), own),
        None => own,
    }
}

/// Gives the new standing in words, if the report has changed it.
fn apply(
    health: &mut ServerHealth,
    setting: Setting<'_>,
    replica: Option<ReplicaKey>,
    pending: &Pending,
    written: &mut Written,
) -> Option<String> {
    let Pending { at, by, report, .. } = *pending;
    let (rule, limits) =
        (RuleKey::of(&pending.rule.name), limits(at, setting, replica, &pending.rule));
    let entry = Entry { at, rule, limits, by, report };
    if let Some(witness) = pending.witness {
        health.learn(entry, witness);
        return None;
    }
    let Some((pool, replica)) = setting.pool.zip(replica) else { return health.judge(entry).1 };
    health.adopt_baselines(rule, pool);
    let has_baselines =
        |health: &ServerHealth| health.rule(rule).is_some_and(|it| it.timing().has_baselines());
    let had_baselines = has_baselines(health);
    let (report, news) = health.judge(entry);
    if had_baselines && !has_baselines(health) {
        written.outgrown.push(rule);
    }
    if !matches!(report, Report::Sent | Report::Prompt { .. } | Report::Probed(_)) {
        let witness = Some(health.witness(replica, rule));
        written.for_pool.push(Pending { report, witness, ..pending.clone() });
    }
    news
}
