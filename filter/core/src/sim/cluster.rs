//! A backend's hosts, and how Envoy chooses among them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// A host's address is also its name to [`Servers`](super::Servers).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Cluster {
    pub hosts: Vec<String>,
    /// Envoy counts these, and sends them nothing.
    pub draining: Vec<String>,
    /// There is no session filter.
    pub ignores_steering: bool,
    /// An endpoint picker chooses this host, unless the filter names another.
    pub picked: Option<String>,
}

impl Cluster {
    pub fn of<T: ToString>(hosts: impl IntoIterator<Item = T>) -> Self {
        Self { hosts: hosts.into_iter().map(|host| host.to_string()).collect(), ..Self::default() }
    }

    pub(super) fn size(&self) -> u32 {
        (self.hosts.len() + self.draining.len()) as u32
    }

    /// `named` is the replica header, and `turn` a worker's place in the round robin.
    pub(super) fn choose(&self, named: Option<&str>, turn: &mut usize) -> Option<String> {
        let is_named = |host: &&String| named == Some(&BASE64_STANDARD.encode(host));
        let obeyed = self.hosts.iter().filter(|_| !self.ignores_steering).find(is_named);
        let next = || {
            *turn += 1;
            self.hosts.get(turn.checked_rem(self.hosts.len())?)
        };
        obeyed.or(self.picked.as_ref()).or_else(next).cloned()
    }
}
