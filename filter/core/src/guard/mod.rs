//! What the calls of one worker share under one configuration, and the work that belongs to no call.

mod replies;
mod timers;

pub use crate::fleet::QUEUE_POLL;
pub use replies::{models_reply, status_reply};

use core::time::Duration;
use std::rc::Rc;

use self::timers::Timers;
use crate::attempt::Context;
use crate::config::{Config, LogTimelines};
use crate::fleet::Fleet;
use crate::names::Outcome;
use crate::request::Request;
use crate::store::calls::CallRecord;
use crate::store::keys::key_of;
use crate::store::ledger::Slot;
use crate::store::{Namespace, Store};
use crate::telemetry;
use crate::telemetry::metrics::{Metrics, Sink};
use crate::telemetry::record::AttemptRecord;
use crate::telemetry::status::Status;
use crate::time::{Instant, earlier};

/// How often the lease on slots is renewed and gauges are refreshed.
const UPKEEP: Duration = Duration::from_secs(1);

/// Reports and metrics are written in batches, at most this much later. That takes them out of the
/// way of the response, and many cost little more than one.
const BATCH_DELAY: Duration = Duration::from_millis(100);
const BATCH_SIZE: usize = 64;

/// One worker's part of the filter.
///
/// After every use of it or of one of its calls, the proxy asks [`next_wake`](Self::next_wake) and
/// sets its alarm. When that rings, it calls [`poll`](Self::poll) until there is nothing more, and
/// hands each [`Wake`] to the call that it names.
pub struct Guard {
    pub config: Config,
    namespace: Namespace,
    fleet: Fleet,
    timers: Timers,
    metrics: Metrics,
    uncounted: Vec<AttemptRecord>,
    count_due: Option<Instant>,
    random: fastrand::Rng,
    /// Unset until the first request, so that a proxy with no LLM traffic never ticks.
    upkeep: Option<Instant>,
    /// All the time for which this worker has stood still.
    stood_still: Duration,
    warned: Vec<&'static str>,
}

/// Why a call is woken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wake {
    Timer,
    Slot(Slot),
    /// It heads a line of waiters, whose choices may have changed.
    Look,
    /// Its place in a full queue has gone to another tenant.
    PushedOut,
}

impl Guard {
    /// Guards with the same `name` and store share slots and health, also across reloads.
    pub fn new(
        config: Config,
        name: &str,
        store: Rc<dyn Store>,
        sink: Box<dyn Sink>,
        seed: u64,
    ) -> Self {
        let namespace = Namespace::new(store, name);
        let owner = namespace.next_number("owners");
        Self {
            fleet: Fleet::new(&namespace, &config, owner),
            timers: Timers::default(),
            metrics: Metrics::new(sink),
            uncounted: Vec::new(),
            count_due: None,
            random: fastrand::Rng::with_seed(seed ^ owner.rotate_left(32)),
            upkeep: None,
            stood_still: Duration::ZERO,
            warned: Vec::new(),
            config,
            namespace,
        }
    }

    /// When [`poll`](Self::poll) next has something to do.
    pub fn next_wake(&self) -> Option<Instant> {
        let for_calls = earlier(self.timers.earliest(), self.fleet.waiters_due());
        earlier(for_calls, earlier(self.upkeep, self.batch_due()))
    }

    /// Does what is due, and gives the next call to wake. Calls that are not due cost nothing.
    pub fn poll(&mut self, now: Instant) -> Option<(u32, Wake)> {
        let due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        if due(self.batch_due()) {
            self.write_batch(now);
        }
        if due(self.upkeep) {
            self.upkeep = Some(now + UPKEEP);
            self.fleet.renew_lease(now);
            self.set_gauges(now, false);
        }
        self.fleet.next_waiter(now).or_else(|| Some((self.timers.take_due(now)?, Wake::Timer)))
    }

    pub fn has_waiters(&self) -> bool {
        self.fleet.waiters_due().is_some()
    }

    /// Another worker's [`Store::ring`] with this number will lead to [`Self::hear_bell`] here.
    /// Without a bell, a worker with waiters polls.
    pub fn set_bell(&mut self, now: Instant, bell: Option<u32>) {
        self.fleet.set_bell(now, bell);
    }

