//! What a proxy knows about one server, which is a backend or a replica, and whether it is loaded.

mod baseline;
mod evidence;
mod failures;
mod limits;
mod loading;
mod prefill;
mod repeats;
mod siblings;
mod signals;
mod standing;

pub use limits::Limits;
pub use loading::{LoadWord, Loading};
pub use signals::longest_prefill_ms;
pub use standing::{GOOD_PROBES, Health, State};

use core::time::Duration;

use serde::{Deserialize, Serialize};

use self::prefill::Prefill;
use self::repeats::Repeats;
use self::siblings::{Pace, Siblings};
use super::report::{Arrival, Failure, FirstToken, Report, SampleSource};
use crate::store::keys::{ModelKey, ReplicaKey, RuleKey};
use crate::store::read_if_there;
use crate::time::Instant;

/// Rules come and go with reloads; those used least recently make way.
const MOST_RULES: usize = 64;
const MOST_LOADING_MODELS: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ServerHealth {
    last_active: Option<Instant>,
    /// It holds for every model.
    loading: Option<Loading>,
    /// Reported input tokens for each estimated one.
    token_ratio: evidence::Ewma,
    rules: Vec<(RuleKey, Health)>,
    #[serde(skip_serializing_if = "Tail::is_empty", deserialize_with = "read_if_there")]
    tail: Tail,
}

/// What release 0.1.0 does not know. It ignores these last bytes, and drops them when it writes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Tail {
    /// The replica that this is about. Replicas come and go, and take over each other's shared keys.
    replica: Option<ReplicaKey>,
    heard: Instant,
    prefill: Prefill,
    repeats: Repeats,
    /// The last failure was a silence, which only a stream has a deadline for.
    fell_silent: bool,
    /// Probes in a row that have cost their callers time.
    costly_probes: u8,
    siblings: Siblings,
    /// The latest first.
    loading_models: Vec<(ModelKey, Loading)>,
    /// It has refused the proxy's key, and served nothing since.
    refuses_key: bool,
    /// When it last refused a connection, if it is a replica and has not answered since.
    refused: Option<Instant>,
}

impl Tail {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A report, and all that goes with it.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub at: Instant,
    pub rule: RuleKey,
    pub limits: Limits<'a>,
    pub by: SampleSource,
    pub report: Report,
}

/// The replica that a pool's report comes from, as it stood after that report.
#[derive(Clone, Copy)]
pub struct Witness {
    replica: ReplicaKey,
    is_healthy: bool,
    pace: Option<Pace>,
}

/// What is read.
impl ServerHealth {
    pub fn rule(&self, rule: RuleKey) -> Option<&Health> {
        self.rules.iter().find(|(key, _)| *key == rule).map(|(_, health)| health)
    }

    pub fn replica(&self) -> Option<ReplicaKey> {
        self.tail.replica
    }

    /// When an attempt last told of it.
    pub fn heard(&self) -> Instant {
        self.tail.heard
    }

    /// The last words of loads that hold up this model, or with none any model. They may be old.
    pub fn loads(&self, model: Option<ModelKey>) -> impl Iterator<Item = Loading> {
        let models =
            self.tail.loading_models.iter().filter(move |it| model.is_none_or(|key| key == it.0));
        self.loading.into_iter().chain(models.map(|(_, loading)| *loading))
    }

    pub fn refuses_key(&self) -> bool {
        self.tail.refuses_key
    }

    pub fn fell_silent(&self) -> bool {
        self.tail.fell_silent
    }

    /// Whether it is healthy under every rule, with no failure since its last success.
    pub fn is_spotless(&self, now: Instant) -> bool {
        !self.loads(None).any(|loading| loading.is_current(now))
            && self.rules.iter().all(|(_, health)| health.is_spotless(now))
    }

    /// A backend that this proxy has never heard from may have been idle for any time.
    pub fn is_cold(&self, now: Instant, cold_after: Option<Duration>) -> bool {
        cold_after.is_some_and(|idle| self.last_active.is_none_or(|active| now - active > idle))
    }

    /// An estimate of input tokens, corrected by what this backend has reported.
    pub fn correct(&self, estimate: u64) -> u64 {
        (estimate as f64 * self.token_ratio.get().unwrap_or(1.0)).round() as u64
    }

