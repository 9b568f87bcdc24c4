//! The model's event loop and filter manager.

use core::cell::{Ref, RefCell, RefMut};
use core::time::Duration;
use std::rc::Rc;

use super::calls::ModelHost;
use super::lane::{Data, End, HeaderList, Iteration, Lane, Message};
use super::state::{AfterCall, Exchange, RootContext, Settings, State};
use crate::host::{Flow, Piece, Side};

/// Envoy overflows the VM's stack at about 450 actions that run inside one another.
const DEEPEST_NESTING: usize = 400;

#[derive(Clone, Copy, Debug)]
pub enum Callback {
    Configure,
    Tick,
    QueueReady(u32),
    CreateStream {
        root: u32,
    },
    Headers {
        side: Side,
        end: bool,
    },
    Body(Side, Piece),
    Log,
    /// `on_done`, then `on_delete`.
    Delete,
}

/// A proxy-wasm module. The result counts only for headers and bodies.
pub trait Module {
    fn new(host: ModelHost) -> Self;
    fn call(&mut self, context: u32, callback: Callback) -> Flow;
}

pub struct Proxy<M> {
    state: Rc<RefCell<State>>,
    module: M,
    last_id: u32,
    nesting: usize,
}

fn list(headers: &[(&str, &str)]) -> HeaderList {
    headers.iter().map(|(name, value)| (name.to_string(), value.as_bytes().into())).collect()
}

/// What a test does to the proxy. Ticks and queue messages come only when it asks for them.
impl<M: Module> Proxy<M> {
    pub fn new(settings: Settings) -> Self {
        let state = Rc::new(RefCell::new(State::new(settings)));
        Self { module: M::new(ModelHost::new(state.clone())), state, last_id: 0, nesting: 0 }
    }

    /// Makes a root context, which gets the streams from now on.
    pub fn configure(&mut self, configuration: &str) -> u32 {
        self.last_id += 1;
        let root = RootContext { configuration: configuration.into(), ..RootContext::default() };
        self.state.borrow_mut().roots.insert(self.last_id, root);
        self.call(self.last_id, Callback::Configure);
        self.last_id
    }

    /// As Envoy does after a reload, once the root context's last stream has ended.
    pub fn remove_root(&mut self, root: u32) {
        self.call(root, Callback::Delete);
        self.state.borrow_mut().roots.remove(&root);
    }

    /// Begins a stream, and gives its id.
    pub fn request(&mut self, headers: &[(&str, &str)], end: bool) -> u32 {
        self.last_id += 1;
        let (id, mut state) = (self.last_id, self.state.borrow_mut());
        let root = *state.roots.keys().last().expect("no configuration");
        let request_size = headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        state.exchanges.insert(id, Exchange { root, request_size, ..Exchange::default() });
        drop(state);
        self.call(id, Callback::CreateStream { root });
        self.receive_headers(id, Side::Request, list(headers), end);
        id
    }

    pub fn respond(&mut self, id: u32, headers: &[(&str, &str)], end: bool) {
        assert!(self.backend(id).headers.is_some(), "the backend has no request to answer");
        if !self.is_closed(id) {
            self.exchange(id).details = "via_upstream".into();
            self.receive_headers(id, Side::Response, list(headers), end);
        }
    }

    /// One read from the client or the backend.
    pub fn send(&mut self, id: u32, side: Side, bytes: &[u8], end: bool) {
        if self.exchange(id).is_over(side) {
            return;
        }
        if side == Side::Request {
            self.exchange(id).request_size += bytes.len();
        }
        let mut lane = self.lane(id, side);
        assert!(lane.sender_end == End::Open, "the test sent data after the end");
        lane.sender_end = if end { End::Clean } else { End::Open };
        lane.data = Data::Chunk(bytes.into());
        if lane.iteration == Iteration::StoppedAll {
            lane.buffer_chunk();
            drop(lane);
        } else {
            drop(lane);
            self.show_body(id, side, end);
        }
        self.lane(id, side).data = Data::Nothing;
    }

    pub fn send_trailers(&mut self, id: u32, side: Side) {
        self.lane(id, side).sender_end = End::Trailers;
        if self.lane(id, side).iteration != Iteration::StoppedAll {
            self.show_trailers(id, side);
        }
    }

    pub fn backend_resets(&mut self, id: u32) {
        let when = if self.lane(id, Side::Response).headers.is_some() { "after" } else { "before" };
        let details = format!("upstream_reset_{when}_response_started{{connection_termination}}");
        let status = if when == "after" { 502 } else { 503 };
        self.envoy_replies(id, status, &details);
    }

    pub fn client_leaves(&mut self, id: u32) {
        if !self.is_closed(id) {
            self.exchange(id).details = "downstream_remote_disconnect".into();
            self.reset(id);
        }
    }

    /// Runs the event loop for this long.
    pub fn wait(&mut self, span: Duration) {
        let until = self.state.borrow().now + span;
        loop {
            while self.deliver_message() {}
            let left = until - self.state.borrow().now;
            if !self.tick_within(left) {
                return self.stand_still(left);
            }
        }
    }

