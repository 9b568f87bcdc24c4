//! Finds the timelines in one line, however the log pipeline wrapped them.

use memchr::memmem::Finder;
use serde_json::{Deserializer, Value};
use tokenclock_core::timeline::Timeline;

/// A timeline, or why it could not be read.
pub type Found = Result<Timeline, String>;

pub const CUT: &str = "the timeline is cut short";
pub const KEY: &str = "tokenclock";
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
            Value::Object(_) if as_number(&value[KEY]).is_some() => found.push(convert(value)),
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
    let quoted = value.strip_prefix(quote).and_then(|digits| digits.split_once(quote));
    let is_number = match quoted {
        Some((digits, _)) => digits.parse::<u32>().is_ok(),
        None => value.starts_with(|c: char| c.is_ascii_digit()),
    };
    is_number.then_some(quote)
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
    const NUMBERS: [&str; 5] = [KEY, "attempt", "status", "tool_calls", "gap_cv"];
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
