//! Deadlines that fit what was measured, and what they would have cut.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use tokenclock_core::config::Config;
use tokenclock_core::names::Outcome;
use tokenclock_core::telemetry::timeline::Timeline;

use super::attempt::Attempt;
use super::format::{self, counted, share};
use super::log::Log;
use super::render::Block;
use super::stats::{Line, quantile};

/// A deadline is this multiple of the 99th percentile: it is there to catch faults, not the tail.
const MARGIN: f64 = 3.0;
const TAIL: f64 = 0.99;
const LEAST_MS: f64 = 1e3;
const LEAST_STALL_MS: f64 = 2e3;
/// `total` leaves room for an answer this long, since a probe's answers are shorter than real ones.
const LONG_ANSWER_TOKENS: f64 = 4096.0;
/// Servers prefill a longer prompt in steps, and give other streams a token after each.
const PREFILL_STEP_TOKENS: f64 = 8192.0;
/// A model gets a rule of its own from this many healthy attempts.
const FEWEST_FOR_RULE: usize = 20;
const MOST_RULES: usize = 16;

/// Healthy means that it completed: a deadline that ends such an attempt destroys an answer.
fn is_healthy(t: &Timeline) -> bool {
    t.ended(Outcome::Ok)
}

/// In milliseconds. What was not observed is left to the filter's default.
#[derive(Clone, Copy, Debug)]
struct Deadlines {
    queue: Option<f64>,
    model_load: Option<f64>,
    first_token: Option<f64>,
    per_1k_input: Option<f64>,
    stall: Option<f64>,
    total: Option<f64>,
}

/// Rounds up to two digits. The fit's own error, far under 1%, does not count as a step.
fn tidy(ms: f64) -> f64 {
    let step = 10f64.powf(ms.max(10.0).log10().floor() - 1.0);
    (ms / step - 0.01).ceil() * step
}

impl Deadlines {
    fn fit(healthy: &[&Timeline]) -> Self {
        let tail = |figure: &dyn Fn(&Timeline) -> Option<f64>| {
            quantile(healthy.iter().filter_map(|t| figure(t)), TAIL)
        };
        let deadline =
            |tail: Option<f64>, least: f64| tail.map(|ms| tidy((ms * MARGIN).max(least)));
        let warm = |t: &Timeline| t.first_token_ms.filter(|_| t.cold_start != Some(true));
        // A cached prefix may be gone next time, so the slope is that of uncached tokens.
        let points: Vec<_> =
            healthy.iter().filter_map(|t| t.uncached_tokens().zip(warm(t))).collect();
        let slope =
            Line::fit(&points, 0.5).map(|line| line.ms_per_1k_input).filter(|ms| *ms >= 1.0);
        let for_input =
            |t: &Timeline| slope.unwrap_or(0.0) * t.input_tokens.unwrap_or(0) as f64 / 1e3;
        let first_token = deadline(tail(&|t| Some(warm(t)? - for_input(t))), LEAST_MS);
        let cold_ms = |t: &Timeline| t.call_first_token_ms().filter(|_| t.cold_start == Some(true));
        let model_load = deadline(tail(&cold_ms).filter(|ms| Some(*ms) > first_token), 10e3);
        let queue = deadline(tail(&|t| t.queue_ms).filter(|ms| *ms * MARGIN > LEAST_MS), LEAST_MS);
        let waits = [queue, model_load, first_token, tail(&|t| Some(for_input(t) * MARGIN))]
            .into_iter()
            .flatten();
        // A stream pauses while another prompt is prefilled, whether or not these ever overlapped.
        let largest_step = tail(&Attempt::uncached_tokens).unwrap_or(0.0).min(PREFILL_STEP_TOKENS);
        let others_prefill = slope.unwrap_or(0.0) * largest_step / 1e3;
        let long_answer =
            tail(&|t| t.gap_mean_ms).map_or(0.0, |gap| 2.0 * gap * LONG_ANSWER_TOKENS);
        Self {
            queue,
            model_load,
            first_token,
            per_1k_input: slope.map(|ms| tidy(ms * MARGIN)),
            stall: deadline(tail(&stall_ms).map(|ms| ms.max(others_prefill)), LEAST_STALL_MS),
            total: deadline(tail(&|t| t.call_ms()), (waits.sum::<f64>() + long_answer).max(10e3)),
        }
    }

    /// A rule inherits each key that it leaves out.
    fn or(self, top: Self) -> Self {
        Self {
            queue: self.queue.or(top.queue),
            model_load: self.model_load.or(top.model_load),
            first_token: self.first_token.or(top.first_token),
            per_1k_input: self.per_1k_input.or(top.per_1k_input),
            stall: self.stall.or(top.stall),
            total: self.total.or(top.total),
        }
    }