    /// How much of a stream's wait since `asked` has gone to the prompts before it.
    pub fn prompts_ahead_ms(&self, stream: u32, asked: Instant, now: Instant) -> f64 {
        self.tail.prefill.ahead_ms(stream, asked, now)
    }

    /// The limits for one of this pool's replicas.
    pub fn limits_for<'a>(
        &self,
        now: Instant,
        replica: ReplicaKey,
        rule: RuleKey,
        limits: Limits<'a>,
    ) -> Limits<'a> {
        self.tail.siblings.beside(now, replica, rule).map_or(limits, |pace| limits.beside(pace))
    }

    pub fn witness(&self, replica: ReplicaKey, rule: RuleKey) -> Witness {
        let healthy = self.rule(rule).filter(|health| health.state() == State::Healthy);
        let pace = healthy.and_then(|health| health.timing().pace());
        Witness { replica, is_healthy: healthy.is_some(), pace }
    }
}

/// What changes it.
impl ServerHealth {
    /// Starts afresh if this was another replica's.
    pub fn belong_to(&mut self, replica: ReplicaKey) {
        if self.tail.replica != Some(replica) {
            *self = Self::default();
            self.tail.replica = Some(replica);
        }
    }

    pub fn set_loading(&mut self, now: Instant, model: ModelKey, word: LoadWord) {
        let known = self.loads(Some(model)).find(|loading| loading.is_current(now));
        self.loading = (word == LoadWord::Server).then(|| Loading::confirm(known, now));
        let models = &mut self.tail.loading_models;
        models.retain(|(other, loading)| *other != model && loading.is_current(now));
        if word == LoadWord::Model {
            models.truncate(MOST_LOADING_MODELS - 1);
            models.insert(0, (model, Loading::confirm(known, now)));
        }
    }

    /// Takes the turn to test the server under this rule, if one is due. No other probe follows
    /// until this one is reported, or `at_most` has passed.
    pub fn take_probe(
        &mut self,
        now: Instant,
        rule: RuleKey,
        model: ModelKey,
        interval: Duration,
        at_most: Duration,
    ) -> bool {
        let own =
            self.tail.loading_models.iter_mut().filter(|it| it.0 == model).map(|it| &mut it.1);
        match self.loading.iter_mut().chain(own).find(|loading| loading.is_current(now)) {
            Some(loading) => loading.take_poll(now, interval),
            None => self.with_rule(rule, |health| health.take_probe(now, interval, at_most)),
        }
    }

    /// A replica is judged by its pool's baselines, so that a new one is judged at once.
    pub fn adopt_baselines(&mut self, rule: RuleKey, pool: &Self) {
        if let Some(theirs) = pool.rule(rule) {
            self.with_rule(rule, |health| health.adopt_baselines(theirs));
        }
    }

    pub fn forget_baselines(&mut self, rule: RuleKey) {
        self.with_rule(rule, Health::forget_baselines);
    }

    /// Judges the server by a report. Gives the report with what the server's own prompts explain
    /// of it, and the new standing in words if that has changed.
    pub fn judge(&mut self, entry: Entry<'_>) -> (Report, Option<String>) {
        let Entry { at, rule, limits, by, report } = entry;
        self.note_activity(at, report);
        let before =
            self.rule(rule).map_or_else(|| Health::default().standing(at), |it| it.standing(at));
        self.notice_restart(entry);
        let Some(report) = self.explain(entry) else { return (report, None) };
        let limits = limits.allowing(self.tail.prefill.longest_burst(at));
        let refused_key = self.tail.refuses_key;
        let is_refusal = matches!(report, Report::Failed(Failure::Key));
        self.tail.refuses_key |= is_refusal;
        let mut costly_probes = self.tail.costly_probes;
        let news = self.with_rule(rule, |health| {
            match report {
                Report::Probed(cost) => {
                    health.end_probe(at, limits, by, cost, &mut costly_probes);
                }
                _ => health.add_report(at, limits, by, report),
            }
            (health.standing(at) != before).then(|| health.describe(at, limits))
        });
        self.tail.costly_probes = costly_probes;
        let refusal =
            (is_refusal && !refused_key).then(|| "loaded: it refuses the proxy's key".into());
        (report, refusal.or(news))
    }

    /// Adds a replica's report to its pool's figures and baselines. It is not held against the pool.
    pub fn learn(&mut self, entry: Entry<'_>, from: Witness) {
        let Entry { at, rule, limits, by, report } = entry;
        self.note_activity(at, report);
        if matches!(report, Report::Gaps { .. } | Report::Failed(_)) {
            self.tail.siblings.note(at, from.replica, rule, from.pace);
        }
        self.with_rule(rule, |health| health.learn(at, limits, by, report, from.is_healthy));
    }

