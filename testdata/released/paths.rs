//! Every public path of the release, generated from its rustdoc JSON. It only has to compile:
//! `make test-released` checks it against today's crates. Never edit it to make it pass.
//!
//! A method with arguments is called with the release's types, which lets it grow more generic.

#![allow(unused, deprecated)]

mod of_core_attempt {
    use tokenclock_core::attempt::{
        Action, Attempt, Change, Ending, Hold, Origin, Reply, status_reply, strip_mark,
    };

    fn members_of_action() {
        {
            use tokenclock_core::attempt::Action::{Commit, Cut, Dispatch, Reply};
        }
    }
    fn members_of_change() {
        {
            use tokenclock_core::attempt::Change::{Add, Remove, Set};
        }
    }
    fn members_of_ending(it: Ending) {
        {
            use tokenclock_core::attempt::Ending::{ClientGone, Proxy};
        }
        matches!(it, Ending::Reset { unseen: _, .. });
    }
    fn members_of_hold() {
        {
            use tokenclock_core::attempt::Hold::{Bytes, Never};
        }
    }
    fn members_of_origin() {
        {
            use tokenclock_core::attempt::Origin::{Backend, Proxy};
        }
    }
    fn members_of_reply(it: Reply) {
        let _ = it.status;
        let _ = it.headers;
        let _ = it.body;
    }
    fn attempt_open(
        guard: &mut tokenclock_core::guard::Guard,
        id: u32,
        now: tokenclock_core::time::Instant,
        unix_ms: impl FnOnce() -> u64,
        headers: &tokenclock_core::headers::Headers<'_>,
    ) {
        Attempt::open(guard, id, now, unix_ms, headers);
    }
    fn members_of_attempt() {
        let _ = |this: &mut Attempt,
                 guard: &mut tokenclock_core::guard::Guard,
                 now: tokenclock_core::time::Instant,
                 can_wait: bool| _ = Attempt::admit(this, guard, now, can_wait);
        let _ = Attempt::is_over;
        let _ = |this: Attempt,
                 guard: &mut tokenclock_core::guard::Guard,
                 now: tokenclock_core::time::Instant,
                 ending: Ending| _ = Attempt::close(this, guard, now, ending);
        let _ = |this: &mut Attempt,
                 guard: &mut tokenclock_core::guard::Guard,
                 now: tokenclock_core::time::Instant,
                 headers: &tokenclock_core::headers::Headers<'_>,
                 origin: Origin,
                 hold: Hold| {
            _ = Attempt::response_headers(this, guard, now, headers, origin, hold)
        };
        let _ =
            |this: &mut Attempt,
             guard: &mut tokenclock_core::guard::Guard,
             now: tokenclock_core::time::Instant,
             chunk: &[u8],
             end: bool| _ = Attempt::response_body(this, guard, now, chunk, end);
        let _ = Attempt::sends_error_events;
        let _ = Attempt::unfinished;
        let _ = Attempt::may_enforce;
        let _ = |this: &Attempt, guard: &tokenclock_core::guard::Guard| {
            _ = Attempt::needs_body(this, guard)
        };
        let _ = Attempt::may_follow_route;
        let _ = |this: &mut Attempt, guard: &mut tokenclock_core::guard::Guard, cluster: &str| {
            _ = Attempt::set_cluster(this, guard, cluster)
        };
        let _ = Attempt::enforces;
        let _ = |this: &mut Attempt,
                 guard: &mut tokenclock_core::guard::Guard,
                 now: tokenclock_core::time::Instant,
                 chunk: &[u8],
                 end: bool| _ = Attempt::request_body(this, guard, now, chunk, end);
        let _ = |this: &Attempt, guard: &tokenclock_core::guard::Guard| {
            _ = Attempt::may_edit(this, guard)
        };
        let _ = |this: &mut Attempt, guard: &tokenclock_core::guard::Guard| {
            _ = Attempt::edits(this, guard)
        };
        let _ = |this: &mut Attempt, limit: tokenclock_core::names::Limit| {
            _ = Attempt::limit(this, limit)
        };
        let _ = |this: &mut Attempt,
                 guard: &mut tokenclock_core::guard::Guard,
                 now: tokenclock_core::time::Instant,
                 wake: tokenclock_core::guard::Wake| {
            _ = Attempt::wake(this, guard, now, wake)
        };
    }
}

mod of_core_config {
    use tokenclock_core::config::{
        Admission, Backend, BackendId, Config, ConfigError, Deadlines, LoadSignal, LogTimelines,
        Match, Pattern, Retry, Routing, Rule, is_name, parse_duration, schema, show_duration,
    };

    fn members_of_configerror(it: ConfigError) {
        let _ = it.path;
        let _ = it.message;
    }
    fn members_of_pattern(it: Pattern) {
        let _ = it.0;
        let _ = |this: &Pattern, text: &[u8]| _ = Pattern::matches(this, text);
    }
    fn members_of_admission(it: Admission) {
        let _ = it.max_queued;
        let _ = it.max_per_tenant;
        let _ = it.batch_share;
        let _ = |this: &Admission, whole: u32| _ = Admission::batch_part(this, whole);
    }
    fn members_of_deadlines(it: Deadlines) {
        let _ = it.queue;
        let _ = it.model_load;
        let _ = it.first_token;
        let _ = it.first_token_per_1k_input;
        let _ = it.stall;
        let _ = it.tool_call_stall;
        let _ = it.min_tokens_per_second;
        let _ = it.rate_window;
        let _ = it.hold;
        let _ = it.total;
        let _ = |this: &Deadlines, input_tokens: u64, own: Option<std::time::Duration>| {
            _ = Deadlines::first_token_for(this, input_tokens, own)
        };
    }
    fn members_of_match(it: Match) {
        let _ = it.model;
        let _ = it.path;
        let _ = it.host;
        let _ = it.class;
        let _ = it.headers;
    }
    fn members_of_retry(it: Retry) {
        let _ = it.max_attempts;
        let _ = it.backoff;
        let _ = it.max_wait;
        let _ = it.budget_ratio;
        let _ = it.same_backend_first;
        let _ = it.early_failover;
    }
    fn members_of_routing(it: Routing) {
        let _ = it.prefer;
        let _ = it.fallback;
        let _ = it.max_observed_cv;
        let _ = it.max_slowdown;
        let _ = it.max_first_token_slowdown;
        let _ = it.signals;
        let _ = it.probe_interval;
        let _ = it.allow_client_directive;
        let _ = Routing::backends;
        let _ = |this: &Routing, signal: LoadSignal| _ = Routing::uses(this, signal);
    }
    fn members_of_rule(it: Rule) {
        let _ = it.name;
        let _ = it.matches;
        let _ = it.mode;
        let _ = it.enforce_percent;
        let _ = it.max_output_tokens;
        let _ = it.error_events;
        let _ = it.routing;
        let _ = it.deadlines;
        let _ = it.retry;
        let _ = it.admission;
    }
    fn members_of_loadsignal() {
        {
            use tokenclock_core::config::LoadSignal::{Cv, Failures, FirstToken, MeanGap};
        }
    }
    fn members_of_logtimelines() {
        {
            use tokenclock_core::config::LogTimelines::{All, Failures, Off};
        }
    }
    fn members_of_config(it: Config) {
        let _ = it.backends;
        let _ = it.rules;
        let _ = it.paths;
        let _ = it.buffer_limit;
        let _ = it.mark_status;
        let _ = it.tenant_header;
        let _ = it.tenant_is_secret;
        let _ = it.region;
        let _ = it.status_path;
        let _ = it.log_timelines;
        let _ = it.log_sample_percent;
        let _ = Config::effective;
        let _ = |json: &[u8]| _ = Config::parse(json);
        let _ = Config::has_front_hop;
        let _ = Config::needs_held_headers;
        let _ = |this: &Config, name: &str| _ = Config::backend_named(this, name);
    }
    fn members_of_backend(it: Backend) {
        let _ = it.name;
        let _ = it.max_concurrent;
        let _ = it.model;
        let _ = it.first_token;
        let _ = it.cold_after;
        let _ = it.refused_means_loading;
        let _ = it.max_observed_cv;
        let _ = it.drain;
        let _ = it.cluster;
        let _ = it.region;
    }
}

