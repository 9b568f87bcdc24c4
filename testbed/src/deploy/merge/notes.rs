//! What the user is told about a merge.

use std::collections::HashSet;
use std::fmt;

#[derive(Debug, Default)]
pub struct Notes {
    /// Each with its place.
    changes: Vec<(String, String)>,
    warnings: Vec<String>,
}

impl Notes {
    pub fn change(&mut self, place: &str, what: impl ToString) {
        self.changes.push((place.into(), what.to_string()));
    }

    pub fn warn(&mut self, warning: impl ToString) {
        self.warnings.push(warning.to_string());
    }

    /// For a bootstrap that has had all these changes before.
    pub fn forget_changes(&mut self) {
        self.changes.clear();
    }
}

impl fmt::Display for Notes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.changes.is_empty() {
            writeln!(f, "Nothing changed in the bootstrap.")?;
        }
        let mut seen = HashSet::new();
        let mut changes: Vec<_> = self.changes.iter().filter(|it| seen.insert(*it)).collect();
        changes.sort_by_key(|(place, _)| place);
        for of_one_place in changes.chunk_by(|a, b| a.0 == b.0) {
            writeln!(f, "{}:", of_one_place[0].0)?;
            of_one_place.iter().try_for_each(|(_, what)| writeln!(f, "  - {what}"))?;
        }
        let mut seen = HashSet::new();
        let mut warnings = self.warnings.iter().filter(|it| seen.insert(*it));
        warnings.try_for_each(|warning| writeln!(f, "warning: {warning}"))
    }
}
