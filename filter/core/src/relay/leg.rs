//! One attempt's part in a relayed call. It does what the proxy does in the other set-ups: it holds
//! the response, passes it on, or drops it, as the attempt's call decides.

use core::time::Duration;

use super::outlet::ResponseHead;
use super::{Dismissal, End, Parts, Prospect, Relay};
use crate::attempt::answer::Answer;
use crate::attempt::fault::Fault;
use crate::client::cors::CorsHeaders;
use crate::client::{Change, Reply, error_event};
use crate::config::Backend;
use crate::headers::Headers;
use crate::names::{Cause, Continuation, Kind, Verdict};
use crate::request::Request;
use crate::store::calls::CallRecord;
use crate::time::Instant;
use crate::wire::{Edit, Splitter, Unit};

/// What follows an attempt's fault.
pub enum Sequel {
    /// Another attempt, once this one has closed.
    Another,
    /// The attempt beside it.
    Rival,
    /// The answer is ended with these bytes.
    End(Vec<u8>),
    Nothing,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Holding,
    /// The client gets its answer.
    Writing,
    /// The backend has sent an error event. That and what follows wait for the call's decision.
    Withholding,
    /// The client gets the backend's own word of its fault, as it is.
    Trailing,
    /// Nothing more of it is wanted.
    Dropped {
        is_followed: bool,
    },
}

pub struct Leg {
    relay: Relay,
    number: u32,
    kind: Kind,
    method: Option<Continuation>,
    stage: Stage,
    has_failed: bool,
    head: ResponseHead,
    splitter: Splitter,
    /// What has not been given to the client, and how many bytes that is.
    kept: Vec<(Vec<u8>, Unit)>,
    kept_bytes: usize,
    max_answer_size: usize,
    /// What the relay itself has found wrong with the answer.
    fault: Option<Fault>,
}

/// The attempt among the others.
impl Leg {
    /// Also gives the history that the attempt starts from. `None` if it is not wanted.
    pub fn join(relay: &Relay, number: u32, request: &Request) -> Option<(Self, CallRecord)> {
        let (kind, past) = relay.with(|it| it.attempts.join(number))??;
        let leg = Self {
            relay: relay.clone(),
            number,
            kind,
            method: None,
            stage: Stage::Holding,
            has_failed: false,
            head: ResponseHead::default(),
            splitter: Splitter::default(),
            kept: Vec::new(),
            kept_bytes: 0,
            max_answer_size: request.rule().max_answer_size,
            fault: None,
        };
        Some((leg, past))
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn dismissal(&self) -> Option<Dismissal> {
        self.relay.with(|it| it.attempts.dismissal(self.number))?.filter(|_| !self.is_dropped())
    }

    pub fn is_dropped(&self) -> bool {
        matches!(self.stage, Stage::Dropped { .. })
    }

    pub fn has_rival(&self) -> bool {
        self.asks(|it| it.attempts.has_other_than(self.number))
    }

    /// A call is hedged once, and not when the client has part of an answer.
    pub fn may_hedge(&self) -> bool {
        self.stage == Stage::Holding
            && self.asks(|it| !it.attempts.has_hedged() && !it.outlet.has_content())
    }

    pub fn start_hedge(&self, past: CallRecord) {
        self.relay.with(|it| it.attempts.start(Kind::Hedge, past));
    }

    /// The call's history, to which the attempt beside this one may have added.
    pub fn history(&self) -> (CallRecord, CorsHeaders) {
        self.relay.with(|it| it.attempts.history()).unwrap_or_default()
    }

    pub fn save(&self, record: &CallRecord, cors: &CorsHeaders) {
        self.relay.with(|it| it.attempts.set_history(record, cors));
    }

    /// Whether the client has headers, this attempt's or another's.
    pub fn is_open(&self) -> bool {
        self.asks(|it| it.outlet.is_open())
    }

    /// Whether the client has part of an answer, so that another attempt would have to continue it.
    pub fn has_content(&self) -> bool {
        self.asks(|it| it.outlet.has_content())
    }

    fn asks(&self, question: impl FnOnce(&mut Parts) -> bool) -> bool {
        self.relay.with(question).unwrap_or(false)
    }
}

/// Continuing an answer.
impl Leg {
    pub fn prospect(&self) -> Option<Prospect> {
        self.relay.with(|it| it.outlet.has_content().then(|| it.splice.prospect()))?
    }

