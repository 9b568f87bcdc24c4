//! A backend's replicas, as one worker knows them.
//!
//! | File | Job |
//! |---|---|
//! | `members` | Which replicas there are |
//! | `outlook` | How they look to one request, and so how the backend does |
//! | `steering` | Which of them an attempt is sent to |
//! | `conversations`, `discovery` | What steering goes by |

mod conversations;
mod discovery;
mod members;
mod outlook;
mod steering;

pub use conversations::Turn;
pub use steering::{Seat, Wish};

use core::time::Duration;

use hashbrown::HashMap;

use self::members::{MOST_REPLICAS, Members};
use self::outlook::{Outlook, Roll};
use self::steering::Steering;
use super::health::{ServerHealth, State};
use super::report::Report;
use super::server::{Pending, Server, Setting, Viewpoint, Written};
use crate::names::ReplicaChoice;
use crate::policy::room::Room;
use crate::policy::routing::View;
use crate::sorting::sort_by_key;
use crate::store::keys::{ReplicaKey, RuleKey};
use crate::store::ledger::Load;
use crate::store::{Namespace, Shared};
use crate::time::Instant;

/// A change of standing shows at once. Between those, a troubled replica is read this often.
const WATCH: Duration = Duration::from_millis(20);

/// A prompt of this many tokens pauses other workers' streams, so they must soon hear of it.
const LONG_PROMPT: u64 = 1000;

/// A replica that is back this soon after it missed a call never left. If that keeps happening,
/// Envoy does not obey.
const NEVER_LEFT: Duration = Duration::from_secs(10);
const IGNORED_CALLS: u32 = 16;

/// What Envoy says of the host that has an attempt.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Upstream<'a> {
    pub address: &'a str,
    /// The size of its cluster.
    pub hosts: u32,
    /// An endpoint picker has had a say.
    pub is_picked: bool,
}

impl<'a> Upstream<'a> {
    pub fn new(address: &'a str, hosts: u32) -> Self {
        Self { address, hosts, is_picked: false }
    }
}

pub struct Replica {
    key: ReplicaKey,
    address: String,
    is_absent: bool,
    is_watched: bool,
    since: Instant,
    server: Server,
}

impl Replica {
    pub fn key(&self) -> ReplicaKey {
        self.key
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    /// If not, it is known to be healthy.
    pub fn is_watched(&self) -> bool {
        self.is_watched
    }
}

pub struct Pool {
    namespace: Namespace,
    backend: String,
    members: Shared<Members>,
    /// In the members' order.
    replicas: Vec<Replica>,
    roll: Roll,
    places: HashMap<ReplicaKey, usize>,
    /// The address that Envoy has last shown this worker as the only one; empty for none at all.
    single: Option<String>,
    watched_at: Instant,
    /// Replicas with pending reports, the longest waiting first, and whether those must be written soon.
    unwritten: Vec<(ReplicaKey, bool)>,
    ignored_calls: u32,
    steering: Steering,
}

/// What is read.
impl Pool {
    /// A backend that has once had several hosts stays a pool.
    pub fn is_pool(&self) -> bool {
        !self.replicas.is_empty()
    }

    /// The size of Envoy's cluster, once an attempt has shown it.
    pub fn hosts(&self) -> Option<u32> {
        if self.is_pool() {
            Some(self.members.copy().hosts)
        } else {
            self.single.as_ref().map(|_| 1)
        }
    }

    /// Whether this address was the backend's only one when it was last seen. Were there others now,
    /// Envoy would soon show one of them.
    pub fn is_only(&self, address: &str) -> bool {
        !self.is_pool() && self.single.as_deref() == Some(address)
    }

    pub fn present(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().filter(|replica| !replica.is_absent)
    }

    pub fn replica(&self, key: ReplicaKey) -> Option<&Replica> {
        self.replicas.get(*self.places.get(&key)?)
    }

    pub fn server(&self, key: ReplicaKey) -> Option<&Server> {
        self.replica(key).map(Replica::server)
    }

