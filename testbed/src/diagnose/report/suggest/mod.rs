//! Deadlines that fit what was measured, and what they would have cut.

mod deadlines;
mod file;
mod yaml;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use tokenclock_core::config::Config;
use tokenclock_core::names::{Outcome, Task};
use tokenclock_core::telemetry::timeline::Timeline;

use self::deadlines::{Deadlines, response_ms};
use self::file::FilledFile;
use super::attempt::Attempt;
use super::format::{self, counted, share};
use super::log::Log;
use super::render::Block;

/// A model or a rule gets deadlines of its own from this many healthy attempts.
const FEWEST_FOR_RULE: usize = 20;
const MOST_RULES: usize = 16;

/// Healthy means that it completed: a deadline that ends such an attempt destroys an answer.
fn is_healthy(t: &Timeline) -> bool {
    t.ended(Outcome::Ok)
}

/// Deadlines for a new configuration, with a rule for each model.
struct ByModel {
    top: Deadlines,
    by_model: Vec<(String, Deadlines)>,
}

impl ByModel {
    fn fit(healthy: &[&Timeline]) -> Self {
        let top = Deadlines::fit(healthy);
        let mut models: BTreeMap<_, Vec<_>> = BTreeMap::new();
        healthy.iter().for_each(|t| models.entry(t.model.as_deref()).or_default().push(*t));
        let mut models: Vec<_> =
            models.into_iter().filter(|(_, own)| own.len() < healthy.len()).collect();
        models.sort_by_key(|(_, own)| std::cmp::Reverse(own.len()));
        let rule = |(model, own): (Option<&str>, Vec<&Timeline>)| {
            // In a rule's match, `*` would stand for any text.
            let model = model.filter(|model| !model.is_empty() && !model.contains('*'))?;
            // A rare model needs a rule too if the common ones' deadlines would cut it.
            let needed = own.len() >= FEWEST_FOR_RULE || own.iter().any(|t| top.cuts(t).is_some());
            needed.then(|| (model.to_owned(), Deadlines::fit(&own).or(top)))
        };
        let by_model = models.into_iter().filter_map(rule).take(MOST_RULES).collect();
        Self { top, by_model }
    }

    fn deadlines_for(&self, t: &Timeline) -> Deadlines {
        let rule = self.by_model.iter().find(|(model, _)| t.model.as_ref() == Some(model));
        rule.map_or(self.top, |rule| rule.1)
    }

    /// The configuration, which the filter's own parser has accepted. It has no `hold`: one that is
    /// left out follows each call's first-token deadline, which no fixed value can do.
    fn config(&self) -> Result<Value> {
        let mut config = Map::from_iter([("deadlines".into(), self.top.to_json())]);
        let rule = |(index, (model, deadlines)): (usize, &(String, Deadlines))| {
            let allowed =
                |c: char| if c.is_ascii_alphanumeric() || "-_./".contains(c) { c } else { '_' };
            let name = format!(
                "{}-{}",
                index + 1,
                model.chars().take(64).map(allowed).collect::<String>()
            );
            json!({ "name": name, "match": { "model": model }, "deadlines": deadlines.to_json() })
        };
        if !self.by_model.is_empty() {
            config.insert("rules".into(), self.by_model.iter().enumerate().map(rule).collect());
        }
        let config = Value::Object(config);
        Config::parse(config.to_string().as_bytes())
            .context("these measurements give no valid configuration")?;
        Ok(config)
    }
}

enum Plan {
    New(ByModel),
    Filled(Box<FilledFile>),
}

pub struct Suggestion {
    plan: Plan,
    /// The healthy attempts that have been replayed, and how many each deadline cut.
    pub healthy: u64,
    pub cut: BTreeMap<&'static str, u64>,
}

impl Suggestion {
    /// For the rules of the user's `file`, if there is one.
    pub fn fit(log: &Log, file: Option<&Path>) -> Result<Self> {
        let healthy: Vec<_> = log.sample.iter().filter(|t| is_healthy(t)).collect();
        ensure!(
            !healthy.is_empty(),
            "no attempt completed, so there is nothing to fit deadlines to"
        );
        let plan = match file {
            Some(path) => Plan::Filled(FilledFile::fit(path, &healthy)?.into()),
            None => Plan::New(ByModel::fit(&healthy)),
        };
        Ok(Self { plan, healthy: 0, cut: BTreeMap::new() })
    }

    fn deadlines_for(&self, t: &Timeline) -> Option<Deadlines> {
        match &self.plan {
            Plan::New(plan) => Some(plan.deadlines_for(t)),
            Plan::Filled(file) => file.deadlines_for(t),
        }
    }

