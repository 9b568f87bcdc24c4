//! A pool's replicas as one request sees them, and the view of the backend that they add up to.

use super::Replica;
use crate::fleet::server::{Setting, Viewpoint};
use crate::names::Signal;
use crate::policy::room::Room;
use crate::policy::routing::{Rank, View};
use crate::sorting::sort_by;
use crate::store::keys::{BackendKey, ReplicaKey};
use crate::store::ledger::Load;

/// What the filter can do for this request.
#[derive(Clone, Copy)]
pub struct Terms {
    pub steers: bool,
    /// It may be left to Envoy in the hope of a host that is not known yet.
    pub searches: bool,
}

/// The replicas that are present. Most are spotless, and a call need not look at those one by one.
#[derive(Default)]
pub struct Roll {
    spotless: Vec<ReplicaKey>,
    /// By their places.
    watched: Vec<usize>,
}

impl Roll {
    pub fn of(replicas: &[Replica]) -> Self {
        let mut roll = Self::default();
        for (place, replica) in replicas.iter().enumerate().filter(|(_, it)| !it.is_absent) {
            match replica.is_watched {
                true => roll.watched.push(place),
                false => roll.spotless.push(replica.key),
            }
        }
        roll
    }

    pub fn watched(&self) -> &[usize] {
        &self.watched
    }
}

pub struct Outlook<'a> {
    replicas: &'a [Replica],
    spotless: &'a [ReplicaKey],
    pub hosts: u32,
    pub terms: Terms,
    /// The replica that has made what the request refers to.
    pub maker: Option<ReplicaKey>,
    /// The replicas that it may go to and that are not spotless.
    watched: Vec<(ReplicaKey, View)>,
    /// The replicas that it has tried. If it has tried all, it may go back to any.
    avoided: Vec<ReplicaKey>,
    is_exhausted: bool,
    present: u32,
}

impl<'a> Outlook<'a> {
    pub fn new(
        replicas: &'a [Replica],
        roll: &'a Roll,
        hosts: u32,
        terms: Terms,
        setting: Setting<'_>,
        from: &Viewpoint<'_>,
    ) -> Self {
        let present = || replicas.iter().filter(|replica| !replica.is_absent);
        let maker =
            from.maker.filter(|maker| terms.steers && replicas.iter().any(|it| it.key == *maker));
        let is_avoided = |key: &ReplicaKey| from.avoids.contains(&(*key).into());
        let mut avoided: Vec<_> = match from.avoids {
            [] => Vec::new(),
            _ => present().map(|replica| replica.key).filter(is_avoided).collect(),
        };
        let count = (roll.spotless.len() + roll.watched.len()) as u32;
        let reachable = if !terms.steers || terms.searches { hosts.max(count) } else { count };
        let is_exhausted = maker.is_some() || avoided.len() as u32 >= reachable;
        if is_exhausted {
            avoided.clear();
        }
        let may_go =
            |it: &&Replica| maker.is_none_or(|key| key == it.key) && !avoided.contains(&it.key);
        let watched = roll.watched.iter().filter_map(|place| replicas.get(*place)).filter(may_go);
        let watched = watched.map(|it| (it.key, it.server.view(setting, from))).collect();
        let spotless = &roll.spotless;
        Self {
            replicas,
            spotless,
            hosts,
            terms,
            maker,
            watched,
            avoided,
            is_exhausted,
            present: count,
        }
    }

    /// Hosts that Envoy has and the filter does not know.
    pub fn unknown(&self) -> u32 {
        self.hosts.saturating_sub(self.present)
    }

    /// The spotless replicas that the request may go to.
    pub fn spotless(&self) -> Vec<ReplicaKey> {
        let mut spotless = self.spotless.to_vec();
        self.avoided.iter().for_each(|avoided| spotless.retain(|key| key != avoided));
        spotless
    }

    /// The others that it may go to, each with its rank and whether its last call failed.
    pub fn offers(&self) -> impl Iterator<Item = (ReplicaKey, Rank, bool)> {
        self.watched.iter().map(|(key, it)| (*key, it.rank(), it.has_open_failure))
    }

    /// The troubled replicas, with the calls that each may have on trial.
    pub fn trials(&self) -> Vec<(ReplicaKey, u32)> {
        self.troubled().map(|(key, view)| (*key, view.trial_slots)).collect()
    }

    /// Of the troubled replicas, the one that should serve.
    fn least_bad(&self) -> Option<(ReplicaKey, View)> {
        self.troubled().min_by(|(_, one), (_, other)| one.compare(other)).copied()
    }

