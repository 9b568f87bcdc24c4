//! The attempts beyond each call's first: why they were made, and the prefill that they repeated.

use std::cmp::Reverse;

use serde::Serialize;
use tokenclock_core::names::{Kind, Outcome};
use tokenclock_core::telemetry::timeline::Timeline;

use super::attempt::{self, Attempt};
use super::cohort::Groups;
use super::format::{self, count, share};
use super::meanings;
use super::render::Block;

#[derive(Debug, Default, Serialize)]
pub struct ExtraAttempts {
    pub by_kind: Groups<Cost>,
    /// The answers that broke in the relay and were not continued, by the reason.
    pub not_continued: Groups<u64>,
}

#[derive(Debug, Default, Serialize)]
pub struct Cost {
    pub attempts: u64,
    pub completed: u64,
    /// Input tokens that were sent to a backend again.
    pub repeated_prompt_tokens: u64,
    /// The part of those that the backend is known to have had cached.
    pub cached_tokens: u64,
}

impl ExtraAttempts {
    pub fn add(&mut self, t: &Timeline) {
        if let Some(reason) = &t.not_continued {
            self.not_continued.update(reason, |answers| *answers += 1);
        }
        let kind = attempt::kind(t);
        if kind == Kind::First.as_str() {
            return;
        }
        let was_sent = t.first_token_ms.is_some() || t.unanswered_ms.is_some();
        self.by_kind.update(kind, |cost| {
            cost.attempts += 1;
            cost.completed += u64::from(t.ended(Outcome::Ok));
            // The attempts before a poll were refused unread, so it repeats no work.
            if was_sent && kind != Kind::Poll.as_str() {
                let add = |sum: &mut u64, more: Option<u64>| {
                    *sum = sum.saturating_add(more.unwrap_or(0));
                };
                add(&mut cost.repeated_prompt_tokens, t.input_tokens);
                add(&mut cost.cached_tokens, t.cached_tokens);
            }
        });
    }

    /// Nothing, for a log in which each call had one attempt and no answer broke.
    pub fn blocks(&self, calls: u64) -> Vec<Block> {
        let mut blocks = Vec::new();
        if !self.by_kind.0.is_empty() {
            let row = |(kind, cost): (&String, &Cost)| {
                vec![
                    format::name(kind),
                    count(cost.attempts),
                    share(cost.attempts, calls),
                    share(cost.completed, cost.attempts),
                    count(cost.repeated_prompt_tokens),
                    share(cost.cached_tokens, cost.repeated_prompt_tokens),
                ]
            };
            let header = ["kind", "attempts", "of calls", "ok", "repeated prompt tokens", "cached"];
            blocks.extend([
                Block::heading("Extra attempts"),
                Block::table(&header, self.by_kind.0.iter().map(row)),
                Block::List(self.by_kind.0.keys().filter_map(|it| meanings::of_kind(it)).collect()),
            ]);
        }
        if !self.not_continued.0.is_empty() {
            let mut reasons: Vec<_> = self.not_continued.0.iter().collect();
            reasons.sort_by_key(|(_, answers)| Reverse(**answers));
            let rows =
                reasons.iter().map(|(why, answers)| vec![format::name(why), count(**answers)]);
            let meanings = reasons.iter().filter_map(|(why, _)| meanings::of_not_continued(why));
            blocks.extend([
                Block::heading("Broken answers that were not continued"),
                Block::table(&["reason", "answers"], rows),
                Block::List(meanings.collect()),
            ]);
        }
        blocks
    }
}
