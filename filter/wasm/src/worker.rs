//! One worker's streams under one configuration, the tick that wakes them, and their deferred work.

use core::cell::RefCell;
use core::time::Duration;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use hashbrown::HashMap;
use tokenclock_core::call::route_by_state;
use tokenclock_core::client::{Change, strip_mark};
use tokenclock_core::config::Config;
use tokenclock_core::guard::{Guard, models_reply, status_reply};
use tokenclock_core::headers::Headers;
use tokenclock_core::names::header;
use tokenclock_core::relay::longest_silence;
use tokenclock_core::time::{Instant, earlier};

use crate::bell::Listeners;
use crate::claim;
use crate::deferred::Deferred;
use crate::host::{Flow, Host, Piece, Property, Side};
use crate::relay::{Line, Lines};
use crate::stream::{Env, Followup, HeaderPauseSupport, Link, Step, Stream, Task, unread_reply};
use crate::wall_clock::WallClock;

/// Envoy runs a tick's replies inside one another, and some hundreds overflow the VM's stack.
const MOST_ACTIONS: usize = 64;

/// A tick this late means that the worker has stood still.
const STOOD_STILL: Duration = Duration::from_millis(100);

/// How long after it asks a stream is looked at again. A cut stream is reset then, and clients lose
/// an error event if the reset follows sooner.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

const SOON: Duration = Duration::from_millis(1);

/// What the filter does with a stream.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Not an LLM call.
    Passing,
    /// A request for the status path or the list of models, or an attempt that is no longer wanted.
    Answered,
    Guarded,
    /// An earlier copy of the filter guards it.
    Claimed,
}

/// What all workers of a VM share. Clones are the same.
#[derive(Clone)]
pub struct Jobs<H> {
    deferred: Deferred<H, Job<H>>,
    workers: Listeners<RefCell<Worker<H>>>,
    host: H,
    lines: Lines,
}

impl<H: Host> Jobs<H> {
    pub fn new(host: H) -> Self {
        Self {
            deferred: Deferred::new(host.clone()),
            workers: Listeners::new(),
            host,
            lines: Lines::default(),
        }
    }

    /// A message has come: for a deferred task, or else from another VM that has freed a slot.
    pub fn take_message(&self, root: u32, queue: u32) {
        match self.deferred.take_next(queue) {
            Some(Job::Task { worker, stream, task }) => {
                if let Some(worker) = worker.upgrade()
                    && let Ok(mut worker) = worker.try_borrow_mut()
                {
                    worker.visit(stream, |stream, env| stream.run_task(env, task));
                }
            }
            Some(Job::Errand(line)) => {
                line.run_errand(&self.host, &mut |id| {
                    self.each_worker(|it| _ = it.visit(id, Stream::cancel))
                });
                self.host.enter(root);
                self.tend(root, &line);
            }
            None => self.each_worker(Worker::hear_bell),
        }
    }

    pub fn forget_root(&self, root: u32) {
        self.deferred.forget_root(root);
    }

    pub fn host(&self) -> &H {
        &self.host
    }

    pub fn lines(&self) -> &Lines {
        &self.lines
    }

    /// Sees to it that a line's work gets done. The current context must be `root` or one of its streams.
    pub fn tend(&self, root: u32, line: &Line) {
        if let Some(owner) = line.ask_for_errand() {
            self.deferred.post(root, owner, Job::Errand(line.clone()));
        }
    }

    pub fn end_callout(&self, root: u32, token: u32) {
        self.lines.end_callout(token).inspect(|line| self.tend(root, line));
    }

    /// For the writer, which has no configuration of its own: gives a request that may be a call a line.
    pub fn open_line(&self, root: u32, id: u32) -> Option<Line> {
        let block = self.host.headers(Side::Request);
        let headers = block.parse();
        let mut silence = None;
        self.each_worker(|it| silence = longest_silence(&it.env.guard.config, &headers));
        let may_be_call = silence.is_some() || headers.text(":method") == Some("POST");
        may_be_call.then(|| self.lines.open(&self.host, root, id, silence))
    }

