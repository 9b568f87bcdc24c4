//! The request side of a stream: paused until it is dispatched, and changed on its way.

use tokenclock_core::client::Reply;
use tokenclock_core::config::Config;
use tokenclock_core::headers::Headers;
use tokenclock_core::time::Instant;
use tokenclock_core::wire::{Edit, apply_edits};

use super::buffer::BodyBuffer;
use super::header_pause::UploadWatch;
use super::refusal::Refusal;
use super::upload::Upload;
use crate::host::{Flow, Host, Piece, Side};

enum State {
    /// No backend has seen the request.
    Undispatched {
        admit: Admit,
        /// The client may be waiting for a 100 Continue from the backend before it sends the body.
        expects_continue: bool,
        watch: Option<UploadWatch>,
    },
    /// Dispatched, but the body is buffered until it is whole, to be edited.
    Collecting,
    /// Dispatched, and the body flows on as it comes.
    Forwarding,
    /// All of the body has gone on.
    Sent,
    /// The filter will answer when the upload has ended, and drops it meanwhile.
    Draining(Box<Refusal>),
    /// The filter has answered.
    Answered,
}

/// When the core is asked to admit the request.
#[derive(Clone, Copy, PartialEq)]
enum Admit {
    AtOnce,
    AfterBody,
}

/// What is to be done with the piece that has just been read.
pub enum Next {
    Buffer,
    Admit { can_wait: bool },
    EditAndForward,
    Forward,
}

pub struct RequestSide {
    state: State,
    upload: Upload,
    buffer: BodyBuffer,
}

impl RequestSide {
    /// The relay takes a request only whole, and `is_offered` one that is not too large for that.
    /// `needs_body` says whether the core must see the body before it can admit the request.
    pub fn new(
        headers: &Headers,
        end: bool,
        config: &Config,
        is_offered: bool,
        needs_body: impl FnOnce() -> bool,
    ) -> Self {
        let upload = Upload::new(headers.number("content-length"), end, config);
        // Reading a small body first means that even a refused request has its model in the
        // timeline, and that an upload takes no slot.
        let reads_first =
            upload.has_little_to_come() || (is_offered && !upload.is_too_large()) || needs_body();
        let state = State::Undispatched {
            admit: if reads_first { Admit::AfterBody } else { Admit::AtOnce },
            expects_continue: headers.get("expect").is_some(),
            watch: None,
        };
        Self { state, upload, buffer: BodyBuffer::new(Side::Request) }
    }

    pub fn upload(&self) -> &Upload {
        &self.upload
    }

    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    pub fn is_undispatched(&self) -> bool {
        matches!(self.state, State::Undispatched { .. })
    }

    /// Whether the filter keeps the body from the backend for now.
    pub fn keeps_body(&self) -> bool {
        matches!(self.state, State::Undispatched { .. } | State::Collecting)
    }

    pub fn is_sent(&self) -> bool {
        matches!(self.state, State::Sent)
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.state, State::Draining(_) | State::Answered)
    }

    pub fn waits_for_body(&self) -> bool {
        matches!(self.state, State::Undispatched { admit: Admit::AfterBody, .. })
    }

    pub fn expects_continue(&self) -> bool {
        matches!(self.state, State::Undispatched { expects_continue: true, .. })
    }

    /// Whether more of the body is coming, which no backend will read.
    pub fn is_uploading(&self) -> bool {
        self.is_undispatched() && !self.expects_continue() && !self.upload.has_ended()
    }

    pub fn watch(&self) -> Option<UploadWatch> {
        match self.state {
            State::Undispatched { watch, .. } => watch,
            _ => None,
        }
    }

    pub fn set_watch(&mut self, to: Option<UploadWatch>) {
        if let State::Undispatched { watch, .. } = &mut self.state {
            *watch = to;
        }
    }

    /// Ends the headers callback.
    pub fn pause_headers(&mut self) -> Flow {
        self.buffer.pause_headers()
    }

    /// The bytes that are new in this callback.
    pub fn read(&mut self, host: &impl Host, piece: Piece, config: &Config) -> Vec<u8> {
        self.set_watch(None);
        let chunk = self.buffer.read_new(host, piece);
        self.upload.advance(piece, chunk.len(), self.buffer.len(), config);
        chunk
    }

    pub fn next(&self) -> Next {
        let (ended, too_large) = (self.upload.has_ended(), self.upload.is_too_large());
        match self.state {
            State::Undispatched { admit: Admit::AfterBody, .. } if self.upload.lacks_start() => {
                Next::Buffer
            }
            State::Undispatched { .. } if too_large => Next::Admit { can_wait: false },
            State::Undispatched { admit: Admit::AfterBody, .. } if !ended => Next::Buffer,
            State::Undispatched { .. } => Next::Admit { can_wait: true },
            State::Collecting if too_large => Next::Forward,
            State::Collecting if ended => Next::EditAndForward,
            State::Collecting => Next::Buffer,
            _ => Next::Forward,
        }
    }

    /// Ends a callback after the headers, keeping what has come.
    pub fn pause(&mut self, piece: Piece) -> Flow {
        if piece == Piece::Trailers { Flow::Pause } else { self.buffer.pause() }
    }

    /// Ends a callback after the headers, sending on what has come.
    pub fn forward(&mut self, host: &impl Host, piece: Piece) -> Flow {
        self.state = if self.upload.has_ended() { State::Sent } else { State::Forwarding };
        self.buffer.forward(host, piece)
    }

    /// The request may go to its backend as it is.
    pub fn dispatch(&mut self) {
        self.state = State::Forwarding;
    }

    /// The headers may go to the backend, but the body only when it is whole.
    pub fn dispatch_and_collect(&mut self) {
        self.state = State::Collecting;
    }

    /// Sends on a request that was dispatched outside its own callbacks.
    pub fn resume(&mut self, host: &impl Host) {
        // The start of a body that is to be edited would go with the headers, so they wait for the rest.
        if !matches!(self.state, State::Collecting) || self.buffer.len() == 0 {
            self.buffer.resume(host);
        }
    }

    /// Says whether the body has changed.
    pub fn edit(&mut self, host: &impl Host, edits: &[Edit]) -> bool {
        let Some(len) = edits.last().map(|edit| edit.range.end) else { return false };
        let start = self.buffer.read(host, 0, len);
        start.len() == len && self.buffer.replace(host, len, &apply_edits(&start, edits))
    }

    pub fn start_draining(&mut self, host: &impl Host, refusal: Refusal) {
        self.state = State::Draining(Box::new(refusal));
        self.buffer.discard(host);
    }

    /// Drops a piece of a refused request. The callback must then pause.
    pub fn drain(&mut self, host: &impl Host, now: Instant, piece: Piece) {
        if let State::Draining(refusal) = &mut self.state {
            refusal.note_bytes(now);
            self.buffer.discard_new(host, piece);
            self.buffer.pause();
        }
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        match &self.state {
            State::Draining(refusal) => Some(refusal),
            _ => None,
        }
    }

    /// The filter answers now, so no more of the request goes on. Gives the reply that was waiting
    /// for the upload, if one was.
    pub fn stop(&mut self) -> Option<Reply> {
        match core::mem::replace(&mut self.state, State::Answered) {
            State::Draining(refusal) => Some(refusal.into_reply()),
            _ => None,
        }
    }
}
