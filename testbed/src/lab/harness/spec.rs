//! What a proxy under test is made of.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;

use super::HostsFile;
use crate::deploy::envoy::{
    self, Backend, DEFAULT_BUFFER_LIMIT, OnFailure, ProxySettings, bootstrap, clusters, routes,
    steering,
};

/// How the filter is installed, if at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Setup {
    DropIn,
    Held,
    TwoHops,
    /// No filter, for comparison.
    #[value(skip)]
    Bare,
    Relay,
}

impl Setup {
    /// The set-ups in which the filter stands once.
    pub const GUARDED: [Self; 3] = [Self::DropIn, Self::Held, Self::TwoHops];
    /// All set-ups that have the filter.
    pub const ALL_GUARDED: [Self; 4] = [Self::DropIn, Self::Held, Self::TwoHops, Self::Relay];

    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Bare => "bare",
            guarded => guarded.generated().as_str(),
        }
    }

    pub const fn holds_headers(self) -> bool {
        self.generated().holds_headers()
    }

    pub const fn has_two_hops(self) -> bool {
        self.generated().has_two_hops()
    }

    /// What the generator is asked for. Bare Envoy is the drop-in set-up with the filter taken out.
    const fn generated(self) -> envoy::Setup {
        match self {
            Self::DropIn | Self::Bare => envoy::Setup::DropIn,
            Self::Held => envoy::Setup::Held,
            Self::TwoHops => envoy::Setup::TwoHops,
            Self::Relay => envoy::Setup::Relay,
        }
    }
}

impl From<Setup> for envoy::Setup {
    fn from(setup: Setup) -> Self {
        setup.generated()
    }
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
    /// The backends whose hosts come from a file.
    pub hosts_files: Vec<HostsFile>,
}

/// How Envoy is run.
#[derive(Clone, Debug)]
pub struct Launch {
    pub workers: usize,
    /// How often the access log is written. A short time costs CPU even when Envoy is idle.
    pub log_flush: Duration,
    /// Additions to Envoy's environment.
    pub env: Vec<(String, String)>,
    /// Additions to its command line.
    pub args: Vec<String>,
}

impl Default for Launch {
    fn default() -> Self {
        Self { workers: 1, log_flush: Duration::from_millis(20), env: Vec::new(), args: Vec::new() }
    }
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
    /// The plugin's `name`, and outside the relay its `vm_id`. Under a new one the filter starts
    /// with no health or slots.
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
            plugin_name: bootstrap::FILTER.into(),
            on_failure: OnFailure::Closed,
            listen: free_port,
            admin: free_port,
            buffer_limit: DEFAULT_BUFFER_LIMIT,
            backend_buffer_limit: clusters::READ_LIMIT,
            retry_body_limit: routes::BODY_LIMIT,
            strip_client_headers: true,
            ca_file: ProxySettings::USUAL_CA_FILE.into(),
            tuning: Tuning::default(),
            launch: Launch::default(),
        }
    }

    pub fn with_workers(mut self, workers: usize) -> Self {
        self.launch.workers = workers;
        self
    }

    /// Makes the file's backend a pool of the file's hosts, steered unless `config` says otherwise.
    /// The backend's `url` then gives only the scheme, the path and the Host header.
    pub fn with_hosts(mut self, file: &HostsFile) -> Self {
        self.tuning.hosts_files.push(file.clone());
        self
    }

    /// The configuration as the filter gets it.
    pub fn filter_config(&self) -> Value {
        self.settings().filter_config()
    }

    /// The part that the generator knows of.
    pub(crate) fn settings(&self) -> ProxySettings {
        let mut config = self.config.clone();
        if self.backends.iter().any(Backend::is_pool) || !self.tuning.hosts_files.is_empty() {
            steering::declare(&mut config);
        }
        ProxySettings {
            setup: self.setup.into(),
            backends: self.backends.clone(),
            config,
            module: self.module.clone(),
            on_failure: self.on_failure,
            listen: self.listen,
            admin: self.admin,
            buffer_limit: self.buffer_limit,
            ca_file: self.ca_file.clone(),
            tracing: None,
        }
    }

    /// Takes all of `settings` but their set-up and their tracer.
    pub(crate) fn with_settings(self, settings: ProxySettings) -> Self {
        let ProxySettings {
            setup: _,
            tracing: _,
            backends,
            config,
            module,
            on_failure,
            listen,
            admin,
            buffer_limit,
            ca_file,
        } = settings;
        Self { backends, config, module, on_failure, listen, admin, buffer_limit, ca_file, ..self }
    }
}
