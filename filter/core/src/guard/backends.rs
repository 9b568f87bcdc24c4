//! The backends that a worker knows, and its link to their shared health.

use core::time::Duration;
use std::sync::Arc;

use crate::config::{self, BackendId, Config, LoadSignal, Rule, is_name};
use crate::health::{BackendHealth, Health, Limits, Loading, Report, State, Witness};
use crate::names::Signal;
use crate::routing::View;
use crate::shared::{Key, Shared, Space, key_of};
use crate::time::{Instant, from_ms};

/// Clusters beyond this many share one name: metrics and shared keys can never be deleted.
const MOST_CLUSTERS: usize = 256;
const OTHER_CLUSTERS: &str = "other";

type Pending = (Instant, Arc<Rule>, Witness, Report);

/// What makes one request see a backend differently from another.
#[derive(Clone, Copy, Default)]
pub struct Asker {
    /// From 0 to 1: decides whether it is part of a returning backend's share.
    pub dice: f64,
    /// The caller's own CV limit.
    pub max_cv: Option<f64>,
    pub source: Option<u32>,
}

pub struct Backend {
    pub settings: config::Backend,
    pub key: Key,
    pub health: Shared<BackendHealth>,
    pending: Vec<Pending>,
}

/// The configured backends, then the Envoy clusters met so far.
pub struct Backends {
    all: Vec<Backend>,
    space: Space,
    clusters: Shared<Vec<String>>,
    /// A pending report may change where the next request goes.
    urgent: bool,
}

impl Backends {
    pub fn new(space: &Space, config: &Config) -> Self {
        Self {
            all: config.backends.iter().map(|it| Backend::new(space, it.clone())).collect(),
            space: space.clone(),
            clusters: space.value("clusters"),
            urgent: false,
        }
    }

    pub fn get(&self, id: BackendId) -> Option<&Backend> {
        self.all.get(id)
    }

    pub fn get_mut(&mut self, id: BackendId) -> Option<&mut Backend> {
        self.all.get_mut(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Backend> {
        self.all.iter()
    }

    pub fn with_key(&self, key: Key) -> Option<BackendId> {
        self.all.iter().position(|backend| backend.key == key)
    }

    /// The backend that an Envoy cluster is reported as.
    pub fn for_cluster(&mut self, cluster: &str) -> BackendId {
        let declared = |it: &Backend| it.settings.cluster.as_deref() == Some(cluster);
        if let Some(id) = self.all.iter().position(declared).or_else(|| self.named(cluster)) {
            return id;
        }
        let fit =
            |letter: char| if is_name(letter.encode_utf8(&mut [0; 4])) { letter } else { '_' };
        let name: String = cluster.chars().take(128).map(fit).collect();
        if let Some(id) = self.named(&name) {
            return id;
        }
        let listed = self.clusters.update(|names| {
            if !names.contains(&name) && names.len() < MOST_CLUSTERS {
                names.push(name.clone());
            }
            names.contains(&name)
        });
        self.add(if listed { &name } else { OTHER_CLUSTERS })
    }

    fn named(&self, name: &str) -> Option<BackendId> {
        self.all.iter().position(|backend| backend.settings.name == name)
    }

    fn add(&mut self, name: &str) -> BackendId {
        self.named(name).unwrap_or_else(|| {
            let settings = config::Backend { name: name.into(), ..Default::default() };
            self.all.push(Backend::new(&self.space, settings));
            self.all.len() - 1
        })
    }

    /// Reads what all workers know, the clusters that only others have met included.
    pub fn refresh_all(&mut self) {
        if self.clusters.refresh() {
            for name in self.clusters.copy().clone() {
                self.add(&name);
            }
        }
        self.all.iter_mut().for_each(Backend::refresh);
    }

    pub fn report(
        &mut self,
        now: Instant,
        id: BackendId,
        rule: &Arc<Rule>,
        by: Witness,
        what: Report,
    ) {
        if let Some(backend) = self.all.get_mut(id) {
            let is_routine =
                |health: &Health| health.is_routine(limits(&backend.settings, rule), what);
            self.urgent |= backend.settings.cold_after.is_some()
                || !backend.health_under(rule).is_some_and(is_routine);
            backend.pending.push((now, rule.clone(), by, what));
        }
    }

    pub fn flush_if_urgent(&mut self) {
        if self.urgent {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        self.urgent = false;
        for backend in self.all.iter_mut().filter(|backend| !backend.pending.is_empty()) {
            backend.write(&mut |_| ());
        }
    }
}

fn limits<'a>(settings: &config::Backend, rule: &'a Rule) -> Limits<'a> {
    let max_cv = settings.max_observed_cv.unwrap_or(rule.routing.max_observed_cv);
    Limits { routing: &rule.routing, max_cv }
}

impl Backend {
    fn new(space: &Space, settings: config::Backend) -> Self {
        let health = space.value(&format!("health/{}", settings.name));
        Self { key: key_of(settings.name.as_bytes()), health, settings, pending: Vec::new() }
    }

