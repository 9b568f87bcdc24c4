//! The simulated proxy: its clock, its workers, and the order in which it tells the core of events.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};

use super::relayed::{self, Relayed};
use super::{Ask, Cluster, Memory, Metrics, Pairs, Script, Scripted, Servers, Step, Story};
use crate::call::{Call, Ending, Hold, Origin, SMALL_BODY, Upstream};
use crate::client::{Action, Change};
use crate::config::Config;
use crate::guard::Guard;
use crate::headers::Headers;
use crate::names::{Cause, Limit, header};
use crate::relay::Order;
use crate::telemetry::status::{HealthStatus, Status};
use crate::telemetry::timeline::Timeline;
use crate::time::{Instant, to_ms};
use crate::wire::apply_edits;

const START: Instant = Instant::from_millis(1_000_000);

/// The wall clock at `START`: Fri, 15 Jan 2027 08:00:00 GMT.
const START_UNIX_MS: u64 = 1_800_000_000_000;

/// The backend of Envoy's own route.
const ROUTE: &str = "a";

/// Workers tick for ever, so only this tells a call that never ends from a slow one.
const LONGEST_RUN: Duration = Duration::from_secs(24 * 3600);

/// How the filter is installed, which decides the order of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setup {
    /// A request is admitted on its headers, and its body shows only after dispatch. Response
    /// headers go to the client at once.
    DropIn,
    /// The body is read first, and response headers can be kept back.
    Held,
    /// As `Held`, behind a front hop that sends a marked call again.
    TwoHops,
    /// As `TwoHops`, but a call that streams is handed to a relay.
    Relay,
}

impl Setup {
    pub const ALL: [Self; 4] = [Self::DropIn, Self::Held, Self::TwoHops, Self::Relay];

    pub fn has_front_hop(self) -> bool {
        matches!(self, Self::TwoHops | Self::Relay)
    }
}

/// One pass of a call through the filter.
struct Stream {
    call: Call,
    worker: usize,
    /// Its place in [`Sim::calls`].
    story: usize,
    /// Its number, if it is an attempt of a relay.
    attempt: Option<u32>,
    /// Its place in its story's visits.
    visit: usize,
    body: Vec<u8>,
    /// How much of the body the core has seen.
    shown: usize,
    /// When the rest of the body comes, if it has not yet.
    upload_resumes: Option<Duration>,
    leaves: Option<Duration>,
    backend: Option<String>,
    /// The host that Envoy has chosen, unless the backend has none.
    host: Option<String>,
    response: Pairs,
}

pub struct Sim<S = Scripted> {
    pub memory: Rc<Memory>,
    pub calls: Vec<Story>,
    pub servers: S,
    /// A backend that is not here is one host, whose address is its name.
    pub clusters: BTreeMap<String, Cluster>,
    /// Each worker's place in each backend's round robin.
    turns: BTreeMap<(usize, String), usize>,
    setup: Setup,
    now: Duration,
    /// `None` for a worker whose VM has died.
    workers: Vec<Option<Guard>>,
    streams: BTreeMap<u32, Stream>,
    /// By their place in `calls`.
    relays: BTreeMap<usize, Relayed>,
    next_id: u32,
}

fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            over.into_iter().for_each(|(key, it)| merge(base.entry(key).or_insert(Value::Null), it))
        }
        (base, over) => *base = over,
    }
}

fn borrow(pairs: &Pairs) -> Headers<'_> {
    Headers(pairs.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect())
}

impl Sim {
    /// Two hops, one worker, and healthy backends `a`, `b` and `c`.
    pub fn new(config: Value) -> Self {
        Self::in_setup(Setup::TwoHops, config)
    }

    pub fn in_setup(setup: Setup, config: Value) -> Self {
        let mut sim = Self::with_servers(setup, Scripted::default());
        sim.add_worker(config);
        sim
    }

    /// A worker with `config` laid over the usual one. A reload, too, is a new worker.
    pub fn add_worker(&mut self, config: Value) {
        let mut whole = json!({
            "backends": { "a": {}, "b": {}, "c": {} },
            "routing": { "prefer": ["a"], "fallback": ["b"], "max_observed_cv": 0.5 },
            "deadlines": { "first_token": "1s", "stall": "500ms", "total": "10s" },
            "retry": { "max_attempts": if self.setup.has_front_hop() { 3 } else { 1 } },
        });
        merge(&mut whole, config);
        self.start_worker(&whole, 7);
    }

