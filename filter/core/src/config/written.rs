//! The configuration as it is written: every key optional. The comments become the schema's
//! descriptions.

use serde::{Deserialize, Serialize};

use super::Pattern;
use super::values::{
    ApiName, Count, HedgeTime, Interval, Named, Number, Object, PathDialect, Size, Span,
};
use crate::names::{Class, Continuation, Mode};

macro_rules! section {
    ($(#[$doc:meta])* $name:ident { $($(#[$key_doc:meta])* $key:ident: $value:ty,)+ }) => {
        $(#[$doc])*
        #[derive(Debug, Default, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[$key_doc])* pub $key: Option<$value>,)+
        }
    };
}

section! {
    /// The configuration of the tokenclock filter.
    Config {
        /// For editors; the filter ignores it.
        #[serde(rename = "$schema")]
        _schema: String,
        /// `observe` records what would have happened, and changes nothing.
        mode: Mode,
        /// The share of calls that `enforce` applies to, from 0 to 100.
        enforce_percent: Number,
        /// Lowers the request's own cap, or adds one.
        max_output_tokens: Count,
        /// With `false`, a deadline after the commit point resets the stream.
        error_events: bool,
        /// In the relay: how often a silent stream gets a comment, or `off`.
        keep_alive: Interval,
        /// In the relay: the most that one answer may have.
        max_answer_size: Size,
        /// The buffer limit of the filter's listener in Envoy.
        buffer_limit: Size,
        /// How much of a request may be held. Envoy's routes must allow at least as much.
        max_request_size: Size,
        /// The names that GET /v1/models lists.
        models: Vec<String>,
        /// Your own LLM paths, and paths that only look like one.
        paths: Vec<Object<Path>>,
        /// A label for timelines.
        region: String,
        /// Where the filter answers GET with each backend's state.
        status_path: String,
        log: Object<Log>,
        /// Settings by backend name.
        backends: Named<Option<Object<Backend>>>,
        routing: Object<Routing>,
        deadlines: Object<Deadlines>,
        retry: Object<Retry>,
        hedge: Object<Hedge>,
        admission: Object<Admission>,
        /// The first rule that matches overrides the top level key by key.
        rules: Vec<Object<Rule>>,
    }
}

section! {
    /// Settings for the requests that match.
    Rule {
        /// Its name in timelines and metrics.
        name: String,
        r#match: Object<Match>,
        mode: Mode,
        enforce_percent: Number,
        max_output_tokens: Count,
        error_events: bool,
        keep_alive: Interval,
        max_answer_size: Size,
        routing: Object<Routing>,
        deadlines: Object<Deadlines>,
        retry: Object<Retry>,
        hedge: Object<Hedge>,
        admission: Object<Admission>,
    }
}

section! {
    /// All given keys must match.
    Match {
        /// The model that the client asked for.
        model: Pattern,
        /// The path, without the query.
        path: Pattern,
        /// The host, with or without its port.
        host: Pattern,
        class: Class,
        /// Request headers and their values.
        headers: Named<Pattern>,
    }
}

section! {
    /// One server, or one pool of servers behind an Envoy cluster.
    Backend {
        /// Slots on this backend, per proxy.
        max_concurrent: Count,
        /// Slots on each of its replicas, per proxy.
        max_concurrent_per_replica: Count,
        /// Replaces the request's model.
        model: String,
        /// Takes the place of `deadlines.first_token` on this backend, where it is longer.
        first_token: Span,
        /// After this long idle, `model_load` is added to `first_token`.
        cold_after: Span,
        /// A refused connection means that the model is loading.
        refused_means_loading: bool,
        /// This backend's own CV limit.
        max_observed_cv: Number,
        /// The APIs that it speaks, all by default. Other calls skip it.
        apis: Vec<ApiName>,
        /// The classes that it takes, both by default.
        classes: Vec<Class>,
        /// The proxy supplies its key, so a 401 or 402 is this backend's failure.
        own_key: bool,
        /// The name under which a chat call gets its output cap, such as `max_tokens`.
        cap_field: String,
        /// In the relay: how it takes up an answer that has broken. Without this, it takes up none.
        continuation: Continuation,
        /// Sends it no new requests.
        drain: bool,
        /// The Envoy cluster that is reported as this backend when the filter does not route.
        cluster: String,
        /// A label for timelines.
        region: String,
    }
}

section! {
    /// Where requests go, and when a backend counts as loaded.
    Routing {
        /// Backends that serve while healthy.
        prefer: Vec<String>,
        /// Backends that serve when no preferred one can.
        fallback: Vec<String>,
        /// A backend is loaded above this CV of token gaps. Without it, the limit is 0.8, and pauses
        /// for its ordinary prompts do not count.
        max_observed_cv: Number,
        /// A backend is loaded when its mean gap reaches this multiple of its baseline.
        max_slowdown: Number,
        /// A backend is loaded when its first token reaches this multiple of its baseline.
        max_first_token_slowdown: Number,
        /// The load signals in use.
        signals: Vec<LoadSignal>,
        /// A loaded backend or replica gets at most one request this often.
        probe_interval: Span,
        /// Honour the request header `x-tokenclock-routing`.
        allow_client_directive: bool,
        /// Declares that Envoy sends a request to the replica named in `x-tokenclock-replica`.
        steer_replicas: bool,
        /// Whether calls that share a prefix or a conversation go to the same place.
        affinity: Affinity,
        /// A request header that names the conversation.
        affinity_header: String,
        /// Any backend or replica can take up a response or a conversation that another has made.
        shared_state: bool,
        /// Where a call goes that is only observed.
        when_observing: WhenObserving,
    }
}

section! {
    /// The limit on each wait.
    Deadlines {
        /// The longest pause in a client's upload.
        upload: Span,
        /// From arrival to a slot on a backend.
        queue: Span,
        /// While a backend says that it is loading.
        model_load: Span,
        /// From dispatch to the first token.
        first_token: Span,
        /// Added to `first_token` for each 1,000 input tokens.
        first_token_per_1k_input: Span,
        /// From dispatch to the end, for a call that does not stream.
        response: Span,
        /// Added to `response` for each 1,000 tokens of the call's output cap.
        response_per_1k_output: Span,
        /// From one output to the next.
        stall: Span,
        /// In place of `stall` while the model may be making a tool call, or reasoning unseen.
        tool_call_stall: Span,
        /// The floor over `rate_window`; 0 is none.
        min_tokens_per_second: Number,
        rate_window: Span,
        /// The longest that response headers are held for the first token. Without it, they
        /// are held until the first-token deadline, or for 30 s if the backend sends keep-alives.
        hold: Span,
        /// From first arrival to the end, across all attempts.
        total: Span,
    }
}

section! {
    /// When a failed attempt is followed by another.
    Retry {
        /// A value above 1 declares that a front hop exists.
        max_attempts: Count,
        /// The wait before a retry on the same backend. It doubles each time.
        backoff: Span,
        /// The longest Retry-After that is waited out.
        max_wait: Span,
        /// Retries allowed per recent request.
        budget_ratio: Number,
        /// Retry a brief fault on the same backend before trying another.
        same_backend_first: bool,
        /// Fail over as soon as a first token is late enough to show load, before its deadline.
        early_failover: bool,
        /// Also mark a retry with this status. Top level only.
        mark_status: Count,
        /// With `false`, an answer that breaks is never continued.
        continuation: bool,
    }
}

section! {
    /// In the relay: when a second attempt starts beside one whose first token is late.
    Hedge {
        /// A duration, `off`, or `auto`: later than about 19 in 20 first tokens for that size of prompt.
        after: HedgeTime,
        /// Hedges allowed per recent call.
        budget_ratio: Number,
    }
}

section! {
    /// Who may wait for a slot, and how many slots each may take.
    Admission {
        /// Requests that may wait, per proxy.
        max_queued: Count,
        /// The bytes that all waiting requests may hold together, per proxy.
        max_queued_size: Size,
        /// The request header that names the tenant. Top level only.
        tenant_header: String,
        /// Slots per tenant, over all backends.
        max_per_tenant: Count,
        /// The share of a backend's slots, and of the queue, that batch requests may take.
        batch_share: Number,
    }
}

section! {
    /// Timelines in Envoy's own log, and figures for its tracer.
    Log {
        timelines: LogTimelines,
        /// The share of those timelines that is written, from 0 to 100.
        sample_percent: Number,
        /// Whether each attempt's figures are set for the tags of its span.
        spans: bool,
    }
}

/// A path that is an LLM call, or with the dialect `none` one that is not.
#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Path {
    pub r#match: Pattern,
    pub dialect: PathDialect,
}

/// Which timelines go to Envoy's own log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum LogTimelines {
    #[default]
    Off,
    Failures,
    All,
}

/// What keeps calls together, so that they meet a warm prompt cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Affinity {
    #[default]
    Prefix,
    Off,
}

/// Where a call goes that is only observed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WhenObserving {
    /// The filter leaves its route alone.
    #[default]
    EnvoyRoute,
    /// To its rule's preferred backends, as if all were healthy.
    Preferred,
}

/// A way in which a backend shows that it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum LoadSignal {
    Cv,
    MeanGap,
    FirstToken,
    Failures,
}
