//! The backends: their health, their slots, and whether they are loading a model.
//!
//! An attempt looks at the fleet with [`Fleet::survey`] and [`Fleet::backend`]. It changes it only
//! by taking something ([`Fleet::take_probe`], [`Fleet::claim`], [`Fleet::spend_retry`]), giving it
//! back ([`Fleet::release`]), or telling what it saw ([`Fleet::report`], [`Fleet::set_loading`]).

mod backend;
pub mod health;
pub mod report;
mod roster;

pub use backend::{Backend, RequestView};

use core::time::Duration;
use std::sync::Arc;

use self::report::{Report, SampleSource};
use self::roster::Roster;
use crate::config::{BackendId, Config, Rule};
use crate::policy::routing::{self, View};
use crate::request::Request;
use crate::store::Namespace;
use crate::store::keys::Key;
use crate::store::ledger::{Admitted, Claim, Ledger, QueueLimits, Slot};
use crate::time::Instant;

/// How often a worker with waiters looks for slots that other workers have given back.
pub const QUEUE_POLL: Duration = Duration::from_millis(5);

pub struct Fleet {
    backends: Roster,
    ledger: Ledger,
    /// When to look for slots for this worker's waiters.
    queue_poll: Option<Instant>,
    /// When the first report since the last batch came.
    batch_began: Option<Instant>,
    /// A pending report may change where the next request goes.
    has_news: bool,
}

/// What attempts use.
impl Fleet {
    pub fn backend(&self, id: BackendId) -> Option<&Backend> {
        self.backends.all().get(id)
    }

    pub fn backend_for_cluster(&mut self, cluster: &str) -> BackendId {
        self.backends.for_cluster(cluster)
    }

    /// The backend behind a key in the ledger.
    pub fn backend_with_key(&self, key: Key) -> Option<BackendId> {
        self.backends.all().iter().position(|backend| Key::from(backend.key()) == key)
    }

    /// The backends that a request may use, as they are now: the preferred ones, then the fallbacks
    /// in their rank.
    pub fn survey(&mut self, now: Instant, request: &Request) -> Vec<View> {
        let to = request.destinations();
        let own_route = if to.are_routed() { None } else { request.route() };
        let seen_by = RequestView {
            share_draw: request.share_draw(),
            max_cv: to.max_cv(),
            client: Some(request.head().client),
        };
        let view = |id| {
            let backend: &mut Backend = self.backends.all_mut().get_mut(id)?;
            backend.refresh();
            let view = backend.view(now, request.rule(), seen_by);
            Some(View { id, preferred: !to.is_fallback(id), ..view })
        };
        let mut views: Vec<View> = to.all().chain(own_route).filter_map(view).collect();
        routing::rank_fallbacks(&mut views);
        views
    }

    /// Whether the backend has a free slot at this moment.
    pub fn has_slot(&mut self, now: Instant, id: BackendId) -> bool {
        self.ledger.refresh();
        self.backend(id).is_some_and(|backend| self.in_flight(now, backend) < backend.slots())
    }

    /// Takes the turn to test a backend, unless another request has.
    pub fn take_probe(&mut self, now: Instant, id: BackendId, rule: &Rule) -> bool {
        self.backends.all_mut().get_mut(id).is_some_and(|backend| backend.take_probe(now, rule))
    }

    /// Asks for a slot, or changes what a waiter asks for. A `new_call` earns retry budget.
    pub fn claim(
        &mut self,
        now: Instant,
        claim: &Claim,
        queue: QueueLimits,
        new_call: bool,
    ) -> Admitted {
        let admitted = self.ledger.claim(now, claim, queue, new_call);
        if admitted == Admitted::Queued {
            self.queue_poll.get_or_insert(now + QUEUE_POLL);
        }
        admitted
    }