    pub fn play(&mut self, backend: &str, scripts: impl IntoIterator<Item = Script>) -> &mut Self {
        self.servers.set(backend, scripts);
        self
    }
}

impl<S: Servers> Sim<S> {
    /// A proxy that has no worker yet.
    pub fn with_servers(setup: Setup, servers: S) -> Self {
        Self {
            memory: Rc::default(),
            calls: Vec::new(),
            servers,
            clusters: BTreeMap::new(),
            turns: BTreeMap::new(),
            setup,
            now: Duration::ZERO,
            workers: Vec::new(),
            streams: BTreeMap::new(),
            relays: BTreeMap::new(),
            next_id: 0,
        }
    }

    /// A worker with exactly this configuration.
    pub fn start_worker(&mut self, config: &Value, seed: u64) {
        self.start_worker_of("sim", config, seed);
    }

    /// Workers of different proxies share nothing.
    pub fn start_worker_of(&mut self, proxy: &str, config: &Value, seed: u64) {
        let config = Config::parse(config.to_string().as_bytes()).unwrap();
        let metrics = Box::new(Metrics(self.memory.clone()));
        let mut guard = Guard::new(config, proxy, self.memory.clone(), metrics, seed);
        guard.set_bell(START + self.now, Some(self.workers.len() as u32));
        self.workers.push(Some(guard));
    }

    pub fn workers(&self) -> usize {
        self.workers.len()
    }

    pub fn kill_worker(&mut self, worker: usize) {
        self.workers[worker] = None;
        self.relays.retain(|_, relayed| relayed.worker != worker);
        let lost = self.streams.extract_if(.., |_, stream| stream.worker == worker);
        lost.for_each(|(id, _)| self.servers.stop(id));
    }

    pub fn ms(&self) -> f64 {
        to_ms(self.now)
    }

    pub fn status(&mut self) -> Status {
        self.workers.iter_mut().flatten().last().unwrap().status(START + self.now)
    }

    pub fn health(&mut self, backend: &str) -> HealthStatus {
        self.status().backends.into_iter().find(|it| it.name == backend).unwrap().health.remove(0)
    }

    /// Starts a call, and gives its place in `calls`.
    pub fn send(&mut self, worker: usize, ask: Ask) -> usize {
        self.calls.push(Story::new(ask, self.ms()));
        self.open(worker, self.calls.len() - 1, None);
        self.calls.len() - 1
    }

    /// Makes one call and waits for it.
    pub fn call(&mut self, ask: Ask) -> &Story {
        let call = self.send(self.workers.len() - 1, ask);
        while self.calls[call].ended.is_none() {
            self.step(None);
        }
        &self.calls[call]
    }

    /// Starts calls at a steady pace on the workers in turn, waits for them, and gives them.
    pub fn traffic(&mut self, ask: &Ask, count: usize, every_ms: u64) -> &[Story] {
        let first = self.calls.len();
        for index in 0..count {
            self.send(index % self.workers.len(), ask.clone());
            self.run(every_ms);
        }
        self.settle();
        &self.calls[first..]
    }

    pub fn run(&mut self, ms: u64) {
        self.run_until(self.now + Duration::from_millis(ms));
    }

    pub fn run_until(&mut self, until: Duration) {
        while self.step(Some(until)) {}
    }

    /// Time passes in which no worker runs. What was sent meanwhile is read when they wake.
    pub fn stand_still(&mut self, ms: u64) {
        self.now += Duration::from_millis(ms);
        let now = START + self.now;
        for guard in self.workers.iter_mut().flatten() {
            if let Some(alarm) = guard.next_wake() {
                guard.note_standstill(now - alarm);
            }
        }
        // At worst, a worker's tick comes before anything else.
        self.tick();
    }

    /// Runs until every call has ended.
    pub fn settle(&mut self) {
        while !self.streams.is_empty() {
            self.step(None);
        }
    }

