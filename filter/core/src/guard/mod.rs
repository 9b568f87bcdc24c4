//! What the attempts of one worker have in common under one configuration.

mod backends;
mod report;
mod timers;

pub(crate) use backends::{Asker, Backends};

use core::time::Duration;
use std::rc::Rc;
use std::sync::Arc;

use crate::config::{BackendId, Config, Rule};
use crate::health::{Report, Witness};
use crate::metrics::{Ended, Metrics, Sink};
use crate::shared::ledger::{Ledger, Slot};
use crate::shared::{Space, Store};
use crate::time::Instant;

/// How often a worker with waiters looks for slots that other workers have given back.
pub const QUEUE_POLL: Duration = Duration::from_millis(5);

/// How often the lease on slots is renewed and gauges are refreshed.
const UPKEEP: Duration = Duration::from_secs(1);

/// Reports and metrics are written in batches, at most this much later. That takes them out of the
/// way of the response, and many cost little more than one.
const BATCH_DELAY: Duration = Duration::from_millis(100);
const BATCH_SIZE: usize = 64;

pub struct Guard {
    pub config: Config,
    pub(crate) space: Space,
    pub(crate) ledger: Ledger,
    pub(crate) backends: Backends,
    pub(crate) timers: timers::Timers,
    metrics: Metrics,
    uncounted: Vec<Ended>,
    batch_due: Option<Instant>,
    pub(crate) random: fastrand::Rng,
    pub(crate) queue_poll: Option<Instant>,
    /// Unset until the first request, so that a proxy with no LLM traffic never ticks.
    upkeep: Option<Instant>,
    warned: Vec<&'static str>,
}

/// Why an attempt is woken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wake {
    Timer,
    Slot(Slot),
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
        let space = Space::new(store, name);
        let owner = space.next_number("owners");
        Self {
            ledger: Ledger::new(&space, owner),
            backends: Backends::new(&space, &config),
            timers: timers::Timers::default(),
            metrics: Metrics::new(sink),
            uncounted: Vec::new(),
            batch_due: None,
            random: fastrand::Rng::with_seed(seed ^ owner.rotate_left(32)),
            queue_poll: None,
            upkeep: None,
            warned: Vec::new(),
            config,
            space,
        }
    }

    /// When [`poll`](Self::poll) next has something to do.
    pub fn next_wake(&self) -> Option<Instant> {
        let times = [self.timers.earliest(), self.queue_poll, self.upkeep, self.batch_due];
        times.into_iter().flatten().min()
    }

    /// Does what is due, and gives the next attempt to wake. Attempts that are not due cost nothing.
    pub fn poll(&mut self, now: Instant) -> Option<(u32, Wake)> {
        let due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        if due(self.batch_due) {
            self.write_batch();
        }
        if due(self.upkeep) {
            self.upkeep = Some(now + UPKEEP);
            self.ledger.renew(now);
            self.publish_gauges(now, false);
        }
        if due(self.queue_poll) {
            if let Some((attempt, slot)) = self.ledger.next_start(now) {
                return Some((attempt, Wake::Slot(slot)));
            }
            self.queue_poll = self.ledger.has_waiters().then(|| now + QUEUE_POLL);
        }
        self.timers.take_due(now).map(|attempt| (attempt, Wake::Timer))
    }

    pub(crate) fn report(
        &mut self,
        now: Instant,
        backend: BackendId,
        rule: &Arc<Rule>,
        by: Witness,
        what: Report,
    ) {
        self.backends.report(now, backend, rule, by, what);
        self.batch_due.get_or_insert(now + BATCH_DELAY);
    }

    pub(crate) fn count(&mut self, now: Instant, ended: Ended) {
        self.uncounted.push(ended);
        let due = self.batch_due.get_or_insert(now + BATCH_DELAY);
        if self.uncounted.len() >= BATCH_SIZE {
            *due = now;
        }
    }

    /// Must be called before a guard is dropped, as after a reload.
    pub fn retire(&mut self, now: Instant) {
        if self.upkeep.is_some() {
            self.publish_gauges(now, true);
        }
    }

    fn write_batch(&mut self) {
        self.batch_due = None;
        self.backends.flush();
        self.uncounted.drain(..).for_each(|ended| self.metrics.count(&ended));
    }

    pub(crate) fn note_traffic(&mut self, now: Instant) {
        self.upkeep.get_or_insert(now + UPKEEP);
    }

    /// Gives back a slot or a place in the queue. This worker's waiters need not wait for a poll.
    pub(crate) fn leave(&mut self, now: Instant, attempt: u32, slot: Option<Slot>) {
        self.ledger.leave(now, attempt, slot);
        self.queue_poll = self.ledger.has_waiters().then_some(now);
    }

    /// Logs a warning unless a worker of this proxy has already, for the same words.
    pub fn warn_once(&mut self, topic: &'static str, message: impl FnOnce(&Config) -> String) {
        if self.warned.contains(&topic) {
            return;
        }
        self.warned.push(topic);
        let message = message(&self.config);
        let key = crate::shared::key_of(message.as_bytes());
        let mut said = self.space.value(&format!("warned/{topic}"));
        if said.update(|last: &mut u64| core::mem::replace(last, key) != key) {
            log::warn!("tokenclock: {message}");
        }
    }
}
