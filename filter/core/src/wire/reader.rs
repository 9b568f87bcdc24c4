//! Reads one response body.

use super::answer::{Answer, Reading, Usage};
use super::dialects::Dialect;
use super::errors::{ErrorKind, Failure};
use super::event::Event;
use super::framing::{Array, Framing, Mark, Payload, Sse};
use super::repeat::Form;

/// A stream that opens with this many events, none in its dialect, speaks another.
const FOREIGN_EVENTS: u8 = 3;
/// No keep-alive is this long, so the arrival of more of such an event is progress.
const LARGE_EVENT: usize = 4096;

/// How much of a response can be understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamKind {
    /// A stream of events in a known dialect.
    Events,
    /// A stream that cannot be read. Each chunk counts as a token, and nothing may be added to it.
    Bytes,
    /// One document. It has no tokens, but may have usage.
    Whole,
}

enum Body {
    Events(Framing),
    Bytes,
    Whole { readable: bool },
}

/// Finds the tokens, the end, the usage and the errors in a response body.
pub struct StreamReader {
    dialect: Dialect,
    body: Body,
    payload: Payload,
    form: Form,
    answer: Answer,
    unfinished: usize,
    foreign_events: u8,
    finished: bool,
}

impl StreamReader {
    /// The response's headers decide how it is read; `requested_stream` settles what they leave open.
    pub fn new(
        dialect: Dialect,
        requested_stream: bool,
        content_type: Option<&str>,
        content_encoding: Option<&str>,
    ) -> Self {
        let media_type =
            content_type.and_then(|value| value.split(';').next()).unwrap_or("").trim_ascii();
        let is = |known: &str| media_type.eq_ignore_ascii_case(known);
        let encoding = content_encoding.unwrap_or("").trim_ascii();
        let readable = dialect != Dialect::Opaque
            && (encoding.is_empty() || encoding.eq_ignore_ascii_case("identity"));
        let events = |framing| if readable { Body::Events(framing) } else { Body::Bytes };
        let body = match dialect {
            _ if is("text/event-stream") => events(Framing::Sse(Sse::default())),
            _ if is("application/x-ndjson")
                || is("application/ndjson")
                || is("application/jsonl") =>
            {
                events(Framing::Lines)
            }
            _ if is("application/vnd.amazon.eventstream") => Body::Bytes,
            _ if !requested_stream => Body::Whole { readable },
            _ if !is("application/json") => Body::Bytes,
            Dialect::Gemini => events(Framing::Array(Array::default())),
            Dialect::Ollama => events(Framing::Lines),
            Dialect::Opaque => Body::Bytes,
            // The backend ignored the wish for a stream.
            _ => Body::Whole { readable },
        };
        Self {
            dialect,
            body,
            payload: Payload::new(dialect.spec().event),
            form: Form::default(),
            answer: Answer::default(),
            unfinished: 0,
            foreign_events: 0,
            finished: false,
        }
    }

    /// `Events` turns into `Bytes` if the stream proves not to be in its dialect.
    pub fn kind(&self) -> StreamKind {
        match self.body {
            Body::Events(_) => StreamKind::Events,
            Body::Bytes => StreamKind::Bytes,
            Body::Whole { .. } => StreamKind::Whole,
        }
    }

    /// Reads the next chunk. An event counts in the chunk that completes it.
    pub fn read(&mut self, chunk: &[u8]) -> Reading {
        let mut reading = Reading::default();
        if chunk.is_empty() {
            return reading;
        }
        self.read_events(chunk, &mut reading);
        match self.body {
            Body::Events(_) => reading.progress |= self.payload.data_len() > LARGE_EVENT,
            Body::Bytes => {
                self.unfinished = 0;
                reading =
                    Reading { tokens: 1, text_bytes: chunk.len(), visible: false, progress: true };
            }
            Body::Whole { readable } => {
                if readable {
                    self.payload.push(chunk, 0);
                }
                reading.progress = true;
            }
        }
        reading
    }

