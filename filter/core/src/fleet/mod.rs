//! The backends and their replicas: their health, their slots, and whether they are loading a model.
//!
//! An attempt looks at the fleet with [`Fleet::survey`] and [`Fleet::backend`]. It changes it only
//! by taking something (a probe, a slot, a seat on a replica, a retry), giving it back
//! ([`Fleet::release`]), or telling what it saw ([`Fleet::locate`], [`Fleet::report`]).

mod backend;
mod budgets;
mod first_tokens;
pub mod health;
mod pacing;
mod pool;
mod queue;
pub mod report;
mod roster;
mod server;

pub use backend::Backend;
pub use pool::{Replica, Seat, Upstream};
pub use queue::QUEUE_POLL;
pub use server::Viewpoint;

use std::sync::Arc;

use self::budgets::{HedgeBudget, TenantBudgets};
use self::first_tokens::FirstTokens;
use self::health::LoadWord;
use self::pool::{Turn, Wish};
use self::queue::Rounds;
use self::report::{Report, SampleSource};
use self::roster::Roster;
use self::server::Pending;
use crate::config::{Affinity, BackendId, Config, Rule};
use crate::guard::Wake;
use crate::names::{Class, ReplicaChoice, Task};
use crate::policy::room::{self, Room};
use crate::policy::routing::{self, View};
use crate::request::Request;
use crate::store::Namespace;
use crate::store::keys::{Key, ReplicaKey};
use crate::store::ledger::{Admitted, Claim, Entrant, Ledger, QueueLimits, Slot};
use crate::store::makers::{self, Maker};
use crate::time::Instant;
use crate::wire::StateId;

/// A replica, or a backend as a whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub backend: BackendId,
    pub replica: Option<ReplicaKey>,
}

pub struct Fleet {
    namespace: Namespace,
    backends: Roster,
    ledger: Ledger,
    rounds: Rounds,
    budgets: TenantBudgets,
    hedges: HedgeBudget,
    first_tokens: FirstTokens,
    /// When the first report since the last batch came.
    batch_began: Option<Instant>,
    /// A pending report may change where the next request goes.
    has_news: bool,
}

/// How a request sees the fleet. It `avoids` the replicas with these keys.
fn viewpoint<'a>(now: Instant, request: &'a Request, avoids: &'a [Key]) -> Viewpoint<'a> {
    let to = request.destinations();
    Viewpoint {
        now,
        rule: request.rule(),
        share_draw: request.share_draw(),
        max_cv: to.max_cv(),
        client: Some(request.head().client),
        model: Some(request.model_key()),
        may_probe: request.head().endpoint.task != Task::TokenCount,
        shows_gaps: request.may_show_gaps(),
        avoids,
        is_pinned: to.is_pinned(),
        maker: to.maker(),
    }
}

