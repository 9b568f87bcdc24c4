//! Adds up the output of calls whose answer several attempts wrote, in any order of lines.

use std::collections::{BTreeMap, HashMap};

use tokenclock_core::names::{Cause, Continuation, Kind, Verdict};
use tokenclock_core::telemetry::timeline::Timeline;

use super::attempt::{completes_call, has_verdict, kind};

/// The attempts of a call are joined if fewer than this many other continued calls lie between.
const MOST_OPEN: usize = 2048;
const MOST_PARTS: usize = 64;

/// What one attempt wrote.
#[derive(Debug)]
enum Part {
    Added(u64),
    /// A replay writes the text so far again.
    FromTheStart(u64),
}

#[derive(Debug, Default)]
struct Answer {
    /// By the attempt's number.
    parts: BTreeMap<u32, Part>,
    /// The attempt that completed the call.
    last: Option<Timeline>,
    earlier_tokens: u64,
}

/// The tokens of a completed call beyond those of its `last` attempt, as known `before` and `now`.
pub struct Correction<'a> {
    pub last: &'a Timeline,
    pub before: u64,
    pub now: u64,
}

#[derive(Debug, Default)]
pub struct ContinuedAnswers {
    newer: HashMap<String, Answer>,
    older: HashMap<String, Answer>,
}

impl ContinuedAnswers {
    pub fn add(&mut self, t: &Timeline) -> Option<Correction<'_>> {
        let is_last = completes_call(t) && kind(t) == Kind::Continuation.as_str();
        let was_dropped = t.cause.as_deref() == Some(Cause::Diverged.as_str());
        if !is_last && (!has_verdict(t, Verdict::Continued) || was_dropped) {
            return None;
        }
        let id = t.call_id.as_ref().or(t.request_id.as_ref())?;
        let known = self.newer.remove(id).or_else(|| self.older.remove(id));
        if self.newer.len() >= MOST_OPEN {
            self.older = std::mem::take(&mut self.newer);
        }
        let answer = self.newer.entry(id.clone()).or_insert(known.unwrap_or_default());
        let tokens = t.output_tokens.unwrap_or(0);
        let replays = t.continuation.as_deref() == Some(Continuation::Replay.as_str());
        if answer.parts.len() < MOST_PARTS {
            let part = if replays { Part::FromTheStart(tokens) } else { Part::Added(tokens) };
            answer.parts.insert(t.attempt, part);
        }
        if is_last {
            answer.last.get_or_insert_with(|| t.clone());
        }
        let last = answer.last.as_ref()?;
        let whole = answer.parts.values().fold(0, |so_far: u64, part| match part {
            Part::Added(tokens) => so_far.saturating_add(*tokens),
            Part::FromTheStart(tokens) => so_far.max(*tokens),
        });
        let now = whole.saturating_sub(last.output_tokens.unwrap_or(0));
        Some(Correction { last, before: std::mem::replace(&mut answer.earlier_tokens, now), now })
    }
}
