//! The deadlines that fit one set of healthy attempts.

use serde_json::Value;
use tokenclock_core::names::Task;
use tokenclock_core::telemetry::timeline::Timeline;

use crate::diagnose::report::attempt::Attempt;
use crate::diagnose::report::stats::{Line, quantile};

/// A deadline is this multiple of the 99th percentile: it is there to catch faults, not the tail.
const MARGIN: f64 = 3.0;
const TAIL: f64 = 0.99;
const LEAST_MS: f64 = 1e3;
const LEAST_STALL_MS: f64 = 2e3;
/// `total` leaves room for an answer this long, since a probe's answers are shorter than real ones.
const LONG_ANSWER_TOKENS: f64 = 4096.0;
/// Servers prefill a longer prompt in steps, and give other streams a token after each.
const PREFILL_STEP_TOKENS: f64 = 8192.0;
/// `response` is at least this multiple of the slowest answer. A call that misses it loses all its
/// work, and its next attempt would take as long.
const SLOWEST_MARGIN: f64 = 1.25;

/// In milliseconds. What was not observed is left to the filter's default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deadlines {
    pub queue: Option<f64>,
    pub model_load: Option<f64>,
    pub first_token: Option<f64>,
    pub per_1k_input: Option<f64>,
    pub response: Option<f64>,
    pub per_1k_output: Option<f64>,
    pub stall: Option<f64>,
    pub total: Option<f64>,
}

/// Rounds up to two digits. The fit's own error, far under 1%, does not count as a step.
fn tidy(ms: f64) -> f64 {
    let step = 10f64.powf(ms.max(10.0).log10().floor() - 1.0);
    (ms / step - 0.01).ceil() * step
}

impl Deadlines {
    pub fn fit(attempts: &[&Timeline]) -> Self {
        let (response, per_1k_output) = fit_response(attempts);
        let healthy: Vec<_> = attempts.iter().filter(|t| !t.is_task(Task::TokenCount)).collect();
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
        // A call that misses `response` needs as long again on another backend.
        let two_attempts = attempts.iter().filter_map(|t| {
            let cap = (t.output_cap.unwrap_or(0) as f64).min(LONG_ANSWER_TOKENS);
            let limit = response? + per_1k_output.unwrap_or(0.0) * cap / 1e3;
            Some(t.call_ms()? + limit.max(response_ms(t)?) * 2.0)
        });
        let least_total = two_attempts.fold(waits.sum::<f64>() + long_answer, f64::max);
        Self {
            queue,
            model_load,
            first_token,
            response,
            per_1k_output,
            per_1k_input: slope.map(|ms| tidy(ms * MARGIN)),
            stall: deadline(tail(&stall_ms).map(|ms| ms.max(others_prefill)), LEAST_STALL_MS),
            total: deadline(tail(&|t| t.call_ms()), least_total.max(10e3)),
        }
    }

    /// A rule inherits each key that it leaves out.
    pub fn or(self, top: Self) -> Self {
        Self {
            queue: self.queue.or(top.queue),
            model_load: self.model_load.or(top.model_load),
            first_token: self.first_token.or(top.first_token),
            per_1k_input: self.per_1k_input.or(top.per_1k_input),
            response: self.response.or(top.response),
            per_1k_output: self.per_1k_output.or(top.per_1k_output),
            stall: self.stall.or(top.stall),
            total: self.total.or(top.total),
        }
    }

    pub fn to_json(self) -> Value {
        let keys = [
            ("queue", self.queue),
            ("model_load", self.model_load),
            ("first_token", self.first_token),
            ("first_token_per_1k_input", self.per_1k_input),
            ("response", self.response),
            ("response_per_1k_output", self.per_1k_output),
            ("stall", self.stall),
            ("total", self.total),
        ];
        Value::Object(
            keys.into_iter()
                .filter_map(|(key, ms)| Some((key.into(), duration(ms?).into())))
                .collect(),
        )
    }

    /// With the allowance for the attempt's input.
    pub fn first_token_for(&self, t: &Timeline) -> Option<f64> {
        let allowance = self.per_1k_input.unwrap_or(0.0) * t.input_tokens.unwrap_or(0) as f64 / 1e3;
        Some(self.first_token? + allowance)
    }

    /// The deadline that would have ended the attempt.
    pub fn cuts(&self, t: &Timeline) -> Option<&'static str> {
        let for_output = self.per_1k_output.unwrap_or(0.0) * t.output_cap.unwrap_or(0) as f64 / 1e3;
        let checks = [
            ("queue", t.queue_ms, self.queue),
            ("model_load", t.model_load_ms, self.model_load),
            ("first_token", t.first_token_ms, self.first_token_for(t)),
            ("response", response_ms(t), self.response.map(|ms| ms + for_output)),
            ("stall", stall_ms(t), self.stall),
            ("total", t.call_ms(), self.total),
        ];
        checks
            .into_iter()
            .find(|(_, took, limit)| took.zip(*limit).is_some_and(|(took, limit)| took > limit))
            .map(|check| check.0)
    }
}

/// A time as the configuration has it.
pub fn duration(ms: f64) -> String {
    if ms < 1e3 { format!("{ms}ms") } else { format!("{}s", ms / 1e3) }
}

/// `response` and `response_per_1k_output`.
fn fit_response(healthy: &[&Timeline]) -> (Option<f64>, Option<f64>) {
    let whole: Vec<_> = healthy.iter().filter_map(|t| Some((*t, response_ms(t)?))).collect();
    let of = |task| whole.iter().filter(move |(t, _)| t.is_task(task));
    // Embeddings and the like say nothing of how long the chat beside them would take unstreamed.
    if of(Task::Generation).next().is_none() && healthy.iter().any(|t| t.is_task(Task::Generation))
    {
        return (None, None);
    }
    let points: Vec<_> =
        of(Task::Generation).filter_map(|(t, ms)| Some((t.output_tokens? as f64, *ms))).collect();
    let any_capped = of(Task::Generation).any(|(t, _)| t.output_cap.is_some());
    let slope = if any_capped { Line::fit(&points, 0.5) } else { None };
    let slope = slope.map(|line| line.ms_per_1k_input).filter(|ms| *ms >= 1.0);
    // The allowance goes by the cap, so a call without one has to fit in `response` alone.
    let rest = |(t, ms): &(&Timeline, f64)| {
        ms - slope.unwrap_or(0.0) * t.output_cap.min(t.output_tokens).unwrap_or(0) as f64 / 1e3
    };
    // Each task has its own tail, or many quick calls would hide a few slow ones.
    let tasks = Task::ALL.iter().filter(|task| **task != Task::TokenCount);
    let tail = tasks.filter_map(|task| quantile(of(*task).map(rest), TAIL)).reduce(f64::max);
    let least = whole.iter().map(|call| rest(call) * SLOWEST_MARGIN).fold(LEAST_MS, f64::max);
    (tail.map(|ms| tidy((ms * MARGIN).max(least))), slope.map(|ms| tidy(ms * MARGIN)))
}

/// From dispatch to the end, if the call did not stream.
pub fn response_ms(t: &Timeline) -> Option<f64> {
    if t.streaming == Some(false) { Some(t.total_ms? - t.before_dispatch_ms()) } else { None }
}

/// The longest gap, unless it may have been inside a tool call, which has a deadline of its own.
fn stall_ms(t: &Timeline) -> Option<f64> {
    t.gap_max_ms.filter(|_| t.tool_calls.unwrap_or(0) == 0)
}
