//! Turns the pieces of a response into a [`Reply`] as they arrive.

use std::time::{Duration, Instant, SystemTime};

use reqwest::header::HeaderMap;
use tokenclock_core::gaps::{Arrivals, GapStats};
use tokenclock_core::names::{Outcome, header};
use tokenclock_core::time;
use tokenclock_core::wire::{StreamReader, Usage};

use super::{Arrival, Call, Ending, Reply};

/// Enough of a body's end to hold an error.
const TAIL_BYTES: usize = 4096;

pub(super) struct Recorder {
    sent: Instant,
    keeps_body: bool,
    /// Present once a successful response has begun.
    reader: Option<StreamReader>,
    arrivals: Arrivals,
    /// Where the last chunk that brought a token begins in the body.
    last_output_at: usize,
    reply: Reply,
}

impl Recorder {
    pub fn start(call: &Call) -> Self {
        let reply = Reply {
            dialect: call.dialect,
            model: call.model_name(),
            streaming: call.streams,
            started: SystemTime::now(),
            status: None,
            headers: HeaderMap::new(),
            body: Vec::new(),
            headers_at: None,
            first_byte: None,
            first_token: None,
            first_text: None,
            total: Duration::ZERO,
            arrivals: Vec::new(),
            tokens: 0,
            gaps: GapStats::default(),
            usage: Usage::default(),
            ending: Ending::Complete,
        };
        Self {
            sent: Instant::now(),
            keeps_body: call.keeps_body,
            reader: None,
            arrivals: Arrivals::default(),
            last_output_at: 0,
            reply,
        }
    }

    pub fn tokens(&self) -> u64 {
        self.reply.tokens
    }

    pub fn headers(&mut self, status: u16, headers: &HeaderMap) {
        let reply = &mut self.reply;
        reply.headers_at = Some(self.sent.elapsed());
        reply.status = Some(status);
        reply.headers = headers.clone();
        self.reader = (200..300).contains(&status).then(|| {
            let (kind, encoding) = (reply.header("content-type"), reply.header("content-encoding"));
            StreamReader::new(reply.dialect, reply.streaming, kind, encoding)
        });
    }

    pub fn chunk(&mut self, chunk: &[u8]) {
        let at = self.sent.elapsed();
        self.reply.first_byte.get_or_insert(at);
        if let Some(reading) = self.reader.as_mut().map(|reader| reader.read(chunk)) {
            self.output(at, reading.tokens, reading.visible);
        }
        let body = &mut self.reply.body;
        body.extend_from_slice(chunk);
        if !self.keeps_body && body.len() > 2 * TAIL_BYTES {
            let dropped = body.drain(..body.len() - TAIL_BYTES).len();
            self.last_output_at = self.last_output_at.saturating_sub(dropped);
        }
    }

    fn output(&mut self, at: Duration, tokens: u32, visible: bool) {
        if tokens == 0 {
            return;
        }
        let reply = &mut self.reply;
        self.last_output_at = reply.body.len();
        reply.first_token.get_or_insert(at);
        if visible {
            reply.first_text.get_or_insert(at);
        }
        reply.tokens += u64::from(tokens);
        reply.arrivals.push(Arrival { at, tokens });
        if let Some(gap) = self.arrivals.note(time::Instant::default() + at, tokens) {
            reply.gaps.add(gap);
        }
    }

    /// `stopped` is what kept the response from reaching its end, if anything did.
    pub fn finish(mut self, stopped: Option<Ending>) -> Reply {
        self.reply.total = self.sent.elapsed();
        if let Some(reader) = &mut self.reader {
            if stopped.is_none() {
                reader.finish();
            }
            self.reply.usage = reader.usage();
        }
        self.reply.ending = self.ending(stopped);
        self.reply
    }

    fn ending(&self, stopped: Option<Ending>) -> Ending {
        match (&self.reader, stopped) {
            // An SDK raises on the event, whatever follows it.
            (Some(reader), _) if reader.error().is_some() => {
                Ending::ErrorEvent(self.event_reason())
            }
            (_, Some(stopped)) => stopped,
            (Some(reader), None) if reader.truncated() => Ending::SilentCut,
            (Some(_), None) => Ending::Complete,
            (None, None) => {
                Ending::HttpError(self.reply.header(header::REASON).and_then(Outcome::parse))
            }
        }
    }

    /// Dialects keep the reason under different keys, and some only in the message, so this looks
    /// for the last reason that the end of the stream names.
    fn event_reason(&self) -> Option<Outcome> {
        let tail = &self.reply.body[self.last_output_at..];
        let reasons = Outcome::ALL.iter().filter(|&&outcome| outcome != Outcome::Ok);
        let found = reasons.filter_map(|&reason| {
            memchr::memmem::rfind(tail, reason.as_str().as_bytes()).map(|at| (at, reason))
        });
        found.max().map(|(_, reason)| reason)
    }
}