mod of_core_gaps {
    use tokenclock_core::gaps::{Arrivals, Gap, GapStats};

    fn members_of_gap(it: Gap) {
        let _ = it.micros;
        let _ = it.tokens;
    }
    fn members_of_arrivals() {
        let _ = |this: &mut Arrivals, now: tokenclock_core::time::Instant, tokens: u32| {
            _ = Arrivals::note(this, now, tokens)
        };
    }
    fn members_of_gapstats() {
        let _ = |this: &mut GapStats, gap: Gap| _ = GapStats::add(this, gap);
        let _ = GapStats::count;
        let _ = GapStats::mean_ms;
        let _ = GapStats::deviation_ms;
        let _ = GapStats::cv;
        let _ = GapStats::longest;
    }
}

mod of_core_guard {
    use tokenclock_core::guard::{Guard, QUEUE_POLL, Wake};

    fn guard_warn_once(
        this: &mut Guard,
        topic: &'static str,
        message: impl FnOnce(&tokenclock_core::config::Config) -> String,
    ) {
        Guard::warn_once(this, topic, message);
    }
    fn members_of_guard(it: Guard) {
        let _ = it.config;
        let _ =
            |this: &mut Guard, now: tokenclock_core::time::Instant| _ = Guard::status(this, now);
        let _ = |config: tokenclock_core::config::Config,
                 name: &str,
                 store: std::rc::Rc<dyn tokenclock_core::shared::Store>,
                 sink: Box<dyn tokenclock_core::metrics::Sink>,
                 seed: u64| _ = Guard::new(config, name, store, sink, seed);
        let _ = Guard::next_wake;
        let _ = |this: &mut Guard, now: tokenclock_core::time::Instant| _ = Guard::poll(this, now);
        let _ =
            |this: &mut Guard, now: tokenclock_core::time::Instant| _ = Guard::retire(this, now);
    }
    fn members_of_wake() {
        {
            use tokenclock_core::guard::Wake::{Slot, Timer};
        }
    }
}

mod of_core_headers {
    use tokenclock_core::headers::{Headers, decimal, label};

    fn headers_number<T: std::str::FromStr>(this: &Headers, name: &str) {
        Headers::number::<T>(this, name);
    }
    fn members_of_headers(it: Headers) {
        let _ = it.0;
        let _ = |this: &Headers, name: &str| _ = Headers::all(this, name);
        let _ = |this: &Headers, name: &str| _ = Headers::get(this, name);
        let _ = |this: &Headers, name: &str| _ = Headers::text(this, name);
        let _ = |this: &Headers, name: &str| _ = Headers::decimal(this, name);
        let _ = |this: &Headers, names: &[&str]| _ = Headers::label(this, names);
        let _ = Headers::path;
    }
}

mod of_core_metrics {
    use tokenclock_core::metrics::{Kind, Sink};

    fn members_of_kind() {
        {
            use tokenclock_core::metrics::Kind::{Counter, Gauge, Histogram};
        }
    }
    fn sink_define<T: Sink>(this: &mut T, kind: Kind, name: &str) {
        Sink::define(this, kind, name);
    }
    fn sink_record<T: Sink>(this: &mut T, kind: Kind, id: u32, value: u64) {
        Sink::record(this, kind, id, value);
    }
}

mod of_core_names {
    use tokenclock_core::names::{Cause, Choice, Class, Limit, Mode, Outcome, Signal, Verdict};

    fn members_of_outcome() {
        {
            use tokenclock_core::names::Outcome::{
                ClientGone, FirstTokenTimeout, InvalidHeader, ModelLoadTimeout, Ok, QueueFull,
                QueueTimeout, SlowStream, StallTimeout, TotalTimeout, Truncated, UpstreamError,
            };
        }
        let _ = Outcome::ALL;
        let _ = Outcome::as_str;
        let _ = |word: &str| _ = Outcome::parse(word);
    }
    fn members_of_mode() {
        {
            use tokenclock_core::names::Mode::{Enforce, Observe};
        }
        let _ = Mode::ALL;
        let _ = Mode::as_str;
        let _ = |word: &str| _ = Mode::parse(word);
    }
    fn members_of_class() {
        {
            use tokenclock_core::names::Class::{Batch, Interactive};
        }
        let _ = Class::ALL;
        let _ = Class::as_str;
        let _ = |word: &str| _ = Class::parse(word);
    }
    fn members_of_signal() {
        {
            use tokenclock_core::names::Signal::{
                Cv, Drained, Failures, FirstToken, Full, Loading, MeanGap, Throttled,
            };
        }
        let _ = Signal::ALL;
        let _ = Signal::as_str;
        let _ = |word: &str| _ = Signal::parse(word);
    }
    fn members_of_choice() {
        {
            use tokenclock_core::names::Choice::{
                EnvoyRoute, Fallback, LeastBad, Preferred, Probe, Retry, Returning,
            };
        }
        let _ = Choice::ALL;
        let _ = Choice::as_str;
        let _ = |word: &str| _ = Choice::parse(word);
    }
    fn members_of_verdict() {
        {
            use tokenclock_core::names::Verdict::{
                AwaitModel, BudgetExhausted, Committed, DoesNotFit, Failover, MaxAttempts,
                NoBackend, NotRetriable, SameBackend,
            };
        }
        let _ = Verdict::ALL;
        let _ = Verdict::as_str;
        let _ = |word: &str| _ = Verdict::parse(word);
        let _ = Verdict::retries;
    }
    fn members_of_cause() {
        {
            use tokenclock_core::names::Cause::{
                Connection, ContextLength, Loading, Proxy, Refused, Rejected, ServerError,
                Throttled,
            };
        }
        let _ = Cause::ALL;
        let _ = Cause::as_str;
        let _ = |word: &str| _ = Cause::parse(word);
    }
    fn members_of_limit() {
        {
            use tokenclock_core::names::Limit::{
                HeadersNotHeld, LeftOpen, NoCallRecord, NoErrorEvent, NoFrontHop, RequestTooLarge,
                TimedByBytes,
            };
        }
        let _ = Limit::ALL;
        let _ = Limit::as_str;
        let _ = |word: &str| _ = Limit::parse(word);
    }
}