    /// Runs the earliest tick, if it is due within `span`, and says whether it was. No queue's
    /// message is delivered first.
    pub fn tick_within(&mut self, span: Duration) -> bool {
        let mut state = self.state.borrow_mut();
        let timers = state.roots.iter().filter_map(|(id, root)| Some((root.timer?, *id)));
        let Some(((due, period), root)) = timers.min() else { return false };
        if due > state.now + span {
            return false;
        }
        state.now = state.now.max(due);
        state.roots.get_mut(&root).unwrap().timer = Some((state.now + period, period));
        drop(state);
        self.call(root, Callback::Tick);
        true
    }

    /// Wakes the module for one queue message, and says whether there was one.
    pub fn deliver_message(&mut self) -> bool {
        let Some((root, queue)) = self.state.borrow_mut().posted.pop_front() else { return false };
        if self.state.borrow().roots.contains_key(&root) {
            self.call(root, Callback::QueueReady(queue));
        }
        true
    }

    /// Time passes, and the worker does nothing.
    pub fn stand_still(&mut self, span: Duration) {
        let mut state = self.state.borrow_mut();
        state.now = state.now + span;
    }

    pub fn put_wall_clock_forward(&mut self, span: Duration) {
        self.state.borrow_mut().wall_origin += span;
    }

    pub fn backend(&self, id: u32) -> Ref<'_, Message> {
        Ref::map(self.state.borrow(), |state| &state.exchanges[&id].request.received)
    }

    pub fn client(&self, id: u32) -> Ref<'_, Message> {
        Ref::map(self.state.borrow(), |state| &state.exchanges[&id].response.received)
    }

    pub fn is_closed(&self, id: u32) -> bool {
        self.exchange(id).closed
    }

    pub fn filter_state(&self, id: u32, name: &str) -> Option<String> {
        self.exchange(id).filter_state.get(name).cloned()
    }

    pub fn host_calls(&self) -> usize {
        self.state.borrow().host_calls
    }
}

