//! The span of time that the user asks about.

use std::collections::BTreeSet;
use std::ops::Range;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use tokenclock_core::telemetry::timeline::Timeline;

use super::zone::{LATEST, Moment, Zone};

/// `--at` reaches this far to each side.
const REACH_MS: u64 = 5 * 60_000;
const MOST_DAYS_NAMED: usize = 5;

#[derive(clap::Args, Debug)]
pub struct Options {
    /// Report on the five minutes before and after this time, such as 14:05 or 2027-01-15T14:05
    #[arg(long, value_name = "TIME", conflicts_with_all = ["from", "until"])]
    at: Option<When>,
    /// Report on the attempts that began at this time or later
    #[arg(long, value_name = "TIME")]
    from: Option<When>,
    /// Report on the attempts that began before this time
    #[arg(long, value_name = "TIME")]
    until: Option<When>,
    /// The time zone of those times and of the view over time, such as Europe/Berlin, +02:00 or
    /// local
    #[arg(long, default_value = "UTC", allow_hyphen_values = true)]
    pub zone: Zone,
}

#[derive(Clone, Copy, Debug)]
enum When {
    Exact(Timestamp),
    InZone(DateTime),
    /// Its day is the one on which the log has that time.
    OfDay(Time),
}

impl FromStr for When {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_time =
            text.contains(':') && text.chars().all(|c| matches!(c, '0'..='9' | ':' | '.'));
        let when = if is_time {
            let zero = if text.find(':') == Some(1) { "0" } else { "" };
            format!("{zero}{text}").parse().map(Self::OfDay)
        } else {
            text.parse().map(Self::Exact).or_else(|_| text.parse().map(Self::InZone))
        };
        when.ok().context(
            "write it as in 14:05, 14:05:30, 2027-01-15T14:05 or 2027-01-15T14:05:00+01:00",
        )
    }
}

impl When {
    fn date(self, zone: &Zone) -> Option<Date> {
        match self {
            Self::Exact(moment) => Some(zone.rules.to_datetime(moment).date()),
            Self::InZone(moment) => Some(moment.date()),
            Self::OfDay(_) => None,
        }
    }

    /// In Unix milliseconds. `day` matters only if it has no date of its own.
    fn on(self, day: Date, zone: &Zone) -> Option<u64> {
        let moment = match self {
            Self::Exact(moment) => moment,
            Self::InZone(moment) => zone.rules.to_timestamp(moment).ok()?,
            Self::OfDay(time) => zone.rules.to_timestamp(day.to_datetime(time)).ok()?,
        };
        Some(moment.as_millisecond().max(0) as u64)
    }
}

type SpanOfDay = (Date, Range<u64>);

/// Picks the attempts in the span as they are read, since a pipe cannot be read twice.
pub struct Window<'a> {
    options: &'a Options,
    /// The day that the options give, if they do.
    day: Option<Date>,
    /// The spans that the options could mean for an attempt on the day last seen.
    near: Option<(Date, Vec<SpanOfDay>)>,
    /// The first few days on which the span had attempts.
    found_on: BTreeSet<Date>,
}

impl Options {
    /// None if the whole log is asked about.
    pub fn window(&self) -> Result<Option<Window<'_>>> {
        let given: Vec<_> = [self.at, self.from, self.until].into_iter().flatten().collect();
        let day = given.iter().find_map(|when| when.date(&self.zone));
        if let Some(day) = day {
            let span = self.span_on(day).context("that time is out of range")?;
            ensure!(!span.is_empty(), "--until must be later than --from");
        }
        let window = Window { options: self, day, near: None, found_on: BTreeSet::new() };
        Ok((!given.is_empty()).then_some(window))
    }

    fn span_on(&self, day: Date) -> Option<Range<u64>> {
        let on = |when: When, day| when.on(day, &self.zone);
        let midnight = When::OfDay(Time::midnight());
        Some(match (self.at, self.from, self.until) {
            (Some(at), ..) => on(at, day).map(|at| at.saturating_sub(REACH_MS)..at + REACH_MS)?,
            (_, Some(from), Some(until)) => match (on(from, day)?..on(until, day)?, from, until) {
                // From 23:50 until 00:10.
                (span, _, When::OfDay(_)) if span.end < span.start => {
                    span.start..on(until, day.tomorrow().ok()?)?
                }
                (span, When::OfDay(_), _) if span.end < span.start => {
                    on(from, day.yesterday().ok()?)?..span.end
                }
                (span, ..) => span,
            },
            (_, Some(from @ When::OfDay(_)), None) => {
                on(from, day)?..on(midnight, day.tomorrow().ok()?)?
            }
            (_, None, Some(until @ When::OfDay(_))) => on(midnight, day)?..on(until, day)?,
            (_, Some(from), None) => on(from, day)?..LATEST,
            (_, None, Some(until)) => 0..on(until, day)?,
            (None, None, None) => 0..LATEST,
        })
    }
}

/// What was asked about, once the log has given it a day.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Asked {
    pub at: Option<Moment>,
    pub from: Moment,
    pub until: Moment,
}

impl Window<'_> {
    pub fn admits(&mut self, t: &Timeline) -> bool {
        let Some(start) = t.start_unix_ms else { return false };
        let day = self.day.unwrap_or_else(|| self.options.zone.at(Moment(start)).date());
        if self.near.as_ref().is_none_or(|(known, _)| *known != day) {
            let days = match self.day {
                Some(day) => vec![day],
                None => [day.yesterday(), Ok(day), day.tomorrow()].into_iter().flatten().collect(),
            };
            let spans = days.into_iter().filter_map(|day| Some((day, self.options.span_on(day)?)));
            self.near = Some((day, spans.collect()));
        }
        let mut spans = self.near.iter().flat_map(|(_, spans)| spans);
        let Some((day, _)) = spans.find(|(_, span)| span.contains(&start)) else { return false };
        if self.found_on.len() < MOST_DAYS_NAMED {
            self.found_on.insert(*day);
        }
        true
    }

    /// `log` is the first and last start of the whole log.
    pub fn finish(self, log: Option<(u64, u64)>) -> Result<Asked> {
        let zone = &self.options.zone;
        let (first, last) =
            log.context("these timelines have no start_unix_ms, so no clock time")?;
        let days: Vec<_> = self.found_on.iter().copied().collect();
        let day = match days[..] {
            [day] => day,
            [] => bail!(
                "no attempt began at that time. The log runs from {}; --zone sets the time zone",
                zone.span(Moment(first), Moment(last))
            ),
            [.., latest] => bail!(
                "the log has that time on several days, such as {}. Add the date, as in \
                 {latest}T{}",
                days.iter().map(Date::to_string).collect::<Vec<_>>().join(", "),
                match self.options.at.or(self.options.from).or(self.options.until) {
                    Some(When::OfDay(time)) => time,
                    _ => Time::midnight(),
                }
            ),
        };
        let span = self.options.span_on(day).context("that time is out of range")?;
        Ok(Asked {
            at: self.options.at.and_then(|at| at.on(day, zone)).map(Moment),
            from: Moment(if span.start == 0 { first.min(span.end) } else { span.start }),
            until: Moment(if span.end == LATEST { last.max(span.start) } else { span.end }),
        })
    }
}