    /// Whether Envoy seems not to send calls to the replicas that they name.
    pub fn is_ignored(&self) -> bool {
        self.ignored_calls >= IGNORED_CALLS
    }

    /// The backend's view, given that of its health as a whole.
    pub fn view(
        &self,
        setting: Setting<'_>,
        from: &Viewpoint<'_>,
        whole: View,
        load: Load<'_>,
    ) -> View {
        let per_replica = setting.backend.max_concurrent_per_replica;
        if !self.is_pool() {
            let (slots, awaits_size) =
                (per_replica.unwrap_or(u32::MAX), per_replica.is_some() && self.single.is_none());
            return View { slots, spare_slots: slots, awaits_size, ..whole };
        }
        self.outlook(setting, from).view(whole, Room::of(setting.backend, from.rule), load)
    }

    /// The replica that a probe of the whole backend should test.
    pub fn due_for_probe(&self, setting: Setting<'_>, from: &Viewpoint<'_>) -> Option<ReplicaKey> {
        self.outlook(setting, from).due(|_, view| view.probe_is_due || view.poll_is_due)
    }

    pub(super) fn has_healthy_replica(&self, rule: RuleKey) -> bool {
        let state = |replica: &Replica| Some(replica.server.health()?.rule(rule)?.state());
        self.present().any(|it| !it.is_watched || !matches!(state(it), Some(State::Loaded { .. })))
    }

    pub(super) fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    fn outlook(&self, setting: Setting<'_>, from: &Viewpoint<'_>) -> Outlook<'_> {
        Outlook::new(
            &self.replicas,
            &self.roll,
            self.members.copy().hosts,
            self.steering.terms(from),
            setting,
            from,
        )
    }
}

/// What the fleet changes.
impl Pool {
    pub(super) fn new(namespace: &Namespace, backend: &str) -> Self {
        Self {
            namespace: namespace.clone(),
            backend: backend.into(),
            members: namespace.value(&format!("replicas/{backend}")),
            replicas: Vec::new(),
            roll: Roll::default(),
            places: HashMap::new(),
            single: None,
            watched_at: Instant::default(),
            unwritten: Vec::new(),
            ignored_calls: 0,
            steering: Steering::new(namespace.value(&format!("conversations/{backend}"))),
        }
    }

    pub(super) fn refresh(&mut self, now: Instant) {
        if self.members.refresh() {
            self.follow_members();
        } else if now - self.watched_at < WATCH {
            return;
        }
        self.watched_at = now;
        for &place in self.roll.watched() {
            self.replicas.get_mut(place).into_iter().for_each(|replica| replica.server.refresh());
        }
    }

    pub(super) fn refresh_all(&mut self) {
        self.replicas.iter_mut().for_each(|replica| replica.server.refresh());
    }

    pub(super) fn refresh_replica(&mut self, key: ReplicaKey) {
        self.replica_mut(key).into_iter().for_each(|replica| replica.server.refresh());
    }

    /// Takes in where an attempt has arrived that was `meant` for a seat, and gives its real one.
    pub(super) fn locate(
        &mut self,
        now: Instant,
        upstream: Option<Upstream<'_>>,
        meant: Seat,
        turn: Option<Turn<'_>>,
    ) -> Seat {
        let Some(upstream) = upstream.filter(|upstream| upstream.hosts > 1 || self.is_pool())
        else {
            let address = upstream.map_or("", |upstream| upstream.address);
            if self.single.as_deref() != Some(address) {
                self.single = Some(address.into());
            }
            return Seat::unsteered(ReplicaChoice::Envoy);
        };
        if self.members.copy().has_picker != upstream.is_picked {
            self.change_members(|members| members.has_picker = upstream.is_picked);
        }
        let steers = !matches!(meant.choice, ReplicaChoice::Envoy | ReplicaChoice::Picker);
        let replica = self.meet(now, upstream, meant.replica, steers);
        let choice = match meant.replica {
            Some(named) if named != replica => ReplicaChoice::Missed,
            None if upstream.is_picked => ReplicaChoice::Picker,
            _ => meant.choice,
        };
        if let (ReplicaChoice::Missed | ReplicaChoice::Discovery, Some(turn)) = (choice, turn) {
            self.steering.note_stray(now, turn, upstream.hosts, replica);
        }
        Seat { replica: Some(replica), choice }
    }

