//! What a timeline implies, and the stages that its time is divided into.

use tokenclock_core::names::{Kind, Mode, NotContinued, Outcome, Task, Verdict};
use tokenclock_core::telemetry::timeline::Timeline;

/// Under this CV a stream is stable.
pub const STABLE_CV: f64 = 0.3;
/// Over this CV its backend is loaded.
pub const LOADED_CV: f64 = 0.6;
/// A shorter answer says too little about the pace of its tokens.
pub const FEWEST_PACED_TOKENS: u64 = 16;

pub trait Attempt {
    /// How the attempt really ended, also in observe mode.
    fn ending(&self) -> &str;
    fn ended(&self, outcome: Outcome) -> bool;
    fn timed_out(&self) -> bool;
    fn is_task(&self, task: Task) -> bool;
    /// Whether another attempt of the same call followed, as a retry or as a continuation.
    fn retried(&self) -> bool;
    /// The model that did the work.
    fn served_model(&self) -> Option<&str>;
    /// The input tokens that the backend had to prefill.
    fn uncached_tokens(&self) -> Option<f64>;
    /// From this attempt's arrival to its dispatch.
    fn before_dispatch_ms(&self) -> f64;
    /// The client's wait for the first token, earlier attempts and queues included. A continuation
    /// has none: its client had tokens already.
    fn call_first_token_ms(&self) -> Option<f64>;
    /// From the call's arrival to this attempt's end.
    fn call_ms(&self) -> Option<f64>;
    /// Whether tokens came all at once or in batches, so that their timing is not the model's.
    fn was_buffered(&self) -> bool;
}

impl Attempt for Timeline {
    fn ending(&self) -> &str {
        self.observed_outcome.as_deref().unwrap_or(&self.outcome)
    }

    fn ended(&self, outcome: Outcome) -> bool {
        self.ending() == outcome.as_str()
    }

    fn timed_out(&self) -> bool {
        self.ending().ends_with("_timeout") || self.ended(Outcome::SlowStream)
    }

    fn is_task(&self, task: Task) -> bool {
        self.task.as_deref().unwrap_or(Task::Generation.as_str()) == task.as_str()
    }

    fn retried(&self) -> bool {
        self.retry.as_deref().and_then(Verdict::parse).is_some_and(Verdict::retries)
            && self.mode.as_deref() != Some(Mode::Observe.as_str())
    }

    fn served_model(&self) -> Option<&str> {
        self.backend_model.as_deref().or(self.model.as_deref())
    }

    fn uncached_tokens(&self) -> Option<f64> {
        Some(self.input_tokens?.saturating_sub(self.cached_tokens.unwrap_or(0)) as f64)
    }

    fn before_dispatch_ms(&self) -> f64 {
        [self.backoff_ms, self.model_load_ms, self.queue_ms].into_iter().flatten().sum()
    }

    fn call_first_token_ms(&self) -> Option<f64> {
        if kind(self) == Kind::Continuation.as_str() {
            return None;
        }
        Some(
            self.earlier_attempts_ms.unwrap_or(0.0)
                + self.before_dispatch_ms()
                + self.first_token_ms?,
        )
    }

    fn call_ms(&self) -> Option<f64> {
        Some(self.earlier_attempts_ms.unwrap_or(0.0) + self.total_ms?)
    }

    fn was_buffered(&self) -> bool {
        /// Hardly a model takes less for a token.
        const FASTEST_GAP_MS: f64 = 0.4;
        /// Speculative decoding gives a few tokens a step; this many come from a buffer.
        const BATCH: f64 = 8.0;
        let tokens =
            self.output_tokens.unwrap_or(0).saturating_sub(self.reasoning_tokens.unwrap_or(0));
        // Some APIs send a tool call whole.
        if tokens < FEWEST_PACED_TOKENS
            || self.streaming == Some(false)
            || self.tool_calls.unwrap_or(0) > 0
        {
            return false;
        }
        let (Some(wait), Some(stream), tokens) =
            (self.first_token_ms, self.stream_ms, tokens as f64)
        else {
            return false;
        };
        let all_at_once = stream < wait / 10.0
            && (stream < tokens * FASTEST_GAP_MS || self.gap_mean_ms.is_none());
        // None of n gaps lies more than √n deviations above their mean. A longer one proves that
        // an arrival brings more than two tokens, where a mere pause would have raised the CV.
        let (pace, cv) = (self.gap_max_ms.zip(self.gap_mean_ms), self.gap_cv.unwrap_or(0.0));
        let in_batches = pace.is_some_and(|(longest, per_token)| {
            longest > per_token * BATCH.max(2.0 * (1.0 + cv * (tokens / 2.0).sqrt()))
        });
        all_at_once || in_batches
    }
}

