//! Finds the timelines in one line, however the log pipeline wrapped them.

use memchr::memmem::Finder;
use serde_json::{Deserializer, Value};
use tokenclock_core::telemetry::timeline::Timeline;

use crate::document::json;
use crate::limits;

/// A timeline, or why it could not be read. A line may hold a great many of the latter.
pub type Found = Result<Box<Timeline>, String>;

pub const CUT: &str = "the timeline is cut short";
pub const KEY: &str = "tokenclock";
/// Strings inside strings: Envoy's JSON log, a container runtime's, a collector's, and one to
/// spare.
const DEEPEST: u8 = 4;
/// How many opening brackets of a line are tried as the start of its JSON.
const MOST_STARTS: usize = 8;
/// The filter writes one or two KiB.
pub const LONGEST_TIMELINE: usize = 64 << 10;
const TOO_LONG: &str = "the timeline is over 64 KiB, which is the limit";
const MOST_IN_LINE: usize = 200_000;
const TOO_MANY: &str = "the line has over 200,000 timelines, which is the limit";
/// Broken JSON has no known end, so the search goes on inside it, and reads the same text again.
/// After this many such timelines in a line, each is read only as far as the start of the next.
const MOST_BROKEN: usize = 8;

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
        if self.key.find(line.as_bytes()).is_some() {
            Line { key: &self.key, timelines: 0, broken: 0 }.search(line, 0, found);
        }
    }
}

/// The search of one line.
struct Line<'a> {
    key: &'a Finder<'static>,
    timelines: usize,
    broken: usize,
}

impl Line<'_> {
    fn search(&mut self, text: &str, depth: u8, found: &mut Vec<Found>) {
        // Or a timeline that is cut inside a string would seem to have a line break in it.
        let text = text.trim_end();
        let (mut from, mut reordered) = (0, false);
        let (before, timelines_before) = (found.len(), self.timelines);
        while depth <= DEEPEST
            && let Some((at, quote)) = self.next_version_key(text, from)
        {
            from = at + KEY.len();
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
                "\"" => {
                    let next =
                        (self.broken >= MOST_BROKEN).then(|| self.next_version_key(text, from));
                    let end = next.flatten().map_or(text.len(), |(next, _)| next);
                    let (timeline, used) = parse(&text[start..end]);
                    self.broken += usize::from(used == 0);
                    self.keep(timeline, found);
                    used
                }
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
            let timelines = std::mem::replace(&mut self.timelines, timelines_before);
            match self.search_whole(text, depth) {
                Ok(whole) if !whole.is_empty() => _ = found.splice(before.., whole),
                Ok(_) if found.len() == before => found.push(Err(CUT.into())),
                Err(refusal) if reordered => {
                    self.timelines = timelines;
                    found.push(Err(refusal.to_string()));
                }
                _ => self.timelines = timelines,
            }
        }
    }

    /// Where the next key with a version is, and how its quotes are spelled.
    fn next_version_key<'t>(&self, text: &'t str, from: usize) -> Option<(usize, &'t str)> {
        let mut places = self.key.find_iter(&text.as_bytes()[from..]).map(|at| at + from);
        places.find_map(|at| Some((at, quote_of_version_key(&text[at + KEY.len()..])?)))
    }

    fn keep(&mut self, timeline: Found, found: &mut Vec<Found>) {
        self.timelines += usize::from(timeline.is_ok());
        found.push(if self.timelines > MOST_IN_LINE { Err(TOO_MANY.into()) } else { timeline });
    }

    /// The slow way, for pipelines that sort keys or add their own in front.
    fn search_whole(&mut self, text: &str, depth: u8) -> anyhow::Result<Vec<Found>> {
        let mut found = Vec::new();
        for (start, _) in text.match_indices(['{', '[']).take(MOST_STARTS) {
            // Every item takes a byte at least.
            if text.len() > limits::LOG_LINE.items {
                json::check_size(&text.as_bytes()[start..], &limits::LOG_LINE)?;
            }
            for value in Deserializer::from_str(&text[start..]).into_iter().map_while(Result::ok) {
                self.walk(value, depth, &mut found);
            }
            if !found.is_empty() {
                break;
            }
        }
        Ok(found)
    }

    fn walk(&mut self, value: Value, depth: u8, found: &mut Vec<Found>) {
        match value {
            Value::Object(_) if as_number(&value[KEY]).is_some() => {
                let fits = least_length(&value) <= LONGEST_TIMELINE;
                self.keep(if fits { convert(value) } else { Err(TOO_LONG.into()) }, found);
            }
            Value::Object(members) => {
                members.into_iter().for_each(|(_, member)| self.walk(member, depth, found))
            }
            Value::Array(items) => items.into_iter().for_each(|item| self.walk(item, depth, found)),
            Value::String(text) => self.search(&text, depth + 1, found),
            _ => {}
        }
    }
}