    /// Counts what the deadlines would have done to one attempt.
    pub fn replay(&mut self, t: &Timeline) {
        if is_healthy(t)
            && let Some(deadlines) = self.deadlines_for(t)
        {
            self.healthy += 1;
            if let Some(deadline) = deadlines.cuts(t) {
                *self.cut.entry(deadline).or_default() += 1;
            }
        }
    }

    /// The configuration, and its text.
    pub fn config(&self) -> Result<(Value, String)> {
        match &self.plan {
            Plan::New(plan) => plan.config().map(|it| (it.clone(), format!("{it:#}\n"))),
            Plan::Filled(file) => Ok((file.value.clone(), file.text.clone())),
        }
    }

    /// The longest that these deadlines let a call of the sample wait for its first token.
    fn longest_first_token_ms(&self, log: &Log) -> Option<f64> {
        let wait = |t: &Timeline| {
            let deadlines = self.deadlines_for(t)?;
            Some(deadlines.queue.unwrap_or(0.0) + deadlines.first_token_for(t)?)
        };
        log.sample.iter().filter_map(wait).max_by(f64::total_cmp)
    }

    pub fn notes(&self, log: &Log, is_sampled: bool) -> Vec<Block> {
        let cut = self.cut.values().sum();
        let causes: String = self
            .cut
            .iter()
            .map(|(deadline, count)| format!("; {deadline}: {}", format::count(*count)))
            .collect();
        let sampled = if is_sampled { " in a random sample" } else { "" };
        let verdict = format!(
            "These deadlines would have cut {} of the healthy requests ({} of {} that \
             completed{sampled}{causes}).",
            share(cut, self.healthy),
            format::count(cut),
            format::count(self.healthy)
        );
        let any = |test: fn(&Timeline) -> bool| log.sample.iter().any(test);
        let any_with = |test: fn(&Timeline, Deadlines) -> bool| {
            log.sample.iter().any(|t| self.deadlines_for(t).is_some_and(|own| test(t, own)))
        };
        let (longest_wait, about_rules) = match &self.plan {
            Plan::New(_) => (self.longest_first_token_ms(log), &[][..]),
            Plan::Filled(file) => (None, &file.notes[..]),
        };
        let cautions = [
            (
                longest_wait.is_some(),
                format!(
                    "`hold` is left out, so that it follows the first-token deadline. If you add \
                     these to a configuration that sets `hold`, remove it, or make it over {}: a \
                     shorter one loses failover.",
                    format::time(longest_wait.unwrap_or(0.0))
                ),
            ),
            (
                self.healthy < 300,
                format!("{} cannot show the rare slow ones.", counted(self.healthy, "request")),
            ),
            (
                !any(|t| t.rule.is_some()),
                "They fit the load that was probed, and a busier server is slower. Run them with \
                 \"mode\": \"observe\" first, and suggest again from that log."
                    .into(),
            ),
            (
                any_with(|_, own| own.first_token.is_some() && own.per_1k_input.is_none()),
                "No cost of input was measured, so a longer prompt than these may be cut. Add \
                 the timelines of `probe --sweep`."
                    .into(),
            ),
            (
                any_with(|_, own| own.per_1k_output.is_some()),
                "A call without an output cap gets `response` alone. Set `max_output_tokens`, so \
                 that each has a cap."
                    .into(),
            ),
            (
                any_with(|t, own| {
                    response_ms(t).is_some()
                        && t.is_task(Task::Generation)
                        && own.per_1k_output.is_none()
                }),
                "`response` fits answers as long as these, and may cut a longer one that does not \
                 stream. An allowance for length needs calls of several lengths, with output caps."
                    .into(),
            ),
            (
                log.all.timeouts > 0,
                format!(
                    "{} had timed out already, and how long they needed is unobserved.",
                    counted(log.all.timeouts, "attempt")
                ),
            ),
            (
                any(|t| t.cold_start == Some(true) && t.first_token_ms.is_some()),
                "Cold starts are left out of `first_token`. Set the backend's `cold_after`, so \
                 that they get `model_load` as well."
                    .into(),
            ),
            (
                any(Attempt::was_buffered),
                "Some streams were buffered, so their first token is really their end.".into(),
            ),
        ];
        let cautions =
            cautions.into_iter().filter_map(|(applies, caution)| applies.then_some(caution));
        let notes = about_rules.iter().cloned().chain(cautions);
        vec![Block::Text(verdict), Block::List(notes.collect())]
    }
}
