//! Values as people type them and as proxies rewrite them.

use core::fmt;
use core::marker::PhantomData;
use core::time::Duration;

use bytesize::ByteSize;
use serde::de::{self, Deserialize, Deserializer, MapAccess, Unexpected, Visitor};

use super::HedgeAfter;
use super::error::unknown;
use crate::headers::decimal;
use crate::wire::Api;

pub const OFF: &str = "off";
pub const AUTO: &str = "auto";

const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// Reads `1500ms`, `1.5s`, `2 s` or `1m30s`. Longer than a year is a year.
pub fn parse_duration(text: &str) -> Option<Duration> {
    // To humantime, `5M` is five months. Nobody means that here.
    let has_unit = text.trim_end().ends_with(char::is_alphabetic) && !text.contains('M');
    // It panics when the seconds add up to 2^64, which this few digits cannot reach in any unit.
    let small = text.split(char::is_alphabetic).all(|number| {
        number.bytes().take_while(|&byte| byte != b'.').filter(u8::is_ascii_digit).count() <= 10
    });
    let text = Some(text.trim()).filter(|text| has_unit && small && text.len() <= 64)?;
    humantime::parse_duration(text).ok().map(|span| span.min(LONGEST))
}

/// Writes a duration so that [`parse_duration`] reads it back.
pub fn show_duration(span: Duration) -> String {
    humantime::format_duration(span).to_string().replace(' ', "")
}

/// Reads a size that has a unit. More than 1 GiB is 1 GiB.
fn parse_size(text: &str) -> Option<usize> {
    let text = text.trim();
    let size: ByteSize = text.ends_with(char::is_alphabetic).then(|| text.parse().ok())??;
    Some(size.min(ByteSize::gib(1)).as_u64() as usize)
}

/// Writes a size so that it is read back.
pub fn show_size(bytes: usize) -> String {
    match bytes {
        _ if bytes.is_multiple_of(1 << 20) => format!("{}MiB", bytes >> 20),
        _ if bytes.is_multiple_of(1 << 10) => format!("{}KiB", bytes >> 10),
        _ => format!("{bytes}B"),
    }
}

/// Whether `text` can name a backend or a rule: it goes into headers and metric names.
pub fn is_name(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.|:/".contains(&byte))
}

/// Reads a string or a number, and says what was expected of anything else.
struct Scalar<T> {
    expected: &'static str,
    from_text: fn(&str) -> Option<T>,
    from_number: fn(f64) -> Option<T>,
}

impl<T> Scalar<T> {
    fn number<E: de::Error>(self, number: f64) -> Result<T, E> {
        (self.from_number)(number)
            .ok_or_else(|| E::custom(format!("found {number}, expected {}", self.expected)))
    }
}

impl<T> Visitor<'_> for Scalar<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        (self.from_text)(text).ok_or_else(|| E::invalid_type(Unexpected::Str(text), &self))
    }

    /// Older YAML reads a bare `off` as `false`.
    fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
        let off = (self.from_text)(OFF).filter(|_| !value);
        off.ok_or_else(|| E::invalid_type(Unexpected::Bool(value), &self))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.number(number as f64)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.number(number as f64)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.number(number)
    }
}

macro_rules! scalar {
    ($name:ident($inner:ty), $expected:literal, $text:expr, $number:expr, $schema:tt) => {
        #[doc = $expected]
        #[derive(Clone, Copy, Debug)]
        pub struct $name(pub $inner);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let scalar = Scalar { expected: $expected, from_text: $text, from_number: $number };
                from.deserialize_any(scalar).map(Self)
            }
        }

        #[cfg(feature = "schema")]
        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

