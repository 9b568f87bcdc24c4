//! All that the model's worker knows.

use core::time::Duration;
use std::collections::{BTreeMap, VecDeque};

use tokenclock_core::client::Reply;
use tokenclock_core::time::Instant;

use super::lane::Lane;
use crate::host::Side;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub allow_on_headers_stop_iteration: bool,
    pub buffer_limit: usize,
}

#[derive(Default)]
pub struct Exchange {
    pub root: u32,
    pub request: Lane,
    pub response: Lane,
    pub request_size: usize,
    pub details: String,
    pub filter_state: BTreeMap<String, String>,
    /// A local reply has begun, so the rest of the request is dropped.
    pub answered: bool,
    pub closed: bool,
}

impl Exchange {
    pub fn lane(&mut self, side: Side) -> &mut Lane {
        match side {
            Side::Request => &mut self.request,
            Side::Response => &mut self.response,
        }
    }

    /// Whether nothing more goes through on this side.
    pub fn is_over(&self, side: Side) -> bool {
        self.closed || (side == Side::Request && self.answered)
    }
}

/// What a host call leaves to be done when the VM has returned.
pub enum AfterCall {
    Resume(Side),
    Reply(Reply),
    Reset,
}

#[derive(Default)]
pub struct RootContext {
    pub configuration: Vec<u8>,
    /// When it is next due, and its period.
    pub timer: Option<(Instant, Duration)>,
    /// It has set a period at least once.
    pub is_in_timer_table: bool,
}

pub struct Queue {
    pub name: String,
    pub root: u32,
    pub messages: usize,
}

pub struct State {
    pub settings: Settings,
    pub now: Instant,
    /// The wall clock when the monotonic one was at its origin.
    pub wall_origin: Duration,
    pub roots: BTreeMap<u32, RootContext>,
    pub exchanges: BTreeMap<u32, Exchange>,
    /// The context whose callback is running, and the one that host calls go to.
    pub called: u32,
    pub current: u32,
    pub after_call: VecDeque<(u32, AfterCall)>,
    pub queues: Vec<Queue>,
    /// Wake-ups that wait for the event loop: the root context, and the queue.
    pub posted: VecDeque<(u32, u32)>,
    pub shared_data: BTreeMap<String, (Vec<u8>, u32)>,
    /// The names of the filter state that cannot be set twice.
    pub write_once: Vec<String>,
    pub host_calls: usize,
}

impl State {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            now: Instant::from_millis(1_000_000),
            wall_origin: Duration::from_secs(1_800_000_000),
            roots: BTreeMap::new(),
            exchanges: BTreeMap::new(),
            called: 0,
            current: 0,
            after_call: VecDeque::new(),
            queues: Vec::new(),
            posted: VecDeque::new(),
            shared_data: BTreeMap::new(),
            write_once: Vec::new(),
            host_calls: 0,
        }
    }

    pub fn current_exchange(&mut self) -> &mut Exchange {
        self.exchanges.get_mut(&self.current).expect("a call about a stream went to a root context")
    }

    pub fn current_root(&self) -> u32 {
        self.exchanges.get(&self.current).map_or(self.current, |exchange| exchange.root)
    }
}
