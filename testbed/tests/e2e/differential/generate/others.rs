//! The traffic that shares a proxy with LLM calls.

use fastrand::Rng;
use hyper::Method;

use super::super::case::{Case, Kind, Length, Message};
use super::{any_bytes, any_text, calls, one_in, pick, streams};

const TARGETS: [(Method, &str); 22] = [
    (Method::GET, "/"),
    (Method::GET, "/health"),
    (Method::GET, "/v1/models"),
    (Method::GET, "/v1/responses/resp_1"),
    (Method::GET, "/v1/chat/completions?limit=20"),
    (Method::GET, "//files/../a%2Fb;v=1/%E5%B7%9D?q=a+b&next=/v1/chat/completions&&"),
    (Method::HEAD, "/v1/models"),
    (Method::HEAD, "/api/chat"),
    (Method::OPTIONS, "/v1/chat/completions"),
    (Method::DELETE, "/v1/responses/resp_1"),
    (Method::DELETE, "/api/delete"),
    (Method::POST, "/v1/embeddings"),
    (Method::POST, "/v1/audio/transcriptions"),
    (Method::POST, "/v1/messages/count_tokens"),
    (Method::POST, "/v1/messages/batches"),
    (Method::POST, "/v1/responses/resp_1/cancel"),
    (Method::POST, "/v1/projects/p/publishers/anthropic/models/count-tokens:rawPredict"),
    (Method::POST, "/api/pull"),
    (Method::POST, "/inference.GRPCInferenceService/ModelInfer"),
    (Method::POST, "/login?next=/v1/completions"),
    (Method::PUT, "/v1/files/file-1"),
    (Method::PATCH, "/v1/messages"),
];

pub fn request(seed: u64, rng: &mut Rng) -> Case {
    let mut case = Case::new(seed, Kind::Other);
    let (method, target) = pick(rng, &TARGETS);
    let is_upload = [Method::POST, Method::PUT, Method::PATCH].contains(&method);
    if is_upload || (method == Method::DELETE && rng.bool()) {
        case.request = upload(rng);
    }
    (case.method, case.target) = (method, target.into());
    answer(&mut case, rng);
    if case.method == Method::HEAD {
        (case.reply, case.must_stream) =
            (Message { headers: case.reply.head(), ..Message::default() }, false);
    }
    case
}

/// An application's own endpoint, at a path that an LLM server would have too.
pub fn lookalike(seed: u64, rng: &mut Rng) -> Case {
    let mut case = Case::new(seed, Kind::Lookalike);
    let targets =
        ["/api/generate", "/api/chat", "/api/surveys/42/responses", "/sms/v1/messages", "/v2/chat"];
    (case.method, case.target) = (Method::POST, pick(rng, &targets).into());
    case.request = upload(rng);
    answer(&mut case, rng);
    case
}

pub fn websocket(seed: u64, rng: &mut Rng) -> Case {
    let mut case = Case::new(seed, Kind::WebSocket);
    case.target = pick(rng, &["/v1/realtime?model=small", "/v1/responses", "/socket"]).into();
    let upgrading = |body| Message::untyped(body).with("upgrade", "websocket");
    let (sent, status, reply) = if one_in(rng, 5) {
        (Vec::new(), 401, Message::of("text/plain", "Who is there?"))
    } else {
        let accepting = upgrading(any_bytes(rng)).with("connection", "Upgrade");
        (
            any_bytes(rng),
            101,
            accepting.with("sec-websocket-accept", "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="),
        )
    };
    case.request = upgrading(sent)
        .with("connection", pick(rng, &["Upgrade", "keep-alive, Upgrade"]))
        .with("sec-websocket-version", "13")
        .with("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ==");
    case.answer(status, reply);
    case
}

fn upload(rng: &mut Rng) -> Message {
    match rng.u32(..8) {
        0 => Message::untyped(""),
        1 => Message::of("application/octet-stream", any_bytes(rng)),
        2 => {
            let part = b"--cut\r\ncontent-disposition: form-data; name=\"file\"\r\n\r\n";
            let body = [part, &*any_bytes(rng), b"\r\n--cut--\r\n"].concat();
            Message::of("multipart/form-data; boundary=cut", body)
        }
        3 => Message::of("application/x-www-form-urlencoded", "to=%2B15550100&body=Hello"),
        4 => Message::of("application/json", format!(r#"[{{"answer":"{}"}}]"#, any_text(rng))),
        _ => Message::of("application/json", format!(r#"{{"id":7,"note":"{}"}}"#, any_text(rng))),
    }
}

fn answer(case: &mut Case, rng: &mut Rng) {
    let json = |body: String| Message::of("application/json", body);
    match rng.u32(..12) {
        0 => case.answer(pick(rng, &[200, 201, 202]), Message::untyped("")),
        1 => case.answer(pick(rng, &[204, 304]), Message::default()),
        2 => calls::redirect(case, rng),
        3 => case.answer(200, Message::of("application/octet-stream", any_bytes(rng))),
        // An application's errors are its own affair, whatever they look like.
        4 => {
            let error = json(r#"{"error":{"code":503,"message":"Loading model"}}"#.into());
            let status = pick(rng, &[200, 400, 404, 429, 500, 503]);
            case.answer(status, error.with("retry-after", "1"));
        }
        5 => {
            let events = format!("event: progress\ndata: {}\n\ndata: no end", any_text(rng));
            let reply = Message::of("text/event-stream", events);
            case.answer(200, Message { length: Length::Undeclared, ..reply });
            case.must_stream = true;
        }
        6 => {
            case.answer(200, streams::CHAT.reply(rng));
            case.must_stream = true;
        }
        _ => {
            let reply = json(format!(r#"{{"data":["{}"]}}"#, any_text(rng)));
            case.answer(pick(rng, &[200, 200, 201]), reply);
        }
    }
}
