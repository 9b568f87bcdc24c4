//! The real host.

#![allow(clippy::disallowed_methods, reason = "this is the one place for host calls")]

use core::time::Duration;
use std::time::UNIX_EPOCH;

use proxy_wasm::hostcalls;
use proxy_wasm::types::{BufferType, MapType, MetricType};
use tokenclock_core::client::{Change, Reply};
use tokenclock_core::store::Store;
use tokenclock_core::telemetry::metrics::{Kind, Sink};
use tokenclock_core::time::Instant;

use super::{CLAIM, HeaderBlock, Host, Property, Side, raw};

#[derive(Clone, Copy)]
pub struct Envoy;

fn header_map(side: Side) -> MapType {
    match side {
        Side::Request => MapType::HttpRequestHeaders,
        Side::Response => MapType::HttpResponseHeaders,
    }
}

fn body(side: Side) -> BufferType {
    match side {
        Side::Request => BufferType::HttpRequestBody,
        Side::Response => BufferType::HttpResponseBody,
    }
}

fn read(buffer: BufferType, start: usize, len: usize) -> Vec<u8> {
    hostcalls::get_buffer(buffer, start, len).ok().flatten().unwrap_or_default()
}

impl Host for Envoy {
    fn now(&self) -> Instant {
        raw::now()
    }

    fn since_epoch(&self) -> Duration {
        let now = hostcalls::get_current_time().unwrap_or(UNIX_EPOCH);
        now.duration_since(UNIX_EPOCH).unwrap_or_default()
    }

    fn configuration(&self) -> Vec<u8> {
        read(BufferType::PluginConfiguration, 0, usize::MAX)
    }

    fn set_tick_period(&self, period: Duration) {
        _ = hostcalls::set_tick_period(period);
    }

    fn enter(&self, context: u32) -> bool {
        hostcalls::set_effective_context(context).is_ok()
    }

    fn property(&self, property: Property) -> Vec<u8> {
        raw::property(match property {
            Property::PluginName => "plugin_name",
            Property::RootId => "plugin_root_id",
            Property::Cluster => "xds\0cluster_name",
            Property::ResponseDetails => "response\0code_details",
            Property::RequestSize => "request\0total_size",
            Property::UpstreamAddress => "upstream\0address",
            Property::UpstreamHosts => "upstream\0num_endpoints",
            Property::PickedEndpoints => {
                "metadata\0filter_metadata\0envoy.lb\0x-gateway-destination-endpoint"
            }
            Property::Claim => CLAIM,
        })
    }

    fn set_filter_state(&self, name: &str, value: &str) -> bool {
        raw::set_property(name, value)
    }

    fn make_write_once(&self, name: &str) {
        // Envoy's `DeclarePropertyArguments` in protobuf: a `name` under 128 bytes, and `readonly`.
        let arguments = [&[0x0A, name.len() as u8], name.as_bytes(), &[0x10, 1]].concat();
        _ = hostcalls::call_foreign_function("declare_property", Some(&arguments));
    }

    fn headers(&self, side: Side) -> HeaderBlock {
        HeaderBlock::new(raw::header_pairs(header_map(side)))
    }

    fn request_header(&self, name: &str) -> Vec<u8> {
        raw::header_value(MapType::HttpRequestHeaders, name)
    }

    fn add_response_header(&self, name: &str, value: &[u8]) {
        raw::add_header(MapType::HttpResponseHeaders, name, value);
    }

    /// Envoy makes the map in order to remove from it.
    fn add_empty_trailers(&self) {
        raw::change_header(MapType::HttpResponseTrailers, &Change::Remove("none"));
    }

    fn change_header(&self, side: Side, change: &Change) {
        raw::change_header(header_map(side), change);
    }

    fn read_body(&self, side: Side, start: usize, len: usize) -> Vec<u8> {
        read(body(side), start, len)
    }

    fn replace_body(&self, side: Side, len: usize, with: &[u8]) -> bool {
        raw::set_buffer(body(side), 0, len, with)
    }

    fn append_response_body(&self, bytes: &[u8]) -> bool {
        raw::set_buffer(BufferType::HttpResponseBody, i32::MAX as usize, 0, bytes)
    }

    fn resume(&self, side: Side) {
        _ = match side {
            Side::Request => hostcalls::resume_http_request(),
            Side::Response => hostcalls::resume_http_response(),
        };
    }

    fn send_reply(&self, reply: &Reply) {
        let own = reply.headers.iter().map(|(name, value)| (*name, value.as_str()));
        let headers = own.chain([("content-type", "application/json")]).collect();
        _ = hostcalls::send_http_response(reply.status.into(), headers, Some(&reply.body));
    }

    fn send_status(&self, status: u16, body: &[u8]) {
        _ = hostcalls::send_http_response(status.into(), Vec::new(), Some(body));
    }

    fn call_out(
        &self,
        cluster: &str,
        headers: Vec<(&str, &str)>,
        body: &[u8],
        limit: Duration,
    ) -> Option<u32> {
        hostcalls::dispatch_http_call(cluster, headers, Some(body), Vec::new(), limit).ok()
    }

    fn reset(&self) {
        _ = hostcalls::reset_http_response();
    }

    fn register_queue(&self, name: &str) -> Option<u32> {
        hostcalls::register_shared_queue(name).ok()
    }

    fn enqueue(&self, queue: u32) -> bool {
        hostcalls::enqueue_shared_queue(queue, Some(b"!")).is_ok()
    }

    fn dequeue(&self, queue: u32) -> bool {
        matches!(hostcalls::dequeue_shared_queue(queue), Ok(Some(_)))
    }
}

impl Store for Envoy {
    fn get(&self, key: &str) -> Option<(Vec<u8>, u32)> {
        let (value, version) = hostcalls::get_shared_data(key).ok()?;
        Some((value.unwrap_or_default(), version?))
    }

    fn swap(&self, key: &str, value: &[u8], version: u32) -> bool {
        hostcalls::set_shared_data(key, Some(value), Some(version)).is_ok()
    }

    fn ring(&self, bell: u32) {
        self.enqueue(bell);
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