mod of_core_names_header {
    use tokenclock_core::names::header::{
        ATTEMPTS, BACKEND, BUDGET, CALL, CLASS, ENVOY_ATTEMPT_COUNT, REASON, RETRY, ROUTING,
        SHOULD_RETRY, START,
    };
}

mod of_core_shared {
    use tokenclock_core::shared::{Key, Shared, Space, Store, key_of};

    fn store_get<T: Store>(this: &T, key: &str) {
        Store::get(this, key);
    }
    fn store_swap<T: Store>(this: &T, key: &str, value: &[u8], version: u32) {
        Store::swap(this, key, value, version);
    }
    fn space_value<T: Default>(this: &Space, name: &str) {
        Space::value::<T>(this, name);
    }
    fn members_of_space() {
        let _ = |store: std::rc::Rc<dyn Store>, plugin: &str| _ = Space::new(store, plugin);
        let _ = |this: &Space, name: &str| _ = Space::next_number(this, name);
    }
    fn shared_copy<T: Default + serde::Serialize + serde::de::DeserializeOwned>(this: &Shared<T>) {
        <Shared<T>>::copy(this);
    }
    fn shared_refresh<T: Default + serde::Serialize + serde::de::DeserializeOwned>(
        this: &mut Shared<T>,
    ) {
        <Shared<T>>::refresh(this);
    }
    fn shared_update<T: Default + serde::Serialize + serde::de::DeserializeOwned, R>(
        this: &mut Shared<T>,
        change: impl FnMut(&mut T) -> R,
    ) {
        <Shared<T>>::update::<R>(this, change);
    }
}

mod of_core_shared_calls {
    use tokenclock_core::shared::calls::{Call, leave, take};

    fn members_of_call(it: Call) {
        let _ = it.arrived;
        let _ = it.failed;
        let _ = it.tried;
        let _ = it.barred;
        let _ = it.failed_over;
        let _ = it.awaits_model_since;
        let _ = it.verdict;
        let _ = it.next;
        let _ = it.not_before;
    }
}

mod of_core_shared_ledger {
    use tokenclock_core::shared::ledger::{Admitted, Claim, LEASE, Ledger, Room, Slot, Want};

    fn members_of_want(it: Want) {
        let _ = it.backend;
        let _ = it.tier;
        let _ = it.limit;
        let _ = it.class_limit;
    }
    fn members_of_claim(it: Claim) {
        let _ = it.attempt;
        let _ = it.since;
        let _ = it.class;
        let _ = it.tenant;
        let _ = it.wants;
    }
    fn members_of_slot(it: Slot) {
        let _ = it.backend;
    }
    fn members_of_room(it: Room) {
        let _ = it.all;
        let _ = it.class;
    }
    fn members_of_admitted() {
        {
            use tokenclock_core::shared::ledger::Admitted::{Full, Now, Queued};
        }
    }
    fn members_of_ledger() {
        let _ = |space: &tokenclock_core::shared::Space, owner: u64| _ = Ledger::new(space, owner);
        let _ =
            |this: &mut Ledger,
             now: tokenclock_core::time::Instant,
             claim: &Claim,
             room: Room,
             new_call: bool| _ = Ledger::claim(this, now, claim, room, new_call);
        let _ = |this: &mut Ledger,
                 now: tokenclock_core::time::Instant,
                 claim: &Claim,
                 backend: tokenclock_core::shared::Key| {
            _ = Ledger::impose(this, now, claim, backend)
        };
        let _ = |this: &mut Ledger, now: tokenclock_core::time::Instant| {
            _ = Ledger::next_start(this, now)
        };
        let _ = |this: &mut Ledger,
                 now: tokenclock_core::time::Instant,
                 attempt: u32,
                 slot: Option<Slot>| _ = Ledger::leave(this, now, attempt, slot);
        let _ =
            |this: &mut Ledger, now: tokenclock_core::time::Instant| _ = Ledger::renew(this, now);
        let _ = Ledger::refresh;
        let _ = |this: &mut Ledger, now: tokenclock_core::time::Instant, ratio: f64| {
            _ = Ledger::spend_retry(this, now, ratio)
        };
        let _ = Ledger::has_waiters;
        let _ = |this: &Ledger,
                 now: tokenclock_core::time::Instant,
                 backend: tokenclock_core::shared::Key| {
            _ = Ledger::in_flight(this, now, backend)
        };
        let _ = |this: &Ledger, now: tokenclock_core::time::Instant| _ = Ledger::queued(this, now);
    }
}

mod of_core_status {
    use tokenclock_core::status::{BackendStatus, HealthStatus, Status};

    fn members_of_status(it: Status) {
        let _ = it.version;
        let _ = it.queued;
        let _ = it.backends;
    }
    fn members_of_backendstatus(it: BackendStatus) {
        let _ = it.name;
        let _ = it.in_flight;
        let _ = it.max_concurrent;
        let _ = it.health;
    }
    fn members_of_healthstatus(it: HealthStatus) {
        let _ = it.rule;
        let _ = it.state;
        let _ = it.signal;
        let _ = it.share;
        let _ = it.gap_cv;
        let _ = it.gap_mean_ms;
        let _ = it.gap_baseline_ms;
        let _ = it.first_token_ms;
        let _ = it.first_token_slowdown;
    }
}

mod of_core_time {
    use tokenclock_core::time::{Instant, from_ms, to_ms};

    fn members_of_instant() {
        let _ = |micros: u64| _ = Instant::from_micros(micros);
        let _ = |millis: u64| _ = Instant::from_millis(millis);
        let _ = Instant::as_micros;
        let _ = |this: Instant, span: std::time::Duration| _ = Instant::minus(this, span);
    }
}

mod of_core_timeline {
    use tokenclock_core::timeline::{AppliedDeadlines, FORMAT_VERSION, Timeline, round};

    fn members_of_timeline(it: Timeline) {
        let _ = it.tokenclock;
        let _ = it.request_id;
        let _ = it.call_id;
        let _ = it.trace_id;
        let _ = it.attempt;
        let _ = it.start_unix_ms;
        let _ = it.mode;
        let _ = it.rule;
        let _ = it.class;
        let _ = it.tenant;
        let _ = it.region;
        let _ = it.dialect;
        let _ = it.model;
        let _ = it.backend_model;
        let _ = it.streaming;
        let _ = it.backend;
        let _ = it.choice;
        let _ = it.signal;
        let _ = it.would_route_to;
        let _ = it.would_queue;
        let _ = it.cold_start;
        let _ = it.outcome;
        let _ = it.observed_outcome;
        let _ = it.status;
        let _ = it.cause;
        let _ = it.retry;
        let _ = it.retry_to;
        let _ = it.earlier_attempts_ms;
        let _ = it.backoff_ms;
        let _ = it.model_load_ms;
        let _ = it.queue_ms;
        let _ = it.first_token_ms;
        let _ = it.stream_ms;
        let _ = it.unanswered_ms;
        let _ = it.total_ms;
        let _ = it.backend_queue_ms;
        let _ = it.prefill_ms;
        let _ = it.headers_ms;
        let _ = it.first_byte_ms;
        let _ = it.first_text_ms;
        let _ = it.gap_mean_ms;
        let _ = it.gap_cv;
        let _ = it.gap_max_ms;
        let _ = it.input_tokens;
        let _ = it.input_tokens_estimated;
        let _ = it.output_tokens;
        let _ = it.output_tokens_estimated;
        let _ = it.cached_tokens;
        let _ = it.reasoning_tokens;
        let _ = it.tool_calls;
        let _ = it.deadlines;
        let _ = it.budget_left_ms;
        let _ = it.limited;
        let _ = it.backend_request_id;
        let _ = it.backend_processing_ms;
        let _ = it.rate_limit;
        let _ = Timeline::new;
        let _ = |this: &mut Timeline, reported_prefill_ms: Option<f64>| {
            _ = Timeline::split_first_token(this, reported_prefill_ms)
        };
        let _ = Timeline::to_json;
    }
    fn members_of_applieddeadlines(it: AppliedDeadlines) {
        let _ = it.queue_ms;
        let _ = it.first_token_ms;
        let _ = it.stall_ms;
        let _ = it.total_ms;
    }
}

