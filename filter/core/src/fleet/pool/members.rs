//! The list of a pool's replicas that all workers share. Envoy has no call that lists a cluster's
//! hosts, so it grows from the addresses that attempts reach.
//!
//! A member's place in the list names the shared key of its health. Envoy never deletes a key, so a
//! newcomer takes over the place of one that has left, and the list stays within its bound.

use serde::{Deserialize, Serialize};

use crate::time::Instant;

/// The most replicas that one backend keeps track of.
pub const MOST_REPLICAS: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub address: String,
    /// Envoy sends it nothing: it has left, or is unhealthy or draining. Its health is kept, in case
    /// it comes back.
    pub is_absent: bool,
    /// Its health must be read before it is chosen. The others are known to be spotless.
    pub is_watched: bool,
    /// When it last came or went.
    pub since: Instant,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Members {
    /// The size of Envoy's cluster, with unhealthy and draining hosts. 0 until it is known.
    pub hosts: u32,
    /// Counts the signs that there may be new hosts to find.
    pub upheavals: u32,
    /// An endpoint picker chooses among them.
    pub has_picker: bool,
    pub list: Vec<Member>,
}

impl Members {
    pub fn set_hosts(&mut self, hosts: u32) {
        if core::mem::replace(&mut self.hosts, hosts) != hosts {
            self.upheavals = self.upheavals.wrapping_add(1);
        }
    }

    /// An attempt has reached this address.
    pub fn arrive(&mut self, now: Instant, address: &str) {
        if let Some(known) = self.find(address) {
            if core::mem::take(&mut known.is_absent) {
                known.since = now;
            }
            return;
        }
        let member =
            Member { address: address.into(), is_absent: false, is_watched: false, since: now };
        let has_room = self.list.len() < self.most_places();
        // Of those that are present, the longest-serving only makes way in an outsize pool.
        let leaver = self.list.iter_mut().min_by_key(|it| (!it.is_absent, it.since));
        match leaver {
            Some(leaver) if !has_room => *leaver = member,
            _ => self.list.push(member),
        }
    }

    pub fn leave(&mut self, now: Instant, address: &str) {
        if let Some(member) = self.find(address).filter(|member| !member.is_absent) {
            (member.is_absent, member.since) = (true, now);
            self.upheavals = self.upheavals.wrapping_add(1);
        }
    }

    pub fn watch(&mut self, address: &str, is_watched: bool) {
        self.find(address).into_iter().for_each(|member| member.is_watched = is_watched);
    }

    fn most_places(&self) -> usize {
        (self.hosts as usize).saturating_mul(2).saturating_add(4).min(MOST_REPLICAS)
    }

    fn find(&mut self, address: &str) -> Option<&mut Member> {
        self.list.iter_mut().find(|member| member.address == address)
    }
}
