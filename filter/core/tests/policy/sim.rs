//! A proxy in the two-hop set-up, with its workers, clients and backends, on a simulated clock.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};
use tokenclock_core::attempt::{Action, Attempt, Change, Ending, Hold, Origin};
use tokenclock_core::config::Config;
use tokenclock_core::guard::Guard;
use tokenclock_core::headers::Headers;
use tokenclock_core::names::header;
use tokenclock_core::status::{HealthStatus, Status};
use tokenclock_core::time::{Instant, to_ms};
use tokenclock_core::timeline::Timeline;

use crate::memory::{Memory, Metrics};
use crate::script::{Ask, Pairs, Script, Step};

const START: Instant = Instant::from_millis(1_000_000);

/// The wall clock at `START`: Fri, 15 Jan 2027 08:00:00 GMT.
const START_UNIX_MS: u64 = 1_800_000_000_000;

/// All that happened to one call. Times are milliseconds into the simulation.
#[derive(Debug)]
pub struct Call {
    pub ask: Ask,
    pub arrived: f64,
    pub ended: Option<f64>,
    pub timelines: Vec<Timeline>,
    /// Each request that a backend got: which, from when, and until when.
    pub visits: Vec<(String, f64, f64)>,
    pub forwarded: Vec<Change>,
    /// When the client got headers, and which.
    pub committed: Option<(f64, BTreeMap<String, String>)>,
    pub cut_with: Option<String>,
}

impl Call {
    pub fn last(&self) -> &Timeline {
        self.timelines.last().unwrap()
    }

    /// The outcome, and how long the call took.
    pub fn result(&self) -> (&str, f64) {
        (&self.last().outcome, self.ended.unwrap() - self.arrived)
    }

    pub fn route(&self) -> Vec<&str> {
        self.visits.iter().map(|(backend, ..)| backend.as_str()).collect()
    }

    pub fn verdicts(&self) -> Vec<&str> {
        self.timelines.iter().filter_map(|timeline| timeline.retry.as_deref()).collect()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.committed.as_ref()?.1.get(name).map(String::as_str)
    }
}

struct Live {
    attempt: Attempt,
    worker: usize,
    call: usize,
    steps: VecDeque<Step>,
    next_step: Option<Instant>,
    leaves: Option<Instant>,
    response: Pairs,
    visiting: bool,
}

pub struct Sim {
    pub memory: Rc<Memory>,
    pub calls: Vec<Call>,
    now: Instant,
    /// `None` for a worker whose VM has died.
    workers: Vec<Option<Guard>>,
    live: BTreeMap<u32, Live>,
    next_id: u32,
    /// The last script of each backend repeats.
    scripts: BTreeMap<String, VecDeque<Script>>,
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
    /// One worker, and healthy backends `a`, `b` and `c`.
    pub fn new(config: Value) -> Self {
        let mut sim = Self {
            memory: Rc::default(),
            calls: Vec::new(),
            now: START,
            workers: Vec::new(),
            live: BTreeMap::new(),
            next_id: 0,
            scripts: ["a", "b", "c"].map(|name| (name.into(), [Script::healthy()].into())).into(),
        };
        sim.add_worker(config);
        sim
    }

    /// A worker with `config` laid over the usual one. A reload, too, is a new worker.
    pub fn add_worker(&mut self, config: Value) {
        let mut whole = json!({
            "backends": { "a": {}, "b": {}, "c": {} },
            "routing": { "prefer": ["a"], "fallback": ["b"], "max_observed_cv": 0.5 },
            "deadlines": { "first_token": "1s", "stall": "500ms", "total": "10s" },
            "retry": { "max_attempts": 3 },
        });
        merge(&mut whole, config);
        let config = Config::parse(whole.to_string().as_bytes()).unwrap();
        let metrics = Box::new(Metrics(self.memory.clone()));
        self.workers.push(Some(Guard::new(config, "sim", self.memory.clone(), metrics, 7)));
    }

    pub fn kill_worker(&mut self, worker: usize) {
        self.workers[worker] = None;
        self.live.retain(|_, live| live.worker != worker);
    }

    pub fn play(&mut self, backend: &str, scripts: impl IntoIterator<Item = Script>) -> &mut Self {
        self.scripts.insert(backend.into(), scripts.into_iter().collect());
        self
    }