    /// The changes to the body by which this backend takes up the answer, if it can.
    pub fn resume(
        &mut self,
        request: &Request,
        backend: &Backend,
        rule_cap: Option<u64>,
    ) -> Option<Vec<Edit>> {
        let (method, edits) =
            self.relay.with(|it| it.splice.resume(request, backend, rule_cap))??;
        self.method = Some(method);
        Some(edits)
    }

    pub fn method(&self) -> Option<Continuation> {
        self.method
    }

    /// After a prefill that has failed as such: says whether the answer will be replayed.
    pub fn fall_back_on_replay(&self) -> bool {
        self.method.is_some_and(|method| method != Continuation::Replay)
            && self.asks(|it| it.splice.fall_back_on_replay())
    }
}

/// The response.
impl Leg {
    pub fn keep_head(&mut self, headers: &Headers, changes: &[Change]) {
        self.head = ResponseHead::of(headers);
        self.head.change(changes);
    }

    /// Takes in a chunk that the `answer` has just read. Envoy's own reply has no answer.
    pub fn take(&mut self, now: Instant, answer: Option<&Answer>, chunk: &[u8]) {
        let (relay, mut splitter) = (self.relay.clone(), core::mem::take(&mut self.splitter));
        relay.with(|parts| {
            let size = parts.outlet.written() + self.kept_bytes + splitter.unfinished().len();
            if size + chunk.len() > self.max_answer_size {
                self.fault.get_or_insert(Fault::AnswerTooLarge(self.max_answer_size));
                return;
            }
            match answer.filter(|answer| answer.head().status == 200) {
                Some(answer) => splitter.split(answer.reader(), chunk, &mut |bytes, unit| {
                    self.take_unit(parts, now, bytes, unit);
                }),
                None => self.take_unit(parts, now, chunk, &Unit::Unread),
            }
        });
        self.splitter = splitter;
    }

