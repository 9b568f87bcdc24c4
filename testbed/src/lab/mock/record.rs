//! What a scripted backend saw.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::{HeaderMap, Method, Version};
use tokio::sync::watch;

/// One request, recorded once its body had arrived.
#[derive(Clone, Debug)]
pub struct Received {
    /// Its place in the order of arrival, from 0.
    pub number: usize,
    pub method: Method,
    /// With the query.
    pub path: String,
    pub version: Version,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub arrived: Instant,
    /// How and when the response ended; `None` while it is open.
    pub ended: Option<(End, Instant)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    /// The script ran to its last step.
    Completed,
    /// The script reset the response.
    Reset,
    /// The peer left first, or the backend was stopped.
    Cancelled,
}

impl Received {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The body, or `null` if it is not JSON.
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn cancelled(&self) -> bool {
        matches!(self.ended, Some((End::Cancelled, _)))
    }

    /// From arrival to the end of the response.
    pub fn duration(&self) -> Option<Duration> {
        self.ended.map(|(_, at)| at - self.arrived)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub requests: usize,
    pub cancelled: usize,
    pub in_flight: usize,
    pub peak_in_flight: usize,
}

#[derive(Default)]
pub(super) struct Record {
    pub counts: Counts,
    pub requests: BTreeMap<usize, Received>,
    pub counts_only: bool,
}

pub(super) type SharedRecord = Arc<watch::Sender<Record>>;

/// A request in flight. Dropping it before [`end`](Self::end) records a cancellation.
pub struct OpenRequest {
    record: Option<SharedRecord>,
    number: usize,
}

impl OpenRequest {
    /// Numbers and records `request`.
    pub(super) fn begin(record: SharedRecord, request: &mut Received) -> Self {
        record.send_modify(|Record { counts, requests, counts_only }| {
            request.number = counts.requests;
            counts.requests += 1;
            counts.in_flight += 1;
            counts.peak_in_flight = counts.peak_in_flight.max(counts.in_flight);
            if !*counts_only {
                requests.insert(request.number, request.clone());
            }
        });
        Self { record: Some(record), number: request.number }
    }

    pub fn end(&mut self, end: End) {
        let Some(record) = self.record.take() else { return };
        record.send_modify(|record| {
            record.counts.in_flight -= 1;
            record.counts.cancelled += usize::from(end == End::Cancelled);
            if let Some(request) = record.requests.get_mut(&self.number) {
                request.ended = Some((end, Instant::now()));
            }
        });
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.end(End::Cancelled);
    }
}
