//! Finds the timelines in one line, however the log pipeline wrapped them.

use memchr::memmem::Finder;
use serde_json::{Deserializer, Value};
use tokenclock_core::timeline::Timeline;

/// A timeline, or why it could not be read.
pub type Found = Result<Timeline, String>;

pub const CUT: &str = "the timeline is cut short";
const KEY: &str = "tokenclock";
/// Strings inside strings: Envoy's JSON log, a container runtime's, a collector's, and one to
/// spare.
const DEEPEST: u8 = 4;
/// How many opening brackets of a line are tried as the start of its JSON.
const MOST_STARTS: usize = 8;

pub struct Extractor {
    key: Finder<'static>,
}

impl Default for Extractor {
    fn default() -> Self {
        Self { key: Finder::new(KEY) }
    }
}

impl Extractor {
    pub fn extract(&self, line: &str, found: &mut Vec<Found>) {
        self.search(line, 0, found);
    }

    fn search(&self, text: &str, depth: u8, found: &mut Vec<Found>) {
        let (mut from, mut reordered) = (0, false);
        let before = found.len();
        while depth <= DEEPEST
            && let Some(at) = self.key.find(&text.as_bytes()[from..]).map(|at| at + from)
        {
            from = at + KEY.len();
            let Some(quote) = quote_of_version_key(&text[from..]) else { continue };
            let opening = text[..at]
                .strip_suffix(quote)
                .map(str::trim_end)
                .filter(|head| head.ends_with('{'));
            let Some(start) = opening.map(|head| head.len() - 1) else {
                reordered = true;
                continue;
            };
            let rest = &text[start..];
            let used = match quote {
                "\"" => parse(rest, found),
                _ => {
                    let (inner, used) =
                        if quote == "\"\"" { unquote_cell(rest) } else { unquote_string(rest) };
                    self.search(&inner, depth + 1, found);
                    used
                }
            };
            from = from.max(start + used);
        }
        // What was found so far may be a look-alike, inside a string of a reordered timeline.
        let only_damage = found.len() > before && found[before..].iter().all(Result::is_err);
        if reordered || only_damage {
            let whole = self.search_whole(text, depth);
            if !whole.is_empty() {
                found.splice(before.., whole);
            } else if found.len() == before {
                found.push(Err(CUT.into()));
            }
        }
    }

    /// The slow way, for pipelines that sort keys or add their own in front.
    fn search_whole(&self, text: &str, depth: u8) -> Vec<Found> {
        let mut found = Vec::new();
        for (start, _) in text.match_indices(['{', '[']).take(MOST_STARTS) {
            for value in Deserializer::from_str(&text[start..]).into_iter().map_while(Result::ok) {
                self.walk(value, depth, &mut found);
            }
            if !found.is_empty() {
                break;
            }
        }
        found
    }

    fn walk(&self, value: Value, depth: u8, found: &mut Vec<Found>) {
        match value {
            Value::Object(_) if value[KEY].is_number() => found.push(convert(value)),
            Value::Object(members) => {
                members.into_iter().for_each(|(_, member)| self.walk(member, depth, found))
            }
            Value::Array(items) => items.into_iter().for_each(|item| self.walk(item, depth, found)),
            Value::String(text) => self.search(&text, depth + 1, found),
            _ => {}
        }
    }
}

/// How the key's quotes are spelled, if what follows it is a quote, a colon and a number.
pub fn quote_of_version_key(after: &str) -> Option<&str> {
    let escapes = after.len() - after.trim_start_matches('\\').len();
    let mark =
        ["\"\"", "\"", "u0022"].into_iter().find(|mark| after[escapes..].starts_with(mark))?;
    let (quote, rest) = after.split_at(escapes + mark.len());
    let value = rest.trim_start().strip_prefix(':')?.trim_start();
    value.starts_with(|c: char| c.is_ascii_digit()).then_some(quote)
}

/// Parses the timeline at the start of `text`, and says how many bytes it took.
fn parse(text: &str, found: &mut Vec<Found>) -> usize {
    let mut timelines = Deserializer::from_str(text).into_iter::<Timeline>();
    if let Some(Ok(timeline)) = timelines.next() {
        found.push(checked(timeline));
        return timelines.byte_offset();
    }
    let mut values = Deserializer::from_str(text.trim_end()).into_iter();
    found.push(match values.next() {
        Some(Ok(value)) => convert(value),
        Some(Err(error)) if !error.is_eof() => {
            Err(format!("the timeline is not valid JSON, at its character {}", error.column()))
        }
        _ => Err(CUT.into()),
    });
    values.byte_offset()
}

fn convert(mut value: Value) -> Found {
    if let Some(members) = value.as_object_mut() {
        members.retain(|_, member| !member.is_null());
        // A protobuf Struct has only doubles, so a count may come back as `3.0`.
        for member in members.values_mut() {
            if let Some(whole) =
                member.as_f64().filter(|n| n.fract() == 0.0 && (0.0..9e15).contains(n))
            {
                *member = (whole as u64).into();
            }
        }
    }
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string()).and_then(checked)
}

fn checked(t: Timeline) -> Found {
    /// About thirty years. Sums of such figures stay finite.
    const LARGEST: f64 = 1e12;
    /// The year 9999, after which a date cannot be printed.
    const LATEST: u64 = 253_370_764_800_000;
    let figures = [
        ("earlier_attempts_ms", t.earlier_attempts_ms),
        ("backoff_ms", t.backoff_ms),
        ("model_load_ms", t.model_load_ms),
        ("queue_ms", t.queue_ms),
        ("first_token_ms", t.first_token_ms),
        ("stream_ms", t.stream_ms),
        ("unanswered_ms", t.unanswered_ms),
        ("total_ms", t.total_ms),
        ("backend_queue_ms", t.backend_queue_ms),
        ("prefill_ms", t.prefill_ms),
        ("gap_mean_ms", t.gap_mean_ms),
        ("gap_cv", t.gap_cv),
        ("gap_max_ms", t.gap_max_ms),
    ];
    if let Some((name, _)) =
        figures.iter().find(|(_, value)| value.is_some_and(|v| !(0.0..=LARGEST).contains(&v)))
    {
        return Err(format!("{name} is out of range"));
    }
    match &t {
        t if t.start_unix_ms.is_some_and(|start| start > LATEST) => {
            Err("start_unix_ms is out of range".into())
        }
        t if t.outcome.is_empty() => Err("the timeline has no outcome".into()),
        _ => Ok(t),
    }
}

/// Decodes the rest of a JSON or logfmt string, up to its closing quote.
fn unquote_string(text: &str) -> (String, usize) {
    let mut escaped = false;
    let closes = |byte: u8| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    };
    let end = text.bytes().position(closes).unwrap_or(text.len());
    let body = text[..end].trim_end();
    // A string that is cut inside an escape cannot be decoded, but still has to be reported.
    (
        serde_json::from_str(&format!("\"{body}\"")).unwrap_or_else(|_| body.replace("\\\"", "\"")),
        end,
    )
}

/// Decodes the rest of a CSV cell, in which each quote is doubled.
fn unquote_cell(text: &str) -> (String, usize) {
    let mut end = 0;
    while let Some(at) = text[end..].find('"').map(|at| at + end) {
        if !text[at..].starts_with("\"\"") {
            return (text[..at].replace("\"\"", "\""), at);
        }
        end = at + 2;
    }
    (text.replace("\"\"", "\""), text.len())
}
