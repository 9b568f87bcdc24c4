//! State that all workers of a proxy share.
//!
//! The proxy never deletes a key and guards them all with one lock. So keys are few and fixed,
//! values shrink again, and nothing is written per token.

pub(crate) mod calls;
pub(crate) mod keys;
pub(crate) mod ledger;
pub(crate) mod makers;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

/// Changes with the layout of any value, so that two releases in one proxy never misread each other.
const LAYOUT: &str = "tokenclock/1";

/// Each failed write means that another worker's succeeded, so this is never reached in practice.
const MOST_TRIES: usize = 1000;

/// The version under which a key that does not exist yet is written.
const ABSENT: u32 = u32::MAX;

/// Keys and values with compare-and-swap.
pub trait Store {
    /// A value and its version.
    fn get(&self, key: &str) -> Option<(Vec<u8>, u32)>;
    /// Writes, unless the key exists with another version.
    fn swap(&self, key: &str, value: &[u8], version: u32) -> bool;
    /// Wakes the worker that has this bell; see [`Guard::set_bell`](crate::guard::Guard::set_bell).
    fn ring(&self, _bell: u32) {}
}

/// The part of the store that belongs to one plugin.
#[derive(Clone)]
pub struct Namespace {
    store: Rc<dyn Store>,
    prefix: String,
}

impl Namespace {
    pub fn new(store: Rc<dyn Store>, plugin: &str) -> Self {
        Self { store, prefix: format!("{LAYOUT}/{plugin}/") }
    }

    /// A number that no other caller gets for this name.
    pub fn next_number(&self, name: &str) -> u64 {
        self.value(name).update(|count: &mut u64| {
            *count += 1;
            *count
        })
    }

    pub(crate) fn ring(&self, bell: u32) {
        self.store.ring(bell);
    }

    pub fn value<T: Default>(&self, name: &str) -> Shared<T> {
        let (store, key) = (self.store.clone(), [&self.prefix, name].concat());
        Shared { store, key, copy: T::default(), written: Vec::new(), version: ABSENT }
    }
}

/// Reads the last field of a value, which an earlier release does not write.
pub(crate) fn read_if_there<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(from).unwrap_or_default())
}

/// A value in the store, and this worker's copy of it.
pub struct Shared<T> {
    store: Rc<dyn Store>,
    key: String,
    copy: T,
    /// The copy as it was last written, until the next read.
    written: Vec<u8>,
    version: u32,
}

impl<T: Default + Serialize + DeserializeOwned> Shared<T> {
    /// The value as it was last read or written here.
    pub fn copy(&self) -> &T {
        &self.copy
    }

    /// Brings the copy up to date, and says whether it was behind.
    pub fn refresh(&mut self) -> bool {
        let newer = self.store.get(&self.key).filter(|(_, version)| *version != self.version);
        let Some((bytes, version)) = newer else { return false };
        self.version = version;
        // A write does not tell its version, so this worker's own comes back as a new one.
        if core::mem::take(&mut self.written) != bytes {
            self.copy = postcard::from_bytes(&bytes).unwrap_or_default();
        }
        true
    }

    /// Changes the value atomically. `change` runs again whenever another worker wrote first.
    pub fn update<R>(&mut self, mut change: impl FnMut(&mut T) -> R) -> R {
        let mut tries = 0;
        loop {
            self.refresh();
            let result = change(&mut self.copy);
            self.written =
                postcard::to_extend(&self.copy, Vec::with_capacity(512)).unwrap_or_default();
            let version = core::mem::replace(&mut self.version, ABSENT);
            tries += 1;
            if self.store.swap(&self.key, &self.written, version) || tries == MOST_TRIES {
                return result;
            }
        }
    }
}
