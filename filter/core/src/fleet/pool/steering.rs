//! Whether an attempt in a pool is sent to a replica or left to Envoy, and by which key.

use super::conversations::{Cache, Conversation, Conversations, Known, Turn};
use super::discovery::Discovery;
use super::members::Members;
use super::outlook::{Outlook, Terms};
use crate::fleet::server::Viewpoint;
use crate::names::ReplicaChoice;
use crate::policy::replicas::{self, Ask, Pick};
use crate::policy::room::Room;
use crate::policy::routing::Rank;
use crate::store::Shared;
use crate::store::keys::ReplicaKey;
use crate::store::ledger::Load;
use crate::time::Instant;

/// While healthy replicas serve, nothing is gained by testing a bad one more often than this.
const CALLS_PER_PROBE: u32 = 20;

/// What an attempt asks of a pool.
pub struct Wish<'a> {
    /// `None` without affinity.
    pub turn: Option<Turn<'a>>,
    /// It has taken the turn to test this replica.
    pub probe: Option<ReplicaKey>,
    pub is_retry: bool,
    pub room: Room,
}

/// Where in its backend an attempt is, or is meant to be.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    pub replica: Option<ReplicaKey>,
    pub choice: ReplicaChoice,
}

/// What is settled before the slots in use are looked at.
pub enum Plan {
    Fixed(Seat),
    /// `may_search`: rather than queue behind a busy replica, it looks for an unknown one.
    Open {
        ask: Ask,
        known: Option<Known>,
        is_named: bool,
        may_search: bool,
    },
}

pub struct Steering {
    conversations: Conversations,
    discovery: Discovery,
    has_picker: bool,
    calls: u32,
    calls_at_probe: u32,
    probes: u32,
}

impl Seat {
    pub const fn unsteered(choice: ReplicaChoice) -> Self {
        Self { replica: None, choice }
    }
}

impl Plan {
    /// The seat, if it is on no replica whatever their load.
    pub fn unsteered(&self) -> Option<Seat> {
        match *self {
            Self::Fixed(seat) if seat.replica.is_none() => Some(seat),
            _ => None,
        }
    }

    /// How much of the prompt is known to be cached there.
    pub fn cached_tokens(&self, replica: Option<ReplicaKey>) -> u32 {
        match (self, replica) {
            (Self::Open { ask, .. }, Some(replica)) => ask.cached_tokens(replica),
            _ => 0,
        }
    }

    /// `None` if no replica has room. `in_flight` is that of the whole backend, with this attempt.
    pub fn seat(&self, in_flight: u32, load: Load<'_>, must: bool) -> Option<Seat> {
        let (ask, is_named, may_search) = match *self {
            Self::Fixed(seat) => return Some(seat),
            Self::Open { ref ask, is_named, may_search, .. } => (ask, is_named, may_search),
        };
        let (replica, choice) = match replicas::pick(ask, in_flight, load) {
            Pick::Home(replica) if is_named => (replica, ReplicaChoice::Conversation),
            Pick::Home(replica) => (replica, ReplicaChoice::Prefix),
            Pick::Spill(replica) => (replica, ReplicaChoice::Spill),
            Pick::LeastBusy(replica) => (replica, ReplicaChoice::LeastBusy),
            Pick::Slow(_) | Pick::Full(_) if may_search => {
                return Some(Seat::unsteered(ReplicaChoice::Discovery));
            }
            Pick::Slow(replica) => (replica, ReplicaChoice::LeastBad),
            Pick::Full(replica) => (Some(replica).filter(|_| must)?, ReplicaChoice::LeastBusy),
            Pick::None => return Some(Seat::unsteered(ReplicaChoice::Discovery)),
        };
        Some(Seat { replica: Some(replica), choice })
    }
}

impl Steering {
    pub fn new(conversations: Shared<Vec<Conversation>>) -> Self {
        Self {
            conversations: Conversations::new(conversations),
            discovery: Discovery::default(),
            has_picker: false,
            calls: 0,
            calls_at_probe: 0,
            probes: 0,
        }
    }

    pub fn terms(&self, from: &Viewpoint<'_>) -> Terms {
        // A picker knows more than the filter, but sends a retry to the same host again.
        let is_left_alone = self.has_picker && from.avoids.is_empty() && from.maker.is_none();
        let steers = from.rule.routing.steer_replicas && !is_left_alone;
        Terms { steers, searches: self.discovery.is_searching() && !self.has_picker }
    }

    pub fn follow(&mut self, members: &Members) {
        self.discovery.follow(members.upheavals, members.hosts);
        self.has_picker = members.has_picker;
    }

    /// Counts a new call, and says whether enough have passed since the last probe.
    pub fn count_call(&mut self) -> bool {
        self.calls = self.calls.wrapping_add(1);
        self.calls.wrapping_sub(self.calls_at_probe) >= CALLS_PER_PROBE
    }