/// A length that the value's JSON has at least.
fn least_length(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(|item| 1 + least_length(item)).sum(),
        Value::Object(members) => {
            members.iter().map(|(key, it)| key.len() + 3 + least_length(it)).sum()
        }
        _ => 0,
    }
}

/// How the key's quotes are spelled, if what follows it is a quote, a colon and a number.
pub fn quote_of_version_key(after: &str) -> Option<&str> {
    let escapes = after.len() - after.trim_start_matches('\\').len();
    let mark =
        ["\"\"", "\"", "u0022"].into_iter().find(|mark| after[escapes..].starts_with(mark))?;
    let (quote, rest) = after.split_at(escapes + mark.len());
    let value = rest.trim_start().strip_prefix(':')?.trim_start();
    let is_number = match value.strip_prefix(quote) {
        Some(quoted) => {
            let after_digits = quoted.trim_start_matches(|c: char| c.is_ascii_digit());
            after_digits.len() < quoted.len() && after_digits.starts_with(quote)
        }
        None => value.starts_with(|c: char| c.is_ascii_digit()),
    };
    is_number.then_some(quote)
}

/// Parses the timeline at the start of `text`, and says how many bytes it took: none if its JSON
/// is broken.
fn parse(text: &str) -> (Found, usize) {
    let window = &text[..text.floor_char_boundary(LONGEST_TIMELINE)];
    let mut timelines = Deserializer::from_str(window).into_iter::<Timeline>();
    if let Some(Ok(timeline)) = timelines.next() {
        return (checked(timeline), timelines.byte_offset());
    }
    let mut values = Deserializer::from_str(window).into_iter();
    let why = match values.next() {
        Some(Ok(value)) => return (convert(value), values.byte_offset()),
        Some(Err(error)) if !error.is_eof() => {
            format!("the timeline is not valid JSON, at its character {}", error.column())
        }
        _ if window.len() < text.len() => TOO_LONG.into(),
        _ => CUT.into(),
    };
    (Err(why), 0)
}

fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok().filter(|n: &f64| n.is_finite()))
}

fn convert(mut value: Value) -> Found {
    restore_types(&mut value);
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string()).and_then(checked)
}

/// Undoes what log stores do to values: a protobuf Struct makes `3.0` of a count, and others keep
/// only strings.
fn restore_types(value: &mut Value) {
    const NUMBERS: [&str; 6] = [KEY, "attempt", "status", "output_cap", "tool_calls", "gap_cv"];
    const FLAGS: [&str; 3] = ["streaming", "cold_start", "would_queue"];
    let Some(members) = value.as_object_mut() else { return };
    members.retain(|_, member| !member.is_null());
    for (key, member) in members.iter_mut() {
        if key == "deadlines" {
            restore_types(member);
        } else if key.ends_with("_estimated") || FLAGS.contains(&key.as_str()) {
            let flag = member.as_str().and_then(|word| word.to_lowercase().parse::<bool>().ok());
            flag.into_iter().for_each(|flag| *member = flag.into());
        } else if (key.ends_with("_ms")
            || key.ends_with("_tokens")
            || NUMBERS.contains(&key.as_str()))
            && let Some(number) = as_number(member).filter(|_| !member.is_u64())
        {
            let is_whole = number.fract() == 0.0 && number >= 0.0;
            *member = if is_whole { (number as u64).into() } else { number.into() };
        }
    }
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
        _ => Ok(Box::new(t)),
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
