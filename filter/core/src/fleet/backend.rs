//! One backend as a worker knows it: its settings, its health as a whole, and its replicas.
//!
//! A backend with one host is judged as a whole. In a pool each replica is judged, and the whole
//! keeps their baselines and averages, and the failures that reached no host.
//!
//! Anyone may read it. Only the fleet writes.

use core::time::Duration;

use super::health::{Health, Limits, LoadWord, ServerHealth, longest_prefill_ms};
use super::pacing::Pacing;
use super::pool::{Pool, Turn};
use super::report::{Failure, Report};
use super::server::{Pending, Server, Setting, Viewpoint};
use crate::config::{self, LoadSignal, Rule};
use crate::names::Signal;
use crate::policy::routing::View;
use crate::store::Namespace;
use crate::store::keys::{BackendKey, ModelKey, ReplicaKey, RuleKey};
use crate::store::ledger::Load;
use crate::time::{Instant, from_ms};

/// A batch writes this many replicas' reports that only confirm their health. The others wait, so
/// that a large pool costs no more than a small one.
const ROUTINE_REPLICAS_PER_BATCH: usize = 8;

pub struct Backend {
    settings: config::Backend,
    key: BackendKey,
    whole: Server,
    pool: Pool,
    pacing: Pacing,
}

impl Backend {
    pub fn settings(&self) -> &config::Backend {
        &self.settings
    }

    pub fn key(&self) -> BackendKey {
        self.key
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// A replica, or with none the backend as a whole. `None` for a replica that has been forgotten.
    pub fn server(&self, replica: Option<ReplicaKey>) -> Option<&Server> {
        replica.map_or(Some(&self.whole), |replica| self.pool.server(replica))
    }

    /// What a replica's health is judged beside.
    pub fn setting(&self) -> Setting<'_> {
        Setting { backend: &self.settings, pool: self.whole.health() }
    }

    /// `None` until the rule has used this backend.
    pub fn health_under(&self, rule: &Rule) -> Option<&Health> {
        self.whole.health_under(rule)
    }

    /// Whether it has been idle for so long that it may have to load its model first.
    pub fn is_cold(&self, now: Instant, replica: Option<ReplicaKey>) -> bool {
        let (health, after) =
            (self.server(replica).and_then(Server::health), self.settings.cold_after);
        health.map_or(after.is_some(), |health| health.is_cold(now, after))
    }

    /// When it began to load its model, if it is still at it. A pool is when all its replicas are.
    pub fn loading_since(&self, now: Instant, model: ModelKey) -> Option<Instant> {
        let since =
            |server: &Server| Some(server.loading(now, Some(self.setting().model(model)))?.since());
        let mut replicas = self.pool.present().map(|replica| since(replica.server()));
        since(&self.whole)
            .or_else(|| replicas.try_fold(None, |latest, it| Some(latest.max(Some(it?))))?)
    }

    /// An estimate of input tokens, corrected by what this backend has reported.
    pub fn input_tokens(&self, estimate: u64) -> u64 {
        self.whole.health().map_or(estimate, |health| health.correct(estimate))
    }

    /// The longest wait for a first token that shows no load, if that is known and matters.
    pub fn first_token_patience(&self, rule: &Rule, input_tokens: u64) -> Option<Duration> {
        if !rule.routing.uses(LoadSignal::FirstToken) {
            return None;
        }
        let (timing, limits) =
            (self.health_under(rule)?.timing(), Limits::new(&self.settings, &rule.routing));
        Some(from_ms(timing.first_token_bounds(limits, input_tokens)?.1))
    }

    /// The longest that it takes to read a prompt of which it has nothing cached.
    pub fn longest_prefill(&self, rule: &Rule, input_tokens: u64) -> Duration {
        let gap_ms = self.health_under(rule).and_then(|it| it.timing().gap_baseline_ms());
        from_ms(longest_prefill_ms(input_tokens, gap_ms))
    }

    /// The replica on which this turn's conversation has left a cache, and its slots.
    pub(super) fn cached_on(&mut self, now: Instant, turn: Turn<'_>) -> Option<(ReplicaKey, u32)> {
        let slots = self.settings.max_concurrent_per_replica?;
        Some((self.pool.cached_on(now, turn)?, slots))
    }

    /// The backend as last read.
    pub fn view(&self, from: &Viewpoint<'_>, load: Load<'_>) -> View {
        let whole = View { key: self.key, ..self.whole.view(self.setting(), from) };
        let mut view = self.pool.view(self.setting(), from, whole, load);
        let most = self.settings.max_concurrent.unwrap_or(u32::MAX);
        (view.slots, view.spare_slots) = (view.slots.min(most), view.spare_slots.min(most));
        // What it has made exists nowhere else, so draining it lets those conversations finish.
        if self.settings.drain && !from.is_pinned {
            view.trouble = Some(Signal::Drained);
        }
        View { key: self.key, is_paced: self.pacing.is_too_soon(from.now), ..view }
    }
}