    fn take_unit(&mut self, parts: &mut Parts, now: Instant, bytes: &[u8], unit: &Unit) {
        if self.stage == Stage::Writing && *unit == Unit::Error {
            self.stage = Stage::Withholding;
        }
        let Parts { outlet, splice, .. } = parts;
        match self.stage {
            Stage::Dropped { .. } => {}
            Stage::Holding | Stage::Withholding => {
                self.kept_bytes += bytes.len();
                self.kept.push((bytes.into(), unit.clone()));
            }
            Stage::Trailing => outlet.write(now, |output| output.extend_from_slice(bytes)),
            Stage::Writing if self.fault.is_some() => {}
            Stage::Writing => {
                if !outlet.write(now, |output| splice.pass(bytes, unit, output)) {
                    self.fault = Some(Fault::Upstream(Cause::Diverged));
                } else if *unit == Unit::Unread {
                    outlet.note_unread();
                } else if *unit != Unit::Filler {
                    outlet.note_content();
                }
            }
        }
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Gives the client the headers alone. Any attempt can still take over.
    pub fn open(&mut self, now: Instant, changes: &[Change]) {
        let mut head = self.head.clone();
        head.change(changes);
        self.relay.with(|it| it.outlet.open(now, head));
    }

    /// Gives the client the response, which has taken `waited` since dispatch. `has_events` says
    /// that it is a stream that can be read.
    pub fn commit(&mut self, now: Instant, changes: &[Change], has_events: bool, waited: Duration) {
        if self.stage != Stage::Holding || self.dismissal().is_some() {
            return;
        }
        let mut head = core::mem::take(&mut self.head);
        head.change(changes);
        self.relay.clone().with(|parts| {
            let starts_anew = self.kind == Kind::Continuation && self.method.is_none();
            if starts_anew || (parts.outlet.is_open() && !(has_events && parts.outlet.takes(&head)))
            {
                self.fault = Some(Fault::Upstream(Cause::Diverged));
                return;
            }
            parts.attempts.win(self.number, waited);
            parts.outlet.open(now, head);
            if !has_events {
                parts.outlet.note_unread();
            }
            self.go_on(parts, now, if self.has_failed { Stage::Trailing } else { Stage::Writing });
        });
    }

    fn go_on(&mut self, parts: &mut Parts, now: Instant, stage: Stage) {
        (self.stage, self.kept_bytes) = (stage, 0);
        for (bytes, unit) in core::mem::take(&mut self.kept) {
            self.take_unit(parts, now, &bytes, &unit);
        }
    }

    /// Answers the client in the backend's place, if it is still this attempt's to answer.
    pub fn reply(&mut self, reply: &Reply) {
        if self.stage == Stage::Holding && self.dismissal().is_none() {
            self.relay.with(|it| it.outlet.reply(reply));
            self.stage = Stage::Dropped { is_followed: false };
        }
    }

    /// The attempt has failed, and its call has decided what follows.
    pub fn fail(
        &mut self,
        now: Instant,
        fault: &Fault,
        backend: Option<&str>,
        answer: Option<&Answer>,
        sequel: Sequel,
    ) {
        self.has_failed = true;
        self.relay.clone().with(|parts| {
            let is_own = matches!(self.stage, Stage::Writing | Stage::Withholding);
            let is_last = matches!(sequel, Sequel::Nothing);
            // With no headers out, the call goes on to a commit or a reply.
            if is_last && !parts.outlet.is_open() {
                return;
            }
            // What the backend says of its own fault passes unchanged.
            let has_said = fault.cause().is_some() && self.fault.is_none();
            if is_last && is_own && has_said && parts.outlet.is_unread() {
                return;
            }
            if is_last && self.stage == Stage::Withholding && !parts.splice.has_broken() {
                return self.go_on(parts, now, Stage::Trailing);
            }
            let own_event = self.kept.iter().find(|(_, unit)| *unit == Unit::Error);
            let own_event = own_event.map(|(bytes, _)| bytes).filter(|it| it.ends_with(b"\n"));
            let event = own_event.cloned().or_else(|| match answer.filter(|_| is_own) {
                Some(answer) if !answer.reader().ended() => {
                    error_event(fault, backend, answer.reader())
                }
                _ => error_event(fault, backend, &parts.outlet.reader()?),
            });
            self.stage = Stage::Dropped { is_followed: matches!(sequel, Sequel::Another) };
            match sequel {
                Sequel::Another if parts.outlet.has_content() => parts.splice.note_fault(event),
                Sequel::Another => {}
                Sequel::Rival => _ = parts.attempts.leave(self.number),
                Sequel::End(bytes) => parts.outlet.end_with(&bytes, End::Clean),
                Sequel::Nothing => parts.outlet.fail(parts.splice.take_first_fault().or(event)),
            }
        });
    }

    /// The backend has ended its response.
    pub fn finish(&mut self) {
        if matches!(self.stage, Stage::Writing | Stage::Trailing) && self.fault.is_none() {
            self.relay.with(|it| it.outlet.end_with(self.splitter.unfinished(), End::Clean));
            self.stage = Stage::Dropped { is_followed: false };
        }
    }

    /// The attempt's stream has closed. If the answer `is_whole`, it has lacked only its last bytes.
    /// Says whether the call ends with it.
    pub fn close(self, is_whole: bool) -> bool {
        self.asks(|Parts { attempts, outlet, splice, .. }| {
            if !attempts.leave(self.number) {
                return attempts.abandoned() == Some(self.number);
            }
            match self.stage {
                Stage::Dropped { is_followed: true } => {
                    let (past, _) = attempts.history();
                    let kind = match past.verdict {
                        _ if outlet.has_content() => Kind::Continuation,
                        Some(Verdict::AwaitModel) => Kind::Poll,
                        _ => Kind::Retry,
                    };
                    attempts.start(kind, past);
                }
                _ if attempts.has_any() => {}
                _ if !outlet.is_open() => {
                    outlet.hand_back();
                    return false;
                }
                Stage::Writing if is_whole => outlet.end_with(&splice.missing_end(), End::Clean),
                Stage::Trailing if !outlet.is_unread() => outlet.end_with(&[], End::Clean),
                _ => outlet.fail(splice.take_first_fault()),
            }
            !attempts.has_any()
        })
    }
}