    /// Brings the members up to date with a host that an attempt has reached, having `named` one.
    fn meet(
        &mut self,
        now: Instant,
        upstream: Upstream<'_>,
        named: Option<ReplicaKey>,
        steers: bool,
    ) -> ReplicaKey {
        let key = self.key_of(upstream.address);
        let missed = named.filter(|named| *named != key).and_then(|named| self.replica(named));
        let missed = missed.filter(|it| !it.is_absent).map(|replica| replica.address.clone());
        let absent_since = self.replica(key).map(|it| it.is_absent.then_some(it.since));
        if absent_since == Some(None) && missed.is_none() && self.hosts() == Some(upstream.hosts) {
            return key;
        }
        if steers && absent_since.flatten().is_some_and(|since| now - since < NEVER_LEFT) {
            self.ignored_calls = self.ignored_calls.saturating_add(1);
        } else if absent_since.is_none() {
            self.ignored_calls = 0;
        }
        self.change_members(|members| {
            members.set_hosts(upstream.hosts.max(1));
            missed.iter().for_each(|address| members.leave(now, address));
            members.arrive(now, upstream.address);
        });
        self.drop_surplus(now, key, steers);
        key
    }

    /// Some replicas have left, if there are more than hosts. Steering shows which, by the calls that
    /// miss them. Otherwise they are taken to be those that have been quiet for longest.
    fn drop_surplus(&mut self, now: Instant, keep: ReplicaKey, steers: bool) {
        let hosts = self.members.copy().hosts as usize;
        let most = hosts.saturating_mul(if steers { 2 } else { 1 }).min(MOST_REPLICAS);
        let Some(surplus @ 1..) = self.present().count().checked_sub(most) else { return };
        self.refresh_all();
        let heard = |it: &Replica| match it.server.has_pending() {
            true => now,
            false => it.server.health().map_or(it.since, |health| health.heard().max(it.since)),
        };
        let mut others: Vec<_> = self.present().filter(|it| it.key != keep).collect();
        sort_by_key(&mut others, |replica| heard(replica));
        let gone: Vec<_> = others.iter().take(surplus).map(|it| it.address.clone()).collect();
        self.change_members(|members| gone.iter().for_each(|address| members.leave(now, address)));
    }

    /// Prepares the choice of a replica for an attempt.
    pub(super) fn plan(
        &mut self,
        setting: Setting<'_>,
        from: &Viewpoint<'_>,
        wish: &Wish<'_>,
    ) -> steering::Plan {
        let outlook = Outlook::new(
            &self.replicas,
            &self.roll,
            self.members.copy().hosts,
            self.steering.terms(from),
            setting,
            from,
        );
        self.steering.plan(outlook, from, wish)
    }

    /// A replica in a serving pool that this call should test.
    pub(super) fn due_for_test(
        &mut self,
        setting: Setting<'_>,
        from: &Viewpoint<'_>,
        load: Load<'_>,
    ) -> Option<ReplicaKey> {
        let has_had_a_rest = self.steering.count_call();
        if self.roll.watched().is_empty() || !self.steering.terms(from).steers {
            return None;
        }
        let slots = setting.backend.max_concurrent_per_replica.unwrap_or(u32::MAX);
        self.outlook(setting, from).due(|key, view| {
            view.probe_is_due
                && (has_had_a_rest || view.probe_is_pressing)
                && load(key.into()) < slots
        })
    }

    pub(super) fn cached_on(&mut self, now: Instant, turn: Turn<'_>) -> Option<ReplicaKey> {
        let replica = self.steering.cached_on(now, turn, self.hosts()?)?;
        self.replica(replica).filter(|it| !it.is_absent && !it.is_watched).map(Replica::key)
    }

