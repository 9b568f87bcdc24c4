//! The sections of a report on one log.

use std::cmp::Reverse;

use super::attempt::Stage;
use super::cohort::{Cohort, Dimension, Groups, UNOBSERVED};
use super::diagnosis::{Certainty, Diagnosis, Finding, Link, Role};
use super::format::{self, counted, observed_time, percent, share};
use super::log::{Log, SAMPLE_SIZE};
use super::read::Tally;
use super::render::{Block, Waterfall};
use super::stats::Distribution;

/// What was read, and what was skipped.
pub fn source(what: &str, log: &Log, tally: &Tally) -> Vec<Block> {
    let span = log
        .span()
        .map(|(first, last)| format!(", {} to {}", format::date(first), format::date(last)));
    let mut text = format!(
        "{what}{} of {}{}. {}",
        counted(log.all.attempts, "attempt"),
        counted(log.all.calls, "call"),
        span.unwrap_or_default(),
        skipped(tally)
    );
    if tally.timelines > log.all.attempts {
        let by = if log.clock.asked.is_some() { "as not asked about" } else { "by --only" };
        text += &format!(" Left out {by}: {}.", format::count(tally.timelines - log.all.attempts));
    }
    let problems = (!tally.problems.is_empty()).then(|| Block::List(tally.problems.clone()));
    [Block::Text(text)].into_iter().chain(problems).collect()
}

pub fn skipped(tally: &Tally) -> String {
    let kinds = [
        (tally.other_lines, "other line"),
        (tally.damaged, "damaged timeline"),
        (tally.repeats, "repeat"),
    ];
    let parts: Vec<_> =
        kinds.iter().filter(|kind| kind.0 > 0).map(|&(count, noun)| counted(count, noun)).collect();
    if parts.is_empty() {
        "Skipped 0 lines.".into()
    } else {
        format!("Skipped {}.", parts.join(", "))
    }
}

pub fn diagnosis(log: &Log, diagnosis: &Diagnosis) -> Vec<Block> {
    let mut blocks = vec![Block::heading("Diagnosis")];
    let findings = diagnosis.findings.iter().enumerate();
    let linked = diagnosis.findings.iter().filter(|finding| finding.incident.is_some()).count();
    for (index, finding) in findings {
        if index == linked && linked > 0 {
            blocks.push(Block::heading("Apart from incidents"));
        }
        blocks.push(card(finding, index == 0));
    }
    if diagnosis.findings.is_empty() {
        blocks.push(Block::Text("No abnormal wait was found.".into()));
    }
    if log.is_sampled() {
        let size = format::count(SAMPLE_SIZE as u64);
        blocks.push(Block::Text(format!(
            "The diagnosis and plots use a random sample of {size} attempts."
        )));
    }
    if !diagnosis.cannot_tell.is_empty() {
        blocks.extend([
            Block::heading("What this data cannot tell"),
            Block::List(diagnosis.cannot_tell.clone()),
        ]);
    }
    blocks
}

pub fn card(finding: &Finding, earliest: bool) -> Block {
    let certainty = match finding.certainty {
        Certainty::Measured => "measured",
        Certainty::Inferred => "inferred",
        Certainty::Undecidable => "the data cannot tell which",
    };
    let lead = if earliest { "Earliest abnormal wait" } else { "Also" };
    let (attempts, time) = (percent(finding.share_of_attempts), percent(finding.share_of_time));
    let extent = format!(
        "{} ({attempts}), costing {time} of all time spent.",
        counted(finding.attempts, "attempt")
    );
    let mut facts = vec![("Hits", extent), ("Evidence", finding.evidence.clone())];
    facts.extend(finding.incident.map(|Link { number, role, share }| match role {
        Role::Origin => {
            ("Incident", format!("Incident {number} began with {} of them.", percent(share)))
        }
        Role::Effect => (
            "Incident",
            format!("{} of them are a knock-on effect of incident {number}.", percent(share)),
        ),
    }));
    facts.extend(finding.concentrated_in.iter().map(|segment| {
        let (inside, outside) = (percent(segment.share), percent(segment.share_elsewhere));
        let name = format!("{} {}", segment.dimension, format::name(&segment.value));
        ("Mostly in", format!("{name}: {inside} of its attempts, against {outside} of the others."))
    }));
    facts.extend(finding.period.iter().map(|[from, to]| {
        ("When", if from == to { from.clone() } else { format!("{from} to {to}") })
    }));
    facts.extend(finding.example.iter().map(|id| ("Worst", format::name(id))));
    facts.push(("Next check", finding.next_check.into()));
    Block::Card(format!("{lead}: {} ({certainty})", finding.cause.title()), facts)
}

