//! The core's simulator in front of the GPUs' engines. A run takes a moment here and always ends the
//! same, so tests can hold routing to its figures over many seeds.

mod affinity;
mod verdicts;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde_json::json;
use tokenclock_core::names::Cause;
use tokenclock_core::sim::{Script, Servers, Step};

use crate::lab::mock::gpu::{Engine, Fault, Faults, JobId, Profile, Prompt, RateLimit, Token};

/// What a call asks of a GPU, and what has come of it.
pub struct Work {
    prompt: Prompt,
    output_tokens: u32,
    /// When each token has reached the proxy. A further attempt goes on from there.
    pub tokens: Vec<Duration>,
}

/// A request that a GPU has.
struct Job {
    gpu: String,
    id: JobId,
    call: usize,
}

/// What keeps a request from a GPU's engine.
#[derive(Default)]
pub struct Door {
    /// It refuses connections until then.
    pub opens_at: Duration,
    pub rate_limit: Option<RateLimit>,
    /// Only a status is played here.
    pub faults: Faults,
    /// The requests that it has answered with an error.
    pub errors: u64,
}

/// Chooses a GPU in the filter's place.
type Router = fn(&Gpus, &Prompt) -> String;

pub struct Gpus {
    now: Duration,
    /// By the name of a backend, or the address of a replica.
    pub engines: BTreeMap<String, Engine>,
    /// In the order of the simulation's calls.
    pub work: Vec<Work>,
    doors: BTreeMap<String, Door>,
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
            doors: BTreeMap::new(),
            router: None,
            rng: fastrand::Rng::with_seed(!seed),
            jobs: BTreeMap::new(),
            sent: VecDeque::new(),
        }
    }

    /// Must come before the simulation sends the call.
    pub fn expect(&mut self, prompt: Prompt, output_tokens: u32) {
        self.work.push(Work { prompt, output_tokens, tokens: Vec::new() });
    }

    pub fn engine(&mut self, gpu: &str) -> &mut Engine {
        self.engines.get_mut(gpu).unwrap()
    }

    pub fn door(&mut self, gpu: &str) -> &mut Door {
        self.doors.entry(gpu.into()).or_default()
    }

    pub fn restart(&mut self, gpu: &str, load_time: Duration) {
        let now = self.now;
        self.door(gpu).opens_at = now + load_time;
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
        let mut jobs = self.jobs.iter();
        let Some((&id, job)) = jobs.find(|(_, job)| job.id == token.job && job.gpu == gpu) else {
            return;
        };
        let tokens = &mut self.work[job.call].tokens;
        tokens.push(self.now);
        // Words that repeated would look like an echo to a continuation.
        let mut script = Script::silent().delta(json!({ "content": format!(" {}", tokens.len()) }));
        if token.last {
            script = script.finish();
        }
        self.send(id, script);
    }

    fn send(&mut self, id: u32, script: Script) {
        let steps = script.0.into_iter().filter(|step| !matches!(step, Step::Wait { .. }));
        self.sent.extend(steps.map(|step| (id, step)));
    }

    fn turn_away(&mut self, now: Duration, gpu: &str) -> Option<Script> {
        let (chance, door) = (self.rng.f64(), self.door(gpu));
        if now < door.opens_at {
            return Some(Script::silent().then(Step::Reset(Cause::Refused)));
        }
        let error = match (door.rate_limit.as_mut().map(|it| it.admit(now)), door.faults.fault) {
            (Some(Err(wait)), _) => {
                Script::error(429, &[("retry-after", &wait.to_string())], "later")
            }
            (_, Fault::Status(status)) if chance < door.faults.share => {
                Script::error(status, &[], "no")
            }
            _ => return None,
        };
        door.errors += 1;
        Some(error)
    }
}

impl Servers for Gpus {
    fn start(&mut self, now: Duration, id: u32, gpu: &str, call: usize) {
        if let Some(refusal) = self.turn_away(now, gpu) {
            return self.send(id, refusal);
        }
        let Work { prompt, output_tokens, tokens } = &self.work[call];
        let (mut prompt, rest) = (prompt.clone(), output_tokens - tokens.len() as u32);
        prompt.tokens += tokens.len() as u32;
        let gpu = self.router.map_or(gpu.into(), |route| route(self, &prompt));
        let job = self.engine(&gpu).submit(now, prompt, rest);
        self.jobs.insert(id, Job { gpu, id: job, call });
        self.send(id, Script::opens());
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
