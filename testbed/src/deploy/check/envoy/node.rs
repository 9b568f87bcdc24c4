//! Reads protobuf JSON, in which one message has many spellings.

use std::time::Duration;

use serde_json::Value;

/// A place in Envoy's configuration. A missing one reads as empty.
#[derive(Clone, Copy, Debug)]
pub struct Node<'a>(pub &'a Value);

impl<'a> Node<'a> {
    pub const MISSING: Self = Node(&Value::Null);

    /// The field at a dotted path. Each name may also be in camelCase.
    pub fn at(self, path: &str) -> Self {
        path.split('.').fold(self, |node, name| {
            Self(node.0.get(name).or_else(|| node.0.get(camel_case(name))).unwrap_or(&Value::Null))
        })
    }

    pub fn exists(self) -> bool {
        !self.0.is_null()
    }

    pub fn or(self, other: Self) -> Self {
        if self.exists() { self } else { other }
    }

    /// The items of a repeated field. Envoy takes a lone value for a list of one.
    pub fn list(self, path: &str) -> impl Iterator<Item = Node<'a>> + Clone + use<'a> {
        let items = match self.at(path).0 {
            Value::Array(items) => items.as_slice(),
            Value::Null => &[],
            lone => std::slice::from_ref(lone),
        };
        items.iter().map(Node)
    }

    pub fn text(self) -> &'a str {
        self.0.as_str().unwrap_or_default()
    }

    /// Compares a header name or an enum's value.
    pub fn is(self, word: &str) -> bool {
        self.text().eq_ignore_ascii_case(word)
    }

    pub fn is_true(self) -> bool {
        self.unwrapped().0 == true || self.is("true")
    }

    pub fn number(self) -> Option<u64> {
        let node = self.unwrapped();
        let number = node.0.as_f64().or_else(|| node.text().parse().ok())?;
        Some(number as u64)
    }

    pub fn duration(self) -> Option<Duration> {
        if self.0.is_object() {
            let part = |name| self.at(name).number().unwrap_or(0);
            let nanos = Duration::from_nanos(part("nanos"));
            return Some(Duration::from_secs(part("seconds")).saturating_add(nanos));
        }
        Duration::try_from_secs_f64(self.text().strip_suffix('s')?.parse().ok()?).ok()
    }

    fn unwrapped(self) -> Self {
        self.at("value").or(self)
    }

    /// The type's URL and the fields of an `Any`, also where a `TypedStruct` stands for it.
    pub fn unpack(self) -> (&'a str, Self) {
        match self.0["@type"].as_str().unwrap_or_default() {
            url if url.ends_with(".TypedStruct") => (self.at("type_url").text(), self.at("value")),
            url => (url, self),
        }
    }

    /// The settings of an extension, if their type ends with `message`.
    pub fn extension(self, message: &str) -> Option<Self> {
        let (url, fields) = self.at("typed_config").unpack();
        url.ends_with(message).then_some(fields)
    }

    /// Whether `text` is anywhere inside, in any case.
    pub fn mentions(self, text: &str) -> bool {
        self.0.to_string().to_lowercase().contains(&text.to_lowercase())
    }
}

pub fn camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let mut camel = words.next().unwrap_or_default().to_owned();
    for word in words {
        let mut letters = word.chars();
        camel.extend(letters.next().map(|first| first.to_ascii_uppercase()));
        camel.extend(letters);
    }
    camel
}
