//! The response side of a stream: paused until the commit point, then kept ready for an error event.
//!
//! The ABI cannot add data to a flowing stream. So after each chunk the filter sends on what Envoy
//! has buffered and pauses again, on an empty buffer that a tick can write to. An unfinished event
//! stays in that buffer, so that an error never lands inside one.

use core::ops::ControlFlow;

use tokenclock_core::client::{Change, Reply};

use super::buffer::BodyBuffer;
use super::step::{Followup, Step, Task, Tasks};
use crate::host::{Flow, Host, Piece, Side};

/// While a body is paused, one read above the buffer limit cuts it. Below this limit that happens
/// to ordinary streams, so bodies are never paused.
const SMALLEST_SAFE_LIMIT: usize = 256 << 10;

pub const MOST_BUFFERED: usize = 64 << 10;

/// After a read above `MOST_BUFFERED` the next may be huge, so the stream is not paused again until
/// this many in a row were small. Time would not do: a blocked client makes a long gap, then a burst.
const CALM_READS: u8 = 16;
const SMALL_READ: usize = 8 << 10;

/// The most of a response that the filter keeps from the client.
pub fn most_buffered(buffer_limit: usize) -> usize {
    if buffer_limit < SMALLEST_SAFE_LIMIT { 0 } else { MOST_BUFFERED }
}

/// An answer to one of the relay's callouts, which nobody reads.
pub fn unread_reply(status: u16) -> Reply {
    Reply { status, headers: Vec::new(), body: Vec::new() }
}

enum State {
    /// The client has seen nothing, so the filter can still answer in the backend's place.
    Uncommitted,
    Committed {
        /// The unfinished event, for the moment that it is out of Envoy's buffer.
        set_aside: Vec<u8>,
        /// Small reads still to come before a burst counts as over.
        burst: u8,
    },
    /// Envoy has made a reply of its own, and this is to take the place of its body.
    Rewriting(Vec<u8>),
    /// The relay takes each chunk, and nothing goes on.
    Relayed,
    /// The filter has answered.
    Answered,
    /// The stream waits for its reset.
    Cut { sent_error_event: bool },
}

/// What the core has made of the response so far.
#[derive(Clone, Copy)]
pub struct Framing {
    pub sends_error_events: bool,
    /// How many of the last bytes belong to an event that is still open.
    pub unfinished: usize,
}

pub struct ResponseSide {
    state: State,
    buffer: BodyBuffer,
}

impl ResponseSide {
    pub fn new() -> Self {
        Self { state: State::Uncommitted, buffer: BodyBuffer::new(Side::Response) }
    }

    pub fn is_answered(&self) -> bool {
        matches!(self.state, State::Rewriting(_) | State::Answered)
    }

    pub fn is_cut(&self) -> bool {
        matches!(self.state, State::Cut { .. })
    }

    pub fn headers_are_paused(&self) -> bool {
        self.buffer.has_headers()
    }

    pub fn answer(&mut self, host: &impl Host, reply: &Reply) {
        self.state = State::Answered;
        host.send_reply(reply);
    }

    /// Turns a local reply of Envoy's into the filter's: one local reply cannot replace another.
    pub fn rewrite(&mut self, host: &impl Host, reply: Reply, end: bool) {
        let mut changes = vec![Change::Set(":status", reply.status.to_string())];
        changes.extend(reply.headers.into_iter().map(|(name, value)| Change::Set(name, value)));
        if !end {
            changes.push(Change::Set("content-type", "application/json".into()));
            changes.push(Change::Set("content-length", reply.body.len().to_string()));
        }
        host.change_headers(Side::Response, &changes);
        self.state = State::Rewriting(reply.body);
    }

    pub fn commit(&mut self, host: &impl Host, changes: &[Change]) {
        host.change_headers(Side::Response, changes);
        self.state = State::Committed { set_aside: Vec::new(), burst: 0 };
    }

    /// The relay has a copy of the headers, so these may go.
    pub fn begin_relayed(&mut self) {
        self.state = State::Relayed;
    }

    /// Ends a callback whose bytes the relay has taken. Envoy would keep them for the callout. A pause
    /// spares each token the rest of its way there.
    pub fn drop_piece(&mut self, host: &impl Host, piece: Piece, buffer_limit: usize) -> Flow {
        self.buffer.discard(host);
        if piece.is_last() || most_buffered(buffer_limit) == 0 {
            return self.buffer.forward(host, piece);
        }
        self.buffer.pause()
    }

    /// Closes the stream of a relayed attempt, and with it the backend's request.
    pub fn cancel(&mut self, host: &impl Host) {
        match self.state {
            State::Uncommitted => self.answer(host, &unread_reply(499)),
            State::Relayed => _ = self.reset(host),
            _ => {}
        }
    }

    /// Ends the headers callback.
    pub fn after_headers(&mut self) -> Flow {
        match self.state {
            State::Uncommitted => self.buffer.pause_headers(),
            _ => Flow::Continue,
        }
    }