    pub fn note_probe(&mut self) {
        (self.calls_at_probe, self.probes) = (self.calls, self.probes.wrapping_add(1));
    }

    pub fn plan(&mut self, outlook: Outlook<'_>, from: &Viewpoint<'_>, wish: &Wish<'_>) -> Plan {
        let to = |replica, choice| Plan::Fixed(Seat { replica: Some(replica), choice });
        let search = Plan::Fixed(Seat::unsteered(ReplicaChoice::Discovery));
        if !outlook.terms.steers {
            let picks = self.has_picker && from.rule.routing.steer_replicas;
            return Plan::Fixed(Seat::unsteered(if picks {
                ReplicaChoice::Picker
            } else {
                ReplicaChoice::Envoy
            }));
        }
        if let Some(maker) = outlook.maker {
            return to(maker, ReplicaChoice::State);
        }
        let (mut healthy, mut offers) = (outlook.spotless(), Vec::from_iter(outlook.offers()));
        let ranks = offers.iter().map(|(_, rank, _)| *rank);
        let best = if healthy.is_empty() { ranks.min() } else { Some(Rank::Healthy) };
        let (has_unknown, is_troubled) = (outlook.unknown() > 0, best != Some(Rank::Healthy));
        let may_search = has_unknown && outlook.terms.searches;
        match wish.probe {
            // With no healthy replica, probes are the only calls that could find a new one.
            Some(_) if has_unknown && is_troubled && self.probes.is_multiple_of(2) => {
                return search;
            }
            Some(replica) => return to(replica, ReplicaChoice::Probe),
            _ if may_search && is_troubled => return search,
            _ => {}
        }
        let known =
            wish.turn.and_then(|it| self.conversations.look_up(from.now, it, outlook.hosts));
        let (cached_tokens, cache) =
            known.as_ref().map_or((None, None), |it| (it.cached_tokens, it.cache));
        let has_cache = cached_tokens.is_some();
        let has_strayed = cache.is_some_and(|cache| cache.has_strayed);
        let mut worst = if best > Some(Rank::Slow) { outlook.worst() } else { Vec::new() };
        // After an outage, those that have answered again share the load.
        offers.extend(
            worst.extract_if(.., |(_, is_mending)| *is_mending).map(|it| (it.0, Rank::Slow, false)),
        );
        let mut trials = outlook.trials();
        if has_unknown && !wish.is_retry && !has_strayed && self.discovery.is_turn(has_cache) {
            (healthy, offers, worst, trials) = Default::default();
        }
        let is_sound = |&(_, rank, failed): &(_, Rank, bool)| rank == Rank::Healthy && !failed;
        if wish.is_retry && (!healthy.is_empty() || offers.iter().any(is_sound)) {
            offers.retain(|(.., failed)| !failed);
        }
        let of_rank = |wanted| offers.iter().filter(move |it| it.1 == wanted).map(|it| it.0);
        healthy.extend(of_rank(Rank::Healthy));
        let ask = Ask {
            healthy,
            slow: of_rank(Rank::Slow).collect(),
            worst: worst.into_iter().map(|(replica, _)| replica).collect(),
            trials,
            key: known.as_ref().map(|known| known.key),
            cache: cache.map(|cache| cache.replica).zip(cached_tokens),
            turn: self.calls,
            room: wish.room,
        };
        Plan::Open { ask, known, is_named: wish.turn.is_some_and(|turn| turn.is_named), may_search }
    }

    /// The attempt has taken this seat.
    pub fn settle(&mut self, plan: &Plan, turn: Option<Turn<'_>>, seat: Seat) {
        if seat.choice == ReplicaChoice::Discovery {
            self.discovery.spend();
        }
        if let (Plan::Open { known: Some(known), .. }, Some(turn)) = (plan, turn) {
            let cache = |replica| {
                let stays_astray =
                    known.cache.is_some_and(|it| it.has_strayed && it.replica == replica);
                Cache { replica, has_strayed: stays_astray || seat.choice == ReplicaChoice::Spill }
            };
            self.conversations.remember(turn, known, seat.replica.map(cache));
        }
    }

    pub fn cached_on(&mut self, now: Instant, turn: Turn<'_>, hosts: u32) -> Option<ReplicaKey> {
        Some(self.conversations.look_up(now, turn, hosts)?.cache?.replica)
    }

    /// Envoy has chosen this replica for a turn, so the next turn should follow it there.
    pub fn note_stray(&mut self, now: Instant, turn: Turn<'_>, hosts: u32, replica: ReplicaKey) {
        if let Some(known) = self.conversations.look_up(now, turn, hosts) {
            self.conversations.remember(turn, &known, Some(Cache { replica, has_strayed: true }));
        }
    }

    pub fn write(&mut self) {
        self.conversations.write();
    }
}