    /// The latest comes last.
    fn each_worker(&self, mut work: impl FnMut(&mut Worker<H>)) {
        self.workers
            .all()
            .iter()
            .flat_map(|it| it.try_borrow_mut())
            .for_each(|mut it| work(&mut it));
    }
}

enum Job<H> {
    Task { worker: Weak<RefCell<Worker<H>>>, stream: u32, task: Task },
    Errand(Line),
}

pub struct Worker<H> {
    root: u32,
    this: Weak<RefCell<Self>>,
    env: Env<H>,
    streams: HashMap<u32, Box<Stream>>,
    carriers: HashMap<u32, Line>,
    jobs: Jobs<H>,
    /// Streams that asked for [`Followup::WatchUpload`].
    watched: VecDeque<u32>,
    /// Streams that asked for [`Followup::LookAgain`], in the order in which they are due.
    revisits: VecDeque<(Instant, u32)>,
    /// When the next tick is set for.
    tick_due: Option<Instant>,
    /// The same, or the end of the last standstill if that tick has still not come.
    tick_expected: Option<Instant>,
}

impl<H: Host> Worker<H> {
    pub fn start(host: H, root: u32, config: Config, jobs: Jobs<H>) -> Rc<RefCell<Self>> {
        // A root context's first period adds it to Envoy's table of timers. If that happens during
        // another root context's tick, the table moves and Envoy crashes. So it is added here.
        host.set_tick_period(Duration::ZERO);
        let (name, now) = (host.text_property(Property::PluginName), host.now());
        let (store, sink) = (Rc::new(host.clone()), Box::new(host.clone()));
        let warnings = config.warnings();
        let mut guard = Guard::new(config, &name, store, sink, now.as_micros());
        if !warnings.is_empty() {
            guard.warn_once("settings", |_| warnings.join("; "));
        }
        claim::prepare(&host);
        let (wall_clock, header_pause) = (WallClock::default(), HeaderPauseSupport::Unknown);
        let env = Env { host, guard, now, wall_clock, header_pause };
        let workers = jobs.workers.clone();
        let worker = Rc::new_cyclic(|this| {
            RefCell::new(Self {
                root,
                this: this.clone(),
                env,
                streams: HashMap::new(),
                carriers: HashMap::new(),
                jobs,
                watched: VecDeque::new(),
                revisits: VecDeque::new(),
                tick_due: None,
                tick_expected: None,
            })
        });
        workers.add(&worker);
        worker
    }

    /// The request's headers have come.
    pub fn open(&mut self, id: u32, end: bool) -> (Role, Flow) {
        self.read_clock();
        let env = &mut self.env;
        let block = env.host.headers(Side::Request);
        let headers = block.parse();
        let status = status_reply(&mut env.guard, env.now, &headers);
        if let Some(reply) = status.or_else(|| models_reply(&env.guard.config, &headers)) {
            env.host.send_reply(&reply);
            return (Role::Answered, Flow::Pause);
        }
        let link = Link::of(&headers, &self.jobs.lines);
        let is_attempt = link.as_ref().is_none_or(Link::is_attempt);
        let Some(stream) = link.and_then(|link| Stream::open(env, id, link, &headers, end)) else {
            return self.leave_unguarded(&headers, is_attempt);
        };
        remove_own_headers(&env.host, &headers);
        let mut stream = Box::new(stream);
        let step = stream.request_headers(env, &headers, end);
        stream.tag_span(env);
        self.streams.insert(id, stream);
        (Role::Guarded, self.finish_callback(id, step))
    }

    fn leave_unguarded(&mut self, headers: &Headers, is_attempt: bool) -> (Role, Flow) {
        let Env { host, guard, now, .. } = &mut self.env;
        if claim::is_claimed(host) {
            guard.warn_once("twice", |_| claim::WARNING.into());
            return (Role::Claimed, Flow::Continue);
        }
        if is_attempt {
            host.send_reply(&unread_reply(410));
            return (Role::Answered, Flow::Pause);
        }
        remove_own_headers(host, headers);
        host.change_headers(Side::Request, &route_by_state(guard, *now, headers));
        (Role::Passing, Flow::Continue)
    }

