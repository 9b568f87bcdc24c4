//! What a simulation remembers of each call.

use std::collections::BTreeMap;

use super::Ask;
use crate::client::{Action, Change};
use crate::relay::End;
use crate::telemetry::timeline::Timeline;

/// All that happened to one call. Times are milliseconds into the simulation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Story {
    pub ask: Ask,
    pub arrived: f64,
    pub ended: Option<f64>,
    pub timelines: Vec<Timeline>,
    /// Each request that a backend or a replica got: which, from when, and until when.
    pub visits: Vec<(String, f64, f64)>,
    /// The changes to the headers of the last of those, and its body if that was changed.
    pub forwarded: Vec<Change>,
    pub edited_body: Option<String>,
    /// When the client got headers, and which.
    pub committed: Option<(f64, BTreeMap<String, String>)>,
    pub cut_with: Option<String>,
    /// In the relay: what the client got of the body and when, and how its stream ended.
    pub relayed: Vec<(f64, String)>,
    pub relay_end: Option<End>,
    /// Everything that the core asked for, and when.
    pub actions: Vec<(f64, Action)>,
}

impl Story {
    pub(super) fn new(ask: Ask, arrived: f64) -> Self {
        Self {
            ask,
            arrived,
            ended: None,
            timelines: Vec::new(),
            visits: Vec::new(),
            forwarded: Vec::new(),
            edited_body: None,
            committed: None,
            cut_with: None,
            relayed: Vec::new(),
            relay_end: None,
            actions: Vec::new(),
        }
    }

    pub fn last(&self) -> &Timeline {
        self.timelines.last().unwrap()
    }

    /// The outcome, and how long the call took.
    pub fn result(&self) -> (&str, f64) {
        (&self.last().outcome, self.ended.unwrap() - self.arrived)
    }

    pub fn route(&self) -> Vec<&str> {
        self.visits.iter().map(|(backend, ..)| backend.as_str()).collect()
    }

    pub fn verdicts(&self) -> Vec<&str> {
        self.timelines.iter().filter_map(|timeline| timeline.retry.as_deref()).collect()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.committed.as_ref()?.1.get(name).map(String::as_str)
    }
}

/// How many of the calls began on this backend.
pub fn sent_to(backend: &str, calls: &[Story]) -> usize {
    calls.iter().filter(|call| call.route().first() == Some(&backend)).count()
}
