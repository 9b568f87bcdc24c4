//! The story: what happens to the preferred backend, and what must come of it.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tokenclock_core::names::{Choice, Outcome, Verdict};

use super::show::{self, Scene};
use super::stage::{FIRST_TOKEN, HEDGE, MAX_QUEUED, SLOTS, Seen, Stage, TOTAL};
use crate::lab::client::{Ending, Reply};
use crate::lab::mock::gpu::{Competitors, Fault};
use crate::lab::mock::ms;

/// The lengths of answers, in tokens.
const SHORT: u32 = 12;
const TOKENS: u32 = 16;
const LONG: u32 = 24;

const TOKENS_BEFORE_FAULT: u32 = 8;
const BURST: u32 = 48;

/// The calls at the end of a run, by which its result is judged.
const LAST: usize = 8;

#[derive(Clone, Copy)]
pub enum Act {
    Healthy,
    Dead,
    Stalled,
    Silent,
    Stuck,
    Jittery,
    Recovered,
    Overfull,
}

impl Act {
    pub const ALL: [Self; 8] = [
        Self::Healthy,
        Self::Dead,
        Self::Stalled,
        Self::Silent,
        Self::Stuck,
        Self::Jittery,
        Self::Recovered,
        Self::Overfull,
    ];

    pub fn title(self) -> &'static str {
        match self {
            Self::Healthy => "Healthy",
            Self::Dead => "Dead in mid-answer",
            Self::Stalled => "Stalled in mid-answer",
            Self::Silent => "Silent before the first token",
            Self::Stuck => "Stuck",
            Self::Jittery => "Jittery",
            Self::Recovered => "Recovered",
            Self::Overfull => "Overfull",
        }
    }

    pub fn plot(self) -> String {
        match self {
            Self::Healthy => "Backend a answers as it should.".into(),
            Self::Silent => {
                "Backend a says 200 OK, and then sends only keep-alive comments.".into()
            }
            Self::Stuck => format!(
                "Backend a never answers. This call's rule adds a hedge after {} ms.",
                HEDGE.as_millis()
            ),
            Self::Dead => {
                format!("Backend a drops the connection after {TOKENS_BEFORE_FAULT} tokens.")
            }
            Self::Stalled => format!("Backend a stops after {TOKENS_BEFORE_FAULT} tokens."),
            Self::Jittery => "Other users' long prompts keep interrupting backend a.".into(),
            Self::Recovered => "Those users have left.".into(),
            Self::Overfull => format!(
                "{BURST} calls arrive at once, and a backend runs {SLOTS}. Times are medians."
            ),
        }
    }

    pub async fn play(self, stage: &Stage) -> Result<Scene> {
        let fault = match self {
            Self::Dead => Fault::Reset(TOKENS_BEFORE_FAULT),
            Self::Stalled => Fault::Stall(TOKENS_BEFORE_FAULT),
            Self::Silent => Fault::KeepAlive,
            Self::Stuck => Fault::Silent,
            _ => Fault::None,
        };
        // This call also keeps the faults from coming in a row, which would take backend a out.
        let mut unbroken = String::new();
        if fault != Fault::None {
            stage.with_preferred(|gpu| gpu.set_fault(Fault::None));
            unbroken = text(&stage.send(1, Duration::ZERO, TOKENS).await?.guarded[0]);
        }
        stage.with_preferred(|gpu| {
            gpu.set_fault(fault);
            gpu.set_competitors(match self {
                Self::Jittery => Competitors { count: 2, input_tokens: 3000, output_tokens: 10 },
                _ => Competitors::NONE,
            });
        });
        let one_call = || stage.send(1, Duration::ZERO, TOKENS);
        Ok(match self {
            // The filter learns from these what is normal.
            Self::Healthy => healthy(&stage.send(5, ms(150), TOKENS).await?),
            Self::Dead => continued(&one_call().await?, Outcome::UpstreamError, &unbroken),
            Self::Stalled => continued(&one_call().await?, Outcome::StallTimeout, &unbroken),
            Self::Silent => silent(&one_call().await?),
            Self::Stuck => stuck(&stage.send_urgent(TOKENS).await?),
            Self::Jittery => jittery(&stage.send(30, ms(220), SHORT).await?),
            Self::Recovered => recovered(&stage.send(36, ms(220), SHORT).await?),
            Self::Overfull => overfull(&stage.send(BURST, Duration::ZERO, LONG).await?),
        })
    }
}

