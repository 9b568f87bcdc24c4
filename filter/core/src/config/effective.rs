//! The settings in force, with every default and override spelt out.

use core::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::values::{AUTO, NO_DIALECT, OFF};
use super::{Backend, BackendId, Config, HedgeAfter, Rule, show_duration, show_size};

pub(super) fn span<S: Serializer>(span: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&show_duration(*span))
}

pub(super) fn span_if_any<S: Serializer>(
    span: &Option<Duration>,
    to: S,
) -> Result<S::Ok, S::Error> {
    span.map(show_duration).serialize(to)
}

pub(super) fn size<S: Serializer>(bytes: &usize, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&show_size(*bytes))
}

impl Config {
    /// The top-level settings, and under `rules` those of each rule, ending with `default`.
    pub fn effective(&self) -> Value {
        let backends = self.backends.iter().map(|it| (it.name.clone(), self.backend(it)));
        let paths = self.mapped_paths.iter().map(|(path, dialect)| {
            json!({ "match": path, "dialect": dialect.map_or(NO_DIALECT, |it| it.as_str()) })
        });
        json!({
            "buffer_limit": show_size(self.buffer_limit),
            "max_request_size": self.max_request_size.map(show_size),
            "models": self.models,
            "paths": paths.collect::<Value>(),
            "region": self.region,
            "status_path": self.status_path,
            "log": {
                "timelines": self.log_timelines,
                "sample_percent": self.log_sample_percent,
                "spans": self.log_spans,
            },
            "retry": { "mark_status": self.mark_status },
            "admission": { "tenant_header": self.tenant_header },
            "backends": backends.collect::<Map<_, _>>(),
            "rules": self.rules.iter().map(|rule| self.rule(rule)).collect::<Value>(),
        })
    }

    fn backend(&self, backend: &Backend) -> Value {
        json!({
            "max_concurrent": backend.max_concurrent,
            "max_concurrent_per_replica": backend.max_concurrent_per_replica,
            "model": backend.model,
            "first_token": backend.first_token.map(show_duration),
            "cold_after": backend.cold_after.map(show_duration),
            "refused_means_loading": backend.refused_means_loading,
            "max_observed_cv": backend.max_observed_cv,
            "apis": backend.apis,
            "classes": backend.classes,
            "own_key": backend.own_key,
            "cap_field": backend.cap_field,
            "continuation": backend.continuation,
            "drain": backend.drain,
            "cluster": backend.cluster.as_ref().unwrap_or(&backend.name),
            "region": backend.region.as_ref().or(self.region.as_ref()),
        })
    }

    fn rule(&self, rule: &Rule) -> Value {
        let names = |ids: &[BackendId]| -> Value {
            ids.iter().filter_map(|&id| self.backends.get(id)).map(|it| &*it.name).collect()
        };
        let mut routing = json!(rule.routing);
        if let Some(routing) = routing.as_object_mut() {
            routing.insert("prefer".into(), names(&rule.routing.prefer));
            routing.insert("fallback".into(), names(&rule.routing.fallback));
        }
        let matches = &rule.matches;
        let headers = matches.headers.iter().map(|(name, value)| (name.clone(), json!(value)));
        let conditions = [
            ("model", json!(matches.model)),
            ("path", json!(matches.path)),
            ("host", json!(matches.host)),
            ("class", json!(matches.class)),
            ("headers", json!(Some(headers.collect::<Map<_, _>>()).filter(|it| !it.is_empty()))),
        ];
        let hedge_after = match rule.hedge.after {
            HedgeAfter::Off => OFF.into(),
            HedgeAfter::Auto => AUTO.into(),
            HedgeAfter::Fixed(after) => show_duration(after),
        };
        json!({
            "name": rule.name,
            "match": conditions.into_iter().filter(|(_, it)| !it.is_null()).collect::<Value>(),
            "mode": rule.mode,
            "enforce_percent": rule.enforce_percent,
            "max_output_tokens": rule.max_output_tokens,
            "error_events": rule.error_events,
            "keep_alive": rule.keep_alive.map_or(OFF.into(), show_duration),
            "max_answer_size": show_size(rule.max_answer_size),
            "routing": routing,
            "deadlines": rule.deadlines,
            "retry": rule.retry,
            "hedge": { "after": hedge_after, "budget_ratio": rule.hedge.budget_ratio },
            "admission": rule.admission,
        })
    }
}