mod of_core_wire {
    use tokenclock_core::wire::{
        Dialect, Edit, Endpoint, ErrorKind, Failure, Reading, RequestFacts, RequestScanner,
        StreamKind, StreamReader, Usage, apply_edits, classify_error,
    };

    fn members_of_reading(it: Reading) {
        let _ = it.tokens;
        let _ = it.text_bytes;
        let _ = it.visible;
        let _ = it.progress;
    }
    fn members_of_usage(it: Usage) {
        let _ = it.input;
        let _ = it.output;
        let _ = it.cached;
        let _ = it.reasoning;
        let _ = it.prefill_ms;
    }
    fn members_of_dialect() {
        {
            use tokenclock_core::wire::Dialect::{
                Anthropic, Chat, Completions, Gemini, Ollama, Opaque, Responses, Tgi,
            };
        }
        let _ = Dialect::ALL;
        let _ = Dialect::as_str;
        let _ = |this: Dialect, failure: &Failure<'_>| _ = Dialect::error_body(this, failure);
    }
    fn members_of_endpoint(it: Endpoint) {
        let _ = it.dialect;
        let _ = it.model;
        let _ = it.streams;
        let _ = |dialect: Dialect| _ = Endpoint::of(dialect);
        let _ = |method: &str, path: &str| _ = Endpoint::recognise(method, path);
        let _ = |this: &Endpoint, path: &str, model: &str| {
            _ = Endpoint::path_with_model(this, path, model)
        };
    }
    fn members_of_errorkind() {
        {
            use tokenclock_core::wire::ErrorKind::{
                ContextLength, Loading, Rejected, Server, Throttled,
            };
        }
    }
    fn members_of_failure(it: Failure) {
        let _ = it.status;
        let _ = it.reason;
        let _ = it.message;
    }
    fn members_of_streamkind() {
        {
            use tokenclock_core::wire::StreamKind::{Bytes, Events, Whole};
        }
    }
    fn members_of_streamreader() {
        let _ = |dialect: Dialect,
                 requested_stream: bool,
                 content_type: Option<&str>,
                 content_encoding: Option<&str>| {
            _ = StreamReader::new(dialect, requested_stream, content_type, content_encoding)
        };
        let _ = StreamReader::kind;
        let _ = |this: &mut StreamReader, chunk: &[u8]| _ = StreamReader::read(this, chunk);
        let _ = StreamReader::finish;
        let _ = StreamReader::unfinished;
        let _ = StreamReader::in_quiet_work;
        let _ = StreamReader::ended;
        let _ = StreamReader::truncated;
        let _ = StreamReader::error;
        let _ = StreamReader::usage;
        let _ = StreamReader::tool_calls;
        let _ = |this: &StreamReader, failure: &Failure<'_>| {
            _ = StreamReader::error_event(this, failure)
        };
    }
    fn members_of_edit(it: Edit) {
        let _ = it.range;
        let _ = it.text;
    }
    fn members_of_requestfacts(it: RequestFacts) {
        let _ = it.model;
        let _ = it.streams;
        let _ = it.input_tokens;
        let _ = it.output_cap;
        let _ = |this: &RequestFacts, model: Option<&str>, max_output_tokens: Option<u64>| {
            _ = RequestFacts::edits(this, model, max_output_tokens)
        };
        let _ = RequestFacts::forgo_edits;
    }
    fn members_of_requestscanner() {
        let _ = |endpoint: &Endpoint| _ = RequestScanner::new(endpoint);
        let _ = |this: &mut RequestScanner, chunk: &[u8]| _ = RequestScanner::push(this, chunk);
        let _ = RequestScanner::finish;
    }
}

mod of_testbed_bench {
    use tokenclock::bench::{Args, run};
}

mod of_testbed_check {
    use tokenclock::check::{Args, run};
}

mod of_testbed_check_envoy {
    use tokenclock::check::envoy::{Finding, Proxies, Report, Severity, check};

    fn members_of_proxies() {
        let _ = |paths: &[std::path::PathBuf]| _ = Proxies::read(paths);
        let _ = |files: &[&serde_json::Value]| _ = Proxies::from_values(files);
    }
    fn members_of_finding(it: Finding) {
        let _ = it.severity;
        let _ = it.trap;
        let _ = it.places;
        let _ = it.problem;
        let _ = it.fix;
    }
    fn members_of_report(it: Report) {
        let _ = it.sites;
        let _ = it.has_drop_in;
        let _ = it.findings;
        let _ = |this: &mut Report, trap: &'static str, place: String| {
            _ = Report::at(this, trap, place)
        };
        let _ = |this: &Report, strict: bool| _ = Report::passes(this, strict);
    }
    fn members_of_severity() {
        {
            use tokenclock::check::envoy::Severity::{Error, Warning};
        }
    }
}

mod of_testbed_client {
    use tokenclock::client::{Arrival, Call, Client, Ending, Reply, time};

    fn call_new(
        dialect: tokenclock_core::wire::Dialect,
        path: impl Into<String>,
        json: serde_json::Value,
    ) {
        Call::new(dialect, path, json);
    }
    fn call_path(this: Call, path: impl Into<String>) {
        Call::path(this, path);
    }
    fn call_header(this: Call, name: impl Into<String>, value: impl AsRef<[u8]>) {
        Call::header(this, name, value);
    }
    fn call_set(this: Call, key: &str, value: impl Into<serde_json::Value>) {
        Call::set(this, key, value);
    }
    fn call_model(this: Call, model: impl Into<String>) {
        Call::model(this, model);
    }
    fn call_prompt(this: Call, text: impl Into<String>) {
        Call::prompt(this, text);
    }
    fn call_raw_body(this: Call, body: impl Into<bytes::Bytes>) {
        Call::raw_body(this, body);
    }
    fn members_of_call() {
        let _ = Call::chat;
        let _ = Call::non_streaming;
        let _ = |this: Call, patience: std::time::Duration| _ = Call::leave_after(this, patience);
        let _ = |this: Call, tokens: u64| _ = Call::leave_after_tokens(this, tokens);
        let _ = Call::discard_body;
        let _ = Call::payload;
    }
    fn members_of_arrival(it: Arrival) {
        let _ = it.at;
        let _ = it.tokens;
    }
    fn members_of_ending() {
        {
            use tokenclock::client::Ending::{
                Complete, ErrorEvent, HttpError, Left, NoResponse, Reset, SilentCut,
            };
        }
    }
    fn members_of_reply(it: Reply) {
        let _ = it.dialect;
        let _ = it.model;
        let _ = it.streaming;
        let _ = it.started;
        let _ = it.status;
        let _ = it.headers;
        let _ = it.body;
        let _ = it.headers_at;
        let _ = it.first_byte;
        let _ = it.first_token;
        let _ = it.first_text;
        let _ = it.total;
        let _ = it.arrivals;
        let _ = it.tokens;
        let _ = it.gaps;
        let _ = it.usage;
        let _ = it.ending;
        let _ = Reply::is_complete;
        let _ = |this: &Reply, name: &str| _ = Reply::header(this, name);
        let _ = Reply::backend;
        let _ = Reply::attempts;
        let _ = Reply::reason;
        let _ = Reply::text;
        let _ = Reply::json;
        let _ = Reply::outcome;
        let _ = Reply::to_timeline;
    }
    fn client_send(this: &Client, base_url: impl AsRef<str>, call: &Call) {
        Client::send(this, base_url, call);
    }
    fn members_of_client() {
        let _ = Client::loopback;
        let _ = Client::loopback_http2;
    }
}

