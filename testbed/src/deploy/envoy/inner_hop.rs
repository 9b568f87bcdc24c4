//! The connection between two hops: to an internal listener, or from a sidecar to a gateway.
//!
//! It must let through whatever the outer connections have accepted, with the headers that the hops
//! have added since.

use serde_json::{Value, json};

use super::document::extend;
use super::http2;

/// Envoy's defaults, which the outer connections keep, are 100 headers and 60 KiB.
const MAX_HEADERS: u32 = 200;
const MAX_HEADERS_KIB: u32 = 96;
const HEADER_ROOM: &str =
    "Room for the headers that the two hops add to a client's or a backend's.";

/// Keys for the connection manager that has the filter.
pub fn listener_end() -> Value {
    json!({
        "# headers": HEADER_ROOM,
        "max_request_headers_kb": MAX_HEADERS_KIB,
        "common_http_protocol_options": { "max_headers_count": MAX_HEADERS },
    })
}

/// The `HttpProtocolOptions` of the cluster that leads to an internal listener.
pub fn cluster_end(stream_window: u32) -> Value {
    let mut options = json!({ "# http2": "HTTP/2 needs less memory here than HTTP/1.1." });
    extend(&mut options, http2::cluster_options(stream_window));
    let room = json!({
        "# headers": HEADER_ROOM,
        "max_headers_count": MAX_HEADERS,
        "max_response_headers_kb": MAX_HEADERS_KIB,
    });
    extend(&mut options["common_http_protocol_options"], room);
    options
}
