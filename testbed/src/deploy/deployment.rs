//! The one file of backends and budgets that `generate` and `up` read.
//!
//! It is the filter's configuration, in JSON or YAML, with more keys: each backend says how it is
//! reached (see [`Backend`]), and `proxy` and `mesh` say where the filter runs.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use serde_path_to_error::Segment;
use tokenclock_core::config::{Config, HedgeAfter};

use crate::deploy::envoy::tracing::Tracing;
use crate::deploy::envoy::{Backend, OnFailure, ProxySettings, Setup, steering};
use crate::deploy::{additions, blanks, reach};
use crate::{document, limits};

/// With two hops, unless the file says otherwise.
const DEFAULT_ATTEMPTS: u32 = 3;

#[derive(Clone, Debug, Default)]
pub struct Deployment {
    /// In the file's order, but with the first preferred backend first.
    pub backends: Vec<Backend>,
    /// The keys that are the filter's. Use [`Deployment::config_for`] to get what it should run.
    pub config: Value,
    pub proxy: Proxy,
    /// Settings for Istio and Envoy Gateway, which their generators read; `null` if there are none.
    pub mesh: Value,
}

/// Settings for plain Envoy.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Proxy {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    /// Where Envoy finds the filter's module.
    pub module: PathBuf,
    pub on_failure: OnFailure,
    pub tracing: Option<Tracing>,
}

impl Default for Proxy {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 10_000).into(),
            admin: ([127, 0, 0, 1], 9901).into(),
            module: "/etc/envoy/tokenclock.wasm".into(),
            on_failure: OnFailure::default(),
            tracing: None,
        }
    }
}

impl Deployment {
    pub fn load(path: &Path) -> Result<Self> {
        Self::from_value(read_file(path)?).with_context(|| document::name(path))
    }

    /// Without `routing`, the first of several backends is preferred and the others are its fallbacks.
    /// A pool is steered unless the file says otherwise.
    pub fn from_value(file: Value) -> Result<Self> {
        let Value::Object(mut config) = file else { bail!("expected an object with `backends`") };
        let proxy = config.shift_remove("proxy").map(|proxy| section("proxy", proxy));
        let proxy: Proxy = proxy.transpose()?.unwrap_or_default();
        let mesh = config.shift_remove("mesh").unwrap_or_default();
        let mut backends = take_backends(&mut config)?;
        let names: Vec<_> = backends.iter().map(|backend| backend.name.clone()).collect();

        let mut config = Value::Object(config);
        let routable = config["routing"].is_null() || config["routing"].is_object();
        let unrouted =
            config["routing"]["prefer"].is_null() && config["routing"]["fallback"].is_null();
        if names.len() > 1 && routable && unrouted {
            config["routing"]["prefer"] = json!(names[..1]);
            config["routing"]["fallback"] = json!(names[1..]);
        }
        if backends.iter().any(Backend::is_pool) {
            steering::declare(&mut config);
        }
        parse(&config)?;
        if let Some(tracing) = &proxy.tracing {
            tracing.check()?;
            config["log"]["spans"] = json!(config["log"]["spans"] != false);
        }
        backends.sort_by_key(|backend| config["routing"]["prefer"][0] != backend.name);
        Ok(Self { backends, config, proxy, mesh })
    }

    /// The set-up for a file that is given none: two hops, unless it asks for more than they can do.
    pub(crate) fn default_setup(&self) -> Setup {
        parse(&self.config_for(Setup::Relay))
            .map_or(Setup::TwoHops, |config| default_setup(&config))
    }

    /// The filter's configuration for a set-up. Only two hops can retry, and the filter trusts the
    /// front hop's headers wherever `max_attempts` is above 1, so the other set-ups go without it.
    pub fn config_for(&self, setup: impl Into<Setup>) -> Value {
        let mut config = self.config.clone();
        let setup = setup.into();
        if let Ok(parsed) = parse(&config) {
            additions::add(&mut config, &parsed, &self.backends, setup);
        }
        if setup.has_two_hops() {
            if config["retry"]["max_attempts"].is_null() {
                config["retry"]["max_attempts"] = json!(DEFAULT_ATTEMPTS);
            }
            return config;
        }
        let remove_retry =
            |level: &mut Value| level.as_object_mut().map(|keys| keys.shift_remove("retry"));
        remove_retry(&mut config);
        for rule in config.get_mut("rules").and_then(Value::as_array_mut).into_iter().flatten() {
            remove_retry(rule);
        }
        config
    }

    /// What the file asks for and the set-up cannot do, and settings that work against each other.
    pub fn warnings(&self, setup: impl Into<Setup>) -> Vec<String> {
        let setup = setup.into();
        let retries = levels(&self.config)
            .filter(|(_, level)| !setup.has_two_hops() && !level["retry"].is_null());
        let mut warnings: Vec<_> = retries
            .map(|(path, _)| {
                format!("{path}retry is left out: only the relay and two-hops set-ups can retry")
            })
            .collect();
        for (path, level) in levels(&self.config).filter(|_| setup != Setup::Relay) {
            let written =
                ["keep_alive", "max_answer_size"].into_iter().filter(|key| !level[key].is_null());
            warnings.extend(written.map(|key| outside_the_relay(&format!("{path}{key}"), setup)));
        }
        let Ok(config) = parse(&self.config_for(setup)) else { return warnings };
        warnings.extend(config_warnings(&config, setup));
        if setup.holds_headers() && self.config["models"].is_null() {
            warnings.extend(additions::gaps_in_models(&config));
        }
        warnings
    }

    /// Prints the [warnings](Self::warnings).
    pub fn warn(&self, setup: impl Into<Setup>) {
        self.warnings(setup).iter().for_each(|warning| eprintln!("warning: {warning}"));
    }