mod of_testbed_demo {
    use tokenclock::demo::{Args, run};
}

mod of_testbed_document {
    use tokenclock::document::{Document, name, read};

    fn members_of_document(it: Document) {
        let _ = it.text;
        let _ = it.is_json;
        let _ = |path: &std::path::Path| _ = Document::read(path);
        let _ = |bytes: &[u8], extension: Option<&str>| _ = Document::new(bytes, extension);
        let _ = Document::values;
        let _ = Document::value;
    }
}

mod of_testbed_envoy {
    use tokenclock::envoy::{
        Address, Backend, Envoy, Launch, OnFailure, Pooling, Setup, Spec, Tuning,
    };

    fn members_of_address(it: Address) {
        let _ = it.tls;
        let _ = it.host;
        let _ = it.is_ip;
        let _ = it.port;
        let _ = it.authority;
        let _ = it.path_prefix;
    }
    fn backend_new(name: impl Into<String>, url: impl Into<String>) {
        Backend::new(name, url);
    }
    fn members_of_backend(it: Backend) {
        let _ = it.name;
        let _ = it.url;
        let _ = it.http2;
        let _ = it.api_key_env;
        let _ = it.api_key_header;
        let _ = it.headers;
        let _ = it.ca_file;
        let _ = Backend::KEYS;
        let _ = Backend::with_http2;
        let _ = Backend::address;
        let _ = Backend::header_formats;
        let _ = Backend::headers_to_remove;
    }
    fn envoy_update(this: &mut Envoy, change: impl FnOnce(&mut Spec)) {
        Envoy::update(this, change);
    }
    fn members_of_envoy() {
        let _ = |spec: Spec| _ = Envoy::start(spec);
        let _ = |bootstrap: &serde_json::Value, launch: &Launch| {
            _ = Envoy::start_raw(bootstrap, launch)
        };
        let _ = Envoy::url;
        let _ = |this: &Envoy, name: &str| _ = Envoy::listener_url(this, name);
        let _ = Envoy::admin_url;
        let _ = Envoy::pid;
        let _ = Envoy::exit_status;
        let _ = Envoy::log;
        let _ = Envoy::log_path;
        let _ = Envoy::access_log;
        let _ = Envoy::access_log_path;
        let _ = Envoy::timelines;
        let _ = |this: &Envoy, count: usize| _ = Envoy::wait_for_timelines(this, count);
        let _ = |this: &Envoy, text: &str| _ = Envoy::wait_for_log(this, text);
        let _ = |this: &Envoy, path: &str| _ = Envoy::admin(this, path);
        let _ = Envoy::stats;
        let _ = |this: &mut Envoy, config: serde_json::Value| _ = Envoy::reload(this, config);
        let _ = |this: &mut Envoy, module: &std::path::Path| _ = Envoy::upgrade(this, module);
    }
    fn members_of_launch(it: Launch) {
        let _ = it.workers;
        let _ = it.log_flush;
        let _ = it.env;
        let _ = it.args;
    }
    fn members_of_onfailure() {
        {
            use tokenclock::envoy::OnFailure::{Closed, Open, Reload};
        }
    }
    fn members_of_pooling() {
        {
            use tokenclock::envoy::Pooling::{ByPriority, Equal, First};
        }
    }
    fn members_of_setup() {
        {
            use tokenclock::envoy::Setup::{Bare, DropIn, Held, TwoHops};
        }
        let _ = Setup::GUARDED;
        let _ = Setup::as_str;
        let _ = Setup::holds_headers;
    }
    fn spec_new(
        setup: Setup,
        backends: impl IntoIterator<Item = Backend>,
        config: serde_json::Value,
    ) {
        Spec::new(setup, backends, config);
    }
    fn members_of_spec(it: Spec) {
        let _ = it.setup;
        let _ = it.backends;
        let _ = it.config;
        let _ = it.module;
        let _ = it.plugin_name;
        let _ = it.on_failure;
        let _ = it.listen;
        let _ = it.admin;
        let _ = it.buffer_limit;
        let _ = it.backend_buffer_limit;
        let _ = it.retry_body_limit;
        let _ = it.strip_client_headers;
        let _ = it.ca_file;
        let _ = it.tuning;
        let _ = it.launch;
        let _ = |this: Spec, workers: usize| _ = Spec::with_workers(this, workers);
        let _ = Spec::filter_config;
    }
    fn members_of_tuning(it: Tuning) {
        let _ = it.route;
        let _ = it.cluster;
        let _ = it.pooling;
        let _ = it.http_filters;
    }
}

mod of_testbed_envoy_binary {
    use tokenclock::envoy::binary::{find, pinned_versions, version};
}

mod of_testbed_envoy_bootstrap {
    use tokenclock::envoy::bootstrap::{
        FILTER, FRONT, INNER, bootstrap, extension, filter, filter_file, reloadable, type_url,
        typed,
    };
}

mod of_testbed_envoy_clusters {
    use tokenclock::envoy::clusters::{IDLE_TIMEOUT, MANY, all, connection, http2_windows};
}

mod of_testbed_envoy_document {
    use tokenclock::envoy::document::{extend, to_yaml, without_comments};
}

mod of_testbed_envoy_listeners {
    use tokenclock::envoy::listeners::{
        RESERVED_HEADERS, TIMELINE_FORMAT, access_logs, all, idle_timeout, mark_held_resets,
        prompt_close, stream_limits, strip_headers,
    };
}

mod of_testbed_envoy_metrics {
    use tokenclock::envoy::metrics::{BUCKETS, LABELS, stats_config};
}

mod of_testbed_envoy_module {
    use tokenclock::envoy::module::{FILE_NAME, bytes};
}

mod of_testbed_envoy_routes {
    use tokenclock::envoy::routes::{CALL_HEADERS, RETRIES, set_header, to_backends, to_inner};
}

mod of_testbed_generate {
    use tokenclock::generate::{Args, Deployment, Source, run};

