//! The proxies that are compared, and their settings.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::deploy::envoy::Backend;
use crate::deploy::envoy::document::extend;
use crate::lab::bench::peer::Peer;
use crate::lab::bench::proxy::Proxy;
use crate::lab::harness::{Pooling, Setup, Spec};

const SHIPPED: &str = include_str!("contenders.yaml");

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Contender {
    pub name: String,
    /// Whether the targets compare the first contender with this one.
    #[serde(default)]
    pub peer: bool,
    /// Whether it is also run with each of four features off.
    #[serde(default)]
    ablate: bool,
    pub proxy: Settings,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Settings {
    /// The pool is the backend `a`, and the fallback `b`.
    Tokenclock {
        config: Value,
        #[serde(default)]
        relay: bool,
    },
    /// One cluster, in which the fallback has a lower priority unless there is `no_preference`.
    Envoy {
        route: Value,
        cluster: Value,
        #[serde(default)]
        no_preference: bool,
    },
    /// The replicas are the model `mock`, and the fallback is the model `fallback`.
    Litellm { preferred: Value, fallback: Value, router: Value },
    /// It knows of no fallback, so it has the replicas alone, or with `no_preference` all five.
    Smg {
        flags: String,
        #[serde(default)]
        no_preference: bool,
    },
}

pub fn load(file: Option<&Path>) -> Result<Vec<Contender>> {
    let Some(file) = file else { return Ok(serde_norway::from_str(SHIPPED)?) };
    let contenders = crate::document::read_within(file, &crate::limits::CONFIGURATION)?;
    let contenders: Vec<Contender> = serde_path_to_error::deserialize(contenders)
        .with_context(|| format!("cannot read the contenders in {}", file.display()))?;
    ensure!(!contenders.is_empty(), "there is no contender in {}", file.display());
    Ok(contenders)
}

impl Contender {
    pub fn is_ours(&self) -> bool {
        matches!(self.proxy, Settings::Tokenclock { .. })
    }

    /// Whether runs of the two may share the machine. LiteLLM needs a core to itself.
    pub fn can_run_beside(&self, other: &Self) -> bool {
        let kind = std::mem::discriminant;
        kind(&self.proxy) == kind(&other.proxy) && !matches!(self.proxy, Settings::Litellm { .. })
    }

    pub fn ablations(&self) -> Vec<Self> {
        let (Settings::Tokenclock { config, relay }, true) = (&self.proxy, self.ablate) else {
            return Vec::new();
        };
        let features = [
            ("affinity", "routing", json!({ "affinity": "off" })),
            ("hedging", "hedge", json!({ "after": "off" })),
            ("continuation", "retry", json!({ "continuation": false })),
            ("CV", "routing", json!({ "signals": ["mean_gap", "first_token", "failures"] })),
        ];
        let without = |(feature, section, off): (&str, &str, Value)| {
            let mut config = config.clone();
            let mut keys = config.get(section).cloned().unwrap_or(json!({}));
            extend(&mut keys, off);
            extend(&mut config, json!({ section: keys }));
            let (name, relay) = (format!("{}, without {feature}", self.name), *relay);
            Self { name, peer: false, ablate: false, proxy: Settings::Tokenclock { config, relay } }
        };
        features.map(without).into()
    }

    pub async fn start(&self, replicas: &[String], fallback_url: &str) -> Result<Proxy> {
        let backends = [Backend::pool("a", replicas), Backend::new("b", fallback_url)];
        match &self.proxy {
            Settings::Tokenclock { config, relay } => {
                let setup = if *relay { Setup::Relay } else { Setup::TwoHops };
                Proxy::envoy(Spec::new(setup, backends, config.clone())).await
            }
            Settings::Envoy { route, cluster, no_preference } => {
                let mut spec = Spec::new(Setup::Bare, backends, Value::Null);
                spec.tuning.route = route.clone();
                spec.tuning.cluster = cluster.clone();
                spec.tuning.pooling =
                    if *no_preference { Pooling::Equal } else { Pooling::ByPriority };
                Proxy::envoy(spec).await
            }
            Settings::Litellm { preferred, fallback, router } => {
                let pool = replicas.iter().map(|url| ("mock", url.as_str(), preferred));
                let models: Vec<_> = pool.chain([("fallback", fallback_url, fallback)]).collect();
                Ok(Peer::litellm(&models, router).await?.into())
            }
            Settings::Smg { flags, no_preference } => {
                let fifth = no_preference.then(|| fallback_url.to_owned());
                let urls: Vec<_> = replicas.iter().cloned().chain(fifth).collect();
                let flags: Vec<_> = flags.split_whitespace().map(String::from).collect();
                Ok(Peer::smg(&urls, &flags).await?.into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_settings_are_those_of_the_readmes_example() {
        let example = include_str!("../../../../../examples/relay.yaml");
        let renamed = example.replace("gpus", "a").replace("spare", "b");
        let mut config: Value = serde_norway::from_str(&renamed).unwrap();
        for name in ["a", "b"] {
            extend(&mut config["backends"][name], json!({ "url": null, "urls": null }));
        }
        assert_eq!(load(None).unwrap()[0].proxy, Settings::Tokenclock { config, relay: true });
    }

    #[test]
    fn each_system_has_had_six_tries_and_runs_with_one_of_them() {
        let tried: Vec<Contender> = serde_norway::from_str(include_str!("tuning.yaml")).unwrap();
        for tuned in load(None).unwrap().iter().filter(|it| !it.name.ends_with("defaults")) {
            let own: Vec<_> = tried.iter().filter(|it| it.name.starts_with(&tuned.name)).collect();
            assert_eq!(own.len(), 6, "{}", tuned.name);
            assert!(own.iter().any(|it| it.proxy == tuned.proxy), "{}", tuned.name);
        }
    }
}