    pub fn ms(&self) -> f64 {
        to_ms(self.now - START)
    }

    pub fn status(&mut self) -> Status {
        self.workers.iter_mut().flatten().last().unwrap().status(self.now)
    }

    pub fn health(&mut self, backend: &str) -> HealthStatus {
        self.status().backends.into_iter().find(|it| it.name == backend).unwrap().health.remove(0)
    }

    /// Starts a call, and gives its place in `calls`.
    pub fn send(&mut self, worker: usize, ask: Ask) -> usize {
        self.calls.push(Call {
            ask,
            arrived: self.ms(),
            ended: None,
            timelines: Vec::new(),
            visits: Vec::new(),
            forwarded: Vec::new(),
            committed: None,
            cut_with: None,
        });
        self.open(worker, self.calls.len() - 1);
        self.calls.len() - 1
    }

    /// Makes one call and waits for it.
    pub fn call(&mut self, ask: Ask) -> &Call {
        let call = self.send(self.workers.len() - 1, ask);
        while self.calls[call].ended.is_none() {
            self.step(None);
        }
        &self.calls[call]
    }

    /// Starts calls at a steady pace on the workers in turn, waits for them, and gives them.
    pub fn traffic(&mut self, ask: &Ask, count: usize, every_ms: u64) -> &[Call] {
        let first = self.calls.len();
        for index in 0..count {
            self.send(index % self.workers.len(), ask.clone());
            self.run(every_ms);
        }
        self.settle();
        &self.calls[first..]
    }

    pub fn run(&mut self, ms: u64) {
        let until = self.now + Duration::from_millis(ms);
        while self.step(Some(until)) {}
    }

    pub fn settle(&mut self) {
        while !self.live.is_empty() {
            self.step(None);
        }
    }

    /// Moves to the next moment at which anything happens. Says whether that was by `until`.
    fn step(&mut self, until: Option<Instant>) -> bool {
        let ticks = self.workers.iter().flatten().filter_map(Guard::next_wake);
        let events = self.live.values().flat_map(|live| [live.next_step, live.leaves]).flatten();
        let next = ticks.chain(events).min().filter(|next| until.is_none_or(|end| *next <= end));
        self.now = next.or(until).expect("a call hangs").max(self.now);
        let now = self.now;
        let due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        while let Some((&id, live)) =
            self.live.iter().find(|(_, it)| due(it.next_step) || due(it.leaves))
        {
            if due(live.leaves) {
                self.close(id, Ending::ClientGone, false)
            } else {
                self.advance(id)
            }
        }
        for worker in 0..self.workers.len() {
            while let Some((id, wake)) = self.workers[worker].as_mut().and_then(|it| it.poll(now)) {
                self.event(id, |attempt, guard| attempt.wake(guard, now, wake));
            }
        }
        next.is_some()
    }

    fn open(&mut self, worker: usize, call: usize) {
        let (id, now, record) = (self.next_id, self.now, &self.calls[call]);
        self.next_id += 1;
        let ask = (record.ask.clone())
            .header(header::CALL, &call.to_string())
            .header(header::START, &(START_UNIX_MS + record.arrived as u64).to_string())
            .header(header::ENVOY_ATTEMPT_COUNT, &(record.timelines.len() + 1).to_string());
        let leaves =
            ask.leaves_after_ms.map(|ms| START + Duration::from_millis(record.arrived as u64 + ms));
        let unix_ms = START_UNIX_MS + self.ms() as u64;
        let guard = self.workers[worker].as_mut().unwrap();
        let attempt = Attempt::open(guard, id, now, || unix_ms, &borrow(&ask.headers)).unwrap();
        let (steps, response) = Default::default();
        let live = Live {
            attempt,
            worker,
            call,
            steps,
            next_step: None,
            leaves,
            response,
            visiting: false,
        };
        self.live.insert(id, live);
        self.event(id, |attempt, guard| {
            attempt.set_cluster(guard, "a");
            attempt.request_body(guard, now, ask.body.to_string().as_bytes(), true);
            attempt.admit(guard, now, true)
        });
    }