pub fn stages(log: &Log) -> Vec<Block> {
    let row =
        |name: String, values: &Distribution, show: fn(Option<f64>) -> String, of_time: String| {
            let percentiles = [0.5, 0.95, 0.99].map(|q| show(values.quantile(q)));
            match values.count() {
                0 => vec![name, UNOBSERVED.into()],
                count => [name, format::count(count)]
                    .into_iter()
                    .chain(percentiles)
                    .chain([of_time])
                    .collect(),
            }
        };
    // Earlier attempts have timelines of their own, and the two parts are within the first token.
    let own = |stage: &Stage| *stage != Stage::EarlierAttempts;
    let parts =
        Stage::ALL.into_iter().filter(|stage| own(stage) && !stage.is_part_of_first_token());
    let all_ms: f64 = parts.map(|stage| log.stage(stage).sum()).sum();
    // These two cannot happen unseen, so where no timeline has them there were none.
    let always_seen = [Stage::Backoff, Stage::Unanswered];
    let happened = |stage: &Stage| !always_seen.contains(stage) || log.stage(*stage).count() > 0;
    let stages = Stage::ALL.into_iter().filter(own).filter(happened).map(|stage| {
        let indent = if stage.is_part_of_first_token() { "  " } else { "" };
        let of_time = percent(log.stage(stage).sum() / all_ms.max(f64::MIN_POSITIVE));
        row(format!("{indent}{}", stage.name()), log.stage(stage), observed_time, of_time)
    });
    let felt = [
        row(
            "first token, from arrival".into(),
            &log.all.first_token_ms,
            observed_time,
            String::new(),
        ),
        row("mean gap".into(), &log.all.gap_mean_ms, observed_time, String::new()),
        row("CV of gaps".into(), &log.all.gap_cv, format::cv, String::new()),
        row("duration, if completed".into(), &log.all.duration_ms, observed_time, String::new()),
    ];
    vec![
        Block::heading("What clients felt"),
        Block::table(
            &["", "observed in", "p50", "p95", "p99"],
            felt.map(|row| row.into_iter().take(5).collect()),
        ),
        Block::heading("Where the time went"),
        Block::table(&["stage", "observed in", "p50", "p95", "p99", "of all time"], stages),
    ]
}

pub fn outcomes(log: &Log) -> Vec<Block> {
    let table = |name: &str, outcomes: &Groups<u64>| {
        let mut outcomes: Vec<_> = outcomes.0.iter().collect();
        outcomes.sort_by_key(|(_, count)| Reverse(**count));
        let row = |(name, count): (&String, &u64)| {
            vec![format::name(name), format::count(*count), share(*count, log.all.attempts)]
        };
        Block::table(&[name, "attempts", "share"], outcomes.into_iter().map(row))
    };
    let all = &log.all;
    let mut work = format!(
        "{} of calls completed, with {}. {} of attempts timed out, and {} were retried.",
        share(all.completed, all.calls),
        counted(all.completed_output_tokens, "output token"),
        share(all.timeouts, all.attempts),
        share(all.retries(), all.attempts)
    );
    if all.continued > 0 {
        work +=
            &format!(" {} broke and went on in a continuation.", counted(all.continued, "attempt"));
    }
    if all.hedged > 0 {
        work += &format!(
            " {} broke off while another ran for the same call.",
            counted(all.hedged, "attempt")
        );
    }
    let mut blocks =
        vec![Block::heading("Outcomes"), Block::Text(work), table("outcome", &log.outcomes)];
    blocks.extend(
        (!log.would_have.0.is_empty())
            .then(|| table("enforcing would have given", &log.would_have)),
    );
    let seen: Vec<_> = log.outcomes.0.keys().chain(log.would_have.0.keys()).cloned().collect();
    let meanings: Vec<_> = super::meanings::of(&seen.join(" ")).collect();
    blocks.extend((!meanings.is_empty()).then_some(Block::List(meanings)));
    blocks
}

/// One table for all dimensions, with at most `most` segments of each.
pub fn segments(log: &Log, most: usize) -> Vec<Block> {
    let (mut rows, mut uniform, mut unobserved) = (Vec::new(), Vec::new(), Vec::new());
    for (dimension, groups) in Dimension::ALL.into_iter().zip(&log.segments) {
        let mut groups: Vec<_> = groups.0.iter().collect();
        match groups[..] {
            [(value, _)] if value == UNOBSERVED => unobserved.push(dimension.name()),
            [(value, _)] => uniform.push(format!("{} {}", dimension.name(), format::name(value))),
            _ => {
                groups.sort_by_key(|(value, cohort)| {
                    (dimension.rank(value), Reverse(cohort.attempts))
                });
                let name = |value| format!("{} {}", dimension.name(), format::name(value));
                rows.extend(
                    groups.iter().take(most).map(|(value, cohort)| segment(name(value), cohort)),
                );
                if groups.len() > most {
                    rows.push(vec![format!("({} more in --html)", groups.len() - most)]);
                }
            }
        }
    }
    let header = ["", "attempts", "ok", "first p50", "first p95", "gap p50", "CV p50", "total p95"];
    let mut blocks = vec![Block::heading("Segments")];
    blocks.extend((!rows.is_empty()).then(|| Block::table(&header, rows)));
    blocks.extend(
        (!uniform.is_empty())
            .then(|| Block::Text(format!("The same in all: {}.", uniform.join(", ")))),
    );
    blocks.extend(
        (!unobserved.is_empty())
            .then(|| Block::Text(format!("Unobserved: {}.", unobserved.join(", ")))),
    );
    blocks
}

fn segment(name: String, cohort: &Cohort) -> Vec<String> {
    vec![
        name,
        format::count(cohort.attempts),
        share(cohort.completed, cohort.attempts - cohort.superseded),
        observed_time(cohort.first_token_ms.quantile(0.5)),
        observed_time(cohort.first_token_ms.quantile(0.95)),
        observed_time(cohort.gap_mean_ms.quantile(0.5)),
        format::cv(cohort.gap_cv.quantile(0.5)),
        observed_time(cohort.duration_ms.quantile(0.95)),
    ]
}

pub fn slowest(log: &Log, most: usize) -> Vec<Block> {
    let waterfalls: Vec<_> = log.slowest.calls.iter().take(most).map(Waterfall::of).collect();
    if waterfalls.is_empty() {
        return Vec::new();
    }
    vec![Block::heading("Slowest calls"), Block::Waterfalls(waterfalls)]
}