/// What the fleet changes.
impl Backend {
    pub(super) fn new(namespace: &Namespace, settings: config::Backend) -> Self {
        let name = &settings.name;
        let health = namespace.value(&format!("health/{name}"));
        Self {
            key: BackendKey::of(name),
            whole: Server::new(format!("backend {name}"), None, health),
            pool: Pool::new(namespace, name),
            pacing: Pacing::default(),
            settings,
        }
    }

    /// The pool, and what its replicas are judged beside.
    pub(super) fn pool_mut(&mut self) -> (&mut Pool, Setting<'_>) {
        (&mut self.pool, Setting { backend: &self.settings, pool: self.whole.health() })
    }

    /// Reads what a request needs. A backend that is not known as a pool is only asked whether it
    /// has become one if `may_be_pool`.
    pub(super) fn refresh(&mut self, now: Instant, may_be_pool: bool) {
        self.whole.refresh();
        if self.pool.is_pool() || may_be_pool {
            self.pool.refresh(now);
        }
    }

    /// Writes what this worker knows of one server, and reads what the others do.
    pub(super) fn catch_up(&mut self, replica: Option<ReplicaKey>) {
        if self.server(replica).is_some_and(Server::has_pending) {
            self.write(replica, &mut |_| ());
        } else if let Some(replica) = replica {
            self.pool.refresh_replica(replica);
        } else {
            self.whole.refresh();
        }
    }

    pub(super) fn catch_up_with_replicas(&mut self) {
        self.write_replicas(usize::MAX);
        self.pool.refresh_all();
    }

    /// Keeps a report for the next write. Says whether it may change where the next request goes.
    pub(super) fn add_report(&mut self, replica: Option<ReplicaKey>, pending: Pending) -> bool {
        if replica.is_none() {
            self.pacing.note(pending.at, pending.report);
        }
        let (pool, setting) = self.pool_mut();
        // Envoy may send the next call to the same host, unless it is told otherwise.
        let pauses_all =
            matches!(pending.report, Report::Throttled(_)) && !pending.rule.routing.steer_replicas;
        let is_key = matches!(pending.report, Report::Failed(Failure::Key));
        match replica {
            Some(replica) if !pauses_all && !is_key => pool.add_report(setting, replica, pending),
            _ => self.whole.add_report(Setting { backend: &self.settings, pool: None }, pending),
        }
    }

    /// Writes the reports that matter now, or with `batch` the others too. Says whether any are left.
    pub(super) fn publish(&mut self, batch: bool) -> bool {
        self.write_replicas(if batch { ROUTINE_REPLICAS_PER_BATCH } else { 0 });
        if batch {
            self.pool.write_conversations();
        }
        self.pool.has_unwritten()
    }

    pub(super) fn set_loading(
        &mut self,
        now: Instant,
        replica: Option<ReplicaKey>,
        model: ModelKey,
        word: LoadWord,
    ) {
        let (health, model) =
            (self.server(replica).and_then(Server::health), self.setting().model(model));
        if word != LoadWord::NotLoading
            || health.is_some_and(|it| it.loads(Some(model)).next().is_some())
        {
            self.write(replica, &mut |health| health.set_loading(now, model, word));
        }
    }

    pub(super) fn take_probe(
        &mut self,
        now: Instant,
        replica: Option<ReplicaKey>,
        rule: &Rule,
        model: ModelKey,
        at_most: Duration,
    ) -> bool {
        let model = self.setting().model(model);
        let (key, interval, mut taken) =
            (RuleKey::of(&rule.name), rule.routing.probe_interval, false);
        self.write(replica, &mut |health| {
            taken = health.take_probe(now, key, model, interval, at_most)
        });
        if taken && replica.is_some() {
            self.pool.note_probe();
        }
        taken
    }

    /// Writes the urgent reports, those of this many other replicas, and the whole backend's.
    fn write_replicas(&mut self, routine: usize) {
        for replica in self.pool.take_unwritten(routine) {
            self.write(Some(replica), &mut |_| ());
        }
        if self.whole.has_pending() {
            self.write(None, &mut |_| ());
        }
    }

    fn write(&mut self, replica: Option<ReplicaKey>, change: &mut dyn FnMut(&mut ServerHealth)) {
        let Some(replica) = replica else {
            self.whole.write(Setting { backend: &self.settings, pool: None }, change);
            return;
        };
        let (pool, setting) = self.pool_mut();
        let written = pool.write(setting, replica, change);
        self.whole.add_from_replica(written.for_pool);
        // One replica that stays slow is worse than its siblings. If all do, the model has changed.
        for rule in written.outgrown {
            if !self.pool.has_healthy_replica(rule) {
                self.write(None, &mut |health| health.forget_baselines(rule));
            }
        }
    }
}