    fn read_events(&mut self, chunk: &[u8], reading: &mut Reading) {
        let mut at = 0;
        while let (Body::Events(framing), Some(rest @ [_, ..])) = (&mut self.body, chunk.get(at..))
        {
            if self.unfinished == 0
                && framing.allows_repeats()
                && let Some((used, event)) = self.form.fill(rest)
            {
                self.answer.add(event, reading);
                at += used;
                continue;
            }
            let (used, mark) = framing.step(rest, at, &mut self.payload);
            at += used;
            self.unfinished = self.unfinished.saturating_add(used);
            match mark {
                Mark::Inside => continue,
                Mark::Stray if self.answer.in_dialect => continue,
                Mark::Between => {}
                Mark::EventEnd => {
                    let event = self.end_event(reading);
                    let start = at.checked_sub(self.unfinished).filter(|_| event.in_dialect);
                    if let Some((start, bytes)) =
                        start.and_then(|start| Some((start, chunk.get(start..at)?)))
                    {
                        self.form.learn(bytes, start, &event);
                    }
                }
                Mark::StreamEnd => self.answer.closed = true,
                // Many servers send plain text under the content type of events.
                Mark::Stray | Mark::Lost => self.body = Body::Bytes,
            }
            self.unfinished = 0;
        }
    }

    fn end_event(&mut self, reading: &mut Reading) -> Event {
        let event = self.payload.take();
        self.answer.add(&event, reading);
        if matches!(&self.body, Body::Events(Framing::Array(array)) if array.is_closed()) {
            self.answer.closed = true;
        }
        if !self.answer.in_dialect && !event.keep_alive && !event.last {
            self.foreign_events = self.foreign_events.saturating_add(1);
            if self.foreign_events >= FOREIGN_EVENTS {
                self.body = Body::Bytes;
            }
        }
        event
    }

    /// Notes the body's clean end. A last event that lacks only its line ends still counts.
    pub fn finish(&mut self) -> Reading {
        let mut reading = Reading::default();
        self.finished = true;
        match self.body {
            Body::Events(_) if self.payload.is_settled() => drop(self.end_event(&mut reading)),
            Body::Whole { .. } => self.answer.add(&self.payload.take(), &mut Reading::default()),
            Body::Events(_) | Body::Bytes => {}
        }
        reading
    }

    /// How many of the bytes read so far belong to an event that is still open. An error event can
    /// only follow the bytes before them.
    pub fn unfinished(&self) -> usize {
        self.unfinished
    }

    /// Whether a tool call is open, or the backend has announced other work that may be silent.
    pub fn in_quiet_work(&self) -> bool {
        self.answer.in_quiet_work()
    }

    /// Whether the backend has said that the answer is over: with an end marker, a finish reason
    /// for every choice begun so far, or an [error](Self::error). Usage may still follow. A body
    /// that has no events ends with [`finish`](Self::finish).
    pub fn ended(&self) -> bool {
        self.answer.ended() || (self.finished && !self.is_understood())
    }

    /// Whether the body has finished without the answer having ended.
    pub fn truncated(&self) -> bool {
        self.finished && !self.ended()
    }

    /// An empty stream counts as understood: in every dialect it lacks its end.
    fn is_understood(&self) -> bool {
        matches!(self.body, Body::Events(_)) && (self.answer.in_dialect || self.foreign_events == 0)
    }

    /// The first error that the backend put in the body.
    pub fn error(&self) -> Option<ErrorKind> {
        self.answer.error
    }

    pub fn usage(&self) -> Usage {
        self.answer.usage()
    }

    pub fn tool_calls(&self) -> u32 {
        self.answer.tool_calls
    }

    /// The bytes that make the dialect's clients raise an error, to be sent in place of the
    /// [unfinished](Self::unfinished) ones. None where nothing may be added or would be read.
    pub fn error_event(&self, failure: &Failure<'_>) -> Option<Vec<u8>> {
        let Body::Events(framing) = &self.body else { return None };
        if self.answer.closed || !self.is_understood() {
            return None;
        }
        let spec = self.dialect.spec();
        let body = (spec.error_body)(failure);
        let event = match framing {
            Framing::Sse(_) => {
                let sequence = self.answer.sequence.map_or(0, |last| last.saturating_add(1));
                (spec.error_event)(&body, failure, sequence)
            }
            Framing::Lines => format!("{body}\n"),
            Framing::Array(Array { has_elements: true, .. }) => format!(",\r\n{body}\n]"),
            Framing::Array(_) => format!("[{body}\n]"),
        };
        Some(event.into_bytes())
    }
}
