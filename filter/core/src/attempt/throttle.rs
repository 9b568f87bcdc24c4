//! How long a backend asks to be left alone.

use core::time::Duration;
use std::time::UNIX_EPOCH;

use crate::config::parse_duration;
use crate::headers::{Headers, decimal};
use crate::time::from_ms;

/// Pairs of headers that say what is left of a rate limit, and when it fills again.
const LIMITS: [(&str, &str); 8] = [
    ("x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"),
    ("x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"),
    ("x-ratelimit-remaining", "x-ratelimit-reset"),
    ("ratelimit-remaining", "ratelimit-reset"),
    ("anthropic-ratelimit-requests-remaining", "anthropic-ratelimit-requests-reset"),
    ("anthropic-ratelimit-tokens-remaining", "anthropic-ratelimit-tokens-reset"),
    ("anthropic-ratelimit-input-tokens-remaining", "anthropic-ratelimit-input-tokens-reset"),
    ("anthropic-ratelimit-output-tokens-remaining", "anthropic-ratelimit-output-tokens-reset"),
];

/// The backend's Retry-After, in any of its forms.
pub fn retry_after(headers: &Headers, unix_ms: u64) -> Option<Duration> {
    let mut in_ms = ["retry-after-ms", "x-ms-retry-after-ms"].into_iter();
    let precise = in_ms.find_map(|name| headers.decimal(name)).map(from_ms);
    precise.or_else(|| wait(headers.text("retry-after")?, headers, unix_ms))
}

/// The time until every rate limit that is used up fills again.
pub fn exhausted_for(headers: &Headers, unix_ms: u64) -> Option<Duration> {
    let used_up = LIMITS.iter().filter(|(left, _)| headers.decimal(left) == Some(0.0));
    used_up.filter_map(|(_, reset)| wait(headers.text(reset)?, headers, unix_ms)).max()
}

/// Whether a timeline should record this header.
pub fn is_rate_limit_header(name: &str) -> bool {
    ["retry-after", "x-ratelimit-", "ratelimit-", "anthropic-ratelimit-", "x-ms-retry-after"]
        .iter()
        .any(|start| name.starts_with(start))
}

/// Reads seconds, a duration such as `6m0s`, a Unix time, an HTTP date or an RFC 3339 time.
fn wait(text: &str, headers: &Headers, unix_ms: u64) -> Option<Duration> {
    let moment = match decimal(text) {
        Some(ms) if ms >= 1e12 => from_ms(ms),
        Some(seconds) if seconds >= 1e9 => from_ms(seconds * 1e3),
        Some(seconds) => return Some(from_ms(seconds * 1e3)),
        None => match date(text) {
            Some(moment) => moment,
            None => return parse_duration(text),
        },
    };
    // A backend's clock may be off, but not against its own Date, which is whole seconds.
    let ours = Duration::from_millis(unix_ms);
    let theirs = headers.text("date").and_then(date);
    let now = theirs.filter(|theirs| theirs.abs_diff(ours).as_secs() > 1).unwrap_or(ours);
    Some(moment.saturating_sub(now))
}

fn date(text: &str) -> Option<Duration> {
    let time = httpdate::parse_http_date(text).ok().or_else(|| humantime::parse_rfc3339(text).ok());
    time?.duration_since(UNIX_EPOCH).ok()
}
