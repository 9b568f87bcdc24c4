//! The client's stream in the relay: what it has been given, and what the proxy has yet to send.

use core::time::Duration;

use super::End;
use crate::client::{Change, Reply};
use crate::headers::Headers;
use crate::names::{Outcome, header};
use crate::request::Request;
use crate::time::Instant;
use crate::wire::{Api, Failure, StreamReader};

/// After a burst, a buffer that has grown past this is given back.
const USUAL_CAPACITY: usize = 4 << 10;

/// The status and the headers of a response.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ResponseHead {
    pub status: u16,
    /// Without `content-length`.
    pub headers: Vec<(String, Vec<u8>)>,
    /// It had that header, which the proxy restores if it gets all of the body at once.
    pub had_length: bool,
}

impl ResponseHead {
    pub(super) fn of(headers: &Headers) -> Self {
        let mut head = Self::default();
        headers.0.iter().for_each(|(name, value)| head.add(name, value));
        head
    }

    pub(super) fn change(&mut self, changes: &[Change]) {
        for change in changes {
            if let Change::Set(name, _) | Change::Remove(name) = change {
                self.headers.retain(|(other, _)| other != name);
                self.had_length &= *name != "content-length";
            }
            if let Change::Set(name, value) | Change::Add(name, value) = change {
                self.add(name, value.as_bytes());
            }
        }
    }

    fn add(&mut self, name: &str, value: &[u8]) {
        match name {
            ":status" => self.status = Headers(vec![(name, value)]).number(name).unwrap_or(502),
            "content-length" => self.had_length = true,
            _ => self.headers.push((name.into(), value.into())),
        }
    }

    /// In lower case, and without its parameters.
    pub(super) fn media_type(&self) -> String {
        let value = self.headers.iter().find(|(name, _)| name == "content-type");
        let media_type = value.and_then(|(_, value)| value.split(|byte| *byte == b';').next());
        String::from_utf8_lossy(media_type.unwrap_or_default().trim_ascii()).to_ascii_lowercase()
    }
}

pub struct Outlet {
    dialect: Api,
    error_events: bool,
    keep_alive: Option<Duration>,
    /// That of the response, once the client has its headers.
    media_type: Option<String>,
    /// The client has something that another attempt could not simply follow.
    has_content: bool,
    /// It has bytes that are not whole events, so nothing can be added.
    is_unread: bool,
    last_write: Instant,
    written: usize,
    head: Option<ResponseHead>,
    /// The bytes from `taken` on are still to be sent.
    output: Vec<u8>,
    taken: usize,
    end: Option<End>,
    is_over: bool,
}

/// What the attempts put in.
impl Outlet {
    pub fn new(request: &Request) -> Self {
        Self {
            dialect: request.head().endpoint.dialect,
            error_events: request.rule().error_events,
            keep_alive: request.rule().keep_alive,
            media_type: None,
            has_content: false,
            is_unread: false,
            last_write: Instant::default(),
            written: 0,
            head: None,
            output: Vec::new(),
            taken: 0,
            end: None,
            is_over: false,
        }
    }

    pub fn is_open(&self) -> bool {
        self.media_type.is_some()
    }

    /// Whether a response with these headers could go on under those that the client has.
    pub fn takes(&self, head: &ResponseHead) -> bool {
        self.media_type.as_ref().is_none_or(|own| *own == head.media_type())
    }

    pub fn has_content(&self) -> bool {
        self.has_content
    }

    pub fn is_unread(&self) -> bool {
        self.is_unread
    }

    pub fn written(&self) -> usize {
        self.written
    }

    /// Gives the client these headers, unless it has some.
    pub fn open(&mut self, now: Instant, head: ResponseHead) {
        if !self.is_open() && !self.is_over {
            (self.media_type, self.last_write) = (Some(head.media_type()), now);
            self.head = Some(head);
        }
    }

    pub fn note_content(&mut self) {
        self.has_content = true;
    }

    pub fn note_unread(&mut self) {
        (self.has_content, self.is_unread) = (true, true);
    }

