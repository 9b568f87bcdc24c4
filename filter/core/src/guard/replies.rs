//! The requests that the filter answers itself: for its status, and for the list of models.

use percent_encoding::percent_decode;
use serde::Serialize;

use super::Guard;
use crate::client::Reply;
use crate::config::Config;
use crate::headers::Headers;
use crate::time::Instant;

const MODELS: &[u8] = b"/v1/models";

/// OpenAI's fields and then Anthropic's, since the clients of both ask at this path.
#[derive(Serialize)]
struct Model<'a> {
    id: &'a str,
    object: &'a str,
    created: u32,
    owned_by: &'a str,
    r#type: &'a str,
    display_name: &'a str,
    created_at: &'a str,
}

#[derive(Serialize)]
struct List<'a> {
    object: &'a str,
    data: Vec<Model<'a>>,
    has_more: bool,
    first_id: Option<&'a String>,
    last_id: Option<&'a String>,
}

/// The answer to a request for the status path, if it is one.
pub fn status_reply(guard: &mut Guard, now: Instant, headers: &Headers) -> Option<Reply> {
    let path = guard.config.status_path.as_ref()?;
    if headers.path() != path.as_bytes() || headers.text(":method") != Some("GET") {
        return None;
    }
    reply(serde_json::to_vec(&guard.status(now)).ok()?)
}

/// The answer to a request for the list of `models`, or for one of them.
pub fn models_reply(config: &Config, headers: &Headers) -> Option<Reply> {
    let names = Some(&config.models).filter(|names| !names.is_empty())?;
    let rest =
        headers.path().strip_prefix(MODELS).filter(|_| headers.text(":method") == Some("GET"))?;
    let body = if let b"" | b"/" = rest {
        let (data, first_id, last_id) =
            (names.iter().map(|it| model(it)).collect(), names.first(), names.last());
        serde_json::to_vec(&List { object: "list", data, has_more: false, first_id, last_id })
    } else {
        let asked = percent_decode(rest.strip_prefix(b"/")?);
        serde_json::to_vec(&model(names.iter().find(|name| name.bytes().eq(asked.clone()))?))
    };
    reply(body.ok()?)
}

fn model(id: &str) -> Model<'_> {
    Model {
        id,
        object: "model",
        created: 0,
        owned_by: "tokenclock",
        r#type: "model",
        display_name: id,
        created_at: "1970-01-01T00:00:00Z",
    }
}

fn reply(body: Vec<u8>) -> Option<Reply> {
    Some(Reply { status: 200, headers: vec![("cache-control", "no-store".into())], body })
}
