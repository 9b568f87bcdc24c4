//! AWS's binary event stream, in which Bedrock answers.
//!
//! A frame is a prelude (its own length, that of its headers, and a CRC-32 of those two), the
//! headers, a JSON payload, and a CRC-32 of all that. The headers say what kind of event it is.
//! In a `chunk` event the payload is `{"bytes":"..."}`, with the model's own JSON in base64.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use memchr::memchr2;

use super::dialects::bedrock;
use super::event::Event;
use super::framing::Mark;
use super::payload::Payload;
use super::shape::Head;

const PRELUDE: usize = 12;
const CHECKSUM: usize = 4;
/// Bedrock's headers take about 100 bytes. A multiple of four, so that it holds whole base64 groups.
const BUFFER: usize = 256;
const STRING_HEADER: u8 = 7;
const BYTES_KEY: &[u8] = b"\"bytes\"";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Prelude,
    Headers,
    Payload,
    Checksum,
}

/// How far the payload of a `chunk` event has been read.
#[derive(Clone, Copy)]
enum Chunk {
    /// This much of [`BYTES_KEY`] has just been read.
    Key(usize),
    BeforeValue,
    InValue,
    AfterValue,
}

pub struct Frames {
    part: Part,
    /// How many bytes of that part are still to come.
    left: usize,
    payload_len: usize,
    /// The prelude, the start of the headers, or base64 that is not yet decoded.
    buffer: Head<BUFFER>,
    /// The type of the event or the exception.
    name: Head<40>,
    is_exception: bool,
    /// Set while a `chunk` event is being read.
    chunk: Option<Chunk>,
}

impl Default for Frames {
    fn default() -> Self {
        Self {
            part: Part::Prelude,
            left: PRELUDE,
            payload_len: 0,
            buffer: Head::default(),
            name: Head::default(),
            is_exception: false,
            chunk: None,
        }
    }
}

impl Frames {
    /// Reads some of `rest`, and says how much.
    pub fn step(&mut self, rest: &[u8], payload: &mut Payload) -> (usize, Mark) {
        let piece = rest.get(..self.left).unwrap_or(rest);
        self.left -= piece.len();
        match (self.part, self.chunk) {
            (Part::Prelude | Part::Headers, _) => self.buffer.push(piece),
            (Part::Payload, Some(chunk)) => {
                self.chunk = Some(self.read_chunk(chunk, piece, payload))
            }
            (Part::Payload, None) => payload.push(piece, 0),
            (Part::Checksum, _) => {}
        }
        (piece.len(), if self.left == 0 { self.end_part() } else { Mark::Inside })
    }

    fn end_part(&mut self) -> Mark {
        (self.part, self.left) = match self.part {
            Part::Prelude => {
                let Some((headers, payload)) = lengths(self.buffer.bytes()) else {
                    return Mark::Lost;
                };
                self.payload_len = payload;
                (Part::Headers, headers)
            }
            Part::Headers => {
                self.read_headers();
                (Part::Payload, self.payload_len)
            }
            Part::Payload => (Part::Checksum, CHECKSUM),
            // The client checks it, and raises if it is wrong.
            Part::Checksum => (Part::Prelude, PRELUDE),
        };
        self.buffer.clear();
        if self.part == Part::Prelude { Mark::EventEnd } else { Mark::Inside }
    }

    fn read_headers(&mut self) {
        self.name.clear();
        self.is_exception = false;
        let mut rest = self.buffer.bytes();
        while let Some((name, value, after)) = header(rest) {
            rest = after;
            match name {
                b":message-type" => self.is_exception = value != b"event",
                b":event-type" | b":exception-type" | b":error-code" => self.name.push(value),
                _ => {}
            }
        }
        self.chunk = (self.name.bytes() == b"chunk").then_some(Chunk::Key(0));
    }

