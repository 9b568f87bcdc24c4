//! The event that is being read, whatever its framing.

use super::digest::Digest;
use super::event::{Event, is_keep_alive};
use super::json::Scanner;
use super::shape::{Head, Shape};

pub struct Payload {
    shape: &'static Shape<Event>,
    /// `None` while it rests, between two events.
    parser: Option<Box<Parser>>,
    /// Set once it has rested: the digest that the next event then had.
    rested_with: Option<Digest>,
}

struct Parser {
    scanner: Scanner<Event>,
    event: Event,
    data: Head<16>,
    name: Head<32>,
}

impl Parser {
    fn new(shape: &'static Shape<Event>, digest: Digest) -> Box<Self> {
        let (scanner, event) = (Scanner::new(shape), Event { digest, ..Event::default() });
        Box::new(Self { scanner, event, data: Head::default(), name: Head::default() })
    }
}

impl Payload {
    pub fn new(shape: &'static Shape<Event>) -> Self {
        Self { shape, parser: Some(Parser::new(shape, Digest::default())), rested_with: None }
    }

    pub fn push(&mut self, bytes: &[u8], offset: usize) {
        let Parser { scanner, event, data, .. } = self.parser();
        data.push(bytes);
        scanner.push(bytes, offset, event);
    }

    /// Reads up to the end of a JSON object or its first fault, and says how many bytes that took.
    pub fn push_object(&mut self, bytes: &[u8], offset: usize) -> usize {
        let Parser { scanner, event, data, .. } = self.parser();
        let used = scanner.push_object(bytes, offset, event);
        data.push(bytes.get(..used).unwrap_or(bytes));
        used
    }

    pub fn name(&mut self) -> &mut Head<32> {
        &mut self.parser().name
    }

    pub fn is_whole_object(&self) -> bool {
        self.parser.as_ref().is_some_and(|parser| parser.scanner.is_done())
    }

    pub fn is_broken(&self) -> bool {
        self.parser.as_ref().is_some_and(|parser| parser.scanner.is_broken())
    }

    /// Whether the data is a whole JSON object, or could never become one.
    pub fn is_settled(&self) -> bool {
        self.is_whole_object() || self.is_broken()
    }

    pub fn data_len(&self) -> usize {
        self.parser.as_ref().map_or(0, |parser| parser.data.len())
    }

    /// Gives what the event said, and gets ready for the next.
    pub fn take(&mut self) -> Event {
        let parser = self.parser();
        let mut event = core::mem::take(&mut parser.event);
        let (name, data) = (parser.name.bytes(), parser.data.bytes().trim_ascii());
        if !parser.scanner.is_done() {
            let last = data == b"[DONE]";
            event = Event { last, digest: event.digest, ..Event::default() };
        }
        event.failed |= name == b"error" && !data.is_empty();
        if event.text_bytes > 0 {
            parser.event.digest = Digest::AFTER_TOKEN;
        } else {
            event.keep_alive |= is_keep_alive(name) || is_keep_alive(data);
            event.is_blank = matches!(data, b"" | b"{}");
            // `message` is the name of an event that has none.
            if name != b"message" {
                event.digest.add(name);
            }
        }
        parser.scanner.reset();
        parser.data.clear();
        parser.name.clear();
        event
    }

    /// Between events, when they have begun to repeat: frees the parser, which is half of what an
    /// answer keeps. Most streams next need it at their end. One that needs it sooner keeps it then.
    pub fn rest(&mut self) {
        if self.rested_with.is_none() {
            self.rested_with = self.parser.take().map(|parser| parser.event.digest);
        }
    }

    fn parser(&mut self) -> &mut Parser {
        let digest = self.rested_with.unwrap_or_default();
        self.parser.get_or_insert_with(|| Parser::new(self.shape, digest))
    }
}
