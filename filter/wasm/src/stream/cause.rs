//! Reads Envoy's own account of a response that it made, or a stream that it ended.

use tokenclock_core::names::Cause;
use tokenclock_core::telemetry::span::BY_PEER;

use crate::host::{Host, Property};

/// Why Envoy made the response or ended the stream. `None` if the backend or the client did.
pub fn cause_in_envoy(host: &impl Host) -> Option<Cause> {
    let details = host.text_property(Property::ResponseDetails);
    let has = |part| details.contains(part);
    if has("upstream_reset") || has("no_healthy_upstream") {
        let refused =
            has("no_healthy_upstream") || (has("remote_connection_failure") && !has("TLS"));
        Some(if refused { Cause::Refused } else { Cause::Connection })
    } else {
        (!details.is_empty() && !BY_PEER.into_iter().any(has)).then_some(Cause::Proxy)
    }
}