    /// Moves to the next moment at which anything happens. Says whether that was by `until`.
    fn step(&mut self, until: Option<Duration>) -> bool {
        for bell in self.memory.rung.take() {
            self.workers[bell as usize].iter_mut().for_each(|it| it.hear_bell(START + self.now));
        }
        let ticks = self.workers.iter().flatten().filter_map(|it| Some(it.next_wake()? - START));
        let clients = self.streams.values().flat_map(|it| [it.upload_resumes, it.leaves]).flatten();
        let next = ticks.chain(clients).chain(self.servers.next_due()).min();
        let next = next.filter(|next| until.is_none_or(|end| *next <= end));
        self.now = next.or(until).expect("a call hangs").max(self.now);
        assert!(until.is_some() || self.now < LONGEST_RUN, "a call hangs");

        while let Some(id) = self.first_due(|stream| stream.leaves) {
            match self.streams[&id].attempt {
                Some(_) => self.end_relay(self.streams[&id].story),
                None => self.close(id, Ending::ClientGone, false),
            }
        }
        while let Some(id) = self.first_due(|stream| stream.upload_resumes) {
            self.streams.get_mut(&id).unwrap().upload_resumes = None;
            self.show_request(id);
        }
        while let Some((id, step)) = self.servers.poll(self.now) {
            self.show_response(id, step);
        }
        self.tick();
        next.is_some()
    }

    fn tick(&mut self) {
        let now = START + self.now;
        for worker in 0..self.workers.len() {
            while let Some((id, wake)) = self.workers[worker].as_mut().and_then(|it| it.poll(now)) {
                if let Some((&story, it)) = self.relays.iter().find(|(_, it)| it.id == id) {
                    it.relay.wake(self.workers[worker].as_mut().unwrap(), now);
                    self.tend(story);
                    continue;
                }
                self.show_upstream(id);
                self.event(id, |call, guard, now| call.wake(guard, now, wake));
            }
        }
    }

    fn first_due(&self, time: impl Fn(&Stream) -> Option<Duration>) -> Option<u32> {
        let is_due = |stream| time(stream).is_some_and(|due| due <= self.now);
        self.streams.iter().find(|(_, stream)| is_due(stream)).map(|(id, _)| *id)
    }

    fn open(&mut self, worker: usize, story: usize, attempt: Option<u32>) {
        let (id, told) = (self.next_id, &self.calls[story]);
        self.next_id += 1;
        let (mut headers, body) = (told.ask.headers.clone(), told.ask.bytes());
        headers.push(("content-length".into(), body.len().to_string()));
        if self.setup.has_front_hop() {
            let stamps = [
                (header::CALL, story as u64),
                (header::START, START_UNIX_MS + told.arrived as u64),
                (header::ENVOY_ATTEMPT_COUNT, told.timelines.len() as u64 + 1),
            ];
            headers.extend(stamps.map(|(name, number)| (name.into(), number.to_string())));
        }
        let after_arrival = |ms| Duration::from_millis(told.arrived as u64 + ms);
        let unix_ms = START_UNIX_MS + self.ms() as u64;
        let guard = self.workers[worker].as_mut().unwrap();
        let (now, headers) = (START + self.now, borrow(&headers));
        let call = match attempt.map(|number| (&self.relays[&story].relay, number)) {
            Some(ordered) => Call::join(guard, id, now, unix_ms, &headers, ordered),
            None => Call::open(guard, id, now, || unix_ms, &headers),
        };
        let mut call = call.expect("the request is an LLM call");
        if call.may_follow_route() {
            call.set_cluster(guard, ROUTE);
        }
        let wants_body =
            body.len() as u64 <= SMALL_BODY || call.needs_body(guard) || self.setup == Setup::Relay;
        let reads_first = self.setup != Setup::DropIn && call.may_enforce() && wants_body;
        let stream = Stream {
            call,
            worker,
            story,
            attempt,
            visit: 0,
            body,
            shown: 0,
            upload_resumes: told.ask.upload_pause_ms.map(after_arrival).filter(|it| *it > self.now),
            leaves: told.ask.leaves_after_ms.map(after_arrival),
            backend: None,
            host: None,
            response: Pairs::new(),
        };
        self.streams.insert(id, stream);
        if !reads_first {
            self.event(id, |call, guard, now| call.admit(guard, now, true));
        }
        self.show_request(id);
    }

