//! Shared data and metrics, as Envoy keeps them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::store::Store;
use crate::telemetry::metrics::{Kind, Sink};

#[derive(Default)]
pub struct Memory {
    pub values: RefCell<BTreeMap<String, (Vec<u8>, u32)>>,
    pub writes: Cell<u32>,
    /// Every this many writes, one finds that another worker wrote first.
    pub contention: Cell<u32>,
    /// The bells that have been rung, and not heard yet.
    pub rung: RefCell<Vec<u32>>,
    metrics: RefCell<Vec<(String, u64)>>,
}

impl Memory {
    /// A counter's sum, a gauge's value or a histogram's count, over the names with all these parts.
    pub fn metric(&self, parts: &[&str]) -> u64 {
        let metrics = self.metrics.borrow();
        let named = metrics.iter().filter(|(name, _)| parts.iter().all(|part| name.contains(part)));
        named.map(|(_, value)| value).sum()
    }

    /// Every metric by name, with its figure as in [`Self::metric`].
    pub fn all_metrics(&self) -> BTreeMap<String, u64> {
        self.metrics.borrow().iter().cloned().collect()
    }

    /// The number of keys, their bytes, and the number of metrics.
    pub fn size(&self) -> (usize, usize, usize) {
        let values = self.values.borrow();
        let bytes = values.values().map(|(value, _)| value.len()).sum();
        (values.len(), bytes, self.metrics.borrow().len())
    }
}

impl Store for Memory {
    fn get(&self, key: &str) -> Option<(Vec<u8>, u32)> {
        self.values.borrow().get(key).cloned()
    }

    fn swap(&self, key: &str, value: &[u8], version: u32) -> bool {
        let next = self.writes.get() + 1;
        self.writes.set(next);
        let mut values = self.values.borrow_mut();
        if let Some((_, current)) = values.get_mut(key) {
            if next.is_multiple_of(self.contention.get()) {
                *current = next;
            }
            if *current != version {
                return false;
            }
        }
        values.insert(key.into(), (value.into(), next));
        true
    }

    fn ring(&self, bell: u32) {
        self.rung.borrow_mut().push(bell);
    }
}

pub struct Metrics(pub Rc<Memory>);

impl Sink for Metrics {
    fn define(&mut self, _: Kind, name: &str) -> Option<u32> {
        let mut metrics = self.0.metrics.borrow_mut();
        let id = metrics.iter().position(|(known, _)| known == name).unwrap_or(metrics.len());
        if id == metrics.len() {
            metrics.push((name.into(), 0));
        }
        Some(id as u32)
    }

    fn record(&mut self, kind: Kind, id: u32, value: u64) {
        let total = &mut self.0.metrics.borrow_mut()[id as usize].1;
        *total = match kind {
            Kind::Counter => *total + value,
            Kind::Gauge => value,
            Kind::Histogram => *total + 1,
        };
    }
}
