//! What a request's headers say: whether it is an LLM call, and what its caller asks of the filter.

use core::time::Duration;

use super::signature;
use crate::config::{Config, parse_duration};
use crate::headers::{Headers, contains, label};
use crate::names::{Class, header};
use crate::store::keys::{TenantKey, key_of};
use crate::time::from_ms;
use crate::wire::{Api, Operation, StateId};

/// Without a tenant, these tell one client from another.
const CREDENTIALS: [&str; 4] = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];

/// Content types that only a stream has.
const STREAMS: [&str; 3] =
    ["text/event-stream", "application/x-ndjson", "application/vnd.amazon.eventstream"];

/// In these the official Python and Node.js clients say how many seconds they wait.
const TIMEOUTS: [&str; 2] = ["x-stainless-read-timeout", "x-stainless-timeout"];

pub struct Head {
    pub endpoint: Operation,
    pub class: Class,
    pub tenant: Option<TenantKey>,
    /// Whose share of the queue and of the retry budget it uses. Calls with no tenant have one together.
    pub share: Option<TenantKey>,
    /// Who sent it, as far as headers tell.
    pub client: u32,
    pub budget: Option<Duration>,
    /// How long the client's library waits for a byte, where it says so.
    pub read_timeout: Option<Duration>,
    /// Why one of the filter's own headers is malformed.
    pub complaint: Option<String>,
    pub directive: Option<Vec<u8>>,
    /// Kept only when it names the model, which a backend may replace.
    pub path: Option<String>,
    /// The response whose stream it picks up.
    pub resumes: Option<StateId>,
    pub accepts_compression: bool,
    pub accepts_stream: bool,
    pub accepts_json: bool,
    pub length: Option<u64>,
    /// It has a header that only LLM clients send.
    pub names_llm_api: bool,
    /// The body has a content encoding, so the filter cannot read it.
    pub is_compressed: bool,
    pub is_signed: bool,
    /// It has the header in which a front hop says when the call began.
    pub has_start: bool,
}

/// `None` for anything but an LLM call.
pub fn read(config: &Config, headers: &Headers) -> Option<Head> {
    let (method, full_path) = (headers.text(":method")?, headers.get(":path")?);
    let full_path = String::from_utf8_lossy(full_path);
    let mapped = config.mapped_paths.iter().find(|(path, _)| path.matches(headers.path()));
    let known = Operation::recognise(method, &full_path);
    let other_task =
        || Operation::recognise_other_task(method, &full_path).filter(|_| config.goes_by_model());
    let endpoint = match mapped {
        Some((_, dialect)) => mapped_to((*dialect)?, method, known)?,
        None => known.or_else(other_task)?,
    };

    let mut complaint = None;
    let class = own(headers, header::CLASS, "`interactive` or `batch`", &mut complaint, |text| {
        Class::parse(&text.to_ascii_lowercase())
    });
    let expected = "a duration with a unit, such as `8s`";
    let budget = own(headers, header::BUDGET, expected, &mut complaint, parse_duration);

    let tenant = config.tenant_header.as_ref().and_then(|name| headers.get(name));
    let credential = || CREDENTIALS.iter().find_map(|name| headers.get(name));
    let timeouts = TIMEOUTS.iter().filter_map(|name| headers.decimal(name)).filter(|it| *it > 0.0);
    let is_coded = |name| {
        headers.text(name).is_some_and(|it| !it.is_empty() && !it.eq_ignore_ascii_case("identity"))
    };
    let accept = headers.text("accept").unwrap_or("");
    Some(Head {
        path: endpoint.model.is_some().then(|| full_path.into_owned()),
        endpoint,
        class: class.unwrap_or(Class::Interactive),
        tenant: tenant.map(TenantKey::of),
        share: config.tenant_header.as_ref().map(|_| TenantKey::of(tenant.unwrap_or_default())),
        client: tenant.or_else(credential).map_or(0, key_of) as u32,
        budget,
        read_timeout: timeouts.map(|seconds| from_ms(seconds * 1e3)).min(),
        complaint,
        directive: headers.get(header::ROUTING).map(Vec::from),
        resumes: if method == "GET" { StateId::in_path(headers.path()) } else { None },
        accepts_compression: is_coded("accept-encoding"),
        accepts_stream: STREAMS.iter().any(|kind| contains(accept, kind)),
        accepts_json: contains(accept, "application/json"),
        length: headers.number("content-length"),
        names_llm_api: headers.get("anthropic-version").is_some(),
        is_compressed: is_coded("content-encoding"),
        is_signed: signature::is_signed(headers),
        has_start: headers.get(header::START).is_some(),
    })
}

/// What a path is that the user has mapped to `dialect`, and that may be `known` as well.
fn mapped_to(dialect: Api, method: &str, known: Option<Operation>) -> Option<Operation> {
    let mut operation = Operation::of(dialect);
    match known {
        Some(known) if known.dialect == dialect || dialect == Api::Opaque => {
            (operation.model, operation.streams) = (known.model, known.streams);
        }
        known if method != "POST" => return known,
        _ => {}
    }
    Some(operation)
}

/// Reads one of the filter's own headers.
fn own<T>(
    headers: &Headers,
    name: &str,
    expected: &str,
    complaint: &mut Option<String>,
    parse: impl Fn(&str) -> Option<T>,
) -> Option<T> {
    let value = headers.get(name)?;
    let repeats = headers.all(name).all(|other| other == value);
    let parsed = if repeats { headers.text(name).and_then(parse) } else { None };
    if parsed.is_none() {
        let found = if repeats { format!("`{}`", label(value)) } else { "several values".into() };
        *complaint = Some(format!("{name}: found {found}, expected {expected}"));
    }
    parsed
}