/// Why the attempt was made: a [`Kind`], or a word of a later release.
pub(crate) fn kind(t: &Timeline) -> &str {
    let implied = match t.attempt {
        ..=1 => Kind::First,
        _ if t.model_load_ms.is_some_and(|ms| ms > 0.0) => Kind::Poll,
        _ => Kind::Retry,
    };
    t.kind.as_deref().unwrap_or(implied.as_str())
}

pub(crate) fn has_verdict(t: &Timeline, verdict: Verdict) -> bool {
    t.retry.as_deref() == Some(verdict.as_str())
}

/// Whether it ran beside another attempt of its call, and left the call to that one.
pub(crate) fn was_set_aside(t: &Timeline) -> bool {
    // A client that leaves during a hedge ends both attempts. The first stands for the call.
    let left_in_hedge = t.ended(Outcome::ClientGone)
        && kind(t) == Kind::Hedge.as_str()
        && t.first_token_ms.is_none();
    t.ended(Outcome::Superseded) || has_verdict(t, Verdict::Hedged) || left_in_hedge
}

/// Whether the call ended as this attempt did. Each call has one such attempt, which need not be
/// the last to start or to be logged.
pub(crate) fn ends_call(t: &Timeline) -> bool {
    t.ended(Outcome::Ok) || !(t.retried() || was_set_aside(t))
}

/// Whether the client got a whole answer as this attempt ended. That includes one that broke at its
/// output cap, which the filter ends as the backend would have.
pub(crate) fn completes_call(t: &Timeline) -> bool {
    t.ended(Outcome::Ok) || t.not_continued.as_deref() == Some(NotContinued::NothingLeft.as_str())
}

/// Such as `2`, or `2 (hedge)`.
pub(crate) fn number_and_kind(t: &Timeline) -> String {
    match Kind::parse(kind(t)) {
        Some(kind @ (Kind::Hedge | Kind::Continuation)) => format!("{} ({kind})", t.attempt),
        _ => t.attempt.to_string(),
    }
}

/// A part of a call's time. They are in order, and only `FirstToken` overlaps others: it is
/// `BackendQueue` and `Prefill` together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    EarlierAttempts,
    Backoff,
    ModelLoad,
    Queue,
    FirstToken,
    BackendQueue,
    Prefill,
    Stream,
    Unanswered,
}

impl Stage {
    pub const ALL: [Self; 9] = [
        Self::EarlierAttempts,
        Self::Backoff,
        Self::ModelLoad,
        Self::Queue,
        Self::FirstToken,
        Self::BackendQueue,
        Self::Prefill,
        Self::Stream,
        Self::Unanswered,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::EarlierAttempts => "earlier attempts",
            Self::Backoff => "back-off",
            Self::ModelLoad => "model load",
            Self::Queue => "filter queue",
            Self::FirstToken => "dispatch to first token",
            Self::BackendQueue => "backend queue",
            Self::Prefill => "prefill",
            Self::Stream => "streaming",
            Self::Unanswered => "dispatch to end, no token",
        }
    }

    pub fn of(self, t: &Timeline) -> Option<f64> {
        match self {
            Self::EarlierAttempts => t.earlier_attempts_ms,
            Self::Backoff => t.backoff_ms,
            Self::ModelLoad => t.model_load_ms,
            Self::Queue => t.queue_ms,
            Self::FirstToken => t.first_token_ms,
            Self::BackendQueue => t.backend_queue_ms,
            Self::Prefill => t.prefill_ms,
            Self::Stream => t.stream_ms,
            Self::Unanswered => t.unanswered_ms,
        }
    }

    pub fn is_part_of_first_token(self) -> bool {
        matches!(self, Self::BackendQueue | Self::Prefill)
    }

    /// The attempt's own stages, as finely as they were observed.
    pub fn split(t: &Timeline) -> impl Iterator<Item = (Self, f64)> {
        let divided = t.backend_queue_ms.is_some() && t.prefill_ms.is_some();
        let counts = move |stage: &Self| match stage {
            Self::EarlierAttempts => false,
            Self::FirstToken => !divided,
            _ => divided || !stage.is_part_of_first_token(),
        };
        Self::ALL.into_iter().filter(counts).filter_map(|stage| Some((stage, stage.of(t)?)))
    }
}