    pub fn request_body(&mut self, id: u32, piece: Piece) -> Flow {
        // Over HTTP/1.1 the end has a callback of its own, which is not worth reading the clock for.
        if self.streams.get(&id).is_some_and(|stream| stream.request_is_sent()) {
            return Flow::Continue;
        }
        self.on_stream(id, |stream, env| stream.request_body(env, piece))
    }

    pub fn response_headers(&mut self, id: u32, end: bool) -> Flow {
        self.carriers.get(&id).inspect(|line| line.carrier_headers(&self.env.host));
        self.on_stream(id, |stream, env| stream.response_headers(env, end).into())
    }

    pub fn response_body(&mut self, id: u32, piece: Piece) -> Flow {
        self.carriers.get(&id).inspect(|line| line.carrier_body(&self.env.host));
        self.on_stream(id, |stream, env| stream.response_body(env, piece))
    }

    pub fn end_callout(&self, token: u32) {
        self.jobs.end_callout(self.root, token);
    }

    /// For a response that is not guarded: no backend may ask the front hop for a retry.
    pub fn strip_retry_mark(&self) {
        let Env { host, guard, .. } = &self.env;
        let block = host.headers(Side::Response);
        let changes = strip_mark(&guard.config, &block.parse());
        // A later copy of the filter may guard what this one lets pass, and then the mark is its own.
        if !changes.is_empty() && !claim::is_claimed(host) {
            host.change_headers(Side::Response, &changes);
        }
    }

    pub fn close(&mut self, id: u32) {
        if let Some(stream) = self.streams.remove(&id) {
            self.read_clock();
            let line = stream.line().cloned();
            stream.close(&mut self.env);
            self.tick_in_time();
            line.inspect(|line| self.jobs.tend(self.root, line));
        } else if let Some(line) = self.carriers.remove(&id) {
            line.shut();
            line.relay().inspect(|relay| relay.close(&mut self.env.guard));
            self.jobs.tend(self.root, &line);
        }
    }

    pub fn tick(&mut self) {
        self.read_clock();
        if self.env.guard.has_waiters() {
            self.env.guard.set_bell(self.env.now, self.jobs.deferred.bell(self.root));
        }
        let mut actions_left = MOST_ACTIONS;
        self.revisit_streams(&mut actions_left);
        self.watch_uploads(&mut actions_left);
        self.wake_streams(&mut actions_left);
        self.tick_at(self.next_wake());
    }

    fn hear_bell(&mut self) {
        if self.env.guard.has_waiters() && self.env.host.enter(self.root) {
            self.read_clock();
            self.env.guard.hear_bell(self.env.now);
            self.tick_in_time();
        }
    }

    pub fn retire(&mut self) {
        self.env.guard.retire(self.env.host.now());
    }

    /// After a standstill, Envoy may show a deadline before the data that met it. Whichever callback
    /// comes first tells the core, which moves the deadlines.
    fn read_clock(&mut self) {
        let now = self.env.host.now();
        self.env.now = now;
        if let Some(expected) = self.tick_expected
            && now > expected + STOOD_STILL
        {
            self.env.guard.note_standstill(now - expected);
            self.tick_expected = Some(now);
        }
    }

    /// Runs a callback of the stream that is Envoy's current context.
    fn on_stream(
        &mut self,
        id: u32,
        callback: impl FnOnce(&mut Stream, &mut Env<H>) -> Step,
    ) -> Flow {
        self.read_clock();
        let Some(stream) = self.streams.get_mut(&id) else { return Flow::Continue };
        let step = callback(stream, &mut self.env);
        stream.tag_span(&mut self.env);
        let line = stream.line().cloned();
        let flow = self.finish_callback(id, step);
        if let Some(line) = line {
            line.flush(&self.env.host);
            if line.needs_errand() && self.env.host.enter(id) {
                self.jobs.tend(self.root, &line);
            }
        }
        flow
    }

    fn finish_callback(&mut self, id: u32, step: Step) -> Flow {
        if step.followup != Followup::None {
            self.follow_up(id, step.followup);
        }
        self.tick_in_time();
        step.flow
    }

