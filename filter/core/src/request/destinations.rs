//! The backends that one request may go to: its rule's, as the caller's directive arranges them.

use serde::Deserialize;

use crate::config::{Backend, BackendId, Config, Rule};
use crate::headers::label;
use crate::names::header;
use crate::store::keys::{BackendKey, ReplicaKey};
use crate::store::makers::Maker;

const LONGEST_DIRECTIVE: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Destinations {
    prefer: Vec<BackendId>,
    fallback: Vec<BackendId>,
    /// Its rule routes, even if none of the backends takes it.
    are_routed: bool,
    max_cv: Option<f64>,
    /// The request refers to what one backend has made, and perhaps one replica.
    is_pinned: bool,
    maker: Option<ReplicaKey>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Directive {
    prefer: Option<Vec<String>>,
    fallback: Option<Vec<String>>,
    max_observed_cv: Option<f64>,
    routing: Option<Box<Directive>>,
}

impl Destinations {
    /// The rule's backends, as the caller's directive rearranges them where that is allowed.
    pub fn new(config: &Config, rule: &Rule, directive: Option<&[u8]>) -> Result<Self, String> {
        let routing = &rule.routing;
        let own = Self {
            prefer: routing.prefer.clone(),
            fallback: routing.fallback.clone(),
            are_routed: !routing.prefer.is_empty(),
            ..Self::default()
        };
        match directive {
            Some(json) if routing.allow_client_directive => {
                own.directed(config, json).map_err(|why| format!("{}: {why}", header::ROUTING))
            }
            _ => Ok(own),
        }
    }

    /// Whether the filter chooses the backend. If not, Envoy's route does.
    pub fn are_routed(&self) -> bool {
        self.are_routed
    }

    pub fn keep(&mut self, config: &Config, keeps: impl Fn(&Backend) -> bool) {
        let keeps = |id: &BackendId| config.backends.get(*id).is_some_and(&keeps);
        self.prefer.retain(keeps);
        self.fallback.retain(keeps);
    }

    /// Whether it is routed, and no backend is left for it.
    pub fn are_none(&self, config: &Config) -> bool {
        let serves =
            |id| config.backends.get(id).is_some_and(|it: &Backend| !it.drain || self.is_pinned);
        self.are_routed && !self.all().any(serves)
    }

    /// Leaves only the maker, or if that is not one of them the first backend that is in service.
    pub fn pin(&mut self, config: &Config, maker: Option<Maker>) {
        let backends = || self.all().filter_map(|id| Some((id, config.backends.get(id)?)));
        let made = backends()
            .find(|(_, it)| maker.is_some_and(|by| by.backend == BackendKey::of(&it.name)));
        let only =
            made.or_else(|| backends().find(|(_, backend)| !backend.drain)).map(|(id, _)| id);
        (self.prefer, self.fallback) = (only.into_iter().collect(), Vec::new());
        (self.is_pinned, self.maker) = (true, maker.and_then(|maker| maker.replica));
    }

    pub fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    pub fn maker(&self) -> Option<ReplicaKey> {
        self.maker
    }

    pub fn prefers_several(&self) -> bool {
        self.prefer.len() > 1
    }

    pub fn prefers(&self, id: BackendId) -> bool {
        self.prefer.contains(&id)
    }

    pub fn is_fallback(&self, id: BackendId) -> bool {
        self.fallback.contains(&id)
    }

    /// The caller's own CV limit.
    pub fn max_cv(&self) -> Option<f64> {
        self.max_cv
    }

    /// The preferred backends, then the fallbacks.
    pub fn all(&self) -> impl Iterator<Item = BackendId> + '_ {
        self.prefer.iter().chain(&self.fallback).copied()
    }

    fn directed(self, config: &Config, json: &[u8]) -> Result<Self, String> {
        if json.len() > LONGEST_DIRECTIVE || !json.trim_ascii().starts_with(b"{") {
            return Err("expected a JSON object of at most 4 KiB".into());
        }
        let directive = match serde_json::from_slice(json).map_err(|error| error.to_string())? {
            Directive {
                routing: Some(inner),
                prefer: None,
                fallback: None,
                max_observed_cv: None,
            } => *inner,
            bare => bare,
        };
        if directive.routing.is_some() {
            return Err("expected the keys either bare or inside one `routing`".into());
        }
        if directive.max_observed_cv.is_some_and(|cv| cv <= 0.0) {
            return Err("expected `max_observed_cv` to be more than 0".into());
        }
        let id = |name: &String| {
            let id = config.backend_named(name).filter(|id| self.all().any(|own| own == *id));
            id.ok_or_else(|| format!("`{}` is not a backend of this route", label(name.as_bytes())))
        };
        let ids = |names: Option<Vec<String>>| {
            names.map(|names| names.iter().map(id).collect::<Result<Vec<_>, _>>()).transpose()
        };
        let (prefer, fallback) = (ids(directive.prefer)?, ids(directive.fallback)?);
        let prefer = prefer.unwrap_or_else(|| self.prefer.clone());
        let mut fallback = fallback.unwrap_or_else(|| self.all().collect());
        fallback.retain(|id| !prefer.contains(id));
        let directed = Self { prefer, fallback, max_cv: directive.max_observed_cv, ..self };
        let serves = |id| config.backends.get(id).is_some_and(|it: &Backend| !it.drain);
        let routes = !self.prefer.is_empty();
        if routes && (directed.prefer.is_empty() || !directed.all().any(serves)) {
            return Err("expected `prefer` to name a backend that is in service".into());
        }
        Ok(directed)
    }
}
