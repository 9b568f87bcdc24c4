//! The crate's public paths. They are those of the first release, wherever the code now lives.

pub use crate::deploy::{check, status, up};
pub use crate::diagnose::{probe, report};
pub use crate::lab::{bench, demo, mock};

/// A client that times what it receives.
pub mod client {
    pub use crate::diagnose::timing::{Arrival, Call, Ending, Reply, time};
    pub use crate::lab::client::Client;
}

/// `tokenclock generate`, and the file of backends that it reads.
pub mod generate {
    use anyhow::Result;

    use super::envoy::{Setup, Spec};
    pub use crate::deploy::deployment::{self, Deployment};
    pub use crate::deploy::generate::{Args, envoy, run};

    impl Deployment {
        /// The proxy for plain Envoy.
        pub fn spec(&self, setup: Setup) -> Result<Spec> {
            let settings = self.settings(setup.into())?;
            Ok(Spec::new(setup, [], serde_json::Value::Null).with_settings(settings))
        }
    }

    /// The arguments that every target takes.
    #[derive(clap::Args, Debug)]
    pub struct Source {
        pub file: std::path::PathBuf,
        #[arg(long, value_enum, default_value = "two-hops")]
        pub setup: Setup,
    }

    impl Source {
        /// Reads the file, and warns of what the set-up cannot do.
        pub fn load(&self) -> Result<Deployment> {
            Deployment::load(&self.file).inspect(|deployment| deployment.warn(self.setup))
        }
    }
}

/// Real Envoy: a [`Spec`](envoy::Spec) describes a proxy, [`bootstrap`](envoy::bootstrap) turns it
/// into Envoy's configuration, and [`Envoy`](envoy::Envoy) runs that.
pub mod envoy {
    pub use crate::deploy::envoy::{
        Address, Backend, OnFailure, Resolve, binary, document, metrics, module,
    };
    pub use crate::lab::harness::{
        Envoy, Host, HostHealth, HostsFile, Launch, Pooling, Setup, Spec, Tuning,
    };

    pub mod bootstrap {
        pub use crate::deploy::envoy::bootstrap::{
            FILTER, FRONT, INNER, extension, type_url, typed,
        };
        pub use crate::lab::harness::adjust::{bootstrap, filter, filter_file, reloadable};
    }

    pub mod clusters {
        use anyhow::Result;
        use serde_json::Value;

        use super::{Address, Backend, Spec};
        use crate::deploy::envoy::clusters;
        pub use crate::deploy::envoy::clusters::{IDLE_TIMEOUT, MANY};
        pub use crate::deploy::envoy::http2::windows as http2_windows;
        use crate::lab::harness::adjust;

        pub fn all(spec: &Spec) -> Result<Vec<Value>> {
            let mut bootstrap = adjust::bootstrap(spec)?;
            Ok(serde_json::from_value(bootstrap["static_resources"]["clusters"].take())?)
        }

        pub fn connection(spec: &Spec, backend: &Backend, address: &Address) -> Value {
            let mut keys = clusters::connection(&spec.settings(), backend, address);
            adjust::backend_reads(spec, &mut keys);
            keys
        }
    }

    pub mod listeners {
        use anyhow::Result;
        use serde_json::Value;

        use super::Spec;
        pub use crate::deploy::envoy::listeners::{
            RESERVED_HEADERS, TIMELINE_FORMAT, prompt_close, strip_headers,
        };
        use crate::deploy::envoy::{held_resets, listeners};
        use crate::lab::harness::adjust;

        pub fn all(spec: &Spec, filter: Value) -> Result<Vec<Value>> {
            let mut bootstrap = adjust::assemble(spec, filter)?;
            Ok(serde_json::from_value(bootstrap["static_resources"]["listeners"].take())?)
        }

        pub fn mark_held_resets() -> Value {
            let mark =
                held_resets::mark_for_retry(listeners::LONG_TOTAL, held_resets::Headers::InRequest);
            serde_json::json!({ "local_reply_config": { "mappers": [mark] } })
        }

        pub fn idle_timeout(spec: &Spec) -> String {
            listeners::idle_timeout(&spec.settings())
        }

        pub fn stream_limits(spec: &Spec) -> Value {
            let settings = spec.settings();
            listeners::stream_limits(&settings, settings.holding_limit())
        }

        pub fn access_logs(spec: &Spec) -> Value {
            let mut logs = listeners::access_logs();
            adjust::access_logs(spec, &mut logs);
            logs
        }
    }

    pub mod routes {
        use anyhow::Result;
        use serde_json::Value;

        use super::Spec;
        use crate::deploy::envoy::routes;
        pub use crate::deploy::envoy::routes::{CALL_HEADERS, RETRIES, set_header};
        use crate::lab::harness::adjust;

        pub fn to_backends(spec: &Spec) -> Result<Value> {
            let mut virtual_host = routes::to_backends(&spec.settings())?;
            adjust::backend_routes(spec, &mut virtual_host);
            Ok(virtual_host)
        }

        pub fn to_inner(spec: &Spec) -> Value {
            let mut virtual_host = routes::to_inner(&spec.settings());
            adjust::front_routes(spec, &mut virtual_host);
            virtual_host
        }
    }
}
