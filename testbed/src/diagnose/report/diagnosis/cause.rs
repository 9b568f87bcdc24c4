//! The causes of lost time, and which of them one attempt shows.

use serde::Serialize;
use tokenclock_core::names::{Outcome, Verdict};
use tokenclock_core::telemetry::timeline::Timeline;

use super::norm::Norm;
use crate::diagnose::report::attempt::{
    Attempt, FEWEST_PACED_TOKENS, LOADED_CV, completes_call, ends_call, has_verdict,
};

/// An input or output is long at this multiple of the usual one.
const LONG: f64 = 4.0;
/// A gap is slow at this multiple of the normal one, as in the filter.
const SLOW: f64 = 2.0;
/// Smaller differences between gaps come from timers and schedulers.
const GAP_NOISE_MS: f64 = 5.0;

/// In the order in which a call meets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The attempt was on a backend or replica during an incident in which that stood still.
    StoppedAnswering,
    Retries,
    ColdStart,
    FilterQueue,
    BackendQueue,
    /// The wait is known, but not whether it was queue or prefill.
    LateFirstToken,
    LongPrompts,
    SlowPrefill,
    Buffering,
    PrefillContention,
    DecodeContention,
    /// Tokens were slow, and nothing shows why.
    SlowTokens,
    Stalls,
    /// An answer broke, and another attempt took it up.
    BrokenAnswers,
    LongOutputs,
    /// A call that was not streamed, and so has no stages.
    SlowWholeCall,
    Failures,
}

/// One cause in one attempt.
#[derive(Clone, Copy, Debug)]
pub struct Blame {
    pub cause: Cause,
    pub lost_ms: f64,
}

/// What was abnormal about an attempt, in order. `wake_up_ms` is that of [`super::load::Load`].
pub fn blame(t: &Timeline, norm: &Norm, wake_up_ms: Option<f64>) -> Vec<Blame> {
    let mut blames = Blames { found: Vec::new(), abnormal_ms: norm.abnormal_ms() };
    blames.before_dispatch(t);
    if t.was_buffered() {
        blames.add(
            Cause::Buffering,
            t.first_token_ms.filter(|_| t.gap_cv.is_none()).or(t.gap_max_ms).unwrap_or(0.0),
        );
    } else {
        blames.first_token(t, norm, wake_up_ms);
        blames.stream(t, norm);
    }
    blames.length(t, norm);
    let unexplained = t.ended(Outcome::TotalTimeout) && blames.found.is_empty();
    let failures = [
        Outcome::UpstreamError,
        Outcome::Truncated,
        Outcome::ResponseTimeout,
        Outcome::RequestTooLarge,
        Outcome::NoBackend,
        Outcome::AnswerTooLarge,
    ];
    let failed = failures.into_iter().any(|outcome| t.ended(outcome)) || unexplained;
    if failed && ends_call(t) && !completes_call(t) && !was_loading(t) {
        blames.add(Cause::Failures, t.total_ms.unwrap_or(0.0));
    }
    blames.found.sort_by_key(|blame| blame.cause);
    blames.found
}

fn was_loading(t: &Timeline) -> bool {
    t.cause.as_deref() == Some("loading") || t.ended(Outcome::ModelLoadTimeout)
}

fn silence_at_the_end(t: &Timeline) -> f64 {
    let writing = t.gap_mean_ms.unwrap_or(0.0) * t.output_tokens.unwrap_or(0) as f64;
    (t.stream_ms.unwrap_or(0.0) - writing).max(0.0)
}

struct Blames {
    found: Vec<Blame>,
    abnormal_ms: f64,
}

impl Blames {
    fn add(&mut self, cause: Cause, lost_ms: f64) {
        match self.found.iter_mut().find(|blame| blame.cause == cause) {
            Some(blame) => blame.lost_ms += lost_ms,
            None => self.found.push(Blame { cause, lost_ms }),
        }
    }

    fn add_if_long(&mut self, cause: Cause, lost_ms: f64) {
        if lost_ms >= self.abnormal_ms {
            self.add(cause, lost_ms);
        }
    }

    fn before_dispatch(&mut self, t: &Timeline) {
        let [earlier, backoff, load, queue] =
            [t.earlier_attempts_ms, t.backoff_ms, t.model_load_ms, t.queue_ms]
                .map(|ms| ms.unwrap_or(0.0));
        // A retry is blamed on the attempt that failed, or the backend that saved the call would
        // look guilty. The wait for a model is counted once, in the call's last attempt.
        let cold = t.cold_start == Some(true) || was_loading(t);
        match (t.retried(), was_loading(t)) {
            // The client kept this attempt's tokens, so only the silence after them was lost.
            (true, false) if has_verdict(t, Verdict::Continued) && t.first_token_ms.is_some() => {
                self.add(Cause::BrokenAnswers, silence_at_the_end(t));
            }
            (true, false) => self.add(Cause::Retries, t.total_ms.unwrap_or(0.0)),
            (false, true) => self.add(Cause::ColdStart, earlier + backoff + load),
            (false, false) if cold => self.add_if_long(Cause::ColdStart, earlier + backoff + load),
            (false, false) => self.add_if_long(Cause::ColdStart, load),
            (true, true) => {}
        }
        if queue >= self.abnormal_ms
            || t.ended(Outcome::QueueFull)
            || t.ended(Outcome::QueueTimeout)
        {
            self.add(Cause::FilterQueue, queue);
        }
    }

