//! A backend's response, timed as it is read.

use core::time::Duration;

use super::fault::Fault;
use super::rate::RateWindow;
use super::throttle;
use super::window::Window;
use crate::config::Backend;
use crate::fleet::report::Sample;
use crate::gaps::{Arrivals, GapStats};
use crate::headers::{Headers, contains};
use crate::names::{Cause, header};
use crate::request::Request;
use crate::time::Instant;
use crate::wire::{Reading, StateId, StreamKind, StreamReader, classify_error, tells_of_refusal};

/// A client that reads nothing was measured to hold a stream up after 136 KB at the soonest.
const FEWEST_BUFFERED_BYTES: usize = 128 << 10;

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
    /// It has refused a key that the proxy supplied.
    pub refuses_key: bool,
    /// If it is a proxy's word that the server took no connection, the model is loading.
    pub refusal_means_loading: bool,
    pub has_length: bool,
    /// It is plain JSON with the status 200, in which some gateways report an error.
    pub may_hide_error: bool,
    /// It has a header that the filter sets too.
    pub has_our_labels: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub headers: Instant,
    pub first_byte: Option<Instant>,
    pub last_byte: Option<Instant>,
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

/// What decides which deadlines run.
#[derive(Clone, Copy, PartialEq)]
struct ClockSwitches {
    kind: StreamKind,
    has_token: bool,
    has_progress: bool,
    works_quietly: bool,
    rate_runs: bool,
    ended: bool,
}

/// What may come between this answer's tokens, without the backend being slow.
struct Expectations {
    tool_calls: bool,
    reasoning: bool,
    /// Past this many bytes, a client that does not read.
    buffered_bytes: u64,
}

pub struct Answer {
    head: Head,
    expects: Expectations,
    /// It has a declared length, and may or may not be a stream.
    must_keep_length: bool,
    bytes: u64,
    reader: StreamReader,
    /// The start of the body, for a status that is an error or a redirect.
    error_body: Option<Vec<u8>>,
    times: Times,
    tokens: u64,
    gaps: GapStats,
    arrivals: Arrivals,
    window: Window,
    /// How many of the next gaps show the proxy's own standstill.
    unfair_gaps: u8,
    rate: RateWindow,
}

/// `unix_ms` is the wall clock, against which dates are read.
pub fn read_head(headers: &Headers, status: u16, unix_ms: u64, backend: Option<&Backend>) -> Head {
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
        refuses_key: backend.is_some_and(|it| it.own_key) && matches!(status, 401 | 402),
        refusal_means_loading: status == 503 && backend.is_some_and(|it| it.refused_means_loading),
        has_length: headers.get("content-length").is_some(),
        may_hide_error: status == 200
            && headers.get("content-encoding").is_none()
            && headers.text("content-type").is_none_or(|kind| contains(kind, "json")),
        has_our_labels: headers.get(header::BACKEND).or(headers.get(header::ATTEMPTS)).is_some(),
    }
}

