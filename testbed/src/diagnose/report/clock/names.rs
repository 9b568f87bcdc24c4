//! Numbers that stand for the names in a log, so that a point holds no text.

use std::collections::HashMap;

use crate::diagnose::report::cohort::{LONGEST_NAME, OTHERS};

pub type Id = u16;

/// Each kind has a table of its own, so that a flood of tenants leaves room for the backends.
#[derive(Debug, Default)]
pub struct Names {
    pub backends: Table<300>,
    pub replicas: Table<20_000>,
    pub rules: Table<300>,
    pub models: Table<300>,
    pub tenants: Table<1000>,
    pub endings: Table<100>,
}

/// The first `MOST` names get a number each, and the rest share one.
#[derive(Debug, Default)]
pub struct Table<const MOST: usize> {
    ids: HashMap<String, Id>,
    names: Vec<String>,
}

impl<const MOST: usize> Table<MOST> {
    pub fn id(&mut self, name: &str) -> Id {
        let name = &name[..name.floor_char_boundary(LONGEST_NAME)];
        if let Some(id) = self.ids.get(name) {
            return *id;
        }
        let id = self.names.len() as Id;
        if self.names.len() < MOST {
            self.ids.insert(name.into(), id);
            self.names.push(name.into());
        }
        id
    }

    pub fn name(&self, id: Id) -> &str {
        self.names.get(usize::from(id)).map_or(OTHERS, String::as_str)
    }
}
