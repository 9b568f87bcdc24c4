//! What the client has seen. Only this module makes a commit, a reply or a cut.
//!
//! Until the commit point the client has seen nothing, so the filter can answer in the backend's
//! place, or have the call retried. After it, a response can only be passed on or cut.

mod action;
pub(crate) mod advice;
pub(crate) mod cors;
pub(crate) mod hold;
pub(crate) mod labels;
mod messages;

pub use action::{Action, Change, Reply};

use self::advice::Advice;
use self::cors::CorsHeaders;
use self::labels::Labels;
use crate::attempt::answer::Answer;
use crate::attempt::fault::Fault;
use crate::config::Config;
use crate::headers::Headers;
use crate::names::header;
use crate::wire::{Api, Failure, StreamReader};

#[derive(Debug, Default, PartialEq, Eq)]
enum Seen {
    #[default]
    Nothing,
    /// Still nothing: a response is kept back, and `room` more bytes of it can be.
    Held { room: usize },
    /// The backend's headers.
    Committed,
    /// An error of the filter's, or of Envoy's.
    Error,
}

#[derive(Default)]
pub(crate) struct Client {
    seen: Seen,
}

/// The changes that keep a backend, LLM or not, from asking the front hop for a retry, and a
/// replica's address from the client: Envoy's session filter adds that to responses.
pub fn strip_mark(config: &Config, headers: &Headers) -> Vec<Change> {
    let present =
        [header::RETRY, header::REPLICA].into_iter().filter(|it| headers.get(it).is_some());
    let status = config.mark_status.filter(|&mark| headers.number(":status") == Some(mark));
    present
        .map(Change::Remove)
        .chain(status.map(|_| Change::Set(":status", "502".into())))
        .collect()
}

/// The event that tells the client of a stream, which `reader` has read, of a fault.
pub(crate) fn error_event(
    fault: &Fault,
    backend: Option<&str>,
    reader: &StreamReader,
) -> Option<Vec<u8>> {
    let (status, message) = messages::explain(fault, backend);
    reader.error_event(&Failure { status, reason: fault.outcome(), message: &message })
}

/// The changes with which a backend's headers go to the client. `may_add_event` says that the
/// response may get an error event later.
pub(crate) fn header_changes(
    answer: &Answer,
    labels: &Labels<'_>,
    advice: Option<Advice>,
    may_add_event: bool,
) -> Vec<Change> {
    let mut changes = Vec::with_capacity(4);
    if let Some(advice) = advice {
        let (name, value) = advice.header();
        changes.push(Change::Set(name, value));
        changes.extend(advice.status().map(|it| Change::Set(":status", it.to_string())));
    }
    // To replace a header, Envoy builds an index of them all, and keeps it while the stream lasts.
    for (name, value) in labels.headers() {
        let adds = !answer.head().has_our_labels || name == "server-timing";
        changes.push(if adds { Change::Add(name, value) } else { Change::Set(name, value) });
    }
    if may_add_event && answer.head().has_length {
        changes.push(Change::Remove("content-length"));
    }
    changes
}

impl Client {
    pub fn is_held(&self) -> bool {
        matches!(self.seen, Seen::Held { .. })
    }

    pub fn is_committed(&self) -> bool {
        self.seen == Seen::Committed
    }

    /// Keeps the response back, until more than `room` bytes of its body have come.
    pub fn hold(&mut self, room: usize) {
        self.seen = Seen::Held { room };
    }

    /// Counts bytes of a held body. Says whether the proxy can keep them too.
    pub fn keep(&mut self, bytes: usize) -> bool {
        let Seen::Held { room } = &mut self.seen else { return false };
        let fits = bytes <= *room;
        *room = room.saturating_sub(bytes);
        fits
    }

    /// Envoy has dropped headers that had been let go, but not sent yet.
    pub fn lose_headers(&mut self) {
        self.seen = Seen::Nothing;
    }

    /// Lets the backend's response go, with these [`header_changes`].
    pub fn commit(&mut self, changes: Vec<Change>) -> Action {
        self.seen = Seen::Committed;
        Action::Commit(changes)
    }

    /// Lets a reply of Envoy's own go as it is.
    pub fn pass_envoy_reply(&mut self) -> Action {
        self.seen = Seen::Error;
        Action::Commit(Vec::new())
    }

    /// Answers with an error in the client's own dialect. Also gives the error's status, which the
    /// reply has unless it is marked for a retry.
    pub fn reply(
        &mut self,
        dialect: Api,
        fault: &Fault,
        labels: &Labels<'_>,
        advice: Option<Advice>,
        cors: CorsHeaders,
    ) -> (Action, u16) {
        let (status, message) = messages::explain(fault, labels.backend);
        let mut headers = labels.headers();
        self.seen = Seen::Error;
        headers.extend(cors);
        headers.push((header::REASON, fault.outcome().to_string()));
        headers.extend(advice.map(Advice::header));
        if status == 429 {
            headers.push(("retry-after", "1".into()));
        }
        let body =
            dialect.error_body(&Failure { status, reason: fault.outcome(), message: &message });
        let sent_status = advice.and_then(Advice::status).unwrap_or(status);
        (Action::Reply(Reply { status: sent_status, headers, body }), status)
    }

    /// Ends a committed response, with an error event if there is a stream `open_to_event`.
    pub fn cut(
        &mut self,
        fault: &Fault,
        backend: Option<&str>,
        open_to_event: Option<&Answer>,
    ) -> Action {
        self.seen = Seen::Error;
        Action::Cut(open_to_event.and_then(|answer| error_event(fault, backend, answer.reader())))
    }

    /// Ends a response that the backend has left open, and of which the client needs no more.
    pub fn close(&self) -> Action {
        Action::Cut(None)
    }
}