    /// Lets `add` append to the body.
    pub fn write<R>(&mut self, now: Instant, add: impl FnOnce(&mut Vec<u8>) -> R) -> R {
        let before = self.output.len();
        let result = add(&mut self.output);
        if self.is_over {
            self.output.truncate(before);
        } else if self.output.len() > before {
            (self.written, self.last_write) = (self.written + self.output.len() - before, now);
        }
        result
    }

    pub fn end_with(&mut self, bytes: &[u8], end: End) {
        if !core::mem::replace(&mut self.is_over, true) {
            self.output.extend_from_slice(bytes);
            self.end = Some(end);
        }
    }

    /// Ends an open stream with an error event, or with a reset if there is none to be had.
    pub fn fail(&mut self, event: Option<Vec<u8>>) {
        match event.filter(|_| self.error_events && !self.is_unread) {
            Some(event) => self.end_with(&event, End::Clean),
            None => self.end_with(&[], End::Reset),
        }
    }

    /// Answers a client that has nothing yet.
    pub fn reply(&mut self, reply: &Reply) {
        let mut head = ResponseHead { status: reply.status, headers: Vec::new(), had_length: true };
        head.add("content-type", b"application/json");
        reply.headers.iter().for_each(|(name, value)| head.add(name, value.as_bytes()));
        self.open(self.last_write, head);
        self.end_with(&reply.body, End::Clean);
    }

    /// Asks the front hop to send the call again. It then takes the path of two hops.
    pub fn hand_back(&mut self) {
        let (status, reason) = (503, Outcome::UpstreamError);
        let failure = Failure { status, reason, message: "the relay could not start an attempt" };
        let headers = [header::REASON, header::RETRY].map(|name| (name, reason.to_string())).into();
        self.reply(&Reply { status, headers, body: self.dialect.error_body(&failure) });
    }

    /// A reader at the start of a stream like the client's, which can make an error event for it.
    pub fn reader(&self) -> Option<StreamReader> {
        Some(StreamReader::new(self.dialect, true, Some(self.media_type.as_ref()?), None))
    }

    /// Writes to a stream that has been silent for long enough, and says when to look again.
    pub fn keep_alive(&mut self, now: Instant) -> Option<Instant> {
        let interval = self.keep_alive.filter(|_| !self.is_over && !self.is_unread)?;
        match &self.media_type {
            None => return Some(now + interval),
            Some(media_type) if media_type != "text/event-stream" => return None,
            Some(_) => {}
        }
        if now >= self.last_write + interval {
            // Google's clients fail on a comment, and skip a blank line.
            let takes_comments = !matches!(self.dialect, Api::Gemini | Api::Interactions);
            let filler: &[u8] = if takes_comments { b": keep-alive\n\n" } else { b"\n\n" };
            self.write(now, |output| output.extend_from_slice(filler));
        }
        Some(self.last_write + interval)
    }

    /// The client has gone.
    pub fn discard(&mut self) {
        (self.head, self.output, self.taken) = (None, Vec::new(), 0);
        (self.end, self.is_over) = (None, true);
    }
}

/// What the proxy takes out.
impl Outlet {
    pub fn has_output(&self) -> bool {
        self.head.is_some() || !self.output.is_empty() || self.end.is_some()
    }

    pub fn take_head(&mut self) -> Option<ResponseHead> {
        self.head.take()
    }

    pub fn take_output(&mut self, most: usize, send: impl FnOnce(&[u8])) -> bool {
        let rest = self.output.get(self.taken..).unwrap_or_default();
        let slice = rest.get(..most).unwrap_or(rest);
        if slice.is_empty() {
            return false;
        }
        send(slice);
        self.taken += slice.len();
        // Moving the rest only when that is the smaller half keeps the cost linear.
        if self.taken * 2 >= self.output.len() {
            self.output.drain(..core::mem::take(&mut self.taken));
            if self.output.is_empty() && self.output.capacity() > USUAL_CAPACITY {
                self.output = Vec::new();
            }
        }
        true
    }

    pub fn rest(&self) -> Option<usize> {
        (self.end == Some(End::Clean)).then(|| self.output.len() - self.taken)
    }

    pub fn take_end(&mut self) -> Option<End> {
        self.end.take_if(|_| self.head.is_none() && self.output.is_empty())
    }
}
