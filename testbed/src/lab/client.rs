//! The client of the tests, the demo and the benchmarks.

use anyhow::Result;

use crate::diagnose::timing::time;
pub use crate::diagnose::timing::{Call, Ending, Reply};

/// Sends calls. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Client(reqwest::Client);

impl From<reqwest::Client> for Client {
    fn from(client: reqwest::Client) -> Self {
        Self(client)
    }
}

impl Client {
    /// HTTP/1.1 to this machine.
    pub fn loopback() -> Result<Self> {
        Ok(Self(crate::http::loopback_builder().build()?))
    }

    /// HTTP/2 without TLS to this machine.
    pub fn loopback_http2() -> Result<Self> {
        Ok(Self(crate::http::loopback_builder().http2_prior_knowledge().build()?))
    }

    /// Posts `call` to its path under `base_url` and reads the response to its end.
    pub async fn send(&self, base_url: impl AsRef<str>, call: &Call) -> Reply {
        time(call.post(&self.0, base_url.as_ref()), call).await
    }
}
