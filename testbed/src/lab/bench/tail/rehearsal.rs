//! The workload on a simulated clock, with the filter's core and the GPUs' engines. A seed takes a
//! moment here and always ends the same, so tests can hold routing to its figures over many.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;
use tokenclock_core::attempt::{Action, Attempt, Change, Ending, Hold, Origin};
use tokenclock_core::config::Config;
use tokenclock_core::guard::Guard;
use tokenclock_core::headers::Headers;
use tokenclock_core::metrics::{Kind, Sink};
use tokenclock_core::names::{Cause, header};
use tokenclock_core::shared::Store;
use tokenclock_core::time::Instant;

use super::score::Run;
use super::sdk::{Fate, Seen};
use super::workload::{self, Arrival, Trouble};
use crate::mock::gpu::{Competitors, Engine, JobId, Profile, Prompt, Token};
use crate::mock::ms;

const TOKEN: &[u8] = b"data: {\"choices\":[{\"delta\":{\"content\":\"word\"}}]}\n\n";
const END: &[u8] = b"data: [DONE]\n\n";

/// The shared data of a proxy with one worker.
#[derive(Default)]
struct Memory(RefCell<HashMap<String, (Vec<u8>, u32)>>);

impl Store for Memory {
    fn get(&self, key: &str) -> Option<(Vec<u8>, u32)> {
        self.0.borrow().get(key).cloned()
    }

    fn swap(&self, key: &str, value: &[u8], version: u32) -> bool {
        self.0.borrow_mut().insert(key.into(), (value.into(), version.wrapping_add(1)));
        true
    }
}

struct NoMetrics;

impl Sink for NoMetrics {
    fn define(&mut self, _: Kind, _: &str) -> Option<u32> {
        None
    }

    fn record(&mut self, _: Kind, _: u32, _: u64) {}
}

struct Pass {
    attempt: Attempt,
    call: usize,
    number: u32,
    /// The GPU, and its job.
    job: Option<(usize, JobId)>,
    /// How many more tokens come before a stall.
    flows_for: u32,
    committed: bool,
}

struct Stage {
    now: Duration,
    guard: Guard,
    gpus: [Engine; 2],
    trouble: Option<Trouble>,
    /// After how many tokens half of the preferred GPU's new answers stall.
    stalls_after: Option<u32>,
    rng: fastrand::Rng,
    arrivals: Vec<Arrival>,
    passes: BTreeMap<u32, Pass>,
    next_id: u32,
    run: Run,
}

/// Clients do not retry here, and gaps are not recorded.
fn run(config: &Value, seed: u64, troubled: bool) -> Run {
    let config = Config::parse(config.to_string().as_bytes()).unwrap();
    let profiles = [workload::preferred_gpu(seed), workload::fallback_gpu(seed)];
    let mut stage = Stage {
        now: Duration::ZERO,
        guard: Guard::new(config, "", Rc::new(Memory::default()), Box::new(NoMetrics), seed),
        gpus: profiles.map(|profile| Engine::new(Profile { load_time: ms(0), ..profile })),
        trouble: None,
        stalls_after: None,
        rng: fastrand::Rng::with_seed(!seed),
        arrivals: workload::arrivals(seed),
        passes: BTreeMap::new(),
        next_id: 0,
        run: Run::default(),
    };
    while stage.now < workload::LENGTH || !stage.passes.is_empty() {
        stage.now += ms(1);
        if troubled {
            stage.follow_troubles();
        }
        stage.step();
    }
    stage.run.wasted_ms = stage.gpus.iter().map(|gpu| gpu.stats().wasted_ms).sum();
    stage.run
}

impl Stage {
    fn clock(&self) -> Instant {
        Instant::from_millis(1_000_000) + self.now
    }

    fn follow_troubles(&mut self) {
        let second = self.now.as_secs();
        let current = workload::TROUBLES.into_iter().find(|(_, when)| when.contains(&second));
        let stalls = current.as_ref().filter(|(trouble, _)| *trouble == Trouble::Stalls);
        self.stalls_after = stalls.map(|(_, when)| {
            workload::STALLS_AFTER[usize::from(2 * second >= when.start + when.end)]
        });
        let trouble = current.map(|(trouble, _)| trouble);
        if std::mem::replace(&mut self.trouble, trouble) == trouble {
            return;
        }
        self.gpus[0].set_competitors(trouble.map_or(Competitors::NONE, Trouble::competitors));
        if trouble == Some(Trouble::Restart) {
            self.gpus[0].restart(self.now);
            let lost = self.passes.iter().filter(|(_, pass)| matches!(pass.job, Some((0, _))));
            for (id, unseen) in lost.map(|(id, pass)| (*id, !pass.committed)).collect::<Vec<_>>() {
                self.close(id, Ending::Reset { unseen }, unseen);
            }
        }
    }

    fn step(&mut self) {
        for gpu in [0, 1] {
            for token in self.gpus[gpu].advance(self.now) {
                self.deliver(gpu, token);
            }
        }
        while self.arrivals.get(self.run.calls.len()).is_some_and(|next| next.at <= self.now) {
            let (at_s, fate) = (self.now.as_secs_f64(), Fate::Failed);
            self.run.calls.push(Seen { at_s, fate, first_token_s: None, longest_gap_s: None });
            self.open(self.run.calls.len() - 1, 1);
        }
        while let Some((id, wake)) = self.guard.poll(self.clock()) {
            self.event(id, |attempt, guard, now| attempt.wake(guard, now, wake));
        }
    }

