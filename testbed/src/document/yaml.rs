//! YAML as JSON values.
//!
//! A few lines of aliases can stand for gigabytes. So the text is parsed twice: first to measure
//! what it stands for, which takes no memory to speak of, and only then to build the values.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use granit_parser::{Event, Parser, ScalarStyle, StrInput, Tag};
use serde_json::{Map, Value};

use crate::limits::{self, Limit};

/// What `!!` stands for, as in `!!str` or `!!binary`.
const YAML_TAGS: &str = "tag:yaml.org,2002:";

/// What a scalar without quotes stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Scalars {
    /// By YAML 1.2's core schema, in which `yes` and `off` are words.
    Core,
    /// As Envoy reads it: `yes` and `off` are booleans, `010` is octal, and `1.10` stays text.
    Envoy,
}

/// The value of each document. Bad syntax gives a [`granit_parser::ScanError`].
pub fn values(text: &str, limit: &Limit, scalars: Scalars) -> Result<Vec<Value>> {
    let aliased = measure(text, limit)?;
    let mut builder =
        Builder { events: parser(text), scalars, line: 1, aliased, anchors: HashMap::new() };
    let mut values = Vec::new();
    loop {
        match builder.next()? {
            Event::StreamEnd { .. } => return Ok(values),
            event if event.is_node() => {
                let value = builder.value(event);
                values.push(value.with_context(|| format!("line {}", builder.line))?);
            }
            _ => {}
        }
    }
}

fn parser(text: &str) -> Parser<'_, StrInput<'_>> {
    // As in libyaml: a block of text that ends the file gets no line break that the file lacks.
    let options = granit_parser::options! { block_scalar_eof_without_line_feed: true };
    Parser::new_from_str_with_options(text, options)
}

/// The size of a node once its aliases are replaced.
#[derive(Clone, Copy, Default)]
struct Size {
    items: usize,
    bytes: usize,
    levels: usize,
}