    fn first_token(&mut self, t: &Timeline, norm: &Norm, wake_up_ms: Option<f64>) {
        if t.ended(Outcome::FirstTokenTimeout) && norm.first_token_ms.is_none() {
            return self.add(Cause::LateFirstToken, t.unanswered_ms.unwrap_or(0.0));
        }
        // A stream that was given up on waited at least this long.
        let left = t.ended(Outcome::ClientGone) || t.ended(Outcome::Superseded);
        let given_up = t.streaming != Some(false) && (t.timed_out() || left);
        let wait = t.first_token_ms.or(t.unanswered_ms.filter(|_| given_up));
        let (Some(wait), Some(usual)) = (wait, norm.first_token_ms) else { return };
        let expected = norm.expected_first_token_ms(t).unwrap_or(usual).min(wait.max(usual));
        self.add_if_long(Cause::LongPrompts, t.prefill_ms.unwrap_or(wait).min(expected) - usual);

        let margin = self.abnormal_ms.max(expected);
        let late = |ms: f64| Some(ms - expected).filter(|over| *over >= margin);
        let long_input = t
            .uncached_tokens()
            .zip(norm.input_tokens)
            .is_some_and(|(own, usual)| own >= LONG * usual);
        // With no slope to go by, a long prompt may be all that is the matter.
        let unpriced = long_input && norm.line.is_none();
        if t.cold_start == Some(true) || (!unpriced && wake_up_ms.and_then(late).is_some()) {
            late(wait).into_iter().for_each(|lost| self.add(Cause::ColdStart, lost));
        } else if let Some((queue, prefill)) = t.backend_queue_ms.zip(t.prefill_ms) {
            self.add_if_long(Cause::BackendQueue, queue);
            let cause = if unpriced { Cause::LongPrompts } else { Cause::SlowPrefill };
            late(prefill).into_iter().for_each(|lost| self.add(cause, lost));
        } else if late(wait).is_some()
            || (t.ended(Outcome::FirstTokenTimeout) && self.found.is_empty())
        {
            self.add(Cause::LateFirstToken, (wait - expected).max(0.0));
        }
    }

    fn stream(&mut self, t: &Timeline, norm: &Norm) {
        if t.ended(Outcome::StallTimeout) {
            return self.add(Cause::Stalls, silence_at_the_end(t));
        }
        let too_slow = t.ended(Outcome::SlowStream);
        let enough = too_slow || t.output_tokens.is_none_or(|tokens| tokens >= FEWEST_PACED_TOKENS);
        let Some(gap) = t.gap_mean_ms.filter(|gap| enough && *gap > 0.0) else { return };
        let normal = norm.gap_ms.unwrap_or(gap);
        let lost_ms = t.stream_ms.unwrap_or(0.0) * (1.0 - normal / gap).max(0.0);
        // A server may be silent while it writes a tool call.
        let jittery = t.gap_cv.is_some_and(|cv| cv > LOADED_CV && cv * gap >= GAP_NOISE_MS);
        if jittery && t.tool_calls.unwrap_or(0) == 0 {
            self.add(Cause::PrefillContention, lost_ms.max(t.gap_max_ms.unwrap_or(gap) - gap));
        } else if too_slow || (!jittery && gap >= SLOW * normal && gap >= normal + GAP_NOISE_MS) {
            self.add(Cause::SlowTokens, lost_ms);
        }
    }

    fn length(&mut self, t: &Timeline, norm: &Norm) {
        let (Some(tokens), Some(usual)) =
            (t.output_tokens.map(|tokens| tokens as f64), norm.output_tokens)
        else {
            return;
        };
        let whole = t
            .unanswered_ms
            .filter(|_| t.ended(Outcome::Ok) && tokens >= FEWEST_PACED_TOKENS as f64);
        let whole = whole.zip(norm.whole_ms_per_token).map(|(ms, pace)| (ms, tokens * pace));
        if let Some((ms, expected)) = whole.filter(|(ms, expected)| *ms >= 3.0 * expected) {
            self.add_if_long(Cause::SlowWholeCall, ms - expected);
        }
        let pace = if whole.is_some() { norm.whole_ms_per_token } else { norm.gap_ms };
        if let Some(pace) = pace.filter(|_| tokens >= LONG * usual) {
            self.add_if_long(Cause::LongOutputs, (tokens - usual) * pace);
        }
    }
}
