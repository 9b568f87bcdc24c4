//! Runs the mock GPU on a simulated clock, and gives the timelines that a client would record.

use std::time::Duration;

use tokenclock::mock::gpu::{Competitors, Engine, Profile, Prompt, Token};
use tokenclock_core::gaps::{Arrivals, GapStats};
use tokenclock_core::telemetry::timeline::Timeline;
use tokenclock_core::time::{Instant, to_ms};

use crate::support::START_UNIX_MS;

#[derive(Clone, Copy)]
pub struct Request {
    pub at: Duration,
    pub input: u32,
    pub output: u32,
    pub tenant: &'static str,
    /// A proxy on the way lets this many tokens through at a time.
    pub batch: usize,
}

/// Short requests, so far apart that each has the GPU to itself.
pub fn calm(count: u32) -> Vec<Request> {
    let request = |n| Request {
        at: Duration::from_secs(30) * n,
        input: 100 + n % 7 * 10,
        output: 40 + n % 5 * 10,
        tenant: ["acme", "globex", "initech"][n as usize % 3],
        batch: 1,
    };
    (0..count).map(request).collect()
}

/// Changes every third request, which are all those of the tenant acme.
pub fn every_third(count: u32, change: impl Fn(&mut Request)) -> Vec<Request> {
    let mut requests = calm(count);
    requests.iter_mut().step_by(3).for_each(change);
    requests
}

/// Calm requests, and then as many again all at once.
pub fn calm_then_burst(count: u32) -> Vec<Request> {
    let mut requests = calm(2 * count);
    let at = requests[count as usize].at;
    requests[count as usize..].iter_mut().for_each(|request| request.at = at);
    requests
}

pub fn simulate(profile: &Profile, requests: &[Request]) -> Vec<Timeline> {
    simulate_with(profile, requests, 0, Competitors::NONE)
}

/// `competitors`, whom no log shows, join when request number `from` is sent.
pub fn simulate_with(
    profile: &Profile,
    requests: &[Request],
    from: usize,
    competitors: Competitors,
) -> Vec<Timeline> {
    let mut engine = Engine::new(profile.clone());
    let (mut tokens, mut jobs) = (Vec::new(), Vec::new());
    for (index, request) in requests.iter().enumerate() {
        tokens.extend(run_until(&mut engine, requests[index.saturating_sub(1)].at, request.at));
        if index == from {
            engine.set_competitors(competitors);
        }
        jobs.push(engine.submit(request.at, Prompt::unique(request.input), request.output));
    }
    let last = requests[requests.len() - 1].at;
    tokens.extend(run_until(&mut engine, last, last + Duration::from_secs(600)));
    let timeline = |(request, job): (&Request, u64)| {
        let own: Vec<_> = tokens.iter().filter(|token| token.job == job).collect();
        Timeline {
            request_id: Some(format!("r{job}")),
            ..timeline(request, &own, profile.reports_prefill)
        }
    };
    requests.iter().zip(jobs).map(timeline).collect()
}

fn run_until(engine: &mut Engine, mut now: Duration, end: Duration) -> Vec<Token> {
    let mut tokens = engine.advance(now);
    while now < end {
        now = engine.next_wake(now).map_or(end, |wake| wake.min(end));
        tokens.extend(engine.advance(now));
    }
    tokens
}

fn timeline(request: &Request, tokens: &[&Token], reports_prefill: bool) -> Timeline {
    let (mut arrivals, mut gaps) = (Arrivals::default(), GapStats::default());
    let batches: Vec<_> =
        tokens.chunks(request.batch).map(|batch| (batch[batch.len() - 1], batch.len())).collect();
    for (token, count) in &batches {
        arrivals
            .note(Instant::default() + token.at, *count as u32)
            .into_iter()
            .for_each(|gap| gaps.add(gap));
    }
    let (first, last) = (batches[0].0, tokens[tokens.len() - 1]);
    assert!(last.last, "the simulation ended before a request did");
    let mut timeline = Timeline {
        start_unix_ms: Some(START_UNIX_MS + request.at.as_millis() as u64),
        backend: Some("a".into()),
        model: Some("mock".into()),
        tenant: Some(request.tenant.into()),
        streaming: Some(true),
        outcome: "ok".into(),
        first_token_ms: Some(to_ms(first.at - request.at)),
        stream_ms: Some(to_ms(last.at - first.at)),
        total_ms: Some(to_ms(last.at - request.at)),
        gap_mean_ms: gaps.mean_ms(),
        gap_cv: gaps.cv(),
        gap_max_ms: gaps.longest().map(to_ms),
        input_tokens: Some(request.input.into()),
        output_tokens: Some(request.output.into()),
        ..Timeline::new()
    };
    timeline.split_first_token(reports_prefill.then(|| to_ms(first.prefill_time)));
    timeline
}