    fn members_of_deployment(it: Deployment) {
        let _ = it.backends;
        let _ = it.config;
        let _ = it.proxy;
        let _ = it.mesh;
        let _ = |path: &std::path::Path| _ = Deployment::load(path);
        let _ = |file: serde_json::Value| _ = Deployment::from_value(file);
        let _ = |this: &Deployment, setup: tokenclock::envoy::Setup| {
            _ = Deployment::config_for(this, setup)
        };
        let _ = |this: &Deployment, setup: tokenclock::envoy::Setup| {
            _ = Deployment::warnings(this, setup)
        };
        let _ =
            |this: &Deployment, setup: tokenclock::envoy::Setup| _ = Deployment::warn(this, setup);
        let _ =
            |this: &Deployment, setup: tokenclock::envoy::Setup| _ = Deployment::spec(this, setup);
    }
    fn members_of_source(it: Source) {
        let _ = it.file;
        let _ = it.setup;
        let _ = Source::load;
    }
}

mod of_testbed_generate_deployment {
    use tokenclock::generate::deployment::{Deployment, Proxy, section};

    fn members_of_deployment(it: Deployment) {
        let _ = it.backends;
        let _ = it.config;
        let _ = it.proxy;
        let _ = it.mesh;
        let _ = |path: &std::path::Path| _ = Deployment::load(path);
        let _ = |file: serde_json::Value| _ = Deployment::from_value(file);
        let _ = |this: &Deployment, setup: tokenclock::envoy::Setup| {
            _ = Deployment::config_for(this, setup)
        };
        let _ = |this: &Deployment, setup: tokenclock::envoy::Setup| {
            _ = Deployment::warnings(this, setup)
        };
        let _ =
            |this: &Deployment, setup: tokenclock::envoy::Setup| _ = Deployment::warn(this, setup);
        let _ =
            |this: &Deployment, setup: tokenclock::envoy::Setup| _ = Deployment::spec(this, setup);
    }
    fn members_of_proxy(it: Proxy) {
        let _ = it.listen;
        let _ = it.admin;
        let _ = it.module;
        let _ = it.on_failure;
    }
}

mod of_testbed_generate_envoy {
    use tokenclock::generate::envoy::{Args, run};
}

mod of_testbed_http {
    use tokenclock::http::{builder, loopback_builder};
}

mod of_testbed_mock {
    use tokenclock::mock::{Args, Backend, Counts, End, Received, Script, ms, run};

    fn backend_play_with(this: &Backend, choose: impl FnMut(&Received) -> Script + Send + 'static) {
        Backend::play_with(this, choose);
    }
    fn backend_wait_until(this: &Backend, holds: impl Fn(&Counts) -> bool) {
        Backend::wait_until(this, holds);
    }
    fn members_of_backend() {
        let _ = |name: &str, script: Script| _ = Backend::start(name, script);
        let _ = Backend::name;
        let _ = Backend::address;
        let _ = Backend::url;
        let _ = |this: &Backend, tokens: usize| _ = Backend::text(this, tokens);
        let _ = |this: &Backend, script: Script| _ = Backend::play(this, script);
        let _ = |this: &Backend, script: Script| _ = Backend::play_once(this, script);
        let _ = |this: &Backend, duration: std::time::Duration, script: Script, then: Script| {
            _ = Backend::play_for(this, duration, script, then)
        };
        let _ = Backend::stop;
        let _ = Backend::restart;
        let _ = |this: &Backend, script: Script| _ = Backend::renew(this, script);
        let _ = Backend::counts;
        let _ = Backend::requests;
        let _ = Backend::count_only;
        let _ = |this: &Backend, count: usize| _ = Backend::wait_for_ended(this, count);
    }
    fn members_of_counts(it: Counts) {
        let _ = it.requests;
        let _ = it.cancelled;
        let _ = it.in_flight;
        let _ = it.peak_in_flight;
    }
    fn members_of_end() {
        {
            use tokenclock::mock::End::{Cancelled, Completed, Reset};
        }
    }
    fn members_of_received(it: Received) {
        let _ = it.number;
        let _ = it.method;
        let _ = it.path;
        let _ = it.version;
        let _ = it.headers;
        let _ = it.body;
        let _ = it.arrived;
        let _ = it.ended;
        let _ = |this: &Received, name: &str| _ = Received::header(this, name);
        let _ = Received::json;
        let _ = Received::cancelled;
        let _ = Received::duration;
    }
    fn script_capture(path: impl AsRef<std::path::Path>, speed: f64) {
        Script::capture(path, speed);
    }
    fn script_header(this: Script, name: &str, value: impl AsRef<[u8]>) {
        Script::header(this, name, value);
    }
    fn script_text(this: Script, text: impl Into<String>) {
        Script::text(this, text);
    }
    fn script_raw(this: Script, bytes: impl Into<bytes::Bytes>) {
        Script::raw(this, bytes);
    }
    fn script_raw_in_pieces(
        this: Script,
        bytes: impl Into<bytes::Bytes>,
        size: usize,
        gap: std::time::Duration,
    ) {
        Script::raw_in_pieces(this, bytes, size, gap);
    }
    fn script_raw_for_ever(this: Script, bytes: impl Into<bytes::Bytes>, gap: std::time::Duration) {
        Script::raw_for_ever(this, bytes, gap);
    }
    fn script_body(this: Script, bytes: impl Into<bytes::Bytes>) {
        Script::body(this, bytes);
    }
    fn members_of_script() {
        let _ = Script::new;
        let _ = |tokens: usize, gap: std::time::Duration| _ = Script::healthy(tokens, gap);
        let _ = Script::silent;
        let _ = |status: u16| _ = Script::error(status);
        let _ = Script::loading;
        let _ = Script::context_length;
        let _ = |this: Script, status: u16| _ = Script::status(this, status);
        let _ = Script::headers;
        let _ = |this: Script, duration: std::time::Duration| _ = Script::wait(this, duration);
        let _ = Script::hang;
        let _ = Script::reset;
        let _ = |this: Script, name: &str, value: &str| _ = Script::trailer(this, name, value);
        let _ = Script::role;
        let _ = |this: Script, count: usize, gap: std::time::Duration| {
            _ = Script::tokens(this, count, gap)
        };
        let _ = |this: Script, count: usize, gaps: &[std::time::Duration]| {
            _ = Script::uneven_tokens(this, count, gaps)
        };
        let _ = |this: Script, count: usize, gap: std::time::Duration| {
            _ = Script::reasoning(this, count, gap)
        };
        let _ = |this: Script, count: usize, gap: std::time::Duration| {
            _ = Script::refusal(this, count, gap)
        };
        let _ = |this: Script, name: &str| _ = Script::tool_call(this, name);
        let _ = |this: Script, count: usize, gap: std::time::Duration| {
            _ = Script::tool_arguments(this, count, gap)
        };
        let _ = Script::finish;
        let _ = |this: Script, reason: &str| _ = Script::finish_reason(this, reason);
        let _ = |this: Script, input: u64, output: u64, cached: u64| {
            _ = Script::usage(this, input, output, cached)
        };
        let _ = Script::done;
        let _ = |this: Script, status: u16| _ = Script::error_event(this, status);
        let _ = Script::comment;
        let _ = |this: Script, gap: std::time::Duration| _ = Script::comments_for_ever(this, gap);
        let _ = |this: Script, body: &serde_json::Value| _ = Script::json(this, body);
    }
}

