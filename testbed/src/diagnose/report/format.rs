//! Figures and names as people read them.

use std::time::{Duration, UNIX_EPOCH};

use super::cohort::UNOBSERVED;

pub fn time(ms: f64) -> String {
    match ms {
        ..0.05 => "0 ms".into(),
        ..9.95 => format!("{ms:.1} ms"),
        ..999.5 => format!("{ms:.0} ms"),
        ..9995.0 => format!("{:.2} s", ms / 1e3),
        ..120e3 => format!("{:.1} s", ms / 1e3),
        ..7200e3 => format!("{:.1} min", ms / 60e3),
        _ => format!("{:.1} h", ms / 3600e3),
    }
}

/// A round length of time, such as `5 s` or `2 h`.
pub(super) fn step(ms: u64) -> String {
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "min")];
    let (unit_ms, unit) = units.into_iter().find(|unit| ms >= unit.0).unwrap_or((1000, "s"));
    format!("{} {unit}", ms / unit_ms)
}

pub fn observed_time(ms: Option<f64>) -> String {
    ms.map_or_else(|| UNOBSERVED.into(), time)
}

pub fn cv(cv: Option<f64>) -> String {
    cv.map_or_else(|| UNOBSERVED.into(), |cv| format!("{cv:.2}"))
}

/// A percentage that is never rounded to none or all.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        percent if percent > 0.0 && percent < 0.01 => "<0.01%".into(),
        percent if percent > 99.99 && percent < 100.0 => ">99.99%".into(),
        percent if (percent > 0.0 && percent < 1.0) || (percent > 99.0 && percent < 100.0) => {
            format!("{percent:.2}%")
        }
        percent if percent > 0.0 && percent < 10.0 => format!("{percent:.1}%"),
        percent => format!("{percent:.0}%"),
    }
}

pub fn share(part: u64, whole: u64) -> String {
    if whole == 0 { "-".into() } else { percent(part as f64 / whole as f64) }
}

/// A whole number with commas between the thousands.
pub fn count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// A count and its noun.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn date(unix_ms: u64) -> String {
    /// The last moment that has a four-digit year.
    const LATEST: u64 = 253_402_300_799_000;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(unix_ms.min(LATEST)))
        .to_string()
}

/// A name from a log, short enough for a table.
pub fn name(name: &str) -> String {
    const LONGEST: usize = 64;
    match name.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}…", &name[..end]),
        None => name.into(),
    }
}

/// Spells out the characters that would move a terminal's cursor or reverse the text.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let steers = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if steers || c.is_control() {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}