    /// Plays the backend's next step.
    fn advance(&mut self, id: u32) {
        let (now, live) = (self.now, self.live.get_mut(&id).unwrap());
        let Some(step) = live.steps.pop_front() else { return live.next_step = None };
        let hold = Hold::Bytes(64 << 10);
        match step {
            Step::Wait { micros } => live.next_step = Some(now + Duration::from_micros(micros)),
            Step::Headers(pairs) => {
                live.response = pairs.clone();
                let headers = borrow(&pairs);
                self.event(id, |it, guard| {
                    it.response_headers(guard, now, &headers, Origin::Backend, hold)
                });
            }
            Step::Body(text) => {
                self.event(id, |it, guard| it.response_body(guard, now, text.as_bytes(), false))
            }
            Step::End => self.event(id, |it, guard| it.response_body(guard, now, &[], true)),
            Step::Reset(cause) if live.response.is_empty() => {
                let (headers, origin) = (Headers(vec![(":status", b"503")]), Origin::Proxy(cause));
                self.event(id, |it, guard| it.response_headers(guard, now, &headers, origin, hold));
            }
            Step::Reset(_) => {
                // Envoy answers past the filter, and marks its answer for a retry.
                let unseen = self.calls[live.call].committed.is_none();
                self.close(id, Ending::Reset { unseen }, unseen);
            }
        }
    }

    fn event<A: IntoIterator<Item = Action>>(
        &mut self,
        id: u32,
        event: impl FnOnce(&mut Attempt, &mut Guard) -> A,
    ) {
        let (ms, live) = (self.ms(), self.live.get_mut(&id).unwrap());
        let call = &mut self.calls[live.call];
        let mut marked = false;
        for action in event(&mut live.attempt, self.workers[live.worker].as_mut().unwrap()) {
            let mut headers: BTreeMap<_, _> = match action {
                Action::Dispatch(changes) => {
                    let backend = changes.iter().find_map(|change| match change {
                        Change::Set(header::BACKEND, name) => Some(name.clone()),
                        _ => None,
                    });
                    let backend = backend.unwrap_or("a".into());
                    let scripts = self.scripts.get_mut(&backend).unwrap();
                    let script = if scripts.len() > 1 {
                        scripts.pop_front()
                    } else {
                        scripts.front().cloned()
                    };
                    (live.steps, live.next_step) = (script.unwrap().0.into(), Some(self.now));
                    assert!(!std::mem::replace(&mut live.visiting, true), "dispatched twice");
                    call.visits.push((backend, ms, f64::INFINITY));
                    call.forwarded = changes;
                    continue;
                }
                Action::Cut(event) => {
                    assert!(call.committed.is_some(), "cut before the commit point");
                    call.cut_with = Some(String::from_utf8(event.unwrap_or_default()).unwrap());
                    continue;
                }
                Action::Commit(changes) => {
                    let set = changes.into_iter().filter_map(|change| match change {
                        Change::Set(name, it) | Change::Add(name, it) => Some((name.into(), it)),
                        Change::Remove(_) => None,
                    });
                    live.response.iter().cloned().chain(set).collect()
                }
                Action::Reply(reply) => {
                    let own = [(":status", reply.status.to_string())];
                    reply
                        .headers
                        .into_iter()
                        .chain(own)
                        .map(|(name, it)| (name.into(), it))
                        .collect()
                }
            };
            assert!(call.committed.is_none(), "the client was answered twice");
            marked = headers.remove(header::RETRY).is_some();
            call.committed = (!marked).then_some((ms, headers));
        }
        if marked || live.attempt.is_over() {
            self.close(id, Ending::ClientGone, marked);
        }
    }

    fn close(&mut self, id: u32, ending: Ending, retry: bool) {
        let (ms, live) = (self.ms(), self.live.remove(&id).unwrap());
        let json =
            live.attempt.close(self.workers[live.worker].as_mut().unwrap(), self.now, ending);
        let call = &mut self.calls[live.call];
        call.timelines.push(serde_json::from_str(&json).unwrap());
        if live.visiting {
            call.visits.last_mut().unwrap().2 = ms;
        }
        if retry { self.open(live.worker, live.call) } else { call.ended = Some(ms) }
    }
}

/// How many of the calls began on this backend.
pub fn sent_to(backend: &str, calls: &[Call]) -> usize {
    calls.iter().filter(|call| call.route().first() == Some(&backend)).count()
}
