//! Times a call as its client sees it.
//!
//! It reads streams with the filter's own reader and statistics, so both agree on what a token and
//! a CV are. A failed call is not an error here: how it failed is what the caller wants to know.

mod call;
mod recorder;
mod reply;

use std::time::Duration;

pub use self::call::Call;
use self::recorder::Recorder;
pub use self::reply::{Arrival, Ending, Reply};
use crate::limits::PROBED_REPLY;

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
    let mut received = 0;
    loop {
        match response.chunk().await {
            Ok(Some(chunk)) => {
                received += chunk.len();
                recorder.chunk(&chunk);
            }
            Ok(None) => return None,
            Err(error) => return Some(Ending::Reset(describe(error))),
        }
        if call.limits_reply
            && let Err(refusal) = PROBED_REPLY.check_bytes(received)
        {
            return Some(Ending::Reset(refusal.to_string()));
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
