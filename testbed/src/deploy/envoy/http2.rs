//! HTTP/2, on which the calls of many clients can share one connection.
//!
//! That is so between two hops, to a backend, and behind a load balancer. Nothing that one client
//! or one reply does may close such a connection.

use serde_json::{Value, json};

use super::document::extend;

/// Envoy closes a connection, with all its streams, once this many have been reset early.
pub const EARLY_RESETS: u32 = 250;
/// Fewer than [`EARLY_RESETS`].
pub const MAX_REQUESTS: u32 = 200;
/// The smallest stream window that HTTP/2 starts with.
const MIN_WINDOW: u32 = 65_535;

/// The `http2_protocol_options` of a listener or a cluster.
pub fn options(stream_window: u32) -> Value {
    let mut options = windows(stream_window);
    let shared = json!({
        "# invalid": "Calls share a connection. Without this, one invalid request or reply closes it and \
                      cuts them all.",
        "override_stream_error_on_invalid_http_message": true,
        "# connect": "A WebSocket crosses HTTP/2 as a CONNECT.",
        "allow_connect": true,
    });
    extend(&mut options, shared);
    options
}

/// The connection's window is as large as it can be, so that streams whose clients have stopped
/// reading cannot use it up and stall the others.
pub fn windows(stream_window: u32) -> Value {
    json!({ "initial_stream_window_size": stream_window.max(MIN_WINDOW), "initial_connection_window_size": i32::MAX })
}

/// The `HttpProtocolOptions` of a cluster that speaks HTTP/2.
pub fn cluster_options(stream_window: u32) -> Value {
    json!({
        "common_http_protocol_options": {
            "# resets": format!(
                "After {EARLY_RESETS} early resets an Envoy at the other end takes a connection for an attack \
                 and closes it with all its streams. Clients that give up must not cause that."
            ),
            "max_requests_per_connection": MAX_REQUESTS,
        },
        "explicit_http_config": { "http2_protocol_options": options(stream_window) },
    })
}