    /// Shows the core as much of the request's body as has come, if Envoy would.
    fn show_request(&mut self, id: u32) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let (story, now) = (&self.calls[stream.story], START + self.now);
        let whole = stream.upload_resumes.is_none();
        let arrived = if whole { stream.body.len() } else { stream.body.len() / 2 };
        let dispatched = stream.backend.is_some();
        if arrived == stream.shown || (self.setup == Setup::DropIn && !dispatched) {
            return;
        }
        let guard = self.workers[stream.worker].as_mut().unwrap();
        stream.call.request_body(guard, now, &stream.body[stream.shown..arrived], whole);
        stream.shown = arrived;
        let can_wait = !story.ask.too_large;
        let is_offered = self.setup == Setup::Relay && stream.attempt.is_none() && can_wait;
        if dispatched {
            self.forward(id);
        } else if let Some(relay) = is_offered.then(|| stream.call.hand_over(guard, id)).flatten() {
            let Stream { story, worker, .. } = self.streams.remove(&id).unwrap();
            self.relays.insert(story, Relayed { relay, id, worker });
            self.tend(story);
        } else if whole || !can_wait {
            self.event(id, |call, guard, now| call.admit(guard, now, can_wait));
        }
    }

    /// Hands a dispatched request to its backend, once all of it has come.
    fn forward(&mut self, id: u32) {
        let stream = self.streams.get_mut(&id).unwrap();
        if stream.shown < stream.body.len() {
            return self.show_request(id);
        }
        let (story, guard) = (&mut self.calls[stream.story], &self.workers[stream.worker]);
        let guard = guard.as_ref().unwrap();
        let may_edit = stream.call.may_edit(guard) && !story.ask.too_large;
        let edits = if may_edit { stream.call.edits(guard) } else { Vec::new() };
        let edited = || String::from_utf8(apply_edits(&stream.body, &edits)).unwrap();
        story.edited_body = (!edits.is_empty()).then(edited);
        match &stream.host {
            Some(host) => self.servers.start(self.now, id, host, stream.story),
            None => self.show_response(id, Step::Reset(Cause::Connection)),
        }
    }

    fn show_upstream(&mut self, id: u32) {
        let stream = self.streams.get_mut(&id).unwrap();
        if let (Some(host), true) = (&stream.host, stream.call.needs_upstream()) {
            let cluster = self.clusters.get(stream.backend.as_ref().unwrap());
            let mut upstream = Upstream::new(host, cluster.map_or(1, Cluster::size));
            upstream.is_picked = cluster.is_some_and(|cluster| cluster.picked.is_some());
            let guard = self.workers[stream.worker].as_mut().unwrap();
            stream.call.set_upstream(guard, START + self.now, upstream);
        }
    }

    fn show_response(&mut self, id: u32, step: Step) {
        self.show_upstream(id);
        let stream = self.streams.get_mut(&id).expect("a stopped request stays silent");
        let hold = if self.setup == Setup::DropIn { Hold::Never } else { Hold::Bytes(64 << 10) };
        match step {
            Step::Wait { .. } => panic!("servers do their own waiting"),
            Step::Headers(pairs) => {
                if hold == Hold::Never && stream.call.enforces() {
                    stream.call.limit(Limit::HeadersNotHeld);
                }
                stream.response = pairs.clone();
                self.event(id, |call, guard, now| {
                    call.response_headers(guard, now, &borrow(&pairs), Origin::Backend, hold)
                });
            }
            Step::Body(text) => self.event(id, |call, guard, now| {
                call.response_body(guard, now, text.as_bytes(), false)
            }),
            Step::End => {
                self.event(id, |call, guard, now| call.response_body(guard, now, &[], true))
            }
            Step::Reset(cause) if stream.response.is_empty() => {
                stream.response = vec![(":status".into(), "503".into())];
                let (headers, origin) = (Headers(vec![(":status", b"503")]), Origin::Proxy(cause));
                self.event(id, |call, guard, now| {
                    call.response_headers(guard, now, &headers, origin, hold)
                });
            }
            Step::Reset(_) => {
                // Envoy answers past the filter, and marks its answer for the front hop to retry.
                let unseen =
                    stream.attempt.is_none() && self.calls[stream.story].committed.is_none();
                self.close(id, Ending::Reset { unseen }, unseen && self.setup.has_front_hop());
            }
        }
    }

    /// Tells the core of an event, and does what it asks.
    fn event<A: IntoIterator<Item = Action>>(
        &mut self,
        id: u32,
        event: impl FnOnce(&mut Call, &mut Guard, Instant) -> A,
    ) {
        let (ms, stream) = (self.ms(), self.streams.get_mut(&id).unwrap());
        let (story, guard) = (&mut self.calls[stream.story], &mut self.workers[stream.worker]);
        let mut marked = false;
        for action in event(&mut stream.call, guard.as_mut().unwrap(), START + self.now) {
            story.actions.push((ms, action.clone()));
            let mut headers: BTreeMap<_, _> = match action {
                Action::Dispatch(changes) => {
                    let named = |header| set_by(&changes).find(|it| it.0 == header).map(|it| it.1);
                    let backend = named(header::BACKEND).unwrap_or(ROUTE.into());
                    let turn = self.turns.entry((stream.worker, backend.clone())).or_default();
                    stream.host = match self.clusters.get(&backend) {
                        Some(cluster) => cluster.choose(named(header::REPLICA).as_deref(), turn),
                        None => Some(backend.clone()),
                    };
                    assert!(stream.backend.replace(backend.clone()).is_none(), "dispatched twice");
                    stream.visit = story.visits.len();
                    story.visits.push((stream.host.clone().unwrap_or(backend), ms, f64::INFINITY));
                    story.forwarded = changes;
                    return self.forward(id);
                }
                _ if stream.attempt.is_some() => continue,
                Action::Cut(event) => {
                    assert!(story.committed.is_some(), "cut before the commit point");
                    story.cut_with = Some(String::from_utf8(event.unwrap_or_default()).unwrap());
                    continue;
                }
                Action::Commit(changes) => {
                    stream.response.iter().cloned().chain(set_by(&changes)).collect()
                }
                Action::Reply(reply) => {
                    let status = (":status", reply.status.to_string());
                    let headers = reply.headers.into_iter().chain([status]);
                    headers.map(|(name, value)| (name.into(), value)).collect()
                }
            };
            assert!(story.committed.is_none(), "the client was answered twice");
            marked = headers.remove(header::RETRY).is_some() && self.setup.has_front_hop();
            story.committed = (!marked).then_some((ms, headers));
        }
        if marked || stream.call.is_over() {
            self.close(id, Ending::ClientGone, marked);
        } else if stream.attempt.is_some() {
            let story = stream.story;
            self.tend(story);
        }
    }

    /// Does what a call's relay asks for.
    fn tend(&mut self, story: usize) {
        let Some(Relayed { relay, worker, .. }) = self.relays.get(&story) else { return };
        let (relay, worker, ms) = (relay.clone(), *worker, self.ms());
        if relayed::deliver(&relay, &mut self.calls[story], ms) {
            return self.end_relay(story);
        }
        while let Some(order) = relay.next_order() {
            match order {
                Order::Start(number) => self.open(worker, story, Some(number)),
                Order::Cancel(number) => self.close_attempts(story, |attempt| attempt == number),
            }
        }
    }

    /// The client's stream has closed.
    fn end_relay(&mut self, story: usize) {
        let Relayed { relay, worker, .. } = self.relays.remove(&story).unwrap();
        relay.close(self.workers[worker].as_mut().unwrap());
        self.close_attempts(story, |_| true);
        self.calls[story].ended = Some(self.ms());
    }

    fn close_attempts(&mut self, story: usize, closes: impl Fn(u32) -> bool) {
        let is_due = |it: &Stream| it.story == story && it.attempt.is_some_and(&closes);
        while let Some((&id, _)) = self.streams.iter().find(|(_, stream)| is_due(stream)) {
            self.close(id, Ending::ClientGone, false);
        }
    }

    fn close(&mut self, id: u32, ending: Ending, retry: bool) {
        self.show_upstream(id);
        let (ms, stream) = (self.ms(), self.streams.remove(&id).unwrap());
        let guard = self.workers[stream.worker].as_mut().unwrap();
        let json = stream.call.close(guard, START + self.now, ending);
        self.servers.stop(id);
        let story = &mut self.calls[stream.story];
        let timeline: Timeline = serde_json::from_str(&json).unwrap();
        assert_eq!(timeline.to_json(), json, "the filter must write every field of a `Timeline`");
        story.timelines.push(timeline);
        if stream.backend.is_some() {
            story.visits[stream.visit].2 = ms;
        }
        match stream.attempt {
            Some(_) => self.tend(stream.story),
            None if retry => self.open(stream.worker, stream.story, None),
            None => story.ended = Some(ms),
        }
    }
}

/// The headers that these changes give a value.
fn set_by(changes: &[Change]) -> impl Iterator<Item = (String, String)> {
    changes.iter().filter_map(|change| match change {
        Change::Set(name, value) | Change::Add(name, value) => {
            Some(((*name).into(), value.clone()))
        }
        Change::Remove(_) => None,
    })
}