impl Answer {
    /// The relay has no `buffer_limit`: it takes each event as it comes, whatever the client does.
    pub fn new(
        now: Instant,
        request: &Request,
        headers: &Headers,
        head: Head,
        buffer_limit: Option<usize>,
    ) -> Self {
        let (content_type, encoding) =
            (headers.text("content-type"), headers.text("content-encoding"));
        let dialect = request.head().endpoint.dialect;
        let mut reader = StreamReader::new(dialect, request.streams(), content_type, encoding);
        if buffer_limit.is_none() {
            reader.note_units();
        }
        Self {
            head,
            expects: Expectations {
                tool_calls: request.offers_tools(),
                reasoning: request.may_reason_unseen(),
                buffered_bytes: buffer_limit
                    .map_or(u64::MAX, |it| it.max(FEWEST_BUFFERED_BYTES) as u64),
            },
            must_keep_length: head.has_length && reader.is_undecided(),
            bytes: 0,
            reader,
            error_body: (head.status >= 300).then(Vec::new),
            times: Times { headers: now, ..Times::default() },
            tokens: 0,
            gaps: GapStats::default(),
            arrivals: Arrivals::default(),
            window: Window::default(),
            unfair_gaps: 0,
            rate: RateWindow::default(),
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

    pub fn bytes(&self) -> u64 {
        self.bytes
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
        self.head.status == 200 && self.reader.kind() != StreamKind::Whole
    }

    pub fn has_events(&self) -> bool {
        self.head.status == 200 && self.reader.kind() == StreamKind::Events
    }

    /// Whether it is a stream that has only opened.
    pub fn awaits_progress(&self) -> bool {
        self.has_events() && self.times.last_progress.is_none()
    }

    /// Whether an error event could be added to what has come so far.
    pub fn is_open_to_event(&self) -> bool {
        self.has_events() && !self.reader.ended() && !self.must_keep_length
    }

    /// Whether all that matters has been said, though the backend may not have closed the stream.
    pub fn is_final(&self) -> bool {
        self.reader.ended() || self.has_error_status()
    }

    /// The fault that the response shows so far: by its status, by an error in its body, or by
    /// having ended early.
    pub fn fault(&self) -> Option<Fault> {
        match &self.error_body {
            Some(_) if self.head.refuses_key => Some(Fault::Upstream(Cause::KeyRejected)),
            Some(_) if self.head.status < 400 => Some(Fault::Upstream(Cause::Rejected)),
            Some(body) if self.head.refusal_means_loading && tells_of_refusal(body) => {
                Some(Fault::Upstream(Cause::Loading))
            }
            Some(body) => Some(classify_error(self.head.status, body).into()),
            // Any other success, such as 202, is not an LLM's answer, and is not for the filter to judge.
            None if self.head.status != 200 => None,
            None => (self.reader.error().map(Fault::from))
                .or(self.reader.truncated().then_some(Fault::Truncated)),
        }
    }

    /// Whether the model may be working without showing it, so that silence is no stall.
    pub fn may_work_quietly(&self) -> bool {
        !self.reader.ended() && (self.expects.tool_calls || self.works_quietly())
    }

    /// Whether so much has been sent that the proxy's buffers could be full. Envoy then stops
    /// reading from the backend, and the filter cannot tell that from a backend that has stopped.
    pub fn reader_may_be_slow(&self) -> bool {
        self.bytes > self.expects.buffered_bytes
    }

    /// When the current rate window began, while the rate is a fair measure.
    pub fn rate_window_start(&self) -> Option<Instant> {
        let is_fair = self.has_events() && !self.works_quietly() && !self.reader.ended();
        if is_fair { self.rate.start() } else { None }
    }

    /// Whether the rate window that has ended had at least this many tokens, or may yet be excused.
    pub fn kept_pace(&mut self, now: Instant, least: u64) -> bool {
        self.rate.judge(now, least, self.expects.tool_calls)
    }

    /// What the backend has made since the last time that this was asked.
    pub fn take_made(&mut self) -> &[StateId] {
        self.reader.take_made()
    }

    /// The gaps of a stream that was too short to fill a window.
    pub fn last_sample(&mut self) -> Option<Sample> {
        self.window.finish()
    }

    /// The proxy has stood still for this long.
    pub fn excuse(&mut self, now: Instant, span: Duration) {
        self.times.last_progress = self.times.last_progress.map(|last| now.min(last + span));
        // One gap holds the standstill, and the next is cut short by the catching up.
        self.unfair_gaps = 2;
        if self.has_first_token() {
            self.rate.restart(now);
        }
    }

    pub fn read(&mut self, now: Instant, chunk: &[u8], end: bool) -> News {
        if !chunk.is_empty() {
            self.times.first_byte.get_or_insert(now);
            self.times.last_byte = Some(now);
        }
        if let Some(start) = &mut self.error_body {
            start.extend(chunk.iter().take(ERROR_START - start.len()));
            self.times.last_progress = Some(now);
            return News { first_token: false, sample: None, routine: false };
        }
        let (before, tool_calls) = (self.clock_switches(), self.reader.tool_calls());
        let reading = self.reader.read(chunk);
        // Tool calls come in bursts after long silences. That is the model, not the load.
        let is_quiet = before.works_quietly || self.reader.tool_calls() != tool_calls;
        let mut sample = self.note(now, reading, is_quiet);
        if end {
            let reading = self.reader.finish();
            sample = self.note(now, reading, is_quiet).or(sample);
        }
        self.bytes += chunk.len() as u64;
        let after = self.clock_switches();
        let routine = !end && after == before && self.reader.error().is_none();
        News { first_token: after.has_token && !before.has_token, sample, routine }
    }

    /// The backend has announced quiet work, or the model is reasoning and may show only some of it.
    fn works_quietly(&self) -> bool {
        self.reader.in_quiet_work() || (self.expects.reasoning && self.times.first_text.is_none())
    }

    fn clock_switches(&self) -> ClockSwitches {
        ClockSwitches {
            kind: self.reader.kind(),
            has_token: self.has_first_token(),
            has_progress: self.times.last_progress.is_some(),
            works_quietly: self.works_quietly(),
            rate_runs: self.rate.start().is_some(),
            ended: self.reader.ended(),
        }
    }

    fn note(&mut self, now: Instant, reading: Reading, was_quiet: bool) -> Option<Sample> {
        let steady = self.has_events() && !was_quiet && !self.reader.in_quiet_work();
        if reading.progress {
            self.times.last_progress = Some(now);
            if self.has_first_token() && !steady {
                self.rate.restart(now);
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
        self.rate.add(now, &reading);
        let gap = self.arrivals.note(now, reading.tokens)?;
        self.gaps.add(gap);
        if self.unfair_gaps > 0 {
            self.unfair_gaps -= u8::from(gap.micros > 0);
            return None;
        }
        if steady && !self.reader_may_be_slow() { self.window.add(gap) } else { None }
    }
}
