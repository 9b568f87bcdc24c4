//! From what is written to what applies: defaults, ranges, and checks that span keys.

mod rules;

use core::ops::RangeInclusive;
use core::time::Duration;

use super::values::{Count, Number, Object, Span, is_name};
use super::{Backend, Config, ConfigError, Pattern, written};
use crate::wire::{Api, Dialect};

type Result<T> = core::result::Result<T, ConfigError>;

/// Backends and rules label metrics, which Envoy can never delete.
const MOST_NAMES: usize = 256;

/// The path of an object in the configuration, empty or ending in a dot.
#[derive(Default)]
struct At(String);

impl At {
    fn inside(&self, key: &str) -> Self {
        Self(format!("{}{key}.", self.0))
    }

    fn require(&self, key: &str, holds: bool, message: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.error(key, message)) }
    }

    fn error(&self, key: &str, message: &str) -> ConfigError {
        ConfigError::new(format!("{}{key}", self.0), message)
    }

    fn number(&self, key: &str, given: Option<Number>, range: Range) -> Result<Option<f64>> {
        match given {
            Some(Number(number)) if !range.0.contains(&number) => {
                Err(self.error(key, &format!("found {number}, expected {}", range.1)))
            }
            _ => Ok(given.map(|number| number.0)),
        }
    }

    fn count(&self, key: &str, given: Option<Count>, range: Range) -> Result<Option<u32>> {
        self.number(key, given.map(|count| Number(count.0.into())), range)?;
        Ok(given.map(|count| count.0))
    }

    fn span(&self, key: &str, given: Option<Span>) -> Result<Option<Duration>> {
        let long_enough = given.is_none_or(|span| span.0 >= Duration::from_millis(1));
        self.require(key, long_enough, "expected at least 1ms")?;
        Ok(given.map(|span| span.0))
    }

    fn name(&self, key: &str, name: &str) -> Result<()> {
        self.require(key, is_name(name), "expected a name of 1 to 128 letters, digits and -_.|:/")
    }

    fn header_name(&self, key: &str, name: &str) -> Result<String> {
        let valid = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
        self.require(key, !name.is_empty() && name.bytes().all(valid), "expected a header name")?;
        Ok(name.to_ascii_lowercase())
    }

    fn path(&self, key: &str, path: &str) -> Result<()> {
        let valid = path.starts_with(['/', '*']) && !path.contains('?');
        self.require(key, valid, "expected a path that starts with / and has no query")
    }
}

