//! What a proxy is made of.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenclock_core::config::Config;

use super::Backend;
use super::tracing::Tracing;

/// The filter's own default for `buffer_limit`.
pub const DEFAULT_BUFFER_LIMIT: u32 = 1 << 20;

/// How the filter is installed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Setup {
    /// The filter alone: deadlines, admission, metrics and routing of new requests
    DropIn,
    /// The filter may hold headers: also routing by model, and HTTP errors until the first token
    Held,
    /// A front hop retries for the held filter: also failover inside a request
    TwoHops,
    /// Two hops, and the filter owns the client's stream: also continued answers and hedges
    Relay,
}

impl Setup {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::DropIn => "drop-in",
            Self::Held => "held",
            Self::TwoHops => "two-hops",
            Self::Relay => "relay",
        }
    }

    pub const fn holds_headers(self) -> bool {
        matches!(self, Self::Held | Self::TwoHops | Self::Relay)
    }

    /// Whether a front listener retries for the filter, which stands on an inner one.
    pub const fn has_two_hops(self) -> bool {
        matches!(self, Self::TwoHops | Self::Relay)
    }
}

/// What Envoy does with new requests after the filter's VM has crashed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnFailure {
    /// Starts a new VM, and answers 503 until it runs.
    #[default]
    Reload,
    /// Serves them without the filter.
    Open,
    /// Answers 503.
    Closed,
}

/// One proxy with the filter in it.
#[derive(Clone, Debug)]
pub struct ProxySettings {
    pub setup: Setup,
    /// The first one also serves the requests that the filter does not route.
    pub backends: Vec<Backend>,
    /// The filter's configuration; `null` for none at all.
    pub config: Value,
    /// The filter's module. Without it, a running Envoy gets the one that this program carries.
    pub module: Option<PathBuf>,
    pub on_failure: OnFailure,
    /// Port 0 takes a free one.
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    /// The listeners' limit. The filter is told of it unless `config` has its own `buffer_limit`.
    pub buffer_limit: u32,
    /// The certificates that HTTPS backends are verified against, unless they name their own.
    pub ca_file: PathBuf,
    pub tracing: Option<Tracing>,
}

impl ProxySettings {
    /// Where most Linux images keep their certificates.
    pub const USUAL_CA_FILE: &str = "/etc/ssl/certs/ca-certificates.crt";

    /// For an Envoy that runs in a folder of its own, where a relative path means something else.
    pub fn make_paths_absolute(&mut self) -> std::io::Result<()> {
        let backend_files = self.backends.iter_mut().filter_map(|backend| backend.ca_file.as_mut());
        for path in backend_files.chain(&mut self.module).chain([&mut self.ca_file]) {
            *path = std::path::absolute(&path)?;
        }
        Ok(())
    }

    /// The configuration as the filter gets it.
    pub fn filter_config(&self) -> Value {
        let mut config = self.config.clone();
        let settable = config.is_null() || config.is_object();
        if settable && self.buffer_limit != DEFAULT_BUFFER_LIMIT && config["buffer_limit"].is_null()
        {
            config["buffer_limit"] = json!(format!("{}KiB", self.buffer_limit >> 10));
        }
        config
    }

    /// The limit of the filter's listener and its HTTP/2 window: room for the largest request that
    /// the filter holds, and one more read. On Envoy 1.36 a route's limit does not reach the filter.
    pub fn holding_limit(&self) -> u32 {
        let held = self.parsed_config().and_then(|config| config.max_request_size).unwrap_or(0);
        (held as u64 + u64::from(self.buffer_limit)).min(i32::MAX as u64) as u32
    }

    /// Whether the filter names replicas, so that Envoy must obey it.
    pub fn steers(&self) -> bool {
        self.parsed_config().is_some_and(|config| config.steers_replicas())
    }

    pub fn has_pool(&self) -> bool {
        self.backends.iter().any(Backend::is_pool) || self.steers()
    }

    /// The configuration as the filter understands it. A bad one is for the filter to refuse.
    pub(crate) fn parsed_config(&self) -> Option<Config> {
        Config::parse(self.config.to_string().as_bytes()).ok()
    }
}