    /// The backend's bytes that are new in this callback; or how the callback ends, if the response
    /// is no longer the backend's.
    pub fn read(&mut self, host: &impl Host, piece: Piece) -> ControlFlow<Flow, Vec<u8>> {
        let chunk = self.buffer.read_new(host, piece);
        match &self.state {
            State::Uncommitted | State::Relayed => {}
            State::Committed { set_aside, .. } if set_aside.is_empty() => {}
            State::Committed { .. } => self.restore(host),
            State::Rewriting(body) => {
                self.buffer.replace(host, self.buffer.len(), body);
                self.state = State::Answered;
                return ControlFlow::Break(Flow::Continue);
            }
            State::Answered => return ControlFlow::Break(Flow::Continue),
            &State::Cut { sent_error_event } => {
                // Nothing may follow an error event, and nothing may make a cut stream look whole.
                self.buffer.discard(host);
                return ControlFlow::Break(match (piece.is_last(), sent_error_event) {
                    (false, _) => self.buffer.pause(),
                    (true, true) => self.buffer.forward(host, piece),
                    (true, false) => self.reset(host),
                });
            }
        }
        ControlFlow::Continue(chunk)
    }

    /// Ends a callback that brought `new` bytes.
    pub fn after_piece(
        &mut self,
        host: &impl Host,
        piece: Piece,
        new: usize,
        framing: Framing,
        buffer_limit: usize,
    ) -> Step {
        let State::Committed { burst, .. } = &mut self.state else {
            return self.buffer.pause().into();
        };
        let (buffer, most) = (&mut self.buffer, most_buffered(buffer_limit));
        let is_burst = new > most || (*burst > 0 && new > SMALL_READ);
        *burst = if is_burst { CALM_READS } else { burst.saturating_sub(1) };
        let stays_ready = framing.sends_error_events && most > 0 && !piece.is_last();
        if !stays_ready || *burst > 0 || framing.unfinished > most.min(buffer.len()) {
            return buffer.forward(host, piece).into();
        }
        let followup = if framing.unfinished == 0 && buffer.is_buffering() {
            buffer.resume(host);
            Followup::None
        } else if framing.unfinished == 0 {
            // A first chunk reaches Envoy's buffer only when this callback has returned.
            Followup::Defer(Tasks::Flush)
        } else if framing.unfinished < buffer.len() || buffer.has_headers() {
            Followup::Defer(Tasks::FlushAndRestore)
        } else {
            Followup::None
        };
        Step { flow: buffer.pause(), followup }
    }

    pub fn run_task(&mut self, host: &impl Host, task: Task, unfinished: usize) {
        match task {
            Task::Flush => self.flush(host, unfinished),
            Task::Restore => self.restore(host),
        }
    }

    /// Sends on a response that was committed outside its own callbacks.
    pub fn resume(&mut self, host: &impl Host, framing: Framing) -> Followup {
        if framing.sends_error_events {
            self.flush(host, framing.unfinished);
            Followup::Defer(Tasks::Restore)
        } else {
            self.buffer.resume(host);
            Followup::None
        }
    }

    /// Envoy sends on all of its buffer or nothing, so the unfinished event is set aside meanwhile.
    fn flush(&mut self, host: &impl Host, unfinished: usize) {
        let State::Committed { set_aside, .. } = &mut self.state else { return };
        let (len, buffer) = (self.buffer.len(), &mut self.buffer);
        if len <= unfinished && !buffer.has_headers() {
            return;
        }
        if (1..=len).contains(&unfinished) {
            let mut whole = buffer.read(host, 0, len);
            let rest = whole.split_off(whole.len().saturating_sub(unfinished));
            if buffer.replace(host, len, &whole) {
                *set_aside = rest;
            }
        }
        buffer.resume(host);
    }

    /// The unfinished event goes back as soon as it can: put in front of the next read, it could
    /// take the buffer over its limit.
    fn restore(&mut self, host: &impl Host) {
        if let State::Committed { set_aside, .. } = &mut self.state
            && !set_aside.is_empty()
        {
            self.buffer.replace(host, 0, &core::mem::take(set_aside));
        }
    }

    /// Puts an error event in place of the unfinished one, and says whether it could. `piece` is
    /// what the current callback shows, if that is one of this stream's.
    pub fn put_event(
        &mut self,
        host: &impl Host,
        piece: Option<Piece>,
        event: Vec<u8>,
        unfinished: usize,
        buffer_limit: usize,
    ) -> bool {
        self.restore(host);
        let buffer = &mut self.buffer;
        let reachable = matches!(piece, Some(Piece::Body { .. })) || buffer.is_buffering();
        let Some(whole) = buffer.len().checked_sub(unfinished) else { return false };
        reachable
            && buffer.may_grow_to(whole + event.len(), buffer_limit)
            && buffer.replace(host, buffer.len(), &[buffer.read(host, 0, whole), event].concat())
    }

    /// Ends the callback that [`Self::put_event`] succeeded in.
    pub fn forward(&mut self, host: &impl Host, piece: Piece) -> Flow {
        self.buffer.forward(host, piece)
    }

    /// Sends on what is buffered, and nothing after it. A tick cannot end a stream cleanly, so a
    /// reset must follow unless the backend ends it first.
    pub fn cut(&mut self, host: &impl Host, sent_error_event: bool) {
        self.restore(host);
        if self.buffer.len() > 0 || self.buffer.has_headers() {
            self.buffer.resume(host);
        }
        self.state = State::Cut { sent_error_event };
    }

    pub fn reset(&mut self, host: &impl Host) -> Flow {
        self.state = State::Cut { sent_error_event: false };
        host.reset();
        Flow::Pause
    }
}
