//! The workers of a VM that another VM's ring is meant for. After a reload there are several.

use core::cell::RefCell;
use std::rc::{Rc, Weak};

/// Clones share the list.
pub struct Listeners<T>(Rc<RefCell<Vec<Weak<T>>>>);

impl<T> Clone for Listeners<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Listeners<T> {
    pub fn new() -> Self {
        Self(Rc::default())
    }

    pub fn add(&self, listener: &Rc<T>) {
        if let Ok(mut all) = self.0.try_borrow_mut() {
            all.retain(|other| other.strong_count() > 0);
            all.push(Rc::downgrade(listener));
        }
    }

    pub fn all(&self) -> Vec<Rc<T>> {
        self.0.try_borrow().map_or(Vec::new(), |all| all.iter().filter_map(Weak::upgrade).collect())
    }
}
