//! The public vocabulary: header names, and the words that headers, metrics and timelines share.
//!
//! Shared data stores a word as its place in its enum, so a new word goes last.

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
    pub const RELAY: &str = "x-tokenclock-relay";
    pub const REPLICA: &str = "x-tokenclock-replica";
    pub const RETRY: &str = "x-tokenclock-retry";
    pub const ROUTING: &str = "x-tokenclock-routing";
    pub const SHOULD_RETRY: &str = "x-should-retry";
    pub const START: &str = "x-tokenclock-start";
}

/// The `root_id` of the module's two other places in the relay set-up.
pub mod root_id {
    /// On the front listener: it writes the answer into the client's stream.
    pub const WRITER: &str = "tokenclock_writer";
    /// Before the filter on the inner listener: it keeps the client's stream open.
    pub const HOLDER: &str = "tokenclock_holder";
}

/// Gives each variant of an enum one public spelling: its name in snake case.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident $variants:tt) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(strum::Display, strum::EnumString, strum::IntoStaticStr, strum::VariantArray)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case", const_into_str)]
        pub enum $name $variants

        impl $name {
            pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

            pub const fn as_str(self) -> &'static str {
                self.into_str()
            }

            pub fn parse(word: &str) -> Option<Self> {
                word.parse().ok()
            }
        }
    };
}

words! {
    /// How an attempt ended. All but `ok`, `client_gone` and `superseded` are also the reasons given to clients.
    Outcome {
        Ok,
        QueueFull,
        QueueTimeout,
        ModelLoadTimeout,
        FirstTokenTimeout,
        StallTimeout,
        SlowStream,
        TotalTimeout,
        Truncated,
        /// One of the filter's own request headers is malformed.
        InvalidHeader,
        UpstreamError,
        ClientGone,
        /// The client paused its upload for too long.
        UploadTimeout,
        /// A call that does not stream was not answered within `response`.
        ResponseTimeout,
        /// The request is over `max_request_size`, and cannot be routed unread.
        RequestTooLarge,
        /// No backend of its rule takes the call's API or class.
        NoBackend,
        /// It ran beside another attempt, whose first token came first.
        Superseded,
        /// The answer is over `max_answer_size`.
        AnswerTooLarge,
    }
}

words! {
    /// What a client got, however many attempts that took.
    #[non_exhaustive]
    CallResult {
        Ok,
        /// An error in place of an answer.
        Failed,
        /// Part of an answer.
        Cut,
        /// The filter had no slot for it.
        Refused,
        /// An error for a fault in its own request.
        Rejected,
        ClientGone,
    }
}

words! {
    /// Why an attempt was made.
    #[non_exhaustive]
    Kind {
        First,
        Retry,
        /// It asks again whether a model has loaded.
        Poll,
        /// It runs beside an attempt whose first token is late.
        Hedge,
        /// It takes up an answer that has broken.
        Continuation,
    }
}

words! {
    /// How a backend takes up an answer that has broken.
    #[non_exhaustive]
    Continuation {
        /// The text so far as a last assistant message, with the flags of vLLM, SGLang and llama.cpp.
        ContinueFinalMessage,
        /// That message alone.
        AssistantMessage,
        /// That message with `prefix: true`.
        Prefix,
        /// That message with `partial: true`.
        Partial,
        /// The first request again. Its answer must begin with the text so far.
        Replay,
    }
}

words! {
    /// Why an answer that broke in the relay was not continued.
    #[non_exhaustive]
    NotContinued {
        /// `retry.continuation` is `false`.
        Off,
        /// No backend of the call has a `continuation`.
        NoMethod,
        /// The retry policy has refused; the timeline's `retry` says why.
        NoRetry,
        Dialect,
        /// The request is signed, or has a form to which the text cannot be added.
        Request,
        StructuredOutput,
        SeveralChoices,
        Logprobs,
        /// The request ends with an assistant message of the client's own.
        OwnPrefill,
        ToolCall,
        Reasoning,
        /// The answer has something else than text, or something that could not be read.
        OtherOutput,
        /// The text ends with the start of a stop string.
        StopSequence,
        TooLong,
        /// Only a replay is possible, and the request samples without a seed.
        Sampled,
        /// The backend would not take the text so far.
        Refused,
        /// What came back does not fit the text so far.
        Diverged,
        /// The output cap was used up, so the answer was ended with `length`.
        NothingLeft,
    }
}