    fn open(&mut self, call: usize, number: u32) {
        let (id, now, stamp) =
            (self.next_id, self.clock(), [call, number as usize].map(|it| it.to_string()));
        let headers = Headers(vec![
            (":method", b"POST"),
            (":path", b"/v1/chat/completions"),
            (header::CALL, stamp[0].as_bytes()),
            (header::ENVOY_ATTEMPT_COUNT, stamp[1].as_bytes()),
        ]);
        let attempt = Attempt::open(&mut self.guard, id, now, || 0, &headers).unwrap();
        let pass = Pass { attempt, call, number, job: None, flows_for: u32::MAX, committed: false };
        self.passes.insert(id, pass);
        self.next_id += 1;
        let body = self.arrivals[call].call.payload();
        self.event(id, |attempt, guard, now| {
            attempt.request_body(guard, now, &body, true);
            attempt.admit(guard, now, true)
        });
    }

    fn dispatch(&mut self, id: u32, gpu: usize) {
        let pass = self.passes.get_mut(&id).unwrap();
        let (status, origin) = if gpu == 0 && self.trouble == Some(Trouble::Restart) {
            (b"503", Origin::Proxy(Cause::Refused))
        } else {
            let arrival = &self.arrivals[pass.call];
            let prompt = Prompt::unique(arrival.call.payload().len() as u32 / 4);
            let job = self.gpus[gpu].submit(self.now, prompt, arrival.output_tokens as u32);
            pass.job = Some((gpu, job));
            pass.flows_for =
                self.stalls_after.filter(|_| gpu == 0 && self.rng.bool()).unwrap_or(u32::MAX);
            self.run.attempts[gpu] += 1;
            (b"200", Origin::Backend)
        };
        let headers = Headers(vec![(":status", status), ("content-type", b"text/event-stream")]);
        self.event(id, |attempt, guard, now| {
            attempt.response_headers(guard, now, &headers, origin, Hold::Bytes(64 << 10))
        });
    }

    fn deliver(&mut self, gpu: usize, token: Token) {
        let mut passes = self.passes.iter_mut();
        let Some((&id, pass)) = passes.find(|(_, pass)| pass.job == Some((gpu, token.job))) else {
            return;
        };
        let Some(flows_for) = pass.flows_for.checked_sub(1) else {
            return self.gpus[gpu].cancel(token.job);
        };
        pass.flows_for = flows_for;
        let (arrival, seen) = (&self.arrivals[pass.call], &mut self.run.calls[pass.call]);
        let waited = self.now - arrival.at;
        seen.first_token_s.get_or_insert(waited.as_secs_f64());
        if token.last {
            seen.fate = if waited <= arrival.budget { Fate::InBudget } else { Fate::Late };
        }
        let chunk = [TOKEN, if token.last { END } else { b"" }].concat();
        self.event(id, |attempt, guard, now| attempt.response_body(guard, now, &chunk, token.last));
    }

    fn event<A: IntoIterator<Item = Action>>(
        &mut self,
        id: u32,
        event: impl FnOnce(&mut Attempt, &mut Guard, Instant) -> A,
    ) {
        let (now, pass) = (self.clock(), self.passes.get_mut(&id).unwrap());
        let mut marked = false;
        for action in event(&mut pass.attempt, &mut self.guard, now) {
            match action {
                Action::Dispatch(changes) => {
                    let to_fallback = changes.contains(&Change::Set(header::BACKEND, "b".into()));
                    return self.dispatch(id, to_fallback.into());
                }
                Action::Reply(reply) => {
                    marked = reply.headers.iter().any(|it| it.0 == header::RETRY)
                }
                Action::Commit(_) | Action::Cut(_) => pass.committed = true,
            }
        }
        if pass.attempt.is_over() {
            self.close(id, Ending::ClientGone, marked);
        }
    }

    fn close(&mut self, id: u32, ending: Ending, retry: bool) {
        let (now, pass) = (self.clock(), self.passes.remove(&id).unwrap());
        pass.attempt.close(&mut self.guard, now, ending);
        if let Some((gpu, job)) = pass.job {
            self.gpus[gpu].cancel(job);
        }
        if retry {
            self.open(pass.call, pass.number + 1);
        }
    }
}

/// A shipped contender over twenty seeds that the published runs do not use.
fn rehearse(name: &str, troubled: bool) -> Run {
    let contenders = super::contenders::load(None).unwrap();
    let config = contenders.iter().find(|it| it.name == name).unwrap().filter_config().unwrap();
    let mut total = Run::default();
    (101..121).for_each(|seed| total.add(run(config, seed, troubled)));
    total
}

#[test]
fn with_no_fault_the_default_limits_cut_nothing_and_reroute_under_1_percent() {
    let run = rehearse("everyday", false);
    assert_eq!(run.failed_or_late(), 0.0);
    assert!(run.percent_on_fallback() < 1.0, "{}", run.percent_on_fallback());
}

#[test]
fn early_failover_keeps_the_tail_far_below_the_first_token_deadline() {
    let run = rehearse("everyday, early failover", true);
    assert!(run.first_token(0.99) < 1.0, "{}", run.first_token(0.99));
    assert!(run.attempts_per_call() <= 1.2, "{}", run.attempts_per_call());
}
