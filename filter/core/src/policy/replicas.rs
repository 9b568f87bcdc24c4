//! Picks among equals: a pool's replicas, or the preferred backends.
//!
//! A key goes to whichever scores highest with it (rendezvous hashing). So proxies agree with no
//! store, and when one replica comes or goes, only its own share of the keys moves.

use core::cmp::Reverse;

use crate::store::keys::{Key, ReplicaKey};

/// A key leaves its place when that has this much more load than the mean. With the multiple alone,
/// chance would move many keys at low load.
const MOST_OVER_MEAN: f64 = 1.25;
const SLACK: f64 = 4.0;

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
    /// A replica that has its cache, whatever the key says.
    pub cached_on: Option<ReplicaKey>,
    /// Counts calls, so that ties go round.
    pub turn: u32,
    /// On each replica.
    pub slots: u32,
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

/// `in_flight` is the whole pool's, with this attempt.
pub fn pick(ask: &Ask, in_flight: u32, load: &dyn Fn(ReplicaKey) -> u32) -> Pick {
    let least_busy = |all: &[ReplicaKey], most: usize| {
        let start = (ask.turn as usize).checked_rem(all.len())?;
        let round = all.iter().cycle().skip(start).take(all.len().min(most));
        round.copied().min_by_key(|replica| load(*replica))
    };
    let has_room = |replica: &ReplicaKey| load(*replica) < ask.slots;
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
    if let Some((_, pick)) = healthy.filter(|(replica, _)| load(*replica) < overworked) {
        return pick;
    }
    let open =
        ask.trials.iter().filter(|(it, slots)| load(*it) < ask.slots.min(*slots).min(overworked));
    if let Some((replica, _)) = open.min_by_key(|(replica, _)| load(*replica)) {
        return Pick::Slow(*replica);
    }
    match (healthy, least_busy(&ask.slow, usize::MAX)) {
        (Some((replica, pick)), Some(slow)) if load(replica) < 2 * load(slow) + SLACK as u32 => {
            pick
        }
        (_, Some(slow)) if has_room(&slow) => Pick::Slow(slow),
        (Some((_, pick)), _) => pick,
        (None, slow) => match (any().or(slow), ask.worst.iter().copied().find(has_room)) {
            (None, Some(worst)) => Pick::Slow(worst),
            (full, _) => full.or(ask.worst.first().copied()).map_or(Pick::None, Pick::Full),
        },
    }
}

fn by_key(
    ask: &Ask,
    key: u64,
    in_flight: u32,
    load: &dyn Fn(ReplicaKey) -> u32,
) -> Option<(ReplicaKey, Pick)> {
    let bound = load_bound(in_flight, ask.healthy.len()).min(ask.slots);
    let has_room = |replica: &ReplicaKey| load(*replica) < bound;
    if let Some(cached) = ask.cached_on.filter(|it| ask.healthy.contains(it)).filter(has_room) {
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