    /// Works on a stream from outside its own callbacks, if it is still open.
    fn visit<R>(&mut self, id: u32, work: impl FnOnce(&mut Stream, &mut Env<H>) -> R) -> Option<R> {
        let stream = self.streams.get_mut(&id)?;
        let result = self.env.host.enter(id).then(|| work(stream, &mut self.env))?;
        stream.tag_span(&mut self.env);
        Some(result)
    }

    fn follow_up(&mut self, stream: u32, followup: Followup) {
        match followup {
            Followup::None => {}
            Followup::WatchUpload => self.watched.push_back(stream),
            Followup::LookAgain => self.revisits.push_back((self.env.now + LOOK_AGAIN, stream)),
            Followup::Defer(tasks) => {
                for &task in tasks.in_order() {
                    let job = Job::Task { worker: self.this.clone(), stream, task };
                    self.jobs.deferred.post(self.root, self.root, job);
                }
            }
            Followup::Carry => {
                if let Some(line) = self.streams.remove(&stream).and_then(|it| it.into_carrier()) {
                    self.jobs.tend(self.root, &line);
                    self.carriers.insert(stream, line);
                }
            }
        }
    }

    fn revisit_streams(&mut self, actions_left: &mut usize) {
        let now = self.env.now;
        while *actions_left > 0
            && let Some((_, id)) = self.revisits.pop_front_if(|(due, _)| *due <= now)
        {
            if let Some(followup) = self.visit(id, Stream::look_again) {
                self.follow_up(id, followup);
                *actions_left -= 1;
            }
        }
    }

    fn watch_uploads(&mut self, actions_left: &mut usize) {
        for _ in 0..self.watched.len() {
            if *actions_left > 0
                && let Some(id) = self.watched.pop_front()
                && let Some(followup) = self.visit(id, Stream::watch_upload)
            {
                self.follow_up(id, followup);
                *actions_left -= usize::from(followup != Followup::WatchUpload);
            }
        }
    }

    fn wake_streams(&mut self, actions_left: &mut usize) {
        while *actions_left > 0
            && let Some((id, wake)) = self.env.guard.poll(self.env.now)
        {
            if self.streams.get(&id).is_some_and(|stream| stream.is_unlocated()) {
                self.visit(id, Stream::locate);
            }
            if let Some(stream) = self.streams.get_mut(&id)
                && let Some(action) = stream.wake(&mut self.env, wake)
                && let Some(followup) = self.visit(id, |stream, env| stream.act(env, action))
            {
                self.follow_up(id, followup);
                *actions_left -= 1;
            }
            let line = match self.streams.get(&id) {
                Some(stream) => stream.line().cloned(),
                None => self.jobs.lines.get(id).inspect(|line| {
                    line.relay().inspect(|relay| relay.wake(&mut self.env.guard, self.env.now));
                }),
            };
            line.inspect(|line| self.jobs.tend(self.root, line));
        }
    }

    fn next_wake(&self) -> Option<Instant> {
        let watch = (!self.watched.is_empty()).then(|| self.env.now + SOON);
        let revisit = self.revisits.front().map(|(due, _)| *due);
        earlier(self.env.guard.next_wake(), earlier(watch, revisit))
    }

    fn tick_in_time(&mut self) {
        let due = self.next_wake().map(|due| due.max(self.env.now + SOON));
        if due.is_some_and(|due| self.tick_due.is_none_or(|set| due < set)) {
            self.tick_at(due);
        }
    }

    /// Setting the period restarts Envoy's timer, which makes it a one-shot alarm.
    fn tick_at(&mut self, due: Option<Instant>) {
        let now = self.env.now;
        let ms = due.map(|due| ((due - now).as_micros() as u64).div_ceil(1000).max(1));
        self.tick_due = due.map(|due| due.max(now));
        self.tick_expected = self.tick_due;
        self.env.host.set_tick_period(Duration::from_millis(ms.unwrap_or(0)));
    }
}

/// Only the filter may set these, and no backend needs them.
fn remove_own_headers(host: &impl Host, headers: &Headers) {
    for name in [header::BACKEND, header::REPLICA, header::RELAY] {
        if headers.get(name).is_some() {
            host.change_header(Side::Request, &Change::Remove(name));
        }
    }
}