scalar!(
    Span(Duration), "a duration with a unit, such as \"1500ms\" or \"2s\"",
    parse_duration, |_| None,
    { "type": "string", "pattern": r"^\s*(\d+(\.\d+)?\s*[a-zµ]+\s*)+$" }
);
scalar!(
    Interval(Option<Duration>), "a duration with a unit, such as \"15s\", or \"off\"",
    |text| if text == OFF { Some(None) } else { parse_duration(text).map(Some) }, |_| None,
    { "type": ["string", "boolean"], "pattern": r"^(off|\s*(\d+(\.\d+)?\s*[a-zµ]+\s*)+)$" }
);
scalar!(
    HedgeTime(HedgeAfter), "a duration with a unit, such as \"2s\", \"auto\" or \"off\"",
    |text| match text {
        OFF => Some(HedgeAfter::Off),
        AUTO => Some(HedgeAfter::Auto),
        _ => parse_duration(text).map(HedgeAfter::Fixed),
    },
    |_| None,
    { "type": ["string", "boolean"], "pattern": r"^(off|auto|\s*(\d+(\.\d+)?\s*[a-zµ]+\s*)+)$" }
);
scalar!(
    Size(usize), "a size with a unit, such as \"32KiB\" or \"1MiB\"",
    parse_size, |_| None,
    { "type": "string", "pattern": r"^\s*\d+(\.\d+)?\s*[A-Za-z]+\s*$" }
);
// A protobuf Struct has only floats, and templates such as Helm's put numbers in quotes.
scalar!(
    Count(u32), "a whole number, 0 or more",
    |text| whole(decimal(text.trim())?), whole,
    { "type": ["integer", "string"], "minimum": 0, "pattern": r"^\s*\d+\s*$" }
);
scalar!(
    Number(f64), "a number, 0 or more",
    |text| decimal(text.trim()), |number| (number >= 0.0).then_some(number),
    { "type": ["number", "string"], "minimum": 0, "pattern": r"^\s*\d+(\.\d+)?\s*$" }
);

fn whole(number: f64) -> Option<u32> {
    Some(number as u32).filter(|&whole| f64::from(whole) == number)
}

/// The word for a path that is no LLM call.
pub const NO_DIALECT: &str = "none";

/// A dialect's name, or [`NO_DIALECT`].
#[derive(Clone, Copy, Debug)]
pub struct PathDialect(pub Option<Api>);

fn dialect_names() -> Vec<&'static str> {
    Api::ALL.iter().map(|api| api.as_str()).chain([NO_DIALECT]).collect()
}

impl<'de> Deserialize<'de> for PathDialect {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let word = String::deserialize(from)?;
        match Api::ALL.iter().find(|api| api.as_str() == word) {
            None if word != NO_DIALECT => {
                Err(de::Error::custom(unknown("value", &word, &dialect_names())))
            }
            api => Ok(Self(api.copied())),
        }
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for PathDialect {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Dialect".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "string", "enum": dialect_names() })
    }
}

/// The APIs of calls that make no text. A backend's `apis` has these beside the dialects.
pub const EMBEDDINGS: &str = "embeddings";
pub const RERANK: &str = "rerank";

/// A word of a backend's `apis`.
#[derive(Clone, Copy, Debug)]
pub struct ApiName(pub &'static str);

fn api_names() -> Vec<&'static str> {
    Api::ALL.iter().map(|api| api.as_str()).chain([EMBEDDINGS, RERANK]).collect()
}

impl<'de> Deserialize<'de> for ApiName {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (word, known) = (String::deserialize(from)?, api_names());
        let found = known.iter().copied().find(|name| *name == word);
        found.map(Self).ok_or_else(|| de::Error::custom(unknown("value", &word, &known)))
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for ApiName {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "ApiName".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "string", "enum": api_names() })
    }
}

/// A struct that must be written as an object: serde alone would fill it from a list too.
#[derive(Debug, Default)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(transparent, inline))]
pub struct Object<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Keys::<Self>(PhantomData))
    }
}

/// An object with keys of the user's choice, none of them twice.
#[derive(Debug, Default)]
pub struct Named<T>(pub Vec<(String, T)>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Named<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Keys::<Self>(PhantomData))
    }
}

#[cfg(feature = "schema")]
impl<T: schemars::JsonSchema> schemars::JsonSchema for Named<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        format!("Named{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        std::collections::BTreeMap::<String, T>::json_schema(generator)
    }
}

struct Keys<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Keys<Object<T>> {
    type Value = Object<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        T::deserialize(de::value::MapAccessDeserializer::new(map)).map(Object)
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Keys<Named<T>> {
    type Value = Named<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object keyed by name")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries: Vec<(String, T)> = Vec::new();
        while let Some((name, value)) = map.next_entry::<String, T>()? {
            // Sorted, because proxies reorder keys and the result must not depend on it.
            match entries.binary_search_by(|(known, _)| known.cmp(&name)) {
                Ok(_) => return Err(de::Error::custom(format!("`{name}` is given twice"))),
                Err(place) => entries.insert(place, (name, value)),
            }
        }
        Ok(Named(entries))
    }
}
