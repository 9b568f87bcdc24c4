//! Reads one response body.

use super::answer::{Answer, Reading};
use super::dialects::{Api, bedrock};
use super::errors::{ErrorKind, Failure};
use super::event::Event;
use super::framing::{Array, Framing, Mark, Sse};
use super::payload::Payload;
use super::repeat::EventTemplate;
use super::state::StateId;
use super::units::{Unit, UnitEnds};
use super::usage::Usage;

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
    Whole(Document),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Document {
    /// It is compressed, or in no known dialect.
    Unreadable,
    Open,
    Read,
}

/// A content type that does not say how a stream is framed. The body's first byte must tell.
#[derive(Clone, Copy, PartialEq, Eq)]
enum VagueLabel {
    Json,
    /// It names lines of JSON, but may be wrong.
    Lines,
    Other,
}

/// Finds the tokens, the end, the usage and the errors in a response body.
pub struct StreamReader {
    dialect: Api,
    requested_stream: bool,
    body: Body,
    /// Set while `body` is only a guess.
    vague_label: Option<VagueLabel>,
    payload: Payload,
    template: EventTemplate,
    answer: Answer,
    unfinished: usize,
    foreign_events: u8,
    finished: bool,
    units: UnitEnds,
}

impl StreamReader {
    /// A content type of streams decides how the body is read. Under any other, the answer to a
    /// call that does not stream is one document, and that to one which does is told by its start.
    pub fn new(
        dialect: impl Into<Api>,
        requested_stream: bool,
        content_type: Option<&str>,
        content_encoding: Option<&str>,
    ) -> Self {
        let dialect = dialect.into();
        let mut parts = content_type.unwrap_or("").as_bytes().split(|&byte| byte == b';');
        let media_type = parts.next().unwrap_or_default().trim_ascii();
        let is = |known: &str| media_type.eq_ignore_ascii_case(known.as_bytes());
        let encoding = content_encoding.unwrap_or("").trim_ascii();
        let readable = dialect != Api::Opaque
            && (encoding.is_empty() || encoding.eq_ignore_ascii_case("identity"));
        let events = |framing| if readable { Body::Events(framing) } else { Body::Bytes };
        let label = if is("application/json") { VagueLabel::Json } else { VagueLabel::Other };
        let mut vague_label = None;
        let body = if is("text/event-stream") {
            events(Framing::Sse(Sse::default()))
        } else if is("application/x-ndjson") || is("application/ndjson") || is("application/jsonl")
        {
            vague_label = readable.then_some(VagueLabel::Lines);
            events(Framing::Lines)
        } else if is("application/vnd.amazon.eventstream") {
            if dialect == Api::Bedrock {
                events(Framing::Frames(Box::default()))
            } else {
                Body::Bytes
            }
        } else if !requested_stream {
            Body::Whole(if readable { Document::Open } else { Document::Unreadable })
        } else if readable {
            vague_label = Some(label);
            Body::Events(usual_framing(dialect, label))
        } else if label == VagueLabel::Json
            && !matches!(dialect, Api::Gemini | Api::Ollama | Api::Opaque)
        {
            Body::Whole(Document::Unreadable)
        } else {
            Body::Bytes
        };
        Self {
            dialect,
            requested_stream,
            body,
            vague_label,
            payload: Payload::new(dialect.spec().event),
            template: EventTemplate::default(),
            answer: Answer::default(),
            unfinished: 0,
            foreign_events: 0,
            finished: false,
            units: UnitEnds::default(),
        }
    }

    /// Any read may change it: `Events` to `Whole` if the backend has ignored the wish for a
    /// stream, and either to `Bytes` if the body proves not to be in its dialect.
    pub fn kind(&self) -> StreamKind {
        match self.body {
            Body::Events(_) => StreamKind::Events,
            Body::Bytes => StreamKind::Bytes,
            Body::Whole(_) => StreamKind::Whole,
        }
    }

    /// Whether [`kind`](Self::kind) is only a guess, because the content type names no kind of
    /// stream and nothing but white space has come.
    pub fn is_undecided(&self) -> bool {
        self.vague_label.is_some()
    }

    /// Reads the next chunk. An event counts in the chunk that completes it.
    pub fn read(&mut self, chunk: &[u8]) -> Reading {
        let mut reading = Reading::default();
        self.units.clear();
        let rest = if self.is_undecided() { self.decide_body(chunk) } else { chunk };
        if rest.is_empty() {
            return reading;
        }
        self.read_events(rest, &mut reading);
        if let Body::Events(_) = self.body {
            reading.progress |= self.payload.data_len() > LARGE_EVENT;
            return reading;
        }
        self.unfinished = 0;
        self.read_document(rest);
        match self.body {
            Body::Bytes => {
                Reading { tokens: 1, text_bytes: chunk.len(), visible: false, progress: true }
            }
            _ => Reading { progress: true, ..reading },
        }
    }

