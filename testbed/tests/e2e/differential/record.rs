//! What the backend and the client saw of one exchange, in a form that can be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::Incoming;
use tokio::sync::Notify;

use super::case::excerpt;

/// Plain Envoy makes these values anew for each exchange, unless the sender gave one.
const NEVER_THE_SAME: [&str; 2] = ["date", "x-request-id"];
/// How the values of those headers that a sender gives end.
const GIVEN: [&str; 2] = ["2020 00:00:00 GMT", "-given"];
/// Plain Envoy adds this only if the request's end happens to reach it before the reply's start.
const BY_CHANCE: &str = "x-envoy-upstream-service-time";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    /// As the backend received it. A request that came twice has each value twice.
    Request,
    /// As the client received it.
    Reply,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// The method and target, or the status and any interim status.
    Line,
    Header(String),
    Body,
    Trailer(String),
    /// What went wrong, such as a reset or a hang.
    Mishap,
}

/// The order of values counts only within a part.
#[derive(Default)]
pub struct Record {
    parts: Mutex<BTreeMap<(Side, Part), Vec<Bytes>>>,
    /// The client has had a byte of the reply's body.
    pub first_byte: Notify,
}

/// A part that plain Envoy and a set-up do not agree on.
pub struct Difference {
    pub side: Side,
    pub part: Part,
    pub plain: Vec<Bytes>,
    pub ours: Vec<Bytes>,
}

impl Record {
    pub fn note(&self, side: Side, part: Part, value: impl Into<Bytes>) {
        self.parts.lock().unwrap().entry((side, part)).or_default().push(value.into());
    }

    pub fn note_headers(&self, side: Side, headers: &HeaderMap) {
        for (name, value) in headers.iter().filter(|(name, _)| *name != BY_CHANCE) {
            let is_given = GIVEN.iter().any(|end| value.as_bytes().ends_with(end.as_bytes()));
            let is_new = NEVER_THE_SAME.contains(&name.as_str()) && !is_given;
            let value = if is_new { b"(Envoy's own)" } else { value.as_bytes() };
            self.note(side, Part::Header(name.to_string()), value.to_vec());
        }
    }

    /// Reads a body to its end, resting first and after each 256 KiB.
    pub async fn note_body(&self, side: Side, mut body: Incoming, rests: Duration) {
        let (mut bytes, mut next_rest) = (Vec::new(), 0);
        loop {
            if !rests.is_zero() && bytes.len() >= next_rest {
                tokio::time::sleep(rests).await;
                next_rest += 256 << 10;
            }
            match body.frame().await.map(|frame| frame.map(|frame| frame.into_data())) {
                None => break,
                Some(Ok(Ok(data))) => {
                    bytes.extend_from_slice(&data);
                    if side == Side::Reply && !data.is_empty() {
                        self.first_byte.notify_one();
                    }
                }
                Some(Ok(Err(trailers))) => {
                    for (name, value) in trailers.trailers_ref().unwrap() {
                        self.note(side, Part::Trailer(name.to_string()), value.as_bytes().to_vec());
                    }
                }
                Some(Err(error)) => break self.note(side, Part::Mishap, format!("{error:?}")),
            }
        }
        self.note(side, Part::Body, bytes);
    }

    pub fn get(&self, side: Side, part: Part) -> Vec<Bytes> {
        self.parts.lock().unwrap().get(&(side, part)).cloned().unwrap_or_default()
    }

    pub fn differences(plain: &Self, ours: &Self) -> Vec<Difference> {
        let keys = |record: &Self| record.parts.lock().unwrap().keys().cloned().collect::<Vec<_>>();
        let keys: BTreeSet<_> = keys(plain).into_iter().chain(keys(ours)).collect();
        let compare = |(side, part): (Side, Part)| Difference {
            plain: plain.get(side, part.clone()),
            ours: ours.get(side, part.clone()),
            side,
            part,
        };
        keys.into_iter().map(compare).filter(|it| it.plain != it.ours).collect()
    }
}

impl Difference {
    /// The header's name, if this is about a header on that side.
    pub fn header(&self, side: Side) -> Option<&str> {
        match &self.part {
            Part::Header(name) if self.side == side => Some(name),
            _ => None,
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Long values are shown from a little before the first byte in which they differ.
        let same = self.plain.first().zip(self.ours.first()).map_or(0, |(plain, ours)| {
            plain.iter().zip(ours).take_while(|(plain, ours)| plain == ours).count()
        });
        let from = same.saturating_sub(40);
        let show = |values: &[Bytes]| {
            let shown: Vec<_> =
                values.iter().map(|value| excerpt(value.get(from..).unwrap_or(value))).collect();
            if shown.is_empty() { "nothing".into() } else { shown.join(" and ") }
        };
        let place = if from > 0 { format!(" from byte {from}") } else { String::new() };
        let (plain, ours) = (show(&self.plain), show(&self.ours));
        write!(f, "{:?} {:?}{place}: {ours}, where plain Envoy gives {plain}", self.side, self.part)
    }
}
