//! Changes values in YAML text, and leaves its comments and layout as they are.

use std::ops::Range;

use granit_parser::{Event, Parser, Span, StructureStyle};
use serde_json::Value;

use crate::document::Document;

/// `text`, changed to mean `wanted`, which may have other values and more keys. The result is read
/// back, so a layout that these edits get wrong gives `None`.
pub fn edit(text: &str, wanted: &Value) -> Option<String> {
    let mut document = Document { text: text.into(), is_json: false };
    // An edit under an anchor changes its aliases too, which the next pass puts right.
    for _ in 0..4 {
        let current = document.value().ok()?;
        if current == *wanted {
            return Some(document.text);
        }
        let mut edits = Vec::new();
        Node::parse(&document.text)?.edits(&document.text, &current, wanted, &mut edits);
        // From the end, so that places stay valid. Edits at one place keep their order.
        edits.sort_by_key(|(place, _)| place.start);
        for (place, new) in edits.into_iter().rev() {
            document.text.get(place.clone())?;
            document.text.replace_range(place, &new);
        }
    }
    None
}

/// Where a value stands in the text.
struct Node {
    place: Range<usize>,
    column: usize,
    /// Of a mapping or a list.
    style: Option<StructureStyle>,
    /// A list's items, or a mapping's keys and values in turn.
    children: Vec<Node>,
    scalar: Option<String>,
}

impl Node {
    fn parse(text: &str) -> Option<Self> {
        let mut open: Vec<Self> = Vec::new();
        for event in Parser::new_from_str(text) {
            let (event, span) = event.ok()?;
            let ended = match event {
                Event::MappingStart { style, .. } | Event::SequenceStart { style, .. } => {
                    open.push(Self { style: Some(style), ..Self::at(span)? });
                    continue;
                }
                Event::MappingEnd { .. } | Event::SequenceEnd { .. } => {
                    let mut node = open.pop()?;
                    node.place.end = match node.style {
                        Some(StructureStyle::Flow) => span.byte_range()?.end,
                        _ => node.children.last()?.place.end,
                    };
                    node
                }
                Event::Scalar { value, .. } => {
                    Self { scalar: Some(value.into()), ..Self::at(span)? }
                }
                Event::Alias { .. } => Self::at(span)?,
                _ => continue,
            };
            match open.last_mut() {
                Some(parent) => parent.children.push(ended),
                None => return Some(ended),
            }
        }
        None
    }

    fn at(span: Span) -> Option<Self> {
        let (place, column) = (span.byte_range()?, span.start.col());
        Some(Self { place, column, style: None, children: Vec::new(), scalar: None })
    }

    fn edits(&self, text: &str, old: &Value, new: &Value, to: &mut Vec<(Range<usize>, String)>) {
        match (self.style, new) {
            _ if old == new => {}
            (Some(_), Value::Array(items)) => {
                for (index, (node, item)) in self.children.iter().zip(items).enumerate() {
                    node.edits(text, &old[index], item, to);
                }
            }
            (Some(style), Value::Object(members)) => {
                let mut added = Vec::new();
                for (key, value) in members.iter().filter(|(key, value)| old[key] != **value) {
                    match self.children.chunks(2).find(|pair| pair[0].scalar.as_ref() == Some(key))
                    {
                        Some([_, node]) => node.edits(text, &old[key], value, to),
                        _ => added.push((key, value)),
                    }
                }
                if !added.is_empty() {
                    let (at, new) = self.addition(text, style, &added);
                    to.push((at..at, new));
                }
            }
            _ => to.push((self.place.clone(), flow(new))),
        }
    }

    /// Where this mapping's new members go, and their text.
    fn addition(&self, text: &str, style: StructureStyle, added: &[Member]) -> (usize, String) {
        let (Some(first), Some(last)) = (self.children.first(), self.children.last()) else {
            return (self.place.start + 1, format!(" {} ", flow_members(added.iter().copied())));
        };
        if style == StructureStyle::Flow {
            return (last.place.end, format!(", {}", flow_members(added.iter().copied())));
        }
        // After any comment on the last value's line.
        let end = text[..last.place.end].trim_end().len();
        let end = text[end..].find('\n').map_or(text.len(), |rest| end + rest);
        (end, block_members(added.iter().copied(), first.column))
    }
}

type Member<'a> = (&'a String, &'a Value);

fn block_members<'a>(members: impl Iterator<Item = Member<'a>>, column: usize) -> String {
    let line = |(key, value): Member| match value {
        Value::Object(inner) => {
            format!("\n{:column$}{key}:{}", "", block_members(inner.iter(), column + 2))
        }
        _ => format!("\n{:column$}{key}: {}", "", flow(value)),
    };
    members.map(line).collect()
}

fn flow_members<'a>(members: impl Iterator<Item = Member<'a>>) -> String {
    members.map(|(key, value)| format!("{key}: {}", flow(value))).collect::<Vec<_>>().join(", ")
}

fn flow(value: &Value) -> String {
    match value {
        Value::Object(members) => format!("{{ {} }}", flow_members(members.iter())),
        Value::String(time) if humantime::parse_duration(time).is_ok() && time != "0" => {
            time.clone()
        }
        _ => value.to_string(),
    }
}
