//! One worker's streams under one configuration, and the tick that wakes them.

use core::cell::RefCell;
use core::time::Duration;
use std::rc::{Rc, Weak};

use hashbrown::HashMap;
use proxy_wasm::hostcalls;
use proxy_wasm::types::{Action, MapType};
use tokenclock_core::attempt::{Attempt, Change, status_reply, strip_mark};
use tokenclock_core::config::Config;
use tokenclock_core::guard::Guard;
use tokenclock_core::names::header;
use tokenclock_core::time::Instant;

use crate::contexts::Role;
use crate::errands::{self, Address, Errand};
use crate::host::{self, Envoy, HeaderBlock};
use crate::stream::{Stream, Surroundings};

/// Envoy runs a tick's replies inside one another, and some hundreds overflow the VM's stack.
const MOST_ACTIONS: usize = 64;

/// A tick this late means that the worker stood still. What came meanwhile is read before anything
/// is cut for not having come.
const STOOD_STILL: Duration = Duration::from_millis(100);
const CATCH_UP: Duration = Duration::from_millis(20);

const SOON: Duration = Duration::from_millis(1);

/// Empty until a configuration is accepted.
#[derive(Clone, Default)]
pub struct SharedPlugin(Option<Rc<RefCell<Plugin>>>);

impl SharedPlugin {
    pub fn with<R>(&self, work: impl FnOnce(&mut Plugin) -> R) -> Option<R> {
        Some(work(&mut *self.0.as_ref()?.try_borrow_mut().ok()?))
    }
}

pub struct Plugin {
    root: u32,
    this: Weak<RefCell<Self>>,
    around: Surroundings,
    streams: HashMap<u32, Box<Stream>>,
    /// When the next tick is set for.
    tick_due: Option<Instant>,
    catching_up: bool,
}

impl Plugin {
    pub fn start(root: u32, config: Config) -> SharedPlugin {
        let (name, now) = (host::text_property("plugin_name"), host::now());
        let guard = Guard::new(config, &name, Rc::new(Envoy), Box::new(Envoy), now.as_micros());
        let (around, streams) = (Surroundings::new(guard, now), HashMap::new());
        SharedPlugin(Some(Rc::new_cyclic(|this| {
            RefCell::new(Self {
                root,
                this: this.clone(),
                around,
                streams,
                tick_due: None,
                catching_up: false,
            })
        })))
    }

    pub fn open(&mut self, id: u32, end: bool) -> (Role, Action) {
        let block = HeaderBlock::fetch(MapType::HttpRequestHeaders);
        let (headers, now) = (block.headers(), host::now());
        if headers.get(header::BACKEND).is_some() {
            host::change_headers(MapType::HttpRequestHeaders, &[Change::Remove(header::BACKEND)]);
        }
        let guard = &mut self.around.guard;
        if let Some(reply) = status_reply(guard, now, &headers) {
            host::send(&reply);
            return (Role::Answered, Action::Pause);
        }
        let Some(attempt) = Attempt::open(guard, id, now, host::unix_ms, &headers) else {
            return (Role::Passing, Action::Continue);
        };
        self.streams.insert(id, Box::new(Stream::new(id, attempt)));
        let action = self
            .on_stream_at(now, id, |stream, around| stream.request_headers(around, &headers, end));
        (Role::Guarded, action.unwrap_or(Action::Continue))
    }

    pub fn strip_mark(&self) {
        let block = HeaderBlock::fetch(MapType::HttpResponseHeaders);
        let changes = strip_mark(&self.around.guard.config, &block.headers());
        host::change_headers(MapType::HttpResponseHeaders, &changes);
    }

    /// Runs an event of the stream that is Envoy's current context.
    pub fn on_stream<R>(
        &mut self,
        id: u32,
        event: impl FnOnce(&mut Stream, &mut Surroundings) -> R,
    ) -> Option<R> {
        self.on_stream_at(host::now(), id, event)
    }

    fn on_stream_at<R>(
        &mut self,
        now: Instant,
        id: u32,
        event: impl FnOnce(&mut Stream, &mut Surroundings) -> R,
    ) -> Option<R> {
        self.around.now = now;
        let result = event(self.streams.get_mut(&id)?, &mut self.around);
        self.post_errands(id);
        self.tick_in_time();
        Some(result)
    }

    fn post_errands(&mut self, id: u32) {
        for errand in core::mem::take(&mut self.around.errands) {
            let plugin = SharedPlugin(self.this.upgrade());
            errands::post(Address { root: self.root, plugin, stream: id }, *errand);
        }
    }

    pub fn run_errand(&mut self, id: u32, errand: Errand) {
        if let Some(stream) = enter(&mut self.streams, id) {
            stream.run_errand(errand);
        }
    }

    pub fn close(&mut self, id: u32) {
        if let Some(stream) = self.streams.remove(&id) {
            self.around.now = host::now();
            stream.close(&mut self.around);
            self.tick_in_time();
        }
    }

    pub fn tick(&mut self) {
        let now = host::now();
        let late = self.tick_due.take().is_some_and(|due| now - due > STOOD_STILL);
        self.around.now = now;
        self.catching_up = late && !self.catching_up;
        if self.catching_up {
            return self.tick_at(Some(now + CATCH_UP));
        }
        let Self { around, streams, .. } = self;
        let mut actions = 0;
        while actions < MOST_ACTIONS
            && let Some((_, id)) = around.ending.pop_front_if(|(due, _)| *due <= now)
        {
            if let Some(stream) = enter(streams, id) {
                stream.after_grace(around);
                actions += 1;
            }
        }
        let mut watched = core::mem::take(&mut around.watched);
        watched.retain(|&id| {
            actions >= MOST_ACTIONS
                || enter(streams, id).is_some_and(|stream| {
                    let goes_on = stream.check_watch(around);
                    actions += usize::from(!goes_on);
                    goes_on
                })
        });
        around.watched = watched;
        while actions < MOST_ACTIONS
            && let Some((id, wake)) = self.around.guard.poll(now)
        {
            actions += self.streams.get_mut(&id).map_or(0, |it| it.wake(&mut self.around, wake));
            self.post_errands(id);
        }
        self.tick_at(self.next_wake());
    }

    pub fn finish(&mut self) {
        self.around.guard.retire(host::now());
    }

    fn next_wake(&self) -> Option<Instant> {
        let around = &self.around;
        let watch = (!around.watched.is_empty()).then(|| around.now + SOON);
        let grace = around.ending.front().map(|(due, _)| *due);
        [around.guard.next_wake(), watch, grace].into_iter().flatten().min()
    }

    fn tick_in_time(&mut self) {
        let due = self.next_wake().map(|due| due.max(self.around.now + SOON));
        if !self.catching_up && due.is_some_and(|due| self.tick_due.is_none_or(|set| due < set)) {
            self.tick_at(due);
        }
    }

    /// Setting the period restarts Envoy's timer, which makes it a one-shot alarm.
    fn tick_at(&mut self, due: Option<Instant>) {
        let now = self.around.now;
        let ms = due.map(|due| ((due - now).as_micros() as u64).div_ceil(1000).max(1));
        self.tick_due = due.map(|due| due.max(now));
        _ = hostcalls::set_tick_period(Duration::from_millis(ms.unwrap_or(0)));
    }
}

/// Makes a stream Envoy's current context, if it is still open.
fn enter(streams: &mut HashMap<u32, Box<Stream>>, id: u32) -> Option<&mut Box<Stream>> {
    streams.get_mut(&id).filter(|_| hostcalls::set_effective_context(id).is_ok())
}
