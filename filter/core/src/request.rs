//! What a request's headers say: whether it is an LLM call, and what its caller asks of the filter.

use core::time::Duration;
use std::sync::Arc;

use serde::Deserialize;

use crate::config::{BackendId, Config, Match, Rule, parse_duration};
use crate::headers::{Headers, label};
use crate::names::{Class, header};
use crate::shared::{Key, key_of};
use crate::time::from_ms;
use crate::wire::Operation;

/// Without a tenant, these tell one client from another.
const CREDENTIALS: [&str; 4] = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];

const LONGEST_DIRECTIVE: usize = 4096;

pub struct Request {
    pub endpoint: Operation,
    pub class: Class,
    pub tenant: Option<Key>,
    /// Who sent it, as far as headers tell.
    pub source: u32,
    pub budget: Option<Duration>,
    /// How long the client's library waits for a byte, where it says so.
    pub read_timeout: Option<Duration>,
    /// Why one of the filter's own headers is malformed.
    pub complaint: Option<String>,
    pub directive: Option<Vec<u8>>,
    /// Kept only when it names the model, which a backend may replace.
    pub path: Option<String>,
    pub accepts_compression: bool,
    /// The rules that the headers leave possible. The last needs no model to match.
    rules: Vec<Arc<Rule>>,
}

/// What a front hop stamps on each attempt of a call.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub call: Key,
    pub attempt: u32,
    pub start_unix_ms: Option<u64>,
}

impl Request {
    /// `None` for anything but an LLM call.
    pub fn read(config: &Config, headers: &Headers) -> Option<Self> {
        let (method, full_path) = (headers.text(":method")?, headers.get(":path")?);
        let full_path = String::from_utf8_lossy(full_path);
        let mapped = config.paths.iter().find(|(path, _)| path.matches(headers.path()));
        let endpoint = match (mapped, Operation::recognise(method, &full_path)) {
            (Some((_, dialect)), Some(known)) if known.dialect == (*dialect).into() => known,
            (Some((_, dialect)), _) if method == "POST" => Operation::of((*dialect).into()),
            (_, known) => known?,
        };

        let mut complaint = None;
        let class =
            own(headers, header::CLASS, "`interactive` or `batch`", &mut complaint, |text| {
                Class::parse(&text.to_ascii_lowercase())
            });
        let class = class.unwrap_or(Class::Interactive);
        let expected = "a duration with a unit, such as `8s`";
        let budget = own(headers, header::BUDGET, expected, &mut complaint, parse_duration);

        let mut rules = Vec::new();
        for rule in config.rules.iter().filter(|rule| allows(&rule.matches, headers, class)) {
            rules.push(rule.clone());
            if rule.matches.model.is_none() {
                break;
            }
        }
        let tenant = config.tenant_header.as_ref().and_then(|name| headers.get(name)).map(key_of);
        let credential = || CREDENTIALS.iter().find_map(|name| headers.get(name)).map(key_of);
        let read_timeout = headers.decimal("x-stainless-read-timeout");
        Some(Self {
            path: endpoint.model.is_some().then(|| full_path.into_owned()),
            endpoint,
            class,
            tenant,
            source: tenant.or_else(credential).unwrap_or(0) as u32,
            budget,
            read_timeout: read_timeout.filter(|&it| it > 0.0).map(|it| from_ms(it * 1e3)),
            complaint,
            directive: headers.get(header::ROUTING).map(Vec::from),
            accepts_compression: headers.text("accept-encoding").is_some_and(|it| it != "identity"),
            rules,
        })
    }

    pub fn possible_rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(|rule| &**rule)
    }

    /// The first rule that matches. While the model is unknown, rules by model do not.
    pub fn rule(&self, model: Option<&str>) -> Option<&Arc<Rule>> {
        self.rules.iter().find(|rule| match (&rule.matches.model, model) {
            (None, _) => true,
            (Some(pattern), model) => model.is_some_and(|model| pattern.matches(model.as_bytes())),
        })
    }
}

/// Reads one of the filter's own headers.
fn own<T>(
    headers: &Headers,
    name: &str,
    expected: &str,
    complaint: &mut Option<String>,
    parse: impl Fn(&str) -> Option<T>,
) -> Option<T> {
    let value = headers.get(name)?;
    let repeats = headers.all(name).all(|other| other == value);
    let parsed = headers.text(name).and_then(parse).filter(|_| repeats);
    if parsed.is_none() {
        let found = if repeats { format!("`{}`", label(value)) } else { "several values".into() };
        *complaint = Some(format!("{name}: found {found}, expected {expected}"));
    }
    parsed
}

/// Whether everything but the model matches.
fn allows(matches: &Match, headers: &Headers, class: Class) -> bool {
    let host = |pattern: &crate::config::Pattern| {
        let host = headers.text(":authority").unwrap_or("").to_ascii_lowercase();
        let bare = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
        pattern.matches(host.as_bytes()) || bare.is_some_and(|it| pattern.matches(it.0.as_bytes()))
    };
    matches.class.is_none_or(|wanted| wanted == class)
        && matches.path.as_ref().is_none_or(|path| path.matches(headers.path()))
        && matches.host.as_ref().is_none_or(host)
        && matches.headers.iter().all(|(name, value)| headers.all(name).any(|it| value.matches(it)))
}

impl Stamp {
    pub fn read(headers: &Headers) -> Option<Self> {
        Some(Self {
            call: key_of(headers.get(header::CALL)?),
            attempt: headers.number(header::ENVOY_ATTEMPT_COUNT).filter(|&count| count > 0)?,
            start_unix_ms: headers.number(header::START),
        })
    }
}

/// The tenant's name for a timeline. Where the header may be a credential, a digest stands for it.
pub fn tenant_label(config: &Config, headers: &Headers) -> Option<String> {
    let value = headers.get(config.tenant_header.as_ref()?)?;
    Some(match config.tenant_is_secret {
        true => format!("digest-{:08x}", key_of(value) >> 32),
        false => label(value),
    })
}

/// The id of the trace that a request belongs to, from W3C or B3 headers.
pub fn trace_id(headers: &Headers) -> Option<String> {
    let id = (headers.text("traceparent").and_then(|value| value.split('-').nth(1)))
        .or_else(|| headers.text("x-b3-traceid"))
        .or_else(|| headers.text("b3")?.split('-').next())?;
    let valid = matches!(id.len(), 16 | 32) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    valid.then(|| id.into())
}

/// The backends that one request may go to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Destinations {
    pub prefer: Vec<BackendId>,
    pub fallback: Vec<BackendId>,
    /// The caller's own CV limit.
    pub max_cv: Option<f64>,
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
            max_cv: None,
        };
        match directive.filter(|_| routing.allow_client_directive) {
            Some(json) => {
                own.directed(config, json).map_err(|why| format!("{}: {why}", header::ROUTING))
            }
            None => Ok(own),
        }
    }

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
        let directed = Self { prefer, fallback, max_cv: directive.max_observed_cv };
        let serves =
            |id| config.backends.get(id).is_some_and(|it: &crate::config::Backend| !it.drain);
        let routes = !self.prefer.is_empty();
        if routes && (directed.prefer.is_empty() || !directed.all().any(serves)) {
            return Err("expected `prefer` to name a backend that is in service".into());
        }
        Ok(directed)
    }
}