words! {
    /// Whether the filter acts, or only records what it would do.
    Mode {
        Enforce,
        Observe,
    }
}

words! {
    /// Who waits for the answer.
    Class {
        Interactive,
        Batch,
    }
}

words! {
    /// Why a backend is passed over.
    Signal {
        Cv,
        MeanGap,
        FirstToken,
        Failures,
        /// It sent Retry-After, or its rate limit is used up.
        Throttled,
        Loading,
        /// It has no free slot.
        Full,
        Drained,
        /// It has refused the key that the proxy supplies.
        KeyRejected,
    }
}

words! {
    /// Why an attempt went to its backend.
    Choice {
        /// There is no `routing`: Envoy's route decided.
        EnvoyRoute,
        Preferred,
        /// No preferred backend could serve; the timeline's `signal` says why.
        Fallback,
        /// A test of a loaded backend, or a poll of a loading one.
        Probe,
        /// Part of the share that a recovering backend gets.
        Returning,
        /// No backend is both healthy and better.
        LeastBad,
        /// The previous attempt failed.
        Retry,
        /// The call refers to something that this backend has made.
        State,
    }
}

words! {
    /// Why an attempt went to its replica.
    #[non_exhaustive]
    ReplicaChoice {
        /// The filter does not steer, or there is only one host.
        Envoy,
        /// It was left to an endpoint picker.
        Picker,
        /// It was left to Envoy, to find hosts that the filter does not know.
        Discovery,
        /// Envoy did not send it to the replica that the filter named.
        Missed,
        /// By the start of its prompt.
        Prefix,
        /// By `affinity_header` or `prompt_cache_key`.
        Conversation,
        /// The replica of its prefix or conversation was too busy.
        Spill,
        LeastBusy,
        /// A test of a loaded replica, or a poll of a loading one.
        Probe,
        /// No healthy replica had room.
        LeastBad,
        /// The call refers to something that this replica has made.
        State,
    }
}

words! {
    /// Why a failed attempt was or was not retried.
    Verdict {
        /// Retried on another backend.
        Failover,
        SameBackend,
        /// Retried once the backend has loaded its model.
        AwaitModel,
        Committed,
        NotRetriable,
        /// No backend is left that could do better.
        NoBackend,
        DoesNotFit,
        MaxAttempts,
        BudgetExhausted,
        /// Retried on another replica of the same backend.
        Sibling,
        /// Another attempt takes up the answer.
        Continued,
        /// The attempt beside it goes on.
        Hedged,
    }
}

words! {
    /// The kind of an `upstream_error`.
    Cause {
        /// The connection failed or was reset.
        Connection,
        Refused,
        Loading,
        Throttled,
        ServerError,
        ContextLength,
        /// The backend found fault with the request, or redirected it.
        Rejected,
        /// Envoy or another filter ended the attempt.
        Proxy,
        /// The backend has refused the key that the proxy supplies.
        KeyRejected,
        /// Its answer does not fit what the client has already.
        Diverged,
    }
}

words! {
    /// What a call asks of a model.
    #[non_exhaustive]
    Task {
        Generation,
        Embeddings,
        Rerank,
        TokenCount,
        Compaction,
    }
}

words! {
    /// What the filter could not do for an attempt.
    Limit {
        /// The request could not wait, and its body could not be changed or routed on.
        RequestTooLarge,
        HeadersNotHeld,
        TimedByBytes,
        /// The stream was cut with a bare reset, or with `slow_reader` may have been.
        NoErrorEvent,
        /// This retry knew nothing of the attempts before it.
        NoCallRecord,
        /// Retries are configured, but the request came through no front hop.
        NoFrontHop,
        /// The answer was whole, but the backend never closed the stream.
        LeftOpen,
        /// The body is compressed, so it could not be changed or routed on.
        RequestCompressed,
        /// The request is signed, so a change that the configuration asks for was not made.
        RequestSigned,
        /// `max_output_tokens` was not added, since the backend might refuse it, or has.
        CapNotAdded,
        /// The stream stopped or slowed, and the filter could not tell whether the backend had, or
        /// the client was not reading.
        SlowReader,
        /// A hedge or a continuation is configured, but the call did not go through the relay.
        NotRelayed,
    }
}

impl Verdict {
    /// Whether another attempt follows.
    pub const fn retries(self) -> bool {
        use Verdict::{AwaitModel, Continued, Failover, SameBackend, Sibling};
        matches!(self, Failover | Sibling | SameBackend | AwaitModel | Continued)
    }
}
