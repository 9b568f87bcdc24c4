//! What was found, as it is printed.

use std::fmt;

/// A big gateway repeats one mistake on many routes.
const PLACES_SHOWN: usize = 3;
/// The findings that can be the reason for later ones, or make them moot: what the filter is told,
/// whether it runs, what it may do, where calls go, and whether a front hop retries.
const CAUSES: [(&str, Severity); 6] = [
    ("configuration", Severity::Error),
    ("filter-order", Severity::Error),
    ("hold-option", Severity::Error),
    ("backend-route", Severity::Error),
    ("backend-route", Severity::Warning),
    ("retry-policy", Severity::Error),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Healthy calls fail, a configured feature cannot work, or a client can cheat.
    Error,
    /// It works, but not under every load or fault.
    Warning,
}

#[derive(Debug)]
pub struct Finding {
    pub severity: Severity,
    /// The trap's name, as the manual lists it.
    pub trap: &'static str,
    pub places: Vec<String>,
    pub problem: String,
    pub fix: String,
}

impl Finding {
    /// Its place among the [`CAUSES`]. All other findings come after them.
    fn stage(&self) -> usize {
        CAUSES.iter().position(|&cause| cause == (self.trap, self.severity)).unwrap_or(CAUSES.len())
    }
}

#[derive(Debug, Default)]
pub struct Report {
    /// Where the filter is, and in which set-up.
    pub sites: Vec<String>,
    /// That is a choice, not a trap, but it may have been made unawares.
    pub has_drop_in: bool,
    /// Causes before their consequences, and otherwise errors before warnings.
    pub findings: Vec<Finding>,
}

/// A trap at one place, about to be described.
pub struct At<'r> {
    report: &'r mut Report,
    trap: &'static str,
    place: String,
}

impl Report {
    pub fn at(&mut self, trap: &'static str, place: String) -> At<'_> {
        At { report: self, trap, place }
    }

    pub fn passes(&self, strict: bool) -> bool {
        self.count(Severity::Error) == 0 && (!strict || self.findings.is_empty())
    }

    fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }
}

impl At<'_> {
    pub fn error(self, problem: impl ToString, fix: impl ToString) {
        self.add(Severity::Error, problem, fix);
    }

    pub fn warning(self, problem: impl ToString, fix: impl ToString) {
        self.add(Severity::Warning, problem, fix);
    }

    pub fn add(self, severity: Severity, problem: impl ToString, fix: impl ToString) {
        let Self { report, trap, place } = self;
        let (problem, fix) = (problem.to_string(), fix.to_string());
        match report.findings.iter_mut().find(|known| known.problem == problem && known.fix == fix)
        {
            Some(known) if known.places.contains(&place) => {}
            Some(known) => known.places.push(place),
            None => {
                report.findings.push(Finding { severity, trap, places: vec![place], problem, fix })
            }
        }
        report.findings.sort_by_key(|finding| (finding.stage(), finding.severity));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sites.iter().take(PLACES_SHOWN).try_for_each(|site| writeln!(f, "{site}"))?;
        if self.sites.len() > PLACES_SHOWN {
            writeln!(f, "It is on {} more listeners.", self.sites.len() - PLACES_SHOWN)?;
        }
        if self.has_drop_in {
            writeln!(
                f,
                "With allow_on_headers_stop_iteration, a missed first token is always a 504."
            )?;
        }
        for Finding { severity, trap, places, problem, fix } in &self.findings {
            let severity = if *severity == Severity::Error { "error" } else { "warning" };
            writeln!(f, "\n{severity}[{trap}]: {problem}")?;
            places.iter().take(PLACES_SHOWN).try_for_each(|place| writeln!(f, "   at: {place}"))?;
            if places.len() > PLACES_SHOWN {
                writeln!(f, "       and {} more", places.len() - PLACES_SHOWN)?;
            }
            writeln!(f, "  fix: {fix}")?;
        }
        let counted = |severity, word| match self.count(severity) {
            1 => format!("1 {word}"),
            count => format!("{count} {word}s"),
        };
        match self.findings.is_empty() {
            true => writeln!(f, "No known trap."),
            false => writeln!(
                f,
                "\n{}, {}.",
                counted(Severity::Error, "error"),
                counted(Severity::Warning, "warning")
            ),
        }
    }
}
