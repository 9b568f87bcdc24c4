//! A JSON scanner that is fed bytes, can stop anywhere, and has a fixed size.
//!
//! It parses the places that a [`Shape`] names. Elsewhere it only matches quotes and counts
//! brackets, so it accepts some documents that a parser would not: judging them is the job of the
//! client and the backend.

use memchr::memchr2;

use super::shape::{Head, Json, Shape, Sink, Value};
use super::strings::{self, Skipped};

/// Containers nested deeper than this are skipped, whatever their shape.
const MAX_DEPTH: usize = 12;
/// Enough for a model's name, and for the telling part of an error message.
const HEAD: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Start,
    FirstKey,
    Key,
    Colon,
    FirstElement,
    Value,
    AfterValue,
    /// In a key, or in a string that has a handler.
    Text,
    Escape,
    Hex {
        digits: u8,
        unit: u16,
    },
    Word,
    SkipContainer,
    SkipText,
    SkipEscape,
    Done,
    Broken,
}

/// Scans one JSON object.
pub struct Scanner<T: 'static> {
    state: State,
    /// The open containers that have a shape, and whether each is an array.
    open: [(&'static Shape<T>, bool); MAX_DEPTH],
    depth: usize,
    /// How many containers without a shape are open inside those.
    skipped: usize,
    /// The shape of the value that comes next or is being read.
    shape: Option<&'static Shape<T>>,
    /// That value goes to [`Sink::unnamed`].
    unnamed: bool,
    in_key: bool,
    start: usize,
    text: Head<HEAD>,
    high_surrogate: u16,
}

impl<T: Sink> Scanner<T> {
    pub fn new(root: &'static Shape<T>) -> Self {
        Self {
            state: State::Start,
            open: [(root, false); MAX_DEPTH],
            depth: 0,
            skipped: 0,
            shape: Some(root),
            unnamed: false,
            in_key: false,
            start: 0,
            text: Head::default(),
            high_surrogate: 0,
        }
    }

    /// Gets ready for the next object.
    pub fn reset(&mut self) {
        let [(root, _), ..] = self.open;
        (self.state, self.depth, self.skipped, self.shape) = (State::Start, 0, 0, Some(root));
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    pub fn is_broken(&self) -> bool {
        self.state == State::Broken
    }

    /// Scans `bytes`, which lie at `offset` in the input. Only white space may follow the object.
    /// Whatever comes after a fault goes to [`Sink::unnamed`].
    pub fn push(&mut self, bytes: &[u8], offset: usize, sink: &mut T) {
        let used = self.push_object(bytes, offset, sink);
        let mut rest = bytes.get(used..).unwrap_or_default();
        if self.is_done() {
            rest = rest.trim_ascii_start();
        }
        if !rest.is_empty() {
            self.state = State::Broken;
            sink.unnamed(rest);
        }
    }

    /// Scans up to the object's end or first fault, and returns how many bytes that took.
    pub fn push_object(&mut self, bytes: &[u8], offset: usize, sink: &mut T) -> usize {
        let mut used = 0;
        while let Some(rest @ &[byte, ..]) = bytes.get(used..) {
            let at = offset.saturating_add(used);
            used += match self.state {
                State::Done | State::Broken => break,
                State::Text => self.text(rest, at, sink),
                State::Word => self.word(rest, at, sink),
                State::SkipText | State::SkipContainer | State::SkipEscape => {
                    self.skip(rest, at, sink)
                }
                State::Escape => self.escape(byte),
                State::Hex { digits, unit } => self.hex(byte, digits, unit),
                _ if byte.is_ascii_whitespace() => 1,
                _ => self.structure(byte, at, sink),
            };
        }
        used
    }

    /// Takes one byte and moves to `state`.
    fn enter(&mut self, state: State) -> usize {
        self.state = state;
        1
    }

    fn structure(&mut self, byte: u8, at: usize, sink: &mut T) -> usize {
        let parent = self.depth.checked_sub(1).and_then(|top| self.open.get(top)).copied();
        let state = match (self.state, byte, parent) {
            // A byte-order mark, which many servers accept.
            (State::Start, 0xEF | 0xBB | 0xBF, _) => State::Start,
            (State::Start, b'{', _) | (State::Value | State::FirstElement, b'{' | b'[', _) => {
                self.open(byte == b'[', at, sink)
            }
            (State::FirstKey | State::Key, b'"', _) => self.begin_text(true, at),
            (State::Colon, b':', _) => State::Value,
            (State::AfterValue, b',', Some((_, false))) => State::Key,
            (State::AfterValue, b',', Some((shape, true))) => {
                self.shape = Some(shape);
                State::Value
            }
            (State::FirstKey | State::AfterValue, b'}', Some((shape, false))) => {
                self.shape = Some(shape);
                self.start = at;
                self.report(Json::Close { empty: self.state == State::FirstKey }, at, 1, sink);
                self.close()
            }
            (State::FirstElement | State::AfterValue, b']', Some((_, true))) => self.close(),
            (State::Value | State::FirstElement, b'"', _) => match self.shape {
                Some(Shape { handler: Some(_), on_text: None, .. }) => self.begin_text(false, at),
                _ => State::SkipText,
            },
            (State::Value | State::FirstElement, _, _) if is_word(byte) => {
                self.text.clear();
                self.unnamed &= byte != b'n';
                (self.state, self.start) = (State::Word, at);
                return 0;
            }
            _ => {
                self.state = State::Broken;
                return 0;
            }
        };
        self.enter(state)
    }

    fn open(&mut self, is_array: bool, at: usize, sink: &mut T) -> State {
        let (Some(shape), Some(slot)) = (self.shape, self.open.get_mut(self.depth)) else {
            self.skipped = 1;
            return State::SkipContainer;
        };
        *slot = (shape, is_array);
        self.depth += 1;
        self.start = at;
        self.report(if is_array { Json::List } else { Json::Open }, at, 1, sink);
        if is_array { State::FirstElement } else { State::FirstKey }
    }

    fn close(&mut self) -> State {
        self.depth = self.depth.saturating_sub(1);
        if self.depth == 0 { State::Done } else { State::AfterValue }
    }

    /// Reports the current value, which ends `ahead` bytes after `at`.
    fn report(&self, json: Json<'_>, at: usize, ahead: usize, sink: &mut T) {
        if let Some(handler) = self.shape.and_then(|shape| shape.handler) {
            handler(sink, &Value { json, span: self.start..at.saturating_add(ahead) });
        }
    }

    fn begin_text(&mut self, is_key: bool, at: usize) -> State {
        self.text.clear();
        (self.in_key, self.start, self.high_surrogate) = (is_key, at, 0);
        State::Text
    }

    fn text(&mut self, rest: &[u8], at: usize, sink: &mut T) -> usize {
        let stop = memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
        let (plain, after) = rest.split_at_checked(stop).unwrap_or((rest, &[]));
        // Nearly every key is whole and has no escape, and then needs no copy.
        if self.in_key && self.text.len() == 0 && matches!(after, [b'"', b':', ..]) {
            return stop + self.end_key(self.child(plain), sink) + self.enter(State::Value);
        }
        self.text.push(plain);
        self.state = match after.first() {
            None => return stop,
            Some(b'\\') => State::Escape,
            Some(_) if self.in_key => {
                return stop + self.end_key(self.child(self.text.bytes()), sink);
            }
            Some(_) => {
                let text = Json::Text { head: self.text.bytes(), len: self.text.len() };
                self.report(text, at, stop + 1, sink);
                State::AfterValue
            }
        };
        stop + 1
    }

    fn parent(&self) -> Option<&'static Shape<T>> {
        self.open.get(self.depth.wrapping_sub(1)).map(|(shape, _)| *shape)
    }

    fn child(&self, key: &[u8]) -> Option<&'static Shape<T>> {
        self.parent()?.child(key)
    }

    /// Takes a key's closing quote. `shape` is that of its value, if the parent names the key.
    fn end_key(&mut self, shape: Option<&'static Shape<T>>, sink: &mut T) -> usize {
        (self.shape, self.unnamed) = match shape {
            None => (None, self.parent().is_some_and(|parent| !parent.ignores_other_keys)),
            Some(shape) => {
                if let Some(on_key) = shape.on_key {
                    on_key(sink);
                }
                // A new kind of event may have a string or a number where known kinds have an object.
                let unnamed = shape.handler.is_none() && !shape.ignores_other_keys;
                (if shape.is_ignored() { None } else { Some(shape) }, unnamed)
            }
        };
        self.enter(State::Colon)
    }

    fn escape(&mut self, byte: u8) -> usize {
        let state = match unescape(byte) {
            Some(plain) => {
                self.text.push(&[plain]);
                State::Text
            }
            None if byte == b'u' => State::Hex { digits: 0, unit: 0 },
            None => State::Broken,
        };
        self.enter(state)
    }

    fn hex(&mut self, byte: u8, digits: u8, unit: u16) -> usize {
        let Some(digit) = char::from(byte).to_digit(16) else { return self.enter(State::Broken) };
        let unit = unit << 4 | digit as u16;
        if digits < 3 {
            return self.enter(State::Hex { digits: digits + 1, unit });
        }
        let high = core::mem::take(&mut self.high_surrogate);
        if (0xD800..0xDC00).contains(&unit) {
            self.high_surrogate = unit;
        } else if let Some(decoded) = char::decode_utf16([high, unit]).last() {
            let decoded = decoded.unwrap_or(char::REPLACEMENT_CHARACTER);
            self.text.push(decoded.encode_utf8(&mut [0; 4]).as_bytes());
        }
        self.enter(State::Text)
    }

    fn word(&mut self, rest: &[u8], at: usize, sink: &mut T) -> usize {
        let len = rest.iter().position(|byte| !is_word(*byte)).unwrap_or(rest.len());
        let wanted = self.shape.is_some_and(|shape| shape.handler.is_some());
        if wanted {
            self.text.push(rest.get(..len).unwrap_or(rest));
        } else if self.unnamed {
            sink.unnamed(rest.get(..len).unwrap_or(rest));
        }
        if len < rest.len() {
            self.state = State::AfterValue;
            if wanted {
                self.report(parse_word(&self.text), at, len, sink);
            }
        }
        len
    }

    fn skip(&mut self, rest: &[u8], at: usize, sink: &mut T) -> usize {
        let on_text = self.shape.filter(|_| self.skipped == 0).and_then(|shape| shape.on_text);
        let used = match self.state {
            State::SkipText => self.skip_text(rest),
            State::SkipContainer => self.skip_container(rest),
            _ => self.enter(State::SkipText),
        };
        if let Some(on_text) = on_text {
            on_text(sink, rest.get(..used).unwrap_or(rest));
            if self.state == State::AfterValue && rest.get(used.wrapping_sub(1)) == Some(&b'"') {
                self.report(Json::TextEnd, at, used, sink);
            }
        } else if self.unnamed {
            sink.unnamed(rest.get(..used).unwrap_or(rest));
        }
        used
    }

    fn skip_text(&mut self, rest: &[u8]) -> usize {
        let (used, state) = match strings::skip(rest) {
            Skipped::Open { escaping: true } => (rest.len(), State::SkipEscape),
            Skipped::Open { escaping: false } => (rest.len(), State::SkipText),
            Skipped::Closed(quote) if self.skipped > 0 => (quote + 1, State::SkipContainer),
            Skipped::Closed(quote) => (quote + 1, State::AfterValue),
        };
        self.state = state;
        used
    }

    fn skip_container(&mut self, rest: &[u8]) -> usize {
        for (index, byte) in rest.iter().enumerate() {
            match byte {
                b'"' => return index + self.enter(State::SkipText),
                b'{' | b'[' => self.skipped = self.skipped.saturating_add(1),
                b'}' | b']' => {
                    self.skipped = self.skipped.saturating_sub(1);
                    if self.skipped == 0 {
                        return index + self.enter(State::AfterValue);
                    }
                }
                _ => {}
            }
        }
        rest.len()
    }
}