    pub fn refresh(&mut self) {
        self.health.refresh();
    }

    /// Writes the pending reports and one more change, and logs each change of state.
    pub fn write(&mut self, change: &mut dyn FnMut(&mut BackendHealth)) {
        let (settings, pending) = (&self.settings, core::mem::take(&mut self.pending));
        let news = self.health.update(|all| {
            let (mut news, was_loading) = (Vec::new(), all.loading.is_some());
            for (at, rule, witness, report) in &pending {
                match *report {
                    Report::Sent
                    | Report::Overdue { .. }
                    | Report::Failed { .. }
                    | Report::Throttled(_) => {}
                    Report::Usage { estimated, reported } => all.learn_tokens(estimated, reported),
                    _ => all.last_active = all.last_active.max(Some(*at)),
                }
                let limits = limits(settings, rule);
                let changed = all.with_rule(key_of(rule.name.as_bytes()), |health| {
                    let before = health.standing(*at);
                    health.hear(*at, limits, *witness, *report);
                    (health.standing(*at) != before).then(|| health.describe(*at, limits))
                });
                news.extend(changed.map(|state| format!("(rule {}) is {state}", rule.name)));
            }
            change(all);
            match (was_loading, all.loading.is_some()) {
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

    pub fn health_under(&self, rule: &Rule) -> Option<&Health> {
        self.health.copy().rule(key_of(rule.name.as_bytes()))
    }

    /// The longest wait for a first token that shows no load, if that is known and matters.
    pub fn first_token_patience(&self, rule: &Rule, input_tokens: u64) -> Option<Duration> {
        let health =
            self.health_under(rule).filter(|_| rule.routing.uses(LoadSignal::FirstToken))?;
        let (_, latest) =
            health.timing.first_token_bounds(limits(&self.settings, rule), input_tokens)?;
        Some(from_ms(latest))
    }

    pub fn loading(&self, now: Instant) -> Option<Loading> {
        self.health.copy().loading.filter(|loading| loading.is_current(now))
    }

    /// Takes the turn to test this backend, unless another request has.
    pub fn take_probe(&mut self, now: Instant, rule: &Rule) -> bool {
        let interval = rule.routing.probe_interval;
        let mut taken = false;
        self.write(&mut |all| {
            taken = match all.loading.as_mut().filter(|loading| loading.is_current(now)) {
                Some(loading) => {
                    let due = loading.poll_is_due(now) || loading.unpolled_for(now) >= interval;
                    due.then(|| loading.note_poll(now)).is_some()
                }
                None => {
                    all.with_rule(key_of(rule.name.as_bytes()), |it| it.take_probe(now, interval))
                }
            }
        });
        taken
    }

    /// The backend as last read.
    pub fn view(&self, now: Instant, rule: &Rule, asker: Asker) -> View {
        let Asker { dice, max_cv, source } = asker;
        let (mut view, interval) = (View::default(), rule.routing.probe_interval);
        if let Some(health) = self.health_under(rule) {
            let timing = health.recent_timing(now);
            let in_share = dice < health.share(now, interval);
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
            view.paused_for = health.paused_for(now, source);
            if !view.paused_for.is_zero() && view.trouble != Some(Signal::Failures) {
                view.trouble = Some(Signal::Throttled);
            }
            view.excess = health.timing.excess(limits(&self.settings, rule));
            view.felt_ms = timing.and_then(|timing| timing.felt_ms());
            view.first_token_ms = timing.and_then(|timing| timing.first_token_ms());
        }
        if let Some(loading) = self.loading(now) {
            view.trouble = Some(Signal::Loading);
            view.load_expired = now - loading.since >= rule.deadlines.model_load;
            view.poll_is_due = loading.poll_is_due(now);
            view.probe_is_due = loading.unpolled_for(now) >= interval;
        }
        if self.settings.drain {
            view.trouble = Some(Signal::Drained);
        }
        view
    }
}