/// The values that a key takes, and how to say so.
struct Range(RangeInclusive<f64>, &'static str);

const PERCENT: Range = Range(0.0..=100.0, "0 to 100");
const AT_LEAST_ONE: Range = Range(1.0..=f64::MAX, "at least 1");
const POSITIVE: Range = Range(f64::MIN_POSITIVE..=f64::MAX, "more than 0");

fn open<T: Default>(section: Option<Object<T>>) -> T {
    section.unwrap_or_default().0
}

pub(super) fn config(mut written: written::Config) -> Result<Config> {
    let top = At::default();
    let mark_status = written.retry.as_mut().and_then(|retry| retry.0.mark_status.take());
    let mark_status =
        top.count("retry.mark_status", mark_status, Range(400.0..=599.0, "400 to 599"))?;
    top.require(
        "retry.mark_status",
        !matches!(mark_status, Some(400 | 408 | 429 | 500 | 502..=504)),
        "final errors have this status, and would be retried; use a rare one, such as 510",
    )?;
    let tenant_header = written.admission.as_mut().and_then(|it| it.0.tenant_header.take());
    let tenant_header =
        tenant_header.map(|name| top.header_name("admission.tenant_header", &name)).transpose()?;
    let buffer_limit = written.buffer_limit.map_or(1 << 20, |size| size.0);
    top.require("buffer_limit", buffer_limit >= 16 << 10, "expected at least 16KiB")?;
    let max_request_size = written.max_request_size.map(|size| size.0);
    let holds_some = max_request_size.is_none_or(|size| size >= 16 << 10);
    top.require("max_request_size", holds_some, "expected at least 16KiB")?;
    let models = written.models.take().unwrap_or_default();
    for (index, model) in models.iter().enumerate() {
        let key = format!("models[{index}]");
        top.require(&key, is_model(model), "expected a model's name")?;
    }
    if let Some(path) = &written.status_path {
        top.path("status_path", path)?;
    }
    let mut paths = Vec::new();
    for (index, Object(path)) in written.paths.take().into_iter().flatten().enumerate() {
        top.path(&format!("paths[{index}].match"), &path.r#match.0)?;
        paths.push((path.r#match, path.dialect.0));
    }
    let log = open(written.log.take());
    let backends = written.backends.take().map(|backends| backends.0).unwrap_or_default();
    top.require("backends", backends.len() <= MOST_NAMES, "expected at most 256")?;

    let mut config = Config {
        backends: backends.into_iter().map(backend).collect::<Result<_>>()?,
        rules: Vec::new(),
        paths: paths.iter().filter_map(as_released).collect(),
        mapped_paths: paths,
        buffer_limit,
        max_request_size,
        models,
        mark_status: mark_status.map(|status| status as u16),
        tenant_is_secret: tenant_header.as_deref().is_some_and(may_be_secret),
        tenant_header,
        region: written.region.take(),
        status_path: written.status_path.take(),
        log_timelines: log.timelines.unwrap_or_default(),
        log_spans: log.spans.unwrap_or_default(),
        log_sample_percent: top
            .number("log.sample_percent", log.sample_percent, PERCENT)?
            .unwrap_or(100.0),
    };
    rules::add_all(&mut config, written)?;
    Ok(config)
}

fn backend((name, written): (String, Option<Object<written::Backend>>)) -> Result<Backend> {
    let written = open(written);
    let all = At::default().inside("backends");
    all.name(&name, &name)?;
    let at = all.inside(&name);
    at.require("model", written.model.as_deref().is_none_or(is_model), "expected a model's name")?;
    let is_key =
        |key: &str| is_name(key) && key.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
    let expected = "expected the name of a key in the request, such as `max_tokens`";
    at.require("cap_field", written.cap_field.as_deref().is_none_or(is_key), expected)?;
    let takes_nothing = "expected at least one; to send it nothing, set `drain`";
    at.require("apis", written.apis.as_ref().is_none_or(|it| !it.is_empty()), takes_nothing)?;
    at.require("classes", written.classes.as_ref().is_none_or(|it| !it.is_empty()), takes_nothing)?;
    const SLOTS: Range = Range(1.0..=f64::MAX, "at least 1; to send it nothing, set `drain`");
    let per_replica = written.max_concurrent_per_replica;
    Ok(Backend {
        name,
        max_concurrent: at.count("max_concurrent", written.max_concurrent, SLOTS)?,
        max_concurrent_per_replica: at.count("max_concurrent_per_replica", per_replica, SLOTS)?,
        model: written.model,
        first_token: at.span("first_token", written.first_token)?,
        cold_after: at.span("cold_after", written.cold_after)?,
        refused_means_loading: written.refused_means_loading.unwrap_or(false),
        max_observed_cv: at.number("max_observed_cv", written.max_observed_cv, POSITIVE)?,
        apis: written.apis.map(|apis| apis.iter().map(|api| api.0).collect()),
        classes: written.classes,
        own_key: written.own_key.unwrap_or(false),
        cap_field: written.cap_field,
        continuation: written.continuation,
        drain: written.drain.unwrap_or(false),
        cluster: written.cluster,
        region: written.region,
    })
}

fn is_model(name: &str) -> bool {
    !name.is_empty() && !name.contains(char::is_control)
}

fn as_released((path, api): &(Pattern, Option<Api>)) -> Option<(Pattern, Dialect)> {
    let dialect = Dialect::ALL.iter().find(|dialect| Some(Api::from(**dialect)) == *api)?;
    Some((path.clone(), *dialect))
}

fn may_be_secret(header: &str) -> bool {
    let words = ["auth", "key", "token", "cookie", "secret", "jwt", "session", "password"];
    words.iter().any(|word| header.contains(word))
}