    /// A replica that answers after it has refused connections is a new process, with no past.
    fn notice_restart(&mut self, Entry { at, by, report, .. }: Entry<'_>) {
        match report {
            Report::Failed(Failure::Refused) if self.tail.replica.is_some() => {
                self.tail.refused = Some(at);
            }
            Report::FirstToken(_, Arrival::InTime)
            | Report::Gaps { .. }
            | Report::Completed { .. }
                if self.tail.refused.take_if(|refused| by.dispatched >= *refused).is_some() =>
            {
                self.rules.iter_mut().for_each(|(_, health)| health.start_afresh(by.dispatched));
                self.tail.costly_probes = 0;
            }
            _ => {}
        }
    }

    fn note_activity(&mut self, at: Instant, report: Report) {
        self.tail.heard = self.tail.heard.max(at);
        match report {
            Report::Usage { estimated, reported } => self.learn_tokens(estimated, reported),
            Report::FirstToken(_, Arrival::InTime | Arrival::Late)
            | Report::Gaps { .. }
            | Report::Completed { .. } => {
                self.last_active = self.last_active.max(Some(at));
                self.tail.refuses_key = false;
            }
            _ => {}
        }
    }

    /// Keeps what a report says under every rule. `None` if that is all there is to it.
    fn explain(&mut self, Entry { at, rule, by, report, .. }: Entry<'_>) -> Option<Report> {
        let health = self.rules.iter().find(|(key, _)| *key == rule).map(|(_, health)| health);
        let Tail { prefill, repeats, fell_silent, .. } = &mut self.tail;
        let wait = |prefill: &Prefill, first: FirstToken| prefill.explain_wait(by.stream, first);
        Some(match report {
            Report::Prompt { tokens } => {
                let gap_ms = health.and_then(|health| health.timing().gap_baseline_ms());
                prefill.begin(at, by.stream, signals::longest_prefill_ms(tokens, gap_ms));
                return None;
            }
            Report::FirstToken(first, arrival) => {
                if arrival != Arrival::Missing {
                    prefill.end(at, by.stream);
                }
                Report::FirstToken(wait(prefill, first), arrival)
            }
            Report::Gaps { sample, first, first_token } => {
                prefill.end(at.minus(sample.span), by.stream);
                repeats.note_success(at, by.conversation);
                let sample = prefill.explain_gaps(at, by.stream, sample);
                Report::Gaps { sample, first, first_token: first_token.map(|it| wait(prefill, it)) }
            }
            Report::Completed { generation_ms, first_token, judged } => {
                prefill.end(at, by.stream);
                repeats.note_success(at, by.conversation);
                let first_token = first_token.map(|first| wait(prefill, first));
                Report::Completed { generation_ms, first_token, judged }
            }
            Report::Failed(failure) => {
                prefill.end(at, by.stream);
                *fell_silent = failure == Failure::Silence;
                let is_loaded = health.is_some_and(|it| matches!(it.state(), State::Loaded { .. }));
                let is_error = matches!(failure, Failure::Error { .. });
                if is_error && repeats.excuse_error(at, by.conversation) && !is_loaded {
                    return None;
                }
                report
            }
            _ => report,
        })
    }

    fn with_rule<R>(&mut self, rule: RuleKey, change: impl FnOnce(&mut Health) -> R) -> R {
        match self.rules.iter().position(|(key, _)| *key == rule) {
            Some(place) => self.rules.get_mut(..=place).unwrap_or_default().rotate_right(1),
            None => {
                self.rules.truncate(MOST_RULES - 1);
                self.rules.insert(0, (rule, Health::default()));
            }
        }
        match self.rules.first_mut() {
            Some((_, health)) => change(health),
            None => change(&mut Health::default()),
        }
    }

    fn learn_tokens(&mut self, estimated: u64, reported: u64) {
        // In a short prompt the chat template outweighs the text. The clamp keeps a client that
        // sends images, or a backend that miscounts, from moving everyone's allowance far.
        if estimated >= 128 {
            let ratio = (reported as f64 / estimated as f64).clamp(0.5, 4.0);
            self.token_ratio.add(ratio, evidence::ALPHA);
        }
    }
}
