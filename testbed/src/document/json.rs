//! Checks JSON before it is parsed into values, which take far more memory than its text.

use std::collections::HashSet;
use std::fmt;

use anyhow::Result;
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::limits::{self, Limit};

/// Refuses JSON, or a sequence of JSON values, that has too many items or levels. It reads only
/// the punctuation, and leaves it to the parser to say whether the text is valid.
pub fn check_size(json: &[u8], limit: &Limit) -> Result<()> {
    let (mut items, mut depth) = (0, 0usize);
    let (mut in_string, mut escaped, mut in_word) = (false, false, false);
    for &byte in json {
        if in_string {
            in_string = escaped || byte != b'"';
            escaped = !escaped && byte == b'\\';
            continue;
        }
        let was_in_word = std::mem::take(&mut in_word);
        match byte {
            b' ' | b'\t' | b'\n' | b'\r' | b',' | b':' => {}
            b'}' | b']' => depth = depth.saturating_sub(1),
            b'{' | b'[' => {
                (items, depth) = (items + 1, depth + 1);
                limits::check_depth(depth)?;
            }
            b'"' => (items, in_string) = (items + 1, true),
            _ => (items, in_word) = (items + usize::from(!was_in_word), true),
        }
        if items > limit.items {
            break;
        }
    }
    limit.check_items(items)
}

/// Refuses a key that is given twice. Parsing would keep the last and say nothing.
pub fn check_keys(json: &str) -> serde_json::Result<()> {
    serde_json::from_str::<UniqueKeys>(json).map(drop)
}

struct UniqueKeys;

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($visit:ident($($scalar:ty)?)),+) => {
        $(fn $visit<E>(self $(, _: $scalar)?) -> Result<Self, E> { Ok(self) })+
    };
}

impl<'de> Visitor<'de> for UniqueKeys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Visitor::expecting(&IgnoredAny, f)
    }

    accept!(visit_unit(), visit_bool(bool), visit_str(&str));
    accept!(visit_u64(u64), visit_i64(i64), visit_f64(f64));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        let mut keys = HashSet::new();
        while let Some(key) = entries.next_key::<String>()? {
            if let Some(key) = keys.replace(key) {
                return Err(de::Error::custom(format!("the key {key:?} is given twice")));
            }
            entries.next_value::<Self>()?;
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_and_value_counts_once_whatever_a_string_holds() {
        let json = br#"{"a": [true, -1.5e3, "[\"{,\\"], "b": {}} null"#;
        let limit = |items| Limit { items, ..limits::CONFIGURATION };
        assert!(check_size(json, &limit(9)).is_ok());
        assert!(check_size(json, &limit(8)).is_err());
    }
}
