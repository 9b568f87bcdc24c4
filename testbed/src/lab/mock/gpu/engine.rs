//! A continuous-batching scheduler with no clock and no I/O: callers pass in the time since start.
//!
//! The GPU works in steps. Each step gives one token to every decoding request and prefills a
//! chunk of the newly admitted ones, and all of them wait until the whole step is done. That wait
//! is the only source of jitter.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cache::{PrefixCache, Prompt};
use super::profile::{Flavor, Profile};

pub type JobId = u64;

/// Other users of the same GPU, whom no proxy sees. Each sends its next request as soon as its
/// last one ends, with sizes between a half and one and a half times these.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Competitors {
    pub count: usize,
    pub input_tokens: u32,
    pub output_tokens: u32,
}

impl Competitors {
    pub const NONE: Self = Self { count: 0, input_tokens: 0, output_tokens: 0 };

    /// Long prompts and short answers: prefill contention.
    pub const fn prefill(count: usize) -> Self {
        Self { count, input_tokens: 5500, output_tokens: 32 }
    }

    /// Short prompts and long answers: decode contention.
    pub const fn decode(count: usize) -> Self {
        Self { count, input_tokens: 16, output_tokens: 1000 }
    }
}

/// A token for a client's request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Token {
    pub job: JobId,
    pub at: Duration,
    pub last: bool,
    pub cached_tokens: u32,
    pub queue_time: Duration,
    /// From getting a slot to the first token.
    pub prefill_time: Duration,
}

/// Totals over clients' requests. Competitors count only in `running`, `queued` and `busy_ms`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    /// Generation requests that arrived, including those that got an error.
    pub requests: u64,
    pub completed: u64,
    /// Those that were cancelled, cut by a fault or lost in a restart.
    pub abandoned: u64,
    pub running: usize,
    pub queued: usize,
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub busy_ms: f64,
    /// GPU time spent on completed requests.
    pub useful_ms: f64,
    /// GPU time spent on abandoned requests.
    pub wasted_ms: f64,
}

#[derive(Debug)]
struct Job {
    /// A competitor has none.
    id: Option<JobId>,
    prompt: Prompt,
    to_prefill: u32,
    to_generate: u32,
    cached_tokens: u32,
    submitted: Duration,
    admitted: Duration,
    prefilled: Option<Duration>,
    /// The input tokens that the current step prefills for it, if it takes part.
    in_step: Option<u32>,
    gpu_time: Duration,
    abandoned: bool,
}

#[derive(Debug)]
pub struct Engine {
    profile: Profile,
    rng: fastrand::Rng,
    cache: PrefixCache,
    competitors: Competitors,
    queue: VecDeque<Job>,
    running: Vec<Job>,
    next_id: JobId,
    step_ends: Option<Duration>,
    ready_at: Duration,
    idle_since: Duration,
    frozen: bool,
    stats: Stats,
}