mod of_testbed_mock_gpu {
    use tokenclock::mock::gpu::{
        Competitors, Engine, Fault, Faults, Flavor, Gpu, JobId, Profile, Prompt, Stats, Token,
    };

    fn members_of_prompt(it: Prompt) {
        let _ = it.tokens;
        let _ = it.digest;
        let _ = |text: &str| _ = Prompt::new(text);
        let _ = |tokens: u32| _ = Prompt::unique(tokens);
    }
    fn members_of_competitors(it: Competitors) {
        let _ = it.count;
        let _ = it.input_tokens;
        let _ = it.output_tokens;
        let _ = Competitors::NONE;
        let _ = |count: usize| _ = Competitors::prefill(count);
        let _ = |count: usize| _ = Competitors::decode(count);
    }
    fn members_of_engine() {
        let _ = |profile: Profile| _ = Engine::new(profile);
        let _ = Engine::stats;
        let _ =
            |this: &mut Engine, now: std::time::Duration, prompt: Prompt, output_tokens: u32| {
                _ = Engine::submit(this, now, prompt, output_tokens)
            };
        let _ = |this: &mut Engine, id: JobId| _ = Engine::cancel(this, id);
        let _ = |this: &mut Engine, competitors: Competitors| {
            _ = Engine::set_competitors(this, competitors)
        };
        let _ = |this: &mut Engine, frozen: bool| _ = Engine::set_frozen(this, frozen);
        let _ = |this: &mut Engine, now: std::time::Duration| _ = Engine::restart(this, now);
        let _ = |this: &Engine, now: std::time::Duration| _ = Engine::next_wake(this, now);
        let _ = |this: &mut Engine, now: std::time::Duration| _ = Engine::advance(this, now);
    }
    fn members_of_stats(it: Stats) {
        let _ = it.requests;
        let _ = it.completed;
        let _ = it.abandoned;
        let _ = it.running;
        let _ = it.queued;
        let _ = it.input_tokens;
        let _ = it.cached_tokens;
        let _ = it.output_tokens;
        let _ = it.busy_ms;
        let _ = it.useful_ms;
        let _ = it.wasted_ms;
    }
    fn members_of_token(it: Token) {
        let _ = it.job;
        let _ = it.at;
        let _ = it.last;
        let _ = it.cached_tokens;
        let _ = it.queue_time;
        let _ = it.prefill_time;
    }
    fn members_of_fault() {
        {
            use tokenclock::mock::gpu::Fault::{
                ErrorEvent, Freeze, KeepAlive, None, Reset, Silent, Stall, Status, Truncate,
            };
        }
        let _ = |this: Fault, share: f64| _ = Fault::for_share(this, share);
    }
    fn members_of_faults(it: Faults) {
        let _ = it.fault;
        let _ = it.share;
    }
    fn members_of_flavor() {
        {
            use tokenclock::mock::gpu::Flavor::{LlamaCpp, Vllm};
        }
    }
    fn members_of_profile(it: Profile) {
        let _ = it.flavor;
        let _ = it.model;
        let _ = it.slots;
        let _ = it.token_gap;
        let _ = it.batch_exponent;
        let _ = it.prefill_per_1k;
        let _ = it.prefill_chunk;
        let _ = it.cache_tokens;
        let _ = it.context_tokens;
        let _ = it.load_time;
        let _ = it.unload_after;
        let _ = it.reports_prefill;
        let _ = it.seed;
        let _ = Profile::vllm;
        let _ = Profile::llama_cpp;
        let _ = |flavor: Flavor| _ = Profile::of(flavor);
    }
    fn gpu_set_fault(this: &Gpu, faults: impl Into<Faults>) {
        Gpu::set_fault(this, faults);
    }
    fn members_of_gpu() {
        let _ = |profile: Profile| _ = Gpu::start(profile);
        let _ =
            |address: std::net::SocketAddr, profile: Profile| _ = Gpu::start_on(address, profile);
        let _ = Gpu::address;
        let _ = Gpu::url;
        let _ = |this: &Gpu, competitors: Competitors| _ = Gpu::set_competitors(this, competitors);
        let _ = Gpu::restart;
        let _ = Gpu::stats;
    }
}

mod of_testbed_probe {
    use tokenclock::probe::{Args, run};
}

mod of_testbed_report {
    use tokenclock::report::{Args, run};
}

mod of_testbed_report_attempt {
    use tokenclock::report::attempt::{Attempt, FEWEST_PACED_TOKENS, LOADED_CV, STABLE_CV, Stage};

    fn attempt_ending<T: Attempt>(this: &T) {
        Attempt::ending(this);
    }
    fn attempt_ended<T: Attempt>(this: &T, outcome: tokenclock_core::names::Outcome) {
        Attempt::ended(this, outcome);
    }
    fn attempt_timed_out<T: Attempt>(this: &T) {
        Attempt::timed_out(this);
    }
    fn attempt_retried<T: Attempt>(this: &T) {
        Attempt::retried(this);
    }
    fn attempt_served_model<T: Attempt>(this: &T) {
        Attempt::served_model(this);
    }
    fn attempt_uncached_tokens<T: Attempt>(this: &T) {
        Attempt::uncached_tokens(this);
    }
    fn attempt_before_dispatch_ms<T: Attempt>(this: &T) {
        Attempt::before_dispatch_ms(this);
    }
    fn attempt_call_first_token_ms<T: Attempt>(this: &T) {
        Attempt::call_first_token_ms(this);
    }
    fn attempt_call_ms<T: Attempt>(this: &T) {
        Attempt::call_ms(this);
    }
    fn attempt_was_buffered<T: Attempt>(this: &T) {
        Attempt::was_buffered(this);
    }
    fn members_of_stage() {
        {
            use tokenclock::report::attempt::Stage::{
                BackendQueue, Backoff, EarlierAttempts, FirstToken, ModelLoad, Prefill, Queue,
                Stream, Unanswered,
            };
        }
        let _ = Stage::ALL;
        let _ = Stage::name;
        let _ = |this: Stage, t: &tokenclock_core::timeline::Timeline| _ = Stage::of(this, t);
        let _ = Stage::is_part_of_first_token;
        let _ = |t: &tokenclock_core::timeline::Timeline| _ = Stage::split(t);
    }
}

mod of_testbed_report_baseline {
    use tokenclock::report::baseline::{Comparison, Timing, Verdict};

    fn members_of_verdict() {
        {
            use tokenclock::report::baseline::Verdict::{
                Better, LessWork, Mixed, NotComparable, Unchanged, Worse,
            };
        }
    }
    fn members_of_timing(it: Timing) {
        let _ = it.name;
        let _ = it.p50_ms;
        let _ = it.p95_ms;
        let _ = it.p99_ms;
    }
    fn members_of_comparison(it: Comparison) {
        let _ = it.verdict;
        let _ = it.reasons;
        let _ = it.timings;
        let _ = it.completed_share;
        let _ = it.completed_per_minute;
        let _ = it.output_tokens_per_minute;
        let _ = it.output_tokens_per_call;
        let _ = it.timeout_share;
        let _ = it.retry_share;
        let _ = |before: &tokenclock::report::log::Log, after: &tokenclock::report::log::Log| {
            _ = Comparison::of(before, after)
        };
        let _ = |this: &Comparison,
                 before: &tokenclock::report::log::Log,
                 after: &tokenclock::report::log::Log,
                 most: usize| _ = Comparison::blocks(this, before, after, most);
    }
}

