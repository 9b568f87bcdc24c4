//! The proxies that are compared, and their settings.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::deploy::envoy::Backend;
use crate::lab::bench::peer::Peer;
use crate::lab::bench::proxy::Proxy;
use crate::lab::harness::{Pooling, Setup, Spec};

const TUNED: &str = include_str!("contenders.yaml");
const SIGNALS: [&str; 4] = ["cv", "mean_gap", "first_token", "failures"];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Contender {
    pub name: String,
    /// Whether the targets compare the first contender with this one.
    #[serde(default)]
    pub peer: bool,
    /// Whether it is also run with load signals off.
    #[serde(default)]
    ablate: bool,
    proxy: Settings,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
enum Settings {
    Tokenclock {
        config: Value,
    },
    Envoy {
        route: Value,
        cluster: Value,
        #[serde(default)]
        no_preference: bool,
    },
    Litellm {
        preferred: Value,
        fallback: Value,
        router: Value,
    },
}

pub fn load(file: Option<&Path>) -> Result<Vec<Contender>> {
    let Some(file) = file else { return Ok(serde_norway::from_str(TUNED)?) };
    let contenders = crate::document::read_within(file, &crate::limits::CONFIGURATION)?;
    serde_path_to_error::deserialize(contenders)
        .with_context(|| format!("cannot read the contenders in {}", file.display()))
}

impl Contender {
    pub fn filter_config(&self) -> Option<&Value> {
        match &self.proxy {
            Settings::Tokenclock { config } => Some(config),
            Settings::Envoy { .. } | Settings::Litellm { .. } => None,
        }
    }

    /// A copy with each load signal off, one with the mean gap as its only timing signal, and one with none.
    pub fn ablations(&self) -> Vec<Self> {
        let Some(config) = self.filter_config().filter(|_| self.ablate) else { return Vec::new() };
        let with = |name: String, signals: Vec<&str>| {
            let mut config = config.clone();
            config["routing"]["signals"] = json!(signals);
            Self { name, peer: false, ablate: false, proxy: Settings::Tokenclock { config } }
        };
        let without = |off| {
            with(format!("without {off}"), SIGNALS.into_iter().filter(|&on| on != off).collect())
        };
        let only = |signals: Vec<&str>| with(format!("only {}", signals.join(" and ")), signals);
        let fewest = [vec!["mean_gap", "failures"], vec!["failures"]].map(only);
        SIGNALS.into_iter().map(without).chain(fewest).collect()
    }

    pub async fn start(&self, preferred_url: &str, fallback_url: &str) -> Result<Proxy> {
        let backends = [Backend::new("a", preferred_url), Backend::new("b", fallback_url)];
        match &self.proxy {
            Settings::Tokenclock { config } => {
                Proxy::envoy(Spec::new(Setup::TwoHops, backends, config.clone())).await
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
                let models =
                    [("mock", preferred_url, preferred), ("fallback", fallback_url, fallback)];
                Ok(Proxy::from(Peer::litellm(&models, router).await?))
            }
        }
    }
}
