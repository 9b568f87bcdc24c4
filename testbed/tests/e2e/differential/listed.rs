//! The differences from plain Envoy that docs/limits.md lists: one entry for each row, in its order.

use hyper::StatusCode;
use tokenclock_core::names::header;

use super::case::{Case, Kind, Length};
use super::record::{Difference, Part, Record, Side};
use crate::support::Setup;

/// A case in one set-up.
pub struct Exchange<'a> {
    pub case: &'a Case,
    pub setup: Setup,
    pub ours: &'a Record,
}

pub struct Listed {
    pub name: &'static str,
    covers: fn(&Exchange, &Difference) -> bool,
}

pub const LISTED: [Listed; 10] = [
    Listed { name: "Labels on the reply", covers: labels },
    Listed { name: "The chosen backend", covers: chosen_backend },
    Listed { name: "Routing before the body is read", covers: routed_unread },
    Listed { name: "The front hop's headers", covers: front_hop_headers },
    Listed { name: "Reserved headers", covers: reserved_headers },
    Listed { name: "Uncompressed streams", covers: uncompressed_stream },
    Listed { name: "Uncompressed answers to small calls", covers: uncompressed_answer },
    Listed { name: "Streams with no length", covers: stream_without_length },
    Listed { name: "HTTP/2 between the hops", covers: inner_http2 },
    Listed { name: "Requests with a length", covers: request_with_length },
];

/// The name of the entry that covers a difference. None covers a change to a signed header.
pub fn find(exchange: &Exchange, difference: &Difference) -> Option<&'static str> {
    let signed = &exchange.case.signed_headers;
    if difference.header(Side::Request).is_some_and(|name| signed.contains(&name)) {
        return None;
    }
    LISTED.iter().find(|entry| (entry.covers)(exchange, difference)).map(|entry| entry.name)
}

fn labels(exchange: &Exchange, difference: &Difference) -> bool {
    let Difference { plain, ours, .. } = difference;
    exchange.case.is_llm_call()
        && match difference.header(Side::Reply) {
            Some(header::BACKEND | header::ATTEMPTS) => ours.len() == 1,
            Some("server-timing") => ours.split_last().is_some_and(|(_, kept)| kept == plain),
            _ => false,
        }
}

fn chosen_backend(exchange: &Exchange, difference: &Difference) -> bool {
    (exchange.case.is_llm_call() || exchange.case.target.contains("/responses/resp_"))
        && difference.header(Side::Request) == Some(header::BACKEND)
        && difference.ours.len() == 1
}

fn routed_unread(Exchange { case, setup, .. }: &Exchange, difference: &Difference) -> bool {
    let most_held = if case.request.length == Length::Declared { 512 << 10 } else { 256 << 10 };
    case.kind == Kind::Lookalike
        && (*setup == Setup::DropIn || case.request.bytes().len() > most_held)
        && difference.header(Side::Request) == Some(header::BACKEND)
        && difference.ours.len() == 1
}

fn front_hop_headers(exchange: &Exchange, difference: &Difference) -> bool {
    let stamps = [header::CALL, header::START, header::ENVOY_ATTEMPT_COUNT];
    matches!(exchange.setup, Setup::TwoHops | Setup::Relay)
        && difference.header(Side::Request).is_some_and(|name| stamps.contains(&name))
        && difference.ours.len() == 1
}

fn reserved_headers(_: &Exchange, difference: &Difference) -> bool {
    let reserved = [header::BACKEND, header::CALL, header::START, header::ENVOY_ATTEMPT_COUNT];
    let is_reserved = difference.header(Side::Request).is_some_and(|name| reserved.contains(&name))
        || difference.header(Side::Reply) == Some(header::RETRY);
    is_reserved && difference.ours.is_empty()
}

fn uncompressed_stream(exchange: &Exchange, difference: &Difference) -> bool {
    exchange.case.kind == Kind::StreamingCall && is_uncompressed(exchange, difference)
}

fn uncompressed_answer(exchange: &Exchange, difference: &Difference) -> bool {
    let Exchange { case: Case { kind, request, .. }, setup, .. } = exchange;
    (*kind, *setup) == (Kind::WholeCall, Setup::DropIn)
        && request.length == Length::Declared
        && request.bytes().len() <= 28 << 10
        && request.headers["accept"] != "application/json"
        && is_uncompressed(exchange, difference)
}

/// The backend is asked for no compression, and the client gets exactly what it then sends.
fn is_uncompressed(Exchange { case, ours, .. }: &Exchange, difference: &Difference) -> bool {
    let asked_for = ours.get(Side::Request, Part::Header("accept-encoding".into()));
    if asked_for != ["identity"] {
        return false;
    }
    let body = case.reply.bytes();
    match (difference.side, &difference.part) {
        (Side::Request, Part::Header(name)) => name == "accept-encoding",
        (Side::Reply, Part::Header(name)) if name == "content-encoding" => {
            difference.ours.is_empty()
        }
        (Side::Reply, Part::Header(name)) if name == "content-length" => {
            difference.ours == [body.len().to_string()]
        }
        (Side::Reply, Part::Body) => difference.ours == [body],
        _ => false,
    }
}

fn stream_without_length(Exchange { case, .. }: &Exchange, difference: &Difference) -> bool {
    (case.kind == Kind::StreamingCall || case.reply_is_stream)
        && case.status == StatusCode::OK
        && match difference.header(Side::Reply) {
            Some("content-length") => difference.ours.is_empty(),
            Some("transfer-encoding") => difference.ours == ["chunked"],
            _ => false,
        }
}

fn inner_http2(exchange: &Exchange, difference: &Difference) -> bool {
    let Difference { part: Part::Header(name), plain, ours, .. } = difference else { return false };
    matches!(exchange.setup, Setup::TwoHops | Setup::Relay)
        && match name.as_str() {
            "cookie" => *ours == [plain.join(&b"; "[..])],
            "connection" => exchange.case.kind == Kind::WebSocket && *ours == ["upgrade"],
            _ => false,
        }
}

fn request_with_length(Exchange { case, setup, .. }: &Exchange, difference: &Difference) -> bool {
    (case.kind, *setup) == (Kind::StreamingCall, Setup::Relay)
        && match difference.header(Side::Request) {
            Some("content-length") => difference.ours == [case.request.bytes().len().to_string()],
            Some("transfer-encoding") => difference.ours.is_empty(),
            _ => false,
        }
}
