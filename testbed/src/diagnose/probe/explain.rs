//! Says in plain words why a request failed.

use tokenclock_core::wire::{ErrorKind, classify_error};

use super::target::Target;
use crate::diagnose::report::format;
use crate::diagnose::timing::{Ending, Reply};

const LONGEST_QUOTE: usize = 240;
const MOST_MODELS: usize = 10;

pub fn error_kind(reply: &Reply) -> Option<ErrorKind> {
    let status = reply.status.filter(|_| matches!(reply.ending, Ending::HttpError(_)))?;
    Some(classify_error(status, &reply.body))
}

fn is_refused(reply: &Reply) -> bool {
    matches!(&reply.ending, Ending::NoResponse(why) if why.to_lowercase().contains("refused"))
}

/// llama.cpp closes a connection after a stream without saying so, and the next request may have
/// been written to it already. That is no failure of the server.
pub fn met_closed_connection(reply: &Reply) -> bool {
    let closed =
        |why: &str| ["closed", "reset", "Broken pipe"].iter().any(|word| why.contains(word));
    matches!(&reply.ending, Ending::NoResponse(why) if closed(why)) && reply.total.as_secs() < 1
}

/// While it loads its model, llama.cpp says so and vLLM refuses connections.
pub fn may_be_loading(reply: &Reply) -> bool {
    is_refused(reply) || error_kind(reply) == Some(ErrorKind::Loading)
}

/// Whether the reply held a stream of tokens, or at least began as one.
pub fn is_stream(reply: &Reply) -> bool {
    reply.tokens > 1
        || reply.header("content-type").is_some_and(|kind| kind.contains("event-stream"))
}

/// Whether the other requests would fail in the same way, as opposed to a sign of load.
pub fn is_hopeless(reply: &Reply) -> bool {
    match reply.ending {
        Ending::NoResponse(_) => true,
        Ending::Reset(_) if reply.is_too_large() => true,
        Ending::HttpError(_) => {
            reply.status < Some(400)
                || matches!(error_kind(reply), Some(ErrorKind::Rejected | ErrorKind::Loading))
        }
        Ending::Left => reply.first_token.is_none(),
        _ => !is_stream(reply),
    }
}

/// The server's own message, short, on one line, and without the key.
pub fn quote(reply: &Reply, target: &Target) -> String {
    let text = reply.text();
    let last_event = text
        .lines()
        .rev()
        .filter_map(|line| line.strip_prefix("data:"))
        .find(|data| data.contains("error"));
    let json =
        last_event.and_then(|data| serde_json::from_str(data).ok()).unwrap_or_else(|| reply.json());
    let message = [&json["error"]["message"], &json["error"], &json["message"], &json["detail"]]
        .into_iter()
        .find_map(|v| v.as_str());
    let mut message = message.unwrap_or(&text).split_whitespace().collect::<Vec<_>>().join(" ");
    if let Some(key) = &target.key.value {
        message = message.replace(key, "[key]");
    }
    match message.chars().next() {
        None | Some('<') => String::new(),
        Some(_) => format!(
            " It said: {}",
            format::printable(&message.chars().take(LONGEST_QUOTE).collect::<String>())
        ),
    }
}

pub fn offer(models: &[String]) -> String {
    let names: Vec<_> = models
        .iter()
        .take(MOST_MODELS)
        .map(|name| format::printable(&format::name(name)))
        .collect();
    let more = if models.len() > MOST_MODELS {
        format!(" and {} more", models.len() - MOST_MODELS)
    } else {
        String::new()
    };
    format!("It serves {}{more}.", names.join(", "))
}