/// Checks every limit, and returns the anchors that have an alias.
fn measure(text: &str, limit: &Limit) -> Result<HashSet<usize>> {
    let (mut anchors, mut aliased) = (HashMap::new(), HashSet::new());
    // The lists and mappings that have not ended, each with its anchor.
    let mut open: Vec<(Option<usize>, Size)> = Vec::new();
    let (mut items, mut by_aliases) = (0, Size::default());
    for event in parser(text) {
        let (event, span) = match event {
            // The parser looks ahead, so it may meet its own, higher limit first.
            Err(error) if *error.kind() == granit_parser::ErrorKind::RecursionLimitExceeded => {
                return limits::check_depth(usize::MAX).map(|()| aliased);
            }
            event => event?,
        };
        let line = || format!("line {}", span.start.line());
        let ended = match event {
            Event::SequenceStart { .. } | Event::MappingStart { .. } => {
                items += 1;
                open.push((event.anchor_id(), Size { items: 1, bytes: 0, levels: 1 }));
                limits::check_depth(open.len()).with_context(line)?;
                None
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => open.pop(),
            Event::Scalar { ref value, .. } => {
                items += 1;
                Some((event.anchor_id(), Size { items: 1, bytes: value.len(), levels: 0 }))
            }
            Event::Alias { anchor_id, .. } => {
                let size: Size = *anchors
                    .get(&anchor_id)
                    .with_context(|| format!("{}: the alias is inside its own anchor", line()))?;
                aliased.insert(anchor_id);
                items += size.items;
                by_aliases.items += size.items;
                by_aliases.bytes += size.bytes;
                let expanding = || format!("{}: the aliases expand too far", line());
                limits::ALIASES.check_items(by_aliases.items).with_context(expanding)?;
                limits::ALIASES.check_bytes(by_aliases.bytes).with_context(expanding)?;
                limits::check_depth(open.len() + size.levels).with_context(line)?;
                Some((None, size))
            }
            _ => None,
        };
        limit.check_items(items)?;
        let Some((anchor, size)) = ended else { continue };
        anchors.extend(anchor.map(|anchor| (anchor, size)));
        if let Some((_, parent)) = open.last_mut() {
            parent.items += size.items;
            parent.bytes += size.bytes;
            parent.levels = parent.levels.max(size.levels + 1);
        }
    }
    Ok(aliased)
}

struct Builder<'a> {
    events: Parser<'a, StrInput<'a>>,
    scalars: Scalars,
    /// Of the last event.
    line: usize,
    /// Only these anchors are copied, since only their copies have been counted.
    aliased: HashSet<usize>,
    anchors: HashMap<usize, Value>,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Result<Event<'a>> {
        let (event, span) = self.events.next().context("the YAML ends early")??;
        self.line = span.start.line();
        Ok(event)
    }

    /// The node that begins with `event`.
    fn value(&mut self, event: Event<'a>) -> Result<Value> {
        if let Some(tag) = event.tag().filter(|tag| tag.suffix_in_namespace(YAML_TAGS).is_none()) {
            ensure!(tag.original() == "!", "the YAML tag {} is not supported", tag.original());
        }
        let value = match &event {
            Event::Scalar { value, style: ScalarStyle::Plain { .. }, tag: None, .. }
                if self.scalars == Scalars::Envoy =>
            {
                envoy_scalar(value)
            }
            Event::Scalar { value, style, tag, .. } => scalar(value, *style, tag.as_deref())?,
            Event::SequenceStart { .. } => self.list()?,
            Event::MappingStart { .. } => self.mapping()?,
            _ => {
                let anchored = event.alias_id().and_then(|anchor| self.anchors.get(&anchor));
                anchored.context("the alias has no anchor")?.clone()
            }
        };
        if let Some(anchor) = event.anchor_id().filter(|anchor| self.aliased.contains(anchor)) {
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn list(&mut self) -> Result<Value> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd { .. } => return Ok(items.into()),
                event => items.push(self.value(event)?),
            }
        }
    }

    fn mapping(&mut self) -> Result<Value> {
        let (mut object, mut parents) = (Map::new(), Vec::new());
        loop {
            let key = match self.next()? {
                Event::MappingEnd { .. } => break,
                // Envoy's way to keep anchors out of the configuration proper.
                Event::Scalar { tag: Some(tag), .. } if tag.original() == "!ignore" => None,
                event => Some(self.key(event)?),
            };
            if let Some(key) = &key {
                ensure!(!object.contains_key(key), "the key {key:?} is given twice");
            }
            let event = self.next()?;
            match (key, self.value(event)?) {
                (None, _) => {}
                (Some(key), Value::Array(several)) if key == "<<" => parents.extend(several),
                (Some(key), parent) if key == "<<" => parents.push(parent),
                (Some(key), value) => _ = object.insert(key, value),
            }
        }
        for parent in parents {
            let Value::Object(parent) = parent else { bail!("`<<` needs a mapping") };
            for (key, value) in parent {
                object.entry(key).or_insert(value);
            }
        }
        Ok(object.into())
    }

    fn key(&mut self, event: Event<'a>) -> Result<String> {
        if let (Scalars::Envoy, Event::Scalar { value, .. }) = (self.scalars, &event) {
            let key = value.to_string();
            return self.value(event).map(|_| key);
        }
        match self.value(event)? {
            Value::String(key) => Ok(key),
            key @ (Value::Number(_) | Value::Bool(_)) => Ok(key.to_string()),
            _ => {
                bail!("a key must be a word or a number; is a template placeholder left unfilled?")
            }
        }
    }
}

fn envoy_scalar(text: &str) -> Value {
    let whole_number = || {
        let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
        let number = match digits.strip_prefix("0x") {
            Some(hex) => i64::from_str_radix(hex, 16),
            None => i64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
        };
        number.ok()?.checked_mul(sign)
    };
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            true.into()
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            false.into()
        }
        _ => whole_number().map_or_else(|| text.into(), Value::from),
    }
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value> {
    let is_text = match tag {
        Some(tag) => !matches!(tag.core_suffix(), Some("null" | "bool" | "int" | "float")),
        None => !matches!(style, ScalarStyle::Plain { .. }),
    };
    Ok(match text {
        _ if is_text => text.into(),
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        _ => match text.parse::<serde_norway::Number>() {
            Ok(number) if number.is_finite() => serde_json::to_value(number)?,
            Ok(_) => bail!("{text} is not a finite number"),
            Err(_) => text.into(),
        },
    })
}
