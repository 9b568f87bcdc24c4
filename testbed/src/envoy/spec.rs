//! What a proxy is made of.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenclock_core::config::Config;

use super::{Backend, Launch};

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
    /// No filter, for comparison.
    #[value(skip)]
    Bare,
}

impl Setup {
    /// The set-ups that have the filter.
    pub const GUARDED: [Self; 3] = [Self::DropIn, Self::Held, Self::TwoHops];

    pub const fn as_str(self) -> &'static str {
        match self {
            Self::DropIn => "drop-in",
            Self::Held => "held",
            Self::TwoHops => "two-hops",
            Self::Bare => "bare",
        }
    }

    pub const fn holds_headers(self) -> bool {
        matches!(self, Self::Held | Self::TwoHops)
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

/// Which backends plain Envoy sends requests to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pooling {
    /// Only the first.
    #[default]
    First,
    /// One cluster in which each backend has the next lower priority.
    ByPriority,
    /// One cluster of equals.
    Equal,
}

/// Envoy settings by hand, to compare the filter with what Envoy can do alone.
#[derive(Clone, Debug, Default)]
pub struct Tuning {
    /// Keys for the action of each route to a backend, such as `timeout` and `retry_policy`.
    pub route: Value,
    /// Keys for each backend's cluster, such as `outlier_detection`.
    pub cluster: Value,
    /// Only for [`Setup::Bare`].
    pub pooling: Pooling,
    /// HTTP filters to list first on the listener that routes to the backends.
    pub http_filters: Vec<Value>,
}

/// One proxy. Start from [`Spec::new`] and set the fields that matter.
#[derive(Clone, Debug)]
pub struct Spec {
    pub setup: Setup,
    /// The first one also serves the requests that the filter does not route.
    pub backends: Vec<Backend>,
    /// The filter's configuration; `null` for none at all.
    pub config: Value,
    /// The filter's module. Without it, a running Envoy gets the one that this program carries.
    pub module: Option<PathBuf>,
    /// The plugin's `name` and `vm_id`. Under a new one the filter starts with no health or slots.
    pub plugin_name: String,
    pub on_failure: OnFailure,
    /// Port 0 takes a free one.
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    /// The listeners' limit. The filter is told of it unless `config` has its own `buffer_limit`.
    pub buffer_limit: u32,
    /// The most that Envoy reads from a backend at once.
    pub backend_buffer_limit: u32,
    /// The routes' limit: the largest request body that the front hop can send again.
    pub retry_body_limit: u32,
    /// Whether Envoy itself removes the headers that only the filter and the front hop may set.
    pub strip_client_headers: bool,
    /// The certificates that HTTPS backends are verified against, unless they name their own.
    pub ca_file: PathBuf,
    pub tuning: Tuning,
    pub launch: Launch,
}

impl Spec {
    /// A proxy on free loopback ports, with one worker, that stays down if the filter crashes.
    pub fn new(setup: Setup, backends: impl IntoIterator<Item = Backend>, config: Value) -> Self {
        let free_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        Self {
            setup,
            backends: backends.into_iter().collect(),
            config,
            module: None,
            plugin_name: super::bootstrap::FILTER.into(),
            on_failure: OnFailure::Closed,
            listen: free_port,
            admin: free_port,
            buffer_limit: DEFAULT_BUFFER_LIMIT,
            backend_buffer_limit: 32 << 10,
            retry_body_limit: 32 << 20,
            strip_client_headers: true,
            ca_file: "/etc/ssl/certs/ca-certificates.crt".into(),
            tuning: Tuning::default(),
            launch: Launch::default(),
        }
    }

    pub fn with_workers(mut self, workers: usize) -> Self {
        self.launch.workers = workers;
        self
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

    /// The configuration as the filter understands it. A bad one is for the filter to refuse.
    pub(super) fn parsed_config(&self) -> Option<Config> {
        Config::parse(self.config.to_string().as_bytes()).ok()
    }
}
