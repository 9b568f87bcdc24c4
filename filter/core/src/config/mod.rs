//! The configuration: read as people type it, checked as a whole, and resolved into rules.

mod effective;
mod error;
mod pattern;
mod resolve;
mod rule;
mod values;
mod warnings;
mod written;

pub use error::ConfigError;
pub use pattern::Pattern;
pub(crate) use rule::USUAL_HOLD;
pub use rule::{Admission, Deadlines, Hedge, HedgeAfter, Match, Retry, Routing, Rule};
pub use values::{EMBEDDINGS, RERANK, is_name, parse_duration, show_duration, show_size};
pub use written::{Affinity, LoadSignal, LogTimelines, WhenObserving};

use core::time::Duration;

use crate::names::{Class, Continuation, Mode};
use crate::wire::{Api, Dialect};

/// A backend's place in [`Config::backends`].
pub type BackendId = usize;

/// A checked configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub backends: Vec<Backend>,
    /// In order of precedence. The last is `default`, which matches everything.
    pub rules: Vec<std::sync::Arc<Rule>>,
    /// The user's own paths, in order. `None` says that a path is no LLM call.
    pub mapped_paths: Vec<(Pattern, Option<Api>)>,
    /// Those of them that have a dialect of release 0.1.0, for programs written against it.
    pub paths: Vec<(Pattern, Dialect)>,
    pub buffer_limit: usize,
    /// Without it, a request is held within `buffer_limit`, and a larger one is routed unread.
    pub max_request_size: Option<usize>,
    pub models: Vec<String>,
    pub mark_status: Option<u16>,
    pub tenant_header: Option<String>,
    /// By its name, that header may hold a credential.
    pub tenant_is_secret: bool,
    pub region: Option<String>,
    pub status_path: Option<String>,
    pub log_timelines: LogTimelines,
    pub log_sample_percent: f64,
    pub log_spans: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backend {
    pub name: String,
    pub max_concurrent: Option<u32>,
    pub max_concurrent_per_replica: Option<u32>,
    pub model: Option<String>,
    pub first_token: Option<Duration>,
    pub cold_after: Option<Duration>,
    pub refused_means_loading: bool,
    pub max_observed_cv: Option<f64>,
    /// Dialects' names, [`EMBEDDINGS`] and [`RERANK`]. `None` is all, here and below.
    pub apis: Option<Vec<&'static str>>,
    pub classes: Option<Vec<Class>>,
    pub own_key: bool,
    pub cap_field: Option<String>,
    pub continuation: Option<Continuation>,
    pub drain: bool,
    pub cluster: Option<String>,
    pub region: Option<String>,
}

impl Backend {
    pub fn takes(&self, api: &str, class: Class) -> bool {
        self.apis.as_ref().is_none_or(|apis| apis.contains(&api))
            && self.classes.as_ref().is_none_or(|classes| classes.contains(&class))
    }
}

impl Config {
    /// Reads JSON. No bytes at all are the default configuration.
    pub fn parse(json: &[u8]) -> Result<Self, ConfigError> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json).trim_ascii();
        if json.is_empty() || json == b"null" {
            return resolve::config(written::Config::default());
        }
        let mut reader = serde_json::Deserializer::from_slice(json);
        let written = serde_path_to_error::deserialize::<_, values::Object<_>>(&mut reader)
            .map_err(|error| ConfigError::from_json(error.path().to_string(), error.inner()))?;
        reader.end().map_err(|error| ConfigError::from_json(String::new(), &error))?;
        resolve::config(written.0)
    }

    /// What is valid, but will probably not do what its author wants.
    pub fn warnings(&self) -> Vec<String> {
        warnings::all(self)
    }

    /// Whether a front hop retries for the filter, so that its headers can be trusted.
    pub fn has_front_hop(&self) -> bool {
        self.rules.iter().any(|rule| rule.retry.max_attempts > 1)
    }

    /// Whether it asks for a hedge or a continuation, which only the relay can make.
    pub fn needs_relay(&self) -> bool {
        let continues = self.backends.iter().any(|backend| backend.continuation.is_some());
        let needs = |rule: &Rule| {
            rule.hedge.after != HedgeAfter::Off || (continues && rule.retry.continuation)
        };
        self.rules.iter().any(|rule| needs(rule))
    }

    /// The whole seconds for which a client may hear nothing. `None` if some calls are only observed,
    /// and so have no limit.
    pub fn longest_silence(&self) -> Option<u64> {
        let limit = |rule: &Rule| {
            let is_enforced = rule.mode == Mode::Enforce && rule.enforce_percent >= 100.0;
            is_enforced.then(|| rule.deadlines.total.as_secs() + 2)
        };
        self.rules.iter().try_fold(0, |longest, rule| Some(limit(rule)?.max(longest)))
    }

    /// The settings that need held headers, which the drop-in set-up cannot honour in full.
    pub fn needs_held_headers(&self) -> Vec<String> {
        let Some((default, rules)) = self.rules.split_last() else { return Vec::new() };
        let by_model = rules.iter().enumerate().filter(|(_, rule)| rule.matches.model.is_some());
        let mut keys = Vec::new();
        for (index, rule) in by_model {
            let differing = [
                (
                    "mode",
                    (rule.mode, rule.enforce_percent) != (default.mode, default.enforce_percent),
                ),
                ("routing", rule.routing != default.routing),
                ("admission", rule.admission != default.admission),
                ("deadlines.queue", rule.deadlines.queue != default.deadlines.queue),
            ];
            let differing = differing.into_iter().filter(|(_, differs)| *differs);
            keys.extend(differing.map(|(key, _)| format!("rules[{index}].{key}")));
        }
        keys.extend(self.has_front_hop().then(|| "retry.max_attempts".into()));
        keys
    }

    /// Whether a call's model decides where it goes, or is replaced on the way.
    pub fn goes_by_model(&self) -> bool {
        let usual = self.rules.last().map(|rule| &**rule);
        let routes = |rule: &Rule| usual.is_some_and(|usual| rule.routes_apart_from(usual));
        self.backends.iter().any(|backend| backend.model.is_some())
            || self.rules.iter().any(|rule| rule.names_its_calls() && routes(rule))
    }

    /// Whether some rule names replicas to Envoy.
    pub fn steers_replicas(&self) -> bool {
        self.rules.iter().any(|rule| rule.routing.steer_replicas)
    }

    pub fn backend_named(&self, name: &str) -> Option<BackendId> {
        self.backends.iter().position(|backend| backend.name == name)
    }
}

/// The JSON Schema of the configuration.
#[cfg(feature = "schema")]
pub fn schema() -> schemars::Schema {
    schemars::schema_for!(written::Config)
}
