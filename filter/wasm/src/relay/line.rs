//! The streams of one relayed call, and the host calls that carry out what its relay asks for.

use core::cell::RefCell;
use std::rc::Rc;

use hashbrown::HashMap;
use tokenclock_core::client::Change;
use tokenclock_core::names::header;
use tokenclock_core::relay::{End, Order, Relay, ResponseHead};

use super::Ticket;
use crate::host::{Flow, Host, Piece, Property, Side};

/// Writing past the front listener's buffer limit crashes Envoy, and no limit is below this.
const SLICE: usize = 16 << 10;

/// What the client's stream has had.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Nothing,
    /// The carrier's reply is on its way to the writer.
    Opening,
    /// The writer has paused on an empty buffer.
    Open,
    /// Nothing more can be written.
    Shut,
}

/// Clones are the same line.
#[derive(Clone)]
pub struct Line(Rc<RefCell<State>>);

/// Lines by a number. Clones share them.
#[derive(Clone, Default)]
pub struct Index(Rc<RefCell<HashMap<u32, Line>>>);

impl Index {
    pub fn insert(&self, number: u32, line: &Line) {
        _ = self.0.try_borrow_mut().map(|mut lines| lines.insert(number, line.clone()));
    }

    pub fn remove(&self, number: u32) -> Option<Line> {
        self.0.try_borrow_mut().ok()?.remove(&number)
    }

    pub fn get(&self, number: u32) -> Option<Line> {
        self.0.try_borrow().ok()?.get(&number).cloned()
    }
}

struct State {
    /// The VM's callouts, by their tokens. The SDK tells of a callout's end to whichever context's
    /// callback has made it, which in an errand is some root's.
    by_token: Index,
    /// The writer's root context.
    root: u32,
    /// Its `line` is the writer's context.
    ticket: Ticket,
    holder: Option<u32>,
    stage: Stage,
    has_errand: bool,
    carrier: Option<Box<Carrier>>,
}

struct Carrier {
    context: u32,
    relay: Relay,
    /// The request's body stays in Envoy's buffer, from where each attempt copies it.
    body_len: usize,
    cluster: String,
    /// For the reply that has been sent, until its callback.
    head: Option<ResponseHead>,
    callouts: Vec<Callout>,
}

struct Callout {
    attempt: u32,
    token: u32,
    /// The filter's context for it, once it has come.
    context: Option<u32>,
}

/// What the callbacks of its streams tell it. Each of these is about Envoy's current context.
impl Line {
    pub fn new(root: u32, ticket: Ticket, by_token: Index) -> Self {
        let (holder, carrier) = (None, None);
        let state = State {
            by_token,
            root,
            ticket,
            holder,
            stage: Stage::Nothing,
            has_errand: false,
            carrier,
        };
        Self(Rc::new(RefCell::new(state)))
    }

    pub fn id(&self) -> u32 {
        self.with(|it| Some(it.ticket.line)).unwrap_or_default()
    }

    pub fn relay(&self) -> Option<Relay> {
        self.with(|it| Some(it.carrier.as_ref()?.relay.clone()))
    }

    /// The request has come to the holder. If the front hop sends it again, it is not relayed.
    pub fn set_holder(&self, context: u32) {
        self.with(|it| it.carrier.is_none().then(|| it.holder = Some(context)));
    }

    pub fn is_ready(&self) -> bool {
        self.with(|it| Some(it.holder.is_some() && it.carrier.is_none())).unwrap_or(false)
    }

    /// Makes the current stream the carrier, and starts the first attempt.
    pub fn carry(&self, host: &impl Host, context: u32, relay: Relay, body_len: usize) {
        self.with(|it| {
            let cluster = match it.stage != Stage::Shut && host.enter(it.ticket.line) {
                true => host.text_property(Property::Cluster),
                false => String::new(),
            };
            let (head, callouts) = (None, Vec::new());
            it.carrier =
                Some(Box::new(Carrier { context, relay, body_len, cluster, head, callouts }));
            it.follow_orders(self, host, &mut |_| ());
            host.enter(context).then_some(())
        });
    }

    pub fn set_attempt(&self, attempt: u32, context: u32) {
        self.with(|it| {
            let callouts = &mut it.carrier.as_mut()?.callouts;
            callouts.iter_mut().find(|callout| callout.attempt == attempt)?.context = Some(context);
            Some(())
        });
    }

    pub fn end_callout(&self, token: u32) {
        self.with(|it| {
            let Carrier { callouts, relay, .. } = &mut **it.carrier.as_mut()?;
            let place = callouts.iter().position(|callout| callout.token == token)?;
            relay.lose(callouts.remove(place).attempt);
            Some(())
        });
    }

    /// The carrier's reply gets the backend's headers only here, where they may be any bytes.
    pub fn carrier_headers(&self, host: &impl Host) {
        self.with(|it| {
            let head = it.carrier.as_mut()?.head.take()?;
            host.change_header(Side::Response, &Change::Remove("content-type"));
            if it.stage == Stage::Opening {
                host.change_header(Side::Response, &Change::Remove("content-length"));
            }
            head.headers.iter().for_each(|(name, value)| host.add_response_header(name, value));
            Some(())
        });
    }

    /// With trailers to come, the reply's one byte does not end the stream.
    pub fn carrier_body(&self, host: &impl Host) {
        self.with(|it| (it.stage == Stage::Opening).then(|| host.add_empty_trailers()));
    }

    pub fn holder_trailers(&self) -> Flow {
        let holds = self.with(|it| Some(it.stage == Stage::Opening)).unwrap_or(false);
        if holds { Flow::Pause } else { Flow::Continue }
    }