    /// Lets the first byte that is not white space choose the framing. Gives the chunk from there.
    #[cold]
    fn decide_body<'a>(&mut self, mut chunk: &'a [u8]) -> &'a [u8] {
        while let [first, rest @ ..] = chunk {
            self.body = match (first, self.dialect) {
                // The last three are those of a byte-order mark.
                (b' ' | b'\t' | b'\r' | b'\n' | 0xEF | 0xBB | 0xBF, _) => {
                    let ends_line = matches!(first, b'\r' | b'\n');
                    self.unfinished = if ends_line { 0 } else { self.unfinished.saturating_add(1) };
                    chunk = rest;
                    continue;
                }
                // `data`, `event`, `id`, `retry` or a comment.
                (b'd' | b'e' | b'i' | b'r' | b':', _) => Body::Events(Framing::Sse(Sse::default())),
                _ if self.vague_label == Some(VagueLabel::Lines) => Body::Events(Framing::Lines),
                (b'[' | b'{', Api::Gemini) => Body::Events(Framing::Array(Array::default())),
                (b'{', Api::Ollama) => Body::Events(Framing::Lines),
                // The top byte of a frame's length.
                (0, Api::Bedrock) => Body::Events(Framing::Frames(Box::default())),
                (b'{', _) => Body::Whole(Document::Open),
                _ => Body::Bytes,
            };
            self.vague_label = None;
            break;
        }
        chunk
    }

    fn read_document(&mut self, mut chunk: &[u8]) {
        let Body::Whole(document) = &mut self.body else { return };
        if *document == Document::Open {
            chunk = chunk.get(self.payload.push_object(chunk, 0)..).unwrap_or_default();
            if self.payload.is_whole_object() {
                self.answer.add(&self.payload.take(), &mut Reading::default());
                *document = Document::Read;
            }
        }
        // What is not JSON, or goes on after its end, is some kind of stream after all.
        if self.requested_stream
            && *document != Document::Unreadable
            && !chunk.trim_ascii().is_empty()
        {
            self.body = Body::Bytes;
        }
    }

    fn read_events(&mut self, chunk: &[u8], reading: &mut Reading) {
        let mut at = 0;
        while let (Body::Events(framing), Some(rest @ [_, ..])) = (&mut self.body, chunk.get(at..))
        {
            if self.unfinished == 0
                && framing.allows_repeats()
                && let Some((used, token, text)) = self.template.fill(rest)
            {
                self.answer.add_token(token, reading);
                self.payload.rest();
                self.units.add(rest.len() - used, Unit::Repeat { text });
                at += used;
                continue;
            }
            let (used, mark) = framing.step(rest, at, &mut self.payload);
            at += used;
            self.unfinished = self.unfinished.saturating_add(used);
            let unit = match mark {
                Mark::Inside => continue,
                Mark::Stray if self.answer.in_dialect() => continue,
                Mark::Between => Unit::Filler,
                Mark::EventEnd => self.end_event(chunk.get(..at).unwrap_or(chunk), reading),
                Mark::StreamEnd => {
                    self.answer.close();
                    Unit::Event
                }
                // Many servers send plain text under the content type of events.
                Mark::Stray | Mark::Lost => {
                    self.body = Body::Bytes;
                    Unit::Unread
                }
            };
            self.units.add(chunk.len().saturating_sub(at), unit);
            self.unfinished = 0;
        }
    }

    /// `chunk` is the current one up to the event's end. The event may have begun in an earlier one.
    fn end_event(&mut self, chunk: &[u8], reading: &mut Reading) -> Unit {
        let mut event = self.payload.take();
        match &self.body {
            Body::Events(Framing::Frames(frames)) => frames.amend(&mut event),
            Body::Events(Framing::Array(array)) => event.last |= array.is_closed(),
            _ => self.update_template(chunk, &event),
        }
        self.answer.add(&event, reading);
        let fits_any_dialect = event.keep_alive || event.is_blank || event.last;
        if !self.answer.in_dialect() && !fits_any_dialect {
            self.foreign_events = self.foreign_events.saturating_add(1);
            if self.foreign_events >= FOREIGN_EVENTS {
                self.body = Body::Bytes;
            }
        }
        Unit::of(&event)
    }

    fn update_template(&mut self, chunk: &[u8], event: &Event) {
        // A repeat's usage is not read again, which is sound only while no other usage has come.
        if event.counts.is_some() || event.prefill_ms.is_some() {
            self.template.forget();
        }
        if event.in_dialect
            && let Some(start) = chunk.len().checked_sub(self.unfinished)
            && let Some(bytes) = chunk.get(start..)
        {
            self.template.learn(bytes, start, event);
        }
    }

    /// Notes the body's clean end. A last event that lacks only its line ends still counts.
    pub fn finish(&mut self) -> Reading {
        let mut reading = Reading::default();
        self.finished = true;
        match self.body {
            // Clients drop a frame that lacks its checksum.
            Body::Events(Framing::Frames(_)) => {}
            Body::Events(_) if self.payload.is_settled() => {
                let unit = self.end_event(&[], &mut reading);
                if self.ended() {
                    self.units.add(0, unit);
                }
            }
            Body::Events(_) | Body::Bytes | Body::Whole(_) => {}
        }
        reading
    }

    /// From now on, notes where each chunk's events end, for a [`Splitter`](super::Splitter).
    pub fn note_units(&mut self) {
        self.units.begin();
    }

    pub(super) fn units(&self) -> &UnitEnds {
        &self.units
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

    /// Whether quiet work or hidden reasoning came before the first token, or with it. The wait
    /// for that token then says nothing about the backend's load. Some backends give their
    /// reasoning away only in the usage, so this may turn true at the very end.
    pub fn worked_unseen(&self) -> bool {
        self.answer.worked_unseen()
    }

    /// Whether the backend has said that the answer is over: with an end marker, a finish reason
    /// for every choice begun so far, or an [error](Self::error). Usage may still follow. A body
    /// that has no events ends with [`finish`](Self::finish).
    pub fn ended(&self) -> bool {
        // An empty body that never claimed to be a stream or JSON may be all that was meant.
        let needs_end = self.is_understood() && self.vague_label != Some(VagueLabel::Other);
        self.answer.ended() || (self.finished && !needs_end)
    }

    /// Whether the body has finished without the answer having ended.
    pub fn truncated(&self) -> bool {
        self.finished && !self.ended()
    }

    /// An empty stream counts as understood: in every dialect it lacks its end.
    fn is_understood(&self) -> bool {
        matches!(self.body, Body::Events(_))
            && (self.answer.in_dialect() || self.foreign_events == 0)
    }

    /// The first error that the backend put in the body, known as soon as its event or its
    /// document is complete. A finish reason that names a fault is one.
    pub fn error(&self) -> Option<ErrorKind> {
        self.answer.error()
    }

    pub fn usage(&self) -> Usage {
        self.answer.usage()
    }

    /// What the backend has made since the last time that this was asked.
    pub(crate) fn take_made(&mut self) -> &[StateId] {
        self.answer.take_made()
    }

    pub fn tool_calls(&self) -> u32 {
        self.answer.tool_calls()
    }

    /// The bytes that make the dialect's clients raise an error, to be sent in place of the
    /// [unfinished](Self::unfinished) ones. None where nothing may be added or would be read.
    pub fn error_event(&self, failure: &Failure<'_>) -> Option<Vec<u8>> {
        let Body::Events(framing) = &self.body else { return None };
        if self.answer.is_closed() || !self.is_understood() {
            return None;
        }
        let spec = self.dialect.spec();
        let body = (spec.error_body)(failure);
        let event = match framing {
            Framing::Sse(_) => (spec.error_event)(&body, failure, self.answer.next_sequence()),
            // Their error bodies have no `error` key, so a line of one would pass for an event.
            Framing::Lines if matches!(self.dialect, Api::Bedrock | Api::Cohere) => return None,
            Framing::Lines => format!("{body}\n"),
            Framing::Array(array) => array.ending_with(&body),
            Framing::Frames(_) => return Some(bedrock::error_frame(failure)),
        };
        Some(event.into_bytes())
    }
}

/// The framing that a dialect's clients expect under such a label.
fn usual_framing(dialect: Api, label: VagueLabel) -> Framing {
    match (dialect, label) {
        (Api::Gemini, VagueLabel::Json) => Framing::Array(Array::default()),
        (Api::Ollama, _) => Framing::Lines,
        (Api::Bedrock, _) => Framing::Frames(Box::default()),
        _ => Framing::Sse(Sse::default()),
    }
}
