//! What Envoy says when a backend resets while the filter holds its headers.
//!
//! Envoy then answers past the filter, with plain text. These mappers rewrite that reply: with two
//! hops into a request for another pass, and otherwise into an error in the client's dialect.

use std::time::Duration;

use serde_json::{Value, json};
use tokenclock_core::config::{Config, Pattern};
use tokenclock_core::names::{Outcome, header};
use tokenclock_core::wire::{Api, Failure, Operation};

use super::bootstrap::{FILTER, extension};
use super::document::extend;
use super::routes::set_header;
use super::{ProxySettings, listeners, removal};

/// In CEL. Envoy makes such a reply only while the response's headers have not gone out.
const HELD_RESET: &str =
    "response.code_details.startsWith('upstream_reset_after_response_started')";
/// The most that `retry.max_attempts` can be.
const MAX_ATTEMPTS: u32 = 16;
/// The filter polls a loading model no faster than this.
const POLLS_PER_SECOND: u32 = 4;

/// The filter's own answer when it sees a reset.
const FAILURE: Failure<'static> = Failure {
    status: 503,
    reason: Outcome::UpstreamError,
    message: "the backend reset the connection before it had answered",
};

/// The paths whose errors may not have OpenAI's form, each as a start and the ending that Envoy
/// knows it by. The filter says which dialect each has.
const PATHS: [(&str, &str); 14] = [
    ("", "/v1/messages"),
    ("/anthropic/models/m:", "streamRawPredict"),
    ("/anthropic/models/m:", "rawPredict"),
    ("/models/m:", "streamGenerateContent"),
    ("/models/m:", "generateContent"),
    ("/v1beta", "/interactions"),
    ("", "/api/chat"),
    ("", "/api/generate"),
    ("", "/generate_stream"),
    ("", "/v2/chat"),
    ("/model/m", "/converse"),
    ("/model/m", "/converse-stream"),
    ("/model/m", "/invoke"),
    ("/model/m", "/invoke-with-response-stream"),
];

/// Where a mapper finds the request's headers.
#[derive(Clone, Copy, Debug)]
pub enum Headers {
    InRequest,
    /// In the copy that [`removal::saving_filter`] has made.
    Saved,
}

impl Headers {
    fn in_cel(self, name: &str) -> String {
        match self {
            Self::InRequest => format!("request.headers['{name}']"),
            Self::Saved => format!("metadata.filter_metadata['{FILTER}']['{name}']"),
        }
    }

    fn backend(self) -> Value {
        let format = match self {
            Self::InRequest => format!("%REQ({})%", header::BACKEND),
            Self::Saved => format!("%DYNAMIC_METADATA({FILTER}:{})%", header::BACKEND),
        };
        set_header(header::BACKEND, &format)
    }
}

/// Keys for the connection manager that has the filter.
pub fn local_replies(proxy: &ProxySettings) -> Value {
    if !proxy.setup.holds_headers() {
        return json!({});
    }
    let headers = if removal::saves_headers(proxy) { Headers::Saved } else { Headers::InRequest };
    json!({ "local_reply_config": local_reply_config(proxy, headers) })
}

/// The first mapper that matches is used.
pub fn local_reply_config(proxy: &ProxySettings, headers: Headers) -> Value {
    let config = proxy.parsed_config();
    let mut mappers = Vec::new();
    if proxy.setup.has_two_hops() && config.as_ref().is_some_and(Config::has_front_hop) {
        mappers.push(mark_for_retry(listeners::longest_call(proxy), headers));
    } else {
        for (pattern, dialect) in config.iter().flat_map(|config| &config.mapped_paths) {
            // An excluded path has no dialect, and its headers are never held.
            mappers
                .extend(dialect.map(|it| error(Some(&path_matches(pattern)), body(it), headers)));
        }
        mappers.extend(errors_by_path(headers));
    }
    mappers.push(error(None, body(Api::Chat), headers));
    json!({
        "#": "When a backend resets while its headers are held, Envoy's own reply bypasses the filter. \
              These say what the filter would have said.",
        "mappers": mappers,
    })
}

