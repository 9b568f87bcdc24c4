//! How a case travels: HTTP versions, encodings, framing and pace.

use fastrand::Rng;
use hyper::header::HeaderValue;
use hyper::{StatusCode, Version};

use super::super::case::{Case, Compression, Kind, Length, Message};
use super::super::encoding::Encoding;
use super::super::pace::{Cuts, Pace};
use super::{one_in, pick};
use crate::support::ms;

pub fn choose(case: &mut Case, rng: &mut Rng) {
    (case.request.pace, case.reply.pace) = (pace(rng), pace(rng));
    if case.kind == Kind::WebSocket {
        return;
    }
    case.client_version = match rng.u32(..10) {
        0 => Version::HTTP_10,
        1..4 => Version::HTTP_2,
        _ => Version::HTTP_11,
    };
    case.backend_version = if one_in(rng, 3) { Version::HTTP_2 } else { Version::HTTP_11 };
    if case.request.body.is_some() {
        send_request(case, rng);
    }
    if case.reply.body.is_some() {
        send_reply(case, rng);
    }
}

fn send_request(case: &mut Case, rng: &mut Rng) {
    let request = &mut case.request;
    if one_in(rng, 12) {
        *request = request.encoded(pick(rng, &Encoding::ALL));
    }
    if case.client_version == Version::HTTP_10 {
        return;
    }
    if one_in(rng, 4) {
        request.length = Length::Undeclared;
        if one_in(rng, 3) {
            add_trailer(request, "x-checksum");
        }
    }
    if one_in(rng, 8) && !request.bytes().is_empty() {
        request.add("expect", "100-continue");
    }
}

fn send_reply(case: &mut Case, rng: &mut Rng) {
    let encoding = pick(rng, &Encoding::ALL);
    case.compression = match rng.u32(..16) {
        0 if case.status == StatusCode::OK => Compression::Always(encoding),
        1..8 => Compression::IfAccepted(encoding),
        _ => Compression::Never,
    };
    let reply = &mut case.reply;
    if case.backend_version == Version::HTTP_11 && one_in(rng, 12) {
        reply.length = Length::UntilClose;
    } else if one_in(rng, 4) {
        reply.length = Length::Undeclared;
    }
    if reply.length == Length::Undeclared && one_in(rng, 5) {
        add_trailer(reply, "grpc-status");
        if case.client_version != Version::HTTP_10 {
            case.request.add("te", "trailers");
        }
    }
    let is_large = reply.bytes().len() > 200_000;
    if one_in(rng, if is_large { 2 } else { 20 }) {
        case.reader_rests = ms(rng.u64(10..120));
    }
}

fn add_trailer(message: &mut Message, name: &'static str) {
    message.add("trailer", name);
    message.trailers.insert(name, HeaderValue::from_static("0"));
}

fn pace(rng: &mut Rng) -> Pace {
    let cuts = match rng.u32(..5) {
        0 | 1 => Cuts::None,
        2 => Cuts::Events,
        _ => {
            let mut shares: Vec<_> = (0..rng.usize(1..10)).map(|_| rng.f32()).collect();
            shares.sort_by(f32::total_cmp);
            Cuts::At(shares)
        }
    };
    // The longest outlasts the filter's own short waits.
    let pause = one_in(rng, 6).then(|| (rng.usize(..4), ms(pick(rng, &[20, 120, 450]))));
    Pace { cuts, pause }
}
