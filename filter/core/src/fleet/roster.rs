//! The backends that a worker knows: the configured ones, then the Envoy clusters met so far.

use super::backend::Backend;
use crate::config::{self, BackendId, Config, is_name};
use crate::store::{Namespace, Shared};
use crate::time::Instant;

/// Clusters beyond this many share one name: metrics and shared keys can never be deleted.
const MOST_CLUSTERS: usize = 256;
const OTHER_CLUSTERS: &str = "other";

pub struct Roster {
    all: Vec<Backend>,
    namespace: Namespace,
    /// The clusters that any worker has met.
    clusters: Shared<Vec<String>>,
}

impl Roster {
    pub fn new(namespace: &Namespace, config: &Config) -> Self {
        Self {
            all: config.backends.iter().map(|it| Backend::new(namespace, it.clone())).collect(),
            namespace: namespace.clone(),
            clusters: namespace.value("clusters"),
        }
    }

    /// A backend's place here is its [`BackendId`].
    pub fn all(&self) -> &[Backend] {
        &self.all
    }

    pub fn all_mut(&mut self) -> &mut [Backend] {
        &mut self.all
    }

    /// The backend that an Envoy cluster is reported as.
    pub fn for_cluster(&mut self, cluster: &str) -> BackendId {
        let declared = |it: &Backend| it.settings().cluster.as_deref() == Some(cluster);
        if let Some(id) = self.all.iter().position(declared).or_else(|| self.named(cluster)) {
            return id;
        }
        let fit =
            |letter: char| if is_name(letter.encode_utf8(&mut [0; 4])) { letter } else { '_' };
        let name: String = cluster.chars().take(128).map(fit).collect();
        if let Some(id) = self.named(&name) {
            return id;
        }
        let listed = self.clusters.update(|names| {
            if !names.contains(&name) && names.len() < MOST_CLUSTERS {
                names.push(name.clone());
            }
            names.contains(&name)
        });
        self.add(if listed { &name } else { OTHER_CLUSTERS })
    }

    /// Reads what all workers know, the clusters that only others have met included.
    pub fn refresh(&mut self, now: Instant) {
        if self.clusters.refresh() {
            for name in self.clusters.copy().clone() {
                self.add(&name);
            }
        }
        self.all.iter_mut().for_each(|backend| backend.refresh(now, true));
    }

    fn named(&self, name: &str) -> Option<BackendId> {
        self.all.iter().position(|backend| backend.settings().name == name)
    }

    fn add(&mut self, name: &str) -> BackendId {
        self.named(name).unwrap_or_else(|| {
            let settings = config::Backend { name: name.into(), ..Default::default() };
            self.all.push(Backend::new(&self.namespace, settings));
            self.all.len() - 1
        })
    }
}