    /// Takes a slot on this backend, free or not. Also gives the backend on which the claim would
    /// have had one at once, if any.
    pub fn impose(
        &mut self,
        now: Instant,
        claim: &Claim,
        id: BackendId,
    ) -> (Slot, Option<BackendId>) {
        let key = self.backend(id).map(Backend::key).unwrap_or_default();
        let (slot, would_get) = self.ledger.impose(now, claim, key.into());
        (slot, would_get.and_then(|key| self.backend_with_key(key)))
    }

    /// Pays for one retry, if the budget has room.
    pub fn spend_retry(&mut self, now: Instant, ratio: f64) -> bool {
        self.ledger.spend_retry(now, ratio)
    }

    /// Gives back a slot, or with none a place in the queue.
    pub fn release(&mut self, now: Instant, attempt: u32, slot: Option<Slot>) {
        self.ledger.leave(now, attempt, slot);
        // This worker's own waiters need not wait for the next poll.
        self.queue_poll = self.ledger.has_waiters().then_some(now);
    }

    /// Takes a released slot again, free or not.
    pub fn take_back(&mut self, now: Instant, slot: Slot) {
        self.ledger.take_back(now, slot);
    }

    /// Adds to a backend's health under a rule. It shows after the next [`Self::publish`].
    pub fn report(
        &mut self,
        now: Instant,
        id: BackendId,
        rule: &Arc<Rule>,
        by: SampleSource,
        report: Report,
    ) {
        if let Some(backend) = self.backends.all_mut().get_mut(id) {
            self.has_news |= backend.add_report(now, rule, by, report);
            self.batch_began.get_or_insert(now);
        }
    }

    /// Starts or stops a backend's loading clock.
    pub fn set_loading(&mut self, now: Instant, id: BackendId, is_loading: bool) {
        if let Some(backend) = self.backends.all_mut().get_mut(id) {
            backend.set_loading(now, is_loading);
        }
    }

    /// Writes the pending reports, for all workers to see.
    pub fn publish(&mut self) {
        self.has_news = false;
        self.backends.all_mut().iter_mut().for_each(Backend::publish);
    }

    /// As [`Self::publish`], unless the reports only confirm that healthy backends are healthy.
    pub fn publish_news(&mut self) {
        if self.has_news {
            self.publish();
        }
    }
}

/// What the guard uses to keep the fleet going, and to show it.
impl Fleet {
    /// `owner` is unique to this worker's instance of the configuration.
    pub fn new(namespace: &Namespace, config: &Config, owner: u64) -> Self {
        Self {
            backends: Roster::new(namespace, config),
            ledger: Ledger::new(namespace, owner),
            queue_poll: None,
            batch_began: None,
            has_news: false,
        }
    }

    pub fn batch_began(&self) -> Option<Instant> {
        self.batch_began
    }

    pub fn write_batch(&mut self) {
        self.batch_began = None;
        self.publish();
    }

    pub fn renew_lease(&mut self, now: Instant) {
        self.ledger.renew(now);
    }

    /// When [`Self::next_slot`] next has something to do.
    pub fn queue_poll(&self) -> Option<Instant> {
        self.queue_poll
    }

    /// A waiter of this worker, and the slot that has come free for it.
    pub fn next_slot(&mut self, now: Instant) -> Option<(u32, Slot)> {
        self.queue_poll.filter(|due| *due <= now)?;
        let started = self.ledger.next_start(now);
        if started.is_none() {
            self.queue_poll = self.ledger.has_waiters().then(|| now + QUEUE_POLL);
        }
        started
    }

    /// Reads what all workers know, for the three methods below.
    pub fn refresh(&mut self) {
        self.backends.refresh();
        self.ledger.refresh();
    }

    pub fn backends(&self) -> &[Backend] {
        self.backends.all()
    }

    pub fn in_flight(&self, now: Instant, backend: &Backend) -> u32 {
        self.ledger.in_flight(now, backend.key().into())
    }

    pub fn queued(&self, now: Instant) -> u32 {
        self.ledger.queued(now)
    }
}