    pub fn hear_bell(&mut self, now: Instant) {
        self.fleet.hear_bell(now);
    }

    /// The worker's alarm is this late, so it has stood still: it was paused, or starved of CPU. The
    /// proxy says so before it passes on any other event. That time counts against no backend.
    pub fn note_standstill(&mut self, alarm_late_by: Duration) {
        // It began at some time before the alarm, and alarms are at most `UPKEEP` apart.
        self.stood_still += alarm_late_by + alarm_late_by.min(UPKEEP);
    }

    pub fn status(&mut self, now: Instant) -> Status {
        self.fleet.refresh(now);
        self.fleet.refresh_replicas();
        self.read_status(now, false)
    }

    fn read_status(&mut self, now: Instant, for_gauges: bool) -> Status {
        self.write_batch(now);
        self.fleet.refresh(now);
        telemetry::fleet::status(&self.fleet, &self.config, now, for_gauges)
    }

    fn set_gauges(&mut self, now: Instant, retiring: bool) {
        let status = self.read_status(now, true);
        let pools = self.fleet.backends().iter().map(|backend| backend.pool().present().count());
        self.metrics.set_gauges(&status, &pools.collect::<Vec<_>>(), retiring);
    }

    /// Must be called before a guard is dropped, as after a reload.
    pub fn retire(&mut self, now: Instant) {
        if self.upkeep.is_some() {
            self.fleet.refresh_replicas();
            self.set_gauges(now, true);
        }
    }

    /// Logs a warning unless a worker of this proxy has already, for the same words.
    pub fn warn_once(&mut self, topic: &'static str, message: impl FnOnce(&Config) -> String) {
        if self.warned.contains(&topic) {
            return;
        }
        self.warned.push(topic);
        let message = message(&self.config);
        let key = key_of(message.as_bytes());
        let mut said = self.namespace.value(&format!("warned/{topic}"));
        if said.update(|last: &mut u64| core::mem::replace(last, key) != key) {
            log::warn!("tokenclock: {message}");
        }
    }

    pub(crate) fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    pub(crate) fn fleet_mut(&mut self) -> &mut Fleet {
        &mut self.fleet
    }

    /// What an attempt of this request needs for one event.
    pub(crate) fn lend<'a>(
        &'a mut self,
        now: Instant,
        request: &'a Request,
        past: &'a CallRecord,
    ) -> Context<'a> {
        let (fleet, random) = (&mut self.fleet, &mut self.random);
        Context { now, stood_still: self.stood_still, request, past, fleet, random }
    }

    pub(crate) fn stood_still(&self) -> Duration {
        self.stood_still
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub(crate) fn timers(&mut self) -> &mut Timers {
        &mut self.timers
    }

    /// A random number from 0 to 1.
    pub(crate) fn draw(&mut self) -> f64 {
        self.random.f64()
    }

    pub(crate) fn note_traffic(&mut self, now: Instant) {
        self.upkeep.get_or_insert(now + UPKEEP);
    }

    /// Logs an attempt's timeline if that is wanted, and adds it to the metrics with the next batch.
    pub(crate) fn record(&mut self, now: Instant, record: AttemptRecord, timeline: &str) {
        let wanted = match self.config.log_timelines {
            LogTimelines::Off => false,
            LogTimelines::Failures => record.outcome != Outcome::Ok,
            LogTimelines::All => true,
        };
        if wanted && self.draw() * 100.0 < self.config.log_sample_percent {
            // Istio's proxies log nothing below this level unless told to.
            log::warn!("tokenclock timeline {timeline}");
        }
        self.uncounted.push(record);
        let due = self.count_due.get_or_insert(now + BATCH_DELAY);
        if self.uncounted.len() >= BATCH_SIZE {
            *due = now;
        }
    }

    fn batch_due(&self) -> Option<Instant> {
        earlier(self.count_due, self.fleet.batch_began().map(|began| began + BATCH_DELAY))
    }

    fn write_batch(&mut self, now: Instant) {
        self.fleet.write_batch(now);
        self.count_due = None;
        for record in self.uncounted.drain(..) {
            let backend = record.backend.and_then(|id| self.fleet.backend(id));
            self.metrics.count(&record, backend.map(|backend| backend.settings().name.as_str()));
        }
    }
}
