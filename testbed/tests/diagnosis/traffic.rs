//! Seeded traffic to a pool and its fallback, with faults planted at known times.
//!
//! Servers have slots, so calls that move or pile up make real queues elsewhere.

use std::ops::Range;

use tokenclock_core::telemetry::timeline::Timeline;

use crate::support::{START_UNIX_MS, failed, paced};

const FIRST_TOKEN_DEADLINE_MS: f64 = 5000.0;
/// The filter avoids a replica once this many attempts in a row have failed, but for probes.
const FAILURES_IN_A_ROW: usize = 3;
const PROBE_EVERY_S: f64 = 5.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Frozen,
    Refuses,
    SlowTokens,
    /// The filter passes the pool over, though its attempts are well.
    Drained,
}

/// Times are seconds from [`START_UNIX_MS`], which is 08:00:00 UTC on 2027-01-15.
#[derive(Clone)]
pub struct Traffic {
    pub seed: u64,
    pub span: Range<f64>,
    pub calls_per_second: f64,
    pub pool: &'static str,
    pub replicas: usize,
    pub slots: usize,
    pub fallback_slots: usize,
    /// The share of attempts that fail for no reason.
    pub stray_errors: f64,
    /// When, which replicas, and how.
    pub faults: Vec<(Range<f64>, Range<usize>, Fault)>,
    /// When the tenant `bulk` multiplies the calls, and by how much.
    pub burst: Option<(Range<f64>, f64)>,
}

#[derive(Clone)]
struct Server {
    free_at: Vec<f64>,
    failures: usize,
    probed_at: f64,
}

pub fn address(replica: usize) -> String {
    format!("10.0.{}.{}:8000", replica / 256, replica % 256)
}

impl Traffic {
    /// Ten minutes in which four replicas are a third full. A call takes about 1.1 s.
    pub fn calm(seed: u64) -> Self {
        Self {
            seed,
            span: 0.0..600.0,
            calls_per_second: 5.0,
            pool: "pool",
            replicas: 4,
            slots: 4,
            fallback_slots: 100,
            stray_errors: 0.003,
            faults: Vec::new(),
            burst: None,
        }
    }

    pub fn with(mut self, when: Range<f64>, replicas: Range<usize>, fault: Fault) -> Self {
        self.faults.push((when, replicas, fault));
        self
    }

    pub fn timelines(&self) -> Vec<Timeline> {
        let server = |slots| Server { free_at: vec![0.0; slots], failures: 0, probed_at: 0.0 };
        let mut servers = vec![server(self.slots); self.replicas];
        servers.push(server(self.fallback_slots));
        let mut run = Run { traffic: self, random: fastrand::Rng::with_seed(self.seed), servers };
        let (mut now, mut timelines) = (self.span.start, Vec::new());
        loop {
            let burst = self.burst.as_ref().filter(|(when, _)| when.contains(&now));
            let times = burst.map_or(1.0, |(_, times)| *times);
            now -= (1.0 - run.random.f64()).ln() / (self.calls_per_second * times);
            if now >= self.span.end {
                return timelines;
            }
            let tenant = if run.random.f64() * times > 1.0 { "bulk" } else { "chat" };
            let id = format!("{}-{}-{}", self.pool, self.seed, timelines.len());
            timelines.extend(run.call(now).into_iter().map(|t| Timeline {
                request_id: Some(id.clone()),
                rule: Some(self.pool.into()),
                tenant: Some(tenant.into()),
                ..t
            }));
        }
    }

    fn fault(&self, at: f64, replica: usize) -> Option<Fault> {
        let mut faults = self.faults.iter();
        faults
            .find(|(when, which, _)| when.contains(&at) && which.contains(&replica))
            .map(|it| it.2)
    }
}

struct Run<'a> {
    traffic: &'a Traffic,
    random: fastrand::Rng,
    /// The replicas, and then the fallback.
    servers: Vec<Server>,
}

impl Run<'_> {
    fn call(&mut self, at: f64) -> Vec<Timeline> {
        let fallback = self.traffic.replicas;
        let drained = self.traffic.fault(at, 0) == Some(Fault::Drained);
        let Some(replica) = self.pick(at).filter(|_| !drained) else {
            let signal = Some(if drained { "drained" } else { "failures" }.into());
            return vec![Timeline { signal, ..self.attempt(at, fallback, "fallback") }];
        };
        let first = self.attempt(at, replica, "preferred");
        if first.outcome == "ok" {
            return vec![first];
        }
        let earlier_attempts_ms = first.total_ms;
        let second = self.attempt(at + first.total_ms.unwrap() / 1e3, fallback, "retry");
        vec![
            Timeline { retry: Some("failover".into()), ..first },
            Timeline { attempt: 2, earlier_attempts_ms, ..second },
        ]
    }

    /// The less busy of two replicas that are healthy or due a probe.
    fn pick(&mut self, at: f64) -> Option<usize> {
        let is_open =
            |it: &Server| it.failures < FAILURES_IN_A_ROW || at > it.probed_at + PROBE_EVERY_S;
        let draws = (0..20).map(|_| self.random.usize(..self.traffic.replicas));
        let open = draws.filter(|index| is_open(&self.servers[*index])).take(2);
        let busy =
            |index: &usize| self.servers[*index].free_at.iter().filter(|it| **it > at).count();
        let replica = open.min_by_key(busy)?;
        self.servers[replica].probed_at = at;
        Some(replica)
    }

    fn attempt(&mut self, at: f64, index: usize, choice: &str) -> Timeline {
        let (traffic, server) = (self.traffic, &mut self.servers[index]);
        let in_pool = index < traffic.replicas;
        let fault = traffic.fault(at, index).filter(|_| in_pool);
        let input = if self.random.f64() < 0.1 { 8000 } else { self.random.u64(100..1500) };
        let prefill_ms = (60.0 + input as f64 / 10.0) * (0.8 + 0.6 * self.random.f64().powi(3));
        let gap_ms = if fault == Some(Fault::SlowTokens) { 120.0 } else { 20.0 };
        let output = self.random.u64(20..70);
        let slot = server.free_at.iter_mut().min_by(|a, b| a.total_cmp(b)).unwrap();
        let first_token_ms = (*slot - at).max(0.0) * 1e3 + prefill_ms;
        let rest = if fault == Some(Fault::Refuses) || self.random.f64() < traffic.stray_errors {
            Timeline { cause: Some("connection".into()), ..failed(0, "upstream_error", 2.0) }
        } else if fault == Some(Fault::Frozen) || first_token_ms > FIRST_TOKEN_DEADLINE_MS {
            failed(0, "first_token_timeout", FIRST_TOKEN_DEADLINE_MS)
        } else {
            let stream_ms = gap_ms * output as f64;
            *slot = at + (first_token_ms + stream_ms) / 1e3;
            Timeline {
                gap_mean_ms: Some(gap_ms),
                gap_max_ms: Some(gap_ms * 1.5),
                stream_ms: Some(stream_ms),
                total_ms: Some(first_token_ms + stream_ms),
                ..paced(0, first_token_ms, output)
            }
        };
        server.failures = if rest.outcome == "ok" { 0 } else { server.failures + 1 };
        Timeline {
            start_unix_ms: Some(START_UNIX_MS + (at * 1e3) as u64),
            backend: Some(if in_pool { traffic.pool } else { "hosted" }.into()),
            replica: in_pool.then(|| address(index)),
            choice: Some(choice.into()),
            input_tokens: Some(input),
            ..rest
        }
    }
}
