//! A backend's response, timed as it is read.

use core::time::Duration;

use super::fault::Fault;
use super::throttle;
use super::window::Window;
use crate::fleet::report::Sample;
use crate::gaps::{Arrivals, GapStats};
use crate::headers::Headers;
use crate::names::header;
use crate::request::Request;
use crate::time::Instant;
use crate::wire::{Reading, StreamKind, StreamReader, classify_error};

/// An event can hold many tokens. For the rate floor, it counts as one for each this many bytes.
const BYTES_PER_TOKEN: usize = 4;

/// An error says what it is within this many bytes.
const ERROR_START: usize = 4096;

/// What the response's headers say.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub status: u16,
    /// When to try again, if the response asks for that.
    pub retry_after: Option<Duration>,
    /// The time until a rate limit that is used up fills again.
    pub exhausted_for: Option<Duration>,
    /// The backend sent `x-should-retry: false`.
    pub declines_retry: bool,
    pub has_length: bool,
    /// It has a header that the filter sets too.
    pub has_our_labels: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub headers: Instant,
    pub first_byte: Option<Instant>,
    pub first_token: Option<Instant>,
    pub first_text: Option<Instant>,
    pub last_progress: Option<Instant>,
}

/// What one chunk has brought.
pub struct News {
    pub first_token: bool,
    /// It has filled a window of gaps.
    pub sample: Option<Sample>,
    /// It has only moved the running deadlines later, as most tokens do.
    pub routine: bool,
}

pub struct Answer {
    head: Head,
    reader: StreamReader,
    /// The start of the body, for a status that is an error.
    error_body: Option<Vec<u8>>,
    times: Times,
    tokens: u64,
    gaps: GapStats,
    arrivals: Arrivals,
    window: Window,
    /// The start of the current rate window, and the tokens since.
    rate: Option<(Instant, u64)>,
}

/// `unix_ms` is the wall clock, against which dates are read.
pub fn read_head(headers: &Headers, status: u16, unix_ms: u64) -> Head {
    let limited = headers.0.iter().any(|(name, _)| throttle::is_rate_limit_header(name));
    let exhausted_for = if limited { throttle::exhausted_for(headers, unix_ms) } else { None };
    let retry_after = match status {
        408 | 429 | 500.. if limited => throttle::retry_after(headers, unix_ms).or(exhausted_for),
        _ => None,
    };
    Head {
        status,
        retry_after,
        exhausted_for,
        declines_retry: headers.text(header::SHOULD_RETRY) == Some("false"),
        has_length: headers.get("content-length").is_some(),
        has_our_labels: headers.get(header::BACKEND).or(headers.get(header::ATTEMPTS)).is_some(),
    }
}

impl Answer {
    pub fn new(now: Instant, request: &Request, headers: &Headers, head: Head) -> Self {
        let (content_type, encoding) =
            (headers.text("content-type"), headers.text("content-encoding"));
        let dialect = request.head().endpoint.dialect;
        Self {
            head,
            reader: StreamReader::new(dialect, request.streams(), content_type, encoding),
            error_body: (head.status >= 400).then(Vec::new),
            times: Times { headers: now, ..Times::default() },
            tokens: 0,
            gaps: GapStats::default(),
            arrivals: Arrivals::default(),
            window: Window::default(),
            rate: None,
        }
    }

    pub fn head(&self) -> &Head {
        &self.head
    }

    pub fn reader(&self) -> &StreamReader {
        &self.reader
    }

    pub fn times(&self) -> &Times {
        &self.times
    }

    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    pub fn gaps(&self) -> &GapStats {
        &self.gaps
    }

    pub fn has_error_status(&self) -> bool {
        self.error_body.is_some()
    }

    pub fn has_first_token(&self) -> bool {
        self.times.first_token.is_some()
    }

    /// Whether the body is a stream of output, with a first token and gaps.
    pub fn streams(&self) -> bool {
        self.head.status < 300 && self.reader.kind() != StreamKind::Whole
    }

    pub fn has_events(&self) -> bool {
        self.head.status < 300 && self.reader.kind() == StreamKind::Events
    }

    /// Whether all that matters has been said, though the backend may not have closed the stream.
    pub fn is_final(&self) -> bool {
        self.reader.ended() || self.has_error_status()
    }

    /// The fault that the response shows so far: by its status, by an error in its body, or by
    /// having ended early.
    pub fn fault(&self) -> Option<Fault> {
        match &self.error_body {
            Some(body) => Some(classify_error(self.head.status, body).into()),
            None => (self.reader.error().map(Fault::from))
                .or(self.reader.truncated().then_some(Fault::Truncated)),
        }
    }

    /// When the current rate window began, while the rate is a fair measure.
    pub fn rate_window_start(&self) -> Option<Instant> {
        let (since, _) = self.rate?;
        (self.has_events() && !self.reader.in_quiet_work() && !self.reader.ended()).then_some(since)
    }

    /// Starts the next rate window, and gives the tokens of the last.
    pub fn next_rate_window(&mut self, now: Instant) -> Option<u64> {
        self.rate.replace((now, 0)).map(|(_, tokens)| tokens)
    }

    /// The gaps of a stream that was too short to fill a window.
    pub fn last_sample(&mut self) -> Option<Sample> {
        self.window.finish()
    }

    pub fn read(&mut self, now: Instant, chunk: &[u8], end: bool) -> News {
        if !chunk.is_empty() {
            self.times.first_byte.get_or_insert(now);
        }
        if let Some(start) = &mut self.error_body {
            start.extend(chunk.iter().take(ERROR_START - start.len()));
            self.times.last_progress = Some(now);
            return News { first_token: false, sample: None, routine: false };
        }
        let (before, was_quiet) = (self.clock_switches(), self.reader.in_quiet_work());
        let had_token = self.has_first_token();
        let reading = self.reader.read(chunk);
        let mut sample = self.note(now, reading, was_quiet);
        if end {
            let reading = self.reader.finish();
            sample = self.note(now, reading, was_quiet).or(sample);
        }
        let routine = !end && self.reader.error().is_none() && self.clock_switches() == before;
        News { first_token: self.has_first_token() && !had_token, sample, routine }
    }

    /// What decides which deadlines run.
    fn clock_switches(&self) -> [bool; 4] {
        [
            self.has_first_token(),
            self.times.last_progress.is_some(),
            self.reader.in_quiet_work(),
            self.reader.ended(),
        ]
    }

    fn note(&mut self, now: Instant, reading: Reading, was_quiet: bool) -> Option<Sample> {
        // Tool calls come in bursts after long silences. That is the model, not the load.
        let steady = self.has_events() && !was_quiet && !self.reader.in_quiet_work();
        if reading.progress {
            self.times.last_progress = Some(now);
            if !steady && self.has_first_token() {
                self.rate = Some((now, 0));
            }
        }
        if reading.tokens == 0 || !self.streams() {
            return None;
        }
        self.times.first_token.get_or_insert(now);
        if reading.visible {
            self.times.first_text.get_or_insert(now);
        }
        self.tokens += u64::from(reading.tokens);
        let weight = (reading.text_bytes / BYTES_PER_TOKEN).max(reading.tokens as usize);
        self.rate.get_or_insert((now, 0)).1 += weight as u64;
        let gap = self.arrivals.note(now, reading.tokens)?;
        self.gaps.add(gap);
        if steady { self.window.add(gap) } else { None }
    }
}
