//! Where events begin and end: server-sent events, lines of JSON, and Gemini's JSON array.
//! Bedrock's binary framing is in `frames`.

use memchr::{memchr, memchr2};

use super::frames::Frames;
use super::payload::Payload;
use super::shape::Head;

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";
const FIELD_NAMES: [&[u8]; 5] = [b"data", b"event", b"id", b"retry", b"error"];

/// Where a step through the input has led.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    Inside,
    /// Between events, where one of our own could go.
    Between,
    EventEnd,
    /// The framing itself says that no event follows.
    StreamEnd,
    /// Inside a line that this framing has no use for.
    Stray,
    /// The input is not in this framing.
    Lost,
}

pub enum Framing {
    Sse(Sse),
    Lines,
    Array(Array),
    Frames(Box<Frames>),
}

impl Framing {
    /// Reads some of `rest`, which lies at `offset` in its chunk, and says how much.
    pub fn step(&mut self, rest: &[u8], offset: usize, payload: &mut Payload) -> (usize, Mark) {
        match self {
            Self::Sse(sse) => sse.step(rest, offset, payload),
            Self::Array(array) => array.step(rest, offset, payload),
            Self::Frames(frames) => frames.step(rest, payload),
            Self::Lines => {
                let end = memchr(b'\n', rest);
                payload.push(rest.get(..end.unwrap_or(rest.len())).unwrap_or(rest), offset);
                match end {
                    Some(0) => (1, Mark::EventEnd),
                    _ if payload.is_broken() => (end.unwrap_or(rest.len()), Mark::Stray),
                    Some(end) => (end + 1, Mark::EventEnd),
                    None => (rest.len(), Mark::Inside),
                }
            }
        }
    }