/// The mapper that asks for a retry, if these keys from [`local_replies`] have one.
pub fn marking_mapper(keys: &mut Value) -> Option<&mut Value> {
    let mappers = keys.pointer_mut("/local_reply_config/mappers")?.as_array_mut()?;
    mappers.iter_mut().find(|mapper| mapper["headers_to_add"].to_string().contains(header::RETRY))
}

/// The filter ends the retries on the next pass, unless it was reloaded with no retries at all. So
/// a pass beyond any `max_attempts` is marked only if polls of a loading model can explain its
/// number, and the call is no older than `longest_call`.
pub fn mark_for_retry(longest_call: Duration, headers: Headers) -> Value {
    let pass = format!("int({})", headers.in_cel(header::ENVOY_ATTEMPT_COUNT));
    let age = format!("(int(request.time) - int({}) / 1000)", headers.in_cel(header::START));
    let longest = longest_call.as_secs().min(u32::MAX.into());
    let after_polls =
        format!("{pass} <= {MAX_ATTEMPTS} + {POLLS_PER_SECOND} * {age} && {age} <= {longest}");
    let mut mapper = json!({
        "#": "Ask for another pass, on which the filter decides. Should it not, the retries end after the \
              most attempts that it allows, plus the polls of a loading model that fit in the call's age.",
    });
    let wanted = format!("{pass} <= {MAX_ATTEMPTS} || ({after_polls})");
    extend(&mut mapper, error(Some(&wanted), body(Api::Chat), headers));
    mapper["headers_to_add"] = json!([reason(), set_header(header::RETRY, "reset")]);
    mapper
}

/// A mapper for each form of error but OpenAI's.
fn errors_by_path(headers: Headers) -> Vec<Value> {
    let mut forms: Vec<(String, Vec<String>)> = Vec::new();
    for (start, ending) in PATHS {
        let Some(operation) = Operation::recognise("POST", &format!("{start}{ending}")) else {
            continue;
        };
        let (form, test) = (body(operation.dialect), path_test("endsWith", ending));
        match forms.iter_mut().find(|(known, _)| *known == form) {
            Some((_, tests)) => tests.push(test),
            None => forms.push((form, vec![test])),
        }
    }
    forms.retain(|(form, _)| *form != body(Api::Chat));
    forms.into_iter().map(|(form, tests)| error(Some(&tests.join(" || ")), form, headers)).collect()
}

/// Envoy limits the size of regular expressions, so this only looks for the parts between stars.
fn path_matches(pattern: &Pattern) -> String {
    let parts: Vec<_> = pattern.0.split('*').collect();
    let [first, between @ .., last] = &parts[..] else {
        return format!("request.url_path == {}", json!(pattern.0));
    };
    let mut tests = vec![path_test("startsWith", first)];
    tests.extend(between.iter().map(|part| path_test("contains", part)));
    tests.push(path_test("endsWith", last));
    tests.join(" && ")
}

/// CEL reads JSON's strings.
fn path_test(function: &str, text: &str) -> String {
    format!("request.url_path.{function}({})", json!(text))
}

fn error(condition: Option<&str>, body: String, headers: Headers) -> Value {
    let expression =
        condition.map_or(HELD_RESET.into(), |also| format!("{HELD_RESET} && ({also})"));
    let filter = extension(
        "envoy.access_loggers.extension_filters.cel",
        "access_loggers.filters.cel.v3.ExpressionFilter",
        json!({ "expression": expression }),
    );
    json!({
        "filter": { "extension_filter": filter },
        "status_code": FAILURE.status,
        "headers_to_add": [reason(), headers.backend()],
        "body_format_override": {
            "content_type": "application/json",
            "text_format_source": { "inline_string": body.replace('%', "%%") },
        },
    })
}

fn reason() -> Value {
    set_header(header::REASON, FAILURE.reason.as_str())
}

fn body(dialect: Api) -> String {
    String::from_utf8_lossy(&dialect.error_body(&FAILURE)).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_error_has_a_path() {
        let mut mappers = errors_by_path(Headers::InRequest);
        mappers.push(error(None, body(Api::Chat), Headers::InRequest));
        for &dialect in Api::ALL {
            let sends = |mapper: &Value| {
                mapper["body_format_override"]["text_format_source"]["inline_string"]
                    == body(dialect)
            };
            assert!(mappers.iter().any(sends), "add a path of {dialect} to PATHS");
        }
    }
}
