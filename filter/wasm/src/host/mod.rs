//! The calls into Envoy: a trait, the real host, and a model of Envoy for native tests.
//!
//! Clippy bans the SDK's host calls everywhere else; see `clippy.toml`.

#[cfg(target_arch = "wasm32")]
pub mod envoy;
mod headers;
#[cfg(test)]
pub mod model;
#[cfg(target_arch = "wasm32")]
mod raw;

pub use headers::HeaderBlock;

use core::time::Duration;

use tokenclock_core::client::{Change, Reply};
use tokenclock_core::store::Store;
use tokenclock_core::telemetry::metrics::Sink;
use tokenclock_core::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Request,
    Response,
}

/// What a stream's callback tells Envoy to do with what it has shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Continue,
    Pause,
}

/// What a callback shows after the headers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Piece {
    /// While Envoy buffers the body, `size` is that of the whole buffer.
    Body {
        size: usize,
        end: bool,
    },
    Trailers,
}

impl Piece {
    pub fn is_last(self) -> bool {
        matches!(self, Self::Body { end: true, .. } | Self::Trailers)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Property {
    PluginName,
    RootId,
    /// The cluster of the route that Envoy has matched.
    Cluster,
    /// Envoy's words for where the response came from, or why the stream ended.
    ResponseDetails,
    /// The bytes of the request that Envoy has (header names and values, and body), as a
    /// little-endian `u64`.
    RequestSize,
    /// The host that has the request, once Envoy's router has chosen one.
    UpstreamAddress,
    /// The number of hosts in its cluster, as a little-endian `u64`.
    UpstreamHosts,
    /// The hosts that an endpoint picker has chosen.
    PickedEndpoints,
    /// The stream's filter state of the name [`CLAIM`].
    Claim,
}

pub const CLAIM: &str = "tokenclock_claim";

/// Calls about a stream go to Envoy's current context. None panics, whatever phase that is in.
pub trait Host: Store + Sink + Clone + 'static {
    /// The monotonic clock.
    fn now(&self) -> Instant;
    /// The wall clock.
    fn since_epoch(&self) -> Duration;
    /// Only while a root context is being configured.
    fn configuration(&self) -> Vec<u8>;
    /// Zero stops the ticks.
    fn set_tick_period(&self, period: Duration);
    /// Makes a context the current one until this callback returns, and says whether it exists.
    fn enter(&self, context: u32) -> bool;

    /// Empty if Envoy has none.
    fn property(&self, property: Property) -> Vec<u8>;
    /// Sets the stream's filter state `wasm.<name>`, and says whether it could.
    fn set_filter_state(&self, name: &str, value: &str) -> bool;
    /// Once a stream of the current root context has set this filter state, nobody can set it again.
    fn make_write_once(&self, name: &str);

    fn headers(&self, side: Side) -> HeaderBlock;
    /// Empty if there is none.
    fn request_header(&self, name: &str) -> Vec<u8>;
    /// Any change to a request's headers also makes Envoy match its route again.
    fn change_header(&self, side: Side, change: &Change);
    fn add_response_header(&self, name: &str, value: &[u8]);
    /// Only in the response's last body callback, which then is not the end.
    fn add_empty_trailers(&self);
    fn read_body(&self, side: Side, start: usize, len: usize) -> Vec<u8>;
    /// Replaces the first `len` bytes of the body that Envoy shows, and says whether it could.
    fn replace_body(&self, side: Side, len: usize, with: &[u8]) -> bool;
    fn append_response_body(&self, bytes: &[u8]) -> bool;

    /// Sends on what is paused, once the current callback has returned.
    fn resume(&self, side: Side);
    /// Answers the client with JSON, once the current callback has returned.
    fn send_reply(&self, reply: &Reply);
    /// The same with any body, and with headers that are still to be added.
    fn send_status(&self, status: u16, body: &[u8]);
    /// Resets the stream, once the current callback has returned.
    fn reset(&self);

    /// Starts a request. The context of this callback hears of its end, by this token.
    fn call_out(
        &self,
        cluster: &str,
        headers: Vec<(&str, &str)>,
        body: &[u8],
        limit: Duration,
    ) -> Option<u32>;

    /// From now on the queue's messages wake the current root context.
    fn register_queue(&self, name: &str) -> Option<u32>;
    /// Sends a message that says nothing.
    fn enqueue(&self, queue: u32) -> bool;
    /// Says whether there was a message.
    fn dequeue(&self, queue: u32) -> bool;

    fn text_property(&self, property: Property) -> String {
        String::from_utf8(self.property(property)).unwrap_or_default()
    }

    fn change_headers(&self, side: Side, changes: &[Change]) {
        changes.iter().for_each(|change| self.change_header(side, change));
    }
}
