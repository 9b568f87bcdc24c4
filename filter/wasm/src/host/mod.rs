//! Calls into Envoy. None of them can panic, whatever phase a stream is in.

#[allow(unsafe_code)]
mod raw;

pub use raw::{now, property, set_buffer, set_property};

use std::time::UNIX_EPOCH;

use proxy_wasm::hostcalls;
use proxy_wasm::types::{MapType, MetricType};
use tokenclock_core::attempt::{Change, Reply};
use tokenclock_core::headers::Headers;
use tokenclock_core::metrics::{Kind, Sink};
use tokenclock_core::shared::Store;

/// Shared data and metrics.
pub struct Envoy;

impl Store for Envoy {
    fn get(&self, key: &str) -> Option<(Vec<u8>, u32)> {
        let (value, version) = hostcalls::get_shared_data(key).ok()?;
        Some((value.unwrap_or_default(), version?))
    }

    fn swap(&self, key: &str, value: &[u8], version: u32) -> bool {
        hostcalls::set_shared_data(key, Some(value), Some(version)).is_ok()
    }
}

impl Sink for Envoy {
    fn define(&mut self, kind: Kind, name: &str) -> Option<u32> {
        let kind = match kind {
            Kind::Counter => MetricType::Counter,
            Kind::Gauge => MetricType::Gauge,
            Kind::Histogram => MetricType::Histogram,
        };
        hostcalls::define_metric(kind, name).ok()
    }

    fn record(&mut self, _: Kind, id: u32, value: u64) {
        // Recording to a counter adds to it.
        _ = hostcalls::record_metric(id, value);
    }
}

pub fn unix_ms() -> u64 {
    let now = hostcalls::get_current_time().ok().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
    now.unwrap_or_default().as_millis() as u64
}

/// A property as text, or nothing. The parts of `path` are separated by NUL.
pub fn text_property(path: &str) -> String {
    String::from_utf8(property(path)).unwrap_or_default()
}

/// A copy of a header map, fetched in one call.
pub struct HeaderBlock(Vec<u8>);

impl HeaderBlock {
    pub fn fetch(map: MapType) -> Self {
        Self(raw::header_pairs(map))
    }

    /// The block is a count, each pair's two lengths, then the names and values with a NUL each.
    pub fn headers(&self) -> Headers<'_> {
        let mut words = self.0.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word) as usize);
        let count = words.next().unwrap_or(0).min(self.0.len() / 8);
        let mut text = self.0.get(4 + 8 * count..).unwrap_or_default();
        let mut next = || {
            let (field, rest) = text.split_at_checked(words.next()?)?;
            text = rest.get(1..)?;
            Some(field)
        };
        let mut pairs = Vec::with_capacity(count);
        while let Some((name, value)) = (pairs.len() < count).then(|| next().zip(next())).flatten()
        {
            pairs.push((str::from_utf8(name).unwrap_or(""), value));
        }
        Headers(pairs)
    }
}

/// Any change to a request's headers also makes Envoy match its route again.
pub fn change_headers(map: MapType, changes: &[Change]) {
    changes.iter().for_each(|change| raw::change_header(map, change));
}

/// Envoy sends it once the current callback has returned.
pub fn send(reply: &Reply) {
    let own = reply.headers.iter().map(|(name, value)| (*name, value.as_str()));
    let headers = own.chain([("content-type", "application/json")]).collect();
    _ = hostcalls::send_http_response(reply.status.into(), headers, Some(&reply.body));
}
