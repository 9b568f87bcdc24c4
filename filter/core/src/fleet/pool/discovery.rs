//! When a call is left to Envoy's balancer, so that it may reach a host that the filter does not know.
//!
//! Round robin shows a worker each of N hosts in N such calls. But Envoy also counts hosts that it
//! sends nothing to, and those are never found. So a search is brief, and then slows to a trickle.

/// One call in this many is left to Envoy: during a search and after it, for a call with no cache
/// to lose and for one in the middle of a conversation.
const SEARCH: [u32; 2] = [1, 4];
const TRICKLE: [u32; 2] = [8, 64];

#[derive(Default)]
pub struct Discovery {
    /// The members' count of upheavals when the search began.
    upheavals: u32,
    calls_left: u32,
    calls_since: u32,
}

impl Discovery {
    /// Starts a search if the pool has changed.
    pub fn follow(&mut self, upheavals: u32, hosts: u32) {
        if core::mem::replace(&mut self.upheavals, upheavals) != upheavals {
            self.calls_left = hosts.saturating_mul(2);
        }
    }

    pub fn is_searching(&self) -> bool {
        self.calls_left > 0
    }

    /// Counts a call, and says whether it is its turn.
    pub fn is_turn(&mut self, has_cache: bool) -> bool {
        let [fresh, cached] = if self.is_searching() { SEARCH } else { TRICKLE };
        self.calls_since = self.calls_since.saturating_add(1);
        self.calls_since >= if has_cache { cached } else { fresh }
    }

    /// A call has been left to Envoy.
    pub fn spend(&mut self) {
        (self.calls_left, self.calls_since) = (self.calls_left.saturating_sub(1), 0);
    }
}