    /// The proxy for plain Envoy.
    pub(crate) fn settings(&self, setup: Setup) -> Result<ProxySettings> {
        let config = self.config_for(setup);
        let buffer_limit = i32::try_from(parse(&config)?.buffer_limit);
        Ok(ProxySettings {
            setup,
            backends: self.backends.clone(),
            config,
            buffer_limit: buffer_limit
                .ok()
                .context("buffer_limit: Envoy needs less than 2GiB")?
                .unsigned_abs(),
            module: Some(self.proxy.module.clone()),
            on_failure: self.proxy.on_failure,
            listen: self.proxy.listen,
            admin: self.proxy.admin,
            ca_file: ProxySettings::USUAL_CA_FILE.into(),
            tracing: self.proxy.tracing.clone(),
        })
    }
}

pub(crate) fn default_setup(config: &Config) -> Setup {
    if config.needs_relay() { Setup::Relay } else { Setup::TwoHops }
}

/// The settings for which [`Config::needs_relay`].
pub(crate) fn relay_keys(config: &Config) -> Vec<&'static str> {
    let continues = config.backends.iter().any(|backend| backend.continuation.is_some())
        && config.rules.iter().any(|rule| rule.retry.continuation);
    let hedges = config.rules.iter().any(|rule| rule.hedge.after != HedgeAfter::Off);
    let keys = [continues.then_some("a backend's continuation"), hedges.then_some("hedge.after")];
    keys.into_iter().flatten().collect()
}

fn outside_the_relay(key: &str, setup: Setup) -> String {
    format!("{key} has no effect in the {} set-up: it needs the relay", setup.as_str())
}

/// What the filter's own keys will probably not do in a set-up.
pub(crate) fn config_warnings(config: &Config, setup: Setup) -> Vec<String> {
    let mut warnings = config.warnings();
    warnings.extend(reach::warnings(config));
    if setup != Setup::Relay {
        warnings.extend(relay_keys(config).into_iter().map(|key| outside_the_relay(key, setup)));
    }
    if !setup.holds_headers() {
        let mut keys = config.needs_held_headers();
        keys.extend(config.max_request_size.map(|_| "max_request_size".into()));
        let lacking = |key| format!("{key} needs held headers, which the drop-in set-up lacks");
        warnings.extend(keys.into_iter().map(lacking));
        let lost = steering::lost_without_the_body(config);
        warnings.extend(lost.map(|lost| format!("in the drop-in set-up {lost}")));
    }
    warnings
}

/// A file of backends, or the filter's configuration, as its author wrote it.
pub(crate) fn read_file(path: &Path) -> Result<Value> {
    let file = document::read_within(path, &limits::CONFIGURATION)?;
    blanks::refuse(&file).with_context(|| document::name(path))?;
    Ok(file)
}

/// Reads one part of the file. An error names the key's path. As in the filter's own keys, a whole
/// number may be written `"3"` or `3.0`, which is how templates and converters leave it.
pub fn section<T: DeserializeOwned>(path: &str, mut value: Value) -> Result<T> {
    let mut respelled = HashSet::new();
    loop {
        let error = match serde_path_to_error::deserialize(&value) {
            Ok(section) => return Ok(section),
            Err(error) => error,
        };
        // Only the type knows which keys are numbers, and it tells by refusing another spelling.
        let key = error.path().to_string();
        let refused = error.path().iter().try_fold(&mut value, |parent, step| match step {
            Segment::Map { key } => parent.get_mut(key),
            _ => None,
        });
        if let Some(refused) = refused
            && error.inner().to_string().starts_with("invalid type")
            && let Some(number) = whole_number(refused)
            && respelled.insert(key.clone())
        {
            *refused = number.into();
            continue;
        }
        match key.as_str() {
            "." => bail!("{path}: {}", error.inner()),
            key => bail!("{path}.{key}: {}", error.inner()),
        }
    }
}

/// A count, however it is spelled.
pub(crate) fn whole_number(value: &Value) -> Option<u32> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    (f64::from(number as u32) == number).then_some(number as u32)
}

fn parse(config: &Value) -> Result<Config> {
    Config::parse(config.to_string().as_bytes()).map_err(|error| {
        let message = error.to_string();
        // The filter lists only the keys that it knows.
        if message.starts_with("backends.") && message.contains("expected one of: max_concurrent") {
            return anyhow::anyhow!("{message}, {}", Backend::KEYS.join(", "));
        }
        error.into()
    })
}

/// Moves Envoy's keys out of each backend, and leaves the filter's.
fn take_backends(config: &mut Map<String, Value>) -> Result<Vec<Backend>> {
    let listed = config
        .get_mut("backends")
        .and_then(Value::as_object_mut)
        .filter(|listed| !listed.is_empty());
    let listed = listed
        .context("backends: expected at least one, such as `a: { url: http://127.0.0.1:8000 }`")?;
    let take = |(name, settings): (&String, &mut Value)| {
        let path = format!("backends.{name}");
        let settings = settings
            .as_object_mut()
            .with_context(|| format!("{path}: expected an object with a `url`"))?;
        let envoy_keys =
            Backend::KEYS.iter().filter_map(|key| settings.shift_remove_entry(*key)).collect();
        let backend = Backend { name: name.clone(), ..section(&path, envoy_keys)? };
        backend.address()?;
        Ok(backend)
    };
    listed.iter_mut().map(take).collect()
}

/// The top level and each rule, with the start of their keys' paths.
fn levels(config: &Value) -> impl Iterator<Item = (String, &Value)> {
    let rules = config["rules"].as_array().into_iter().flatten().enumerate();
    std::iter::once((String::new(), config))
        .chain(rules.map(|(index, rule)| (format!("rules[{index}]."), rule)))
}