/// What Envoy does.
impl<M: Module> Proxy<M> {
    fn exchange(&self, id: u32) -> RefMut<'_, Exchange> {
        RefMut::map(self.state.borrow_mut(), |state| state.exchanges.get_mut(&id).unwrap())
    }

    fn lane(&self, id: u32, side: Side) -> RefMut<'_, Lane> {
        RefMut::map(self.exchange(id), |exchange| exchange.lane(side))
    }

    /// What the module has asked for is done before Envoy looks at what the callback returned. All
    /// contexts share one list, and any callback that an action causes works on the rest of it.
    fn call(&mut self, context: u32, callback: Callback) -> Flow {
        let mut state = self.state.borrow_mut();
        (state.called, state.current) = (context, context);
        drop(state);
        self.nesting += 1;
        assert!(self.nesting < DEEPEST_NESTING, "Envoy crashed: the VM's stack overflowed");
        let flow = self.module.call(context, callback);
        while let Some((id, action)) = self.next_after_call() {
            match action {
                AfterCall::Resume(side) => self.resume(id, side),
                AfterCall::Reply(reply) => {
                    let mut headers = list(&[("content-type", "application/json")]);
                    headers.extend(reply.headers.into_iter().map(|(n, v)| (n.into(), v.into())));
                    self.local_reply(id, reply.status, headers, &reply.body, "");
                }
                AfterCall::Reset => self.reset(id),
            }
        }
        self.nesting -= 1;
        flow
    }

    fn next_after_call(&self) -> Option<(u32, AfterCall)> {
        self.state.borrow_mut().after_call.pop_front()
    }

    fn receive_headers(&mut self, id: u32, side: Side, headers: HeaderList, end: bool) {
        let mut lane = self.lane(id, side);
        (lane.headers, lane.shows_headers) = (Some(headers), true);
        lane.sender_end = if end { End::Clean } else { End::Open };
        drop(lane);
        let flow = self.call(id, Callback::Headers { side, end });
        if self.exchange(id).is_over(side) {
            return;
        }
        let sees_body = self.state.borrow().settings.allow_on_headers_stop_iteration;
        let mut lane = self.lane(id, side);
        match flow {
            Flow::Pause if sees_body => lane.iteration = Iteration::Stopped,
            Flow::Pause => lane.iteration = Iteration::StoppedAll,
            Flow::Continue => {
                lane.shows_headers = false;
                lane.deliver_headers(end);
            }
        }
        drop(lane);
        self.close_if_ended(id);
    }

    fn show_body(&mut self, id: u32, side: Side, end: bool) {
        if self.lane(id, side).buffering {
            self.buffer_chunk(id, side);
        }
        if self.exchange(id).is_over(side) {
            return;
        }
        let size = self.lane(id, side).shown_body().map_or(0, |body| body.len());
        let flow = self.call(id, Callback::Body(side, Piece::Body { size, end }));
        // Envoy acts on Continue even if a resume in the same callback has ended the response.
        let ends_again = flow == Flow::Continue && side == Side::Response && end;
        if self.exchange(id).is_over(side) && !ends_again {
            return;
        }
        let mut lane = self.lane(id, side);
        lane.buffering = flow == Flow::Pause;
        let was_stopped = lane.iteration == Iteration::Stopped;
        if flow == Flow::Continue && !was_stopped {
            let bytes = match core::mem::take(&mut lane.data) {
                Data::Chunk(chunk) => chunk,
                Data::Buffer | Data::Nothing => lane.buffer.replace(Vec::new()).unwrap_or_default(),
            };
            lane.deliver(bytes, if end { End::Clean } else { End::Open });
            drop(lane);
            return self.close_if_ended(id);
        }
        lane.iteration = Iteration::Stopped;
        drop(lane);
        self.buffer_chunk(id, side);
        if flow == Flow::Continue {
            self.resume(id, side);
        }
    }

    fn show_trailers(&mut self, id: u32, side: Side) {
        if self.exchange(id).is_over(side) {
            return;
        }
        let flow = self.call(id, Callback::Body(side, Piece::Trailers));
        if self.exchange(id).is_over(side) {
            return;
        }
        let iteration = self.lane(id, side).iteration;
        match (flow, iteration) {
            (Flow::Pause, _) => self.lane(id, side).iteration = Iteration::Stopped,
            (Flow::Continue, Iteration::Stopped) => self.resume(id, side),
            (Flow::Continue, _) => {
                self.lane(id, side).deliver(Vec::new(), End::Trailers);
                self.close_if_ended(id);
            }
        }
    }

    /// A buffer that goes over its limit ends the stream, even if it is about to be sent on.
    fn buffer_chunk(&mut self, id: u32, side: Side) {
        let before = self.lane(id, side).buffered();
        self.lane(id, side).buffer_chunk();
        let limit = self.state.borrow().settings.buffer_limit;
        if before <= limit && self.lane(id, side).buffered() > limit {
            match side {
                Side::Request => self.envoy_replies(id, 413, "request_payload_too_large"),
                Side::Response => self.envoy_replies(id, 500, "response_payload_too_large"),
            }
        }
    }

    /// Sends on the headers if they have not gone, the whole buffer, and the end if it has come. A
    /// filter that had stopped everything is shown the buffer and the trailers first.
    fn resume(&mut self, id: u32, side: Side) {
        if self.exchange(id).is_over(side) {
            return;
        }
        let mut lane = self.lane(id, side);
        let missed_body = lane.iteration == Iteration::StoppedAll;
        lane.iteration = Iteration::Continue;
        let (end, has_buffer) = (lane.sender_end, lane.buffer.is_some());
        if lane.received.headers.is_none() {
            let buffer = lane.buffer.take();
            lane.deliver_headers(end == End::Clean && !has_buffer);
            lane.buffer = buffer;
        }
        if missed_body {
            lane.data = Data::Buffer;
            drop(lane);
            if has_buffer {
                self.show_body(id, side, end == End::Clean);
            }
            self.lane(id, side).data = Data::Nothing;
            if end == End::Trailers {
                self.show_trailers(id, side);
            }
        } else {
            if lane.received.end == End::Open && (has_buffer || end == End::Trailers) {
                let bytes = lane.buffer.as_mut().map(core::mem::take).unwrap_or_default();
                lane.deliver(bytes, end);
            }
            drop(lane);
        }
        self.close_if_ended(id);
    }

    fn envoy_replies(&mut self, id: u32, status: u16, details: &str) {
        let headers = list(&[("content-type", "text/plain")]);
        self.local_reply(id, status, headers, b"Envoy's own reply", details);
    }

    /// It goes through the filter only if no response has begun, and past it while the client has
    /// no headers. After that it is a reset.
    fn local_reply(&mut self, id: u32, status: u16, own: HeaderList, body: &[u8], details: &str) {
        if self.is_closed(id) {
            return;
        }
        let (status, length) = (status.to_string(), body.len().to_string());
        let headers = [list(&[(":status", &status), ("content-length", &length)]), own].concat();
        let mut exchange = self.exchange(id);
        (exchange.answered, exchange.details) = (true, details.into());
        let response = &mut exchange.response;
        if response.headers.is_none() {
            drop(exchange);
            self.receive_headers(id, Side::Response, headers, false);
            self.send(id, Side::Response, body, true);
        } else if response.received.headers.is_none() {
            response.received =
                Message { headers: Some(headers), body: body.into(), end: End::Clean };
            drop(exchange);
            self.close_if_ended(id);
        } else {
            drop(exchange);
            self.reset(id);
        }
    }

    fn reset(&mut self, id: u32) {
        if !self.is_closed(id) {
            self.lane(id, Side::Response).received.end = End::Reset;
            self.close_if_ended(id);
        }
    }

    fn close_if_ended(&mut self, id: u32) {
        let mut exchange = self.exchange(id);
        if exchange.response.received.end != End::Open && !exchange.closed {
            exchange.closed = true;
            drop(exchange);
            self.call(id, Callback::Log);
            self.call(id, Callback::Delete);
        }
    }
}
