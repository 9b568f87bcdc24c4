//! Says what failed, in a way that stays short when one fault shows in many cases.

use std::collections::{BTreeMap, BTreeSet};

use super::case::Case;
use super::record::{Difference, Part};
use crate::support::Setup;

const MOST_CASES: usize = 8;

/// The outcome of one case. It keeps no bodies, since a run has thousands.
pub struct Finding {
    seed: u64,
    /// The case in words, if it failed.
    case: String,
    /// The names of the listed differences that it showed.
    pub listed: BTreeSet<&'static str>,
    unlisted: Vec<Unlisted>,
}

struct Unlisted {
    /// A few words that other cases with the same fault are likely to share.
    sort: String,
    detail: String,
}

impl Finding {
    pub fn new(case: &Case) -> Self {
        Self { seed: case.seed, case: String::new(), listed: BTreeSet::new(), unlisted: Vec::new() }
    }

    pub fn passed(&self) -> bool {
        self.unlisted.is_empty()
    }

    pub fn add_unlisted(&mut self, case: &Case, setup: Setup, mut differences: Vec<Difference>) {
        // When a request is refused or sent twice, all its headers differ too.
        let is_cause = |it: &Difference| matches!(it.part, Part::Line | Part::Mishap);
        if differences.iter().any(is_cause) {
            differences.retain(|it| !matches!(it.part, Part::Header(_)));
        }
        for it in differences {
            self.case = case.to_string();
            self.unlisted.push(Unlisted {
                sort: format!("{:?} {:?}, {:?}, {}", it.side, it.part, case.kind, setup.as_str()),
                detail: format!("{}: {it}", setup.as_str()),
            });
        }
    }
}

/// Some failed cases in full, each with a sort of difference that is new, and then all sorts.
pub fn failures(findings: &[Finding]) -> String {
    let failed: Vec<_> = findings.iter().filter(|it| !it.passed()).collect();
    let mut report = format!("{} cases differ from plain Envoy in ways not listed\n", failed.len());
    let (mut seeds, mut shown) = (BTreeMap::<&str, Vec<u64>>::new(), 0);
    for Finding { seed, case, unlisted, .. } in failed {
        if shown < MOST_CASES && unlisted.iter().any(|it| !seeds.contains_key(&*it.sort)) {
            shown += 1;
            report += &format!("\n{case}");
            report.extend(unlisted.iter().map(|it| format!("  ! {}\n", it.detail)));
            report += &format!("  Run it alone with `make differential SEED={seed} CASES=1`.\n");
        }
        unlisted.iter().for_each(|it| seeds.entry(&it.sort).or_default().push(*seed));
    }
    for (sort, seeds) in seeds {
        let some = &seeds[..seeds.len().min(5)];
        report += &format!("\n{sort}: {} cases, such as {some:?}", seeds.len());
    }
    report
}
