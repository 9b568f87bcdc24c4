//! The model's side of each host call.

use core::cell::{RefCell, RefMut};
use core::time::Duration;
use std::rc::Rc;

use tokenclock_core::client::{Change, Reply};
use tokenclock_core::store::Store;
use tokenclock_core::telemetry::metrics::{Kind, Sink};
use tokenclock_core::time::Instant;

use super::lane::Data;
use super::state::{AfterCall, Queue, State};
use crate::host::{CLAIM, HeaderBlock, Host, Property, Side};

#[derive(Clone)]
pub struct ModelHost(Rc<RefCell<State>>);

impl ModelHost {
    pub(super) fn new(state: Rc<RefCell<State>>) -> Self {
        Self(state)
    }

    fn call(&self) -> RefMut<'_, State> {
        let mut state = self.0.borrow_mut();
        state.host_calls += 1;
        state
    }

    fn after_call(&self, action: AfterCall) {
        let mut state = self.call();
        assert!(!state.current_exchange().closed, "an action on a stream that has ended");
        let id = state.current;
        state.after_call.push_back((id, action));
    }
}

/// The model has one listener. What the relay asks of Envoy is tested on Envoy itself.
fn only_in_relay<T>() -> T {
    panic!("a host call of the relay was made with no relay")
}

impl Host for ModelHost {
    fn now(&self) -> Instant {
        self.call().now
    }

    fn since_epoch(&self) -> Duration {
        let state = self.call();
        state.wall_origin + (state.now - Instant::default())
    }

    fn configuration(&self) -> Vec<u8> {
        let state = self.call();
        state.roots[&state.current].configuration.clone()
    }

    fn set_tick_period(&self, period: Duration) {
        let mut state = self.call();
        let (root, due) = (state.current_root(), state.now + period);
        let is_configuring = state.called == root;
        let root = state.roots.get_mut(&root).unwrap();
        assert!(root.is_in_timer_table || is_configuring, "Envoy's timers may move under a tick");
        root.is_in_timer_table = true;
        root.timer = (!period.is_zero()).then_some((due, period));
    }

    fn enter(&self, context: u32) -> bool {
        let mut state = self.call();
        let is_open = state.exchanges.get(&context).is_some_and(|exchange| !exchange.closed);
        let exists = is_open || state.roots.contains_key(&context);
        if exists {
            state.current = context;
        }
        exists
    }

    fn property(&self, property: Property) -> Vec<u8> {
        let mut state = self.call();
        match property {
            Property::PluginName => b"tokenclock".into(),
            Property::RootId => Vec::new(),
            Property::Cluster => b"a".into(),
            Property::ResponseDetails => state.current_exchange().details.clone().into(),
            Property::RequestSize => {
                (state.current_exchange().request_size as u64).to_le_bytes().into()
            }
            Property::UpstreamAddress => b"10.0.0.1:8000".into(),
            Property::UpstreamHosts => 1u64.to_le_bytes().into(),
            Property::PickedEndpoints => Vec::new(),
            Property::Claim => {
                state.current_exchange().filter_state.get(CLAIM).cloned().unwrap_or_default().into()
            }
        }
    }

    fn set_filter_state(&self, name: &str, value: &str) -> bool {
        let mut state = self.call();
        let is_write_once = state.write_once.iter().any(|own| own == name);
        let filter_state = &mut state.current_exchange().filter_state;
        if is_write_once && filter_state.contains_key(name) {
            return false;
        }
        filter_state.insert(name.into(), value.into());
        true
    }

    fn make_write_once(&self, name: &str) {
        self.call().write_once.push(name.into());
    }

    fn headers(&self, side: Side) -> HeaderBlock {
        let mut state = self.call();
        let lane = state.current_exchange().lane(side);
        assert!(lane.shows_headers, "headers were read that Envoy no longer shows");
        let pairs = lane.headers.as_ref().unwrap();
        let fields = || pairs.iter().flat_map(|(name, value)| [name.as_bytes(), value]);
        let lengths = [pairs.len()].into_iter().chain(fields().map(<[u8]>::len));
        let mut block: Vec<u8> = lengths.flat_map(|len| (len as u32).to_le_bytes()).collect();
        fields().for_each(|field| block.extend(field.iter().chain(&[0])));
        HeaderBlock::new(block)
    }

    fn request_header(&self, _: &str) -> Vec<u8> {
        only_in_relay()
    }

    fn add_response_header(&self, _: &str, _: &[u8]) {
        only_in_relay()
    }

    fn add_empty_trailers(&self) {
        only_in_relay()
    }