fn healthy(seen: &Seen) -> Scene {
    last_call(seen)
        .expect("whole answers from plain Envoy", seen.plain.iter().all(Reply::is_complete))
        .expect("whole answers from a", served_by(&seen.guarded, "a") == seen.guarded.len())
}

fn silent(seen: &Seen) -> Scene {
    last_call(seen)
        .expect("no answer from plain Envoy", seen.plain[0].tokens == 0)
        .expect("a whole answer from b", served_by(&seen.guarded, "b") == 1)
        .expect("a's missed first token", seen.timelines[0].outcome == "first_token_timeout")
}

fn stuck(seen: &Seen) -> Scene {
    let is_early = seen.guarded[0].first_token.is_some_and(|first| first < FIRST_TOKEN);
    last_call(seen)
        .expect("no answer from plain Envoy", seen.plain[0].tokens == 0)
        .expect("a whole answer from b", served_by(&seen.guarded, "b") == 1)
        .expect("its first token before a's deadline", is_early)
        .expect("a superseded", seen.timelines[0].outcome == Outcome::Superseded.as_str())
}

fn continued(seen: &Seen, fault: Outcome, unbroken: &str) -> Scene {
    let (plain, guarded, broken) = (&seen.plain[0], &seen.guarded[0], &seen.timelines[0]);
    let is_continued = broken.outcome == fault.as_str()
        && broken.retry.as_deref() == Some(Verdict::Continued.as_str());
    let mut scene = last_call(seen);
    scene.guarded[1] = show::continued_ending(guarded);
    scene
        .expect("a reset from plain Envoy", matches!(plain.ending, Ending::Reset(_)))
        .expect("a's answer continued", is_continued)
        .expect("a whole answer", guarded.is_complete())
        .expect("the text of an unbroken answer", !unbroken.is_empty() && text(guarded) == unbroken)
}

/// What a chat client shows of a reply.
fn text(reply: &Reply) -> String {
    let piece = |line: &str| {
        let event: Value = serde_json::from_str(line.strip_prefix("data: ")?).ok()?;
        event.pointer("/choices/0/delta/content")?.as_str().map(str::to_owned)
    };
    reply.text().lines().filter_map(piece).collect()
}

fn jittery(seen: &Seen) -> Scene {
    let mut scene = many_calls(seen);
    let moved = |choice: &Option<String>| choice.as_deref() == Some(Choice::Fallback.as_str());
    let first_moved = seen.timelines.iter().find(|timeline| moved(&timeline.choice));
    if let Some(signal) = first_moved.and_then(|timeline| timeline.signal.as_ref()) {
        scene.guarded.push(show::note(format!("a is loaded ({signal}); probes go on")));
    }
    scene.expect("most of the last calls on b", served_by(last(&seen.guarded), "b") >= LAST / 2)
}

fn recovered(seen: &Seen) -> Scene {
    many_calls(seen)
        .expect("the last calls back on a", served_by(last(&seen.guarded), "a") >= LAST - 2)
}

fn overfull(seen: &Seen) -> Scene {
    let answered = seen.guarded.iter().filter(|reply| reply.is_complete()).count();
    let is_clear = |reply: &Reply| {
        let refused = reply.reason() == Some(Outcome::QueueFull) && reply.total < TOTAL / 2;
        reply.is_complete() || refused
    };
    Scene::new(show::burst(&seen.plain), show::burst(&seen.guarded))
        .expect("timeouts from plain Envoy", !seen.plain.iter().all(Reply::is_complete))
        .expect("an answer for every slot and waiter", answered >= 2 * SLOTS + MAX_QUEUED)
        .expect("a prompt 429 for all others", seen.guarded.iter().all(is_clear))
}

fn last_call(seen: &Seen) -> Scene {
    let last = seen.plain.len() - 1;
    let mut scene = Scene::new(show::call(&seen.plain[last]), show::call(&seen.guarded[last]));
    scene.guarded.extend(seen.timelines.iter().flat_map(show::unseen));
    scene
}

fn many_calls(seen: &Seen) -> Scene {
    Scene::new(show::run(&seen.plain, LAST), show::run(&seen.guarded, LAST))
        .expect("a whole answer to every call", seen.guarded.iter().all(Reply::is_complete))
}

fn last(replies: &[Reply]) -> &[Reply] {
    &replies[replies.len() - LAST..]
}

fn served_by(replies: &[Reply], backend: &str) -> usize {
    replies.iter().filter(|reply| reply.is_complete() && reply.backend() == Some(backend)).count()
}
