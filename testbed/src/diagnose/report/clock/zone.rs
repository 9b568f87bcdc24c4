//! Moments, and the time zone in which people read and write them.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use serde::{Serialize, Serializer};

/// The start of the year 9999, in Unix milliseconds. Later moments count as this one.
pub const LATEST: u64 = 253_370_764_800_000;

/// A Unix millisecond. In JSON it is written in UTC, as RFC 3339 has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub u64);

impl Moment {
    fn timestamp(self) -> Timestamp {
        Timestamp::from_millisecond(self.0.min(LATEST) as i64).unwrap_or_default()
    }
}

impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:.3}", self.timestamp()))
    }
}

#[derive(Clone, Debug)]
pub struct Zone {
    pub rules: TimeZone,
    name: String,
}

impl FromStr for Zone {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let rules = match text {
            "local" => TimeZone::try_system().context("this machine's time zone is unknown")?,
            "UTC" | "utc" => TimeZone::UTC,
            _ if text.starts_with(['+', '-']) => (DateTimeParser::new().parse_time_zone(text).ok())
                .context("write an offset as in +02:00")?,
            _ => TimeZone::get(text).ok().context(
                "this machine knows no such zone. Write it as in Europe/Berlin, +02:00 or local",
            )?,
        };
        let name = match rules.iana_name() {
            Some(name) => name.into(),
            None if text == "local" => "local time".into(),
            None => format!("UTC{text}"),
        };
        Ok(Self { rules, name })
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Zone {
    pub fn at(&self, moment: Moment) -> ZonedDateTime {
        moment.timestamp().to_zoned_datetime(self.rules.clone())
    }

    /// `pattern` is that of `strftime`.
    pub fn format(&self, moment: Moment, pattern: &str) -> String {
        self.at(moment).strftime(pattern).to_string()
    }

    /// Such as `2027-01-15 14:05:00`.
    pub fn date_and_time(&self, moment: Moment) -> String {
        self.format(moment, "%F %T")
    }

    /// The time alone, if the day is that of `earlier`.
    pub fn time_after(&self, earlier: Moment, moment: Moment) -> String {
        let same_day = self.at(earlier).date() == self.at(moment).date();
        self.format(moment, if same_day { "%T" } else { "%F %T" })
    }

    /// Such as `2027-01-15 14:05:00 to 14:06:30 UTC`.
    pub fn span(&self, from: Moment, until: Moment) -> String {
        format!("{} to {} {self}", self.date_and_time(from), self.time_after(from, until))
    }
}