/// What happened, and what to do about it.
pub fn failure(reply: &Reply, target: &Target) -> String {
    let (name, url, variable) = (&target.name, target.shown_url(), &target.key.variable);
    let status = reply.status.unwrap_or(0);
    let text = match (&reply.ending, status) {
        (Ending::NoResponse(why), _) => return no_response(reply, why, target),
        (Ending::Left, _) => return format!("{name} did not finish its answer within --timeout."),
        (Ending::Reset(why), _) if reply.is_too_large() => return format!("{name} sent {why}."),
        (Ending::Reset(why), _) => return format!("{name} broke off its answer: {why}."),
        (Ending::HttpError(Some(reason)) | Ending::ErrorEvent(Some(reason)), _) => {
            return format!("the tokenclock filter at {name} ended the call: {reason}.");
        }
        (_, 300..=399) => {
            let to = reply
                .header("location")
                .and_then(|to| to.split('?').next())
                .unwrap_or("another address");
            return format!("{url} redirects to {to}. Probe the address that it leads to.");
        }
        (_, 401 | 403) if target.key.value.is_some() => {
            format!("{name} rejected the API key in {variable} ({status}).")
        }
        (_, 401 | 403) => format!(
            "{name} wants an API key ({status}). Put it in {variable}, or see --api-key-env."
        ),
        (_, 404 | 405) => format!(
            "{url} was not found ({status}). The URL should be the API's base, which often ends \
             in /v1."
        ),
        (Ending::HttpError(_), _) => match error_kind(reply) {
            Some(ErrorKind::Loading) => format!(
                "{name} is still loading its model. With --cold the probe waits, and times that."
            ),
            Some(ErrorKind::Throttled) => format!(
                "{name} is limiting requests ({status}). Try a lower --rate or --concurrency."
            ),
            Some(ErrorKind::ContextLength) => {
                format!("the prompt is too long for the model at {name}.")
            }
            Some(ErrorKind::Rejected) => format!(
                "{name} rejected the request ({status}); --extra-body can change its fields."
            ),
            _ => format!("{name} failed with status {status}."),
        },
        _ if !is_stream(reply) => {
            let kind = reply.header("content-type").unwrap_or("no content type");
            return format!(
                "{url} answered with {kind}, not a stream of tokens. Is it an OpenAI-compatible \
                 API that streams?"
            );
        }
        (Ending::ErrorEvent(_), _) => format!("{name} sent an error in its stream."),
        _ => return format!("{name} ended its stream before the answer was finished."),
    };
    text + &quote(reply, target)
}

fn no_response(reply: &Reply, why: &str, target: &Target) -> String {
    let (name, lower) = (&target.name, why.to_lowercase());
    let says = |words: &[&str]| words.iter().any(|word| lower.contains(word));
    if is_refused(reply) {
        format!(
            "nothing is listening at {name}. Check the port; if the server is still starting, \
             --cold waits for it."
        )
    } else if says(&["dns error"]) {
        format!("the host of {name} has no address. Check its spelling.")
    } else if says(&["certificate"]) {
        format!(
            "the certificate of {name} is not trusted; SSL_CERT_FILE can name your own \
             authority's ({why})."
        )
    } else if says(&["corrupt message", "invalidcontenttype", "handshake"]) {
        format!("{name} does not answer in TLS. Try http:// ({why}).")
    } else if says(&["invalid http", "parse"]) {
        format!("{name} does not answer in plain HTTP. Try https:// ({why}).")
    } else {
        format!("{name} gave no response: {why}.")
    }
}

/// Like [`failure`], but first asks whether the server has the model at all.
pub async fn hopeless(reply: &Reply, target: &Target) -> String {
    if let (Some(model), Some(400 | 404 | 422)) = (&reply.model, reply.status) {
        let (models, said) = (target.models().await.unwrap_or_default(), quote(reply, target));
        let blames_model =
            reply.status == Some(404) && said.contains(model.as_str()) && said.contains("model");
        if blames_model || !(models.is_empty() || models.contains(model)) {
            let more = if models.is_empty() { said } else { format!(" {}", offer(&models)) };
            return format!("{} has no model named {model:?}.{more}", target.name);
        }
    }
    failure(reply, target)
}