    fn read_chunk(&mut self, mut chunk: Chunk, mut rest: &[u8], payload: &mut Payload) -> Chunk {
        while let [byte, after @ ..] = rest {
            (chunk, rest) = match (chunk, byte) {
                (Chunk::Key(read), _) if BYTES_KEY.get(read) == Some(byte) => {
                    let is_whole = read + 1 == BYTES_KEY.len();
                    (if is_whole { Chunk::BeforeValue } else { Chunk::Key(read + 1) }, after)
                }
                (Chunk::Key(_), _) => (Chunk::Key(0), after),
                (Chunk::BeforeValue, b'"') => (Chunk::InValue, after),
                // JSON may write a slash as `\/`.
                (Chunk::BeforeValue, _) | (Chunk::InValue, b'\\') => (chunk, after),
                (Chunk::InValue, b'"') => {
                    self.decode(payload);
                    (Chunk::AfterValue, after)
                }
                (Chunk::InValue, _) => (chunk, self.buffer_base64(rest, payload)),
                (Chunk::AfterValue, _) => break,
            };
        }
        chunk
    }

    /// Takes base64 from the start of `text`, and gives what is left.
    fn buffer_base64<'a>(&mut self, text: &'a [u8], payload: &mut Payload) -> &'a [u8] {
        let fitting = text.get(..BUFFER.saturating_sub(self.buffer.len())).unwrap_or(text);
        let len = memchr2(b'"', b'\\', fitting).unwrap_or(fitting.len());
        let (taken, rest) = text.split_at_checked(len).unwrap_or((text, &[]));
        self.buffer.push(taken);
        if self.buffer.len() >= BUFFER {
            self.decode(payload);
        }
        rest
    }

    fn decode(&mut self, payload: &mut Payload) {
        let mut decoded = [0; BUFFER];
        // What is not base64 is left out, so the event is not JSON and counts as any such event does.
        let len = STANDARD.decode_slice(self.buffer.bytes(), &mut decoded).unwrap_or(0);
        payload.push(decoded.get(..len).unwrap_or_default(), 0);
        self.buffer.clear();
    }

    /// Adds what the headers said to the event that has just ended.
    pub fn amend(&self, event: &mut Event) {
        if self.is_exception {
            event.failed = true;
            event.hints.read_code(self.name.bytes());
        } else {
            bedrock::converse_event(event, self.name.bytes());
        }
    }
}

/// The lengths of a frame's headers and of its payload, if `prelude` is a sound one.
fn lengths(prelude: &[u8]) -> Option<(usize, usize)> {
    let &[total, headers, checksum] = prelude.as_chunks().0 else { return None };
    if crc32fast::hash(prelude.get(..8)?) != u32::from_be_bytes(checksum) {
        return None;
    }
    let [total, headers] = [total, headers].map(|len| u32::from_be_bytes(len) as usize);
    Some((headers, total.checked_sub(PRELUDE + CHECKSUM)?.checked_sub(headers)?))
}

/// The name and the value of the header that `bytes` begin with, and what follows it.
fn header(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (name_len, rest) = bytes.split_first()?;
    let (name, rest) = rest.split_at_checked((*name_len).into())?;
    let (value_len, rest) = match rest.split_first()? {
        // True, false, a byte, a short, an integer, a long or a time, bytes or a string, a UUID.
        (0 | 1, rest) => (0, rest),
        (2, rest) => (1, rest),
        (3, rest) => (2, rest),
        (4, rest) => (4, rest),
        (5 | 8, rest) => (8, rest),
        (6 | &STRING_HEADER, [high, low, rest @ ..]) => (u16::from_be_bytes([*high, *low]), rest),
        (9, rest) => (16, rest),
        _ => return None,
    };
    let (value, rest) = rest.split_at_checked(value_len.into())?;
    Some((name, value, rest))
}

/// The frame of an exception of the type `name`.
pub fn exception(name: &str, payload: &str) -> Vec<u8> {
    let mut headers = Vec::new();
    for (name, value) in [
        (":exception-type", name),
        (":content-type", "application/json"),
        (":message-type", "exception"),
    ] {
        headers.push(name.len() as u8);
        headers.extend_from_slice(name.as_bytes());
        headers.push(STRING_HEADER);
        headers.extend_from_slice(&(value.len() as u16).to_be_bytes());
        headers.extend_from_slice(value.as_bytes());
    }
    let total = PRELUDE + headers.len() + payload.len() + CHECKSUM;
    let mut frame = [total, headers.len()].map(|len| (len as u32).to_be_bytes()).concat();
    frame.extend_from_slice(&crc32fast::hash(&frame).to_be_bytes());
    frame.extend_from_slice(&headers);
    frame.extend_from_slice(payload.as_bytes());
    frame.extend_from_slice(&crc32fast::hash(&frame).to_be_bytes());
    frame
}