    /// The replicas that are worse than slow, the best first, and whether each one's last call went well.
    pub fn worst(&self) -> Vec<(ReplicaKey, bool)> {
        let mut worst: Vec<_> = self.troubled().filter(|(_, it)| it.rank() > Rank::Slow).collect();
        sort_by(&mut worst, |(_, one), (_, other)| one.compare(other));
        worst.into_iter().map(|(key, view)| (*key, view.is_mending())).collect()
    }

    /// A troubled replica that wants a probe.
    pub fn due(&self, is_due: impl Fn(ReplicaKey, &View) -> bool) -> Option<ReplicaKey> {
        let due =
            self.troubled().filter(|(key, view)| is_due(*key, view) && view.paused_for.is_zero());
        due.max_by_key(|(_, view)| view.probe_is_pressing).map(|(key, _)| *key)
    }

    /// `whole` is the view of the backend's own health.
    pub fn view(&self, whole: View, room: Room, load: Load<'_>) -> View {
        let healthy = self.healthy();
        let least_bad =
            self.least_bad().map(|(_, view)| view).filter(|view| self.is_loaded(healthy, view));
        let mut view = match least_bad {
            Some(view) if whole.trouble.is_none() => View {
                probe_is_due: self.due(|_, view| view.probe_is_due).is_some(),
                poll_is_due: self.troubled().any(|(_, view)| view.poll_is_due),
                first_token_ms: whole.first_token_ms,
                by_replicas: true,
                ..view
            },
            _ => whole,
        };
        let suspects =
            self.watched.iter().filter(|(_, it)| it.trouble.is_none() && it.has_open_failure);
        view.has_open_failure = suspects.count() as u32 >= healthy;
        (view.has_siblings, view.is_steered) = (!self.is_exhausted, self.terms.steers);
        let unknown = if self.terms.searches { self.unknown() } else { 0 };
        view.names_healthy_replica = self.terms.steers && healthy > unknown;
        if room.slots < u32::MAX {
            let rank = least_bad.map_or(Rank::Healthy, |view| view.rank());
            view.slots = self.slots(whole.key, room, rank, load);
            view.spare_slots = self.slots(whole.key, room, rank.max(Rank::Slow), load);
        }
        view
    }

    fn troubled(&self) -> impl Iterator<Item = &(ReplicaKey, View)> {
        self.watched.iter().filter(|(_, view)| view.trouble.is_some())
    }

    /// The hosts that the request may go to.
    fn reachable(&self) -> u32 {
        let Terms { steers, searches } = self.terms;
        let unknown = if !steers || searches { self.unknown() } else { 0 };
        match self.maker {
            Some(_) => 1,
            None => (self.present + unknown).saturating_sub(self.avoided.len() as u32),
        }
    }

    fn healthy(&self) -> u32 {
        self.reachable().saturating_sub(self.troubled().count() as u32)
    }

    /// Without steering a call may land anywhere, so it is the odds that count. Landing on a replica
    /// that is loading costs next to nothing.
    fn is_loaded(&self, healthy: u32, least_bad: &View) -> bool {
        let is_outnumbered = self.troubled().count() as u32 * 2 > self.hosts;
        healthy == 0 || (!self.terms.steers && is_outnumbered && !least_bad.is(Signal::Loading))
    }

    /// The ledger counts a backend's slots as one, so those in use on other replicas are added to
    /// those of the replicas up to this rank. So are the slots for trials. Closed ones are left out.
    fn slots(&self, pool: BackendKey, room: Room, rank: Rank, load: Load<'_>) -> u32 {
        let each = room.slots;
        if !self.terms.steers || self.maker.is_some() {
            return each.saturating_mul(self.hosts.max(1));
        }
        let worse = || self.watched.iter().filter(|(_, view)| view.rank() > rank);
        let usable = self.reachable().saturating_sub(worse().count() as u32).max(1);
        let absent = self.replicas.iter().filter(|it| it.is_absent).map(|replica| replica.key);
        let elsewhere = absent.chain(self.avoided.iter().copied()).map(|key| load(key.into()));
        let on_trial =
            worse().map(|(key, view)| load((*key).into()).max(view.trial_slots.min(each)));
        let all = elsewhere.chain(on_trial).fold(each.saturating_mul(usable), u32::saturating_add);
        if load(pool.into()).saturating_add(room.most_closed(load, pool.into())) < all {
            return all;
        }
        let spotless = self.spotless().into_iter().map(|key| (key, each));
        let offered = |it: &View| if it.rank() > rank { it.trial_slots.min(each) } else { each };
        let others = self.watched.iter().map(|(key, view)| (*key, offered(view)));
        let closed = spotless.chain(others).map(|(key, offered)| {
            room.taken(load, key).min(offered).saturating_sub(load(key.into()))
        });
        closed.fold(all, u32::saturating_sub)
    }
}
