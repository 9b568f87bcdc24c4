//! Picks among equals: a pool's replicas, or the preferred backends.
//!
//! A key goes to whichever scores highest with it (rendezvous hashing). So proxies agree with no
//! store, and when one replica comes or goes, only its own share of the keys moves.

use core::cmp::Reverse;

use super::room::{self, Room};
use crate::store::keys::{Key, ReplicaKey};
use crate::store::ledger::Load;

/// A key leaves its place when that has this much more load than the mean. With the multiple alone,
/// chance would move many keys at low load.
const MOST_OVER_MEAN: f64 = 1.25;
const SLACK: f64 = 4.0;

/// Where unread tokens are limited, it also leaves while there are this many more than its cache saves.
const MOST_TOKENS_AHEAD: u32 = 2000;

/// Without a key, this many replicas are compared.
const COMPARED: usize = 8;

/// What one attempt may choose from.
pub struct Ask {
    pub healthy: Vec<ReplicaKey>,
    pub slow: Vec<ReplicaKey>,
    /// The best first. They serve only if there are no others.
    pub worst: Vec<ReplicaKey>,
    /// All that are not healthy, with the calls that each may have on trial.
    pub trials: Vec<(ReplicaKey, u32)>,
    /// Its affinity key.
    pub key: Option<u64>,
    /// A replica that has this many of its tokens cached, whatever the key says.
    pub cache: Option<(ReplicaKey, u32)>,
    /// Counts calls, so that ties go round.
    pub turn: u32,
    pub room: Room,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pick {
    Home(ReplicaKey),
    Spill(ReplicaKey),
    LeastBusy(ReplicaKey),
    Slow(ReplicaKey),
    /// The least busy, though it has no room.
    Full(ReplicaKey),
    None,
}

impl Ask {
    pub fn cached_tokens(&self, replica: ReplicaKey) -> u32 {
        self.cache.filter(|(on, _)| *on == replica).map_or(0, |(_, tokens)| tokens)
    }
}

/// `in_flight` is the whole pool's, with this attempt.
pub fn pick(ask: &Ask, in_flight: u32, load: Load<'_>) -> Pick {
    let taken = |replica: ReplicaKey| ask.room.taken(load, replica);
    let has_room = |replica: &ReplicaKey| taken(*replica) < ask.room.slots;
    let busyness = |it: ReplicaKey| (!has_room(&it), taken(it) + room::unread_calls(load, it));
    let least_busy = |all: &[ReplicaKey], most: usize| {
        let start = (ask.turn as usize).checked_rem(all.len())?;
        let round = all.iter().cycle().skip(start).take(all.len().min(most));
        round.copied().min_by_key(|replica| busyness(*replica))
    };
    let healthy = match ask.key {
        Some(key) => by_key(ask, key, in_flight, load),
        None => {
            least_busy(&ask.healthy, COMPARED).filter(has_room).map(|it| (it, Pick::LeastBusy(it)))
        }
    };
    let any = || least_busy(&ask.healthy, usize::MAX);
    let healthy = healthy.or_else(|| any().filter(has_room).map(|it| (it, Pick::LeastBusy(it))));
    // The bound that the healthy ones would have if none were troubled.
    let overworked = load_bound(in_flight, ask.healthy.len() + ask.trials.len());
    if let Some((_, pick)) = healthy.filter(|(replica, _)| taken(*replica) < overworked) {
        return pick;
    }
    let most = ask.room.slots.min(overworked);
    let open = ask.trials.iter().filter(|(it, slots)| taken(*it) < most.min(*slots));
    if let Some((replica, _)) = open.min_by_key(|(replica, _)| busyness(*replica)) {
        return Pick::Slow(*replica);
    }
    // A slow replica is taken to need twice as long for a call as a healthy one.
    let beats = |healthy, slow| taken(healthy) < 2 * taken(slow) + SLACK as u32;
    match (healthy, least_busy(&ask.slow, usize::MAX)) {
        (Some((replica, pick)), Some(slow)) if beats(replica, slow) => pick,
        (_, Some(slow)) if has_room(&slow) => Pick::Slow(slow),
        (Some((_, pick)), _) => pick,
        (None, slow) => match (any().or(slow), ask.worst.iter().copied().find(has_room)) {
            (None, Some(worst)) => Pick::Slow(worst),
            (full, _) => full.or(ask.worst.first().copied()).map_or(Pick::None, Pick::Full),
        },
    }
}

fn by_key(ask: &Ask, key: u64, in_flight: u32, load: Load<'_>) -> Option<(ReplicaKey, Pick)> {
    let bound = load_bound(in_flight, ask.healthy.len()).min(ask.room.slots);
    let has_room = |&it: &ReplicaKey| {
        let worth_waiting_for = ask.cached_tokens(it).saturating_add(MOST_TOKENS_AHEAD);
        ask.room.taken(load, it) < bound
            && (!ask.room.limits_unread() || room::unread(load, it) <= worth_waiting_for)
    };
    let cached = ask.cache.map(|(replica, _)| replica);
    if let Some(cached) = cached.filter(|it| ask.healthy.contains(it)).filter(has_room) {
        return Some((cached, Pick::Home(cached)));
    }
    let (replica, is_home) = first_with_room(&ask.healthy, key, |it| (*it).into(), has_room)?;
    Some((*replica, if is_home { Pick::Home(*replica) } else { Pick::Spill(*replica) }))
}

/// The load at which a place takes no more keys. `in_flight` is that of all places, with the newcomer.
pub fn load_bound(in_flight: u32, places: usize) -> u32 {
    let mean = f64::from(in_flight) / places.max(1) as f64;
    (mean * MOST_OVER_MEAN).max(mean + SLACK).ceil() as u32
}

/// The first place in the key's order that has room, and whether that is the first of all.
pub fn first_with_room<T>(
    places: &[T],
    key: u64,
    name: impl Fn(&T) -> Key,
    has_room: impl Fn(&T) -> bool,
) -> Option<(&T, bool)> {
    let order = |place: &&T| Reverse(mix(key ^ name(place)));
    let home = places.iter().min_by_key(order)?;
    if has_room(home) {
        return Some((home, true));
    }
    Some((places.iter().filter(|place| has_room(place)).min_by_key(order)?, false))
}

/// MurmurHash3's last step. Proxies of any release must agree on it.
fn mix(mut bits: u64) -> u64 {
    for factor in [0xff51_afd7_ed55_8ccd, 0xc4ce_b9fe_1a85_ec53] {
        bits = (bits ^ (bits >> 33)).wrapping_mul(factor);
    }
    bits ^ (bits >> 33)
}