/// The byte that a two-byte escape stands for.
pub fn unescape(byte: u8) -> Option<u8> {
    match byte {
        b'"' | b'\\' | b'/' => Some(byte),
        b'b' => Some(0x08),
        b'f' => Some(0x0C),
        b'n' => Some(b'\n'),
        b'r' => Some(b'\r'),
        b't' => Some(b'\t'),
        _ => None,
    }
}

/// The plain whole number at the start of `input`, and what follows it. It is exact as a float.
pub fn whole_number(input: &[u8]) -> Option<(u64, &[u8])> {
    let len = input.iter().take(15).take_while(|byte| byte.is_ascii_digit()).count();
    let (digits, rest) = input.split_at_checked(len)?;
    let value = digits.iter().fold(0, |value, digit| value * 10 + u64::from(digit - b'0'));
    matches!(digits, [_] | [b'1'..=b'9', ..]).then_some((value, rest))
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.')
}

fn parse_word(word: &Head<HEAD>) -> Json<'static> {
    match word.bytes() {
        b"null" => Json::Null,
        b"true" => Json::Bool(true),
        b"false" => Json::Bool(false),
        _ if word.len() > HEAD => Json::Other,
        digits => match whole_number(digits) {
            Some((number, [])) => Json::Number(number as f64),
            _ => serde_json::from_slice(digits).map_or(Json::Other, Json::Number),
        },
    }
}