fn turn(request: &Request) -> Option<Turn<'_>> {
    let (prefixes, is_named) = request.prefixes();
    let turn = Turn { prefixes, is_named, input_tokens: request.estimated_input() };
    (request.rule().routing.affinity == Affinity::Prefix).then_some(turn)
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
    pub fn survey(&mut self, now: Instant, request: &Request, avoids: &[Key]) -> Vec<View> {
        let to = request.destinations();
        let own_route = if to.are_routed() { None } else { request.route() };
        let view = |id| self.view(now, request, id, avoids);
        let mut views: Vec<View> = to.all().chain(own_route).filter_map(view).collect();
        routing::rank_fallbacks(&mut views);
        views
    }

    pub fn view(
        &mut self,
        now: Instant,
        request: &Request,
        id: BackendId,
        avoids: &[Key],
    ) -> Option<View> {
        let backend = self.backends.all_mut().get_mut(id)?;
        let counts_replicas = backend.settings().max_concurrent_per_replica.is_some();
        let needs_size = counts_replicas || request.rule().routing.steer_replicas;
        backend.refresh(now, needs_size && backend.pool().hosts().is_none());
        if counts_replicas {
            self.ledger.refresh();
        }
        let view =
            backend.view(&viewpoint(now, request, avoids), &|key| self.ledger.in_flight(now, key));
        Some(View { id, preferred: !request.destinations().is_fallback(id), ..view })
    }

    /// Reads the slots in use, for [`Self::in_flight`].
    pub fn refresh_slots(&mut self) {
        self.ledger.refresh();
    }

    /// The slots in use on a backend or a replica, as last read.
    pub fn in_flight(&self, now: Instant, key: Key) -> u32 {
        self.ledger.in_flight(now, key)
    }

    /// Takes the turn to test a troubled backend, unless another request has.
    pub fn take_probe(&mut self, now: Instant, request: &Request, view: &View) -> Option<Place> {
        let backend = self.backend(view.id)?;
        let replica = match view.by_replicas {
            true => Some(
                backend.pool().due_for_probe(backend.setting(), &viewpoint(now, request, &[]))?,
            ),
            false => None,
        };
        self.take_turn(now, request, Place { backend: view.id, replica })
    }

    /// Counts a new call in a pool that serves, and takes the turn to test a troubled replica if one is due.
    pub fn take_replica_probe(
        &mut self,
        now: Instant,
        request: &Request,
        id: BackendId,
    ) -> Option<Place> {
        let (pool, setting) = self.backends.all_mut().get_mut(id)?.pool_mut();
        let load = |key| self.ledger.in_flight(now, key);
        let replica = pool.due_for_test(setting, &viewpoint(now, request, &[]), &load)?;
        self.take_turn(now, request, Place { backend: id, replica: Some(replica) })
    }

    fn take_turn(&mut self, now: Instant, request: &Request, place: Place) -> Option<Place> {
        let (backend, rule) = (self.backends.all_mut().get_mut(place.backend)?, request.rule());
        let first_token = rule
            .deadlines
            .first_token_for(request.estimated_input(), backend.settings().first_token);
        let at_most = first_token
            .saturating_add(rule.deadlines.stall)
            .max(request.response_limit().unwrap_or_default());
        backend.take_probe(now, place.replica, rule, request.model_key(), at_most).then_some(place)
    }

    /// Chooses the replica for a slot that a request has on this backend, which is the one in `to` for
    /// a probe. There is no seat if no replica has room after all, unless it `must` have one.
    pub fn seat(
        &mut self,
        now: Instant,
        request: &Request,
        avoids: &[Key],
        to: Place,
        slot: &mut Slot,
        must: bool,
    ) -> Option<Seat> {
        let (pool, setting) = self.backends.all_mut().get_mut(to.backend)?.pool_mut();
        if !pool.is_pool() {
            let may_be_pool = request.rule().routing.steer_replicas && pool.hosts().is_none();
            return Some(Seat::unsteered(if may_be_pool {
                ReplicaChoice::Discovery
            } else {
                ReplicaChoice::Envoy
            }));
        }
        let room = Room::of(setting.backend, request.rule());
        let wish =
            Wish { turn: turn(request), probe: to.replica, is_retry: !avoids.is_empty(), room };
        let plan = pool.plan(setting, &viewpoint(now, request, avoids), &wish);
        let mut seat = plan.unsteered();
        if seat.is_none() {
            // Only a first token shows that a prompt has been read.
            let shows = request.streams() && !request.may_start_late();
            let (own, tokens) = (*slot, if shows { request.estimated_input() } else { 0 });
            *slot = self.ledger.exchange(now, own, &mut |load| {
                seat = plan.seat(load(own.backend) + 1, load, must);
                let replica = seat.and_then(|seat| seat.replica);
                let unread = tokens.saturating_sub(plan.cached_tokens(replica).into());
                own.on(replica.map(Into::into)).with_unread(unread)
            });
        }
        pool.steering_mut().settle(&plan, wish.turn, seat?);
        seat
    }

    /// The replica of this pool that has the request's conversation cached, and its slots.
    pub fn cached_on(
        &mut self,
        now: Instant,
        request: &Request,
        id: BackendId,
    ) -> Option<(ReplicaKey, u32)> {
        self.backends.all_mut().get_mut(id)?.cached_on(now, turn(request)?)
    }

    /// Takes in Envoy's word on where an attempt is that was meant for this seat. Gives its real seat.
    pub fn locate(
        &mut self,
        now: Instant,
        request: &Request,
        id: BackendId,
        meant: Seat,
        upstream: Option<Upstream<'_>>,
    ) -> Seat {
        let Some(backend) = self.backends.all_mut().get_mut(id) else { return meant };
        backend.pool_mut().0.locate(now, upstream, meant, turn(request))
    }

    pub fn move_slot(&mut self, now: Instant, slot: Slot, replica: Option<ReplicaKey>) -> Slot {
        self.ledger.exchange(now, slot, &mut |_| slot.on(replica.map(Into::into)))
    }

    /// The tokens that a replica has yet to read, as last read.
    pub fn unread(&self, now: Instant, replica: ReplicaKey) -> u32 {
        room::unread(&|key| self.ledger.in_flight(now, key), replica)
    }

    /// The prompt of the attempt that has this slot has been read.
    pub fn note_read(&mut self, now: Instant, slot: Slot) -> Slot {
        self.ledger.exchange(now, slot, &mut |_| slot.with_unread(0))
    }

    /// Notes that a server has made something which later calls may refer to.
    pub fn note_made(&self, place: Place, id: StateId) {
        if let Some(backend) = self.backend(place.backend) {
            makers::remember(
                &self.namespace,
                id,
                Maker { backend: backend.key(), replica: place.replica },
            );
        }
    }

    /// How much of a stream's wait since it `asked` has gone to the prompts before it.
    pub fn prompts_ahead_ms(
        &mut self,
        now: Instant,
        place: Place,
        stream: u32,
        asked: Instant,
    ) -> f64 {
        let Some(backend) = self.backends.all_mut().get_mut(place.backend) else { return 0.0 };
        backend.catch_up(place.replica);
        let health = backend.server(place.replica).and_then(|server| server.health());
        health.map_or(0.0, |health| health.prompts_ahead_ms(stream, asked, now))
    }

    /// Asks for a slot. A `new_call` earns retry budget.
    pub fn claim(
        &mut self,
        now: Instant,
        request: &Request,
        entrant: &Entrant,
        new_call: bool,
    ) -> Admitted {
        let admission = &request.rule().admission;
        let all = admission.max_queued;
        let class =
            if entrant.claim.class == Class::Batch { admission.batch_part(all) } else { all };
        if let (true, Some(tenant)) = (new_call, request.head().share) {
            self.budgets.earn(tenant);
            self.batch_began.get_or_insert(now);
        }
        let most_bytes = admission.max_queued_size as u64;
        let admitted =
            self.ledger.enter(now, entrant, QueueLimits { all, class }, most_bytes, new_call);
        if admitted == Admitted::Queued {
            self.rounds.hurry(now, &self.ledger);
        }
        admitted
    }

    /// Changes what a waiter asks for. It keeps its place in the queue.
    pub fn claim_again(&mut self, now: Instant, entrant: &Entrant) -> Admitted {
        let limits = QueueLimits { all: u32::MAX, class: u32::MAX };
        let admitted = self.ledger.enter(now, entrant, limits, u64::MAX, false);
        self.rounds.note_change_of_mind(now, &mut self.ledger, admitted == Admitted::Queued);
        self.rounds.hurry(now, &self.ledger);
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

    /// Pays for one retry, if the proxy's budget and the tenant's have room.
    pub fn spend_retry(&mut self, now: Instant, request: &Request) -> bool {
        let ratio = request.rule().retry.budget_ratio;
        let tenants = request.head().share.map_or(Some(1), |it| self.budgets.spend(now, it, ratio));
        tenants.is_some_and(|tenants| self.ledger.spend_retry_among(now, ratio, tenants))
    }

    /// Counts a call that could be hedged.
    pub fn earn_hedge(&mut self, now: Instant) {
        self.hedges.earn();
        self.batch_began.get_or_insert(now);
    }

    /// Pays for one hedge, if the budget has room.
    pub fn spend_hedge(&mut self, now: Instant, request: &Request) -> bool {
        self.hedges.spend(now, request.rule().hedge.budget_ratio)
    }

    pub fn first_tokens(&self) -> &FirstTokens {
        &self.first_tokens
    }

    pub fn first_tokens_mut(&mut self) -> &mut FirstTokens {
        &mut self.first_tokens
    }

    /// Gives back a slot, or with none a place in the queue.
    pub fn release(&mut self, now: Instant, attempt: u32, slot: Option<Slot>) {
        self.ledger.leave(now, attempt, slot);
        self.rounds.hurry(now, &self.ledger);
    }

    /// Takes a released slot again, free or not.
    pub fn take_back(&mut self, now: Instant, slot: Slot) {
        self.ledger.take_back(now, slot);
    }

    /// Adds to a server's health under a rule. It shows after the next [`Self::publish`].
    pub fn report(
        &mut self,
        now: Instant,
        place: Place,
        rule: &Arc<Rule>,
        by: SampleSource,
        report: Report,
    ) {
        if let Some(backend) = self.backends.all_mut().get_mut(place.backend) {
            let pending = Pending { at: now, rule: rule.clone(), by, report, witness: None };
            self.has_news |= backend.add_report(place.replica, pending);
            self.batch_began.get_or_insert(now);
        }
    }

    /// Starts or stops a server's clock for the loading of this request's model.
    pub fn set_loading(&mut self, now: Instant, place: Place, request: &Request, word: LoadWord) {
        if let Some(backend) = self.backends.all_mut().get_mut(place.backend) {
            backend.set_loading(now, place.replica, request.model_key(), word);
            if place.replica.is_some() {
                backend.set_loading(now, None, request.model_key(), LoadWord::NotLoading);
            }
        }
    }

    /// Writes the pending reports, for all workers to see.
    pub fn publish(&mut self) {
        self.has_news = false;
        self.backends.all_mut().iter_mut().for_each(|backend| _ = backend.publish(false));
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
            namespace: namespace.clone(),
            backends: Roster::new(namespace, config),
            ledger: Ledger::new(namespace, owner),
            rounds: Rounds::default(),
            budgets: TenantBudgets::new(namespace, "budgets"),
            hedges: HedgeBudget::new(namespace),
            first_tokens: FirstTokens::default(),
            batch_began: None,
            has_news: false,
        }
    }

    pub fn batch_began(&self) -> Option<Instant> {
        self.batch_began
    }

    pub fn write_batch(&mut self, now: Instant) {
        self.budgets.write(now);
        self.hedges.write(now);
        let backends = self.backends.all_mut().iter_mut();
        let some_are_left = backends.map(|it| it.publish(true)).filter(|left| *left).count() > 0;
        (self.batch_began, self.has_news) = (some_are_left.then_some(now), false);
    }

    pub fn renew_lease(&mut self, now: Instant) {
        self.ledger.renew(now);
    }

    /// When [`Self::next_waiter`] next has something to do.
    pub fn waiters_due(&self) -> Option<Instant> {
        self.rounds.due()
    }

    /// A waiter of this worker that has something to do.
    pub fn next_waiter(&mut self, now: Instant) -> Option<(u32, Wake)> {
        self.rounds.next(now, &mut self.ledger)
    }

    pub fn set_bell(&mut self, now: Instant, bell: Option<u32>) {
        if self.ledger.set_bell(bell) {
            self.ledger.renew(now);
        }
    }

    pub fn hear_bell(&mut self, now: Instant) {
        self.rounds.hurry(now, &self.ledger);
    }

    /// Reads what all workers know, but for the figures of healthy replicas.
    pub fn refresh(&mut self, now: Instant) {
        self.backends.refresh(now);
        self.ledger.refresh();
    }

    /// Reads those too.
    pub fn refresh_replicas(&mut self) {
        self.backends.all_mut().iter_mut().for_each(Backend::catch_up_with_replicas);
    }

    pub fn backends(&self) -> &[Backend] {
        self.backends.all()
    }

    pub fn queued(&self, now: Instant) -> u32 {
        self.ledger.queued(now)
    }
}