mod of_testbed_report_cohort {
    use tokenclock::report::cohort::{Cohort, Dimension, Groups, OTHERS, UNOBSERVED, kind_of_work};

    fn members_of_dimension() {
        {
            use tokenclock::report::cohort::Dimension::{
                Backend, Cache, ColdStart, InputSize, Model, Region, Streaming, Tenant,
            };
        }
        let _ = Dimension::ALL;
        let _ = Dimension::name;
        let _ =
            |this: Dimension, t: &tokenclock_core::timeline::Timeline| _ = Dimension::of(this, t);
        let _ = |this: Dimension, value: &str| _ = Dimension::rank(this, value);
    }
    fn members_of_cohort(it: Cohort) {
        let _ = it.attempts;
        let _ = it.calls;
        let _ = it.completed;
        let _ = it.completed_output_tokens;
        let _ = it.timeouts;
        let _ = it.first_token_ms;
        let _ = it.duration_ms;
        let _ = it.gap_mean_ms;
        let _ = it.gap_cv;
        let _ =
            |this: &mut Cohort, t: &tokenclock_core::timeline::Timeline| _ = Cohort::add(this, t);
        let _ = Cohort::retries;
    }
    fn groups_update<T: Default>(this: &mut Groups<T>, name: &str, change: impl FnOnce(&mut T)) {
        <Groups<T>>::update(this, name, change);
    }
    fn members_of_groups<T>(it: Groups<T>) {
        let _ = it.0;
    }
}

mod of_testbed_report_diagnosis {
    use tokenclock::report::diagnosis::{
        Blame, Cause, Certainty, Diagnosis, Examiner, Finding, Segment,
    };

    fn members_of_blame(it: Blame) {
        let _ = it.cause;
        let _ = it.lost_ms;
    }
    fn members_of_cause() {
        {
            use tokenclock::report::diagnosis::Cause::{
                BackendQueue, Buffering, ColdStart, DecodeContention, Failures, FilterQueue,
                LateFirstToken, LongOutputs, LongPrompts, PrefillContention, Retries, SlowPrefill,
                SlowTokens, SlowWholeCall, Stalls,
            };
        }
        let _ = Cause::title;
        let _ = Cause::next_check;
    }
    fn members_of_certainty() {
        {
            use tokenclock::report::diagnosis::Certainty::{Inferred, Measured, Undecidable};
        }
    }
    fn members_of_finding(it: Finding) {
        let _ = it.cause;
        let _ = it.certainty;
        let _ = it.attempts;
        let _ = it.share_of_attempts;
        let _ = it.share_of_time;
        let _ = it.evidence;
        let _ = it.concentrated_in;
        let _ = it.period;
        let _ = it.example;
        let _ = it.next_check;
    }
    fn members_of_segment(it: Segment) {
        let _ = it.dimension;
        let _ = it.value;
        let _ = it.share;
        let _ = it.share_elsewhere;
    }
    fn members_of_diagnosis(it: Diagnosis) {
        let _ = it.findings;
        let _ = it.cannot_tell;
    }
    fn members_of_examiner() {
        let _ = |log: &tokenclock::report::log::Log,
                 baseline: Option<&tokenclock::report::log::Log>| {
            _ = Examiner::new(log, baseline)
        };
        let _ = |this: &Examiner, attempt: &tokenclock_core::timeline::Timeline| {
            _ = Examiner::blame(this, attempt)
        };
        let _ = Examiner::diagnose;
    }
}

mod of_testbed_report_format {
    use tokenclock::report::format::{
        count, counted, cv, date, name, observed_time, percent, printable, share, time,
    };
}

mod of_testbed_report_log {
    use tokenclock::report::log::{Log, SAMPLE_SIZE};

    fn members_of_log(it: Log) {
        let _ = it.all;
        let _ = it.stages;
        let _ = it.segments;
        let _ = it.kinds_of_work;
        let _ = it.outcomes;
        let _ = it.would_have;
        let _ = it.slowest;
        let _ = it.sample;
        let _ = |this: &mut Log, t: tokenclock_core::timeline::Timeline| _ = Log::add(this, t);
        let _ = Log::end_file;
        let _ = Log::span;
        let _ = Log::covered_ms;
        let _ = Log::sample_weight;
        let _ = Log::is_sampled;
        let _ = |this: &Log, stage: tokenclock::report::attempt::Stage| _ = Log::stage(this, stage);
    }
}

mod of_testbed_report_read {
    use tokenclock::report::read::{Reader, Tally, open};

    fn members_of_tally(it: Tally) {
        let _ = it.timelines;
        let _ = it.other_lines;
        let _ = it.damaged;
        let _ = it.repeats;
        let _ = it.problems;
    }
    fn reader_read(
        this: &mut Reader,
        path: &std::path::Path,
        sink: impl FnMut(tokenclock_core::timeline::Timeline),
    ) {
        Reader::read(this, path, sink);
    }
    fn members_of_reader(it: Reader) {
        let _ = it.tally;
    }
}

mod of_testbed_report_render {
    use tokenclock::report::render::{Block, Plot, Waterfall, plots};

    fn members_of_plot(it: Plot) {
        let _ = it.title;
        let _ = it.svg;
        let _ = it.key;
    }
    fn members_of_waterfall(it: Waterfall) {
        let _ = it.title;
        let _ = it.rows;
        let _ = Waterfall::of;
        let _ = |waterfalls: &[Waterfall]| _ = Waterfall::axis_ms(waterfalls);
        let _ = |waterfalls: &[Waterfall]| _ = Waterfall::stages(waterfalls);
    }
    fn block_table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
        Block::table(header, rows);
    }
    fn members_of_block() {
        {
            use tokenclock::report::render::Block::{
                Card, Heading, List, Plots, Table, Text, Waterfalls,
            };
        }
        let _ = |text: &str| _ = Block::heading(text);
    }
}

mod of_testbed_report_render_html {
    use tokenclock::report::render::html::{DOCTYPE, render};
}

mod of_testbed_report_render_terminal {
    use tokenclock::report::render::terminal::{print, render};
}

mod of_testbed_report_stats {
    use tokenclock::report::stats::{
        Distribution, Line, mean, median, quantile, weighted_quantile,
    };

    fn members_of_distribution() {
        let _ = |this: &mut Distribution, value: Option<f64>| _ = Distribution::add(this, value);
        let _ = Distribution::count;
        let _ = Distribution::sum;
        let _ = |this: &Distribution, q: f64| _ = Distribution::quantile(this, q);
    }
    fn members_of_line(it: Line) {
        let _ = it.base_ms;
        let _ = it.ms_per_1k_input;
        let _ = |points: &[(f64, f64)], q: f64| _ = Line::fit(points, q);
        let _ = |this: Line, tokens: f64| _ = Line::at(this, tokens);
    }
}

mod of_testbed_report_summary {
    use tokenclock::report::summary::{
        card, diagnosis, outcomes, segments, skipped, slowest, source, stages,
    };
}

mod of_testbed_status {
    use tokenclock::status::{Args, run};
}

mod of_testbed_up {
    use tokenclock::up::{Args, run};
}
