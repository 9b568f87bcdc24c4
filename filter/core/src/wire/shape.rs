//! A static description of the parts of a JSON document that matter, and of what to do with each.

use core::ops::Range;

/// What the scanner found at a place that a [`Shape`] names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Json<'a> {
    Null,
    Bool(bool),
    Number(f64),
    /// A string: its first bytes and its length, both with escapes decoded.
    Text {
        head: &'a [u8],
        len: usize,
    },
    /// A string has ended that was handed over [in pieces](Shape::reads_text).
    TextEnd,
    /// An array begins. Its elements follow, each as if it stood in the array's place.
    List,
    /// An object begins.
    Open,
    /// An object ends.
    Close {
        empty: bool,
    },
    /// A bare word that JSON lacks, such as the `NaN` that Python writes.
    Other,
}

/// A finding and where it lies in the input.
#[derive(Clone, Debug)]
pub struct Value<'a> {
    pub json: Json<'a>,
    pub span: Range<usize>,
}

impl<'a> Value<'a> {
    /// The start of a string; empty for anything else.
    pub fn word(&self) -> &'a [u8] {
        match self.json {
            Json::Text { head, .. } => head,
            _ => &[],
        }
    }

    pub fn number(&self) -> Option<f64> {
        match self.json {
            Json::Number(number) if number >= 0.0 => Some(number),
            _ => None,
        }
    }

    pub fn count(&self) -> Option<u64> {
        self.number().map(|number| number as u64)
    }

    pub fn is_true(&self) -> bool {
        matches!(self.json, Json::Bool(true))
    }

    /// Where it lies, unless it is an object or an array.
    pub fn scalar_span(&self) -> Option<Range<usize>> {
        match self.json {
            Json::TextEnd | Json::List | Json::Open | Json::Close { .. } => None,
            _ => Some(self.span.clone()),
        }
    }

    pub fn is_empty_text(&self) -> bool {
        matches!(self.json, Json::Text { len: 0, .. })
    }

    /// Whether it is a string or the end of an object, and has something in it.
    pub fn has_content(&self) -> bool {
        matches!(self.json, Json::Text { len: 1.., .. } | Json::Close { empty: false })
    }

    pub fn closes(&self) -> bool {
        matches!(self.json, Json::Close { .. })
    }
}

pub type Handler<T> = fn(&mut T, &Value<'_>);

/// What a scanner reports to, besides the handlers of its shapes.
pub trait Sink {
    /// A piece of a value, other than null, that no shape has a use for or knows to ignore.
    fn unnamed(&mut self, bytes: &[u8]);
}

/// One place in a document. Whatever no shape names is skipped without being parsed.
pub struct Shape<T: 'static> {
    keys: &'static [(&'static str, &'static Shape<T>)],
    more_keys: Option<&'static Shape<T>>,
    pub handler: Option<Handler<T>>,
    pub on_key: Option<fn(&mut T)>,
    pub on_text: Option<fn(&mut T, &[u8])>,
    pub ignores_other_keys: bool,
}

/// A place with keys of interest.
pub const fn object<T>(keys: &'static [(&'static str, &'static Shape<T>)]) -> Shape<T> {
    Shape {
        keys,
        more_keys: None,
        handler: None,
        on_key: None,
        on_text: None,
        ignores_other_keys: false,
    }
}

/// A place whose own value is of interest.
pub const fn leaf<T>(handler: Handler<T>) -> Shape<T> {
    object(&[]).on(handler)
}

/// A place that is known to mean nothing: it is skipped, and not even [`Sink::unnamed`] sees it.
pub const fn ignored<T>() -> Shape<T> {
    object(&[]).only()
}

impl<T> Shape<T> {
    /// Treats every key that it does not name as [`ignored`].
    pub const fn only(self) -> Self {
        Self { ignores_other_keys: true, ..self }
    }

    /// Also reports that the place's key is there. Unlike a handler, this lets a long string be skipped.
    pub const fn when_present(self, on_key: fn(&mut T)) -> Self {
        Self { on_key: Some(on_key), ..self }
    }

    /// Hands a string in this place to `on_text` in pieces, as it is written and with its closing
    /// quote. That is as fast as skipping it. The handler sees only where the string ends.
    pub const fn reads_text(self, on_text: fn(&mut T, &[u8])) -> Self {
        Self { on_text: Some(on_text), ..self }
    }

    pub fn is_ignored(&self) -> bool {
        self.ignores_other_keys
            && self.keys.is_empty()
            && self.more_keys.is_none()
            && self.handler.is_none()
            && self.on_text.is_none()
    }

    /// Also reports the place's own value.
    pub const fn on(self, handler: Handler<T>) -> Self {
        Self { handler: Some(handler), ..self }
    }

    /// Also has the keys of `other`.
    pub const fn and(self, other: &'static Self) -> Self {
        Self { more_keys: Some(other), ..self }
    }

    pub fn child(&self, key: &[u8]) -> Option<&'static Self> {
        // Most keys of the right length differ in their first byte, which spares a call to memcmp.
        let is_key =
            |name: &[u8]| name.len() == key.len() && name.first() == key.first() && name == key;
        match self.keys.iter().find(|(name, _)| is_key(name.as_bytes())) {
            Some((_, shape)) => Some(shape),
            None => self.more_keys?.child(key),
        }
    }
}

/// The first `N` bytes of a text that arrives in pieces, and its whole length.
#[derive(Clone, Copy)]
pub struct Head<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

impl<const N: usize> Default for Head<N> {
    fn default() -> Self {
        Self { bytes: [0; N], len: 0 }
    }
}

impl<const N: usize> Head<N> {
    pub fn push(&mut self, piece: &[u8]) {
        for (slot, byte) in self.bytes.iter_mut().skip(self.len).zip(piece) {
            *slot = *byte;
        }
        self.len = self.len.saturating_add(piece.len());
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or(&self.bytes)
    }

    pub fn len(&self) -> usize {
        self.len
    }
}