    fn append_response_body(&self, _: &[u8]) -> bool {
        only_in_relay()
    }

    fn send_status(&self, _: u16, _: &[u8]) {
        only_in_relay()
    }

    fn call_out(&self, _: &str, _: Vec<(&str, &str)>, _: &[u8], _: Duration) -> Option<u32> {
        only_in_relay()
    }

    fn change_header(&self, side: Side, change: &Change) {
        let mut state = self.call();
        let lane = state.current_exchange().lane(side);
        let in_time = lane.shows_headers && lane.received.headers.is_none();
        assert!(in_time, "{change:?} came too late, and was lost");
        let headers = lane.headers.as_mut().unwrap();
        if let Change::Set(name, _) | Change::Remove(name) = change {
            headers.retain(|(other, _)| other != name);
        }
        if let Change::Set(name, value) | Change::Add(name, value) = change {
            headers.push((name.to_string(), value.clone().into()));
        }
    }

    fn read_body(&self, side: Side, start: usize, len: usize) -> Vec<u8> {
        let mut state = self.call();
        let body = state.current_exchange().lane(side).shown_body().expect("no body is shown");
        body.iter().skip(start).take(len).copied().collect()
    }

    fn replace_body(&self, side: Side, len: usize, with: &[u8]) -> bool {
        let mut state = self.call();
        let limit = state.settings.buffer_limit;
        let lane = state.current_exchange().lane(side);
        let (before, is_limited) = (lane.buffered(), lane.buffering);
        let Some(body) = lane.shown_body() else { return false };
        assert!(len <= body.len(), "Envoy crashed: more was drained than the buffer has");
        body.splice(..len, with.iter().copied());
        // Going over the limit sends a local reply, from inside the VM's own call.
        let overflows = is_limited && before <= limit && body.len() > limit;
        assert!(!overflows, "Envoy crashed: the buffer was grown past its limit");
        true
    }

    fn resume(&self, side: Side) {
        self.after_call(AfterCall::Resume(side));
        // Whichever side is resumed, it is the request's pointers that Envoy clears.
        let mut state = self.0.borrow_mut();
        let request = &mut state.current_exchange().request;
        request.shows_headers = false;
        let shows_chunk = matches!(&request.data, Data::Chunk(chunk) if !chunk.is_empty());
        assert!(!shows_chunk, "a resume overtook the chunk that is being shown");
    }

    fn send_reply(&self, reply: &Reply) {
        self.after_call(AfterCall::Reply(reply.clone()));
        let state = self.0.borrow();
        let from_another =
            state.called != state.current && !state.roots.contains_key(&state.called);
        assert!(!from_another, "a reply to one stream has stopped the one whose callback sent it");
    }

    fn reset(&self) {
        self.after_call(AfterCall::Reset);
        let mut state = self.0.borrow_mut();
        let details = &mut state.current_exchange().details;
        if details.is_empty() {
            *details = "wasm_close_stream".into();
        }
    }

    fn register_queue(&self, name: &str) -> Option<u32> {
        let mut state = self.call();
        let root = state.current_root();
        if !state.queues.iter().any(|queue| queue.name == name) {
            state.queues.push(Queue { name: name.into(), root, messages: 0 });
        }
        let id = state.queues.iter().position(|queue| queue.name == name)?;
        state.queues[id].root = root;
        Some(id as u32)
    }

    fn enqueue(&self, id: u32) -> bool {
        let mut state = self.call();
        let queue = &mut state.queues[id as usize];
        queue.messages += 1;
        let root = queue.root;
        state.posted.push_back((root, id));
        true
    }

    fn dequeue(&self, id: u32) -> bool {
        let messages = &mut self.call().queues[id as usize].messages;
        let any = *messages > 0;
        *messages = messages.saturating_sub(1);
        any
    }
}

impl Store for ModelHost {
    fn get(&self, key: &str) -> Option<(Vec<u8>, u32)> {
        self.call().shared_data.get(key).cloned()
    }

    fn swap(&self, key: &str, value: &[u8], version: u32) -> bool {
        let data = &mut self.call().shared_data;
        let current = data.get(key).map(|(_, version)| *version);
        let fits = current.is_none_or(|current| current == version);
        if fits {
            data.insert(key.into(), (value.into(), current.unwrap_or(0) + 1));
        }
        fits
    }
}

impl Sink for ModelHost {
    fn define(&mut self, _: Kind, _: &str) -> Option<u32> {
        Some(self.call().host_calls as u32)
    }

    fn record(&mut self, _: Kind, _: u32, _: u64) {
        drop(self.call());
    }
}
