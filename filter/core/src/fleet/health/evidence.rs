//! What it takes to believe that a backend is loaded: one odd stream or client proves nothing.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::fleet::report::SampleSource;
use crate::time::Instant;

pub const ALPHA: f64 = 0.1;

/// Distinct streams behind any verdict.
const STREAMS: usize = 3;

/// For this long, one client's good answer outweighs another's bad ones.
const OTHER_CLIENT_WINDOW: Duration = Duration::from_secs(5);

/// A moving average that is a plain mean until it has enough samples.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Ewma {
    value: f32,
    samples: u8,
}

impl Ewma {
    pub fn add(&mut self, sample: f64, alpha: f64) {
        self.samples = self.samples.saturating_add(1);
        let (value, weight) = (f64::from(self.value), alpha.max(1.0 / f64::from(self.samples)));
        self.value = (value + (sample - value) * weight) as f32;
    }

    /// Jumps to a value, forgetting the past but not that there was one.
    pub fn set(&mut self, value: f64) {
        *self = Self { value: value as f32, samples: self.samples.max(1) };
    }

    pub fn get(&self) -> Option<f64> {
        (self.samples > 0).then_some(self.value.into())
    }

    /// The value, once it rests on as many samples as a verdict does.
    pub fn settled(&self) -> Option<f64> {
        self.get().filter(|_| usize::from(self.samples) >= STREAMS)
    }
}

/// Bad reports that belong together.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Evidence {
    streams: Vec<u32>,
    /// `None` once several clients agree.
    only_client: Option<u32>,
    since: Instant,
}

impl Evidence {
    pub fn add(&mut self, now: Instant, by: SampleSource) {
        if self.streams.is_empty() {
            (self.since, self.only_client) = (now, Some(by.client));
        }
        self.only_client = self.only_client.filter(|client| *client == by.client);
        if self.streams.len() < STREAMS && !self.streams.contains(&by.stream) {
            self.streams.push(by.stream);
        }
    }

    pub fn clear(&mut self) {
        self.streams.clear();
    }

    /// When the first report came.
    pub fn since(&self) -> Option<Instant> {
        (!self.streams.is_empty()).then_some(self.since)
    }

    /// Whether the trouble is not just one client's, while others are served well.
    pub fn is_general(&self, now: Instant, served: &Served) -> bool {
        self.only_client.is_none_or(|client| !served.other_than(now, client))
    }

    pub fn is_enough(&self, now: Instant, served: &Served) -> bool {
        self.streams.len() == STREAMS && self.is_general(now, served)
    }
}

/// The last two clients that got a good answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Served([Option<(u32, Instant)>; 2]);

impl Served {
    pub fn note(&mut self, now: Instant, client: u32) {
        let [latest, earlier] = self.0;
        let same = latest.is_some_and(|(other, _)| other == client);
        self.0 = [Some((client, now)), if same { earlier } else { latest }];
    }

    pub fn last(&self) -> Option<Instant> {
        let [latest, _] = self.0;
        latest.map(|(_, at)| at)
    }

    pub fn other_than(&self, now: Instant, client: u32) -> bool {
        self.other_within(now, client, OTHER_CLIENT_WINDOW)
    }

    pub fn other_within(&self, now: Instant, client: u32, window: Duration) -> bool {
        self.0.iter().flatten().any(|&(other, at)| other != client && now - at < window)
    }
}
