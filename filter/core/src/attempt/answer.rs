//! A response, timed as it is read.

use core::time::Duration;

use crate::gaps::{Arrivals, GapStats};
use crate::health::{Sample, Window};
use crate::time::Instant;
use crate::wire::{Reading, StreamKind, StreamReader};

/// An event can hold many tokens. For the rate floor, it counts as one for each this many bytes.
const BYTES_PER_TOKEN: usize = 4;

pub struct Answer {
    pub reader: StreamReader,
    pub status: u16,
    /// The start of the body, for a status that is an error.
    pub error_body: Option<Vec<u8>>,
    pub retry_after: Option<Duration>,
    /// The backend sent `x-should-retry: false`.
    pub declines_retry: bool,
    /// How much more may come before the response must be let go.
    pub may_hold: usize,
    pub sized: bool,
    /// It has a header that the filter sets too.
    pub labelled: bool,

    pub headers_at: Instant,
    pub first_byte: Option<Instant>,
    pub first_token: Option<Instant>,
    pub first_text: Option<Instant>,
    pub last_progress: Option<Instant>,

    pub tokens: u64,
    pub gaps: GapStats,
    arrivals: Arrivals,
    pub window: Window,
    /// A window has gone to the backend's health.
    pub judged: bool,
    /// The start of the current rate window, and the tokens since.
    pub rate: Option<(Instant, u64)>,
}

impl Answer {
    pub fn new(now: Instant, status: u16, reader: StreamReader) -> Self {
        Self {
            reader,
            status,
            error_body: (status >= 400).then(Vec::new),
            retry_after: None,
            declines_retry: false,
            may_hold: 0,
            sized: false,
            labelled: false,
            headers_at: now,
            first_byte: None,
            first_token: None,
            first_text: None,
            last_progress: None,
            tokens: 0,
            gaps: GapStats::default(),
            arrivals: Arrivals::default(),
            window: Window::default(),
            judged: false,
            rate: None,
        }
    }

    /// Whether the body is a stream of output, with a first token and gaps.
    pub fn streams(&self) -> bool {
        self.status < 300 && self.reader.kind() != StreamKind::Whole
    }

    pub fn has_events(&self) -> bool {
        self.status < 300 && self.reader.kind() == StreamKind::Events
    }

    /// What decides which clocks run.
    pub fn clocks(&self) -> [bool; 4] {
        let reader = &self.reader;
        [
            self.first_token.is_some(),
            self.last_progress.is_some(),
            reader.in_quiet_work(),
            reader.ended(),
        ]
    }

    /// Reads a chunk of a successful response. Gives a sample when it fills a window of gaps.
    pub fn read(&mut self, now: Instant, chunk: &[u8], end: bool) -> Option<Sample> {
        let was_quiet = self.reader.in_quiet_work();
        let reading = self.reader.read(chunk);
        let sample = self.note(now, reading, was_quiet);
        if !end {
            return sample;
        }
        let reading = self.reader.finish();
        self.note(now, reading, was_quiet).or(sample)
    }

    fn note(&mut self, now: Instant, reading: Reading, was_quiet: bool) -> Option<Sample> {
        // Tool calls come in bursts after long silences. That is the model, not the load.
        let steady = self.has_events() && !was_quiet && !self.reader.in_quiet_work();
        if reading.progress {
            self.last_progress = Some(now);
            if !steady && self.first_token.is_some() {
                self.rate = Some((now, 0));
            }
        }
        if reading.tokens == 0 || !self.streams() {
            return None;
        }
        self.first_token.get_or_insert(now);
        if reading.visible {
            self.first_text.get_or_insert(now);
        }
        self.tokens += u64::from(reading.tokens);
        let weight = (reading.text_bytes / BYTES_PER_TOKEN).max(reading.tokens as usize);
        self.rate.get_or_insert((now, 0)).1 += weight as u64;
        let gap = self.arrivals.note(now, reading.tokens)?;
        self.gaps.add(gap);
        if steady { self.window.add(gap) } else { None }
    }
}