    pub(super) fn note_probe(&mut self) {
        self.steering.note_probe();
    }

    pub(super) fn steering_mut(&mut self) -> &mut Steering {
        &mut self.steering
    }

    pub(super) fn write_conversations(&mut self) {
        self.steering.write();
    }

    /// Says whether the report may change where the next request goes.
    pub(super) fn add_report(
        &mut self,
        setting: Setting<'_>,
        key: ReplicaKey,
        pending: Pending,
    ) -> bool {
        let Some(replica) = self.replica_mut(key) else { return false };
        let is_long = matches!(pending.report, Report::Prompt { tokens } if tokens >= LONG_PROMPT);
        let is_news = replica.server.add_report(setting, pending);
        match self.unwritten.iter_mut().find(|(other, _)| *other == key) {
            Some((_, is_urgent)) => *is_urgent |= is_news || is_long,
            None => self.unwritten.push((key, is_news || is_long)),
        }
        is_news
    }

    /// The replicas whose reports are urgent, and this many of the others.
    pub(super) fn take_unwritten(&mut self, mut routine: usize) -> Vec<ReplicaKey> {
        let is_due = |(_, is_urgent): &mut (_, bool)| {
            *is_urgent || routine.checked_sub(1).map(|left| routine = left).is_some()
        };
        let due: Vec<_> = self.unwritten.extract_if(.., is_due).map(|(key, _)| key).collect();
        // A place may have passed to another replica meanwhile.
        if !due.is_empty() && self.members.refresh() {
            self.follow_members();
        }
        due
    }

    pub(super) fn write(
        &mut self,
        setting: Setting<'_>,
        key: ReplicaKey,
        change: &mut dyn FnMut(&mut ServerHealth),
    ) -> Written {
        let Some(replica) = self.replica_mut(key) else { return Written::default() };
        let written = replica.server.write(setting, change);
        let needs_watch = replica.server.health().is_some_and(|it| !it.is_spotless(it.heard()));
        // Writing the members, even unchanged, makes all workers read the watched ones again.
        if written.is_news || needs_watch != replica.is_watched {
            let address = replica.address.clone();
            self.change_members(|members| members.watch(&address, needs_watch));
        }
        written
    }

    fn change_members(&mut self, change: impl FnMut(&mut Members)) {
        self.members.update(change);
        self.follow_members();
    }

    fn follow_members(&mut self) {
        let members = self.members.copy();
        self.steering.follow(members);
        self.watched_at = Instant::default();
        for (place, member) in members.list.iter().enumerate() {
            if self.replicas.get(place).is_none_or(|known| known.address != member.address) {
                let key = self.key_of(&member.address);
                let title = format!("backend {} replica {}", self.backend, member.address);
                let health = self.namespace.value(&format!("replica/{}/{place}", self.backend));
                let (address, since) = (member.address.clone(), member.since);
                let server = Server::new(title, Some(key), health);
                let new =
                    Replica { key, address, is_absent: false, is_watched: true, since, server };
                match self.replicas.get_mut(place) {
                    Some(old) => {
                        let old = core::mem::replace(old, new).key;
                        self.places.extract_if(|key, at| (*key, *at) == (old, place)).count();
                    }
                    None => self.replicas.push(new),
                }
                self.places.insert(key, place);
            }
            if let Some(replica) = self.replicas.get_mut(place) {
                if replica.is_watched && !member.is_watched {
                    replica.server.refresh();
                }
                (replica.is_absent, replica.is_watched) = (member.is_absent, member.is_watched);
                replica.since = member.since;
            }
        }
        self.roll = Roll::of(&self.replicas);
    }

    fn replica_mut(&mut self, key: ReplicaKey) -> Option<&mut Replica> {
        self.replicas.get_mut(*self.places.get(&key)?)
    }

    fn key_of(&self, address: &str) -> ReplicaKey {
        ReplicaKey::of([&self.backend, " ", address].concat())
    }
}
