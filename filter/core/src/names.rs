//! The public vocabulary: header names, and the words that headers, metrics and timelines share.

use serde::{Deserialize, Serialize};

/// Header names.
pub mod header {
    pub const ATTEMPTS: &str = "x-tokenclock-attempts";
    pub const BACKEND: &str = "x-tokenclock-backend";
    pub const BUDGET: &str = "x-tokenclock-budget";
    pub const CALL: &str = "x-tokenclock-call";
    pub const CLASS: &str = "x-tokenclock-class";
    pub const ENVOY_ATTEMPT_COUNT: &str = "x-envoy-attempt-count";
    pub const REASON: &str = "x-tokenclock-reason";
    pub const RETRY: &str = "x-tokenclock-retry";
    pub const ROUTING: &str = "x-tokenclock-routing";
    pub const SHOULD_RETRY: &str = "x-should-retry";
    pub const START: &str = "x-tokenclock-start";
}

/// Defines an enum whose variants each have one public spelling.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }

            pub fn parse(word: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|known| known.as_str() == word)
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

words! {
    /// How an attempt ended. All but `ok` and `client_gone` are also the reasons given to clients.
    Outcome {
        Ok = "ok",
        QueueFull = "queue_full",
        QueueTimeout = "queue_timeout",
        ModelLoadTimeout = "model_load_timeout",
        FirstTokenTimeout = "first_token_timeout",
        StallTimeout = "stall_timeout",
        SlowStream = "slow_stream",
        TotalTimeout = "total_timeout",
        Truncated = "truncated",
        /// One of the filter's own request headers is malformed.
        InvalidHeader = "invalid_header",
        UpstreamError = "upstream_error",
        ClientGone = "client_gone",
    }
}

words! {
    /// Whether the filter acts, or only records what it would do.
    Mode {
        Enforce = "enforce",
        Observe = "observe",
    }
}

words! {
    /// Who waits for the answer.
    Class {
        Interactive = "interactive",
        Batch = "batch",
    }
}

words! {
    /// Why a backend is passed over.
    Signal {
        Cv = "cv",
        MeanGap = "mean_gap",
        FirstToken = "first_token",
        Failures = "failures",
        /// It sent Retry-After, or its rate limit is used up.
        Throttled = "throttled",
        Loading = "loading",
        /// It has no free slot.
        Full = "full",
        Drained = "drained",
    }
}

words! {
    /// Why an attempt went to its backend.
    Choice {
        /// There is no `routing`: Envoy's route decided.
        EnvoyRoute = "envoy_route",
        Preferred = "preferred",
        /// No preferred backend could serve; the timeline's `signal` says why.
        Fallback = "fallback",
        /// A test of a loaded backend, or a poll of a loading one.
        Probe = "probe",
        /// Part of the share that a recovering backend gets.
        Returning = "returning",
        /// No backend is both healthy and better.
        LeastBad = "least_bad",
        /// The previous attempt failed.
        Retry = "retry",
    }
}

words! {
    /// Why a failed attempt was or was not retried.
    Verdict {
        /// Retried on another backend.
        Failover = "failover",
        SameBackend = "same_backend",
        /// Retried once the backend has loaded its model.
        AwaitModel = "await_model",
        Committed = "committed",
        NotRetriable = "not_retriable",
        /// No backend is left that could do better.
        NoBackend = "no_backend",
        DoesNotFit = "does_not_fit",
        MaxAttempts = "max_attempts",
        BudgetExhausted = "budget_exhausted",
    }
}

words! {
    /// The kind of an `upstream_error`.
    Cause {
        /// The connection failed or was reset.
        Connection = "connection",
        Refused = "refused",
        Loading = "loading",
        Throttled = "throttled",
        ServerError = "server_error",
        ContextLength = "context_length",
        /// The backend found fault with the request.
        Rejected = "rejected",
        /// Envoy or another filter ended the attempt.
        Proxy = "proxy",
    }
}

words! {
    /// What the filter could not do for an attempt.
    Limit {
        /// The request could not wait, and its body could not be changed or routed on.
        RequestTooLarge = "request_too_large",
        HeadersNotHeld = "headers_not_held",
        TimedByBytes = "timed_by_bytes",
        /// The stream was cut with a bare reset.
        NoErrorEvent = "no_error_event",
        /// This retry knew nothing of the attempts before it.
        NoCallRecord = "no_call_record",
        /// Retries are configured, but the request came through no front hop.
        NoFrontHop = "no_front_hop",
        /// The answer was whole, but the backend never closed the stream.
        LeftOpen = "left_open",
    }
}

impl Verdict {
    /// Whether another attempt follows.
    pub const fn retries(self) -> bool {
        matches!(self, Self::Failover | Self::SameBackend | Self::AwaitModel)
    }
}