    /// Whether, between events, a repeat of an earlier event's bytes means the same again.
    pub fn allows_repeats(&self) -> bool {
        match self {
            Self::Sse(sse) => !sse.after_cr,
            Self::Lines => true,
            Self::Array(_) | Self::Frames(_) => false,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Field {
    /// The line's field name is still being read.
    #[default]
    Unread,
    Data,
    Name,
    Comment,
    Other,
    /// JSON with no `data:` before it, as Gemini sends its errors. It lasts until its object ends.
    Bare,
}

/// Server-sent events, as the HTML standard defines them.
#[derive(Default)]
pub struct Sse {
    field: Field,
    field_name: Head<9>,
    after_colon: bool,
    after_cr: bool,
    past_first_line: bool,
    in_event: bool,
    has_data: bool,
}

impl Sse {
    fn step(&mut self, rest: &[u8], offset: usize, payload: &mut Payload) -> (usize, Mark) {
        let after_cr = core::mem::take(&mut self.after_cr);
        let after_colon = core::mem::take(&mut self.after_colon);
        let used = match rest {
            [b'\n', ..] if after_cr => return (1, self.between_lines()),
            [b'\r', b'\n', ..] => return (2, self.end_line(offset, payload)),
            [end @ (b'\r' | b'\n'), ..] => {
                self.after_cr = *end == b'\r';
                return (1, self.end_line(offset, payload));
            }
            [b' ', ..] if after_colon => 1,
            // Nearly every line begins so, and need not be read letter by letter.
            [b'd', b'a', b't', b'a', b':', ..]
                if self.field == Field::Unread && self.field_name.len() == 0 =>
            {
                self.field_name.push(b"data");
                b"data".len()
            }
            [b'{', ..]
                if self.field == Field::Unread
                    && !self.has_data
                    && self.field_name().is_empty() =>
            {
                (self.field, self.in_event, self.has_data) = (Field::Bare, true, true);
                0
            }
            [b':', ..] if self.field == Field::Unread => {
                self.begin_field(offset, payload);
                self.after_colon = true;
                1
            }
            [byte, ..] if self.field == Field::Unread => {
                self.field_name.push(&[*byte]);
                if !byte.is_ascii_whitespace() && !self.may_be_known_field() {
                    (self.field, self.in_event) = (Field::Other, true);
                    return (1, Mark::Stray);
                }
                1
            }
            _ => {
                let value =
                    rest.get(..memchr2(b'\r', b'\n', rest).unwrap_or(rest.len())).unwrap_or(rest);
                match self.field {
                    Field::Data | Field::Bare => payload.push(value, offset),
                    Field::Name => payload.name().push(value),
                    Field::Unread | Field::Comment | Field::Other => {}
                }
                value.len()
            }
        };
        (used, Mark::Inside)
    }

    fn field_name(&self) -> &[u8] {
        let name = self.field_name.bytes();
        name.strip_prefix(BYTE_ORDER_MARK).filter(|_| !self.past_first_line).unwrap_or(name)
    }

    fn may_be_known_field(&self) -> bool {
        let name = self.field_name();
        FIELD_NAMES.iter().any(|known| known.starts_with(name)) || BYTE_ORDER_MARK.starts_with(name)
    }

    fn begin_field(&mut self, offset: usize, payload: &mut Payload) {
        self.field = match self.field_name() {
            b"" => Field::Comment,
            b"data" => Field::Data,
            b"event" => {
                payload.name().clear();
                Field::Name
            }
            // Older llama.cpp servers send their errors in a field of this name.
            b"error" => {
                payload.name().clear();
                payload.name().push(b"error");
                Field::Data
            }
            _ => Field::Other,
        };
        self.in_event |= self.field != Field::Comment;
        if self.field == Field::Data && core::mem::replace(&mut self.has_data, true) {
            payload.push(b"\n", offset);
        }
    }

    fn end_line(&mut self, offset: usize, payload: &mut Payload) -> Mark {
        let ends_event = match self.field {
            Field::Unread if self.field_name().is_empty() => true,
            Field::Unread => {
                self.begin_field(offset, payload);
                false
            }
            Field::Bare => payload.is_settled(),
            Field::Data | Field::Name | Field::Comment | Field::Other => false,
        };
        self.past_first_line = true;
        self.field_name.clear();
        if ends_event || self.field != Field::Bare {
            self.field = Field::Unread;
        }
        if ends_event && self.in_event {
            (self.in_event, self.has_data) = (false, false);
            return Mark::EventEnd;
        }
        self.between_lines()
    }

    fn between_lines(&self) -> Mark {
        if self.in_event { Mark::Inside } else { Mark::Between }
    }
}

/// One JSON array whose elements are the events. What separates two belongs to the second.
#[derive(Default)]
pub struct Array {
    opened: bool,
    closed: bool,
    in_element: bool,
    has_elements: bool,
}

impl Array {
    fn step(&mut self, rest: &[u8], offset: usize, payload: &mut Payload) -> (usize, Mark) {
        if self.in_element {
            let used = payload.push_object(rest, offset);
            if payload.is_whole_object() {
                (self.in_element, self.has_elements) = (false, true);
                // An object that no array holds is the whole body.
                self.closed = !self.opened;
                return (used, Mark::EventEnd);
            }
            return (used, if payload.is_broken() { Mark::Lost } else { Mark::Inside });
        }
        match rest.first() {
            _ if self.closed => return (rest.len(), Mark::StreamEnd),
            Some(b'{') => {
                self.in_element = true;
                return (0, Mark::Inside);
            }
            Some(b']') if self.opened => {
                self.closed = true;
                return (1, Mark::StreamEnd);
            }
            Some(b'[') if !self.opened => self.opened = true,
            Some(b',' | b' ' | b'\t' | b'\r' | b'\n' | 0xEF | 0xBB | 0xBF) => {}
            _ => return (1, Mark::Lost),
        }
        (1, Mark::Inside)
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// The bytes that add `element` as the last one.
    pub fn ending_with(&self, element: &str) -> String {
        format!("{}{element}\n]", if self.has_elements { ",\r\n" } else { "[" })
    }
}