    fn to_json(self) -> Value {
        let keys = [
            ("queue", self.queue),
            ("model_load", self.model_load),
            ("first_token", self.first_token),
            ("first_token_per_1k_input", self.per_1k_input),
            ("stall", self.stall),
            ("total", self.total),
        ];
        let duration =
            |ms: f64| if ms < 1e3 { format!("{ms}ms") } else { format!("{}s", ms / 1e3) };
        Value::Object(
            keys.into_iter()
                .filter_map(|(key, ms)| Some((key.into(), duration(ms?).into())))
                .collect(),
        )
    }

    /// With the allowance for the attempt's input.
    fn first_token_for(&self, t: &Timeline) -> Option<f64> {
        let allowance = self.per_1k_input.unwrap_or(0.0) * t.input_tokens.unwrap_or(0) as f64 / 1e3;
        Some(self.first_token? + allowance)
    }

    /// The deadline that would have ended the attempt.
    fn cuts(&self, t: &Timeline) -> Option<&'static str> {
        let checks = [
            ("queue", t.queue_ms, self.queue),
            ("model_load", t.model_load_ms, self.model_load),
            ("first_token", t.first_token_ms, self.first_token_for(t)),
            ("stall", stall_ms(t), self.stall),
            ("total", t.call_ms(), self.total),
        ];
        checks
            .into_iter()
            .find(|(_, took, limit)| took.zip(*limit).is_some_and(|(took, limit)| took > limit))
            .map(|check| check.0)
    }
}

/// The longest gap, unless it may have been inside a tool call, which has a deadline of its own.
fn stall_ms(t: &Timeline) -> Option<f64> {
    t.gap_max_ms.filter(|_| t.tool_calls.unwrap_or(0) == 0)
}

#[derive(Debug)]
pub struct Suggestion {
    top: Deadlines,
    by_model: Vec<(String, Deadlines)>,
    /// The healthy attempts that have been replayed, and how many each deadline cut.
    pub healthy: u64,
    pub cut: BTreeMap<&'static str, u64>,
}

impl Suggestion {
    pub fn fit(log: &Log) -> Result<Self> {
        let healthy: Vec<_> = log.sample.iter().filter(|t| is_healthy(t)).collect();
        ensure!(
            !healthy.is_empty(),
            "no attempt completed, so there is nothing to fit deadlines to"
        );
        let top = Deadlines::fit(&healthy);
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
        Ok(Self { top, by_model, healthy: 0, cut: BTreeMap::new() })
    }

    fn deadlines_for(&self, t: &Timeline) -> Deadlines {
        let rule = self.by_model.iter().find(|(model, _)| t.model.as_ref() == Some(model));
        rule.map_or(self.top, |rule| rule.1)
    }

    /// Counts what the deadlines would have done to one attempt.
    pub fn replay(&mut self, t: &Timeline) {
        if is_healthy(t) {
            self.healthy += 1;
            if let Some(deadline) = self.deadlines_for(t).cuts(t) {
                *self.cut.entry(deadline).or_default() += 1;
            }
        }
    }

    /// The configuration, which the filter's own parser has accepted. It has no `hold`: one that is
    /// left out follows each call's first-token deadline, which no fixed value can do.
    pub fn config(&self) -> Result<Value> {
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

    /// The longest that these deadlines let a call of the sample wait for its first token.
    fn longest_first_token_ms(&self, log: &Log) -> Option<f64> {
        let wait = |t: &Timeline| {
            let deadlines = self.deadlines_for(t);
            Some(deadlines.queue.unwrap_or(0.0) + deadlines.first_token_for(t)?)
        };
        log.sample.iter().filter_map(wait).max_by(f64::total_cmp)
    }

    pub fn notes(&self, log: &Log) -> Vec<Block> {
        let cut = self.cut.values().sum();
        let causes: String = self
            .cut
            .iter()
            .map(|(deadline, count)| format!("; {deadline}: {}", format::count(*count)))
            .collect();
        let sampled = if self.healthy < log.all.completed { " in a random sample" } else { "" };
        let verdict = format!(
            "These deadlines would have cut {} of the healthy requests ({} of {} that \
             completed{sampled}{causes}).",
            share(cut, self.healthy),
            format::count(cut),
            format::count(self.healthy)
        );
        let any = |test: fn(&Timeline) -> bool| log.sample.iter().any(test);
        let longest_wait = self.longest_first_token_ms(log);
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
                self.top.first_token.is_some() && self.top.per_1k_input.is_none(),
                "No cost of input was measured, so a longer prompt than these may be cut. Add \
                 the timelines of `probe --sweep`."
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
        vec![Block::Text(verdict), Block::List(cautions.collect())]
    }
}
