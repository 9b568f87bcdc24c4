//! Puts together a timeline that is spread over lines, as `jq` and cloud consoles print it.

use std::sync::LazyLock;

use serde_json::{Value, json};
use tokenclock_core::telemetry::timeline::Timeline;

use super::extract::{KEY, LONGEST_TIMELINE, quote_of_version_key};

#[derive(Default)]
pub struct Indented {
    text: String,
    open: Vec<Object>,
}

struct Object {
    start: usize,
    is_timeline: bool,
}

impl Indented {
    /// Takes the next line. If that closes a timeline, returns it and the number of its lines.
    pub fn push(&mut self, line: &str) -> Option<(String, u64)> {
        let line = line.trim();
        let opens = line.ends_with('{');
        if self.text.len() + line.len() > 2 * LONGEST_TIMELINE {
            self.forget_before(self.text.len() + line.len() - LONGEST_TIMELINE);
        }
        if self.open.is_empty() {
            self.text.clear();
        }
        if line.is_empty() || (self.open.is_empty() && !opens) {
            return None;
        }
        self.text.push_str(line);
        self.text.push('\n');
        let closed = if line.starts_with('}') { self.open.pop() } else { None };
        if opens {
            self.open.push(Object { start: self.text.len() - 2, is_timeline: false });
        } else if let Some(object) = self.open.last_mut() {
            object.is_timeline |= is_version_line(line);
        }
        // The timeline leaves the text, or each object around it would be searched for it again.
        let object = self.text.split_off(closed.filter(|object| object.is_timeline)?.start);
        self.text.push_str(if line.ends_with(',') { "{},\n" } else { "{}\n" });
        if opens {
            self.open.pop();
            self.open.push(Object { start: self.text.len(), is_timeline: false });
            self.text.push_str("{\n");
        }
        let lines = object.lines().count() as u64;
        Some((object, lines))
    }

    /// Drops the objects that began before `place`. They are too long to be timelines, but may be
    /// around one that is still open.
    fn forget_before(&mut self, place: usize) {
        self.open.retain(|object| object.start >= place);
        let cut = self.open.first().map_or(self.text.len(), |object| object.start);
        self.text.drain(..cut);
        self.open.iter_mut().for_each(|object| object.start -= cut);
    }

    /// Whether the line is one field of a timeline, and so must not be searched on its own.
    pub fn is_member(&self, line: &str) -> bool {
        static FIELDS: LazyLock<Value> = LazyLock::new(|| json!(Timeline::default()));
        let line = line.trim();
        let key = line.strip_prefix('"').and_then(|rest| rest.split_once('"'));
        let is_field = |(key, _)| key != KEY && FIELDS.get(key).is_some();
        !self.open.is_empty() && (is_version_line(line) || key.is_some_and(is_field))
    }

    /// Whether a timeline is still open.
    pub fn is_cut(&self) -> bool {
        self.open.iter().any(|object| object.is_timeline)
    }
}

fn is_version_line(line: &str) -> bool {
    line.strip_prefix("\"tokenclock").and_then(quote_of_version_key).is_some()
}
