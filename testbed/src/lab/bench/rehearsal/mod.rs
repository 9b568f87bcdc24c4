//! The core's simulator in front of the GPUs' engines. A run takes a moment here and always ends the
//! same, so tests can hold routing to its figures over many seeds.

mod affinity;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tokenclock_core::names::Cause;
use tokenclock_core::sim::{Script, Servers, Step};

use crate::lab::mock::gpu::{Engine, JobId, Profile, Prompt, Token};

/// What a call asks of a GPU, and what has come of it.
pub struct Work {
    prompt: Prompt,
    output_tokens: u32,
    pub first_token: Option<Duration>,
    pub finished: Option<Duration>,
}

/// A request that a GPU has.
struct Job {
    gpu: String,
    id: JobId,
    call: usize,
    /// How many more tokens come before a stall.
    flows_for: u32,
}

/// Chooses a GPU in the filter's place.
type Router = fn(&Gpus, &Prompt) -> String;

pub struct Gpus {
    now: Duration,
    /// By the name of a backend, or the address of a replica.
    pub engines: BTreeMap<String, Engine>,
    /// In the order of the simulation's calls.
    pub work: Vec<Work>,
    /// Those that refuse connections.
    pub down: BTreeSet<String>,
    /// A GPU, and after how many tokens half of its new answers stall.
    pub stalls: Option<(String, u32)>,
    router: Option<Router>,
    rng: fastrand::Rng,
    jobs: BTreeMap<u32, Job>,
    /// What has been sent to the proxy, and not read yet.
    sent: VecDeque<(u32, Step)>,
}

impl Gpus {
    pub fn new<T: ToString>(profiles: impl IntoIterator<Item = (T, Profile)>, seed: u64) -> Self {
        let loaded = |profile| Engine::new(Profile { load_time: Duration::ZERO, ..profile });
        Self {
            now: Duration::ZERO,
            engines: profiles
                .into_iter()
                .map(|(name, it)| (name.to_string(), loaded(it)))
                .collect(),
            work: Vec::new(),
            down: BTreeSet::new(),
            stalls: None,
            router: None,
            rng: fastrand::Rng::with_seed(!seed),
            jobs: BTreeMap::new(),
            sent: VecDeque::new(),
        }
    }

    /// Must come before the simulation sends the call.
    pub fn expect(&mut self, prompt: Prompt, output_tokens: u32) {
        self.work.push(Work { prompt, output_tokens, first_token: None, finished: None });
    }

    pub fn engine(&mut self, gpu: &str) -> &mut Engine {
        self.engines.get_mut(gpu).unwrap()
    }

    pub fn restart(&mut self, gpu: &str) {
        let now = self.now;
        self.engine(gpu).restart(now);
        let lost = self.jobs.extract_if(.., |_, job| job.gpu == gpu);
        self.sent.extend(lost.map(|(id, _)| (id, Step::Reset(Cause::Connection))));
    }

    pub fn advance(&mut self) {
        let mut tokens = Vec::new();
        for (gpu, engine) in &mut self.engines {
            tokens.extend(engine.advance(self.now).into_iter().map(|token| (gpu.clone(), token)));
        }
        tokens.into_iter().for_each(|(gpu, token)| self.deliver(&gpu, token));
    }

    fn deliver(&mut self, gpu: &str, token: Token) {
        let mut jobs = self.jobs.iter_mut();
        let Some((&id, job)) = jobs.find(|(_, job)| job.id == token.job && job.gpu == gpu) else {
            return;
        };
        let Some(flows_for) = job.flows_for.checked_sub(1) else {
            return self.engine(gpu).cancel(token.job);
        };
        job.flows_for = flows_for;
        let work = &mut self.work[job.call];
        work.first_token.get_or_insert(self.now);
        let mut script = Script::silent().token();
        if token.last {
            work.finished = Some(self.now);
            script = script.finish();
        }
        self.sent.extend(script.0.into_iter().map(|step| (id, step)));
    }
}

impl Servers for Gpus {
    fn start(&mut self, now: Duration, id: u32, gpu: &str, call: usize) {
        if self.down.contains(gpu) {
            return self.sent.push_back((id, Step::Reset(Cause::Refused)));
        }
        let (prompt, output_tokens) =
            (self.work[call].prompt.clone(), self.work[call].output_tokens);
        let gpu = self.router.map_or(gpu.into(), |route| route(self, &prompt));
        let job = self.engine(&gpu).submit(now, prompt, output_tokens);
        let stalls = self.stalls.as_ref().filter(|(which, _)| *which == gpu && self.rng.bool());
        let flows_for = stalls.map_or(u32::MAX, |(_, tokens)| *tokens);
        self.jobs.insert(id, Job { gpu, id: job, call, flows_for });
        self.sent.extend(Script::opens().0.into_iter().map(|step| (id, step)));
    }

    fn stop(&mut self, id: u32) {
        self.sent.retain(|(other, _)| *other != id);
        if let Some(job) = self.jobs.remove(&id) {
            self.engine(&job.gpu).cancel(job.id);
        }
    }

    fn next_due(&self) -> Option<Duration> {
        let steps = self.engines.values().filter_map(|engine| engine.next_wake(self.now));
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

/// The time until the next of some calls that arrive at random.
fn pause(rng: &mut fastrand::Rng, calls_per_second: f64) -> Duration {
    Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / calls_per_second)
}