    pub fn writer_body(&self, host: &impl Host, piece: Piece) -> Flow {
        let flow = self.with(|it| match (it.stage, piece) {
            (Stage::Opening, Piece::Body { size, end: false }) => {
                host.replace_body(Side::Response, size, &[]);
                it.stage = Stage::Open;
                Some(Flow::Pause)
            }
            _ => None,
        });
        flow.unwrap_or(Flow::Continue)
    }

    /// The client's stream or the carrier has closed.
    pub fn shut(&self) {
        self.with(|it| {
            it.stage = Stage::Shut;
            it.carrier.as_ref()?.callouts.iter().for_each(|own| _ = it.by_token.remove(own.token));
            Some(())
        });
    }

    fn with<R>(&self, work: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
        work(&mut *self.0.try_borrow_mut().ok()?)
    }
}

/// Its own work, which leaves Envoy's current context changed.
impl Line {
    /// Sends the client what there is for it. Envoy acts when the callback has returned, so it must
    /// come at most once in each.
    pub fn flush(&self, host: &impl Host) {
        self.with(|it| it.flush(host));
    }

    /// Whether an errand must follow, and none is on its way.
    pub fn needs_errand(&self) -> bool {
        let needs = self.with(|it| {
            let relay = &it.carrier.as_ref().filter(|_| !it.has_errand)?.relay;
            let can_write = matches!(it.stage, Stage::Nothing | Stage::Open);
            Some(relay.has_orders() || (can_write && relay.has_output()))
        });
        needs.unwrap_or(false)
    }

    /// If it needs an errand, which the caller must then post: the root context that owns it.
    pub fn ask_for_errand(&self) -> Option<u32> {
        self.needs_errand().then_some(())?;
        self.with(|it| {
            it.has_errand = true;
            Some(it.root)
        })
    }

    /// Does what no stream's callback may. A reply that is sent to another stream, for one, would
    /// override what that callback returns. `cancel` closes the attempt that has this context.
    pub fn run_errand(&self, host: &impl Host, cancel: &mut dyn FnMut(u32)) {
        self.with(|it| {
            it.has_errand = false;
            it.follow_orders(self, host, cancel);
            if it.stage == Stage::Nothing { it.reply(host) } else { it.flush(host) }
        });
    }
}

impl State {
    fn follow_orders(
        &mut self,
        line: &Line,
        host: &impl Host,
        cancel: &mut dyn FnMut(u32),
    ) -> Option<()> {
        let carrier = self.carrier.as_mut()?;
        loop {
            match carrier.relay.next_order()? {
                Order::Start(attempt) => {
                    match carrier.call(host, Ticket { attempt: Some(attempt), ..self.ticket }) {
                        Some(token) => {
                            self.by_token.insert(token, line);
                            carrier.callouts.push(Callout { attempt, token, context: None })
                        }
                        None => carrier.relay.lose(attempt),
                    }
                }
                // One that has not come yet is turned away when it does.
                Order::Cancel(attempt) => {
                    let own = carrier.callouts.iter().filter(|callout| callout.attempt == attempt);
                    own.filter_map(|callout| callout.context).for_each(&mut *cancel);
                }
            }
        }
    }

    fn reply(&mut self, host: &impl Host) -> Option<()> {
        let carrier = self.carrier.as_mut()?;
        let (relay, head) = (&carrier.relay, carrier.relay.take_head()?);
        self.stage = Stage::Shut;
        host.enter(carrier.context).then_some(())?;
        match relay.rest() {
            Some(0) => host.send_status(head.status, &[]),
            Some(..=SLICE) if head.had_length => {
                relay.take_output(SLICE, |body| host.send_status(head.status, body));
            }
            _ => {
                self.stage = Stage::Opening;
                host.send_status(head.status, b".");
            }
        }
        carrier.head = Some(head);
        Some(())
    }

    fn flush(&mut self, host: &impl Host) -> Option<()> {
        let carrier = self.carrier.as_ref().filter(|_| self.stage == Stage::Open)?;
        carrier.relay.take_output(SLICE, |slice| {
            if host.enter(self.ticket.line) && host.append_response_body(slice) {
                host.resume(Side::Response);
            }
        });
        let end = carrier.relay.take_end()?;
        self.stage = Stage::Shut;
        match end {
            End::Clean => host.enter(self.holder?).then(|| host.resume(Side::Response)),
            // It takes a moment to cross the inner hop, in which the last slice gets out.
            End::Reset => host.enter(carrier.context).then(|| host.reset()),
        }
    }
}

impl Carrier {
    /// Sends the request to the inner listener again. Gives the callout's token.
    fn call(&self, host: &impl Host, ticket: Ticket) -> Option<u32> {
        host.enter(self.context).then_some(())?;
        let body = host.read_body(Side::Request, 0, self.body_len);
        let (block, count) = (host.headers(Side::Request), ticket.attempt?.to_string());
        let (headers, ticket) = (block.parse(), ticket.write(None));
        let replaced = ["content-length", header::ENVOY_ATTEMPT_COUNT];
        let kept = headers.0.iter().filter(|(name, _)| !replaced.contains(name));
        let texts = kept.map(|(name, value)| Some((*name, str::from_utf8(value).ok()?)));
        let own = [(header::RELAY, &*ticket), (header::ENVOY_ATTEMPT_COUNT, &*count)];
        let headers = texts.chain(own.map(Some)).collect::<Option<_>>()?;
        // Should the VM die, this is what closes a silent backend's request.
        let limit = self.relay.time_left(host.now());
        (body.len() == self.body_len)
            .then(|| host.call_out(&self.cluster, headers, &body, limit))?
    }
}
