//! A client that times what it receives.
//!
//! It reads streams with the filter's own reader and statistics, so both agree on what a token and
//! a CV are. A failed call is not an error here: how it failed is what the caller wants to know.

mod call;
mod recorder;
mod reply;

use std::time::Duration;

use anyhow::Result;

pub use self::call::Call;
use self::recorder::Recorder;
pub use self::reply::{Arrival, Ending, Reply};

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
        let url = format!("{}{}", base_url.as_ref().trim_end_matches('/'), call.path);
        let mut request = self.0.post(url).body(call.payload());
        if !call.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("content-type")) {
            request = request.header("content-type", "application/json");
        }
        for (name, value) in &call.headers {
            request = request.header(name, value.as_slice());
        }
        time(request, call).await
    }
}

/// Sends a request that the caller built, and reads the response as the answer to `call`.
pub async fn time(request: reqwest::RequestBuilder, call: &Call) -> Reply {
    let mut recorder = Recorder::start(call);
    let patience = call.patience.unwrap_or(Duration::MAX);
    let stopped = tokio::time::timeout(patience, receive(request, call, &mut recorder)).await;
    recorder.finish(stopped.unwrap_or(Some(Ending::Left)))
}

/// Returns what stopped the response before its end, if anything did.
async fn receive(
    request: reqwest::RequestBuilder,
    call: &Call,
    recorder: &mut Recorder,
) -> Option<Ending> {
    let mut response = match request.send().await {
        Ok(response) => response,
        Err(error) => return Some(Ending::NoResponse(describe(error))),
    };
    recorder.headers(response.status().as_u16(), response.headers());
    loop {
        match response.chunk().await {
            Ok(Some(chunk)) => recorder.chunk(&chunk),
            Ok(None) => return None,
            Err(error) => return Some(Ending::Reset(describe(error))),
        }
        if call.tokens_wanted.is_some_and(|wanted| recorder.tokens() >= wanted) {
            return Some(Ending::Left);
        }
    }
}

/// The error with its causes, but without the URL, which may hold a key.
fn describe(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::from(error.without_url()))
}
