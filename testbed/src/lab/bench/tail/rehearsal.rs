//! The workload on a simulated clock: the core's simulator, in front of the GPUs' engines. A seed
//! takes a moment here and always ends the same, so tests can hold routing to its figures over many.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde_json::Value;
use tokenclock_core::names::Cause;
use tokenclock_core::sim::{Ask, Script, Servers, Setup, Sim, Step};

use super::score::Run;
use super::sdk::{Fate, Seen};
use super::workload::{self, Arrival, Trouble};
use crate::lab::mock::gpu::{Competitors, Engine, JobId, Profile, Prompt, Token};

const PREFERRED: usize = 0;

/// A request that a GPU has.
struct Job {
    gpu: usize,
    id: JobId,
    call: usize,
    /// How many more tokens come before a stall.
    flows_for: u32,
}

struct Gpus {
    now: Duration,
    engines: [Engine; 2],
    trouble: Option<Trouble>,
    /// After how many tokens half of the preferred GPU's new answers stall.
    stalls_after: Option<u32>,
    rng: fastrand::Rng,
    arrivals: Vec<Arrival>,
    jobs: BTreeMap<u32, Job>,
    /// What has been sent to the proxy, and not read yet.
    sent: VecDeque<(u32, Step)>,
    run: Run,
}

/// Clients do not retry here, and gaps are not recorded.
fn run(config: &Value, seed: u64, troubled: bool) -> Run {
    let mut sim = Sim::with_servers(Setup::TwoHops, Gpus::new(seed));
    sim.start_worker(config, seed);
    for second in 1..=workload::LENGTH.as_secs() + 1 {
        let end = Duration::from_secs(second);
        while let Some(next) = sim.servers.arrivals.get(sim.calls.len()).filter(|it| it.at < end) {
            let (at, body) = (next.at, serde_json::from_slice(&next.call.payload()).unwrap());
            sim.run_until(at);
            sim.send(0, Ask::posting(body));
        }
        sim.run_until(end);
        if troubled {
            sim.servers.follow_troubles();
        }
    }
    sim.settle();
    let Gpus { engines, run, .. } = sim.servers;
    Run { wasted_ms: engines.iter().map(|engine| engine.stats().wasted_ms).sum(), ..run }
}

impl Gpus {
    fn new(seed: u64) -> Self {
        let profiles = [workload::preferred_gpu(seed), workload::fallback_gpu(seed)];
        let arrivals = workload::arrivals(seed);
        let unanswered = |arrival: &Arrival| Seen {
            at_s: arrival.at.as_secs_f64(),
            fate: Fate::Failed,
            first_token_s: None,
            longest_gap_s: None,
        };
        Self {
            now: Duration::ZERO,
            engines: profiles.map(|it| Engine::new(Profile { load_time: Duration::ZERO, ..it })),
            trouble: None,
            stalls_after: None,
            rng: fastrand::Rng::with_seed(!seed),
            run: Run { calls: arrivals.iter().map(unanswered).collect(), ..Run::default() },
            arrivals,
            jobs: BTreeMap::new(),
            sent: VecDeque::new(),
        }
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
        let engine = &mut self.engines[PREFERRED];
        engine.set_competitors(trouble.map_or(Competitors::NONE, Trouble::competitors));
        if trouble == Some(Trouble::Restart) {
            engine.restart(self.now);
            let lost = self.jobs.extract_if(.., |_, job| job.gpu == PREFERRED);
            self.sent.extend(lost.map(|(id, _)| (id, Step::Reset(Cause::Connection))));
        }
        self.advance();
    }

    fn advance(&mut self) {
        for gpu in 0..self.engines.len() {
            for token in self.engines[gpu].advance(self.now) {
                self.deliver(gpu, token);
            }
        }
    }

    fn deliver(&mut self, gpu: usize, token: Token) {
        let mut jobs = self.jobs.iter_mut();
        let Some((&id, job)) = jobs.find(|(_, job)| (job.gpu, job.id) == (gpu, token.job)) else {
            return;
        };
        let Some(flows_for) = job.flows_for.checked_sub(1) else {
            return self.engines[gpu].cancel(token.job);
        };
        job.flows_for = flows_for;
        let (arrival, seen) = (&self.arrivals[job.call], &mut self.run.calls[job.call]);
        let waited = self.now - arrival.at;
        seen.first_token_s.get_or_insert(waited.as_secs_f64());
        let mut script = Script::silent().token();
        if token.last {
            seen.fate = if waited <= arrival.budget { Fate::InBudget } else { Fate::Late };
            script = script.finish();
        }
        self.sent.extend(script.0.into_iter().map(|step| (id, step)));
    }
}

impl Servers for Gpus {
    fn start(&mut self, now: Duration, id: u32, backend: &str, call: usize) {
        let gpu = usize::from(backend == "b");
        if gpu == PREFERRED && self.trouble == Some(Trouble::Restart) {
            return self.sent.push_back((id, Step::Reset(Cause::Refused)));
        }
        let arrival = &self.arrivals[call];
        let prompt = Prompt::unique(arrival.call.payload().len() as u32 / 4);
        let job = self.engines[gpu].submit(now, prompt, arrival.output_tokens as u32);
        let stalls = self.stalls_after.is_some() && gpu == PREFERRED && self.rng.bool();
        let flows_for = if stalls { self.stalls_after.unwrap_or(0) } else { u32::MAX };
        self.jobs.insert(id, Job { gpu, id: job, call, flows_for });
        self.run.attempts[gpu] += 1;
        self.sent.extend(Script::opens().0.into_iter().map(|step| (id, step)));
    }

    fn stop(&mut self, id: u32) {
        self.sent.retain(|(other, _)| *other != id);
        if let Some(job) = self.jobs.remove(&id) {
            self.engines[job.gpu].cancel(job.id);
        }
    }

    fn next_due(&self) -> Option<Duration> {
        let steps = self.engines.iter().filter_map(|engine| engine.next_wake(self.now));
        steps.chain(self.sent.front().map(|_| self.now)).min()
    }

    fn poll(&mut self, now: Duration) -> Option<(u32, Step)> {
        self.now = now;
        if self.sent.is_empty() {
            self.advance();
        }
        self.sent.pop_front()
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