impl Engine {
    pub fn new(profile: Profile) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(profile.seed),
            cache: PrefixCache::new(profile.cache_tokens),
            competitors: Competitors::NONE,
            queue: VecDeque::new(),
            running: Vec::new(),
            next_id: 0,
            step_ends: None,
            ready_at: profile.load_time,
            idle_since: profile.load_time,
            frozen: false,
            stats: Stats::default(),
            profile,
        }
    }

    pub fn stats(&self) -> Stats {
        Stats { running: self.running.len(), queued: self.queue.len(), ..self.stats }
    }

    /// How much of this prompt would need no prefill now.
    pub fn cached_tokens(&self, prompt: &Prompt) -> u32 {
        self.cache.cached_tokens(prompt)
    }

    pub fn submit(&mut self, now: Duration, prompt: Prompt, output_tokens: u32) -> JobId {
        let idle_for = now.saturating_sub(self.idle_since);
        if self.is_idle() && self.profile.unload_after.is_some_and(|limit| idle_for >= limit) {
            self.load(now);
        }
        self.next_id += 1;
        self.stats.requests += 1;
        self.enqueue(now, Some(self.next_id), prompt, output_tokens);
        self.next_id
    }

    /// Decoding stops with the current step, but a prefill that has begun runs to its end.
    pub fn cancel(&mut self, id: JobId) {
        let queued = self.queue.iter().position(|job| job.id == Some(id));
        if let (Some(place), Flavor::Vllm) = (queued, self.profile.flavor) {
            self.queue.remove(place);
            self.stats.abandoned += 1;
        } else if let Some(job) = self.jobs().find(|job| job.id == Some(id)) {
            job.abandoned = true;
        }
    }

    /// Replaces the competitors; the earlier ones leave.
    pub fn set_competitors(&mut self, competitors: Competitors) {
        self.competitors = competitors;
        self.queue.retain(|job| job.id.is_some());
        self.jobs().filter(|job| job.id.is_none()).for_each(|job| job.abandoned = true);
    }

    /// A frozen GPU starts no further step.
    pub fn set_frozen(&mut self, frozen: bool) {
        self.frozen = frozen;
    }

    /// Loses every request and the cache, and loads the model again.
    pub fn restart(&mut self, now: Duration) {
        for mut job in self.running.drain(..).chain(self.queue.drain(..)) {
            job.abandoned = true;
            self.stats.retire(&job);
        }
        self.step_ends = None;
        self.load(now);
    }

    /// When [`advance`](Self::advance) next has something to do, unless another call comes first.
    pub fn next_wake(&self, now: Duration) -> Option<Duration> {
        self.step_ends.or((now < self.ready_at).then_some(self.ready_at))
    }

    /// Runs up to `now`. Call it before and after each change. Steps follow each other without
    /// a pause, so a late caller does not lower the GPU's capacity.
    pub fn advance(&mut self, now: Duration) -> Vec<Token> {
        let mut tokens = Vec::new();
        while let Some(end) = self.step_ends.take_if(|end| *end <= now) {
            self.finish_step(end, &mut tokens);
            self.begin_step(end);
        }
        if self.step_ends.is_none() {
            self.begin_step(now);
        }
        tokens
    }

    fn begin_step(&mut self, now: Duration) {
        if self.frozen || now < self.ready_at {
            return;
        }
        self.admit(now);
        let mut chunk = self.profile.prefill_chunk;
        for job in &mut self.running {
            let prefill = job.to_prefill.min(chunk);
            chunk -= prefill;
            job.in_step = (prefill > 0 || job.to_prefill == 0).then_some(prefill);
        }
        let batch = self.running.iter().filter(|job| job.in_step.is_some()).count() as f64;
        let mut duration = Duration::ZERO;
        for job in &mut self.running {
            let Some(prefill) = job.in_step else { continue };
            let decode =
                self.profile.token_gap.mul_f64(batch.powf(self.profile.batch_exponent - 1.0));
            let share = decode + self.profile.prefill_per_1k * prefill / 1000;
            job.gpu_time += share;
            duration += share;
        }
        self.stats.busy_ms += milliseconds(duration);
        self.step_ends = (batch > 0.0).then_some(now + duration);
    }

    fn admit(&mut self, now: Duration) {
        let present = self.jobs().filter(|job| job.id.is_none() && !job.abandoned).count();
        for _ in present..self.competitors.count {
            let mut around = |size: u32| (size / 2).saturating_add(self.rng.u32(..=size));
            let prompt = Prompt::unique(around(self.competitors.input_tokens));
            let output_tokens = around(self.competitors.output_tokens);
            self.enqueue(now, None, prompt, output_tokens);
        }
        while self.running.len() < self.profile.slots {
            let Some(mut job) = self.queue.pop_front() else { break };
            job.admitted = now;
            job.cached_tokens = self.cache.cached_tokens(&job.prompt);
            job.to_prefill -= job.cached_tokens;
            if job.id.is_some() {
                self.stats.input_tokens += u64::from(job.prompt.tokens);
                self.stats.cached_tokens += u64::from(job.cached_tokens);
            }
            self.running.push(job);
        }
    }

    fn finish_step(&mut self, now: Duration, tokens: &mut Vec<Token>) {
        self.running.retain_mut(|job| {
            job.to_prefill -= job.in_step.take().unwrap_or(0);
            if job.to_prefill > 0 {
                return true;
            }
            let prefilled = *job.prefilled.get_or_insert_with(|| {
                self.cache.store(&job.prompt);
                now
            });
            job.to_generate -= 1;
            if let (Some(id), false) = (job.id, job.abandoned) {
                self.stats.output_tokens += 1;
                tokens.push(Token {
                    job: id,
                    at: now,
                    last: job.to_generate == 0,
                    cached_tokens: job.cached_tokens,
                    queue_time: job.admitted.saturating_sub(job.submitted),
                    prefill_time: prefilled - job.admitted,
                });
            }
            let stays = job.to_generate > 0 && !job.abandoned;
            if !stays {
                self.stats.retire(job);
            }
            stays
        });
        self.idle_since = now;
    }

    fn enqueue(&mut self, now: Duration, id: Option<JobId>, prompt: Prompt, output_tokens: u32) {
        self.queue.push_back(Job {
            id,
            to_prefill: prompt.tokens,
            prompt,
            to_generate: output_tokens.max(1),
            cached_tokens: 0,
            submitted: now,
            admitted: now,
            prefilled: None,
            in_step: None,
            gpu_time: Duration::ZERO,
            abandoned: false,
        });
    }

    fn load(&mut self, now: Duration) {
        self.cache = PrefixCache::new(self.profile.cache_tokens);
        self.ready_at = now + self.profile.load_time;
        self.idle_since = self.ready_at;
    }

    fn is_idle(&self) -> bool {
        self.running.is_empty() && self.queue.is_empty()
    }

    fn jobs(&mut self) -> impl Iterator<Item = &mut Job> {
        self.running.iter_mut().chain(&mut self.queue)
    }
}

impl Stats {
    fn retire(&mut self, job: &Job) {
        let (count, time) = match (job.id, job.abandoned) {
            (None, _) => return,
            (Some(_), true) => (&mut self.abandoned, &mut self.wasted_ms),
            (Some(_), false) => (&mut self.completed, &mut self.useful_ms),
        };
        *count += 1;
        *time += milliseconds(job.gpu_time);
    }
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}
